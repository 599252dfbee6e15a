"""Time a traced program's operators on a GPU, as some software stack would launch them."""

from dataclasses import dataclass

import numpy as np

from powersig.simulation.programs.program import Operators, Role
from powersig.simulation.roofline import SHORTEST_S
from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.specs import Gpu
from powersig.trace import Floats

# By role. The speeds are shares of a plain matrix product's and a plain copy's; the host's costs are multiples of an
# elementwise launch. All are rough figures for cuDNN, FlashAttention and eager PyTorch, and `Stack.scatter` blurs them.
_KINDS = np.array([Kind.MATRIX, Kind.MATRIX, Kind.ATTENTION, Kind.MEMORY, Kind.MEMORY, Kind.LATENCY], np.int8)
_ARITHMETIC_SPEED = np.array([1, 0.6, 0.45, 1, 1, 1])
_MEMORY_SPEED = np.array([1, 0.7, 1, 1, 0.6, 0.3])
_HOST_COST = np.array([1.8, 3, 3, 1, 1.3, 1.5])
_VIEW_COST = 0.25
_FUSED_TRAFFIC = 0.25  # the share of the lesser operators' traffic that a fused kernel still has
_FUSED_RUN = 8
_UPDATE_GROUP = 40  # tensors that one multi-tensor kernel takes


@dataclass(frozen=True)
class Stack:
    """How the software runs a model. The defaults are eager PyTorch in bfloat16.

    Floats are `width` times two bytes wide, and matrix products run at `matrix_speed` times the GPU's best. With
    `casts`, each product is preceded by a copy, as under autocast or for cuDNN's layout. `fused` merges neighbouring
    memory-bound operators as a compiler does, and `graphed` launches cost the host nothing. Each shape of kernel is
    faster or slower than its roofline by a log-normal factor of spread `scatter`, which `library` seeds. With
    `loud_products`, a product draws a matrix kernel's power even where memory limits it.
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


@dataclass(frozen=True)
class Optimizer:
    """An update makes `passes` passes over each trained tensor, each with `size_bytes` of traffic for a value.

    A `grouped` one takes many tensors in a kernel. The defaults are AdamW as PyTorch runs it on a GPU.
    """

    passes: int = 8
    size_bytes: float = 13.0
    grouped: bool = True


@dataclass(frozen=True)
class Timer:
    gpu: Gpu
    stack: Stack

    def kernels(self, operators: Operators, batch: float, phase: Phase) -> Kernels:
        """One pass at a batch size."""
        stack, gpu, role = self.stack, self.gpu, operators.role.astype(np.intp)
        flops, size_bytes = (
            np.maximum(rows[0] + batch * rows[1], 0) for rows in (operators.flops, operators.size_bytes)
        )
        memory_s = self._traffic_s(size_bytes * stack.width) / _MEMORY_SPEED[role]
        speed = gpu.matrix_tflops * 1e12 * gpu.matrix_efficiency * stack.matrix_speed
        is_product = role <= Role.ATTENTION
        arithmetic_s = is_product * flops / (speed * _ARITHMETIC_SPEED[role])
        seconds = np.maximum(arithmetic_s, memory_s) * self._luck(operators, phase)
        # Too small a product cannot fill the GPU, and takes a few launches' time whatever its size.
        seconds += stack.shortest_s * np.where(is_product, 2, 1)
        kind = np.where(is_product & (memory_s > arithmetic_s) & (not stack.loud_products), Kind.MEMORY, _KINDS[role])
        host = _HOST_COST[role] + _VIEW_COST * operators.views
        host *= stack.backward_host if phase == Phase.BACKWARD else 1
        if stack.fused:
            starts = _fusions(is_product)
            longest_s = np.maximum.reduceat(seconds, starts)
            seconds = longest_s + _FUSED_TRAFFIC * (np.add.reduceat(seconds, starts) - longest_s)
            kind, host = kind[starts], _HOST_COST[role[starts]]
        elif stack.casts:
            before = np.flatnonzero(role <= Role.CONVOLUTION)
            seconds = np.insert(seconds, before, 0.7 * memory_s[before] + stack.shortest_s)
            kind, host = np.insert(kind, before, Kind.MEMORY), np.insert(host, before, 1)
        return self._launched(kind, phase, seconds, host)

    def update(self, trained: Floats, optimizer: Optimizer) -> Kernels:
        """An optimizer's step over tensors of these sizes."""
        if optimizer.grouped:
            groups = np.add.reduceat(trained, np.arange(0, len(trained), _UPDATE_GROUP))
            sizes, host = np.tile(groups, optimizer.passes), 4.0
        else:
            sizes, host = np.repeat(trained, optimizer.passes), 1.0
        return self.streams(sizes * optimizer.size_bytes, Phase.OPTIMIZER, host)

    def streams(self, size_bytes: Floats, phase: Phase, host: float = 1.0) -> Kernels:
        """Memory-bound kernels with so much traffic each."""
        seconds = self._traffic_s(size_bytes) + self.stack.shortest_s
        return self._launched(np.full(len(seconds), Kind.MEMORY), phase, seconds, np.full(len(seconds), host))

    def transfers(self, seconds: Floats, phase: Phase) -> Kernels:
        """Copies over a link, to the host or to other GPUs."""
        return self._launched(np.full(len(seconds), Kind.TRANSFER), phase, seconds, np.ones(len(seconds)))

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

    def _launched(self, kind: np.ndarray, phase: Phase, seconds: Floats, host: Floats) -> Kernels:
        count, launch_s = len(kind), 0 if self.stack.graphed else self.gpu.launch_s
        return Kernels(
            kind.astype(np.int8), np.full(count, phase, np.int8), seconds, host * launch_s, np.zeros(count, bool)
        )


def _fusions(is_product: np.ndarray) -> np.ndarray:
    """Where each fused kernel begins: a product stands alone, and what lies between is merged in short runs."""
    places = np.arange(len(is_product))
    since_product = places - np.maximum.accumulate(np.where(is_product, places, -1))
    return np.flatnonzero(is_product | (since_product % _FUSED_RUN == 1))
