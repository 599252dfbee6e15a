"""Handle files safely: limits on what is read, one kind of error, writes that are whole, and locks."""

import gzip
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from powersig.errors import InputError, PowersigError

# A file past one of these sizes is refused. Each lies well above real use; docs/formats.md lists them.
MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 4096
MAX_HEADER_LINES = 2000
MAX_HEADER_BYTES = 4 << 20
MAX_TABLE_BYTES = 256 << 20
MAX_METADATA_BYTES = 16 << 20
MAX_ARRAYS = 4096
MAX_DEPTH = 64
MAX_DEVICES = 1024
MAX_LANES = 64
# Libraries unpack a stored piece, such as an HDF5 chunk, in one go.
MAX_PIECE_BYTES = 1 << 30

# Logs shrink 5 to 40 times and deflate can reach 1,032, so the ratio parts recordings from bombs at any size.
MAX_EXPANSION = 250
FREE_EXPANSION_BYTES = 64 << 20


def max_unpacked_bytes(packed_bytes: int) -> int:
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed_bytes)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(path, cause, "Copy or export it again")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report the failures of the file system, and of unpacking bytes, as bad input."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(path, "does not exist", "Check the name and the folder") from error
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror or error})", "Check the file and its disk") from error
    except (EOFError, struct.error) as error:
        raise damaged(path, "is cut short") from error
    except zlib.error as error:
        raise damaged(path, "holds damaged compressed data") from error


@contextmanager
def library_reading(path: Path, kind: str) -> Iterator[None]:
    """Report any failure of another project's parser as bad input: on a damaged file they raise all sorts."""
    try:
        yield
    except PowersigError:
        raise
    except Exception as error:
        raise damaged(path, f"is a damaged or cut {kind} file ({excerpt(str(error), 120)})") from error


def check_expansion(path: Path, *, packed_bytes: int, unpacked_bytes: int) -> None:
    """Refuse data that unpacks to far more than any recording does."""
    if unpacked_bytes > max_unpacked_bytes(packed_bytes):
        cause = f"unpacks to more than {MAX_EXPANSION} times its size, which is past the limit"
        raise InputError(path, cause, "If you trust it, save it without compression")


def excerpt(text: str, length: int = 60) -> str:
    """Shorten text from a file for a message, and keep control characters off the terminal."""
    shown = "".join(character if character.isprintable() else " " for character in text[:length])
    return shown + "..." if len(text) > length else shown


def listing(names: Iterable[str], most: int = 24) -> str:
    """Join names from a file for a message."""
    shown = [excerpt(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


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


@contextmanager
def csv_target(path: str | os.PathLike[str], *, level: int) -> Iterator[Any]:
    """As `atomic_write`, and gzipped if the name ends in .gz. No date is stored, so equal content gives equal bytes."""
    with atomic_write(path) as stream:
        is_packed = os.fspath(path).lower().endswith(".gz")
        with gzip.GzipFile("", "wb", level, stream, mtime=0) if is_packed else nullcontext(stream) as target:
            yield target


def lock(descriptor: int, name: str | os.PathLike[str], *, wait: bool = False) -> None:
    """Keep other processes from an open file until it is closed. The system lifts a lock when its holder dies."""
    from filelock import lock_descriptor

    with suppress(OSError):  # some network file systems have no locks
        if not lock_descriptor(descriptor, blocking=wait):
            raise InputError(name, "is in use by another powersig", "Wait for it, or name another")


@contextmanager
def locked_folder(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Make a folder if need be, and hold it for the block by an empty file in it, since Windows locks only files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stream = (folder / ".powersig.lock").open("ab")
    except OSError as error:
        raise InputError(folder, f"cannot be used as a folder ({error.strerror})", "Name another") from error
    with stream:
        lock(stream.fileno(), folder, wait=wait)
        yield
