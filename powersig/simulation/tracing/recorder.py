"""Note the kernels that CUDA would launch for whatever PyTorch runs on the meta device, and the cost of each.

The recorder sits below autograd, so it sees the backward pass too. Autograd numbers each node as it makes it, and the
number of the node that is running leads from a backward operator to the forward one.

A product of m x k by k x n takes 2mkn flops. Any other kernel takes one for each element that it touches, which only
matters in that it is far below the ridge of any GPU's roofline. Each operand is read once and each result is written
once, unless a rule below says otherwise. Caches are left to whoever times the kernels.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from powersig.simulation.hardware.timing import Role

FLOAT_BYTES = 2
# FlashAttention's backward pass has five products where its forward pass has two: it computes the scores again.
_ATTENTION_BACKWARD = 2.5
_REDUCING_WORDS = ("norm", "softmax", "pool", "loss")
META = torch.device("meta")


class KernelCost(NamedTuple):
    role: Role
    flops: float
    size_bytes: float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HOST_ONLY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view")
_WRITE_ONLY = _names(
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full fill zero "
    "bernoulli normal uniform"
)
_PRODUCTS = _names("mm bmm addmm baddbmm addbmm mv addmv dot")
_GATHERS = _names("embedding index index_select gather take _unsafe_index")
_SCATTERS = _names("index_put _index_put_impl index_add index_copy scatter scatter_add scatter_reduce")
_PADDED_GRADIENTS = _names("slice_backward select_backward constant_pad_nd")
_REDUCTIONS = _names(
    "sum mean var std var_mean std_mean max min amax amin argmax argmin all any prod cumsum cumprod logsumexp sort "
    "topk histc"
)


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors in any nest of lists, tuples and dictionaries."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _width(tensor: Any) -> int:
    return FLOAT_BYTES if tensor.is_floating_point() else int(tensor.element_size())


def _stored(*values: Any) -> float:
    """Bytes behind some tensors. A broadcast dimension has no stride, and takes no room."""
    return float(
        sum(
            _width(t)
            * math.prod(size if stride else min(size, 1) for size, stride in zip(t.shape, t.stride(), strict=True))
            for t in tensors_in(values)
        )
    )


def _traffic(role: Role, size_bytes: float) -> KernelCost:
    return KernelCost(role, size_bytes / FLOAT_BYTES, size_bytes)


def kernels_of(name: str, args: Sequence[Any], result: Any) -> list[KernelCost]:
    """The kernels of the aten operator `name`, which is not a view. In place or not, it has the same rule."""
    name = name.removesuffix("_")
    if name in _HOST_ONLY or not any(t.numel() for t in tensors_in(result)):
        return []
    if name in _RULES:
        return _RULES[name](args, result)
    if name in _PRODUCTS:
        left, right = args[-2:]
        columns = right.shape[-1] if right.dim() > 1 else 1
        return [KernelCost(Role.MATRIX, 2.0 * left.numel() * columns, _stored(args, result))]
    if name in _WRITE_ONLY:
        return [_traffic(Role.ELEMENTWISE, _stored(result))]
    if name in _GATHERS:
        return [_traffic(Role.SCATTERED, _stored(args[1:]) + 2 * _stored(result))]
    if name in _SCATTERS:
        # The target changes only where the source lands. A new tensor starts as a copy of the old one.
        copy = [] if result is args[0] else [_traffic(Role.ELEMENTWISE, 2 * _stored(result))]
        return [*copy, _traffic(Role.SCATTERED, _stored(args[1:]) + 2 * _stored(args[-2:]))]
    if name in _PADDED_GRADIENTS:
        return [_traffic(Role.ELEMENTWISE, _stored(result)), _traffic(Role.ELEMENTWISE, 2 * _stored(args[0]))]
    if name == "masked_fill" and result is not args[0]:
        # It fills a copy.
        return [_traffic(Role.ELEMENTWISE, 2 * _stored(result)), _traffic(Role.ELEMENTWISE, _stored(args, result))]
    reduces = name in _REDUCTIONS or any(word in name for word in _REDUCING_WORDS)
    return [_traffic(Role.REDUCTION if reduces else Role.ELEMENTWISE, _stored(args, result))]


def _attention(query: Any, key: Any, value: Any, mask: Any, *, causal: bool) -> tuple[KernelCost, KernelCost]:
    """Fused attention, forward and backward. It never stores the scores, and a causal one skips half of them."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2] * (0.5 if causal else 1.0)
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    size = _stored(query, key, value) + FLOAT_BYTES * math.prod(query.shape[:-1]) * value.shape[-1]
    return (
        KernelCost(Role.ATTENTION, flops, size + _stored(mask)),
        KernelCost(Role.ATTENTION, _ATTENTION_BACKWARD * flops, 2 * size + _stored(mask)),
    )


