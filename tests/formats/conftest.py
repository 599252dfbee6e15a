import pytest

from powersig import ReadOptions, open_traces
from tests.formats.helpers import read


@pytest.fixture
def text(tmp_path):
    """Save text or bytes, and read the file as a recording."""

    def save_and_read(content, **options):
        path = tmp_path / "recording.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return save_and_read


@pytest.fixture
def node(tmp_path):
    """Save text or bytes, and open every device of the file."""

    def save_and_open(content, **options):
        (tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_traces(tmp_path / "log.csv", ReadOptions(**options))

    return save_and_open
