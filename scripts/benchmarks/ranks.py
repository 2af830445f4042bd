"""What ranks cost: throughput as the same cores are split among more of them, private memory, and CPU time when idle."""

import argparse
import contextlib
import json
import math
import os
import re
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import models
from ceilings import CORES
from contenders import Lockstep, Workload
from report import record, spread, verdict
from roofline import Decoder
from tasks import running
from workloads import BATCH

ROWS = ("scaling", "rank-memory", "idle")
IDLE_SECONDS = 5


def rank_pids(launcher: int) -> list[int]:
    """The processes under a launcher that have no children of their own."""
    children = [
        int(pid) for file in Path(f"/proc/{launcher}/task").glob("*/children") for pid in file.read_text().split()
    ]
    return [pid for child in children for pid in rank_pids(child) or [child]]


def private_bytes(pid: int) -> int:
    """What is resident and not backed by a file, which includes the memory that ranks share for collectives."""
    fields = re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return 1024 * sum(map(int, fields))


def cpu_seconds(pid: int) -> float:
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def scaling(model: Path, work: Workload, dtype: str, args: argparse.Namespace) -> None:
    print(f"scaling: the batch row on {CORES} cores; {dtype}", flush=True)
    flags = ["--device=cpu", f"--dtype={models.DTYPES[dtype]}", *args.flags]
    # The ranks of each layout, the layout that it is held against, and its target as a percentage of that.
    layouts = ((1, None, 0), (2, 1, 95), (4, 2, 50))
    rates: dict[int, list[float]] = {ranks: [] for ranks, _, _ in layouts}
    for _ in range(args.rounds):
        for ranks, each in rates.items():
            run = Lockstep(args.lockstep, model, [f"--nproc-per-node={ranks}", *flags]).run(work)
            each.append(models.rate("Lockstep", run, work))
    for ranks, base, target in layouts:
        line = f"  --nproc-per-node {ranks}: {spread(rates[ranks])} tok/s"
        if base:
            shares = [100 * a / b for a, b in zip(rates[ranks], rates[base], strict=True)]
            line += f", {spread(shares)}% of the rate with {base}; {verdict(shares, target, '%')}"
        print(line, flush=True)
    values = {f"--nproc-per-node {ranks}": each for ranks, each in rates.items()}
    record(f"scaling/{dtype}", f"the batch row; {dtype}", "tokens/s", values)


def peak_private_bytes(command: list[str], work: Workload) -> int:
    """Of the rank that has most, sampled while the command answers a workload."""
    peak = 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        source = Path(folder, "in.jsonl")
        source.write_text("".join(json.dumps(line) + "\n" for line in Lockstep.lines(work)))
        with subprocess.Popen([*command, "-i", source, "-o", Path(folder, "out.jsonl")], stderr=log) as job:
            while job.poll() is None:
                with contextlib.suppress(OSError):  # a process has ended
                    peak = max([peak, *map(private_bytes, rank_pids(job.pid))])
                time.sleep(0.05)
        if job.returncode != 0:
            log.seek(0)
            raise SystemExit(f"lockstep failed:\n{log.read()}")
    return peak


def weigh(
    lockstep: Lockstep, decoder: Decoder, weights: float, kv_width: int, work: Workload, rounds: int
) -> dict[str, list[float]]:
    """Holds the peaks of 1 and 2 ranks to their share of some bytes of weights, and returns them in MB."""
    values = {}
    for ranks in (1, 2):
        command = [*lockstep.command, f"--nproc-per-node={ranks}"]
        peaks = values[f"--nproc-per-node {ranks}"] = [peak_private_bytes(command, work) / 1e6 for _ in range(rounds)]
        heads = math.ceil(decoder.kv_heads / ranks) / decoder.kv_heads  # a KV head is never split
        share, kv = weights / ranks / 1e6, work.tokens * decoder.kv_elements * kv_width * heads / 1e6
        print(
            f"  --nproc-per-node {ranks}: {spread(peaks)} MB, for {share:.0f} of weights and {kv:.0f} of KV; "
            f"{verdict(peaks, 1.15 * share + kv + 100, ' MB', most=True)}",
            flush=True,
        )
    return values


def rank_memory(model: Path, work: Workload, dtype: str, args: argparse.Namespace) -> None:
    print(f"rank-memory: the largest rank's private memory, at its peak in the batch row; {dtype}", flush=True)
    lockstep = Lockstep(args.lockstep, model, ["--device=cpu", f"--dtype={models.DTYPES[dtype]}", *args.flags])
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    values = weigh(lockstep, Decoder.read(model), weights, models.KV_WIDTHS[dtype], work, args.rounds)
    record(f"rank-memory/{dtype}", f"a rank's private memory; {dtype}", "MB", values)


def idle(model: Path, args: argparse.Namespace) -> None:
    print(f"idle: the busier of a server's 2 ranks, with a model loaded and no work, over {IDLE_SECONDS} s", flush=True)
    with tempfile.TemporaryDirectory() as state:
        command = [str(args.lockstep), "serve", "--listen=127.0.0.1:0", f"--state={state}", f"--model={model}"]
        command += ["--device=cpu", "--nproc-per-node=2", *args.flags]
        with running(command, secrets.token_hex(), "(ready for work)"):
            pids, shares = rank_pids(os.getpid()), []
            if len(pids) != 2:
                raise SystemExit(f"found {len(pids)} ranks in place of 2")
            time.sleep(1)  # loading leaves garbage to collect
            for _ in range(args.rounds):
                before = {pid: cpu_seconds(pid) for pid in pids}
                time.sleep(IDLE_SECONDS)
                shares.append(100 * max(cpu_seconds(pid) - before[pid] for pid in pids) / IDLE_SECONDS)
    print(f"  {spread(shares, 2)}% of a core; {verdict(shares, 1, '%', most=True)}", flush=True)
    record("idle", "an idle rank", "% of a core", {"Lockstep": shares})


def run(rows: list[str], args: argparse.Namespace) -> None:
    model = models.folder(args.model)
    work = BATCH(models.vocabulary(model), args.seed)
    for row, measure in (("scaling", scaling), ("rank-memory", rank_memory)):
        for dtype in args.dtypes if row in rows else ():
            measure(model, work, dtype, args)
    if "idle" in rows:
        idle(model, args)
