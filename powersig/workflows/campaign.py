"""`campaign`: record a labelled corpus, one workload after another."""

import os
import threading
from pathlib import Path

from powersig.corpus.campaign import Campaign, read_campaign, record_campaign
from powersig.parallel import Progress


def run_campaign(
    file: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> Campaign:
    """Record every capture of a campaign's TOML file that the folder `out` does not hold yet.

    The folder is a corpus after each capture. Call it again to resume, or after adding to the file.
    """
    return record_campaign(read_campaign(file), Path(out), stop or threading.Event(), progress)
