"""A reading has its own GPU's clock, serial number and host, and neither a rail nor a pause makes a GPU."""

from datetime import UTC, datetime

import numpy as np
import pytest

from powersig import InputError, open_traces
from tests.audit.node.test_identity import audited
from tests.audit.node.test_series import UNIX, opened, query, reindexed, save, verdicts
from tests.audits import kinds
from tests.node_logs import declaration, readings, steady_gpus

DAY_S = 86_400
SERIALS = ["1652023001234", "1652023005678", "0322023009999"]


def iso(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")


@pytest.mark.parametrize("stamp", [iso, str])
@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("time_gpu0,time_gpu1,power_gpu0,power_gpu1", "ABab"),
        ("time_gpu1,time_gpu0,power_gpu0,power_gpu1", "BAab"),
        ("gpu0_power,gpu0_timestamp,gpu1_power,gpu1_timestamp", "aAbB"),
        ("time,time_gpu1,power_gpu0,power_gpu1", "ABab"),
        ("t1,t0,gpu0_w,gpu1_w", "BAab"),
        ("t1,gpu0_w,t2,gpu1_w", "AaBb"),
        ("gpu0_w,time,gpu1_w,time.1", "aAbB"),
        ("time,time,gpu0_w,gpu1_w", "ABab"),
        ("right_time,left_time,left_power,right_power", "BAab"),
        ("node1_gpu0_time,node0_gpu0_time,node0_gpu0_power,node1_gpu0_power", "BAab"),
    ],
)
def test_each_gpu_has_its_own_clock(tmp_path, header, order, stamp):
    a, b = steady_gpus(2, 60)
    cells = ({"A": stamp(UNIX - DAY_S + n), "B": stamp(UNIX + n), "a": a[n], "b": b[n]} for n in range(60))
    log = save(tmp_path / "n.csv", header, ([each[key] for key in order] for each in cells))
    starts = {each.samples()[0]: datetime.fromisoformat(each.started).timestamp() for each in open_traces(log)}
    assert starts == {a[0]: UNIX - DAY_S, b[0]: UNIX}


def test_each_gpu_has_its_own_date(tmp_path):
    a, b = steady_gpus(2, 600)
    lines = (("2026-02-28", "2026-03-01", iso(UNIX + n)[11:19], a[n], b[n]) for n in range(600))
    log = save(tmp_path / "n.csv", "date_gpu0,date_gpu1,time,gpu0_w,gpu1_w", lines)
    assert verdicts(audited(log, declaration(tmp_path / "d.json", 600))) == {
        "GPU 0": "inconclusive",
        "GPU 1": "consistent",
    }


def test_clocks_that_part_late_are_kept_apart(tmp_path):
    lines = (
        (UNIX + n, UNIX + n + 500 * (n > 5000), *pair) for n, pair in enumerate(zip(*steady_gpus(2, 6000), strict=True))
    )
    log = save(tmp_path / "n.csv", "time_gpu0,time_gpu1,gpu0_w,gpu1_w", lines)
    assert [round(each.times_s()[-1]) for each in open_traces(log)] == [5999, 6499]


@pytest.mark.parametrize("second", ["time_gpu1", "uptime"])
def test_a_gpu_with_no_clock_among_others_is_refused(tmp_path, second):
    log = save(
        tmp_path / "n.csv", f"time_gpu0,{second},gpu0_w,gpu2_w", ((UNIX + n, UNIX + n, 300, 310) for n in range(60))
    )
    with pytest.raises(InputError, match="gpu2_w"):
        open_traces(log)


