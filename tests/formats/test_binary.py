import json
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

from powersig.errors import InputError
from powersig.formats import find_captures, open_trace
from powersig.formats.binary import binary_formats, reads
from powersig.formats.binary.arrays import Array, Stored, traces_from_arrays
from powersig.trace import ReadOptions
from tests.formats.helpers import read
from tests.formats.makers import MAKERS, RATE_HZ, SAMPLES


@pytest.fixture
def path(tmp_path):
    """A name with no suffix, since formats are known by their content."""
    return tmp_path / "recording"


@pytest.mark.parametrize("name", MAKERS)
def test_every_format_keeps_the_contract(path, name):
    MAKERS[name](path)
    got = read(path)
    np.testing.assert_allclose(got.samples, SAMPLES, atol=1e-12)
    assert (got.trace.rate_hz, got.segments, got.uneven) == (pytest.approx(RATE_HZ), 1, False)
    assert not got.warns("cut")
    part = read(path, start_s=0.00201, end_s=0.00401, channel=got.trace.channel, sensor="meter")
    np.testing.assert_allclose(part.samples, SAMPLES[101:201], atol=1e-12)
    assert part.trace.sensor == "meter"
    with pytest.raises(InputError, match="--rate"):
        read(path, rate_hz=2 * RATE_HZ)
    with pytest.raises(InputError, match="nonesuch"):
        read(path, channel="nonesuch")


def test_every_registered_format_has_a_maker(path):
    found = set()
    for make in MAKERS.values():
        path.unlink(missing_ok=True)
        make(path)
        found.add(open_trace(path).format)
    assert found == {*binary_formats(), "text"}


def test_one_function_adds_a_format(path, request):
    request.addfinalizer(lambda: binary_formats().pop("acme"))

    @reads("acme", rb"ACME")
    def read_acme(path, options, alone):
        count = (path.stat().st_size - 4) // 2
        array = Array("current", count, Stored(path, 4, np.dtype("<i2"), count))
        return traces_from_arrays(path, "acme", [array], options, alone, [("rate", "1 MHz")])

    path.write_bytes(b"ACME" + np.arange(9, dtype="<i2").tobytes())
    got = read(path)
    assert (got.trace.format, got.trace.rate_hz, list(got.samples)) == ("acme", 1e6, list(range(9)))


def test_samples_that_spell_another_signature_change_nothing(path):
    MAKERS["wav 16"](path)
    path.write_bytes(path.read_bytes()[:124] + b"\0\1IM" + path.read_bytes()[128:])
    assert open_trace(path).format == "wav"


@pytest.mark.parametrize(("stored", "given"), [("f2", "f2"), ("f4", "f4"), (">f8", "f8"), ("i2", "f4"), ("u4", "f8")])
def test_npy_streams_fresh_blocks_in_their_own_type(tmp_path, stored, given):
    values = (np.arange(4_500_000) % 1000).astype(stored)
    np.save(tmp_path / "a.npy", values)
    trace = open_trace(tmp_path / "a.npy", ReadOptions(rate_hz=1000))
    blocks, size = list(trace.blocks()), 1 << (21 if given == "f2" else 18)
    assert [(len(block.samples), block.samples.dtype) for block in blocks[:2]] == [(size, np.dtype(given))] * 2
    np.testing.assert_array_equal(np.concatenate([block.samples for block in blocks]), values)
    assert next(iter(trace.read(500))).start_s == 500


