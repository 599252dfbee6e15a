"""From the verdicts on single recordings to the answer to a declaration, with its error rates and limits."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from powersig.audit.criteria import Criteria
from powersig.audit.declaration import seconds_of
from powersig.audit.error_rates import error_rates
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount, Verdict, Verification, worst
from powersig.detection.model import Model
from powersig.trace import combine_evidence

_ALWAYS = (
    "Power shows a schedule, not its purpose: it cannot show what was trained on, or what other GPUs did.",
    "Nothing in a recording proves that it came from this GPU at that time. That rests on who controlled the sensor.",
)
_SCREENING = (
    "This is screening. The classifier knows work from other sites only, and an operator who knows it can train "
    "unnoticed. A reference of the declared work is much stronger."
)
_SIMULATED_MODEL = (
    "The classifier that labelled these windows rests on simulation alone. It has never seen a real GPU's current."
)
_METER = "A meter is judged over minutes. Work that lasts under about five minutes can pass unnoticed."


def conclude(
    rows: Sequence[RowVerdict], further: Sequence[Finding], criteria: Criteria, reference_summary: Any
) -> Verification:
    """Add what is known about the input as a whole. The worst finding decides."""
    dropped: defaultdict[str, float] = defaultdict(float)
    for kind, time_s in (item for row in rows for item in row.time.dropped_s.items()):
        dropped[kind] += time_s
    time = TimeAccount(sum(row.time.read_s for row in rows), sum(row.time.used_s for row in rows), dict(dropped))
    covered, about_period = _coverage(rows, criteria)
    findings = (*(each for row in rows for each in row.findings), *further, *about_period, *standing_findings(criteria))
    verdict, reference = worst(each.verdict for each in findings), criteria.reference
    evidence = combine_evidence(row.evidence for row in rows if row.error is None)
    limits = [*_ALWAYS, *([] if reference else [_SCREENING]), *([_METER] if criteria.sensor == "meter" else [])]
    if evidence != "measured" and any(row.error is None for row in rows):
        limits.insert(0, "The input is simulated, wholly or in part, so this says nothing about any real GPU.")
    judged_by = criteria.model.part_for().evidence if criteria.model else None
    limits += [_SIMULATED_MODEL] if judged_by == "simulated" else []
    if criteria.model and judged_by == "mixed" and (kinds := _simulated_kinds(criteria.model.part_for())):
        limits.append(f"What the classifier knows of these kinds of work rests on simulation alone: {kinds}.")
    limits += [f"Reference: {note}." for note in reference.notes] if reference else []
    return Verification(
        verdict=verdict,
        mode="reference" if reference else "screening",
        claim=claim(criteria),
        meaning=_meaning(verdict, findings, criteria),
        declaration=asdict(criteria.declaration),
        findings=findings,
        time=time,
        error_rates=error_rates(criteria),
        limits=tuple(limits),
        evidence=evidence,
        model_evidence=judged_by,
        reference=reference_summary,
        rows=tuple(rows),
        period_covered=covered,
        warnings=tuple(f"{row.source}: {warning}" for row in rows for warning in row.warnings),
    )


def _simulated_kinds(model: Model) -> str:
    with suppress(LookupError, TypeError):  # a card is free-form, and may be a stranger's
        return ", ".join(model.card["corpus"]["kinds_simulated_only"])
    return ""


def claim(criteria: Criteria) -> str:
    labels = " or ".join(criteria.declaration.labels)
    return f"Only the enrolled work ran ({labels})" if criteria.reference else f"Only {labels} work ran"


def standing_findings(criteria: Criteria) -> Iterator[Finding]:
    """What every report under these criteria has to say. None of it changes the verdict."""
    declaration, reference = criteria.declaration, criteria.reference
    model = criteria.model.part_for() if criteria.model else None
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


_VAGUE = {"nvidia", "amd", "gpu", "nvl", "sxm", "pcie", "probe", "current", "coil"}


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))


def _coverage(rows: Sequence[RowVerdict], criteria: Criteria) -> tuple[float | None, list[Finding]]:
    """The share of the declared period that was judged. Undated recordings get the benefit of the doubt."""
    if (period := criteria.declaration.period_s) is None:
        return None, []
    spans: list[tuple[float, float]] = []
    undated: defaultdict[str, list[RowVerdict]] = defaultdict(list)
    for row in (row for row in rows if row.readings):
        began_s = None
        with suppress(ValueError):
            began_s = seconds_of(row.started or (len(rows) == 1 and criteria.declaration.recording_start) or "")
        if began_s is None:
            undated[os.path.realpath(row.source)].append(row)
        else:
            spans += [(began_s + start_s, began_s + end_s) for start_s, end_s in _judged(row)]
    # A stretch of a file that is listed twice counts once.
    undated_s = sum(
        min(sum(row.time.used_s for row in own), _union_s([span for row in own for span in _judged(row)], 0, math.inf))
        for own in undated.values()
    )
    covered_s = undated_s + _union_s(spans, *period)
    length_s, findings = period[1] - period[0], []
    if length_s - covered_s > criteria.hop_s:
        detail = f"{covered_s:,.0f} s were judged of the {length_s:,.0f} s of the declared period"
        findings.append(Finding("period-not-covered", "inconclusive", detail))
    if undated_s:
        detail = "the input does not say when it began, so only its length was held against the declared period"
        findings.append(Finding("undated", "consistent", detail))
    return min(covered_s / length_s, 1.0), findings


def _union_s(spans: Sequence[tuple[float, float]], first_s: float, last_s: float) -> float:
    """How much of the time from `first_s` to `last_s` lies in any of the spans."""
    covered_s, reached_s = 0.0, first_s
    for start_s, end_s in sorted(spans):
        covered_s += max(min(end_s, last_s) - max(start_s, reached_s), 0)
        reached_s = max(reached_s, end_s)
    return covered_s


def _judged(row: RowVerdict) -> Iterator[tuple[float, float]]:
    """The stretches of a recording that no inconclusive finding touches."""
    start_s = row.start_s
    for each in row.findings:
        if each.verdict == "inconclusive" and each.start_s is not None and each.end_s is not None:
            yield start_s, max(each.start_s, start_s)
            start_s = max(start_s, each.end_s)
    yield start_s, max(row.start_s + row.time.read_s, start_s)


def _meaning(verdict: Verdict, findings: Sequence[Finding], criteria: Criteria) -> str:
    kinds, has_reference = {each.kind for each in findings}, criteria.reference is not None
    if verdict == "consistent":
        basis = "matches the enrolled work" if has_reference else "looks like the declared work to the classifier"
        if criteria.sensor == "meter":
            return f"Judged over five minutes at a time, the log {basis}. Anything briefer can differ unnoticed."
        return f"All the time that was examined {basis}. That does not prove that nothing else ran."
    if verdict == "inconclusive":
        reasons = ", ".join(dict.fromkeys(each.kind for each in findings if each.verdict == "inconclusive"))
        return f"The claim is neither supported nor refuted, because some time could not be judged: {reasons}."
    if not has_reference:
        what = "training" if "training-evidence" in kinds else "work that was not declared"
        return f"The classifier found {what}. This is screening: weigh it against the rate of false accusations."
    if "training-evidence" in kinds:
        return "Something other than the enrolled work ran, and the classifier found evidence of training."
    return (
        "Something other than the enrolled work ran. An honest workload that was not enrolled does this too, so this "
        "is no allegation of training."
    )
