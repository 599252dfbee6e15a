"""Hot loops as machine code. numba is imported when the first is called, and compiles only what is not in its cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from inspect import unwrap
from pickle import UnpicklingError
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def compiled(loop: Callable[P, T], *, is_strict: bool = False) -> Callable[P, T]:
    """A function of numbers and arrays, under numba. It can call no BLAS, and of our functions only the compiled ones
    of its own module, since the cache notices a change to no other file.

    Unless it `is_strict`, its sums may be taken in any order so that they use vectors, no index is checked, and
    division is NumPy's.
    """

    @wraps(loop)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        found: T = _dispatcher(loop, is_strict)(*arguments, **named)
        return found

    return call


@cache
def _dispatcher(loop: Callable[..., Any], is_strict: bool) -> Any:
    import numba
    from numba.core.runtime.nrt import rtsys

    scope = loop.__globals__
    called = [name for name in loop.__code__.co_names if getattr(scope.get(name), "__module__", "") == loop.__module__]
    loop = FunctionType(loop.__code__, scope | {name: _dispatcher(unwrap(scope[name]), is_strict) for name in called})
    # Full `fastmath` would let it assume that there is no NaN.
    fast: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    made: Any = numba.njit(loop, nogil=True, **({"boundscheck": True} if is_strict else fast))
    with suppress(RuntimeError):  # there is no folder for the cache
        made.enable_caching()
        # Before it reads its cache, numba imports all of its compiler and scipy.linalg, which slows `classify` by 40%.
        # These loops need only the runtime. The names are private, so pyproject.toml caps numba's version.
        rtsys.initialize(made.targetctx)
        made._cache.load_overload = partial(_unless_broken, made._cache, made._cache._load_overload)
        made._cache.save_overload = partial(_unless_broken, made._cache, made._cache.save_overload)
    return made


def _unless_broken(kept: Any, step: Callable[..., Any], *arguments: Any) -> Any:
    """A cache that is damaged or full only costs the time to compile."""
    try:
        return step(*arguments)
    except (OSError, EOFError, UnpicklingError):
        with suppress(OSError):
            kept.flush()
        return None
