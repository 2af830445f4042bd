"""What the benchmarks install or convert on demand, and keep in the user's cache folder."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lockstep-dev", "bench")


def call(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Runs a command to its end, and returns what it printed."""
    if not shutil.which(command[0]):
        raise SystemExit(f"this row or peer needs {command[0]}; install that, or change --rows or --peers")
    done = subprocess.run(command, env=os.environ | dict(env or {}), check=False, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def cached(name: str, recipe: object, make: Callable[[Path], object]) -> Path:
    """The folder that make fills, once for each recipe. One that was left unfinished is made again."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".done").exists():
            print(f"preparing {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".done").touch()
    return folder


def environment(name: str, packages: Sequence[str], overrides: Sequence[str] = ()) -> Path:
    """The bin folder of a Python environment. Overrides replace what the packages ask for.

    The environments share their files, which matters for PyTorch's gigabytes.
    """

    def make(folder: Path) -> None:
        uv = (Path(sys.executable).with_name("uv"), f"--cache-dir={CACHE / 'uv'}")
        call(*uv, "venv", "--python", sys.executable, folder)
        (folder / "overrides.txt").write_text("\n".join(overrides))
        call(*uv, "pip", "install", "--python", folder, "--override", folder / "overrides.txt", *packages)

    return cached(name, (packages, overrides, sys.version), make) / "bin"


def conda_environment(name: str, package: str) -> Path:
    """The prefix of a package from conda-forge."""

    def make(folder: Path) -> None:
        call("micromamba", "create", "-y", "-p", folder / "env", "--override-channels", "-c", "conda-forge", package)

    return cached(name, package, make) / "env"
