"""What a kernel's name says of it. A profile holds no counters, so the name is all there is to go by."""

import re
from functools import cache

from powersig.simulation.schedule import Kind

# The first match counts.
_KIND_PATTERNS = (
    # Inductor names a pointwise or reducing kernel after its neighbours too, as triton_poi_fused_convolution_relu.
    (Kind.MEMORY, r"triton_(poi|red|per)_"),
    (Kind.TRANSFER, r"nccl|rccl|memcpy.*(htod|dtoh|ptop|h2d|d2h|host|peer)|cross_device_reduce|all_?reduce"),
    # These only move data for attention or a matrix product, whose name they carry.
    (Kind.MEMORY, r"reshape_and_cache|rotary_embedding|winograd_nonfused|finalize_matmul|moe.*finalize"),
    (Kind.ATTENTION, r"flash|fmha|attention|attn|sdpa|sage_fwd"),
    (Kind.MEMORY, r"gemv|nchwtonhwc|nhwctonchw|splitkreduce"),
    (
        Kind.MATRIX,
        r"gemm|cutlass(?!::(b?float|half))|xmma|cijk_|nvjet|matmul|conv(?!e[rc])|winograd|[wd]grad(?!ient)|s\d+cudnn"
        r"|scudnn|wmma|_tensorop|^bmm|triton_(tem_|b?mm)",
    ),
    (Kind.LATENCY, r"embedding|index|gather|scatter|atomic|histogram"),
    (
        Kind.MEMORY,
        r"elementwise|reduce|norm|softmax|copy|memcpy|memset|fill|concat|pool|bn_|multi_tensor|triton|transpos|sort"
        r"|scan|(?<![a-z])(cat|act)|activation|silu|gelu|rotary|rope|cache|upsample|dropout|at::native|axpy|stencil"
        r"|laplac|quant(?!um)|topk|im2(d2)?col|col2im|tensorop|packedtensor",
    ),
)


@cache
def kind_of(name: str) -> Kind:
    """Guess a kernel's kind from its name. An unknown kernel is taken for general arithmetic."""
    lowered = name.lower()
    return next((kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, lowered)), Kind.ARITHMETIC)


def is_linear(name: str) -> bool:
    """Whether it applies a layer's weights, even if memory limits it."""
    return kind_of(name) == Kind.MATRIX or "gemv" in name.lower()


def is_update(name: str) -> bool:
    """Whether it is an optimizer's own kernel. An update that is written tensor by tensor has none."""
    return re.search(r"(?<!had)adam|sgd|multi_tensor_apply(?!.*copy)", name.lower()) is not None
