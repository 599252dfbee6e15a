"""What a recording is held to, and what that makes of each single window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig.audit.declaration import Declaration
from powersig.audit.reference import Reference
from powersig.audit.verdict import Reading
from powersig.detection.classification import WindowLabel, label_windows
from powersig.detection.explanation import explain
from powersig.detection.model import Model
from powersig.detection.signature_fit import PROBE_FALSE_ALARM_RATE
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.trace import LABELS, Sensor

IDLE_KIND = "idle-or-detached"
_NOISE = "this is noise alone, which an idle GPU and a probe that is not on its cable both give"
_METER_ADVICE = "A meter's log can only be checked against a reference: see `powersig enroll`"


@dataclass(frozen=True)
class Pace:
    """How windows are cut and counted: a violation is `needed` disagreeing windows `among` the last few.

    `false_alarm_rate` is what `enroll` aims at for a single window. Less than `least_windows` decide nothing.
    """

    hops_per_window: int
    needed: int
    among: int
    false_alarm_rate: float
    least_windows: int


# A meter's windows differ too little between workloads for a strict limit, so it has a loose one and a long count.
PACES: dict[Sensor, Pace] = {"probe": Pace(5, 3, 5, PROBE_FALSE_ALARM_RATE, 1), "meter": Pace(3, 12, 15, 0.1, 4)}


def hop_of(feature_set: FeatureSet) -> float:
    """The seconds from one window to the next, in enrolment and in every audit."""
    return feature_set.window_s / PACES[feature_set.front_end.sensor].hops_per_window


@dataclass(frozen=True)
class Criteria:
    """With a `reference` the signature decides, and any `model` advises. Without one, the model decides."""

    declaration: Declaration
    feature_set: FeatureSet
    model: Model | None
    reference: Reference | None

    @property
    def sensor(self) -> Sensor:
        return self.feature_set.front_end.sensor

    @property
    def pace(self) -> Pace:
        return PACES[self.sensor]

    @property
    def hop_s(self) -> float:
        return hop_of(self.feature_set)

    @property
    def features(self) -> tuple[str, ...]:
        """The features that a table has to hold. A recording also gets those of the model's waveform part."""
        signature = self.reference.signature.features if self.reference else ()
        return tuple(dict.fromkeys((*(self.model.detector.features if self.model else ()), *signature)))

    def read(self, windows: Sequence[WindowFeatures]) -> list[Reading]:
        """Hold each window against the claim."""
        labels: Sequence[WindowLabel | None] = (
            label_windows(self.model, windows) if self.model else [None] * len(windows)
        )
        distances, nearest = np.full(len(windows), np.nan), np.full(len(windows), "", object)
        if self.reference and (healthy := [n for n, window in enumerate(windows) if window.problem is None]):
            names = self.reference.signature.features
            values = np.array([[windows[n].features[name] for name in names] for n in healthy])
            distances[healthy], nearest[healthy] = self.reference.signature.measure(names, values)
        readings = map(self._reading, windows, labels, distances.tolist(), nearest.tolist())
        return [replace(each, features=window.features) for each, window in zip(readings, windows, strict=True)]

    def clues(self, reading: Reading) -> tuple[str, ...]:
        """What speaks most for the classifier's label of a window."""
        if self.model is None or reading.label not in LABELS or not reading.features:
            return ()
        return explain(self.model.part_for(reading.features).detector, reading.features, reading.label)

    def _reading(self, window: WindowFeatures, said: WindowLabel | None, distance: float, nearest: str) -> Reading:
        span = (float(window.start_s), float(window.end_s))
        if problem := window.problem:
            advice = f". {_METER_ADVICE}" if "from a meter" in problem.detail and not self.reference else ""
            return Reading(*span, "unjudged", problem.kind, problem.detail + advice)
        if window.noise_only:
            return Reading(*span, "unjudged", IDLE_KIND, _NOISE)
        label, training = (said.label, said.probabilities["training"]) if said else (None, None)
        if self.reference:
            if np.isnan(distance):
                return Reading(*span, "unjudged", "non-finite", "a feature has an impossible value")
            if distance <= 1:
                return Reading(*span, "agrees", "", "", label, training, distance, nearest)
            return Reading(*span, "disagrees", "reference-mismatch", "", label, training, distance, nearest)
        assert said is not None
        if said.problem:
            return Reading(*span, "unjudged", said.problem.kind, said.problem.detail, label, training)
        if label in self.declaration.labels:
            return Reading(*span, "agrees", "", "", label, training)
        kind = "training-evidence" if label == "training" else "undeclared-work"
        return Reading(*span, "disagrees", kind, "", label, training)
