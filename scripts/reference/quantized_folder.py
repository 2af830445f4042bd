"""What the packers of quantized.py share: a checkpoint's files, and the sizes of its activations."""

import json
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from families import Tensors


class Packer(Protocol):
    """One way to store quantised weights, with the library that defines it."""

    def pack(self, source: Path, folder: Path) -> None:
        """Write the ordinary checkpoint in source to folder, quantised."""

    def dequantize(self, folder: Path) -> Tensors:
        """Return the quantised weights in folder as float32, under their names in the source."""


def read_tensors(folder: Path) -> Tensors:
    return {name: t.clone() for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def write_tensors(folder: Path, tensors: Tensors) -> None:
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def read_config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_text())


def write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def modules_with(leaf: str, tensors: Tensors) -> dict[str, Tensors]:
    """Return each module that has a tensor called leaf, with all its tensors under their last names."""
    modules: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, {})[last] = tensor
    return {module: own for module, own in modules.items() if leaf in own}


def load(folder: Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype="auto", experts_implementation="eager")


def calibrate(model: PreTrainedModel) -> None:
    """Run the model on random tokens, for whatever observes it."""
    tokens = torch.randint(model.config.vocab_size, (4, 96), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model(tokens, use_cache=False)


def activation_peaks(folder: Path) -> Tensors:
    """Return the largest magnitude of "LINEAR.input", "ATTENTION.k" or "ATTENTION.v", by that name."""
    model = load(folder)
    peaks: Tensors = {}

    def observe(name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        peaks[f"{name}.input"] = inputs[0].abs().max().float()
        if name.endswith("v_proj"):
            peaks[name.removesuffix("_proj")] = output.abs().max().float()
        if name.endswith("k_proj"):
            # RoPE turns pairs of numbers, which can make one of them this much larger.
            peaks[name.removesuffix("_proj")] = output.abs().max().float() * 2**0.5

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(partial(observe, name))
    calibrate(model)
    return peaks
