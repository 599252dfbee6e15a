"""Tell what a file's columns hold, choose those to read, and tell readings of power from a logger's blank codes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.facts import Unit, simplify, split_name
from powersig.formats.files import MAX_LANES, excerpt, listing
from powersig.trace import Floats, Identity, Note, ReadOptions, infer_sensor, name_devices

_TIME = re.compile(
    r"(elapsed|rel|relative|unix|epoch|utc|local|wall|sample|date|host|abs|absolute)?"
    r"(time|times|timestamps?|stamp|elapsed|epoch|runtime)(utc|local|unix|epoch|iso|axis|elapsed|process|wall)?"
    r"|t|ts|xaxis|xvalue|date|zeit|zeitstempel|uhrzeit|temps|heure|tiempo|tempo|tijd|tid|czas|aika|cas|čas|idő|zaman"
    r"|время|时间|時間|시간"
)
_COUNTER = re.compile(
    r"|x|n|no|nr|row|id|idx|index|seq|sequence|step|unnamed0|samples?(no|nr|num|number|index|idx|id)?"
)
_POWER = re.compile(r"power|pwr|watt|leistung|puissance|poten[czt]|vermogen")
_CURRENT = re.compile(r"current|strom|courant|corriente|corrente|stroom")
_SETTING = re.compile(
    r"limit|lim$|(?<![a-z])(max|min|cap|tdp)(?![a-z])|(pwr|power)(cap|max|min)|management|mode(?!l)|state|throttl|viol|reason|percent|pct|factor"
    r"|capacity|budget|allocated|requested|available|threshold|setpoint|headroom|(?<![a-z])rat(ed|ing)|(max|min)(imum|consumed)"
)
# A superchip's module holds its CPU and memory too.
_MODULE = re.compile(r"module|superchip|grace")
_TOTAL = re.compile(r"total|(?<![a-z])(sum|tot|all)(?![a-z])", re.IGNORECASE)
# The words that say what was measured. What is left of a name without them says whose it is.
_QUANTITY = re.compile(
    r"power|pwr|watts?|draw|usage|consum(ed|ption)|average|avg|current|instant|input|socket|package|pkg|graphics|gfx"
    r"|board|asic|chip|core|soc|edge|ppt|t[bg]p|gpu|amd|rocm|smi|hwmon|nvml|dcgm"
)
_RAW = re.compile(r"(?<![a-z])(adc|counts?|lsbs?|codes?|hall|analog)(?![a-z])|adc|rawcount")
_GPU = re.compile(r"(?<![a-z])(?:gpu|card|nvidia|cuda)[\s_.:=#\[-]*(\d{1,3})(?=pow|pwr|[^\da-z]|$)", re.IGNORECASE)
# Prometheus writes NAME{key="value"}, and Grafana may leave out the name or the quotes.
_LABEL = re.compile(r'(\w+)[=:]\s*"?([^",}]*)')
HOST_WORDS = ("hostname", "host", "nodename", "node", "server", "machine", "worker", "ip", "address", "instance")
# The simplified names of the columns and labels that say whose a row is, by their role.
KEY_NAMES = {
    "host": re.compile(
        r"(k8s|kubernetes|slurm|compute|exported|gpu(?!instance))?(host|node|server|machine|worker|instance|computer|vm)"
        r"(name|id|ip|no|num|number|idx|index|rank)?|(ip)?addr(ess)?|ip|fqdn|system(name|id)"
    ),
    "site": re.compile(r"(site|rack|chassis|cabinet|cluster|datacent(er|re)|region|location)(name|id|no|num|number)?"),
    "rail": re.compile(r"(power)?rail(name|id)?"),
    "slice": re.compile(r"gpuiid|gpuinstance(id)?|mig(id|index|device|instance)?"),
    "series": re.compile(r"series(name)?|metric(name)?|labels|legend"),
    "uuid": re.compile(
        r"(gpu|device|board|card|asic|product)?"
        r"([ug]uid|uniqueid|serial(no|nr|num|number|id)?|sn|(pcie?)?(bus(id)?|bdf)|pcie?addr(ess)?)"
    ),
    "gpu": re.compile(
        r"(gpu|device|dev|card|entity|accelerator)(id|idx|index|num|number|no|nr)?|index|idx|minornumber|(local)?rank"
        r"|channel|sensor"
    ),
}
# Any other name is a host's by its words. The vague ones count only at its end.
_HOST = re.compile(r"(?<!\bg)host|(?<!\b[ai])node(?!s)|\b(server|machine|computer|fqdn)")
_VAGUE_HOST = re.compile(r"\b(source|src|origin|system|agent|blade|vm|worker|instance|ip|addr(ess)?)( ?(name|id))?$")
# What a host runs, or how it fares, changes under one GPU. The node of a job is a host all the same.
_NO_HOST = re.compile(
    r"\b(pod|job|pid|proc(ess)?|container|task|run|user)(id|name)?\b(?!.*(node|host))|^(n|num|number)\b|\b(numa|mig|per"
    r"|phase|p?state|status|health|event|message|msg|errors?|mode|model|type|kind|version|count|load|cpu|mem|ram|bus"
    r"|time|uptime|thread|step|port|power|watts?|energy|temp|temperature|util|usage|memory|clocks?|throttle)\b"
)
# The supplies of one board, and the parts of a server that are no GPU.
_RAIL = re.compile(
    r"rail|\b(\d+ (v|pin)|vdd\w*|vcc\w*|\w*vdd|\w*hpwr|pcie?|peg|pex|slot(?! \d)|aux|eps|atx|ext|cable|connector|riser"
    r"|core|soc|mem|hbm|[dsv]?ram|cpu|fans?|psu)\b"
)
HARDWARE_ID = re.compile(r"GPU-[\da-f-]{8,}|[\da-f]{4,8}:[\da-f]{2}:[\da-f]{2}\.\d", re.IGNORECASE)
# As nvidia-smi, DCGM, Kubernetes and AMD's tools spell a model.
_GPU_MODEL = re.compile(
    r"\b(?:(?:NVIDIA|Tesla|AMD|Instinct|Radeon)(?:[ _-](?:GeForce|Instinct|Radeon|[RG]TX|RX|PRO))*[ _-]"
    r"(?:[A-Z]{1,3}\d|(?<=[XO].)\d)|[AH]\d00-(?:SXM|PCI))(?:\w|[ -](?=[A-Z]|\d+GB)){0,40}"
)
_INDEX_LABELS = ("gpu", "gpuid", "gpuindex", "gpuidx", "minornumber", "card", "deviceindex", "index")
_SCRAPED_FROM = ("cluster", "job", "instance")
_METRIC = re.compile(
    r"temp|tmptr|util|usage|memory|clock|clk|(?<![a-z])fan|pcie?|energy|_active|occupancy|totec|gract|smact|gputl|mcutl|^(sm|mem|fb)$"
)
_WAVEFORM = re.compile(r"value|signal|data|sample|trace|wave|ampl|volt|probe|adc|hall|^(ch|kanal|canal|voie|[a-z]\d?$)")

GPU_NUMBERS = set(range(MAX_LANES))
IMPOSSIBLE = "no possible power, so counted as invalid"
# DCGM's least blank value is 2**31 - 16, in milliwatts or watts. No rack draws a tenth of that.
_MOST_MILLIWATTS = 2e9
# No server draws this, and 65,535 is the least of the codes. A rack gets there, but in no single leap this large.
# With no unit the numbers may be one GPU's milliwatts, which leap further.
_SERVER_W, _MOST_LEAP, _MOST_BARE_LEAP = 50_000, 20, 100
# No GPU draws more, and a converter of 12 bits rests at 2,048.
_GPU_W = 1500


@dataclass(frozen=True)
class Channel:
    """A column or array that could be the recording. `is_blank` marks one that starts with no readings.

    `place` says whose it is, where its name does not. `is_sum` marks one whose readings add up those beside it.
    """

    name: str
    unit: Unit = Unit()  # noqa: RUF009
    is_blank: bool = False
    place: Identity | None = None
    is_sum: bool = False

    @cached_property
    def owner(self) -> Identity:
        return self.place or locate(self.name)

    @property
    def order(self) -> tuple[str, float]:
        """Sorts by host, node2 before node10, and then by the GPU's index."""
        host, index = self.owner.host, self.owner.gpu.removeprefix("GPU ")
        return re.sub(r"\d+", lambda digits: digits[0].zfill(9), host), int(index) if index.isdecimal() else math.inf


