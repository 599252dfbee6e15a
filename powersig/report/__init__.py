"""Turn results into files for people to read: plots, self-contained pages, and the folders of reports."""

import json

from powersig.interop import plain


def as_json(result: object, indent: int = 1) -> bytes:
    return json.dumps(plain(result), indent=indent, allow_nan=False).encode() + b"\n"
