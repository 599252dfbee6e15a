"""Watch a stream: announce each finding as it opens and closes, and keep the log and the metrics in step."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from powersig import __version__
from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.rules import MISSED_POLLS
from powersig.audit.monitor.feed import Feed, Opener, resumed_stream
from powersig.audit.monitor.history import Mark, Resumption, RunningHash, head_of, resume, rows_of, twin_of
from powersig.audit.monitor.log import LogWriter, now
from powersig.audit.monitor.metrics import Metrics
from powersig.audit.node.calendar import Calendar, Clock
from powersig.audit.node.conclusion import conclude
from powersig.audit.node.examine import Examination, Step
from powersig.audit.node.lockstep import Peers
from powersig.audit.spans import Span
from powersig.audit.terms import terms_of
from powersig.audit.verdict import (
    Ceiling,
    Change,
    DeviceVerdict,
    Finding,
    RowVerdict,
    TimeAccount,
    Usage,
    Verdict,
    Verification,
    worst,
)
from powersig.corpus.records import with_stretch
from powersig.errors import InputError
from powersig.formats.doubts import settled
from powersig.interop import plain
from powersig.trace import Block, Note, ReadOptions, Trace

Event = Mapping[str, Any]
_CHECKPOINT_S = 30.0
_SILENCE_S = {"probe": 5.0, "meter": 60.0}
_SPANS_IN_A_RECORD = 2000
_ONLY_LOGGED = ("checkpoint", "terms", "spans")


class DeviceWatch:
    """With an `earlier` mark, the samples before its position are hashed and not judged again.

    The slow sum goes on from `level`. A meter that `is_bare` has nothing to judge it. Its idle level follows from all
    its readings, so its time is booked when the run ends.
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
        self.is_bare = trace.sensor == "meter" and not (criteria.reference or self.examination.extractor.wants_samples)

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
        steps = self.examination.finish(() if is_done else None, is_judged=is_done or self.is_bare)
        if self.is_bare:
            list(steps)
            steps = iter([(None, [Change(each, is_closed=True) for each in self.row().findings])])
        return steps

    def settle(self, until_s: float) -> Sequence[Span]:
        """Book the time up to a moment, and give the spans that are new."""
        if not self.is_bare:
            return self.examination.settle(until_s)
        return self.row().course.spans if math.isinf(until_s) else ()

    @property
    def time(self) -> TimeAccount:
        return self.row().time if self.is_bare else self.examination.time

    def position_s(self, opened: Iterable[Finding], *, is_finished: bool) -> float:
        """A time before anything that is unsettled or still open."""
        start_s = self.examination.start_s
        if self.is_bare:
            return self.end_s if is_finished else start_s
        settled_s = start_s + self.examination.time.read_s - self._lag_s * (not is_finished)
        open_s = (each.start_s for each in opened if each.device == self.trace.device and each.start_s is not None)
        return max(min([settled_s, self.examination.judge.undecided_s, *open_s]), start_s)

    def mark(self, position_s: float, *, is_finished: bool) -> Mark:
        assert self._hash is not None
        trace, examination = self.trace, self.examination
        about = (trace.device, trace.channel, trace.unit, trace.evidence, trace.started, trace.offset_s, self._content)
        hashed = (self._hash.samples, self._hash.sha256)
        start_s, level = examination.start_s, examination.judge.level_at(position_s)
        mark = Mark(*about, *hashed, start_s, position_s, self.end_s, self.time, level, trace.stamped)
        return replace(mark, metered=examination.draw.metered().thinned(32 if is_finished else 1), is_bare=self.is_bare)

    def row(self) -> RowVerdict:
        row = self.examination.row()
        return replace(row, course=replace(row.course, content=self._content, is_bare=self.is_bare))


@dataclass(frozen=True)
class Monitoring:
    """How a run of the monitor ended. `findings` counts them by kind, and `error` says why its source failed.

    The `verdict` takes in the samples that were skipped as judged already, and `findings` does not.
    `devices`, `usage` and `ceiling` are as `verify` gives them, and take in earlier runs under the same terms.
    """

    verdict: Verdict
    windows: int
    time: TimeAccount
    findings: Mapping[str, int]
    warnings: tuple[str, ...]
    error: InputError | None
    devices: tuple[DeviceVerdict, ...] = ()
    usage: Mapping[str, Usage] = field(default_factory=dict)
    ceiling: Ceiling | None = None