class _Rank(IntEnum):
    INSTANT_POWER = 0
    POWER = 1
    AVERAGE_POWER = 2
    MODULE_POWER = 3
    CURRENT = 4
    WAVEFORM = 5
    UNKNOWN = 6
    UNRELATED = 7


def is_time(name: str) -> bool:
    stem, unit = split_name(name if "{" in name else _GPU.sub("", name))
    return bool(_TIME.fullmatch(simplify(stem))) or (simplify(stem) in ("", "x") and bool(unit and unit.symbol == "s"))


def implies_seconds(name: str) -> bool:
    """Recognise the times of Weights & Biases, which state no unit and are always in seconds."""
    return name == "_runtime" or name.startswith("Relative Time (")


def is_counter(name: str) -> bool:
    """Say whether a name could be that of a row number."""
    return bool(_COUNTER.fullmatch(simplify(name)))


def words_in(name: str) -> list[str]:
    """Split a name into its words and numbers, however they are joined."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=1024)
def key_role(name: str, *, is_text: bool = True) -> str:
    """Give the role in `KEY_NAMES` of a column or label, if it has one. Numbers may be readings, as `system` is."""
    if role := next((role for role, names in KEY_NAMES.items() if names.fullmatch(simplify(name))), ""):
        return role
    phrase = " ".join(words := words_in(name))
    if _NO_HOST.search(phrase) or not (is_text or re.search(r"(host|node|server|machine|rack|site|\bid)$", phrase)):
        return ""
    if _HOST.search(phrase) or _VAGUE_HOST.search(phrase):
        return "host"
    return "site" * any(map(KEY_NAMES["site"].fullmatch, words))


def is_vague_host(name: str) -> bool:
    """Say whether a host's column could as well be one of processes or sensors."""
    return "worker" in name or not (KEY_NAMES["host"].fullmatch(simplify(name)) or _HOST.search(name.casefold()))


