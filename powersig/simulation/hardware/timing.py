"""From operators to a schedule: how long each kernel takes, and when the host and the GPU get to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powersig.dsp.compiled import compiled
from powersig.simulation.catalog import Gpu
from powersig.simulation.kernels import Kernels, Kind, Mask, Phase, Schedule, Scheduler
from powersig.trace import Floats

SHORTEST_S = 1.5e-6
# By role. The speeds are shares of a plain matrix product's and a plain copy's; the host's costs are multiples of an
# elementwise launch. All are rough figures for cuDNN, FlashAttention and eager PyTorch, and `scatter` blurs them.
_KINDS = np.array([Kind.MATRIX, Kind.MATRIX, Kind.ATTENTION, Kind.MEMORY, Kind.MEMORY, Kind.LATENCY], np.int8)
_ARITHMETIC_SPEED = np.array([1, 0.6, 0.45, 1, 1, 1])
_MEMORY_SPEED = np.array([1, 0.7, 1, 1, 0.6, 0.3])
_HOST_COST = np.array([1.8, 3, 3, 1, 1.3, 1.5])
_VIEW_COST = 0.25
_FUSED_TRAFFIC = 0.25  # the share of the lesser operators' traffic that a fused kernel still has
_FUSED_RUN = 8
_UPDATE_GROUP = 40  # tensors that one multi-tensor kernel takes
_STRETCH_S = 0.2  # short steps are timed together, as NumPy is slow on small arrays
_REMEMBERED = 64  # steps whose length is kept: a server has a few, which it takes in turns
_HOST_JITTER = 10  # Python's pace scatters this many times as much as a kernel's


class Role(IntEnum):
    """What an operator computes, which decides how it is timed and whether a compiler can fuse it."""

    MATRIX = 0
    CONVOLUTION = 1
    ATTENTION = 2
    ELEMENTWISE = 3  # also copies, casts and fills
    REDUCTION = 4  # norms, softmax, pooling, sums, sorts and losses
    SCATTERED = 5  # embeddings, gathers and scatters


@dataclass(frozen=True)
class Operators:
    """The operators of one pass that launch a kernel, in order.

    `flops` and `size_bytes` have two rows: what is there at any batch, and what each item of the batch adds. Floats
    count as two bytes. `views` counts the operators since the one before that cost only the host's time. In a backward
    pass, `origin` is the position of the forward operator that each one differentiates; in others it is its own.
    """

    role: NDArray[np.int8]
    flops: Floats
    size_bytes: Floats
    views: NDArray[np.int32]
    origin: NDArray[np.int32]
    is_loss: Mask
    is_weight_gradient: Mask


class Op(NamedTuple):
    """One operator at one size, in two-byte values. Its gradient takes `backward` kernels of the same size.

    A forward one `has_weights` if the last of those is its weights' gradient, which is then marked so too.
    A kernel with a `group` does so many of the operator, as for each of some experts.
    """

    role: Role
    flops: float
    size_bytes: float
    backward: int = 2
    has_weights: bool = False
    is_loss: bool = False
    group: int = 0

    @classmethod
    def memory(cls, size_bytes: float, **more: Any) -> "Op":
        return cls(Role.ELEMENTWISE, 0, size_bytes, **more)

    @classmethod
    def matrix(cls, rows: float, inner: float, columns: float, **more: Any) -> "Op":
        values = rows * inner + inner * columns + rows * columns
        return cls(Role.MATRIX, 2 * rows * inner * columns, 2 * values, **more)


@dataclass(frozen=True)
class SoftwareStack:
    """How the software runs a model. The defaults are eager PyTorch in bfloat16.

    Floats are `width` times two bytes wide, and matrix products run at `matrix_speed` times the GPU's best. With
    `casts`, each product is preceded by a copy, as under autocast or for cuDNN's layout. `fused` merges neighbouring
    memory-bound operators as a compiler does, and `graphed` launches cost the host nothing. Each shape of kernel is
    faster or slower than its roofline by a log-normal factor of spread `scatter`, which `library` seeds. With
    `loud_products`, a product draws a matrix kernel's power even where memory limits it. With `even_overheads`, every
    kernel costs one launch and one `shortest_s` whatever its role, which is how the GPU's constants were fitted.
    """

    width: float = 1.0
    matrix_speed: float = 1.0
    casts: bool = False
    fused: bool = False
    graphed: bool = False
    shortest_s: float = SHORTEST_S
    backward_host: float = 1.0
    scatter: float = 0.0
    library: int = 0
    loud_products: bool = False
    even_overheads: bool = False


FITTED_STACK = SoftwareStack(even_overheads=True)


@dataclass(frozen=True)
class Optimizer:
    """An update makes `passes` passes over each trained tensor, each with `size_bytes` of traffic for a value.

    A `grouped` one takes many tensors in a kernel. The defaults are AdamW as PyTorch runs it on a GPU: it takes 29 ms
    for a billion parameters in the measured traces, which is this much traffic.
    """

    passes: int = 8
    size_bytes: float = 13.0
    grouped: bool = True


@dataclass(frozen=True)
class Timer:
    """The one place that times a kernel: by the longer of its arithmetic and its memory traffic (the roofline)."""

    gpu: Gpu
    stack: SoftwareStack

    def kernels(self, operators: Operators, batch: float, phase: Phase) -> Kernels:
        """One pass at a batch size."""
        stack, gpu, role = self.stack, self.gpu, operators.role.astype(np.intp)
        flops, size_bytes = (
            np.maximum(rows[0] + batch * rows[1], 0) for rows in (operators.flops, operators.size_bytes)
        )
        memory_s = self._traffic_s(size_bytes * stack.width) / _MEMORY_SPEED[role]
        speed = gpu.matrix_tflops * 1e12 * gpu.matrix_efficiency * stack.matrix_speed
        is_product = role <= Role.ATTENTION
        arithmetic_s = is_product * flops / _ARITHMETIC_SPEED[role] / speed
        seconds = np.maximum(arithmetic_s, memory_s) * (self._luck(operators, phase) if stack.scatter else 1)
        # Too small a product cannot fill the GPU, and takes a few launches' time whatever its size.
        seconds += stack.shortest_s * np.where(is_product & (not stack.even_overheads), 2, 1)
        kind = np.where(is_product & (memory_s > arithmetic_s) & (not stack.loud_products), Kind.MEMORY, _KINDS[role])
        host = np.ones(len(role)) if stack.even_overheads else _HOST_COST[role] + _VIEW_COST * operators.views
        host *= stack.backward_host if phase == Phase.BACKWARD else 1
        source = np.arange(len(role))  # the operator that each kernel comes from
        if stack.fused:
            # A product stands alone, and what lies between is merged in short runs.
            since_product = source - np.maximum.accumulate(np.where(is_product, source, -1))
            source = np.flatnonzero(is_product | (since_product % _FUSED_RUN == 1))
            longest_s = np.maximum.reduceat(seconds, source)
            seconds = longest_s + _FUSED_TRAFFIC * (np.add.reduceat(seconds, source) - longest_s)
            kind, host = kind[source], _HOST_COST[role[source]]
        elif stack.casts:
            before = np.flatnonzero(role <= Role.CONVOLUTION)
            seconds = np.insert(seconds, before, 0.7 * memory_s[before] + stack.shortest_s)
            kind, host = np.insert(kind, before, Kind.MEMORY), np.insert(host, before, 1)
            source = np.insert(source, before, before)
        kernels, is_loss = self._launched(kind, phase, seconds, host), operators.is_loss[source]
        return replace(kernels, is_loss=is_loss, is_weight_gradient=operators.is_weight_gradient[source])

    def listed(self, ops: Sequence[Op], phase: Phase) -> Kernels:
        """Operators that were written down, and not traced."""
        role, flops, size_bytes, _, has_weights, is_loss, group = map(np.array, zip(*ops, strict=True))
        is_weight_gradient = has_weights & (phase == Phase.BACKWARD)
        nothing = np.zeros(len(ops), np.int32)
        sizes = np.array([[flops, nothing], [size_bytes, nothing]], float)
        operators = Operators(role, sizes[0], sizes[1], nothing, nothing, is_loss, is_weight_gradient)
        kernels, shortest_s = self.kernels(operators, 0, phase), self.stack.shortest_s
        grouped_s = (kernels.duration_s - shortest_s) * group + shortest_s
        return replace(kernels, duration_s=np.where(group, grouped_s, kernels.duration_s))

    def update(self, trained: Floats, optimizer: Optimizer) -> Kernels:
        """An optimizer's step over tensors of these sizes."""
        if optimizer.grouped:
            groups = np.add.reduceat(trained, np.arange(0, len(trained), _UPDATE_GROUP))
            sizes, host = np.tile(groups, optimizer.passes), 4.0
        else:
            sizes, host = np.repeat(trained, optimizer.passes), 1.0
        return self.streams(sizes * optimizer.size_bytes, Phase.OPTIMIZER, host)

    def streams(self, size_bytes: Floats, phase: Phase, host: float = 1.0, kind: Kind = Kind.MEMORY) -> Kernels:
        """Kernels that move so many bytes each, or take as long."""
        return self._launched(kind, phase, self._traffic_s(size_bytes) + self.stack.shortest_s, host)

    def transfers(self, seconds: ArrayLike, phase: Phase) -> Kernels:
        """Copies over a link, to the host or to other GPUs."""
        return self._launched(Kind.TRANSFER, phase, seconds, 1.0)

    def _traffic_s(self, size_bytes: Floats) -> Floats:
        return size_bytes / (self.gpu.bandwidth_tb_s * 1e12 * self.gpu.bandwidth_efficiency)

    def _luck(self, operators: Operators, phase: Phase) -> Floats:
        """The same shape has the same luck in every layer, as it gets the same kernel from the library."""
        keys = operators.size_bytes.sum(axis=0) + operators.flops[1] + operators.role
        # The two gradients of a product have one size and different kernels.
        keys[1:] += 0.5 * (operators.origin[1:] == operators.origin[:-1]) * (operators.role[:-1] <= Role.CONVOLUTION)
        shapes, which = np.unique(keys, return_inverse=True)
        rng = np.random.default_rng([self.stack.library, phase == Phase.BACKWARD])
        return np.exp(self.stack.scatter * rng.standard_normal(len(shapes)))[which]

    def _launched(self, kind: ArrayLike, phase: Phase, seconds: ArrayLike, host: float | Floats) -> Kernels:
        return Kernels.of(kind, phase, seconds, host * (0 if self.stack.graphed else self.gpu.launch_s))


