"""What every kind of metrics, with a scraper at work, costs the batch row.

Two runs of one command may differ by more than that, so it is also added up from the time that its parts take.
"""

import argparse
import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import models
from contenders import Lockstep
from report import spread
from workloads import BATCH

ROWS = ("metrics",)
SCRAPE_SECONDS = 1.0  # Prometheus is usually set to 15


@contextlib.contextmanager
def scraping(port: int) -> Iterator[list[float]]:
    """Scrapes until the block ends, and lists the seconds that each took."""
    times: list[float] = []
    stop = threading.Event()

    def scrape() -> None:
        while not stop.wait(SCRAPE_SECONDS):
            start = time.perf_counter()
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
                connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
                connection.getresponse().read()
                times.append(time.perf_counter() - start)

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


def tick_seconds() -> float:
    """What a rank's counting adds to one tick of a large model."""
    command = ["go", "test", "-run=^$", "-bench=^BenchmarkTick$", "./observe/metrics"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True, text=True)
    return float(re.findall(r"([\d.]+) ns/op", done.stdout)[0]) / 1e9


def run(_rows: list[str], args: argparse.Namespace) -> None:
    model = models.folder(args.model)
    work = BATCH(models.vocabulary(model), args.seed)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    print(f"metrics: the batch row on 2 ranks, scraped every {SCRAPE_SECONDS:g} s, with all three files", flush=True)
    rates: dict[str, list[float]] = {"off": [], "on": [], "off again": []}
    tick = tick_seconds()
    counting: list[float] = []
    serving: list[float] = []
    with tempfile.TemporaryDirectory() as folder, scraping(port) as scrapes:
        flags = ["--nproc-per-node=2", *args.flags]
        files = [f"--{name}={folder}/{name}" for name in ("metrics-file", "summary", "trace")]
        plain = Lockstep(args.lockstep, model, flags)
        watched = Lockstep(args.lockstep, model, [*flags, f"--metrics-addr=:{port}", *files])
        timer = [sys.executable, str(Path(__file__).with_name("monitoring_cpu.py"))]
        plain.command[:0], watched.command[:0] = [*timer, f"{folder}/off"], [*timer, f"{folder}/on"]
        for _ in range(args.rounds):
            for name, each in rates.items():
                each.append(work.tokens / (watched if name == "on" else plain).run(work).seconds)
            ticks = max(rank["ticks"] for rank in json.loads(Path(folder, "summary").read_text())["ranks"])
            counting.append(100 * ticks * tick * rates["on"][-1] / work.tokens)
            (launcher, ranks), (without, _) = (map(float, Path(folder, n).read_text().split()) for n in ("on", "off"))
            serving.append(100 * (launcher - without) / (launcher + ranks))
    for name, each in rates.items():
        print(f"  {name}: {spread(each)} tok/s")
    rounds = list(zip(*rates.values(), strict=True))
    cost = [100 * (1 - 2 * on / (before + after)) for before, on, after in rounds]
    noise = [100 * abs(1 - after / before) for before, _, after in rounds]
    print(f"  cost by those rates: {spread(cost, 2)}%; two runs without differ by {spread(noise, 2)}%")
    if not scrapes:
        raise SystemExit("no scrape was answered, so that is not the whole cost; use a larger model")
    print(f"  {len(scrapes)} scrapes of {spread([1000 * seconds for seconds in scrapes], 1)} ms")
    print(f"  counting, at {1e6 * tick:.1f} us a tick: {spread(counting, 3)}% of the run's time")
    print(f"  scrapes and files: {spread(serving, 3)}% of the job's CPU time")
    print(f"  cost by those parts: {spread([a + b for a, b in zip(counting, serving, strict=True)], 2)}%", flush=True)
