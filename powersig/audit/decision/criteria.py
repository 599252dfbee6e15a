"""What a recording is held to, and what that makes of each single window."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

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
from powersig.dsp.numerics import PerRow
from powersig.features.extract import WindowFeatures, Windowing, WindowTable
from powersig.features.feature_set import FeatureSet, column_values
from powersig.trace import LABELS, Floats, Sensor, format_rate

IDLE_KIND = "idle-or-detached"
_NOISE = "this is noise alone, which an idle GPU and a probe that is not on its cable both give"
_COLOURED = (
    "this has no rhythm, yet is no noise floor: many busy GPUs on one feed give that, and so does a filtered sensor"
)
_CONTRADICTED = "the classifier sees training, which it did not in the enrolled work"
_METER_ADVICE = "A meter's log can only be checked against a reference: see `powersig enroll`"
# Real logs stall for up to a third of a window. Dropping every second reading halves the rate.
_SAME_RATIO = 1.7
# A step of 1 s over an exporter that reads every 1.25 s repeats one reading in five.
_HELD_RATIO = 0.85
_FAST_HELD_RATIO = 0.4  # a GPU updates about as fast as such a meter polls, so real readings often repeat
_HELD = "these readings change far less often than the enrolled ones, as held ones do; have the sensor read more often"
# The mean of a meter's window does not depend on the rate. This is far beyond what separates runs of one workload.
_OTHER_LEVEL = 0.1
_OTHER_UNIT = 50  # no GPU spans so much from rest to its peak
_RESCALED = "these readings seem to be in another unit than the enrolled ones; for milliwatts, give --scale 0.001"
# A probe's features move by a fraction of the far limit between 38 and 200 kS/s.
_OTHER_WORK = 1.5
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


def quantity_of(channel: str, unit: str) -> str:
    """After the A100, NVIDIA's `power.draw` is a mean over a second, as is DCGM's power. Empty if it is not named."""
    if unit == "counts":
        return unit
    if "instant" in channel.lower():
        return "instant"
    return "averaged" if re.search(r"power[._ ]draw|power_usage|average", channel, re.IGNORECASE) else ""


class RateCheck:
    """Tells the windows whose rate a reference never saw. Another rate changes the features of the very same work."""

    def __init__(self, reference: Reference, feature_set: FeatureSet) -> None:
        self._is_meter, own_hz = feature_set.front_end.sensor == "meter", feature_set.front_end.rate_hz
        # Beyond this, more samples change nothing: a probe's are filtered away, and a meter's averaged.
        self._top_hz = 4 * own_hz if self._is_meter else own_hz
        self._is_known = bool(reference.rates_hz)
        # The first references did not keep their rate. Most likely it fed their features.
        rates_hz: tuple[float, ...] = reference.rates_hz or (own_hz if self._is_meter else 0.0, np.inf)
        self._low_hz, self._high_hz = rates_hz
        columns, self._levels_w = [each.name for each in reference.signature.columns], np.empty(0)
        self._is_watts = "meter_mean_w" in columns
        if self._is_watts:
            self._levels_w = np.sinh(reference.signature.examples.rows[:, columns.index("meter_mean_w")])
        self._range_w = (float(self._levels_w.min()), float(self._levels_w.max())) if self._is_watts else (0, math.inf)
        # Of a fast meter's excerpts, which are averaged, nothing shows how often the readings changed.
        excerpts = [each.excerpt for each in reference.workloads if each.excerpt_step_s * own_hz < 1.5]
        shares = [float(np.mean(np.diff(each) != 0)) for each in excerpts if len(each) > 1]
        ratio = _HELD_RATIO if own_hz <= 1 else _FAST_HELD_RATIO
        self._least_changes, self._own_hz = ratio * min(shares, default=0.0) * self._is_meter, own_hz

    def doubt(self, window: WindowFeatures, match: Match, other_quantity: str) -> str | None:
        """Why a window's distance decides nothing, if it does not."""
        if other_quantity == "counts":
            return "raw counts cannot be held against watts; give --scale and --offset"
        if match.distance > 1 and self._is_rescaled(window.features.get("meter_mean_w", 0)):
            return _RESCALED
        # An average hides what was enrolled, so its match clears nothing either.
        if other_quantity and (match.distance > 1 or other_quantity == "averaged"):
            detail = f"these readings are {other_quantity} and the enrolled ones were not; log the same column"
            return None if match.excused > 1 and self._is_other_work(window, match) else detail
        is_held = self._is_held(window.changing, window.raw_rate_hz)
        excess = match.excess if self._own_hz <= 1 else match.excused  # at 1 Hz, they could pass for another pace
        if is_held and excess > 1 and not (match.excused > 1 and self._is_other_work(window, match)):
            return _HELD
        rate_hz, is_slower = min(window.raw_rate_hz, self._top_hz), self._is_slower(window.raw_rate_hz)
        if not is_slower and rate_hz <= self._high_hz * _SAME_RATIO:
            return None
        # A slower meter sees less than was enrolled, so even a match clears nothing.
        if match.distance <= 1 and not (is_slower and self._is_meter and self._is_known):
            return None
        if match.excused > 1 and self._is_other_work(window, match):
            return None
        enrolled_hz = self._low_hz if is_slower else self._high_hz
        enrolled = f"was enrolled at {format_rate(enrolled_hz)}" if self._is_known else "does not say its own"
        return (
            f"the samples came at {format_rate(window.raw_rate_hz)} and the reference {enrolled}, so the two cannot "
            "be compared; log at the enrolled rate, or enrol this one"
        )

    def are_beyond_doubt(self, windows: WindowTable, are_matches: Mask, other_quantity: str) -> Mask:
        """Windows of which there is surely no `doubt`."""
        rates_hz, mean_w = (
            windows.raw_rates_hz,
            dict(zip(windows.names, windows.values.T, strict=True)).get("meter_mean_w", 0),
        )
        is_odd = self._is_held(windows.changing, rates_hz) | self._is_rescaled(mean_w) | bool(other_quantity)
        is_odd |= np.minimum(rates_hz, self._top_hz) > self._high_hz * _SAME_RATIO
        return np.asarray((are_matches | ~is_odd) & ~self._is_slower(rates_hz) & (other_quantity in ("", "instant")))

    def _is_slower(self, rate_hz: PerRow) -> PerRow:
        return (rate_hz > 0) & (rate_hz * _SAME_RATIO < min(self._low_hz, self._top_hz))

    def _is_held(self, changing: PerRow, rate_hz: PerRow) -> PerRow:
        """A logger's stall repeats readings too, and shows in the rate."""
        return (changing < self._least_changes) & (changing < self._least_changes * (rate_hz / self._own_hz))

    def _is_rescaled(self, mean_w: PerRow) -> PerRow:
        low_w, high_w = self._range_w
        return (mean_w > 0) & ((mean_w <= low_w / _OTHER_UNIT) | (mean_w >= high_w * _OTHER_UNIT))

    def _is_other_work(self, window: WindowFeatures, match: Match) -> bool:
        if not self._is_meter:
            return match.excused > _OTHER_WORK
        mean_w = window.features.get("meter_mean_w", 0)
        return self._is_watts and bool((np.abs(mean_w - self._levels_w) > _OTHER_LEVEL * self._levels_w).all())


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
        matches, together = self.matcher.match(rows, lockstep), np.zeros(len(rows)) if lockstep is None else lockstep

        def read(numbers: Integers, attention: Attention | None = None) -> list[Reading]:
            found = list(self._excused(matches.part(numbers), together[numbers]))
            is_plain, rest = plain[numbers], numbers[~plain[numbers]]
            sound = [
                m if is_match else None for m, is_match in zip(compress(found, ~is_plain), is_sound[rest], strict=True)
            ]
            others = iter(self._read_each(list(table.part(rest)), sound, attention))
            spans = zip(table.starts_s[numbers].tolist(), table.ends_s[numbers].tolist(), strict=True)
            return [
                self._compared(span, match) if own else next(others)
                for span, match, own in zip(spans, found, is_plain.tolist(), strict=True)
            ]

        if self.model is not None:
            plain = np.zeros(len(rows), bool)
            return Readings.of(read(np.arange(len(rows)), attention))
        fields, starts_s = matches.fields, table.starts_s
        are_matches = np.maximum(fields["distance"], fields["excess"]) <= 1
        plain = (
            is_sound & ~table.given.astype(bool) & self._rates.are_beyond_doubt(table, are_matches, self.other_quantity)
        )
        plain &= np.append(False, (starts_s[:-1] < starts_s[1:]) & (starts_s[1:] <= table.ends_s[:-1]))[: len(rows)]
        agree = (fields["distance"] <= 1) & ~fields["cause"].astype(bool)
        return Readings(read, len(rows), Outline(table, together, matches, plain, agree))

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


def enrolled_rates(windows: Iterable[WindowFeatures]) -> tuple[float, ...]:
    """The range of rates at which the samples of nine in ten windows came. Empty for the rows of a table."""
    rates_hz = [each.raw_rate_hz for each in windows if each.raw_rate_hz]
    return tuple(np.quantile(rates_hz, [0.05, 0.95]).tolist()) if rates_hz else ()
