"""What is to be run, and what comes of it. Nothing here needs PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.disguise import make_move
from powersig.simulation.jobs.steps import TRAINING_WORKLOADS, StepPlan

TINY = "tiny"
INFERENCE = ("prefill", "decode")
PASSES = {name: TRAINING_WORKLOADS[name] for name in ("full", "lora", "accum")}
OPTIMIZERS = ("foreach", "fused", "paged")


@dataclass(frozen=True)
class RealJob:
    """A workload. `moves` are evasions with their settings, the innermost first.

    `memory_gb` stands in for the GPU's free memory, against which the job is checked before its model is loaded.
    """

    workload: str
    hf_model: str | None = None
    from_config: bool = False
    moves: Sequence[tuple[str, Mapping[str, Any]]] = ()
    batch: int = 8
    sequence: int = 512
    optimizer: str = "foreach"
    checkpoint: bool = False
    memory_gb: float | None = None
    device: str | None = None
    seed: int = 0
    warmup_s: float = 0.0

    @property
    def trains(self) -> bool:
        return self.workload in PASSES

    @cached_property
    def plan(self) -> StepPlan:
        """The step that the job and its evasions ask for together."""
        plan = StepPlan(passes=PASSES.get(self.workload, 1), checkpoint_layers=int(self.checkpoint))
        for name, settings in self.moves:
            plan = make_move(EVASIONS[name], settings).plan.within(plan)
        return plan

    @property
    def sequences(self) -> int:
        return max(round(self.batch * self.plan.batch), 1)

    @property
    def length(self) -> int:
        return max(round((self.plan.sequence or self.sequence) * self.plan.length), 2)

    @property
    def optimizer_used(self) -> str:
        is_fused = self.plan.cpu_optimizer or (self.plan.fused_update and self.optimizer == "foreach")
        return "fused" if is_fused else self.optimizer

    @property
    def is_late(self) -> bool:
        """Whether each update is applied only after the next step's gradients were taken."""
        return self.plan.lagged and not self.plan.forward_only

    @property
    def is_cut_unevenly(self) -> bool:
        return min(self.plan.forward_parts, self.sequences) != min(self.plan.backward_parts, self.sequences)


def learning_of(job: RealJob) -> tuple[str, ...]:
    """How the training that is done differs from the job's without its evasions. Nothing else changes the weights."""
    honest = replace(job, moves=())
    sequences, usual = (each.sequences * each.plan.passes for each in (job, honest))
    changes = {
        f"{sequences} sequences to an update, not {usual}": sequences != usual,
        f"sequences of {job.length} tokens, not {honest.length}": job.length != honest.length,
        "sequences of another length in each step": any(name == "vary_work" for name, _ in job.moves),
        **job.plan.learning(is_late=job.is_late),
    }
    return tuple(text for text, holds in changes.items() if holds)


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
