"""From a file to a trace and back: `opening` and `writers` are the doors, and `text` and `binary` the readers.

`migrations` holds all that the files of earlier releases need. docs/formats.md describes every format.
"""

from powersig.formats.binary.npy import find_captures
from powersig.formats.opening import open_trace, open_traces
from powersig.formats.text.table import Table, read_table, write_table
from powersig.formats.writers import check_suffix, write_trace

__all__ = [
    "Table",
    "check_suffix",
    "find_captures",
    "open_trace",
    "open_traces",
    "read_table",
    "write_table",
    "write_trace",
]
