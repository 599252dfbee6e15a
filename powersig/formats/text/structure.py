"""Find a text file's rows of samples by their shape alone, and read the names, units and facts above or beside them.

Each cell has a kind: N for a number or a missing one, S for a date or clock stamp, T for other text. Deep in the
file nearly every row has the same kinds. The first row that fits them starts the data; what is above is the header.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice, pairwise
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.channels import is_time, locate
from powersig.formats.facts import Unit, is_fact, parse_unit, simplify, split_name, stated_unit
from powersig.formats.files import MAX_COLUMNS, MAX_HEADER_LINES, excerpt
from powersig.formats.text.cells import (
    COLON,
    SEPARATORS,
    SPACES,
    decimal_marks,
    declared_separator,
    is_date,
    is_missing,
    is_stamp,
    parse_number,
    split_line,
    without_padding,
)

SAMPLE_ROWS = 200
TOP_LINES = MAX_HEADER_LINES + SAMPLE_ROWS
_VOTING_ROWS = 40
_SAMPLE_CHARACTERS = 100_000
_COMMENT = re.compile(r'[\s"]*(#(?!N/A|NV|DIV|VALUE|NUM|REF|\d)|//|%|; |===)')


_UNIT_ROW_WORDS = re.compile(r"|-|sequence|value|id|idx|yyyymmdd|hhmmss")


@dataclass(frozen=True)
class Grid:
    """The body of a text file. In `kinds`, `*` is a column that holds nothing deep in the file."""

    separator: str | None
    kinds: str
    first_line: int
    rows: tuple[list[str], ...]
    marks: str


def is_comment(line: str) -> bool:
    """Say whether a line starts with a comment mark."""
    return bool(_COMMENT.match(line))


def kind_of(cell: str) -> str:
    """Classify a cell. A missing number is `-`."""
    if is_missing(cell):
        return "-"
    if parse_number(cell, ".,") is not None:
        return "N"
    return "S" if is_stamp(cell) or is_date(cell) else "T"


def is_side_header(cells: Sequence[str], column: int) -> bool:
    """Recognise the Tektronix block whose header runs down beside the samples: key, value, unit, time, sample."""
    kinds = "".join(map(kind_of, cells[column : column + 5])) if cells[column].lower() == "record length" else ""
    return bool(re.fullmatch("TN[T-]N[N-]", kinds))


def top_lines(top: bytes) -> list[str]:
    """Give the lines from which a file's layout is inferred. They reach past the longest header allowed."""
    return [line.decode() for line in top.removesuffix(b"\n").split(b"\n", TOP_LINES)[:TOP_LINES]]


def deep_lines(lines: Sequence[str]) -> list[str]:
    """Give the last lines that hold anything, from the bottom up. Of all lines they are the least likely headers."""
    return _bounded(islice(filter(_is_filled, reversed(lines)), _VOTING_ROWS))


def find_grid(path: Path, lines: Sequence[str]) -> Grid:
    """Work out the body from a file's first lines."""
    filled = [index for index, line in enumerate(lines) if _is_filled(line)]
    voters = deep_lines(lines)
    if any(max(line.count(mark) for mark in SEPARATORS) > MAX_COLUMNS for line in voters):
        raise _too_wide(path)
    declared = declared_separator(lines)
    present = [mark for mark in (*SEPARATORS, SPACES, COLON) if any(mark in line.strip(" ") for line in voters)]
    votes = {mark: _vote(voters, mark) for mark in ([declared] if declared else [*present, None])}
    separator = max(votes, key=lambda mark: votes[mark][0])
    if separator == SPACES and len(votes[separator][1]) == 1 and None in votes:
        separator = None
    if not votes[separator][0]:
        raise _no_samples(path, lines, filled)
    grid = _grid(path, lines, filled, separator, votes[separator][1])
    if separator == "," and None in votes and votes[None][0] >= votes[","][0] and _is_one_column(path, lines, grid):
        grid = _grid(path, lines, filled, None, votes[None][1])
    return grid


def _is_filled(line: str) -> bool:
    return bool(line.strip(' \t,;|"\0')) and not is_comment(line)


