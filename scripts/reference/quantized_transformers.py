"""The formats that Transformers itself reads: `fp8`, and gpt-oss's `mxfp4`."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, dequantize
from compressed_tensors.quantization.utils import maybe_pad_tensor_for_block_quant
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from families import Tensors
from quantized_folder import activation_peaks, modules_with, read_config, read_tensors, write_config, write_tensors
from quantized_modelopt import pack_mxfp4

LINEAR_ENDINGS = ("_proj", ".w1", ".w2", ".w3", "in_proj_qkv", "in_proj_z", "_proj_with_mqa")
E4M3_MAX = 448


@dataclass
class FP8:
    """Publishers differ in the names and types of their scales, so those are set here."""

    keys: dict[str, Any]  # of quantization_config
    scale: str = "weight_scale_inv"
    scale_type: torch.dtype = torch.float32
    input_scale: str | None = None
    kv_cache: bool = False

    def pack(self, source: Path, folder: Path) -> None:
        tensors = read_tensors(source)
        peaks = activation_peaks(source) if self.input_scale or self.kv_cache else {}
        skipped = self.keys.get("modules_to_not_convert", self.keys.get("ignored_layers", []))
        for name, own in modules_with("weight", tensors).items():
            if name in skipped or not name.endswith(LINEAR_ENDINGS):
                continue
            tensors[f"{name}.weight"], tensors[f"{name}.{self.scale}"] = self.quantize(own["weight"])
            if self.input_scale:
                tensors[f"{name}.{self.input_scale}"] = (peaks[f"{name}.input"] / E4M3_MAX).to(self.scale_type)
        for name in [name for name, tensor in tensors.items() if tensor.dim() == 3 and ".experts." in name]:  # fused
            codes, scales = zip(*map(self.quantize, tensors[name]), strict=True)
            tensors[name], tensors[f"{name}_scale_inv"] = torch.stack(codes), torch.stack(scales)
        if self.kv_cache:
            tensors |= {f"{name}_scale": peak / E4M3_MAX for name, peak in peaks.items() if name.endswith((".k", ".v"))}
        write_tensors(folder, tensors)
        write_config(folder, read_config(source) | {"quantization_config": {"quant_method": "fp8", **self.keys}})

    def quantize(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        block = self.keys.get("weight_block_size")
        config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=self.keys.get("scale_fmt", "float"))
        # Transformers takes only whole blocks. Zeros change no scale.
        padded = maybe_pad_tensor_for_block_quant(weight, block) if block else weight
        packed = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"m.weight": padded})
        scale = packed["m.weight_scale_inv"].to(self.scale_type)
        return packed["m.weight"][: weight.shape[0], : weight.shape[1]], scale if block else scale.reshape(())

    def dequantize(self, folder: Path) -> Tensors:
        """Use compressed-tensors, since Transformers guesses the block from the scales' shape."""
        block = self.keys.get("weight_block_size")
        args = QuantizationArgs(
            num_bits=8, type="float", strategy="block" if block else "tensor", block_structure=block
        )
        stored = read_tensors(folder)
        weights = {
            f"{name}.weight": dequantize(own["weight"], own[self.scale].float(), args=args)
            for name, own in modules_with(self.scale, stored).items()
        }
        for name in [name for name, tensor in stored.items() if tensor.dim() == 3 and f"{name}_scale_inv" in stored]:
            experts = zip(stored[name], stored[f"{name}_scale_inv"], strict=True)
            weights[name] = torch.stack([dequantize(codes, scales.float(), args=args) for codes, scales in experts])
        return weights


class FusedMXFP4:
    """Fused experts as gpt-oss stores them. Transformers packs them only on a GPU, so ModelOpt does."""

    def pack(self, source: Path, folder: Path) -> None:
        tensors = read_tensors(source)
        for name in [name for name in tensors if ".experts." in name]:
            weight = tensors.pop(name)
            if name.endswith("gate_up_proj"):
                weight = torch.stack(weight.chunk(2, dim=1), dim=2).flatten(1, 2)  # gate and up rows alternate
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = pack_mxfp4(weight)
        write_tensors(folder, tensors)
        skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.gate", "model.embed_tokens", "lm_head"]
        keys = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
        write_config(folder, read_config(source) | {"quantization_config": keys})

    def dequantize(self, folder: Path) -> Tensors:
        weights = {}
        for name, own in modules_with("down_proj_blocks", read_tensors(folder)).items():
            gate_up, down = (
                convert_moe_packed_tensors(own[f"{p}_blocks"], own[f"{p}_scales"], dtype=torch.float32).transpose(1, 2)
                for p in ("gate_up_proj", "down_proj")
            )
            weights[f"{name}.gate_up_proj"] = torch.cat([gate_up[:, 0::2], gate_up[:, 1::2]], dim=1)
            weights[f"{name}.down_proj"] = down
        return weights