def hardware_id(cell: str) -> str:
    """Give a UUID, bus or serial number, or nothing for what a board that has none reports."""
    return "" if re.fullmatch(r"[0x]*|n/?a|none|null|unknown|\[.*]", cell, re.IGNORECASE) else cell


def rail_owner(device: str) -> Identity | None:
    """Say whose rail a device is, as far as its name tells. None if it is no rail."""
    phrase = " ".join(words_in(device))
    if not _RAIL.search(phrase) or re.search(r"(^| )GPU \d+( \(.*\))?$", device):
        return None
    host = re.search(r"^.+(?= GPU \d)|(node|host|server)[\W_]?\d+", device)
    return Identity(host[0] if host else "", locate(device).gpu)


def is_device(name: str) -> bool:
    """Say whether a name could be that of a column that tells which GPU a row is from."""
    return any(KEY_NAMES[role].fullmatch(simplify(name)) for role in ("gpu", "uuid", "rail"))


def unit_in_name(name: str) -> Unit | None:
    """Find the unit that a name states, or implies because NVIDIA's tools report it in watts."""
    name = without_labels(name)
    implied = Unit("W") if re.search(r"powerdraw|^pwr$|dcgmfidevpowerusage|powerwatts", simplify(name)) else None
    return split_name(name)[1] or implied


def is_power(channel: Channel) -> bool:
    return _rank(channel) < _Rank.CURRENT


def without_labels(name: str) -> str:
    """Reduce the name of a Prometheus series to that of its metric, keeping any other name whole."""
    stem, brace, labels = name.partition("{")
    return stem.strip() or dict(_LABEL.findall(labels)).get("__name__", "") if brace and _LABEL.search(labels) else name