def _rms_norm(values: Any) -> tuple[KernelCost, KernelCost]:
    """A fused RMS norm, forward and backward."""
    return _traffic(Role.REDUCTION, 2 * _stored(values)), _traffic(Role.REDUCTION, 3 * _stored(values))


def _convolution_kernel(source: Any, weight: Any, target: Any, transposed: bool) -> KernelCost:
    flops = 2.0 * (source if transposed else target).numel() * math.prod(weight.shape[1:])
    return KernelCost(Role.CONVOLUTION, flops, _stored(source, weight, target))


def _convolution(args: Sequence[Any], result: Any) -> list[KernelCost]:
    source, weight, bias = args[:3]
    kernel = _convolution_kernel(source, weight, result, args[6])
    # PyTorch adds the bias after cuDNN has returned.
    return [kernel] if bias is None else [kernel, _traffic(Role.ELEMENTWISE, 2 * _stored(result))]


def _convolution_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    gradient, source, weight = args[:3]
    kernel = _convolution_kernel(source, weight, gradient, args[7])
    of_source_weight_and_bias = (kernel, kernel, _traffic(Role.REDUCTION, _stored(gradient)))
    return [one for one, wanted in zip(of_source_weight_and_bias, args[10], strict=True) if wanted]


def _batch_norm(args: Sequence[Any], result: Any) -> list[KernelCost]:
    # Training reads once for the statistics and again to apply them. Inference only scales and shifts.
    size = _stored(args[0])
    return [_traffic(Role.REDUCTION, 3 * size) if args[5] else _traffic(Role.ELEMENTWISE, 2 * size)]


def _group_norm(args: Sequence[Any], result: Any) -> list[KernelCost]:
    return [_traffic(Role.REDUCTION, _stored(args[0])), _traffic(Role.ELEMENTWISE, 2 * _stored(args[0]))]


def _layer_norm_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    size, wanted = _stored(args[1]), args[7]
    passes = [3] * wanted[0] + [2] * any(wanted[1:])
    return [_traffic(Role.REDUCTION, count * size) for count in passes]


def _grouped_product(args: Sequence[Any], result: Any) -> list[KernelCost]:
    """Each row meets one expert's weights. With even routing, n rows leave (1 - 1/E)^n of E experts unread."""
    left, right = args[:2]
    size = _stored(left, right, result)
    if right.dim() == 3:
        size -= _stored(right) * (1 - 1 / right.shape[0]) ** left.shape[0]
    return [KernelCost(Role.MATRIX, 2.0 * left.numel() * right.shape[-1], size)]


def _embedding_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), _traffic(Role.SCATTERED, 3 * _stored(args[0]))]


def _embedding_bag(args: Sequence[Any], result: Any) -> list[KernelCost]:
    table, indices = args[:2]
    return [_traffic(Role.SCATTERED, FLOAT_BYTES * indices.numel() * table.shape[1] + _stored(indices, result[0]))]


def _nll_loss(args: Sequence[Any], result: Any) -> list[KernelCost]:
    # Only the scores of the true classes are read.
    return [_traffic(Role.REDUCTION, _stored(args[1]) + FLOAT_BYTES * args[1].numel())]


