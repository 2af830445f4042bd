"""Check and time Lockstep on one GPU. It goes on past failures, and prints a table last."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import family_shapes

ROOT = Path(__file__).parents[2]
SMALL_VOCABULARY = 8192  # makes a head that is quick to write again for each format


@dataclass(frozen=True)
class Shape:
    """A decoder with an untied head, in the words of its config: a Qwen3-MoE if it has experts, or else a Llama."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int  # of one expert, if it has any
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    num_experts: int = 1
    num_experts_per_tok: int = 1


@dataclass(frozen=True)
class Scale:
    shape: Shape
    moe: Shape
    packed: Shape  # its matrices, like those of moe, are whole blocks of 128 x 128
    families: dict[str, dict[str, Any]]
    batch: dict[str, int]
    stream: dict[str, int]
    accuracy: dict[str, int]
    gemm: int
    budget: float  # seconds for everything


def load(requests: int, prompt: int, output: int) -> dict[str, int]:
    return {"requests": requests, "prompt": prompt, "output": output}


FULL = Scale(
    shape=Shape(32, 4096, 14336, 32, 8, 128, 128256),  # Llama-3.1-8B
    moe=Shape(12, 2048, 768, 32, 4, 128, 151936, 128, 8),  # a quarter of the layers of Qwen3-30B-A3B
    packed=Shape(2, 4096, 14336, 32, 8, 128, 128256),
    families=family_shapes.FAMILIES,
    batch=load(96, 1000, 1000),
    stream=load(1, 8, 1000),
    accuracy=load(6, 3000, 40),
    gemm=8192,
    budget=570,
)
REHEARSAL = Scale(
    shape=Shape(2, 384, 256, 6, 3, 64, 512),
    moe=Shape(2, 128, 128, 4, 2, 64, 512, 6, 2),
    packed=Shape(2, 256, 256, 4, 2, 64, 512),
    families={"a small Qwen3.5": family_shapes.SMALL},
    batch=load(3, 20, 8),
    stream=load(1, 8, 8),
    accuracy=load(3, 150, 20),
    gemm=128,
    budget=900,
)


class Failed(Exception):
    verdict = "FAILED"


class Slow(Failed):
    verdict = "BELOW TARGET"


class NoTime(Failed):
    verdict = "NO TIME"


