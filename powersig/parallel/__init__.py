"""Run many independent calls on all cores or on a Dask cluster, and tell the caller how far they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from powersig.errors import InputError

T = TypeVar("T")

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps done and the steps in all."""

# Not joblib's own setting, which would also send each tree of a scikit-learn forest to the cluster.
_CLUSTER: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("cluster", default=None)


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Within the block, run extraction, simulation and cross-validation on the Dask scheduler at `address`.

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
    results: Iterable[T]
    if (run_remotely := _CLUSTER.get()) and calls and jobs != 1:
        results = run_remotely(function, calls)
    elif jobs == 1 or len(calls) <= 1:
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
