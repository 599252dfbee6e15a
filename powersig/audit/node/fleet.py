"""The nodes of a fleet, and what their audits come to. docs/verify.md describes the inputs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from powersig.audit.declaration import IDLE, Declaration, Declared
from powersig.audit.node.calendar import SAME_START_S, Clock
from powersig.audit.node.ceiling import at_peak, lengthened, limit_findings, summed, unseen
from powersig.audit.node.coverage import by_host
from powersig.audit.node.replay import sharing
from powersig.audit.node.timeline import in_order
from powersig.audit.opening import ReferenceChoice
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED
from powersig.audit.verdict import Ceiling, Period, Usage, Verdict, Verification, severity, worst
from powersig.corpus.cache import recording_files
from powersig.corpus.sources import store_entries
from powersig.errors import InputError
from powersig.formats import Table, read_table
from powersig.formats.files import listing, reading
from powersig.trace import Evidence, ReadOptions, combine_evidence

_TERMS = ("declared", "reference", "timezone")
_COLUMNS = ("node", "path", *_TERMS)
_OF_MANIFESTS = {"device", *(each.name for each in fields(ReadOptions))} - {"gpus"}  # any inventory counts those


@dataclass(frozen=True)
class FleetNode:
    """One audit of a fleet. Paths are absolute, as a worker has its own folder. A term that is None is the fleet's.

    Its report names files from `folder`.
    """

    name: str
    paths: tuple[Path, ...]
    folder: Path
    declared: Declared | None = None
    reference: ReferenceChoice = None
    timezone: str | None = None

    def inputs(self, options: ReadOptions) -> list[Path]:
        """What `verify` would be given. A folder of plain files stands for those."""
        if not self.paths:
            raise InputError(self.name, "has no recording", "Name its file or folder in the column `path`")
        return [each for path in self.paths for each in _expanded(path, options)]


def list_nodes(inputs: Iterable[str | os.PathLike[str]]) -> tuple[list[FleetNode], list[str]]:
    """Each input is one node, unless it is a list of nodes. Also gives the warnings about such lists."""
    nodes, warnings, single = list[FleetNode](), list[str](), list[Path]()
    for path in map(Path, inputs):
        if table := _list_in(path):
            warnings += [f"{path.name}: {warning}" for warning in (*table.warnings, *_unread_columns(table))]
            nodes += _listed(table)
        else:
            single.append(path)
    stems = Counter(map(_stem, single))
    folder = common_folder(each.absolute() for each in single)
    for each in single:
        told_apart = each.relative_to(folder) if each.is_absolute() else each
        nodes.append(FleetNode(_stem(each) if stems[_stem(each)] == 1 else str(told_apart), (each.absolute(),), folder))
    if not nodes:
        raise InputError("nodes", "is empty", "Name each node's log, manifest or folder, or a list of nodes")
    if repeated := [name for name, count in Counter(node.name for node in nodes).items() if count > 1]:
        raise InputError(listing(repeated, 5), "is given more than once", "Name each node once")
    return nodes, warnings


def common_folder(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([each.parent for each in paths] or [Path()]))


def _stem(path: Path) -> str:
    whole = Path(os.path.abspath(path))  # noqa: PTH100 - unlike Path.resolve, it keeps a link's own name
    if os.path.isdir(whole):  # noqa: PTH112 - unlike Path.is_dir, it does not raise on a name that cannot exist
        return whole.name
    return whole.parent.name if whole.name == "manifest.csv" else Path(whole.name.removesuffix(".gz")).stem


def _list_in(path: Path) -> Table | None:
    with suppress(InputError):  # then it is one node that cannot be read, which is reported in its turn
        table = read_table(path, key_columns={"path"})
        return table if table and "node" in table.columns else None
    return None


def _unread_columns(table: Table) -> Iterator[str]:
    """A site's inventory has columns of its own. One that was meant to change an audit must not be passed over."""
    for name in (name for name in table.columns if name not in _COLUMNS):
        if name in _OF_MANIFESTS:
            raise InputError(table.source, f"has the column {name!r}", "Put that in a manifest of the node's own")
        for meant in get_close_matches(name, _TERMS, 1):
            raise InputError(table.source, f"has the unknown column {name!r}", f"Call it `{meant}`, or remove it")
        yield f"the column {name!r} is not read"


