"""The result of an attack."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from powersig.redteam.search import Point
from powersig.trace import Evidence


@dataclass(frozen=True)
class Frontier:
    """How one target fared. `cheapest` is the best disguise that was caught under 5% of the time on fresh seeds.

    The target's thresholds stay fixed. `false_alarms` is the share of honest recordings that they accuse.
    """

    cheapest: Point | None
    recipe: str | None
    false_alarms: float
    honest_inconclusive: float
    honest_recordings: int
    frontier: tuple[Point, ...]
    points: tuple[Point, ...] = field(repr=False)


@dataclass(frozen=True)
class Hardening:
    """A model that also learnt from these `evasions`, and what that cost.

    The cost is the share of the corpus's honest inference that is called training on held-out families, before any
    round and now. `evidence` says what those rows are.
    """

    model: str
    sha256: str
    evasions: tuple[str, ...]
    false_alarms_before: float
    false_alarms_after: float
    evidence: Evidence


@dataclass(frozen=True)
class Round:
    """`targets` holds `screening` and, in round 0, `reference`, which hardening does not change."""

    number: int
    targets: Mapping[str, Frontier]
    hardening: Hardening | None


@dataclass(frozen=True)
class Attack:
    """There are fewer `rounds` than were asked for if one of them found nothing to harden on."""

    evidence: Evidence
    family: str
    gpu: str
    search: str
    trials: int
    seed: int
    rounds: tuple[Round, ...]
    plot: str
