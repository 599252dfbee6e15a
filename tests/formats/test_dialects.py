"""One signal, saved in many ways. The vendors' layouts are written here from knowledge of them, not from files."""

import gzip
import re

import numpy as np
import pytest

from powersig.errors import InputError

VALUES = np.round(np.sin(np.arange(60) * 0.7) * 1.5, 4)
TIMES = np.arange(60) * 2e-5


def rows(pattern, time_scale=1.0, scale=1.0):
    pairs = enumerate(zip(TIMES * time_scale, VALUES * scale, strict=True))
    return "".join(pattern.format(n=n, t=t, v=v) + "\n" for n, (t, v) in pairs)


BODY = rows("{t:.6f},{v:.4f}")
PLAIN = "Time (s),CH1 (V)\n" + BODY
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
SIDE = ["Record Length,60,Points", "Sample Interval,2e-5,s", ",,", "Source,CH1,", "Vertical Units,V,"] + [",,"] * 55

IN_VOLTS = {
    "plain": PLAIN,
    "semicolons and decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "spaces and decimal commas": GERMAN.replace(";", "  "),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "bars": PLAIN.replace(",", " | "),
    "spaces": PLAIN.replace(",", " "),
    "sep line": "sep=;\n" + GERMAN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "BOM": PLAIN.encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-be"),
    "Windows-1252": ("Zeit (µs);Kanal A (mV)\n" + rows("{t:.0f};{v:.1f}", 1e6, 1e3)).encode("cp1252"),
    "UTF-32": PLAIN.encode("utf-32"),
    "Windows-1252 from the first byte": ("Üß Bank\n" + PLAIN).encode("cp1252"),
    "gzip": gzip.compress(PLAIN.encode()),
    "titles": "2024\nBench 3, second try\n\n" + PLAIN,
    "padded": "Title,,,\n,,,\n" + PLAIN.replace("\n", ",,\n") + ",,,\n",
    "empty rows": PLAIN.replace("\n", "\n\n"),
    "Unicode minus": PLAIN.replace("-", "\u2212"),
    "time last": "CH1 (V),Time (s)\n" + rows("{v:.4f},{t:.6f}"),
    "row numbers": ",time_s,ch1_v\n" + rows("{n},{t:.6f},{v:.4f}"),
    "units in cells": "time,ch1\n" + rows("{t:.2f} ms,{v:.1f} mV", 1e3, 1e3),
    "digit groups": "Time (ns),CH1 (mV)\n" + rows('"{t:,.1f}","{v:,.1f}"', 1e9, 1e3),
    "numpy.savetxt": "# time_s ch1_v\n" + rows("{t:.18e} {v:.18e}"),
    "PicoScope, misnamed time": "Frequency,Channel A\n(ms),(mV)\n\n" + rows("{t:.4f},{v:.1f}", 1e3, 1e3),
    "PicoScope, Russian": "Время;Канал A\n(мс);(мВ)\n\n" + rows("{t:.4f};{v:.1f}", 1e3, 1e3),
    "Rigol": "X,CH1,Start,Increment,\nSequence,Volt,-6e-4,2e-05,\n" + rows("{n},{v:.4e},"),
    "Rigol, no time": "CH1(V),t0 = -6e-04s, tInc = 2e-05,\n" + rows("{v:.4e},,"),
    "Rigol DHO": "Time(s),CH1V\n" + BODY,
    "Siglent": "Record Length,Analog:60\nSample Interval,CH1:0.0000200000\nVertical Units,CH1:V,,\n"
    "Vertical Scale,CH1:0.50,,\nHorizontal Units,s,,\nModel Number,SDS1104X-E\nSource,CH1\nSecond,Value\n" + BODY,
    "Siglent, short": "Source,CH1\nSecond,Volt\n" + BODY,
    "Digilent": "#Digilent WaveForms Oscilloscope Acquisition\n#Date Time: 2024-05-01 10:00:00.123\n"
    "#Sample rate: 50000Hz\n#Samples: 60\n#Channel 1: Range: 500 mV/div Offset: 0 V\n\nTime (s),Channel 1 (V)\n" + BODY,
    "Keysight": "x-axis,1\nsecond,Volt\n" + rows("{t:+.5E},{v:+.5E}"),
    "Keysight Infiniium": "Revision:,0\nPoints:,60\nXInc:,2E-05\nXUnits:,second\nYUnits:,Volt\nData:,\n" + rows("{v}"),
    "Rohde & Schwarz": "in s,C1 in V\n" + BODY,
    "Tektronix": "Model,MSO64\nLabel,\nSample Interval,2e-05\nVertical Units,V\nVertical Scale,1\n\nTIME,CH1\n" + BODY,
    "Tektronix, two blocks": "Vertical Units,V,,Vertical Units,%\n\nTIME,CH1,,TIME,CH2\n" + rows("{t},{v},,{n},1"),
    "camel case": "timeMs,voltageMv\n" + rows("{t:.2f},{v:.1f}", 1e3, 1e3),
    "a spoiled unit": "Time,Channel A,Note\n(ms),(V),see log\n" + rows("{t:.2f},{v},ok", 1e3),
    "Tektronix, beside": "".join(f"{a},{b},\n" for a, b in zip(SIDE, BODY.splitlines(), strict=True)),
    "stated rate": "# Sample rate: 50 kS/s\n# Unit: V\n" + rows("{v}"),
    "stated rate with a comma": "Abtastrate;0,05 MHz\nU [V]\n" + rows("{v}").replace(".", ","),
}


