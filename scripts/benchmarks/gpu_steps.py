"""The steps of scripts/gpu-check that need PyTorch. Each runs in its own process, and prints its result as JSON."""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from contenders import Lockstep, Run, Transformers, Workload
from gpu_formats import FORMATS, GROUP, Format, imitate, save
from roofline import Decoder

# On the stand-in there is no GPU, and the same steps run on a small model.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENIZER = Path(__file__).parents[2] / "testdata" / "llama-bf16" / "tokenizer.json"
FP8_CACHE = "--kv-cache-dtype=fp8"
THETA = 500000.0


def make(folder: Path, shape: dict[str, Any]) -> None:
    """Save a model with seeded random bf16 weights. Without a model_type it is a Llama, or with experts a Qwen3-MoE."""
    torch.manual_seed(0)
    settings: dict[str, Any] = {"max_position_embeddings": 8192, "eos_token_id": 0, "bos_token_id": 0}
    if "model_type" in shape:
        config = AutoConfig.for_model(**settings | shape)
    elif shape["num_experts"] > 1:
        settings |= {"moe_intermediate_size": shape["intermediate_size"], "norm_topk_prob": True}
        config = AutoConfig.for_model("qwen3_moe", **shape, **settings, rope_theta=THETA)
    else:
        dense = {key: value for key, value in shape.items() if "experts" not in key}
        config = AutoConfig.for_model("llama", **dense, **settings, rope_theta=THETA)
    # At this scale attention is sharp enough that a mistake in it moves the logprobs.
    config.initializer_range = 1.3 / config.hidden_size**0.5
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size="4GB")
    shutil.copy(TOKENIZER, folder)


def accuracy(
    run: Run, folder: Path, work: Workload, form: Format | None = None, fp8_cache: bool = False
) -> dict[str, float]:
    """Score Lockstep's tokens with Transformers, and measure it and bfloat16 against float32."""
    scores = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
        imitate(model, form, fp8_cache)
        rows = []
        for prompt, output in zip(work.prompts, run.outputs, strict=True):
            with torch.inference_mode():
                logits = model(torch.tensor([prompt + output[:-1]], device=DEVICE), logits_to_keep=len(output)).logits
            rows.append(logits[0].float().log_softmax(-1)[range(len(output)), output].cpu())
        scores[dtype] = torch.stack(rows)
    exact = scores[torch.float32]
    # Rounding now and then picks another expert, and those few tokens would decide a mean.
    typical = torch.median if Decoder.read(folder).experts > 1 else torch.mean
    return {
        "ours": typical((torch.tensor(run.logprobs) - exact).abs()).item(),
        "theirs": typical((scores[torch.bfloat16] - exact).abs()).item(),
    }


def ceilings(size: int) -> dict[str, float]:
    """Measure bytes per second of a copy, counting reads and writes, and FLOP per second in bf16 and in FP8."""

    def seconds(work: Callable[[], object], calls: int = 20) -> float:
        for _ in range(2):  # the first round warms up
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    a = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16)
    source = a.repeat(8, 1)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    flops = fp8 = 2 * size**3 / seconds(lambda: a @ a)
    if DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        codes, one = a.to(torch.float8_e4m3fn), torch.ones((), device=DEVICE)
        fp8 = 2 * size**3 / seconds(lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16))
    return {"bandwidth": bandwidth, "flops": flops, "fp8": fp8}


def timed(
    contender: Lockstep | Transformers,
    work: Workload,
    decoder: Decoder,
    peaks: dict[str, float],
    kv_width: int = 2,
    products: str = "flops",
) -> tuple[float, float]:
    """The seconds that a workload takes, and the share of them that the roofline needs."""
    run = contender.run(work)
    if [len(output) for output in run.outputs] != work.lengths:
        raise SystemExit(f"{type(contender).__name__} did not generate every token")
    least = decoder.least_seconds(work, peaks["flops"], peaks["bandwidth"], kv_width, peaks[products])
    return run.seconds, least / run.seconds


