"""What a recording is held to, and what that makes of each single window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import numpy as np

from powersig.audit.alarm_rule import AlarmRule, hop_of, rule_of
from powersig.audit.attention import Attention, stands_out
from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.reference import Reference
from powersig.audit.sample_rates import RateCheck
from powersig.audit.signs import Scorer
from powersig.audit.verdict import Reading, Signs
from powersig.detection.classification import WindowLabel, label_windows
from powersig.detection.explanation import explain
from powersig.detection.model import Model
from powersig.features.columns import column_values
from powersig.features.extract import WindowFeatures, Windowing
from powersig.features.feature_set import FeatureSet
from powersig.trace import LABELS, Sensor

IDLE_KIND = "idle-or-detached"
_NOISE = "this is noise alone, which an idle GPU and a probe that is not on its cable both give"
_COLOURED = (
    "this has no rhythm, yet is no noise floor: many busy GPUs on one feed give that, and so does a filtered sensor"
)
_NO_SIGNS = Signs()
_UNENROLLED_IDLE = "the power is as low and steady as an idle GPU's, but no such idling was enrolled; enrol some"
_METER_ADVICE = "A meter's log can only be checked against a reference: see `powersig enroll`"

_Match = tuple[float, str, Signs]  # a window's distance from the reference, the nearest workload, and its signs


def _holds_work(window: WindowFeatures) -> bool:
    return not (window.problem or window.noise_only or window.coloured)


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

    @cached_property
    def rule(self) -> AlarmRule:
        return rule_of(self.feature_set)

    @cached_property
    def hop_s(self) -> float:
        return hop_of(self.feature_set)

    @property
    def features(self) -> tuple[str, ...]:
        """The features that a table has to hold. A recording also gets those of the model's waveform part."""
        signature = self.reference.signature.features if self.reference else ()
        return tuple(dict.fromkeys((*(self.model.detector.features if self.model else ()), *signature)))

    @property
    def windowing(self) -> Windowing:
        return Windowing(self.feature_set, self.hop_s, cover_end=True, needed=self.features, defer=True)

    @property
    def allows_unenrolled(self) -> bool:
        """Whether a mismatch only asks for review, unless the classifier sees a label that was not declared."""
        return self.reference is not None and self.declaration.allow_unenrolled

    def attention(self) -> Attention | None:
        """What spares the classifier some of one device's windows. None where it is cheap, or could decide anything."""
        model, reference = self.model, self.reference
        if reference is None or model is None or model.waveform is None:
            return None
        # Matching time is booked to its workload's label, and failing that to the classifier's.
        if len(set(reference.labels) - {IDLE}) > 1 and not all(each.label for each in reference.workloads):
            return None
        return Attention(self.rule, self.hop_s, minds_training="training" not in self.declaration.labels)

    def read(self, windows: Sequence[WindowFeatures], attention: Attention | None = None) -> list[Reading]:
        """Hold each window against the claim. Without `attention`, the classifier sees every one that holds work."""
        matches = self._matches(windows)
        if self.model is None:
            return [self._reading(window, None, *match) for window, match in zip(windows, matches, strict=True)]
        if attention is None:
            return self._classified(windows, matches)
        readings = [self._reading(window, None, *match) for window, match in zip(windows, matches, strict=True)]
        numbers = [n for n, window in enumerate(windows) if _holds_work(window)]
        sure = [n for n in numbers if stands_out(readings[n])]  # these go together, which is faster
        seen = dict(zip(sure, self._classified([windows[n] for n in sure], [matches[n] for n in sure]), strict=True))
        for n in numbers:
            if attention.wants(readings[n]):
                readings[n] = seen.get(n) or self._classified([windows[n]], [matches[n]])[0]
                attention.saw(readings[n])
        return readings

    def _classified(self, windows: Sequence[WindowFeatures], matches: Sequence[_Match]) -> list[Reading]:
        assert self.model is not None
        windows = [window.completed() if _holds_work(window) else window for window in windows]
        working = list(filter(_holds_work, windows))
        labels = iter(label_windows(self.model, working) if working else ())
        return [
            self._reading(window, next(labels) if _holds_work(window) else None, *match)
            for window, match in zip(windows, matches, strict=True)
        ]

    def _matches(self, windows: Sequence[WindowFeatures]) -> list[_Match]:
        if self.reference is None:
            return [(0, "", _NO_SIGNS)] * len(windows)
        signature = self.reference.signature
        names, healthy = signature.features, [n for n, window in enumerate(windows) if window.problem is None]
        pick, values = itemgetter(*names), np.full((len(windows), len(names)), np.nan)
        values[healthy] = np.array([pick(windows[n].features) for n in healthy]).reshape(-1, len(names))
        scores = self._scorer.score(column_values(signature.columns, names, values))
        return list(zip(scores.distances.tolist(), scores.names.tolist(), scores.signs(), strict=True))

    def clues(self, reading: Reading) -> tuple[str, ...]:
        """What speaks most for the classifier's label of a window."""
        if self.model is None or reading.label not in LABELS or not reading.features:
            return ()
        return explain(self.model.part_for(reading.features).detector, reading.features, reading.label)

    @property
    def _screens_probes(self) -> bool:
        return self.reference is None and self.sensor == "probe"

    @cached_property
    def _scorer(self) -> Scorer:
        assert self.reference is not None
        return Scorer(self.reference.signature)

    @cached_property
    def _rates(self) -> RateCheck:
        assert self.reference is not None
        return RateCheck(self.reference, self.feature_set)

    def _reading(
        self, window: WindowFeatures, said: WindowLabel | None, distance: float, nearest: str, signs: Signs
    ) -> Reading:
        span, features = (float(window.start_s), float(window.end_s)), window.features
        if problem := window.problem:
            advice = (
                f". {_METER_ADVICE}" if problem.kind in ("too-slow", "wrong-sensor") and self._screens_probes else ""
            )
            return Reading(*span, "unjudged", problem.kind, problem.detail + advice)
        if window.coloured:
            return Reading(*span, "unjudged", "ambiguous", _COLOURED)
        if window.noise_only:
            return Reading(*span, "unjudged", IDLE_KIND, _NOISE)
        label, training = (said.label, said.probabilities["training"]) if said else (None, None)
        if self.reference:
            if distance != distance:
                return Reading(*span, "unjudged", "non-finite", "a feature has an impossible value")
            if doubt := self._rates.doubt(window, distance):
                return Reading(*span, "unjudged", "other-rate", doubt, label, training, features=features)
            if signs.is_idle and distance > 1 and IDLE in self.declaration.labels:
                return Reading(*span, "unjudged", "ambiguous", _UNENROLLED_IDLE)
            if signs.is_empty:
                return Reading(*span, "unjudged", "ambiguous", "a lull leaves too little work in this time to judge it")
            if distance <= 1:
                return Reading(*span, "agrees", "", "", label, training, distance, nearest, features, signs)
            return Reading(
                *span, "disagrees", "reference-mismatch", "", label, training, distance, nearest, features, signs
            )
        assert said is not None
        if said.problem:
            return Reading(*span, "unjudged", said.problem.kind, said.problem.detail, label, training)
        if label in self.declaration.labels:
            return Reading(*span, "agrees", "", "", label, training, features=features)
        kind = "training-evidence" if label == "training" else "undeclared-work"
        return Reading(*span, "disagrees", kind, "", label, training, features=features)
