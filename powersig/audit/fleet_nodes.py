"""Work out which nodes a fleet has, and which files are each one's. docs/fleet.md describes the inputs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path

from powersig.audit.declaration import Declared
from powersig.audit.opening import ReferenceChoice
from powersig.corpus.cache import recording_files
from powersig.corpus.sources import store_entries
from powersig.errors import InputError
from powersig.formats import Table, read_table
from powersig.formats.files import listing, reading
from powersig.trace import ReadOptions

_TERMS = ("declared", "reference", "timezone")
_COLUMNS = ("node", "path", *_TERMS)
_OF_MANIFESTS = ("device", *(each.name for each in fields(ReadOptions)))


@dataclass(frozen=True)
class FleetNode:
    """One audit of a fleet. Paths are absolute, as a worker has its own folder. A term that is None is the fleet's."""

    name: str
    paths: tuple[Path, ...]
    declared: Declared | None = None
    reference: ReferenceChoice = None
    timezone: str | None = None

    def inputs(self, options: ReadOptions) -> list[Path]:
        """What `verify` would be given. A folder of plain files stands for those."""
        if not self.paths:
            raise InputError(self.name, "has no recording", "Name its file or folder in the column `path`")
        return [each for path in self.paths for each in _expanded(path, options)]


def list_nodes(inputs: Iterable[str | os.PathLike[str]]) -> tuple[list[FleetNode], list[str]]:
    """Each input is one node, unless it is a list of nodes. Also gives the warnings about such lists."""
    nodes, warnings, single = list[FleetNode](), list[str](), list[Path]()
    for path in map(Path, inputs):
        if table := _list_in(path):
            warnings += [f"{path}: {warning}" for warning in (*table.warnings, *_unread_columns(table))]
            nodes += _listed(table)
        else:
            single.append(path)
    stems = Counter(map(_stem, single))
    nodes += [FleetNode(_stem(each) if stems[_stem(each)] == 1 else str(each), (each.absolute(),)) for each in single]
    if not nodes:
        raise InputError("nodes", "is empty", "Name each node's log, manifest or folder, or a list of nodes")
    if repeated := [name for name, count in Counter(node.name for node in nodes).items() if count > 1]:
        raise InputError(listing(repeated, 5), "is given more than once", "Name each node once")
    return nodes, warnings


def _stem(path: Path) -> str:
    whole = Path(os.path.abspath(path))  # noqa: PTH100 - unlike Path.resolve, it keeps a link's own name
    if os.path.isdir(whole):  # noqa: PTH112 - unlike Path.is_dir, it does not raise on a name that cannot exist
        return whole.name
    return whole.parent.name if whole.name == "manifest.csv" else Path(whole.name.removesuffix(".gz")).stem


def _list_in(path: Path) -> Table | None:
    with suppress(InputError):  # then it is one node that cannot be read, which is reported in its turn
        table = read_table(path, key_columns={"path"})
        return table if table and "node" in table.columns else None
    return None


def _unread_columns(table: Table) -> Iterator[str]:
    """A site's inventory has columns of its own. One that was meant to change an audit must not be passed over."""
    for name in (name for name in table.columns if name not in _COLUMNS):
        if name in _OF_MANIFESTS:
            raise InputError(table.source, f"has the column {name!r}", "Put that in a manifest of the node's own")
        for meant in get_close_matches(name, _TERMS, 1):
            raise InputError(table.source, f"has the unknown column {name!r}", f"Call it `{meant}`, or remove it")
        yield f"the column {name!r} is not read"


def _listed(table: Table) -> Iterator[FleetNode]:
    """The rows of one node are one audit, so they cannot disagree about its terms."""
    if not table.rows:
        raise InputError(table.source, "has a header and no rows", "Add a row for each node")
    folder, rows = Path(table.source).absolute().parent, defaultdict[str, list[dict[str, str]]](list)
    for row, line in zip(table.rows, table.lines, strict=True):
        if not row["node"]:
            raise InputError(f"{table.source}, line {line}", "names no node", "Fill in the column `node`")
        rows[row["node"]].append(row)
    for name, own in rows.items():
        said = {column: {row[column] for row in own if row.get(column)} for column in _TERMS}
        if torn := [column for column, values in said.items() if len(values) > 1]:
            raise InputError(table.source, f"gives {name} more than one `{torn[0]}`", "Give each node one")
        declared, reference, timezone = (min(said[column], default=None) for column in _TERMS)
        node = FleetNode(name, tuple(_beside(folder, row["path"]) for row in own if row["path"]), timezone=timezone)
        yield replace(
            node,
            declared=_beside(folder, declared) if declared and Path(declared).suffix else declared,
            reference=_beside(folder, reference) if reference else None,
        )


def _beside(folder: Path, cell: str) -> Path:
    return folder / (cell if os.path.lexists(folder / cell) else cell.replace("\\", "/"))  # as written on Windows


def _expanded(path: Path, options: ReadOptions) -> list[Path]:
    with reading(path):
        if not path.is_dir() or (path / "manifest.csv").exists() or store_entries(path, options):
            return [path]
        found = sorted(each for each in path.iterdir() if not each.name.startswith("."))
        sidecars = {file for each in found if each.is_file() for file in recording_files(each) if file != each}
    if not found:
        raise InputError(path, "is an empty folder", "Put the node's logs in it")
    return [each for each in found if each not in sidecars]
