"""What comes before a job's first request: identifying and loading a model, and reading an earlier output."""

import argparse
import tempfile
import time
from pathlib import Path

from installs import call
from interfaces import batch_file
from report import spread
from synthetic import LARGE_VOCABULARY, SMALL_VOCABULARY, Shape, tiny_model, write_model

ROWS = ("load", "resume")

BILLION = Shape(LARGE_VOCABULARY, hidden=2048, inner=8192, layers=16, heads=32, kv_heads=8)
SETTLING = 3  # seconds, before which the digest of new weights is not remembered
STORED = (20_000, 200_000)
REQUEST = batch_file([{"prompt": [5], "max_tokens": 1}])


def seconds(lockstep: Path, model: Path, folder: Path, *flags: str, cache: str = "cache") -> float:
    """Of a whole job on a folder's files."""
    files: list[str | Path] = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    start = time.perf_counter()
    call(lockstep, "run", "--model", model, *files, *flags, env={"XDG_CACHE_HOME": str(folder / cache)})
    return time.perf_counter() - start


def load(args: argparse.Namespace, folder: Path) -> None:
    print("load: seconds for a job of one token, with the model in the page cache", flush=True)
    large = write_model(folder / "model", BILLION, args.seed)
    size = f"{(large / 'model.safetensors').stat().st_size / 1e9:.1f} GB of weights"
    (folder / "in.jsonl").write_text(REQUEST)
    time.sleep(SETTLING)
    cases = {
        f"{SMALL_VOCABULARY:,} tokens, next to no weights": tiny_model(SMALL_VOCABULARY, args.seed),
        f"{LARGE_VOCABULARY:,} tokens": tiny_model(LARGE_VOCABULARY, args.seed),
        f"those and {size}": large,
    }
    for name, model in cases.items():
        rounds = [seconds(args.lockstep, model, folder, "--overwrite", *args.flags) for _ in range(1 + args.rounds)]
        print(f"  {name}: {spread(rounds[1:], 2)}", flush=True)
    rounds = [
        seconds(args.lockstep, large, folder, "--overwrite", *args.flags, cache=str(i)) for i in range(args.rounds)
    ]
    print(f"  the first time, when they are hashed: {spread(rounds, 2)}", flush=True)


def resume(args: argparse.Namespace, folder: Path) -> None:
    print("resume: seconds for a job that keeps its stored results, adds one, and writes its output", flush=True)
    model = tiny_model(SMALL_VOCABULARY, args.seed)
    for stored in STORED:
        rounds = []
        for more in range(1 + args.rounds):
            (folder / "in.jsonl").write_text(REQUEST * (stored + more))
            rounds.append(seconds(args.lockstep, model, folder))
        size = (folder / "out.jsonl").stat().st_size / 1e6
        print(f"  {stored:,} results, {size:.0f} MB: {spread(rounds[1:], 2)}", flush=True)


def run(rows: list[str], args: argparse.Namespace) -> None:
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            {"load": load, "resume": resume}[row](args, Path(folder))
