"""The same cross-validation at falling sample rates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from powersig.errors import InputError
from powersig.evaluation.intervals import Interval
from powersig.evaluation.published import PAPER
from powersig.evaluation.scoring import Control, Score
from powersig.plain import frame_of
from powersig.trace import Evidence

if TYPE_CHECKING:
    from pandas import DataFrame

PAPER_ACCURACY, PAPER_SLOWEST_HZ, PAPER_FASTEST_HZ = 0.946, 38_000.0, 9_765_625.0


@dataclass(frozen=True, kw_only=True)
class RateScore(Score):
    """A `Score` at one rate, and what it was computed from.

    `decimation` is `none`, `filtered` or `averaged`. `groups` names the kinds of feature that a `slow` set still holds.
    `macro_f1_change` is from the fastest rate, on the same folds, and `change_interval` its paired 95% bounds.
    """

    rate_hz: float
    decimation: str
    feature_set: str
    groups: tuple[str, ...]
    features: tuple[str, ...]
    macro_f1_change: float
    change_interval: Interval


def _paper() -> dict[str, object]:
    about = {key: PAPER[key] for key in ("source", "corpus")}
    return {**about, "least_accuracy": PAPER_ACCURACY, "down_to_hz": PAPER_SLOWEST_HZ}


@dataclass(frozen=True)
class RateStudy:
    """Scores by rate, fastest first, on the same recordings and the same folds.

    `majority_accuracy` is what always giving the commonest label scores, and `control` what shuffled labels do at the
    fastest rate. `notes` say how to read the figures, `warnings` what was set aside, and `errors` which files failed.
    """

    corpus: str
    evidence: Evidence
    recipe: str
    recordings: int
    families: int
    folds: int
    shuffles: int
    window_s: float
    rates: tuple[RateScore, ...]
    majority_accuracy: float
    control: Control | None
    paper: Mapping[str, object] = field(default_factory=_paper)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[InputError, ...] = ()

    def to_frame(self) -> "DataFrame":
        """A row for each rate."""
        return frame_of(self.rates, without=("accuracy_by_family", "mistakes", "calibration"))
