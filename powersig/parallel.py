"""Run many independent calls on all cores, and tell the caller how far they are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from powersig.errors import InputError

T = TypeVar("T")

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps done and the steps in all."""


def run_all(
    function: Callable[..., T],
    calls: Sequence[tuple[Any, ...]],
    *,
    task: str,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[T]:
    """Call a function with each tuple of arguments, on `jobs` processes or one per core. Results keep their order."""
    if jobs is not None and jobs < 1:
        raise InputError("--jobs", f"{jobs} is not a number of processes", "Give 1 or more, or omit it for all cores")
    results: Iterable[T]
    if jobs == 1 or len(calls) <= 1:
        results = (function(*call) for call in calls)
    else:
        from joblib import Parallel, delayed

        results = Parallel(n_jobs=jobs or -1, return_as="generator")(delayed(function)(*call) for call in calls)
    done: list[T] = []
    report = progress if progress and calls else lambda *_: None
    report(task, 0, len(calls))
    for result in results:
        done.append(result)
        report(task, len(done), len(calls))
    return done
