"""Read what stands above or beside the samples: column names, units and stated facts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.channels import is_time, locate
from powersig.formats.facts import is_fact
from powersig.formats.text.cells import parse_number
from powersig.formats.text.dialect import COLON, SEPARATORS, SPACES, split_line, without_padding
from powersig.formats.text.grid import Grid, is_comment, is_side_header, kind_of
from powersig.formats.units import Unit, parse_unit, simplify, split_name, stated_unit

_UNIT_ROW_WORDS = re.compile(r"|-|sequence|value|id|idx|yyyymmdd|hhmmss")


@dataclass(frozen=True)
class Header:
    """A name and a unit for each column, empty where the file gives none, and the keys and values that it states.

    `known` holds the header's rows, so that they are recognised when a logger prints them again. Each segment of
    a LeCroy sequence has `segment_rows`, and counts time from its own trigger.
    """

    names: tuple[str, ...]
    units: tuple[Unit | None, ...]
    pairs: tuple[tuple[str, str], ...]
    known: frozenset[tuple[str, ...]] = frozenset()
    warnings: tuple[str, ...] = ()
    triggers_s: tuple[float, ...] = ()
    segment_rows: int = 0


def read_header(path: Path, lines: Sequence[str], grid: Grid) -> Header:
    """Interpret the lines above the samples, from the bottom up: units, then names, then anything."""
    if blocks := [column for column in range(len(grid.rows[0])) if is_side_header(grid.rows[0], column)]:
        return _side_header(grid, blocks)
    width = len(grid.kinds)
    above = {index: line for index, line in enumerate(lines[: grid.first_line]) if line.strip(' \t,;|"-=+')}
    names_index = next((index for index in reversed(above) if _is_names(above, index, grid)), None)
    pairs = [pair for line in above.values() for pair in _pairs(line, grid.separator)]
    known = frozenset(tuple(without_padding(split_line(line, grid.separator))) for line in above.values())
    below = [index for index in above if names_index is None or index > names_index]
    names = _names(above[names_index], grid) if names_index is not None else []
    units: list[Unit | None] = [None] * width
    warnings = []
    for index in below:
        cells = _cells(above[index], grid.separator)
        if _is_units(above[index], grid) or _repeats_units(cells, names):
            if grid.separator == SPACES and len(cells) != len(names) and names_index is not None:
                cells = _aligned(above[index], above[names_index])
            units = [_unit_of(cell) for cell in (cells + [""] * width)[:width]]
            # Rigol puts Start and Increment among the names, and their values in this row.
            pairs += [(name, cell) for name, cell in zip(names, cells, strict=False) if kind_of(cell) == "N"]
            names = names or [cell if parse_unit(cell) else "" for cell in cells]
        elif not is_comment(above[index]) and _is_lost_row(cells, has_names=names_index is not None):
            warnings.append(f"line {index + 1}, above the first sample, is not understood and is not read")
    if names_index is None and below:
        _check_width(path, above[below[-1]], grid)
    for line in above.values():
        cells = _cells(line, grid.separator)
        if cells and simplify(cells[0]) in ("verticalunits", "yunits", "yunitlabel") and len(cells) > 2:
            # Blocks side by side each repeat the key.
            stated = [stated_unit(cell.rpartition(":")[2]) if cell not in ("", cells[0]) else None for cell in cells]
            units = [unit or other for unit, other in zip(units, stated + [None] * width, strict=False)]
    # Rigol puts settings such as `t0 = 0` over empty columns.
    names = [
        "" if "=" in name and kind == "*" and not any(locate(name)) else name
        for name, kind in zip(names + [""] * width, grid.kinds, strict=False)
    ]
    listed = [split_line(line, grid.separator) for line in above.values() if re.match(r'"?#\d', line)]
    triggers_s = tuple(found[0] for cells in listed if len(cells) > 2 and (found := parse_number(cells[2], ".,")))
    size = dict(pairs).get("SegmentSize", "")[:12]
    sequence = (triggers_s, int(size)) if len(triggers_s) > 1 and size.isdecimal() and int(size) else ((), 0)
    return Header(
        tuple(names) if any(names) else _names_in_rows(grid),
        tuple(units),
        tuple(pairs),
        known,
        tuple(warnings),
        *sequence,
    )


def _names_in_rows(grid: Grid) -> tuple[str, ...]:
    """Read the names of a log in which each value follows its own, as MLPerf's PTDaemon writes: `Watts,442.8`."""
    names = [""] * len(grid.kinds)
    if re.search("(T[NS]){2}", grid.kinds):
        for match in re.finditer("T[NS]", grid.kinds):
            words = {cells[match.start()] for cells in grid.rows if len(cells) > match.start() and all(cells[:3])}
            # An analyser's total comes first, and then the same names for each of its channels.
            names[match.start() + 1] = min(words) if len(words) == 1 and words.isdisjoint(names) else ""
    return tuple(names)


