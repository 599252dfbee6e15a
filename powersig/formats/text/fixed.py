"""Read a column of numbers in one fixed format, such as `%.5f`, `%.4E` or `%.2f W`, straight from a chunk's bytes.

Instruments and loggers write nearly all their numbers so. Arrow first copies each cell and builds an index of them,
which takes longer than the arithmetic here: see benchmarks/text_reading.py. Each result equals that of `float`.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A float holds any whole number of 15 digits exactly, and any power of ten up to the 22nd. Their quotient or product is
# then rounded once, and so correctly.
_MAX_DIGITS = 15
_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_MAX_PADDING = 8
_CELL = re.compile(r"[+-]?[0-9]+(?:([.,])([0-9]+))?(?:([eE])[+-]([0-9]{2,3}))?( ?[A-Za-z]*)")


@dataclass(frozen=True)
class FixedFormat:
    """What follows the whole part of each number: a mark and decimals, a letter and an exponent, and a unit."""

    mark: str = ""
    decimals: int = 0
    letter: str = ""
    exponent_digits: int = 0
    suffix: str = ""

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, cells: tuple[str, ...]) -> "FixedFormat | None":
        """Find the one format of the cells that hold numbers. None if they have several."""
        found = {
            cls(match[1] or "", len(match[2] or ""), match[3] or "", len(match[4] or ""), match[5])
            for match in map(_CELL.fullmatch, cells)
            if match
        }
        return found.pop() if len(found) == 1 else None

    def read(
        self, codes: NDArray[np.uint8], starts: NDArray[np.intp], ends: NDArray[np.intp]
    ) -> NDArray[np.float64] | None:
        """Read the cells `codes[start:end]`. None unless every one has this format."""
        exponent_width = self.exponent_digits + 2 if self.letter else 0
        stops = ends - (len(self.suffix) + exponent_width)
        if not (stops > starts).all():
            return None
        literals = [*enumerate(self.letter), *enumerate(self.suffix, exponent_width)]
        if any((codes[offset:].take(stops) != ord(literal)).any() for offset, literal in literals):
            return None
        values = _without_mark(codes, starts, stops, self.mark, self.decimals)
        if values is None or not self.letter:
            return None if values is None else np.divide(values, _POWERS[self.decimals], out=values)
        if (codes[1:].take(stops) == ord(" ")).any():
            return None
        exponents = _without_mark(codes, stops + 1, stops + exponent_width, "", 0)
        if exponents is None or np.abs(shifts := exponents.astype(np.intp) - self.decimals).max() >= len(_POWERS):
            return None
        return np.asarray(values * _POWERS.take(np.maximum(shifts, 0)) / _POWERS.take(np.maximum(-shifts, 0)))


def _without_mark(
    codes: NDArray[np.uint8], starts: NDArray[np.intp], ends: NDArray[np.intp], mark: str, decimals: int
) -> NDArray[np.float64] | None:
    """Read signed numbers as if they had no decimal mark: -12.50 gives -1250."""
    firsts = codes.take(starts)
    for _ in range(_MAX_PADDING):
        if not (is_space := firsts == ord(" ")).any():
            break
        starts = starts + is_space
        firsts = codes.take(starts)
    is_negative = firsts == ord("-")
    widths = ends - starts
    widths -= is_negative | (firsts == ord("+"))
    narrowest, widest = int(widths.min()), int(widths.max())
    if narrowest <= decimals + len(mark) or widest - len(mark) > _MAX_DIGITS:
        return None
    whole: NDArray[np.signedinteger[Any]] = np.zeros(len(ends), np.int32 if widest - len(mark) < 10 else np.int64)
    short_widths, places = widths.astype(np.uint8), ends - widest
    # One pass for each place, counted from the right, over all cells at once.
    for place in range(widest, 0, -1):
        found = codes.take(places)
        places += 1
        if mark and place == decimals + 1:
            if (found != ord(mark)).any():
                return None
            continue
        found -= np.uint8(ord("0"))
        if place > narrowest:
            found *= short_widths >= place
        if found.max() > 9:
            return None
        whole *= 10
        whole += found
    values = whole.astype(np.float64)
    return np.copysign(values, -is_negative.view(np.int8), out=values) if is_negative.any() else values
