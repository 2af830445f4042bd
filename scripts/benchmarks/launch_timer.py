"""Runs a command again and again for half a second, and prints its median time in milliseconds."""

import statistics
import subprocess
import sys
import time

SECONDS = 0.5


def main() -> None:
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    print(statistics.median(times) * 1e3)


if __name__ == "__main__":
    main()
