"""Make a reference of recordings of declared work, or add them to an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig import __version__
from powersig.audit.alarm_rule import hop_of, is_fast_meter, rule_of
from powersig.audit.contribution import Contribution, rows_of, sample_of
from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.lineage import Parent, only_label
from powersig.audit.loads import join_workloads, load_advice
from powersig.audit.mixing import Mixer, can_mix
from powersig.audit.observation import Observation
from powersig.audit.reference import Enrolled, Reference
from powersig.audit.sample_rates import enrolled_rates
from powersig.audit.screening import screen
from powersig.audit.sequential import FALSE_ALARMS_PER_DAY, SequentialTest
from powersig.audit.trials import outcomes_of
from powersig.audit.weaknesses import recording_advice, set_aside, weaknesses
from powersig.audit.workload_fit import WorkloadFitter
from powersig.corpus.loading import load_corpus
from powersig.corpus.records import Recording
from powersig.detection.model import Model, Needs
from powersig.detection.signature import Signature
from powersig.detection.signature_fit import Prior, borrowed_spread, signature_columns
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, FeatureSet
from powersig.features.registry import base_name
from powersig.features.survey import SURVEY
from powersig.trace import LABELS, combine_evidence

# Without measurements to borrow from, the recordings' own spread has to carry the limit.
_LEAST_WINDOWS = 6
_MOST_ADVICE = 6


@dataclass(frozen=True)
class Enroller:
    """`model` screens the windows, and `prior` is what is borrowed. Either may be missing.

    `training` are recordings of it at the site, for the trials. They are not enrolled.
    """

    declaration: Declaration
    feature_set: FeatureSet
    model: Model | None
    prior: Prior | None
    false_alarm_rate: float | None = None
    accept_training_like: bool = False
    false_alarms_per_day: float | None = None
    training: Sequence[Observation] = ()

    def enrol(self, recordings: Sequence[Recording], name: str, parent: Parent | None = None) -> Reference:
        """`name` stands for the input in errors. With a `parent` there need be no recordings."""
        columns, rule = signature_columns(self.feature_set), rule_of(self.feature_set)
        earlier = parent.reference if parent else None
        usable = [self._usable(recording, columns) for recording in recordings]
        idle = sum(window.noise_only for recording in recordings for window in recording.windows)
        notes = set_aside(recordings, usable, idle)
        if not any(usable) and (recordings or not parent):
            problem = next((w.problem for recording in recordings for w in recording.windows if w.problem), None)
            raise InputError(name, f"has no window of work to enrol ({problem or 'noise alone'})", "Record it again")
        observed = [each for each in recordings if isinstance(each, Observation)]
        recordings, usable = [r for r, kept in zip(recordings, usable, strict=True) if kept], list(filter(None, usable))
        screened = screen(
            recordings, usable, self.declaration.labels, self.model, name, accept=self.accept_training_like
        )
        usable, notes = screened.windows, [*notes, *screened.notes]
        new = [self._labelled(Contribution.of(r, own, columns)) for r, own in zip(recordings, usable, strict=True)]
        known = list(parent.workloads(hop_of(self.feature_set))) if parent else []
        if not known and not new:
            raise InputError("--retire", "would leave no workload", "Keep one, or add recordings of another")
        declared = {*self.declaration.labels, *(parent.labels if parent else ())}
        prior = self.prior or self._assumed([*(part for each in known for part in each.parts), *new], columns, name)
        rate = self.false_alarm_rate or (earlier.false_alarm_rate if earlier else rule.false_alarm_rate)
        mixer = self._mixer(declared)
        workloads = WorkloadFitter(self.feature_set, prior, rate, mixer).grow(known, new)
        signature, gaps = join_workloads(workloads, columns, prior, mixer, self.feature_set.front_end.sensor)
        summaries = tuple(
            replace(each.summary, outcomes=outcomes_of(each.summary, n, signature, self.feature_set))
            for n, each in enumerate(workloads)
        )
        known_training, passing = self._known_training(signature) if "training" not in declared else (0, ())
        reference = Reference(
            labels=tuple(label for label in (*LABELS, IDLE) if label in declared),
            evidence=combine_evidence([*(e.evidence for e in recordings), *([earlier.evidence] if earlier else [])]),
            needs=Needs.of(self.feature_set),
            device=self.declaration.device,
            probe=self.declaration.probe,
            false_alarm_rate=rate,
            sources=tuple(each.origin.source for each in new),
            workloads=summaries,
            idle_windows=idle,
            training_like_accepted=screened.accepted,
            known_training=known_training,
            known_training_passing=passing,
            notes=(),
            powersig_version=__version__,
            signature=signature,
            fingerprints=tuple(each.fingerprints for each in observed),
            rates_hz=enrolled_rates(window for each in usable for window in each),
            devices=tuple(dict.fromkeys(each.device for each in observed if each.device)),
            sequential=self._sequential(summaries, earlier.sequential if earlier else None),
        )
        reference = _inherited(reference, parent) if parent else reference
        notes += weaknesses(reference, gaps, is_measured=self.prior is not None)
        advice = (*list(load_advice(workloads, gaps))[:_MOST_ADVICE], *recording_advice(reference))
        return replace(reference, notes=tuple(notes), advice=advice)

    def _labelled(self, part: Contribution) -> Contribution:
        declared = self.declaration.labels
        return part if part.label in declared else replace(part, label="" if part.label else only_label(declared))

    def _mixer(self, declared: set[str]) -> Mixer | None:
        mixer = (
            Mixer(self.feature_set, self.training) if can_mix(self.feature_set) and "training" not in declared else None
        )
        if self.training and not (mixer and mixer.has_recordings):
            cause = (
                "has no window of work" if mixer else "cannot be used where training is declared, or with this --set"
            )
            raise InputError("--training", cause, "Leave it out, or name a recording of training by the same sensor")
        return mixer

    def _sequential(self, workloads: Sequence[Enrolled], earlier: SequentialTest | None) -> SequentialTest | None:
        """Honest work may give what the rule allows. The level leaks at least twice as fast as it filled held out."""
        rule, scaled = rule_of(self.feature_set), [each for each in workloads if each.usual]
        if not scaled:
            return None
        hours = sum(each.held_out_s for each in scaled) / 3600
        signs = max(1.5 * sum(each.held_out_weight for each in scaled), rule.unseen_signs)
        per_hour = max(rule.signs_per_hour, signs / hours)
        budget = self.false_alarms_per_day or (earlier.false_alarms_per_day if earlier else FALSE_ALARMS_PER_DAY)
        usual = min(each.usual for each in scaled)
        return SequentialTest(budget, round(per_hour, 3), rule.spacing * self.feature_set.window_s, round(usual, 4))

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
        return [window for window, row in zip(kept, rows_of(kept, columns), strict=True) if np.isfinite(row).all()]

    def _assumed(self, parts: Sequence[Contribution], columns: tuple[Column, ...], name: str) -> Prior:
        """Next to nothing for a slow meter: 0.2% for its levels, and 2% for all else.

        A fast meter's windows are steadier than one GPU is like the next, so more is assumed of it. Like GPUs differ
        in their gain by some percent. These are guesses, but for the slow meter's, which real logs were tried on.
        """
        if sample_of(parts, self.feature_set.window_s).independent < _LEAST_WINDOWS:
            least_s = _LEAST_WINDOWS * self.feature_set.window_s
            cause = (
                f"is too little to set a limit, as no spread of the {self.feature_set.name} features can be borrowed"
            )
            raise InputError(name, cause, f"Enrol {least_s:g} s or more, best from several recordings")
        is_level = np.array([each.name.endswith(("mean_w", "p10_w", "p50_w", "p90_w")) for each in columns])
        is_watts = np.array([each.name.endswith("_w") for each in columns])
        if not is_fast_meter(self.feature_set):
            return Prior(np.where(is_level, 0.002, 0.02), 0.0, 0.3, 3, 0.008 * is_watts)
        is_loose = is_watts | [each.name.endswith(("skew", "kurtosis", "decay_s")) for each in columns]
        return Prior(np.select([is_level, is_loose], [0.01, 0.3], 0.1), 0.0, 0.3, 3, 0.02 * is_watts)

    def _known_training(self, signature: Signature) -> tuple[int, tuple[str, ...]]:
        """Try the signature on the classifier's own examples of training."""
        if self.model is None:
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


