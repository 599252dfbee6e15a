"""Each series of a log has one identity, by `verify`, `monitor` and `fleet` alike."""

import json
import threading
from datetime import timedelta

import numpy as np
import pytest

from powersig import InputError, ReadOptions, monitor, open_trace, open_traces, verify
from powersig.formats import opening
from powersig.formats.text import rows
from powersig.formats.text.log import follow_text
from tests.audit.node.test_identity import audited
from tests.audits import kinds
from tests.node_logs import BEGAN, declaration, readings, real_run, steady_gpus, steady_reference, write_log

UNIX = int(BEGAN.timestamp())
UUIDS = [f"GPU-{n}a1b2c3d-1111-2222-3333-444455556666" for n in (7, 2, 5)]
BUSES = [f"00000000:{n}B:00.0" for n in (7, 2, 5)]


def save(path, header, lines):
    path.write_text("".join(",".join(map(str, cells)) + "\n" for cells in [[header], *lines]))
    return path


def query(path, *series):
    result = [{"metric": labels, "values": [[UNIX + t, f"{w}"] for t, w in values]} for labels, values in series]
    path.write_text(json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}}))
    return path


def opened(path, **options):
    """The readings of each device, once a reader that follows the log in small pieces has given the same."""
    whole = {trace.device: trace.samples().tolist() for trace in open_traces(path, ReadOptions(**options))}
    content, followed = path.read_bytes(), {}
    pieces = (content[first : first + 300] for first in range(0, len(content), 300))
    for trace, block in follow_text(path, pieces, ReadOptions(**options), threading.Event()):
        followed.setdefault(id(trace), []).extend(getattr(block, "samples", ()))
    assert sorted(followed.values()) == sorted(whole.values())
    return whole


def verdicts(result):
    return {each.device: each.verdict for each in result.devices}


