"""What a file states about its samples, such as their unit and rate, and how that is settled with the user's word."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.zones import settle_zone, tzinfo_of, zone_said
from powersig.trace import RATES_HZ, Block, Note, ReadOptions, Trace, format_rate, infer_sensor

# A bare "frequency" is as likely to be that of the signal.
_RATE = re.compile(r"(sampl(e|ing))?rate|sampl(e|ing)freq(uency)?|fs|sr|srate|sfreq|abtastrate")
_INTERVAL = re.compile(
    r"(sampl(e|ing)|time|[xt]|wf)?(interval|increment)|[xt]inc|dt|delta[xt]|sampl(e|ing)period|timestep|horizinterval"
)
_COUNT = re.compile(r"recordlength|(num|number|numberof)?(points|samples)|length")
_UNIT = re.compile(r"(vertical|y|yaxis)?units?(string|label)?")
_TIME_UNIT = re.compile(r"(horizontal|x|xaxis|time)units?")
_START = re.compile(r"(recording|acquisition)?(start(ed)?(at)?)?(date)?(time)?(?<=.)")
_QUANTITY = re.compile(r"(?:\w+:)?\s*\+?((?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)\s*([^\d\s:]*)(?:\s+\w+:.*)?")
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:([,.' ])\d{3}(?:\1\d{3})+|[ ']\d{3}|,000(?= ?(?:Hz|Sa?/s|$)))(?!\d)")


@dataclass(frozen=True)
class Unit:
    """A unit without its prefix, and the factor that the prefix stood for."""

    symbol: str = ""
    scale: float = 1.0


_PREFIXES = {
    **{"": 1.0, "p": 1e-12, "n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "k": 1e3, "g": 1e9},
    **{"pico": 1e-12, "nano": 1e-9, "micro": 1e-6, "milli": 1e-3, "kilo": 1e3},
    **{"\u043d": 1e-9, "\u043c\u043a": 1e-6, "\u043c": 1e-3, "毫": 1e-3, "微": 1e-6},  # Russian and Chinese
}
_SPELLINGS = {
    "Hz": r"hz|s(?:a|amples?)?/s(?:ec)?|sps",
    "s": r"s|\u0441|秒|secs?|seconds?|secondes?|sekunden?|segundos?|secondi",
    "V": r"v|\u0432|volts?|vdc",
    "A": r"a|amps?|amp[eè]res?",
    "W": r"w|\u0432\u0442|watts?",
    "J": r"j|joules?",
}
_SI = re.compile(f"({'|'.join(_PREFIXES)})(?:{'|'.join(f'({words})' for words in _SPELLINGS.values())})")
_LONG_TIMES = {
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("day", "days"), 86_400.0),
}
_ELAPSED = re.compile(r"time|elapsed|zeit|^t$", re.IGNORECASE)
_OTHERS = re.compile(r"%|°?[CF]|[KMG]i?B(/s)?|dB\w{0,2}|k?Wh|(?i:rpm)")
_BRACKETED = re.compile(r"(.*?)\s*[(\[]\s*([^()\[\]]{1,24}?)\s*[)\]]")
_SUFFIXED = re.compile(r"(?:(.*?)(\s+in\s+|\s*/\s*|[\s_.-]+)|(in )|(ch\d))([^\W\d_]+)", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"(.*(?i:time|stamp|elapsed|power|current|voltage))(m?[VAW]|[MUN][svaw]|S|Sec|Min\w*|Hours?)")
_CURRENT = re.compile(r"curr|strom|courant|corrente|corriente|^i$", re.IGNORECASE)


def parse_unit(text: str) -> Unit | None:
    """Read a unit that stands alone, such as `mV`, `(Volt)` or `GSa/s`. None if it is not one that powersig knows."""
    text = text.strip().strip("()[]").strip()
    if match := _SI.fullmatch(text.lower()):
        symbol = list(_SPELLINGS)[(match.lastindex or 0) - 2]
        # Megaseconds and megavolts do not occur, so there a capital M only means that the text is in capitals.
        is_mega = match[1] == "m" and (symbol == "Hz" or (text[0] == "M" and symbol == "W"))
        return Unit(symbol, 1e6 if is_mega else _PREFIXES[match[1]])
    if text.lower() in _LONG_TIMES:
        return Unit("s", _LONG_TIMES[text.lower()])
    return Unit(text) if _OTHERS.fullmatch(text) else None


def stated_unit(text: str) -> Unit:
    """Read text that is known to be a unit, keeping the file's own word for an unknown one."""
    return parse_unit(text) or Unit(text.strip().strip("()[]").strip()[:40])


