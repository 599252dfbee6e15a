"""The numbers that describe a model and a GPU. Users give them in TOML under these names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    """A decoder-only transformer. With `experts`, `feed_forward` is the width of one expert."""

    layers: int
    width: int
    heads: int
    feed_forward: int
    vocabulary: int
    kv_heads: int = 0  # 0: as many as `heads`
    head_width: int = 0  # 0: `width` over `heads`
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    active_experts: int = 0
    shared_experts: int = 0
    norms: int = 2  # in each layer
    layer_norm: bool = False  # PyTorch has one kernel for LayerNorm, and RMSNorm is written out as seven
    qk_norm: bool = False
    soft_cap: bool = False
    batch: int = 8

    @property
    def query_width(self) -> int:
        return self.heads * (self.head_width or self.width // self.heads)

    @property
    def kv_width(self) -> int:
        return self.query_width // self.heads * (self.kv_heads or self.heads)

    def layer_weights(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each weight matrix in a layer."""
        width, inner = self.width, self.feed_forward
        attention = [(width, self.query_width), *[(width, self.kv_width)] * 2, (self.query_width, width)]
        block = [*[(width, inner)] * (2 if self.gated else 1), (inner, width)]
        return attention + block * (self.experts + self.shared_experts or 1)

    @property
    def parameters(self) -> int:
        embeddings = self.vocabulary * self.width * (1 if self.tied_embeddings else 2)
        return self.layers * sum(rows * columns for rows, columns in self.layer_weights()) + embeddings


@dataclass(frozen=True)
class Gpu:
    """A GPU with its host, board and bench. gpus.toml explains each number and says where it comes from."""

    memory_gb: float
    matrix_tflops: float
    bandwidth_tb_s: float
    link_gb_s: float
    host_link_gb_s: float
    power_cap_w: float
    supply_v: float
    regulator_hz: float
    regulator_load: float
    idle_load: float
    matrix_load: float
    transfer_load: float
    attention_load: float
    arithmetic_load: float
    memory_load: float
    latency_load: float
    peak_w: float
    matrix_efficiency: float
    bandwidth_efficiency: float
    launch_s: float
    step_pause_s: float
    sync_pause_s: float
    sync_every_s: float
    paging_s: float
    gap_s: float
    ramp_s: float
    matrix_tail_s: float
    memory_tail_s: float
    jitter: float
    clock_wander: float
    matrix_ripple: float
    memory_ripple: float
    background_load: float
    supply_hz: float
    supply_q: float
    supply_zero_hz: float
    bulk_hz: float
    bulk_gain: float
    sensor_noise_a: float
