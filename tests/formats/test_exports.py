"""What Prometheus, InfluxDB and nvidia-smi export, each an entry of one table."""

import csv
import json
import threading

import numpy as np
import pytest

from powersig import InputError, ReadOptions, monitor, open_traces, verify
from powersig.formats.opening import follow_devices
from tests.formats.helpers import read
from tests.node_logs import BEGAN, steady_gpus, steady_reference

T0 = int(BEGAN.timestamp())
WATTS = steady_gpus(2, 600)


def series(gpu, seconds, **labels):
    metric = {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": str(gpu), "UUID": f"GPU-a{gpu}", **labels}
    return {"metric": metric, "values": [[T0 + n, str(WATTS[gpu][n])] for n in seconds]}


def answer(*result, indent=None, **more):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}, **more}, indent=indent)


def page(seconds, **more):
    return answer(series(0, seconds), series(1, seconds), **more)


def promtool(*result):
    lines = []
    for each in result:
        labels = ", ".join(f'{key}="{value}"' for key, value in each["metric"].items() if key != "__name__")
        lines += [f"{each['metric']['__name__']}{{{labels}}} =>", *(f"{w} @[{t}]" for t, w in each["values"])]
    return "\n".join(lines) + "\n"


def influxql(header, row):
    """One series for each GPU and state, as GROUP BY * gives them."""
    text = ""
    for gpu in range(2):
        for state, seconds in (("P0", range(200, 400)), ("P2", [*range(200), *range(400, 600)])):
            tags = f"host=n1,index={gpu},pstate={state}"
            text += header.format(tags=tags.replace(",", ", "))
            text += "".join(row.format(tags=tags, ns=(T0 + n) * 10**9, w=WATTS[gpu][n]) for n in seconds)
    return text


def xml(second):
    gpus = (
        f'<gpu id="0:{gpu}B:00.0">\n<uuid>GPU-a{gpu}</uuid>\n<minor_number>{gpu}</minor_number>\n<gpu_power_readings>\n'
        f"<average_power_draw>1.00 W</average_power_draw>\n<instant_power_draw>{WATTS[gpu][second]} W"
        "</instant_power_draw>\n</gpu_power_readings>\n<module_power_readings>\n<instant_power_draw>900.00 W"
        "</instant_power_draw>\n</module_power_readings>\n</gpu>\n"
        for gpu in range(2)
    )
    stamp = f"<timestamp>Sun Mar  1 08:{second // 60:02}:{second % 60:02} 2026</timestamp>"
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n{stamp}\n{"".join(gpus)}</nvidia_smi_log>\n'


def stale():
    old = series(0, range(300), pod="z")
    old["values"] += [[T0 + n, old["values"][-1][1]] for n in range(300, 400)]
    return answer(series(0, range(300, 600), pod="a"), old, series(1, range(600)))


CHURN = (series(0, range(200, 400), pod="a"), series(0, [*range(200), *range(400, 600)]), series(1, range(600)))
NODES = {
    "pod churn": answer(*CHURN),
    "a pod that has ended": stale(),
    "pages that share their ends": f"{page(range(301))}\n{page(range(300, 600))}\n",
    "pages out of order": page(range(300, 600), indent=1) + page(range(300), indent=1),
    "a list of pages": f"[{page(range(300))},{page(range(300, 600))}]",
    "promtool": promtool(*CHURN),
    "promtool's JSON": json.dumps(CHURN),
    "InfluxQL's CSV": influxql("name,tags,time,power_draw\n", 'nvidia_smi,"{tags}",{ns},{w}\n'),
    "InfluxQL from a spreadsheet": influxql("Time;power_draw;Tags\n", "{ns};{w};{tags}\n"),
    "InfluxQL's columns": influxql("\nname: smi\ntags: {tags}\ntime  power_draw\n----  ----\n", "{ns} {w}\n")[1:],
    "line protocol": "".join(
        f"cpu,host=n1 usage_idle=9 {T0 + n}000\nnvidia_smi,host=n1,index={gpu},name=NVIDIA\\ H100,pstate=P{n % 3} "
        f'driver="5 7,0",power_draw={WATTS[gpu][n]},power_limit=700i {T0 + n}000\n'
        for n in range(600)
        for gpu in range(2)
    ),
    "XML": "".join(map(xml, range(600))),
}


