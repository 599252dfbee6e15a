"""Find samples that were seen before: earlier in a recording, on another GPU of its node, or at enrolment.

Honest periodic work repeats its shape, and never its noise. A fingerprint is the order by size of the samples that
follow a local peak. Peaks lie where they lie however a copy is cut, and the order survives any change of gain or
offset. It does not survive added noise, so a meter's readings, which are few, are also compared as they are.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from powersig.audit.verdict import Change, Finding
from powersig.detection.scorers import Integers
from powersig.dsp.numerics import frames, overlapping, widen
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
_NONE = np.empty((3, 0), np.int64)
_KEY_PRIME = 2**31 - 1
_KEY_WEIGHTS = np.array([pow(48271, n + 1, _KEY_PRIME) for n in range(_LENGTH["meter"])], float)

# Readings are kept in blocks, and compared in runs whose ups and downs fit a word. Its first bits find a run.
BLOCK, _RUN, _INDEX_BITS, _MOST_FLIPS = 192, 48, 18, 12
_STARTS, _INDEX_MASK = BLOCK - _RUN, (1 << _INDEX_BITS) - 1
_RECENT_BLOCKS, _OLDER_BLOCKS, _AT_ONCE = 256, 1024, 32
# Of second differences, which no ramp has. Rounding to whole watts gives 0.71 W.
_COPY_ERROR_W, _ABOVE_ERROR, _GLANCE = 0.9, 1.5, 9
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
        known += [(source, np.rint(block)) for source, block in known]  # rounding hides many of a quiet run's rises
        self._first, self._count, self._rng = len(known), 0, np.random.default_rng(0)
        size = self._first + _RECENT_BLOCKS + _OLDER_BLOCKS
        self._blocks, self._words = np.zeros((size, BLOCK), np.float32), np.zeros((size, _STARTS), np.int64)
        self._index, self._positions = np.zeros(1 << _INDEX_BITS, np.int32), np.zeros(size, np.intp)
        self._owners: list[Owner] = [*(source for source, _ in known), *[""] * (size - self._first)]
        if known:
            blocks = np.array([block for _, block in known])
            self._store(np.arange(self._first), blocks, _words(blocks))

    def compare(self, blocks: Floats, position: int, owner: "ReplayWatch") -> list[tuple[int, Owner, int]]:
        """Remember some blocks. For each run that is a copy, give its block, whose it was, and how far back it lies."""
        words = _words(blocks)
        indexed = self._index.take(words.ravel() & _INDEX_MASK)
        alike = np.flatnonzero(np.bitwise_count(words.ravel() ^ self._words.take(indexed)) <= _MOST_FLIPS)
        # From the numbers of words to those of readings.
        ours, theirs = (each + each // _STARTS * _RUN for each in (alike, indexed[alike].astype(np.intp)))
        runs, found = [overlapping(each.ravel(), _RUN + 1) for each in (blocks, self._blocks)], []
        copies = _may_be_copies(blocks, self._blocks, ours, theirs)
        copies = copies[_are_copies(runs[0][ours[copies]], runs[1][theirs[copies]])]
        for run in copies[np.diff(ours[copies] // (_RUN // 2), prepend=-1) > 0].tolist():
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

    def _store(self, slots: Integers, blocks: Floats, words: Integers) -> None:
        self._blocks[slots], self._words[slots] = blocks, words
        self._index[words[:, ::2] & _INDEX_MASK] = slots[:, np.newaxis] * _STARTS + np.arange(0, _STARTS, 2)


def _words(blocks: Floats) -> Integers:
    """For each reading that can start a run, a bit for each of the next steps: whether it rises."""
    rises = np.zeros((len(blocks), BLOCK + 8), bool)
    rises[:, : BLOCK - 1] = blocks[:, 1:] > blocks[:, :-1]
    packed = np.packbits(rises, axis=1, bitorder="little")
    from_each_byte = np.ndarray((len(blocks), _STARTS // 8), "<i8", packed, strides=packed.strides)
    return np.asarray(from_each_byte.repeat(8, axis=1) >> np.arange(_STARTS) % 8 & (1 << _RUN) - 1)


@np.errstate(all="ignore")
def _may_be_copies(blocks: Floats, seen: Floats, ours: Integers, theirs: Integers) -> Integers:
    """The numbers of the runs whose end alone does not hold more error than a copy has in all. Few are."""
    end = np.arange(_RUN - _GLANCE, _RUN + 1)[:, np.newaxis]
    x, y = (np.diff(each.take(at + end).astype(float), 2, axis=0) for each, at in ((blocks, ours), (seen, theirs)))
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    xx, xy, yy = (np.einsum("tr,tr->r", *pair) for pair in ((x, x), (x, y), (y, y)))
    return np.flatnonzero(~(xx - xy * xy / yy > _RUN * _COPY_ERROR_W**2))


@np.errstate(all="ignore")  # a run with an invalid reading is no copy
def _are_copies(ours: Floats, theirs: Floats) -> Integers:
    """The numbers of the runs that are the other but for a gain and a small error, and far less regular than that."""
    x, y = (_bends(each.astype(np.float64, copy=False)) for each in (ours, theirs))
    products, count = np.vecdot(x, y), x.shape[1]
    gain, ones = products / np.vecdot(y, y), np.ones(count)
    error = np.sqrt(np.abs((np.vecdot(x, x) - gain * products) / count - ((x @ ones - gain * (y @ ones)) / count) ** 2))
    is_irregular = 2 * (np.abs(x) > _ABOVE_ERROR * error[:, np.newaxis]).sum(axis=1, dtype=np.uint8) > count
    close = np.flatnonzero(is_irregular & (error <= _COPY_ERROR_W))
    return np.asarray(close[(np.diff(np.sort(theirs[close])) > 0).sum(axis=1) >= _LEAST_LEVELS])


def _bends(runs: Floats) -> Floats:
    """The second differences. Those of one long row are found far faster."""
    return np.append(np.diff(runs.ravel(), 2), (0, 0))[: runs.size].reshape(runs.shape)[:, :-2]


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
        hashes, positions, numbers = np.hstack(
            [_NONE, *([each.hashes, each.positions, np.full_like(each.hashes, n)] for n, each in enumerate(enrolled))]
        )
        # Each has a row of hashes in their order and one of positions. The first also numbers the recordings.
        self._enrolled = np.array([hashes, positions, numbers]).take(hashes.argsort(kind="stable"), axis=1)
        self._known = self._latest = _NONE[:2]  # apart, so that a small block has little to sort
        self._sources = [each.source for each in enrolled]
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
        self._seen = None  # which refers to this in turn, and would hold megabytes until the garbage is collected
        return self.take()

    def fingerprints(self, most: int) -> Fingerprints:
        """An even sample of what was seen."""
        blocks = np.nan_to_num(self._kept).round(2) if self._kept else None
        hashes, positions = _merged(self._known, self._latest)[0][:, :most]
        return Fingerprints(self._original.source, hashes, positions, blocks)

    def sketches(self) -> tuple[frozenset[int], ...]:
        """The least fingerprints, and the least keys in whole watts. Both are much the same however it is cut."""
        least = _merged(self._known[:, :_SKETCH], self._latest)[0][0, :_SKETCH]
        return frozenset(least.tolist()), frozenset(self._least_keys.tolist())

    def push(self, block: Block) -> None:
        frame, first_new = self._frame, len(self._tail)
        samples = np.concatenate([self._tail, widen(block.samples)])
        count = (len(samples) - self._length) // frame
        if count >= 3:
            rows = frames(samples[: count * frame], frame)
            peaks = rows.max(axis=1) if frame > len(rows) else reduce(np.maximum, rows.T)  # short rows are slow
            chosen = np.flatnonzero((peaks[1:-1] >= peaks[:-2]) & (peaks[1:-1] >= peaks[2:])) + 1
            starts = chosen * frame + rows.take(chosen, axis=0).argmax(axis=1)
            starts, hashes = _hashes(overlapping(samples, self._length)[starts], starts)
            for position, origin, earlier in sorted(self._see(hashes, self._position + starts)):
                time_s = self._time_s(block, position - self._position - first_new)
                self._match(origin, position - earlier, time_s, time_s + self._length / self._original.rate_hz)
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

    def _see(self, hashes: Integers, positions: Integers) -> Iterator[tuple[int, str, int]]:
        """Remember some fingerprints. For each that is known, give its position, whose it was and where it was."""
        new = np.array([hashes, positions]).take(hashes.argsort(kind="stable"), axis=1)
        numbers, theirs = _look_up(self._enrolled, new[0])
        for position, (_, earlier, number) in zip(new[1, numbers].tolist(), theirs.T.tolist(), strict=True):
            yield position, f"the enrolled recording {self._sources[number]}", earlier
        self._latest, pairs = _merged(_look_up(self._known, new[0])[1], self._latest, new)
        yield from ((later, "", earlier) for earlier, later in pairs if later >= positions[0])
        if self._latest.shape[1] > _RECENT // 8:
            known, self._latest = _merged(self._known, self._latest)[0], _NONE[:2]
            if known.shape[1] > _RECENT + _OLDER:
                is_recent = known[1] >= np.partition(known[1], -_RECENT)[-_RECENT]
                while np.count_nonzero(is_older := ~is_recent & (known[0] < self._kept_below)) > _OLDER:
                    self._kept_below //= 2
                known = known.compress(is_recent | is_older, axis=1)
            self._known = known

    def _match(self, origin: str, lag: int, start_s: float, end_s: float) -> None:
        """`origin` is empty for the recording itself."""
        repeat = self._repeats.setdefault(origin, _Repeat(start_s, end_s))
        repeat.start_s, repeat.end_s = min(repeat.start_s, start_s), max(repeat.end_s, end_s)
        if repeat.finding is None:
            if len(repeat.lags) > _RECENT:
                repeat.lags.clear()
            repeat.lags[lag] += 1
            # A strict rhythm repeats its order by chance: at many delays, and most at one that is shorter than a run.
            is_rhythm = not origin and lag < self._length
            if repeat.lags[lag] >= _LEAST_MATCHES * (1 + 3 * is_rhythm) + len(repeat.lags).bit_length() // 2:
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


def _look_up(table: Integers, hashes: Integers) -> tuple[Integers, Integers]:
    """The numbers of the hashes that are in a table's first row, and its columns for them."""
    places = table[0].searchsorted(hashes, "right") - 1
    numbers = np.flatnonzero(table[0, places] == hashes) if table.size else places[:0]
    return numbers, table[:, places[numbers]]


