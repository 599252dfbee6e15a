"""The SQLite file that Nsight Systems exports. Its times are nanoseconds, and its names lie in a table of their own."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.faults import library_reading
from powersig.simulation.timeline_events import Event, Timeline, mended

SIGNATURE = b"SQLite format 3\0"
MAX_ROWS = 5_000_000
_LONGEST_NAME_BYTES = 1 << 20
_KERNELS, _COPIES, _FILLS, _GRAPHS = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")
)
_STRINGS = "StringIds"
# By CUPTI's number for the kind of copy. The others stay within one GPU.
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA from host", 4: "AtoH to host", 10: "PtoP", 11: "HtoD", 12: "DtoH"}
_BY_NODE = "profile with `nsys profile --cuda-graph-trace=node`"


def sqlite_timeline(path: Path) -> Timeline:
    """The file is opened read-only, and no view in it is run."""
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    with library_reading(path, "SQLite"), closing(sqlite3.connect(address, uri=True)) as database:
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_NAME_BYTES)
        database.text_factory, database.row_factory = lambda data: data.decode(errors="replace"), sqlite3.Row
        tables = {row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE rootpage > 0")}

        def rows(table: str) -> Iterator[dict[str, Any]]:
            if table in tables:
                if database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > MAX_ROWS:
                    raise InputError(path, f"has over {MAX_ROWS:,} rows in {table}", "Profile fewer steps")
                yield from map(dict, database.execute(f"SELECT * FROM {table}"))

        if _STRINGS not in tables and _KERNELS not in tables:
            raise InputError(path, "is a database, but not of Nsight Systems", "Give what `nsys export` writes")
        strings = {row["id"]: str(row["value"]) for row in rows(_STRINGS)}
        events = [
            *(_event(row, strings.get(row.get("demangledName", row.get("shortName")), "")) for row in rows(_KERNELS)),
            *(_event(row, f"Memcpy {_DIRECTIONS.get(row.get('copyKind', 0), 'DtoD')}") for row in rows(_COPIES)),
            *(_event(row, "Memset") for row in rows(_FILLS)),
        ]
        graphs = [_event(row, "CUDA graph") for row in rows(_GRAPHS)]
    if not events and not graphs:
        raise InputError(path, "holds no GPU events", "Profile with `nsys profile --trace=cuda`")
    whole = f"{len(graphs):,} CUDA graphs were traced whole, so each counts as one unknown kernel; {_BY_NODE}"
    return mended(path, events + graphs, (whole,) if graphs else ())


def _event(row: dict[str, Any], name: str) -> Event:
    start_ns, end_ns = (math.nan if row[key] is None else row[key] for key in ("start", "end"))
    # Each process numbers its own contexts and streams.
    stream = (row.get("globalPid"), row.get("contextId"), row["streamId"]) if "streamId" in row else None
    return Event(start_ns / 1e3, (end_ns - start_ns) / 1e3, name, str(row.get("deviceId", "")), stream)
