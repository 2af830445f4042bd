"""What Lockstep adds to each task of a user's own handler."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import spread

ROWS = ("handler",)

TASKS, RANKS = 20_000, 2
MOST_BYTES = 20_000_000  # of text in a job
HELPER = Path(__file__).resolve().parents[2] / "python"
NO_OP = "from lockstep_handler import Handler; Handler().serve()"
ALL_STEPS = """
from lockstep_handler import Handler
class Steps(Handler):
    def preprocess(self, item): return item.params
    def process(self, batch): return batch
    def postprocess(self, item, result): return result
Steps().serve()
"""
# The code, the batch size, and the bytes of text in each task.
CASES = {
    "no-op": (NO_OP, 1, 0),
    "with a preprocess, whose outcome the ranks agree on": (ALL_STEPS, 1, 0),
    "the same in batches of 32": (ALL_STEPS, 32, 0),
    "one at a time, with 10 kB in and out": (ALL_STEPS, 1, 10_000),
    "with 100 kB": (ALL_STEPS, 1, 100_000),
}


def milliseconds_a_task(lockstep: Path, source: Path, tasks: int, code: str, batch: int) -> float:
    """Over the whole command, from its start to its exit."""
    output = source.with_name("out.jsonl")
    command = [str(lockstep), "run", "--handler", shlex.join([sys.executable, "-c", code]), "--overwrite"]
    command += ["--nproc-per-node", str(RANKS), "--batch-size", str(batch), "-i", str(source), "-o", str(output)]
    env = os.environ | {"PYTHONPATH": str(HELPER)}
    start = time.perf_counter()
    job = subprocess.run(command, env=env, check=False, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    if job.returncode != 0 or output.read_bytes().count(b'"error":null') != tasks:
        raise SystemExit(f"lockstep failed:\n{job.stderr}")
    return seconds * 1000 / tasks


def run(rows: list[str], args: argparse.Namespace) -> None:
    print(f"handler: tasks through lockstep run and a Python handler on {RANKS} ranks, start-up included")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        for name, (code, batch, size) in CASES.items():
            tasks = min(TASKS, MOST_BYTES // max(size, 1))
            source.write_text("".join(f'{{"number": {i}, "text": "{"x" * size}"}}\n' for i in range(tasks)))
            rounds = [milliseconds_a_task(args.lockstep, source, tasks, code, batch) for _ in range(args.rounds)]
            print(f"  {name}: {spread(rounds, 3)} ms for each of {tasks:,}", flush=True)
