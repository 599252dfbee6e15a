"""Run many independent calls on all cores or on a Dask cluster, and tell the caller how far they are."""

import logging
import operator
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias, TypeVar

from powersig.errors import InputError
from powersig.interop import import_extra

T = TypeVar("T")
Calls: TypeAlias = Sequence[tuple[Any, ...]]
Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps done and the steps in all."""

_CONNECT_S, _WORKERS_S, _PARENT_S = 10, 60, 0.2
_DISTRIBUTION = "gpu-powersig"
# Not joblib's own setting, which would also send each tree of a scikit-learn forest to the cluster.
_CLUSTER: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("cluster", default=None)


class WorkerDiedError(InputError):
    """A cluster gave up a call, because each worker that tried it died."""


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Within the block, run extraction, simulation, cross-validation and fleets on a Dask cluster.

    Workers are sent paths, so they need the same files at the same paths, and the same version of powersig. A call
    with `jobs=1` stays in this process, as do traces that are in memory.

    Parameters
    ----------
    address : str or None
        The scheduler's, such as ``tcp://head:8786``. With None, the block runs locally.

    Examples
    --------
    >>> with cluster(None):
    ...     run_all(pow, [(2, 3)], task="powers")
    [8]
    """
    with ExitStack() as stack:
        if address is not None:
            stack.callback(_CLUSTER.reset, _CLUSTER.set(partial(_on_workers, _connect(address, stack), address)))
        yield


def on_cluster() -> bool:
    """Whether `run_all` would send its calls to a cluster."""
    return _CLUSTER.get() is not None


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise InputError("--jobs", f"{jobs} is not a number of processes", "Give 1 or more, or omit it for all cores")


def run_all(
    function: Callable[..., T], calls: Calls, *, task: str, jobs: int | None = None, progress: Progress | None = None
) -> list[T]:
    """Call a function with each tuple of arguments, on `jobs` processes or one per core. Results keep their order."""
    jobs = _jobs_for(calls, jobs)
    return list(_counted(_results(function, calls, jobs), task, len(calls), progress))


def run_each(
    function: Callable[..., T], calls: Calls, *, task: str, jobs: int | None = None, progress: Progress | None = None
) -> Iterator[T | None]:
    """As `run_all`, but results come one by one, and a call that kills its worker gives None and stops no other.

    A call may run more than once, so it should change nothing.
    """
    return _counted(_surviving(function, calls, _jobs_for(calls, jobs)), task, len(calls), progress)


def _jobs_for(calls: Calls, jobs: int | None) -> int | None:
    check_jobs(jobs)
    return 1 if len(calls) <= (0 if on_cluster() else 1) else jobs


def _results(function: Callable[..., T], calls: Calls, jobs: int | None) -> Iterable[T]:
    if jobs == 1:
        return (function(*call) for call in calls)
    if run_remotely := _CLUSTER.get():
        return run_remotely(function, calls)
    from joblib import Parallel, delayed

    # joblib replaces a worker that has grown, as one does that compiles, and takes that for a leak. No work is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="joblib")
    pool = Parallel(jobs or -1, return_as="generator", initializer=_end_with, initargs=(os.getpid(),))
    results: Iterable[T] = pool(delayed(function)(*call) for call in calls)
    return results


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, so each looks whether it has been handed to another."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_S)
        os._exit(1)

    if os.name == "posix":  # Windows hands no orphan on
        threading.Thread(target=watch, daemon=True).start()


def _surviving(function: Callable[..., T], calls: Calls, jobs: int | None) -> Iterator[T | None]:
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


def _connect(address: str, stack: ExitStack) -> Any:
    """Give a client of a Dask scheduler, which the stack closes."""
    from importlib import metadata

    mend = "Give the address that `dask scheduler` prints, such as tcp://head:8786"
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError("--scheduler", "is empty", mend)
    distributed, log = import_extra("--scheduler", "distributed", extra="dask"), logging.getLogger("distributed")
    stack.callback(log.setLevel, log.level)
    log.setLevel(logging.CRITICAL)  # it logs, with a traceback, every failure that it also raises
    try:
        client = stack.enter_context(distributed.Client(address, timeout=_CONNECT_S, set_as_default=False))
    except (OSError, ValueError) as error:
        raise InputError(address, f"is not a Dask scheduler that answers ({error})", mend) from error
    # Another version could compute other numbers under the same names.
    ours = metadata.version(_DISTRIBUTION)
    for worker, theirs in client.run(metadata.version, _DISTRIBUTION, on_error="return").items():
        if theirs != ours:
            found = f"powersig {theirs}" if isinstance(theirs, str) else "no powersig"
            cause = f"has a worker, {worker}, with {found}, and this is {ours}"
            raise InputError(address, cause, "Install the same version on the scheduler and on every worker")
    return client


def _on_workers(client: Any, address: str, function: Callable[..., T], calls: Calls) -> Iterator[T]:
    from distributed import KilledWorker

    again = "Check the cluster's logs, and run the command again; features that were computed are in the cache"
    try:
        client.wait_for_workers(1, timeout=_WORKERS_S)
    except TimeoutError as error:
        mend = f"Start some with `dask worker {address}`"
        raise InputError(address, f"has had no worker for {_WORKERS_S} s", mend) from error
    except (OSError, RuntimeError) as error:
        raise InputError(address, "no longer answers", again) from error
    # The arguments travel inside the function, since Dask would search bare ones for tasks.
    futures = deque(client.map(operator.call, [partial(_call, function, call) for call in calls], pure=False))
    try:
        while futures:
            yield futures.popleft().result()
    except KilledWorker as error:
        mend = "Check the workers' logs and their memory limit, and run the command again"
        raise WorkerDiedError(address, "gave up a task after several workers died on it", mend) from error
    except CancelledError as error:
        raise InputError(address, "stopped or cancelled the work", again) from error
    finally:
        futures.clear()  # Dask drops the tasks that nothing refers to


def _call(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    from joblib import parallel_config

    # Other tasks have the worker's other cores, so the loops inside scikit-learn keep to one.
    with parallel_config(backend="sequential"):
        return function(*arguments)
