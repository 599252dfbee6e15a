import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import soundfile

from powersig.errors import InputError
from powersig.formats import files, write_trace
from powersig.formats.files import locked_folder
from powersig.trace import Block, Trace
from tests.formats.helpers import drain, read

SUFFIXES = [".npy", ".npz", ".wav", ".csv", ".csv.gz"]
RATE_HZ = 24_414.0625


def make_trace(*, uneven=False):
    values = np.random.default_rng(0).normal(30, 5, 900).astype(np.float32)
    values[[5, 6, 7]] = np.nan, np.inf, -np.inf
    blocks = []
    # The first gap is too brief to be told from time stamps alone.
    for segment, (start_s, part) in enumerate(zip([0, 303 / RATE_HZ, 7.5], np.split(values, 3), strict=True)):
        times_s = start_s + np.arange(300) ** 0.9 / RATE_HZ if uneven else None
        blocks.append(Block(part, start_s, segment, times_s))
    facts = {"unit": "normalized_adc", "channel": '=a,"b"', "sensor": "probe", "coupling": "dc", "warnings": ("w",)}
    return Trace("made", "test", RATE_HZ, lambda _: blocks, evidence="simulated", origin="a; b\nµ", **facts)


@pytest.mark.parametrize(
    ("suffix", "uneven"),
    [(suffix, uneven) for suffix in SUFFIXES for uneven in (False, True) if not uneven or suffix != ".wav"],
)
def test_a_written_trace_reads_back_with_all_that_was_known(tmp_path, suffix, uneven):
    before = drain(make_trace(uneven=uneven))
    write_trace(before.trace, tmp_path / f"a{suffix}")
    after = read(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(after.samples.astype(np.float32), before.samples)
    np.testing.assert_allclose(after.times_s, before.times_s, atol=1e-11)
    assert (after.segments, after.uneven) == (3, uneven)
    for fact in ("rate_hz", "unit", "channel", "sensor", "coupling", "evidence", "origin", "warnings"):
        assert getattr(after.trace, fact) == getattr(before.trace, fact), fact
    assert len(read(tmp_path / f"a{suffix}", start_s=7).samples) == 300


def test_other_programs_can_read_the_files(tmp_path):
    for suffix in SUFFIXES:
        write_trace(make_trace(), tmp_path / f"a{suffix}")
    expected = drain(make_trace()).samples
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), expected)
    with np.load(tmp_path / "a.npz") as archive:
        np.testing.assert_array_equal(archive["samples"], expected)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv", comment="#")["value"], expected)
    sound, rate_hz = soundfile.read(tmp_path / "a.wav")
    assert rate_hz == 24_414 and 0.5 <= sound[8:].max() <= 1


def test_a_csv_keeps_its_evidence_after_a_spreadsheet_has_had_it(tmp_path):
    write_trace(make_trace(), tmp_path / "a.csv")
    lines = (tmp_path / "a.csv").read_text().splitlines()
    resaved = [line + ";" if line[0] == "#" else line.replace(",", ";").replace(".", ",") for line in lines[:-9]]
    (tmp_path / "a.csv").write_text("\n".join([*resaved, ""]))
    got = read(tmp_path / "a.csv")
    assert (got.trace.evidence, len(got.samples)) == ("simulated", 891) and got.warns("900")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_old_file(tmp_path, suffix):
    def failing(_):
        yield Block(np.ones(9), 0.0)
        raise InputError("made", "is cut short", "Copy it again")

    (tmp_path / f"a{suffix}").write_bytes(b"old")
    with pytest.raises(InputError):
        write_trace(replace(make_trace(), read=failing), tmp_path / f"a{suffix}")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_flat_recording_is_not_taken_for_a_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FREE_EXPANSION_BYTES", 0)
    monkeypatch.setattr(files, "MAX_EXPANSION", 20)
    write_trace(replace(make_trace(), read=lambda _: [Block(np.zeros(200_000), 0.0)]), tmp_path / "a.npz")
    assert len(read(tmp_path / "a.npz").samples) == 200_000


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "newer"),
        ({"rate_hz": "x"}, "damaged"),
        ({"segments": []}, "damaged"),
        ({"head_crc32": 1}, "match"),
    ],
)
def test_a_wrong_sidecar_is_refused(tmp_path, change, cause):
    write_trace(make_trace(), tmp_path / "a.npy")
    sidecar = tmp_path / "a.npy.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.npy")


def test_what_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.npz"):
        write_trace(make_trace(), tmp_path / "a.xyz")
    with pytest.raises(InputError, match="unevenly"):
        write_trace(make_trace(uneven=True), tmp_path / "a.wav")


def test_a_locked_folder_is_refused_until_it_is_free(tmp_path):
    with locked_folder(tmp_path), pytest.raises(InputError, match="in use"), locked_folder(tmp_path):
        pass
    with locked_folder(tmp_path):
        assert [path.stat().st_size for path in tmp_path.iterdir()] == [0]
