"""Audit the nodes of a fleet on many processes, and write its folder. docs/stored-files.md describes that.

Workers only read. They send each report back, so they need neither the key nor a right to write.
"""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from powersig import __version__
from powersig.audit.declaration import Declaration, parse_declaration
from powersig.audit.node.ceiling import as_part
from powersig.audit.node.fleet import (
    Fleet,
    FleetNode,
    NodeVerdict,
    common_folder,
    in_brief,
    machines_of,
    not_audited,
    summarise,
)
from powersig.audit.node.inputs import audit
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.audit.signing.checking import DOCUMENT, FLEET_FILES, FLEET_TYPE, PAGE, REPORT_FILES
from powersig.corpus.sources import open_sources
from powersig.detection.model_file import ModelChoice, is_shipped
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats.document import canonical, sha256
from powersig.formats.files import TEMPORARY, check_target, locked_folder, remove_files, write_files
from powersig.interop import plain
from powersig.parallel import Progress, run_each
from powersig.report import as_json
from powersig.report.findings import group_findings, headline
from powersig.report.folder import Report, ReportMaker, ReportWriter, checksum, header
from powersig.report.page import render_page
from powersig.trace import ReadOptions

_PAGE, _DOCUMENT, _ENVELOPE = FLEET_FILES
_KIND = "fleet's summary"


@dataclass(frozen=True)
class FleetTerms:
    """What holds for each node that has no terms of its own."""

    declaration: Declaration | None
    reference: ReferenceChoice
    model: ModelChoice
    feature_set: FeatureSet | None
    options: ReadOptions


@dataclass(frozen=True)
class _Audited:
    """A node in brief, a hash of all that this follows from, and the `hashes` of its report's files.

    Where its logs turn out to be of several `machines`, the page lists those in its place.
    """

    verdict: NodeVerdict
    basis: str = ""
    hashes: Mapping[str, str] | None = None
    machines: tuple[NodeVerdict, ...] = ()


def audit_fleet(
    nodes: Sequence[FleetNode],
    terms: FleetTerms,
    warnings: Sequence[str],
    *,
    folder: str | os.PathLike[str] | None,
    key: str | os.PathLike[str] | None,
    jobs: int | None,
    progress: Progress | None,
) -> Fleet:
    """A fault in the fleet's own terms or folder is raised at once. If no node can be audited, the first error is."""
    if terms.declaration and any(node.declared is None and node.reference is None for node in nodes):
        open_criteria(terms.declaration, model=terms.model, reference=terms.reference, feature_set=terms.feature_set)
    if isinstance(terms.reference, str | os.PathLike):  # a worker may run in another folder
        terms = replace(terms, reference=Path(terms.reference).absolute())
    if isinstance(terms.model, str | os.PathLike) and not is_shipped(terms.model):
        terms = replace(terms, model=Path(terms.model).absolute())
    out = None if folder is None else ReportWriter(folder, key)

    def run(task: str, some: Sequence[FleetNode], *, examines: bool = True) -> Iterable[tuple[_Audited, Report | None]]:
        calls = [(node, terms, out is not None, out.signer if out else None, examines) for node in some]
        outcomes = run_each(_audit_node, calls, task=task, jobs=jobs, progress=progress)
        for node, outcome in zip(some, outcomes, strict=True):
            mend = "Give it more memory, or run `verify` on it"
            died = InputError(node.name, "ended the process that audited it", mend)
            yield outcome or _failed(node, terms, died)

    if out is None:
        return _summary([each for each, _ in run("Verifying nodes", nodes)], terms, warnings)
    places = _places(nodes, out)
    with locked_folder(out.path):
        done = {name: found for name, place in places.items() if (found := _stored(out, place))}
        for now, _ in run("Hashing nodes that have a report", [n for n in nodes if n.name in done], examines=False):
            if now.basis != done[now.verdict.node].basis:
                del done[now.verdict.node]
        left = [node for node in nodes if node.name not in done]
        _make_room(out, [places[node.name] for node in left], is_resumed=bool(done))
        for each, report in run("Verifying nodes", left):
            if report:
                remove_files(out.path, (_PAGE, _DOCUMENT), _KIND)  # an earlier summary would no longer be true
                out.store(report, places[each.verdict.node])
            done[each.verdict.node] = each
        reports = {places[name]: hashes for name in places if (hashes := done[name].hashes)}
        fleet = _summary([_linked(done[name], place) for name, place in places.items()], terms, warnings)
        _write_summary(out, fleet, reports, terms.declaration)
    return fleet


