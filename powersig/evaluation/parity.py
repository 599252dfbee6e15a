"""Hold powersig's `survey` features against the rows that the original extractor made of the same captures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from powersig.corpus.records import Recording


@dataclass(frozen=True)
class Difference:
    """Between the two values of one feature, as a share of the larger."""

    median: float
    largest: float


@dataclass(frozen=True)
class Parity:
    """The embedded rows have five significant figures, so differences under 0.0001 are rounding."""

    captures: int
    differences: Mapping[str, Difference]


def compare_features(computed: Sequence[Recording], embedded: Sequence[Recording]) -> Parity | None:
    """Match measured recordings by workload and capture. None if none matches."""
    theirs = {(each.tags.workload, each.tags.capture): each.windows[0].features for each in embedded}
    pairs = [
        (each.windows[0].features, theirs[key])
        for each in computed
        if each.evidence == "measured" and each.windows[0].features
        if (key := (each.tags.workload, each.tags.capture)) in theirs
    ]
    if not pairs:
        return None
    names = list(pairs[0][1])
    values = np.array([[[features[name] for name in names] for features in pair] for pair in pairs])
    shares = np.abs(values[:, 0] - values[:, 1]) / np.maximum(np.abs(values).max(axis=1), 1e-12)
    found = map(Difference, np.median(shares, axis=0).tolist(), shares.max(axis=0).tolist())
    return Parity(len(pairs), dict(zip(names, found, strict=True)))