def _side_header(grid: Grid, blocks: Sequence[int]) -> Header:
    names, units = [""] * len(grid.kinds), list[Unit | None]([None] * len(grid.kinds))
    pairs: list[tuple[str, str]] = []
    for column in blocks:
        stated = {cells[column]: cells[column + 1] for cells in grid.rows if len(cells) > column + 1 and cells[column]}
        names[column + 3 : column + 5] = "Time", stated.get("Source", "")
        units[column + 4] = stated_unit(stated.get("Vertical Units", ""))
        pairs += stated.items()
    return Header(tuple(names), tuple(units), tuple(pairs))


def _cells(line: str, separator: str | None) -> list[str]:
    if is_comment(line):
        line = re.sub(r'^(\s*"?)[#%/;]+\s*', r"\1", line)
    return without_padding(split_line(line, separator))


def _names(line: str, grid: Grid) -> list[str]:
    """Part a row of names. Between spaces, try the ways in which a name can hold a space until the count is right."""
    cells = _cells(line, grid.separator)
    if grid.separator != SPACES or len(cells) == len(grid.kinds):
        return cells
    text = line.strip().lstrip("#%/; ")
    ways = (
        re.split(r"\s{2,}|\t", text),
        re.findall(r"\S+(?:\s+[(\[][^)\]]*[)\]])?", text),
        re.findall(r"(?i:date\s+time|(?:channel|ch|gpu)\s+\w|\S+)(?:\s+[(\[][^)\]]*[)\]])?", text),
    )
    return next((names for names in ways if len(names) == len(grid.kinds)), cells)


def _is_names(above: dict[int, str], index: int, grid: Grid) -> bool:
    names = _names(above[index], grid)
    needed = len(grid.kinds.rstrip("*"))
    if not names or kind_of(names[0]) in "NS" or any(re.fullmatch(r"[+-]?\d*[.,]\d\S*", name) for name in names):
        return False
    # On its own a row such as `s,w` would be names, but under a row of names it is their units.
    if _repeats_units(names, _names(above.get(index - 1, ""), grid)):
        return False
    if _is_units(above[index], grid) and (index - 1 in above or needed > 1):
        return False
    is_setting = is_fact(names[0]) or names[0].endswith(":") or (needed == 1 and re.search(r"^[^{]*[:=]", names[0]))
    has_values = any(kind_of(name) in "NS" for name in names[1:]) and not (is_time(names[0]) or not names[0])
    if is_setting or has_values:
        return False
    if is_comment(above[index]) or grid.separator == SPACES:
        return len(names) == needed
    return len(names) >= needed


