"""Find where the samples start and how their cells are parted, from the shape of the rows alone.

Each cell has a kind: N for a number or a missing one, S for a date or clock stamp, T for other text. Deep in the
file nearly every row has the same kinds. The first row that fits them starts the data; what is above is the header.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.formats.limits import MAX_COLUMNS, MAX_HEADER_LINES
from powersig.formats.text.cells import decimal_marks, is_missing, parse_number
from powersig.formats.text.dialect import COLON, SEPARATORS, SPACES, declared_separator, split_line, without_padding
from powersig.formats.text.stamps import is_date, is_stamp

SAMPLE_ROWS = 200
_VOTING_ROWS = 40
_SAMPLE_CHARACTERS = 100_000
_COMMENT = re.compile(r'[\s"]*(#(?!N/A|NV|DIV|VALUE|NUM|REF|\d)|//|%|; |===)')
_NAMED_VALUE = re.compile(r"\s*([A-Za-z][^:,;\t|=]*?)\s*:\s+\S")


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


def find_grid(path: Path, lines: Sequence[str]) -> Grid:
    """Work out the body from a file's first lines, which must reach past the longest header allowed."""
    filled = [index for index, line in enumerate(lines) if line.strip(' \t,;|"\0') and not is_comment(line)]
    voters = _bounded([lines[index] for index in reversed(filled[-_VOTING_ROWS:])])
    if any(max(line.count(mark) for mark in SEPARATORS) > MAX_COLUMNS for line in voters):
        raise _too_wide(path)
    _check_is_table(path, voters)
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


def _check_is_table(path: Path, lines: Sequence[str]) -> None:
    """Refuse the reports that hold power in another shape than that of rows and columns."""
    mend = "Save the time and the watts as two columns"
    if any(re.search(r"\bRAM \d+/\d+MB", line) for line in lines):
        raise InputError(path, "is a log of tegrastats, which powersig does not read", mend)
    names = [re.sub(r"\d", "", match[1]) for match in map(_NAMED_VALUE.match, lines) if match]
    if len(names) > 0.7 * len(lines) and 2 < len(set(names)) < len(names):
        raise InputError(path, "is no table, but blocks of named values, as ipmitool and nvidia-smi -q print", mend)


def _bounded(lines: Sequence[str]) -> list[str]:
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
            groups[kinds.replace("-", "N")].append((cells, kinds))
    best = (0.0, "")
    for shape, members in groups.items():
        columns = ["".join(column) for column in zip(*(kinds for _, kinds in members), strict=True)]
        weight = float(len(members))
        if shape[0] == "T" and "S" not in shape:
            # Lines that each start with another word are settings, such as `Record Length,2500`.
            weight = sum(count for count in Counter(cells[0] for cells, _ in members).values() if count > 1) + 0.1
        texts = shape.count("T") * len(members)
        filled = sum(bool(cell) for cells, _ in members for cell in cells)
        # Splitting at spaces finds numbers in any sentence, so it yields to the others unless it is clearly better.
        score = weight * (1 - texts / max(filled, 1)) * (0.4 if separator == SPACES and "T" in shape else 1)
        is_empty = [not any(cells[column] for cells, _ in members) for column in range(len(shape))]
        kinds = "".join(
            "*" if empty else column[0].replace("-", "N") for column, empty in zip(columns, is_empty, strict=True)
        )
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
