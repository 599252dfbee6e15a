"""Follow the kernels of a forward pass with decoys of their own kind."""

from collections import defaultdict
from functools import cache
from typing import Any

import torch

from powersig.workloads.tape import LightMode, is_view

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm")


class Padding(LightMode):
    """Runs operations again, and throws the result away.

    The counts are the simulator's: an operation's gradient takes two such kernels, attention's three, and a product
    with frozen weights one. At a `share` of 1 the forward pass has as many. Any fraction is carried over.
    """

    def __init__(self, share: float, *, is_frozen: bool) -> None:
        super().__init__()
        self._extra = {"product": share * (not is_frozen), "attention": 2 * share, "other": share, "none": 0.0}
        self._owed = defaultdict[Any, float](float)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._owed[func] += self._extra[_kind(func)]
        while self._owed[func] >= 1:
            self._owed[func] -= 1
            if not _drops_out(func, args, kwargs):
                func(*args, **kwargs)
        return result


@cache
def _kind(func: Any) -> str:
    """What changes a tensor or draws a random number cannot run twice. A batch norm changes its running means."""
    name = func.overloadpacket.__name__
    if "attention" in name:
        return "attention"
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if is_view(func) or func._schema.is_mutable or is_random or "batch_norm" in name or name == "_local_scalar_dense":
        return "none"
    return "product" if name in _PRODUCTS else "other"


def _drops_out(func: Any, args: Any, kwargs: Any) -> bool:
    if _kind(func) != "attention":
        return False
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return bool(given.get("dropout_p"))
