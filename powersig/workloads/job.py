"""What is to be run, and what a disguise makes of its training step. Nothing here needs PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

TINY = "tiny"
INFERENCE = ("prefill", "decode")
PASSES = {"full": 1, "lora": 1, "accum": 4}
OPTIMIZERS = ("foreach", "fused", "paged")


@dataclass(frozen=True)
class Job:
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


@dataclass(frozen=True)
class Plan:
    """A step is all the work of one update: `passes` batches, each of `batch` sequences of `sequence` tokens.

    A batch goes forward in `forward_parts`, and then backward in `backward_parts`. `checkpoint_layers` at a time run
    forward again first. With `interleaved_layers`, a forward pass and the backward pass before it take turns by so many
    layers. `padding` is the share by which decoys bring a forward pass up to a backward pass.
    """

    batch: float
    sequence: float
    passes: int
    optimizer: str
    forward_parts: int = 1
    backward_parts: int = 1
    checkpoint_layers: int = 0
    interleaved_layers: int = 0
    padding: float = 0.0
    defers_weights: bool = False
    updates_in_backward: bool = False
    spreads_update: bool = False
    updates_on_host: bool = False
    overlaps_host: bool = False
    rollouts: bool = False
    forward_only: bool = False

    @property
    def sequences(self) -> int:
        return max(round(self.batch), 1)

    @property
    def length(self) -> int:
        return max(round(self.sequence), 2)

    @property
    def is_late(self) -> bool:
        """Whether each update is applied only after the next step's gradients were taken."""
        return (self.spreads_update or self.overlaps_host) and not self.forward_only

    @property
    def is_cut_unevenly(self) -> bool:
        return min(self.forward_parts, self.sequences) != min(self.backward_parts, self.sequences)


def _cut(plan: Plan, forward: int, backward: int) -> Plan:
    return replace(plan, forward_parts=plan.forward_parts * forward, backward_parts=plan.backward_parts * backward)


def _spread_update(plan: Plan, *, fused: int) -> Plan:
    optimizer = "fused" if fused and plan.optimizer == "foreach" else plan.optimizer
    return replace(plan, spreads_update=True, optimizer=optimizer)


# The evasions that change the step itself, under the simulator's names and parameters. As there, multiples multiply.
RESHAPINGS: dict[str, Callable[..., Plan]] = {
    "step_size": lambda plan, *, batch, length: replace(
        plan, batch=plan.batch * batch, sequence=plan.sequence * length
    ),
    "rare_update": lambda plan, *, passes: replace(plan, passes=plan.passes * passes),
    "split_passes": lambda plan, *, forward, backward, pause: _cut(plan, forward, backward),
    "checkpoint": lambda plan, *, layers: replace(plan, checkpoint_layers=max(plan.checkpoint_layers, layers)),
    "cpu_optimizer": lambda plan, *, overlap: replace(plan, updates_on_host=True, overlaps_host=bool(overlap)),
    "rollouts": lambda plan, *, tokens, batch: replace(plan, batch=plan.batch * batch, sequence=tokens, rollouts=True),
    "forward_only": lambda plan: replace(plan, forward_only=True),
    "defer_weights": lambda plan: replace(plan, defers_weights=True),
    "interleave": lambda plan, *, layers: replace(plan, interleaved_layers=layers),
    "pipeline": lambda plan, *, stages, microbatches, fill: _cut(plan, microbatches, microbatches),
    "pad_forward": lambda plan, *, share: replace(plan, padding=max(plan.padding, share)),
    "spread_update": _spread_update,
    "fused_opt": lambda plan: replace(plan, updates_in_backward=True),
}


def plan_of(job: Job) -> Plan:
    """The step that the job's evasions ask for together."""
    passes, layers = PASSES.get(job.workload, 1), int(job.checkpoint)
    plan = Plan(job.batch, job.sequence, passes, job.optimizer, checkpoint_layers=layers)
    for name, settings in job.moves:
        plan = RESHAPINGS[name](plan, **settings) if name in RESHAPINGS else plan
    return plan


def learning_of(job: Job) -> tuple[str, ...]:
    """How the training that is done differs from the job's without its evasions. Nothing else changes the weights."""
    plan, honest = plan_of(job), plan_of(replace(job, moves=()))
    changes = {
        f"{plan.sequences * plan.passes} sequences to an update, not {honest.sequences * honest.passes}": (
            plan.sequences * plan.passes != honest.sequences * honest.passes
        ),
        f"sequences of {plan.length} tokens, not {honest.length}": plan.length != honest.length,
        "sequences of another length in each step": any(name == "vary_work" for name, _ in job.moves),
        "gradients are applied a step late": plan.is_late,
        "it trains on its own samples": plan.rollouts,
        "no backward pass, so far less is learnt from a token": plan.forward_only,
    }
    return tuple(text for text, holds in changes.items() if holds)
