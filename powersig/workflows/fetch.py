"""`fetch`: get the paper's public dataset, one trace at a time, and keep only what is needed of it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from powersig.corpus.fetch import Download, Fetch, Hub, select_traces
from powersig.corpus.rates import H200_RATE_HZ, FetchedFolder
from powersig.errors import InputError
from powersig.parallel import Progress, check_jobs
from powersig.trace import PROBE_MIN_RATE_HZ

DATASETS = {"h200": Hub("simgar/h200-power-workload-traces-10MHz_5s", "bcd3f8dd7873e481d0467cccfb09fb8e6ce89568")}
DEFAULT_RATE_HZ = 200_000.0


def fetch(
    dataset: str,
    *,
    out: str | os.PathLike[str],
    families: Sequence[str] | None = None,
    kinds: Sequence[str] | None = None,
    captures: int | None = None,
    rate_hz: float = DEFAULT_RATE_HZ,
    keep_originals: bool = False,
    dry_run: bool = False,
    endpoint: str | None = None,
    on_plan: Callable[[Fetch], None] | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Fetch:
    """Make the folder `out` a corpus of the dataset `h200`. Call it again to resume, or to add to the selection.

    Each original is downloaded, checked by its hash, turned into features and a copy at `rate_hz`, and deleted.
    `kinds` are labels, kinds of training, `evasion` or strategies. `on_plan` hears the sizes before any download.
    """
    if dataset not in DATASETS:
        raise InputError(dataset, "is not a known dataset", f"Choose {', '.join(DATASETS)}")
    if not PROBE_MIN_RATE_HZ <= rate_hz <= H200_RATE_HZ:
        raise InputError("--rate", f"{rate_hz:g} is out of range", f"Give 38000 to {H200_RATE_HZ:.0f}")
    if captures is not None and captures < 1:
        raise InputError("--captures", "is too low", "Give a positive whole number")
    check_jobs(jobs)
    hub = replace(DATASETS[dataset], endpoint=endpoint)
    download = Download(hub, FetchedFolder(Path(out).absolute()), rate_hz, keep_originals)
    download.check_folder()
    wanted, warnings = select_traces(hub.files(), families, kinds, captures)
    plan = replace(download.plan(wanted, jobs), folder=os.fspath(out), warnings=warnings)
    if on_plan:
        on_plan(plan)
    return plan if dry_run else download.carry_out(plan, wanted, jobs, progress)
