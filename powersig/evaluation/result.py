"""The result of an evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from powersig.errors import InputError
from powersig.evaluation.published import PAPER
from powersig.evaluation.roc import Roc
from powersig.evaluation.scoring import Comparison, Control, Prediction, Score
from powersig.plain import frame_of
from powersig.trace import Evidence

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    """A `Score` over the whole corpus, and how it came about.

    A cross-validation has `folds` and the plain `baseline` on them, and may have a `control` and a `comparison`. A
    fixed model's score is split instead into the families that it was trained on (`seen`) and the others (`unseen`).
    `notes` say how to read the figures, `warnings` what was set aside, and `errors` which files could not be read.

    `unusable` counts the recordings without a healthy window. They are in no figure, and `classify` calls them
    inconclusive. Where a corpus is mixed, `by_evidence` scores its measured and its simulated recordings apart,
    and `baseline_by_evidence` compares them apart. `auc` and `roc` are by label, one against the rest.
    """

    corpus: str
    evidence: Evidence
    feature_set: str
    recipe: str
    unusable: int = 0
    model_evidence: Evidence | None = None
    by_evidence: Mapping[str, Score] = field(default_factory=dict)
    folds: int | None = None
    baseline: Comparison | None = None
    baseline_by_evidence: Mapping[str, Comparison] = field(default_factory=dict)
    control: Control | None = None
    comparison: Comparison | None = None
    seen: Score | None = None
    unseen: Score | None = None
    paper: Mapping[str, object] = field(default_factory=lambda: dict(PAPER))
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[InputError, ...] = ()
    predictions: tuple[Prediction, ...] = field(default=(), repr=False)
    auc: Mapping[str, float] = field(default_factory=dict)
    roc: Mapping[str, Roc] = field(default_factory=dict)

    def to_frame(self) -> "DataFrame":
        """A row for each recording in each shuffle, with its fold, its label and what was predicted."""
        return frame_of(self.predictions)
