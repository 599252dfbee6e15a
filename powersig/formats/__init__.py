"""From a file to a trace and back: `opening` and `own` are the doors, and `text` and `binary` the readers.

`migrations` holds all that the files of earlier releases need. docs/formats.md describes every format.
"""

from powersig.formats.binary.npy import find_captures
from powersig.formats.opening import open_trace, open_traces
from powersig.formats.own import check_suffix, write_trace
from powersig.formats.text.table import Table, read_table, write_table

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
