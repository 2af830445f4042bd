"""The machine's two ceilings: arithmetic, and reading from memory."""

import argparse
import json
import os
import platform
import re
from pathlib import Path

from installs import cached, call
from report import record, spread

ROWS = ("ceilings",)
CORES = len(os.sched_getaffinity(0))
SOURCE = Path(__file__).with_name("ceilings.c")


def features() -> list[str]:
    """The processor's, on which a native build depends."""
    return str(re.findall(r"^(?:flags|Features)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]).split()


def measure(avx2: bool = False) -> dict[str, float]:
    """Bytes a second under "bandwidth", and FLOP a second under each dtype.

    It takes about a second, and touches and frees 1 GB. That matters to a program that starts next: a virtual machine
    may have handed idle memory back to its host, and the first touch of that is many times slower.
    """
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O2", "-fopenmp", "-ffp-contract=fast", *(["-mavx2", "-mfma"] if avx2 else [native])]
    recipe = (SOURCE.read_text(), flags, features())
    folder = cached("ceilings", recipe, lambda folder: call("gcc", *flags, SOURCE, "-o", folder / "ceilings"))
    found: dict[str, float] = json.loads(call(folder / "ceilings", env={"OMP_PROC_BIND": "true"}))
    # Without bf16 instructions, everyone widens bf16 and multiplies in float32. Only x86 has an int8 figure.
    return {"bfloat16": found["float32"], "int8": found["float32"]} | found


def run(_rows: list[str], args: argparse.Namespace) -> None:
    print(f"ceilings: {CORES} cores", flush=True)
    rounds = [measure() for _ in range(args.rounds)]
    flops = {dtype: [each[dtype] / 1e9 for each in rounds] for dtype in ("float32", "bfloat16", "int8")}
    if "avx2" in features():
        forced = [measure(avx2=True) for _ in rounds]
        flops |= {f"{dtype}, AVX2 forced": [each[dtype] / 1e9 for each in forced] for dtype in ("float32", "int8")}
    reads = {"reads": [each["bandwidth"] / 1e9 for each in rounds]}
    for row, unit, figures in (("arithmetic", "GFLOP/s", flops), ("bandwidth", "GB/s", reads)):
        for name, values in figures.items():
            print(f"  {name}: {spread(values)} {unit}", flush=True)
        record(row, f"{CORES} cores", unit, figures)
