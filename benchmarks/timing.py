"""Timing for the benchmarks."""

import time
from collections.abc import Callable


def best_times(tasks: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Take turns, so that a busy spell of the machine falls on all alike, and keep each one's best."""
    best = dict.fromkeys(tasks, float("inf"))
    for _ in range(rounds):
        for name, task in tasks.items():
            start = time.perf_counter()
            task()
            best[name] = min(best[name], time.perf_counter() - start)
    return best
