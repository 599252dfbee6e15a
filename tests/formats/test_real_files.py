"""Files as instruments wrote them, against readings made without powersig."""

import csv

import numpy as np
import pytest

from powersig.errors import InputError
from powersig.formats import find_captures
from tests.formats.helpers import read


@pytest.mark.parametrize("folder", ["instruments", "telemetry"])
def test_every_file_reads_as_expected(data, folder):
    rows = list(csv.DictReader((data / folder / "expected.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        got = read(data / folder / row["path"], rate_hz=None if row["rate_hz"] else 1)
        valid, names = got.samples[np.isfinite(got.samples)], row["channel"].split("|")
        assert (got.trace.channel, got.trace.unit) == (names[0], row["unit"]), row["path"]
        assert len(got.samples) == int(row["samples"]), row["path"]
        assert got.trace.rate_hz == pytest.approx(float(row["rate_hz"] or 1), rel=1e-3), row["path"]
        for key, value in (("first", valid[0]), ("min", valid.min()), ("max", valid.max())):
            assert not row[key] or value == pytest.approx(float(row[key]), rel=1e-6), (row["path"], key)
        if folder == "instruments":
            assert list(got.trace.channels) == names, row["path"]
            assert not got.uneven, row["path"]
            assert got.segments == (20 if "sequence" in row["dialect"] else 1), row["path"]
        elif not row["rate_hz"]:
            with pytest.raises(InputError, match="--rate"):
                read(data / folder / row["path"])


@pytest.mark.parametrize("name", ["a100-step.csv", "a100-square-wave.csv"])
def test_shunt_logs_are_one_uneven_segment(data, name):
    got = read(data / "shunt" / name)
    assert got.trace.rate_hz == pytest.approx(4783, rel=1e-3)
    assert (got.segments, got.uneven, got.trace.unit, got.trace.sensor) == (1, True, "W", "meter")


def test_real_stores(data):
    captures = find_captures(data / "sidecapture-h100")
    assert [read(capture.path).trace.rate_hz for capture in captures] == [1e7, 1.5e6, 1.5e6, 1.5e6]
    np.testing.assert_array_equal(read(captures[0].store).samples, np.load(captures[0].path))


def test_faults_that_are_read(data):
    def fault(name):
        return read(data / "faults" / name)

    got = fault("repeated_time.csv")
    assert got.trace.rate_hz == pytest.approx(40e3) and got.warns("repeat")
    assert fault("summed_step.csv").trace.rate_hz == 3e6
    assert fault("gap.csv").segments == 2
    np.testing.assert_array_equal(fault("sentinel.csv").samples, [1, np.nan, 1])
    got = fault("overrange.txt")
    assert (len(got.samples), np.isinf(got.samples).sum(), round(got.trace.rate_hz)) == (6, 4, 40_000)
    got = fault("short_size.wav")
    assert len(got.samples) == 100 and got.warns("header says 2")
    assert fault("smi_average.csv").samples.max() == 700
    got = fault("smi_na.csv")
    np.testing.assert_array_equal(got.samples, [70, np.nan, np.nan, np.nan, 71])
    assert got.warns("average")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unit_switch.csv", "backwards at line 4"),
        ("huge_header.mat", "cut short"),
        ("smi_no_power.csv", "no power.*timestamp, temperature.gpu"),
    ],
)
def test_faults_that_are_refused(data, name, cause):
    with pytest.raises(InputError, match=cause):
        read(data / "faults" / name)


SITE_REFUSALS = {
    "short_comment_header_a.csv": "7 cells but the header names 5",
    "tegrastats_a.log": "tegrastats, which",
    "ipmi_dcmi_a.log": "is no table",
}


def test_every_site_log_in_text_has_its_right_outcome(data):
    rows = csv.DictReader((data / "site-logs" / "expected.csv").read_text().splitlines())
    texts = [row for row in rows if "simulate" not in row["options"] and not row["file"].endswith(".tdms")]
    assert len(texts) > len(SITE_REFUSALS)
    for row in texts:
        flag, _, value = row["options"].partition(" ")
        options = {"rate_hz": float(value)} if flag == "--rate" else {"channel": value or None}
        if row["file"] in SITE_REFUSALS:
            with pytest.raises(InputError, match=SITE_REFUSALS[row["file"]]):
                read(data / "site-logs" / row["file"], **options)
            continue
        got = read(data / "site-logs" / row["file"], **options)
        assert (got.trace.channel, len(got.samples)) == (row["channel"], float(row["samples"] or 7)), row["file"]
        found = (got.trace.rate_hz, got.samples[0], np.nanmin(got.samples), np.nanmax(got.samples))
        assert found == pytest.approx([float(row[key]) for key in ("rate_hz", "first", "min", "max")], 1e-4), row[
            "file"
        ]
