"""Units as instruments and people write them: `mV`, `(Volt)`, `Time [us]`, `power_w`, `1 GSa/s`."""

import re
import unicodedata
from dataclasses import dataclass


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
_LONG_TIMES = {"min": 60.0, "mins": 60.0, "minute": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0}
_OTHERS = re.compile(r"%|°?[CF]|[KMG]i?B(/s)?|dB\w{0,2}|k?Wh|(?i:rpm)")
_BRACKETED = re.compile(r"(.*?)\s*[(\[]\s*([^()\[\]]{1,24}?)\s*[)\]]")
_SUFFIXED = re.compile(r"(?:(.*?)(\s+in\s+|\s*/\s*|[\s_.-]+)|(in )|(ch\d))([^\W\d_]+)", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"(.*(?i:time|stamp|elapsed|power|current|voltage))(m?[VAW]|[MUN][svaw]|S|Sec)")
_CURRENT = re.compile(r"curr|strom|courant|corrente|corriente|^i$", re.IGNORECASE)


def parse_unit(text: str) -> Unit | None:
    """Read a unit that stands alone. None if it is not one that powersig knows."""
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
    """Part a column's name into what it measures and the unit that it states."""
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
        if (is_explicit or not is_label) and match[5].lower() != "min":
            return stem, unit
    if len(name) > 1 and (unit := parse_unit(spelled)):
        return "", unit
    return name, None


def simplify(name: str) -> str:
    """Reduce a name to lower-case letters and digits, so that its spellings compare equal."""
    return re.sub(r"[\W_]+", "", name.casefold())
