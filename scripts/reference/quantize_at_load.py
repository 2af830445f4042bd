"""Write testdata/at-load: what PyTorch makes of some matrices, and Transformers of some families, in int8 and FP8."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import families
from families import BF16, F16, F32

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
FAMILIES = ["bert", "gpt-oss", "gpt2", "llama-biases", "mixtral-fused", "qwen3-moe"]
HEAD_GROUP = 32
LAYER = re.compile(r"\b(layers?|h)\.\d+\.")
TOKENS = re.compile(r"(embed_tokens|wte)\.weight$")


def quantize(weight: torch.Tensor, code: str, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the codes, the scales and the numbers that they stand for. A group of 0 is a whole row."""
    codes, scales, numbers = [], [], []
    for part in weight.float().split(group or weight.shape[-1], -1):
        peak = part.abs().amax(-1, keepdim=True)
        # To divide by a Python number, PyTorch may multiply by its reciprocal.
        scale = peak / torch.full_like(peak, 127 if code == "int8" else 448)
        levels = (part / scale).nan_to_num(0)
        levels = levels.round().to(torch.int8) if code == "int8" else levels.to(torch.float8_e4m3fn)
        codes.append(levels.view(torch.uint8))
        scales.append(scale)
        numbers.append(levels.float() * scale)
    return torch.cat(codes, -1), torch.cat(scales, -1), torch.cat(numbers, -1)


def hexadecimal(tensor: torch.Tensor) -> str:
    return bytes(tensor.contiguous().view(torch.uint8).numpy().tobytes()).hex()


def matrices() -> list[dict[str, Any]]:
    torch.manual_seed(1)
    weight = torch.randn(5, 70) * 2.0 ** torch.randint(-14, 3, (5, 70))
    weight[1] = 0
    weight[2] = torch.arange(70) - 34.5  # ties, since 127 makes the scale 1
    weight[2, ::32] = 127
    weight[3] = torch.arange(70) - 35.0  # ties of E4M3
    weight[3, ::32] = -448
    cases = []
    for dtype in (F32, F16, BF16):
        for code, group in (("int8", 0), ("int8", 32), ("fp8", 0)):
            codes, scales, _ = quantize(weight.to(dtype), code, group)
            cases.append(
                {"type": str(dtype).removeprefix("torch."), "code": code, "group": group, "rows": 5, "cols": 70}
                | {"dense": hexadecimal(weight.to(dtype)), "codes": hexadecimal(codes), "scales": hexadecimal(scales)}
            )
    return cases


def write_rounded(source: Path, folder: Path, code: str, head: bool) -> None:
    """Copy a checkpoint with its layers' matrices rounded, and perhaps its head, but not its routers."""
    shutil.copyfile(source / "config.json", folder / "config.json")
    tensors = {name: t.float() for name, t in load_file(source / "model.safetensors").items()}
    for name, t in tensors.items():
        if LAYER.search(name) and t.dim() in (2, 3) and not name.endswith((".gate.weight", ".router.weight", "_bias")):
            transposed = ".c_" in name or f"{name}_bias" in tensors  # GPT-2's layers and gpt-oss's experts
            rounded = quantize(t.mT if transposed else t, code, 0)[2]
            tensors[name] = (rounded.mT if transposed else rounded).contiguous()
        elif head and (name == "lm_head.weight" if "lm_head.weight" in tensors else TOKENS.search(name)):
            tensors[name] = quantize(t, code, HEAD_GROUP)[2]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def reference(source: Path, code: str) -> dict[str, Any]:
    """Return the changes to a family's reference.json."""
    plain = json.loads((source / "reference.json").read_text())
    sequences = [torch.tensor(tokens) for tokens in plain["tokens"]]
    changes: dict[str, Any] = {"quantization": code}
    for compute in (families.logprobs, families.pooled):
        if compute.__name__ not in plain:
            continue
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            write_rounded(source, Path(folder), code, head=code == "int8" and compute is families.logprobs)
            exact = compute(Path(folder), F32, sequences)
        changes[compute.__name__] = {"values": [[round(v, 5) for v in values.tolist()] for values in exact]}
    return changes


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    models = {name: [reference(TESTDATA / "families" / name, code) for code in ("int8", "fp8")] for name in FAMILIES}
    (TESTDATA / "at-load").mkdir(exist_ok=True)
    for name, content in {"matrices": matrices(), "families": models}.items():
        (TESTDATA / "at-load" / f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
