"""What an audit concludes, from one window up to a whole input. docs/verify.md lists the kinds of finding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from powersig.errors import InputError
from powersig.trace import Evidence

Verdict = Literal["consistent", "inconclusive", "violation"]
EXIT_CODES: dict[Verdict, int] = {"consistent": 0, "violation": 1, "inconclusive": 3}
_BEST_FIRST: tuple[Verdict, ...] = ("consistent", "inconclusive", "violation")


def severity(verdict: Verdict) -> int:
    """The higher, the worse."""
    return _BEST_FIRST.index(verdict)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict that decides among several."""
    return max(verdicts, key=severity, default="consistent")


@dataclass(frozen=True)
class Finding:
    """One reason for a verdict. `verdict` is what it alone leads to: a finding that only advises says `consistent`.

    The times count from the first sample of `source`, and are None where the finding is about all of it.
    """

    kind: str
    verdict: Verdict
    detail: str
    source: str = ""
    start_s: float | None = None
    end_s: float | None = None


@dataclass(frozen=True)
class Reading:
    """What one window shows, before its neighbours are heard.

    `state` is `agrees`, `disagrees` or `unjudged`; for the last two, `kind` and `detail` say why. `label` is the
    classifier's or `inconclusive`, and `training` its probability of training. `distance` is to the reference,
    where 1 is the limit. `nearest` names the closest enrolled workload. Each is None where it was not computed.
    `features` are kept only until the label has been explained.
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
class RowVerdict:
    """The verdict on one recording or table row. `error` is set where it could not be read at all.

    Of a long recording, `readings` keeps the worst window of each stretch. The time that was read begins
    at `start_s`, and `started` is when the file says that it began. `clues` holds, for each label that the classifier
    gave, what speaks most for it in a typical window.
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


@dataclass(frozen=True)
class Verification:
    """The answer to a declaration. `findings` gathers those of the `rows` and those about the input as a whole.

    `mode` is `screening` without a reference. `claim` and `meaning` put into words what was tested and what the
    verdict shows. `evidence` says whether the input was measured or simulated. `reference` is its summary, if any.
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