def _merged(*tables: Integers) -> tuple[Integers, list[list[int]]]:
    """Tables of hashes and positions as one, with the last of each hash, and the pairs of positions that share one."""
    both = np.hstack(tables)
    both = both.take(both[0].argsort(kind="stable"), axis=1)  # which only has to merge ordered runs
    again = np.flatnonzero(both[0, 1:] == both[0, :-1])
    return np.delete(both, again, axis=1) if len(again) else both, both[1, again[:, np.newaxis] + (0, 1)].tolist()


def _least_keys(readings: Floats) -> Integers:
    """Hash each run of readings in whole watts, so that rounding changes nothing, unless it is too even to be rare."""
    watts, length = np.rint(readings), len(_KEY_WEIGHTS)
    # NumPy has a fast loop for short weights, and that for the remainder of a float is slow.
    sums = sum(
        np.correlate(watts[n : len(watts) - length + n + 8], _KEY_WEIGHTS[n : n + 8]) for n in range(0, length, 8)
    )
    leaps = np.append(0, np.abs(np.diff(watts)) >= 2).cumsum()
    sums = np.asarray(sums)[(leaps[length - 1 :] - leaps[: 1 - length] >= _LEAST_LEVELS) & (np.abs(sums) < 2**62)]
    keys = sums.astype(np.int64)
    keys -= keys // _KEY_PRIME * _KEY_PRIME
    return np.partition(keys, _SKETCH)[:_SKETCH] if len(keys) > _SKETCH else keys


