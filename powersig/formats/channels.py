"""Tell from their names what a file's columns hold, and choose the one to read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.faults import excerpt, listing
from powersig.formats.units import Unit, simplify, split_name

_TIME = re.compile(
    r"(elapsed|rel|relative|unix|epoch|utc|local|wall|sample|date|host|abs|absolute)?"
    r"(time|times|timestamps?|stamp|elapsed|epoch)(utc|local|unix|epoch|iso|axis|elapsed)?"
    r"|t|ts|xaxis|xvalue|date|zeit|zeitstempel|uhrzeit|temps|heure|tiempo|tempo|tijd|tid|czas|aika|cas|čas|idő|zaman"
    r"|время|时间|時間|시간"
)
_COUNTER = re.compile(r"|x|n|no|nr|row|id|idx|index|seq|sequence|unnamed0|samples?(no|nr|num|number|index|idx|id)?")
_DEVICE = re.compile(
    r"(gpu|device|dev|card|entity)(id|idx|index|num|number)?|index|idx|minornumber"
    r"|(gpu)?(uuid|serial|busid)|pcibusid|channel|sensor"
)
_POWER = re.compile(r"power|pwr|watt|leistung|puissance|poten[czt]|vermogen")
_CURRENT = re.compile(r"current|strom|courant|corriente|corrente|stroom")
_SETTING = re.compile(r"limit|lim$|(?<![a-z])(max|min|cap|tdp)(?![a-z])|management|mode(?!l)|state|throttl|viol|reason")
_METRIC = re.compile(
    r"temp|tmptr|util|usage|memory|clock|clk|(?<![a-z])fan|pcie?|energy|totec|gract|smact|gputl|mcutl|^(sm|mem|fb)$"
)
_WAVEFORM = re.compile(r"value|signal|data|sample|trace|wave|ampl|volt|probe|^(ch|kanal|canal|voie|[a-z]\d?$)")


@dataclass(frozen=True)
class Channel:
    """A column or array that could be the recording. `is_blank` marks one that starts with no readings."""

    name: str
    unit: Unit = Unit()  # noqa: RUF009
    is_blank: bool = False


class _Rank(IntEnum):
    INSTANT_POWER = 0
    POWER = 1
    AVERAGE_POWER = 2
    CURRENT = 3
    WAVEFORM = 4
    UNKNOWN = 5
    UNRELATED = 6


def is_time(name: str) -> bool:
    """Say whether a name is that of a time axis."""
    stem, unit = split_name(name)
    return bool(_TIME.fullmatch(simplify(stem))) or (simplify(stem) in ("", "x") and bool(unit and unit.symbol == "s"))


def is_counter(name: str) -> bool:
    """Say whether a name could be that of a row number."""
    return bool(_COUNTER.fullmatch(simplify(name)))


def is_device(name: str) -> bool:
    """Say whether a name could be that of a column that tells which GPU a row is from."""
    return bool(_DEVICE.fullmatch(simplify(name)))


def unit_in_name(name: str) -> Unit | None:
    """Find the unit that a name states, or implies because NVIDIA's tools report it in watts."""
    implied = Unit("W") if re.search(r"powerdraw|^pwr$|dcgmfidevpowerusage", simplify(name)) else None
    return split_name(name)[1] or implied


def find_channel(channels: Sequence[Channel], wanted: str) -> int | None:
    """Find the channel that the user means: by its name, its name without the unit, or its last word."""
    spellings = (
        [channel.name == wanted for channel in channels],
        [simplify(channel.name) == simplify(wanted) for channel in channels],
        [simplify(split_name(channel.name)[0]) == simplify(wanted) for channel in channels],
        [_last_word(channel.name) == simplify(wanted) for channel in channels],
    )
    for matches in spellings:
        hits = [index for index, is_match in enumerate(matches) if is_match]
        best = [index for index in hits if _rank(channels[index]) == min(_rank(channels[hit]) for hit in hits)]
        if hits:
            return best[0] if len(best) == 1 else None
    return None


def choose_channel(
    path: Path, channels: Sequence[Channel], wanted: str | None, *, others: Sequence[str] = ()
) -> tuple[int, tuple[str, ...]]:
    """Choose the channel asked for, else power, else current, else the first. Returns its index and any warnings.

    `others` names the file's remaining columns, for a message.
    """
    names = listing(channel.name or "(unnamed)" for channel in channels)
    if wanted is not None:
        index = find_channel(channels, wanted)
        if index is None:
            raise InputError(path, f"has no single channel named {wanted!r}", f"Give --channel one of: {names}")
        return index, _averaging_warnings(channels[index])
    ranks = [_rank(channel) for channel in channels]
    if min(ranks) >= _Rank.UNKNOWN and _Rank.UNRELATED in ranks:
        mend = "Log power.draw.instant, or name a column with --channel"
        found = listing([*others, *(channel.name for channel in channels)])
        raise InputError(path, f"has no power or current column; its columns are: {found}", mend)
    # A blank column of power still beats a full column of something else: the answer is then "no readings".
    order = [
        (rank > _Rank.CURRENT, rank >= _Rank.UNKNOWN, channel.is_blank, rank)
        for rank, channel in zip(ranks, channels, strict=True)
    ]
    equals = [index for index, place in enumerate(order) if place == min(order)]
    warnings = _averaging_warnings(channels[equals[0]])
    if len(equals) > 1:
        rivals = listing(channels[index].name for index in equals)
        warnings += (f"has {len(equals)} channels ({rivals}); reading the first. Choose with --channel",)
    return equals[0], warnings


def _rank(channel: Channel) -> _Rank:
    name, symbol = channel.name.casefold().rpartition("/")[2], channel.unit.symbol
    is_power = symbol == "W" or (bool(_POWER.search(name)) and symbol not in ("%", "J", "s"))
    if is_power and (_SETTING.search(name) or "memory" in name):
        return _Rank.UNRELATED
    if is_power:
        if "inst" in name:
            return _Rank.INSTANT_POWER
        return _Rank.AVERAGE_POWER if re.search("average|avg", name) else _Rank.POWER
    if symbol not in ("V", "A") and (_METRIC.search(name) or re.fullmatch(r"%|°?[CF]|Hz|J|s|[KMG]i?B.*", symbol)):
        return _Rank.UNRELATED
    if symbol == "A" or _CURRENT.search(name):
        return _Rank.CURRENT
    return _Rank.WAVEFORM if symbol == "V" or _WAVEFORM.search(name) else _Rank.UNKNOWN


def _last_word(name: str) -> str:
    words = re.findall(r"[^\W\d_]+|\d+", split_name(name)[0].casefold())
    return words[-1] if words else ""


def _averaging_warnings(channel: Channel) -> tuple[str, ...]:
    if "powerdraw" not in simplify(channel.name) or "instant" in channel.name.casefold():
        return ()
    name = excerpt(channel.name)
    return (f"{name} is a 1 s average on GPUs after the A100, which hides fast changes; log power.draw.instant",)
