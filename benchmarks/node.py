"""What an audit of 8 GPUs at 1 Hz costs beside a process that only parses the log with pandas, from one day to ten.

Run: python benchmarks/node.py [DAYS ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import powersig

GPUS, DAY_S, ROUNDS = 8, 86_400, 3
PARSE = "import sys, pandas; pandas.read_csv(sys.argv[1])"
# A child's peak starts from its parent's size, so a small process in between does the measuring.
MEASURE = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def append_day(path: Path, day: int) -> None:
    """Made-up readings in nvidia-smi's layout. Two GPUs do other work for an hour."""
    watts = np.random.default_rng(day).normal(300, 5, (DAY_S, GPUS))
    watts[30_000:33_600, 2:4] += 250
    stamps = pd.date_range(f"2026-03-{1 + day:02}", periods=DAY_S, freq="s").strftime("%Y/%m/%d %H:%M:%S")
    with path.open("a", encoding="utf-8") as stream:
        stream.write("timestamp, index, power.draw [W]\n" * (day == 0))
        for stamp, row in zip(stamps, watts.tolist(), strict=True):
            stream.writelines(f"{stamp}.{100 + 3 * gpu}, {gpu}, {value:.2f} W\n" for gpu, value in enumerate(row))


def cost(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of a process."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    status, cpu_s, peak_kb = map(
        float, subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout.split()
    )
    assert status in (0, 1), arguments
    return cpu_s, peak_kb / 1024


def main() -> None:
    wanted = sorted(map(int, sys.argv[1:])) or [1, 10]
    with tempfile.TemporaryDirectory() as name:
        log, reference, report = (Path(name, each) for each in ("node.csv", "reference.json", "report"))
        known = np.random.default_rng(99).normal(300, 5, (6, 1800))
        traces = [powersig.trace_from_array(each, rate_hz=1, unit="W") for each in known]
        powersig.enroll(traces, declared="inference", out=reference)
        verify = ("-m", "powersig", "verify", log, "--declared", "inference", "--reference", reference, "--quiet")
        tasks = {"pandas": ("-c", PARSE, log), "verify": verify, "with a report": (*verify, "--report", report)}
        for day in range(wanted[-1]):
            append_day(log, day)
            if day + 1 in wanted:
                rounds = [{task: cost(*own) for task, own in tasks.items()} for _ in range(1 if day else ROUNDS)]
                best = {task: min(each[task] for each in rounds) for task in tasks}
                print(f"{day + 1} days; the page has {(report / 'report.html').stat().st_size / 1e6:.2f} MB")
                for task, (cpu_s, peak_mb) in best.items():
                    print(f"  {task:14}{cpu_s:6.1f} s, {cpu_s / best['pandas'][0]:.1f} times pandas, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
