"""Parquet tables. Needs the parquet extra."""

import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.arrays import Array, trace_from_arrays
from powersig.formats.channels import is_device
from powersig.formats.faults import check_expansion, import_extra, library_reading
from powersig.formats.limits import BLOCK_SAMPLES, MAX_COLUMNS, MAX_METADATA_BYTES
from powersig.formats.text.reader import read_chunks
from powersig.trace import ReadOptions, Trace

_LOG_CELLS = 200_000


def read(path: Path, options: ReadOptions) -> Trace:
    """Open one column. A table with text, dates or GPU numbers is a log, and follows the rules for text logs."""
    types = import_extra(path, "pyarrow.types", extra="parquet")
    with library_reading(path, "Parquet"), _opened(path) as file:
        schema, length = file.schema_arrow, file.metadata.num_rows
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=sum(g.total_byte_size for g in groups))
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=length)
        pairs = [(key.decode(), value[:200].decode(errors="replace")) for key, value in (schema.metadata or {}).items()]
        flat = [field for field in schema if not types.is_nested(field.type) and not types.is_binary(field.type)]
        names = [field.name for field in flat]
        is_log = any(is_device(f.name) or not (types.is_integer(f.type) or types.is_floating(f.type)) for f in flat)
    if not 0 < len(names) <= MAX_COLUMNS:
        raise InputError(path, f"has {len(names):,} columns of single values", "Save one sample in each row")
    if is_log:
        return replace(read_chunks(path, _as_text(path, names, pairs), options, []), format="parquet")
    arrays = [Array(name, length, partial(_column, path, name)) for name in names if not name.startswith("__index")]
    return trace_from_arrays(path, "parquet", arrays, options, pairs=pairs)


def _opened(path: Path) -> Any:
    return import_extra(path, "pyarrow.parquet", extra="parquet").ParquetFile(
        path,
        buffer_size=1 << 20,
        pre_buffer=False,
        thrift_string_size_limit=MAX_METADATA_BYTES,
        page_checksum_verification=True,
    )


def _column(path: Path, name: str, first: int) -> Iterator[NDArray[Any]]:
    with library_reading(path, "Parquet"), _opened(path) as file:
        count = 0
        for batch in file.iter_batches(BLOCK_SAMPLES, columns=[name], use_threads=False):
            if count + len(batch) > first:
                yield batch.column(0).to_numpy(zero_copy_only=False)[max(first - count, 0) :]
            count += len(batch)
        if count != file.metadata.num_rows:
            raise ValueError(f"{count:,} of {file.metadata.num_rows:,} rows can be read")


def _as_text(path: Path, names: list[str], pairs: list[tuple[str, str]]) -> Iterator[bytes]:
    arrow, csv = (import_extra(path, module, extra="parquet") for module in ("pyarrow", "pyarrow.csv"))
    yield "".join(f"# {key}: {value}\n" for key, value in pairs if (key + value).isprintable()).encode()
    with library_reading(path, "Parquet"), _opened(path) as file:
        for number, batch in enumerate(file.iter_batches(_LOG_CELLS // len(names), columns=names, use_threads=False)):
            columns, titles = list(batch.columns), list(batch.schema.names)
            for index, column in enumerate(columns):
                # A duration would be written as a bare count.
                if arrow.types.is_duration(column.type):
                    titles[index] += f" [{column.type.unit}]"
            text = io.BytesIO()
            csv.write_csv(arrow.table(columns, titles), text, csv.WriteOptions(include_header=number == 0))
            yield text.getvalue().decode(errors="replace").encode()
