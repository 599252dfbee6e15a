"""Make a reference of recordings of declared work, and find its weaknesses before anyone relies on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powersig import __version__
from powersig.audit.alarms import Alarm
from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.observation import Observation
from powersig.audit.pace import Pace, hop_of, pace_of
from powersig.audit.reference import Enrolled, Reference
from powersig.audit.sample_rates import enrolled_rates
from powersig.audit.verdict import Reading
from powersig.corpus.dataset import Indices
from powersig.corpus.loading import load_corpus
from powersig.corpus.records import Recording
from powersig.detection.classification import part_for
from powersig.detection.model import Model, Needs
from powersig.detection.signature import Signature
from powersig.detection.signature_fit import (
    Fit,
    Mask,
    Material,
    Spread,
    borrowed_spread,
    fit_pattern,
    group_recordings,
    signature_columns,
)
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, FeatureSet, features_of
from powersig.features.registry import base_name
from powersig.features.survey import SURVEY
from powersig.formats.faults import listing
from powersig.trace import Floats, combine_evidence

_DAY_COLUMNS = ("day", "date")
# Without measurements to borrow from, the recordings' own spread has to carry the limit.
_LEAST_WINDOWS = 6
_ACCEPT = "Leave those recordings out, or pass --accept-training-like if you know what ran; every report will say so"


@dataclass(frozen=True)
class Enroller:
    """`model` screens the windows, and `spread` is what is borrowed. Either may be missing."""

    declaration: Declaration
    feature_set: FeatureSet
    model: Model | None
    spread: Spread | None
    false_alarm_rate: float | None = None
    accept_training_like: bool = False

    @property
    def _pace(self) -> Pace:
        return pace_of(self.feature_set)

    def enrol(self, recordings: Sequence[Recording], name: str) -> Reference:
        """`name` stands for the input in errors."""
        columns = signature_columns(self.feature_set)
        observed = [each for each in recordings if isinstance(each, Observation)]
        usable = [self._usable(recording, columns) for recording in recordings]
        idle = sum(window.noise_only for recording in recordings for window in recording.windows)
        notes = _set_aside(recordings, usable, idle)
        if not any(usable):
            problem = next((w.problem for recording in recordings for w in recording.windows if w.problem), None)
            raise InputError(name, f"has no window of work to enrol ({problem or 'noise alone'})", "Record it again")
        recordings, usable = [r for r, kept in zip(recordings, usable, strict=True) if kept], list(filter(None, usable))
        owners = np.repeat(np.arange(len(usable)), [len(each) for each in usable])
        windows = [window for each in usable for window in each]
        training_like = self._screen(recordings, windows, owners, name)

        material = Material(_rows(windows, columns), owners, _units(recordings)[owners], _overlap(usable))
        spread = self.spread or self._assumed(material, columns, name)
        groups = group_recordings(material, [f"{each.tags.workload} {each.tags.label}" for each in recordings], spread)
        rate = self._pace.false_alarm_rate if self.false_alarm_rate is None else self.false_alarm_rate
        fits, workloads = [], list[Enrolled]()
        for group in (groups == number for number in np.unique(groups)):
            own = [recordings[n] for n in np.unique(owners[group])]
            label = own[0].tags.workload or Path(own[0].source).name + " and others" * (len(own) > 1)
            if any(each.name == label and each.label != own[0].tags.label != "" for each in workloads):
                label += f" ({own[0].tags.label})"  # time is booked by name, so a name has one label
            fits.append(fit_pattern(label, material.part(group), spread, rate))
            workloads.append(self._summary(fits[-1], own, owners[group]))
        signature = Signature(columns, tuple(fit.pattern for fit in fits))
        known, passing = self._known_training(signature)
        reference = Reference(
            labels=self.declaration.labels,
            evidence=combine_evidence(each.evidence for each in recordings),
            needs=Needs.of(self.feature_set),
            device=self.declaration.device,
            probe=self.declaration.probe,
            false_alarm_rate=rate,
            sources=tuple(Path(each.source).name for each in recordings),
            workloads=tuple(workloads),
            idle_windows=idle,
            training_like_accepted=training_like,
            known_training=known,
            known_training_passing=passing,
            notes=(),
            powersig_version=__version__,
            signature=signature,
            fingerprints=tuple(each.fingerprints for each in observed),
            rates_hz=enrolled_rates(windows),
            devices=tuple(dict.fromkeys(each.device for each in observed if each.device)),
        )
        return replace(reference, notes=(*notes, *_weaknesses(reference, is_measured=self.spread is not None)))

    def _usable(self, recording: Recording, columns: tuple[Column, ...]) -> list[WindowFeatures]:
        """Noise has no signature worth keeping, and a window beside it is half noise."""
        noise = np.array([(w.start_s, w.end_s) for w in recording.windows if w.noise_only]).reshape(-1, 2)
        hop_s = 1.01 * hop_of(self.feature_set)
        kept = [
            window
            for window in sorted(recording.windows, key=lambda window: window.start_s)
            if window.problem is None
            and not ((noise[:, 0] < window.end_s + hop_s) & (noise[:, 1] > window.start_s - hop_s)).any()
        ]
        return [window for window, row in zip(kept, _rows(kept, columns), strict=True) if np.isfinite(row).all()]

    def _screen(
        self, recordings: Sequence[Recording], windows: list[WindowFeatures], owners: Indices, name: str
    ) -> int | None:
        """Count the windows that look like undeclared training, and stop at any unless they are accepted."""
        declared = self.declaration.labels
        for each in recordings:
            if each.tags.label not in ("", "training", *declared, *(["non-ai"] if IDLE in declared else [])):
                cause = f"is labelled {each.tags.label}, which is not declared"
                raise InputError(each.source, cause, "Leave it out, or add that label to --declared")
        if "training" in declared:
            return 0
        suspect: Mask = np.array([each.tags.label == "training" for each in recordings])[owners]
        if self.model:
            detector = part_for(self.model, windows).detector
            features = detector.features
            values = np.array([[window.features[feature] for feature in features] for window in windows])
            # The forced choice counts: training that is hidden among serving is often unfamiliar too.
            suspect |= detector.predict(features, values).probabilities.argmax(axis=1) == 0
        if suspect.any() and not self.accept_training_like:
            firsts = np.flatnonzero(suspect)[np.unique(owners[suspect], return_index=True)[1]]
            where = listing((f"{recordings[owners[n]].source[-45:]} from {windows[n].start_s:g} s" for n in firsts), 5)
            raise InputError(name, f"{suspect.sum()} of {len(windows)} windows look like training ({where})", _ACCEPT)
        return int(suspect.sum()) if self.model or suspect.any() else None

    def _assumed(self, material: Material, columns: tuple[Column, ...], name: str) -> Spread:
        """Next to nothing: 0.2% for a meter's levels, and 2% for all else."""
        if material.independent < _LEAST_WINDOWS:
            least_s = _LEAST_WINDOWS * self.feature_set.window_s
            cause = (
                f"is too little to set a limit, as no spread of the {self.feature_set.name} features can be borrowed"
            )
            raise InputError(name, cause, f"Enrol {least_s:g} s or more, best from several recordings")
        is_level = [column.name.endswith(("mean_w", "p10_w", "p50_w", "p90_w")) for column in columns]
        return Spread(np.where(is_level, 0.002, 0.02), 0.0, 0.3, 3)

    def _summary(self, fit: Fit, recordings: list[Recording], owners: Indices) -> Enrolled:
        beyond, labels = fit.held_out > 1, {each.tags.label for each in recordings}
        step_s, excerpt = next((each.excerpt for each in recordings if isinstance(each, Observation)), (0.0, ()))
        return Enrolled(
            name=fit.pattern.name,
            recordings=len(recordings),
            days=len({_day(each) for each in recordings} - {""}),
            windows=len(owners),
            strays=int(fit.strays.sum()),
            borrowed=round(fit.borrowed, 3),
            held_out_mismatches=float(beyond.mean()),
            held_out_violations=sum(_alarms(beyond[owners == each], self._pace) for each in np.unique(owners)),
            label=labels.pop() if len(labels) == 1 and labels <= set(self.declaration.labels) else "",
            excerpt_step_s=step_s,
            excerpt=excerpt,
        )

    def _known_training(self, signature: Signature) -> tuple[int, tuple[str, ...]]:
        """Try the signature on the classifier's own examples of training."""
        if self.model is None or "training" in self.declaration.labels:
            return 0, ()
        detector = self.model.detector
        if not set(signature.columns) <= set(detector.columns):
            return 0, ()
        wanted = [detector.columns.index(column) for column in signature.columns]
        known, passing = set[str](), set[str]()
        for near in (each for each in detector.neighbourhoods if each.label == "training"):
            distances = signature.measure_rows((near.examples * near.scale)[:, wanted])[0]
            known.update(near.workloads)
            passing.update(np.array(near.workloads)[distances <= 1].tolist())
        return len(known), tuple(sorted(passing))


