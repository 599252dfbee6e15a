"""What an audit concludes, from one window up to a whole input. docs/verify.md lists the kinds of finding."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from powersig.audit.series import Series
from powersig.audit.spans import Span
from powersig.errors import InputError
from powersig.interop import frame_of
from powersig.trace import Evidence, Floats, Sensor

if TYPE_CHECKING:
    from pandas import DataFrame

Verdict = Literal["consistent", "inconclusive", "violation"]
EXIT_CODES: dict[Verdict, int] = {"consistent": 0, "violation": 1, "inconclusive": 3}
_BEST_FIRST: tuple[Verdict, ...] = ("consistent", "inconclusive", "violation")
_ACCUSING = ("reference-mismatch", "training-evidence", "undeclared-work")
DOUBTS = ("weak-match", "brief-mismatch")
_UNJUDGED = (
    *("unenrolled-work", "replay", "idle-or-detached", "unfamiliar", "ambiguous", "other-rate"),
    *("gaps", "too-short", "too-slow", "wrong-sensor", "clipped", "flat", "non-finite", "mains-hum", "unreadable"),
    *("cut-short", "lost-samples", "conflicting-logs", "misdated", "device-missing", "period-not-covered"),
    *("sensor-silent", "sensor-failed", "stopped-early", "unobserved", "no-reference", "over-ceiling"),
)
KINDS: dict[str, tuple[Verdict, ...]] = {
    **dict.fromkeys(_ACCUSING, ("violation",)),
    **dict.fromkeys(_UNJUDGED, ("inconclusive",)),
    **dict.fromkeys((*DOUBTS, "unknown-zone", "undated"), ("inconclusive", "consistent")),
    "training-evidence": ("violation", "consistent"),
    "over-budget": ("violation", "inconclusive"),
}
"""The kinds of finding that can change a verdict, with the weights that each can have."""


def severity(verdict: Verdict) -> int:
    """The higher, the worse."""
    return _BEST_FIRST.index(verdict)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict that decides among several."""
    return max(verdicts, key=severity, default="consistent")


@dataclass(frozen=True)
class Finding:
    """One reason for a verdict. `verdict` is what it alone leads to: a finding that only advises says `consistent`.

    The times count from the first sample of `source`, and are None where the finding is about all of it. With no
    source, they are in the audit's time. `start` and `end` are their dates, where the input has any. `device` is None
    where the finding is about no one device, and empty where the input does not name it. `difference` says in watts or
    plain words how the work differed from the enrolled. One that `is_summed` accuses only together with its like.
    One that `is_outside` the declared period has no weight. The window that `difference` is of begins at `typical_s`.
    """

    kind: str
    verdict: Verdict
    detail: str
    source: str = ""
    start_s: float | None = None
    end_s: float | None = None
    device: str | None = None
    start: str | None = None
    end: str | None = None
    left_out: tuple[str, ...] = field(default=(), repr=False)
    difference: str = ""
    is_summed: bool = False
    is_outside: bool = field(default=False, repr=False)
    typical_s: float | None = field(default=None, repr=False, compare=False)

    @property
    def is_about_work(self) -> bool:
        """Whether it says that other work ran or may have, rather than that some time could not be judged."""
        return self.kind in DOUBTS or (self.verdict != "consistent" and self.kind in (*_ACCUSING, "unenrolled-work"))


class Weights(NamedTuple):
    """What a window adds to the sum of `doubt`, and to the quick sum of `mismatch`. One that `is_strong` counts in the
    slow sum too. One that `is_plain` to see is not cleared even alone."""

    doubt: float = 0.0
    mismatch: float = 0.0
    is_strong: bool = False
    is_plain: bool = False


@dataclass(frozen=True)
class Reading:
    """What one window shows, before its neighbours are heard.

    `state` is `agrees`, `disagrees` or `unjudged`; for the last two, `kind` and `detail` say why. `label` is the
    classifier's or `inconclusive`, and `training` its probability of training. `distance` is to the reference,
    where 1 is the near limit. `nearest` names the likeliest enrolled workload. Each is None where it was not computed.
    `features`, their `row` of the signature's columns and its `point` on the scale are kept only to explain the window.
    A meter's window `is_idle` at an enrolled idle level. `rival` is the label of other work that it matches too.
    A probe's `loudness` is 0 where it is not known.
    """

    start_s: float
    end_s: float
    state: Literal["agrees", "disagrees", "unjudged"]
    kind: str = ""
    detail: str = ""
    label: str | None = None
    training: float | None = None
    distance: float | None = None
    nearest: str | None = None
    features: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)
    weights: Weights = field(default=Weights(), repr=False, compare=False)
    is_idle: bool = field(default=False, repr=False)
    rival: str = field(default="", repr=False)
    row: Floats | None = field(default=None, repr=False, compare=False)
    point: Floats | None = field(default=None, repr=False, compare=False)
    loudness: float = field(default=0.0, repr=False, compare=False)

    @property
    def score(self) -> float:
        """How far the window is from what was declared: its distance, or failing that its probability of training."""
        return self.distance or self.training or 0.0


