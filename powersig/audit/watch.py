"""Watch a stream: announce each finding as it opens and closes, and keep the log and the metrics in step."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from powersig.audit.criteria import Criteria
from powersig.audit.examine import Examination
from powersig.audit.feed import Feed
from powersig.audit.log import LogWriter, now
from powersig.audit.metrics import Metrics
from powersig.audit.verdict import Change, Finding, TimeAccount, Verdict, worst
from powersig.errors import InputError
from powersig.trace import Trace

Event = Mapping[str, Any]
_CHECKPOINT_S = 30.0


@dataclass(frozen=True)
class Monitoring:
    """How a run of the monitor ended. `findings` counts them by kind, and `error` says why its source failed."""

    verdict: Verdict
    windows: int
    time: TimeAccount
    findings: Mapping[str, int]
    warnings: tuple[str, ...]
    error: InputError | None


@dataclass(frozen=True)
class Patience:
    """After `silence_s` without samples there is an alarm, and after `give_up_s` the monitor ends."""

    silence_s: float
    give_up_s: float


class Watch:
    """One run of the monitor."""

    def __init__(
        self,
        criteria: Criteria,
        source: str,
        patience: Patience,
        stop: threading.Event,
        on_event: Callable[[Event], None],
        log: LogWriter | None,
        metrics: Metrics | None,
    ) -> None:
        self._criteria, self._source, self._patience, self._stop = criteria, source, patience, stop
        self._on_event, self._log, self._metrics = on_event, log, metrics
        self._examination: Examination | None = None
        self._verdict: Verdict = "consistent"
        self._kinds: Counter[str] = Counter()
        self._open: list[Finding] = []
        self._silence: Finding | None = None
        self._windows, self._start_s, self._at_s, self._silent_s = 0, 0.0, 0.0, 0.0
        self._checked = time.monotonic()

    def run(self, open_source: Callable[[], Trace]) -> Monitoring:
        """Watch until the source ends, `stop` is set or Ctrl-C is pressed."""
        feed = Feed(open_source, self._stop, self._waited)
        try:
            if trace := feed.open():
                self._examination, self._start_s = Examination(trace, self._criteria), trace.start_s
                for reading, changes in self._examination.steps():
                    self._windows, self._at_s = self._windows + 1, reading.end_s
                    if self._metrics:
                        self._metrics.note_reading(reading)
                    self.announce(*changes)
        except KeyboardInterrupt:
            pass
        except InputError as error:
            feed.failure = error
        finally:
            feed.close()
        self._end_silence()
        if feed.failure:
            self.announce(Change(self._unobserved("sensor-failed", str(feed.failure)), is_closed=True))
        elif self._examination is None:
            self.announce(Change(self._unobserved("too-short", "there were no samples"), is_closed=True))
        self.announce(*(self._examination.finish() if self._examination else ()))
        warnings = self._examination.warnings if self._examination else ()
        self._emit("ended", verdict=self._verdict, findings=dict(self._kinds), warnings=warnings, **self._progress())
        return Monitoring(self._verdict, self._windows, self._time, dict(self._kinds), warnings, feed.failure)

    def announce(self, *changes: Change) -> None:
        for change in changes:
            finding = change.finding
            # A finding keeps its start from opening to closing, though its kind may change.
            twins = [each for each in self._open if each.start_s == finding.start_s]
            twin = min(twins, key=lambda each: each.kind != finding.kind, default=None)
            if not change.is_closed:
                self._open.append(finding)
            else:
                self._open = [each for each in self._open if each is not twin]
                self._verdict = worst((self._verdict, finding.verdict))
                self._kinds[finding.kind] += 1
            if self._metrics:
                self._metrics.note_open(Counter(each.verdict for each in self._open))
                if not (change.is_closed and twin):
                    self._metrics.note_opened(finding.kind, finding.verdict)
            self._emit("closed" if change.is_closed else "opened", at_s=self._at_s, **asdict(finding))

    @property
    def _time(self) -> TimeAccount:
        return self._examination.time if self._examination else TimeAccount(0.0, 0.0, {})

    def _progress(self) -> dict[str, Any]:
        """`position_s` is where a later run takes up a file: before anything that is still unsettled or open."""
        open_s = (each.start_s for each in self._open if each.start_s is not None)
        position_s = min([self._start_s + self._time.read_s, *open_s])
        return {"windows": self._windows, "position_s": position_s, **asdict(self._time)}

    def _emit(self, event: str, **body: Any) -> None:
        record = {"event": event, "time": now(), **body}
        if self._log:
            self._log.append(record)
        if event != "checkpoint":
            self._on_event(record)

    def _unobserved(self, kind: str, detail: str) -> Finding:
        return Finding(kind, "inconclusive", detail, self._source, self._at_s)

    def _waited(self, silent_s: float) -> None:
        if silent_s == 0:
            self._end_silence()
        elif silent_s >= self._patience.silence_s and self._silence is None:
            self._silence = self._unobserved("sensor-silent", f"no samples have come for {silent_s:.0f} s")
            self.announce(Change(self._silence, is_closed=False))
        self._silent_s = silent_s
        if silent_s >= self._patience.give_up_s:
            self._stop.set()
        if self._metrics:
            self._metrics.silent_s.set(silent_s)
        if time.monotonic() - self._checked >= _CHECKPOINT_S:
            self._checked = time.monotonic()
            self._emit("checkpoint", **self._progress())

    def _end_silence(self) -> None:
        if self._silence:
            ended, self._silence = self._silence, None
            detail = f"no samples came for {self._silent_s:.0f} s"
            self.announce(Change(replace(ended, detail=detail, end_s=ended.start_s), is_closed=True))
