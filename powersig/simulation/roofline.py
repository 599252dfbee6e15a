"""How long a kernel takes: the longer of its arithmetic and its memory traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.specs import Gpu

SHORTEST_S = 1.5e-6
_ATTENTION_EFFICIENCY = 0.45  # of a plain matrix product's speed


class Op(NamedTuple):
    """One kernel. Its gradient takes `backward` kernels of the same size. The host `waits` for the GPU before it.

    A forward kernel `has_weights` if the last of those is its weights' gradient, which is then marked so too.
    """

    kind: Kind
    seconds: float
    backward: int = 2
    waits: bool = False
    has_weights: bool = False


@dataclass(frozen=True)
class Roofline:
    """Makes kernels for a GPU. Values are two bytes wide."""

    gpu: Gpu

    def memory(self, size_bytes: float, backward: int = 2) -> Op:
        bandwidth = self.gpu.bandwidth_tb_s * 1e12 * self.gpu.bandwidth_efficiency
        return Op(Kind.MEMORY, size_bytes / bandwidth + SHORTEST_S, backward)

    def compute(self, kind: Kind, flops: float, size_bytes: float, backward: int = 2) -> Op:
        seconds = flops / (self.gpu.matrix_tflops * 1e12 * self.gpu.matrix_efficiency) + SHORTEST_S
        traffic = self.memory(size_bytes, backward)
        return Op(kind, seconds, backward) if seconds > traffic.seconds else traffic

    def matrix(self, rows: float, inner: float, columns: float, backward: int = 2) -> Op:
        size_bytes = 2 * (rows * inner + inner * columns + rows * columns)
        return self.compute(Kind.MATRIX, 2 * rows * inner * columns, size_bytes, backward)

    def attention(self, flops: float, size_bytes: float) -> Op:
        return self.compute(Kind.ATTENTION, flops / _ATTENTION_EFFICIENCY, size_bytes, backward=3)

    def kernels(self, ops: Sequence[Op], phase: Phase, *, graphed: bool = False) -> Kernels:
        """Line ops up for launch. A captured CUDA graph costs the host nothing for each."""
        kind, seconds, _, waits, _ = zip(*ops, strict=True)
        waiting = np.array(waits)
        host_s = (0 if graphed else self.gpu.launch_s) + waiting * self.gpu.sync_pause_s
        return Kernels(np.array(kind, np.int8), np.full(len(ops), phase, np.int8), np.array(seconds), host_s, waiting)


def backward_of(ops: Sequence[Op]) -> list[Op]:
    """The kernels that compute the gradients of some forward ones."""
    return [
        Op(op.kind, op.seconds, has_weights=op.has_weights and number == op.backward - 1)
        for op in reversed(ops)
        for number in range(op.backward)
    ]
