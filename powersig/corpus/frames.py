"""Take a pandas DataFrame for the table that it would be saved as."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from powersig.corpus.feature_table import column_name
from powersig.errors import InputError
from powersig.formats import Table

if TYPE_CHECKING:
    from pandas import DataFrame

FRAME_NAME = "DataFrame"


def is_frame(value: object) -> "TypeGuard[DataFrame]":
    """Whoever has a frame has imported pandas, and nobody else should wait for that."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def table_of(frame: "DataFrame") -> Table:
    """A named index counts as columns. The first row is line 1."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = tuple(column_name(str(name)) for name in frame.columns)
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(FRAME_NAME, f"has more than one column named {repeated[0]}", "Rename or remove one")
    cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    rows = tuple(dict(zip(columns, map(_text, row), strict=True)) for row in cells)
    return Table(FRAME_NAME, columns, rows, tuple(range(1, len(rows) + 1)))


def _text(cell: object) -> str:
    """One missing value makes a whole column of numbers float, yet channel 1.0 is still channel 1."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()
