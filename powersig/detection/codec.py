"""Between frozen dataclasses and plain JSON values, guided by the fields' types.

Decoding builds only the class that the caller asks for and the scorers listed here, so a file cannot name code.
"""

import dataclasses
from typing import Any

import msgspec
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
"""Marks a field that the first models lack. It is left out while it has its default, so they keep their bytes."""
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
    pairs = ((each, encode(getattr(value, each.name))) for each in dataclasses.fields(value))
    fields = {each.name: held for each, held in pairs if each.metadata != SINCE_VERSION_2 or held != _default(each)}
    return {"type": _KEYS[type(value)], **fields} if type(value) in _KEYS else fields


def _default(field: dataclasses.Field[Any]) -> Any:
    return encode(field.default if field.default_factory is dataclasses.MISSING else field.default_factory())


def decode(kind: Any, value: Any) -> Any:
    """Build a value of a type from JSON values. Call it within `DocumentKind.opened`, which reports any misfit."""
    return msgspec.convert(value, kind, dec_hook=_scorer_or_array)


def _scorer_or_array(kind: Any, value: Any) -> Any:
    if kind is Scorer:
        return decode(SCORERS[value["type"]], value)
    array = np.array(value, np.int64 if kind == Integers else np.float64)
    if not 0 < array.ndim <= 2 or not np.isfinite(array).all():
        raise ValueError("expected a vector or a matrix of finite numbers")
    return array
