"""The kernels of a transformer, as Hugging Face code launches them from PyTorch in bfloat16.

The numbers beside `memory` are the bytes that each small kernel reads and writes for one value.
"""

from dataclasses import dataclass

from powersig.simulation.roofline import SHORTEST_S, Op, Roofline, backward_of
from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.specs import ModelShape

LORA_RANK = 16
LOSS_BYTES = (6, 8, 4)
LOSS_KERNELS = len(LOSS_BYTES)
# AdamW takes 29 ms for a billion parameters in the measured traces, which is this much memory traffic.
_OPTIMIZER_BYTES = 104
_OPTIMIZER_KERNELS = 8


@dataclass(frozen=True)
class Transformer:
    """One pass over `tokens` new tokens of `sequences` sequences, each of which attends to `context` earlier ones.

    `fused` is a serving engine's code: few kernels, captured in a graph, with logits for each sequence's last token.
    """

    shape: ModelShape
    roofline: Roofline
    tokens: int
    sequences: int
    context: int
    lora: bool = False
    fused: bool = False

    def forward(self, phase: Phase = Phase.FORWARD, *, loss: bool = False) -> Kernels:
        embedding = [self.roofline.memory(4 * self.tokens * self.shape.width)]
        layers = self._kernels(self._layer(), phase).repeated(self.shape.layers)
        return Kernels.join([self._kernels(embedding, phase), layers, self._kernels(self._head(loss), phase)])

    def backward(self, *, accumulate: bool = False) -> Kernels:
        """With `accumulate`, each new gradient is added to the one that is there."""
        return self._kernels(self.backward_ops(accumulate=accumulate), Phase.BACKWARD)

    def backward_ops(self, *, accumulate: bool = False, checkpoint_layers: int = 0) -> list[Op]:
        """With `checkpoint_layers`, each segment of so many layers first runs forward again."""
        forward, layers = self._layer(), self.shape.layers
        layer, ops = backward_of(forward), backward_of(self._head(loss=True))
        if accumulate:
            sums = (self.roofline.memory(6 * rows * columns) for rows, columns in self.shape.layer_weights())
            layer += [op._replace(has_weights=True) for op in sums]
        again = [op._replace(has_weights=False) for op in forward] if checkpoint_layers else []
        for first in range(0, layers, checkpoint_layers or layers):
            count = min(checkpoint_layers or layers, layers - first)
            ops += again * count + layer * count
        return ops

    @property
    def trained_parameters(self) -> int:
        adapters = self.shape.layers * LORA_RANK * sum(map(sum, self._adapted()))
        return adapters if self.lora else self.shape.parameters

    def optimizer(self, *, paged: bool) -> Kernels:
        """AdamW, tensor by tensor. A `paged` one first waits for the part of its state that lies in host memory."""

        def update(sizes: list[int]) -> Kernels:
            ops = [self.roofline.memory(size * _OPTIMIZER_BYTES / _OPTIMIZER_KERNELS) for size in sizes]
            return self._kernels([op for op in ops for _ in range(_OPTIMIZER_KERNELS)], Phase.OPTIMIZER)

        shape = self.shape
        if self.lora:
            return update([LORA_RANK * side for pair in self._adapted() for side in pair]).repeated(shape.layers)
        layers = update([rows * columns for rows, columns in shape.layer_weights()]).repeated(shape.layers)
        paging = [self._kernels([Op(Kind.TRANSFER, self.roofline.gpu.paging_s)], Phase.OPTIMIZER)] if paged else []
        return Kernels.join(
            [*paging, layers, update([shape.vocabulary * shape.width] * (1 if shape.tied_embeddings else 2))]
        )

    def all_reduce(self, ranks: int) -> Kernels:
        """The part of a ring all-reduce of the gradients that the backward pass does not hide: by assumption, half."""
        seconds = 2 * self.shape.parameters * 2 * (ranks - 1) / ranks / (self.roofline.gpu.link_gb_s * 1e9) / 2
        return self._kernels([Op(Kind.TRANSFER, seconds / self.shape.layers)] * self.shape.layers, Phase.COMMUNICATION)

    def _kernels(self, ops: list[Op], phase: Phase) -> Kernels:
        return self.roofline.kernels(ops, phase, graphed=self.fused)

    def _adapted(self) -> list[tuple[int, int]]:
        """LoRA adapts every matrix of a dense layer, and only attention where there are experts."""
        return self.shape.layer_weights()[: 4 if self.shape.experts else None]

    def _small(self, values: float, *size_bytes: float) -> list[Op]:
        return [self.roofline.memory(values * size) for size in size_bytes]

    def _norm(self, width: int) -> list[Op]:
        sizes = (4,) if self.fused or self.shape.layer_norm else (6, 8, 4, 0, 8, 6, 4)
        return self._small(self.tokens * width, *sizes)

    def _linear(self, tokens: float, inputs: int, outputs: int, *, adapted: bool = True) -> list[Op]:
        # A frozen matrix needs no gradient of its own, only that of its input.
        product = self.roofline.matrix(tokens, inputs, outputs, backward=1 if self.lora else 2)
        ops = [product._replace(has_weights=not self.lora)]
        if self.lora and adapted:
            # PEFT casts to float32, drops out, goes down and up, scales, adds and casts back.
            sizes = [*(inputs * size for size in (6, 9, 4)), *(outputs * size for size in (4, 8, 10, 6))]
            ops += [self.roofline.memory(tokens * size, backward=1) for size in sizes]
        return ops

    def _layer(self) -> list[Op]:
        shape, tokens, width = self.shape, self.tokens, self.shape.width
        query, kv = shape.query_width, shape.kv_width
        norms = [self._norm(width) if n < shape.norms else [] for n in range(4)]
        ops = list(norms[0])
        for outputs in [query + 2 * kv] if self.fused else [query, kv, kv]:
            ops += self._linear(tokens, width, outputs)
        for outputs in (query, kv):
            ops += self._norm(outputs) if shape.qk_norm else []
            ops += self._small(tokens * outputs, *((4,) if self.fused else (4, 2, 4, 4, 6)))  # rotary embedding
        cache_bytes = 4 * self.sequences * self.context * kv
        ops.append(self.roofline.attention(4 * tokens * self.context * query, cache_bytes + 4 * tokens * query))
        ops += self._linear(tokens, query, width) + norms[2] + self._small(tokens * width, 6) + norms[1]
        ops += self._experts() if shape.experts else self._block(tokens, shape.feed_forward)
        return ops + norms[3] + self._small(tokens * width, 6)

    def _block(self, tokens: float, inner: int, *, adapted: bool = True) -> list[Op]:
        width = self.shape.width
        ops = self._linear(tokens, width, inner, adapted=adapted) + self._small(tokens * inner, 4)
        if self.shape.gated:
            ops += self._linear(tokens, width, inner, adapted=adapted) + self._small(tokens * inner, 6)
        return ops + self._linear(tokens, inner, width, adapted=adapted)

    def _experts(self) -> list[Op]:
        shape, routed = self.shape, self.tokens * self.shape.active_experts
        used = round(shape.experts * (1 - (1 - shape.active_experts / shape.experts) ** self.tokens))
        each = self._block(routed / used, shape.feed_forward, adapted=False)
        ops = self._linear(self.tokens, shape.width, shape.experts, adapted=False) + self._small(routed, 8, 8, 8)
        # Tokens are sorted by expert and gathered, all experts run in grouped kernels, and the answers are summed.
        values = routed * shape.width
        ops += [] if self.fused else self._small(values, 4)
        ops += [op._replace(seconds=(op.seconds - SHORTEST_S) * used + SHORTEST_S) for op in each]
        ops += self._small(values, *((3,) if self.fused else (4, 4, 3)))
        if shape.shared_experts:
            ops += self._block(self.tokens, shape.feed_forward * shape.shared_experts, adapted=False)
        return ops

    def _head(self, loss: bool) -> list[Op]:
        shape, rows = self.shape, self.sequences if self.fused else self.tokens
        ops = self._norm(shape.width) + self._linear(rows, shape.width, shape.vocabulary, adapted=False)
        sizes = (*((4, 4, 4) if shape.soft_cap else ()), *(LOSS_BYTES if loss else ()))
        return ops + self._small(rows * shape.vocabulary, *sizes)