def measured_spread(feature_set: FeatureSet, recordings: Sequence[Recording]) -> Spread | None:
    """The embedded measurements have one set of features. A family that is being enrolled lends nothing to itself."""
    if (base_name(feature_set.name), feature_set.window_s) != (SURVEY.name, SURVEY.window_s):
        return None
    measured = load_corpus(None, None).dataset
    families = [each.tags.family for each in recordings]
    return borrowed_spread(measured, SURVEY, families) or borrowed_spread(measured, SURVEY)


def _rows(windows: Sequence[WindowFeatures], columns: tuple[Column, ...]) -> Floats:
    features = features_of(columns)
    values = np.array([[window.features[name] for name in features] for window in windows])
    return column_values(columns, features, values.reshape(-1, len(features)))


def _day(recording: Recording) -> str:
    return next(filter(None, map(recording.tags.other.get, _DAY_COLUMNS)), "")


def _units(recordings: Sequence[Recording]) -> Indices:
    """Days are held out whole where they are known."""
    keys = [_day(each) or f"recording {number}" for number, each in enumerate(recordings)]
    return np.unique(keys, return_inverse=True)[1]


def _overlap(usable: Sequence[Sequence[WindowFeatures]]) -> float:
    ratios = [(w[0].end_s - w[0].start_s) / max(w[1].start_s - w[0].start_s, 1e-9) for w in usable if len(w) > 1]
    return max(float(np.median(ratios)), 1.0) if ratios else 1.0


