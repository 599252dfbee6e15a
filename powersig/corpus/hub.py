"""Files of a dataset on the Hugging Face Hub, through its own client, with its faults put into words."""

import errno
import hashlib
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers  # type: ignore[attr-defined]

from powersig.errors import InputError
from powersig.formats.faults import excerpt

_ATTEMPTS = 3
_RESUME = "run the same command again; what is done is kept"


class BadFileError(InputError):
    """One file cannot be had. The others may be."""


@dataclass(frozen=True)
class RemoteFile:
    """Large files are listed with their SHA-256, and small ones only with git's hash."""

    path: str
    size: int
    sha256: str | None
    git_hash: str

    def matches(self, local: Path) -> bool:
        start = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size)
        with local.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: start).hexdigest() == (self.sha256 or self.git_hash)


@dataclass(frozen=True)
class Hub:
    """A dataset at one revision. The client follows pages, waits out a 429 and resumes a cut transfer by itself."""

    repository: str
    revision: str
    endpoint: str | None = None

    def files(self) -> list[RemoteFile]:
        with self._faults(self.repository):
            try:
                return self._listed()
            except errors.HfHubHTTPError as error:
                # All but the newest clients wait out a 429 on every page except the first.
                if error.response.status_code != 429 or not (limit := parse_ratelimit_headers(error.response.headers)):
                    raise
                time.sleep(limit.reset_in_seconds + 1)
                return self._listed()

    def _listed(self) -> list[RemoteFile]:
        listed = HfApi(endpoint=self.endpoint).list_repo_tree(
            self.repository, recursive=True, revision=self.revision, repo_type="dataset"
        )
        return [
            RemoteFile(each.path, each.size, each.lfs.sha256 if each.lfs else None, each.blob_id)
            for each in listed
            if isinstance(each, RepoFile)
        ]

    def download(self, file: RemoteFile, folder: Path) -> Path:
        """Put a file at its own path below a folder. The client checks only the size, so the hash is checked here."""
        local = folder / file.path
        for _ in range(_ATTEMPTS):
            with self._faults(file.path), _over_plain_http():
                if not local.is_file():
                    hf_hub_download(
                        self.repository,
                        file.path,
                        repo_type="dataset",
                        revision=self.revision,
                        local_dir=folder,
                        endpoint=self.endpoint,
                    )
                if file.matches(local):
                    return local
                local.unlink()
        raise BadFileError(file.path, f"came with the wrong hash {_ATTEMPTS} times", f"Check any proxy, and {_RESUME}")

    @contextmanager
    def _faults(self, name: str) -> Iterator[None]:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                disable_progress_bars()
                yield
        except Exception as error:
            if known := self._explain(name, error):
                raise known from error
            raise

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


@contextmanager
def _over_plain_http() -> Iterator[None]:
    """The Hub serves files on Xet storage over HTTP too, where a fault has a status and a 429 is waited out.

    The Xet client raises a bare `RuntimeError` whatever went wrong, and its reuse of chunks gains nothing on noise.
    """
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before
