"""The programs that are timed. Each answers a workload greedily, ignoring end of text."""

import json
import random
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig


@dataclass(frozen=True)
class Workload:
    """Prompts as token ids, each to be continued by the same number of tokens unless it has a limit of its own."""

    prompts: list[list[int]]
    output: int
    reusable: int = 0  # prompt tokens that a perfect prefix cache would not compute
    limits: list[int] | None = None  # none above output

    @staticmethod
    def random(requests: int, prompt: int, output: int, vocab: int, seed: int) -> "Workload":
        rng = random.Random(seed)
        return Workload([[rng.randrange(vocab) for _ in range(prompt)] for _ in range(requests)], output)

    @property
    def lengths(self) -> list[int]:
        """Of the answers."""
        return self.limits or [self.output] * len(self.prompts)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.prompts)) + sum(self.lengths)

    @property
    def context(self) -> int:
        """A length that no prompt and answer together pass."""
        return max(map(len, self.prompts)) + self.output

    def shifted(self, by: int, vocab: int) -> "Workload":
        """The same work in other tokens, of which a prefix cache has kept nothing."""
        return replace(self, prompts=[[(token + by) % vocab for token in prompt] for prompt in self.prompts])


@dataclass(frozen=True)
class Run:
    seconds: float  # from a loaded model to the last result
    outputs: list[list[int]]
    command_seconds: float | None = None  # with start-up and loading, where that is measured
    logprobs: list[list[float]] | None = None
    cached: int = 0  # prompt tokens that were not computed


# Transformers' ways to run a batch: generate with a growing cache, generate with a
# preallocated one (which it compiles on a GPU), and continuous batching.
MODES = ("dynamic", "static", "continuous")


class Transformers:
    """One call on the whole batch, with the model loaded and warm."""

    def __init__(self, model: Path, dtype: str, mode: str, device: str = "cpu") -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
        self.model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
        self.mode = mode
        self.warmed: Workload | None = None

    def run(self, work: Workload) -> Run:
        if self.warmed is not work:
            self.warmed = work
            # Continuous batching sizes itself by the first workload that it sees, and would cache its prompts.
            other = Workload([prompt[::-1] for prompt in work.prompts], work.output)
            self.generate(other, work.output if self.mode == "continuous" else min(work.output, 4))
        start = time.perf_counter()
        outputs = self.generate(work, work.output)
        return Run(time.perf_counter() - start, outputs)

    def generate(self, work: Workload, tokens: int) -> list[list[int]]:
        if self.mode == "continuous":
            config = GenerationConfig(do_sample=False, pad_token_id=0, eos_token_id=-1, max_new_tokens=tokens)
            # On a CPU it would otherwise fill most of the host's memory before it starts.
            limits = ContinuousBatchingConfig(max_memory_percent=0.15) if self.model.device.type == "cpu" else None
            results = self.model.generate_batch(
                work.prompts, config, limits, progress_bar=False, persistent_manager=True
            )
            return [result.generated_tokens for result in results.values()]
        length = max(map(len, work.prompts))
        ids = torch.tensor([[-1] * (length - len(each)) + each for each in work.prompts], device=self.model.device)
        cache = {"cache_implementation": "static", "max_cache_len": length + work.output}
        with torch.inference_mode():
            out = self.model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=tokens,
                **(cache if self.mode == "static" else {}),
            )
        return list(out[:, length:].tolist())


class Lockstep:
    """A whole `lockstep run` on files, cold each time."""

    def __init__(self, binary: Path, model: Path, flags: list[str]) -> None:
        self.command = [str(binary), "run", "--model", str(model), *flags]

    def run(self, work: Workload, logprobs: bool = False) -> Run:
        rate, elapsed, bodies = self.answer(self.lines(work, logprobs))
        choices = [body["choices"][0] for body in bodies]
        return Run(
            work.tokens / rate,
            [choice["token_ids"] for choice in choices],
            elapsed,
            [choice["logprobs"]["token_logprobs"] for choice in choices] if logprobs else None,
            sum(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies) if work.reusable else 0,
        )

    @staticmethod
    def lines(work: Workload, logprobs: bool = False) -> list[dict[str, Any]]:
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | ({"logprobs": 0} if logprobs else {})
        return [
            {"custom_id": str(i), "url": "/v1/completions", "body": body | {"prompt": prompt, "max_tokens": length}}
            for i, (prompt, length) in enumerate(zip(work.prompts, work.lengths, strict=True))
        ]

    def answer(self, lines: list[dict[str, Any]]) -> tuple[int, float, list[dict[str, Any]]]:
        """Returns the tokens a second once the model is loaded, the whole command's seconds, and the responses."""
        with tempfile.TemporaryDirectory() as folder:
            source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("".join(json.dumps(line) + "\n" for line in lines))
            start = time.perf_counter()
            done = subprocess.run([*self.command, "-i", source, "-o", out], check=False, capture_output=True, text=True)
            elapsed = time.perf_counter() - start
            rate = re.search(r"tokens in \S+, ([\d,]+) tok/s", done.stderr)
            if done.returncode != 0 or rate is None:
                raise SystemExit(f"lockstep failed:\n{done.stderr}")
            bodies = [json.loads(line)["response"]["body"] for line in out.read_text().splitlines()]
        return max(int(rate[1].replace(",", "")), 1), elapsed, bodies