def _listed(table: Table) -> Iterator[FleetNode]:
    """The rows of one node are one audit, so they cannot disagree about its terms."""
    if not table.rows:
        raise InputError(table.source, "has a header and no rows", "Add a row for each node")
    folder, rows = Path(table.source).absolute().parent, defaultdict[str, list[dict[str, str]]](list)
    for row, line in zip(table.rows, table.lines, strict=True):
        if not row["node"]:
            raise InputError(f"{table.source}, line {line}", "names no node", "Fill in the column `node`")
        rows[row["node"]].append(row)
    for name, own in rows.items():
        said = {column: {row[column] for row in own if row.get(column)} for column in _TERMS}
        if torn := [column for column, values in said.items() if len(values) > 1]:
            raise InputError(table.source, f"gives {name} more than one `{torn[0]}`", "Give each node one")
        declared, reference, timezone = (min(said[column], default=None) for column in _TERMS)
        yield FleetNode(
            name,
            tuple(_beside(folder, row["path"]) for row in own if row["path"]),
            folder,
            declared=_beside(folder, declared) if declared and Path(declared).suffix else declared,
            reference=_beside(folder, reference) if reference else None,
            timezone=timezone,
        )


def _beside(folder: Path, cell: str) -> Path:
    return folder / (cell if os.path.lexists(folder / cell) else cell.replace("\\", "/"))  # as written on Windows


def _expanded(path: Path, options: ReadOptions) -> list[Path]:
    with reading(path):
        if not path.is_dir() or (path / "manifest.csv").exists() or store_entries(path, options):
            return [path]
        found = sorted(each for each in path.iterdir() if not each.name.startswith("."))
        sidecars = {file for each in found if each.is_file() for file in recording_files(each) if file != each}
    if not found:
        raise InputError(path, "is an empty folder", "Put the node's logs in it")
    return [each for each in found if each not in sidecars]


@dataclass(frozen=True)
class NodeVerdict:
    """One node in brief. With an `error` it could not be audited at all, and is inconclusive.

    `kinds` are those of the findings that weigh, the worst first. `undeclared_gpu_hours` is the time of work that is
    unexplained or has a label that was not declared. `report` is its page's path within the fleet's folder.
    `lockstep` lists the groups of GPUs that worked together.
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
    ceiling: Ceiling = field(default_factory=Ceiling)
    lockstep: tuple[tuple[str, ...], ...] = ()
    advice: tuple[str, ...] = ()
    warnings: tuple[str, ...] = field(default=(), repr=False)
    errors: tuple[InputError, ...] = field(default=(), repr=False, compare=False)
    sketches: tuple[frozenset[int], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Fleet:
    """`nodes` has the worst first, and `counts` how many got each verdict. `usage` is their sum, by label.

    Each of the `copies` names nodes that share readings. Here they are a `replay`, and inconclusive at best.
    So is a fleet whose `ceiling`, the sum of its nodes', is not within its limit. Where the logs of a node are of
    several hosts, `machines` is `nodes` with each of those in its place, for people. Else it is empty.
    """

    verdict: Verdict
    counts: Mapping[Verdict, int]
    nodes: tuple[NodeVerdict, ...]
    usage: Mapping[str, Usage]
    copies: tuple[tuple[str, ...], ...]
    evidence: Evidence | None
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    ceiling: Ceiling
    advice: tuple[str, ...]
    machines: tuple[NodeVerdict, ...] = ()

    def shown(self) -> "Fleet":
        """The same with a node for each machine."""
        return replace(self, nodes=self.machines, counts=_counts(self.machines)) if self.machines else self


def _counts(nodes: Sequence[NodeVerdict]) -> dict[Verdict, int]:
    return {each: sum(node.verdict == each for node in nodes) for each in reversed(get_args(Verdict))}


def in_brief(name: str, result: Verification, summary: str) -> NodeVerdict:
    weighty = sorted((f for f in result.findings if f.verdict != "consistent"), key=lambda f: -severity(f.verdict))
    allowed = {*result.declaration["labels"], UNOBSERVED, IDLE} - {UNEXPLAINED}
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
        ceiling=result.ceiling,
        lockstep=tuple(each.devices for each in result.lockstep),
        advice=result.advice,
        warnings=result.warnings,
        errors=result.errors,
        sketches=tuple(sketch for row in result.rows for sketch in row.course.sketches),
    )


def machines_of(result: Verification) -> Iterator[tuple[str, Verification]]:
    """Each machine's part of an audit of several, unless an unread input or a broken budget is of no known one."""
    if result.errors or any(each.verdict == "violation" and not each.device for each in result.findings):
        return
    for host, names in by_host(each.device for each in result.devices).items():
        devices = tuple(each for each in result.devices if each.device in names)
        findings = tuple(f for f in result.findings if (f.device in names or not f.device) and f.kind != "over-ceiling")
        shares = [each.period_covered for each in devices if each.period_covered is not None]
        own = replace(
            result,
            verdict=worst(each.verdict for each in findings),
            findings=findings,
            rows=tuple(row for row in result.rows if row.device in names),
            devices=devices,
            period_covered=sum(shares) / len(shares) if shares else None,
            usage=_total([each.usage for each in devices]),
            lockstep=tuple(each for each in result.lockstep if set(each.devices) & set(names)),
            ceiling=result.host_ceilings[host],
        )
        yield host, own


