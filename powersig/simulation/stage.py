"""What an evasion works with: the training that it has to run, and the other work that it may add."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from powersig.simulation.language_model import MODEL_WORKLOADS, Setup
from powersig.simulation.plan import HONEST, StepPlan
from powersig.simulation.schedule import Kernels, Phase, Step
from powersig.simulation.tasks import MAX_KERNELS, EndlessTurnError, Tasks


class Decoys:
    """Inference by the model that is being trained, at its usual batch and length."""

    def __init__(self, setup: Setup, rng: np.random.Generator, longest_s: float = math.inf) -> None:
        self._setup, self._rng, self._longest_s = setup, rng, longest_s
        self._passes: dict[bool, Kernels] = {}

    def forward(self, *, adapters: bool = False) -> Kernels:
        """One forward pass, as in honest prefill. With `adapters`, it runs through LoRA's adapters too."""
        if adapters not in self._passes:
            step = self._setup.step([self._setup.whole_sequences(lora=adapters).forward()])
            self._passes[adapters] = self.like(step.kernels)
        return self._passes[adapters]

    def decode(self) -> Kernels:
        """One more token for each sequence, as in honest decode."""
        return self._token

    def serving(self, seconds: float) -> Kernels:
        """The next steps of a server with continuous batching: at least one, and about so long."""
        parts: list[Kernels] = []
        while seconds > 0 or not parts:
            parts.append(next(self._server).kernels)
            if seconds > self._longest_s or len(parts) * len(parts[0].kind) > MAX_KERNELS:
                raise EndlessTurnError
            seconds -= parts[-1].seconds
        return self.like(Kernels.join(parts))

    @staticmethod
    def like(kernels: Kernels) -> Kernels:
        """Kernels that draw the same current as these, and do no useful work."""
        phase = np.full(len(kernels.kind), Phase.DECOY, np.int8)
        return replace(kernels, phase=phase, ticket=np.zeros_like(kernels.ticket))

    @cached_property
    def _token(self) -> Kernels:
        return self.like(next(MODEL_WORKLOADS["decode"].steps(self._setup, self._rng)).kernels)

    @cached_property
    def _server(self) -> Iterator[Step]:
        workload = MODEL_WORKLOADS["serving"]
        return workload.steps(replace(self._setup, batch=workload.slots or self._setup.batch), self._rng)


class Train(Protocol):
    def __call__(self, scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels: ...


def _no_tasks(kernels: Kernels) -> Tasks:
    raise NotImplementedError("only the harness knows what a kernel is for")


@dataclass(frozen=True)
class Stage:
    """`train(scale, plan)` hands over the kernels of the next training step, on `scale` times the usual tokens.

    Under a composition they come as the evasions before this one left them, and may hold several steps.
    `tasks(kernels)` says what each of them is for. In a control, `train` hands over inference.
    """

    train: Train
    decoys: Decoys
    setup: Setup
    rng: np.random.Generator
    tasks: Callable[[Kernels], Tasks] = _no_tasks
