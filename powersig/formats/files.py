"""Handle files safely: limits on what is read, one kind of error, writes that are whole and lose no evidence, locks."""

import gzip
import os
import shutil
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from powersig.errors import InputError, PowersigError
from powersig.formats.kinds import gives_way, kind_of_file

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

ENVELOPE_SUFFIX = ".dsse.json"
TEMPORARY = ".powersig-*.tmp"
UPDATE = "update"
"""The kind of a write that may replace anything, since the writer has read the file or owns its folder."""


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


def check_target(path: str | os.PathLike[str], kind: str = "") -> None:
    """Refuse a write that would lose a file of another `kind`, or one that is signed. Every write asks.

    A command may ask before its work. Without a `kind`, whatever can be made again is then in nobody's way.
    """
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.exists() and not target.is_file():
            raise InputError(path, "is a folder or a device", "Name a file to write")
        if target.suffix in (".html", ".json") and os.path.lexists(target.with_suffix(ENVELOPE_SUFFIX)):
            raise InputError(Path(path).parent, f"holds a signed report, with {target.name}", "Name another folder")
        if kind != UPDATE and (found := kind_of_file(target)) and not gives_way(found, kind):
            raise InputError(path, f"is a {excerpt(found, 80)}, and would be lost", "Name another file, or remove it")


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Report the failures of the file system as bad input."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise InputError(path, cause, "Check the folder, its permissions and its free space") from error


def _temporary_in(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / TEMPORARY.replace("*", os.urandom(6).hex())


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def atomic_write(path: str | os.PathLike[str], kind: str = "") -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`, and move it there when the block ends without an error.

    It replaces only a file of its `kind`, which by default is what its own content shows.
    """
    check_target(path, kind or UPDATE)
    with writing(path):
        target = Path(os.path.realpath(path))
        temporary = _temporary_in(target.parent)
        try:
            with _synced(temporary) as stream:
                yield stream
            check_target(path, kind or kind_of_file(temporary))  # the block may have taken hours
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes], kind: str = "", *, locks: bool = False) -> None:
    """Write files that belong together. None appears until all are on the disk, and a new folder appears in one step.

    With `locks`, of two writers at once the second sees all that the first wrote.
    """
    with writing(folder):
        target = Path(os.path.realpath(folder))
        staged = _temporary_in(target if target.is_dir() else target.parent)
        try:
            staged.mkdir()
            for name, content in files.items():
                with _synced(staged / name) as stream:
                    stream.write(content)
            with suppress(OSError):  # another writer was first
                if not target.exists():
                    staged.rename(target)
                    return
            with locked_folder(folder, wait=True) if locks else nullcontext():
                for name in files:
                    check_target(folder / name, kind or kind_of_file(staged / name))
                remove_files(folder, files, UPDATE)  # so that not even a kill leaves old and new side by side
                _move_all(staged, folder, list(files))
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def remove_files(folder: Path, names: Collection[str], kind: str = "") -> None:
    """Remove files that an output of this `kind` could replace, or else none."""
    for name in names:
        check_target(folder / name, kind)
    with writing(folder):
        for name in names:
            (folder / name).unlink(missing_ok=True)


def _move_all(source: Path, folder: Path, names: Collection[str]) -> None:
    with ExitStack() as undo:
        for name in names:
            undo.callback((source / name).replace(folder / name).unlink)
        undo.pop_all()


@contextmanager
def csv_target(path: str | os.PathLike[str], *, level: int, kind: str = "") -> Iterator[Any]:
    """As `atomic_write`, and gzipped if the name ends in .gz. No date is stored, so equal content gives equal bytes."""
    with atomic_write(path, kind) as stream:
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
