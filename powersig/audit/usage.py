"""Add spans up to GPU-hours with their intervals, and hold budgets against them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from powersig.audit.declaration import IDLE
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Span
from powersig.audit.verdict import Finding, Usage
from powersig.trace import LABELS

_BOOKINGS = (*LABELS, IDLE, UNEXPLAINED, UNOBSERVED)


def _usage(own: Sequence[Span], more_s: float, gpus: int, *, has_watts: bool) -> Usage:
    """Of some spans, and `more_s` that may belong with them."""
    seconds, sure_s = sum(each.seconds for each in own), sum(each.seconds for each in own if each.rival is None)
    is_metered = has_watts and all(each.power_w is not None for each in own)
    energy_kwh = sum(each.seconds * (each.power_w or 0) for each in own) / 3.6e6 if is_metered else None
    return Usage(seconds * gpus / 3600, sure_s / 3600, (seconds + more_s) * gpus / 3600, energy_kwh)


def usage_by_label(spans: Sequence[Span], gpus: int = 1) -> dict[str, Usage]:
    """`low` leaves out the time that is in doubt. `high` adds what may belong here, and all that was not cleared.

    A sensor that feeds several `gpus` cannot tell how many worked, so `low` counts one, and the others all.
    """
    has_watts, usage = any(span.power_w is not None for span in spans), {}
    for label in _BOOKINGS:
        takes_all = label not in (UNEXPLAINED, UNOBSERVED)
        others = (each for each in spans if each.label != label)
        more_s = sum(each.seconds for each in others if each.rival == label or (takes_all and not each.is_cleared))
        own = [each for each in spans if each.label == label]
        usage[label] = _usage(own, more_s, gpus, has_watts=has_watts and label != UNOBSERVED)
    return usage


def cleared_share(spans: Sequence[Span]) -> float:
    total_s = sum(each.seconds for each in spans)
    return sum(each.seconds for each in spans if each.is_cleared) / total_s if total_s else 0.0


def usage_by_workload(spans: Sequence[Span], gpus: int = 1) -> dict[str, Usage]:
    """The same for each enrolled workload. Its `high` adds all other time that is in doubt or was not cleared."""
    by_name, open_s = defaultdict[str, list[Span]](list), defaultdict[str, float](float)
    for span in spans:
        by_name[span.workload].append(span)
        open_s[span.workload] += span.seconds * (span.rival is not None or not span.is_cleared)
    more_s, names = sum(open_s.values()), sorted(filter(None, by_name))
    return {name: _usage(by_name[name], more_s - open_s[name], gpus, has_watts=True) for name in names}


def budget_findings(usage: Mapping[str, Usage], budget: Mapping[str, float]) -> Iterator[Finding]:
    for label, most in budget.items():
        if (used := usage[label]).high > most:
            counted = f"{label} ran for {used.gpu_hours:.3g} GPU-hours ({used.low:.3g} to {used.high:.3g})"
            if used.low > most:
                yield Finding("over-budget", "violation", f"{counted}, and {most:g} were allowed")
            else:
                yield Finding("over-budget", "inconclusive", f"{counted}, which may be more than the {most:g} allowed")
