"""A dispatch mode that notes the kernels of whatever PyTorch runs on the meta device.

It sits below autograd, so it sees the backward pass too. Autograd numbers each node as it makes it, and the number of
the node that is running leads from a backward operator to the forward one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from powersig.simulation.programs import costs
from powersig.simulation.programs.costs import Kernel, tensors_in

META = torch.device("meta")
_NEED_VALUES = frozenset(
    [
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "_unique2",
        "unique_dim",
        "unique_consecutive",
        "bincount",
        "equal",
    ]
)


class NeedsValuesError(Exception):
    """The program asked what a tensor holds, and on the meta device it holds nothing."""


class Launch(NamedTuple):
    role: int
    flops: float
    size_bytes: float
    views: int
    origin: int


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class _Operator(NamedTuple):
    name: str
    is_view: bool
    in_place: bool
    repeatable: bool


@cache
def _describe(func: Any) -> _Operator:
    name = func._schema.name.split("::")[1]
    aliases = any(result.alias_info for result in func._schema.returns)
    is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
    in_place = aliases and name.endswith("_")
    return _Operator(name, is_view, in_place, repeatable=in_place or not aliases)


def _key(value: Any) -> Any:
    """All that the result of an operator can depend on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    # 1 and 1.0 are equal, but give results of different types.
    return type(value), value


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    return type(value)(map(_layout, value)) if isinstance(value, list | tuple) else value


def _fresh(layout: Any) -> Any:
    if isinstance(layout, _Layout):
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=META)
    return type(layout)(map(_fresh, layout)) if isinstance(layout, list | tuple) else layout


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Collects launches until they are taken.

    With `plain_input`, a test of the data is answered as for an unpadded batch of finite numbers: `all` holds, and
    nothing else does. That is how the checks in transformers are written.
    """

    def __init__(self, *, plain_input: bool) -> None:
        super().__init__()
        self._plain_input = plain_input
        self._launches: list[Launch] = []
        self._views = 0
        self._last = ""
        self._origin = 0
        self._positions: dict[int, int] = {}
        # Most meta kernels are Python and take up to a millisecond, while a model repeats a few shapes in every layer.
        self._known: dict[Any, tuple[Any, list[Kernel]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and the guard against it would double the cost of an operator.
        return False

    def take(self) -> list[Launch]:
        """The launches since the last call."""
        launches, self._launches, self._views = self._launches, [], 0
        return launches

    def note(self, kernels: Iterable[Kernel]) -> None:
        node = torch._C._current_autograd_node()
        if node is None:
            self._positions.setdefault(torch._C._autograd._get_sequence_nr() - 1, len(self._launches))
        else:
            self._origin = self._positions.get(node._sequence_nr(), self._origin)
        self._views += 1
        for kernel in kernels:
            origin = len(self._launches) if node is None else self._origin
            self._launches.append(Launch(*kernel, max(self._views - 1, 0), origin))
            self._views = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = _describe(func)
        if operator.is_view:
            # Autograd detaches what it saves only because a mode is active.
            if operator.name != "detach":
                self.note(())
            return func(*args, **kwargs)
        key = (func, _key(args), _key(tuple(kwargs.items())) if kwargs else None)
        if known := self._known.get(key):
            result, kernels = args[0] if operator.in_place else _fresh(known[0]), known[1]
        elif kwargs.get("device") != META and not any(t.is_meta for t in tensors_in(args)):
            result, kernels = func(*args, **kwargs), []
        elif operator.name == "_local_scalar_dense" and self._plain_input and args[0].dtype == torch.bool:
            return self._last == "all"
        else:
            result = self._run(func, operator.name, args, kwargs)
            kernels = costs.kernels_of(operator.name, args, result)
            if operator.repeatable:
                self._known[key] = _layout(result), kernels
        self._last = operator.name
        self.note(kernels)
        return result

    @staticmethod
    def _run(func: Any, name: str, args: Any, kwargs: Any) -> Any:
        masks = name == "index" and any(t.is_meta and t.dtype == torch.bool for t in tensors_in(args[1]))
        if name in _NEED_VALUES or masks:
            raise NeedsValuesError({"_local_scalar_dense": "item", "index": "indexing by a mask"}.get(name, name))
        if name == "_to_copy" and kwargs.get("device", META).type == "cpu":
            raise NeedsValuesError("a copy to the CPU")
        if name != "_to_copy":
            # A model that was written for the CPU makes its masks and positions there.
            args = tree_map_only(torch.Tensor, lambda t: t.to(META) if t.dim() else t, args)
        return func(*args, **kwargs)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """One kernel forward and one backward, with results that are laid out as `like` and as the operands."""

    @staticmethod
    def forward(context: Any, recorder: Recorder, kernels: tuple[Kernel, Kernel], like: Any, *operands: Any) -> Any:
        recorder.note(kernels[:1])
        context.state = recorder, kernels[1:], operands
        return torch.empty_like(like)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        recorder, kernels, operands = context.state
        recorder.note(kernels)
        wanted = zip(operands, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(torch.empty_like(operand) if needed else None for operand, needed in wanted)


@contextmanager
def recording(*, plain_input: bool) -> Iterator[Recorder]:
    """Record, with the fused kernels that CUDA has where the meta device would take the operator apart."""
    recorder = Recorder(plain_input=plain_input)

    def attention(
        query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, causal: bool = False, **_: Any
    ) -> Any:
        kernels = costs.attention(query, key, value, mask, causal=causal)
        # The kernels write tokens before heads, so that joining the heads afterwards copies nothing.
        shape = (*query.shape[:-1], value.shape[-1])
        order = (0, 2, 1, 3) if len(shape) == 4 else tuple(range(len(shape)))
        like = torch.empty_permuted(shape, order, dtype=query.dtype, device=META)
        return _Fused.apply(recorder, kernels, like, query, key, value, mask)

    def rms_norm(values: Any, shape: Any, weight: Any = None, epsilon: Any = None) -> Any:
        return _Fused.apply(recorder, costs.rms_norm(values), values.detach(), values, weight)

    def dropout(values: Any, share: float, train: bool) -> Any:
        return torch.native_dropout(values, share, True)[0] if train and share else values

    # The replacements hold for meta tensors only, and only inside this block.
    with torch.library._scoped_library("aten", "IMPL") as library, torch.random.fork_rng(devices=[]):
        library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        library.impl("rms_norm", rms_norm, "AutogradMeta")
        library.impl("dropout", dropout, "AutogradMeta")
        with recorder:
            yield recorder
