"""The result of an attack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from powersig.audit.verdict import Verdict
from powersig.interop import frame_of, plain
from powersig.redteam.gate import Guard
from powersig.redteam.search import Point
from powersig.trace import Evidence

if TYPE_CHECKING:
    from pandas import DataFrame

CAVEAT = (
    "A price is that of the cheapest disguise found, in simulation, and a cheaper one may exist. No error bound covers "
    "an attacker who adapts."
)


@dataclass(frozen=True)
class Frontier:
    """How one target fared. `cheapest` is the best disguise that was caught under 5% of the time on fresh seeds, and
    that passed a long recording.

    The target's thresholds stay fixed. `false_alarms` is the share of honest recordings that they accuse, and
    `honest_long` their verdict on as long a recording of honest serving.
    """

    cheapest: Point | None
    recipe: str | None
    false_alarms: float
    honest_inconclusive: float
    honest_recordings: int
    frontier: tuple[Point, ...]
    points: tuple[Point, ...] = field(repr=False)
    honest_long: Verdict | None = None


@dataclass(frozen=True)
class Hardening:
    """A model that also learnt from these `evasions`, and what that cost.

    The cost is the share of the corpus's honest inference that is called training on held-out families, before any
    round and now. `evidence` says what those rows are. Without a corpus, they are those of the `guard`, which
    is the simulated sweep.
    """

    model: str
    sha256: str
    evasions: tuple[str, ...]
    false_alarms_before: float
    false_alarms_after: float
    evidence: Evidence
    guard: Guard | None = None


@dataclass(frozen=True)
class Round:
    """`targets` holds `screening` and, in round 0, `reference`, which hardening does not change."""

    number: int
    targets: Mapping[str, Frontier]
    hardening: Hardening | None


@dataclass(frozen=True)
class Attack:
    """There are fewer `rounds` than were asked for if one of them found nothing to harden on.

    `long_s` is the length of the long recordings. `without_gradients` says, by target, how training by forward passes
    alone fared, which the search leaves out.
    """

    evidence: Evidence
    family: str
    gpu: str
    search: str
    trials: int
    seed: int
    rounds: tuple[Round, ...]
    plot: str
    long_s: float | None = None
    without_gradients: Mapping[str, Point] = field(default_factory=dict)
    note: str = CAVEAT

    def to_frame(self) -> "DataFrame":
        """A row for each disguise that was tried, with its round and its target."""
        found = ((each.number, name, own) for each in self.rounds for name, own in each.targets.items())
        return frame_of({"round": n, "target": name} | plain(point) for n, name, own in found for point in own.points)
