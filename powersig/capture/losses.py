"""Find lost samples by comparing their count with the clock, since some drivers never report a loss."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from powersig.trace import Block, Floats

# Transfers come this unevenly. Smaller losses add up until together they pass it.
TOLERANCE_S = 0.03
# A delay that has stopped shrinking for this long is a loss, and not a backlog.
_SETTLE_S = 1.0
# The instrument's crystal and the computer's may differ by this share.
_DRIFT = 2e-4


@dataclass(frozen=True)
class _Late:
    samples: Floats
    arrived_s: float
    lag_s: float


def timed_blocks(chunks: Iterable[tuple[Floats, float]], rate_hz: float) -> Iterator[Block]:
    """Give times and segments to chunks of samples, each paired with the clock's time at its arrival.

    A chunk's lag is its arrival less the time of its last sample. Late chunks are held until the lag either falls back
    or settles at a higher level, which means a loss. The clock cannot say where among the chunks that were catching up
    the loss lies, so those make a short segment of their own, and no window spans it.
    """
    received = placed = segment = 0
    lost_s = 0.0
    usual_lag_s: float | None = None
    held: list[_Late] = []

    def place(some: list[_Late]) -> Iterator[Block]:
        nonlocal placed
        for each in some:
            yield Block(each.samples, placed / rate_hz + lost_s, segment)
            placed += len(each.samples)

    for samples, arrived_s in chunks:
        received += len(samples)
        lag_s = arrived_s - received / rate_hz
        usual_lag_s = lag_s if usual_lag_s is None else min(usual_lag_s + _DRIFT * len(samples) / rate_hz, lag_s)
        held.append(_Late(samples, arrived_s, lag_s))
        if lag_s <= usual_lag_s + TOLERANCE_S:
            yield from place(held)
            held = []
            continue
        level_s = min(each.lag_s for each in held)
        settled = next(index for index, each in enumerate(held) if each.lag_s <= level_s + TOLERANCE_S / 2)
        if arrived_s - held[settled].arrived_s >= _SETTLE_S:
            # The chunk after the last of the backlog can still be the first behind the loss, so it opens the rest.
            segment += 1
            yield from place(held[: settled + 1])
            segment, lost_s, usual_lag_s = segment + 1, lost_s + level_s - usual_lag_s, level_s
            # A further loss may already lie among these, so only the chunks at the new level go out.
            last = max(index for index, each in enumerate(held) if each.lag_s <= level_s + TOLERANCE_S)
            yield from place(held[settled + 1 : last + 1])
            segment -= last == settled
            held = held[last + 1 :]
    segment += 1
    yield from place(held)
