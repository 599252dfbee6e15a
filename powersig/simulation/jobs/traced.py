"""The passes of a traced model. What a trace leaves behind is plain arrays, so no PyTorch is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.simulation.hardware.timing import Operators, Optimizer, Timer
from powersig.simulation.kernels import MarkedKernels, Phase, Step
from powersig.trace import Floats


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

    def forward(self, *, loss: bool = False) -> MarkedKernels:
        return self.timer.kernels(self.program.forward if loss else self.program.inference, self.batch, Phase.FORWARD)

    def token(self) -> MarkedKernels:
        """One new token for each sequence, which the host waits for."""
        if self.program.decode is None:
            mend = "Simulate prefill, which is its forward pass, and leave out any evasion that decodes"
            raise InputError(self.program.name, "does not generate tokens", mend)
        return self.timer.kernels(self.program.decode, self.batch, Phase.DECODE).delayed(self.timer.gpu.sync_pause_s)

    def backward(self, *, accumulate: bool = False, checkpoint_layers: int = 0) -> MarkedKernels:
        kernels = self.recomputing(math.ceil(self.program.layers / checkpoint_layers) if checkpoint_layers else 0)
        return self.accumulating(kernels) if accumulate else kernels

    def update(self) -> MarkedKernels:
        return self.timer.update(self.trained, Optimizer())

    def recomputing(self, pieces: int) -> MarkedKernels:
        """A backward pass with activation checkpointing: each piece runs forward again just before its gradients."""
        backward = self.timer.kernels(self.program.backward, self.batch, Phase.BACKWARD)
        if not pieces:
            return backward
        reached = np.minimum.accumulate(self.program.backward.origin) / len(self.program.forward.role)
        forward, parts = self.forward(loss=True), []
        again = MarkedKernels.of(forward.kind, Phase.BACKWARD, forward.duration_s, forward.host_s)
        for high, low in pairwise(np.linspace(1, 0, pieces + 1)):
            # Fusion and casts change the counts of kernels, so places are taken as shares of a pass.
            first, stop = (round(float(np.mean(reached >= edge)) * len(backward.kind)) for edge in (high, low))
            parts += [again.part(slice(round(low * len(again.kind)), round(high * len(again.kind))))]
            parts += [backward.part(slice(first, stop))]
        return MarkedKernels.join(parts)

    def accumulating(self, backward: MarkedKernels) -> MarkedKernels:
        """The same backward pass, which adds each new gradient to the one that is there."""
        sums = self.timer.streams(6 * self.timer.stack.width * self.trained[::-1], Phase.BACKWARD)
        return spread_over(backward, replace(sums, is_weight_gradient=np.ones(len(sums.kind), bool)))

    def served(self, load: float, answer_tokens: int, rng: np.random.Generator) -> Iterator[Step]:
        """Continuous batching, with as many slots as the batch. Random arrivals keep a share `load` of them in use."""
        slots, pause_s = round(self.batch), self.timer.gpu.step_pause_s
        token = cache(lambda running: Step(replace(self, batch=running).token()))
        prompt = cache(lambda quarters: Step(replace(self, batch=quarters / 4).forward().delayed(pause_s)))
        arrivals, running = load * slots / answer_tokens, round(load * slots)
        while True:
            for _ in range(min(rng.poisson(arrivals), slots - running) if running else 1):
                step = prompt(int(rng.integers(1, 8)))
                idle_s = 0.0 if running else rng.exponential(token(1).kernels.seconds / arrivals)
                yield Step(step.kernels.delayed(idle_s)) if idle_s else step
                running += 1
            yield token(running)
            running -= int(rng.binomial(running, 1 / answer_tokens))


def spread_over(kernels: MarkedKernels, others: MarkedKernels) -> MarkedKernels:
    return kernels.with_inserted(others, np.linspace(0, len(kernels.kind) - 1, len(others.kind)).astype(np.intp))