@dataclass(frozen=True)
class Patience:
    """After `silence_s` without samples there is an alarm, and after `give_up_s` the monitor ends."""

    silence_s: float | None
    give_up_s: float


@dataclass(frozen=True)
class Outlets:
    """Where a monitor's events and state go."""

    on_event: Callable[[Event], None]
    log: LogWriter | None
    metrics: Metrics | None


class Watch:
    """One run of the monitor."""

    def __init__(
        self,
        criteria: Criteria,
        source: str,
        options: ReadOptions,
        patience: Patience,
        stop: threading.Event,
        outlets: Outlets,
    ) -> None:
        self._criteria, self._source, self._patience, self._stop = criteria, source, patience, stop
        self._options, self._outlets, self._terms = options, outlets, terms_of(criteria)
        self._resumption, self._calendar = Resumption(), Calendar(criteria.declaration)
        self._lanes, self._peers = dict[str, DeviceWatch](), Peers()
        self._verdict: Verdict = "consistent"
        self._kinds: Counter[str] = Counter()
        self._open: list[Finding] = []
        self._silence: Finding | None = None
        self._windows, self._at_s, self._silent_s, self._checked = 0, 0.0, 0.0, time.monotonic()
        self._began, self._budget_finding = now(), False
        self._silence_s = patience.silence_s or _SILENCE_S[criteria.sensor]

    def run(self, open_source: Opener, inputs: Any, *, is_file: bool) -> Monitoring:
        """Watch until the source ends, `stop` is set or Ctrl-C is pressed. `inputs` are the bindings."""
        self._begin(inputs, path := self._source if is_file else None)
        resumed = partial(resumed_stream, open_source, path, self._options, self._resumption)
        feed = Feed(resumed, self._stop, self._waited, is_file=is_file)
        try:
            for trace, item in feed:
                self._take(trace, item)
        except KeyboardInterrupt:
            pass
        except InputError as error:
            feed.failure = error
        finally:
            feed.close()
        self._end_silence()
        if not self._lanes:
            self._close(*self._terms.standing)
            self._own_up_to_absence(None)
        if feed.failure:
            self._close(self._unobserved("sensor-failed", str(feed.failure)))
        elif not self._lanes:
            self._close(self._unobserved("too-short", "there were no samples"))
        elif not feed.is_whole:
            self._close(self._unobserved("stopped-early", "the monitor was stopped before the end of its source"))
        return self._end(feed.failure)

    def _begin(self, inputs: Any, path: str | None) -> None:
        log, metrics, options = self._outlets.log, self._outlets.metrics, self._options
        if log and log.history.runs:
            self._resumption = resume(log.history, log.state.last["time"], path, options, inputs)
            starts = (mark.started for run in self._resumption.earlier for mark in run.marks)
            self._calendar = Calendar.of(self._terms.declaration, starts)
        started = {
            "event": "started",
            "time": self._began,
            "source": self._source,
            "head": head_of(path) if path else None,
            "options": plain(options),
            "start_s": min(
                (each.position_s for each in self._resumption.marks.values()), default=options.start_s or 0.0
            ),
            "resumes": self._resumption.run,
            "claim": self._terms.claim,
            "declaration": self._terms.declaration.as_dict(),
            "inputs": inputs,
            "metrics_port": metrics.port if metrics else None,
            "powersig_version": __version__,
        }
        if log:
            log.start(started)
        self._outlets.on_event(started)
        self._emit("terms", terms=plain(self._terms))

    def _take(self, trace: Trace, item: Block | Note) -> None:
        lane = self._lanes.get(trace.device) or self._open_lane(trace)
        if isinstance(item, Note):
            lane.examination.note(item)
            return
        self._end_lane_silence(lane)
        self._follow(lane, lane.push(item))
        for other in self._lanes.values() if len(self._lanes) > 1 else ():
            behind_s = trace.offset_s + item.start_s - other.trace.offset_s - other.end_s
            if other.silence is None and min(behind_s, lane.heard - other.heard) > self._silence_s:
                detail = f"no samples of this device have come for {behind_s:.0f} s, while others go on"
                other.silence = self._unobserved("sensor-silent", detail, other)
                self._announce(Change(other.silence, is_closed=False))

    def _open_lane(self, trace: Trace) -> DeviceWatch:
        settled(trace, counts_time=self._criteria.declaration.counts_logged_time)
        if self._calendar.earliest_s is None:
            self._calendar = Calendar.of(self._criteria.declaration, [trace.started])
        earlier, is_alone = self._resumption.marks.get(trace.device), not self._resumption.earlier
        clock = self._calendar.clock(trace.started, trace.offset_s if earlier or is_alone else None, trace.stamped)
        hashed = self._outlets.log is not None
        trace = with_stretch(replace(trace, source=self._source), self._options.start_s, self._options.end_s)
        level = self._resumption.level_of(trace.device)
        lane = DeviceWatch(trace, self._criteria, clock, earlier, self._began, level, self._peers, hashed=hashed)
        self._lanes[trace.device] = lane
        if lane.is_bare:
            self._silence_s = self._patience.silence_s or max(_SILENCE_S["meter"], MISSED_POLLS / trace.rate_hz)
        if len(self._lanes) == 1:
            self._close(*(() if lane.is_bare else self._terms.standing))
            self._own_up_to_absence(Clock.of(trace.started))
        if self._outlets.metrics:
            self._outlets.metrics.add_device(trace.device)
        return lane

    def _own_up_to_absence(self, clock: Clock | None) -> None:
        """Between dated recordings, the calendar shows what was missed. Otherwise nothing does."""
        since, marks = self._resumption.unwatched_since, [m for run in self._resumption.earlier for m in run.marks]
        if since and not (clock and marks and all(Clock.of(mark.started) for mark in marks)):
            self._close(
                Finding("unobserved", "inconclusive", f"nothing was watched from {since} until now", self._source)
            )

    def _follow(self, lane: DeviceWatch, steps: Iterable[Step]) -> None:
        for reading, changes in steps:
            if reading:
                self._windows += 1
                self._at_s = lane.at_s = reading.end_s
                if self._outlets.metrics:
                    self._outlets.metrics.note_reading(lane.trace.device, reading)
            for change in changes:
                placed = self._calendar.place(change.finding, lane.clock, self._terms)
                self._announce(replace(change, finding=placed))

    def _end(self, failure: InputError | None) -> Monitoring:
        for lane in self._lanes.values():
            self._end_lane_silence(lane)
            self._follow(lane, lane.finish())
        progress, result = self._progress(is_finished=True), self._conclude()
        about_all = [each for each in result.findings if not each.source] if result else []
        self._close(*(each for each in about_all if each not in self._terms.standing))
        warnings = tuple(dict.fromkeys(w for lane in self._lanes.values() for w in lane.examination.extractor.warnings))
        if carried := [each for each in self._resumption.carried if each.verdict != "consistent"]:
            self._verdict = worst((self._verdict, *(each.verdict for each in carried)))
            warnings += (f"earlier runs on these samples found {', '.join(sorted({each.kind for each in carried}))}",)
        devices, usage, ceiling = (result.devices, result.usage, result.ceiling) if result else ((), {}, None)
        summaries = [plain(replace(each, activity=(), usage={})) for each in devices]
        kinds = dict(self._kinds)
        self._emit(
            "ended",
            verdict=self._verdict,
            findings=kinds,
            warnings=warnings,
            devices=summaries,
            usage=plain(usage),
            ceiling=plain(ceiling),
            **progress,
        )
        return Monitoring(self._verdict, self._windows, self._time, kinds, warnings, failure, devices, usage, ceiling)

    def _conclude(self) -> Verification | None:
        rows = [lane.row() for lane in self._lanes.values()]
        new = (each for each in rows if each.time.read_s or each.findings or each.device not in self._resumption.marks)
        rows = [*rows_of(self._resumption.earlier), *new]
        return conclude(rows, (), self._terms) if rows else None

    def _close(self, *findings: Finding) -> None:
        for finding in findings:
            self._announce(Change(finding, is_closed=True))

    def _announce(self, change: Change) -> None:
        finding, metrics = change.finding, self._outlets.metrics
        twin = twin_of(finding, self._open)
        if not change.is_closed:
            self._open.append(finding)
        else:
            self._open = [each for each in self._open if each is not twin]
            self._verdict = worst((self._verdict, finding.verdict))
            self._kinds[finding.kind] += 1
        if metrics:
            metrics.note_open(self._open)
            if not (change.is_closed and twin):
                metrics.note_opened(finding)
        self._emit("closed" if change.is_closed else "opened", at_s=self._at_s, **plain(finding))

    @property
    def _time(self) -> TimeAccount:
        return TimeAccount.total(lane.time for lane in self._lanes.values())

    def _progress(self, *, is_finished: bool) -> dict[str, Any]:
        """Book and log the time that is settled, and say how far each device has come."""
        positions_s = {lane: lane.position_s(self._open, is_finished=is_finished) for lane in self._lanes.values()}
        for lane, position_s in positions_s.items():
            spans = lane.settle(math.inf if is_finished else position_s)
            for first in range(0, len(spans), _SPANS_IN_A_RECORD):
                self._emit("spans", device=lane.trace.device, spans=plain(spans[first : first + _SPANS_IN_A_RECORD]))
        progress = {"windows": self._windows, "position_s": min(positions_s.values(), default=0.0), **plain(self._time)}
        if self._outlets.log and positions_s:
            progress["marks"] = [
                plain(lane.mark(position_s, is_finished=is_finished)) for lane, position_s in positions_s.items()
            ]
        return progress

    def _check_budget(self) -> None:
        """A budget is broken for good once the settled time alone exceeds it, so say that at once."""
        if self._terms.declaration.budget and not self._budget_finding and self._lanes and (result := self._conclude()):
            for finding in result.findings:
                if (finding.kind, finding.verdict) == ("over-budget", "violation"):
                    self._budget_finding = True
                    self._announce(Change(finding, is_closed=False))

    def _check_idleness(self) -> None:
        """Without a reference only an idle GPU is cleared, so say at once that one is not."""
        for lane in (each for each in self._lanes.values() if each.is_bare):
            for finding in lane.row().findings:
                if finding.kind == "no-reference" and not twin_of(finding, self._open):
                    self._follow(lane, [(None, [Change(finding, is_closed=False)])])

    def _emit(self, event: str, **body: Any) -> None:
        record = {"event": event, "time": now(), **body}
        if self._outlets.log:
            self._outlets.log.append(record)
        if event not in _ONLY_LOGGED:
            self._outlets.on_event(record)

    def _unobserved(self, kind: str, detail: str, lane: DeviceWatch | None = None) -> Finding:
        dated_by = lane or next(iter(self._lanes.values()), None)
        at_s = lane.at_s if lane else self._at_s
        finding = Finding(kind, "inconclusive", detail, self._source, at_s, device=lane.trace.device if lane else None)
        return self._calendar.place(finding, dated_by.clock if dated_by else None, self._terms)

    def _waited(self, silent_s: float) -> None:
        if silent_s == 0:
            self._end_silence()
        elif silent_s >= self._silence_s and self._silence is None:
            self._silence = self._unobserved("sensor-silent", f"no samples have come for {silent_s:.0f} s")
            self._announce(Change(self._silence, is_closed=False))
        self._silent_s = silent_s
        for lane in self._lanes.values() if silent_s else ():
            self._follow(lane, lane.examination.flush())
        if silent_s >= self._patience.give_up_s:
            self._stop.set()
        if self._outlets.metrics:
            self._outlets.metrics.silent_s.set(silent_s)
        if time.monotonic() - self._checked >= _CHECKPOINT_S:
            self._emit("checkpoint", **self._progress(is_finished=False))
            self._check_budget()
            self._check_idleness()
            self._checked = time.monotonic()

    def _end_silence(self) -> None:
        if ended := self._silence:
            self._silence, detail = None, f"no samples came for {self._silent_s:.0f} s"
            self._close(replace(ended, detail=detail, end_s=ended.start_s, end=ended.start))

    def _end_lane_silence(self, lane: DeviceWatch) -> None:
        if ended := lane.silence:
            lane.silence, detail = None, f"no samples of this device came for {time.monotonic() - lane.heard:.0f} s"
            self._close(replace(ended, detail=detail, end_s=ended.start_s, end=ended.start))