def _repeats_units(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(cells) == len(names) > 1 and all(parse_unit(cell) for cell in cells) and is_time(names[0])


def _is_units(line: str, grid: Grid) -> bool:
    cells = _cells(line, grid.separator)
    if grid.separator != SPACES:
        cells = cells[: len(grid.kinds.rstrip("*"))]
    is_unit = [parse_unit(cell) is not None for cell in cells]
    is_allowed = [
        bool(_UNIT_ROW_WORDS.fullmatch(simplify(cell)) or re.fullmatch(r"\(.*\)|\[.*]", cell)) for cell in cells
    ]
    if grid.separator == SPACES:
        # The monitors print units that nothing else uses, such as MB/s and errs, but never a time.
        return bool(cells) and (all(is_unit) or simplify(cells[0]) in ("id", "idx", "yyyymmdd", "hhmmss"))
    # A lone row such as `t,v` or `a,c` names its columns.
    is_plain = all(len(cell) == 1 and cell.islower() for cell in cells) or cells[:2] == ["A", "C"]
    fitting = sum(map(max, is_unit, is_allowed))
    # One cell that is not understood must not hide the others, unless this could be a row of names such as `Time,V`.
    is_bracketed = any(cell[:1] in "([" for cell, unit in zip(cells, is_unit, strict=True) if unit)
    is_mostly = is_bracketed and 2 * fitting >= len(cells) and not is_time(cells[0]) and kind_of(cells[0]) != "N"
    is_marked = any(is_unit) or cells[:1] == ["Sequence"] or all(re.fullmatch(r"\(.+\)", cell) for cell in cells)
    return bool(cells) and is_marked and not is_plain and (fitting == len(cells) or is_mostly)


def _unit_of(cell: str) -> Unit | None:
    return parse_unit(cell) or (None if _UNIT_ROW_WORDS.fullmatch(simplify(cell)) else stated_unit(cell))


def _aligned(units: str, names: str) -> list[str]:
    """Give each name the unit that is printed nearest below it, as dcgmi leaves the other places blank."""
    middles = [(word.start() + word.end()) / 2 for word in re.finditer(r"[^\s#]+", names)]
    cells = [""] * len(middles)
    for word in re.finditer(r"[^\s#]+", units):
        distances = [abs(middle - (word.start() + word.end()) / 2) for middle in middles]
        cells[distances.index(min(distances))] = word[0]
    # If the spacing was lost the units land on the wrong names, which shows where POWER is not in watts.
    power = [cell for word, cell in zip(re.findall(r"[^\s#]+", names), cells, strict=True) if word == "POWER"]
    return cells if power in ([], ["W"]) else ["W" if word == "POWER" else "" for word in re.findall(r"[^\s#]+", names)]


def _is_lost_row(cells: Sequence[str], *, has_names: bool) -> bool:
    """Say whether a row above the samples could be a damaged one of them."""
    if not cells or is_fact(cells[0]):
        return False
    return cells[0].lstrip("+-.")[:1].isdigit() or (has_names and any(kind_of(cell) in "NS" for cell in cells))


def _check_width(path: Path, line: str, grid: Grid) -> None:
    """Refuse rows that are wider than the names above them, since decimal commas then look like separators."""
    names, width = _cells(line, grid.separator), len(grid.kinds.rstrip("*"))
    is_header = len(names) > 1 and all(kind_of(name) == "T" for name in names)
    # A comment may be a sentence with a comma in it, so more of it has to look like names.
    if (
        is_header
        and len(names) < width
        and sum(is_time(name) or bool(split_name(name)[1]) for name in names) > is_comment(line)
    ):
        if grid.separator in (SPACES, COLON) or _is_units(line, grid):
            return
        cause = f"line {grid.first_line + 1} has {width} cells but the header names {len(names)}"
        raise InputError(path, cause, "Name every column; with decimal commas, part the columns by semicolons")


def _pairs(line: str, separator: str | None) -> Iterator[tuple[str, str]]:
    """Find keys and values, written as `key,value`, `key: value` or `key = value`."""
    text = line.strip().lstrip('"#%/; ').rstrip('",;\t ')[:1000]
    if separator in (None, SPACES):
        separator = next((mark for mark in SEPARATORS if mark in text), ",")
    cells = split_line(text, separator)
    if (match := re.fullmatch(r"([^:=,;\t]+)[:=]\s*([^:=;\t]+)", text)) and not re.search(r"^,|, |,\D", match[2]):
        yield match[1].strip(), match[2].strip()
    for index, cell in enumerate(cells):
        if match := re.fullmatch(r"([^:=]+)[:=](.+)", cell):
            yield match[1].strip(), match[2].strip()
        elif index % 2 == 0 and index + 1 < len(cells):
            has_unit = index + 2 < len(cells) and kind_of(cells[index + 1]) == "N" and parse_unit(cells[index + 2])
            yield cell.rstrip(":"), cells[index + 1] + (f" {cells[index + 2]}" if has_unit else "")
    if match := re.fullmatch(r"([A-Za-z_ ]+?) +(\d\S*(?: \S+)?)", text):
        yield match[1], match[2]
