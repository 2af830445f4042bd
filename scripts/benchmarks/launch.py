"""Time the start of a job, and weigh its launcher, beside Open MPI and torchrun. All traffic is on loopback."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import open_mpi
from installs import call
from open_mpi import ON_LOOPBACK, OpenMPI
from report import record, spread, verdict

ROWS = ("launch", "launch-scale", "launcher-memory")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
GLOO_BARRIER = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
ENV = open_mpi.ENV | {"OMP_NUM_THREADS": "1"}

Commands = dict[str, list[str]]


def milliseconds(command: list[str]) -> float:
    return float(call(*ON_LOOPBACK, sys.executable, Path(__file__).with_name("launch_timer.py"), *command, env=ENV))


def status(pid: int, field: str) -> int:
    return int(re.findall(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[0])


def megabytes(launcher: list[str]) -> float:
    """The resident memory of a launcher and every process between it and its two ranks.

    Those run one executable, so the pages of files count once.
    """
    command = [*ON_LOOPBACK, *launcher, "sh", "-c", "echo $PPID; exec sleep 600"]
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        try:
            assert job.stdout
            pids = {job.pid}
            for _ in range(2):
                pid = int(job.stdout.readline())
                while pid not in pids:
                    pids.add(pid)
                    pid = status(pid, "PPid")
            time.sleep(0.5)  # the launcher may still be starting its threads
            private = sum(status(pid, "RssAnon") + status(pid, "RssShmem") for pid in pids)
            return (private + max(status(pid, "RssFile") for pid in pids)) * 1024 / 1e6
        finally:
            job.terminate()


def compare(
    measure: Callable[[list[str]], float], unit: str, commands: Commands, rounds: int
) -> dict[str, list[float]]:
    """Returns each contender's figures, and prints them beside Lockstep's."""
    runs = [{name: measure(command) for name, command in commands.items()} for _ in range(rounds)]
    values = {name: [run[name] for run in runs] for name in commands}
    for name, each in values.items():
        line = f"  {name}: {spread(each, 1)} {unit}"
        if name != "Lockstep":
            line += f", {spread([run[name] / run['Lockstep'] for run in runs], 2)} times as much"
        print(line, flush=True)
    return values


def starts(ranks: int, mpis: list[OpenMPI], more: Commands, args: argparse.Namespace) -> list[float]:
    """Returns how many times as fast as the faster Open MPI Lockstep was."""
    title = f"start {ranks} ranks, one barrier, exit"
    print(f"launch: {title}", flush=True)
    ours = [str(args.lockstep), "bench", "collective", "--op=barrier", "--iters=1", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        theirs = {mpi.name: [*mpi.mpirun(ranks=ranks), mpi.build("launch_mpi.c", Path(folder))] for mpi in mpis}
        commands = {"Lockstep": ours, **theirs, **more}
        for command in commands.values():
            milliseconds(command)  # warms the page cache
        times = compare(milliseconds, "ms", commands, args.rounds)
    record(f"launch/{ranks}", title, "ms", times)
    return open_mpi.lead_over_faster(times)


def run(rows: list[str], args: argparse.Namespace) -> None:
    mpis = open_mpi.installations()
    lockstep = [str(args.lockstep), "launch", "--nproc-per-node=2"]
    torchrun = [*TORCHRUN, "--no-python"]
    if "launch" in rows:
        gloo = [sys.executable, "-c", GLOO_BARRIER]
        more = {"torchrun, PyTorch's ranks": torchrun + gloo, "lockstep launch, PyTorch's ranks": lockstep + gloo}
        ratios = starts(2, mpis, more, args)
        print(f"  {spread(ratios, 1)} times as fast as the faster Open MPI; {verdict(ratios, 10, 'x')}", flush=True)
    for ranks in (8, 32) if "launch-scale" in rows else ():
        starts(ranks, mpis, {}, args)
    if "launcher-memory" in rows:
        title = "a launcher's resident memory, with 2 idle ranks"
        print(f"launcher-memory: {title}", flush=True)
        launchers = {"Lockstep": lockstep, **{mpi.name: mpi.mpirun() for mpi in mpis}, "torchrun": torchrun}
        sizes = compare(megabytes, "MB", launchers, args.rounds)
        print(f"  {verdict(sizes['Lockstep'], 30, ' MB', most=True)}", flush=True)
        record("launcher-memory", title, "MB", sizes)
