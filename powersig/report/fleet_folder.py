"""A fleet's folder: a report for each node, and the summary as a page and as JSON."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from powersig.audit.node.fleet import Fleet, FleetNode, NodeVerdict
from powersig.audit.signing.checking import PAGE
from powersig.audit.signing.keys import key_id, load_private_key
from powersig.errors import InputError
from powersig.formats.files import atomic_write
from powersig.interop import plain
from powersig.report import phrases
from powersig.report.folder import Report, as_json, check_folder, header, store
from powersig.report.page import render_page

FORMAT = "powersig-fleet"
VERSION = 1
_MOST_SHOWN = 3000


class FleetFolder:
    """Whatever can be refused is refused before any node is examined."""

    def __init__(self, folder: Path, key: str | os.PathLike[str] | None, nodes: Sequence[FleetNode]) -> None:
        self._folder, self._key = folder, None if key is None else load_private_key(key)
        self.signer = key_id(self._key.public_key()) if self._key else None
        self._places = _places(node.name for node in nodes)
        for place in ("", "nodes", *self._places.values()):
            check_folder(folder / place, ())
        ours = Path(os.path.realpath(folder))
        for path in (path for node in nodes for path in node.paths):
            theirs = Path(os.path.realpath(path))
            if ours.is_relative_to(theirs) or theirs.is_relative_to(ours / "nodes"):
                raise InputError(folder, f"would put reports among the inputs in {path}", "Name another folder")

    def add(self, node: NodeVerdict, report: Report) -> NodeVerdict:
        store(report, self._folder / self._places[node.node], self._key)
        return replace(node, report=f"{self._places[node.node]}/{PAGE}")

    def finish(self, fleet: Fleet) -> None:
        document = header(FORMAT, VERSION) | {"key_id": self.signer}
        page = render_page("fleet.html", fleet=fleet, document=document, say=phrases, most=_MOST_SHOWN)
        for name, content in (("fleet.json", as_json(document | plain(fleet))), ("fleet.html", page)):
            with atomic_write(self._folder / name) as stream:
                stream.write(content)


def _places(names: Iterable[str]) -> dict[str, str]:
    """A folder for each node, whose name is safe in a path and a link, and unlike the others in any case of letters."""
    places, taken = {}, set()
    for name in names:
        stem = "-".join(re.findall(r"[a-z0-9_]+", name.lower()))[-60:].strip("-") or "node"
        free = next(each for n in count(1) if (each := stem if n == 1 else f"{stem}-{n}") not in taken)
        taken.add(free)
        places[name] = f"nodes/{free}"
    return places
