"""The readers of binary files. A format is a function under `@reads`, in any module here, and is listed nowhere else.

Every module is imported when a file is opened, so a reader imports its library only when it is called.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeAlias

from powersig.trace import ReadOptions, Trace

FormatReader: TypeAlias = Callable[[Path, ReadOptions, bool], list[Trace]]
"""Opens a file's devices, or those that the options name. With the last argument, `alone`, it opens only the first."""

HEAD_BYTES = 2056
_FORMATS: dict[str, tuple[re.Pattern[bytes], FormatReader]] = {}


def reads(name: str, signature: bytes) -> Callable[[FormatReader], FormatReader]:
    """Make a function the reader of files whose first `HEAD_BYTES` match the pattern `signature`."""
    return lambda reader: _FORMATS.setdefault(name, (re.compile(signature, re.DOTALL), reader))[1]


@cache
def binary_formats() -> dict[str, tuple[re.Pattern[bytes], FormatReader]]:
    """Give the signature and the reader of every format, by its name."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _FORMATS


def binary_format(head: bytes) -> str | None:
    """Name the format of a file from its first bytes. The earliest signature wins, as a later one may be chance."""
    ends = {name: match.end() for name, (signature, _) in binary_formats().items() if (match := signature.match(head))}
    return min(ends, key=ends.__getitem__, default=None)
