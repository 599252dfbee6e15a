"""Changes to how a model's operations and layers run, which leave its gradients as they are.

They go backward on parts of a batch with no kernel run twice, pad a forward pass, checkpoint, and defer weights.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from powersig.simulation.tracing.recorder import LightMode
from powersig.simulation.tracing.subjects import is_linear_layer

_CLONE = torch.ops.aten.clone.default
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm")


class TapeError(RuntimeError):
    """The model does other things for a part of a batch than for all of it."""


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
    """Records a forward pass on `batch`, whose first sequence has the number `first`.

    Autograd cannot go backward through half of a graph. So the forward pass records what each operation gives, and is
    then played again for each part. Autograd builds that part's graph as usual, while each operation, in place of
    running, hands over the part's rows of what was recorded. This holds wherever the first dimension of every tensor
    runs over sequences.
    """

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


class Padding(LightMode):
    """Follows the kernels of a forward pass with decoys of their kind: it runs them again, and throws the result away.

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


def hidden_of(output: Any) -> Any:
    """A layer returns its hidden state alone, or first in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: Any) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


def checkpoint_layers(layers: Sequence[Any], count: int, output_like: Any) -> None:
    """Keep only the input of every `count` layers, and run them again just before their backward pass.

    The model calls its layers one by one. So each hands its input on untouched, and the last of them runs them all.
    """
    calls: list[Callable[[Any], Any]] = []

    def run_all(waiting: Sequence[Callable[[Any], Any]], hidden: Any) -> Any:
        for call in waiting:
            hidden = hidden_of(output := call(hidden))
        return output

    def postponed(forward: Any, is_last: bool, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(lambda own: forward(own, *args, **kwargs))
        if not is_last:
            return with_hidden(output_like, hidden)
        waiting, calls[:] = list(calls), []
        return checkpoint(partial(run_all, waiting), hidden, use_reentrant=False)

    for number, layer in enumerate(layers, 1):
        layer.forward = partial(postponed, layer.forward, number % count == 0 or number == len(layers))


class DeferredWeights:
    """Leaves the gradients of the layers' matrices out of the backward pass, until `catch_up`."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._owed: dict[Any, list[tuple[Any, Any]]] = {}
        for module in (module for layer in layers for module in layer.modules()):
            if is_linear_layer(module) and module.weight.requires_grad:
                module.forward = partial(self._forward, module, module.forward)

    def _forward(self, module: Any, usual: Any, given: Any) -> Any:
        if not given.requires_grad:  # no gradient would come this way
            return usual(given)
        weight, is_transposed = module.weight.detach(), not isinstance(module, torch.nn.Linear)
        result = torch.nn.functional.linear(given, weight.T if is_transposed else weight, module.bias)
        rows = given.detach()

        def owe(gradient: Any) -> None:
            self._owed.setdefault(module.weight, []).append((rows, gradient) if is_transposed else (gradient, rows))

        result.register_hook(owe)
        return result

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def catch_up(self, on_gradient: Callable[[Any], None]) -> None:
        """Take the first layer first."""
        while self._owed:
            weight, factors = self._owed.popitem()
            for left, right in factors:
                product = (left.flatten(0, -2).T, right.flatten(0, -2))
                weight.grad = torch.mm(*product) if weight.grad is None else weight.grad.addmm_(*product)
            on_gradient(weight)
