"""The steps of scripts/gpu-check that need PyTorch. Each runs in its own process, and prints its result as JSON."""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from contenders import Lockstep, Run, Transformers, Workload
from roofline import Decoder

# On the stand-in there is no GPU, and the same steps run on a small model.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENIZER = Path(__file__).parents[2] / "testdata" / "llama-bf16" / "tokenizer.json"


def make(folder: Path, shape: dict[str, int]) -> None:
    """Save a Llama of that shape, or a Qwen3-MoE if it has experts, with seeded random bf16 weights."""
    torch.manual_seed(0)
    settings = {"max_position_embeddings": 8192, "rope_theta": 500000.0, "eos_token_id": 0, "bos_token_id": 0}
    if shape["num_experts"] > 1:
        settings |= {"moe_intermediate_size": shape["intermediate_size"], "norm_topk_prob": True}
        config = AutoConfig.for_model("qwen3_moe", **shape, **settings)
    else:
        config = AutoConfig.for_model("llama", **{k: v for k, v in shape.items() if "experts" not in k}, **settings)
    # At this scale attention is sharp enough that a mistake in it moves the logprobs.
    config.initializer_range = 1.3 / shape["hidden_size"] ** 0.5
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size="4GB")
    shutil.copy(TOKENIZER, folder)


def accuracy(run: Run, folder: Path, work: Workload) -> dict[str, float]:
    """Score Lockstep's tokens with Transformers, and measure it and bfloat16 against float32."""
    scores = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
        rows = []
        for prompt, output in zip(work.prompts, run.outputs, strict=True):
            with torch.inference_mode():
                logits = model(torch.tensor([prompt + output[:-1]], device=DEVICE), logits_to_keep=len(output)).logits
            rows.append(logits[0].float().log_softmax(-1)[range(len(output)), output].cpu())
        scores[dtype] = torch.stack(rows)
    exact = scores[torch.float32]
    # Rounding now and then picks another expert, and those few tokens would decide a mean.
    typical = torch.median if "moe" in model.config.model_type else torch.mean
    return {
        "ours": typical((torch.tensor(run.logprobs) - exact).abs()).item(),
        "theirs": typical((scores[torch.bfloat16] - exact).abs()).item(),
    }


def ceilings(size: int) -> dict[str, float]:
    """Measure bytes per second of a copy, counting reads and writes, and bf16 FLOP per second."""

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
    return {
        "bandwidth": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
        "flops": 2 * size**3 / seconds(lambda: a @ a),
    }


def step(name: str, folder: Path, binary: Path, spec: dict[str, Any]) -> object:
    def lockstep(ranks: int) -> Lockstep:
        sharing = ["--share-gpus", "--kv-cache-memory-bytes=256MiB"] if name == "accuracy" else []
        contender = Lockstep(
            binary, folder, ["--device=cuda", f"--tensor-parallel-size={ranks}", f"--nproc-per-node={ranks}", *sharing]
        )
        contender.command[:0] = ["env", f"LD_LIBRARY_PATH={spec['libraries']}"]
        return contender

    if "shape" in spec:
        make(folder, spec["shape"])
    if name == "prepare":
        return ceilings(spec["size"])
    vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
    work = Workload.random(spec["requests"], spec["prompt"], spec["output"], vocab, seed=0)
    if name == "accuracy":
        # Prompts of several lengths make prefill and decode mix.
        work = Workload([p[: 1 + len(p) // 3**i] for i, p in enumerate(work.prompts)], work.output)
        return [accuracy(run, folder, work) for run in [lockstep(ranks).run(work, logprobs=True) for ranks in (1, 2)]]
    if name == "repeat":
        first, second = (lockstep(1).run(work, logprobs=True) for _ in range(2))
        return (first.outputs, first.logprobs) == (second.outputs, second.logprobs)
    run = lockstep(1).run(work) if name == "lockstep" else Transformers(folder, "bfloat16", name, DEVICE).run(work)
    if [len(output) for output in run.outputs] != [work.output] * len(work.prompts):
        raise SystemExit(f"{name} did not generate every token")
    return run.seconds, Decoder.read(folder).least_seconds(work, kv_width=2, **spec["peaks"]) / run.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("model", type=Path)
    parser.add_argument("lockstep", type=Path)
    parser.add_argument("spec", type=json.loads)
    args = parser.parse_args()
    print(json.dumps(step(args.step, args.model, args.lockstep, args.spec)))
