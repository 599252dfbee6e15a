"""Audit the nodes of a fleet on many processes, and write its folder. docs/fleet.md describes both.

Workers only read. They send each report back, so they need neither the key nor a right to write.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from powersig.audit.declaration import Declaration
from powersig.audit.node.fleet import Fleet, FleetNode, NodeVerdict, in_brief, not_audited, summarise
from powersig.audit.node.inputs import audit
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.corpus.sources import open_sources
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress, run_each
from powersig.report.fleet_folder import FleetFolder
from powersig.report.folder import Report, ReportMaker
from powersig.report.verification_findings import group_findings
from powersig.report.verification_summary import headline
from powersig.trace import ReadOptions

T = TypeVar("T")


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
    out = None if folder is None else FleetFolder(Path(folder), key, nodes)
    terms = replace(terms, reference=_absolute(terms.reference), model=_absolute(terms.model))
    calls = [(node, terms, out is not None, out.signer if out else None) for node in nodes]
    outcomes, verdicts = run_each(_audit_safely, calls, task="Verifying nodes", jobs=jobs, progress=progress), []
    for node, outcome in zip(nodes, outcomes, strict=True):
        died = InputError(node.name, "ended the process that audited it", "Give it more memory, or run `verify` on it")
        verdict, report = outcome or (not_audited(node.name, died), None)
        verdicts.append(out.add(verdict, report) if out and report else verdict)
    if all(each.error for each in verdicts):
        raise verdicts[0].errors[0]
    fleet = summarise(verdicts, warnings)
    if out:
        out.finish(fleet)
    return fleet


def _absolute(choice: T) -> T | Path:
    return Path(choice).absolute() if isinstance(choice, str | os.PathLike) else choice


def _audit_safely(
    node: FleetNode, terms: FleetTerms, is_reported: bool, signer: str | None
) -> tuple[NodeVerdict, Report | None]:
    try:
        return _audit(node, terms, is_reported, signer)
    except InputError as error:
        return not_audited(node.name, error), None
    except Exception as error:  # a bug that one node's files bring out must not cost the others their verdicts
        cause = f"met an internal error ({type(error).__name__}: {error})"
        mend = "Run `verify` on it with POWERSIG_DEBUG=1 to see where"
        return not_audited(node.name, InputError(node.name, cause, mend)), None


def _audit(
    node: FleetNode, terms: FleetTerms, is_reported: bool, signer: str | None
) -> tuple[NodeVerdict, Report | None]:
    declared, reference = node.declared or terms.declaration or (), node.reference or terms.reference
    criteria = open_criteria(declared, model=terms.model, reference=reference, feature_set=terms.feature_set)
    options = replace(terms.options, timezone=node.timezone or terms.options.timezone)
    sources = open_sources(node.inputs(options), options, feature_set=criteria.feature_set)
    maker = ReportMaker(sources, options, signer) if is_reported else None
    bindings = bind(criteria, terms.model, reference) if maker else None
    result = audit(sources, criteria, jobs=1)
    report = maker.make(result, bindings, criteria.sensor, criteria.reference) if maker and bindings else None
    return in_brief(node.name, result, headline(result, group_findings(result))), report
