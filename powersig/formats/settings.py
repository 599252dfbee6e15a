"""Small files that people write by hand: TOML, or JSON."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.faults import reading
from powersig.formats.text.source import NotTextError, text_chunks

_MAX_BYTES = 4 << 20
# tomllib's time and memory grow with the parts of the longest dotted key times those of all keys.
_MAX_KEY_WORK = 20_000_000


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read TOML, or a JSON object, in any encoding that a text editor saves."""
    file, text, mend = Path(path), "", "Check it against the example in docs/"
    with reading(file):
        if file.is_dir() or file.stat().st_size > _MAX_BYTES:
            raise InputError(path, "is not a small text file", "Name a TOML file")
        try:
            for chunk in text_chunks(file, []):
                if len(text := text + chunk.decode()) > _MAX_BYTES:
                    raise InputError(path, "unpacks to more than a small text file", "Name a TOML file")
        except NotTextError as error:
            raise InputError(path, "is not a text file", "Name a TOML file") from error
    is_json = text.lstrip().startswith("{")
    parts = [line.count(".") + 1 for line in text.split("\n")]
    if not is_json and max(parts) * sum(parts) > _MAX_KEY_WORK:
        raise InputError(path, f"has a key or line of {max(parts):,} dotted parts, which is past the limit", mend)
    try:
        found: dict[str, Any] = json.loads(text) if is_json else tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(path, f"is not {'JSON' if is_json else 'TOML'} ({error})", mend) from error
    return found
