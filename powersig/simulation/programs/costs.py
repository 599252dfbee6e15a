"""The kernels that CUDA launches for one of PyTorch's operators, and the arithmetic and memory traffic of each.

A product of m x k by k x n takes 2mkn flops. Any other kernel takes one for each element that it touches, which only
matters in that it is far below the ridge of any GPU's roofline. Each operand is read once and each result is written
once, unless a rule below says otherwise. Caches are left to whoever times the kernels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from powersig.simulation.programs.program import Role

FLOAT_BYTES = 2
# FlashAttention's backward pass has five products where its forward pass has two: it computes the scores again.
_ATTENTION_BACKWARD = 2.5


class Kernel(NamedTuple):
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
_REDUCING_WORDS = ("norm", "softmax", "pool", "loss")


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


def _traffic(role: Role, size_bytes: float) -> Kernel:
    return Kernel(role, size_bytes / FLOAT_BYTES, size_bytes)


def kernels_of(name: str, args: Sequence[Any], result: Any) -> list[Kernel]:
    """The kernels of the aten operator `name`, which is not a view. In place or not, it has the same rule."""
    name = name.removesuffix("_")
    if name in _HOST_ONLY or not any(t.numel() for t in tensors_in(result)):
        return []
    if name in _RULES:
        return _RULES[name](args, result)
    if name in _PRODUCTS:
        left, right = args[-2:]
        columns = right.shape[-1] if right.dim() > 1 else 1
        return [Kernel(Role.MATRIX, 2.0 * left.numel() * columns, _stored(args, result))]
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


def attention(query: Any, key: Any, value: Any, mask: Any, *, causal: bool) -> tuple[Kernel, Kernel]:
    """Fused attention, forward and backward. It never stores the scores, and a causal one skips half of them."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2] * (0.5 if causal else 1.0)
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    size = _stored(query, key, value) + FLOAT_BYTES * math.prod(query.shape[:-1]) * value.shape[-1]
    return (
        Kernel(Role.ATTENTION, flops, size + _stored(mask)),
        Kernel(Role.ATTENTION, _ATTENTION_BACKWARD * flops, 2 * size + _stored(mask)),
    )


def rms_norm(values: Any) -> tuple[Kernel, Kernel]:
    """A fused RMS norm, forward and backward."""
    return _traffic(Role.REDUCTION, 2 * _stored(values)), _traffic(Role.REDUCTION, 3 * _stored(values))


def _convolution_kernel(source: Any, weight: Any, target: Any, transposed: bool) -> Kernel:
    flops = 2.0 * (source if transposed else target).numel() * math.prod(weight.shape[1:])
    return Kernel(Role.CONVOLUTION, flops, _stored(source, weight, target))


def _convolution(args: Sequence[Any], result: Any) -> list[Kernel]:
    source, weight, bias = args[:3]
    kernel = _convolution_kernel(source, weight, result, args[6])
    # PyTorch adds the bias after cuDNN has returned.
    return [kernel] if bias is None else [kernel, _traffic(Role.ELEMENTWISE, 2 * _stored(result))]


def _convolution_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    gradient, source, weight = args[:3]
    kernel = _convolution_kernel(source, weight, gradient, args[7])
    of_source_weight_and_bias = (kernel, kernel, _traffic(Role.REDUCTION, _stored(gradient)))
    return [one for one, wanted in zip(of_source_weight_and_bias, args[10], strict=True) if wanted]


def _batch_norm(args: Sequence[Any], result: Any) -> list[Kernel]:
    # Training reads once for the statistics and again to apply them. Inference only scales and shifts.
    size = _stored(args[0])
    return [_traffic(Role.REDUCTION, 3 * size) if args[5] else _traffic(Role.ELEMENTWISE, 2 * size)]


def _group_norm(args: Sequence[Any], result: Any) -> list[Kernel]:
    return [_traffic(Role.REDUCTION, _stored(args[0])), _traffic(Role.ELEMENTWISE, 2 * _stored(args[0]))]


def _layer_norm_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    size, wanted = _stored(args[1]), args[7]
    passes = [3] * wanted[0] + [2] * any(wanted[1:])
    return [_traffic(Role.REDUCTION, count * size) for count in passes]


def _grouped_product(args: Sequence[Any], result: Any) -> list[Kernel]:
    """Each row meets one expert's weights. With even routing, n rows leave (1 - 1/E)^n of E experts unread."""
    left, right = args[:2]
    size = _stored(left, right, result)
    if right.dim() == 3:
        size -= _stored(right) * (1 - 1 / right.shape[0]) ** left.shape[0]
    return [Kernel(Role.MATRIX, 2.0 * left.numel() * right.shape[-1], size)]


def _embedding_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), _traffic(Role.SCATTERED, 3 * _stored(args[0]))]


def _embedding_bag(args: Sequence[Any], result: Any) -> list[Kernel]:
    table, indices = args[:2]
    return [_traffic(Role.SCATTERED, FLOAT_BYTES * indices.numel() * table.shape[1] + _stored(indices, result[0]))]


def _nll_loss(args: Sequence[Any], result: Any) -> list[Kernel]:
    # Only the scores of the true classes are read.
    return [_traffic(Role.REDUCTION, _stored(args[1]) + FLOAT_BYTES * args[1].numel())]


def _nll_loss_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), *_nll_loss(args[1:], result)]


def _softmax_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    # CUDA multiplies the gradient by the output in a kernel of its own.
    return [_traffic(Role.ELEMENTWISE, _stored(args, result)), _traffic(Role.REDUCTION, _stored(args, result))]


def _max_pool_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    return [_traffic(Role.ELEMENTWISE, _stored(result)), _traffic(Role.REDUCTION, _stored(args[0], args[-1], result))]


def _two_pass_backward(args: Sequence[Any], result: Any) -> list[Kernel]:
    # The sums over gradient and input come first, and then both are read again.
    return [_traffic(Role.REDUCTION, 5 * _stored(args[1]))]


_RULES: dict[str, Callable[[Sequence[Any], Any], list[Kernel]]] = {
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