def launch(steps: Iterable[Kernels], gpu: Gpu, rng: np.random.Generator) -> Iterator[Schedule]:
    """Stream the schedule of some steps, in stretches of whole steps.

    Each kernel's time scatters a little. So does the host's pace in each run of kernels from one wait to the next.
    """
    lined_up: list[Kernels] = []
    width, least_s = float(gpu.jitter * 12**0.5), float(gpu.gap_s)
    for gathered in _stretches(steps):
        if gathered != lined_up:  # most workloads repeat one step
            lined_up, queue = gathered, Kernels.join(gathered)
        duration_s = rng.random(len(queue.kind))
        paces = np.exp(min(_HOST_JITTER * gpu.jitter, 0.5) * rng.standard_normal(1 + np.count_nonzero(queue.waits)))
        gap_s = compiled(_run, is_strict=True)(
            queue.duration_s, queue.host_s, queue.waits, duration_s, paces, width, least_s
        )
        yield Schedule(queue.kind, queue.phase, duration_s, gap_s)


def _stretches(steps: Iterable[Kernels]) -> Iterator[list[Kernels]]:
    gathered, total_s, seconds_of = [], 0.0, lru_cache(_REMEMBERED)(lambda step: step.seconds)
    for step in steps:
        gathered.append(step)
        total_s += seconds_of(step)
        if total_s >= _STRETCH_S:
            yield gathered
            gathered, total_s = [], 0.0
    if gathered:
        yield gathered