@pytest.mark.parametrize("name", IN_VOLTS)
def test_every_dialect_gives_the_same_trace(text, name):
    got = text(IN_VOLTS[name])
    np.testing.assert_allclose(got.samples, VALUES, atol=1e-12)
    assert got.trace.rate_hz == pytest.approx(50_000)
    assert (got.trace.unit, got.segments, got.uneven, got.trace.warnings) == ("V", 1, False, ())


def test_lecroy_sequence_is_split_at_its_triggers(text):
    header = "LECROYWR64Xi,1234,Waveform\nSegments,2,SegmentSize,60\nSegment,TrigTime,TimeSinceSegment1\n"
    got = text(header + "#1,01-Jan-2024 12:00:00,0\n#2,01-Jan-2024 12:00:01,0.75\nTime,Ampl\n" + BODY * 2)
    assert (got.segments, len(got.samples), got.times_s[60]) == (2, 120, 0.75)


def test_a_remark_among_the_units_hides_no_names(text):
    assert text(IN_VOLTS["a spoiled unit"]).trace.channel == "Channel A"


def test_headerless_time_is_a_stated_guess(text):
    got = text(BODY)
    assert got.trace.rate_hz == pytest.approx(50_000) and got.warns("first column")


@pytest.mark.parametrize(("wanted", "level"), [(None, 3), ("Channel B", 2), ("b", 2), ("channel_a", 1)])
def test_current_is_the_default_and_others_can_be_named(text, wanted, level):
    content = "Time,Channel A,Channel B,Channel C\n(s),(V),(V),(A)\n" + rows("{t:.6f},1,2,3")
    assert set(text(content, channel=wanted).samples) == {level}


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (PLAIN, {"channel": "CH9"}, "CH9.*CH1"),
        (PLAIN, {"rate_hz": 1e6}, "1 MS/s.*50 kS/s"),
        (rows("{v}"), {}, "--rate"),
        (GERMAN.replace(";", ","), {}, "4 cells"),
        ("27,93\n28,15\n26,4\n", {"rate_hz": 1}, "27,93"),
        ("power\t t\n1,234\t1\n2,345\t2\n", {}, "thousands"),
        ("Frequency (Hz),Level (dBV)\n" + BODY, {}, "spectrum"),
        ("Time (ticks),CH1\n" + BODY, {}, "unknown unit"),
        ("Time,CH1\n(ticks),(V)\n" + BODY, {}, "unknown unit"),
        (PLAIN + "Time (s),CH2 (A)\n1,1\n", {}, "line 62"),
        ("Time (s),CH1 (V)\n", {}, "no rows"),
        ("time_s,power_w\n" + rows(",{v}"), {}, "--rate"),
        ("time_s\n" + rows("{t}"), {}, "no column"),
        ("path,label\na.csv,training\nb.csv,inference\n", {}, "no rows"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), {}, "--dtype"),
        (",".join(["1.5"] * 99) + "\n", {"rate_hz": 1}, "99 unnamed"),
        ("", {}, "empty"),
    ],
    ids=range(17),
)
def test_refusals_name_the_cause(text, content, options, cause):
    with pytest.raises(InputError, match=cause):
        text(content, **options)


@pytest.mark.parametrize("content", ["27,93 W\n28,5 W\n", "27,93\n28,5\n7,05\n", "power\n27,93\n28,5\n"])
def test_one_column_of_decimal_commas(text, content):
    assert list(text(content, rate_hz=1).samples[:2]) == [27.93, 28.5]


@pytest.mark.parametrize("mark", ["", "NaN", "N/A", "[Not Supported]", "#DIV/0!", "9.91E+37", "-9.9e37", "oops"])
@pytest.mark.parametrize("place", [0, 30, 59])
def test_a_missing_value_keeps_its_place_and_is_never_zero(text, mark, place):
    lines = BODY.splitlines()
    lines[place] = f"{TIMES[place]:.6f},{mark}"
    got = text("Time (s),CH1 (mV)\n" + "\n".join(lines) + "\n")
    np.testing.assert_allclose(got.samples, np.where(np.arange(60) == place, np.nan, VALUES / 1000))
    assert got.warns("invalid") == (mark == "oops")


@pytest.mark.parametrize("mark", ["∞", "Infinity", "inf", "1.#INF"])
def test_over_range_keeps_its_sign(text, mark):
    assert list(text(f"t,v\n0,1\n1,{mark}\n2,-{mark}\n").samples) == [1, np.inf, -np.inf]


@pytest.mark.parametrize("place", [0, 30])
@pytest.mark.parametrize("time", ["", "about 3", "#REF!"])
def test_a_row_with_no_time_is_reported(text, place, time):
    lines = BODY.splitlines()
    lines[place] = f"{time},0.5"
    got = text("Time (s),CH1 (V)\n" + "\n".join(lines) + "\n")
    assert len(got.samples) == 59 and got.trace.unit == "V" and got.warns(f"line {place + 2}")


@pytest.mark.parametrize("lost", range(2, 15))
def test_a_cut_last_line_is_never_a_sample(text, lost):
    got = text(PLAIN[:-lost])
    np.testing.assert_array_equal(got.samples[~np.isnan(got.samples)], VALUES[:-1])
    assert got.warns("cut short")


def test_breaks_among_samples_without_times_are_reported(text):
    got = text("1.5\n2.5\n\n3.5\nDriver error\n4.5\n\n", rate_hz=1)
    assert list(got.samples) == [1.5, 2.5, 3.5, 4.5] and got.warns("line 3") and got.warns("line 5")