def _nll_loss_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), *_nll_loss(args[1:], result)]


def _softmax_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    # CUDA multiplies the gradient by the output in a kernel of its own.
    return [_traffic(Role.ELEMENTWISE, _stored(args, result)), _traffic(Role.REDUCTION, _stored(args, result))]


def _max_pool_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), _traffic(Role.REDUCTION, _stored(args[0], args[-1], result))]


def _two_pass_backward(args: Sequence[Any], result: Any) -> list[KernelCost]:
    # The sums over gradient and input come first, and then both are read again.
    return [_traffic(Role.REDUCTION, 5 * _stored(args[1]))]


_RULES: dict[str, Callable[[Sequence[Any], Any], list[KernelCost]]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _two_pass_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _two_pass_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "_softmax_backward_data": _softmax_backward,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "_grouped_mm": _grouped_product,
    "embedding_dense_backward": _embedding_backward,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    "nll_loss2d_backward": _nll_loss_backward,
    "copy": lambda args, result: [_traffic(Role.ELEMENTWISE, _stored(args))],
}

_NEED_VALUES = _names("_local_scalar_dense nonzero masked_select _unique2 unique_dim unique_consecutive bincount equal")


class NeedsValuesError(Exception):
    """The program asked what a tensor holds, and on the meta device it holds nothing."""


class Launch(NamedTuple):
    role: int
    flops: float
    size_bytes: float
    views: int
    origin: int


class _TensorLayout(NamedTuple):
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
        return _TensorLayout(value.shape, value.stride(), value.dtype)
    return type(value)(map(_layout, value)) if isinstance(value, list | tuple) else value


def _fresh(layout: Any) -> Any:
    if isinstance(layout, _TensorLayout):
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=META)
    return type(layout)(map(_fresh, layout)) if isinstance(layout, list | tuple) else layout


class LightMode(TorchDispatchMode):  # type: ignore[misc]
    """Nothing here is compiled, and PyTorch's guard against that would double the host's time for each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class KernelRecorder(LightMode):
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
        self._known: dict[Any, tuple[Any, list[KernelCost]]] = {}

    def take(self) -> list[Launch]:
        """The launches since the last call."""
        launches, self._launches, self._views = self._launches, [], 0
        return launches

    def note(self, kernels: Iterable[KernelCost]) -> None:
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
            kernels = kernels_of(operator.name, args, result)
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
    def forward(
        context: Any, recorder: KernelRecorder, kernels: tuple[KernelCost, KernelCost], like: Any, *operands: Any
    ) -> Any:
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
def recording(*, plain_input: bool) -> Iterator[KernelRecorder]:
    """Record, with the fused kernels that CUDA has where the meta device would take the operator apart."""
    recorder = KernelRecorder(plain_input=plain_input)

    def attention(
        query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, causal: bool = False, **_: Any
    ) -> Any:
        kernels = _attention(query, key, value, mask, causal=causal)
        # The kernels write tokens before heads, so that joining the heads afterwards copies nothing.
        shape = (*query.shape[:-1], value.shape[-1])
        order = (0, 2, 1, 3) if len(shape) == 4 else tuple(range(len(shape)))
        like = torch.empty_permuted(shape, order, dtype=query.dtype, device=META)
        return _Fused.apply(recorder, kernels, like, query, key, value, mask)

    def rms_norm(values: Any, shape: Any, weight: Any = None, epsilon: Any = None) -> Any:
        return _Fused.apply(recorder, _rms_norm(values), values.detach(), values, weight)

    def dropout(values: Any, share: float, train: bool) -> Any:
        return torch.native_dropout(values, share, True)[0] if train and share else values

    # The replacements hold for meta tensors only, and only inside this block.
    with torch.library._scoped_library("aten", "IMPL") as library, torch.random.fork_rng(devices=[]):
        library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        library.impl("rms_norm", rms_norm, "AutogradMeta")
        library.impl("dropout", dropout, "AutogradMeta")
        with recorder:
            yield recorder
