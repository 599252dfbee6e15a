"""Turn what goes wrong with a file into the one kind of error that callers expect."""

import importlib
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from powersig.errors import InputError, PowersigError
from powersig.formats.limits import MAX_EXPANSION, max_unpacked_bytes


def damaged(path: Path, cause: str) -> InputError:
    """Make the error for a file whose bytes do not add up."""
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


def import_extra(path: Path, module: str, *, extra: str) -> Any:
    """Import an optional library, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        mend = f'In the powersig checkout, run: pip install ".[{extra}]"'
        raise InputError(path, f"needs the {extra} extra, which is not installed", mend) from error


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