@pytest.mark.parametrize("values", [np.zeros((99, 99)), np.ones(9, complex), np.array([{}]), np.zeros(0)])
def test_arrays_that_are_not_recordings_are_refused(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(InputError, match="shape"):
        read(tmp_path / "a.npy", rate_hz=1)


def test_arrays_of_several_gpus_are_not_mixed(tmp_path):
    np.savez(tmp_path / "a.npz", gpu=[0, 1] * 20, power=np.arange(40.0))
    with pytest.raises(InputError, match="devices"):
        read(tmp_path / "a.npz", rate_hz=1)


@pytest.mark.parametrize("dtype", ["int16", ">i2", "uint8", "float32"])
def test_raw_samples_need_their_type(path, dtype):
    path.write_bytes(np.arange(100).astype(dtype).tobytes())
    assert list(read(path, rate_hz=1, dtype=dtype).samples) == list(range(100))
    with pytest.raises(InputError, match="--dtype"):
        read(path, rate_hz=1)
    with pytest.raises(InputError, match=r"^--dtype"):
        read(path, rate_hz=1, dtype="object")


def test_mat4_is_read_past_4_gb(path):
    count = 1_200_000_000
    with path.open("wb") as stream:
        stream.write(struct.pack("<5i", 10, count, 1, 0, 2) + b"A\0")
        stream.seek(4 * (count - 1), 1)
        stream.write(struct.pack("<f5i", 7, 0, 1, 1, 0, 10) + b"Tinterval\0" + struct.pack("<d", 1e-7))
    got = read(path, start_s=119.9999)
    path.unlink()
    assert (len(got.samples), got.samples[-1]) == (1000, 7)


@pytest.mark.parametrize("stated", [0, 4, 2**32 - 1])
def test_a_wav_with_a_wrong_size_is_read_whole(path, stated):
    MAKERS["wav 16"](path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"data") + 4, stated)
    path.write_bytes(content)
    got = read(path, channel="2")
    np.testing.assert_array_equal(got.samples, -SAMPLES)
    assert got.warns("header says")


def test_tags_after_a_wav_are_not_samples(path):
    MAKERS["wav 16"](path)
    path.write_bytes(path.read_bytes() + b"LIST\4\0\0\0INFO")
    assert len(read(path).samples) == 300


def test_hdf5_never_reads_other_files(path, tmp_path):
    (tmp_path / "private").write_bytes(bytes(80))
    with h5py.File(path, "w") as file:
        file.create_dataset("power", (10,), "f8", external=[(tmp_path / "private", 0, 80)])
    with pytest.raises(InputError, match="keeps"):
        read(path, rate_hz=1)


@pytest.mark.parametrize(("name", "module"), [("hdf5", "h5py"), ("parquet", "pyarrow.types"), ("tdms", "nptdms")])
def test_a_missing_extra_is_named(path, monkeypatch, name, module):
    MAKERS[name](path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'pip install "\.\[{name}\]"'):
        read(path)


def make_store(store, count):
    for index in range(count):
        stem = f"shard_000000/capture_{index:09}"
        channels = {"nvml.power": {"unit": "W"}, "power": {"sample_rate_hz": 9765625.0, "unit": "A", "shape": [9]}}
        for name in channels:
            (store / "channels" / name / stem).parent.mkdir(parents=True, exist_ok=True)
            np.save(store / "channels" / name / stem, np.full(9, index, np.float16))
        (store / "records" / stem).parent.mkdir(parents=True, exist_ok=True)
        (store / "records" / f"{stem}.json").write_text(json.dumps({"channels": channels, "primary_channel": "power"}))


def test_stores_are_found_without_manifests_and_never_joined(tmp_path):
    make_store(tmp_path / "subset/power/b", 2)
    make_store(tmp_path / "subset/power/a", 1)
    captures = find_captures(tmp_path)
    assert [(capture.store.name, capture.index) for capture in captures] == [("a", 0), ("b", 0), ("b", 1)]
    got = read(captures[2].path)
    assert (got.trace.rate_hz, got.trace.unit, got.trace.channel, got.samples[0]) == (9765625, "A", "power", 1)
    assert read(captures[0].store).trace.warnings == ()
    several = read(captures[1].store)
    assert len(several.samples) == 9 and several.warns("2 captures")
    captures[2].path.unlink()
    assert find_captures(tmp_path) == captures
    with pytest.raises(InputError, match="exist"):
        read(captures[2].path)


def test_opening_a_capture_imports_nothing_heavy(tmp_path):
    make_store(tmp_path, 1)
    script = "import sys, powersig.formats as f; list(f.open_trace(sys.argv[1]).blocks()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert not {"pandas", "scipy", "h5py", "pyarrow", "nptdms"} & set(loaded.stdout.split())
