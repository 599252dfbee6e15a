"""Meet other people's code: load an optional library or what the user names, and hand results on as plain values."""

import dataclasses
import importlib
import math
import os
import runpy
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powersig.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame


def import_extra(source: str | os.PathLike[str], module: str, *, extra: str) -> Any:
    """Import an optional library, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        mend = f'In the powersig checkout, run: pip install ".[{extra}]"'
        raise InputError(source, f"needs the {extra} extra, which is not installed", mend) from error


def is_reference(text: str) -> bool:
    """Whether the text has the form `module:attribute` or `file.py:attribute`."""
    return ":" in text


def load_reference(reference: str) -> object:
    """Run the named file or import the named module, and return the attribute. Names found in files never come here."""
    place, _, attribute = reference.rpartition(":")
    if Path(f"{place}.py").is_file():
        place += ".py"
    if attribute not in (names := load_names(place, reference)):
        raise InputError(place, f"defines no {attribute!r}", "Check the name after the colon")
    return names[attribute]


def load_names(place: str, reference: str = "") -> dict[str, object]:
    """Run a file or import a module, and return all that it defines."""
    try:
        # What a file defines belongs to no importable module, so joblib sends it to its workers by value.
        return runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        cause = f"cannot be loaded ({type(error).__name__}: {error})"
        raise InputError(place or reference, cause, "Name a Python file or an installed module that runs") from error


def plain(value: Any) -> Any:
    """Convert a result to dicts, lists, texts and numbers. Fields left out of its `repr` are left out here too."""
    if isinstance(value, float):  # first, as a long audit has a million of them
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value):
        return {name: plain(getattr(value, name)) for name in _shown(value.__class__)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Exception) else value


@cache
def _shown(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.repr)


def frame_of(rows: Iterable[Any], kind: type | None = None, *, without: Collection[str] = ()) -> "DataFrame":
    """A row for each result. What a field holds by name becomes columns such as `probabilities.training`.

    With no rows, it still has a column for each field of their `kind`.
    """
    import pandas as pd

    found = [{key: value for key, value in plain(row).items() if key not in without} for row in rows]
    if kind and not found:
        return pd.DataFrame(columns=[name for name in _shown(kind) if name not in without])
    return pd.json_normalize(found)
