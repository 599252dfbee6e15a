"""Files that begin in the hour that autumn repeats, whose stamps name no zone."""

import shutil
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from powersig import ReadOptions, check, monitor, open_trace, verify
from tests.node_logs import declaration, readings, steady_reference, write_log

BERLIN = ReadOptions(timezone="Europe/Berlin")
# The clocks there show 02:00 now, and again in 60 minutes.
TWO = datetime(2026, 10, 25, tzinfo=UTC)
WATTS = readings(300, 9000, 7)


def at(minute):
    return TWO + timedelta(minutes=minute)


def cut(folder, *minutes):
    return [
        write_log(
            folder / f"{a + 10:03}.csv", [WATTS[60 * a + 600 : 60 * b + 600]], at(a), zone=ZoneInfo("Europe/Berlin")
        )
        for a, b in pairwise(minutes)
    ]


def terms(folder, first, last):
    declared = declaration(folder / "d.json", 60 * (last - first), at(first))
    return {"declared": declared, "reference": steady_reference(), "options": BERLIN}


@pytest.mark.parametrize(
    "minutes", [(50, 70, 85), (-10, 10, 60, 75, 130), (45, 65, 80, 95), (70, 90, 110, 125), (-10, 20, 40, 65, 80)]
)
def test_files_are_dated_by_each_other_in_any_order(tmp_path, minutes):
    files = cut(tmp_path, *minutes)
    for order in (files[::-1], list(np.random.default_rng(0).permutation(files))):
        result = verify(order, **terms(tmp_path, minutes[0], minutes[-1]), jobs=1)
        assert (result.verdict, result.findings, len(result.rows)) == ("consistent", (), 1)


def test_hourly_files_are_ordered_by_name_and_that_is_said(tmp_path):
    result = verify(cut(tmp_path, -10, 0, 60, 120, 130)[::-1], **terms(tmp_path, -10, 130), jobs=1)
    assert (result.verdict, {each.kind for each in result.findings}) == ("consistent", {"repeated-hour"})


@pytest.mark.parametrize("minutes", [range(15, 106, 15), range(30, 91, 15), (20, 35, 60, 70, 85, 100)])
def test_short_files_within_the_two_hours_leave_no_false_gap(tmp_path, minutes):
    result = verify(cut(tmp_path, *minutes)[::-1], **terms(tmp_path, minutes[0], minutes[-1]), jobs=1)
    assert (result.verdict, {each.kind for each in result.findings}) == ("consistent", {"repeated-hour"})


def test_a_copy_is_not_the_second_hour(tmp_path):
    (first,) = cut(tmp_path, 0, 60)
    result = verify([first, shutil.copy(first, tmp_path / "copy.csv")], **terms(tmp_path, 0, 120), jobs=1)
    assert "period-not-covered" in [each.kind for each in result.findings]


@pytest.mark.parametrize(("first", "last", "dated", "notes"), [(70, 80, 10, 1), (110, 130, 110, 0), (50, 70, 50, 0)])
def test_a_file_alone_is_dated_by_its_stamps_or_called_ambiguous(tmp_path, first, last, dated, notes):
    trace = open_trace(cut(tmp_path, first, last)[0], BERLIN)
    assert (trace.started, trace.times_s()[-1]) == (at(dated).isoformat(), 60 * (last - first) - 1)
    assert [note.kind for note in trace.notes] == ["repeated-hour"] * notes


def test_stamps_that_name_their_zone_are_never_in_doubt(tmp_path):
    (tmp_path / "a.csv").write_text("time,power_w\n" + "".join(f"{TWO.timestamp() + n},30{n}\n" for n in range(9)))
    assert not open_trace(tmp_path / "a.csv", BERLIN).notes


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("minutes", [(50, 70, 85), (50, 110, 130)])
def test_a_monitor_goes_on_with_the_next_file(tmp_path, keys, minutes, follow):
    files, signed = cut(tmp_path, *minutes), {"log": tmp_path / "log", "key": keys[0].private_key}
    for path, is_followed in zip(files, (False, follow), strict=True):
        given = terms(tmp_path, minutes[0], minutes[-1])
        result = monitor(path, **given, **signed, follow=is_followed, give_up_s=1.5)
    assert (result.verdict, result.findings) == ("consistent", {})
    assert check(signed["log"], public_key=keys[0].public_key, recording=files).status == "valid"