def split_name(name: str) -> tuple[str, Unit | None]:
    """Part a column's name into what it measures and the unit that it states: `Time [us]`, `power_w`."""
    name = unicodedata.normalize("NFKC", name.strip()[:200])
    # In a name written in capitals, MW is far more likely to be milliwatts.
    spelled = name.replace("MW", "mW") if name.isupper() else name
    if match := _CAMEL_CASE.fullmatch(spelled):
        spelled = f"{match[1]}_{match[2].lower()}"
    if match := _BRACKETED.fullmatch(spelled):
        unit = parse_unit(match[2])
        return (match[1], unit) if unit else (name, None)
    if (match := _SUFFIXED.fullmatch(spelled)) and (unit := parse_unit(match[5])):
        stem = match[1] or match[4] or ""
        is_explicit = bool(match[3]) or (match[2] or "").strip() in ("in", "/")
        # Single letters also name things: Channel A, phase_c.
        is_label = match[5].upper() in ("A", "C", "F", "H", "J") and not (unit.symbol == "A" and _CURRENT.search(stem))
        is_long_time = match[5].lower() in _LONG_TIMES and _ELAPSED.search(stem)
        if is_long_time or ((is_explicit or not is_label) and match[5].lower() != "min"):
            return stem, unit
    if len(name) > 1 and (unit := parse_unit(spelled)):
        return "", unit
    return name, None


def simplify(name: str) -> str:
    """Reduce a name to lower-case letters and digits, so that its spellings compare equal."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Facts:
    """What a header states. None where it is silent."""

    rate_hz: float | None = None
    samples: int | None = None
    unit: Unit | None = None
    time_unit: Unit | None = None
    started: str = ""
    zone: str = ""


def gather_facts(pairs: Iterable[tuple[str, str]]) -> Facts:
    """Pick out the facts among a header's keys and values. The first statement of each counts."""
    rate_hz = samples = unit = time_unit = None
    dates, zone = dict[str, str](), ""
    for name, value in pairs:
        stem, name_unit = split_name(name)
        key, zone = simplify(stem), zone or zone_said(name or "?", [value.strip()])
        if _RATE.fullmatch(key):
            rate_hz = rate_hz or _quantity(value, "Hz", name_unit)
        elif _INTERVAL.fullmatch(key) and (interval_s := _quantity(value, "s", name_unit)):
            rate_hz = rate_hz or 1 / interval_s
        elif _COUNT.fullmatch(key) and (count := _quantity(value, "", None)):
            samples = samples or round(count)
        elif _UNIT.fullmatch(key) and value.strip():
            unit = unit or stated_unit(value.split()[0].rpartition(":")[2])
        elif _TIME_UNIT.fullmatch(key):
            time_unit = time_unit or parse_unit(value)
        elif _START.fullmatch(key) and re.search(r"\d[-/.:]\w", value):
            dates.setdefault("time" if ":" in value else "date", value)
    return Facts(rate_hz, samples, unit, time_unit, " ".join(dates[part] for part in sorted(dates)), zone)


def is_fact(name: str) -> bool:
    """Say whether a name is that of a fact about the samples, such as `Sample Interval`."""
    key = simplify(split_name(name)[0])
    return any(pattern.fullmatch(key) for pattern in (_RATE, _INTERVAL, _UNIT, _TIME_UNIT)) or key == "recordlength"


