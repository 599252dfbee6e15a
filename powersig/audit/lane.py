"""One device of a monitored source: its examination, its running hash, and where a later run can take it up."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from powersig.audit.calendar import Clock
from powersig.audit.decision.criteria import Criteria
from powersig.audit.examine import Examination, Step
from powersig.audit.lockstep import Peers
from powersig.audit.marks import Mark, RunningHash
from powersig.audit.verdict import Finding, RowVerdict
from powersig.trace import Block, Trace


class Lane:
    """With an `earlier` mark, the samples before its position are hashed and not judged again.

    The slow sum goes on from `level`.
    """

    def __init__(
        self,
        trace: Trace,
        criteria: Criteria,
        clock: Clock | None,
        earlier: Mark | None,
        content: str,
        level: float,
        peers: Peers,
        *,
        hashed: bool,
    ) -> None:
        self.trace, self.clock = trace, clock
        self._content, self._hash = earlier.content if earlier else content, RunningHash() if hashed else None
        self._rest = replace(trace, start_s=max(earlier.position_s, trace.start_s)) if earlier else trace
        self.examination = Examination(self._rest, criteria, live=True, level=level, peers=peers)
        # Later windows can still move an edge, or give a few odd ones back to the work beside them, this far back.
        self._lag_s = 2 * criteria.feature_set.window_s + criteria.rules.doubt.threshold * criteria.hop_s
        self.end_s, self.at_s, self.heard = trace.start_s, self._rest.start_s, time.monotonic()
        self._earlier, self._hop_s = earlier, criteria.hop_s
        self.silence: Finding | None = None

    def push(self, block: Block) -> Iterator[Step]:
        self.end_s, self.heard = self.trace.end_of(block), time.monotonic()
        if self._hash:
            self._hash.push(block.samples)
        return self.examination.push(part) if (part := self._rest.within(block)) else iter(())

    def finish(self) -> Iterator[Step]:
        """A file that has not grown since it was judged to its end has no stretch that is too short."""
        earlier = self._earlier
        is_same = bool(earlier and self._hash and self._hash.samples == earlier.samples)
        is_done = is_same and self.end_s - self._rest.start_s < self._hop_s
        return self.examination.finish(() if is_done else None, is_judged=is_done)

    def position_s(self, opened: Iterable[Finding], *, is_finished: bool) -> float:
        """A time before anything that is unsettled or still open."""
        start_s = self.examination.start_s
        settled_s = start_s + self.examination.time.read_s - self._lag_s * (not is_finished)
        open_s = (each.start_s for each in opened if each.device == self.trace.device and each.start_s is not None)
        return max(min([settled_s, self.examination.undecided_s, *open_s]), start_s)

    def mark(self, position_s: float) -> Mark:
        assert self._hash is not None
        trace, examination = self.trace, self.examination
        about = (trace.device, trace.channel, trace.unit, trace.evidence, trace.started, trace.offset_s, self._content)
        hashed = (self._hash.samples, self._hash.sha256)
        start_s, level = examination.start_s, examination.level_at(position_s)
        return Mark(*about, *hashed, start_s, position_s, self.end_s, examination.time, level)

    def row(self) -> RowVerdict:
        row = self.examination.row()
        return replace(row, course=replace(row.course, content=self._content))