@dataclass(frozen=True)
class Change:
    """A finding as it opens, while it still goes on, or as it closes, in its final form."""

    finding: Finding
    is_closed: bool


@dataclass(frozen=True)
class TimeAccount:
    """Where the time went. `read_s` runs from the first sample to the last: `used_s` plus all of `dropped_s`."""

    read_s: float
    used_s: float
    dropped_s: Mapping[str, float]

    def scaled(self, share: float) -> "TimeAccount":
        dropped_s = {kind: time_s * share for kind, time_s in self.dropped_s.items() if share}
        return TimeAccount(self.read_s * share, self.used_s * share, dropped_s)

    @classmethod
    def total(cls, accounts: Iterable["TimeAccount"]) -> "TimeAccount":
        read_s, used_s, dropped_s = 0.0, 0.0, defaultdict[str, float](float)
        for each in accounts:
            read_s, used_s = read_s + each.read_s, used_s + each.used_s
            for kind, time_s in each.dropped_s.items():
                dropped_s[kind] += time_s
        return cls(read_s, used_s, dict(dropped_s))


@dataclass(frozen=True)
class ErrorRate:
    """How often the test in force errs on workloads that it has not seen: `errors` of `workloads`.

    `upper` bounds the share at 95% confidence. It is None where there was nothing to count.
    """

    what: str
    errors: float
    workloads: int
    upper: float | None
    evidence: Evidence
    method: str


@dataclass(frozen=True)
class Excerpt:
    """Part of a `Series`, for a picture. NaN marks time without samples."""

    start_s: float
    step_s: float
    values: tuple[float, ...]


