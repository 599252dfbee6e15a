"""Between frozen dataclasses and plain JSON values, guided by the fields' types.

Decoding builds only the class that the caller asks for and the scorers listed here, so a file cannot name code.
"""

import dataclasses
import math
from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np

from powersig.detection.scorers import Cascade, Gated, Integers, Kernel, Linear, Scaled, Scorer, Trees, Weighted
from powersig.errors import InputError

# The keys and the classes' field names are the file format. Add to them, and never change one.
SCORERS: dict[str, type] = {
    "scaled": Scaled,
    "linear": Linear,
    "kernel": Kernel,
    "trees": Trees,
    "weighted": Weighted,
    "cascade": Cascade,
    "gated": Gated,
}
SINCE_VERSION_2 = {"added": True}
"""Marks a field that the first models lack. It is written only where it is set, so that they keep their bytes."""
_type_hints = cache(get_type_hints)
_KEYS = {kind: key for key, kind in SCORERS.items()}


def encode(value: Any) -> Any:
    """Make JSON values of a dataclass and all that it holds."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    if hasattr(value, "estimator"):
        raise InputError(
            "--recipe",
            f"a {type(value.estimator).__name__} can be evaluated, but not saved without pickle",
            "Use a linear classifier, an RBF SVC, a tree, a forest or XGBoost, alone or after a StandardScaler",
        )
    written = (each for each in dataclasses.fields(value) if not _is_added(each) or getattr(value, each.name))
    fields = {each.name: encode(getattr(value, each.name)) for each in written}
    return {"type": _KEYS[type(value)], **fields} if type(value) in _KEYS else fields


def decode(kind: Any, value: Any) -> Any:
    """Build a value of a type from JSON values. Raises KeyError, TypeError or ValueError if they do not fit it."""
    if kind in (str, int, bool):  # first, as a model holds thousands of names
        return _expect(kind, value)
    origin = get_origin(kind)
    if origin is UnionType:  # something or None
        return None if value is None else decode(get_args(kind)[0], value)
    if kind is Scorer:
        kind = SCORERS[value["type"]]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _type_hints(kind)
        names = (each.name for each in dataclasses.fields(kind) if not _is_added(each) or each.name in value)
        return kind(**{name: decode(hints[name], value[name]) for name in names})
    if origin is tuple:
        inner = get_args(kind)[0]
        return tuple(decode(inner, item) for item in _expect(list, value))
    if origin is Literal:
        if value not in get_args(kind):
            raise ValueError(f"expected one of {get_args(kind)}")
        return value
    if origin is Mapping:
        return _expect(dict, value)
    if kind is float:
        if not math.isfinite(value):
            raise ValueError("a number is not finite")
        return float(value)
    array = np.array(_expect(list, value), np.int64 if kind == Integers else np.float64)
    if array.ndim > 2 or not np.isfinite(array).all():
        raise ValueError("an array has too many dimensions or is not finite")
    return array


def _is_added(field: dataclasses.Field[Any]) -> bool:
    return field.metadata == SINCE_VERSION_2


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