def _bounded(lines: Iterable[str]) -> list[str]:
    """Take lines until there is enough text to judge by, so that very wide files are judged quickly too."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return taken


def _vote(lines: Sequence[str], separator: str | None) -> tuple[float, str]:
    """Score a separator by how many lines it gives the same kinds, and how few of those cells are text."""
    groups = defaultdict(list)
    for line in lines:
        cells = split_line(line, separator)[: MAX_COLUMNS + 1]
        kinds = "".join(map(kind_of, cells))
        if kinds.strip("T-") or kinds == "-":
            groups[kinds.replace("-", "N")].append(cells)
    best = (0.0, "")
    for shape, members in groups.items():
        weight = float(len(members))
        if shape[0] == "T" and "S" not in shape:
            # Lines that each start with another word are settings, such as `Record Length,2500`.
            weight = sum(count for count in Counter(cells[0] for cells in members).values() if count > 1) + 0.1
        texts = shape.count("T") * len(members)
        filled = sum(bool(cell) for cells in members for cell in cells)
        # Splitting at spaces finds numbers in any sentence, so it yields to the others unless it is clearly better.
        score = weight * (1 - texts / max(filled, 1)) * (0.4 if separator == SPACES and "T" in shape else 1)
        kinds = "".join(kind if any(cells[n] for cells in members) else "*" for n, kind in enumerate(shape))
        best = max(best, (score, kinds))
    return best


def _fits(cells: Sequence[str], kinds: str) -> bool:
    found = [kind_of(cell) for cell in cells[: MAX_COLUMNS + 1]]
    pairs = [(kind, seen, cell) for kind, seen, cell in zip(kinds, found, cells, strict=False) if kind in "NS"]
    return (
        all(seen in (kind, "-") for kind, seen, _ in pairs)
        and sum(bool(cell) for _, _, cell in pairs) >= (1 if len(cells) >= len(kinds.rstrip("*")) else 2)
        and (any(seen != "-" for _, seen, _ in pairs) or len(kinds.rstrip("*")) == 1)
        and "N" not in found[len(kinds) :]
    )


def _grid(path: Path, lines: Sequence[str], filled: Sequence[int], separator: str | None, kinds: str) -> Grid:
    if len(kinds) > MAX_COLUMNS:
        raise _too_wide(path)
    first, rows, size = None, list[list[str]](), 0
    for index in filled:
        cells = split_line(lines[index], separator)
        if first is None and (beside := [column for column in range(len(cells)) if is_side_header(cells, column)]):
            kinds = "".join("N" if {column - 3, column - 4} & set(beside) else "*" for column in range(len(cells)))
        if _fits(cells, kinds):
            first = index if first is None else first
            rows.append(cells)
            if len(rows) == SAMPLE_ROWS or (size := size + len(lines[index])) > _SAMPLE_CHARACTERS:
                break
        elif rows and _is_title(rows, cells, kinds, is_top=first == filled[0]):
            first, rows = None, []
    if first is None or first > MAX_HEADER_LINES or _lists_settings(rows, kinds):
        raise _no_samples(path, lines, filled)
    # A first row whose value is spoiled still has its time, and belongs to the body.
    for index in reversed([index for index in filled[1:] if index < first]):
        cells = split_line(lines[index], separator)
        if not (1 < len(cells) == len(kinds) and kind_of(cells[0]) == kinds[0] != "T"):
            break
        first = index
    deep = [split_line(line, separator) for line in _bounded([lines[index] for index in filled[-_VOTING_ROWS:]])]
    sample = rows + [cells for cells in deep if _fits(cells, kinds)]
    numbers = (cell for cells in sample for cell, kind in zip(cells, kinds, strict=False) if kind == "N")
    return Grid(separator, kinds, first, tuple(rows), decimal_marks(numbers, separator))


def _is_title(rows: Sequence[list[str]], cells: Sequence[str], kinds: str, *, is_top: bool) -> bool:
    """Numbers are not samples if a row of names follows, and they stand at the very top or each have a word before."""
    names, is_keyed = without_padding(cells), kinds[0] == "*" and all(row[0] for row in rows)
    is_names = len(names) >= len(kinds.rstrip("*")) and all(kind_of(name) == "T" for name in names)
    return is_names and (is_keyed or (is_top and len(rows) < 3))


def _lists_settings(rows: Sequence[list[str]], kinds: str) -> bool:
    is_keyed = kinds[0] == "T" and "S" not in kinds and kinds.count("N") < 2
    return is_keyed and len({cells[0] for cells in rows}) == len(rows)


def _is_one_column(path: Path, lines: Sequence[str], grid: Grid) -> bool:
    """Decide whether lines such as `27,93` are one number with a decimal comma, or two."""
    pairs = [cells for cells in grid.rows if len(cells) == 2]
    above = [line for line in lines[: grid.first_line] if line.strip() and not is_comment(line)]
    if not pairs or (above and "," in above[-1]):
        return False
    if len(pairs) < len(grid.rows) or any(re.match(r"0\d|\d+(\s*[A-Za-z]|\.)", cells[1]) for cells in pairs):
        return True
    wholes = [parse_number(cells[0], ".") for cells in pairs]
    if len(pairs) > 2 and all(a and b and a[0] < b[0] for a, b in pairwise(wholes)):
        return False
    if above:
        return True
    cause = f"line {grid.first_line + 1}, {excerpt(lines[grid.first_line])!r}, could be one number or two"
    raise InputError(path, cause, "Add a first line that names each column")


def _too_wide(path: Path) -> InputError:
    return InputError(path, f"has more than {MAX_COLUMNS:,} columns", "Save one sample on each line")


def _no_samples(path: Path, lines: Sequence[str], filled: Sequence[int]) -> InputError:
    within = f" in its first {MAX_HEADER_LINES:,} lines" if len(lines) > MAX_HEADER_LINES else ""
    if filled and len(re.findall(r"\w=[\d.]", lines[filled[-1]])) > 1:
        return InputError(path, "is no table, but lines of key=value", "Save the time, GPU and watts as CSV")
    start = f"; it starts with {excerpt(lines[filled[0]])!r}" if filled else ""
    return InputError(path, f"has no rows of samples{within}{start}", "Name a recording with one sample on each line")


@dataclass(frozen=True)
class TextHeader:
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


def read_header(path: Path, lines: Sequence[str], grid: Grid) -> TextHeader:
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
    titles = tuple(names) if any(names) else _names_in_rows(grid)
    return TextHeader(titles, tuple(units), tuple(pairs), known, tuple(warnings), *sequence)


def _names_in_rows(grid: Grid) -> tuple[str, ...]:
    """Read the names of a log in which each value follows its own, as MLPerf's PTDaemon writes: `Watts,442.8`."""
    names = [""] * len(grid.kinds)
    if re.search("(T[NS]){2}", grid.kinds):
        for match in re.finditer("T[NS]", grid.kinds):
            words = {cells[match.start()] for cells in grid.rows if len(cells) > match.start() and all(cells[:3])}
            # An analyser's total comes first, and then the same names for each of its channels.
            names[match.start() + 1] = min(words) if len(words) == 1 and words.isdisjoint(names) else ""
    return tuple(names)


