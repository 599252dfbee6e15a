"""What a recording is held to, and what that makes of each single window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np

from powersig.audit.decision.comparability import RateCheck, quantity_of
from powersig.audit.decision.readings import Outline, Readings
from powersig.audit.decision.rules import CONTRADICTION, Rules, hop_of, rules_of
from powersig.audit.decision.scale import Mask, MeterScale
from powersig.audit.decision.signature import Match, Matcher, Matches
from powersig.audit.decision.variants import Variants
from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.reference.contents import Reference
from powersig.audit.spans import Interval
from powersig.audit.verdict import Reading, Weights
from powersig.detection.classification import WindowLabel, explain, label_windows
from powersig.detection.model import Model
from powersig.detection.scorers import Integers
from powersig.features.extract import WindowFeatures, Windowing, WindowTable
from powersig.features.feature_set import FeatureSet, column_values
from powersig.trace import LABELS, Floats, Sensor

IDLE_KIND = "idle-or-detached"
_NOISE = "this is noise alone, which an idle GPU and a probe that is not on its cable both give"
_COLOURED = (
    "this has no rhythm, yet is no noise floor: many busy GPUs on one feed give that, and so does a filtered sensor"
)
_CONTRADICTED = "the classifier sees training, which it did not in the enrolled work"
_METER_ADVICE = "A meter's log can only be checked against a reference: see `powersig enroll`"
_BLANK = WindowFeatures(0, 0, {})


def _holds_work(window: WindowFeatures) -> bool:
    return not (window.problem or window.noise_only or window.coloured)


class Attention:
    """Chooses the windows that a classifier sees beside a reference. docs/decision.md states the rule.

    A probe's windows overlap, and the classifier's features cost several times as much as the signature's. So of the
    windows that match it sees only enough to cover the time once, until something stands out.
    """

    def __init__(self, hops: int, hop_s: float) -> None:
        self._hops, self._hop_s, self._seen_until_s, self._owed = hops, hop_s, -math.inf, 0

    def wants(self, reading: Reading) -> bool:
        """Whether the classifier has to see the next window, given what the signature made of it."""
        return self._owed > 0 or reading.state != "agrees" or reading.start_s > self._seen_until_s - self._hop_s / 2

    def saw(self, reading: Reading) -> None:
        """Take a reading with the classifier's opinion. After a suspect one, a window's length of them is seen."""
        self._owed = self._hops if reading.state != "agrees" else max(self._owed - 1, 0)
        self._seen_until_s = reading.end_s


@dataclass(frozen=True)
class Criteria:
    """With a `reference` its signature decides, and any `model` can withhold an all-clear. Else the model decides."""

    declaration: Declaration
    feature_set: FeatureSet
    model: Model | None
    reference: Reference | None
    other_quantity: str = ""

    def for_channel(self, channel: str, unit: str) -> "Criteria":
        """The same for a meter's column, which may hold another quantity than was enrolled."""
        quantity, enrolled = quantity_of(channel, unit), self.reference.quantities if self.reference else ()
        if (quantity == "counts") != ("counts" in enrolled):
            return replace(self, other_quantity="counts")
        is_other = quantity and enrolled and not {quantity, ""} & set(enrolled)
        return replace(self, other_quantity=quantity) if is_other else self

    @property
    def sensor(self) -> Sensor:
        return self.feature_set.front_end.sensor

    @cached_property
    def rules(self) -> Rules:
        rules, reference = rules_of(self.feature_set), self.reference
        if reference is None:
            return rules
        return rules.tuned(reference.false_alarm_rate, reference.false_alarms_per_day, reference.signature.loads)

    @cached_property
    def matcher(self) -> Matcher:
        assert self.reference is not None
        return Matcher(self.reference.signature, self.rules, tuple(each.label for each in self.reference.workloads))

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
        return Attention(self.rules.hops, self.hop_s)

    def read(
        self,
        windows: Sequence[WindowFeatures] | WindowTable,
        attention: Attention | None = None,
        lockstep: Floats | None = None,
    ) -> Readings:
        """Hold each window against the claim. Without `attention`, the classifier sees every one that holds work."""
        if self.reference is None:
            return Readings.of(self._read_each(list(windows), [None] * len(windows), attention))
        signature = self.reference.signature
        table = windows if isinstance(windows, WindowTable) else WindowTable.of(windows, signature.features)
        rows = column_values(signature.columns, table.names, table.values)
        is_sound = np.isfinite(rows.sum(axis=1))  # else it is unhealthy, or has a value that is impossible
        rows[~is_sound] = signature.examples.rows[0]
        lockstep, plain = np.zeros(len(rows)) if lockstep is None else lockstep, np.zeros(len(rows), bool)
        fields, starts_s = (matches := self.matcher.match(rows, lockstep)).fields, table.starts_s
        agree = (fields["distance"] <= 1) & ~fields["cause"].astype(bool)
        if self.model is None:
            are_matches = np.maximum(fields["distance"], fields["excess"]) <= 1
            plain[1:] = (starts_s[:-1] < starts_s[1:]) & (starts_s[1:] <= table.ends_s[:-1])
            plain &= is_sound & ~table.given.astype(bool)
            plain &= self._rates.are_beyond_doubt(table, are_matches, self.other_quantity)
        outline = Outline(table, lockstep, matches, plain, agree)
        read = partial(self._read_some, outline, is_sound, attention)
        return Readings.of(read(np.arange(len(rows)))) if self.model else Readings(read, len(rows), outline)

    def _read_some(
        self, outline: Outline, is_sound: Mask, attention: Attention | None, numbers: Integers
    ) -> list[Reading]:
        """A plain window needs nothing but its times and its match."""
        table, plain = outline.windows, outline.plain[numbers]
        matches = list(self._excused(outline.matches.part(numbers), outline.lockstep[numbers]))
        rest = zip(compress(matches, ~plain), is_sound[numbers[~plain]], strict=True)
        sound = [match if is_match else None for match, is_match in rest]
        others = iter(self._read_each(list(table.part(numbers[~plain])), sound, attention))
        spans = zip(table.starts_s[numbers].tolist(), table.ends_s[numbers].tolist(), strict=True)
        found = zip(spans, matches, plain.tolist(), strict=True)
        return [self._compared(span, match) if is_plain else next(others) for span, match, is_plain in found]

    def _excused(self, matches: Matches, lockstep: Floats, hidden: Mask | None = None) -> Matches:
        self.matcher.excuse(matches, lockstep, hidden)
        for each in self._variants if (matches.fields["paused"] > 1).any() else ():
            each.excuse(matches, lockstep, hidden)
        return matches

    @cached_property
    def _variants(self) -> list[Variants]:
        assert self.reference is not None
        readings = [origin.readings for each in self.reference.workloads for origin in each.origins]
        patterns = self.reference.signature.patterns if isinstance(self.matcher.scale, MeterScale) else ()
        return [Variants(self.matcher, each, readings) for each in patterns if each.is_repeated]

    def _read_each(
        self, windows: Sequence[WindowFeatures], matches: Sequence[Match | None], attention: Attention | None
    ) -> list[Reading]:
        if self.model is not None and attention is None:
            return self._classified(windows, matches)
        readings = [self._reading(window, None, match) for window, match in zip(windows, matches, strict=True)]
        if self.model is None or attention is None:
            return readings
        numbers = [n for n, window in enumerate(windows) if _holds_work(window)]
        sure = [n for n in numbers if readings[n].state != "agrees"]  # these go together, which is faster
        seen = dict(zip(sure, self._classified([windows[n] for n in sure], [matches[n] for n in sure]), strict=True))
        for n in numbers:
            if attention.wants(readings[n]):
                readings[n] = seen.get(n) or self._classified([windows[n]], [matches[n]])[0]
                attention.saw(readings[n])
        return readings

    def read_rows(self, rows: Floats, starts_s: Floats, lockstep: Floats | None, hidden: Mask | None) -> list[Reading]:
        """The same for rows of the signature's columns, without the classifier or the examples that are `hidden`."""
        window_s, lockstep = self.feature_set.window_s, np.zeros(len(rows)) if lockstep is None else lockstep
        matches = self._excused(self.matcher.match(rows, lockstep, hidden), lockstep, hidden)
        spans = ((start_s, start_s + window_s) for start_s in starts_s.tolist())
        return list(map(self._compared, spans, matches))

    def is_change(self, before: Reading, worst: Reading, after: Reading) -> bool:
        """Whether two windows show two allowed states, and the `worst` one between them no power beyond all such."""
        sides = [each for each in (before, after) if each.kind != IDLE_KIND]
        if not sides or any(each.state != "agrees" for each in sides) or math.isinf(worst.weights.mismatch):
            return False
        if len(sides) == 1 or self.reference is None:
            return len(sides) == 1 or before.label != after.label
        assert before.row is not None and after.row is not None and before.point is not None and after.point is not None
        rows, points = (before.row, after.row), (before.point, after.point)
        return before.is_idle != after.is_idle or self.matcher.scale.differ(rows, points, self.rules.fixed.near)

    def _classified(self, windows: Sequence[WindowFeatures], matches: Sequence[Match | None]) -> list[Reading]:
        assert self.model is not None
        windows = [window.completed() if _holds_work(window) else window for window in windows]
        working = list(filter(_holds_work, windows))
        labels = iter(label_windows(self.model, working) if working else ())
        return [
            self._reading(window, next(labels) if _holds_work(window) else None, match)
            for window, match in zip(windows, matches, strict=True)
        ]

    def clues(self, reading: Reading) -> tuple[str, ...]:
        """What speaks most for the classifier's label of a window."""
        if self.model is None or reading.label not in LABELS or not reading.features:
            return ()
        return explain(self.model, reading.features, reading.label)

    @property
    def _screens_probes(self) -> bool:
        return self.reference is None and self.sensor == "probe"

    @cached_property
    def _rates(self) -> RateCheck:
        assert self.reference is not None
        return RateCheck(self.reference, self.feature_set)

    def _reading(self, window: WindowFeatures, said: WindowLabel | None, match: Match | None) -> Reading:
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
            if match is None:
                return Reading(*span, "unjudged", "non-finite", "a feature has an impossible value")
            if doubt := self._rates.doubt(window, match, self.other_quantity):
                return Reading(*span, "unjudged", "other-rate", doubt, label, training, features=features)
            return self._compared(span, match, said, window)
        assert said is not None
        if said.problem:
            return Reading(*span, "unjudged", said.problem.kind, said.problem.detail, label, training)
        if label in self.declaration.labels:
            return Reading(*span, "agrees", "", "", label, training, features=features)
        kind = "training-evidence" if label == "training" else "undeclared-work"
        return Reading(
            *span, "disagrees", kind, "", label, training, features=features, weights=Weights(0, 1, is_plain=True)
        )

    def _compared(
        self, span: Interval, match: Match, said: WindowLabel | None = None, window: WindowFeatures = _BLANK
    ) -> Reading:
        """The reading of a window against the reference, and its weights in the three sums."""
        assert self.reference is not None
        workload, cause = self.reference.workloads[match.workload], match.cause
        label, training = (said.label, said.probabilities["training"]) if said else (None, None)
        if match.distance <= 1 and not cause:
            is_contradicted = label == "training" and not workload.may_look_like_training
            kind, cause = ("weak-match", _CONTRADICTED) if is_contradicted else ("", "")
            weights = Weights(CONTRADICTION * is_contradicted)
        else:
            # An honest change is no excuse for work that looks like training.
            excess, brief = (match.excess,) * 2 if (training or 0) > 0.5 else (match.excused, match.paused)
            is_lull = self.sensor == "probe" and brief <= 1 < match.excess  # which a server has now and then
            doubt = 1.0 if is_lull else max(match.distance, 1.0)
            kind = "reference-mismatch" if excess > 1 else "weak-match"
            weights = Weights(doubt, excess * (excess > 1), match.is_strong and brief > 1, match.is_plain and brief > 1)
        return Reading(
            *span,
            "disagrees" if kind else "agrees",
            kind,
            cause,
            label,
            training,
            match.distance,
            workload.name,
            window.features,
            weights,
            match.is_idle,
            match.rival,
            match.row,
            match.point,
            window.loudness,
        )
