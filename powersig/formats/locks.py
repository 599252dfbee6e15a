"""Keep two processes from writing the same thing. The system lifts a lock when its holder dies. Windows has none."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from powersig.errors import InputError


def lock(descriptor: int, name: str | os.PathLike[str], *, wait: bool = False) -> None:
    """Hold an open file until it is closed."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError as error:
            raise InputError(name, "is in use by another powersig", "Wait for it, or name another") from error
        except OSError:  # some network file systems have no locks
            return


@contextmanager
def locked_folder(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Make a folder if need be, and hold it for the block."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(os.devnull if sys.platform == "win32" else folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(folder, f"cannot be used as a folder ({error.strerror})", "Name another") from error
    try:
        lock(descriptor, folder, wait=wait)
        yield
    finally:
        os.close(descriptor)
