"""Keep the rows of one GPU from a log that holds several. They are never mixed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.faults import listing
from powersig.formats.limits import MAX_DEVICES


@dataclass(frozen=True)
class Devices:
    """How to tell GPUs apart: by the cells of `columns`, or else by a row's place in each round of `period` rows."""

    columns: tuple[int, ...] = ()
    period: int = 0
    wanted: str | None = None

    @classmethod
    def from_columns(cls, cells: Mapping[int, Sequence[str]], hosts: Sequence[int], wanted: str | None) -> "Devices":
        """Use the column that holds the wanted name, such as a UUID; else the one that tells most GPUs apart."""
        column = max(cells, key=lambda index: (wanted in cells[index], len(set(cells[index]))))
        return cls((*hosts, column), wanted=wanted)


class DevicePicker:
    """Follows a file's rows and marks those of the wanted GPU, or of the first."""

    def __init__(self, path: Path, devices: Devices) -> None:
        self._path = path
        self._devices = devices
        self._rows = 0
        self.chosen = None if devices.wanted is None else _label(devices.wanted)
        self.seen: dict[str, None] = {}

    def pick(self, count: int, codes: NDArray[np.intp] | None, names: Sequence[str]) -> NDArray[np.bool_]:
        """Mark the rows to keep. Row i is from `names[codes[i]]`; with no codes, GPUs take turns."""
        if codes is None:
            codes = (self._rows + np.arange(count)) % self._devices.period
            names = [str(number) for number in range(self._devices.period)]
            self._rows += count
        labels = [_label(name) for name in names]
        if self.chosen is None and count:
            self.chosen = labels[codes[0]]
        self.seen.update(dict.fromkeys(labels))
        if len(self.seen) > MAX_DEVICES:
            raise InputError(self._path, f"names more than {MAX_DEVICES:,} GPUs", "Check its index column")
        return np.array([label.casefold() == (self.chosen or "").casefold() for label in labels], bool)[codes]

    def finish(self, *, has_lost_rows: bool) -> tuple[str, ...]:
        """Check the choice once every row has been seen, and give any warning."""
        found = listing(self.seen)
        if self._devices.period and has_lost_rows:
            cause = "holds several GPUs with no index column, and damaged lines hide which row is whose"
            raise InputError(self._path, cause, "Add index to the query of nvidia-smi")
        if (self.chosen or "").casefold() not in map(str.casefold, self.seen):
            cause = f"has no channel or GPU named {self._devices.wanted!r}"
            raise InputError(self._path, cause, f"Give --channel a column's name or one of: {found}")
        warnings = []
        if self._devices.period:
            warnings.append(
                f"rows come in bursts of {self._devices.period}, so they are read as that many GPUs in turn"
            )
        if len(self.seen) > 1 and self._devices.wanted is None:
            warnings.append(f"holds {len(self.seen)} GPUs ({found}); reading only {self.chosen}. Choose with --channel")
        return tuple(warnings)


def split_wanted(wanted: str | None, is_column: Callable[[str], bool]) -> tuple[str | None, str | None]:
    """Part `--channel` into a column and a GPU. It may be either, or both: `power.draw of GPU 1`."""
    if wanted is None or is_column(wanted):
        return wanted, None
    column, _, device = wanted.rpartition(" of ")
    return column or None, device


def find_period(times_s: Sequence[float]) -> int:
    """Count the GPUs of a log with no index column, from its bursts of rows. 0 if it has none.

    One poll prints a row for each GPU within milliseconds. Stamps in whole seconds also repeat, and prove nothing.
    """
    steps_s = [b - a for a, b in pairwise(times_s)]
    if len(steps_s) < 3 or all(time_s % 1 == 0 for time_s in times_s):
        return 0
    for period in range(2, min(len(steps_s) // 2 + 1, 16) + 1):
        between = sorted(steps_s[period - 1 :: period])
        within = sorted(step for place, step in enumerate(steps_s, 1) if place % period)
        # Stamps that are rounded repeat exactly too, but then each step is one of their last digit.
        is_rounding = within[-1] == 0 and {round(step, 6) for step in between} in ({0.1}, {0.01}, {0.001})
        if between[len(between) // 10] > 2 * within[len(within) * 9 // 10] and between[0] > 0 and not is_rounding:
            return period
    return 0


def alternation(watts: NDArray[np.float64]) -> int:
    """Find the period with which bare readings jump among levels, as those of several GPUs would. 0 if they do not."""
    if len(watts) < 32 or not (np.abs(watts) < 1e9).all():
        return 0
    changes = [float(np.abs(watts[lag:] - watts[:-lag]).mean()) for lag in range(1, 9)]
    return next((lag for lag, change in enumerate(changes, 1) if change < changes[0] / 3), 0)


def _label(name: str) -> str:
    match = re.fullmatch(r"(?:gpu)?[\s_:-]*(\d{1,4})(?:[.,]0+)?", name.strip(), re.IGNORECASE)
    return f"GPU {int(match[1])}" if match else name.strip()