def _summary(audited: Sequence[_Audited], terms: FleetTerms, warnings: Sequence[str]) -> Fleet:
    if all(each.verdict.error for each in audited):
        raise audited[0].verdict.errors[0]
    limit = terms.declaration.max_operations if terms.declaration else None
    machines = summarise(list(_machines(audited))).nodes if any(each.machines for each in audited) else ()
    return replace(summarise([each.verdict for each in audited], warnings, limit), machines=machines)


def _machines(audited: Sequence[_Audited]) -> Iterator[NodeVerdict]:
    names = Counter(node.node for each in audited for node in each.machines or [each.verdict])
    for each in audited:
        for node in each.machines:
            name = node.node if names[node.node] == 1 else f"{each.verdict.node}: {node.node}"
            yield replace(node, node=name, report=each.verdict.report)
        if not each.machines:
            yield each.verdict


def _failed(node: FleetNode, terms: FleetTerms, error: InputError) -> tuple[_Audited, None]:
    declared = None
    with suppress(InputError):  # the declaration may be what failed
        declared = parse_declaration(node.declared or terms.declaration or ())
    verdict = not_audited(node.name, error, declared)
    return _Audited(verdict if node.declared else replace(verdict, ceiling=as_part(verdict.ceiling))), None


def _linked(each: _Audited, place: str) -> _Audited:
    return replace(each, verdict=replace(each.verdict, report=f"{place}/{PAGE}")) if each.hashes else each


def _make_room(out: ReportWriter, places: Iterable[str], *, is_resumed: bool) -> None:
    """Refuse what is in the way of the reports that are still to come, and clear away what a killed run had begun."""
    if os.path.lexists(out.path / REPORT_FILES[-1]):
        raise InputError(out.path, "holds a signed report of one node", "Name another folder")
    for place in ("nodes", *places):
        out.check(within=place)
    if not is_resumed:
        for name in FLEET_FILES:
            check_target(out.path / name, _KIND)
    for pattern in (TEMPORARY, f"nodes/{TEMPORARY}", f"nodes/*/{TEMPORARY}"):
        for each in list(out.path.glob(pattern)):
            shutil.rmtree(each, ignore_errors=True)


def _write_summary(
    out: ReportWriter, fleet: Fleet, reports: Mapping[str, Mapping[str, str]], declared: Declaration | None
) -> None:
    """A signed summary that says just this is left as it is."""
    document = header("powersig-fleet", version=1) | {"key_id": out.signer, **plain(fleet), "reports": reports}
    if out.is_valid(_ENVELOPE):
        earlier = json.loads((out.path / _DOCUMENT).read_bytes())
        if earlier == document | {"created": earlier["created"]}:
            return
    files = {
        _PAGE: render_page("fleet.html", fleet=fleet.shown(), document=document, declared=declared),
        _DOCUMENT: as_json(document),
    }
    predicate = {"verdict": fleet.verdict, "created": document["created"], "reports": reports}
    write_files(out.path, out.signed((files, predicate), _ENVELOPE, FLEET_TYPE), _KIND)


def _to_store(verdict: NodeVerdict) -> dict[str, Any]:
    errors, sketches = [each.args for each in verdict.errors], [sorted(each) for each in verdict.sketches]
    return {**plain(verdict), "warnings": verdict.warnings, "errors": errors, "sketches": sketches}


def _stored(out: ReportWriter, place: str) -> _Audited | None:
    """What an earlier run found of a node, if its report is whole and, with a key, signed by it."""
    with suppress(AttributeError, InputError, LookupError, OSError, TypeError, ValueError, msgspec.ValidationError):
        files = {name: (out.path / place / name).read_bytes() for name in (PAGE, DOCUMENT)}
        document = json.loads(files[DOCUMENT])
        if document.pop("sha256") == checksum(files[PAGE], document) and (not out.signer or out.is_valid(place)):
            stored = [document["node"], *document["node"]["machines"]]
            verdict, *machines = msgspec.convert(stored, list[NodeVerdict], dec_hook=lambda _, args: InputError(*args))
            return _Audited(verdict, document["node"]["basis"], _hashes(files), tuple(machines))
    return None


def _hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: sha256(content) for name, content in files.items()}


