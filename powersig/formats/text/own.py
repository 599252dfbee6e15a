"""The CSV that powersig writes: comment lines that hold the description, then `time_s` and the samples.

The JSON is percent-encoded, so that it has no separator, quote or formula in it and survives a spreadsheet.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from powersig.formats.description import FORMAT, Description, load_json
from powersig.formats.units import parse_unit

_LINE_CHARACTERS = 30_000  # a spreadsheet's cell holds 32,767
MARK = f"# {FORMAT} "
_LINE = re.compile(rf'"?{MARK}([\w%.~{{}}:\[\]-]+)')


def header_lines(description: Description) -> list[str]:
    """Write the lines above the samples. The first two let other programs, and people, read the file too."""
    encoded = quote(description.to_json(), safe="{}:[]")
    pieces = [encoded[start : start + _LINE_CHARACTERS] for start in range(0, len(encoded), _LINE_CHARACTERS)]
    unit = parse_unit(description.unit)
    name = f"value [{description.unit}]" if unit and unit.scale == 1 and unit.symbol in ("V", "A", "W") else "value"
    return [
        f"# sample rate: {description.rate_hz!r} Hz",
        *(MARK + piece for piece in pieces),
        f"time_s,{name}",
    ]


def find_description(path: Path, lines: Sequence[str]) -> Description | None:
    """Read the description from the lines above the samples. None if powersig did not write the file."""
    encoded = "".join(match[1] for line in lines if (match := _LINE.match(line)))
    return Description.parse(path, load_json(path, unquote_to_bytes(encoded))) if encoded else None
