"""Note the kernels that CUDA would launch for whatever PyTorch runs on the meta device, and the cost of each.

The recorder sits below autograd, so it sees the backward pass too. Autograd numbers each node as it makes it, and the
number of the node that is running leads from a backward operator to the forward one.

A product of m x k by k x n takes 2mkn flops. Any other kernel takes one for each element that it touches, which only
matters in that it is far below the ridge of any GPU's roofline. Each operand is read once and each result is written
once, unless a rule below says otherwise. Caches are left to whoever times the kernels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from powersig.errors import InputError
from powersig.simulation.hardware.timing import Role

META = torch.device("meta")
_FLOAT_BYTES = 2
# FlashAttention's backward pass has five products where its forward pass has two: it computes the scores again.
_ATTENTION_BACKWARD = 2.5


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HOST_ONLY = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view")
_WRITE_ONLY = _names(
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full fill zero "
    "bernoulli normal uniform"
)
_SCATTERS = _names("index_put _index_put_impl index_add index_copy scatter scatter_add scatter_reduce")
_REDUCTIONS = _names(
    "sum mean var std var_mean std_mean max min amax amin argmax argmin all any prod cumsum cumprod logsumexp sort "
    "topk histc"
)
_NEED_VALUES = _names("_local_scalar_dense nonzero masked_select _unique2 unique_dim unique_consecutive bincount equal")


class KernelCost(NamedTuple):
    role: Role
    flops: float
    size_bytes: float


Launch = tuple[Role, float, float, int, int]
"""A kernel's cost, the views before it, and the place of the forward kernel that it is or differentiates."""


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors in any nest of lists, tuples and dictionaries."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _stored(*values: Any) -> float:
    """Bytes behind some tensors. A broadcast dimension has no stride, and takes no room."""
    total = 0.0
    for tensor in tensors_in(values):
        sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        total += math.prod(sizes) * (_FLOAT_BYTES if tensor.is_floating_point() else tensor.element_size())
    return total


def _traffic(role: Role, size_bytes: float) -> KernelCost:
    return KernelCost(role, size_bytes / _FLOAT_BYTES, size_bytes)


_elementwise = partial(_traffic, Role.ELEMENTWISE)
_reduction = partial(_traffic, Role.REDUCTION)
_scattered = partial(_traffic, Role.SCATTERED)


def _convolution(source: Any, weight: Any, target: Any, transposed: bool) -> KernelCost:
    flops = 2.0 * (source if transposed else target).numel() * math.prod(weight.shape[1:])
    return KernelCost(Role.CONVOLUTION, flops, _stored(source, weight, target))


