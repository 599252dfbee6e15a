"""A reference: the signature of enrolled work, and all that a later report has to say about how it was made."""

from dataclasses import dataclass, field

from powersig.audit.replay import Fingerprints
from powersig.detection.codec import SINCE_VERSION_2
from powersig.detection.model import Needs
from powersig.detection.signature import Signature
from powersig.trace import Evidence


@dataclass(frozen=True)
class Enrolled:
    """One workload of a reference. `strays` are windows that no other recording came near, which were left out.

    `borrowed` is the share of its limit that rests on an assumed spread. `held_out_mismatches` is the share of its
    windows that lay beyond the limit when their recording was held out, strays included, and `held_out_violations`
    counts the recordings that `verify` would then have accused. `label` is the manifest's, if it gave one. `excerpt` is
    a typical stretch for a report to draw, in watts or as a probe's loudness, with a value every `excerpt_step_s`.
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


@dataclass(frozen=True)
class Reference:
    """`false_alarm_rate` is the share of honest windows that the limits were set to reject.

    `training_like_accepted` counts the windows that looked like training and were enrolled on the auditor's word. It
    is None where no classifier could screen them. Of the `known_training` workloads that the classifier has examples
    of, `known_training_passing` would match this reference. `notes` are the weaknesses found at enrolment.
    `rates_hz` is the range of sample rates that was enrolled, and `devices` are those that the recordings name.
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
