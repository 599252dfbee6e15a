"""The sizes past which a file is refused. Each lies well above real use; docs/formats.md lists them."""

MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 4096
MAX_HEADER_LINES = 2000
MAX_HEADER_BYTES = 4 << 20
MAX_TABLE_BYTES = 256 << 20
MAX_METADATA_BYTES = 16 << 20
MAX_ARRAYS = 4096
MAX_DEPTH = 64
MAX_DEVICES = 1024
# Libraries unpack a stored piece, such as an HDF5 chunk, in one go.
MAX_PIECE_BYTES = 1 << 30

# Logs shrink 5 to 40 times and deflate can reach 1,032, so the ratio parts recordings from bombs at any size.
MAX_EXPANSION = 250
FREE_EXPANSION_BYTES = 64 << 20

BLOCK_SAMPLES = 262_144


def max_unpacked_bytes(packed_bytes: int) -> int:
    """Say how far compressed data may grow."""
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed_bytes)
