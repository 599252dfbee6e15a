"""The signature check: is a window as near to enrolled work as held-out recordings of that work were?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from powersig.corpus.dataset import Texts
from powersig.detection.scorers import squared_distances
from powersig.features.columns import column_values
from powersig.features.feature_set import Column, features_of
from powersig.trace import Floats

# The mean of a few neighbours follows a workload through its phases, and no single odd example vouches for a window.
NEIGHBOURS = 8
_BATCH_ROWS = 512


def residuals(rows: Floats, examples: Floats, whitening: Floats) -> Floats:
    """Each row less the mean of its nearest examples. Nearness is judged after multiplying by `whitening`."""
    centre, count = examples.mean(axis=0), min(NEIGHBOURS, len(examples))
    known, found = (examples - centre) @ whitening, np.empty_like(rows)
    for first in range(0, len(rows), _BATCH_ROWS):
        batch = rows[first : first + _BATCH_ROWS]
        nearest = np.argpartition(squared_distances((batch - centre) @ whitening, known), count - 1, axis=1)[:, :count]
        found[first : first + _BATCH_ROWS] = batch - examples[nearest].mean(axis=1)
    return found


def lengths(differences: Floats, whitening: Floats) -> Floats:
    """The root mean square of whitened differences, which is about 1 for usual ones."""
    return np.asarray(np.sqrt(((differences @ whitening) ** 2).mean(axis=1)))


@dataclass(frozen=True)
class Pattern:
    """One enrolled workload: windows of it, the matrix that evens out their spread, and the farthest that is usual."""

    name: str
    examples: Floats
    whitening: Floats
    limit: float

    def distances(self, rows: Floats) -> Floats:
        """As multiples of the limit."""
        return lengths(residuals(rows, self.examples, self.whitening), self.whitening) / self.limit


@dataclass(frozen=True)
class Signature:
    """A window matches if it matches any one pattern. Each has its own limit, so a loose one widens no other."""

    columns: tuple[Column, ...]
    patterns: tuple[Pattern, ...]

    @property
    def features(self) -> tuple[str, ...]:
        return features_of(self.columns)

    def measure(self, features: Sequence[str], values: Floats) -> tuple[Floats, Texts]:
        """Each window's distance, above 1 for a mismatch, and the nearest pattern. Impossible values give NaN."""
        return self.measure_rows(column_values(self.columns, features, values))

    def measure_rows(self, rows: Floats) -> tuple[Floats, Texts]:
        """The same for rows of the `columns`."""
        possible = np.isfinite(rows).all(axis=1)
        distances = np.full((len(self.patterns), len(rows)), np.nan)
        distances[:, possible] = [pattern.distances(rows[possible]) for pattern in self.patterns]
        return distances.min(axis=0), np.array([each.name for each in self.patterns])[distances.argmin(axis=0)]
