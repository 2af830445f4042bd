"""Quantised weights: speed beside the peers' modes of the same width, a rank's memory, and the time to load."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import ceilings
import models
import precisions
import ranks
import workloads
from contenders import Workload
from precisions import Precision
from report import record, spread
from roofline import Decoder
from workloads import Row

BATCH, STREAM = "quantized", "quantized-decode"
ROWS = (BATCH, STREAM, "quantized-memory", "quantized-load")
QUANTIZED = ("int8", "fp8", "W4A8", "W4A16")  # the first of each width is held to the targets

SMALL = {BATCH: workloads.ROWS["batch"], STREAM: replace(workloads.ROWS["decode"], times=1.3, share=None)}
LARGE = {
    BATCH: replace(workloads.ROWS["large"], times=2),
    STREAM: Row("1.2B parameters, one stream, 8 tokens in, 64 out", partial(Workload.random, 1, 8, 64), times=1.3),
}


def row_for(key: str, size: str) -> Row:
    return (SMALL if size in precisions.REAL else LARGE)[key]


class Comparison(models.Comparison):
    """One row on one model, at one of Lockstep's precisions."""

    def __init__(self, key: str, size: str, precision: Precision, args: argparse.Namespace) -> None:
        model = precisions.model(size)
        lockstep = precision.lockstep(model, args)
        super().__init__(f"{key}/{size}", row_for(key, size), model, precision.name, lockstep, args.seed)
        self.precision = precision

    def limit(self) -> float:
        found = ceilings.measure()
        decoder = replace(Decoder.read(self.model), width=self.precision.weight_width(self.model))
        attention = found["float32" if self.precision.arithmetic == "float32" else "bfloat16"]
        products = found[self.precision.arithmetic]
        seconds = decoder.least_seconds(self.work, attention, found["bandwidth"], self.precision.kv_width, products)
        return self.work.tokens / seconds

    def compare_with(self, other: "Comparison") -> None:
        """Prints this one's rate as a multiple of the fastest peer's in a comparison that had peers."""
        theirs = {name: rate for name, rate in other.medians.items() if name != "Lockstep"}
        if theirs:
            best = max(theirs, key=theirs.__getitem__)
            print(f"  {self.medians['Lockstep'] / theirs[best]:.2f} times {best}, above", flush=True)


def speed(keys: list[str], size: str, bits: int, chosen: list[Precision], args: argparse.Namespace) -> None:
    """The first precision takes turns with the peers. The others, and those of 16 bits, get one run."""
    first, *others = ([Comparison(key, size, precision, args) for key in keys] for precision in chosen)
    context = max(each.work.context for each in first)
    contest = precisions.contest(size, context, bits)
    setups = precisions.peer_setups(contest, args) if bits in precisions.WIDTHS else []
    if args.prepare:
        models.compete(setups, contest, [], first[0].lockstep, args.rounds)
        for comparisons in others:
            comparisons[0].lockstep.run(Workload([[1]], 1))
        return
    models.compete(setups, contest, first, first[0].lockstep, args.rounds if bits in precisions.WIDTHS else 1)
    for comparisons in others:
        for comparison, leader in zip(comparisons, first, strict=True):
            comparison.final({}, rounds=1)
            comparison.compare_with(leader)


def memory(size: str, args: argparse.Namespace) -> None:
    model, row = precisions.model(size), row_for(BATCH, size)
    work = row.work(models.vocabulary(model), args.seed)
    for precision in precisions.chosen(args, QUANTIZED):
        title = f"{size}, {precision.name}"
        print(f"quantized-memory: the largest rank's private memory, at its peak in the batch; {title}", flush=True)
        lockstep, weights = precision.lockstep(model, args), precision.stored_bytes(model)
        values = ranks.weigh(lockstep, Decoder.read(model), weights, precision.kv_width, work, args.rounds)
        record(f"quantized-memory/{size}/{precision.name}", f"a rank's private memory; {title}", "MB", values)


def load(size: str, args: argparse.Namespace) -> None:
    print(f"quantized-load: seconds for a job of one token, with the model in the page cache; {size}", flush=True)
    model = precisions.model(size)
    chosen = [precisions.PRECISIONS["auto"], *precisions.chosen(args, QUANTIZED)]
    commands = {precision.name: precision.lockstep(model, args) for precision in chosen}
    rounds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 + args.rounds):
        for name, lockstep in commands.items():
            rounds[name].append(lockstep.answer(lockstep.lines(Workload([[1]], 1)))[1])
    seconds = {name: each[1:] for name, each in rounds.items()}  # the first may read and hash the weights
    for name, each in seconds.items():
        added = statistics.median(each) - statistics.median(seconds["auto"])
        print(f"  {name}: {spread(each, 2)}" + ("" if name == "auto" else f", {added:+.2f} on auto"), flush=True)
    record(f"quantized-load/{size}", f"a job of one token; {size}", "s", seconds)


def run(rows: list[str], args: argparse.Namespace) -> None:
    keys = [key for key in rows if key in (BATCH, STREAM)]
    for size in args.sizes:
        for bits in (*args.widths, 16) if keys else ():
            if chosen := [each for each in precisions.chosen(args, (*QUANTIZED, "auto")) if each.bits == bits]:
                speed(keys, size, bits, chosen, args)
        for row, measure in (("quantized-memory", memory), ("quantized-load", load)):
            if row in rows and not args.prepare:
                measure(size, args)