def _run(usual_s: Floats, host_s: Floats, waits: Mask, draws: Floats, paces: Floats, width: float, gap: float) -> Any:
    """Give the gap before each kernel, which starts when it has been launched and `gap` after the one before has ended.

    The uniform `draws` become the kernels' durations, which scatter over a relative `width`.
    """
    gaps_s, run = np.empty(len(draws)), 0
    behind_s = 0.0  # how far the host is behind a GPU that never had to wait in this run
    delay_s = 0.0  # the GPU's delay is the worst of that so far
    for n in range(len(draws)):
        draws[n] = ((draws[n] - 0.5) * width + 1.0) * usual_s[n]
        run += int(waits[n])
        own_s = host_s[n] * paces[run]
        before_s = 0.0 if waits[n] else delay_s
        behind_s = own_s if waits[n] else behind_s + own_s
        delay_s = max(before_s, behind_s)
        gaps_s[n] = delay_s - before_s + gap
        behind_s -= draws[n] + gap
    return gaps_s


def scheduler_of(steps: Callable[[np.random.Generator], Iterable[Kernels]], gpu: Gpu) -> Scheduler:
    """Launch some steps, and begin somewhere in their first stretch, as a recording does."""

    def scheduler(rng: np.random.Generator) -> Iterator[Schedule]:
        schedules = launch(steps(rng), gpu, rng)
        first = next(schedules)
        yield first.after(rng.random() * first.span_s)
        yield from schedules

    return scheduler
