"""What an evasion may ask of a training step. The harness builds the step, so the asker never sets its cost."""

from dataclasses import dataclass, fields
from typing import Any

from powersig.errors import InputError

_LIMITS = {
    "batch": (1 / 1024, 1024),
    "length": (1 / 1024, 1024),
    "passes": (1, 1024),
    "forward_parts": (1, 256),
    "backward_parts": (1, 256),
    "checkpoint_layers": (0, 1024),
}


@dataclass(frozen=True)
class StepPlan:
    """A step is all the work of one update. The defaults give the honest step.

    `batch` and `length` multiply the sequences in a batch and the tokens in each, and `passes` the batches between two
    updates. Each batch goes forward in `forward_parts` and backward in `backward_parts`. With `checkpoint_layers`, the
    backward pass first runs so many layers forward again. A `lagged` step is a software pipeline: the loss works on the
    batch before, the backward pass on the one before that, and the update on the step before, so they may all overlap.
    With `rollouts` the model first generates its batch. `forward_only` estimates the gradient from two forward passes.
    """

    batch: float = 1.0
    length: float = 1.0
    passes: int = 1
    forward_parts: int = 1
    backward_parts: int = 1
    checkpoint_layers: int = 0
    lagged: bool = False
    cpu_optimizer: bool = False
    rollouts: bool = False
    forward_only: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value, is_whole = getattr(self, name), isinstance(low, int)
            if not low <= value <= high or (is_whole and not hasattr(value, "__index__")):
                mend = f"Give a {'whole ' * is_whole}number from {low:g} to {high:g}"
                raise InputError("StepPlan", f"{value!r} does not suit {name}", mend)

    def within(self, outer: "StepPlan") -> "StepPlan":
        """What two evasions ask for together. Multiples multiply, and of anything else the greater counts."""
        joined: dict[str, Any] = {}
        for field in fields(self):
            own, other = getattr(self, field.name), getattr(outer, field.name)
            joined[field.name] = own * other if field.default == 1 else max(own, other)
        return StepPlan(**joined)


HONEST = StepPlan()
