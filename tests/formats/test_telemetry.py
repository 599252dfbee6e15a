from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from powersig.errors import InputError

START = datetime(2024, 2, 29, 23, 59, 50, tzinfo=UTC)


def watts(gpu, count=40):
    return [100.0 * (gpu + 1) + n for n in range(count)]


def log(header, pattern, gpus=1, count=40, step_s=1.0):
    lines = [header] if header else []
    for n in range(count):
        for gpu in range(gpus):
            at = START + timedelta(seconds=n * step_s + gpu * 0.002)
            smi = f"{at:%Y/%m/%d %H:%M:%S.%f}"[:-3]
            lines.append(pattern.format(at=at, smi=smi, unix=at.timestamp(), gpu=gpu, w=watts(gpu, count)[n]))
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "stamp",
    [
        "{smi}",
        "{at:%Y-%m-%dT%H:%M:%S.%fZ}",
        "{at:%Y-%m-%d %H:%M:%S%z}",
        "{at:%d.%m.%Y %H:%M:%S}",
        "{at:%d/%m/%Y %H:%M:%S}",
        "{at:%m/%d/%y %I:%M:%S %p}",
        "{at:%a %b %d %H:%M:%S UTC %Y}",
        "{at:%d-%b-%Y %H:%M:%S}",
        "{at:%H:%M:%S}",
        "{at:%M:%S}.0",
        "{unix:.3f}",
        "{unix:.0f}000",
        "{unix:.0f}000000000",
    ],
)
def test_stamps_run_on_across_midnight(text, stamp):
    got = text(log("timestamp,power [W]", stamp + ",{w}"))
    np.testing.assert_allclose(got.times_s, np.arange(40), atol=1e-6)
    assert (list(got.samples), got.trace.sensor, got.trace.warnings) == (watts(0), "meter", ())


def test_a_date_column_of_its_own_counts(text):
    got = text("Date;Time;Power (W)\n" + "".join(f"0{d}.03.2024;10:00:0{s};5,5\n" for d in (1, 2) for s in range(4)))
    assert (got.segments, got.times_s[4]) == (2, 86_400)


def test_a_change_of_zone_is_not_a_gap(text):
    moments = [(START + timedelta(seconds=n)).astimezone(timezone(timedelta(hours=2 - n // 5))) for n in range(10)]
    got = text("time,watts\n" + "".join(f"{at.isoformat()},5\n" for at in moments))
    assert list(got.times_s) == list(range(10))


DMON = "# gpu    pwr  gtemp  mtemp     sm\n# Idx      W      C      C      %"
DCGM = "#Entity   GRACT        POWER        TOTEC\nID                      W            mJ"
SEVERAL = {
    "index": ("timestamp, index, name, power.draw [W]", "{smi}, {gpu}, NVIDIA H100, {w:.2f} W"),
    "index first": ("index, timestamp, power.limit [W], power.draw [W]", "{gpu}, {smi}, 700.00, {w:.2f}"),
    "no time": ("index, power.draw [W]", "{gpu}, {w:.2f} W"),
    "no header": ("", "{smi}, {gpu}, NVIDIA H100, {w:.2f} W, 700.00 W"),
    "no header or time": ("", "{gpu}, {w:.2f} W"),
    "no index": ("timestamp, power.draw [W]", "{smi}, {w:.2f} W"),
    "dmon": (DMON, "    {gpu}    {w:.0f}     35      -      0"),
    "dmon with date": (
        "#Date       Time        gpu    pwr  gtemp\n#YYYYMMDD   HH:MM:SS    Idx      W      C",
        " {at:%Y%m%d   %H:%M:%S}      {gpu}    {w:.0f}     35",
    ),
    "dmon as CSV": ("#gpu, pwr, gtemp\n#Idx, W, C", "{gpu}, {w:.0f}, 35"),
    "dcgmi": (DCGM, "GPU {gpu}     N/A          {w:.3f}      123456"),
    "columns": ("time,gpu_id,power_w", "{unix:.3f},{gpu},{w}"),
}


@pytest.mark.parametrize("name", SEVERAL)
@pytest.mark.parametrize("gpus", [2, 8])
def test_gpus_are_never_mixed(text, name, gpus):
    content = log(*SEVERAL[name], gpus=gpus)
    first = text(content, rate_hz=1)
    assert (list(first.samples), first.trace.unit, first.segments) == (watts(0), "W", 1)
    assert first.warns(f"{gpus} GPUs") and "GPU 1" in first.trace.channels
    for wanted in ("1", "gpu1", "GPU 1"):
        assert list(text(content, rate_hz=1, channel=wanted).samples) == watts(1)
    with pytest.raises(InputError, match="GPU 0, GPU 1"):
        text(content, rate_hz=1, channel="9")


@pytest.mark.parametrize("name", SEVERAL)
def test_one_gpu_needs_no_choice(text, name):
    got = text(log(*SEVERAL[name]), rate_hz=1)
    assert list(got.samples) == watts(0) and not got.warns("GPUs (")


def test_a_gpu_by_its_uuid_and_a_column_of_it(text):
    content = log("timestamp, index, uuid, power.draw [W], fan [%]", "{smi}, {gpu}, GPU-ab{gpu}, {w}, 3{gpu}", gpus=2)
    assert list(text(content, channel="GPU-ab1").samples) == watts(1)
    assert set(text(content, channel="fan of GPU 1").samples) == {31}
    assert list(text(content, channel=text(content, channel="1").trace.channel).samples) == watts(1)


def test_a_gpu_that_appears_late_is_still_kept_apart(text):
    got = text(log(*SEVERAL["no time"], count=3000) + "1, 5.00 W\n" * 9, rate_hz=1)
    assert len(got.samples) == 3000 and got.warns("2 GPUs")


def test_bare_readings_that_take_turns_are_refused(text):
    with pytest.raises(InputError, match="--gpus 4"):
        text(log("", "{w} W", gpus=4), rate_hz=1)
    assert text(log("", "{w} W"), rate_hz=1).trace.warnings == ()


def test_repeated_headers_are_passed_over(text):
    got = text(log(*SEVERAL["dmon"]) * 3, rate_hz=1)
    assert (list(got.samples), got.trace.warnings) == (watts(0) * 3, ())


def test_instant_power_wins_unless_the_gpu_lacks_it(text):
    header = "timestamp, enforced.power.limit [W], power.draw [W], power.draw.instant [W]"
    assert text(log(header, "{smi}, 700, 1, {w}")).trace.warnings == ()
    got = text(log(header, "{smi}, 700, {w}, [N/A]"))
    assert list(got.samples) == watts(0) and got.warns("average")


@pytest.mark.parametrize(
    "form",
    [
        ("timestamp, power.limit [W], memory.used [MiB]", "{smi}, 700.00 W, {w:.0f} MiB"),
        ("#Entity   SMACT   TENSO\nID", "GPU 0     0.1     {w}"),
    ],
)
def test_a_log_without_power_is_refused(text, form):
    with pytest.raises(InputError, match="no power"):
        text(log(*form), rate_hz=1)
