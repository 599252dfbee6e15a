"""Yes-or-no classifiers for the inference that a detector's main classifier cannot hold.

A gate is a one-against-the-rest classifier for one form of a label, with its odds divided by a cost ratio. The
arrangement is powersig's own, and its constants were set by trial, not derived.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset, Texts
from powersig.detection.detector import Lookalike
from powersig.detection.estimators import fit_scorer
from powersig.detection.scorers import Gated, Linear, Scorer, Weighted
from powersig.detection.weights import row_weights
from powersig.features.columns import column_values
from powersig.features.feature_set import Column

Mask = NDArray[np.bool_]

# A gate weighs its two sides alike, so one for a handful of accused workloads would withhold far more than it saves.
_FEWEST_ACCUSED = 30
# How many times the usual odds a gate needs: to withhold an accusation, and to overrule measurement on simulation's
# word. Both were chosen on the measured rows; docs/redteam.md shows the trade.
_DOUBT_ODDS = 5.0
_SIMULATED_ODDS = 30.0


@dataclass(frozen=True)
class GateFitter:
    """Fits copies of `estimator` to parts of a dataset. Masks mark recordings."""

    estimator: Any
    dataset: Dataset
    columns: tuple[Column, ...]

    def with_tokens(self, scorer: Scorer, tokens: Mask) -> tuple[Scorer, tuple[Lookalike, ...]]:
        """Add token generation to what a scorer calls inference.

        A gate that rests on simulation overrules measurement only where it is very sure, and else casts doubt.
        """
        dataset = self.dataset
        gate = self._fit(tokens, dataset.labels != "inference")
        target = np.flatnonzero(np.unique(dataset.labels) == "inference")
        if "measured" not in dataset.evidences or "measured" in dataset.evidences[tokens]:
            return Gated(scorer, (gate,), target), ()
        doubt = Lookalike("generating tokens", "inference", self._handicapped(gate, _DOUBT_ODDS))
        return Gated(scorer, (self._handicapped(gate, _SIMULATED_ODDS),), target), (doubt,)

    def doubtful(self, doubtful: Mask) -> Iterator[Lookalike]:
        """A gate for each kind of inference that passes for other work."""
        kinds = self.dataset.kinds
        for kind in np.unique(kinds[doubtful]).tolist():
            yield Lookalike(kind, "inference", self._fit(doubtful & (kinds == kind), ~doubtful))

    def varied(self, said: Texts) -> Iterator[Lookalike]:
        """A gate for the simulated inference of a mixed corpus that the classifier, which `said` so, calls training.

        Measured inference is of few sizes and never pauses, so the classifier takes a pause or a long kernel for a step
        of training. Simulation is too unsure a ground to clear such a window, but enough not to accuse it.
        """
        dataset = self.dataset
        accused = np.bincount(dataset.owners, said == "training") > np.bincount(dataset.owners) / 2
        accused &= (dataset.labels == "inference") & (dataset.evidences != "measured")
        if "measured" in dataset.evidences and len(set(dataset.workloads[accused])) >= _FEWEST_ACCUSED:
            gate = self._handicapped(self._fit(accused, dataset.labels != "inference"), _DOUBT_ODDS)
            yield Lookalike("with pauses, or at another batch or length", "inference", gate)

    def _fit(self, form: Mask, against: Mask) -> Scorer:
        """Simulation gets an equal say on the side `against`, or the gate would learn to recognise the simulator."""
        part = self.dataset.select(form | against)
        rows, sides = column_values(self.columns, part.features, part.values), form[form | against][part.owners]
        return fit_scorer(self.estimator, rows, sides.astype(int), part.families[part.owners], row_weights(part, 1))

    def _handicapped(self, gate: Scorer, odds: float) -> Scorer:
        """The gate with its odds divided by `odds`."""
        return Weighted(np.ones(2), (gate, Linear(np.zeros((1, len(self.columns))), -np.log([odds]))))
