"""Calls on an existing Dask cluster, through joblib's backend for it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

from distributed import Client, KilledWorker
from joblib import Parallel, delayed, parallel_config
from joblib._dask import DaskDistributedBackend

from powersig.errors import InputError
from powersig.parallel import WorkerDiedError

_CONNECT_S = 10
_WORKERS_S = 60
_DISTRIBUTION = "gpu-powersig"
_AGAIN = "Check the cluster's logs, and run the command again; features that were computed are in the cache"


class _Backend(DaskDistributedBackend):  # type: ignore[misc]
    """joblib's backend, made to end with an error where it would wait for ever or quietly work at home."""

    def __init__(self, client: Client, address: str) -> None:
        super().__init__(client=client, wait_for_workers_timeout=_WORKERS_S)
        self._address = address

    def effective_n_jobs(self, n_jobs: int) -> int:
        try:
            # joblib takes a count of one to mean this process.
            return max(int(super().effective_n_jobs(n_jobs)), 2)
        except TimeoutError as error:
            mend = f"Start some with `dask worker {self._address}`"
            raise InputError(self._address, f"has had no worker for {_WORKERS_S} s", mend) from error
        except OSError as error:
            raise InputError(self._address, "no longer answers", _AGAIN) from error

    def submit(self, func: Any, callback: Any = None) -> Future[Any]:
        future: Future[Any] = super().submit(func, callback)
        # joblib is not told of a task that Dask itself gave up.
        future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
        return future

    def retrieve_result_callback(self, out: Any) -> Any:
        if isinstance(out, KilledWorker):
            mend = "Check the workers' logs and their memory limit, and run the command again"
            raise WorkerDiedError(self._address, "gave up a task after several workers died on it", mend) from out
        if isinstance(out, CancelledError):
            raise InputError(self._address, "stopped or cancelled the work", _AGAIN) from out
        return super().retrieve_result_callback(out)


@contextmanager
def connect(address: str) -> Iterator[Callable[..., Iterable[Any]]]:
    """Connect to a scheduler, and give a function that maps a function over tuples of arguments there, in order."""
    mend = "Give the address that `dask scheduler` prints, such as tcp://head:8786"
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError("--scheduler", "is empty", mend)
    log = logging.getLogger("distributed")
    level = log.level
    log.setLevel(logging.CRITICAL)  # it logs, with a traceback, every failure that it also raises
    try:
        try:
            client = Client(address, timeout=_CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise InputError(address, f"is not a Dask scheduler that answers ({error})", mend) from error
        with client:
            _check_workers(client, address)
            yield partial(_map, client, address)
    finally:
        log.setLevel(level)


def _check_workers(client: Client, address: str) -> None:
    """Another version could compute other numbers under the same names."""
    ours = metadata.version(_DISTRIBUTION)
    for worker, theirs in client.run(metadata.version, _DISTRIBUTION, on_error="return").items():
        if theirs != ours:
            found = f"powersig {theirs}" if isinstance(theirs, str) else "no powersig"
            cause = f"has a worker, {worker}, with {found}, and this is {ours}"
            raise InputError(address, cause, "Install the same version on the scheduler and on every worker")


def _map(client: Client, address: str, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterable[Any]:
    # The arguments travel inside the function. joblib would scatter large ones, and those die with their worker.
    tasks = (delayed(partial(_call, function, call))() for call in calls)
    results: Iterable[Any] = Parallel(n_jobs=-1, backend=_Backend(client, address), return_as="generator")(tasks)
    return results


def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    # On a worker, joblib would hand the loops inside scikit-learn back to the cluster.
    with parallel_config(backend="sequential"):
        return function(*arguments)
