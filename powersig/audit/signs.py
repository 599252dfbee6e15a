"""What a reference makes of windows, many at a time: their distances, and the signs that alarms are raised on."""

from dataclasses import dataclass, replace

import numpy as np

from powersig.audit.lulls import MOST_IN_A_ROW, Lulls
from powersig.audit.verdict import Reading, Signs
from powersig.corpus.dataset import Indices, Texts
from powersig.detection.naming import Namer
from powersig.detection.signature import Signature
from powersig.trace import Floats

LEVELS = ("meter_p10_w", "meter_p50_w", "meter_p90_w")
# In the real 1 Hz logs a cold GPU draws up to 1.35 times its steady power, and like GPUs differ by some percent.
_GROSS = 1.5


@dataclass(frozen=True)
class Scores:
    """For each row. `warm_up` is how many such windows may come in a row, or 0. The others are as in `Signs`."""

    distances: Floats
    names: list[str]
    rarity: Floats
    lean: Floats
    is_gross: Indices
    is_low: Indices
    warm_up: Indices
    steady: Floats
    likeliest: Texts
    is_empty: Indices

    def signs(self) -> list[Signs]:
        parts = (
            self.rarity,
            self.lean,
            self.is_gross,
            self.is_low,
            self.warm_up,
            self.steady,
            self.likeliest,
            self.is_empty,
        )
        return list(map(Signs._make, zip(*(each.tolist() for each in parts), strict=True)))


class Scorer:
    """Holds rows of a signature's columns against it."""

    def __init__(self, signature: Signature) -> None:
        self._signature, columns = signature, [each.name for each in signature.columns]
        self._names = np.array([each.name for each in signature.every], object)
        self._namer, self._lulls = Namer(signature.patterns), Lulls(signature)
        self._places = [columns.index(name) for name in LEVELS if name in columns]
        self._edges_w = self._edges() if len(self._places) == len(LEVELS) else np.empty(0)

    def score(self, rows: Floats) -> Scores:
        match = self._signature.match(rows)
        distances, names, rarity = match.distances.copy(), self._names[match.nearest], match.rarity
        is_gross, is_low, warm_up = (np.zeros(len(rows), np.intp) for _ in range(3))
        for start in self._signature.warm_ups:
            is_beyond = start.side * (rows[:, start.column] - start.edge) > 0
            tried = np.flatnonzero(is_beyond & ((distances > 1) | (rarity > 1)))
            own = start.pattern.distances(rows[tried])
            rarity[tried[own <= max(start.pattern.rare, 1)]] = 0
            better = (own <= 1) & (distances[tried] > 1)
            tried = tried[better]
            distances[tried], names[tried], warm_up[tried] = own[better], start.pattern.name, start.windows
        if (is_lull := (distances > 1) & ((own := self._lulls.among(rows)) <= 1)).any():
            distances[is_lull], warm_up[is_lull], rarity[is_lull], match.lean[is_lull] = (
                own[is_lull],
                MOST_IN_A_ROW,
                0,
                0,
            )
        if len(self._edges_w):
            p10, p50, p90 = self._edges_w.searchsorted(np.sinh(rows[:, self._places])).T
            # Where work changes within a window, the median can fall between its levels, and then it is alone there.
            is_off = (p50 % 2 == 0) & ((p50 == p10) | (p50 == p90)) & (distances > 1)
            is_gross[is_off & (p50 > 0)], is_low[is_off & (p50 == 0)], rarity[p10 == 0] = 1, 1, 0
        named = self._names[self._namer.likeliest(rows, match.by_pattern, match.nearest)]
        signs = rarity, match.lean, is_gross, is_low, warm_up, match.distances, np.where(warm_up, names, named)
        return Scores(distances, names.tolist(), *signs, (self._lulls.are_nearly_empty(rows) & (distances > 1)) * 1)

    def _edges(self) -> Floats:
        """The ends of the ranges of power that are not grossly unlike all enrolled work, in rising order."""
        patterns = (*self._signature.every, *(each.pattern for each in self._signature.warm_ups))
        levels = [np.sinh(each.examples[:, self._places]) for each in patterns]
        edges: list[float] = []
        for low, high in sorted((each.min() / _GROSS, each.max() * _GROSS) for each in levels):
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
