"""Gives an OpenVINO model int8 weights and static int8 inputs, by NNCF's SmoothQuant, in OpenVINO's environment.

Its arguments are the model's folder, a folder to fill, and a JSON list of the token sequences to calibrate on.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino


def inputs(tokens: list[int]) -> dict[str, Any]:
    ids = np.array([tokens], np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(len(tokens))[None],
        "beam_idx": np.zeros(1, np.int32),
    }


def main() -> None:
    source, folder, sequences = sys.argv[1:]
    samples = [inputs(tokens) for tokens in json.loads(sequences)]
    # Continuous batching replaces the attention, which it must still recognise.
    attention = nncf.IgnoredScope(types=["ScaledDotProductAttention"], patterns=[".*rotary_emb.*"], validate=False)
    model = nncf.quantize(
        openvino.Core().read_model(f"{source}/openvino_model.xml"),
        nncf.Dataset(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
        ignored_scope=attention,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    openvino.save_model(model, f"{folder}/openvino_model.xml")
    for file in Path(source).glob("*.json"):
        shutil.copy(file, folder)


if __name__ == "__main__":
    main()
