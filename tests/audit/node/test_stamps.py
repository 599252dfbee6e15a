"""What stamps say of their zone and date stands, and neither held readings nor a cut accuse anybody."""

from datetime import timedelta

import numpy as np
import pytest

from powersig import ReadOptions, monitor, open_trace, verify
from tests.node_logs import BEGAN, declaration, readings, steady_reference, write_log

WATTS = readings(300, 600, 7)


def stamped(folder, form, hours=0, watts=WATTS, mark=","):
    first, path = BEGAN + timedelta(hours=hours), folder / "log.csv"
    rows = (f"{first + timedelta(seconds=n):{form}}{mark}{value}\n" for n, value in enumerate(watts))
    path.write_text(f"timestamp{mark}power_w\n" + "".join(rows))
    return path


def judged(path, zone=None, **more):
    """The verdict and the kinds of finding, on which `verify` and `monitor` agree."""
    declared, options = declaration(path.parent / "d.json", 600, **more), ReadOptions(timezone=zone)
    terms = {"declared": declared, "reference": steady_reference(), "options": options}
    result, watched = verify(path, **terms), monitor(path, **terms, follow=False)
    kinds = {each.kind for each in result.findings}
    assert (watched.verdict, set(watched.findings)) == (result.verdict, kinds)
    return result.verdict, kinds


@pytest.mark.parametrize(
    ("form", "hours", "zone"),
    [
        ("%Y-%m-%d %H:%M:%S CET", 1, None),
        ("%Y-%m-%d %H:%M:%S (jst)", 9, "Europe/Berlin"),
        ("%a %b %d %I:%M:%S %p EST %Y", -5, None),
        ("%Y-%m-%d %H:%M:%S GMT+1", 1, None),
        ("%Y-%m-%d %H:%M:%S UTC+5:30", 5.5, None),
        ("%Y-%m-%d %H:%M:%S -0600 CST", -6, None),
        ("%Y-%m-%d %H:%M:%S CST", 8, "Asia/Shanghai"),
        ("%Y-%m-%d %H:%M:%S PST", 8, "Asia/Manila"),
        ("%Y%m%d%H%M%S", 0, "UTC"),
        ("%Y%m%d%H%M%S000", 0, "UTC"),
        ("%Y%m%dT%H%M%S.000+0100", 1, None),
        ("%Y%m%d_%H%M%SZ", 0, None),
        ("%Y-%m-%d_%H-%M-%S", 1, "Europe/Berlin"),
    ],
)
@pytest.mark.parametrize("count", [30, 25_000])
def test_stamps_give_their_moment(tmp_path, form, hours, zone, count):
    trace = open_trace(stamped(tmp_path, form, hours, readings(300, count, 1)), ReadOptions(timezone=zone))
    assert (trace.started, trace.times_s()[-1], trace.notes) == (BEGAN.isoformat(), count - 1, ())


@pytest.mark.parametrize(("header", "joint"), [("timestamp", " "), ("date time tz", " "), ("time zone", "T")])
def test_a_zone_between_spaces_belongs_to_its_stamp(tmp_path, header, joint):
    path = stamped(tmp_path, f"%Y-%m-%d{joint}%H:%M:%S CET", 1, mark=" ")
    path.write_text(path.read_text().replace("timestamp", header))
    trace = open_trace(path)
    assert (trace.started, trace.channel) == (BEGAN.isoformat(), "power_w")


@pytest.mark.parametrize("name", ["CST", "IST", "XYZ"])
def test_an_ambiguous_zone_does_not_pass_for_utc(tmp_path, name):
    verdict, kinds = judged(stamped(tmp_path, f"%Y-%m-%d %H:%M:%S {name}"), recording_start=BEGAN.isoformat())
    assert (verdict, "unknown-zone" in kinds) == ("inconclusive", True)


@pytest.mark.parametrize("word", [{}, {"recording_start": BEGAN.isoformat()}])
@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M:%S", "%m/%d/%y %H:%M:%S", "%b %d %H:%M:%S"])
def test_incomplete_stamps_stand(tmp_path, form, word):
    assert judged(stamped(tmp_path, form, 0), **word)[0] == "consistent"
    assert judged(stamped(tmp_path, form, 1), **word)[0] == ("consistent" if word else "inconclusive")
    assert "period-not-covered" in judged(stamped(tmp_path, form, 0.1), "UTC", **word)[1]
    verdict, kinds = judged(stamped(tmp_path, form, 24 * 5), **word)
    assert (verdict, "misdated" in kinds) == ("inconclusive", True)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_time_of_day_clears_no_day(tmp_path, zone):
    assert judged(stamped(tmp_path, "%H:%M:%S"), zone) == ("inconclusive", {"undated"})


def test_an_undated_log_neither_clears_a_period_nor_lowers_its_ceiling(tmp_path):
    rows, reference = (f"{n},{w}\n" for n, w in enumerate(readings(150, 600, 7))), steady_reference(150)
    (log := tmp_path / "n.csv").write_text("time_s,power_w\n" + "".join(rows))
    dated, undated = (
        verify(log, declared=declaration(tmp_path / "d.json", 600, device="H200", **word), reference=reference)
        for word in ({"recording_start": BEGAN.isoformat()}, {})
    )
    assert (dated.verdict, undated.verdict, undated.cleared) == ("consistent", "inconclusive", 0)
    assert undated.usage["training"].high == pytest.approx(1 / 6)
    assert dated.ceiling.operations < undated.ceiling.operations == undated.ceiling.operations_at_peak
    assert verify(log, declared="inference", reference=reference).verdict == "consistent"


def test_a_time_of_day_stands_in_a_known_zone(tmp_path):
    path, word = stamped(tmp_path, "%H:%M:%S", 1), BEGAN.isoformat()
    assert judged(path, "Europe/Berlin", recording_start=word) == ("consistent", set())
    assert "misdated" in judged(path, "UTC", recording_start=word)[1]


@pytest.mark.parametrize("rows", [np.arange(600) / 1.5, np.r_[:200, np.arange(200, 600) / 30]])
def test_held_readings_accuse_only_by_their_level(tmp_path, rows):
    held, form = WATTS[rows.astype(int)], "%Y-%m-%dT%H:%M:%SZ"
    verdict, kinds = judged(stamped(tmp_path, form, watts=held))
    assert (verdict, "other-rate" in kinds) == ("inconclusive", True)
    assert judged(stamped(tmp_path, form, watts=held + 150))[0] == "violation"


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("cuts", [(0, 1), (0, 300, 301), (0, 599)])
def test_a_file_of_one_poll_joins_the_others(tmp_path, cuts, gpus):
    watts = [WATTS, readings(300, 600, 8)][:gpus]
    files = [
        write_log(tmp_path / f"{a}.csv", [each[a:b] for each in watts], BEGAN + timedelta(seconds=a))
        for a, b in zip(cuts, (*cuts[1:], 600), strict=True)
    ]
    result = verify(files, declared=declaration(tmp_path / "d.json", 600), reference=steady_reference(), jobs=1)
    assert (result.verdict, [row.time.read_s for row in result.rows]) == ("consistent", [600] * gpus)
