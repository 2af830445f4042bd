"""Write model/quant/testdata/rules.json: which modules the libraries quantise under some configs, and in what groups."""

import fnmatch
import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers.quantizers.quantizers_utils import should_convert_module

EMBEDDING = "model.embed_tokens"
LEAVES = ["self_attn.q_proj", "self_attn.k_proj", "mlp.gate", "mlp.gate_proj", "mlp.experts.1.up_proj"]
NAMES = [EMBEDDING, "lm_head"] + [f"model.layers.{i}.{leaf}" for i in (1, 12) for leaf in LEAVES]
PLAIN = -1

# Each has what is ignored, and the targets of groups of 8, 16 and 32.
COMPRESSED: list[tuple[list[str], list[list[str]]]] = [
    (["lm_head", "re:.*gate$", "mlp.gate_proj"], [["Linear"]]),
    (["re:.*mlp.gate", "re:layers"], [["Linear", "Embedding"]]),
    (
        [r"re:model\.layers\.1\.(?!mlp)"],
        [["Linear"], [r"re:.*(?<=attn\.)[qk]_proj\Z"], ["model.layers.12.self_attn.k_proj"]],
    ),
    ([], [["re:.*q_proj", "Embedding"], ["re:.*(?P<digit>2)"], ["re:.*proj", "Embedding"]]),
    (["Linear"], [["re:.*"]]),
]
KEYS = [
    ["gate", "lm_head"],
    ["model.layers.1", "k_proj"],
    ["model.layers.12.", "model.layers.1.mlp.gate"],
    ["model.layers.*.self_attn", "mlp"],
    [r".*\.(q|up)_proj", "model.layers.1?2.mlp.gate"],
]
GLOBS = [
    ["lm_head", "model.layers.1*"],
    ["*.mlp.gate", "model.layers.1.self_attn*"],
    ["*.[!q]_proj", "model.layers.??.mlp*"],
]


def compressed(ignore: list[str], targets: list[list[str]]) -> dict[str, Any]:
    groups = {
        f"group_{i}": {"targets": t, "weights": {"num_bits": 4, "group_size": 8 << i}} for i, t in enumerate(targets)
    }
    config = {"quant_method": "compressed-tensors", "ignore": ignore, "config_groups": groups}
    model = torch.nn.Module()
    for name in NAMES:
        *path, last = name.split(".")
        parent = model
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, (torch.nn.Embedding if name == EMBEDDING else torch.nn.Linear)(64, 64))
    apply_quantization_config(model, QuantizationConfig.model_validate(config), show_progress=False)
    schemes = [getattr(model.get_submodule(name), "quantization_scheme", None) for name in NAMES]
    return {"config": config, "groups": [s.weights.group_size if s else PLAIN for s in schemes]}


def keys(excluded: list[str]) -> dict[str, Any]:
    groups = [0 if should_convert_module(name, excluded) else PLAIN for name in NAMES]
    return {"config": {"quant_method": "fp8", "modules_to_not_convert": excluded}, "groups": groups}


def globs(excluded: list[str]) -> dict[str, Any]:
    groups = [PLAIN if any(fnmatch.fnmatchcase(name, glob) for glob in excluded) else 0 for name in NAMES]
    return {"config": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": excluded}, "groups": groups}


def main() -> None:
    cases = [compressed(*case) for case in COMPRESSED] + [keys(case) for case in KEYS] + [globs(case) for case in GLOBS]
    path = Path(__file__).resolve().parents[2] / "model" / "quant" / "testdata" / "rules.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"names": NAMES, "cases": cases}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