def locate(name: str) -> Identity:
    """Find the host, the GPU, as `GPU 3`, and its UUID in a name. Each is empty if the name does not tell."""
    pairs = [(key, value.strip()) for key, value in _LABEL.findall(name.partition("{")[2])]
    labels = {simplify(key): value for key, value in pairs}
    indices = _GPU.findall(f"{labels.get('device', '')} {name.partition('{')[0]}")
    uuids = (value for key, value in sorted(pairs, key=lambda pair: -id_merit(pair[0])) if key_role(key) == "uuid")
    named = (value for key, value in sorted(pairs, key=lambda pair: is_vague_host(pair[0])) if key_role(key) == "host")
    sites = (value for key, value in sorted(pairs) if key_role(key) == "site" and key not in _SCRAPED_FROM)
    host = " ".join([*sites, next(filter(None, (*map(labels.get, HOST_WORDS), *named)), "")]).strip()
    uuid = next(filter(hardware_id, uuids), "")
    gpu = next(filter(None, (*map(labels.get, _INDEX_LABELS), *indices[-1:])), uuid)
    return Identity(host, gpu_label(gpu), uuid)


def gpu_models(texts: Iterable[str]) -> tuple[str, ...]:
    """Find the models of GPU that some lines or cells name."""
    return tuple(dict.fromkeys(_GPU_MODEL.findall("\n".join(texts))))


def id_merit(name: str) -> int:
    """A UUID is one GPU's, a serial number may be that of a board of two, and a bus stays when its GPU is swapped."""
    return 2 if "uuid" in name.casefold() else 0 if re.search("bus|bdf|addr", name.casefold()) else 1


def scraped_from(name: str) -> str:
    """Find the place that a series with no UUID was scraped from. It tells apart GPUs of one host name and index."""
    labels = {key.casefold(): value for key, value in _LABEL.findall(name)}
    return "" if "uuid" in labels else " ".join(labels[key] for key in _SCRAPED_FROM if key in labels)


def gpu_label(name: str) -> str:
    """Spell `3`, `gpu3`, `GPU[3]` and `card3` as `GPU 3`, and leave any other name as it is."""
    match = re.fullmatch(
        r"(?:gpu|card|nvidia|cuda)?[\s_:=#\[-]*([0-9]{1,4})(?:[.,]0+)?[]:]*", name.strip(), re.IGNORECASE
    )
    return f"GPU {int(match[1])}" if match else name.strip()


def find_channel(channels: Sequence[Channel], wanted: str) -> int | None:
    """Find the channel that the user means: by its name, its name without the unit, or its last word."""
    words = [re.findall(r"[^\W\d_]+|\d+", split_name(channel.name)[0].casefold()) for channel in channels]
    spellings = (
        [channel.name == wanted for channel in channels],
        [simplify(channel.name) == simplify(wanted) for channel in channels],
        [simplify(split_name(channel.name)[0]) == simplify(wanted) for channel in channels],
        [simplify(name) == simplify(gpu_label(wanted)) for name in device_names(channels)],
        ["".join(each[-1:]) == simplify(wanted) for each in words],
    )
    matches = next(filter(any, spellings), [])
    ranks = {index: _rank(channels[index]) for index, is_match in enumerate(matches) if is_match}
    best = [index for index, rank in ranks.items() if rank == min(ranks.values())]
    return best[0] if len(best) == 1 else None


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
    devices = device_names(channels)
    return [index], (*averaging_warnings(channels[index]), *left_out([devices[n] for n in rivals(channels, index)]))


def best_channels(channels: Sequence[Channel]) -> list[int]:
    """Find the channels that tie for best, each GPU's among its own, in the order of their devices."""
    tier, owned = min(map(_tier, channels)), defaultdict(list)
    for index, channel in enumerate(channels):
        if _tier(channel) == tier:
            owned[channel.owner.hardware].append(index)
    best = []
    for own in owned.values():
        leader = min((channels[n] for n in own), key=lambda each: (each.is_blank, _rank(each)))
        tied = [n for n in own if _rank(channels[n]) == _rank(leader)]
        # Power that starts blank may be that of a device which joins later.
        tied = [n for n in tied if is_power(channels[n]) or channels[n].is_blank == leader.is_blank]
        best += _one_quantity({n: channels[n] for n in tied}) if is_power(leader) else tied
    return sorted(sorted(best), key=lambda index: channels[index].order)


def _one_quantity(tied: dict[int, Channel]) -> list[int]:
    """Of one owner's powers, keep the total of its rails, and of several metrics of one thing the first."""
    totals = {n: each for n, each in tied.items() if each.is_sum or is_total(without_labels(each.name))}
    firsts, kept = dict[str, str](), []
    for index, channel in sorted((totals or tied).items(), key=lambda item: item[1].is_blank):
        metric = simplify(split_name(without_labels(channel.name))[0])
        is_labelled = bool(channel.owner.gpu) and not _GPU.search(without_labels(channel.name))
        if firsts.setdefault("" if is_labelled else _QUANTITY.sub("", metric), metric) == metric:
            kept.append(index)
    return kept


