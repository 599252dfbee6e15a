"""Tell apart the GPUs of a log that has a row for each. They are never mixed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.formats.channels import gpu_label, locate, uuid_in, without_labels


@dataclass(frozen=True)
class Key:
    """Whose a row is. `label` is the log's own word for the GPU, and `quantity` what the row says that it measures."""

    host: str = ""
    label: str = ""
    quantity: str = ""
    uuid: str = ""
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
        # With no GPU, any label may be what tells two supplies apart.
        quantity = without_labels(series) if label or gpu else series
        return Key(found.get("host") or host, label or gpu, quantity, uuid_in(series), part)


def find_period(times_s: NDArray[np.float64], watts: NDArray[np.float64], *, is_polled: bool) -> int:
    """Count the GPUs of a log with no index column, from its bursts of rows. 0 if it has none.

    One poll prints a row for each GPU within milliseconds. Rounded stamps repeat too, and a sensor may send its samples
    in packets. So unless the stamps are a poller's, each reading must also be nearer to the last poll's than to its
    neighbour.
    """
    steps_s = np.diff(times_s)
    if len(steps_s) < 3 or not np.isfinite(steps_s).all():
        return 0
    is_long = steps_s > max(np.quantile(steps_s, 0.96, method="higher") / 2, 0)
    firsts = np.flatnonzero([True, *is_long])
    sizes = np.diff(firsts, append=len(times_s))
    period = int(np.bincount(sizes[:-1], minlength=1).argmax())
    if not 2 <= period <= min(16, len(times_s) // 2) or np.mean(sizes[:-1] == period) < 0.7 or sizes[-1] > 2 * period:
        return 0
    polls = watts[firsts[sizes == period, None] + np.arange(period)]
    between, within = np.quantile(steps_s[is_long], 0.1), np.quantile(steps_s[~is_long], 0.9)
    is_rounding = (times_s % 1 == 0).all() or (within == 0 and round(between, 6) in (0.1, 0.01, 0.001))
    is_clear = between > (2 if (sizes[:-1] == period).all() else 10) * within
    is_levelled = len(polls) > 3 and 3 * np.abs(np.diff(polls, axis=0)).mean() < np.abs(np.diff(polls)).mean()
    return period * bool(is_clear and (is_levelled or (is_polled and not is_rounding)))


def in_turns(cells: Sequence[str]) -> bool:
    """Say whether cells mostly follow each other in one order, as GPUs do even where some rows are missing."""
    followers: dict[str, int] = {}
    for (cell, after), count in Counter(pairwise(cells)).items():
        followers[cell] = max(followers.get(cell, 0), count * (cell != after))
    return sum(followers.values()) >= 0.7 * (len(cells) - 1) > 0


def alternation(watts: NDArray[np.float64]) -> int:
    """Find the period with which bare readings jump among levels, as those of several GPUs would. 0 if they do not."""
    if len(watts) < 32 or not np.isfinite(watts).all():
        return 0
    changes = [float(np.abs(watts[lag:] - watts[:-lag]).mean()) for lag in range(1, 9)]
    lags = (lag for lag, change in enumerate(changes, 1) if change < changes[0] / 3)
    return next(lags, 0) if changes[0] > watts.mean() / 20 else 0