class Check:
    def __init__(self, binaries: Path, scratch: Path, scale: Scale) -> None:
        self.binaries, self.scratch, self.scale = binaries, scratch, scale
        self.deadline = time.monotonic() + scale.budget
        self.rows: list[tuple[str, str, str]] = []
        self.peaks: dict[str, float] = {}
        self.ours = 0.0  # seconds for the batch

    def row(self, name: str, work: Callable[[], str]) -> None:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            verdict, detail = "ok", work()
        except Failed as error:
            verdict, detail = error.verdict, str(error)
        self.rows.append((name, verdict, f"{detail} [{time.monotonic() - start:.0f} s]".strip()))

    def allow(self, share: float) -> float:
        """The seconds that a step may take: that share of the budget, or what is left."""
        seconds = min(share * self.scale.budget, self.deadline - time.monotonic())
        if seconds < 5:
            raise NoTime("run this row alone with --only")
        return seconds

    def run(self, seconds: float, *command: object) -> str:
        """Run a command and return its standard output, all of which is shown if it fails."""
        env = os.environ | {"LOCKSTEP_TEST_BINARY": str(self.binaries / "lockstep"), "HF_HUB_OFFLINE": "1"}
        log = self.scratch / "log"
        with log.open("w") as out:
            try:
                process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, stdout=out, process_group=0)
            except OSError as error:
                raise Failed(str(error)) from error
        try:
            fault = f"exit code {code}" if (code := process.wait(seconds)) else ""
        except subprocess.TimeoutExpired:
            fault = f"not done in {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output = log.read_text(errors="replace")
        if fault:
            print(output, end="", flush=True)
            raise Failed(" ".join([fault, *re.findall(r"--- FAIL: (\S+)", output)[:6]]))
        return output

    def suite(self, name: str, pattern: str = ".") -> list[str]:
        """Run Go tests, and return the names of those that passed."""
        seconds = self.allow(0.2)
        # Go's own timeout comes first, because it names the test and prints the stacks.
        output = self.run(
            seconds, self.binaries / name, "-test.v", f"-test.run={pattern}", f"-test.timeout={seconds - 3:.0f}s"
        )
        if passed := re.findall(r"--- PASS: (\S+)", output):
            return passed
        raise Failed("no test ran")

    def step(self, share: float, name: str, model: str, **spec: object) -> Any:
        spec["libraries"] = os.environ.get("LD_LIBRARY_PATH", "")
        # PyTorch would take the stand-in for a GPU.
        hide = ["env", "-u", "LD_LIBRARY_PATH"] if self.scale is REHEARSAL else []
        python = [*hide, sys.executable, Path(__file__).with_name("gpu_steps.py")]
        arguments = [name, self.scratch / model, self.binaries / "lockstep", json.dumps(spec)]
        return json.loads(self.run(self.allow(share), *python, *arguments).splitlines()[-1])

    def doctor(self) -> str:
        print(self.run(self.allow(0.1), self.binaries / "lockstep", "doctor", "--device", "cuda"), end="")
        return ""

    def pattern(self, whole: str, sample: str) -> str:
        """A rehearsal takes a sample of the tests that scripts/test-cuda runs anyway."""
        return sample if self.scale is REHEARSAL else whole

    def ops(self) -> str:
        passed = self.suite("cuda.test", self.pattern(".", "TestOps/default/^Experts"))
        ops = sorted({name.split("/")[-1] for name in passed if name.startswith("TestOps/default/")})
        return f"{len(passed)} tests; {', '.join(ops)}"

    def count(self, name: str, pattern: str) -> str:
        return f"{len(self.suite(name, pattern))} tests"

    def families(self) -> str:
        return self.count("nccl.test", self.pattern("Families", "Families/ranks=1,float32=true"))

    def accuracy(self, shape: Shape) -> str:
        shallow = asdict(replace(shape, num_hidden_layers=2))
        errors = self.step(0.25, "accuracy", "shallow", shape=shallow, **self.scale.accuracy)
        detail = "; ".join(f"{e['ours']:.4f} (its bfloat16: {e['theirs']:.4f})" for e in errors)
        # An MoE model's error is a median, which is noisy over so few tokens.
        slack = 2 if shape.num_experts > 1 else 1
        if not all(e["ours"] <= slack * e["theirs"] for e in errors):
            raise Failed(detail)
        return f"logprob error against its float32: {detail}"

    def family(self, shape: dict[str, Any]) -> str:
        self.prepare()
        loads = [self.scale.stream, self.scale.batch][self.scale is REHEARSAL :]
        errors, times = self.step(
            0.3, "family", "shallow", shape=shape, peaks=self.peaks, loads=loads, **self.scale.accuracy
        )
        detail = f"logprob error {errors['ours']:.4f} (its bfloat16: {errors['theirs']:.4f})"
        # Experts and an index choose, which makes both errors noisy.
        if not errors["ours"] <= 2 * errors["theirs"]:
            raise Failed(detail)
        figures = [
            f"{work['requests']} at once: {rate(work, seconds)}, {share:.0%} of the roofline"
            for work, (seconds, share) in zip(loads, times, strict=True)
        ]
        return f"{detail}; {self.figure('; '.join(figures))}"

    def fp8_products(self) -> str:
        """Without cuBLASLt the other rows would still be right, only slower. This test is then skipped."""
        return self.count("cuda.test", "^TestAModelRoundsInputsInTheKernelBefore$")

    def quantized_checkpoints(self) -> str:
        return self.count("nccl.test", self.pattern("Quantized|FP8Cache", "FP8Cache/ranks=2,float32=false"))

    def quantized_accuracy(self, shape: Shape, *forms: str) -> str:
        shallow = asdict(replace(shape, num_hidden_layers=2, vocab_size=min(shape.vocab_size, SMALL_VOCABULARY)))
        errors = self.step(0.25, "quantized_accuracy", "shallow", shape=shallow, forms=forms, **self.scale.accuracy)
        detail = "; ".join(f"{form} {e['ours']:.4f} ({e['theirs']:.4f})" for form, e in errors.items())
        for form, e in errors.items():
            # With FP8, most of both errors is the same rounding, so ours may be the larger by chance.
            slack = 2 if shape.num_experts > 1 else 1.5 if "FP8" in form else 1
            if not e["ours"] <= slack * e["theirs"]:
                raise Failed(detail)
        return f"logprob error against its float32 (and that of its bfloat16, rounding alike): {detail}"

    def prepare(self) -> None:
        if not self.peaks:
            self.peaks = self.step(0.3, "prepare", "deep", shape=asdict(self.scale.shape), size=self.scale.gemm)

    def ceilings(self) -> str:
        self.prepare()
        products = f"{self.peaks['flops'] / 1e12:,.0f} TFLOP/s bf16, {self.peaks['fp8'] / 1e12:,.0f} FP8"
        return self.figure(f"{self.peaks['bandwidth'] / 1e9:,.0f} GB/s copy, {products}")

    def speed(self, work: dict[str, int], target: float) -> str:
        self.prepare()
        seconds, share = self.step(0.2, "lockstep", "deep", peaks=self.peaks, **work)
        if work is self.scale.batch:
            self.ours = seconds
        return self.figure(f"{rate(work, seconds)}, {share:.0%} of the roofline (target {target:.0%})", share >= target)

    def repeats(self) -> str:
        """Kernels overlap, and one that read too early would most likely show here."""
        self.prepare()
        work = self.scale.stream | {"output": self.scale.stream["output"] // 4}
        if not self.step(0.2, "repeat", "deep", **work):
            raise Failed("two runs of one request differ")
        return ""

    def moe_speed(self) -> str:
        self.prepare()
        shape = self.scale.moe
        figures: list[str] = []
        for work in (self.scale.stream, self.scale.batch):
            weights = {} if figures else {"shape": asdict(shape)}
            seconds, share = self.step(0.3, "lockstep", "mixture", peaks=self.peaks, **weights, **work)
            figures.append(f"{work['requests']} at once: {rate(work, seconds)}, {share:.0%} of the roofline")
        return self.figure("; ".join(figures))

    def quantized_speed(self, model: str, weights: str, *cases: tuple[dict[str, int], float]) -> str:
        """Time loads, each against its target, of which 0 is none."""
        self.prepare()
        if self.scale is REHEARSAL:
            cases = cases[-1:]
        making = {} if (self.scratch / model / "tokenizer.json").exists() else {"shape": asdict(self.scale.moe)}
        loads = [work for work, _ in cases]
        results = self.step(0.3, "quantized_speed", model, peaks=self.peaks, weights=weights, loads=loads, **making)
        figures, met = [], True
        for (work, target), (seconds, share) in zip(cases, results, strict=True):
            cache = " with an FP8 cache" if work.get("fp8_cache") else ""
            aim = f" (target {target:.0%})" if target else ""
            figures.append(
                f"{work['requests']} at once{cache}: {rate(work, seconds)}, {share:.0%} of the roofline{aim}"
            )
            met = met and share >= target
        return self.figure("; ".join(figures), met)

    def peer(self, mode: str) -> str:
        self.prepare()
        seconds, _ = self.step(1, "peer", "deep", mode=mode, peaks=self.peaks, **self.scale.batch)
        ratio = f"; Lockstep is {seconds / self.ours:.2f} times as fast (target 2)" if self.ours else ""
        return self.figure(rate(self.scale.batch, seconds) + ratio, seconds >= 2 * self.ours)

    def figure(self, text: str, met: bool = True) -> str:
        if self.scale is REHEARSAL:
            return "rehearsal: no figure"
        if not met:
            raise Slow(text)
        return text


def rate(work: dict[str, int], seconds: float) -> str:
    return f"{work['requests'] * (work['prompt'] + work['output']) / seconds:,.0f} tok/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="use a small model, for the stand-in")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="rows whose names hold any of these")
    args = parser.parse_args()
    scale = REHEARSAL if args.rehearse else FULL
    with tempfile.TemporaryDirectory() as scratch:
        c = Check(args.binaries.resolve(), Path(scratch), scale)
        # What matters most comes first, since the time may run out.
        rows: dict[str, Callable[[], str]] = {
            "doctor": c.doctor,
            "every op against the reference": c.ops,
            "two wide layers against Transformers, on 1 and 2 ranks": lambda: c.accuracy(scale.shape),
            "two layers of experts against Transformers, on 1 and 2 ranks": lambda: c.accuracy(scale.moe),
            "ceilings, and random weights": c.ceilings,
            "one stream, {prompt} in, {output} out".format(**scale.stream): lambda: c.speed(scale.stream, 0.8),
            "batch of {requests}, {prompt} in, {output} out".format(**scale.batch): lambda: c.speed(scale.batch, 0.7),
            "the same bits twice": c.repeats,
            "every family, tiny, on 1 and 2 ranks": c.families,
            "quantised: cuBLASLt takes a model's FP8 products": c.fp8_products,
            "quantised: every format, tiny, on 1 to 3 ranks": c.quantized_checkpoints,
            "quantised: two layers against Transformers": lambda: c.quantized_accuracy(
                scale.packed, "FP8 by channel", "FP8 by block", "int4", "FP8 cache"
            ),
            "quantised: two layers of experts against Transformers": lambda: c.quantized_accuracy(
                scale.moe, "FP8 by block", "int4"
            ),
            "speed of a mixture of experts": c.moe_speed,
            "NCCL collectives": lambda: c.count("nccl.test", "Replay|Staging"),
            "tiny models on NCCL ranks, and a kill": lambda: c.count("e2e.test", "^TestCUDA(Matches|Killed)/_[12]}"),
            "quantised: speed in FP8, and with an FP8 cache": lambda: c.quantized_speed(
                "deep", "FP8", (scale.stream, 0.8), (scale.batch, 0.7), (scale.batch | {"fp8_cache": True}, 0.7)
            ),
            "quantised: speed in int4": lambda: c.quantized_speed(
                "deep", "int4", (scale.stream, 0.65), (scale.batch, 0)
            ),
            "quantised: speed of experts in FP8": lambda: c.quantized_speed(
                "mixture", "FP8", (scale.stream, 0), (scale.batch, 0.7)
            ),
            "quantised: speed of experts in int4": lambda: c.quantized_speed(
                "mixture", "int4", (scale.stream, 0), (scale.batch, 0)
            ),
        }
        rows |= {f"family: the widths of {name}": partial(c.family, shape) for name, shape in scale.families.items()}
        rows |= {
            f"peer: Transformers, {mode} cache": partial(c.peer, mode) for mode in ("dynamic", "static", "continuous")
        }
        for name, work in rows.items():
            if any(word in name for word in args.only):
                c.row(name, work)
    if not c.rows:
        parser.error(f"no row has such a name; the rows are: {'; '.join(rows)}")

    width = max(len(name) for name, _, _ in c.rows)
    print()
    for name, verdict, detail in c.rows:
        print(f"{name:<{width}}  {verdict:<12}  {detail}")
    # A mode of the peer may fail or run out of time through no fault of ours.
    sys.exit(any(v != "ok" and (v == Slow.verdict or not name.startswith("peer")) for name, v, _ in c.rows))


if __name__ == "__main__":
    main()
