"""The novelty check: is a window as near to the corpus's examples of its label as an unseen family usually is?

The method is nearest-neighbour novelty detection. A window's score for a label is its Euclidean distance, over
standardised inputs, to the nearest example of that label, divided by a limit. The limit comes from leave-one-family-out
distances d, from each example to the nearest one of another family:

    limit = max(min(quantile(d, 0.95), 3 median(d)) (1 + 2 / families), 0.5 sqrt(inputs))

The distance is the standard one, and the formula for the limit is powersig's own. It promises no rate of false alarms;
`evaluate` measures that as `inconclusive`. 0.95 is the customary level. The other constants were chosen by trial on the
embedded measurements, so the share that is withheld on those is optimistic.

Labels are checked apart because they spread differently. Non-AI kernels lie far from each other, so one limit for all
would pass nearly anything as training or inference. A window's novelty is the mean over the labels, weighted by their
probabilities, so a hesitant `non-ai` cannot hide behind that label's wide limit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from powersig.corpus.dataset import Indices, Mask, Texts
from powersig.detection.scorers import squared_distances
from powersig.trace import Floats

_QUANTILE = 0.95
# One or two odd kernels must not set a limit within which a test tone is familiar.
_MOST_MEDIANS = 3
# The fewer the families, the likelier it is that the next one lies farther out than any of them.
_WIDENING = 2
# If the families happen to be near copies, this many standard deviations in every input are still no novelty.
_LEAST_DEVIATIONS = 0.5
# The most that a label which was not chosen counts for, as a multiple of its limit.
_UNCHOSEN_CAP = 1.5
# This bounds the time of a fit and the size of a model file. It is ten times the paper's workloads of any one label.
_MAX_EXAMPLES = 512
_SAMPLED_EXAMPLES = 96  # for novelty and for explanations. They are a third of a boosted model's file


@dataclass(frozen=True)
class Neighbourhood:
    """Examples of one label, each input divided by `scale`, and the farthest that a familiar window is.

    `is_measured` marks the measured examples of a corpus that is partly simulated.
    """

    label: str
    scale: Floats
    examples: Floats
    workloads: tuple[str, ...]
    limit: float
    is_measured: bool = False


class NearestExamples:
    """Searches several neighbourhoods in one product, since a monitor asks about one window at a time."""

    def __init__(self, neighbourhoods: Sequence[Neighbourhood]) -> None:
        sizes, examples = [len(near.examples) for near in neighbourhoods], [near.examples for near in neighbourhoods]
        self._firsts, self._owners = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(sizes)), sizes)
        self._weights = np.array([near.scale**-2.0 for near in neighbourhoods]).T
        self._doubled = np.vstack([2 * near.examples / near.scale for near in neighbourhoods]).T
        self._squares = np.concatenate([np.vecdot(each, each) for each in examples])
        self._limits = np.array([near.limit for near in neighbourhoods])
        self._workloads = [name for near in neighbourhoods for name in near.workloads]

    def search(self, rows: Floats) -> tuple[Floats, Callable[[Indices], list[str]]]:
        """By neighbourhood and row, the distance to the nearest example as a multiple of the limit. And a function that
        gives that example's workload, for one neighbourhood to a row."""
        partial = self._squares - rows @ self._doubled  # a row's own square is the same throughout a neighbourhood
        least = np.minimum.reduceat(partial, self._firsts, axis=1) + rows**2 @ self._weights

        def workloads(chosen: Indices) -> list[str]:
            own = np.where(self._owners == chosen[:, np.newaxis], partial, np.inf)
            return [self._workloads[n] for n in own.argmin(axis=1)]

        return (np.sqrt(np.maximum(least, 0)) / self._limits).T, workloads


def combine_novelty(distances: Floats, probabilities: Floats) -> Floats:
    """Weigh each label's distance, as a multiple of its limit, by that label's probability.

    A label that was not chosen counts for little more than its limit: a window is rightly far from a wrong label.
    """
    chosen = probabilities == probabilities.max(axis=1, keepdims=True)
    return np.asarray((probabilities * np.where(chosen, distances, np.minimum(distances, _UNCHOSEN_CAP))).sum(axis=1))


def fit_neighbourhood(rows: Floats, group: Mask, labels: Texts, families: Texts, workloads: Texts) -> Neighbourhood:
    """Fit one to a group of rows with one label. Its limit comes from distances between families, never within one."""
    chosen = np.flatnonzero(group)
    chosen = chosen[:: -(-len(chosen) // _MAX_EXAMPLES)]
    # A few families understate a label's spread, so half of it is borrowed from the whole corpus.
    scale = np.sqrt((rows[chosen].var(axis=0) + rows.var(axis=0)) / 2)
    scale[scale < 1e-12] = 1
    # Further digits would only make a model slow to load.
    examples, family = (rows[chosen] / scale).round(3), families[chosen]
    distances = np.where(family[:, None] == family, np.inf, squared_distances(examples, examples))
    limit = deviation = float(np.sqrt(rows.shape[1]))  # one standard deviation in every input
    if (count := len(np.unique(family))) > 1:
        apart = np.sqrt(distances.min(axis=1))
        usual = min(float(np.quantile(apart, _QUANTILE)), _MOST_MEDIANS * float(np.median(apart)))
        limit = max(usual * (1 + _WIDENING / count), _LEAST_DEVIATIONS * deviation)
    return Neighbourhood(str(labels[chosen[0]]), scale, examples, tuple(workloads[chosen].tolist()), limit)


def sample_neighbourhood(label: str, rows: Floats, names: Texts, spread: Floats, order: Indices) -> Neighbourhood:
    """The first of a label's rows in some `order`. Unfamiliar is what lies farther from those than 99% of the rows."""
    scale, chosen = np.maximum(spread.round(4), 1e-3), order[:_SAMPLED_EXAMPLES]
    examples = (rows[chosen] / scale).round(2)
    distances = squared_distances(rows / scale, examples)
    distances[chosen, np.arange(len(chosen))] = np.inf
    limit = float(np.quantile(np.sqrt(np.minimum(distances.min(axis=1), 1e6)), 0.99))
    return Neighbourhood(label, scale, examples, tuple(names[chosen].tolist()), max(limit, rows.shape[1] ** 0.5))
