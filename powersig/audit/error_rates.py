"""How often the test in force errs, counted by workload: a thousand windows of one are one piece of evidence."""

from collections.abc import Iterator
from typing import Any

from powersig.audit.decision.criteria import Criteria
from powersig.audit.reference import Reference
from powersig.audit.verdict import ErrorRate
from powersig.detection.model import Model
from powersig.evaluation.metrics import upper_bound
from powersig.trace import LABELS, Evidence


def error_rates(criteria: Criteria) -> tuple[ErrorRate, ...]:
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
