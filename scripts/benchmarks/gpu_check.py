"""Check and time Lockstep on one GPU. It goes on past failures, saves each row as it ends, and prints a table last."""

import argparse
import json
import os
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gpu_host import Failed, Host
from gpu_rows import FULL, REHEARSAL, Row, stages

ROOT = Path(__file__).parents[2]


class Results:
    """Saves each row as it ends, so that a timeout or a hang loses no other."""

    def __init__(self, folder: Path, logs: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file, self.logs = folder / time.strftime("%Y-%m-%dT%H-%M-%S.jsonl"), logs
        self.lock = threading.Lock()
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

    def save_logs(self) -> None:
        with tarfile.open(self.file.with_suffix(".tar.gz"), "w:gz") as archive:
            archive.add(self.logs, self.file.stem)

    def show(self) -> None:
        width = max(len(name) for name, _, _ in self.rows)
        print()
        for name, verdict, detail in self.rows:
            print(f"{name:<{width}}  {verdict:<12}  {detail}")
        print(
            f"\nThe figures are in {self.file}, beside an archive of each command's output and the candidates' trials."
        )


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
    chosen = [replace(s, rows=[r for r in s.rows if any(word in r.name for word in args.only)]) for s in everything]
    chosen = [stage for stage in chosen if stage.rows and (stage.routine or args.only != [""])]
    if not chosen:
        parser.error(f"no row has such a name; the rows are: {'; '.join(r.name for s in everything for r in s.rows)}")

    end = time.monotonic() + scale.budget
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as logs:
        results = Results(args.out.resolve(), Path(logs))
        for i, stage in enumerate(chosen):
            # A stage gets its share of the time that is left, so a slow one cannot starve those after it.
            share = stage.seconds / sum(s.seconds for s in chosen[i:])
            deadline = time.monotonic() + min(1.3 * share, 1) * (end - time.monotonic())
            with ThreadPoolExecutor(min(stage.together, os.cpu_count() or 1)) as threads:
                for row in stage.rows:
                    host = Host(args.binaries.resolve(), Path(scratch), Path(logs), row.name, deadline, args.rehearse)
                    threads.submit(results.run, row, host)
            results.save_logs()
    results.show()
    sys.exit(any(verdict != "ok" for _, verdict, _ in results.rows))


if __name__ == "__main__":
    main()
