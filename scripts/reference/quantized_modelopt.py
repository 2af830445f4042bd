"""Folders as NVIDIA's ModelOpt exports them."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from families import Tensors
from quantized_folder import calibrate, load, modules_with, read_config, read_tensors, write_config

# ModelOpt decorates one function with torch.jit.script, which PyTorch has dropped.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

PRESETS = {
    "FP8": quantization.FP8_DEFAULT_CFG,
    "NVFP4": quantization.NVFP4_DEFAULT_CFG,
    "W4A16_NVFP4": quantization.W4A16_NVFP4_CFG,
}


@dataclass
class ModelOpt:
    preset: str
    layers: dict[str, str | None] = field(default_factory=dict)  # other presets, or none, by wildcard
    kv_cache: bool = False
    side_file_only: bool = False  # older versions wrote hf_quant_config.json and left config.json alone

    def rules(self) -> list[dict[str, Any]]:
        """Return the library's rules, of which the last that matches a quantiser's name counts."""
        rules = list(PRESETS[self.preset]["quant_cfg"])
        for pattern, preset in self.layers.items():
            rules.append({"quantizer_name": f"{pattern}*", "enable": False})
            for rule in PRESETS[preset]["quant_cfg"] if preset else []:
                if "cfg" in rule:
                    rules.append(rule | {"quantizer_name": pattern + rule["quantizer_name"]})
        if self.kv_cache:
            rules += quantization.FP8_KV_CFG["quant_cfg"]
        return copy.deepcopy(rules)

    def pack(self, source: Path, folder: Path) -> None:
        model = quantization.quantize(load(source), {"quant_cfg": self.rules(), "algorithm": "max"}, calibrate)
        export_hf_checkpoint(model, export_dir=folder)
        if self.side_file_only:
            config = read_config(folder)
            del config["quantization_config"]
            write_config(folder, config)

    def dequantize(self, folder: Path) -> Tensors:
        stored = modules_with("weight_scale", read_tensors(folder))
        return {f"{name}.weight": dequantize(own) for name, own in stored.items()}


def dequantize(stored: Tensors) -> torch.Tensor:
    codes, scale = stored["weight"], stored["weight_scale"]
    if "weight_scale_2" not in stored:
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    weight = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return weight.dequantize(scale=scale, double_scale=stored["weight_scale_2"], block_sizes={-1: 16})


def pack_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the 16 bytes of each group of 32 numbers, and its exponent byte."""
    codes, scales = MXFP4QTensor.quantize(weight, block_size=32)
    return codes._quantized_data.reshape(*weight.shape[:-1], -1, 16), scales.reshape(*weight.shape[:-1], -1)
