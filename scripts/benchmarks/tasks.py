"""Time no-op tasks through `serve`, which stores each durably, beside Scaler, which keeps them in memory.

All traffic is on loopback. The state is in the user's cache folder, since a temporary one may be in memory.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import secrets
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from installs import CACHE, environment
from report import spread

ROWS = ("tasks", "depth")
HERE = Path(__file__).resolve().parent
SCALER = "opengris-scaler==2.9.0"
TASKS, SCALER_TASKS, CHUNK = 50_000, 3_000, 1_000
BATCH_SIZES = (1, 64)  # tasks in one call of the handler
DEPTHS, PROBES = (1_000, 1_000_000), 200
HANDLER = shlex.join([sys.executable, "-c", "from lockstep_handler import Handler; Handler().serve()"])


class Server:
    """A client of a running server."""

    def __init__(self, address: str, token: str) -> None:
        self.address, self.token = address, token
        self.connection = http.client.HTTPConnection(address, timeout=600)

    def call(self, path: str, body: object = None) -> Any:
        return json.loads(self.send(path, None if body is None else json.dumps(body), "application/json"))

    def send(self, path: str, text: str | None, kind: str) -> bytes:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        self.connection.request("GET" if text is None else "POST", path, text, headers)
        response = self.connection.getresponse()
        answer = response.read()
        if response.status != http.client.OK:
            raise SystemExit(f"{path}: {answer.decode()}")
        return answer

    def submit(self, count: int) -> list[list[int]]:
        """The ids of each call."""
        calls = []
        for start in range(0, count, CHUNK):
            tasks = [{"params": {"n": n}} for n in range(start, min(start + CHUNK, count))]
            calls.append(self.call("/v1/tasks", {"handler": "noop", "tasks": tasks})["ids"])
        return calls

    def collect(self, ids: list[int]) -> list[Any]:
        tasks: list[Any] = self.call("/v1/tasks/wait", {"ids": ids, "seconds": 500})["data"]
        if bad := [task for task in tasks if task["status"] != "succeeded"]:
            raise SystemExit(f"a task did not succeed: {bad[0]}")
        return tasks


@contextlib.contextmanager
def running(command: list[str], token: str, awaited: str) -> Iterator[str]:
    """Runs a command, and gives the first group of a pattern once its log has that."""
    env = os.environ | {"LOCKSTEP_TOKEN": token, "PYTHONPATH": str(HERE.parents[1] / "python")}
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, env=env, stderr=log) as process:
        try:
            while not (found := re.search(awaited, Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"{command[1]} failed:\n{Path(log.name).read_text()}")
                time.sleep(0.01)
            yield found[1]
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(lockstep: Path, *flags: str) -> Iterator[Server]:
    token = secrets.token_hex()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as state:
        command = [
            str(lockstep),
            "serve",
            "--listen=127.0.0.1:0",
            f"--state={state}",
            f"--max-queued={2 * max(DEPTHS)}",
            *flags,
        ]
        with running(command, token, r"url=http://(\S+) ") as address:
            yield Server(address, token)


def working(lockstep: Path, server: Server, *flags: str) -> contextlib.AbstractContextManager[str]:
    command = [str(lockstep), "worker", "--server", server.address, "--handler", HANDLER, "--capability=noop", *flags]
    return running([*command, "--nproc-per-node=2", "--device=cpu"], server.token, "(ready for work)")


def lockstep_rate(lockstep: Path, batch_size: int) -> float:
    """From the first submission until the client has every result."""
    with serving(lockstep) as server, working(lockstep, server, f"--batch-size={batch_size}"):
        server.collect(server.submit(CHUNK)[0])
        start = time.perf_counter()
        for ids in server.submit(TASKS):
            server.collect(ids)
        return TASKS / (time.perf_counter() - start)


def scaler_rate() -> float:
    command = [str(environment("scaler", [SCALER]) / "python"), str(HERE / "tasks_scaler.py"), str(SCALER_TASKS)]
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=900)
    if not (rate := re.search(r"tasks/s: (\S+)", done.stdout)):
        raise SystemExit(f"Scaler failed:\n{done.stdout}{done.stderr}")
    return float(rate[1])


def fetch_milliseconds(lockstep: Path, depth: int, rounds: int) -> list[float]:
    """Each round's median time between leases, by the server's clock. That is a no-op, a report and a fetch."""
    medians = []
    with serving(lockstep) as server:
        queued = [task for ids in server.submit(depth) for task in ids]
        for _ in range(rounds):
            with working(lockstep, server, "--prefetch=0"):
                tasks = server.collect(queued[:PROBES])
            starts = [datetime.fromisoformat(task["stages"][0]["started"]) for task in tasks]
            medians.append(statistics.median((b - a).total_seconds() * 1e3 for a, b in itertools.pairwise(starts)))
            # Tasks go out in order, so those that ended are the first. They are replaced.
            ended = depth - sum(queue["queued"] for queue in server.call("/v1/status")["queues"])
            queued = queued[ended:] + [task for ids in server.submit(ended) for task in ids]
    return medians


def run(rows: list[str], args: argparse.Namespace) -> None:
    if "tasks" in rows:
        print("tasks: no-op tasks/s, submitted in bulk and collected, with 2 Python processes at work", flush=True)
        rounds = [
            (scaler_rate(), {n: lockstep_rate(args.lockstep, n) for n in BATCH_SIZES}) for _ in range(args.rounds)
        ]
        print(f"  Scaler, in memory: {spread([theirs for theirs, _ in rounds])}")
        for n in BATCH_SIZES:
            rate, ratio = (
                spread([ours[n] for _, ours in rounds]),
                spread([ours[n] / theirs for theirs, ours in rounds], 1),
            )
            print(f"  Lockstep, durable, --batch-size {n}: {rate}, {ratio} times as many", flush=True)
    if "depth" in rows:
        print("depth: from one lease to the next, for a worker that takes one no-op task at a time", flush=True)
        for depth in DEPTHS:
            print(
                f"  {depth:,} queued: {spread(fetch_milliseconds(args.lockstep, depth, args.rounds), 2)} ms", flush=True
            )
