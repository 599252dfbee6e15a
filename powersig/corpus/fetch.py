"""Download the paper's dataset from the Hugging Face Hub one trace at a time, and keep only what is needed of it."""

import errno
import hashlib
import logging
import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers  # type: ignore[attr-defined]

from powersig.corpus.rates import H200_RATE_HZ, FetchedFolder
from powersig.corpus.records import parse_label, tags_from_name
from powersig.corpus.sources import free_bytes
from powersig.errors import InputError
from powersig.formats import open_trace
from powersig.formats.binary.npy import read_npy
from powersig.formats.files import excerpt, listing, locked_folder
from powersig.parallel import Progress, run_all
from powersig.trace import ReadOptions, Trace

_ATTEMPTS = 3
_RESUME = "run the same command again; what is done is kept"
_TRACE = re.compile(r"(\w+/power/(\w[\w.-]*))/channels/power/(shard_\d+/capture_(\d+))\.npy")
_SECONDS, _FEATURE_BYTES = 5, 30_000


class BadFileError(InputError):
    """One file cannot be had. The others may be."""


def _matches(file: RepoFile, local: Path) -> bool:
    """Large files are listed with their SHA-256, and small ones only with git's hash."""
    start = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size)
    with local.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: start).hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)


@dataclass(frozen=True)
class Hub:
    """A dataset at one revision. The client follows pages, waits out a 429 and resumes a cut transfer by itself."""

    repository: str
    revision: str
    endpoint: str | None = None

    def files(self) -> list[RepoFile]:
        with self._client(self.repository):
            try:
                return self._listed()
            except errors.HfHubHTTPError as error:
                # All but the newest clients wait out a 429 on every page except the first.
                if error.response.status_code != 429 or not (limit := parse_ratelimit_headers(error.response.headers)):
                    raise
                time.sleep(limit.reset_in_seconds + 1)
                return self._listed()

    def _listed(self) -> list[RepoFile]:
        api = HfApi(endpoint=self.endpoint)
        listed = api.list_repo_tree(self.repository, recursive=True, revision=self.revision, repo_type="dataset")
        return [each for each in listed if isinstance(each, RepoFile)]

    def download(self, file: RepoFile, folder: Path) -> Path:
        """Put a file at its own path below a folder. The client checks only the size, so the hash is checked here."""
        api, local = HfApi(endpoint=self.endpoint), folder / file.path
        for _ in range(_ATTEMPTS):
            with self._client(file.path):
                if not local.is_file():
                    api.hf_hub_download(
                        self.repository, file.path, repo_type="dataset", revision=self.revision, local_dir=folder
                    )
                if _matches(file, local):
                    return local
                local.unlink()
        raise BadFileError(file.path, f"came with the wrong hash {_ATTEMPTS} times", f"Check any proxy, and {_RESUME}")

    @contextmanager
    def _client(self, name: str) -> Iterator[None]:
        """Keep the client quiet and on plain HTTP, and explain its faults.

        The Hub serves files on Xet storage over HTTP too, where a fault has a status and a 429 is waited out. The Xet
        client raises a bare `RuntimeError` whatever went wrong, and its reuse of chunks gains nothing on noise.
        """
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
        try:
            with warnings.catch_warnings(action="ignore"):
                disable_progress_bars()
                yield
        except Exception as error:
            if known := self._explain(name, error):
                raise known from error
            raise
        finally:
            constants.HF_HUB_DISABLE_XET = before

    def _explain(self, name: str, error: BaseException) -> InputError | None:
        # Whatever goes wrong while it asks about a file, the client reports as a miss in its cache.
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):  # which is also a RepositoryNotFoundError
            mend = "Accept its terms on its page at Hugging Face, then run `hf auth login` or set HF_TOKEN"
            return InputError(self.repository, "is gated", mend)
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(self.repository, f"no longer has the revision {self.revision}", "Upgrade powersig")
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return InputError(self.repository, "is missing, private, or closed to your token", "Run `hf auth login`")
        if status == 429:
            mend = f"Log in for a higher limit or use fewer --jobs, wait five minutes, and {_RESUME}"
            return InputError(self.repository, "keeps refusing for too many requests", mend)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return InputError(name, "does not fit: the disk is full", f"Free some space, and {_RESUME}")
        # The client reports a wrong size as a bare OSError, which the system never raises without a number.
        if status == 404 or (type(error) is OSError and error.errno is None):
            return BadFileError(name, "is listed, but does not arrive whole", f"Later, {_RESUME}")
        if isinstance(error, OSError | RuntimeError) or type(error).__module__.startswith(("httpx", "huggingface_hub")):
            cause = f"cannot be fetched ({type(error).__name__}: {excerpt(str(error), 150)})"
            return InputError(name, cause, f"Check the connection and the folder, and {_RESUME}")
        return None


@dataclass(frozen=True)
class RemoteTrace:
    """One trace of the dataset, and the file that describes it."""

    label: str
    capture: int
    samples: RepoFile
    record: RepoFile | None


