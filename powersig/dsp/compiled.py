"""Hot loops as machine code. numba is imported when the first is called, and compiles only what is not in its cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def compiled(loop: Callable[P, T]) -> Callable[P, T]:
    """A function of numbers and arrays, under numba. It can call no BLAS, and no function of ours from outside it.

    Its sums may be taken in any order, so that they use vectors. No index is checked, and division is NumPy's.
    """
    made = cache(partial(_dispatcher, loop))

    @wraps(loop)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        found: T = made()(*arguments, **named)
        return found

    return call


def _dispatcher(loop: Callable[..., Any]) -> Any:
    import numba
    from numba.core.runtime.nrt import rtsys

    # Full `fastmath` would let it assume that there is no NaN.
    made: Any = numba.njit(loop, fastmath={"reassoc", "contract"}, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # there is no folder for the cache
        made.enable_caching()
        # Before it reads its cache, numba imports all of its compiler and scipy.linalg, which slows `classify` by 40%.
        # These loops need only the runtime. The names are private, so pyproject.toml caps numba's version.
        rtsys.initialize(made.targetctx)
        made._cache.load_overload = made._cache._load_overload
        made._cache.save_overload = partial(_unless_full, made._cache.save_overload)
    return made


def _unless_full(save: Callable[..., None], *arguments: Any) -> None:
    with suppress(OSError):
        save(*arguments)
