"""Results as plain JSON values."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Convert a result to dicts, lists, texts and numbers. Fields left out of its `repr` are left out here too."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Exception):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
