"""A reference: the signature of enrolled work, and all that a later report has to say about how it was made."""

from dataclasses import dataclass, field

from powersig.audit.replay import Fingerprints
from powersig.audit.sequential import SequentialTest
from powersig.detection.codec import SINCE_VERSION_2
from powersig.detection.model import Needs
from powersig.detection.signature import Signature
from powersig.trace import Evidence, Floats


@dataclass(frozen=True)
class Outcome:
    """Of some `trials` with `seconds` of known training in honest work, how many raised the quick alarm.

    `weight` is the mean of what they gave the sequential test, and `deviation` its standard deviation.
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
class Origin:
    """What is kept of a recording, so that a reference can grow without it. `starts_s` are those of its examples.

    `workload`, `day` and `load` are the manifest's. `training` says what was mixed in, and on what `evidence` it rests.
    """

    source: str
    workload: str
    day: str
    load: dict[str, float]
    starts_s: Floats
    mixtures: tuple[Mixture, ...] = ()
    training: str = ""
    evidence: Evidence = "simulated"


@dataclass(frozen=True)
class Enrolled:
    """One workload of a reference. `strays` are windows that no other recording came near, which were left out.

    `borrowed` is the share of its limit that rests on an assumed spread. `held_out_mismatches` is the share of its
    windows that lay beyond the limit when their recording was held out, strays included, and `held_out_violations`
    counts the recordings that `verify` would then have accused. `label` is the manifest's, if it gave one. `excerpt` is
    a typical stretch for a report to draw, in watts or as a probe's loudness, with a value every `excerpt_step_s`.
    In `held_out_s` its signs but for the heaviest had `held_out_weight`, and `usual` is the lower quartile of its
    rarity. `outcomes` are those of the trials with known training. The `origins` are in the order of its examples.
    """

    name: str
    recordings: int
    days: int
    windows: int
    strays: int
    borrowed: float
    held_out_mismatches: float
    held_out_violations: int
    label: str = field(default="", metadata=SINCE_VERSION_2)
    excerpt_step_s: float = field(default=0.0, repr=False, metadata=SINCE_VERSION_2)
    excerpt: tuple[float, ...] = field(default=(), repr=False, metadata=SINCE_VERSION_2)
    held_out_s: float = field(default=0.0, metadata=SINCE_VERSION_2)
    held_out_weight: float = field(default=0.0, metadata=SINCE_VERSION_2)
    usual: float = field(default=0.0, repr=False, metadata=SINCE_VERSION_2)
    outcomes: tuple[Outcome, ...] = field(default=(), metadata=SINCE_VERSION_2)
    origins: tuple[Origin, ...] = field(default=(), repr=False, metadata=SINCE_VERSION_2)


@dataclass(frozen=True)
class Revision:
    """One step in a reference's history: the SHA-256 of the file that it began from, and what it changed."""

    parent: str
    added: tuple[str, ...]
    retired: tuple[str, ...]
    powersig_version: str


@dataclass(frozen=True)
class Reference:
    """`false_alarm_rate` is the share of honest windows that the limits were set to reject.

    `training_like_accepted` counts the windows that looked like training and were enrolled on the auditor's word. It
    is None where no classifier could screen them. Of the `known_training` workloads that the classifier has examples
    of, `known_training_passing` would match this reference. `notes` are the weaknesses found at enrolment, and `advice`
    says what to record next. `rates_hz` is the range of sample rates that was enrolled, and `devices` are those that
    the recordings name. The `history` runs from the first reference to this one's parent.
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
    rates_hz: tuple[float, ...] = field(default=(), metadata=SINCE_VERSION_2)
    devices: tuple[str, ...] = field(default=(), metadata=SINCE_VERSION_2)
    sequential: SequentialTest | None = field(default=None, metadata=SINCE_VERSION_2)
    advice: tuple[str, ...] = field(default=(), metadata=SINCE_VERSION_2)
    history: tuple[Revision, ...] = field(default=(), metadata=SINCE_VERSION_2)
