"""Run many independent calls on all cores or on a Dask cluster, and tell the caller how far they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from powersig.errors import InputError

T = TypeVar("T")

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps done and the steps in all."""

# Not joblib's own setting, which would also send each tree of a scikit-learn forest to the cluster.
_CLUSTER: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("cluster", default=None)


class WorkerDiedError(InputError):
    """A cluster gave up a call, because each worker that tried it died."""


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Within the block, run extraction, simulation, cross-validation and fleets on the Dask scheduler at `address`.

    Workers are sent paths, so they need the same files at the same paths, and the same version of powersig. A call
    with `jobs=1` stays in this process, as do traces that are in memory. With None, the block runs locally.
    """
    if address is None:
        yield
        return
    try:
        from powersig.parallel.dask import connect
    except ImportError as error:
        mend = 'In the powersig checkout, run: pip install ".[dask]"'
        raise InputError("--scheduler", "needs the dask extra, which is not installed", mend) from error
    with connect(address) as run:
        token = _CLUSTER.set(run)
        try:
            yield
        finally:
            _CLUSTER.reset(token)


def on_cluster() -> bool:
    """Whether `run_all` would send its calls to a cluster."""
    return _CLUSTER.get() is not None


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise InputError("--jobs", f"{jobs} is not a number of processes", "Give 1 or more, or omit it for all cores")


def run_all(
    function: Callable[..., T],
    calls: Sequence[tuple[Any, ...]],
    *,
    task: str,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[T]:
    """Call a function with each tuple of arguments, on `jobs` processes or one per core. Results keep their order."""
    check_jobs(jobs)
    return list(_counted(_results(function, calls, _jobs_for(calls, jobs)), task, len(calls), progress))


def run_each(
    function: Callable[..., T],
    calls: Sequence[tuple[Any, ...]],
    *,
    task: str,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Iterator[T | None]:
    """As `run_all`, but results come one by one, and a call that kills its worker gives None and stops no other.

    A call may run more than once, so it should change nothing.
    """
    check_jobs(jobs)
    return _counted(_surviving(function, calls, _jobs_for(calls, jobs)), task, len(calls), progress)


def _jobs_for(calls: Sequence[tuple[Any, ...]], jobs: int | None) -> int | None:
    return 1 if len(calls) <= (0 if on_cluster() else 1) else jobs


def _results(function: Callable[..., T], calls: Sequence[tuple[Any, ...]], jobs: int | None) -> Iterable[T]:
    if jobs == 1:
        return (function(*call) for call in calls)
    if run_remotely := _CLUSTER.get():
        return run_remotely(function, calls)
    from joblib import Parallel, delayed

    results: Iterable[T] = Parallel(jobs or -1, return_as="generator")(delayed(function)(*call) for call in calls)
    return results


def _surviving(function: Callable[..., T], calls: Sequence[tuple[Any, ...]], jobs: int | None) -> Iterator[T | None]:
    """A death ends all calls that are under way and does not say whose it was, so the next one then runs alone."""
    done, is_alone = 0, False
    while done < len(calls):
        try:
            for result in _results(function, calls[done : done + 1 if is_alone else None], jobs):
                done += 1
                yield result
            is_alone = False
        except (BrokenExecutor, WorkerDiedError):
            if is_alone:
                done += 1
                yield None
            is_alone = not is_alone


def _counted(results: Iterable[T], task: str, total: int, progress: Progress | None) -> Iterator[T]:
    report = progress if progress and total else lambda *_: None
    report(task, 0, total)
    for done, result in enumerate(results, 1):
        report(task, done, total)
        yield result
