"""From a file to a trace and back. docs/formats.md describes every format and the rules for reading text."""

from powersig.formats.registry import open_trace, open_traces
from powersig.formats.stores import Capture, find_captures
from powersig.formats.table import Table, read_table, write_table
from powersig.formats.writers import check_suffix, write_trace

__all__ = [
    "Capture",
    "Table",
    "check_suffix",
    "find_captures",
    "open_trace",
    "open_traces",
    "read_table",
    "write_table",
    "write_trace",
]
