"""Add spans up to GPU-hours with their intervals, and hold budgets against them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from powersig.audit.declaration import IDLE
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Span
from powersig.audit.verdict import Finding, Usage
from powersig.trace import LABELS

_BOOKINGS = (*LABELS, IDLE, UNEXPLAINED, UNOBSERVED)


class _Sum:
    def __init__(self) -> None:
        self.seconds = self.doubted_s = self.rival_s = self.energy_j = 0.0
        self.is_metered = True

    def add(self, span: Span) -> None:
        self.seconds += span.seconds
        self.doubted_s += span.seconds * (span.rival is not None)
        self.energy_j += span.seconds * (span.power_w or 0)
        self.is_metered &= span.power_w is not None

    def usage(self, more_s: float, gpus: int, *, has_watts: bool) -> Usage:
        energy_kwh = self.energy_j / 3.6e6 if has_watts and self.is_metered else None
        high_s = (self.seconds + self.rival_s + more_s) * gpus
        return Usage(
            self.seconds * gpus / 3600, max(self.seconds - self.doubted_s, 0) / 3600, high_s / 3600, energy_kwh
        )


def usage_by_label(spans: Iterable[Span], gpus: int = 1) -> dict[str, Usage]:
    """`low` leaves out the time that is in doubt. `high` adds what may belong here, and all that is unexplained.

    A sensor that feeds several `gpus` cannot tell how many worked, so `low` counts one, and the others all.
    """
    sums, has_watts = {label: _Sum() for label in _BOOKINGS}, False
    for span in spans:
        sums[span.label].add(span)
        has_watts |= span.power_w is not None
        if span.rival:
            sums[span.rival].rival_s += span.seconds * (span.label != UNEXPLAINED)
    unexplained_s = sums[UNEXPLAINED].seconds
    return {
        label: each.usage(
            0 if label in (UNEXPLAINED, UNOBSERVED) else unexplained_s,
            gpus,
            has_watts=has_watts and label != UNOBSERVED,
        )
        for label, each in sums.items()
    }


def usage_by_workload(spans: Iterable[Span], gpus: int = 1) -> dict[str, Usage]:
    """The same for each enrolled workload. Its `high` adds all other time that is in doubt or unexplained."""
    sums, open_s = defaultdict[str, _Sum](_Sum), 0.0
    for span in spans:
        open_s += span.seconds * (span.rival is not None or span.label == UNEXPLAINED)
        if span.workload:
            sums[span.workload].add(span)
    return {name: sums[name].usage(open_s - sums[name].doubted_s, gpus, has_watts=True) for name in sorted(sums)}


def budget_findings(usage: Mapping[str, Usage], budget: Mapping[str, float]) -> Iterator[Finding]:
    for label, most in budget.items():
        if (used := usage[label]).high > most:
            counted = f"{label} ran for {used.gpu_hours:.3g} GPU-hours ({used.low:.3g} to {used.high:.3g})"
            if used.low > most:
                yield Finding("over-budget", "violation", f"{counted}, and {most:g} were allowed")
            else:
                yield Finding("over-budget", "inconclusive", f"{counted}, which may be more than the {most:g} allowed")
