"""Conclude from a monitor's log alone, as `verify` does from recordings."""

import os
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from powersig.audit.bindings import Bindings
from powersig.audit.conclusion import conclude
from powersig.audit.history import further_of, rows_of
from powersig.audit.log import read_history
from powersig.audit.signing import BrokenEvidenceError
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding, Verification
from powersig.errors import InputError

_FROM_LOG = "This report was made from a monitor's log, which holds findings and hashes, and no samples."
_UNCHECKED = "The log's chain is whole, but no key was given to check who wrote it."


def conclude_log(path: str | os.PathLike[str], key: Ed25519PublicKey | None) -> tuple[Verification, Terms, Bindings]:
    """The runs under the terms of the last one are one audit. What others found is kept as findings."""
    try:
        history, _ = read_history(Path(path), key)
    except BrokenEvidenceError as error:
        raise InputError(path, f"does not check: {error}", "Name a monitor's log, as it was written") from error
    last = next((run for run in reversed(history.runs) if run.marks), None)
    if last is None or last.terms is None:
        raise InputError(path, "holds no account of any samples", "Run `powersig verify --report` on the recording")
    runs = history.under(last.started["inputs"])
    further = list(further_of(runs))
    for run in (run for run in history.runs if run not in runs):
        detail = f"the run that began at {run.started['time']} had another model, reference or declaration"
        further += [Finding("other-terms", "consistent", detail, run.started["source"]), *run.findings]
    result = conclude(list(rows_of(runs)), further, last.terms)
    limits = (_FROM_LOG, *([] if key else [_UNCHECKED]), *result.limits)
    return replace(result, limits=limits), last.terms, Bindings(**last.started["inputs"])