@pytest.mark.parametrize("column", ["serial", "gpu_serial", "Serial Number", "board_serial", "S/N"])
def test_a_serial_number_is_followed(tmp_path, column):
    header, declared = f"time,index,{column},power_w", declaration(tmp_path / "d.json", 600)
    lost = save(tmp_path / "lost.csv", header, reindexed(SERIALS, steady_gpus(3, 600)))
    assert verdicts(audited(lost, declared)) == {"GPU 0": "inconclusive", "GPU 1": "consistent", "GPU 2": "consistent"}
    lines = [(UNIX + n, 0, SERIALS[n // 300], w) for n, w in enumerate(readings(300, 600, 1))]
    assert [*map(len, opened(save(tmp_path / "swapped.csv", header, lines)).values())] == [300, 300]


@pytest.mark.parametrize("serial", [SERIALS[0], "0", "N/A"])
def test_gpus_that_share_a_serial_stay_apart(tmp_path, serial):
    lines = [(UNIX + n, k, serial, 300 + n) for n in range(60) for k in (0, 1)]
    series = [
        ({"__name__": "gpu_power", "gpu": str(k), "serial": serial}, enumerate(readings(300, 60, k))) for k in (0, 1)
    ]
    for log in (save(tmp_path / "n.csv", "time,index,serial,power_w", lines), query(tmp_path / "q.json", *series)):
        assert list(opened(log)) == ["GPU 0", "GPU 1"]


HOSTS = ["agent_host", "source", "system", "site", "rack", "agentHostName", "node_label", "rack_id", "job_node"]
OTHERS = ["pod", "job", "pid", "phase", "pstate", "host_pid", "node_status", "pod_ip", "power_source", "resource"]


@pytest.mark.parametrize("column", HOSTS + OTHERS)
def test_hosts_are_known_by_their_words(tmp_path, column):
    watts, names = readings(300, 120, 1), ("ax", "bx")
    lines = [(UNIX + n, names[n // 60], 0, w) for n, w in enumerate(watts)]
    series = [
        ({"__name__": "gpu_power", "gpu": "0", column: names[k]}, [*enumerate(watts)][60 * k :][:60]) for k in (0, 1)
    ]
    expected = ["ax GPU 0", "bx GPU 0"] if column in HOSTS else ["GPU 0"]
    assert list(opened(save(tmp_path / "n.csv", f"time,{column},gpu,power_w", lines))) == expected
    assert column == "job" or list(opened(query(tmp_path / "q.json", *series))) == expected


def test_hosts_of_one_name_in_two_racks_are_two(tmp_path):
    lines = [(UNIX + n, 101 + n // 60, "n1", 0, w) for n, w in enumerate(readings(300, 120, 1))]
    assert list(opened(save(tmp_path / "n.csv", "time,rack,host,gpu,power_w", lines))) == [
        "101 n1 GPU 0",
        "102 n1 GPU 0",
    ]


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("pcie_slot_w,pcie_8pin_w", 1),
        ("rail_12v_w,rail_3v3_w", 1),
        ("12V power,3.3V power", 1),
        ("gpu0_12v_w,gpu0_aux_w", 1),
        ("gpu0_12v_w,gpu0_aux_w,gpu1_12v_w,gpu1_aux_w", 2),
        ("power_a,power_b", 2),
    ],
)
def test_rails_do_not_stand_in_for_gpus(tmp_path, names, count):
    columns = steady_gpus(names.count(",") + 1, 600)
    log = save(tmp_path / "n.csv", f"time,{names}", zip(UNIX + np.arange(600), *columns, strict=True))
    for gpus in (count, count + 1):
        found = kinds(audited(log, declaration(tmp_path / "d.json", 600, gpus=gpus)))
        assert ("device-missing" in found) == (gpus > count)


@pytest.mark.parametrize("rails", [(0, 1), ("12V", "aux"), ("12V", "3.3V"), ("left", "right")])
def test_rails_in_rows_do_not_stand_in_for_gpus(tmp_path, rails):
    lines = [
        (UNIX + n, *pair)
        for n, row in enumerate(np.transpose(steady_gpus(2, 600)))
        for pair in zip(rails, row, strict=True)
    ]
    log = save(tmp_path / "n.csv", "time,rail,power_w", lines)
    assert len(opened(log)) == 2
    assert "device-missing" in kinds(audited(log, declaration(tmp_path / "d.json", 600, gpus=2)))


@pytest.mark.parametrize(("step_s", "missed", "cycle"), [(1, 2, 7), (1, 2, 4), (1, 30, 38), (0.1, 2, 7), (5, 3, 10)])
@pytest.mark.parametrize("jitter", [0, 0.03])
def test_one_gpu_that_misses_polls_is_one(tmp_path, step_s, missed, cycle, jitter):
    times_s = UNIX + step_s * (np.arange(600) + np.random.default_rng(0).uniform(0, jitter, 600))
    lines = [(iso(times_s[n]), w) for n, w in enumerate(readings(300, 600, 1)) if n % cycle >= missed]
    assert list(opened(save(tmp_path / "n.csv", "ts,power_w", lines)).values()) == [[w for _, w in lines]]


def test_slow_bursts_with_levels_are_refused(tmp_path):
    lines = [(iso(UNIX + n), w + 300 * (n % 7 > 3)) for n, w in enumerate(readings(300, 600, 1)) if n % 7 >= 2]
    with pytest.raises(InputError, match="--gpus"):
        open_traces(save(tmp_path / "n.csv", "ts,power_w", lines))
