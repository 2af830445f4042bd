"""Round a checkpoint to 4 bits and pack it with compressed-tensors, in an environment of its own.

The head gets 8 bits, as it does in the peers' 4-bit modes, so it is no longer tied to the embedding. The weights are
written once, for two folders whose configs differ: W4A16, and W4A8, which lets inputs be rounded to int8.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM


def quantization(group: int) -> Any:
    body = QuantizationScheme(
        targets=["Linear"],
        weights=QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=group),
        format="pack-quantized",
    )
    head = QuantizationScheme(
        targets=["lm_head"],
        weights=QuantizationArgs(num_bits=8, type="int", strategy="channel"),
        format="int-quantized",
    )
    return QuantizationConfig(config_groups={"group_0": body, "group_1": head})


def set_scales(layer: Any) -> None:
    """From the range of each group, with no calibration."""
    groups = layer.weight.view(*layer.weight_scale.shape, -1)
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
    layer.weight_scale.copy_(scales)


def pack(source: Path, folder: Path, group: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).requires_grad_(False)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    apply_quantization_config(model, quantization(group))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            set_scales(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for file in source.glob("tokenizer*.json"):
        shutil.copy(file, folder)


def allow_int8_inputs(source: Path, folder: Path) -> None:
    folder.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).hardlink_to(file)
    config = json.loads((source / "config.json").read_text())
    inputs = QuantizationArgs(num_bits=8, type="int", strategy="token", dynamic=True)
    for scheme in config["quantization_config"]["config_groups"].values():
        scheme["input_activations"] = inputs.model_dump()
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("group", type=int, help="how many weights share a scale")
    args = parser.parse_args()
    pack(args.model, args.out / "W4A16", args.group)
    allow_int8_inputs(args.out / "W4A16", args.out / "W4A8")


if __name__ == "__main__":
    main()