def is_total(name: str) -> bool:
    return bool(_TOTAL.search(name))


def rivals(channels: Sequence[Channel], index: int) -> list[int]:
    """Find the other devices' channels. Another quantity of the same device, such as its averaged power, is none."""
    best, names = best_channels(channels), device_names(channels)
    return [other for other in best if names[other] and names[other] != names[index]]


def device_names(channels: Sequence[Channel]) -> list[str]:
    """Give `Trace.device` for each channel: its host if there are several, and its GPU.

    Where those do not tell the best channels apart, their own names do.
    """
    best = [channels[index] for index in sorted(best_channels(channels))]
    known = name_devices([channel.owner for channel in best])
    known = name_devices([channel.owner for channel in (*best, *channels)]) | known
    owners, spellings = Counter(known[channel.owner] for channel in best), Counter(channel.name for channel in best)
    has_hosts, names = len({channel.owner.host for channel in best}) > 1, []
    for number, channel in enumerate(channels, 1):
        name = known[channel.owner]
        if owners[name] > 1 or (len(best) > 1 and not name):
            name = channel.name if spellings[channel.name] < 2 else f"{channel.name} ({number})"
            name = f"{channel.owner.host} {name}".strip() if has_hosts else name
        names.append(name)
    return names


def left_out(devices: Sequence[str], *, opened: int = 1) -> tuple[Note, ...]:
    """Note the devices of a source that were not opened, if there are any."""
    kind = "GPUs" if all("GPU" in device for device in devices) else "channels"
    detail = f"holds {len(devices) + opened} {kind}; not read: {listing(devices)}. Choose with --channel"
    return (Note("left-out", detail, devices=tuple(devices)),) if devices else ()


@lru_cache(maxsize=8192)
def _tier(channel: Channel) -> tuple[bool, bool, bool, int]:
    """Put power and current first, even if blank, and of those a numbered GPU's, any GPU's, and last another part's."""
    rank, name = _rank(channel), without_labels(channel.name).casefold()
    is_gpu, is_other = re.search(r"gpu|graphics|dcgm|power.draw", name), re.search(r"cpu|(?<![a-z])d?ram", name)
    part = 3 if rank == _Rank.MODULE_POWER else 1 if is_gpu else 3 if is_other else 2
    return rank > _Rank.CURRENT, rank >= _Rank.UNKNOWN, rank == _Rank.UNRELATED, 0 if channel.owner.gpu else part


@lru_cache(maxsize=8192)
def _rank(channel: Channel) -> _Rank:
    # W&B puts the writer's label after the name, as in `gpu.0.temp/l:node1`.
    name = without_labels(channel.name).casefold().partition("/l:")[0].rpartition("/")[2]
    symbol = channel.unit.symbol
    if symbol == "W" or (_POWER.search(name) and symbol not in ("%", "J", "s")):
        if _SETTING.search(name) or "memory" in name:
            return _Rank.UNRELATED
        if _MODULE.search(without_labels(channel.name).casefold().partition("/l:")[0]):
            return _Rank.MODULE_POWER
        if "inst" in name:
            return _Rank.INSTANT_POWER
        return _Rank.AVERAGE_POWER if re.search("average|avg", name) else _Rank.POWER
    if symbol not in ("V", "A") and (_METRIC.search(name) or re.fullmatch(r"%|°?[CF]|Hz|J|s|[KMG]i?B.*", symbol)):
        return _Rank.UNRELATED
    if symbol == "A" or _CURRENT.search(name):
        return _Rank.CURRENT
    return _Rank.WAVEFORM if symbol == "V" or _WAVEFORM.search(name) else _Rank.UNKNOWN


def averaging_warnings(channel: Channel) -> tuple[str, ...]:
    if "powerdraw" not in simplify(channel.name) or "instant" in channel.name.casefold():
        return ()
    name = excerpt(channel.name)
    return (f"{name} is a 1 s average on GPUs after the A100, which hides fast changes; log power.draw.instant",)