class StopsAtTheEnd(threading.Event):
    def wait(self, timeout=None):
        self.set()


@pytest.mark.parametrize("name", NODES)
def test_an_export_gives_each_gpu_whole_when_it_is_opened_or_followed(tmp_path, name):
    (path := tmp_path / "export").write_text(NODES[name])
    traces = open_traces(path, ReadOptions(timezone="UTC"))
    expected = {f"GPU {gpu}": watts.tolist() for gpu, watts in enumerate(WATTS)}
    assert {each.device: each.samples().tolist() for each in traces} == expected
    assert {(each.started, each.rate_hz, each.unit, each.notes) for each in traces} == {(BEGAN.isoformat(), 1, "W", ())}
    followed = {device: [] for device in expected}
    for trace, block in follow_devices(str(path), ReadOptions(), StopsAtTheEnd()):
        followed[trace.device].extend(block.samples)
    assert followed == expected


@pytest.mark.parametrize(
    ("text", "word", "verdict"),
    [
        (page(range(600), infos=["PromQL info: no counter"]), "counter", "consistent"),
        (page(range(600), warnings=["PromQL warning: bad quantile"]), "quantile", "consistent"),
        (page(range(600), warnings=["remote_read: store timed out"]), "timed out", "inconclusive"),
        (page(range(600), isPartial=True), "partial", "inconclusive"),
        (page(range(600)) + '{"status":"error","errorType":"timeout","error":"slow"}', "slow", "inconclusive"),
    ],
    ids=range(5),
)
def test_what_prometheus_says_reaches_the_user(tmp_path, text, word, verdict):
    (path := tmp_path / "a.json").write_text(text)
    terms = {"declared": "inference", "reference": steady_reference()}
    assert read(path).warns(word)
    assert verify(path, **terms).verdict == monitor(path, **terms, give_up_s=20).verdict == verdict


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"status":"error","errorType":"bad_data","error":"exceeded maximum resolution"}', "resolution"),
        (answer(), "no readings"),
        (page(range(9)) + page(range(9, 20))[:-9], "cut short"),
        (answer(series(0, range(9), box="a"), series(1, range(9), box="b")).replace('1"', '0"'), "two readings"),
        (f"cpu,host=n1 usage_idle=9 {T0}\n" * 30, "line protocol"),
    ],
    ids=range(5),
)
def test_an_export_that_cannot_be_used_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "export").write_text(text)
    with pytest.raises(InputError, match=cause):
        open_traces(tmp_path / "export")


@pytest.mark.parametrize("name", ["XML", "line protocol"])
def test_a_cut_export_is_noted(tmp_path, name):
    (tmp_path / "export").write_text(NODES[name][:-8])
    assert "cut-short" in [note.kind for note in open_traces(tmp_path / "export")[0].notes]


def test_every_cluster_log_has_its_right_outcome(data):
    rows, wrong = list(csv.DictReader((data / "cluster-logs/expected.csv").read_text().splitlines())), {}
    for row in rows:
        rate = row["options"].removeprefix("--rate ")
        try:
            got = read(data / "cluster-logs" / row["file"], rate_hz=float(rate) if rate else None)
        except InputError as error:
            wrong[row["file"]] = error.cause
            continue
        samples, (quantity, _, owner) = got.samples, row["channel"].partition(" of ")
        found = (got.trace.rate_hz, len(samples), samples[0], np.nanmin(samples), np.nanmax(samples))
        expected = [float(row[key]) for key in ("rate_hz", "samples", "first", "min", "max")]
        is_named = got.trace.channel.startswith(quantity) and (owner != "GPU 0" or got.trace.device == owner)
        if found != pytest.approx(expected, 1e-3) or not is_named:
            wrong[row["file"]] = got.trace.channel, found
    assert rows and not wrong
