"""The first screen of a report: who, where, which GPUs, which dates, the verdict, and what to do next."""

from collections.abc import Iterator, Sequence

from powersig.audit.spans import UNOBSERVED
from powersig.audit.verdict import DOUBTS, ErrorRate, Verification
from powersig.report import phrases
from powersig.report.verification_findings import Group, devices_of

_MOST_STEPS = 3
_ENROLLED = "“enrolled” work, which was recorded beforehand for comparison"
_ALLOWED = {
    "training": "training models",
    "inference": "inference (running trained models)",
    "non-ai": "work other than AI",
    "idle": "standing idle",
}
# These notes narrow what a verdict is about, so it is never shown without them.
_NARROWING = ("left-out", "trimmed", "whole-feed", "accepted-training-like", "undated")
_TRIALS = {
    "false accusations": ("honest work", "accused"),
    "wrong all-clears": ("work that should be caught", "cleared"),
}


def headline(result: Verification, groups: Sequence[Group]) -> str:
    """What decided the verdict, as a clause."""
    if result.verdict == "consistent":
        return "the readings agree with the claim"
    first = groups[0]
    if first.training and devices_of(first.training) == first.devices:
        title = f"{first.title}, with signs of training"
    else:
        title = first.title
    rows = {id(each.row) for each in first.occurrences if each.row}
    is_listed = rows and len(result.rows) > 1 and not any(row.device for row in result.rows)
    return f"{title} ({len(rows):,} of {len(result.rows):,} recordings)" if is_listed else title


def claim(result: Verification) -> str:
    declaration = result.declaration
    allowed = phrases.series([_ALLOWED[label] for label in declaration["labels"]])
    said = f"Only {allowed}."
    if result.reference and not declaration.get("allow_unenrolled"):
        said = f"Only {allowed}, and only the enrolled work."
    budgets = [f"{most:,g} GPU-hours of {label}" for label, most in (declaration.get("budget") or {}).items()]
    return f"{said} At most {phrases.series(budgets)}." if budgets else said


def examined(result: Verification) -> str:
    """Which GPUs."""
    names, declaration = [each.device for each in result.devices], result.declaration
    if declaration.get("whole_server"):
        said = "One sensor on a whole server" + (f", for {phrases.gpus(d)}" if (d := declaration.get("gpus")) else "")
    elif any(names):
        said = f"{phrases.gpus(names)} ({len(names):,} in all)" if len(names) > 1 else phrases.gpus(names)
    else:
        said = f"Not named ({phrases.count(len(result.rows), 'recording')})"
    return f"{said}; {phrases.short(declaration['device'], 120)}" if declaration.get("device") else said


def dates(result: Verification) -> str:
    period, declaration = result.period, result.declaration
    length = phrases.duration(period.end_s - period.start_s)
    if declaration.get("start"):
        return f"{phrases.stretch(declaration['start'], declaration['end'])} ({length})"
    if period.start and period.end:
        return f"{phrases.stretch(period.start, period.end)} ({length})"
    return f"Unknown: the readings have no dates, and last {length}" if period.end_s else "Unknown"


def cleared(result: Verification) -> str:
    """The share of all GPUs' time."""
    share = phrases.share(result.cleared)
    return f"{share} of the time" + ". The rest may have been anything" * (result.cleared < 1 - 1e-6)


def explanation(result: Verification, groups: Sequence[Group]) -> Iterator[str]:
    """What the verdict does and does not say, in a few sentences."""
    deciding = [group for group in groups if group.verdict == result.verdict]
    if result.verdict == "consistent":
        basis = f"matches the {_ENROLLED}" if result.reference else "looks like the declared kind of work"
        if any(group.kind in DOUBTS and not group.is_outside for group in groups):
            yield "Some time was not cleared. Even if all of it was training, the budget for training holds."
        else:
            yield f"The time that was examined {basis}. That supports the claim, but does not prove it."
    elif result.verdict == "inconclusive":
        yield from (deciding[0].wording.meaning, deciding[0].caveat)
        yield "The claim is neither confirmed nor refuted: nobody is accused, and nobody is cleared."
    else:
        yield from _accusation(result, deciding[0])
    others = [group.title for group in groups[1:] if group.verdict != "consistent"]
    if others:
        yield f"Also, {'; '.join(others[:2])}{f'; and {len(others) - 2} more below' if others[2:] else ''}."
    hours = sum(each.gpu_hours for each in result.usage.values())
    if result.verdict != "consistent" and hours and (unseen := result.usage[UNOBSERVED].gpu_hours):
        yield f"In all, {phrases.share(unseen / hours)} of the time was not observed."
    if narrowing := [group.wording.title for group in groups if group.kind in _NARROWING]:
        yield f"Note that {phrases.series(list(dict.fromkeys(narrowing)))}."


def _accusation(result: Verification, group: Group) -> Iterator[str]:
    length = phrases.duration(group.seconds)
    if group.kind == "reference-mismatch":
        yield f"The claim allows only the {_ENROLLED}. Something else ran, for up to {length}: that is the violation."
        yield group.caveat
        if group.training:
            where = f" on {phrases.gpus(own)}" if (own := devices_of(group.training)) != group.devices else ""
            yield f"A second test, the classifier, sees the pattern of training in it{where}, though it can err."
        else:
            yield "What ran is not known: it may be training, or honest work that nobody enrolled."
    elif group.kind in ("training-evidence", "undeclared-work"):
        yield f"For up to {length}, the readings look like work that the claim rules out."
        yield "This rests on a classifier, which can err: it is a reason to investigate, and no proof."
    else:
        yield group.wording.meaning or phrases.sentence(phrases.short(group.occurrences[0].finding.detail, 400))


def next_steps(result: Verification, groups: Sequence[Group], *, is_signed: bool) -> list[str]:
    steps = []
    for group in (group for group in groups if group.verdict != "consistent"):
        steps.append(group.wording.advice)
        if group.kind == "reference-mismatch":
            steps.append("If that work was allowed, have it enrolled and audit again. If not, pursue it as a breach.")
        elif group.verdict == "violation" and group.kind in ("training-evidence", "undeclared-work"):
            steps.append("Get a second line of evidence before acting, such as an audit against enrolled work.")
    if result.verdict == "consistent":
        steps.append("What this audit could see calls for no action against the operator.")
        if (
            result.reference
            and not result.reference.get("known_training")
            and "training" not in result.declaration["labels"]
        ):
            steps.append("Have some training recorded at this site, to learn whether the test tells it from this work.")
        if not result.reference:
            steps.append("For a much stronger test, have the allowed work enrolled: recorded under supervision.")
    keeping = "Keep this report with the readings" + ", and check its signature as shown below." * is_signed
    return [*dict.fromkeys(filter(None, steps)), phrases.sentence(keeping)][:_MOST_STEPS]


def error_sentence(rate: ErrorRate) -> str:
    """An error rate and its bound, for a reader who has never met a confidence interval."""
    if rate.upper is None:
        return f"The rate of {rate.what} is unknown, as there was nothing to try the test on."
    work, verb = _TRIALS.get(rate.what, ("known work", "erred on"))
    trials = phrases.count(rate.workloads, f"{'partly simulated' if rate.evidence == 'mixed' else rate.evidence} trial")
    return (
        f"In {trials} on {work}, this test {verb} {f'{rate.errors:,g}' if rate.errors else 'none'}, so we can be 95% "
        f"sure that its true rate of {rate.what} on such work is no higher than {phrases.share(rate.upper)}."
    )