def settle_rate(
    path: Path, *, found_hz: float | None, given_hz: float | None, tolerance: float = 0.01
) -> tuple[float, tuple[str, ...]]:
    """Choose between the file's rate and the user's, with any warning. They must agree, and one must exist."""
    if found_hz is None:
        if given_hz is None:
            raise InputError(path, "states no sample rate and has no usable time stamps", "Give it with --rate HZ")
        return given_hz, ()
    if not RATES_HZ[0] <= found_hz <= RATES_HZ[1]:  # the header is damaged
        raise InputError(path, f"gives an impossible sample rate, {found_hz:g} S/s", "Check its header and its times")
    if given_hz is None or math.isclose(given_hz, found_hz, rel_tol=1e-3):
        return found_hz, ()
    both = f"--rate says {format_rate(given_hz)} but the file says {format_rate(found_hz)}"
    if not math.isclose(given_hz, found_hz, rel_tol=tolerance):
        raise InputError(path, both, "Leave out --rate, or correct the file's rate or time unit")
    return found_hz, (f"{both}; the file's rate is used",)


def with_options(trace: Trace, options: ReadOptions) -> Trace:
    """Apply what the user said of the sensor, its calibration and coupling, the time zone and the stretch to read."""
    if (options.scale, options.offset) != (None, None):
        read, sensor = trace.read, options.sensor or infer_sensor(trace.rate_hz, "W")
        trace = replace(trace, read=lambda start_s: (calibrated(block, options) for block in read(start_s)))
        trace = replace(trace, sensor=sensor, unit="W" if sensor == "meter" else "A")
    if trace.started and not (local := datetime.fromisoformat(trace.started)).tzinfo:
        if zone := settle_zone(trace.zone_said, options.timezone):
            trace = replace(trace, started=local.replace(tzinfo=tzinfo_of(zone)).isoformat())
        elif trace.zone_said and all(note.kind != "unknown-zone" for note in trace.notes):
            detail = f"the file gives its zone as {trace.zone_said[:60]}, which names no one zone; give --timezone"
            trace = trace.noting(Note("unknown-zone", detail))
    if options.rate_hz and 0.6 < options.rate_hz / trace.rate_hz < 1.6:  # missed polls bring a log's rate down
        trace = replace(trace, rate_doubt=None)
    return replace(
        trace,
        sensor=options.sensor or trace.sensor,
        coupling=trace.coupling if options.coupling == "auto" else options.coupling,
        start_s=options.start_s or 0.0,
        end_s=trace.end_s if options.end_s is None else options.end_s,
    )


def calibrated(block: Block, options: ReadOptions) -> Block:
    """Apply the user's scale and offset, if there are any."""
    if (options.scale, options.offset) == (None, None):
        return block
    return replace(block, samples=block.samples.astype("f8") * (options.scale or 1) + (options.offset or 0))


def count_warnings(*, stated: int | None, found: int) -> tuple[Note, ...]:
    """Note that a file holds fewer samples than its header says."""
    if stated is None or found >= stated:
        return ()
    return (Note("cut-short", f"the header says {stated:,} samples but the file holds {found:,}; it may be cut short"),)


def _quantity(text: str, symbol: str, default: Unit | None) -> float | None:
    """Read a positive amount such as `3 MHz`, `2e-07` or `CH1:1.0E-9`."""
    match = _QUANTITY.fullmatch(_GROUPED.sub(lambda digits: re.sub(r"\D", "", digits[0]), text.strip()[:200]))
    if not match:
        return None
    unit = (parse_unit(match[2]) or parse_unit(match[2] + symbol)) if match[2] else default or Unit(symbol)
    if unit is None or unit.symbol != symbol:
        return None
    amount = float(match[1].replace(",", ".")) * unit.scale
    return amount if 0 < amount < math.inf else None
