"""`monitor`: hold a stream against a declaration as it arrives."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from powersig.audit.declaration import Declared
from powersig.audit.monitor.log import LogWriter
from powersig.audit.monitor.metrics import Metrics
from powersig.audit.monitor.watch import Event, Monitoring, Outlets, Patience, Watch
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.audit.signing.keys import load_private_key
from powersig.capture import is_live, open_devices
from powersig.corpus.records import as_asked
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats import open_traces
from powersig.formats.opening import STANDARD_INPUT, follow_devices
from powersig.trace import DeviceStream, ReadOptions, Trace, interleave

_SILENCE_S = {"probe": 5.0, "meter": 60.0}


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
    """Watch every GPU of a growing file, `-` for standard input, a live source or a trace, as `verify` would.

    `on_event` gets each event, and `log` a chained record of it, which `key` signs. An existing log is continued, and
    the very samples that it has judged are skipped. Samples that stay away for `silence_s` are an alarm.
    It returns when the source ends, is silent for `give_up_s`, or `stop` is set; `stop` is set by then.
    """
    for option, seconds in (("--silence", silence_s), ("--give-up", give_up_s)):
        if seconds is not None and not seconds > 0:
            raise InputError(option, f"{seconds:g} is not a time", "Give seconds, above 0")
    if key is not None and log is None:
        raise InputError("--key", "signs a log, and none is asked for", "Add --log FILE")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    name = source.source if isinstance(source, Trace) else os.fspath(source)
    is_path = not isinstance(source, Trace) and name != STANDARD_INPUT and not is_live(name)
    if is_path and not Path(name).exists():
        raise InputError(name, "does not exist", "Start the recorder first, or name a live source such as nvml")
    options, stop, on_event = options or ReadOptions(), stop or threading.Event(), on_event or (lambda _: None)
    with ExitStack() as stack:
        private = None if key is None else load_private_key(key)
        writer = None if log is None else stack.enter_context(closing(LogWriter(log, private)))
        metrics = None if metrics_port is None else stack.enter_context(closing(Metrics(metrics_port)))
        patience = Patience(silence_s or _SILENCE_S[criteria.sensor], give_up_s or math.inf)
        watch = Watch(criteria, name, options, patience, stop, Outlets(on_event, writer, metrics))
        is_file = is_path and not Path(name).is_fifo()
        return watch.run(
            partial(_open, source, options, follow), asdict(bind(criteria, model, reference)), is_file=is_file
        )


def _open(
    source: str | os.PathLike[str] | Trace, options: ReadOptions, follow: bool, halt: threading.Event
) -> DeviceStream:
    if isinstance(source, Trace):
        return interleave([as_asked(source, options)])
    if is_live(name := os.fspath(source)):
        return open_devices(name, options)
    is_followed = follow or name == STANDARD_INPUT
    return follow_devices(name, options, halt) if is_followed else interleave(open_traces(name, options))
