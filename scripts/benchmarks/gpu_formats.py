"""Quantised forms of a model for scripts/gpu-check, whose host has none of the libraries that pack them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

GROUP = 128
MAX_E4M3 = 448

# A module's tensors by their names, and the float32 matrix that they stand for.
Packed = tuple[dict[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Format:
    config: dict[str, Any]  # a quantization_config
    pack: Callable[[torch.Tensor], Packed]
    round_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None


def tiled(matrix: torch.Tensor, rows: int, cols: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix as tiles of that size, and the largest size of a number in each."""
    tiles = matrix.float().reshape(-1, rows, matrix.shape[-1] // cols, cols)
    return tiles, tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-12)


def fp8(matrix: torch.Tensor, rows: int, cols: int, scale_name: str = "weight_scale") -> Packed:
    tiles, largest = tiled(matrix, rows, cols)
    scales = largest / MAX_E4M3
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.view(matrix.shape), scale_name: scales[:, 0, :, 0].contiguous()}
    return tensors, (codes.float() * scales).view(matrix.shape)


def int4(matrix: torch.Tensor) -> Packed:
    tiles, largest = tiled(matrix, 1, GROUP)
    scales = (largest / 7).bfloat16()
    levels = (tiles / scales).round().clamp(-8, 7)
    nibbles = (levels + 8).to(torch.uint8).view(matrix.shape)
    tensors = {
        "weight_packed": (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        "weight_scale": scales[:, 0, :, 0].contiguous(),
        "weight_shape": torch.tensor(matrix.shape),
    }
    return tensors, (levels * scales).view(matrix.shape)


def compressed(form: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"0": group}, "ignore": ignored}


E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
FORMATS = {
    "FP8 by channel": Format(
        compressed("float-quantized", E4M3 | {"strategy": "channel"}, E4M3 | {"strategy": "token", "dynamic": True}),
        lambda w: fp8(w, 1, w.shape[-1]),
        lambda x: fp8(x, 1, x.shape[-1])[1],
    ),
    "FP8 by block": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
        lambda w: fp8(w, GROUP, GROUP, "weight_scale_inv"),
        lambda x: fp8(x, 1, GROUP)[1],
    ),
    "int4": Format(compressed("pack-quantized", INT4, None), int4),
}


def save(source: Path, folder: Path, form: Format, device: str) -> None:
    """Copy a checkpoint with its projections packed."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": form.config}
    (folder / "config.json").write_text(json.dumps(config))
    places: dict[str, str] = {}
    for file in source.glob("*.safetensors"):
        tensors = load_file(file, device)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            packed, _ = form.pack(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in packed.items()}
        save_file(tensors, folder / file.name)
        places |= dict.fromkeys(tensors, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def imitate(model: Any, form: Format | None, fp8_cache: bool) -> None:
    """Give a model the weights that a format leaves. Unless it is float32, it also rounds what a GPU may round."""
    for name, weight in model.named_parameters():
        if form and name.removesuffix(".weight").endswith("_proj"):
            # One tensor may hold all of a layer's experts.
            weight.data.copy_(form.pack(weight.data.flatten(0, -2))[1].view_as(weight))
    if model.dtype == torch.float32:
        return
    for name, module in model.named_modules():
        if form and form.round_inputs and name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, args: form.round_inputs(args[0]).to(model.dtype))
        # Keys are thus rounded before their rotation and not after it, which costs as much.
        if fp8_cache and name.endswith(("k_proj", "v_proj")):
            module.register_forward_hook(lambda _, __, out: out.to(torch.float8_e4m3fn).to(model.dtype))
