"""Results as plain JSON values, and as tables."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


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
