"""Find samples that were seen before: a loop within a recording, or a stretch of an enrolled one.

Honest periodic work repeats its shape, and never its noise. A fingerprint is the order by size of the samples that
follow a local peak. Peaks lie where they lie however a copy is cut, and the order survives any change of gain or
offset. It does not survive added noise or resampling.
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from powersig.audit.verdict import Change, Finding
from powersig.detection.scorers import Integers
from powersig.dsp.half import widen
from powersig.dsp.spectrum import overlapping
from powersig.trace import Block, Floats, Trace

_FRAMES_PER_S = 30
_LENGTH = {"probe": 128, "meter": 24}
# A repeat has ended when nothing has matched for this long.
_QUIET_S = {"probe": 15.0, "meter": 300.0}
_LEAST_LEVELS = 6
_LEAST_MATCHES = 4
# Half an hour of a probe is remembered whole, and all that is older as a thinning sample.
_RECENT, _OLDER = 18_000, 32_000


@dataclass(frozen=True)
class Fingerprints:
    """Some of a recording's fingerprints, and the number of the sample at which each begins."""

    source: str
    hashes: Integers
    positions: Integers


@dataclass
class _Repeat:
    """Matches with one earlier recording. They count once several agree on how far back it lies."""

    start_s: float
    end_s: float
    lags: Counter[int] = field(default_factory=Counter)
    finding: Finding | None = None


class ReplayWatch:
    """Takes a trace's blocks as they come, in bounded memory. `take` gives what was found since its last call."""

    def __init__(self, trace: Trace, enrolled: Sequence[Fingerprints] = ()) -> None:
        self._original, self._length = trace, _LENGTH[trace.sensor]
        self._frame = max(round(trace.rate_hz / _FRAMES_PER_S), 4)
        self._enrolled = {
            key: (each.source, position)
            for each in enrolled
            for key, position in zip(each.hashes.tolist(), each.positions.tolist(), strict=True)
        }
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._kept_below = 1 << 48
        self._tail: Floats = np.empty(0, np.float32)
        self._position = 0
        self._repeats: dict[str | None, _Repeat] = {}
        self._changes: list[Change] = []

    def take(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def finish(self) -> list[Change]:
        self._close(before_s=np.inf)
        return self.take()

    def fingerprints(self, most: int) -> Fingerprints:
        """An even sample of what was seen."""
        chosen = np.array(heapq.nsmallest(most, (self._older | self._recent).items()), np.int64).reshape(-1, 2)
        return Fingerprints(self._original.source, chosen[:, 0], chosen[:, 1])

    def push(self, block: Block) -> None:
        frame, first_new = self._frame, len(self._tail)
        samples = np.concatenate([self._tail, widen(block.samples)])
        count = (len(samples) - self._length) // frame
        if count >= 3:
            rows = samples[: count * frame].reshape(count, frame)
            places = rows.argmax(axis=1)
            peaks = rows[np.arange(count), places]
            chosen = np.flatnonzero((peaks[1:-1] >= peaks[:-2]) & (peaks[1:-1] >= peaks[2:])) + 1
            starts = chosen * frame + places[chosen]
            for start, key in _hashes(overlapping(samples, self._length)[starts], starts) if len(starts) else ():
                self._see(key, self._position + start, self._time_s(block, start - first_new))
        done = max(count - 2, 0) * frame
        self._tail, self._position = samples[done:].copy(), self._position + done
        self._close(before_s=self._time_s(block, done - first_new) - _QUIET_S[self._original.sensor])

    def _time_s(self, block: Block, index: int) -> float:
        if block.times_s is not None and index >= 0:
            return float(block.times_s[index])
        return max(block.start_s + index / self._original.rate_hz, 0.0)

    def _see(self, key: int, position: int, time_s: float) -> None:
        earlier = self._recent.pop(key, self._older.get(key))
        if earlier is not None:
            self._match(None, position - earlier, time_s)
        if key in self._enrolled:
            self._match(self._enrolled[key][0], position - self._enrolled[key][1], time_s)
        self._recent[key] = position
        if len(self._recent) > _RECENT:
            entries = list(self._recent.items())
            self._older |= {key: position for key, position in entries[: _RECENT // 8] if key < self._kept_below}
            self._recent = dict(entries[_RECENT // 8 :])
            while len(self._older) > _OLDER:
                self._kept_below //= 2
                self._older = {key: position for key, position in self._older.items() if key < self._kept_below}

    def _match(self, origin: str | None, lag: int, time_s: float) -> None:
        repeat = self._repeats.setdefault(origin, _Repeat(time_s, time_s))
        repeat.end_s = time_s + self._length / self._original.rate_hz
        if repeat.finding is None:
            if len(repeat.lags) > _RECENT:
                repeat.lags.clear()
            repeat.lags[lag] += 1
            if repeat.lags[lag] >= _LEAST_MATCHES:
                loop = f"those of {lag / self._original.rate_hz:.6g} s earlier"
                what = loop if origin is None else f"those of the enrolled recording {origin}"
                detail = f"the samples repeat {what}, noise and all, so this time was not observed"
                repeat.finding = Finding("replay", "inconclusive", detail, self._original.source, repeat.start_s)
                self._changes.append(Change(repeat.finding, is_closed=False))

    def _close(self, *, before_s: float) -> None:
        for origin, repeat in list(self._repeats.items()):
            if repeat.end_s < before_s:
                del self._repeats[origin]
                if repeat.finding:
                    self._changes.append(Change(replace(repeat.finding, end_s=repeat.end_s), is_closed=True))


def _hashes(runs: Floats, starts: Integers) -> Iterator[tuple[int, int]]:
    """Hash the order of each run that is irregular enough not to recur by chance."""
    orders = np.argsort(runs, axis=1, kind="stable")
    rises, ordered = runs[:, 1:] > runs[:, :-1], np.take_along_axis(runs, orders, axis=1)
    turns, levels = (rises[:, 1:] != rises[:, :-1]).sum(axis=1), (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) + 1
    usable = (turns >= max(runs.shape[1] // 12, 6)) & (levels >= _LEAST_LEVELS)
    data, length = orders[usable].astype(np.uint8).tobytes(), runs.shape[1]
    digests = (hashlib.blake2b(data[n : n + length], digest_size=6).digest() for n in range(0, len(data), length))
    return zip(starts[usable].tolist(), map(int.from_bytes, digests), strict=True)
