"""Find a text file's rows of samples by their shape alone, and read the names, units and facts above or beside them.

Deep in a file nearly every row has the same kinds of cells. The first row that fits them starts the body.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
    kind_of,
    parse_number,
    split_line,
    without_padding,
)

SAMPLE_ROWS = 200
TOP_LINES = MAX_HEADER_LINES + SAMPLE_ROWS
_VOTING_ROWS = 40
_SAMPLE_CHARACTERS = 100_000
_COMMENT = re.compile(r'[\s"]*(#(?!N/A|NV|DIV|VALUE|NUM|REF|\d)|//|%|; |===)')
_TOO_WIDE = f"has more than {MAX_COLUMNS:,} columns", "Save one sample on each line"
_UNIT_ROW_WORDS = re.compile(r"|-|sequence|value|id|idx|yyyymmdd|hhmmss")


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def _side_headers(cells: Sequence[str]) -> list[int]:
    """Find the Tektronix blocks whose header runs down beside the samples: key, value, unit, time, sample."""
    keys = (column for column, cell in enumerate(cells) if cell.lower() == "record length")
    return [key for key in keys if re.fullmatch("TN[T-]N[N-]", "".join(map(kind_of, cells[key : key + 5])))]


def top_lines(top: bytes) -> list[str]:
    """Give the lines from which a file's layout is inferred. They reach past the longest header allowed."""
    return [line.decode() for line in top.removesuffix(b"\n").split(b"\n", TOP_LINES)[:TOP_LINES]]


def deep_lines(lines: Sequence[str]) -> list[str]:
    """Give the last lines that hold anything, from the bottom up. Of all lines they are the least likely headers."""
    return _bounded(islice(filter(_is_filled, reversed(lines)), _VOTING_ROWS))


