"""Write testdata/fp8-cache: copies of some of testdata/families, and their answers with keys and values in E4M3."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

from families import LENGTHS, SCORED, VOCAB

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
Scales = list[tuple[float, float]]  # of each layer's keys and values
# The small scales make the largest numbers saturate, and the large ones make many subnormal.
CASES: dict[str, tuple[str, Scales]] = {
    "unscaled": ("qwen2", []),
    "scaled": ("llama-biases", [(0.0061, 0.37), (29.0, 0.0053)]),
    "scaled-groups": ("gemma3-text", [(0.011, 1.7), (0.3, 0.0057), (41.0, 0.09), (1.3, 23.0)]),
}
NOISE = 2e-6  # what another order of float32 sums may do to a key or value, as a share of the typical one
STEADY = 3e-5  # the most that this may do to a logprob; the tests allow 1e-4
DRAWS = 2000
GRIDS = 32


class RoundingCache(DynamicCache):  # type: ignore[misc]
    """A cache that rounds what it is given, after moving it by a share of its typical size."""

    def __init__(self, scales: Scales, shift: float) -> None:
        super().__init__()
        self.scales, self.shift = scales, shift

    def rounded(self, x: torch.Tensor, scale: float) -> torch.Tensor:
        moved = x.float() + self.shift * x.float().square().mean().sqrt()
        codes = (moved / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scale).to(x.dtype)

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        key_scale, value_scale = self.scales[layer] if self.scales else (1.0, 1.0)
        return super().update(self.rounded(keys, key_scale), self.rounded(values, value_scale), layer, *args, **kwargs)


def logprobs(model: PreTrainedModel, tokens: torch.Tensor, scales: Scales, shift: float = 0) -> torch.Tensor:
    logits = model(tokens[None, :-1], cache=RoundingCache(scales, shift)).logits[0]
    scores: torch.Tensor = logits.float().log_softmax(-1).gather(1, tokens[1:, None])
    return scores[-SCORED:, 0]


def draw(model: PreTrainedModel, length: int, scales: Scales) -> torch.Tensor:
    """Draw a sequence in which no key or value that matters lies so near a tie that noise decides its rounding."""
    for _ in range(DRAWS):
        tokens = torch.randint(2, VOCAB, (length + 1,))
        above, below = (logprobs(model, tokens, scales, shift) for shift in (NOISE, -NOISE))
        if (above - below).abs().max() <= STEADY:
            return tokens
    raise AssertionError(f"every sequence of {length} tokens is near a tie")


def grid_error(model: PreTrainedModel, sequences: list[torch.Tensor], scales: Scales, exact: torch.Tensor) -> float:
    """The largest mean error of a float32 model whose linear layers round their inputs as coarsely as bfloat16 does.

    Such rounding sends a few keys and values to another E4M3 number, and which ones decides the error. One run
    therefore says little. Each run here rounds to another grid: bfloat16's, stretched by a factor from 1 to 2.
    """
    errors = []
    for stretch in (2 ** (i / GRIDS) for i in range(GRIDS)):
        hooks = [
            layer.register_forward_pre_hook(lambda _, args, by=stretch: (args[0] / by).bfloat16().float() * by)
            for layer in model.modules()
            if isinstance(layer, torch.nn.Linear)
        ]
        rounded = torch.cat([logprobs(model, tokens, scales) for tokens in sequences])
        errors.append((rounded - exact).abs().mean().item())
        for hook in hooks:
            hook.remove()
    return float(max(errors))


def copy(source: Path, folder: Path, scales: Scales) -> None:
    """Copy a checkpoint, and add the scales under the names that calibrated checkpoints have."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for layer, pair in enumerate(scales):
        for name, scale in zip(("k_scale", "v_scale"), pair, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reference(folder: Path, scales: Scales) -> dict[str, Any]:
    wide, narrow = (AutoModelForCausalLM.from_pretrained(folder, dtype=t) for t in (torch.float32, torch.bfloat16))
    sequences = [draw(wide, length, scales) for length in LENGTHS]
    exact, rounded = ([logprobs(model, tokens, scales) for tokens in sequences] for model in (wide, narrow))
    return {
        "fp8_cache": True,
        "tokens": [tokens.tolist() for tokens in sequences],
        "logprobs": {
            "values": [[round(v, 5) for v in values.tolist()] for values in exact],
            "bf16_error": round((torch.cat(exact) - torch.cat(rounded)).abs().mean().item(), 5),
            "grid_error": round(grid_error(wide, sequences, scales, torch.cat(exact)), 5),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=TESTDATA / "fp8-cache")
    out = parser.parse_args().out
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name, (family, scales) in CASES.items():
        source = TESTDATA / "families" / family
        copy(source, out / name, scales)
        torch.manual_seed(1)
        with torch.inference_mode():
            text = json.dumps(reference(source, scales), separators=(",", ":"))
        (out / name / "reference.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
