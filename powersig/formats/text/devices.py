"""Tell apart the GPUs of a log that has a row for each. They are never mixed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.formats.channels import gpu_label, locate, without_labels


@dataclass(frozen=True)
class Key:
    """Whose a row is. `label` is the log's own word for the GPU, and `quantity` what the row says that it measures."""

    host: str = ""
    label: str = ""
    quantity: str = ""
    # Every MIG slice repeats its GPU's reading, so it is no series of its own.
    slice: str = field(default="", compare=False)


@dataclass(frozen=True)
class KeyColumns:
    """The columns that say whose a row is, each with its role. With a `period`, that many GPUs take turns instead.

    The roles are `host`, `gpu`, `series` (a name that may hold both, and the quantity), `slice` (of a GPU under MIG)
    and `alias` (another name of the GPU, which the user gave).
    """

    columns: tuple[int, ...] = ()
    roles: tuple[str, ...] = ()
    period: int = 0

    def identify(self, cells: Sequence[str]) -> Key:
        """Read a row's cells in these columns."""
        found = dict(zip(self.roles, cells, strict=True))
        series = found.get("series", "").rstrip(":")
        host, gpu = locate(series)
        label = found.get("gpu", "")
        label = label if re.match("card|nvidia", label) else gpu_label(label)
        part = found.get("slice") or "".join(re.findall(r'GPU_I_ID[=:] ?"?(\d+)', series))
        return Key(found.get("host") or host, label or gpu, without_labels(series), part)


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
    if len(watts) < 32 or not np.isfinite(watts).all():
        return 0
    changes = [float(np.abs(watts[lag:] - watts[:-lag]).mean()) for lag in range(1, 9)]
    return next((lag for lag, change in enumerate(changes, 1) if change < changes[0] / 3), 0)
