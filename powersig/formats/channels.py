"""Tell from their names what a file's columns hold, and choose the one to read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.faults import excerpt, listing
from powersig.formats.units import Unit, simplify, split_name
from powersig.trace import Note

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


def choose_channels(
    path: Path, channels: Sequence[Channel], wanted: str | None, *, others: Sequence[str] = ()
) -> tuple[list[int], tuple[str | Note, ...]]:
    """Choose the channel asked for, else all that tie for best, which are the file's devices.

    Power is best, then current, then any waveform. Returns indices in the order of the devices, and remarks for
    `Trace.noting`. `others` names the file's remaining columns, for a message.
    """
    if wanted is None:
        if min(ranks := [_rank(channel) for channel in channels]) >= _Rank.UNKNOWN and _Rank.UNRELATED in ranks:
            mend = "Log power.draw.instant, or name a column with --channel"
            found = listing([*others, *(channel.name for channel in channels)])
            raise InputError(path, f"has no power or current column; its columns are: {found}", mend)
        best = best_channels(channels)
        return best, averaging_warnings(channels[best[0]])
    index = find_channel(channels, wanted)
    if index is None:
        names = listing(channel.name or "(unnamed)" for channel in channels)
        raise InputError(path, f"has no single channel named {wanted!r}", f"Give --channel one of: {names}")
    names_of = device_names(channels)
    rivals = [names_of[other] for other in best_channels(channels) if other != index]
    # Another quantity of the same device, such as its averaged power, leaves no device out.
    is_alone = len(best_channels(channels)) == 1
    return [index], (*averaging_warnings(channels[index]), *(() if is_alone else left_out(rivals)))


def choose_channel(
    path: Path, channels: Sequence[Channel], wanted: str | None, *, others: Sequence[str] = ()
) -> tuple[int, tuple[str | Note, ...]]:
    """Choose as `choose_channels` does, but only the first device. A note names the rest."""
    (first, *rest), remarks = choose_channels(path, channels, wanted, others=others)
    return first, (*remarks, *left_out([device_names(channels)[index] for index in rest]))


def best_channels(channels: Sequence[Channel]) -> list[int]:
    """Find the channels that tie for best, in the order of their devices."""
    ranks = [_rank(channel) for channel in channels]
    # A blank column of power still beats a full column of something else: the answer is then "no readings".
    order = [
        (rank > _Rank.CURRENT, rank >= _Rank.UNKNOWN, channel.is_blank, rank)
        for rank, channel in zip(ranks, channels, strict=True)
    ]
    return [index for index, place in enumerate(order) if place == min(order)]


def device_names(channels: Sequence[Channel]) -> list[str]:
    """Give `Trace.device` for each channel: the GPU in its name, else its name if it has rivals, else nothing."""
    best = best_channels(channels)
    return [channel.name if len(best) > 1 else "" for channel in channels]


def left_out(devices: Sequence[str]) -> tuple[Note, ...]:
    """Note the devices of a source that were not opened, if there are any."""
    detail = f"also holds {listing(devices)}, not read here. Choose with --channel"
    return (Note("left-out", detail, devices=tuple(devices)),) if devices else ()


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


def averaging_warnings(channel: Channel) -> tuple[str, ...]:
    if "powerdraw" not in simplify(channel.name) or "instant" in channel.name.casefold():
        return ()
    name = excerpt(channel.name)
    return (f"{name} is a 1 s average on GPUs after the A100, which hides fast changes; log power.draw.instant",)
