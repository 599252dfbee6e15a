"""Let a signature follow load: bridge the gaps between enrolled loads, and find the way in which training differs.

Loads are neighbours if they are joined in the Gabriel graph of the recordings' medians: no third one lies in the ball
that has the two at its poles. A bridge holds points on the lines between their windows, as SMOTE makes examples.
The discriminant is Fisher's. The constants are powersig's own, chosen on simulated serving at 27 loads.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from powersig.detection.scorers import squared_distances
from powersig.detection.signature import Discriminant, Pattern, Signature
from powersig.detection.signature_fit import Prior, robust_scale, whitening_of
from powersig.features.feature_set import Column
from powersig.trace import Floats

_BRIDGE_EXAMPLES = 96
# Features do not all move at one pace from load to load. Each may leave the line by this share of its whole change.
_CURVATURE = 0.1
# There is a gap where windows halfway between two loads are this far toward the limit, or toward being rare.
_GAP = 0.6
# One engine runs the same kernels at every load, and so keeps its spectrum's main bands within this in log units.
_SAME_KERNELS = 0.6
_MAIN_BANDS = ("_100hz_1khz", "_1_10khz")
# The discriminant distrusts each column by this share of how much load moves it, and by what a day or an unseen load
# may do: 2% for a band of the spectrum, and 15% for a feature of the envelope.
_LOAD_SHARE, _BAND_DRIFT, _ENVELOPE_DRIFT = 0.4, 0.02, 0.15
_SIGN_DEVIATIONS = 5.0
_SIGN_MARGIN = 1.25  # over the highest honest scores
_SAME_LOAD, _MOST_HELD_OUT = 2.0, 50  # the first in units of that drift


def find_gaps(recordings: Sequence[Floats], signature: Signature, prior: Prior) -> Iterator[tuple[int, int]]:
    """The pairs of neighbouring recordings between which a signature would not match well, the nearest first."""
    medians = np.array([np.median(each, axis=0) for each in recordings])
    within = np.vstack([each - median for each, median in zip(recordings, medians, strict=True)])
    places = (medians - medians.mean(axis=0)) / np.hypot(robust_scale(within), prior.scale)
    squares = squared_distances(places, places)
    pairs = [
        (one, int(other))
        for one in range(len(places))
        for other in np.flatnonzero((squares[one] + squares).min(axis=1) >= squares[one] * (1 - 1e-6))
        if one < other
    ]
    for one, other in sorted(pairs, key=lambda pair: squares[pair]):
        match = signature.match(_between(recordings[one], recordings[other], np.full(16, 0.5)))
        if np.median(np.maximum(match.distances, match.rarity)) > _GAP:
            yield one, other


def has_same_kernels(one: Floats, other: Floats, columns: Sequence[Column]) -> bool:
    """Whether the medians of two probe recordings could be one workload's. Other features cannot tell."""
    bands = [n for n, column in enumerate(columns) if column.name.endswith(_MAIN_BANDS) and column.scale == "log"]
    return bool(bands) and bool(np.abs(one - other)[bands].max() < _SAME_KERNELS)


def fit_bridge(one: Floats, other: Floats, ends: tuple[Pattern, Pattern]) -> Pattern:
    """Cover the loads between two recordings, whose patterns are the `ends`. Only a mismatch is rare on it."""
    change = np.median(one, axis=0) - np.median(other, axis=0)
    covariances = [np.linalg.inv(each.whitening @ each.whitening.T) for each in ends]
    whitening = whitening_of(sum(covariances) / 2 + np.diag((_CURVATURE * change) ** 2))
    examples = _between(one, other, np.linspace(0, 1, _BRIDGE_EXAMPLES)).round(4)
    rare = max(1.0, *(each.rare for each in ends)) * all(each.rare for each in ends)
    return Pattern(ends[0].name, examples, whitening, min(each.limit for each in ends), rare)


def _between(one: Floats, other: Floats, shares: Floats) -> Floats:
    first, second = (each[np.linspace(0, len(each) - 1, len(shares)).astype(np.intp)] for each in (one, other))
    mixed = np.random.default_rng(0).permutation(len(shares))
    return np.asarray(first[mixed] + shares[:, np.newaxis] * (second[mixed] - first[mixed]))


def fit_discriminant(recordings: Sequence[Floats], shift: Floats, columns: Sequence[Column]) -> Discriminant:
    """`shift` is how a little training moves a window. The score avoids whatever honest work moves too.

    Its threshold clears every enrolled load, both as it is and when that load is held out.
    """
    drift = np.array([_BAND_DRIFT if column.over else _ENVELOPE_DRIFT for column in columns])
    medians = np.array([np.median(each, axis=0) for each in recordings])
    weights, centre = _fisher(recordings, medians, shift, drift)
    highest = [np.quantile((np.vstack(recordings) - centre) @ weights, 0.999)]
    for number in range(0, len(recordings), -(-len(recordings) // _MOST_HELD_OUT)):
        others = np.flatnonzero((((medians - medians[number]) / drift) ** 2).mean(axis=1) > _SAME_LOAD**2)
        if len(others) > 1:
            own, middle = _fisher([recordings[n] for n in others.tolist()], medians[others], shift, drift)
            highest.append(np.quantile((recordings[number] - middle) @ own, 0.9))
    weights /= max(_SIGN_DEVIATIONS, _SIGN_MARGIN * max(highest))
    return Discriminant(weights, float(-centre @ weights))


def _fisher(recordings: Sequence[Floats], medians: Floats, shift: Floats, drift: Floats) -> tuple[Floats, Floats]:
    """The weights of a score with unit variance, and the row at which it is 0."""
    rows = np.vstack(recordings)
    centred = rows - rows.mean(axis=0)
    covariance = centred.T @ centred / len(rows) + np.diag((_LOAD_SHARE * medians.std(axis=0)) ** 2 + drift**2)
    weights = np.linalg.solve(covariance, shift)
    return weights / np.sqrt(weights @ covariance @ weights), rows.mean(axis=0)
