"""Time Lockstep and its peers in turn, on the same cores, weights and requests.

Where there are several peers or ways to run them, each first gets one run, in the heats. Those that come close to the
fastest then take turns with Lockstep. Rates count prompt plus output tokens, and every run has prompts that no cache
has seen.
"""

import argparse
import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import ceilings
import gpu_steps
import peers
import workloads
from contenders import Lockstep, Run, Workload
from installs import cached
from report import record, spread, verdict
from roofline import Decoder

ROWS = tuple(workloads.ROWS)
# Lockstep's --dtype for each of the peers', and the bytes of an element in its KV cache.
DTYPES = {"float32": "float32", "bfloat16": "auto"}
KV_WIDTHS = {"float32": 4, "bfloat16": 2}
CLOSE = 0.85  # of the best rate in the heats
REACHABLE = 0.88  # of the machine's limit; no target asks for more
WARM_UP_TOKENS = 512

Peer = Callable[[Workload, int], Run]
Rates = dict[str, list[float]]  # of each contender, in each of its runs


def folder(model: str) -> Path:
    """A model's folder, given that or its name."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def random_model(shape: dict[str, Any]) -> Path:
    return cached("random-model", shape, lambda folder: gpu_steps.make(folder, shape))


def vocabulary(model: Path) -> int:
    return int(json.loads((model / "config.json").read_text())["vocab_size"])


def rate(name: str, run: Run, work: Workload) -> float:
    if [len(output) for output in run.outputs] != work.lengths:
        raise SystemExit(f"{name} did not generate the tokens asked for, so the rates are not comparable")
    return work.tokens / run.seconds


def warm_up(peer: Peer, work: Workload) -> None:
    length = max(WARM_UP_TOKENS // len(work.prompts), 4)
    peer(Workload([prompt[::-1][:length] for prompt in work.prompts], min(work.output, 3), work.reusable), work.context)


def leaders(rates: Rates) -> list[str]:
    return [name for name, each in rates.items() if each[0] >= CLOSE * max(rates.values())[0]]


def check(name: str, theirs: Run, ours: Run, share: float) -> None:
    """Rounding tips near ties, and answers then part for good, so only a share of the first tokens must agree."""
    alike = sum(a[0] == b[0] for a, b in zip(theirs.outputs, ours.outputs, strict=True))
    if alike < len(ours.outputs) * share:
        raise SystemExit(f"{name} and Lockstep start only {alike} of {len(ours.outputs)} answers alike; one is wrong")


class Comparison:
    """One row in one dtype."""

    def __init__(self, key: str, row: workloads.Row, model: Path, dtype: str, lockstep: Lockstep, seed: int) -> None:
        self.key, self.row, self.model, self.dtype, self.lockstep = key, row, model, dtype, lockstep
        self.work = row.work(vocabulary(model), seed)
        self.heats: Rates = {}
        self.medians: dict[str, float] = {}  # of the rates of Lockstep and the finalists, once they are reported

    def heat(self, name: str, peer: Peer) -> None:
        warm_up(peer, self.work)
        self.heats[name] = [rate(name, peer(self.work, self.work.context), self.work)]

    def decoder(self) -> Decoder:
        return Decoder.read(self.model)

    def limit(self) -> float:
        """The highest rate that the ceilings allow, as they are just now."""
        found, decoder = ceilings.measure(self.row.avx2), self.decoder()
        flops = found[self.dtype if decoder.width == 2 else "float32"]
        return self.work.tokens / decoder.least_seconds(self.work, flops, found["bandwidth"], KV_WIDTHS[self.dtype])

    def final(self, finalists: dict[str, Peer], rounds: int) -> None:
        print(f"{self.key}: {self.row.title}; {self.dtype}; {ceilings.CORES} cores", flush=True)
        theirs: dict[str, list[Run]] = {name: [] for name in finalists}
        ours: list[Run] = []
        limits: list[float] = []
        for peer in finalists.values():
            warm_up(peer, self.work)
        for i in range(rounds):
            work = self.work.shifted(1 + i, vocabulary(self.model))
            for name, peer in finalists.items():
                theirs[name].append(peer(work, work.context))
            limits.append(self.limit())  # first, for the memory that it frees; see ceilings.measure
            ours.append(self.lockstep.run(work))
        self.report(theirs, ours, limits)

    def report(self, finalists: dict[str, list[Run]], runs: list[Run], limits: list[float]) -> None:
        theirs = {name: [rate(name, run, self.work) for run in each] for name, each in finalists.items()}
        for name, each in self.heats.items():
            if name not in theirs:
                print(f"  {name}: {each[0]:,.0f} tok/s in the heats")
        for name, each in theirs.items():
            same = sum(a == b for a, b in zip(finalists[name][0].outputs, runs[0].outputs, strict=True))
            print(f"  {name}: {spread(each)} tok/s; {same} of {len(self.work.prompts)} answers equal Lockstep's")
        ours = [rate("Lockstep", run, self.work) for run in runs]
        whole = [self.work.tokens / run.command_seconds for run in runs if run.command_seconds]
        print(f"  Lockstep: {spread(ours)} tok/s; {spread(whole)} with start-up")

        self.medians = {name: statistics.median(each) for name, each in (theirs | {"Lockstep": ours}).items()}
        if theirs:
            best = max(theirs, key=self.medians.__getitem__)
            self.report_ratio(ours, best, theirs[best], limits)
        shares = [100 * a / b for a, b in zip(ours, limits, strict=True)]
        line = f"  {spread(shares)}% of the limit of {spread(limits)} tok/s"
        print(line + (f"; {verdict(shares, self.row.share, '%')}" if self.row.share else ""), flush=True)
        if self.work.reusable:
            reused = [100 * run.cached / self.work.reusable for run in runs]
            print(f"  {spread(reused, 1)}% of reusable tokens reused; {verdict(reused, 95, '%')}", flush=True)
        title = f"{self.row.title}; {self.dtype}"
        values = {"Lockstep": ours} | self.heats | theirs
        record(f"{self.key}/{self.dtype}", title, "tokens/s", values, limit=round(statistics.median(limits)))

    def report_ratio(self, ours: list[float], peer: str, theirs: list[float], limits: list[float]) -> None:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        line = f"  {spread(ratios, 2)} times {peer}"
        if self.row.times:
            room = statistics.median(REACHABLE * a / b for a, b in zip(limits, theirs, strict=True))
            line += f"; {verdict(ratios, min(self.row.times, room), 'x', 2)}"
            line += f" ({self.row.times}x would pass {REACHABLE:.0%} of the limit)" if room < self.row.times else ""
        print(line)


def compete(
    setups: list[peers.Setup],
    contest: peers.Contest,
    comparisons: Sequence[Comparison],
    lockstep: Lockstep,
    rounds: int,
) -> None:
    """A peer starts once for all the rows, and ends as soon as it leads in none, which frees its memory."""
    running: dict[str, Peer] = {}
    exits: dict[str, contextlib.ExitStack] = {}
    probe = Workload.random(16, 8, 2, vocabulary(contest.model), seed=0)
    expected = lockstep.run(probe)
    with contextlib.ExitStack() as stack:
        for setup in setups:
            exits[setup.name] = stack.enter_context(contextlib.ExitStack())
            running[setup.name] = exits[setup.name].enter_context(peers.started(setup, contest))
            answers = running[setup.name](probe, probe.context)
            if not contest.bits:  # each rounds its weights in its own way, and the perplexity row checks the result
                # In a random mixture of many experts, rounding often changes the choice.
                check(setup.name, answers, expected, 1 / 4 if contest.newer else 1 / 2)
            if len(setups) <= 2 or rounds == 1:  # heats would cost more than they save
                continue
            for comparison in comparisons:
                comparison.heat(setup.name, running[setup.name])
            for name in running.keys() - {name for each in comparisons for name in leaders(each.heats)}:
                del running[name]
                exits[name].close()
        for comparison in comparisons:
            comparison.final({name: running[name] for name in leaders(comparison.heats) or running}, rounds)


def run(rows: list[str], args: argparse.Namespace) -> None:
    groups: dict[tuple[Path, str, bool], list[Comparison]] = defaultdict(list)
    for key in rows:
        row = workloads.ROWS[key]
        if row.avx2 and "avx2" not in ceilings.features():
            raise SystemExit("this processor has no AVX2; leave that row out")
        model = random_model(row.shape) if row.shape else folder(args.model)
        for dtype in ["float32"] if row.avx2 else args.dtypes:
            kernels = ["--cpu-kernels=avx2"] if row.avx2 else []
            flags = ["--device=cpu", f"--dtype={DTYPES[dtype]}", *kernels, *args.flags]
            lockstep = Lockstep(args.lockstep, model, flags)
            groups[model, dtype, row.avx2].append(Comparison(key, row, model, dtype, lockstep, args.seed))
    for (model, dtype, avx2), comparisons in groups.items():
        context = max(each.work.context for each in comparisons)
        contest = peers.Contest(model, dtype, context, avx2, args.modes)
        setups = [setup for name in args.peers for setup in peers.PEERS[name](contest)]
        if not setups:
            raise SystemExit(f"none of those peers can run {comparisons[0].key}; name another in --peers")
        compete(setups, contest, [] if args.prepare else comparisons, comparisons[0].lockstep, args.rounds)