def kernels_of(name: str, args: Sequence[Any], result: Any) -> list[KernelCost]:
    """The kernels of the aten operator `name`, which is not a view. In place or not, it has the same rule."""
    name = name.removesuffix("_")
    if name in _HOST_ONLY or not any(t.numel() for t in tensors_in(result)):
        return []
    written, touched = _stored(result), _stored(args, result)
    match name:
        case "mm" | "bmm" | "addmm" | "baddbmm" | "addbmm" | "mv" | "addmv" | "dot":
            left, right = args[-2:]
            return [KernelCost(Role.MATRIX, 2.0 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1), touched)]
        case "_grouped_mm":
            # Each row meets one expert's weights. With even routing, n rows leave (1 - 1/E)^n of E experts unread.
            left, right = args[:2]
            size = _stored(left, right, result)
            if right.dim() == 3:
                size -= _stored(right) * (1 - 1 / right.shape[0]) ** left.shape[0]
            return [KernelCost(Role.MATRIX, 2.0 * left.numel() * right.shape[-1], size)]
        case "convolution":
            source, weight, bias = args[:3]
            kernel = _convolution(source, weight, result, args[6])
            # PyTorch adds the bias after cuDNN has returned.
            return [kernel] if bias is None else [kernel, _elementwise(2 * written)]
        case "convolution_backward":
            gradient, source, weight = args[:3]
            kernel = _convolution(source, weight, gradient, args[7])
            of_source_weight_and_bias = (kernel, kernel, _reduction(_stored(gradient)))
            return [one for one, wanted in zip(of_source_weight_and_bias, args[10], strict=True) if wanted]
        case "native_batch_norm":
            # Training reads once for the statistics and again to apply them. Inference only scales and shifts.
            return [_reduction(3 * _stored(args[0])) if args[5] else _elementwise(2 * _stored(args[0]))]
        case "native_group_norm":
            return [_reduction(_stored(args[0])), _elementwise(2 * _stored(args[0]))]
        case "native_batch_norm_backward" | "native_group_norm_backward":
            # The sums over gradient and input come first, and then both are read again.
            return [_reduction(5 * _stored(args[1]))]
        case "native_layer_norm_backward":
            of_input, *of_weights = args[7]
            return [_reduction(passes * _stored(args[1])) for passes in [3] * of_input + [2] * any(of_weights)]
        case "_softmax_backward_data":
            # CUDA multiplies the gradient by the output in a kernel of its own.
            return [_elementwise(touched), _reduction(touched)]
        case "max_pool2d_with_indices_backward":
            return [_elementwise(written), _reduction(_stored(args[0], args[-1]) + written)]
        case "nll_loss_forward" | "nll_loss2d_forward":
            # Only the scores of the true classes are read.
            return [_reduction(_stored(args[1]) + _FLOAT_BYTES * args[1].numel())]
        case "nll_loss_backward" | "nll_loss2d_backward":
            return [_elementwise(written), *kernels_of("nll_loss_forward", args[1:], result)]
        case "embedding" | "index" | "index_select" | "gather" | "take" | "_unsafe_index":
            return [_scattered(_stored(args[1:]) + 2 * written)]
        case "embedding_dense_backward":
            return [_elementwise(written), _scattered(3 * _stored(args[0]))]
        case "_embedding_bag" | "_embedding_bag_forward_only":
            table, indices = args[:2]
            return [_scattered(_FLOAT_BYTES * indices.numel() * table.shape[1] + _stored(indices, result[0]))]
        case _ if name in _SCATTERS:
            # The target changes only where the source lands. A new tensor starts as a copy of the old one.
            copy = [] if result is args[0] else [_elementwise(2 * written)]
            return [*copy, _scattered(_stored(args[1:]) + 2 * _stored(args[-2:]))]
        case "slice_backward" | "select_backward" | "constant_pad_nd":
            return [_elementwise(written), _elementwise(2 * _stored(args[0]))]
        case "masked_fill" if result is not args[0]:  # it fills a copy
            return [_elementwise(2 * written), _elementwise(touched)]
        case "copy":
            return [_elementwise(_stored(args))]
    if name in _WRITE_ONLY:
        return [_elementwise(written)]
    reduces = name in _REDUCTIONS or any(word in name for word in ("norm", "softmax", "pool", "loss"))
    return [_reduction(touched) if reduces else _elementwise(touched)]


@cache
def _describe(func: Any) -> tuple[str, bool, bool]:
    """An operator's name, whether it is a view, and whether it returns an operand."""
    name = func._schema.name.split("::")[1]
    is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
    return name, is_view, any(result.alias_info for result in func._schema.returns)


def _key(value: Any) -> Any:
    """All that the result of an operator can depend on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    # 1 and 1.0 are equal, but give results of different types.
    return type(value), value


def _fresh(value: Any) -> Any:
    """New tensors of the same layout, which later operators may reshape without changing these."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    return type(value)(map(_fresh, value)) if isinstance(value, list | tuple) else value


