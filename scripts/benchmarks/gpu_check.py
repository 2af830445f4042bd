"""Check and time Lockstep on one GPU. It goes on past failures, saves each row as it ends, and prints a table last."""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_host import Failed, Host, NoTime, Slow
from gpu_rows import FULL, REHEARSAL, Row, Stage, stages

ROOT = Path(__file__).parents[2]


class Results:
    """Rows on their way to results.jsonl, which a timeout or a hang therefore leaves whole."""

    def __init__(self, folder: Path) -> None:
        self.file, self.lock = folder / "results.jsonl", threading.Lock()
        self.rows: list[tuple[str, str, str]] = []

    def run(self, row: Row, host: Host) -> None:
        start = time.monotonic()
        try:
            verdict, detail = "ok", row.work(host)
        except Failed as error:
            verdict, detail = error.verdict, str(error)
        except Exception as error:  # noqa: BLE001 - a thread would drop it unseen
            verdict, detail = Failed.verdict, repr(error)
        seconds = round(time.monotonic() - start, 1)
        record = {"row": row.name, "verdict": verdict, "detail": detail, "seconds": seconds, "data": host.data}
        with self.lock, self.file.open("a") as out:
            out.write(json.dumps(record) + "\n")
            self.rows.append((row.name, verdict, f"{detail} [{seconds:.0f} s]".strip()))
            print(f"== {row.name}: {verdict}", flush=True)

    def show(self) -> None:
        width = max(len(name) for name, _, _ in self.rows)
        print()
        for name, verdict, detail in self.rows:
            print(f"{name:<{width}}  {verdict:<12}  {detail}")
        print(f"\nThe figures, the candidates' trials and each command's output are in {self.file.parent}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="use small models, for the stand-in")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="rows whose names hold any of these")
    parser.add_argument("--checkpoint", type=Path, help="a folder with a published model, to compare with Transformers")
    parser.add_argument("--out", type=Path, default=ROOT / ".cache" / "gpu-check-results", help="a folder for results")
    args = parser.parse_args()
    if args.checkpoint and not (args.checkpoint / "config.json").is_file():
        parser.error(f"{args.checkpoint} has no config.json")
    scale = REHEARSAL if args.rehearse else FULL
    everything = stages(scale, args.checkpoint and args.checkpoint.resolve())
    chosen = [
        Stage(s.seconds, [row for row in s.rows if any(word in row.name for word in args.only)], s.together)
        for s in everything
    ]
    chosen = [stage for stage in chosen if stage.rows]
    if not chosen:
        parser.error(f"no row has such a name; the rows are: {'; '.join(r.name for s in everything for r in s.rows)}")

    out = args.out.resolve() / time.strftime("%Y-%m-%dT%H-%M-%S")
    out.mkdir(parents=True)
    results, end = Results(out), time.monotonic() + scale.budget
    with tempfile.TemporaryDirectory() as scratch:
        for i, stage in enumerate(chosen):
            # A stage gets its share of the time that is left, so a slow one cannot starve those after it.
            share = stage.seconds / sum(s.seconds for s in chosen[i:])
            deadline = time.monotonic() + min(1.3 * share, 1) * (end - time.monotonic())
            with ThreadPoolExecutor(min(stage.together, os.cpu_count() or 1)) as threads:
                for row in stage.rows:
                    host = Host(args.binaries.resolve(), Path(scratch), out, row.name, deadline, args.rehearse)
                    threads.submit(results.run, row, host)
    results.show()
    verdicts = {verdict for _, verdict, _ in results.rows}
    sys.exit(bool(verdicts & {Failed.verdict, Slow.verdict, NoTime.verdict}))


if __name__ == "__main__":
    main()
