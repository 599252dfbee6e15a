"""The novelty check: is a window as near to the corpus's examples of its label as an unseen family usually is?

Labels are checked apart because they spread differently. Non-AI kernels lie far from each other, so one limit for all
would pass nearly anything as training or inference. A window's novelty is the mean over the labels, weighted by their
probabilities, so a hesitant `non-ai` cannot hide behind that label's wide limit.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Texts
from powersig.detection.scorers import squared_distances
from powersig.trace import Floats

_QUANTILE = 0.95
_MEDIANS = 3
_WIDENING = 2
_DOUBT = 1.5
# This bounds the time of a fit and the size of a model file. It is ten times the paper's workloads of any one label.
_MAX_EXAMPLES = 512


@dataclass(frozen=True)
class Neighbourhood:
    """Examples of one label, each input divided by `scale`, and the farthest that a familiar window is."""

    label: str
    scale: Floats
    examples: Floats
    workloads: tuple[str, ...]
    limit: float

    def nearest(self, rows: Floats) -> tuple[Floats, list[str]]:
        """Each row's distance to its nearest example as a multiple of the limit, and that example's workload."""
        distances = squared_distances(rows / self.scale, self.examples)
        return np.sqrt(distances.min(axis=1)) / self.limit, [self.workloads[i] for i in distances.argmin(axis=1)]


def combine_novelty(distances: Floats, probabilities: Floats) -> Floats:
    """Weigh each label's distance, as a multiple of its limit, by that label's probability.

    A label that was not chosen counts for little more than its limit: a window is rightly far from a wrong label.
    """
    chosen = probabilities == probabilities.max(axis=1, keepdims=True)
    return np.asarray((probabilities * np.where(chosen, distances, np.minimum(distances, _DOUBT))).sum(axis=1))


def fit_neighbourhood(
    rows: Floats, group: NDArray[np.bool_], labels: Texts, families: Texts, workloads: Texts
) -> Neighbourhood:
    """Fit one to a group of rows with one label. Its limit comes from distances between families, never within one."""
    chosen = np.flatnonzero(group)
    chosen = chosen[:: -(-len(chosen) // _MAX_EXAMPLES)]
    # A few families understate a label's spread, so half of it is borrowed from the whole corpus.
    scale = np.sqrt((rows[chosen].var(axis=0) + rows.var(axis=0)) / 2)
    scale[scale < 1e-12] = 1
    # Further digits would only make a model slow to load.
    examples, family = (rows[chosen] / scale).round(3), families[chosen]
    distances = np.where(family[:, None] == family, np.inf, squared_distances(examples, examples))
    limit = _limit(np.sqrt(distances.min(axis=1)), len(np.unique(family)), rows.shape[1])
    return Neighbourhood(str(labels[chosen[0]]), scale, examples, tuple(workloads[chosen].tolist()), limit)


def _limit(distances: Floats, families: int, inputs: int) -> float:
    if families == 1:
        return float(np.sqrt(inputs))  # one standard deviation in every input
    # One or two odd kernels must not set a limit within which a test tone is familiar.
    usual = min(float(np.quantile(distances, _QUANTILE)), _MEDIANS * float(np.median(distances)))
    # The fewer the families, the likelier it is that the next one lies farther out than any of them.
    # And if they happen to be near copies, half a standard deviation in every input is still no novelty.
    return max(usual * (1 + _WIDENING / families), 0.5 * float(np.sqrt(inputs)))