def sharing(sketches: Sequence[frozenset[int]]) -> list[tuple[int, int]]:
    """The numbers of an earlier sketch and a later one, wherever the later is of a copy.

    GPUs in close lockstep share a few fingerprints, so it takes a third.
    """
    first: dict[int, int] = {}
    pairs = Counter((first.setdefault(key, number), number) for number, own in enumerate(sketches) for key in own)
    least = {pair: max(min(len(sketches[n]) for n in pair) / 3, _LEAST_MATCHES) for pair in pairs}
    return [pair for pair, count in pairs.items() if pair[0] != pair[1] and count >= least[pair]]


def _hashes(runs: Floats, starts: Integers) -> tuple[Integers, Integers]:
    """The starts of the runs that are irregular enough not to recur by chance, and a hash of each one's order."""
    length, rises = runs.shape[1], runs[:, 1:] > runs[:, :-1]
    is_usable = (rises[:, 1:] != rises[:, :-1]).sum(axis=1, dtype=np.uint8) >= max(length // 12, 6)
    # A stable `argsort` takes five times as long as sorting the samples' bits, with their numbers as the last seven.
    bits = np.add(runs[is_usable], 0, dtype=np.float64).view(np.int64)
    ordered = (bits ^ (bits >> 63 & 2**63 - 1)) & ~127 | np.arange(length)
    ordered.sort()
    is_varied = (ordered[:, 1:] > ordered[:, :-1] | 127).sum(axis=1, dtype=np.uint8) + 1 >= _LEAST_LEVELS
    orders = (ordered.astype(np.uint8) & 127)[is_varied].view(f"V{length}").ravel().tolist()
    digests, fresh = [b""], hashlib.blake2b(digest_size=6).copy  # which is faster than making one
    for order in orders:
        (hashed := fresh()).update(order)
        digests.append(hashed.digest())
    return starts[is_usable][is_varied], np.frombuffer(b"\0\0".join(digests), ">i8").astype(np.int64)
