"""How a row of scripts/gpu-check runs commands, within its time."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


class Failed(Exception):
    verdict = "FAILED"


class Slow(Failed):
    verdict = "BELOW TARGET"


class NoTime(Failed):
    verdict = "NO TIME"


class Host:
    """The host as one row sees it. What the row puts in data is saved with its verdict."""

    def __init__(self, binaries: Path, scratch: Path, logs: Path, row: str, deadline: float, rehearsal: bool) -> None:
        self.binaries, self.logs, self.deadline, self.rehearsal = binaries, logs, deadline, rehearsal
        self.lockstep = binaries / "lockstep"
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.log = logs / (re.sub(r"\W+", "-", row).strip("-") + ".log")
        self.data: dict[str, Any] = {}

    def left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) < 5:
            raise NoTime("run this row alone with --only")
        return seconds

    def run(self, *command: object, partly: bool = False) -> str:
        """Run a command and return its standard output. With partly, that of one that ran out of time will do."""
        env = os.environ | {"LOCKSTEP_TEST_BINARY": str(self.lockstep), "HF_HUB_OFFLINE": "1"}
        # Trials are cached there, so they run once and are kept. Other caches are not.
        env["XDG_CACHE_HOME"] = str(self.logs if command[0] == self.lockstep else self.scratch)
        seconds, words = self.left(), list(map(str, command))
        with tempfile.TemporaryFile("w+", errors="replace") as out, self.log.open("a") as log:
            print("$", *words, file=log, flush=True)
            try:
                process = subprocess.Popen(words, cwd=ROOT, env=env, stdout=out, stderr=log, process_group=0)
            except OSError as error:
                raise Failed(str(error)) from error
            try:
                code: int | None = process.wait(seconds)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                stop(process)
            out.seek(0)
            log.write(output := out.read())
        if code is None and not partly or code and "panic: test timed out" in self.log.read_text(errors="replace"):
            raise NoTime(f"not done in {seconds:.0f} s; run this row alone with --only")
        if code:
            print(self.log.read_text(errors="replace")[-3000:], flush=True)
            raise Failed(" ".join([f"exit code {code}", *re.findall(r"--- FAIL: (\S+)", output)[:6]]))
        return output

    def tests(self, binary: str, pattern: str, *flags: str, under: tuple[str, ...] = ()) -> str:
        """Run Go tests, and count those that passed. The log has the time of each."""
        # Go's own timeout comes first, because it names the test and prints the stacks.
        limit = f"-test.timeout={self.left() - 3:.0f}s"
        output = self.run(*under, self.binaries / binary, "-test.v", f"-test.run={pattern}", limit, *flags)
        # A test passes too if none of its subtests matched.
        if (
            passed := re.findall(r"--- PASS: (\S+)", output)
        ) and "no tests to run" not in output + self.log.read_text():
            return f"{len(passed)} tests"
        raise Failed("no test ran")

    def step(self, name: str, model: Path | None = None, **spec: object) -> Any:
        """Run a step of gpu_steps.py."""
        spec["libraries"] = os.environ.get("LD_LIBRARY_PATH", "")
        # PyTorch would take the stand-in for a GPU.
        hide = ["env", "-u", "LD_LIBRARY_PATH"] if self.rehearsal else []
        python = [*hide, sys.executable, Path(__file__).with_name("gpu_steps.py")]
        output = self.run(*python, name, model or self.scratch / "model", self.lockstep, json.dumps(spec))
        self.data[name] = json.loads(output.splitlines()[-1])
        return self.data[name]


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a command and its ranks, and wait until the GPU is free of them."""
    for sent in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, sent)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