@pytest.mark.parametrize("column", ["host", "worker", "Node Name", "instance_id", "machine", "k8s_node", "worker_id"])
@pytest.mark.parametrize("files", [1, 2])
def test_two_hosts_do_not_cover_one_period(tmp_path, column, files):
    def verified(hosts):
        lines = [(UNIX + n, hosts[n // 300], 0, w) for n, w in enumerate(readings(300, 600, 1))]
        parts = np.array_split(np.array(lines, object), files)
        logs = [save(tmp_path / f"{n}.csv", f"time,{column},gpu,power_w", part) for n, part in enumerate(parts)]
        declared = declaration(tmp_path / "d.json", 600)
        return verify(logs, declared=declared, reference=steady_reference()) if logs[1:] else audited(*logs, declared)

    assert verdicts(verified("ab")) == {"a GPU 0": "inconclusive", "b GPU 0": "inconclusive"}
    assert verdicts(verified("aa")) == {"GPU 0": "consistent"}


@pytest.mark.parametrize("header", ["time,host,power_w", "time_s,worker,power_w"])
def test_two_hosts_with_no_index_are_two_devices(tmp_path, header):
    first = UNIX * ("time_s" not in header)
    lines = [(first + n, "ab"[n // 300], w) for n, w in enumerate(readings(300, 600, 1))]
    logs = [save(tmp_path / f"{n}.csv", header, lines[300 * n : 300 * n + 300]) for n in (0, 1)]
    for given in (logs, save(tmp_path / "both.csv", header, lines)):
        assert list(verdicts(verify(given, declared="inference", reference=steady_reference()))) == ["a", "b"]


def reindexed(names, gpus):
    return [
        (UNIX + n, gpu - (n >= 300), names[gpu], gpus[gpu][n]) for n in range(600) for gpu in range(n >= 300, len(gpus))
    ]


@pytest.mark.parametrize(("column", "names"), [("uuid", UUIDS), ("pci.bus_id", BUSES), ("which", UUIDS)])
@pytest.mark.parametrize("bulk_bytes", [1, 10**9])
def test_gpus_are_followed_when_their_index_changes(tmp_path, monkeypatch, column, names, bulk_bytes):
    monkeypatch.setattr(rows, "BULK_BYTES", bulk_bytes)
    gpus, header = steady_gpus(3, 600), f"time,index,{column},power_w"
    lines, declared = reindexed(names, gpus), declaration(tmp_path / "d.json", 600, gpus=3)
    log = save(tmp_path / "n.csv", header, lines)
    assert list(opened(log).values()) == [gpus[0][:300].tolist(), gpus[1].tolist(), gpus[2].tolist()]
    logs = [save(tmp_path / "b.csv", header, lines[900:]), save(tmp_path / "a.csv", header, lines[:900])]
    for result in (audited(log, declared), verify(logs, declared=declared, reference=steady_reference())):
        assert verdicts(result) == {"GPU 0": "inconclusive", "GPU 1": "consistent", "GPU 2": "consistent"}


def test_a_gpu_that_takes_anothers_place_is_another(tmp_path):
    lines = [(UNIX + n, 0, UUIDS[n // 300], w) for n, w in enumerate(readings(300, 600, 1))]
    log = save(tmp_path / "n.csv", "time,index,uuid,power_w", lines)
    assert set(verdicts(audited(log, declaration(tmp_path / "d.json", 600))).values()) == {"inconclusive"}
    assert [len(open_trace(log, ReadOptions(channel=name)).samples()) for name in list(opened(log))[1:]] == [300]


def test_an_error_in_place_of_a_uuid_makes_no_gpu(tmp_path):
    lines = [(UNIX + n, k, "[Unknown Error]" if n == 50 else UUIDS[k], 300 + n) for n in range(99) for k in (0, 1)]
    assert list(opened(save(tmp_path / "n.csv", "time,index,uuid,power_w", lines))) == ["GPU 0", "GPU 1"]


def test_labels_are_followed_by_their_uuid(tmp_path):
    def series(gpu, index, first):
        labels = {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": str(index), "UUID": UUIDS[gpu]}
        return labels, [(t, 100 * gpu + 100 + t) for t in range(first, first + 30)]

    found = opened(query(tmp_path / "q.json", series(1, 0, 30), series(0, 0, 0), series(1, 1, 0)))
    assert found == {"GPU 0": list(range(100, 130)), "GPU 1": list(range(200, 260))}


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("gpu0_socket_power,gpu0_gfx_power", 0),
        ("socket_power,Package Power (W)", 0),
        ('"gpu_package_power{gpu_id=""0""}","gpu_slowdown_power_usage{gpu_id=""0""}"', 0),
        ("power0,power1,power_total", 2),
        ("pcie_12v_w,aux_w,card_w", 2),
        ("module.power.draw.instant [W],power.draw.average [W]", 1),
        ("PowerCapacityWatts,PowerConsumedWatts,PowerAllocatedWatts", 1),
    ],
)
def test_the_powers_of_one_thing_are_one_device(tmp_path, names, read):
    columns = [*steady_gpus(2, 600), sum(steady_gpus(2, 600)).round(2)][: names.count(",") + 1]
    log = save(tmp_path / "n.csv", f"time,{names}", zip(UNIX + np.arange(600), *columns, strict=True))
    assert list(opened(log).values()) == [columns[read].tolist()]
    assert "device-missing" in kinds(audited(log, declaration(tmp_path / "d.json", 600, gpus=2)))


@pytest.mark.parametrize("names", ["node1_gpu0_power,node2_gpu0_power", "power_a,power_b", "gpu0_w,gpu1_w,total_w"])
def test_the_powers_of_two_things_are_two(tmp_path, names):
    columns = steady_gpus(names.count(",") + 1, 60)
    log = save(tmp_path / "n.csv", f"time,{names}", zip(range(60), *columns, strict=True))
    assert list(opened(log).values()) == [each.tolist() for each in columns[:2]]


@pytest.mark.parametrize(("parts", "read"), [(("12V", "aux", "total"), [2]), (("gpu0", "gpu1", "total"), [0, 1])])
def test_a_total_among_the_rows(tmp_path, parts, read):
    lines = [(UNIX + n, name, 100 * k + n + 1) for n in range(60) for k, name in enumerate(parts)]
    traces = open_traces(save(tmp_path / "n.csv", "time,sensor,power_w", lines))
    assert [(trace.samples()[0] // 100, trace.notes) for trace in traces] == [(k, ()) for k in read]


def test_two_metrics_of_a_gpu_are_one_device_and_either_can_be_chosen(tmp_path):
    names = ("gpu_package_power", "gpu_power_usage")
    series = [
        ({"__name__": name, "gpu_id": "0"}, [(t, 100 * k + t + 1) for t in range(30)]) for k, name in enumerate(names)
    ]
    log = query(tmp_path / "q.json", *series)
    assert opened(log) == {"GPU 0": list(range(1, 31))}
    assert opened(log, channel="gpu_power_usage of GPU 0") == {"GPU 0": list(range(101, 131))}


@pytest.mark.parametrize(("step_s", "hold_s"), [(1, 30), (1, 5), (1, 2), (15, 30), (0.1, 1), (2, 15)])
@pytest.mark.parametrize("header", ["time,DCGM_FI_DEV_POWER_USAGE", "Time,Value"])
def test_held_readings_have_their_own_rate(tmp_path, step_s, hold_s, header):
    watts, times_s = readings(300, 41, 1), np.arange(0, 40 * hold_s, step_s)
    held = watts[((times_s + 0.41 * hold_s) // hold_s).astype(int)]
    log = save(tmp_path / "n.csv", header, zip((UNIX + times_s).round(1), held, strict=True))
    assert open_trace(log).rate_hz == pytest.approx(1 / hold_s, rel=0.05)
    assert opened(log)[""][:40] == watts[:40].tolist()


@pytest.mark.parametrize("level_w", [300, 600])
def test_held_readings_neither_clear_nor_accuse(tmp_path, level_w):
    held = readings(level_w, 30, 1).repeat(30)
    labels = {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": "0"}
    for log in (query(tmp_path / "q.json", (labels, enumerate(held))), write_log(tmp_path / "n.csv", [held])):
        result = audited(log)
        assert result.verdict == "inconclusive" and "too-slow" in kinds(result)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("chance", [0.02, 0.1, 0.4])
def test_an_idle_gpu_is_not_held(tmp_path, seed, chance):
    rng = np.random.default_rng(seed)
    watts = readings(70, 900, seed)[np.cumsum(rng.random(900) < chance)]
    assert opened(write_log(tmp_path / "n.csv", [watts])) == {"GPU 0": watts.tolist()}


@pytest.mark.parametrize("seed", range(3))
def test_failed_polls_accuse_nobody(tmp_path, seed):
    watts = readings(300, 700, seed)
    watts[np.random.default_rng(seed).choice(700, 19, replace=False)] = 0
    log = write_log(tmp_path / "n.csv", [watts])
    assert np.isnan(open_trace(log).samples()).sum() == 19 and "invalid" in str(open_trace(log).warnings)
    assert audited(log).verdict != "violation"


@pytest.mark.parametrize("stamp", ["", "{t}", "{t}.{gpu}01", "{half}"])
def test_gpus_with_no_index_are_refused_until_they_are_counted(tmp_path, stamp):
    gpus = [readings(level_w, 100, level_w) for level_w in (300, 340)]
    lines = [
        [stamp.format(t=t, gpu=gpu, half=t + gpu / 2), gpus[gpu][t]][not stamp :] for t in range(100) for gpu in (0, 1)
    ]
    log = save(tmp_path / "n.csv", "time_s," * bool(stamp) + "power_w", lines)
    with pytest.raises(InputError, match="--gpus"):
        open_traces(log, ReadOptions(rate_hz=None if stamp else 1))
    assert opened(log, gpus=2, rate_hz=1) == {"GPU 0": gpus[0].tolist(), "GPU 1": gpus[1].tolist()}


def test_gpus_alike_that_share_each_stamp_are_parted(tmp_path):
    log = write_log(tmp_path / "n.csv", gpus := steady_gpus(2, 100))
    log.write_text(log.read_text().replace(" index,", "").replace(", 0,", ",").replace(", 1,", ","))
    assert list(opened(log).values()) == [each.tolist() for each in gpus]


@pytest.mark.parametrize("late_s", [0.03, 0.07, 0.095])
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_polls_that_are_split_are_read(tmp_path, late_s, share):
    gpus, is_split = steady_gpus(8, 300), np.random.default_rng(0).random(300) < share
    is_split[100:106] = True
    times_s = np.arange(300)[:, None] / 10 + np.arange(8) / 4000 + np.outer(is_split, np.arange(8) > 0) * late_s
    lines = [
        (f"{BEGAN + timedelta(seconds=time_s):%Y/%m/%d %H:%M:%S.%f}"[:-3], gpus[gpu][poll])
        for (poll, gpu), time_s in np.ndenumerate(times_s)
    ]
    log = save(tmp_path / "n.csv", "timestamp,power.draw [W]", lines)
    assert [trace.samples().tolist() for trace in open_traces(log)] == [each.tolist() for each in gpus]
    with pytest.raises(InputError, match="index"):
        open_traces(save(log, "timestamp,power.draw [W]", lines[:1203] + lines[1204:]))


@pytest.mark.parametrize("name", ["adc", "hall_raw", "Current (counts)", "A0", "value"])
def test_counts_are_no_watts_until_they_are_calibrated(tmp_path, name):
    counts = (2048 + 4 * readings(300, 600, 1)).round().astype(int)
    log = save(tmp_path / "n.csv", f"time,{name}", zip(UNIX + np.arange(600), counts, strict=True))
    raw = audited(log)
    assert raw.verdict == "inconclusive" and not any(each.energy_kwh for each in raw.usage.values())
    assert opened(log, scale=0.25, offset=-512) == {"": (counts / 4 - 512).tolist()}
    result = audited(log, options=ReadOptions(scale=0.25, offset=-512))
    assert (result.verdict, result.usage["inference"].energy_kwh) == ("consistent", pytest.approx(0.05, rel=0.05))


@pytest.mark.parametrize("given", [{"gpus": 0}, {"gpus": 1.5}, {"scale": 0}, {"scale": np.nan}, {"offset": np.inf}])
def test_impossible_options_are_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        ReadOptions(**given)


def test_a_monitor_keeps_gpus_that_have_times_of_their_own(tmp_path, monkeypatch):
    lines = zip(UNIX + np.arange(600), readings(300, 600, 1), UNIX + 0.25 + np.arange(600), readings(600, 600, 2))  # noqa: B905
    log = save(tmp_path / "n.csv", "time_gpu0,power_gpu0,time_gpu1,power_gpu1", lines)
    assert list(opened(log)) == ["GPU 0", "GPU 1"]
    with log.open() as stream:
        monkeypatch.setattr(opening.sys, "stdin", stream)
        watched = monitor("-", declared="inference", reference=steady_reference())
    assert watched.verdict == audited(log).verdict == "violation" and "left-out" not in watched.findings


def test_errors_in_place_of_lost_gpus_leave_the_rest_readable(tmp_path):
    lost = "Unable to determine the device handle for GPU{0}: 0000:4{0}:00.0: Unknown Error"
    lines = [(lost.format(gpu),) if gpu and n > 3 else (UNIX + n, gpu, 300 + n) for n in range(100) for gpu in range(8)]
    traces = open_traces(save(tmp_path / "n.csv", "time,index,power_w", lines))
    assert [len(trace.samples()) for trace in traces] == [100] + [4] * 7 and "Unable" in str(traces[0].warnings)


@pytest.mark.parametrize("name", ["58-accumulation", "59-gpt", "61-lora"])
def test_a_real_node_with_no_index_is_never_one_series(data, tmp_path, name):
    times_s, gpus, watts = np.loadtxt(data / f"site-trials/logs/{name}.csv.gz", delimiter=",", skiprows=1)[:4000].T
    stamps = [f"{BEGAN + timedelta(seconds=time_s):%Y/%m/%d %H:%M:%S.%f}"[:-3] for time_s in times_s]
    traces = open_traces(save(tmp_path / "n.csv", "timestamp,power.draw [W]", zip(stamps, watts, strict=True)))
    assert [each.samples().tolist() for each in traces] == [watts[gpus == gpu].tolist() for gpu in np.unique(gpus)]
    with pytest.raises(InputError, match="--gpus"):
        open_traces(save(tmp_path / "n.csv", "time_s,power_w", zip(times_s, watts, strict=True)))


@pytest.mark.parametrize("job", ["resnet50_pytorch", "mask_rcnn_tensorflow", "transformer_xl_tensorflow"])
@pytest.mark.parametrize("digits", [0, 2])
def test_a_real_run_that_is_held_is_read_once(data, tmp_path, job, digits):
    for capture in range(1, 6):
        watts = real_run(data, f"{job}_inference", capture).round(digits)
        held = np.concatenate([np.full(100, 30.0), watts[::15].repeat(15)])
        assert open_trace(write_log(tmp_path / "n.csv", [held])).rate_hz == pytest.approx(1 / 15, rel=0.15)
        assert open_trace(write_log(tmp_path / "n.csv", [watts])).rate_hz == 1


@pytest.mark.parametrize(
    ("name", "unit_s"),
    [("time_min", 60), ("elapsed_min", 60), ("TimeMin", 60), ("time_h", 3600), ("t_hr", 3600), ("time_days", 86_400)],
)
def test_a_long_unit_of_time_is_read_from_the_name(tmp_path, name, unit_s):
    log = save(tmp_path / "n.csv", f"{name},power_w", zip(np.arange(600) / unit_s, readings(300, 600, 1), strict=True))
    assert open_trace(log).rate_hz == pytest.approx(1)


@pytest.mark.parametrize("step", [1 / 60, 10 / 60, 1 / 3600, 30 / 3600])
def test_time_with_no_unit_that_looks_like_minutes_or_hours_is_refused(tmp_path, step):
    lines = zip((np.arange(600) * step).round(6), readings(300, 600, 1), strict=True)
    with pytest.raises(InputError, match="minutes or hours"):
        open_trace(save(tmp_path / "n.csv", "time,power_w", lines))


@pytest.mark.parametrize("name", ["Step", "epoch", "iteration"])
def test_a_count_of_steps_is_no_time(tmp_path, name):
    gpus = [readings(300, 600, seed) for seed in (1, 2)]
    lines = [(n, gpu, own[n]) for n in range(600) for gpu, own in enumerate(gpus)]
    log = save(tmp_path / "n.csv", f"{name},gpu,power_w", lines)
    with pytest.raises(InputError, match="--rate"):
        open_traces(log)
    found = open_traces(log, ReadOptions(rate_hz=0.1))
    assert [(each.rate_hz, each.samples().tolist()) for each in found] == [(0.1, own.tolist()) for own in gpus]


@pytest.mark.parametrize("per_watt", [1e3, 1e-3])
def test_honest_work_in_another_unit_is_not_accused(tmp_path, per_watt):
    lines = zip(UNIX + np.arange(600), per_watt * readings(300, 600, 1), strict=True)
    result = audited(log := save(tmp_path / "n.csv", "time,power", lines))
    assert result.verdict == "inconclusive" and "--scale" in result.findings[0].detail
    assert audited(log, options=ReadOptions(scale=1 / per_watt)).verdict == "consistent"
    assert per_watt < 1 or not any(each.energy_kwh for each in verify(log, declared="inference").usage.values())


@pytest.mark.parametrize(
    ("poll_s", "apart_s", "levels"), [(1, 0, (300, 303)), (1, 0.3, (300, 303)), (30, 0, (300,) * 3), (1, 0, (70, 72))]
)
def test_merged_nodes_with_no_host_are_refused(tmp_path, poll_s, apart_s, levels):
    rng, nodes = np.random.default_rng(0), list(enumerate(levels))
    lines = [
        (UNIX + poll * poll_s + node * apart_s, gpu, round(level + rng.normal(), 2))
        for poll in range(600)
        for node, level in nodes
        for gpu in range(2)
    ]
    with pytest.raises(InputError, match=f"{len(levels)} nodes"):
        open_traces(save(tmp_path / "n.csv", "time,gpu,power_w", lines))


@pytest.mark.parametrize("rate_hz", [2, 10])
def test_one_node_with_stamps_in_whole_seconds_is_read(tmp_path, rate_hz):
    gpus = [readings(300, 600, seed) for seed in (1, 2)]
    lines = [(UNIX + n // rate_hz, gpu, own[n]) for n in range(600) for gpu, own in enumerate(gpus)]
    found = open_traces(save(tmp_path / "n.csv", "time,gpu,power_w", lines))
    assert [each.rate_hz for each in found] == pytest.approx([rate_hz] * 2, rel=0.02)
