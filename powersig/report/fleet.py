"""Audit the nodes of a fleet on many processes, and write its folder. docs/fleet.md describes both.

Workers only read. They send each report back, so they need neither the key nor a right to write.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from powersig.audit.declaration import Declaration
from powersig.audit.node.fleet import Fleet, FleetNode, NodeVerdict, in_brief, not_audited, summarise
from powersig.audit.node.inputs import audit
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.audit.signing.checking import PAGE
from powersig.corpus.sources import open_sources
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.interop import plain
from powersig.parallel import Progress, run_each
from powersig.report import as_json, write_files
from powersig.report.findings import group_findings, headline
from powersig.report.folder import Report, ReportMaker, ReportWriter, header
from powersig.report.page import render_page
from powersig.trace import ReadOptions


@dataclass(frozen=True)
class FleetTerms:
    """What holds for each node that has no terms of its own."""

    declaration: Declaration | None
    reference: ReferenceChoice
    model: ModelChoice
    feature_set: FeatureSet | None
    options: ReadOptions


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
    out = None if folder is None else ReportWriter(folder, key)
    places = _places(nodes, out) if out else {}
    if isinstance(terms.reference, str | os.PathLike):  # a worker may run in another folder
        terms = replace(terms, reference=Path(terms.reference).absolute())
    if isinstance(terms.model, str | os.PathLike):
        terms = replace(terms, model=Path(terms.model).absolute())
    calls = [(node, terms, out is not None, out.signer if out else None) for node in nodes]
    outcomes, verdicts = run_each(_audit_node, calls, task="Verifying nodes", jobs=jobs, progress=progress), []
    for node, outcome in zip(nodes, outcomes, strict=True):
        died = InputError(node.name, "ended the process that audited it", "Give it more memory, or run `verify` on it")
        verdict, report = outcome or (not_audited(node.name, died), None)
        if out and report:
            out.store(report, places[node.name])
            verdict = replace(verdict, report=f"{places[node.name]}/{PAGE}")
        verdicts.append(verdict)
    if all(each.error for each in verdicts):
        raise verdicts[0].errors[0]
    fleet = summarise(verdicts, warnings)
    if out:
        document = header("powersig-fleet", version=1) | {"key_id": out.signer}
        page = render_page("fleet.html", fleet=fleet, document=document)
        write_files(out.path, {"fleet.json": as_json(document | plain(fleet)), "fleet.html": page})
    return fleet


def _places(nodes: Sequence[FleetNode], out: ReportWriter) -> dict[str, str]:
    """A folder for each node, whose name is safe in a path and a link, and unlike the others in any case of letters."""
    places, taken = {}, set()
    for node in nodes:
        stem = "-".join(re.findall(r"[a-z0-9_]+", node.name.lower()))[-60:].strip("-") or "node"
        free = next(each for n in count(1) if (each := stem if n == 1 else f"{stem}-{n}") not in taken)
        taken.add(free)
        places[node.name] = f"nodes/{free}"
    for place in ("nodes", *places.values()):
        out.check(within=place)
    ours = Path(os.path.realpath(out.path))
    for path in (path for node in nodes for path in node.paths):
        theirs = Path(os.path.realpath(path))
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours / "nodes"):
            raise InputError(out.path, f"would put reports among the inputs in {path}", "Name another folder")
    return places


def _audit_node(
    node: FleetNode, terms: FleetTerms, is_reported: bool, signer: str | None
) -> tuple[NodeVerdict, Report | None]:
    try:
        declared, reference = node.declared or terms.declaration or (), node.reference or terms.reference
        criteria = open_criteria(declared, model=terms.model, reference=reference, feature_set=terms.feature_set)
        options = replace(terms.options, timezone=node.timezone or terms.options.timezone)
        sources = open_sources(node.inputs(options), options, feature_set=criteria.feature_set)
        maker = ReportMaker(sources, options, signer) if is_reported else None
        bindings = bind(criteria, terms.model, reference) if maker else None
        result = audit(sources, criteria, jobs=1)
        report = maker.make(result, bindings, criteria.sensor, criteria.reference) if maker and bindings else None
        return in_brief(node.name, result, headline(result, group_findings(result))), report
    except InputError as error:
        return not_audited(node.name, error), None
    except Exception as error:  # a bug that one node's files bring out must not cost the others their verdicts
        cause = f"met an internal error ({type(error).__name__}: {error})"
        mend = "Run `verify` on it with POWERSIG_DEBUG=1 to see where"
        return not_audited(node.name, InputError(node.name, cause, mend)), None
