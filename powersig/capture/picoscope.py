"""A PicoScope 3000E, 5000D, 5000E or 6000E, streamed through Pico's pypicosdk."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from powersig.capture import Acquisition, LiveSource, explained, in_background, not_read, parse_settings, positive
from powersig.errors import InputError
from powersig.interop import import_extra
from powersig.trace import Block, Floats, ReadOptions, Trace, format_rate

# The paper's rate. A scope has no filter before its converter, so a slow one folds the regulator's line into the band.
_RATE_HZ = 10e6
_ALIASING_HZ = 2e6
_DRIVERS = ("ps6000a", "psospa", "ps5000a")
_CHANNELS = tuple("ABCDEFGH")
_RANGES_V = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0)  # in the order of the SDK's codes
# No scope has all of these: a 5000E has only 16 bits, a 5000E+ 8 and 16, and a 3000E 8 and 10.
_BITS = (8, 10, 12, 14, 15, 16)
# By default the range takes in twice the 50 A of a 600 W card, through the published rig's coil of 50 mV/A.
_PEAK_A, _AMPS_PER_VOLT = 100.0, 20.0
_BUFFER_S, _POLL_S = 1.0, 0.02
# Transfers come this unevenly. Smaller losses add up until together they pass it.
TOLERANCE_S = 0.03
# A delay that has stopped shrinking for this long is a loss, and not a backlog.
_SETTLE_S = 1.0
# The instrument's crystal and the computer's may differ by this share.
_DRIFT = 2e-4


class _ScopeSettings:
    """What the user asked for, checked, with the defaults filled in."""

    def __init__(self, name: str, argument: str, options: ReadOptions) -> None:
        given = parse_settings(name, argument, ("range", "bits", "serial", "amps_per_volt", "input"))
        self.channel = (options.channel or "A").upper()
        if self.channel not in _CHANNELS:
            raise InputError(name, f"has no channel {options.channel!r}", "Give --channel a letter, from A")
        self.gain = positive(name, "amps_per_volt", given["amps_per_volt"]) if "amps_per_volt" in given else None
        usual_v = next((each for each in _RANGES_V if each * (self.gain or _AMPS_PER_VOLT) >= _PEAK_A), _RANGES_V[-1])
        self.range_v = positive(name, "range", given["range"]) if "range" in given else usual_v
        if self.range_v not in _RANGES_V:
            ranges = ", ".join(f"{each:g}" for each in _RANGES_V)
            raise InputError(name, f"has no range of {self.range_v:g} V", f"Choose from {ranges}")
        for key, choices in (("bits", tuple(map(str, _BITS))), ("input", ("dc", "ac"))):
            if given.get(key, choices[0]) not in choices:
                raise InputError(name, f"{given[key]!r} does not suit {key}", f"Choose from {', '.join(choices)}")
        self.bits = int(given["bits"]) if "bits" in given else None
        self.serial, self.input = given.get("serial"), given.get("input", "dc")


def connect(name: str, argument: str, options: ReadOptions, every: bool) -> LiveSource:
    """Open the first scope that is found, or the one with the `serial` that the settings give."""
    settings = _ScopeSettings(name, argument, options)
    sdk = import_extra(Path(name), "pypicosdk", extra="picoscope")
    # It is in the samples, and the SDK would repeat it on the terminal.
    warnings.filterwarnings("ignore", category=sdk.OverrangeWarning)
    asked_hz, code = options.rate_hz or _RATE_HZ, _CHANNELS.index(settings.channel)
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always", UserWarning)
        scope, bits = _open_scope(name, sdk, settings)

    def new_session() -> Any:
        # The 5000D's driver takes whole numbers, and a finer unit would overflow its 32 bits at slow rates.
        step_ns, length = max(round(1e9 / asked_hz), 1), int(min(max(asked_hz * _BUFFER_S, 1e4), 5e7))
        return sdk.StreamingSession(scope, step_ns, sdk.TIME_UNIT.NS, samples_per_buffer=length, poll_interval=_POLL_S)

    mend = "Check --rate, --channel, range and bits in its data sheet"
    with ExitStack() as stack, explained(sdk.PicoSDKException, name, "the scope refuses these settings", mend):
        stack.callback(_close, scope)
        coupling = sdk.COUPLING.AC if settings.input == "ac" else sdk.COUPLING.DC
        scope.set_channel(code, range=_RANGES_V.index(settings.range_v), coupling=coupling)
        model, serial = scope.get_unit_info(sdk.UNIT_INFO.PICO_VARIANT_INFO), scope.get_unit_serial()
        driver = scope.get_unit_info(sdk.UNIT_INFO.PICO_DRIVER_VERSION)
        # The driver rounds the interval, and tells the real one only when it starts.
        with new_session() as trial:
            rate_hz = 1e9 / trial.actual_sample_interval
        values = _conversion_table(settings.range_v * (settings.gain or 1), bits, scope.max_adc_value)
        close = stack.pop_all().close

    def chunks(session: Any) -> Iterator[tuple[Floats, float]]:
        with explained(sdk.PicoSDKException, name, "the scope stopped streaming", "Check its cable and power supply"):
            try:
                for chunk in session:
                    arrived_s = time.monotonic()
                    yield _convert(chunk.data[code], values, bool(chunk.overflowed)), arrived_s
            finally:
                # The SDK closes a scope that fails. Stopping it then fails too, which would hide the cause.
                with suppress(sdk.PicoSDKException):
                    session.stop()

    def acquire() -> Acquisition:
        blocks = timed_blocks(chunks(session := new_session()), rate_hz)
        return in_background(name, ((0, block) for block in blocks), session.request_stop)

    notes = [str(each.message) for each in remarks if issubclass(each.category, UserWarning)]
    if settings.bits not in (None, bits):
        notes.append(f"the scope runs at {bits} bits, the next finer that it has to {settings.bits}")
    if abs(rate_hz / asked_hz - 1) > 0.05:
        notes.append(f"the scope runs at {format_rate(rate_hz)}, the nearest that it has to {format_rate(asked_hz)}")
    if rate_hz < _ALIASING_HZ:
        notes.append(f"at {format_rate(rate_hz)} the regulator's ripple aliases, unless it is filtered out first")
    instrument: dict[str, str | float] = {"kind": "picoscope", "model": model, "serial": serial, "driver": driver}
    instrument |= {"range_v": settings.range_v, "bits": bits, "input": settings.input}
    instrument |= {"amps_per_volt": settings.gain} if settings.gain else {}
    unit, channel, origin = "A" if settings.gain else "V", settings.channel, f"PicoScope {model} {serial}"
    trace = Trace(name, "picoscope", rate_hz, not_read, unit, channel, (channel,), origin=origin).noting(*notes)
    return LiveSource((trace,), (instrument,), acquire, close)


def _open_scope(name: str, sdk: Any, settings: _ScopeSettings) -> tuple[Any, int]:
    """Give a scope and its bits: the finest that it has, or the nearest that is no coarser than was asked for.

    Each driver is tried in turn, since the SDK's own search fails as a whole if one of them is not installed. So is
    each resolution, since a scope tells what it is only once it is open, and opens only at one that it has.
    """
    scopes = [scope for driver in _DRIVERS if (scope := _load_driver(sdk, driver)) is not None]
    if not scopes:
        mend = f"Install PicoSDK from picotech.com/downloads, with the driver for your scope: {', '.join(_DRIVERS)}"
        raise InputError(name, "Pico's driver is not installed", mend)
    resolutions = _BITS[::-1] if settings.bits is None else _BITS[_BITS.index(settings.bits) :]
    refusals = []
    for scope, bits in product(scopes, resolutions):
        try:
            scope.open_unit(settings.serial, sdk.constants.resolution_map[f"{bits}bit"])
        except sdk.PicoSDKException as error:
            refusals.append(f"{type(scope).__name__}: {error}")
            _close(scope)
        else:
            return scope, bits
    which = f"with the serial {settings.serial} " if settings.serial else ""
    mend = "Plug in a 3000E, 5000D, 5000E or 6000E, close other programs that use it, and check serial and bits"
    fine = f" at {settings.bits} bits or more" if settings.bits else ""
    raise InputError(name, f"no scope {which}opens{fine} ({'; '.join(dict.fromkeys(refusals))})", mend)


def _load_driver(sdk: Any, driver: str) -> Any:
    # When its library is missing, the SDK's half-made object fails again as it is collected, with a traceback.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        return getattr(sdk, driver)()
    except (OSError, sdk.PicoSDKException):
        return None
    finally:
        sys.unraisablehook = hook


def _close(scope: Any) -> None:
    scope.close_unit()
    # The SDK closes again when the object is collected, and by then the handle may be that of another opening.
    scope.handle.value = 0


def _conversion_table(full_scale: float, bits: int, full_count: int) -> Floats:
    """The value of every 16-bit code, with an infinity at each end of the range."""
    counts = np.arange(1 << 16, dtype=np.uint16).view(np.int16).astype(np.float64)
    values = np.where(np.abs(counts) >= full_count, np.copysign(np.inf, counts), counts / full_count * full_scale)
    # Half precision keeps apart every level of a 10-bit converter, in half the space.
    is_coarse = bits <= 10 and 1e-3 < full_scale < 6e4
    return values.astype(np.float16 if is_coarse else np.float32)


def _convert(counts: Any, values: Floats, is_overrange: bool) -> Floats:
    samples: Floats = values.take(counts.view(np.uint16))
    if is_overrange and not np.isinf(samples).any():
        # The input left the range between two samples. The nearest to it stands for the event.
        peak = int(np.abs(counts.astype(np.int32)).argmax())
        samples[peak] = np.copysign(np.inf, counts[peak])
    return samples


class _Arrival(NamedTuple):
    samples: Floats
    arrived_s: float
    lag_s: float


def timed_blocks(chunks: Iterable[tuple[Floats, float]], rate_hz: float) -> Iterator[Block]:
    """Give times and segments to chunks of samples, each paired with the clock's time at its arrival.

    Some drivers never report a loss, so the count is held against the clock. A chunk's lag is its arrival less the time
    of its last sample. Late chunks are held until the lag either falls back or settles at a higher level, which means a
    loss. The clock cannot say where among the chunks that were catching up the loss lies, so those make a short segment
    of their own, and no window spans it.
    """
    received = placed = segment = 0
    lost_s = 0.0
    usual_lag_s: float | None = None
    held: list[_Arrival] = []

    def place(some: list[_Arrival]) -> Iterator[Block]:
        nonlocal placed
        for each in some:
            yield Block(each.samples, placed / rate_hz + lost_s, segment)
            placed += len(each.samples)

    for samples, arrived_s in chunks:
        received += len(samples)
        lag_s = arrived_s - received / rate_hz
        usual_lag_s = lag_s if usual_lag_s is None else min(usual_lag_s + _DRIFT * len(samples) / rate_hz, lag_s)
        held.append(_Arrival(samples, arrived_s, lag_s))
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
