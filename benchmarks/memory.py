"""Peak memory of `classify` on a paper-size trace and one ten times as long, and a batch on one core and on all.

Run: python benchmarks/memory.py (needs 1.1 GB of temporary disk; Linux or macOS)
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import processor_s
from workload import RATE_HZ, write_trace

BATCH = 100
# A child's peak starts from its parent's size, so a small process in between does the measuring.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Cost(NamedTuple):
    processor_s: float
    peak_mb: float
    clock_s: float


def run(*arguments: object) -> Cost:
    """Run powersig."""
    command = [sys.executable, "-m", "powersig", *map(str, arguments), "--rate", str(RATE_HZ), "--quiet"]
    start, start_s = time.perf_counter(), processor_s()
    peak = int(subprocess.run([sys.executable, "-c", MEASURE, *command], check=True, stdout=subprocess.PIPE).stdout)
    peak_mb = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Cost(processor_s() - start_s, peak_mb, time.perf_counter() - start)


def main() -> None:
    os.environ["POWERSIG_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "5s.npy"), Path(folder, "50s.npy")
        write_trace(short, seconds=5)
        write_trace(long, seconds=50)
        print("Peak MB                      5 s    50 s   ratio")
        for command in (["classify"], ["features", "--set", "sub20k"], ["features", "--set", "paper"]):
            first, second = (run(*command, path).peak_mb for path in (short, long))
            print(f"{' '.join(command):24}{first:8.0f}{second:8.0f}{second / first:8.2f}")
        one, every = (run("classify", *[short] * BATCH, *jobs) for jobs in (["--jobs", 1], []))
        print(f"\n{BATCH} files: {one.processor_s:.1f} s of processor time on 1 core")
        ratio = one.clock_s / every.clock_s
        print(f"By the clock, which needs an idle machine, {os.cpu_count()} cores are {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
