"""Find the GPUs whose power moves together, as that of one job's does.

There are two measures. A window's `Peers.lockstep` is a coordinate of the decision. The groups of `find_lockstep` are
for people, and go by Pearson's correlation once a 10 s running mean is removed. In 10 Hz logs that was 0.6 or more in
about half of 35 training runs, and sharded inference reached 0.57. So it shows a job and its size, never its purpose.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.audit.node.copies import SeenReadings
from powersig.audit.series import Series
from powersig.audit.spans import Interval, union
from powersig.detection.scorers import Integers
from powersig.dsp.compiled import compiled
from powersig.trace import Floats

_LEAST_CORRELATION = 0.6
_TREND_S = 10.0
_FRAME_S, _LEAST_FRAME_VALUES = 30.0, 60
_CHUNK_VALUES, _CACHED_VALUES = 1 << 16, 1 << 15  # of all devices together, and of each
MAX_DEVICES = 128
# GPUs with separate jobs reach this in a window, by chance and by sharing a clock.
_CHANCE = 0.2
_MOST_PEERS = 15
_MOST_STEP = 1e15  # whose squares still fit single precision
_COPIED_W = 0.55  # changes that differ by less are one GPU's readings twice, which is a replay


@dataclass(frozen=True, eq=False)
class Track:
    """A device's series, whose time zero lies at `shift_s` of the audit's time and which has values in `extent`."""

    device: str
    series: Series
    shift_s: float
    extent: Interval = (-math.inf, math.inf)


class Peers:
    """The series of the GPUs of one node, which share a clock, and the readings that all of them have `seen`."""

    def __init__(self, tracks: Iterable[Track] = ()) -> None:
        self.tracks = list(tracks)
        self.seen: SeenReadings | None = None

    def lockstep(self, own: Track, starts_s: Floats, ends_s: Floats) -> Floats | None:
        """How much a GPU moves with the others in each window: the root sum of squares of its correlations with them.

        The correlation is of the changes from one reading to the next, and counts as far as it exceeds chance.
        """
        first_s, last_s = own.shift_s + starts_s[0], own.shift_s + ends_s[-1]
        others = [e for e in self.tracks if e.device != own.device and e.extent[0] < last_s and e.extent[1] > first_s]
        if not (own.device and others):
            return None
        if len(others) > _MOST_PEERS:  # several nodes in one log, whose GPUs are listed node by node
            others.sort(key=lambda each: abs(self.tracks.index(each) - self.tracks.index(own)))
        step_s = max(own.series.step_s, *(each.series.step_s for each in others))
        ends = np.round((np.column_stack([starts_s, ends_s]) - starts_s[0]) / step_s).astype(int)
        found, tracks = np.zeros(len(ends)), (own, *others[:_MOST_PEERS])
        # Time follows the windows, and never the gaps between them.
        is_first = (ends[1:, 0] > ends[:-1, 1]) | (np.diff(ends[:, 0] // _CACHED_VALUES) > 0)
        for part in np.split(np.arange(len(ends)), np.flatnonzero(is_first) + 1):
            starts, stops = (ends[part] - ends[part[0], 0]).T
            start_s, count = first_s + ends[part[0], 0] * step_s, stops.max() + 2
            ours, *theirs = (_steps(each.series.means(start_s - each.shift_s, count, step_s)) for each in tracks)
            found[part] = _together(ours, np.array(theirs), starts.copy(), stops - 1)
        return found


@compiled
def _steps(values: Floats) -> Floats:
    found = np.empty(len(values) - 1, np.float32)
    for n in range(len(found)):
        step = values[n + 1] - values[n]
        found[n] = 0.0 if math.isnan(step) else min(max(step, -_MOST_STEP), _MOST_STEP)
    return found


@compiled
def _together(ours: Floats, theirs: Floats, starts: Integers, stops: Integers) -> Floats:
    """The lockstep in each window, from one device's changes and a row of them for each other."""
    found = np.zeros(len(starts))
    for window in range(len(starts)):
        x, xx = ours[starts[window] : stops[window]], np.float32(0)
        for n in range(len(x)):
            xx += x[n] * x[n]
        for device in range(len(theirs)):
            y, xy, yy = theirs[device, starts[window] :], np.float32(0), np.float32(0)
            for n in range(len(x)):
                xy, yy = xy + x[n] * y[n], yy + y[n] * y[n]
            if np.float64(xx) + yy - 2.0 * xy >= _COPIED_W**2 * (len(x) + 1):
                correlation = float(xy / (math.sqrt(np.float64(xx) * yy) + 1e-9))
                found[window] += min(max(correlation - _CHANCE, 0.0), 1.0) ** 2
    return np.sqrt(found)