def measured_spread(feature_set: FeatureSet, recordings: Sequence[Recording]) -> Prior | None:
    """The embedded measurements have one set of features. A family that is being enrolled lends nothing to itself."""
    if (base_name(feature_set.name), feature_set.window_s) != (SURVEY.name, SURVEY.window_s):
        return None
    measured = load_corpus(None, None).dataset
    families = [each.tags.family for each in recordings]
    return borrowed_spread(measured, SURVEY, families) or borrowed_spread(measured, SURVEY)


def _inherited(reference: Reference, parent: Parent) -> Reference:
    """Add what the parent knew of its own recordings. Rates that it did not keep stay unknown."""
    earlier, accepted = parent.reference, (reference.training_like_accepted, parent.reference.training_like_accepted)
    rates_hz = (*earlier.rates_hz, *reference.rates_hz)
    return replace(
        reference,
        device=reference.device or earlier.device,
        probe=reference.probe or earlier.probe,
        sources=(*parent.sources, *reference.sources),
        idle_windows=earlier.idle_windows + reference.idle_windows,
        training_like_accepted=sum(filter(None, accepted)) or (None if None in accepted else 0),
        fingerprints=(*earlier.fingerprints, *reference.fingerprints),
        rates_hz=(min(rates_hz), max(rates_hz)) if earlier.rates_hz else (),
        devices=tuple(dict.fromkeys((*earlier.devices, *reference.devices))),
        history=parent.history(reference.sources),
    )
