"""The folder that `reproduce` writes: a page and its JSON."""

import json
from pathlib import Path

from powersig.formats.files import atomic_write
from powersig.interop import plain
from powersig.report.reproduction_page import render_reproduction

FORMAT = "powersig-reproduction"
VERSION = 1


def save_reproduction(result: object, folder: Path) -> None:
    document = {"format": FORMAT, "format_version": VERSION, **plain(result)}
    files = {
        "reproduction.json": json.dumps(document, indent=1).encode(),
        "reproduction.html": render_reproduction(document),
    }
    for name, content in files.items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
