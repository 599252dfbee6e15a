"""What is in a recording, and what would keep its features from being computed."""

from dataclasses import dataclass, fields

from powersig.dsp.health import Totals
from powersig.dsp.windows import Checkup, check_up
from powersig.features.meter import METER
from powersig.features.survey import SURVEY
from powersig.trace import Coupling, Evidence, Note, Sensor, Trace


@dataclass(frozen=True)
class Inspection:
    """One channel of a recording. `first`, `min` and `max` are over the valid samples, and None if there are none.

    `samples` counts time points, valid or not. `duration_s` includes any gaps. `problems` holds the kinds of the
    health problems, which `warnings` describes after those from reading the file, and before any hum that was removed.
    `devices` names this channel's `device`, and then the source's others.
    """

    source: str
    format: str
    channel: str
    channels: tuple[str, ...]
    unit: str
    sensor: Sensor
    coupling: Coupling
    evidence: Evidence
    origin: str
    rate_hz: float
    samples: int
    duration_s: float
    segments: int
    uneven: bool
    first: float | None
    min: float | None
    max: float | None
    invalid_samples: int
    overrange_samples: int
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    device: str = ""
    devices: tuple[str, ...] = ()
    started: str | None = None
    notes: tuple[Note, ...] = ()


def checkup_of(trace: Trace, totals: Totals) -> Checkup:
    """Run the health checks of the usual feature set for the trace's sensor."""
    needs = SURVEY if trace.sensor == "probe" else METER
    return check_up(trace, totals, needs.front_end, needs.window_s)


def describe(trace: Trace, totals: Totals) -> Inspection:
    checkup = checkup_of(trace, totals)
    described = trace.noting(*checkup.problems().values(), *checkup.hum)
    return Inspection(
        **{field.name: getattr(described, field.name) for field in fields(Inspection) if field.name in vars(trace)},
        samples=totals.samples,
        duration_s=totals.end_s - totals.start_s,
        segments=totals.segments,
        uneven=totals.uneven,
        first=totals.first,
        min=None if totals.first is None else totals.low,
        max=None if totals.first is None else totals.high,
        invalid_samples=totals.invalid,
        overrange_samples=totals.overrange,
        problems=tuple(checkup.problems()),
        devices=tuple(filter(None, [trace.device, *(name for note in trace.notes for name in note.devices)])),
    )
