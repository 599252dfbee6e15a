"""The terms of an audit, apart from any recording: its claim, its limits and its error rates.

They hold no model and no reference, so a monitor's log can carry them, and a report be made from the log alone.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import Declaration
from powersig.audit.reference.contents import Reference
from powersig.audit.sensitivity import Detectability, detectability_of
from powersig.audit.verdict import ErrorRate, Finding
from powersig.detection.model import Model
from powersig.evaluation.metrics import upper_bound
from powersig.interop import plain
from powersig.trace import LABELS, Evidence, Sensor

ALWAYS = (
    "Power shows a schedule, not its purpose: it cannot show what was trained on, or what other GPUs did.",
    "Nothing in a recording proves that it came from this GPU at that time. That rests on who controlled the sensor.",
    "The error bounds do not cover an operator who adapts to this test. Any price that powersig gives for passing it "
    "is only the cheapest found.",
)
_SCREENING = (
    "This is screening. The classifier knows work from other sites only, and an operator who knows it can train "
    "unnoticed. A reference of the declared work is much stronger."
)
_UNENROLLED = (
    "The declaration allows work that was not enrolled. Such work is listed for review, and only the classifier can "
    "accuse it."
)
_SIMULATED_MODEL = (
    "The classifier that leads on these windows rests on simulation alone, and has never seen a real GPU's current."
)
_VAGUE = {"nvidia", "amd", "gpu", "nvl", "sxm", "pcie", "probe", "current", "coil"}


@dataclass(frozen=True)
class Terms:
    """`reference` is its summary, if there is one. `standing` is what every report under these terms has to say.

    A match that is shorter than `stretch_s` and next to a finding is not cleared.
    """

    declaration: Declaration
    claim: str
    sensor: Sensor
    window_s: float
    hop_s: float
    limits: tuple[str, ...] = ALWAYS
    error_rates: tuple[ErrorRate, ...] = ()
    standing: tuple[Finding, ...] = ()
    model_evidence: Evidence | None = None
    reference: Mapping[str, Any] | None = None
    trials: Detectability = field(default_factory=Detectability)
    stretch_s: float = 0.0
    blind_spot: str = ""


def terms_of(criteria: Criteria) -> Terms:
    return Terms(
        criteria.declaration,
        _claim(criteria),
        criteria.sensor,
        criteria.feature_set.window_s,
        criteria.hop_s,
        tuple(_limits(criteria)),
        error_rates(criteria),
        tuple(_standing(criteria)),
        criteria.model.part_for().evidence if criteria.model else None,
        plain(criteria.reference),
        detectability_of(criteria),
        criteria.rules.stretch_s if criteria.reference else 0.0,
        _blind_spot(criteria),
    )


def without_test(terms: Terms, poll_s: float) -> Terms:
    """The terms for meters that have no reference. No classifier judged them, so nothing of one is quoted."""
    return replace(
        Terms(terms.declaration, terms.claim, "meter", poll_s, poll_s, ALWAYS[:2]),
        trials=Detectability("a meter with no reference shows only whether a GPU was busy"),
        blind_spot="what kind of work ran, or work that draws no more than an idle GPU or falls between two readings",
    )


def _blind_spot(criteria: Criteria) -> str:
    reference, rules = criteria.reference, criteria.rules
    if reference is None:
        return "training that the classifier does not know by its rhythm, or that was disguised for it"
    if criteria.sensor == "probe":
        return "training in slices of a second or less, or disguised to draw current as the enrolled work does"
    brief_s = math.ceil(rules.doubt.threshold) * criteria.hop_s
    untried = "" if reference.known_training else ". No training was tried on this reference"
    return (
        "training that draws power as the enrolled work does, by chance or by design, or that is much like it and "
        f"lasts under {brief_s:g} s{untried}"
    )


def _claim(criteria: Criteria) -> str:
    declaration = criteria.declaration
    labels, is_enrolled = " or ".join(declaration.labels), criteria.reference and not criteria.allows_unenrolled
    claim = f"Only the enrolled work ran ({labels})" if is_enrolled else f"Only {labels} work ran"
    budgets = " and ".join(f"{most:g} GPU-hours of {label}" for label, most in (declaration.budget or {}).items())
    return f"{claim}, with at most {budgets}" if budgets else claim


def _limits(criteria: Criteria) -> Iterator[str]:
    yield from ALWAYS
    model, reference = criteria.model and criteria.model.part_for(), criteria.reference
    if reference is None or criteria.allows_unenrolled:
        yield _UNENROLLED if reference else _SCREENING
    if model and model.evidence == "simulated":
        yield _SIMULATED_MODEL
    if model and model.evidence == "mixed" and (kinds := _simulated_kinds(model)):
        yield f"What the classifier knows of these kinds of work rests on simulation alone: {kinds}."
    yield from (f"Reference: {note}." for note in (reference.notes if reference else ()))


def _simulated_kinds(model: Model) -> str:
    with suppress(LookupError, TypeError):  # a card is free-form, and may be a stranger's
        return ", ".join(model.card["corpus"]["kinds_simulated_only"])
    return ""


def _standing(criteria: Criteria) -> Iterator[Finding]:
    declaration, reference = criteria.declaration, criteria.reference
    model = criteria.model.part_for() if criteria.model else None
    if reference is None and criteria.sensor == "meter":
        yield Finding(
            "no-reference", "inconclusive", "on a meter, a classifier knows only the work that it was fitted on"
        )
    if reference and reference.training_like_accepted:
        detail = (
            f"{reference.training_like_accepted} enrolled windows looked like training, and the auditor accepted them"
        )
        yield Finding("accepted-training-like", "consistent", detail)
    for what in ("device", "probe"):
        if (named := getattr(declaration, what)) is None:
            continue
        if reference and (enrolled := getattr(reference, what)) and _words(enrolled) != _words(named):
            detail = f"the declared {what} is {named}, and the reference was made with {enrolled}"
            yield Finding("other-hardware", "consistent", detail)
        validated = model.card.get(what) if model else None
        if model and not (isinstance(validated, str) and _words(validated) & _words(named) - _VAGUE):
            detail = f"the model was not validated on the {what} {named}"
            detail += f", only on {validated}" if validated else f"; its card names no {what}"
            yield Finding("unvalidated-hardware", "consistent", detail)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def error_rates(criteria: Criteria) -> tuple[ErrorRate, ...]:
    """Counted by workload: a thousand windows of one are one piece of evidence."""
    if criteria.reference:
        return tuple(_of_reference(criteria.reference))
    assert criteria.model is not None
    try:
        return tuple(_of_screening(criteria.model.part_for(), criteria.declaration.labels))
    except (AttributeError, LookupError, TypeError, ValueError):  # a card is free-form, and may be a stranger's
        return (_rate("false accusations", 0, 0, criteria.model.evidence, "the model's card gives no error rates"),)


def _rate(what: str, errors: float, count: int, evidence: Evidence, method: str) -> ErrorRate:
    return ErrorRate(what, round(errors, 2), count, upper_bound(errors, count), evidence, method)


def _of_screening(model: Model, declared: tuple[str, ...]) -> Iterator[ErrorRate]:
    """The card counts, for the workloads of each label, what `classify` said of them when they were held out."""
    by_evidence: dict[Any, Any] = model.card["cross_validation"]["by_workload"]
    honest, other = [each for each in LABELS if each in declared], [each for each in LABELS if each not in declared]
    for evidence, counts in by_evidence.items():
        for what, truths, wrong, method in (
            ("false accusations", honest, other, "workloads of the declared labels that were called something else"),
            ("wrong all-clears", other, honest, "undisguised workloads of other labels that were called declared"),
        ):
            own = [counts[label] for label in truths if label in counts]
            if own:
                errors = sum(float(each[label]) for each in own for label in wrong)
                method += ", in 5 s captures of families that the classifier had not seen"
                yield _rate(what, errors, sum(int(each["workloads"]) for each in own), evidence, method)


def _of_reference(reference: Reference) -> Iterator[ErrorRate]:
    runs = [len({origin.run for origin in each.origins}) for each in reference.workloads]
    yield _rate(
        "false accusations",
        sum(each.held_out_violations for each in reference.workloads),
        sum(count for count in runs if count > 1),
        reference.evidence,
        "the enrolled runs, each held out in turn. An honest workload that was not enrolled is accused far more often",
    )
    yield _rate(
        "wrong all-clears",
        len(reference.known_training_passing),
        reference.known_training,
        reference.known_training_evidence,
        "examples of training, none of them tuned to imitate this reference. Work that is like those that "
        "passed now clears nothing"
        if reference.known_training
        else "there were no examples of training to try",
    )
