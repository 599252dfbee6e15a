"""`monitor`: hold a stream against a declaration as it arrives."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from powersig import __version__
from powersig.audit.conclusion import claim, standing_findings
from powersig.audit.declaration import Declared
from powersig.audit.log import LogWriter, now
from powersig.audit.metrics import Metrics
from powersig.audit.signing import load_private_key, sha256
from powersig.audit.verdict import Change, Finding
from powersig.audit.watch import Event, Monitoring, Patience, Watch
from powersig.capture import is_live, open_source
from powersig.detection.choice import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats import open_trace
from powersig.formats.atomic import first_bytes
from powersig.formats.follow import STANDARD_INPUT, follow_trace
from powersig.trace import ReadOptions, Trace
from powersig.workflows.criteria import ReferenceChoice, bind, open_criteria

_SILENCE_S = {"probe": 5.0, "meter": 60.0}
_HEAD_BYTES = 512


def monitor(
    source: str | os.PathLike[str] | Trace,
    *,
    declared: Declared,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    log: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
    on_event: Callable[[Event], None] | None = None,
    follow: bool = True,
    silence_s: float | None = None,
    give_up_s: float | None = None,
    metrics_port: int | None = None,
    stop: threading.Event | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
) -> Monitoring:
    """Watch a growing file, `-` for standard input, a live source or a trace, by the rules of `verify`.

    `on_event` gets each event, and `log` a chained record of it, which `key` signs. An existing log is continued, and
    a file that it was following is taken up where it left off. Samples that stay away for `silence_s` are an alarm.
    It returns when the source ends, is silent for `give_up_s`, or `stop` is set; `stop` is set by then.
    """
    for option, seconds in (("--silence", silence_s), ("--give-up", give_up_s)):
        if seconds is not None and not seconds > 0:
            raise InputError(option, f"{seconds:g} is not a time", "Give seconds, above 0")
    if key is not None and log is None:
        raise InputError("--key", "signs a log, and none is asked for", "Add --log FILE")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    name = source.source if isinstance(source, Trace) else os.fspath(source)
    is_file = not isinstance(source, Trace) and name != STANDARD_INPUT and not is_live(name)
    if is_file and not Path(name).exists():
        raise InputError(name, "does not exist", "Start the recorder first, or name a live source such as nvml")
    options, stop, on_event = options or ReadOptions(), stop or threading.Event(), on_event or (lambda _: None)
    with ExitStack() as stack:
        private = None if key is None else load_private_key(key)
        writer = None if log is None else stack.enter_context(closing(LogWriter(log, private)))
        metrics = None if metrics_port is None else stack.enter_context(closing(Metrics(metrics_port)))
        started: dict[str, Any] = {
            "event": "started",
            "time": now(),
            "source": name,
            "head": _head(name, _HEAD_BYTES) if is_file else None,
            "claim": claim(criteria),
            "declaration": asdict(criteria.declaration),
            "inputs": asdict(bind(criteria, model, reference)),
            "metrics_port": metrics.port if metrics else None,
            "powersig_version": __version__,
        }
        standing = list(standing_findings(criteria))
        if writer and writer.earlier:
            if is_file and _is_same_file(name, writer.earlier["started"]):
                position_s = writer.earlier.get("position_s", writer.earlier["started"]["start_s"])
                options = replace(options, start_s=max(position_s, options.start_s or 0))
            else:
                detail = f"nothing was watched from {writer.state.last['time']} until now"
                standing.append(Finding("unobserved", "inconclusive", detail, name))
        started["start_s"] = options.start_s or 0.0
        if writer:
            writer.start(started)
        on_event(started)
        patience = Patience(silence_s or _SILENCE_S[criteria.sensor], give_up_s or math.inf)
        watch = Watch(criteria, name, patience, stop, on_event, writer, metrics)
        watch.announce(*(Change(finding, is_closed=True) for finding in standing))
        return watch.run(partial(_open, source, options, stop, follow))


def _open(source: str | os.PathLike[str] | Trace, options: ReadOptions, stop: threading.Event, follow: bool) -> Trace:
    if isinstance(source, Trace):
        return source
    name = os.fspath(source)
    if is_live(name):
        return open_source(name, options)
    return follow_trace(name, options, stop) if follow or name == STANDARD_INPUT else open_trace(name, options)


def _head(path: str, size: int) -> dict[str, Any] | None:
    """Enough of a file to know it again after it has grown."""
    data = first_bytes(path, size)
    return None if data is None else {"bytes": len(data), "sha256": sha256(data)}


def _is_same_file(path: str, started: dict[str, Any]) -> bool:
    head = started["head"]
    return bool(head) and started["source"] == path and _head(path, head["bytes"]) == head
