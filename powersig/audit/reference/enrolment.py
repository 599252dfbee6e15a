"""Make a reference of recordings of declared work, or add them to an earlier one. Keep training out of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from powersig import __version__
from powersig.audit.decision.comparability import enrolled_rates, quantity_of
from powersig.audit.decision.rules import FALSE_ALARMS_PER_DAY, hop_of, rules_of
from powersig.audit.decision.scale import signature_columns
from powersig.audit.decision.signature import Examples, Signature
from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.reference.assembly import Contribution, assemble, contributions_of, only_label, rows_of, set_aside
from powersig.audit.reference.contents import KnownTraining, Origin, Reference, Revision
from powersig.audit.reference.controls import known_training
from powersig.audit.reference.mixing import Mixer, can_mix
from powersig.audit.reference.observation import Observation
from powersig.corpus.records import Recording
from powersig.detection.model import WAVEFORM, Model, Needs
from powersig.detection.rules import GateRule
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.features.meter import METER
from powersig.formats.files import listing
from powersig.trace import LABELS, Floats, combine_evidence

LOAD_COLUMNS = ("request_rate_hz", "prompt_tokens", "answer_tokens", "batch", "sequence", "load")
_ONE_JOB = 0.4  # of lockstep, which runs that merely start together stay under
_KEPT_WINDOWS, _FEWEST_KEPT = 200, 8  # with their readings: of all recordings together, and of one
_DAY_COLUMNS = ("day", "date")
# A classifier misjudges about this share of varied, honest serving. The published poisoning took 5% of the windows.
_TOLERATED = 0.01
_TOLERATED_IF_SIMULATED = 0.25  # where no measured evidence agrees
_ACCEPT = "Leave those recordings out, or pass --accept-training-like if you know what ran; every report will say so"


@dataclass(frozen=True)
class Parent:
    """The reference that a new one begins from, the SHA-256 of its file, and the workloads to leave out."""

    reference: Reference
    sha256: str
    retired: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = list(dict.fromkeys(each.name for each in self.reference.workloads))
        if unknown := [name for name in self.retired if name not in names]:
            cause = f"the reference has no workload called {unknown[0]!r}"
            raise InputError("--retire", cause, f"Choose from {listing(names, 20)}")

    @property
    def labels(self) -> tuple[str, ...]:
        """A label goes with the last of its workloads, so that it need no longer be declared."""
        workloads = self.reference.workloads
        kept = {each.label for each in workloads if each.name not in self.retired}
        gone = set() if "" in kept else {each.label for each in workloads} - kept - {IDLE}
        return tuple(label for label in self.reference.labels if label not in gone)

    def extended(self, new: Reference) -> Reference:
        """Add what the parent knew of its own recordings. Rates that it did not keep stay unknown."""
        earlier = self.reference
        own = [(each.name, origin.source) for each in earlier.workloads for origin in each.origins]
        gone = {source for _, source in own} - {source for name, source in own if name not in self.retired}
        accepted, rates_hz = (
            (new.training_like_accepted, earlier.training_like_accepted),
            earlier.rates_hz + new.rates_hz,
        )
        tried = (f"{each.name} as known training" for each in new.site_training)
        return replace(
            new,
            evidence=combine_evidence([earlier.evidence, *[new.evidence] * bool(new.sources)]),
            device=new.device or earlier.device,
            probe=new.probe or earlier.probe,
            sources=(*(each for each in earlier.sources if each not in gone), *new.sources),
            idle_windows=earlier.idle_windows + new.idle_windows,
            training_like_accepted=sum(filter(None, accepted)) or (None if None in accepted else 0),
            signature=replace(new.signature, units=earlier.signature.units),
            fingerprints=(*earlier.fingerprints, *new.fingerprints),
            rates_hz=(min(rates_hz), max(rates_hz)) if earlier.rates_hz else (),
            devices=tuple(dict.fromkeys((*earlier.devices, *new.devices))),
            quantities=tuple(sorted({*(earlier.quantities or [""]), *new.quantities})),
            site_training=(*earlier.site_training, *new.site_training),
            history=(*earlier.history, Revision(self.sha256, (*new.sources, *tried), self.retired, __version__)),
        )


@dataclass(frozen=True)
class Enroller:
    """`model` screens the windows, if there is one. `training` are recordings of it at the site, not to be enrolled."""

    declaration: Declaration
    feature_set: FeatureSet
    model: Model | None
    false_alarm_rate: float | None = None
    accept_training_like: bool = False
    false_alarms_per_day: float | None = None
    training: Sequence[Observation] = ()

    def enrol(self, recordings: Sequence[Recording], name: str, parent: Parent | None = None) -> Reference:
        """`name` stands for the input in errors. With a `parent` there need be no recordings."""
        usable, earlier = [self._usable(each) for each in recordings], parent.reference if parent else None
        idle = sum(window.noise_only for recording in recordings for window in recording.windows)
        notes = set_aside(recordings, usable, idle)
        if not any(usable) and (recordings or not parent):
            problem = next((w.problem for recording in recordings for w in recording.windows if w.problem), None)
            raise InputError(name, f"has no window of work to enrol ({problem or 'noise alone'})", "Record it again")
        observed = [each for each in recordings if isinstance(each, Observation)]
        recordings, usable = [r for r, kept in zip(recordings, usable, strict=True) if kept], list(filter(None, usable))
        labels = self.declaration.labels
        screened = screen(recordings, usable, labels, self.model, name, accept=self.accept_training_like)
        known = (
            [each for each in contributions_of(parent.reference) if each.name not in parent.retired] if parent else []
        )
        first_run = max((each.origin.run + 1 for each in known), default=0)
        new = self._contributions(recordings, screened.windows, screened.training_like, first_run)
        if not known and not new:
            raise InputError("--retire", "would leave no workload", "Keep one, or add recordings of another")
        declared, columns = {*labels, *(parent.labels if parent else ())}, signature_columns(self.feature_set)
        nothing = Examples(np.empty((0, len(columns))), np.empty(0), np.empty(0), np.empty(0, int), np.empty(0, int))
        draft = Reference(
            labels=tuple(label for label in (*LABELS, IDLE) if label in declared),
            evidence=combine_evidence(each.evidence for each in recordings),
            needs=Needs.of(self.feature_set),
            device=self.declaration.device,
            probe=self.declaration.probe,
            false_alarm_rate=self.false_alarm_rate or (earlier or rules_of(self.feature_set)).false_alarm_rate,
            sources=tuple(each.origin.source for each in new),
            workloads=(),
            idle_windows=idle,
            training_like_accepted=screened.accepted,
            known_training=0,
            known_training_passing=(),
            notes=(*notes, *screened.notes),
            powersig_version=__version__,
            signature=Signature(columns, nothing, ()),
            fingerprints=tuple(each.fingerprints for each in observed),
            rates_hz=enrolled_rates(window for each in screened.windows for window in each),
            devices=tuple(dict.fromkeys(each.device for each in observed if each.device)),
            false_alarms_per_day=self.false_alarms_per_day
            or (earlier.false_alarms_per_day if earlier else FALSE_ALARMS_PER_DAY),
            site_training=self._site_training(),
            quantities=tuple(sorted({quantity_of(each.channel, each.unit) for each in observed})),
        )
        draft = parent.extended(draft) if parent else draft
        mixer = Mixer(self.feature_set, self.training) if can_mix(self.feature_set, self.training) else None
        is_watts = self.feature_set.front_end.sensor == "probe" or all(each.unit in ("W", "") for each in observed)
        others = known_training(draft, self.feature_set, self.model)
        return assemble(draft, [*known, *new], self.feature_set, others, mixer, has_units=is_watts or bool(parent))

    def _contributions(
        self,
        recordings: Sequence[Recording],
        usable: Sequence[Sequence[WindowFeatures]],
        training_like: Sequence[int],
        first_run: int,
    ) -> list[Contribution]:
        runs, declared, made = dict[object, int](), self.declaration.labels, []
        for recording, windows, suspect in zip(recordings, usable, training_like, strict=True):
            tags, load, seen = (
                recording.tags,
                dict[str, float](),
                recording if isinstance(recording, Observation) else None,
            )
            for column in LOAD_COLUMNS:
                with suppress(KeyError, ValueError):
                    load |= {column: value} if 0 < (value := float(tags.other[column])) < math.inf else {}
            lockstep = _lockstep(recording, windows)
            is_shared = seen and np.median(lockstep) > _ONE_JOB
            run = runs.setdefault(seen.file if seen and is_shared else object(), first_run + len(runs))
            day = next(filter(None, map(tags.other.get, _DAY_COLUMNS)), "")
            origin = Origin(Path(recording.source).name, tags.workload, day, load, run, len(windows), suspect)
            label = tags.label if tags.label in declared else "" if tags.label else only_label(declared)
            arrays = self._rows(windows), lockstep, np.array([each.start_s for each in windows])
            if seen:
                origin = replace(origin, dates=seen.dates, readings=self._readings(seen, windows, len(recordings)))
            part = Contribution(origin, label, tags.workload, *arrays, tuple(windows))
            made.append(replace(part, series=seen.series, excerpt=seen.excerpt) if seen else part)
        return made

    def _readings(self, seen: Observation, windows: Sequence[WindowFeatures], among: int) -> Floats | None:
        """Those of an even sample of a slow meter's windows, which do not overlap."""
        if self.feature_set.compute != METER.compute or self.feature_set.window_s % 1:
            return None
        step = max(rules_of(METER).hops, len(windows) // max(_KEPT_WINDOWS // among, _FEWEST_KEPT))
        taken = (seen.series.take(each.start_s, round(self.feature_set.window_s)) for each in windows[::step])
        found = [each.round(2) for each in taken if each is not None]
        return np.array(found) if found else None

    def _site_training(self) -> tuple[KnownTraining, ...]:
        """The GPUs of one file are one job, and so one example."""
        by_file = defaultdict[int, list[Observation]](list)
        for each in self.training:
            by_file[each.file].append(each)
        found = []
        for own in by_file.values():
            usable = [self._usable(each) for each in own]
            if not any(usable):
                mend = "Name a recording of training by the same sensor"
                raise InputError(own[0].source, "is given as --training, and has no window of work", mend)
            rows = self._rows([window for windows in usable for window in windows])
            lockstep = np.concatenate([_lockstep(*pair) for pair in zip(own, usable, strict=True)])
            found.append(KnownTraining(Path(own[0].source).name, own[0].evidence, rows, lockstep))
        return tuple(found)

    def _rows(self, windows: Sequence[WindowFeatures]) -> Floats:
        return rows_of(windows, signature_columns(self.feature_set))

    def _usable(self, recording: Recording) -> list[WindowFeatures]:
        """Noise has no signature worth keeping, and a window beside it is half noise."""
        noise = np.array([(w.start_s, w.end_s) for w in recording.windows if w.noise_only]).reshape(-1, 2)
        hop_s = 1.01 * hop_of(self.feature_set)
        kept = [
            window
            for window in sorted(recording.windows, key=lambda window: window.start_s)
            if window.problem is None
            and not ((noise[:, 0] < window.end_s + hop_s) & (noise[:, 1] > window.start_s - hop_s)).any()
        ]
        return [window for window, row in zip(kept, self._rows(kept), strict=True) if np.isfinite(row).all()]


def _lockstep(recording: Recording, windows: Sequence[WindowFeatures]) -> Floats:
    known = recording.lockstep if isinstance(recording, Observation) else {}
    return np.array([known.get(each.start_s, 0.0) for each in windows]).round(2)


@dataclass(frozen=True)
class Screened:
    """The `windows` to enrol of each recording. `accepted` of them look like undeclared training; None if nothing could
    tell. `training_like` counts, for each recording, those that the classifier takes for training."""

    windows: list[list[WindowFeatures]]
    accepted: int | None
    training_like: list[int]
    notes: tuple[str, ...] = ()


def screen(
    recordings: Sequence[Recording],
    usable: list[list[WindowFeatures]],
    declared: Sequence[str],
    model: Model | None,
    name: str,
    *,
    accept: bool,
) -> Screened:
    """Stop at windows that look like undeclared training, unless they are accepted or are few enough to leave out.

    Whatever is enrolled will pass every later audit.
    """
    for each in recordings:
        if each.tags.label not in ("", "training", *declared, *(["non-ai"] if IDLE in declared else [])):
            cause = f"is labelled {each.tags.label}, which is not declared"
            raise InputError(each.source, cause, "Leave it out, or add that label to --declared")
    windows = list(chain(*usable))
    if not windows:
        return Screened(usable, 0, [])
    owners = np.repeat(np.arange(len(usable)), [len(each) for each in usable])
    suspect = labelled = np.array([each.tags.label == "training" for each in recordings])[owners]
    is_simulated = is_disguised = np.zeros(len(windows), bool)
    if model:
        said = model.predict_windows(windows)
        # The forced choice counts: training that is hidden among serving is often unfamiliar too.
        suspect = labelled | (said.probabilities.argmax(axis=1) == LABELS.index("training"))
        gates = (each for each in model.part_for().detector.rules if isinstance(each, GateRule))
        disguises = [each.doubt for each in gates if each.label == "training"]
        is_disguised = np.array([doubt in disguises for doubt in said.doubts])
        is_simulated = (
            (said.parts == WAVEFORM) | ((said.parts != "") & ~said.familiar) | (model.evidence == "simulated")
        )
    counts = np.bincount(owners[suspect], minlength=len(usable)).tolist()
    if "training" in declared:
        return Screened(usable, 0, counts)
    suspect = suspect | is_disguised
    if accept or not suspect.any():
        return Screened(usable, int(suspect.sum()) if model or suspect.any() else None, counts)
    firsts = np.flatnonzero(suspect)[np.unique(owners[suspect], return_index=True)[1]]
    where = listing((f"{recordings[owners[n]].source[-45:]} from {windows[n].start_s:g} s" for n in firsts), 5)
    found = f"{suspect.sum()} of {len(windows)} windows look like training ({where})"
    kept = [list(each) for each in usable]
    are_few = suspect.mean() <= _TOLERATED_IF_SIMULATED and np.mean(suspect & ~is_simulated) <= _TOLERATED
    for number in np.flatnonzero(suspect) if are_few else ():
        odd, own = windows[number], kept[owners[number]]
        own[:] = [each for each in own if each.end_s <= odd.start_s or each.start_s >= odd.end_s]
    if not are_few or labelled.any() or not all(kept):
        raise InputError(name, found, _ACCEPT)
    return Screened(kept, 0, [0] * len(kept), (f"{found}. They were left out, with those that overlap them",))