def _side_header(grid: Grid, blocks: Sequence[int]) -> TextHeader:
    names, units = [""] * len(grid.kinds), list[Unit | None]([None] * len(grid.kinds))
    pairs: list[tuple[str, str]] = []
    for column in blocks:
        stated = {cells[column]: cells[column + 1] for cells in grid.rows if len(cells) > column + 1 and cells[column]}
        names[column + 3 : column + 5] = "Time", stated.get("Source", "")
        units[column + 4] = stated_unit(stated.get("Vertical Units", ""))
        pairs += stated.items()
    return TextHeader(tuple(names), tuple(units), tuple(pairs))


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
    words = list(re.finditer(r"[^\s#]+", names))
    cells, is_power = [""] * len(words), [word[0] == "POWER" for word in words]
    for word in re.finditer(r"[^\s#]+", units):
        distances = [abs(sum(above.span()) - sum(word.span())) for above in words]
        cells[distances.index(min(distances))] = word[0]
    # If the spacing was lost the units land on the wrong names, which shows where POWER is not in watts.
    return cells if list(compress(cells, is_power)) in ([], ["W"]) else ["W" * each for each in is_power]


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
    is_named = sum(is_time(name) or bool(split_name(name)[1]) for name in names) > is_comment(line)
    is_split = grid.separator not in (SPACES, COLON) and len(names) < width
    if is_header and is_named and is_split and not _is_units(line, grid):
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
