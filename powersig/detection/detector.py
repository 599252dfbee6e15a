"""A fitted classifier with its novelty check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Texts
from powersig.detection.novelty import Neighbourhood, combine_novelty
from powersig.detection.scorers import Scorer, softmax
from powersig.features.columns import column_values
from powersig.features.feature_set import Column, features_of
from powersig.trace import LABELS, Floats

_BATCH_ROWS = 256


@dataclass(frozen=True)
class Predictions:
    """For each window: probabilities in the order of `LABELS`, novelty (above 1 is unfamiliar), the nearest workload.

    A window with impossible feature values has infinite novelty and NaN for probabilities.
    """

    probabilities: Floats
    novelty: Floats
    nearest: Texts

    @property
    def familiar(self) -> NDArray[np.bool_]:
        return self.novelty <= 1


@dataclass(frozen=True)
class Detector:
    """`scorer` and `neighbourhoods` follow the order of `labels`, the labels that the corpus held."""

    labels: tuple[str, ...]
    columns: tuple[Column, ...]
    scorer: Scorer
    neighbourhoods: tuple[Neighbourhood, ...]

    @property
    def features(self) -> tuple[str, ...]:
        """The features that the detector needs."""
        return features_of(self.columns)

    def predict(self, features: Sequence[str], values: Floats) -> Predictions:
        """Judge windows, given as rows of the named features."""
        rows = column_values(self.columns, features, values)
        probabilities = np.full((len(rows), len(LABELS)), np.nan)
        novelty = np.full(len(rows), np.inf)
        nearest = np.full(len(rows), "", object)
        possible = np.flatnonzero(np.isfinite(rows).all(axis=1))
        probabilities[possible] = 0
        for first in range(0, len(possible), _BATCH_ROWS):
            batch = possible[first : first + _BATCH_ROWS]
            own = softmax(self.scorer.scores(rows[batch]))
            distances, workloads = zip(*(near.nearest(rows[batch]) for near in self.neighbourhoods), strict=True)
            probabilities[batch[:, None], [LABELS.index(label) for label in self.labels]] = own
            novelty[batch] = combine_novelty(np.column_stack(distances), own)
            nearest[batch] = [workloads[best][row] for row, best in enumerate(own.argmax(axis=1))]
        return Predictions(probabilities, novelty, nearest.astype(str))


def pool(predictions: Predictions, windows: NDArray[np.intp], total: int) -> tuple[Floats, bool]:
    """Judge a recording of `total` windows by those that were predicted: its probabilities, and whether they count.

    They count if at least half of the windows are familiar, and are then the mean over those. Otherwise they are the
    mean over all that were predicted, a forced choice.
    """
    familiar = windows[predictions.familiar[windows]]
    conclusive = 2 * len(familiar) >= total and len(familiar) > 0
    used = familiar if conclusive else windows[np.isfinite(predictions.novelty[windows])]
    return (predictions.probabilities[used].mean(axis=0) if len(used) else np.full(len(LABELS), np.nan)), conclusive
