"""`fetch`: get the paper's public dataset, one trace at a time, and keep only what is needed of it."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.corpus.fetched import FetchedFolder
from powersig.corpus.hub import BadFileError, Hub, RemoteFile
from powersig.corpus.records import parse_label
from powersig.corpus.stores import tags_from_name
from powersig.corpus.study import H200_RATE_HZ
from powersig.errors import InputError
from powersig.formats import npy, open_trace
from powersig.formats.faults import listing
from powersig.formats.locks import locked_folder
from powersig.parallel import Progress, check_jobs, run_all
from powersig.trace import PROBE_MIN_RATE_HZ, ReadOptions, Trace

DATASETS = {"h200": Hub("simgar/h200-power-workload-traces-10MHz_5s", "bcd3f8dd7873e481d0467cccfb09fb8e6ce89568")}
DEFAULT_RATE_HZ = 200_000.0
_TRACE = re.compile(r"(\w+/power/(\w[\w.-]*))/channels/power/(shard_\d+/capture_(\d+))\.npy")
_SECONDS, _FEATURE_BYTES = 5, 30_000


@dataclass(frozen=True)
class Fetch:
    """What is selected and, at the end, what came of it. The sizes are of the traces that are `missing`.

    `disk_bytes` includes the originals that are on the disk at one time. `errors` holds the traces that failed.
    """

    repository: str
    revision: str
    folder: str
    labels: int
    traces: int
    missing: int
    download_bytes: int
    disk_bytes: int
    free_bytes: int
    fetched: int = 0
    warnings: tuple[str, ...] = ()
    errors: tuple[InputError, ...] = ()


@dataclass(frozen=True)
class _Wanted:
    label: str
    capture: int
    samples: RemoteFile
    record: RemoteFile | None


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
    hub, folder = replace(DATASETS[dataset], endpoint=endpoint), FetchedFolder(Path(out).absolute())
    done = _already_done(folder, rate_hz)
    wanted, warnings = _select(hub.files(), families, kinds, captures)
    missing = [
        each
        for each in wanted
        if (each.label, each.capture) not in done
        or (keep_originals and not (folder.originals / each.samples.path).exists())
    ]
    sizes = [each.samples.size for each in missing]
    held = sum(sizes) if keep_originals else sum(sorted(sizes)[-(jobs or os.cpu_count() or 1) :])
    copies = sum(min(2 * _SECONDS * round(rate_hz), size) + _FEATURE_BYTES for size in sizes)
    free = shutil.disk_usage(next(each for each in (folder.path, *folder.path.parents) if each.exists())).free
    labels = len({each.label for each in wanted})
    plan = Fetch(
        hub.repository,
        hub.revision,
        os.fspath(out),
        labels,
        len(wanted),
        len(missing),
        sum(sizes),
        held + copies,
        free,
        0,
        warnings,
    )
    if on_plan:
        on_plan(plan)
    if dry_run:
        return plan
    if plan.disk_bytes > free:
        cause = f"has {free / 1e9:.1f} GB free, and {plan.disk_bytes / 1e9:.1f} GB are needed"
        raise InputError(out, cause, "Free some space, or select less with --captures, --family or --kind")
    with locked_folder(folder.path):
        for stale in folder.originals.glob(".cache/**/*.incomplete"):  # left by a client that was killed
            stale.unlink(missing_ok=True)
        try:
            calls = [(hub, folder, each, rate_hz, keep_originals) for each in missing]
            errors = tuple(filter(None, run_all(_fetch_one, calls, task="Fetching", jobs=jobs, progress=progress)))
        except BaseException:
            with suppress(InputError):
                _index(folder)
            raise
        _index(folder)
    return replace(plan, fetched=len(missing) - len(errors), errors=errors)


def _index(folder: FetchedFolder) -> None:
    if done := folder.done():
        folder.write_index(done)


def _already_done(folder: FetchedFolder, rate_hz: float) -> set[tuple[str, int]]:
    done = folder.done()
    if folder.path.is_file() or (not done and (folder.path / "manifest.csv").exists()):
        raise InputError(folder.path, "is a file or another corpus", "Name a new folder")
    if done and (before_hz := folder.read(*done[0]).copy_rate_hz) != rate_hz:
        raise InputError(folder.path, f"holds copies at {before_hz:g} S/s", "Give that --rate, or name a new folder")
    return set(done)


def _select(
    files: Sequence[RemoteFile], families: Sequence[str] | None, kinds: Sequence[str] | None, captures: int | None
) -> tuple[list[_Wanted], tuple[str, ...]]:
    by_path = {each.path: each for each in files}
    found = [
        _Wanted(match[2], int(match[4]), file, by_path.get(f"{match[1]}/records/{match[3]}.json"))
        for file in files
        if (match := _TRACE.fullmatch(file.path))
    ]
    tags = {each.label: tags_from_name(each.label) for each in found}
    odd = [label for label, each in tags.items() if not each.label]
    names = {
        label: ({each.family}, {each.label, each.kind, each.strategy} - {""})
        for label, each in tags.items()
        if each.label
    }
    for place, (option, asked) in enumerate((("--family", families), ("--kind", kinds))):
        known = {name for each in names.values() for name in each[place]}
        chosen = {parse_label(name.lower()) for name in asked} if asked else known
        if unknown := chosen - known:
            raise InputError(
                option, f"no selected trace has {min(unknown)!r}", f"Choose from {listing(sorted(known), 50)}"
            )
        names = {label: each for label, each in names.items() if each[place] & chosen}
    wanted, taken = [], Counter[str]()
    for each in sorted(found, key=lambda each: (each.capture, each.label)):
        taken[each.label] += 1
        if each.label in names and taken[each.label] <= (captures or taken[each.label]):
            wanted.append(each)
    if not wanted:
        raise InputError("the dataset", "holds no trace in the layout that is expected", "Check --endpoint")
    return wanted, (f"these labels are not understood, and are left out: {listing(odd)}",) if odd else ()


def _fetch_one(hub: Hub, folder: FetchedFolder, wanted: _Wanted, rate_hz: float, keep: bool) -> InputError | None:
    """A fault of this one trace is returned. Any other would hit the rest too, and is raised."""
    try:
        files = [hub.download(each, folder.originals) for each in (wanted.samples, wanted.record) if each]
    except BadFileError as error:
        return error
    try:
        folder.keep(wanted.label, wanted.capture, _open(files[0]), rate_hz, wanted.samples.sha256)
    except InputError as error:
        if Path(error.source) != files[0]:
            raise
        return error  # the original stays, to be looked at
    for each in () if keep else files:
        each.unlink()
    return None


def _open(path: Path) -> Trace:
    """The layout of the dataset's records is inferred. If they give no rate, the published one holds."""
    try:
        return open_trace(path)
    except InputError:
        return npy.read(path, ReadOptions(rate_hz=H200_RATE_HZ))
