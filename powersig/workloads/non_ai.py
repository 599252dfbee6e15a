"""The paper's 25 non-AI workloads. It gives only their names, so the operations and sizes are powersig's."""

import math
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

_VALUES = {"cpu": 1 << 14}
_GPU_VALUES = 1 << 26


class Operands:
    """Operands, each made when it is first used."""

    def __init__(self, device: Any) -> None:
        self.device, self.count = device, _VALUES.get(device.type, _GPU_VALUES)
        self.side = math.isqrt(self.count)
        self.values = torch.randn(self.count, device=device)
        self.square = self.values.view(self.side, self.side)
        self._casts: dict[Any, Any] = {}

    def cast(self, dtype: Any) -> Any:
        if dtype not in self._casts:
            self._casts[dtype] = self.square.to(dtype)
        return self._casts[dtype]

    @cached_property
    def target(self) -> Any:
        return torch.zeros_like(self.values)

    @cached_property
    def places(self) -> Any:
        return torch.randint(self.count, (self.count,), device=self.device)

    @cached_property
    def few_places(self) -> Any:
        return self.places % 256

    @cached_property
    def on_host(self) -> Any:
        return torch.randn(self.count, pin_memory=self.device.type == "cuda")

    @cached_property
    def filters(self) -> Any:
        return torch.randn(256, 256, 3, 3, device=self.device, dtype=torch.bfloat16)

    @cached_property
    def sparse(self) -> Any:
        rows = torch.arange(0, self.count + 1, 16, device=self.device)
        columns = (self.places % (len(rows) - 1)).view(-1, 16).sort().values.ravel()
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are new
            return torch.sparse_csr_tensor(rows, columns, self.values, (len(rows) - 1,) * 2)


def _matmul(dtype: Any) -> Callable[[Operands], Any]:
    return lambda d: d.cast(dtype) @ d.cast(dtype)


def _conv2d(d: Operands) -> Any:
    side = min(d.side // 16, 64)
    return torch.nn.functional.conv2d(d.cast(torch.bfloat16).view(-1, 256, side, side), d.filters, padding=1)


def _matmul_tall(d: Operands) -> Any:
    tall = d.cast(torch.bfloat16).view(-1, d.side // 8)
    return tall @ tall[: d.side // 8]


KERNELS: dict[str, Callable[[Operands], Any]] = {
    "atomics_contended": lambda d: d.target.index_add_(0, d.few_places, d.values),
    "conv2d": _conv2d,
    "cufft_c2c": lambda d: torch.fft.fft(d.cast(torch.complex64)),
    "cufft_r2c": lambda d: torch.fft.rfft(d.square),
    "cumsum": lambda d: d.values.cumsum(0),
    "elementwise": lambda d: torch.add(d.values, d.values, alpha=2, out=d.target),
    "gather_random": lambda d: d.values[d.places],
    "histogram": lambda d: torch.histc(d.values, 256),
    "idle": lambda d: time.sleep(0.01),
    "l2_thrash": lambda d: d.target.add_(1),
    "layernorm_only": lambda d: torch.nn.functional.layer_norm(d.square, (d.side,)),
    "matmul_bf16": _matmul(torch.bfloat16),
    "matmul_fp16": _matmul(torch.float16),
    "matmul_int8": lambda d: torch._int_mm(d.cast(torch.int8), d.cast(torch.int8).T),
    "matmul_tall": _matmul_tall,
    "memcpy_d2d": lambda d: d.target.copy_(d.values),
    "pcie_h2d": lambda d: d.target.copy_(d.on_host, non_blocking=True),
    "reduce_sum": lambda d: d.values.sum(),
    "rng_normal": lambda d: d.target.normal_(),
    "scatter_random": lambda d: d.target.scatter_(0, d.places, d.values),
    "softmax_large": lambda d: d.square.softmax(1),
    "sort": lambda d: d.values.sort(),
    "spmv_csr": lambda d: d.sparse @ d.values[: d.count // 16],
    "topk": lambda d: d.square.topk(64),
    "transpose": lambda d: d.square.T.contiguous(),
}