@dataclass(frozen=True)
class Metered:
    """What a ceiling needs of a row: the `names` of GPUs in its source, and the spacing of its readings.

    `highest_w` lasted for two of them. `spared` holds some times, each with the seconds at the peak rate that the
    readings up to it rule out.
    """

    names: tuple[str, ...] = ()
    highest_w: float = 0.0
    poll_s: float = 0.0
    spared: tuple[tuple[float, float], ...] = ()

    def thinned(self, steps: int) -> "Metered":
        return replace(self, spared=self.spared[: -1 : len(self.spared) // steps + 1] + self.spared[-1:])


@dataclass(frozen=True)
class Course:
    """What a row did over time, for the conclusion and the report. All times are the row's own.

    Undated rows with one `content` are stretches of one recording, which began `offset_s` after its source. Rows of one
    `scope` belong to one node. `excerpts` are by the start of the finding that they show. A row of one file has as
    its `entry` the number of that among all entries, and of its trace among the entry's. Its `sketches` are samples
    of its fingerprints, which a copy shares. `stamped` is its trace's. One that `is_bare` is a meter's that nothing
    could judge, and is booked as busy or idle.
    """

    spans: tuple[Span, ...] = ()
    content: str = ""
    offset_s: float = 0.0
    unit: str = ""
    scope: str = ""
    digest: str = ""
    sketches: tuple[frozenset[int], ...] = ()
    entry: tuple[int, int] | None = None
    series: Series | None = None
    overview: Excerpt | None = None
    excerpts: Mapping[float, Excerpt] = field(default_factory=dict)
    stamped: tuple[str, ...] = ()
    metered: Metered = Metered()
    is_bare: bool = False


@dataclass(frozen=True)
class RowVerdict:
    """The verdict on one device of a recording, or a table row. `error` is set where it could not be read at all.

    Of a long recording, `readings` keeps the worst window of each stretch. The time that was read begins
    at `start_s`, and `started` is when the file says that it began. `clues` holds, for each label that the classifier
    gave, what speaks most for it in a typical window. Where files were joined, `sources` lists them, and times count
    from the first. That time zero lies at `offset_s` of the audit's time.
    """

    source: str
    verdict: Verdict
    findings: tuple[Finding, ...]
    time: TimeAccount
    readings: tuple[Reading, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    evidence: Evidence = "measured"
    start_s: float = 0.0
    started: str | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    clues: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    device: str = ""
    sources: tuple[str, ...] = ()
    offset_s: float = 0.0
    course: Course = field(default_factory=Course, repr=False, compare=False)


@dataclass(frozen=True)
class Period:
    """A stretch of the audit's time, which counts from the declared start or else the first sample, and its dates."""

    start_s: float
    end_s: float
    start: str | None
    end: str | None


@dataclass(frozen=True)
class Activity(Period):
    """What a device did: a label, `idle`, `unexplained` or `unobserved`, and the enrolled workload, if any."""

    label: str
    workload: str | None


@dataclass(frozen=True)
class Usage:
    """The best estimate of some time, the interval that holds it, and its energy where the sensor gives watts."""

    gpu_hours: float
    low: float
    high: float
    energy_kwh: float | None


@dataclass(frozen=True)
class DeviceVerdict:
    """All that is known of one GPU or probe. Time that several recordings share counts once.

    `cleared` is the share of its time that was cleared. `busy_hours` are all that were observed and not idle.
    """

    device: str
    verdict: Verdict
    time: TimeAccount
    period_covered: float | None
    usage: Mapping[str, Usage]
    activity: tuple[Activity, ...]
    cleared: float = 0.0
    busy_hours: float = 0.0
    idle_hours: float = 0.0
    energy_kwh: float | None = None


@dataclass(frozen=True)
class Lockstep:
    """Devices whose power moved together, for so many `seconds` in all. It shows the size of a job."""

    devices: tuple[str, ...]
    seconds: float
    correlation: float
    periods: tuple[Period, ...]


@dataclass(frozen=True)
class DisguisePrice:
    """The share of its training throughput that a disguise keeps while it passes a `test` by some `sensor`."""

    test: Literal["reference", "classifier"]
    sensor: Sensor
    throughput_kept: float
    evidence: Evidence


@dataclass(frozen=True)
class Sensitivity:
    """The least training that an audit would have caught 95% of the time: a `share` of its time, or one `episode_s`.

    A figure is None where nothing can be promised, and `reason` then says why. `training` names what was assumed, and
    `evidence` says whether that and the honest data were measured. `statement` is all of this in plain words.
    The share holds for slices of `slice_s` or longer. `disguise` is the cheapest one that is known to pass.
    """

    share: float | None = None
    episode_s: float | None = None
    evidence: Evidence | None = None
    statement: str = "This audit cannot say how little training could have hidden."
    training: str | None = None
    reason: str | None = "it was not worked out"
    slice_s: float | None = None
    disguise: DisguisePrice | None = None


@dataclass(frozen=True)
class Ceiling:
    """The most dense 16-bit matrix `operations` that some `gpus` could have done in their `gpu_hours`.

    `fastest_operations` is the same in the `fastest_format`, and `operations_at_peak` trusts no reading. `basis` says
    what they rest on. They are None where there is a `reason`. `limit` is the declaration's `max_operations`.
    Unless it `has_period`, it is for the time that the readings span.
    """

    operations: float | None = None
    fastest_operations: float | None = None
    operations_at_peak: float | None = None
    fastest_format: str | None = None
    gpus: int | None = None
    gpu_hours: float | None = None
    basis: tuple[str, ...] = ()
    reason: str | None = "it could not be audited"
    limit: float | None = None
    is_within: bool | None = None
    statement: str = ""
    has_period: bool = True


@dataclass(frozen=True)
class Verification:
    """The answer to a declaration. `findings` gathers those of the `rows` and those about the input as a whole.

    `mode` is `screening` without a reference. `claim` and `meaning` put into words what was tested and what the
    verdict shows. `evidence` says whether the input was measured or simulated. `reference` is its summary, if any.
    `period` is all of the audit's time. `usage` is by label and `workloads` by enrolled workload, over all `devices`.
    `cleared` is the share of their time that was cleared, and `blind_spot` says what the audit could not have seen.
    `advice` says what to enrol, where a meter has no reference. Where the devices are of several machines,
    `host_ceilings` has each one's part of the `ceiling`.
    """

    verdict: Verdict
    mode: Literal["screening", "reference"]
    claim: str
    meaning: str
    declaration: Mapping[str, Any]
    findings: tuple[Finding, ...]
    time: TimeAccount
    error_rates: tuple[ErrorRate, ...]
    limits: tuple[str, ...]
    evidence: Evidence
    model_evidence: Evidence | None
    reference: Mapping[str, Any] | None
    rows: tuple[RowVerdict, ...]
    period_covered: float | None = None
    warnings: tuple[str, ...] = ()
    errors: tuple[InputError, ...] = ()
    devices: tuple[DeviceVerdict, ...] = ()
    period: Period = Period(0.0, 0.0, None, None)
    usage: Mapping[str, Usage] = field(default_factory=dict)
    workloads: Mapping[str, Usage] = field(default_factory=dict)
    lockstep: tuple[Lockstep, ...] = ()
    sensitivity: Sensitivity = Sensitivity()
    cleared: float = 0.0
    blind_spot: str = ""
    ceiling: Ceiling = Ceiling()
    sensor: Sensor = "probe"
    advice: tuple[str, ...] = ()
    host_ceilings: Mapping[str, Ceiling] = field(default_factory=dict)

    def to_frame(self) -> "DataFrame":
        """A row for each finding."""
        return frame_of(self.findings, Finding)
