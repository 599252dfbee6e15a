"""Find samples that were seen before: earlier in a recording, on another GPU of its node, or at enrolment.

Honest periodic work repeats its shape, and never its noise. A fingerprint is the order by size of the samples that
follow a local peak. Peaks lie where they lie however a copy is cut, and the order survives any change of gain or
offset. It does not survive added noise, so a meter's readings, which are few, are also compared as they are.
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.audit.verdict import Change, Finding
from powersig.detection.scorers import Integers
from powersig.dsp.numerics import overlapping, widen
from powersig.trace import Block, Floats, Trace

_FRAMES_PER_S = 30
_LENGTH = {"probe": 128, "meter": 24}
# A repeat has ended when nothing has matched for this long.
_QUIET_S = {"probe": 15.0, "meter": 300.0}
_LEAST_LEVELS = 6
_LEAST_MATCHES = 4
# Half an hour of a probe is remembered whole, and all that is older as a thinning sample.
_RECENT, _OLDER = 18_000, 32_000
_SKETCH = 64
_KEY_PRIME = 2**31 - 1
_KEY_WEIGHTS = np.array([pow(48271, n + 1, _KEY_PRIME) for n in range(_LENGTH["meter"])], float)

# Readings are kept in blocks, and compared in runs whose ups and downs fit a word. Its first bits find a run.
BLOCK, _RUN, _INDEX_BITS, _MOST_FLIPS = 192, 48, 18, 12
_RECENT_BLOCKS, _OLDER_BLOCKS, _AT_ONCE = 256, 1024, 32
# Of second differences, which no ramp has. Rounding to whole watts gives 0.71 W.
_COPY_ERROR_W, _ABOVE_ERROR = 0.9, 1.5
Owner: TypeAlias = "ReplayWatch | str"


@dataclass(frozen=True)
class Fingerprints:
    """Some of a recording's fingerprints, the number of the sample at which each begins, and a meter's `blocks`."""

    source: str
    hashes: Integers
    positions: Integers
    blocks: Floats | None = None


class SeenReadings:
    """Blocks of a meter's readings: the `enrolled` ones, a node's latest, and an even sample of its earlier ones."""

    def __init__(self, enrolled: Sequence[Fingerprints] = ()) -> None:
        known = [(each.source, block) for each in enrolled if each.blocks is not None for block in each.blocks]
        self._first, self._count, self._rng = len(known), 0, np.random.default_rng(0)
        size = self._first + _RECENT_BLOCKS + _OLDER_BLOCKS
        self._blocks, self._words = np.zeros((size, BLOCK), np.float32), np.zeros((size, BLOCK), np.uint64)
        self._index, self._positions = np.zeros(1 << _INDEX_BITS, np.intp), np.zeros(size, np.intp)
        self._owners: list[Owner] = [*(source for source, _ in known), *[""] * (size - self._first)]
        if known:
            blocks = np.array([block for _, block in known])
            self._store(np.arange(self._first), blocks, _words(blocks))

    def compare(self, blocks: Floats, position: int, owner: "ReplayWatch") -> list[tuple[int, Owner, int]]:
        """Remember some blocks. For each run that is a copy, give its block, whose it was, and how far back it lies."""
        words = _words(blocks)
        ours = np.flatnonzero(np.tile(np.arange(BLOCK) < BLOCK - _RUN, len(blocks)))
        theirs = self._index[words.ravel()[ours] % len(self._index)]
        is_like = np.bitwise_count(words.ravel()[ours] ^ self._words.ravel()[theirs]) <= _MOST_FLIPS
        ours, theirs, found = ours[is_like], theirs[is_like], []
        runs = (sliding_window_view(each.ravel(), _RUN + 1) for each in (blocks, self._blocks))
        is_copy = _are_copies(*(each[starts] for each, starts in zip(runs, (ours, theirs), strict=True)))
        for run in np.flatnonzero(is_copy)[np.unique(ours[is_copy] // (_RUN // 2), return_index=True)[1]].tolist():
            slot, start = divmod(int(theirs[run]), BLOCK)
            lag = position + int(ours[run] - self._positions[slot]) - start
            found.append((int(ours[run]) // BLOCK, self._owners[slot], lag))
        numbers = np.arange(self._count, count := self._count + len(blocks))
        older, self._count = np.where(numbers < _OLDER_BLOCKS, numbers, self._rng.integers(numbers + 1)), count
        for own, slots in ((numbers >= 0, numbers % _RECENT_BLOCKS), (older < _OLDER_BLOCKS, _RECENT_BLOCKS + older)):
            self._store(slots := self._first + slots[own], blocks[own], words[own])
            self._positions[slots] = position + BLOCK * np.flatnonzero(own)
            for slot in slots.tolist():
                self._owners[slot] = owner
        return found

    def _store(self, slots: Integers, blocks: Floats, words: NDArray[np.uint64]) -> None:
        self._blocks[slots], self._words[slots], starts = blocks, words, np.arange(0, BLOCK - _RUN, 2)
        self._index[words[:, starts] % len(self._index)] = slots[:, np.newaxis] * BLOCK + starts


def _words(blocks: Floats) -> NDArray[np.uint64]:
    """For each reading, a bit for each of the next steps: whether it rises."""
    words = np.pad(np.diff(blocks) > 0, ((0, 0), (0, 1))).astype(np.uint64)
    for width in (1, 2, 4, 8, 16, 32):
        words[:, :-width] |= words[:, width:] << np.uint64(width)
    return words % np.uint64(1 << _RUN)


def _are_copies(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """Whether each run is the other but for a gain and a small error, and is far less regular than that error."""
    x, y = np.diff(ours, 2), np.diff(theirs, 2)
    with np.errstate(all="ignore"):  # a run with an invalid reading is no copy
        error = (x - y * ((x * y).sum(axis=1) / (y * y).sum(axis=1))[:, np.newaxis]).std(axis=1)
        is_varied = (np.diff(np.sort(theirs)) > 0).sum(axis=1) >= _LEAST_LEVELS
        return np.asarray(is_varied & (error <= _COPY_ERROR_W) & (np.median(np.abs(x), axis=1) > _ABOVE_ERROR * error))


@dataclass
class _Repeat:
    """Matches with one earlier recording. They count once several agree on how far back it lies."""

    start_s: float
    end_s: float
    lags: Counter[int] = field(default_factory=Counter)
    finding: Finding | None = None


class ReplayWatch:
    """Takes a trace's blocks as they come, in bounded memory. `take` gives what was found since its last call.

    The meters of one node share what they have `seen`. With `keeps`, up to so many readings stay for a reference.
    """

    def __init__(
        self, trace: Trace, enrolled: Sequence[Fingerprints] = (), seen: SeenReadings | None = None, keeps: int = 0
    ) -> None:
        self._seen = (seen or SeenReadings(enrolled)) if trace.sensor == "meter" else None
        self._unseen: Floats = np.empty((2, 0))
        self._compared, self._least_keys = 0, np.empty(0, np.int64)
        self._kept, self._most_kept, self._kept_every = list[Floats](), -(-keeps // BLOCK), 1
        self._original, self._length = trace, _LENGTH[trace.sensor]
        self._quiet_s = max(_QUIET_S[trace.sensor], 2 * BLOCK / trace.rate_hz)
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
        self._repeats: dict[str, _Repeat] = {}
        self._changes: list[Change] = []

    def take(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def finish(self) -> list[Change]:
        if (left := self._unseen.shape[1]) > _RUN:
            self._compare(np.pad(self._unseen, ((0, 0), (0, BLOCK - left)), constant_values=np.nan))
        self._close(before_s=np.inf)
        return self.take()

    def fingerprints(self, most: int) -> Fingerprints:
        """An even sample of what was seen."""
        chosen = np.array(heapq.nsmallest(most, (self._older | self._recent).items()), np.int64).reshape(-1, 2)
        blocks = np.nan_to_num(self._kept).round(2) if self._kept else None
        return Fingerprints(self._original.source, chosen[:, 0], chosen[:, 1], blocks)

    def sketches(self) -> tuple[frozenset[int], ...]:
        """The least fingerprints, and the least keys in whole watts. Both are much the same however it is cut."""
        least = heapq.nsmallest(_SKETCH, self._older.keys() | self._recent.keys())
        return frozenset(least), frozenset(self._least_keys.tolist())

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
        if self._seen:
            self._compare(np.hstack([self._unseen, [block.times(self._original.rate_hz), block.samples]]))
        done = max(count - 2, 0) * frame
        self._tail, self._position = samples[done:].copy(), self._position + done
        self._close(before_s=self._time_s(block, done - first_new) - self._quiet_s)

    def _compare(self, stamped: Floats) -> None:
        """Take times and readings. A block that holds a copy counts as one throughout."""
        whole = stamped.shape[1] // BLOCK * BLOCK
        times_s, blocks = stamped[:, :whole].reshape(2, -1, BLOCK)
        self._unseen, device = stamped[:, whole:], self._original.device
        for first in range(0, len(blocks), _AT_ONCE):
            assert self._seen is not None
            part = blocks[first : first + _AT_ONCE]
            for number, owner, lag in self._seen.compare(part, (self._compared + first) * BLOCK, self):
                other = f"the enrolled recording {owner}" if isinstance(owner, str) else owner._original.device
                if owner is self or other != device:  # two files of one GPU that agree are one recording
                    own_s = times_s[first + number]
                    self._match("" if owner is self else other, lag, float(own_s[0]), float(np.nanmax(own_s)))
        for number, block in enumerate(blocks if self._most_kept else (), self._compared):
            self._kept += [block] * (number % self._kept_every == 0)
            if len(self._kept) > self._most_kept + 1:
                self._kept, self._kept_every = self._kept[::2], 2 * self._kept_every
        self._compared += len(blocks)
        if whole:
            self._least_keys = np.union1d(self._least_keys, _least_keys(blocks.ravel()))[:_SKETCH]

    def _time_s(self, block: Block, index: int) -> float:
        if block.times_s is not None and index >= 0:
            return float(block.times_s[index])
        return max(block.start_s + index / self._original.rate_hz, 0.0)

    def _see(self, key: int, position: int, time_s: float) -> None:
        earlier, end_s = self._recent.pop(key, self._older.get(key)), time_s + self._length / self._original.rate_hz
        if earlier is not None:
            self._match("", position - earlier, time_s, end_s)
        if key in self._enrolled:
            source, enrolled_at = self._enrolled[key]
            self._match(f"the enrolled recording {source}", position - enrolled_at, time_s, end_s)
        self._recent[key] = position
        if len(self._recent) > _RECENT:
            entries = list(self._recent.items())
            self._older |= {key: position for key, position in entries[: _RECENT // 8] if key < self._kept_below}
            self._recent = dict(entries[_RECENT // 8 :])
            while len(self._older) > _OLDER:
                self._kept_below //= 2
                self._older = {key: position for key, position in self._older.items() if key < self._kept_below}

    def _match(self, origin: str, lag: int, start_s: float, end_s: float) -> None:
        """`origin` is empty for the recording itself."""
        repeat = self._repeats.setdefault(origin, _Repeat(start_s, end_s))
        repeat.start_s, repeat.end_s = min(repeat.start_s, start_s), max(repeat.end_s, end_s)
        if repeat.finding is None:
            if len(repeat.lags) > _RECENT:
                repeat.lags.clear()
            repeat.lags[lag] += 1
            if repeat.lags[lag] >= _LEAST_MATCHES:
                what = origin or f"{lag / self._original.rate_hz:.6g} s earlier"
                detail = f"the samples repeat those of {what}, noise and all, so this time was not observed"
                repeat.finding = Finding("replay", "inconclusive", detail, self._original.source, repeat.start_s)
                self._changes.append(Change(repeat.finding, is_closed=False))

    def _close(self, *, before_s: float) -> None:
        for origin, repeat in list(self._repeats.items()):
            if repeat.end_s < before_s:
                del self._repeats[origin]
                if repeat.finding:
                    self._changes.append(Change(replace(repeat.finding, end_s=repeat.end_s), is_closed=True))


def _least_keys(readings: Floats) -> Integers:
    """Hash each run of readings in whole watts, so that rounding changes nothing, unless it is too even to be rare."""
    watts = np.rint(readings)
    keys = np.correlate(watts, _KEY_WEIGHTS) % _KEY_PRIME
    leaps = np.correlate(np.abs(np.diff(watts)) >= 2, np.ones(len(_KEY_WEIGHTS) - 1))
    keys = keys[(leaps >= _LEAST_LEVELS) & np.isfinite(keys)].astype(np.int64)
    return np.partition(keys, _SKETCH)[:_SKETCH] if len(keys) > _SKETCH else keys


def sharing(sketches: Sequence[frozenset[int]]) -> list[tuple[int, int]]:
    """The numbers of an earlier sketch and a later one, wherever the later is of a copy.

    GPUs in close lockstep share a few fingerprints, so it takes a third.
    """
    first: dict[int, int] = {}
    pairs = Counter((first.setdefault(key, number), number) for number, own in enumerate(sketches) for key in own)
    least = {pair: max(min(len(sketches[n]) for n in pair) / 3, _LEAST_MATCHES) for pair in pairs}
    return [pair for pair, count in pairs.items() if pair[0] != pair[1] and count >= least[pair]]


def _hashes(runs: Floats, starts: Integers) -> Iterator[tuple[int, int]]:
    """Hash the order of each run that is irregular enough not to recur by chance."""
    orders = np.argsort(runs, axis=1, kind="stable")
    rises, ordered = runs[:, 1:] > runs[:, :-1], np.take_along_axis(runs, orders, axis=1)
    turns, levels = (rises[:, 1:] != rises[:, :-1]).sum(axis=1), (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) + 1
    usable = (turns >= max(runs.shape[1] // 12, 6)) & (levels >= _LEAST_LEVELS)
    data, length = orders[usable].astype(np.uint8).tobytes(), runs.shape[1]
    digests = (hashlib.blake2b(data[n : n + length], digest_size=6).digest() for n in range(0, len(data), length))
    return zip(starts[usable].tolist(), map(int.from_bytes, digests), strict=True)
