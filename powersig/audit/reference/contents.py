"""A reference, and its file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from powersig.audit.decision.rules import FALSE_ALARMS_PER_DAY
from powersig.audit.decision.scale import scale_of
from powersig.audit.decision.signature import Signature
from powersig.audit.declaration import IDLE
from powersig.audit.node.copies import BLOCK
from powersig.audit.node.replay import Fingerprints
from powersig.detection.model import Needs
from powersig.detection.model_file import decode, encode
from powersig.dsp.front_end import FrontEnd
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats.document import DocumentKind
from powersig.formats.migrations import migrate_reference
from powersig.trace import LABELS, Evidence, Floats

REFERENCE_FILE = DocumentKind("reference", 3, "enroll")
_MAX_COLUMNS = 1000
# Reports name a reference by the hash of its file, so one that was migrated is still saved as it came.
_AS_STORED: "WeakKeyDictionary[Reference, bytes]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Outcome:
    """Of some `trials` with `seconds` of known training in honest work, how many raised the quick alarm.

    `weight` is the mean of what they added to the slow sum, and `deviation` its standard deviation.
    """

    seconds: float
    trials: int
    alarms: int
    weight: float
    deviation: float


@dataclass(frozen=True)
class Mixture:
    """The windows of one trial: `seconds` of known training in the honest work that began at `start_s`."""

    seconds: float
    start_s: float
    rows: Floats


@dataclass(frozen=True)
class KnownTraining:
    """The windows of a recording of training, as rows of the signature's columns, and their lockstep."""

    name: str
    evidence: Evidence
    rows: Floats
    lockstep: Floats


@dataclass(frozen=True)
class Origin:
    """What is kept of a recording beside its examples, so that a reference can grow without it.

    `workload`, `day` and `load` are the manifest's. GPUs that were in lockstep share the number of their `run`. Of its
    `windows`, the classifier took `training_like` for training, and `outliers` were left out. `training` says what its
    `mixtures` hold, and `evidence` what that rests on. `dates` are those of its own stamps. A slow meter's
    `readings` are some of its windows, from which honest variants are made.
    """

    source: str
    workload: str
    day: str
    load: dict[str, float]
    run: int
    windows: int
    training_like: int = 0
    outliers: int = 0
    mixtures: tuple[Mixture, ...] = ()
    training: str = ""
    evidence: Evidence = "simulated"
    dates: tuple[str, ...] = ()
    readings: Floats | None = None


