import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powersig.errors import InputError
from powersig.formats import open_trace
from powersig.formats.text import rows
from powersig.trace import ReadOptions
from tests.formats.helpers import drain, read


def stamped(times_s, form=".9f", header=""):
    values = np.random.default_rng(0).integers(0, 99, len(times_s))
    return header + "time_s,v\n" + "".join(f"{t:{form}},{v}\n" for t, v in zip(times_s, values, strict=True))


@pytest.mark.parametrize(
    ("rate_hz", "form"), [(3e6, ".7f"), (0.9e6, ".6f"), (40e3, ".4f"), (20e3, ".4f"), (1e6, ".3g"), (10, ".0f")]
)
def test_rounded_stamps_are_even(text, rate_hz, form):
    got = text(stamped(np.arange(20_000) / rate_hz, form))
    assert got.trace.rate_hz == pytest.approx(rate_hz, rel=2e-3)
    assert (len(got.samples), got.segments, got.uneven) == (20_000, 1, False)


def test_a_stated_rate_wins_only_if_the_stamps_agree(text):
    assert text(stamped(np.arange(50) / 3e6, header="Sample Rate,3e6\n")).trace.rate_hz == 3e6
    thinned = text(stamped(np.arange(50) / 3e5, header="Sample Rate,3e6\n"))
    assert thinned.trace.rate_hz == pytest.approx(3e5, rel=1e-4) and thinned.warns("3 MS/s")


@given(lengths=st.lists(st.integers(5, 60), min_size=1, max_size=5), jitter=st.sampled_from([0, 0.45]))
def test_gaps_part_segments_and_leave_the_rate_alone(tmp_path_factory, lengths, jitter):
    rng = np.random.default_rng(1)
    parts = [100 * n + np.cumsum(0.1 + 0.1 * jitter * rng.uniform(-1, 1, size)) for n, size in enumerate(lengths)]
    times_s, path = np.concatenate(parts), tmp_path_factory.mktemp("gaps") / "log.csv"
    path.write_text(stamped(times_s))
    got = read(path)
    assert got.segments == len(lengths)
    assert got.trace.rate_hz == pytest.approx((len(times_s) - len(parts)) / sum(np.ptp(part) for part in parts))
    np.testing.assert_allclose(got.times_s, times_s - times_s[0], atol=1e-8 if got.uneven or not jitter else 0.025)


def test_a_missing_row_is_noticed(text):
    got = text(stamped(np.delete(np.arange(1000), 500) / 1e5))
    assert got.uneven and got.warns("unevenly")


def test_missing_row_numbers_are_a_gap(text):
    body = "".join(f"{n},{n % 7}.5\n" for n in [*range(50), *range(500, 550)])
    assert text("X,CH1,Start,Increment\nSequence,Volt,0,1e-6\n" + body).segments == 2


def test_peak_detect_pairs_become_their_midpoints(text):
    got = text("in s,C1 in V\n" + "".join(f"{n / 100},{n - 1}\n{n / 100},{n + 1}\n" for n in range(20)))
    assert list(got.samples) == list(range(20)) and got.trace.rate_hz == pytest.approx(100) and got.warns("midpoint")


@pytest.mark.parametrize("row", [1, 40, 99])
def test_time_that_runs_backwards_is_refused_at_its_line(text, row):
    times_s = np.arange(100.0)
    times_s[row:] -= 30
    with pytest.raises(InputError, match=f"backwards.*line {row + 2}\\b"):
        text(stamped(times_s))


def test_stamps_that_never_advance_need_a_rate(text):
    with pytest.raises(InputError, match="--rate"):
        text(stamped(np.zeros(9)))
    assert text(stamped(np.zeros(9)), rate_hz=5).warns("ignored")


@pytest.mark.parametrize("jitter", [0, 0.4])
def test_a_long_recording_streams_twice_and_from_any_time(tmp_path, jitter):
    times_s = np.cumsum(1 + jitter * np.random.default_rng(2).uniform(-1, 1, 600_000)) / 1000
    times_s[262_145:] += 50
    times_s -= times_s[0]
    np.savez(tmp_path / "long.npz", time=times_s, power=np.arange(600_000.0))
    trace = open_trace(tmp_path / "long.npz", ReadOptions(start_s=200.0005, end_s=400.0005))
    for got in (drain(trace), drain(trace)):
        np.testing.assert_array_equal(got.samples, np.flatnonzero((times_s >= 200.0005) & (times_s < 400.0005)))
        assert (got.segments, got.uneven) == (2, bool(jitter))


