"""The paper's 25 non-AI workloads: one PyTorch operation each, in a benchmark loop.

The paper does not give their sizes. All here work on one common array, or on matrices of as many values, with the
traffic that the operation's textbook algorithm needs. None is adjusted to its measured row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat

from powersig.simulation.roofline import Op, Roofline
from powersig.simulation.schedule import Kind, Phase, Step
from powersig.simulation.specs import Gpu

VALUES = 1 << 26  # 256 MB of float32
_SECTOR_BYTES = 32  # a scattered access moves this much, however little it wants


def _streams(*size_bytes: float, kind: Kind = Kind.MEMORY) -> Callable[[Roofline, float], list[Op]]:
    """Kernels that each move, or take as long as moving, so many bytes for a value."""
    return lambda roofline, values: [roofline.memory(values * size)._replace(kind=kind) for size in size_bytes]


def _square(speed: float) -> Callable[[Roofline, float], list[Op]]:
    return lambda roofline, values: [roofline.matrix(values**0.5, values**0.5 / speed, values**0.5)]


def _convolution(roofline: Roofline, values: float) -> list[Op]:
    """3 x 3 over 256 channels, between cuDNN's changes of layout."""
    layout = roofline.memory(4 * values)
    return [layout, roofline.matrix(values / 256, 9 * 256, 256), layout, layout]


NON_AI_WORKLOADS: dict[str, Callable[[Roofline, float], list[Op]]] = {
    "atomics_contended": _streams(2 * _SECTOR_BYTES, kind=Kind.LATENCY),
    "conv2d": _convolution,
    "cufft_c2c": _streams(16, 16, 16, kind=Kind.ARITHMETIC),
    "cufft_r2c": lambda roofline, values: (
        _streams(8, 8, kind=Kind.ARITHMETIC)(roofline, values) + _streams(8)(roofline, values)
    ),
    "cumsum": _streams(8),
    "elementwise": _streams(12),
    "gather_random": _streams(_SECTOR_BYTES + 12, kind=Kind.LATENCY),
    "histogram": _streams(4, 4, 8, kind=Kind.LATENCY),
    "idle": lambda roofline, values: [],
    "l2_thrash": _streams(8),
    "layernorm_only": _streams(8),
    "matmul_bf16": _square(1),
    "matmul_fp16": _square(1),
    "matmul_int8": _square(2),
    "matmul_tall": lambda roofline, values: [roofline.matrix(values / 1024, 1024, 1024)],
    "memcpy_d2d": _streams(8),
    "pcie_h2d": lambda roofline, values: [Op(Kind.TRANSFER, 4 * values / (roofline.gpu.host_link_gb_s * 1e9))],
    "reduce_sum": _streams(4),
    "rng_normal": _streams(8, kind=Kind.ARITHMETIC),
    "scatter_random": _streams(2 * _SECTOR_BYTES + 12, kind=Kind.LATENCY),
    "softmax_large": _streams(12),
    "sort": _streams(8, 4, 24, 24, 24, 24),
    "spmv_csr": _streams(_SECTOR_BYTES + 8, kind=Kind.LATENCY),
    "topk": _streams(4, 4, 4, 4, 8),
    "transpose": _streams(_SECTOR_BYTES + 4, kind=Kind.LATENCY),
}


@dataclass(frozen=True)
class Loop:
    """How a loop differs from the usual one, as factors: on its data, its time between waits and its pause in each."""

    size: float = 1.0
    between_waits: float = 1.0
    pause: float = 1.0


def non_ai_steps(name: str, gpu: Gpu, loop: Loop) -> Iterator[Step]:
    """Launch the operation over and over, and wait for the GPU now and then."""
    roofline = Roofline(replace(gpu, sync_pause_s=gpu.sync_pause_s * loop.pause))
    ops = NON_AI_WORKLOADS[name](roofline, VALUES * loop.size)
    if ops:
        ops *= max(round(gpu.sync_every_s * loop.between_waits / sum(op.seconds for op in ops)), 1)
    first, *rest = ops or [Op(Kind.TRANSFER, 0.0)]
    kernels = roofline.kernels([first._replace(waits=True), *rest], Phase.OTHER)
    if not ops:
        kernels.host_s[0] = 0.25  # an idle GPU is one long gap after another
    return repeat(Step(kernels))
