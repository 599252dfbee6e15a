"""Find samples that were seen before: earlier in a recording, on another GPU of its node, or at enrolment.

Honest periodic work repeats its shape, and never its noise. A fingerprint is the order by size of the samples that
follow a local peak. Peaks lie where they lie however a copy is cut, and the order survives any change of gain or
offset. It does not survive added noise, so copies.py also compares a meter's readings, which are few.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from powersig.audit.node.copies import AT_ONCE, BLOCK, LEAST_LEVELS, RUN, SeenReadings
from powersig.audit.verdict import Change, Finding
from powersig.detection.scorers import Integers
from powersig.dsp.compiled import compiled
from powersig.dsp.numerics import frames, widen
from powersig.trace import Block, Floats, Trace

_FRAMES_PER_S = 30
_LENGTH = {"probe": 128, "meter": 24}
# A repeat has ended when nothing has matched for this long.
_QUIET_S = {"probe": 15.0, "meter": 300.0}
_LEAST_MATCHES = 4
# Half an hour of a probe is remembered whole, and all that is older as a thinning sample.
_RECENT, _OLDER = 18_000, 32_000
_SKETCH = 64
# A probe's features are the same whatever its sign, and mostly so backwards. These are by sign and direction.
_GUISES = {(1, 1): "", (-1, 1): " upside down", (1, -1): " backwards", (-1, -1): " backwards and upside down"}
_NONE = np.empty((3, 0), np.int64)
_KEY_PRIME, _KEY_LENGTH = 2**31 - 1, _LENGTH["meter"]
_KEY_WEIGHTS = np.array([pow(48271, n + 1, _KEY_PRIME) for n in range(_KEY_LENGTH)], float)


@dataclass(frozen=True)
class Fingerprints:
    """Some of a recording's fingerprints, the number of the sample at which each begins, and a meter's `blocks`."""

    source: str
    hashes: Integers
    positions: Integers
    blocks: Floats | None = None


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
        if (left := self._unseen.shape[1]) > RUN:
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
            for position, origin, lag, how in sorted(self._repeated(samples, frames(samples[: count * frame], frame))):
                time_s = self._time_s(block, position - self._position - first_new)
                self._match(origin, lag, time_s, time_s + self._length / self._original.rate_hz, how)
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
        for first in range(0, len(blocks), AT_ONCE):
            assert self._seen is not None
            part = np.ascontiguousarray(blocks[first : first + AT_ONCE])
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
            below = self._least_keys[-1] if len(self._least_keys) == _SKETCH else _KEY_PRIME
            self._least_keys = np.union1d(self._least_keys, _keys(np.rint(blocks.ravel()), below))[:_SKETCH]

    def _time_s(self, block: Block, index: int) -> float:
        if block.times_s is not None and index >= 0:
            return float(block.times_s[index])
        return max(block.start_s + index / self._original.rate_hz, 0.0)

    def _repeated(self, samples: Floats, rows: Floats) -> Iterator[tuple[int, str, int, str]]:
        """For each fingerprint that is known: its position, whose it was, what all of one copy share, and its guise."""
        peaks = {sign: _peaks(rows, sign) for sign in (1, -1)[: 1 + (self._seen is None)]}
        for (sign, step), how in _GUISES.items() if self._seen is None else [((1, 1), "")]:
            starts, orders = _orders(samples, peaks[sign], self._length, sign, step)
            hashes = _hashes(orders)
            new = np.array([hashes, self._position + starts]).take(hashes.argsort(kind="stable"), axis=1)
            for table in (self._enrolled, self._known, self._latest) if how else (self._enrolled,):
                numbers, theirs = _look_up(table, new[0])
                for position, (_, earlier, *source) in zip(new[1, numbers].tolist(), theirs.T.tolist(), strict=True):
                    origin = f"the enrolled recording {self._sources[source[0]]}" if source else ""
                    if source or earlier < position - self._length:
                        yield position, origin, position - step * earlier, how
            if not how and len(starts):
                yield from ((later, "", later - earlier, "") for earlier, later in self._remember(new))

    def _remember(self, new: Integers) -> Iterator[tuple[int, int]]:
        """Take some fingerprints, and give the positions of each pair that is alike."""
        self._latest, pairs = _merged(_look_up(self._known, new[0])[1], self._latest, new)
        first = new[1].min()
        yield from ((earlier, later) for earlier, later in pairs if later >= first)
        if self._latest.shape[1] > _RECENT // 8:
            known, self._latest = _merged(self._known, self._latest)[0], _NONE[:2]
            if known.shape[1] > _RECENT + _OLDER:
                is_recent = known[1] >= np.partition(known[1], -_RECENT)[-_RECENT]
                while np.count_nonzero(is_older := ~is_recent & (known[0] < self._kept_below)) > _OLDER:
                    self._kept_below //= 2
                known = known.compress(is_recent | is_older, axis=1)
            self._known = known

    def _match(self, origin: str, lag: int, start_s: float, end_s: float, how: str = "") -> None:
        """`origin` is empty for the recording itself."""
        repeat = self._repeats.setdefault(origin + how, _Repeat(start_s, end_s))
        repeat.start_s, repeat.end_s = min(repeat.start_s, start_s), max(repeat.end_s, end_s)
        if repeat.finding is None:
            if len(repeat.lags) > _RECENT:
                repeat.lags.clear()
            repeat.lags[lag] += 1
            # A strict rhythm repeats its order by chance: at many delays, and most at one that is shorter than a run.
            is_rhythm = not origin and lag < self._length
            if repeat.lags[lag] >= _LEAST_MATCHES * (1 + 3 * is_rhythm) + len(repeat.lags).bit_length() // 2:
                what = (origin or ("an earlier time" if how else f"{lag / self._original.rate_hz:.6g} s earlier")) + how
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


@compiled
def _keys(watts: Floats, below: int) -> Integers:
    """The low hashes of the runs of whole watts, which rounding does not change, that are uneven enough to be rare."""
    sums, found, count = np.zeros(len(watts) - _KEY_LENGTH + 1), np.empty(len(watts), np.int64), 0
    for n in range(len(sums)):
        for k in range(_KEY_LENGTH):
            sums[n] += watts[n + k] * _KEY_WEIGHTS[k]
    for n in range(len(sums)):
        key = np.int64(sums[n]) % _KEY_PRIME if abs(sums[n]) < 2**62 else below
        if key < below:
            leaps = 0
            for k in range(n + 1, n + _KEY_LENGTH):
                leaps += abs(watts[k] - watts[k - 1]) >= 2
            found[count], count = key, count + (leaps >= LEAST_LEVELS)
    return found[:count]


def sharing(sketches: Sequence[frozenset[int]]) -> list[tuple[int, int]]:
    """The numbers of an earlier sketch and a later one, wherever the later is of a copy.

    GPUs in close lockstep share a few fingerprints, so it takes a third.
    """
    first: dict[int, int] = {}
    pairs = Counter((first.setdefault(key, number), number) for number, own in enumerate(sketches) for key in own)
    least = {pair: max(min(len(sketches[n]) for n in pair) / 3, _LEAST_MATCHES) for pair in pairs}
    return [pair for pair, count in pairs.items() if pair[0] != pair[1] and count >= least[pair]]


def _peaks(rows: Floats, sign: int) -> Integers:
    """The numbers of the samples that are the highest of their frame and of those on either side, or the lowest."""
    places = (rows.argmax if sign > 0 else rows.argmin)(axis=1) + np.arange(0, rows.size, rows.shape[1])
    tops = sign * rows.take(places)
    return np.asarray(places[1:-1].compress((tops[1:-1] >= tops[:-2]) & (tops[1:-1] >= tops[2:])))


@compiled
def _orders(samples: Floats, peaks: Integers, length: int, sign: int, step: int) -> tuple[Integers, NDArray[np.uint8]]:
    """The peaks whose next samples are irregular enough not to recur by chance, and the stable order of those."""
    starts, orders, count = np.empty(len(peaks), np.intp), np.empty((len(peaks), length), np.uint8), 0
    run, keys = np.empty(length), np.empty(length, np.int64)
    for peak in peaks:
        if peak + step * length < 0:
            continue
        turns, levels = 0, 1
        for k in range(length):
            run[k] = sign * samples[np.uintp(peak + step * k)]
        for k in range(length - 2):
            turns += (run[k + 1] > run[k]) != (run[k + 2] > run[k + 1])
        for k in range(length):  # whole numbers that are ordered as the samples are, with their places as the last bits
            bits = np.float64(run[k] if run[k] else 0.0).view(np.int64)
            keys[k] = (bits ^ (bits >> 63 & 2**63 - 1)) & ~127 | k
        for k in range(length):
            rank = 0
            for other in range(length):
                rank += keys[other] < keys[k]
            orders[count, np.uintp(rank)] = k
        for k in range(length - 1):
            levels += keys[orders[count, k + 1]] > keys[orders[count, k]] | 127
        starts[count], count = peak, count + (turns >= max(length // 12, 6) and levels >= LEAST_LEVELS)
    return starts[:count], orders[:count]


def _hashes(orders: NDArray[np.uint8]) -> Integers:
    """A long log has half a million, so no step is a line of Python, and a copy is faster than a new hash."""
    hashes = list(map(blake2b.copy, itertools.repeat(blake2b(digest_size=6), len(orders))))
    deque(map(blake2b.update, hashes, orders.view(f"V{orders.shape[1]}").ravel().tolist()), maxlen=0)
    return np.frombuffer(b"\0\0".join(itertools.chain([b""], map(blake2b.digest, hashes))), ">i8").astype(np.int64)