LARGE = {
    "numbers": ("Time (ms),CH1 (mV),CH2 (mV)", "{n}.25,{v}.5,7"),
    "decimal commas": ("Zeit (s);A (V)", "{n},25;{v},5"),
    "quoted": ("t,power_w", '"{n}.25","{v}.5"'),
    "spaces": ("t power_w", "  {n}.25   {v}.5"),
    "one column": ("# rate: 1 Hz", "{v}.50 W"),
    "nvidia-smi": ("timestamp, index, power.draw [W]", "2024/01/01 {h:02}:{m:02}:{s:02}.250, {gpu}, {v}.50 W"),
    "dcgmi": ("# rate: 1 Hz\n#Entity SMACT POWER", "GPU {gpu}   N/A   {v}.500"),
    "hosts and a date": ("date,time,host,gpu,power_w", "2024-01-01,{h:02}:{m:02}:{s:02},n{gpu},0,{v}.5"),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_bulk_parser_agrees_with_the_plain_one(text, monkeypatch, name):
    header, pattern = LARGE[name]
    lines = [pattern.format(n=n, v=n % 89, gpu=n % 2, h=n // 3600, m=n // 60 % 60, s=n % 60) for n in range(12_000)]
    for place, cell in ((5000, "N/A"), (5002, "∞"), (9000, "oops"), (9002, "9.9e37")):
        lines[place] = lines[place].replace(f"{place % 89}.5", cell).replace(f"{place % 89},5", cell)
    lines[6000] += lines[6001]
    lines[7000:7000] = ["", "# a remark", header]
    content = "\n".join([header, *lines, ""])
    monkeypatch.setattr(rows, "BULK_BYTES", len(content) * 2)
    plain, taken, parse = text(content), [], rows.parse_bulk

    def counted(*arguments):
        taken.append(parse(*arguments))
        return taken[-1]

    monkeypatch.setattr(rows, "BULK_BYTES", 1)
    monkeypatch.setattr(rows, "_SMALLEST_BULK_BYTES", 4000)
    monkeypatch.setattr(rows, "parse_bulk", counted)
    fast = text(content)
    assert sum(len(part.lines) for part in taken if part) > 8000
    np.testing.assert_allclose(fast.samples, plain.samples, rtol=1e-15)
    np.testing.assert_allclose(fast.times_s, plain.times_s, rtol=1e-12)
    assert fast.trace.warnings == plain.trace.warnings


@pytest.mark.parametrize("form", ["{:.5f}", "{:9.2f} W", "{:+.6E}", "{:.0f}"])
def test_numbers_in_bulk_read_exactly_as_float_does(text, monkeypatch, form):
    rng = np.random.default_rng(0)
    cells = [form.format(each) for each in rng.normal(size=4000) * 10.0 ** rng.integers(-3, 6, 4000)]
    monkeypatch.setattr(rows, "BULK_BYTES", 1)
    got = text("t,ch1\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)), sensor="probe")
    assert got.samples.tolist() == [float(cell.removesuffix("W")) for cell in cells]


@pytest.mark.parametrize("name", LARGE)
def test_frequent_comments_leave_the_rows_to_the_bulk_parser(text, monkeypatch, name):
    header, pattern = LARGE[name]
    lines = [pattern.format(n=n, v=n % 89, gpu=n % 2, h=n // 3600, m=n // 60 % 60, s=n % 60) for n in range(6000)]
    whole = text("\n".join([header, *lines, ""]))
    lines[49::50] = [f"# a remark\n# {line}\n{line}" for line in lines[49::50]]
    content = "\n".join([header, *lines, ""])
    plain = text(content)
    monkeypatch.setattr(rows, "BULK_BYTES", 1)
    monkeypatch.delattr(rows.RowParser, "_parse")
    for got in (plain, text(content)):
        np.testing.assert_array_equal(got.samples, whole.samples)
        np.testing.assert_allclose(got.times_s, whole.times_s, rtol=1e-12)
        assert (got.trace.warnings, got.trace.notes) == (whole.trace.warnings, whole.trace.notes)


def test_a_line_keeps_its_number_among_comments(text, monkeypatch):
    monkeypatch.setattr(rows, "BULK_BYTES", 1)
    lines = [f"{n},{-1 if n == 3000 else 300}\n# a remark\n\n" for n in range(4000)]
    assert text("time_s,power_w\n" + "".join(lines)).warns("line 9002")