def not_audited(name: str, error: InputError, declared: Declaration | None) -> NodeVerdict:
    ceiling = unseen(declared) if declared else Ceiling()
    return NodeVerdict(name, "inconclusive", "could not be audited", error=str(error), errors=(error,), ceiling=ceiling)


def summarise(nodes: Sequence[NodeVerdict], warnings: Iterable[str] = (), limit: float | None = None) -> Fleet:
    """Violations go by the undeclared time. Other nodes go by how little of them was seen, and then by name."""
    nodes = _over_one_period(nodes)
    places = {name: place for place, name in enumerate(in_order(node.node for node in nodes))}
    owners, groups = [node.node for node in nodes for _ in node.sketches], dict[str, frozenset[str]]()
    for pair in sharing([sketch for node in nodes for sketch in node.sketches]):
        joined = frozenset(name for number in pair for name in groups.get(owners[number], [owners[number]]))
        groups |= dict.fromkeys(joined, joined)
    copies = tuple(tuple(in_order(names)) for names in dict.fromkeys(groups.values()) if len(names) > 1)
    copied = {name for names in copies for name in names}
    nodes = [_as_copy(node) if node.node in copied else node for node in nodes]
    ordered = sorted(nodes, key=lambda node: (-severity(node.verdict), -_gravity(node), places[node.node]))
    evidences = [node.evidence for node in nodes if node.evidence]
    ceiling = summed({node.node: node.ceiling for node in ordered}, limit)
    return Fleet(
        verdict=worst([*(node.verdict for node in nodes), *(each.verdict for each in limit_findings(ceiling))]),
        counts=_counts(nodes),
        nodes=tuple(ordered),
        usage=_total([node.usage for node in ordered]),
        copies=copies,
        evidence=combine_evidence(evidences) if evidences else None,
        warnings=(*warnings, *(warning for node in ordered for warning in node.warnings)),
        errors=tuple(dict.fromkeys(error for node in ordered for error in node.errors)),
        ceiling=ceiling,
        advice=tuple(dict.fromkeys(step for node in ordered for step in node.advice)),
    )


def _over_one_period(nodes: Sequence[NodeVerdict]) -> list[NodeVerdict]:
    """With no declared period, a node whose log began late or ended early may have worked while the others' ran."""
    extents = {
        node.node: (clock.origin_s, clock.origin_s + node.period.end_s - node.period.start_s)
        for node in nodes
        if node.period and not node.ceiling.has_period and (clock := Clock.of(node.period.start))
    }
    edges_s = [edge_s for extent in extents.values() for edge_s in extent]
    whole_s = max(edges_s, default=0.0) - min(edges_s, default=0.0)
    lacking_s = {name: whole_s - (end_s - start_s) for name, (start_s, end_s) in extents.items()}
    return [
        replace(node, ceiling=lengthened(node.ceiling, lacking_s[node.node]))
        if lacking_s.get(node.node, 0.0) > SAME_START_S
        else node
        for node in nodes
    ]


def _as_copy(node: NodeVerdict) -> NodeVerdict:
    """Nothing shows which of two is the original. The node's own report could not know of the other."""
    summary = "it shares readings with another node"
    summary = summary if node.verdict == "consistent" else f"{node.summary}, and {summary}"
    kinds = tuple(dict.fromkeys((*node.kinds, "replay")))
    hours = sum(each.gpu_hours for each in node.usage.values())
    usage = {label: replace(each, low=0.0, high=hours) for label, each in node.usage.items()}  # all of it is in doubt
    devices = {name: worst([verdict, "inconclusive"]) for name, verdict in node.devices.items()}
    verdict, ceiling = worst([node.verdict, "inconclusive"]), at_peak(node.ceiling)
    return replace(node, verdict=verdict, devices=devices, kinds=kinds, summary=summary, usage=usage, ceiling=ceiling)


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
