"""Decide what a monitor may skip when it goes on with a log: only samples that it has provably judged."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from powersig.audit.history import History, Run
from powersig.audit.marks import Mark, matching
from powersig.audit.signing import sha256
from powersig.audit.verdict import Finding
from powersig.errors import InputError
from powersig.formats import open_traces
from powersig.formats.files import first_bytes
from powersig.trace import ReadOptions

_HEAD_BYTES = 512


@dataclass(frozen=True)
class Resumption:
    """`marks` say where each device is taken up, and `run` is the number of the record that began the run they end.

    `earlier` are the runs under the same terms. `unwatched_since` is the time of the log's last record, unless the
    source still holds all that the last run watched. `carried` is what was found in the samples that are skipped.
    """

    marks: Mapping[str, Mark] = field(default_factory=dict)
    run: int | None = None
    earlier: tuple[Run, ...] = ()
    unwatched_since: str | None = None
    carried: tuple[Finding, ...] = ()

    def level_of(self, device: str) -> float:
        """Where the slow sum stood. It starts afresh only if the same samples are judged again."""
        marks = (mark for run in self.earlier[::-1] for mark in run.marks if mark.device == device)
        return next((mark.level for mark in marks), 0.0) if self.marks or self.unwatched_since else 0.0


def head_of(path: str, size: int = _HEAD_BYTES) -> dict[str, Any] | None:
    """The hash of a file's first bytes. It is too little to know the file by, as a header can be longer."""
    data = first_bytes(path, size)
    return None if data is None else {"bytes": len(data), "sha256": sha256(data)}


def resume(history: History, last_time: str, path: str | None, options: ReadOptions, inputs: Any) -> Resumption:
    """`path` is None for a source that cannot be read again."""
    earlier = tuple(history.under(inputs))
    last = next((run for run in reversed(history.runs) if run.marks), history.runs[-1])
    if path is None:
        return Resumption(earlier=earlier, unwatched_since=last_time)
    if not last.marks:  # it names no sample, so the file is read from its start
        head = last.started["head"]
        is_same = bool(head) and last.started["source"] == path and head_of(path, head["bytes"]) == head
        return Resumption(earlier=earlier, unwatched_since=None if is_same else last_time)
    found: list[Mark] = []
    with suppress(InputError):  # the run itself reports what is wrong with the file
        found = matching(last.marks, open_traces(path, last.options or options))
    if len(found) < len(last.marks):
        return Resumption(earlier=earlier, unwatched_since=last_time)
    if last.options != options or last not in earlier:
        return Resumption(earlier=earlier)
    marks = {mark.device: mark for mark in found}
    return Resumption(marks, last.started["number"], earlier, carried=tuple(history.leading_to(last)))