class LightMode(TorchDispatchMode):  # type: ignore[misc]
    """Nothing here is compiled, and PyTorch's guard against that would double the host's time for each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class KernelRecorder(LightMode):
    """Collects the launches of the model `source` until they are taken.

    With `plain_input`, a test of the data is answered as for an unpadded batch of finite numbers: `all` holds, and
    nothing else does. That is how the checks in transformers are written.
    """

    def __init__(self, source: str, *, plain_input: bool) -> None:
        super().__init__()
        self._source, self._plain_input = source, plain_input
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
            self._launches.append((*kernel, max(self._views - 1, 0), origin))
            self._views = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_view, aliases = _describe(func)
        if is_view:
            # Autograd detaches what it saves only because a mode is active.
            if name != "detach":
                self.note(())
            return func(*args, **kwargs)
        key = (func, _key(args), _key(tuple(kwargs.items())) if kwargs else None)
        if known := self._known.get(key):
            result, kernels = args[0] if aliases else _fresh(known[0]), known[1]
        elif kwargs.get("device") != META and not any(t.is_meta for t in tensors_in(args)):
            result, kernels = func(*args, **kwargs), []
        elif name == "_local_scalar_dense" and self._plain_input and args[0].dtype == torch.bool:
            return self._last == "all"
        else:
            result = self._run(func, name, args, kwargs)
            kernels = kernels_of(name, args, result)
            if name.endswith("_") or not aliases:  # which leaves out a result that is written to `out`
                self._known[key] = _fresh(result), kernels
        self._last = name
        self.note(kernels)
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        masks = name == "index" and any(t.is_meta and t.dtype == torch.bool for t in tensors_in(args[1]))
        leaves = name == "_to_copy" and kwargs.get("device", META).type == "cpu"
        if masks or leaves or name in _NEED_VALUES:
            words = {"_local_scalar_dense": "item", "index": "indexing by a mask", "_to_copy": "a copy to the CPU"}
            cause = f"what the model does depends on the values of a tensor ({words.get(name, name)})"
            mend = "Give that step a fixed shape, or profile the model on a GPU and replay the timeline"
            raise InputError(self._source, f"{cause}, and a trace has none", mend)
        if name != "_to_copy":
            # A model that was written for the CPU makes its masks and positions there.
            args = tree_map_only(torch.Tensor, lambda t: t.to(META) if t.dim() else t, args)
        return func(*args, **kwargs)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """One kernel forward and one backward, with results that are laid out as `like` and as the operands."""

    @staticmethod
    def forward(context: Any, recorder: KernelRecorder, kernels: list[KernelCost], like: Any, *operands: Any) -> Any:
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
def recording(source: str, *, plain_input: bool) -> Iterator[KernelRecorder]:
    """Record, with the fused kernels that CUDA has where the meta device would take the operator apart."""
    recorder = KernelRecorder(source, plain_input=plain_input)

    def attention(
        query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, causal: bool = False, **_: Any
    ) -> Any:
        # It never stores the scores, and a causal one skips half of them.
        shape = (*query.shape[:-1], value.shape[-1])
        scores = math.prod(shape[:-1]) * key.shape[-2] * (0.5 if causal else 1.0)
        flops = 2 * scores * (query.shape[-1] + value.shape[-1])
        size = _stored(query, key, value) + _FLOAT_BYTES * math.prod(shape)
        forward = KernelCost(Role.ATTENTION, flops, size + _stored(mask))
        backward = KernelCost(Role.ATTENTION, _ATTENTION_BACKWARD * flops, 2 * size + _stored(mask))
        # The kernels write tokens before heads, so that joining the heads afterwards copies nothing.
        order = (0, 2, 1, 3) if len(shape) == 4 else tuple(range(len(shape)))
        like = torch.empty_permuted(shape, order, dtype=query.dtype, device=META)
        return _Fused.apply(recorder, [forward, backward], like, query, key, value, mask)

    def rms_norm(values: Any, shape: Any, weight: Any = None, epsilon: Any = None) -> Any:
        kernels = [_reduction(2 * _stored(values)), _reduction(3 * _stored(values))]
        return _Fused.apply(recorder, kernels, values.detach(), values, weight)

    def dropout(values: Any, share: float, train: bool) -> Any:
        return torch.native_dropout(values, share, True)[0] if train and share else values

    # The replacements hold for meta tensors only, and only inside this block.
    with torch.library._scoped_library("aten", "IMPL") as library, torch.random.fork_rng(devices=[]):
        library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        library.impl("rms_norm", rms_norm, "AutogradMeta")
        library.impl("dropout", dropout, "AutogradMeta")
        with recorder:
            yield recorder
