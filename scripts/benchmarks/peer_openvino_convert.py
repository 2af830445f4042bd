"""Quantises the weights of an OpenVINO model with NNCF, in OpenVINO's environment.

Its arguments are the model's folder, a folder to fill, one of NNCF's modes, and the size of a group, or -1 for a row.
In the 4-bit modes NNCF gives the embedding and the head 8 bits.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino


def main() -> None:
    source, folder, mode, group = sys.argv[1:]
    model = openvino.Core().read_model(f"{source}/openvino_model.xml")
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), group_size=int(group))
    openvino.save_model(model, f"{folder}/openvino_model.xml")
    for file in Path(source).glob("*.json"):
        shutil.copy(file, folder)


if __name__ == "__main__":
    main()
