"""Write a file so that it is either whole or untouched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from powersig.errors import InputError


def first_bytes(path: str | os.PathLike[str], count: int = 100) -> bytes | None:
    """By default enough of a file to tell its kind. None if there is no plain file to read."""
    with suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as stream:
                return stream.read(count)
    return None


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`, and move it there when the block ends without an error."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".powersig-{os.urandom(6).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise InputError(path, "is a folder or a device", "Name a file to write")
        if b"PRIVATE KEY-----" in (first_bytes(target) or b""):
            raise InputError(path, "is a private key", "Write to another file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise InputError(path, cause, "Check the folder, its permissions and its free space") from error
