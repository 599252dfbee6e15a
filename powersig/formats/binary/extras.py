"""The formats that other projects' libraries parse, each an extra: HDF5, Parquet and National Instruments' TDMS."""

import io
import logging
import math
import re
import struct
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import files
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, Pairs, split_lanes, traces_from_arrays
from powersig.formats.channels import is_device, is_time, takes_turns
from powersig.formats.facts import simplify
from powersig.formats.files import check_expansion, damaged, excerpt, library_reading
from powersig.formats.streams import BLOCK_SAMPLES
from powersig.interop import import_extra
from powersig.trace import Note, ReadOptions, Trace

# Keysight and netCDF store counts, with these attributes to turn them into the unit.
_SCALES, _OFFSETS = ("yinc", "scalefactor"), ("yorg", "addoffset")

_LOG_CELLS = 200_000
_BATCH_BYTES = 128 << 20

_SECONDS_TO_1970 = 2_082_844_800  # from 1904
# In a segment's metadata: an object's path, or the name of a property of timing after its length.
_TOKEN = re.compile(rb"((?:/'(?:[^'\0]|'')*+'){1,2})|(?:[\x0c\r]\0\0\0|\0\0\0[\x0c\r])wf_(?:increment|start_time)")


@reads("hdf5", rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n")
def read_hdf5(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Also MAT 7.3. Rate and unit may be attributes of a dataset or of a group above it, or datasets of one value."""
    h5py = import_extra(path, "h5py", extra="hdf5")
    arrays: list[Array] = []
    pairs: list[tuple[str, str]] = []
    names: list[str] = []

    def enlist(name: str) -> None:
        names.append(name)
        if len(names) > files.MAX_ARRAYS or name.count("/") >= files.MAX_DEPTH:
            cause = f"holds more than {files.MAX_ARRAYS:,} objects, or groups nested more than {files.MAX_DEPTH} deep"
            raise InputError(path, cause, "Save the recording in a file of its own")

    with library_reading(path, "HDF5"), h5py.File(path, "r") as file:
        # Visiting follows no link to another file.
        file.visit(enlist)
        for name in names:
            dataset = file[name]
            if not isinstance(dataset, h5py.Dataset) or not dataset.size or name.startswith("#"):
                continue
            if dataset.external or dataset.is_virtual:
                raise InputError(path, f"keeps {excerpt(name)} in other files", "Save a copy that holds its own data")
            stated = _attributes(dataset)
            if dict(stated).get("MATLAB_class") == "char":
                letters = dataset[()].ravel() if dataset.size <= 100 else ()
                pairs.append((name.rpartition("/")[2], "".join(map(chr, letters))))
            elif dataset.size == 1 and dataset.dtype.kind in "SO":
                pairs.append((name.rpartition("/")[2], _text(dataset[()])))
            else:
                arrays += _hdf5_arrays(path, h5py, name, dataset, stated)
    return traces_from_arrays(path, "hdf5", arrays, options, alone, pairs)


def _hdf5_arrays(path: Path, h5py: Any, name: str, dataset: Any, stated: tuple[tuple[str, str], ...]) -> list[Array]:
    check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=dataset.nbytes)
    if math.prod(dataset.chunks or ()) * dataset.dtype.itemsize > files.MAX_PIECE_BYTES:
        raise InputError(
            path, f"has chunks of more than {files.MAX_PIECE_BYTES >> 30} GB", "Save it with smaller chunks"
        )
    known = {simplify(key): value for key, value in reversed(stated)}
    is_counts = dataset.dtype.kind in "iu"
    scale = next((float(known[key]) for key in _SCALES if key in known and is_counts), 1.0)
    offset = next((float(known[key]) for key in _OFFSETS if key in known and is_counts), 0.0)
    fill = float(known["fillvalue"]) if "fillvalue" in known and dataset.dtype.kind in "fiu" else None
    shape, chunk = dataset.shape, dataset.chunks
    # The library gives a fill value for whatever was set aside and never written, as when the writer died.
    is_holed = chunk and dataset.id.get_num_chunks() < np.prod(np.ceil(np.divide(shape, chunk)))
    notes = (Note("lost-samples", f"parts of {excerpt(name)} were never written"),) if is_holed else ()

    def values(column: str, axis: int, lane: int, first: int) -> Iterator[NDArray[Any]]:
        with library_reading(path, "HDF5"), h5py.File(path, "r") as file:
            source = file[name].fields(column) if column else file[name]
            for start in range(first, max(shape, default=1), BLOCK_SAMPLES):
                span = slice(start, start + BLOCK_SAMPLES)
                where = tuple(span if side == axis else min(lane, size - 1) for side, size in enumerate(shape))
                piece = np.atleast_1d(source[where])
                yield piece if fill is None else np.where(piece == fill, np.nan, piece)

    types = {column: dataset.dtype[column] for column in dataset.dtype.names or ()} or {"": dataset.dtype}
    return [
        replace(array, pairs=stated, scale=scale, offset=offset, notes=notes)
        for column, dtype in types.items()
        if dtype.kind in "fiu" and column not in ("real", "imag")
        for array in split_lanes(f"{name}/{column}".rstrip("/"), shape, partial(partial, values, column))
    ]


def _attributes(node: Any) -> tuple[tuple[str, str], ...]:
    """List the single-valued attributes of a dataset, then those of each group above it."""
    singles = [key for key in node.attrs if math.prod(node.attrs.get_id(key).shape or ()) == 1]
    own = tuple((str(key), _text(node.attrs[key])) for key in singles if node.attrs.get_id(key).dtype.kind in "fiuSO")
    return own if node.name == "/" else own + _attributes(node.parent)


def _text(value: Any) -> str:
    value = np.asarray(value).ravel().tolist()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


@reads("parquet", rb"PAR1[\0-\x1f]")
def read_parquet(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the columns. A table with text, dates or GPU numbers is a log, and follows the rules for text logs."""
    types = import_extra(path, "pyarrow.types", extra="parquet")
    with library_reading(path, "Parquet"), _parquet_file(path) as file:
        schema, length = file.schema_arrow, file.metadata.num_rows
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=max(size, length))
        pairs = [(key.decode(), value[:200].decode(errors="replace")) for key, value in (schema.metadata or {}).items()]
        blobs = (types.is_nested, types.is_binary, types.is_fixed_size_binary)
        names = [f.name for f in schema if is_device(f.name) or not any(is_blob(f.type) for is_blob in blobs)]
        numbers = [field.name for field in schema if types.is_integer(field.type) or types.is_floating(field.type)]
        if nested := [field.name for field in schema if field.name in names and types.is_nested(field.type)]:
            cause = f"has lists or records in its column {excerpt(nested[0])!r}"
            raise InputError(path, cause, "Save one GPU's number or name in each row")
        if not 0 < len(names) <= files.MAX_COLUMNS:
            raise InputError(path, f"has {len(names):,} columns of single values", "Save one sample in each row")
        clocks = [*filter(is_time, numbers), *(field.name for field in schema if types.is_timestamp(field.type))][:1]
        batches = file.iter_batches(1024, columns=sorted({*clocks, *numbers}), use_threads=False)
        head = {name: np.asarray(batch[name]) for batch in islice(batches, 1) for name in batch.schema.names}
        turns = [name for name in numbers if head and takes_turns(head[name], (head[clock] for clock in clocks))]
    if names == numbers and not turns and not any(map(is_device, names)):
        kept = [name for name in names if not name.startswith("__index")]
        arrays = [Array(name, length, partial(_parquet_values, path, name)) for name in kept]
        return traces_from_arrays(path, "parquet", arrays, options, alone, pairs)
    from powersig.formats.text.log import read_text

    # The rules for logs know a GPU's number by its name.
    titles = ["gpu_index" if [name] == turns[:1] and not is_device(name) else name for name in names]
    traces = read_text(path, options, alone, lambda _: _as_text(path, names, titles, pairs))
    return [replace(trace, format="parquet") for trace in traces]


def _parquet_file(path: Path, **choices: Any) -> Any:
    limits = {"buffer_size": 1 << 20, "pre_buffer": False, "thrift_string_size_limit": files.MAX_METADATA_BYTES}
    parquet = import_extra(path, "pyarrow.parquet", extra="parquet")
    return parquet.ParquetFile(path, page_checksum_verification=True, **limits, **choices)


def _parquet_values(path: Path, name: str, first: int) -> Iterator[NDArray[Any]]:
    with library_reading(path, "Parquet"), _parquet_file(path) as file:
        count = 0
        for batch in file.iter_batches(BLOCK_SAMPLES, columns=[name], use_threads=False):
            if count + len(batch) > first:
                yield batch.column(0).to_numpy(zero_copy_only=False)[max(first - count, 0) :]
            count += len(batch)
        if count != file.metadata.num_rows:
            raise ValueError(f"{count:,} of {file.metadata.num_rows:,} rows can be read")


def _as_text(path: Path, names: list[str], titles: list[str], pairs: Pairs) -> Generator[bytes]:
    arrow, csv = (import_extra(path, module, extra="parquet") for module in ("pyarrow", "pyarrow.csv"))
    yield "".join(f"# {key}: {value}\n" for key, value in pairs if (key + value).isprintable()).encode()
    for number, batch in enumerate(_batches(path, names)):
        with library_reading(path, "Parquet"):
            # A duration would be written as a bare count.
            units = [f" [{field.type.unit}]" if arrow.types.is_duration(field.type) else "" for field in batch.schema]
            table = arrow.table(batch.columns, [title + unit for title, unit in zip(titles, units, strict=True)])
            csv.write_csv(table, text := io.BytesIO(), csv.WriteOptions(include_header=number == 0))
        yield text.getvalue().decode(errors="replace").encode()


def _batches(path: Path, names: list[str]) -> Iterator[Any]:
    """Read rows in bounded memory, though one stored string can stand for those of a million rows."""
    compute, total = import_extra(path, "pyarrow.compute", extra="parquet"), 0
    with library_reading(path, "Parquet"), _parquet_file(path) as outline:
        groups = [outline.metadata.row_group(index) for index in range(outline.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        strings = [c for c in chunks if c.physical_type.endswith("BYTE_ARRAY") and c.path_in_schema in names]
        # Most strings can be measured while they are still a dictionary. No other is longer than its chunk.
        loose = [each for each in strings if "DELTA_BYTE_ARRAY" in each.encodings or each.physical_type != "BYTE_ARRAY"]
        unmeasured = {each.path_in_schema for each in loose}
        longest = max((each.total_uncompressed_size for each in loose), default=0) * len(unmeasured)
        rows = max(min(_LOG_CELLS // len(names), _BATCH_BYTES // max(longest, 1)), 1)
        with _parquet_file(path, read_dictionary=list({each.path_in_schema for each in strings} - unmeasured)) as file:
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                coded = [column for column in batch.columns if hasattr(column, "dictionary")]
                lengths = (compute.binary_length(column.dictionary).take(column.indices) for column in coded)
                size = sum(each.sum().as_py() or 0 for each in lengths) + sum(batch[name].nbytes for name in unmeasured)
                check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=(total := total + size))
                if size > _BATCH_BYTES:
                    raise InputError(path, "has strings that are too long for a log", "Save it without those columns")
                yield batch


class _BoundedFile(io.BufferedReader):
    """Never sets aside more memory for a read than the file could fill, whatever a damaged length asks for."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, Path(self.name).stat().st_size) if size and size > 1 << 20 else size)


@reads("tdms", rb"TDSm.\0\0\0")
def read_tdms(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the channels of real numbers. They are named `group/channel` where there are several groups."""
    with _tdms_file(path) as file:
        groups, arrays = [group for group in file.groups() if group.channels()], []
        members = {f"{g.name}/{c.name}" if groups[1:] else c.name: (g, c) for g in groups for c in g.channels()}
        history, is_whole = _segments(path, [channel.path for _, channel in members.values()])
        cut = () if is_whole else (Note("cut-short", "the last segment is cut short; reading what it holds"),)
        for name, (group, channel) in members.items():
            if len(channel) > path.stat().st_size:
                raise damaged(path, "is cut short, or claims more samples than it could hold")
            if channel.dtype.kind in "fiuM" and len(channel):
                stated = [*channel.properties.items(), *group.properties.items(), *file.properties.items()]
                pairs = (("unit", "ns"),) * (channel.dtype.kind == "M") + tuple((k, str(v)) for k, v in stated)
                values = partial(_tdms_values, path, group.name, channel.name)
                array = Array(name, len(channel), values, pairs, notes=cut)
                arrays.append(_dated(path, array, channel.properties, history[channel.path]))
            elif name == options.channel:
                raise InputError(path, f"has no real numbers in its channel {name!r}", "Choose another channel")
    return [replace(each, channels=(*members,)) for each in traces_from_arrays(path, "tdms", arrays, options, alone)]


def _segments(path: Path, owners: list[str]) -> tuple[dict[str, dict[str, list[float]]], bool]:
    """List each channel's increments and start times, and say whether the file ends with a whole segment.

    npTDMS keeps only a property's last value, and passes silently over a segment that is cut within its first bytes.
    """
    read_property = import_extra(path, "nptdms.tdms_segment", extra="tdms").read_property
    history: dict[str, dict[str, list[float]]] = {owner: defaultdict(list) for owner in owners}
    position, size = 0, path.stat().st_size
    with _BoundedFile(io.FileIO(str(path))) as stream:
        while len(lead := stream.read(28)) == 28:
            order = ">" if lead[4] & 0x40 else "<"
            segment_bytes, metadata_bytes = struct.unpack(f"{order}2Q", lead[12:])
            metadata, stated = stream.read(min(metadata_bytes, segment_bytes)), None
            for match in _TOKEN.finditer(metadata) if len(metadata) == metadata_bytes else ():
                if match[1]:
                    stated = history.get(match[1].decode(errors="replace"))
                elif stated is not None:
                    key, value = read_property(io.BytesIO(metadata[match.start() : match.end() + 99]), order)
                    if isinstance(value, float) or hasattr(value, "seconds"):
                        number = value if isinstance(value, float) else value.seconds + value.second_fractions / 2**64
                        stated[key].append(float(number))
            position += 28 + segment_bytes
            stream.seek(min(position, size))
    return history, position == size


def _dated(path: Path, array: Array, last: dict[str, Any], history: dict[str, list[float]]) -> Array:
    """Date a channel, and refuse or note one whose segments do not make one even run."""
    steps_s, starts_s = history["wf_increment"], history["wf_start_time"]
    if steps_s and not math.isclose(min(steps_s), max(steps_s), rel_tol=1e-4):
        cause = f"changes its rate: {excerpt(array.name)} has steps of {min(steps_s):g} to {max(steps_s):g} s"
        raise InputError(path, cause, "Save each rate in a file of its own")
    # One percent allows for a host's clock that is not the converter's.
    filled = array.length - min(last.get("wf_samples", 0), array.length)
    if steps_s and starts_s and starts_s[-1] - starts_s[0] > 1.01 * steps_s[0] * filled:
        detail = f"the segments of {excerpt(array.name)} span more time than its samples fill"
        array = replace(array, notes=(*array.notes, Note("lost-samples", detail)))
    start_s = starts_s[0] - _SECONDS_TO_1970 + last.get("wf_start_offset", 0) if starts_s else 0.0
    return replace(array, start_s=max(start_s, 0.0))


@contextmanager
def _tdms_file(path: Path) -> Iterator[Any]:
    nptdms = import_extra(path, "nptdms", extra="tdms")
    # It prints its own warnings, which are reported here as the trace's.
    nptdms.log.log_manager.set_level(logging.ERROR)
    with library_reading(path, "TDMS"), _BoundedFile(io.FileIO(str(path))) as stream:
        yield nptdms.TdmsFile.open(stream)


def _tdms_values(path: Path, group: str, name: str, first: int) -> Iterator[NDArray[Any]]:
    with _tdms_file(path) as file:
        for chunk in file[group][name].data_chunks():
            for start in range(max(first - chunk.offset, 0), len(chunk), BLOCK_SAMPLES):
                values = chunk[start : start + BLOCK_SAMPLES]
                yield values.astype("M8[ns]").view(np.int64) if values.dtype.kind == "M" else values