def _places(nodes: Sequence[FleetNode], out: ReportWriter) -> dict[str, str]:
    """A folder for each node, whose name is safe in a path and a link, and unlike the others in any case of letters."""
    places, taken = {}, set()
    for node in nodes:
        stem = "-".join(re.findall(r"[a-z0-9_]+", node.name.lower()))[-60:].strip("-") or "node"
        free = next(each for n in count(1) if (each := stem if n == 1 else f"{stem}-{n}") not in taken)
        taken.add(free)
        places[node.name] = f"nodes/{free}"
    if out.path.is_file():
        raise InputError(out.path, "is a file", "Name a folder for the reports")
    ours = Path(os.path.realpath(out.path))
    for path in (path for node in nodes for path in node.paths):
        theirs = Path(os.path.realpath(path))
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours / "nodes"):
            raise InputError(out.path, f"would put reports among the inputs in {path}", "Name another folder")
    return places


def _audit_node(
    node: FleetNode, terms: FleetTerms, is_reported: bool, signer: str | None, examines: bool
) -> tuple[_Audited, Report | None]:
    """Unless it `examines`, it goes only as far as the basis."""
    named = (node.declared, node.reference, terms.reference, terms.model)
    paths: list[Iterable[object]] = [node.paths, *([each] for each in named)]
    try:
        declared, reference = node.declared or terms.declaration or (), node.reference or terms.reference
        criteria = open_criteria(declared, model=terms.model, reference=reference, feature_set=terms.feature_set)
        options = replace(terms.options, timezone=node.timezone or terms.options.timezone)
        sources = open_sources(node.inputs(options), options, feature_set=criteria.feature_set)
        paths[0] = [*node.paths, *(entry.source for source in sources for entry in source.entries)]
        if enrolled := criteria.reference:
            paths += [enrolled.sources, *(step.added + step.retired for step in enrolled.history)]
        shorten, basis, report = _shortener(node.folder, paths), "", None
        if maker := ReportMaker(sources, options, signer) if is_reported else None:
            bindings, chosen = bind(criteria, terms.model, reference), criteria.feature_set
            listed = [(Path(each.name).name, len(each.entries), len(each.errors)) for each in sources]
            given = node.name, listed, maker.hashes, bindings, options, chosen.name, chosen.version, signer, __version__
            basis = sha256(canonical(plain(given)))
        if not examines:
            return _Audited(NodeVerdict(node.name, "inconclusive", "was not examined"), basis), None
        result = _renamed(audit(sources, criteria, jobs=1), shorten)
        parts = [(node.name, result)]
        if not node.declared:  # a declaration of its own is for all of its machines together
            result = replace(result, ceiling=as_part(result.ceiling))
            parts = [(node.name, result), *machines_of(result)]
        verdict, *machines = (in_brief(name, each, headline(each, group_findings(each))) for name, each in parts)
        if maker:
            stored = _to_store(verdict) | {"basis": basis, "machines": list(map(_to_store, machines))}
            report = maker.make(result, bindings, criteria.reference, stored)
        return _Audited(verdict, basis, _hashes(report[0]) if report else None, tuple(machines)), report
    except InputError as error:
        fault = error
    except Exception as error:  # a bug that one node's files bring out must not cost the others their verdicts
        cause = f"met an internal error ({type(error).__name__}: {error})"
        fault = InputError(node.name, cause, "Run `verify` on it with POWERSIG_DEBUG=1 to see where")
    return _failed(node, terms, _renamed(fault, _shortener(node.folder, paths)))


def _shortener(folder: Path, groups: Iterable[Iterable[object]]) -> Callable[[str], str]:
    """Make the paths in a text count from the folder. Those outside it count from the one that their group shares."""
    folders = {folder}
    for group in groups:
        paths = (Path(each) for each in group if isinstance(each, str | os.PathLike))
        if outside := [each for each in paths if each.is_absolute() and not each.is_relative_to(folder)]:
            folders.add(common_folder(outside))
    starts = sorted((re.escape(str(each).rstrip(os.sep) + os.sep) for each in folders), key=len, reverse=True)
    return partial(re.compile(rf"""(?<![^\s'"(])(?:{"|".join(starts)})(?=\S)""").sub, "")


def _renamed(value: Any, rename: Callable[[str], str]) -> Any:
    """A result with each text that it shows changed. The declaration is the user's words, and is bound by its hash."""
    if isinstance(value, str):
        return rename(value)
    if isinstance(value, InputError):
        return InputError(*map(rename, value.args))
    if is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in fields(value) if each.repr and each.name not in ("declaration", "readings"))
        return replace(value, **{name: _renamed(getattr(value, name), rename) for name in names})
    if isinstance(value, Mapping):
        return {_renamed(key, rename): _renamed(each, rename) for key, each in value.items()}
    return type(value)(_renamed(each, rename) for each in value) if type(value) in (tuple, list) else value
