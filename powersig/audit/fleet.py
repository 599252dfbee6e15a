"""What the audits of many nodes come to, with the worst first."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import get_args

from powersig.audit.node import in_order
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED
from powersig.audit.verdict import Period, Usage, Verdict, Verification, severity, worst
from powersig.errors import InputError
from powersig.trace import Evidence, combine_evidence


@dataclass(frozen=True)
class NodeVerdict:
    """One node in brief. With an `error` it could not be audited at all, and is inconclusive.

    `kinds` are those of the findings that weigh, the worst first. `undeclared_gpu_hours` is the time of work that is
    unexplained or has a label that was not declared. `report` is its page's path within the fleet's folder.
    """

    node: str
    verdict: Verdict
    summary: str
    devices: Mapping[str, Verdict] = field(default_factory=dict)
    kinds: tuple[str, ...] = ()
    claim: str | None = None
    site: str | None = None
    period: Period | None = None
    period_covered: float | None = None
    undeclared_gpu_hours: float = 0.0
    usage: Mapping[str, Usage] = field(default_factory=dict)
    evidence: Evidence | None = None
    report: str | None = None
    error: str | None = None
    warnings: tuple[str, ...] = field(default=(), repr=False)
    errors: tuple[InputError, ...] = field(default=(), repr=False, compare=False)
    digests: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class Fleet:
    """`nodes` has the worst first, and `counts` how many got each verdict. `usage` is their sum, by label.

    Each of the `copies` names nodes whose readings are the very same, which makes the fleet inconclusive at best.
    """

    verdict: Verdict
    counts: Mapping[Verdict, int]
    nodes: tuple[NodeVerdict, ...]
    usage: Mapping[str, Usage]
    copies: tuple[tuple[str, ...], ...]
    evidence: Evidence | None
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def in_brief(name: str, result: Verification, summary: str) -> NodeVerdict:
    weighty = sorted((f for f in result.findings if f.verdict != "consistent"), key=lambda f: -severity(f.verdict))
    allowed = {*result.declaration["labels"], UNOBSERVED} - {UNEXPLAINED}
    return NodeVerdict(
        name,
        result.verdict,
        summary,
        devices={each.device: each.verdict for each in result.devices},
        kinds=tuple(dict.fromkeys(each.kind for each in weighty)),
        claim=result.claim,
        site=result.declaration.get("site"),
        period=result.period,
        period_covered=result.period_covered,
        undeclared_gpu_hours=sum(each.gpu_hours for label, each in result.usage.items() if label not in allowed),
        usage=result.usage,
        evidence=result.evidence,
        warnings=result.warnings,
        errors=result.errors,
        digests=frozenset(row.course.digest for row in result.rows if row.course.digest and row.time.used_s),
    )


def not_audited(name: str, error: InputError) -> NodeVerdict:
    return NodeVerdict(name, "inconclusive", "could not be audited", error=str(error), errors=(error,))


def summarise(nodes: Sequence[NodeVerdict], warnings: Iterable[str] = ()) -> Fleet:
    """Violations go by the undeclared time. Other nodes go by how little of them was seen, and then by name."""
    places = {name: place for place, name in enumerate(in_order(node.node for node in nodes))}
    ordered = sorted(nodes, key=lambda node: (-severity(node.verdict), -_gravity(node), places[node.node]))
    alike = defaultdict[frozenset[str], list[str]](list)
    for node in nodes:
        alike[node.digests].append(node.node)
    copies = tuple(tuple(in_order(names)) for digests, names in alike.items() if digests and len(names) > 1)
    evidences = [node.evidence for node in nodes if node.evidence]
    return Fleet(
        verdict=worst([*(node.verdict for node in nodes), "inconclusive" if copies else "consistent"]),
        counts={each: sum(node.verdict == each for node in nodes) for each in reversed(get_args(Verdict))},
        nodes=tuple(ordered),
        usage=_total([node.usage for node in ordered]),
        copies=copies,
        evidence=combine_evidence(evidences) if evidences else None,
        warnings=(*warnings, *(warning for node in ordered for warning in node.warnings)),
        errors=tuple(dict.fromkeys(error for node in ordered for error in node.errors)),
    )


def _gravity(node: NodeVerdict) -> float:
    if node.verdict != "inconclusive":
        return node.undeclared_gpu_hours if node.verdict == "violation" else 0.0
    if not (hours := sum(each.gpu_hours for each in node.usage.values())):
        return 2.0 if node.error else 1.0
    return (node.undeclared_gpu_hours + node.usage[UNOBSERVED].gpu_hours) / hours


def _total(usages: Sequence[Mapping[str, Usage]]) -> dict[str, Usage]:
    """Energy is known only if every node that has such time can tell it."""
    total = {}
    for label in dict.fromkeys(label for usage in usages for label in usage):
        own = [usage[label] for usage in usages if label in usage]
        hours, low, high = (sum(column) for column in zip(*(astuple(each)[:3] for each in own), strict=True))
        energies = [each.energy_kwh for each in own if each.gpu_hours or each.energy_kwh is not None]
        is_known = energies and None not in energies
        total[label] = Usage(hours, low, high, sum(filter(None, energies), 0.0) if is_known else None)
    return total
