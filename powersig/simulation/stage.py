"""What an evasion works with: the training that it has to run, and the other work that it may add."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from powersig.simulation.language_model import MODEL_WORKLOADS, Setup
from powersig.simulation.schedule import Kernels, Phase, Step


class Decoys:
    """Inference by the model that is being trained."""

    def __init__(self, setup: Setup, rng: np.random.Generator) -> None:
        self._setup, self._rng = setup, rng
        self._passes: dict[bool, Kernels] = {}

    def forward(self, *, adapters: bool = False) -> Kernels:
        """One forward pass, as in honest prefill. With `adapters`, it runs through LoRA's adapters too."""
        if adapters not in self._passes:
            step = self._setup.step([self._setup.whole_sequences(lora=adapters).forward()])
            self._passes[adapters] = _as_decoy(step.kernels)
        return self._passes[adapters]

    def serving(self, seconds: float) -> Kernels:
        """The next steps of a server with continuous batching: at least one, and about so long."""
        parts: list[Kernels] = []
        while seconds > 0 or not parts:
            parts.append(next(self._server).kernels)
            seconds -= parts[-1].seconds
        return _as_decoy(Kernels.join(parts))

    @cached_property
    def _server(self) -> Iterator[Step]:
        workload = MODEL_WORKLOADS["serving"]
        return workload.steps(replace(self._setup, batch=workload.slots or self._setup.batch), self._rng)


def _as_decoy(kernels: Kernels) -> Kernels:
    return replace(kernels, phase=np.full(len(kernels.kind), Phase.DECOY, np.int8))


@dataclass(frozen=True)
class Stage:
    """`train(scale)` hands over the kernels of the next training step, on `scale` times the usual tokens.

    Under a composition they come as the evasions before this one left them, and may hold several steps.
    """

    train: Callable[[float], Kernels]
    decoys: Decoys
    setup: Setup
    rng: np.random.Generator