class Grid:
    """The body of a text file, worked out from its first lines: where it starts, its first `rows`, and its `marks`.

    In `kinds`, `*` is a column that holds nothing deep in the file. `width` leaves out any such at the end.
    """

    def __init__(self, path: Path, lines: Sequence[str]) -> None:
        self._path, self._lines, voters = path, lines, deep_lines(lines)
        self._filled = [index for index, line in enumerate(lines) if _is_filled(line)]
        if any(max(line.count(mark) for mark in SEPARATORS) > MAX_COLUMNS for line in voters):
            raise InputError(path, *_TOO_WIDE)
        declared = declared_separator(lines)
        present = [mark for mark in (*SEPARATORS, SPACES, COLON) if any(mark in line.strip(" ") for line in voters)]
        votes = {mark: _vote(voters, mark) for mark in ([declared] if declared else [*present, None])}
        separator = max(votes, key=lambda mark: votes[mark][0])
        if separator == SPACES and len(votes[separator][1]) == 1 and None in votes:
            separator = None
        if not votes[separator][0]:
            raise self._no_samples()
        self._find_rows(separator, votes[separator][1])
        if separator == "," and None in votes and votes[None][0] >= votes[","][0] and self._is_one_column():
            self._find_rows(None, votes[None][1])

    def _find_rows(self, separator: str | None, kinds: str) -> None:
        if len(kinds) > MAX_COLUMNS:
            raise InputError(self._path, *_TOO_WIDE)
        lines, filled = self._lines, self._filled
        first, rows, size = None, list[list[str]](), 0
        for index in filled:
            cells = split_line(lines[index], separator)
            if first is None and (beside := _side_headers(cells)):
                kinds = "".join("N" if {column - 3, column - 4} & set(beside) else "*" for column in range(len(cells)))
            if _fits(cells, kinds):
                first = index if first is None else first
                rows.append(cells)
                if len(rows) == SAMPLE_ROWS or (size := size + len(lines[index])) > _SAMPLE_CHARACTERS:
                    break
            elif rows and len(names := without_padding(cells)) >= len(kinds.rstrip("*")):
                # Numbers above a row of names are a title, if they stand at the very top or each have a word before.
                is_title = (first == filled[0] and len(rows) < 3) or (kinds[0] == "*" and all(row[0] for row in rows))
                if is_title and all(kind_of(name) == "T" for name in names):
                    first, rows = None, []
        is_keyed = kinds[0] == "T" and "S" not in kinds and kinds.count("N") < 2
        lists_settings = is_keyed and len({cells[0] for cells in rows}) == len(rows)
        if first is None or first > MAX_HEADER_LINES or lists_settings:
            raise self._no_samples()
        # A first row whose value is spoiled still has its time, and belongs to the body.
        for index in reversed([index for index in filled[1:] if index < first]):
            cells = split_line(lines[index], separator)
            if not (1 < len(cells) == len(kinds) and kind_of(cells[0]) == kinds[0] != "T"):
                break
            first = index
        deep = [split_line(line, separator) for line in _bounded([lines[index] for index in filled[-_VOTING_ROWS:]])]
        sample = rows + [cells for cells in deep if _fits(cells, kinds)]
        numbers = (cell for cells in sample for cell, kind in zip(cells, kinds, strict=False) if kind == "N")
        self.separator, self.kinds, self.width = separator, kinds, len(kinds.rstrip("*"))
        self.first_line, self.rows, self.marks = first, rows, decimal_marks(numbers, separator)

    def _is_one_column(self) -> bool:
        """Decide whether lines such as `27,93` are one number with a decimal comma, or two."""
        pairs = [cells for cells in self.rows if len(cells) == 2]
        above = [line for line in self._lines[: self.first_line] if line.strip() and not is_comment(line)]
        if not pairs or (above and "," in above[-1]):
            return False
        if len(pairs) < len(self.rows) or any(re.match(r"0\d|\d+(\s*[A-Za-z]|\.)", cells[1]) for cells in pairs):
            return True
        wholes = [parse_number(cells[0], ".") for cells in pairs]
        if len(pairs) > 2 and all(a and b and a[0] < b[0] for a, b in pairwise(wholes)):
            return False
        if above:
            return True
        cause = f"line {self.first_line + 1}, {excerpt(self._lines[self.first_line])!r}, could be one number or two"
        raise InputError(self._path, cause, "Add a first line that names each column")

    def _no_samples(self) -> InputError:
        path, filled = self._path, [self._lines[index] for index in self._filled]
        if filled and len(re.findall(r"\w=[\d.]", filled[-1])) > 1:
            return InputError(path, "is no table, but lines of key=value", "Save the time, GPU and watts as CSV")
        within = f" in its first {MAX_HEADER_LINES:,} lines" if len(self._lines) > MAX_HEADER_LINES else ""
        cause = f"has no rows of samples{within}" + (f"; it starts with {excerpt(filled[0])!r}" if filled else "")
        return InputError(path, cause, "Name a recording with one sample on each line")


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


