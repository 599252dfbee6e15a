"""Download the paper's dataset one trace at a time, and keep only what is needed of it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.corpus.fetched import FetchedFolder
from powersig.corpus.hub import BadFileError, Hub
from powersig.corpus.outputs import free_bytes
from powersig.corpus.selection import RemoteTrace
from powersig.corpus.study import H200_RATE_HZ
from powersig.errors import InputError
from powersig.formats import npy, open_trace
from powersig.formats.locks import locked_folder
from powersig.parallel import Progress, run_all
from powersig.trace import ReadOptions, Trace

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
class Download:
    """Fills a folder with copies at `rate_hz` of a hub's traces."""

    hub: Hub
    folder: FetchedFolder
    rate_hz: float
    keep_originals: bool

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
            or (self.keep_originals and not (self.folder.originals / each.samples.path).exists())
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
        """Fetch what was planned, if there is room for it, and add what came of it."""
        if plan.disk_bytes > plan.free_bytes:
            cause = f"has {plan.free_bytes / 1e9:.1f} GB free, and {plan.disk_bytes / 1e9:.1f} GB are needed"
            raise InputError(plan.folder, cause, "Free some space, or select less with --captures, --family or --kind")
        outcomes = self._run(wanted, jobs, progress)
        return replace(plan, fetched=outcomes.count(None), errors=tuple(filter(None, outcomes)))

    def _run(
        self, wanted: Sequence[RemoteTrace], jobs: int | None, progress: Progress | None
    ) -> list[InputError | None]:
        """Fetch the missing traces, and give the error of each. However it ends, those that are done are a corpus."""
        with locked_folder(self.folder.path):
            for stale in self.folder.originals.glob(".cache/**/*.incomplete"):  # left by a client that was killed
                stale.unlink(missing_ok=True)
            try:
                calls = [(each,) for each in self.missing(wanted)]
                outcomes = run_all(self._fetch_one, calls, task="Fetching", jobs=jobs, progress=progress)
            except BaseException:
                with suppress(InputError):
                    self._index()
                raise
            self._index()
        return outcomes

    def _index(self) -> None:
        if done := self.folder.done():
            self.folder.write_index(done)

    def _fetch_one(self, wanted: RemoteTrace) -> InputError | None:
        """A fault of this one trace is returned. Any other would hit the rest too, and is raised."""
        try:
            files = [self.hub.download(each, self.folder.originals) for each in (wanted.samples, wanted.record) if each]
        except BadFileError as error:
            return error
        try:
            self.folder.keep(wanted.label, wanted.capture, _open(files[0]), self.rate_hz, wanted.samples.sha256)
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
        return npy.read_all(path, ReadOptions(rate_hz=H200_RATE_HZ))[0]
