"""Time a barrier and all-reduces, beside Open MPI and Gloo.

Gloo has only TCP, so its figures are the same in both rows of two ranks. All traffic is on loopback.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import open_mpi
from installs import call
from open_mpi import ON_LOOPBACK, OpenMPI
from report import record, spread, verdict

# The bytes of each all-reduce, after 0 for the barrier.
SIZES = (0, 4 << 10, 64 << 10, 1 << 20, 16 << 20)
GLOO = Path(__file__).with_name("collectives_gloo.py")


@dataclass(frozen=True)
class Row:
    """Targets say how many times as fast as a peer Lockstep is to be, by size."""

    ranks: int
    transport: str
    btl: str  # Open MPI's name for the transport
    over_mpi: dict[int, int]
    over_gloo: dict[int, int]


ROWS = {
    "collective-shm": Row(2, "auto", "vader", dict(zip(SIZES, (2, 4, 4, 4, 2), strict=True)), {}),
    "collective-tcp": Row(2, "tcp", "tcp", dict.fromkeys(SIZES[1:], 1), dict.fromkeys(SIZES[1:], 2)),
    "collective-crowded": Row(2 * len(os.sched_getaffinity(0)), "auto", "vader", {}, {}),
}


def microseconds(commands: list[list[str]]) -> dict[int, float]:
    """Runs commands that print NAME BYTES MICROSECONDS, and returns the figure for each size."""
    output = "".join(call(*ON_LOOPBACK, *command, env=open_mpi.ENV) for command in commands)
    return {int(size): float(figure) for _, size, figure in map(str.split, output.splitlines())}


def contenders(row: Row, lockstep: Path, programs: dict[OpenMPI, str]) -> dict[str, list[list[str]]]:
    sizes, ranks = [str(size) for size in SIZES], f"--nproc-per-node={row.ranks}"
    ours = [str(lockstep), "bench", "collective", ranks, f"--transport={row.transport}"]
    ours.append("--plaintext-collectives")  # as the peers send
    return {
        "Lockstep": [[*ours, "--op=barrier"], *([*ours, "--op=allreduce", f"--bytes={size}"] for size in sizes[1:])],
        **{mpi.name: [[*mpi.mpirun(row.btl, row.ranks), program, *sizes]] for mpi, program in programs.items()},
        "Gloo": [[str(lockstep), "launch", ranks, "--", sys.executable, str(GLOO), *sizes]],
    }


def compare(key: str, commands: dict[str, list[list[str]]], rounds: int) -> None:
    row = ROWS[key]
    runs = [{name: microseconds(each) for name, each in commands.items()} for _ in range(rounds)]
    for size in SIZES:
        title = f"all-reduce of {size >> 10:,} KiB" if size else "barrier"
        times = {name: [run[name][size] for run in runs] for name in commands}
        print(f"  {title}")
        for name, each in times.items():
            print(f"    {name}: {spread(each, 3 if each[0] < 1 else 1)} µs")
        for peer, ratios, targets in (
            ("the faster Open MPI", open_mpi.lead_over_faster(times), row.over_mpi),
            ("Gloo", [run["Gloo"][size] / run["Lockstep"][size] for run in runs], row.over_gloo),
        ):
            line = f"    {spread(ratios, 2)} times as fast as {peer}"
            print(line + (f"; {verdict(ratios, targets[size], 'x')}" if size in targets else ""), flush=True)
        record(f"{key}/{size}", f"{title}; {row.ranks} ranks", "µs", times)


def run(rows: list[str], args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        programs = {mpi: mpi.build("collectives_mpi.c", Path(folder)) for mpi in open_mpi.installations()}
        for key in rows:
            print(f"{key}: {ROWS[key].ranks} ranks, float32; each call includes rewriting the buffer", flush=True)
            compare(key, contenders(ROWS[key], args.lockstep, programs), args.rounds)