def is_metered(channel: Channel, options: ReadOptions, stated_hz: float | None, times_s: Floats) -> bool:
    """Say whether a channel is power, by its name or by being a GPU's. A probe's samples may be called so too."""
    span_s = float(times_s[-1]) - float(times_s[0]) if len(times_s) else 0.0
    rate_hz = stated_hz or options.rate_hz or (len(times_s) / span_s if span_s > 0 else 0.0)
    is_meter = (options.sensor or infer_sensor(rate_hz, channel.unit.symbol)) == "meter"
    is_raw = options.offset is not None or is_counted(channel)
    return is_meter and not is_raw and (is_power(channel) or bool(channel.owner.gpu and not channel.unit.symbol))


def is_counted(channel: Channel, first: Floats | None = None) -> bool:
    """Say whether a meter's readings with no unit are a converter's counts, by their name or the `first` of them."""
    name = without_labels(channel.name).casefold()
    if channel.unit.symbol or _RAW.search(name):
        return not channel.unit.symbol
    if is_power(channel) or first is None or not len(first := first[np.isfinite(first)]):
        return False
    # Whole watts may go by no name too, but not by that of an instrument's input.
    is_input = re.search(r"raw|volt|^(a|ai|ain|sensor)_?\d*$", name) or _CURRENT.search(name)
    return bool((is_input or np.median(first) > _GPU_W) and not channel.owner.gpu and (first % 1 == 0).all())


class Sieve:
    """Marks as invalid what cannot be one meter's readings, given its `first` ones. A failed poll often gives 0."""

    def __init__(self, channel: Channel, first: Floats) -> None:
        is_watts = channel.unit.symbol == "W"
        self._high = _MOST_MILLIWATTS / 1000 if is_watts else _MOST_MILLIWATTS
        self._leap = _MOST_LEAP if is_watts else _MOST_BARE_LEAP
        # Power that swings about zero has had its mean removed.
        self._low = -self._high * (len({*first[first < 0].tolist()}) > max(3, len(first) / 10))
        usual = np.sort(first[first > 0])
        self._last = float(usual[len(usual) // 2]) if len(usual) and not self._low else np.inf

    def sift(self, samples: Floats) -> tuple[Floats, list[int]]:
        """Give the next samples with the impossible ones invalid, and the places of those."""
        if self._low < float(samples.min()) <= float(samples.max()) < _SERVER_W and samples[-1] > 0:
            self._last = float(samples[-1])
            return samples, []
        wide = samples.astype(np.float64)
        is_wrong = ((wide <= self._low) | (wide >= self._high)) & np.isfinite(wide)
        rows = np.flatnonzero((wide > 0) & (wide < self._high) & (self._low == 0))
        levels = np.concatenate([[self._last], wide[rows]])
        leaps = np.flatnonzero(levels[1:] > np.maximum(self._leap * levels[:-1], _SERVER_W))
        first = int(leaps[0]) if len(leaps) else len(rows)
        self._last = float(levels[first])
        for row, level in zip(rows[first:].tolist(), levels[first + 1 :].tolist(), strict=True):
            is_wrong[row] = level > max(self._leap * self._last, _SERVER_W)
            self._last = self._last if is_wrong[row] else level
        return np.where(is_wrong, np.nan, samples), np.flatnonzero(is_wrong).tolist()


@np.errstate(all="ignore")
def takes_turns(values: NDArray[Any], clocks: Iterable[NDArray[Any]]) -> bool:
    """Recognise GPU numbers under any name: small whole numbers that each come once in every burst of time stamps."""
    numbers = set(values.tolist())
    if len(values) < 4 or not numbers <= GPU_NUMBERS:
        return False
    moves, steps = np.diff(values.astype(np.int64)), [np.diff(clock).astype(np.float64) for clock in clocks]
    # They may count up or down within a burst, and a few rows may be missing.
    return any(
        np.quantile(each[is_new], 0.25) > 2 * np.quantile(np.abs(each[~is_new]), 0.75)
        for is_new in (moves < 0, moves > 0)
        if np.mean(moves == 0) < 0.2
        if 0 < is_new.sum() < len(moves) and len(numbers) <= min(1.25 * len(values) / is_new.sum(), len(values) / 2)
        for each in steps
    )
