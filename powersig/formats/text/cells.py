"""Read one cell as a number, with its decimal mark, digit groups and unit."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from powersig.formats.units import Unit, parse_unit

_MISSING = re.compile(
    r"|-{1,3}|\?|[+-]?nan(\(ind\))?|-?1\.#(ind|qnan)0*|null|none|err!?|<na>|#(n/a|nv|value!|div/0!|num!|ref!)"
    r"|\[?(n/?a|not (supported|available|found)|unknown error|insufficient permissions|gpu (is lost|requires reset))]?"
    r"|n/a \([^()]*\)|undefined",
    re.IGNORECASE,
)
_INFINITE = re.compile(r"([+-]?)(∞|inf|infinity|1\.#inf0*|unendlich|infini|infinito|oneindig)", re.IGNORECASE)
_NUMBER = re.compile(r"([+-]?)([0-9.,](?:[0-9.,']| (?=[0-9]{3}))*)([eE][+-]?[0-9]+)?\s*(\D*)")
_PLAIN = re.compile(r"[0-9]+[.,]?[0-9]*|[.,][0-9]+")
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)([.,])([0-9]*))?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})


class AmbiguousNumberError(ValueError):
    """Nothing in the file shows whether the comma in a number such as 1,234 is a decimal mark."""


def is_missing(cell: str) -> bool:
    """Say whether a cell is empty or holds one of the words for "no reading"."""
    return bool(_MISSING.fullmatch(cell))


def parse_number(cell: str, marks: str) -> tuple[float, Unit | None] | None:
    """Read a stripped cell as a number and the unit after it. None if it is something else.

    `marks` holds the decimal marks seen in the file, which decide only cells such as 1,234 and 1.234.
    """
    return _number(cell, marks) if len(cell) < 400 else None


# A log repeats the same few thousand cells.
@lru_cache(maxsize=1 << 14)
def _number(cell: str, marks: str) -> tuple[float, Unit | None] | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    match = _NUMBER.fullmatch(cell)
    if not match or "#" in cell:
        infinite = _INFINITE.fullmatch(cell)
        return (-math.inf if infinite[1] == "-" else math.inf, None) if infinite else None
    sign, digits, exponent, suffix = match.groups()
    unit = parse_unit(suffix) if suffix else None
    if suffix and unit is None:
        return None
    if not exponent and (either := _EITHER.fullmatch(digits)) and either[1] not in marks:
        if marks:
            digits = digits.replace(either[1], "")
        elif either[1] == ",":
            raise AmbiguousNumberError(cell)
    elif not _PLAIN.fullmatch(digits):
        if not (grouped := _GROUPED.fullmatch(digits)):
            return None
        digits = f"{grouped[1].replace(grouped[2], '')}.{grouped[4] or ''}"
    return float(sign + digits.replace(",", ".") + (exponent or "")), unit


def decimal_marks(cells: Iterable[str], separator: str | None) -> str:
    """Find the decimal marks that cells show beyond doubt. Failing that, semicolons go with decimal commas."""
    marks, doubtful = set[str](), set[str]()
    for cell in set(cells):
        match = _NUMBER.fullmatch(cell.translate(_LOOKALIKES)) if len(cell) < 400 else None
        if not match or (match[4] and not parse_unit(match[4])):
            continue
        if not match[3] and (either := _EITHER.fullmatch(match[2])):
            doubtful.add(either[1])
        elif _PLAIN.fullmatch(match[2]):
            marks.update(mark for mark in ".," if mark in match[2])
        elif grouped := _GROUPED.fullmatch(match[2]):
            marks.add(grouped[3] or {".": ",", ",": "."}.get(grouped[2], ""))
    return "".join(sorted(marks)) or ("," if separator == ";" and "," in doubtful else "")