def find_lockstep(tracks: Sequence[Track]) -> dict[tuple[str, ...], tuple[list[Interval], float]]:
    """For each group of devices that moved together: when, and their mean correlation."""
    names = list(dict.fromkeys(track.device for track in tracks))
    if not 1 < len(names) <= MAX_DEVICES:
        return {}
    step_s = max(0.1, *(track.series.poll_s for track in tracks))
    length = max(round(_FRAME_S / step_s), _LEAST_FRAME_VALUES)
    found = defaultdict[tuple[str, ...], list[tuple[float, float]]](list)
    for start_s, correlations in _correlations(tracks, names, step_s, length):
        links = correlations >= _LEAST_CORRELATION
        alike = defaultdict[bytes, list[int]](list)
        for frame in np.flatnonzero(np.triu(links, 1).any(axis=(1, 2))).tolist():
            alike[links[frame].tobytes()].append(frame)
        for frames in alike.values():
            for group in _groups(links[frames[0]]):
                pairs = correlations[np.ix_(frames, group, group)]
                means = (pairs.sum(axis=(1, 2)) - pairs.trace(axis1=1, axis2=2)) / (len(group) ** 2 - len(group))
                times_s = (start_s + frame * length * step_s for frame in frames)
                found[tuple(names[n] for n in group)] += zip(times_s, means.tolist(), strict=True)
    return {
        group: (union((at_s, at_s + 1.0001 * length * step_s) for at_s, _ in own), np.mean(own, axis=0)[1].item())
        for group, own in sorted(found.items(), key=lambda item: min(item[1]))
    }


def _correlations(
    tracks: Sequence[Track], names: list[str], step_s: float, length: int
) -> Iterator[tuple[float, Floats]]:
    """Chunks of frames, each a matrix. A frame counts only as far as its neighbours bear it out: jobs that merely
    start at the same moment share one step in power, and like rhythms fall into step by chance."""
    reach = 1 if length > _LEAST_FRAME_VALUES else 2  # a slow meter's frames hold less
    frame_s, most = length * step_s, max(_CHUNK_VALUES // (len(names) * max(length, len(names))), 1)
    # Time follows the readings, and never the gaps between them. One of up to a frame does not part them.
    seen = (
        (e.shift_s + start_s, e.shift_s + end_s + frame_s) for e in tracks for start_s, end_s in e.series.stretches()
    )
    for start_s, end_s in union(seen):
        total = round((end_s - start_s) / frame_s) - 1
        for first in range(0, total, most):
            count, first_s = min(most, total - first) + 2 * reach, start_s + (first - reach) * frame_s
            values = np.full((len(names), count * length), np.nan)
            for track in tracks:
                if track.extent[0] < first_s + count * frame_s and track.extent[1] > first_s:
                    own, row = (
                        track.series.means(first_s - track.shift_s, count * length, step_s),
                        names.index(track.device),
                    )
                    values[row] = np.where(np.isnan(own), values[row], own)
            each = _by_frame(values, length, round(_TREND_S / min(step_s, 1.0)))
            in_a_row = sliding_window_view(each, reach + 1, axis=0).min(axis=-1)
            yield first_s + reach * frame_s, sliding_window_view(in_a_row, reach + 1, axis=0).max(axis=-1)


def _by_frame(values: Floats, length: int, trend: int) -> Floats:
    frames = _standardised(values, length, trend)
    return np.asarray(frames @ frames.swapaxes(1, 2))


@compiled
def _standardised(values: Floats, length: int, trend: int) -> Floats:
    """By frame, device and time: the values less their running mean, with squares that add up to 1 in each frame."""
    total = values.shape[1]
    frames, sums, counts = np.zeros((total // length, len(values), length)), np.zeros(total + 1), np.zeros(total + 1)
    for device in range(len(values)):
        for n in range(total):
            is_valid = not math.isnan(values[device, n])
            sums[n + 1], counts[n + 1] = sums[n] + (values[device, n] if is_valid else 0.0), counts[n] + is_valid
        for frame in range(len(frames)):
            first, squares, level = frame * length, 0.0, 0.0
            # A step in power shows for as long as the trend, and must not reach into two frames.
            for n in range(first + trend, first + length):
                low, high = np.uintp(n - trend // 2), np.uintp(min(n - trend // 2 + trend, total))
                if not math.isnan(values[device, n]):
                    mean = (sums[high] - sums[low]) / (counts[high] - counts[low])
                    frames[frame, device, n - first] = values[device, n] - mean
                    squares, level = squares + (values[device, n] - mean) ** 2, max(level, abs(mean))
            # A frame that is mostly missing, or flat but for rounding, correlates with nothing.
            is_full = 2 * (counts[first + length] - counts[first]) > length
            scale = 1 / math.sqrt(squares) if is_full and math.sqrt(squares) > 1e-6 * level else 0.0
            for n in range(length):
                frames[frame, device, n] *= scale
    return frames


def _groups(links: NDArray[np.bool_]) -> set[tuple[int, ...]]:
    """The connected components of two devices or more."""
    for _ in range(len(links).bit_length()):
        links = links | links @ links
    return {group for row in links if len(group := tuple(np.flatnonzero(row).tolist())) > 1}