def select_traces(
    files: Sequence[RepoFile], families: Sequence[str] | None, kinds: Sequence[str] | None, captures: int | None
) -> tuple[list[RemoteTrace], tuple[str, ...]]:
    """The traces, the first captures of all workloads first, and a warning of any whose labels are not understood."""
    by_path = {each.path: each for each in files}
    found = [
        RemoteTrace(match[2], int(match[4]), file, by_path.get(f"{match[1]}/records/{match[3]}.json"))
        for file in files
        if (match := _TRACE.fullmatch(file.path))
    ]
    tags = {each.label: tags_from_name(each.label) for each in found}
    odd = [label for label, each in tags.items() if not each.label]
    names = {label: ({t.family}, {t.label, t.kind, t.strategy} - {""}) for label, t in tags.items() if t.label}
    for place, (option, asked) in enumerate((("--family", families), ("--kind", kinds))):
        known = {name for each in names.values() for name in each[place]}
        chosen = {parse_label(name.lower()) for name in asked} if asked else known
        if unknown := chosen - known:
            mend = f"Choose from {listing(sorted(known), 50)}"
            raise InputError(option, f"no selected trace has {min(unknown)!r}", mend)
        names = {label: each for label, each in names.items() if each[place] & chosen}
    wanted, taken = [], Counter[str]()
    for each in sorted(found, key=lambda each: (each.capture, each.label)):
        taken[each.label] += 1
        if each.label in names and taken[each.label] <= (captures or taken[each.label]):
            wanted.append(each)
    if not wanted:
        raise InputError("the dataset", "holds no trace in the layout that is expected", "Check --endpoint")
    return wanted, (f"these labels are not understood, and are left out: {listing(odd)}",) if odd else ()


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
class Download:
    """Fills a folder with copies at `rate_hz` of a hub's traces."""

    hub: Hub
    folder: FetchedFolder
    rate_hz: float
    keep_originals: bool

    @property
    def _originals(self) -> Path:
        return self.folder.path / "originals"

    def check_folder(self) -> None:
        """Refuse a folder that holds something else."""
        path, done = self.folder.path, self.folder.done()
        if path.is_file() or (not done and (path / "manifest.csv").exists()):
            raise InputError(path, "is a file or another corpus", "Name a new folder")
        if done and (before_hz := self.folder.read(*done[0]).copy_rate_hz) != self.rate_hz:
            raise InputError(path, f"holds copies at {before_hz:g} S/s", "Give that --rate, or name a new folder")

    def missing(self, wanted: Sequence[RemoteTrace]) -> list[RemoteTrace]:
        done = set(self.folder.done())
        return [
            each
            for each in wanted
            if (each.label, each.capture) not in done
            or (self.keep_originals and not (self._originals / each.samples.path).exists())
        ]

    def plan(self, wanted: Sequence[RemoteTrace], jobs: int | None) -> Fetch:
        """What it would take, with one original on the disk for each of `jobs`."""
        sizes = [each.samples.size for each in self.missing(wanted)]
        held = sum(sizes) if self.keep_originals else sum(sorted(sizes)[-(jobs or os.cpu_count() or 1) :])
        copies = sum(min(2 * _SECONDS * round(self.rate_hz), size) + _FEATURE_BYTES for size in sizes)
        return Fetch(
            repository=self.hub.repository,
            revision=self.hub.revision,
            folder=os.fspath(self.folder.path),
            labels=len({each.label for each in wanted}),
            traces=len(wanted),
            missing=len(sizes),
            download_bytes=sum(sizes),
            disk_bytes=held + copies,
            free_bytes=free_bytes(self.folder.path),
        )

    def carry_out(
        self, plan: Fetch, wanted: Sequence[RemoteTrace], jobs: int | None, progress: Progress | None
    ) -> Fetch:
        """Fetch the missing traces, if there is room for them. However it ends, those that are done are a corpus."""
        if plan.disk_bytes > plan.free_bytes:
            cause = f"has {plan.free_bytes / 1e9:.1f} GB free, and {plan.disk_bytes / 1e9:.1f} GB are needed"
            raise InputError(plan.folder, cause, "Free some space, or select less with --captures, --family or --kind")
        with locked_folder(self.folder.path):
            for stale in self._originals.glob(".cache/**/*.incomplete"):  # left by a client that was killed
                stale.unlink(missing_ok=True)
            try:
                calls = [(each,) for each in self.missing(wanted)]
                outcomes = run_all(self._fetch_one, calls, task="Fetching", jobs=jobs, progress=progress)
            except BaseException:
                with suppress(InputError):
                    self.folder.write_index()
                raise
            self.folder.write_index()
        return replace(plan, fetched=outcomes.count(None), errors=tuple(filter(None, outcomes)))

    def _fetch_one(self, wanted: RemoteTrace) -> InputError | None:
        """A fault of this one trace is returned. Any other would hit the rest too, and is raised."""
        try:
            files = [self.hub.download(each, self._originals) for each in (wanted.samples, wanted.record) if each]
        except BadFileError as error:
            return error
        sha256 = wanted.samples.lfs.sha256 if wanted.samples.lfs else None
        try:
            self.folder.keep(wanted.label, wanted.capture, _open(files[0]), self.rate_hz, sha256)
        except InputError as error:
            if Path(error.source) != files[0]:
                raise
            return error  # the original stays, to be looked at
        for each in () if self.keep_originals else files:
            each.unlink()
        return None


def _open(path: Path) -> Trace:
    """The layout of the dataset's records is inferred. If they give no rate, the published one holds."""
    try:
        return open_trace(path)
    except InputError:
        return read_npy(path, ReadOptions(rate_hz=H200_RATE_HZ), False)[0]