def _alarms(marks: Mask, pace: Pace) -> bool:
    alarm = Alarm(pace)
    raised = [run for n, mark in enumerate(marks) for run in alarm.push(Reading(n, n + 1, "agrees"), bool(mark))]
    return bool(raised or list(alarm.finish()))


def _set_aside(recordings: Sequence[Recording], usable: Sequence[Sequence[WindowFeatures]], idle: int) -> list[str]:
    total, notes = sum(len(each.windows) for each in recordings), []
    if idle:
        notes.append(f"{idle} windows of noise alone were set aside: idle time is judged apart, and sets no limit")
    if others := total - idle - sum(map(len, usable)):
        notes.append(f"{others} of {total} windows were set aside as unhealthy, too short or partly idle")
    if lost := [Path(each.source).name for each, kept in zip(recordings, usable, strict=True) if not kept]:
        notes.append(f"nothing was enrolled from {listing(lost, 5)}")
    return notes


def _weaknesses(reference: Reference, *, is_measured: bool) -> list[str]:
    def named(chosen: list[Enrolled]) -> str:
        return listing((each.name for each in chosen), 5)

    notes, workloads = [], reference.workloads
    if reference.training_like_accepted is None:
        notes.append("no classifier suits these features, so the recordings were not screened for training")
    if thin := [each for each in workloads if each.borrowed > 0.5]:
        spread = "the spread between consecutive captures of measured H200 inference" if is_measured else "a guess"
        notes.append(f"there is little of {named(thin)}, so the limit mostly borrows {spread}")
    if undated := [each for each in workloads if each.days < 3]:
        notes.append(
            f"drift is unmeasured for {named(undated)}, and honest work on another day may mismatch. Enrol three days "
            "or more, and name them in a manifest's `day` column"
        )
    if len(workloads) > 1 and (alone := [each for each in workloads if each.recordings == 1]):
        notes.append(f"{named(alone)} is unlike every other recording and was enrolled as a workload of its own")
    if strays := [each for each in workloads if each.strays]:
        notes.append(
            f"{sum(each.strays for each in strays)} windows of {named(strays)} are unlike all its other recordings. "
            "They were left out, so the same behaviour will mismatch; if it is honest, record more of it"
        )
    if passing := reference.known_training_passing:
        notes.append(
            f"the reference is too loose: {len(passing)} of {reference.known_training} known training workloads would "
            f"match it ({listing(passing, 3)})"
        )
    return notes
