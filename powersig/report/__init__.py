"""Turn results into files for people to read: plots, self-contained pages, and the folders of reports."""

import json
from collections.abc import Mapping
from pathlib import Path

from powersig.formats.files import atomic_write
from powersig.interop import plain


def as_json(result: object, indent: int = 1) -> bytes:
    return json.dumps(plain(result), indent=indent, allow_nan=False).encode() + b"\n"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
