"""`fleet`: audit many nodes into one summary."""

import os
from collections.abc import Iterable

from powersig.audit.declaration import Declared, parse_declaration
from powersig.audit.node.fleet import Fleet, list_nodes
from powersig.audit.opening import ReferenceChoice
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.parallel import Progress
from powersig.report.fleet import FleetTerms, audit_fleet
from powersig.trace import ReadOptions


def fleet(
    nodes: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    declared: Declared | None = None,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    report: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Fleet:
    """Audit each of many nodes as `verify` would, in parallel or on a `cluster`, and list them with the worst first.

    Each input is one node's log, manifest or folder of logs, or a table with the columns `node` and `path`, which may
    give a node its own `declared`, `reference` and `timezone`. `report` names a folder for the summary's page and JSON
    and for each node's report, which `key` signs. A node that cannot be audited is inconclusive, is listed in
    `errors`, and stops no other.
    """
    if key is not None and report is None:
        raise InputError("--key", "signs reports, and none is asked for", "Add --report FOLDER")
    listed, warnings = list_nodes([nodes] if isinstance(nodes, str | os.PathLike) else nodes)
    if declared is None and (bare := [node.name for node in listed if node.declared is None]):
        mend = "Give it, or name a list of nodes with a column `declared`"
        raise InputError("--declared", f"is needed, as {bare[0]} has no declaration of its own", mend)
    terms = FleetTerms(
        None if declared is None else parse_declaration(declared),
        reference,
        model,
        None if feature_set is None else get_feature_set(feature_set),
        options or ReadOptions(),
    )
    return audit_fleet(listed, terms, warnings, folder=report, key=key, jobs=jobs, progress=progress)
