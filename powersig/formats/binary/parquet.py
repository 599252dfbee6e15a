"""Parquet tables. Needs the parquet extra."""

import io
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, Pairs, traces_from_arrays
from powersig.formats.channels import is_device, is_time, takes_turns
from powersig.formats.files import MAX_COLUMNS, MAX_METADATA_BYTES, check_expansion, excerpt, library_reading
from powersig.formats.streams import BLOCK_SAMPLES
from powersig.interop import import_extra
from powersig.trace import ReadOptions, Trace

_LOG_CELLS = 200_000
_BATCH_BYTES = 128 << 20


@reads("parquet", rb"PAR1[\0-\x1f]")
def read_parquet(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the columns. A table with text, dates or GPU numbers is a log, and follows the rules for text logs."""
    types = import_extra(path, "pyarrow.types", extra="parquet")
    with library_reading(path, "Parquet"), _opened(path) as file:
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
        if not 0 < len(names) <= MAX_COLUMNS:
            raise InputError(path, f"has {len(names):,} columns of single values", "Save one sample in each row")
        clocks = [*filter(is_time, numbers), *(field.name for field in schema if types.is_timestamp(field.type))][:1]
        batches = file.iter_batches(1024, columns=list({*clocks, *numbers}), use_threads=False)
        head = {name: np.asarray(batch[name]) for batch in islice(batches, 1) for name in batch.schema.names}
        turns = [name for name in numbers if head and takes_turns(head[name], (head[clock] for clock in clocks))]
    if names == numbers and not turns and not any(map(is_device, names)):
        arrays = [Array(name, length, partial(_column, path, name)) for name in names if not name.startswith("__index")]
        return traces_from_arrays(path, "parquet", arrays, options, alone, pairs)
    from powersig.formats.text.log import read_text

    # The rules for logs know a GPU's number by its name.
    titles = ["gpu_index" if [name] == turns[:1] and not is_device(name) else name for name in names]
    traces = read_text(path, options, alone, lambda _: _as_text(path, names, titles, pairs))
    return [replace(trace, format="parquet") for trace in traces]


def _opened(path: Path, **choices: Any) -> Any:
    limits = {"buffer_size": 1 << 20, "pre_buffer": False, "thrift_string_size_limit": MAX_METADATA_BYTES}
    parquet = import_extra(path, "pyarrow.parquet", extra="parquet")
    return parquet.ParquetFile(path, page_checksum_verification=True, **limits, **choices)


def _column(path: Path, name: str, first: int) -> Iterator[NDArray[Any]]:
    with library_reading(path, "Parquet"), _opened(path) as file:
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
    with library_reading(path, "Parquet"), _opened(path) as outline:
        groups = [outline.metadata.row_group(index) for index in range(outline.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        strings = [
            each for each in chunks if each.physical_type.endswith("BYTE_ARRAY") and each.path_in_schema in names
        ]
        # Most strings can be measured while they are still a dictionary. No other is longer than its chunk.
        loose = [each for each in strings if "DELTA_BYTE_ARRAY" in each.encodings or each.physical_type != "BYTE_ARRAY"]
        unmeasured = {each.path_in_schema for each in loose}
        longest = max((each.total_uncompressed_size for each in loose), default=0) * len(unmeasured)
        rows = max(min(_LOG_CELLS // len(names), _BATCH_BYTES // max(longest, 1)), 1)
        with _opened(path, read_dictionary=list({each.path_in_schema for each in strings} - unmeasured)) as file:
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                coded = [column for column in batch.columns if hasattr(column, "dictionary")]
                lengths = (compute.binary_length(column.dictionary).take(column.indices) for column in coded)
                size = sum(each.sum().as_py() or 0 for each in lengths) + sum(batch[name].nbytes for name in unmeasured)
                check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=(total := total + size))
                if size > _BATCH_BYTES:
                    raise InputError(path, "has strings that are too long for a log", "Save it without those columns")
                yield batch
