"""NumPy's .npz, streamed member by member. It is also the single-file form that powersig writes."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from powersig.errors import InputError
from powersig.formats.arrays import Array, traces_from_arrays
from powersig.formats.description import Description, described_trace, load_json
from powersig.formats.faults import check_expansion, damaged, excerpt, library_reading
from powersig.formats.limits import MAX_ARRAYS, MAX_METADATA_BYTES
from powersig.formats.npy import header_arrays, read_header
from powersig.formats.stored import Stored
from powersig.trace import ReadOptions, Trace

DESCRIPTION_MEMBER = "powersig.json"


def read_all(path: Path, options: ReadOptions, alone: bool = False) -> list[Trace]:
    """Open an archive of arrays. Pickled members are passed over, never loaded."""
    arrays: list[Array] = []
    pairs, content = [], None
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not 0 < len(members) <= MAX_ARRAYS:
            cause = f"is a zip archive or a workbook with {len(members):,} NumPy arrays in it"
            raise InputError(path, cause, "Unpack it, or save the recording as CSV")
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=sum(m.file_size for m in members))
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                header = read_header(path, stream)
                if header.dtype.kind in "US" and math.prod(header.shape) == 1:
                    stream.seek(header.offset)
                    text = stream.read(400).decode("utf-32-le" if header.dtype.kind == "U" else "latin-1", "replace")
                    pairs.append((name, text.rstrip("\0")))
            if not header.dtype.hasobject and header.end != member.file_size:
                raise damaged(path, f"has an array, {excerpt(name)}, that is not as long as it says")
            whole = Stored(path, header.offset, header.dtype, 0, opener=partial(_opened, path, member.filename))
            arrays += header_arrays(name, header, whole)
        if DESCRIPTION_MEMBER in archive.namelist():
            with archive.open(DESCRIPTION_MEMBER) as stream:
                content = stream.read(MAX_METADATA_BYTES + 1)
    if content is None:
        return traces_from_arrays(path, "npz", arrays, options, alone, pairs)
    own, named = Description.parse(path, load_json(path, content)), {array.name: array for array in arrays}
    if not (samples := named.get("samples")):
        raise damaged(path, "has lost its samples")
    times = named["time_s"].read if "time_s" in named else None
    return [described_trace(path, "npz", own, options, length=samples.length, samples=samples.read, times=times)]


@contextmanager
def _opened(path: Path, member: str) -> Iterator[IO[bytes]]:
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream
