"""The signature check: is a window as near to enrolled work as held-out recordings of that work were?

It is novelty detection by nearest neighbours. A window's distance is the Mahalanobis length of its difference from
the mean of its nearest enrolled windows, divided by the root of the number of columns and by the workload's limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from powersig.corpus.dataset import Indices, Texts
from powersig.detection.codec import SINCE_VERSION_2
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
class Discriminant:
    """A linear score that rises as known training is mixed into the enrolled work. Honest windows stay below 1."""

    weights: Floats
    offset: float


@dataclass(frozen=True)
class Pattern:
    """One enrolled workload: windows of it, the matrix that evens out their spread, and the farthest that is usual.

    Beyond `rare` limits a window is a sign for the sequential test. The first references have none, and give no signs.
    """

    name: str
    examples: Floats
    whitening: Floats
    limit: float
    rare: float = field(default=0.0, metadata=SINCE_VERSION_2)
    discriminant: Discriminant | None = field(default=None, metadata=SINCE_VERSION_2)

    def distances(self, rows: Floats) -> Floats:
        """As multiples of the limit."""
        return lengths(residuals(rows, self.examples, self.whitening), self.whitening) / self.limit


@dataclass(frozen=True)
class WarmUp:
    """How a workload starts. It explains up to `windows` in a row whose `column` lies on one `side` of an `edge`."""

    pattern: Pattern
    column: int
    edge: float
    side: int
    windows: int


@dataclass(frozen=True)
class Match:
    """For each row: its distance, the number of the nearest of `Signature.every`, and the two scores of the sequential
    test, which are above 1 for a sign. `rarity` is by distance, and `lean` by the discriminant. `by_pattern` holds all
    the distances that were computed."""

    distances: Floats
    nearest: Indices
    rarity: Floats
    lean: Floats
    by_pattern: Floats


@dataclass(frozen=True)
class Signature:
    """A window matches if it matches any one pattern. Each has its own limit, so a loose one widens no other.

    `bridges` cover the loads between two that were enrolled.
    """

    columns: tuple[Column, ...]
    patterns: tuple[Pattern, ...]
    bridges: tuple[Pattern, ...] = field(default=(), metadata=SINCE_VERSION_2)
    warm_ups: tuple[WarmUp, ...] = field(default=(), metadata=SINCE_VERSION_2)

    @property
    def features(self) -> tuple[str, ...]:
        return features_of(self.columns)

    @property
    def every(self) -> tuple[Pattern, ...]:
        return (*self.patterns, *self.bridges)

    def measure(self, features: Sequence[str], values: Floats) -> tuple[Floats, Texts]:
        """Each window's distance, above 1 for a mismatch, and the nearest pattern. Impossible values give NaN."""
        return self.measure_rows(column_values(self.columns, features, values))

    def measure_rows(self, rows: Floats) -> tuple[Floats, Texts]:
        """The same for rows of the `columns`."""
        match = self.match(rows)
        return match.distances, np.array([each.name for each in self.every])[match.nearest]

    def match(self, rows: Floats) -> Match:
        """Bridges are tried only on the rows that no workload explains well."""
        possible, count = np.isfinite(rows).all(axis=1), len(self.patterns)
        rare = np.array([each.rare or np.inf for each in self.every])[:, np.newaxis]
        distances = np.full((len(rare), len(rows)), np.inf)
        distances[:count, possible] = [pattern.distances(rows[possible]) for pattern in self.patterns]
        if self.bridges and (far := possible & (distances > np.minimum(rare, 1)).all(axis=0)).any():
            distances[count:, far] = [bridge.distances(rows[far]) for bridge in self.bridges]
        nearest, least = distances.argmin(axis=0), np.where(possible, distances.min(axis=0), np.nan)
        is_scaled = np.isfinite(rare[:, 0])
        rarity = (distances[is_scaled] / rare[is_scaled]).min(axis=0, initial=np.inf)
        lean = np.zeros(len(rows))
        for number, pattern in enumerate(self.every):
            if line := pattern.discriminant:
                own = possible & (nearest == number)
                lean[own] = rows[own] @ line.weights + line.offset
        return Match(least, nearest, np.where(possible & is_scaled[nearest], rarity, 0.0), lean, distances)
