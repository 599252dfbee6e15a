"""Timing for the benchmarks, by processor time, which other programs change far less than that of the clock."""

import resource
import time
from collections.abc import Callable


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
