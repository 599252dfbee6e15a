"""A cut or corrupted file gives a result or a clean error, in bounded memory. So does one past a limit."""

import gzip
import io
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powersig import ReadOptions
from powersig.errors import InputError
from powersig.formats import files, open_trace, read_table, write_trace
from tests.formats.helpers import read
from tests.formats.makers import MAKERS, SAMPLES
from tests.formats.test_dialects import IN_VOLTS
from tests.formats.test_telemetry import SEVERAL, log

OWN = [".npz", ".wav", ".csv"]
LOGS = {name: log(*form, gpus=2, count=8).encode() for name, form in SEVERAL.items()}
TEXTS = [*(each if isinstance(each, bytes) else each.encode() for each in IN_VOLTS.values()), *LOGS.values()]
PLACES = st.floats(0, 1, exclude_max=True)
JUNK = st.sampled_from([b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\n", b",", b'"', b"e99", b"-", b" "]) | st.binary(
    max_size=4
)
EDITS = st.lists(st.tuples(PLACES, JUNK), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name, make in MAKERS.items():
        make(folder / name)
    for suffix in OWN:
        write_trace(open_trace(folder / "mat4"), folder / f"own{suffix}")
    return folder


@contextmanager
def bounded_memory(megabytes=64):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def edited(content, edits):
    content = bytearray(content)
    for place, junk in edits:
        # Squaring aims most edits at the header, where they do most harm.
        start = int(place**2 * len(content))
        content[start : start + len(junk)] = junk
    return bytes(content)


NAMES = [*MAKERS, *(f"own{suffix}" for suffix in OWN)]


@pytest.mark.parametrize("name", NAMES)
@given(place=PLACES)
def test_a_cut_file_is_noted_or_is_refused(folder, name, place):
    content = (folder / name).read_bytes()
    kept = content[: int(place * len(content))]
    (folder / "cut").write_bytes(kept)
    with suppress(InputError):
        got = read(folder / "cut")
        np.testing.assert_allclose(got.samples[:-1], SAMPLES[: len(got.samples) - 1], atol=1e-9)
        # A file that ends with a whole line or segment is a valid shorter file.
        is_valid = ("text" in name and kept.endswith((b"\n", b"\n\0"))) or content[len(kept) :].startswith(b"TDSm")
        is_noted = "cut-short" in [note.kind for note in got.trace.notes]
        assert len(got.samples) == len(SAMPLES) or is_valid or is_noted


@pytest.mark.parametrize("name", NAMES)
@given(edits=EDITS)
def test_a_corrupted_file_never_crashes(folder, name, edits):
    (folder / "bad").write_bytes(edited((folder / name).read_bytes(), edits))
    with bounded_memory(), suppress(InputError):
        got = read(folder / "bad")
        assert 0 < got.trace.rate_hz < np.inf and np.isfinite(got.times_s).all()


@pytest.mark.parametrize("seed", range(4))
def test_corrupted_text_never_crashes(folder, seed):
    rng, outcomes = np.random.default_rng(seed), set()
    for content in TEXTS * 2:
        edits = [(rng.random(), bytes(rng.choice(list(b'\n\n,,;"\t -.e9:#x\0\xff'), 2).tolist())) for _ in range(3)]
        (folder / "bad").write_bytes(edited(content, edits)[: rng.integers(1, 2 * len(content))])
        with suppress(InputError):
            read_table(folder / "bad", key_columns=["time", "index", "timestamp"])
        try:
            outcomes.add(read(folder / "bad", rate_hz=1 if content in LOGS.values() else None).trace.format)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"text", "refused"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"1" * 3 * files.MAX_LINE_BYTES, "longer"),
        (lambda: b"1.5\n" * 5000 + b"1" * (files.MAX_LINE_BYTES + 9) + b"\n", "longer"),
        (lambda: (b"1.5," * (files.MAX_COLUMNS + 9) + b"\n") * 3, "4,096 columns"),
        (lambda: b"a remark\n" * (files.MAX_HEADER_LINES + 500) + b"1.5\n" * 9, "2,000"),
        (lambda: b"".join(b"key%d,1\n" % n for n in range(9999)), "2,000"),
        (lambda: gzip.compress(b"1.5\n" * 3_000_000), "unpacks"),
    ],
    ids=range(6),
)
def test_text_past_a_limit_is_refused(text, monkeypatch, content, cause):
    monkeypatch.setattr(files, "FREE_EXPANSION_BYTES", 1 << 19)
    with pytest.raises(InputError, match=cause):
        text(content(), rate_hz=1)


def test_arrays_that_claim_to_be_huge_are_refused_without_allocating(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("power", (10**12,), "f4", chunks=(1000,))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**11, 2)})
    (tmp_path / "a.npy").write_bytes(header.getvalue() + bytes(80))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "power.npy")
    for name, cause in (("a.h5", "unpacks"), ("a.npy", "cut short"), ("a.npz", "long")):
        with bounded_memory(8), pytest.raises(InputError, match=cause):
            read(tmp_path / name, rate_hz=1)


@pytest.mark.parametrize(
    ("kind", "saving"),
    [
        (pa.string(), {}),
        (pa.large_string(), {}),
        (pa.string(), {"use_dictionary": False, "column_encoding": {"gpu": "DELTA_BYTE_ARRAY"}}),
        (pa.binary(50_000), {}),
    ],
)
def test_a_small_parquet_file_of_long_strings_is_refused(tmp_path, kind, saving):
    names = pa.chunked_array([pa.array(["x" * 50_000] * 50, kind)] * 120)
    pq.write_table(pa.table({"gpu": names, "power": np.ones(6000)}), tmp_path / "a", compression="zstd", **saving)
    assert (tmp_path / "a").stat().st_size < 20_000
    with bounded_memory(), pytest.raises(InputError, match=r"unpacks|strings"):
        read(tmp_path / "a", rate_hz=1)


def test_long_strings_within_records_are_refused_unread(tmp_path):
    names = pa.DictionaryArray.from_arrays(pa.array(np.zeros(20_000, "i4")), pa.array(["x" * 100_000]))
    table = pa.table({"gpu": pa.StructArray.from_arrays([names], ["name"]), "power": np.ones(20_000)})
    pq.write_table(table, tmp_path / "a", store_schema=False)
    with pytest.raises(InputError, match="'gpu'"):
        read(tmp_path / "a", rate_hz=1)


def test_deeply_nested_hdf5_groups_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/" * 3000 + "power"] = SAMPLES
    with bounded_memory(8), pytest.raises(InputError, match="nested"):
        read(tmp_path / "a.h5", rate_hz=1)


@pytest.mark.parametrize("rate_hz", [1e300, 1e-300, 0, np.nan])
def test_a_rate_that_no_instrument_has_is_refused(rate_hz):
    with pytest.raises(InputError, match=r"^--rate"):
        ReadOptions(rate_hz=rate_hz)
