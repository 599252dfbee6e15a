"""Read what a file says of its time zone: in a stamp, in a column of its own, in a column's name or in its header.

A *zone* is an IANA name, or a fixed offset that is spelt as `UTC+05:30`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

# By hours east of UTC. CST, CDT, IST, AST and their like each stand for several zones in wide use.
_ZONE_NAMES = {
    -10: "HST", -9: "AKST", -8: "PST AKDT", -7: "MST PDT", -6: "MDT", -5: "EST", -4: "EDT", -3.5: "NST", -3: "BRT ART",
    -2.5: "NDT", 0: "Z UT UTC GMT WET", 1: "CET MET MEZ WEST BST WAT", 2: "CEST MEST MESZ EET SAST CAT",
    3: "EEST MSK EAT", 5: "PKT", 7: "WIB ICT", 8: "HKT SGT AWST WITA", 9: "JST KST WIT", 9.5: "ACST", 10: "AEST",
    10.5: "ACDT", 11: "AEDT", 12: "NZST", 13: "NZDT",
}  # fmt: skip
_EAST_S = {name: round(hours * 3600) for hours, names in _ZONE_NAMES.items() for name in names.split()}
# Among other words, those that could as well name a rack or a host count for nothing.
_WORDS = {*_EAST_S, "CST", "CDT", "IST", "AST", "ADT"} - {"Z", "WEST", "CAT", "ART", "MET", "WET", "EAT"}
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-]?)([01]?\d)(?::([0-5]\d)(?::00)?|(?<=[+-]\d\d)([0-5]\d))?")
_IN_TEXT = re.compile(r"(?i:utc|gmt)(?: ?[+-]\d[\d:]*)?|[+-]\d\d:\d\d|[A-Za-z][a-z]+|[A-Z]+")
_KEY = re.compile(r".*(timezone|zeitzone|(utc|gmt|zone)off(set)?|utcdiff).*|(local|log|host|time)?tz\w*")


def zone_said(name: str, cells: Sequence[str]) -> str:
    """Give the first word on the zone in a column, or in a header's entry of one cell. Empty if it is about none."""
    key = re.sub(r"[\W_]+", "", name.casefold())
    said = [each for each in cells if each.casefold() not in ("", "-", "n/a", "nan", "none", "null", "local")]
    # Under any other name, such as `zone` or `offset`, a cell has to be nothing but a zone.
    is_plain = key in ("", "zone", "offset") and all(zone_among(each) == each for each in said)
    if not said or not (is_plain or _KEY.fullmatch(key)):
        return ""
    # JavaScript counts the minutes of a "timezone offset" westwards, and other languages eastwards.
    is_unsure = re.fullmatch(r"[+-]?[1-9]\d[05]|[+-]?60", said[0]) and not re.search("utc|gmt", key)
    return f"{said[0]} minutes" if is_unsure else said[0]


def zone_among(text: str) -> str:
    """Find a zone among other words, as in `Time (UTC+1)` or `timestamp_cet`."""
    words = (each for each in _IN_TEXT.findall(text) if each.upper() in _WORDS or each[-1].isdigit())
    return _iana(text) or next(words, "")


def _iana(text: str) -> str:
    for word in re.findall(r"[A-Z][A-Za-z]+/[\w/+-]+", text):
        with suppress(LookupError, OSError, ValueError):
            return ZoneInfo(word).key
    return ""


def _seasons(zone: str | None) -> dict[str, int]:
    moments = [datetime(2025, month, 1, tzinfo=tzinfo_of(zone)) for month in (1, 7)] if zone else []
    return {str(each.tzname()): round((each.utcoffset() or timedelta()).total_seconds()) for each in moments}


@lru_cache(maxsize=256)
def east_s(said: str, zone: str | None = None) -> int | None:
    """Say how far ahead of UTC an offset or an abbreviation is. One that `zone` uses has that zone's meaning."""
    if match := _OFFSET.fullmatch(said := said.upper()):
        return int(f"{match[1]}1") * (int(match[2]) * 3600 + int(match[3] or match[4] or 0) * 60)
    if re.fullmatch(r"[+-]?\d{1,5}(\.\d+)?", said):  # hours, minutes or seconds, as its size shows
        seconds = float(said) * (3600 if abs(float(said)) <= 14 else 60 if abs(float(said)) <= 840 else 1)
        return round(seconds) if seconds % 900 == 0 and abs(seconds) <= 14 * 3600 else None
    return (_EAST_S | _seasons(zone)).get(said)


def settle_zone(said: str, given: str | None) -> str | None:
    """The zone that a file names for all its stamps, or else the user's, which also explains its own abbreviations."""
    east = east_s(said)
    if east != 0 and said.upper() in _seasons(given):
        return given
    if said.upper() in ("CET", "EET", "WET"):  # these also name whole zones, with their summer time
        return said.upper()
    return _iana(said) or (given if east is None else str(timezone(timedelta(seconds=east))))


def tzinfo_of(zone: str) -> tzinfo:
    return timezone(timedelta(seconds=east_s(zone) or 0)) if zone.startswith("UTC") else ZoneInfo(zone)
