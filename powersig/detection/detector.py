"""A fitted classifier with its novelty check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powersig.corpus.dataset import Texts
from powersig.detection.codec import SINCE_VERSION_2
from powersig.detection.novelty import Neighbourhood, combine_novelty
from powersig.detection.rescue import Rescue
from powersig.detection.scorers import Scorer, softmax
from powersig.dsp.health import Problem
from powersig.features.columns import column_values
from powersig.features.feature_set import Column, features_of
from powersig.trace import LABELS, Floats

_BATCH_ROWS = 256
_ROUNDING = 1e-12
_SWAPPED = [LABELS.index(label) for label in ("inference", "training", "non-ai")]


@dataclass(frozen=True)
class Predictions:
    """For each window: probabilities in the order of `LABELS`, novelty (above 1 is unfamiliar), the nearest workload.

    A window with impossible feature values has infinite novelty and NaN for probabilities. `doubts` holds None, or
    any other reason not to stand by a window's label. `rescued` marks the windows that the rescue rule turned from
    inference to training: their two probabilities have changed places.
    """

    probabilities: Floats
    novelty: Floats
    nearest: Texts
    doubts: NDArray[np.object_]
    rescued: NDArray[np.bool_]

    @property
    def familiar(self) -> NDArray[np.bool_]:
        return np.asarray((self.novelty <= 1) & ~self.doubts.astype(bool))


@dataclass(frozen=True)
class Lookalike:
    """A kind of work that passes for another label's. `gate` scores a window against it."""

    kind: str
    label: str
    gate: Scorer


@dataclass(frozen=True)
class Detector:
    """The `scorer`'s classes follow the order of `labels`, the labels that the corpus held.

    The features of coloured noise can pass for those of token decode, so noise alone is never called AI, unless the
    corpus itself showed such AI (`ai_can_be_noise`). The first of the `neighbourhoods` with the label inference is
    that of forward passes, the only inference on which the `rescue` rule speaks. With `bars`, a label stands only if
    its probability reaches its bar.
    """

    labels: tuple[str, ...]
    columns: tuple[Column, ...]
    scorer: Scorer
    neighbourhoods: tuple[Neighbourhood, ...]
    lookalikes: tuple[Lookalike, ...]
    ai_can_be_noise: bool
    rescue: Rescue | None = None
    bars: tuple[float, ...] = field(default=(), metadata=SINCE_VERSION_2)

    @property
    def features(self) -> tuple[str, ...]:
        """The features that the detector needs."""
        return features_of((*self.columns, *(self.rescue.rule.columns if self.rescue else ())))

    def predict(self, features: Sequence[str], values: Floats, noise_only: ArrayLike = False) -> Predictions:
        """Judge windows, given as rows of the named features."""
        rows = column_values(self.columns, features, values)
        probabilities = np.full((len(rows), len(LABELS)), np.nan)
        novelty = np.full(len(rows), np.inf)
        nearest = np.full(len(rows), "", object)
        doubts = np.full(len(rows), None, object)
        forward_passes = np.zeros(len(rows), bool)
        noise = np.broadcast_to(np.asarray(noise_only, bool), len(rows))
        possible = np.flatnonzero(np.isfinite(rows).all(axis=1))
        probabilities[possible] = 0
        for first in range(0, len(possible), _BATCH_ROWS):
            batch = possible[first : first + _BATCH_ROWS]
            own = _with_exact_ties(softmax(self.scorer.scores(rows[batch])))
            distances, workloads = zip(*(near.nearest(rows[batch]) for near in self.neighbourhoods), strict=True)
            # By label, neighbourhood and row. A label is as near as the nearest of its neighbourhoods.
            owned = np.array(self.labels)[:, None] == [near.label for near in self.neighbourhoods]
            by_label = np.where(owned[:, :, None], distances, np.inf)
            probabilities[batch[:, None], [LABELS.index(label) for label in self.labels]] = own
            novelty[batch] = combine_novelty(by_label.min(axis=1).T, own)
            nearest[batch] = [workloads[by_label[best, :, n].argmin()][n] for n, best in enumerate(own.argmax(axis=1))]
            if self.rescue:
                inference = self.labels.index("inference")
                closest = by_label[inference].argmin(axis=0) == owned[inference].argmax()
                forward_passes[batch] = closest & (own.argmax(axis=1) == inference)
            if self.bars:
                weak = own.max(axis=1) < np.array(self.bars)[own.argmax(axis=1)]
                weak &= ~noise[batch]  # which is non-AI or has a reason of its own
                for number in np.flatnonzero(weak & (novelty[batch] <= 1)):  # being unfamiliar is the better reason
                    doubts[batch[number]] = self._too_weak(own[number])
            for other in self.lookalikes:
                # The odds that a gate of `Gated` needs to outweigh a certain label.
                likely = np.diff(other.gate.scores(rows[batch]))[:, 0] > np.log(len(self.labels))
                doubted = batch[likely & (own.argmax(axis=1) != self.labels.index(other.label))]
                doubts[doubted] = Problem("ambiguous", f"this could as well be {other.label} ({other.kind})")
        if not self.ai_can_be_noise:
            empty = noise & (probabilities.argmax(axis=1) != LABELS.index("non-ai"))
            doubts[empty] = Problem("idle-or-detached", "this is noise alone; is the probe attached?")
        rescued = forward_passes & self.rescue.fires(features, values) if self.rescue else forward_passes
        probabilities[rescued] = probabilities[rescued][:, _SWAPPED]
        return Predictions(probabilities, novelty, nearest.astype(str), doubts, rescued)

    def _too_weak(self, probabilities: Floats) -> Problem:
        first, second = np.argsort(-probabilities)[:2]
        odds = f"{int(100 * probabilities[first])}%, and {self.bars[first]:.0%} is needed"
        return Problem("ambiguous", f"this leans to {self.labels[first]} ({odds}), but could be {self.labels[second]}")


def _with_exact_ties(probabilities: Floats) -> Floats:
    """A forest's even vote leaves two labels apart only by rounding, which varies with the processor. Once they are
    equal, the earlier label wins on all of them."""
    top = probabilities.max(axis=1, keepdims=True)
    return np.where(probabilities > top - _ROUNDING, top, probabilities)


def pool(predictions: Predictions, windows: NDArray[np.intp], healthy_share: float) -> tuple[Floats, bool]:
    """Judge a recording by its healthy windows, which cover a share of it: its probabilities, and whether they count.

    They count if at least half of the recording is healthy and familiar, and are then the mean over those windows.
    Otherwise they are the mean over all healthy ones, a forced choice.
    """
    familiar = windows[predictions.familiar[windows]]
    conclusive = len(familiar) > 0 and healthy_share * len(familiar) / len(windows) >= 0.499
    used = familiar if conclusive else windows[np.isfinite(predictions.novelty[windows])]
    return (predictions.probabilities[used].mean(axis=0) if len(used) else np.full(len(LABELS), np.nan)), conclusive
