"""Keep two processes from writing the same thing. The system lifts a lock when its holder dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from powersig.errors import InputError


def lock(descriptor: int, name: str | os.PathLike[str], *, wait: bool = False) -> None:
    """Hold an open file until it is closed."""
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
