"""AWQ and GPTQ folders, as auto-round exports them."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from auto_round import AutoRound
from auto_round.export.export_to_autogptq import export
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from families import Tensors
from quantized_folder import load, modules_with, read_config, read_tensors, write_config, write_tensors

BITS = 4


@dataclass
class Rounded:
    """Weights are rounded to the nearest level. The search that gives each format its name changes no layout."""

    group_size: int
    sym: bool
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)  # exceptions, by name or pattern

    def export(self, source: Path, folder: Path, format: str) -> None:
        quantizer = AutoRound(
            load(source),
            mock.Mock(spec=[]),  # a tokenizer is required, but there is no text to calibrate with
            bits=BITS,
            group_size=self.group_size,
            sym=self.sym,
            layer_config=self.layers,
            iters=0,
            disable_opt_rtn=True,
            device_map="cpu",
            enable_torch_compile=False,
            low_cpu_mem_usage=False,
        )
        with tempfile.TemporaryDirectory() as scratch:
            quantizer.quantize_and_save(scratch, format=format)
            for file in next(Path(scratch).rglob("config.json")).parent.iterdir():
                shutil.copy(file, folder)
        # On a CPU the library turns float16 into bfloat16. Published folders come from a GPU, where it does not.
        if read_config(source)["dtype"] == "float16":
            write_tensors(
                folder, {n: t.half() if t.is_floating_point() else t for n, t in read_tensors(folder).items()}
            )


class AWQ(Rounded):
    def pack(self, source: Path, folder: Path) -> None:
        self.export(source, folder, "auto_awq")

    def dequantize(self, folder: Path) -> Tensors:
        return {
            f"{name}.weight": dequantize_gemm(m["qweight"], m["qzeros"], m["scales"].float(), BITS, self.group_size).T
            for name, m in modules_with("qweight", read_tensors(folder)).items()
        }


@dataclass
class GPTQ(Rounded):
    # auto-round does not export gptq_v2, but it has a layer in that layout, whose zero points are stored as they are.
    v2: bool = False

    @property
    def layer(self) -> Any:
        return (qlinear_torch if self.v2 else qlinear_torch_zp).QuantLinear

    def pack(self, source: Path, folder: Path) -> None:
        with mock.patch.object(export, "get_autogptq_packing_qlinear", return_value=self.layer):
            self.export(source, folder, "auto_gptq")
        if self.v2:
            config = read_config(folder)
            config["quantization_config"]["checkpoint_format"] = "gptq_v2"
            write_config(folder, config)
            (folder / "quantization_config.json").unlink()

    def dequantize(self, folder: Path) -> Tensors:
        """The layer has no dequantiser of its own, so it multiplies the identity."""
        weights = {}
        for name, stored in modules_with("qweight", read_tensors(folder)).items():
            inputs, (groups, outputs) = len(stored.pop("g_idx")), stored["scales"].shape
            layer = self.layer(32 * len(stored["qweight"]) // inputs, inputs // groups, inputs, outputs, bias=False)
            layer.float().load_state_dict({key: t for key, t in stored.items() if key != "bias"})
            weight = layer(torch.eye(inputs))
            weights[f"{name}.weight"] = weight if ".c_" in name else weight.T  # GPT-2 has a row for each input
        return weights
