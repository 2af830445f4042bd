"""What the input's size costs: a file of a million lines."""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import models
from launch import status
from report import spread

ROWS = ("million",)

FEW_LINES, MANY_LINES = 10_000, 1_000_000
RESULTS = 64  # after which a run is weighed and stopped


def write_requests(path: Path, lines: int) -> None:
    system = {"role": "system", "content": "You are a helpful assistant. Answer with a number and nothing else."}
    with path.open("w") as out:
        for i in range(lines):
            body = {"messages": [system, {"role": "user", "content": f"What is {i} plus one?"}], "max_tokens": 1}
            line = {"custom_id": f"request-{i}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=out)


def descendants(root: int) -> list[int]:
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            parents[int(entry.name)] = status(int(entry.name), "PPid")
    found, generation = [], [root]
    while generation := [pid for pid, parent in parents.items() if parent in generation]:
        found += generation
    return found


def peak_bytes(root: int) -> int:
    """The sum of the peak resident memory of a process and of each of its descendants."""
    return 1024 * sum(status(pid, "VmHWM") for pid in [root, *descendants(root)])


def start_job(command: list[str], source: Path, stored: str = "out.jsonl") -> tuple[float, int]:
    """The seconds from a command's start to its first result, and its peak memory some results later."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        results = Path(folder, f"{stored}.partial", "000001.jsonl")
        start = time.perf_counter()
        with subprocess.Popen([*command, "-i", source, "-o", Path(folder, "out.jsonl")], stderr=log) as job:

            def await_results(count: int) -> None:
                while not results.exists() or results.read_bytes().count(b'"error":null') < count:
                    if job.poll() is not None:
                        log.seek(0)
                        raise SystemExit(f"lockstep ended too soon:\n{log.read()}")
                    time.sleep(0.01)

            try:
                await_results(1)
                first = time.perf_counter() - start
                await_results(RESULTS)
                return first, peak_bytes(job.pid)
            finally:
                job.terminate()


def million(args: argparse.Namespace) -> None:
    command = [str(args.lockstep), "run", "--model", str(models.folder(args.model)), *args.flags]
    with tempfile.TemporaryDirectory() as folder:
        few, many = Path(folder, "few.jsonl"), Path(folder, "many.jsonl")
        write_requests(few, FEW_LINES)
        write_requests(many, MANY_LINES)
        print(f"million: {MANY_LINES:,} chat requests ({many.stat().st_size / 1e6:.0f} MB) against {FEW_LINES:,}")
        start_job(command, few)  # warms the page cache, and the record of the weights' digest
        rounds = [(start_job(command, few), start_job(command, many)) for _ in range(args.rounds)]
    for lines, runs in zip((FEW_LINES, MANY_LINES), zip(*rounds, strict=True), strict=True):
        seconds, megabytes = spread([first for first, _ in runs], 2), spread([peak / 1e6 for _, peak in runs])
        print(f"  {lines:,} lines: first result after {seconds} s; peak memory {megabytes} MB")
    more = [(large - small) / (MANY_LINES - FEW_LINES) for (_, small), (_, large) in rounds]
    print(f"  {spread(more)} bytes more for each line", flush=True)


def run(rows: list[str], args: argparse.Namespace) -> None:
    if "million" in rows:
        million(args)
