"""The steps of scripts/gpu-check that need PyTorch. Each runs in its own process, and prints its result as JSON."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from contenders import Lockstep, Run, Workload
from gpu_formats import FORMATS, Format, imitate, save

# On the stand-in there is no GPU, and the same steps run on a small model.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENIZER = Path(__file__).parents[2] / "testdata" / "llama-bf16" / "tokenizer.json"
CASE_FLAGS = {"FP8 cache": ["--kv-cache-dtype=fp8"], "deterministic": ["--deterministic"]}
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
    typical = torch.median if any("experts" in name for name, _ in model.named_parameters()) else torch.mean
    return {
        "ours": typical((torch.tensor(run.logprobs) - exact).abs()).item(),
        "theirs": typical((scores[torch.bfloat16] - exact).abs()).item(),
    }


class Steps:
    """Each method without an underscore is a step."""

    def __init__(self, folder: Path, binary: Path, spec: dict[str, Any]) -> None:
        self.folder, self.binary, self.spec = folder, binary, spec
        if "shape" in spec:
            make(folder, spec["shape"])

    def _lockstep(self, *flags: str, ranks: int = 1, folder: Path | None = None) -> Lockstep:
        placing = ["--device=cuda", f"--tensor-parallel-size={ranks}", f"--nproc-per-node={ranks}"]
        sharing = ["--share-gpus", "--kv-cache-memory-bytes=1GiB"]  # with its other rank, and with other rows
        contender = Lockstep(self.binary, folder or self.folder, [*placing, *sharing, *flags])
        contender.command[:0] = ["env", f"LD_LIBRARY_PATH={self.spec['libraries']}"]
        return contender

    def _work(self, load: dict[str, int]) -> Workload:
        config = AutoConfig.from_pretrained(self.folder).get_text_config()
        prompt = min(load["prompt"], config.max_position_embeddings - load["output"])
        return Workload.random(load["requests"], prompt, load["output"], config.vocab_size, seed=0)

    def _scored(self, case: str) -> dict[str, float]:
        work = self._work(self.spec)
        # Prompts of several lengths make prefill and decode mix.
        work = Workload([p[: 1 + len(p) // 3**i] for i, p in enumerate(work.prompts)], work.output)
        folder = self._packed(case) if case in FORMATS else None
        contender = self._lockstep(*CASE_FLAGS.get(case, []), ranks=2 if case == "2 ranks" else 1, folder=folder)
        return accuracy(contender.run(work, logprobs=True), self.folder, work, FORMATS.get(case), case == "FP8 cache")

    def _packed(self, form: str) -> Path:
        folder = self.folder.with_name("packed")
        save(self.folder, folder, FORMATS[form], DEVICE)
        return folder

    def accuracy(self) -> object:
        return {case: self._scored(case) for case in self.spec["cases"]}

    def repeat(self) -> object:
        first, second = (self._lockstep().run(self._work(self.spec), logprobs=True) for _ in range(2))
        return (first.outputs, first.logprobs) == (second.outputs, second.logprobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step")
    parser.add_argument("model", type=Path)
    parser.add_argument("lockstep", type=Path)
    parser.add_argument("spec", type=json.loads)
    args = parser.parse_args()
    print(json.dumps(getattr(Steps(args.model, args.lockstep, args.spec), args.step)()))
