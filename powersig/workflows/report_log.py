"""`report`: make a report of a monitor's log."""

import os

from powersig.audit.monitor.log import conclude_log
from powersig.audit.signing.keys import load_private_key, load_public_key
from powersig.audit.verdict import Verification
from powersig.corpus.sources import InputSource
from powersig.report.folder import ReportWriter


def report_log(
    log: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    public_key: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Verification:
    """Write into the folder `out` the report that `verify` would, from a monitor's log alone.

    `key` signs the report. The log is first checked against `public_key`, or else against that key's public half.
    """
    signer = load_public_key(public_key) if public_key else load_private_key(key).public_key() if key else None
    writer = ReportWriter(out, key, [InputSource(os.fspath(log))], None)
    result, terms, bindings = conclude_log(log, signer)
    writer.write(result, bindings, terms.sensor, None)
    return result
