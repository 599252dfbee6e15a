"""Go forward on a whole batch, and backward on parts of it, with no kernel run twice.

Autograd cannot go backward through half of a graph. So the forward pass records what each operation gives, and is then
played again for each part. Autograd builds that part's graph as usual, while each operation, in place of running, hands
over the part's rows of what was recorded. This holds wherever the first dimension of every tensor runs over sequences.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_CLONE = torch.ops.aten.clone.default


class TapeError(RuntimeError):
    """The model does other things for a part of a batch than for all of it."""


class LightMode(TorchDispatchMode):  # type: ignore[misc]
    """The host's time for each operation must stay below the GPU's. Nothing here is compiled, so no guard is needed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _FollowsBatch(LightMode):
    """Tells the operations that depend on the batch. Others are small, such as those of a mask, and simply run."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}
        self._follow(batch)

    def _follow(self, result: Any) -> Any:
        for tensor in result if isinstance(result, tuple | list) else (result,):
            # Holding the storage keeps its address from being given to another.
            if isinstance(tensor, torch.Tensor) and (address := (storage := tensor.untyped_storage()).data_ptr()):
                self._storages[address] = storage
        return result

    def _is_followed(self, values: Any) -> bool:
        for each in values:
            if isinstance(each, torch.Tensor):
                if each.untyped_storage().data_ptr() in self._storages:
                    return True
            elif type(each) is list and self._is_followed(each):
                return True
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func) or not (self._is_followed(args) or self._is_followed(kwargs.values())):
            return func(*args, **kwargs)
        # Whether a reshape has to copy depends on the size of the batch.
        return self._follow(func(*args, **kwargs) if func is _CLONE else self._operate(func, args, kwargs))

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Tape(_FollowsBatch):
    """Records a forward pass on `batch`, whose first sequence has the number `first`."""

    def __init__(self, batch: Any, first: int) -> None:
        super().__init__(batch)
        self.rows = range(first, first + len(batch))
        self.results: list[tuple[Any, Any]] = []

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        many = result if isinstance(result, tuple | list) else [result]
        self.results.append((func, [each.detach() if isinstance(each, torch.Tensor) else each for each in many]))
        return result


class Playback(_FollowsBatch):
    """Plays a forward pass on `batch`, whose first sequence has the number `first`, from the tapes that hold it."""

    def __init__(self, batch: Any, first: int, tapes: Sequence[Tape]) -> None:
        super().__init__(batch)
        self._rows = range(first, first + len(batch))
        self._tapes = [tape for tape in tapes if set(tape.rows) & set(self._rows)]
        self._results = zip(*(tape.results for tape in self._tapes), strict=True)

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorded = next(self._results, ())
        if not recorded or any(own is not func for own, _ in recorded):
            raise TapeError(f"{func} was not recorded at this place")
        is_mutable, is_many = _schema_of(func)
        if is_mutable:  # what it would change is recorded with the change
            return args[0]
        results = [self._own(each) for each in zip(*(many for _, many in recorded), strict=True)]
        return tuple(results) if is_many else results[0]

    def _own(self, wholes: Sequence[Any]) -> Any:
        if not isinstance(wholes[0], torch.Tensor):
            return wholes[0]
        parts = []
        for whole, tape in zip(wholes, self._tapes, strict=True):
            each, rest = divmod(whole.shape[0], len(tape.rows)) if whole.ndim else (0, 1)
            if rest:  # not by sequence, such as the seed that attention returns
                return whole.detach()
            first, stop = max(self._rows.start, tape.rows.start), min(self._rows.stop, tape.rows.stop)
            parts.append(whole.narrow(0, (first - tape.rows.start) * each, (stop - first) * each))
        if len(parts) == 1:
            return parts[0]
        # Later views rely on the order of the dimensions in memory.
        size = (sum(map(len, parts)), *parts[0].shape[1:])
        order = [0, *sorted(range(1, len(size)), key=lambda dimension: -parts[0].stride(dimension))]
        return torch.cat(parts, out=torch.empty_permuted(size, order, dtype=parts[0].dtype, device=parts[0].device))


@cache
def is_view(func: Any) -> bool:
    return bool(func.is_view or func is torch.ops.aten._unsafe_view.default)


@cache
def _schema_of(func: Any) -> tuple[bool, bool]:
    """Whether it changes its first argument, and whether it has several results."""
    return func._schema.is_mutable, len(func._schema.returns) > 1
