"""A zone dates the stamps wherever the file gives it."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from powersig import InputError, ReadOptions, open_trace

WINTER, SPRING = datetime(2026, 1, 15, 9, tzinfo=UTC), datetime(2026, 3, 29, 0, 59, 50, tzinfo=UTC)
AUTUMN = datetime(2026, 10, 25, 1, 59, 50, tzinfo=UTC)  # in the second of Berlin's two hours
STAMP = "%Y-%m-%d %H:%M:%S"


def log(folder, header, form=STAMP, zone="Europe/Berlin", first=WINTER, count=30):
    moments = ((first + timedelta(seconds=n)).astimezone(ZoneInfo(zone)) for n in range(count))
    rows = (f"{each:{form}},{300 + n * n % 17}.5\n" for n, each in enumerate(moments))
    (path := folder / "log.csv").write_text(f"{header},power_w\n" + "".join(rows))
    return path


def reading(path, **options):
    trace = open_trace(path, ReadOptions(**options))
    return datetime.fromisoformat(trace.started), trace.times_s()[-1], [note.kind for note in trace.notes]


@pytest.mark.parametrize(
    ("header", "form", "zone"),
    [
        ("timestamp,timezone", f"{STAMP},Europe/Berlin", "Europe/Berlin"),
        ("zone,timestamp", f"Asia/Tokyo,{STAMP}", "Asia/Tokyo"),
        ("date,time,tz", "%Y-%m-%d,%H:%M:%S,%Z", "America/New_York"),
        ("timestamp,offset", f"{STAMP},+05:30", "Asia/Kolkata"),
        ("timestamp,utc_offset", f"{STAMP},%z", "America/Los_Angeles"),
        ("timestamp,utc_offset_h", f"{STAMP},5.5", "Asia/Kolkata"),
        ("timestamp,utc_offset_min", f"{STAMP},-300", "America/New_York"),
        ("timestamp,gmtoff", f"{STAMP},3600", "Europe/Berlin"),
        ("timestamp_utc,tz", f"{STAMP},Asia/Tokyo", "UTC"),
        ("# timezone: Europe/Berlin\ntimestamp", STAMP, "Europe/Berlin"),
        ("# TZ=Asia/Tokyo\ntimestamp", STAMP, "Asia/Tokyo"),
        ("Time Zone,UTC+05:45\ntimestamp", STAMP, "Asia/Kathmandu"),
        ("# Time zone: America/Chicago (CST, -0600)\ntimestamp", STAMP, "America/Chicago"),
        ("# All times are in PST\ntimestamp", STAMP, "America/Los_Angeles"),
        ("# timezone: Asia/Tokyo\ntimestamp", f"{STAMP}%z", "Europe/Berlin"),
        ("Time (UTC+1)", STAMP, "Europe/Berlin"),
        ("Time [Asia/Tokyo]", STAMP, "Asia/Tokyo"),
        ("timestamp_jst", STAMP, "Asia/Tokyo"),
    ],
)
@pytest.mark.parametrize("given", [None, "Australia/Sydney"])
def test_the_zone_that_a_file_gives_dates_it(tmp_path, header, form, zone, given):
    assert reading(log(tmp_path, header, form, zone), timezone=given) == (WINTER, 29, [])


@pytest.mark.parametrize(("first", "count"), [(SPRING, 30), (AUTUMN, 30), (SPRING - timedelta(hours=3), 22_000)])
@pytest.mark.parametrize(
    ("header", "form"),
    [("timestamp,tz", f"{STAMP},%Z"), ("timestamp,tz", f"{STAMP},Europe/Berlin"), ("# tz: CET\ntimestamp", STAMP)],
)
def test_time_runs_on_through_daylight_saving(tmp_path, header, form, first, count):
    assert reading(log(tmp_path, header, form, first=first, count=count)) == (first, count - 1, [])


def test_a_file_within_the_repeated_hour_is_in_doubt(tmp_path):
    path = log(tmp_path, "# timezone: Europe/Berlin\ntimestamp", first=AUTUMN - timedelta(minutes=9))
    assert reading(path)[2] == ["repeated-hour"]


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("timestamp,tz", f"{STAMP},CST"),
        ("timestamp,tz_offset", f"{STAMP},360"),
        ("# timezone: Central Standard Time\ntimestamp", STAMP),
        ("Time (CST)", STAMP),
    ],
)
def test_a_word_that_names_no_one_zone_is_noted_until_the_user_names_it(tmp_path, header, form):
    path = log(tmp_path, header, form, "America/Chicago")
    assert reading(path)[2] == ["unknown-zone"]
    assert reading(path, timezone="America/Chicago") == (WINTER, 29, [])


@pytest.mark.parametrize("cell", ["us-east-1a", "WEST", "3"])
def test_the_zone_of_a_rack_is_no_time_zone(tmp_path, cell):
    started, _, notes = reading(log(tmp_path, "timestamp,zone", f"{STAMP},{cell}"))
    assert (started.tzinfo, notes) == (None, [])


def test_rows_of_two_zones_are_refused(tmp_path):
    path = log(tmp_path, "timestamp,tz", f"{STAMP},Europe/Berlin")
    path.write_text(path.read_text().replace("Europe/Berlin", "Asia/Tokyo", 5))
    with pytest.raises(InputError, match="zones"):
        open_trace(path)


def test_an_archive_gives_the_zone_of_its_dates(tmp_path):
    times = np.datetime64("2026-01-15T18:00:00") + np.arange(30)
    np.savez(tmp_path / "a.npz", time=times, power_w=300.0 + np.arange(30) ** 2 % 17, timezone="Asia/Tokyo")
    assert reading(tmp_path / "a.npz") == (WINTER, pytest.approx(29), [])
