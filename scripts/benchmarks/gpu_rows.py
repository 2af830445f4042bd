"""The rows of scripts/gpu-check, and the time that each stage of them is expected to take."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import family_shapes
from gpu_host import ROOT, Failed, Host, NoTime, Slow

SMALL_VOCABULARY = 8192  # makes a head that is quick to write again for each format
CANDIDATES = ("cublaslt", "wgmma-product", "wgmma-attention", "shared-prefix", "half-batches")
PREFILL_FLOPS = 2 * 8189**2 * 4096  # in the longest trial of Llama's attention
FP8 = ("--quantization=fp8", "--kv-cache-dtype=fp8")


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
    dense: Shape
    moe: Shape  # its matrices, like those of packed, are whole blocks of 128 x 128
    packed: Shape
    families: dict[str, dict[str, Any]]
    accuracy: dict[str, int]
    budget: float  # seconds for everything


FULL = Scale(
    dense=Shape(2, 4096, 14336, 32, 8, 128, 32768),  # two layers of Llama-3.1-8B
    moe=Shape(2, 2048, 768, 32, 4, 128, 32768, 128, 8),  # and of Qwen3-30B-A3B
    packed=Shape(2, 4096, 14336, 32, 8, 128, SMALL_VOCABULARY),
    families=family_shapes.FAMILIES,
    accuracy={"requests": 6, "prompt": 3000, "output": 40},
    budget=580,
)
REHEARSAL = Scale(
    dense=Shape(2, 384, 256, 6, 3, 64, 512),
    moe=Shape(2, 128, 128, 4, 2, 64, 512, 6, 2),
    packed=Shape(2, 256, 256, 4, 2, 64, 512),
    families={"a small Qwen3.5": family_shapes.SMALL},
    accuracy={"requests": 3, "prompt": 150, "output": 20},
    budget=3000,
)


@dataclass(frozen=True)
class Row:
    name: str
    work: Callable[[Host], str]


@dataclass(frozen=True)
class Stage:
    seconds: float
    rows: list[Row]
    together: int = 1  # rows that share the GPU
    routine: bool = True  # or else it runs only if --only names it


def describe(host: Host) -> str:
    """Another process on the GPU would spoil every timing."""
    if not host.rehearsal:
        facts = "name,driver_version,clocks.max.sm,clocks.max.memory,power.limit,memory.used"
        host.data["gpu"] = host.run("nvidia-smi", f"--query-gpu={facts}", "--format=csv,noheader").strip()
        if others := host.run("nvidia-smi", "--query-compute-apps=pid,name", "--format=csv,noheader").strip():
            raise Failed(f"other processes use the GPU: {others}")
    report = host.run(host.lockstep, "doctor", "--device=cuda", "--nproc-per-node=1")
    if "WRONG" in report:
        raise Failed("; ".join(" ".join(line.split()) for line in report.splitlines() if "WRONG" in line))
    rates = [" ".join(line.split()) for line in report.splitlines() if "copies at" in line or "in FP8" in line]
    return "" if host.rehearsal else "; ".join([host.data["gpu"], *rates])


def tests(binary: str, whole: str, sample: str, *flags: str) -> Callable[[Host], str]:
    """A rehearsal takes a sample of the tests, which scripts/test-cuda runs anyway."""
    return lambda host: host.tests(binary, sample if host.rehearsal else whole, *flags)


def sanitize(tool: str, host: Host) -> str:
    """That test launches every kernel, those of the candidates too."""
    if host.rehearsal:
        return host.tests("cuda.test", "^TestOverlapCanBeTurnedOff$", under=("env",))
    under = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=9")
    return host.tests("cuda.test", "^TestCheckCoversEveryKernel$", under=under)


def judge(errors: dict[str, dict[str, float]], chooses: bool) -> str:
    """Experts and an index choose, which makes both errors noisy. With FP8, most of both is the same rounding."""
    detail = "; ".join(f"{case} {e['ours']:.4f} ({e['theirs']:.4f})" for case, e in errors.items())
    for case, e in errors.items():
        if not e["ours"] <= (2 if chooses else 1.5 if "FP8" in case else 1) * e["theirs"]:
            raise Failed(detail)
    return f"logprob error against its float32 (and that of its bfloat16): {detail}"


def accuracy(scale: Scale, shape: dict[str, Any], cases: list[str], host: Host) -> str:
    errors = host.step("accuracy", None, shape=shape, cases=cases, **scale.accuracy)
    return judge(errors, "model_type" in shape or shape["num_experts"] > 1)


def published(scale: Scale, folder: Path, host: Host) -> str:
    errors = host.step("accuracy", folder, cases=["1 rank"], **scale.accuracy)
    return judge(errors, "experts" in (folder / "config.json").read_text())


def repeats(scale: Scale, host: Host) -> str:
    """Kernels overlap, and one that read too early would most likely show here."""
    if not host.step("repeat", shape=asdict(scale.dense), requests=1, prompt=8, output=6 * scale.accuracy["output"]):
        raise Failed("two runs of one request differ")
    return ""


@dataclass(frozen=True)
class Load:
    """An argument of --load, and its targets, of which 0 is none."""

    text: str
    rate: float = 0
    share: float = 0  # of the roofline
    # The rate must also be so many times that of this load in another row, if that has run.
    times: tuple[float, str] = (0, "")


@dataclass
class Record:
    """What the rows of speed have found so far."""

    rates: dict[tuple[str, str], float] = field(default_factory=dict)  # by row and load
    failed: set[str] = field(default_factory=set)  # candidates, which later rows leave out


@dataclass(frozen=True)
class Speed:
    name: str
    shape: str
    flags: tuple[str, ...]
    loads: list[Load]
    record: Record

    def __call__(self, host: Host) -> str:
        shape, loads, flags = self.shape, self.loads, list(self.flags)
        if host.rehearsal:
            shape, loads = str(ROOT / "testdata" / "llama-bf16"), [Load("3:20:4:16")]
            flags += ["--max-num-batched-tokens=32", "--max-model-len=160", "--kv-cache-memory-bytes=8MB"]
        if "with candidates" in self.name:
            candidates = ",".join(["all", *(f"no-{name}" for name in self.record.failed)])
            flags += [
                f"--gpu-candidates={candidates}",
                "--gpu-trial-timeout=5m" if host.rehearsal else "--gpu-trial-timeout=40s",
            ]
        flags += [f"--load={load.text}" for load in loads]
        command = [host.lockstep, "bench", "model", shape, "--device=cuda", "--nproc-per-node=1", "--json", *flags]
        figures = host.data["loads"] = [json.loads(line) for line in host.run(*command, partly=True).splitlines()]
        described = [self.describe(load, figure) for load, figure in zip(loads, figures, strict=False)]
        detail = "rehearsal: no figure" if host.rehearsal else "; ".join(text for text, _ in described)
        if failed := re.findall(r"failed its trial.*candidate=(\S+)", host.log.read_text(errors="replace")):
            self.record.failed.update(failed)
            raise Failed(f"the trials of {', '.join(failed)} failed; without them: {detail}")
        if len(figures) < len(loads):
            raise NoTime(f"{detail}; run this row alone with --only")
        if not all(met for _, met in described):
            raise Slow(detail)
        return detail

    def describe(self, load: Load, figure: dict[str, float]) -> tuple[str, bool]:
        whole, middle = figure["output_tokens_per_second"], figure["middle_output_tokens_per_second"]
        self.record.rates[self.name, load.text] = whole
        rate = load.rate or load.times[0] * self.record.rates.get((load.times[1], load.text), 0)
        aim = f" (target {rate:,.0f})" if rate else f" (target {load.share:.0%})" if load.share else ""
        share = figure["share_of_roofline"]
        text = f"{load.text} {whole:,.0f} tok/s, middle {middle:,.0f}, {share:.0%} of the roofline{aim}"
        return f"{text}, {figure['preemptions']} preempted", whole >= rate and share >= load.share


def sweep(host: Host) -> str:
    """Sum up the trials, which the rows of speed have left in the cache."""
    files = sorted(host.logs.glob("lockstep/gpu-trials/*.json"))
    results = host.data["trials"] = [result for file in files for result in json.loads(file.read_text()) or []]
    if wrong := [result["Mismatch"] for result in results if "Mismatch" in result]:
        raise Failed("; ".join(wrong))
    gains = {
        name: [r["Proven"] / r["Seconds"] for r in results if r["Choice"]["Candidate"] == name] for name in CANDIDATES
    }
    parts = [f"{name}: {min(g):.2f} to {max(g):.2f} times, over {len(g)} shapes" for name, g in gains.items() if g]
    if host.rehearsal:
        return f"{len(parts)} candidates suit the small model" if parts else untried(CANDIDATES)
    for r in [r for r in results if (r["Shape"]["Op"], r["Shape"]["Size"]) == ("prefill", 8192)][:1]:
        ours, proven = (PREFILL_FLOPS / r[key] / 1e12 for key in ("Seconds", "Proven"))
        parts.append(f"attention at 8,192 tokens: {ours:.0f} TFLOP/s by wgmma, and {proven:.0f} without (target 500)")
    if missing := [name for name, g in gains.items() if not g]:
        untried(missing, *parts)
    return "; ".join(parts)


def untried(names: Sequence[str], *found: str) -> NoReturn:
    raise Failed("; ".join([f"no trial of {', '.join(names)} has results", *found]))


def checks(scale: Scale) -> list[Row]:
    """What needs no clock, and may therefore share the GPU."""
    dense, moe, packed = asdict(scale.dense), asdict(scale.moe), asdict(scale.packed)
    packed_moe = asdict(replace(scale.moe, vocab_size=scale.packed.vocab_size))
    formats = ["FP8 by channel", "FP8 by block", "int4", "FP8 cache"]
    others = "-test.skip=^Test(Ops|CheckCovers|RunningOutOfMemory)"
    rows: dict[str, Callable[[Host], str]] = {
        "every op against the reference": tests("cuda.test", "^TestOps/default", "^TestOps/default/^Experts$"),
        "sanitizer: memory": partial(sanitize, "memcheck"),
        "sanitizer: races": partial(sanitize, "racecheck"),
        "two wide layers against Transformers": partial(accuracy, scale, dense, ["1 rank", "2 ranks", "deterministic"]),
        "two layers of experts against Transformers": partial(accuracy, scale, moe, ["1 rank", "2 ranks"]),
        "the few-row kernel gives the same bits twice": partial(repeats, scale),
        "the device's other tests": tests("cuda.test", ".", "^TestOverlapCanBeTurnedOff$", others),
        "the plain, float32 and deterministic ops": tests(
            "cuda.test", "^TestOps/(plain|float32|det)/Quick", "^TestOps/plain/^Greedy$"
        ),
        # Without cuBLASLt the other rows would still be right, only slower. This test is then skipped.
        "quantised: cuBLASLt takes FP8 products": tests(
            "cuda.test", *["^TestAModelRoundsInputsInTheKernelBefore$"] * 2
        ),
        "every family and format, tiny": tests(
            "nccl.test", "(Families|Quantized)/ranks=1", "(Quantized|None)/ranks=1,.*true"
        ),
        "deterministic: the same bits alone": tests("nccl.test", "Deterministic/Ranks:1", "OtherGPUsRound"),
        "quantised: two layers against Transformers": partial(accuracy, scale, packed, formats),
        "quantised: experts against Transformers": partial(accuracy, scale, packed_moe, formats[1:3]),
        "NVML's metrics": tests("e2e.test", "^TestCUDAMetrics", "^TestCUDAMetrics"),
    }
    rows |= {f"family: the widths of {n}": partial(accuracy, scale, s, ["1 rank"]) for n, s in scale.families.items()}
    return [Row(name, work) for name, work in rows.items()]


def collectives() -> list[Stage]:
    """Ranks that share a GPU take turns on it, so they run alone. The tests that mostly wait do so together."""
    sample = "^TestAGroupOfOne"
    waits = {name: f"^Test.*{name}" for name in ("TakesNoPart", "Suspension", "KilledDuringReplay")}
    data = tests("nccl.test", "^TestConformance$/(AllToAll|AllGather|AllReduce|Broadcast)$", "Staging")
    rest = {
        "all of the conformance suite": tests("nccl.test", "^TestConformance$", sample),
        "the FP8 cache, and deterministic on two ranks": tests("nccl.test", "FP8Cache|Deterministic/Ranks:2", sample),
        "whole runs, and a kill": tests("e2e.test", "^TestCUDA(Matches|Killed)/_[12]}", "^TestCUDABench"),
    }
    return [
        Stage(
            30,
            [Row("NCCL: each collective", data), Row("NCCL: graphs", tests("nccl.test", "CollectivesReplay", sample))],
        ),
        Stage(25, [Row(f"NCCL: {name}", tests("nccl.test", pattern, sample)) for name, pattern in waits.items()], 3),
        Stage(200, [Row(f"NCCL: {name}", work) for name, work in rest.items()], routine=False),
    ]


def stages(scale: Scale, checkpoint: Path | None) -> list[Stage]:
    """The targets are those for one H100. What matters most comes first."""
    record = Record()

    def speed(seconds: float, name: str, shape: str, flags: tuple[str, ...], *loads: Load) -> Stage:
        return Stage(seconds, [Row(name, Speed(name, shape, flags, list(loads), record))])

    llama, short, shared, stream = "llama-3.1-8b", "1500:128:128", "256:2128:256:2000", "1:8:300"
    plain, at_1000 = "speed: bf16, by default", "1000:1000:1000"
    bf16 = Load("2000:128:128", 18_500), Load("230:1000:1000", 8_500), Load("250:2048:128", 2_100)
    fp8 = Load("4000:128:128", 33_000), Load("920:1000:1000", 17_500), Load("500:2048:128", 3_900)
    given = Row("a published checkpoint against Transformers", partial(published, scale, checkpoint or Path()))
    more = [
        speed(150, "more: gpt-oss, with candidates", "gpt-oss-20b", (), Load(at_1000, 11_557)),
        speed(150, "more: Qwen3.5 in FP8, with candidates", "qwen3.5-35b-a3b", FP8, Load(at_1000, share=0.7)),
        speed(400, "more: a long queue, with candidates", llama, (), Load("3000:1000:1000", 8_500)),
    ]
    return [
        Stage(20, [Row("the GPU, and doctor", describe)]),
        Stage(100, checks(scale), together=8),
        Stage(60, [given] if checkpoint else []),
        speed(30, plain, llama, (), Load(short), Load(shared), Load(stream, share=0.85)),
        speed(12, "speed: FP8, by default", llama, FP8, Load(stream, share=0.8), Load(short)),
        speed(100, "speed: bf16, with candidates", llama, (), Load(shared, times=(2.5, plain)), *bf16),
        speed(125, "speed: FP8, with candidates", llama, FP8, *fp8),
        speed(50, "speed: experts in FP8, with candidates", "qwen3-30b-a3b", FP8, Load("500:1000:300", share=0.7)),
        Stage(1, [Row("the sweep of candidates", sweep)]),
        *collectives(),
        speed(25, "speed: deterministic", llama, ("--deterministic",), Load(short, times=(0.85, plain))),
        speed(10, "speed: int4", llama + "-int4", (), Load(stream, share=0.65)),
        *(replace(stage, routine=False) for stage in more),
    ]
