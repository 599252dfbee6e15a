"""What a reference makes of windows, many at a time: their distances, and the signs that alarms are raised on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from powersig.audit.idling import Idling
from powersig.audit.lulls import MOST_IN_A_ROW, Lulls
from powersig.audit.verdict import Reading, Signs
from powersig.corpus.dataset import Indices, Texts
from powersig.detection.naming import Namer
from powersig.detection.signature import Signature
from powersig.trace import Floats

LEVELS = ("meter_p10_w", "meter_p50_w", "meter_p90_w")
# In the real 1 Hz logs a cold GPU draws up to 1.35 times its steady power, and like GPUs differ by some percent.
_GROSS = 1.5
_HIGH = 1.3  # of the highest enrolled power, warm-up included: no pause or change of work explains more


@dataclass(frozen=True)
class Scores:
    """For each row: its distance, its nearest workload, and then the fields of `Signs`."""

    distances: Floats
    names: Texts
    rarity: Floats
    lean: Floats
    is_gross: Indices
    is_low: Indices
    warm_up: Indices
    steady: Floats
    likeliest: Texts
    is_empty: Indices
    is_high: Indices
    is_idle: Indices

    def signs(self) -> list[Signs]:
        return list(map(Signs._make, zip(*(getattr(self, name).tolist() for name in Signs._fields), strict=True)))


class Scorer:
    """Holds rows of a signature's columns against it."""

    def __init__(self, signature: Signature) -> None:
        self._signature, columns = signature, [each.name for each in signature.columns]
        self._names = np.array([each.name for each in signature.every], object)
        self._namer, self._lulls = Namer(signature.patterns), Lulls(signature)
        self._places = [columns.index(name) for name in LEVELS if name in columns]
        patterns = (*signature.every, *(each.pattern for each in signature.warm_ups))
        self._levels_w = [np.sinh(each.examples[:, self._places]) for each in patterns]
        self._edges_w = self._edges() if len(self._places) == len(LEVELS) else np.empty(0)
        if len(self._edges_w):
            enrolled_w = np.vstack(self._levels_w)
            self._idling, self._high_w = Idling(enrolled_w), _HIGH * enrolled_w.max()

    def score(self, rows: Floats) -> Scores:
        match = self._signature.match(rows)
        likeliest = self._names[self._namer.likeliest(rows, match.by_pattern, match.nearest)]
        flags: dict[str, Any] = {
            name: np.zeros(len(rows), np.intp) for name in Signs._fields if name[:3] == "is_" or name == "warm_up"
        }
        found = match.distances.copy(), self._names[match.nearest], match.rarity, match.lean
        scores = Scores(*found, steady=match.distances, likeliest=likeliest, **flags)
        self._allow_warm_ups(rows, scores)
        self._allow_lulls(rows, scores)
        if len(self._edges_w):
            self._weigh_levels(np.sinh(rows[:, self._places]), scores)
        return scores

    def _allow_warm_ups(self, rows: Floats, scores: Scores) -> None:
        for start in self._signature.warm_ups:
            is_beyond = start.side * (rows[:, start.column] - start.edge) > 0
            tried = np.flatnonzero(is_beyond & ((scores.distances > 1) | (scores.rarity > 1)))
            own = start.pattern.distances(rows[tried])
            scores.rarity[tried[own <= max(start.pattern.rare, 1)]] = 0
            better = (own <= 1) & (scores.distances[tried] > 1)
            tried = tried[better]
            scores.distances[tried], scores.warm_up[tried] = own[better], start.windows
            scores.names[tried] = scores.likeliest[tried] = start.pattern.name

    def _allow_lulls(self, rows: Floats, scores: Scores) -> None:
        own = self._lulls.among(rows)
        is_lull = (scores.distances > 1) & (own <= 1)
        scores.distances[is_lull], scores.warm_up[is_lull] = own[is_lull], MOST_IN_A_ROW
        scores.rarity[is_lull] = scores.lean[is_lull] = 0
        scores.is_empty[self._lulls.are_nearly_empty(rows) & (scores.distances > 1)] = 1

    def _weigh_levels(self, levels_w: Floats, scores: Scores) -> None:
        is_idle = self._idling.are(levels_w)
        scores.distances[is_idle] = np.minimum(scores.distances[is_idle], 1)
        scores.is_idle[is_idle | (self._idling.may_be(levels_w) & (scores.distances > 1))] = 1
        scores.rarity[is_idle] = scores.lean[is_idle] = scores.warm_up[is_idle] = 0
        p10, p50, p90 = self._edges_w.searchsorted(levels_w).T
        # Where work changes within a window, the median can fall between its levels, and then it is alone there.
        is_off = (p50 % 2 == 0) & ((p50 == p10) | (p50 == p90)) & (scores.distances > 1)
        is_high = (levels_w[:, 2] > self._high_w) & (scores.distances > 1)
        scores.is_gross[is_off & (p50 > 0)] = scores.is_low[is_off & (p50 == 0)] = scores.is_high[is_high] = 1
        scores.rarity[(p10 == 0) & ~is_high] = 0

    def _edges(self) -> Floats:
        """The ends of the ranges of power that are not grossly unlike all enrolled work, in rising order."""
        edges: list[float] = []
        for low, high in sorted((each.min() / _GROSS, each.max() * _GROSS) for each in self._levels_w):
            if edges and low <= edges[-1]:
                edges[-1] = max(edges[-1], high)
            else:
                edges += [low, high]
        return np.array(edges if edges[0] > 0 else [])  # ratios mean nothing to a sensor with an offset


class WarmUpClock:
    """Warm-up ends. Work that looks like it more often than not is held to the steady work after all."""

    def __init__(self) -> None:
        self._unsteady, self._longest = 0, 0

    def limit(self, reading: Reading) -> Reading:
        allowed = reading.signs.warm_up
        self._longest = max(self._longest, allowed)
        change = 1 if allowed or reading.state == "disagrees" else -1
        self._unsteady = min(max(self._unsteady + change, 0), self._longest + 1)
        if 0 < allowed < self._unsteady and reading.state == "agrees":
            return replace(reading, state="disagrees", kind="reference-mismatch", distance=reading.signs.steady)
        return reading
