"""Quantise a model folder with compressed-tensors, by rounding to the nearest level."""

import argparse
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam, maybe_pad_tensor_for_block_quant
from compressed_tensors.utils import match_targets
from transformers import PreTrainedModel

from families import Tensors
from quantized_folder import activation_peaks, load, modules_with, read_config, read_tensors, write_tensors

FP8_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def scheme(preset: str, *targets: str, inputs: dict[str, Any] | None = None, **weights: Any) -> QuantizationScheme:
    """Return one of the library's presets, with changes to its weights' arguments, or with other inputs."""
    fields = preset_name_to_scheme(preset, list(targets or ["Linear"])).model_dump()
    fields["weights"] |= weights
    fields["input_activations"] = inputs or fields["input_activations"]
    return QuantizationScheme.model_validate(fields)


@dataclass
class Compressed:
    schemes: list[QuantizationScheme]
    ignore: list[str] = field(default_factory=lambda: ["lm_head"])
    kv_cache: bool = False
    format: str | None = None  # in place of the one that the library picks

    def config(self) -> QuantizationConfig:
        return QuantizationConfig(
            config_groups={f"group_{i}": s for i, s in enumerate(self.schemes)},
            ignore=self.ignore,
            kv_cache_scheme=FP8_TENSOR if self.kv_cache else None,
        )

    def pack(self, source: Path, folder: Path) -> None:
        model = load(source)
        separate_experts(model, read_tensors(source))
        apply_quantization_config(model, self.config(), show_progress=False)
        static = any(s.input_activations and s.input_activations.dynamic is not True for s in self.schemes)
        peaks = activation_peaks(source) if static or self.kv_cache else {}
        for name, module in model.named_modules():
            if hasattr(module, "quantization_scheme"):
                set_scales(name, module, peaks)
        compressor = ModelCompressor.from_pretrained_model(model, self.format)
        compressor.compress_model(model)

        tensors = dict(model.state_dict())
        if model.config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        write_tensors(folder, tensors)
        shutil.copyfile(source / "config.json", folder / "config.json")
        compressor.update_config(str(folder))

    def dequantize(self, folder: Path) -> Tensors:
        config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
        schemes = {target: s for s in config.config_groups.values() for target in s.targets}
        weights = {}
        for name, stored in modules_with("weight_scale", read_tensors(folder)).items():
            module = torch.nn.Embedding(1, 1) if name.endswith("embed_tokens") else torch.nn.Linear(1, 1)
            weights[f"{name}.weight"] = decompress(stored, schemes[match_targets(name, module, schemes)[0]])
        return weights


def separate_experts(model: PreTrainedModel, stored: Tensors) -> None:
    """Replace Transformers' fused experts, which the library passes over, by linear layers under their stored names."""
    mixtures = {match[1] for name in stored if (match := re.match(r"(.*)\.experts\.", name))}
    for mixture in sorted(mixtures):
        del model.get_submodule(mixture.rpartition(".")[0]).mlp
        for name, own in modules_with("weight", stored).items():
            if not name.startswith(f"{mixture}."):
                continue
            linear = torch.nn.Linear(*reversed(own["weight"].shape), bias=False)
            linear.weight.data = own["weight"]
            *path, last = name.split(".")
            parent = model
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, linear)


def set_scales(name: str, module: torch.nn.Module, peaks: Tensors) -> None:
    """Fill in the scales and zero points that the library has given a module, from the range of their numbers."""
    args = module.quantization_scheme

    def fill(base: str, low: torch.Tensor, high: torch.Tensor, args: QuantizationArgs) -> None:
        whole = getattr(module, f"{base}_global_scale", None)
        if whole is not None:
            whole.data.copy_(generate_gparam(low.min().float(), high.max().float()))
        scale, zero = calculate_qparams(low, high, args, whole)
        for leaf, value in {"scale": scale, "zero_point": zero}.items():
            if hasattr(module, f"{base}_{leaf}"):
                getattr(module, f"{base}_{leaf}").data.copy_(value)

    if args.weights:
        groups = grouped(module.weight.data, args.weights)
        fill("weight", groups.amin(-1), groups.amax(-1), args.weights)
    for base in ("input", "k", "v"):
        if hasattr(module, f"{base}_scale") or hasattr(module, f"{base}_global_scale"):
            peak = peaks[f"{name}.{base}"]
            fill(base, -peak, peak, args.input_activations)


def grouped(weight: torch.Tensor, args: QuantizationArgs) -> torch.Tensor:
    """Return the weight in the shape of its scales, with a last dimension for the numbers that share one."""
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    if args.strategy == "block":
        rows, cols = args.block_structure
        padded = maybe_pad_tensor_for_block_quant(weight, (rows, cols))
        return padded.unfold(0, rows, rows).unfold(1, cols, cols).flatten(2)
    return weight.unflatten(1, (-1, args.group_size or weight.shape[1]))


def decompress(stored: Tensors, scheme: QuantizationScheme) -> torch.Tensor:
    """Dequantise in float32. Left to itself, the library rounds to its scales' type, or for FP4 to bfloat16."""
    scale = stored["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if scheme.weights.type == "float" and scheme.weights.num_bits == 4:
        rows, width = stored["weight_packed"].shape
        levels = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * width).float()
        return dequantize(levels, scale, args=scheme.weights, global_scale=stored.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress(stored | {"weight_scale": scale}, scheme)["weight"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="an ordinary model folder")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--scheme", default="W4A16", help="a preset of the library, such as W4A16_ASYM, W4A8 or W8A8")
    parser.add_argument("--group-size", type=int, help="in place of the preset's; it must divide every width")
    args = parser.parse_args()
    changes = {"group_size": args.group_size} if args.group_size else {}
    args.out.mkdir(parents=True)
    for file in args.source.iterdir():
        if file.is_file() and ".safetensors" not in file.name:
            shutil.copyfile(file, args.out / file.name)
    Compressed([scheme(args.scheme, **changes)]).pack(args.source, args.out)


if __name__ == "__main__":
    main()
