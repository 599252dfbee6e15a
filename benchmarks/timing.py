"""Timing for the benchmarks, by processor time, which other programs change far less than that of the clock."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# A child's peak starts from its parent's size, so a small process in between does the measuring.
_MEASURE = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(status, used.ru_utime + used.ru_stime, used.ru_maxrss)"
)
_VERDICTS = (0, 1, 3)


class Cost(NamedTuple):
    processor_s: float
    peak_mb: float


def process_cost(*arguments: object) -> Cost:
    """Run Python with some arguments."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    status, seconds, peak = map(float, done.stdout.split())
    if status not in _VERDICTS or "Traceback" in done.stderr:
        raise RuntimeError(done.stderr)
    return Cost(seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def processor_s() -> float:
    """The processor time of this process so far, with that of its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def best_times(tasks: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Take turns, so that a busy spell of the machine falls on all alike, and keep each one's best."""
    best = dict.fromkeys(tasks, float("inf"))
    for _ in range(rounds):
        for name, task in tasks.items():
            start = processor_s()
            task()
            best[name] = min(best[name], processor_s() - start)
    return best
