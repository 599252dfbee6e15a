"""What comes of a job. Nothing here needs PyTorch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class MemoryNeed:
    """In GB of a GPU. `peak_gb` is less than their sum, since activations are gone when the update runs."""

    parameters: int
    weights_gb: float
    gradients_gb: float
    optimizer_gb: float
    activations_gb: float
    peak_gb: float


@dataclass(frozen=True)
class Turn:
    """A step, or all that an evasion wraps round one. Times count from the end of the warm-up."""

    start_s: float
    seconds: float
    tokens: int
    loss: float | None


@dataclass(frozen=True)
class WorkloadRun:
    """Measured after the warm-up. `tokens_per_s` counts what was trained on or served, and no decoy.

    `evasion` is what did run, and `not_run` says why any other part of it did not. `learning` says how it changes what
    is learnt. `memory` is the estimate that was made beforehand. `network` is the PyTorch model.
    """

    workload: str
    evasion: str | None
    model: str | None
    device: str
    turns: int = 0
    seconds: float = 0.0
    median_turn_s: float | None = None
    tokens_per_s: float | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    not_run: tuple[str, ...] = ()
    log: tuple[Turn, ...] = field(default=(), repr=False)
    network: Any = field(default=None, repr=False, compare=False)
    learning: tuple[str, ...] = ()
    memory: MemoryNeed | None = None