class TextHeader:
    """A name and a unit for each column, empty where the file gives none, and the `pairs` of keys and values.

    `known` holds the header's rows, so that they are recognised when a logger prints them again. Each segment of
    a LeCroy sequence has `segment_rows`, and counts time from its own trigger.
    """

    def __init__(self, path: Path, lines: Sequence[str], grid: Grid) -> None:
        self._grid, self.names, self.warnings = grid, [""] * len(grid.kinds), list[str]()
        self.units: list[Unit | None] = [None] * len(grid.kinds)
        blocks = _side_headers(grid.rows[0])
        above = () if blocks else lines[: grid.first_line]
        self._above = {index: line for index, line in enumerate(above) if line.strip(' \t,;|"-=+')}
        self.pairs = [pair for line in self._above.values() for pair in _pairs(line, grid.separator)]
        self.known = {tuple(without_padding(split_line(line, grid.separator))) for line in self._above.values()}
        self._read_above(path)
        for column in blocks:
            stated = {row[column]: row[column + 1] for row in grid.rows if len(row) > column + 1 and row[column]}
            self.names[column + 3 : column + 5] = "Time", stated.get("Source", "")
            self.units[column + 4] = stated_unit(stated.get("Vertical Units", ""))
            self.pairs += stated.items()
        if not any(self.names) and re.search("(T[NS]){2}", grid.kinds):
            self._read_names_in_rows()
        listed = [split_line(line, grid.separator) for line in self._above.values() if re.match(r'"?#\d', line)]
        self.triggers_s = [found[0] for cells in listed if len(cells) > 2 and (found := parse_number(cells[2], ".,"))]
        size = dict(self.pairs).get("SegmentSize", "")[:12]
        self.segment_rows = int(size) if len(self.triggers_s) > 1 and size.isdecimal() else 0

    def _read_above(self, path: Path) -> None:
        """Interpret the lines above the samples, from the bottom up: units, then names, then anything."""
        grid, above, count = self._grid, self._above, len(self._grid.kinds)
        names_index = next(filter(self._is_names, reversed(above)), -1)
        names, below = self._split_names(above.get(names_index, "")), [index for index in above if index > names_index]
        for index in below:
            cells = self._cells(above[index])
            if self._is_units(above[index]) or _repeats_units(cells, names):
                if grid.separator == SPACES and len(cells) != len(names) and names_index >= 0:
                    cells = _aligned(above[index], above[names_index])
                self.units = [_unit_of(cell) for cell in (cells + [""] * count)[:count]]
                # Rigol puts Start and Increment among the names, and their values in this row.
                self.pairs += [(name, cell) for name, cell in zip(names, cells, strict=False) if kind_of(cell) == "N"]
                names = names or [cell if parse_unit(cell) else "" for cell in cells]
            elif cells and not is_comment(above[index]) and not is_fact(cells[0]):
                has_values = names_index >= 0 and any(kind_of(cell) in "NS" for cell in cells)
                if has_values or cells[0].lstrip("+-.")[:1].isdigit():
                    self.warnings += [f"line {index + 1}, above the first sample, is not understood and is not read"]
        if names_index < 0 and below:
            self._check_width(path, above[below[-1]])
        for cells in map(self._cells, above.values()):
            if len(cells) > 2 and simplify(cells[0]) in ("verticalunits", "yunits", "yunitlabel"):
                for column, cell in enumerate(cells[:count]):
                    if cell not in ("", cells[0]):  # blocks side by side each repeat the key
                        self.units[column] = self.units[column] or stated_unit(cell.rpartition(":")[2])
        for column, (name, kind) in enumerate(zip(names, grid.kinds, strict=False)):
            # Rigol puts settings such as `t0 = 0` over empty columns.
            self.names[column] = "" if "=" in name and kind == "*" and not any(locate(name)) else name

    def _read_names_in_rows(self) -> None:
        """Each value follows its own name, as MLPerf's PTDaemon writes: `Watts,442.8`."""
        for column in (match.start() for match in re.finditer("T[NS]", self._grid.kinds)):
            words = {cells[column] for cells in self._grid.rows if len(cells) > column and all(cells[:3])}
            # An analyser's total comes first, and then the same names for each of its channels.
            self.names[column + 1] = min(words) if len(words) == 1 and words.isdisjoint(self.names) else ""

    def _cells(self, line: str) -> list[str]:
        bare = re.sub(r'^(\s*"?)[#%/;]+\s*', r"\1", line) if is_comment(line) else line
        return without_padding(split_line(bare, self._grid.separator))

    def _split_names(self, line: str) -> list[str]:
        """Between spaces, try the ways in which a name can hold a space until the count is right."""
        cells, text = self._cells(line), line.strip().lstrip("#%/; ")
        if self._grid.separator != SPACES or not line:
            return cells
        ways = (
            cells,
            re.split(r"\s{2,}|\t", text),
            re.findall(r"\S+(?:\s+[(\[][^)\]]*[)\]])?", text),
            re.findall(r"(?i:date\s+time|(?:channel|ch|gpu)\s+\w|\S+)(?:\s+[(\[][^)\]]*[)\]])?", text),
        )
        return next((names for names in ways if len(names) == len(self._grid.kinds)), cells)

    def _is_names(self, index: int) -> bool:
        line, before, width = self._above[index], self._above.get(index - 1, ""), self._grid.width
        names = self._split_names(line)
        if not names or kind_of(names[0]) in "NS" or any(re.fullmatch(r"[+-]?\d*[.,]\d\S*", name) for name in names):
            return False
        # On its own a row such as `s,w` would be names, but under a row of names it is their units.
        if _repeats_units(names, self._split_names(before)) or (self._is_units(line) and (before or width > 1)):
            return False
        is_setting = is_fact(names[0]) or names[0].endswith(":") or (width == 1 and re.search(r"^[^{]*[:=]", names[0]))
        has_values = any(kind_of(name) in "NS" for name in names[1:]) and not (is_time(names[0]) or not names[0])
        if is_setting or has_values:
            return False
        return len(names) == width if is_comment(line) or self._grid.separator == SPACES else len(names) >= width

    def _is_units(self, line: str) -> bool:
        is_spaced = self._grid.separator == SPACES
        if not (cells := self._cells(line)[: None if is_spaced else self._grid.width]):
            return False
        units = [cell for cell in cells if parse_unit(cell)]
        if is_spaced:
            # The monitors print units that nothing else uses, such as MB/s and errs, but never a time.
            return units == cells or simplify(cells[0]) in ("id", "idx", "yyyymmdd", "hhmmss")
        # A lone row such as `t,v` or `a,c` names its columns.
        is_plain = all(len(cell) == 1 and cell.islower() for cell in cells) or cells[:2] == ["A", "C"]
        odd = [c for c in cells if c not in units and _unit_of(c) and not re.fullmatch(r"\(.*\)|\[.*]", c)]
        # One cell that is not understood must not hide the others, unless these could be names such as `Time,V`.
        is_bracketed = any(cell[:1] in "([" for cell in units)
        is_named = is_time(cells[0]) and not (cells[0] in units and len(units) > len(odd))
        is_mostly = is_bracketed and 2 * len(odd) <= len(cells) and not is_named and kind_of(cells[0]) != "N"
        is_marked = bool(units) or cells[0] == "Sequence" or all(re.fullmatch(r"\(.+\)", cell) for cell in cells)
        return is_marked and not is_plain and (not odd or is_mostly)

    def _check_width(self, path: Path, line: str) -> None:
        """Refuse rows that are wider than the names above them, since decimal commas then look like separators."""
        names, grid = self._cells(line), self._grid
        is_header = 1 < len(names) < grid.width and all(kind_of(name) == "T" for name in names)
        # A comment may be a sentence with a comma in it, so more of it has to look like names.
        is_named = sum(is_time(name) or bool(split_name(name)[1]) for name in names) > is_comment(line)
        if is_header and is_named and grid.separator not in (SPACES, COLON) and not self._is_units(line):
            cause = f"line {grid.first_line + 1} has {grid.width} cells but the header names {len(names)}"
            raise InputError(path, cause, "Name every column; with decimal commas, part the columns by semicolons")


def _unit_of(cell: str) -> Unit | None:
    return parse_unit(cell) or (None if _UNIT_ROW_WORDS.fullmatch(simplify(cell)) else stated_unit(cell))


def _repeats_units(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(cells) == len(names) > 1 and all(parse_unit(cell) for cell in cells) and is_time(names[0])


def _aligned(units: str, names: str) -> list[str]:
    """Give each name the unit that is printed nearest below it, as dcgmi leaves the other places blank."""
    words = list(re.finditer(r"[^\s#]+", names))
    cells, is_power = [""] * len(words), [word[0] == "POWER" for word in words]
    for word in re.finditer(r"[^\s#]+", units):
        distances = [abs(sum(above.span()) - sum(word.span())) for above in words]
        cells[distances.index(min(distances))] = word[0]
    # If the spacing was lost the units land on the wrong names, which shows where POWER is not in watts.
    return cells if list(compress(cells, is_power)) in ([], ["W"]) else ["W" * each for each in is_power]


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
