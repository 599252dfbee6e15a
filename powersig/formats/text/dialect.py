"""Part a line into cells."""

import csv
import re
from collections.abc import Sequence

SEPARATORS = ("\t", ";", "|", ",")
SPACES = " "
# rocm-smi prints `GPU[0] : Average Graphics Package Power (W): 268.2`.
COLON = ": "

# Where spaces part the columns, these still are one cell each.
_SPACED_CELL = re.compile(
    r"""
      "[^"]*"
    | \[[^\]]{0,40}\]
    | (?:GPU|GPU-I|GPU-CI|Switch|CPU)\ \d+(?!\S)
    | \d{1,4}[-/.]\d\d?[-/.]\d{1,4}\ +\d\d?:\d\d\S*(?:\ [AP]M)?
    | \S*\d\ (?:[mk]?[WVA]|[mun]?s|%|°C|MiB|MHz)(?!\S)
    | \S+
    """,
    re.VERBOSE,
)


def declared_separator(lines: Sequence[str]) -> str | None:
    """Read the `sep=;` line that Excel understands."""
    match = re.fullmatch(r'"?sep=(.)"?[,;\t ]*', lines[0], re.IGNORECASE) if lines else None
    return match[1] if match and match[1].isascii() and match[1] != '"' else None


def split_line(line: str, separator: str | None) -> list[str]:
    """Give a line's cells without their quotes and padding. With no separator the line is one cell."""
    if separator is None:
        return [line.strip().strip('"').strip()]
    if separator == SPACES:
        return [cell.strip('"') for cell in _SPACED_CELL.findall(line)]
    if '"' in line and separator != COLON:
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            return [line]
    return [cell.strip() for cell in line.split(separator)]


def without_padding(cells: Sequence[str]) -> list[str]:
    """Drop the empty cells that spreadsheets and instruments add at the end of a row."""
    return list(cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)])
