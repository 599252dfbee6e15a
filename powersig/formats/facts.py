"""What a file says about its samples, under the names that instruments and people give those facts."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.units import Unit, parse_unit, simplify, split_name, stated_unit
from powersig.trace import Note, format_rate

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

# No instrument is slower or faster, so a rate outside this range comes from a damaged header.
_RATES_HZ = (1e-6, 1e13)


@dataclass(frozen=True)
class Facts:
    """What a header states. None where it is silent."""

    rate_hz: float | None = None
    samples: int | None = None
    unit: Unit | None = None
    time_unit: Unit | None = None
    started: str = ""


def gather_facts(pairs: Iterable[tuple[str, str]]) -> Facts:
    """Pick out the facts among a header's keys and values. The first statement of each counts."""
    rate_hz = samples = unit = time_unit = None
    dates: dict[str, str] = {}
    for name, value in pairs:
        stem, name_unit = split_name(name)
        key = simplify(stem)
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
    return Facts(rate_hz, samples, unit, time_unit, " ".join(dates[part] for part in sorted(dates)))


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
    if not _RATES_HZ[0] <= found_hz <= _RATES_HZ[1]:
        raise InputError(path, f"gives an impossible sample rate, {found_hz:g} S/s", "Check its header and its times")
    if given_hz is None or math.isclose(given_hz, found_hz, rel_tol=1e-3):
        return found_hz, ()
    both = f"--rate says {format_rate(given_hz)} but the file says {format_rate(found_hz)}"
    if not math.isclose(given_hz, found_hz, rel_tol=tolerance):
        raise InputError(path, both, "Leave out --rate, or correct the file's rate or time unit")
    return found_hz, (f"{both}; the file's rate is used",)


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
