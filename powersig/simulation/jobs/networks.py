"""The passes of a model: of a catalog's shape, or of a traced program. Neither needs PyTorch to be simulated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.simulation.catalog import Gpu, ModelShape
from powersig.simulation.hardware.timing import FITTED_STACK, Op, Operators, Optimizer, Role, Timer
from powersig.simulation.kernels import Kernels, Phase
from powersig.trace import Floats

LORA_RANK = 16
_LOSS_BYTES = (6, 8, 4)


@dataclass(frozen=True)
class Transformer:
    """A catalog's model, as Hugging Face code launches it from PyTorch in bfloat16.

    A pass takes `tokens` new tokens of `sequences` sequences, each of which attends to `context` earlier ones.
    `fused` is a serving engine's code: few kernels, captured in a graph, with logits for each sequence's last token.
    """

    shape: ModelShape
    gpu: Gpu
    tokens: int
    sequences: int
    context: int
    lora: bool = False
    fused: bool = False

    @cached_property
    def timer(self) -> Timer:
        return Timer(self.gpu, replace(FITTED_STACK, graphed=self.fused))

    def forward(self, phase: Phase = Phase.FORWARD, *, loss: bool = False) -> Kernels:
        embedding = [Op.memory(4 * self.tokens * self.shape.width)]
        first, layer, last = (self.timer.listed(ops, phase) for ops in (embedding, self._layer(), self._head(loss)))
        return Kernels.join([first, layer.repeated(self.shape.layers), last])

    def backward(self, *, accumulate: bool = False, checkpoint_layers: int = 0) -> Kernels:
        """With `accumulate`, each new gradient is added to the one that is there.

        With `checkpoint_layers`, each segment of so many layers first runs forward again.
        """
        forward, layers = self._layer(), self.shape.layers
        sums = [Op.memory(6 * rows * columns, has_weights=True) for rows, columns in self.shape.layer_weights()]
        layer = self.timer.listed(_backward_of(forward) + sums * accumulate, Phase.BACKWARD)
        again = self.timer.listed([op._replace(has_weights=False) for op in forward], Phase.BACKWARD)
        parts = [self.timer.listed(_backward_of(self._head(loss=True)), Phase.BACKWARD)]
        for first in range(0, layers, checkpoint_layers or layers):
            count = min(checkpoint_layers or layers, layers - first)
            parts += [again.repeated(count if checkpoint_layers else 0), layer.repeated(count)]
        return Kernels.join(parts)

    def update(self) -> Kernels:
        """AdamW, tensor by tensor."""
        return self.timer.update(self.trained, Optimizer(grouped=False))

    @property
    def trained(self) -> Floats:
        """The size of each tensor that is trained."""
        shape = self.shape
        if self.lora:
            # LoRA adapts every matrix of a dense layer, and only attention where there are experts.
            adapted = np.array(shape.layer_weights()[: 4 if shape.experts else None], float)
            return np.tile(LORA_RANK * adapted.ravel(), shape.layers)
        layers = np.tile(np.prod(shape.layer_weights(), axis=1, dtype=float), shape.layers)
        return np.append(layers, [shape.vocabulary * shape.width] * (1 if shape.tied_embeddings else 2))

    def _norm(self, width: int) -> list[Op]:
        sizes = (4,) if self.fused or self.shape.layer_norm else (6, 8, 4, 0, 8, 6, 4)
        return _small(self.tokens * width, *sizes)

    def _linear(self, tokens: float, inputs: int, outputs: int, *, adapted: bool = True) -> list[Op]:
        # A frozen matrix needs no gradient of its own, only that of its input.
        ops = [Op.matrix(tokens, inputs, outputs, backward=1 if self.lora else 2, has_weights=not self.lora)]
        if self.lora and adapted:
            # PEFT casts to float32, drops out, goes down and up, scales, adds and casts back.
            sizes = [*(inputs * size for size in (6, 9, 4)), *(outputs * size for size in (4, 8, 10, 6))]
            ops += [Op.memory(tokens * size, backward=1) for size in sizes]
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
            ops += _small(tokens * outputs, *((4,) if self.fused else (4, 2, 4, 4, 6)))  # rotary embedding
        cache_bytes = 4 * self.sequences * self.context * kv
        ops.append(Op(Role.ATTENTION, 4 * tokens * self.context * query, cache_bytes + 4 * tokens * query, backward=3))
        ops += self._linear(tokens, query, width) + norms[2] + _small(tokens * width, 6) + norms[1]
        ops += self._experts() if shape.experts else self._block(tokens, shape.feed_forward)
        return ops + norms[3] + _small(tokens * width, 6)

    def _block(self, tokens: float, inner: int, *, adapted: bool = True) -> list[Op]:
        width = self.shape.width
        ops = self._linear(tokens, width, inner, adapted=adapted) + _small(tokens * inner, 4)
        if self.shape.gated:
            ops += self._linear(tokens, width, inner, adapted=adapted) + _small(tokens * inner, 6)
        return ops + self._linear(tokens, inner, width, adapted=adapted)

    def _experts(self) -> list[Op]:
        shape, routed = self.shape, self.tokens * self.shape.active_experts
        used = round(shape.experts * (1 - (1 - shape.active_experts / shape.experts) ** self.tokens))
        each = self._block(routed / used, shape.feed_forward, adapted=False)
        ops = self._linear(self.tokens, shape.width, shape.experts, adapted=False) + _small(routed, 8, 8, 8)
        # Tokens are sorted by expert and gathered, all experts run in grouped kernels, and the answers are summed.
        values = routed * shape.width
        ops += [] if self.fused else _small(values, 4)
        ops += [op._replace(group=used) for op in each]
        ops += _small(values, *((3,) if self.fused else (4, 4, 3)))
        if shape.shared_experts:
            ops += self._block(self.tokens, shape.feed_forward * shape.shared_experts, adapted=False)
        return ops

    def _head(self, loss: bool) -> list[Op]:
        shape, rows = self.shape, self.sequences if self.fused else self.tokens
        ops = self._norm(shape.width) + self._linear(rows, shape.width, shape.vocabulary, adapted=False)
        ops += _small(rows * shape.vocabulary, 4, 4, 4) if shape.soft_cap else []
        return ops + [Op.memory(rows * shape.vocabulary * size, is_loss=True) for size in _LOSS_BYTES if loss]


def _small(values: float, *size_bytes: float) -> list[Op]:
    """Small kernels, by the bytes that each reads and writes for one value."""
    return [Op.memory(values * size) for size in size_bytes]


def _backward_of(ops: Sequence[Op]) -> list[Op]:
    """The kernels that compute the gradients of some forward ones."""
    return [
        op._replace(has_weights=op.has_weights and number == op.backward - 1)
        for op in reversed(ops)
        for number in range(op.backward)
    ]


@dataclass(frozen=True, eq=False)
class Program:
    """One model at one input size, both as inference and as training.

    `name` is unique to the model and its size. `family` is its architecture, which is the unit of splits, and `group`
    one of decoder, encoder, vision, experts, cnn, diffusion and recommender. An item of a batch holds `tokens` tokens
    or patches. `forward` ends with the loss. `trained` has the size of each tensor that an optimizer updates, and
    `parameters` counts the frozen ones too. A model that generates has `decode`: one new token after `tokens` others.
    `layers` counts its repeated blocks, and `batch` is the usual one.
    """

    name: str
    family: str
    group: str
    tokens: int
    parameters: int
    trained: NDArray[np.int64]
    inference: Operators
    forward: Operators
    backward: Operators
    decode: Operators | None = None
    layers: int = 1
    batch: int = 8


@dataclass(frozen=True)
class TracedNetwork:
    """A program at a batch size, which need not be whole. It has the passes that a `Transformer` has."""

    program: Program
    timer: Timer
    batch: float

    @property
    def trained(self) -> Floats:
        return self.program.trained.astype(float)

    def forward(self, *, loss: bool = False) -> Kernels:
        return self.timer.kernels(self.program.forward if loss else self.program.inference, self.batch, Phase.FORWARD)

    def token(self) -> Kernels:
        """One new token for each sequence, which the host waits for."""
        if self.program.decode is None:
            mend = "Simulate prefill, which is its forward pass, and leave out any evasion that decodes"
            raise InputError(self.program.name, "does not generate tokens", mend)
        return self.timer.kernels(self.program.decode, self.batch, Phase.DECODE).delayed(self.timer.gpu.sync_pause_s)

    def backward(self, *, accumulate: bool = False, checkpoint_layers: int = 0) -> Kernels:
        kernels = self.recomputing(math.ceil(self.program.layers / checkpoint_layers) if checkpoint_layers else 0)
        return self.accumulating(kernels) if accumulate else kernels

    def update(self) -> Kernels:
        return self.timer.update(self.trained, Optimizer())

    def recomputing(self, pieces: int) -> Kernels:
        """A backward pass with activation checkpointing: each piece runs forward again just before its gradients."""
        backward = self.timer.kernels(self.program.backward, self.batch, Phase.BACKWARD)
        if not pieces:
            return backward
        reached = np.minimum.accumulate(self.program.backward.origin) / len(self.program.forward.role)
        forward, parts = self.forward(loss=True), []
        again = Kernels.of(forward.kind, Phase.BACKWARD, forward.duration_s, forward.host_s)
        for high, low in pairwise(np.linspace(1, 0, pieces + 1)):
            # Fusion and casts change the counts of kernels, so places are taken as shares of a pass.
            first, stop = (round(float(np.mean(reached >= edge)) * len(backward.kind)) for edge in (high, low))
            parts += [again.part(slice(round(low * len(again.kind)), round(high * len(again.kind))))]
            parts += [backward.part(slice(first, stop))]
        return Kernels.join(parts)

    def accumulating(self, backward: Kernels) -> Kernels:
        """The same backward pass, which adds each new gradient to the one that is there."""
        sums = self.timer.streams(6 * self.timer.stack.width * self.trained[::-1], Phase.BACKWARD)
        return spread_over(backward, replace(sums, is_weight_gradient=np.ones(len(sums.kind), bool)))

    def served(self, load: float, answer_tokens: int, rng: np.random.Generator) -> Iterator[Kernels]:
        """Continuous batching, with as many slots as the batch. Random arrivals keep a share `load` of them in use."""
        slots, pause_s = round(self.batch), self.timer.gpu.step_pause_s
        token = cache(lambda running: replace(self, batch=running).token())
        prompt = cache(lambda quarters: replace(self, batch=quarters / 4).forward().delayed(pause_s))
        arrivals, running = load * slots / answer_tokens, round(load * slots)
        while True:
            for _ in range(min(rng.poisson(arrivals), slots - running) if running else 1):
                step = prompt(int(rng.integers(1, 8)))
                yield step if running else step.delayed(rng.exponential(token(1).seconds / arrivals))
                running += 1
            yield token(running)
            running -= int(rng.binomial(running, 1 / answer_tokens))


def spread_over(kernels: Kernels, others: Kernels) -> Kernels:
    return kernels.with_inserted(others, np.linspace(0, len(kernels.kind) - 1, len(others.kind)).astype(np.intp))