class Steps:
    """Each method without an underscore is a step."""

    def __init__(self, folder: Path, binary: Path, spec: dict[str, Any]) -> None:
        self.folder, self.binary, self.spec = folder, binary, spec
        if "shape" in spec:
            make(folder, spec["shape"])

    def _lockstep(self, *flags: str, ranks: int = 1, folder: Path | None = None) -> Lockstep:
        placing = ["--device=cuda", f"--tensor-parallel-size={ranks}", f"--nproc-per-node={ranks}"]
        contender = Lockstep(self.binary, folder or self.folder, [*placing, *flags])
        contender.command[:0] = ["env", f"LD_LIBRARY_PATH={self.spec['libraries']}"]
        return contender

    def _work(self, load: dict[str, int]) -> Workload:
        vocab = json.loads((self.folder / "config.json").read_text())["vocab_size"]
        return Workload.random(load["requests"], load["prompt"], load["output"], vocab, seed=0)

    def _scored(self, *flags: str, ranks: int = 1, packed: str = "") -> dict[str, float]:
        work = self._work(self.spec)
        # Prompts of several lengths make prefill and decode mix.
        work = Workload([p[: 1 + len(p) // 3**i] for i, p in enumerate(work.prompts)], work.output)
        sharing = ["--share-gpus", "--kv-cache-memory-bytes=256MiB"]
        contender = self._lockstep(*sharing, *flags, ranks=ranks, folder=self._packed(packed) if packed else None)
        return accuracy(contender.run(work, logprobs=True), self.folder, work, FORMATS.get(packed), FP8_CACHE in flags)

    def _packed(self, form: str) -> Path:
        folder = self.folder.with_name("packed")
        save(self.folder, folder, FORMATS[form], DEVICE)
        return folder

    def prepare(self) -> object:
        return ceilings(self.spec["size"])

    def accuracy(self) -> object:
        return [self._scored(ranks=ranks) for ranks in (1, 2)]

    def quantized_accuracy(self) -> object:
        forms = self.spec["forms"]
        return {form: self._scored(FP8_CACHE) if form == "FP8 cache" else self._scored(packed=form) for form in forms}

    def repeat(self) -> object:
        first, second = (self._lockstep().run(self._work(self.spec), logprobs=True) for _ in range(2))
        return (first.outputs, first.logprobs) == (second.outputs, second.logprobs)

    def lockstep(self) -> object:
        return timed(self._lockstep(), self._work(self.spec), Decoder.read(self.folder), self.spec["peaks"])

    def family(self) -> object:
        """Score one rank, and time each of the loads."""
        decoder = replace(Decoder.read(self.folder), spares_last=True)
        loads = [self._work(load) for load in self.spec["loads"]]
        return self._scored(), [timed(self._lockstep(), work, decoder, self.spec["peaks"]) for work in loads]

    def peer(self) -> object:
        contender = Transformers(self.folder, "bfloat16", self.spec["mode"], DEVICE)
        return timed(contender, self._work(self.spec), Decoder.read(self.folder), self.spec["peaks"])

    def quantized_speed(self) -> object:
        """Time each of the loads. The head stays in 16 bits, as it does in published checkpoints."""
        if self.spec["weights"] == "FP8":
            folder, flags, width, products = self.folder, ["--quantization=fp8"], 1.0, "fp8"
        else:
            folder, flags, width, products = self._packed("int4"), [], 1 / 2 + 2 / GROUP, "flops"
        decoder = replace(Decoder.read(self.folder), width=width, head_width=2)
        figures = []
        for load in self.spec["loads"]:
            cache, kv_width = ([FP8_CACHE], 1) if load.get("fp8_cache") else ([], 2)
            contender = self._lockstep(*flags, *cache, folder=folder)
            figures.append(timed(contender, self._work(load), decoder, self.spec["peaks"], kv_width, products))
        return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("model", type=Path)
    parser.add_argument("lockstep", type=Path)
    parser.add_argument("spec", type=json.loads)
    args = parser.parse_args()
    print(json.dumps(getattr(Steps(args.model, args.lockstep, args.spec), args.step)()))
