"""Go forward on a whole batch, and backward on parts of it, with no kernel run twice.

Autograd cannot go backward through half of a graph. So the forward pass records what each operation gives, and is then
played again for each part. Autograd builds that part's graph as usual, while each operation, in place of running, hands
over the part's rows of what was recorded. This holds wherever the first dimension of every tensor runs over sequences.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class TapeError(RuntimeError):
    """The model does other things for a part of a batch than for all of it."""


class _FollowsBatch(TorchDispatchMode):
    """Tells the operations that depend on the batch. Others are small, such as those of a mask, and simply run."""

    def __init__(self, batch: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: dict[int, Any] = {}
        self._follow(batch)

    def _follow(self, result: Any) -> Any:
        for tensor in _tensors(result):
            # Holding the storage keeps its address from being given to another.
            self._storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        self._storages.pop(0, None)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((*args, *kwargs.values()))
        if is_view(func) or not any(each.untyped_storage().data_ptr() in self._storages for each in given):
            return func(*args, **kwargs)
        # Whether a reshape has to copy depends on the size of the batch.
        if func is torch.ops.aten.clone.default:
            return self._follow(func(*args, **kwargs))
        return self._follow(self._operate(func, args, kwargs))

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
        if func._schema.is_mutable:  # what it would change is recorded with the change
            return args[0]
        results = [self._own(each) for each in zip(*(many for _, many in recorded), strict=True)]
        return tuple(results) if len(func._schema.returns) > 1 else results[0]

    def _own(self, wholes: Sequence[Any]) -> Any:
        if not isinstance(wholes[0], torch.Tensor):
            return wholes[0]
        if not wholes[0].ndim or any(len(w) % len(t.rows) for w, t in zip(wholes, self._tapes, strict=True)):
            return wholes[0].detach()  # not by sequence, such as the seed that attention returns
        parts = []
        for whole, tape in zip(wholes, self._tapes, strict=True):
            each, first = len(whole) // len(tape.rows), tape.rows.start
            parts.append(whole[max(self._rows.start - first, 0) * each : (self._rows.stop - first) * each])
        if len(parts) == 1:
            return parts[0]
        # Later views rely on the order of the dimensions in memory.
        size = (sum(map(len, parts)), *parts[0].shape[1:])
        order = [0, *sorted(range(1, len(size)), key=lambda dimension: -parts[0].stride(dimension))]
        return torch.cat(parts, out=torch.empty_permuted(size, order, dtype=parts[0].dtype, device=parts[0].device))


def is_view(func: Any) -> bool:
    return bool(func.is_view or func is torch.ops.aten._unsafe_view.default)


def _tensors(values: Any) -> list[Any]:
    if isinstance(values, tuple | list):
        return [tensor for each in values for tensor in _tensors(each)]
    return [values] if isinstance(values, torch.Tensor) else []
