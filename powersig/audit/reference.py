"""A reference: the signature of enrolled work, and all that a later report has to say about how it was made."""

from dataclasses import dataclass, field

from powersig.audit.decision.rules import FALSE_ALARMS_PER_DAY
from powersig.audit.decision.signature import Signature
from powersig.audit.replay import Fingerprints
from powersig.detection.model import Needs
from powersig.trace import Evidence, Floats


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
    `windows`, the classifier took `training_like` for training, and `strays` were left out. `training` says what its
    `mixtures` hold, and `evidence` what that rests on.
    """

    source: str
    workload: str
    day: str
    load: dict[str, float]
    run: int
    windows: int
    training_like: int = 0
    strays: int = 0
    mixtures: tuple[Mixture, ...] = ()
    training: str = ""
    evidence: Evidence = "simulated"


@dataclass(frozen=True)
class Enrolled:
    """One workload of a reference.

    Attributes
    ----------
    strays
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
    strays: int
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
    rates_hz, devices
        The range of sample rates that was enrolled, and the devices that the recordings name.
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