@dataclass(frozen=True)
class Enrolled:
    """One workload of a reference.

    Attributes
    ----------
    outliers
        Windows that no other recording came near, which were left out.
    held_out_mismatches, held_out_violations
        With each run held out in turn: the share of its windows that were not cleared, and how many of its runs
        `verify` would have accused.
    passes_for_training
        The share of it that known training cannot be told from. That share clears nothing.
    may_look_like_training
        Whether it is training, or the classifier took a good part of it for that.
    excerpt
        A typical stretch for a report to draw, in watts or as a probe's loudness, with a value every `excerpt_step_s`.
    outcomes
        Those of the trials with known training.
    """

    name: str
    label: str
    recordings: int
    days: int
    windows: int
    outliers: int
    held_out_mismatches: float = 0.0
    held_out_violations: int = 0
    passes_for_training: float = 0.0
    may_look_like_training: bool = False
    outcomes: tuple[Outcome, ...] = ()
    excerpt_step_s: float = field(default=0.0, repr=False)
    excerpt: tuple[float, ...] = field(default=(), repr=False)
    origins: tuple[Origin, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Revision:
    """One step in a reference's history: the SHA-256 of the file that it began from, and what it changed."""

    parent: str
    added: tuple[str, ...]
    retired: tuple[str, ...]
    powersig_version: str


@dataclass(frozen=True, eq=False)
class Reference:
    """Work that was recorded while it was known to be honest, for `verify` and `monitor` to compare with.

    Attributes
    ----------
    false_alarm_rate, false_alarms_per_day
        The settings of `enroll`, which move the limits. They are aims, and no measured rates.
    training_like_accepted
        How many windows looked like training and were enrolled on the auditor's word. None where no classifier could
        screen them.
    known_training, known_training_passing
        How many examples of training were tried on the reference, and the names of those that matched it. They rest on
        `known_training_evidence`. Those that were recorded at the site are kept in `site_training`.
    notes, advice
        The weaknesses that were found at enrolment, and what to record next.
    rates_hz, devices, quantities
        The range of sample rates that was enrolled, the devices that the recordings name, and whether their readings
        are `instant` or `averaged`, where their columns say so.
    history
        The steps from the first reference to this one's parent.
    """

    labels: tuple[str, ...]
    evidence: Evidence
    needs: Needs
    device: str | None
    probe: str | None
    false_alarm_rate: float
    sources: tuple[str, ...]
    workloads: tuple[Enrolled, ...]
    idle_windows: int
    training_like_accepted: int | None
    known_training: int
    known_training_passing: tuple[str, ...]
    notes: tuple[str, ...]
    powersig_version: str
    signature: Signature = field(repr=False)
    fingerprints: tuple[Fingerprints, ...] = field(repr=False)
    rates_hz: tuple[float, ...] = ()
    devices: tuple[str, ...] = ()
    false_alarms_per_day: float = FALSE_ALARMS_PER_DAY
    known_training_evidence: Evidence = "simulated"
    site_training: tuple[KnownTraining, ...] = field(default=(), repr=False)
    advice: tuple[str, ...] = ()
    history: tuple[Revision, ...] = ()
    quantities: tuple[str, ...] = ()


def reference_bytes(reference: Reference) -> bytes:
    """The content of a reference's file."""
    return _AS_STORED.get(reference) or REFERENCE_FILE.encode(encode(reference))


def save_reference(reference: Reference, path: str | os.PathLike[str]) -> None:
    """Write a reference atomically.

    Parameters
    ----------
    reference : Reference
        As `enroll` or `load_reference` gave it.
    path : path
        The JSON file to write.

    Examples
    --------
    >>> honest = powersig.simulate("prefill", seconds=6, rate_hz=50_000).trace
    >>> powersig.save_reference(powersig.enroll(honest, declared="inference").reference, "honest.json")
    """
    REFERENCE_FILE.save(path, reference_bytes(reference))


def load_reference(path: str | os.PathLike[str]) -> Reference:
    """Read a reference, and check that it is whole. One of an earlier release is fitted again by today's rules.

    Parameters
    ----------
    path : path
        A file that `enroll` or `save_reference` wrote.

    Returns
    -------
    Reference

    Examples
    --------
    >>> honest = powersig.simulate("prefill", seconds=6, rate_hz=50_000).trace
    >>> _ = powersig.enroll(honest, declared="inference", out="prefill.json")
    >>> powersig.load_reference("prefill.json").labels
    ('inference',)
    """
    with REFERENCE_FILE.opened(path) as body:
        is_earlier = "examples" not in body["signature"]
        reference: Reference = decode(Reference, migrate_reference(body) if is_earlier else body)
        if not _is_sound(reference) or not (is_earlier or _is_fitted(reference)):
            raise ValueError("its parts do not fit together")
        if is_earlier:
            _AS_STORED[reference := _fitted_again(reference)] = Path(path).read_bytes()
    return reference


def _fitted_again(reference: Reference) -> Reference:
    # Fitting is slow to import, and few references need it.
    from powersig.audit.reference.assembly import assemble, contributions_of
    from powersig.audit.reference.controls import known_training
    from powersig.detection.model_file import load_model

    needs, signature = reference.needs, reference.signature
    try:
        feature_set = needs.resolve(None, signature.features, "the reference")
    except InputError:  # a user's own set, of which a fit needs no more than this
        front_end, features = FrontEnd(needs.sensor, 1.0), signature.features
        feature_set = FeatureSet(
            needs.feature_set, 1, front_end, needs.window_s, features, lambda _: {}, signature.columns
        )
    others = known_training(reference, feature_set, load_model(None) if needs.sensor == "probe" else None)
    return assemble(replace(reference, workloads=()), list(contributions_of(reference)), feature_set, others)


def _is_sound(reference: Reference) -> bool:
    signature, workloads = reference.signature, reference.workloads
    examples, width = signature.examples, len(signature.columns)
    origins = [origin for each in workloads for origin in each.origins]
    tables = [examples.rows, *(e.rows for e in reference.site_training), *(e.rows for o in origins for e in o.mixtures)]
    return (
        0 < width <= _MAX_COLUMNS
        and all(0 < len(each.times) + len(each.over) <= 100 for each in signature.columns)
        and len(reference.rates_hz) in (0, 2)
        and all(1e-9 <= each <= 0.25 for each in (reference.false_alarm_rate, reference.false_alarms_per_day))
        and all(each.label in ("", IDLE, *LABELS) and _are_sound(each.outcomes) for each in workloads)
        and all(each.shape[1:] == (width,) for each in (*tables, signature.lookalikes) if each is not None)
        and all(each.readings is None or each.readings.shape[1:] == (reference.needs.window_s,) for each in origins)
        and all(each.lockstep.shape == (len(each.rows),) for each in reference.site_training)
        and examples.lockstep.shape == (len(examples.rows),)
        and examples.starts_s.shape == examples.recording.shape == examples.workload.shape == examples.lockstep.shape
        and np.array_equal(np.unique(examples.recording), np.arange(len(origins)))
        and np.array_equal(np.unique(examples.workload), np.arange(len(workloads)))
        and (signature.units is None or (signature.units.shape == (width,) and signature.units.min() > 0))
        and all(each.blocks is None or each.blocks.shape[1:] == (BLOCK,) for each in reference.fingerprints)
        and all(each.hashes.ndim == 1 and each.hashes.shape == each.positions.shape for each in reference.fingerprints)
    )


def _is_fitted(reference: Reference) -> bool:
    signature, count = reference.signature, len(reference.signature.examples.rows)
    if not signature.patterns or not (scale := scale_of(signature.columns, signature.examples.rows, signature.units)):
        return False
    return all(
        each.members.ndim == 1
        and 0 <= each.members.min() <= each.members.max() < count
        and (each.whitening is None or (each.whitening.ndim == 2 and len(each.whitening) == len(scale.names)))
        and (each.typical is None or each.typical.shape == each.members.shape)
        and (each.directions is None or each.directions.shape[1:] == (len(scale.names),))
        for each in signature.patterns
    )


def _are_sound(outcomes: tuple[Outcome, ...]) -> bool:
    counted = all(0 <= each.alarms <= each.trials > 0 and each.deviation >= 0 for each in outcomes)
    return counted and len(outcomes) != 1 and all(each.seconds > 0.001 for each in outcomes[1:])
