"""Many nodes at once: on this machine, and on a real Dask scheduler with two worker processes on loopback."""

import json
import os
import shutil
from datetime import timedelta
from itertools import product

import numpy as np
import pytest
from distributed import Client

import powersig
from powersig import InputError
from powersig.formats import write_trace
from powersig.interop import plain
from powersig.parallel import run_each
from powersig.report import fleet as fleet_run
from tests.api.test_cluster import start, tasks_run
from tests.node_logs import BEGAN, as_meter, declaration, readings, steady_gpus, steady_reference, write_log
from tests.signals import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
WORST_FIRST = ["n17", "n3", "n11", "n8", "n14", "n5"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Twenty nodes of four GPUs. On three of them some GPUs run other work, one log is no log, and two have gaps."""
    folder = tmp_path_factory.mktemp("site")
    powersig.save_reference(steady_reference(), folder / "reference.json")
    for node in range(20):
        gpus = steady_gpus(4, 600, 100 + node)
        for gpu in {3: (0, 3), 11: (1,), 17: (0, 1, 2, 3)}.get(node, ()):
            gpus[gpu] += 200
        gpus[2][200 : {5: 260, 14: 500}.get(node, 0)] = np.nan
        write_log(folder / f"n{node}.csv", gpus)
    (folder / "n8.csv").write_text("The disk was full.\n")
    write_rows(folder / "nodes.csv", [{"node": f"n{node}", "path": f"n{node}.csv"} for node in range(20)])
    return folder


def fleet(nodes, **more):
    return powersig.fleet(nodes, **{"declared": "inference", "reference": steady_reference(), "jobs": 1} | more)


def test_a_dask_scheduler_gives_twenty_nodes_the_verdicts_of_a_local_run(run, site, keys, tmp_path, monkeypatch):
    command = ("fleet", "nodes.csv", "--declared", "inference", "--reference", "reference.json", "--json")
    signing = ("--key", keys[0].private_key, "--report")
    with start(2) as cluster, Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        monkeypatch.chdir(site)  # the workers stay where they started
        remote = run(*command, *signing, tmp_path / "remote", "--scheduler", client.scheduler.address)
        assert tasks_run(client) and all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    local = run(*command, *signing, tmp_path / "local", "--jobs", 1)
    assert (remote.code, remote.json) == (local.code, local.json)
    assert local.json["counts"] == {"violation": 3, "inconclusive": 3, "consistent": 14}
    assert [each["node"] for each in local.json["nodes"]][:9] == [*WORST_FIRST, "n0", "n1", "n2"]
    assert (local.code, local.json["verdict"], "n8.csv" in local.err) == (2, "violation", True)
    assert json.loads((tmp_path / "remote/fleet.json").read_text())["nodes"] == local.json["nodes"]
    given = {"public_key": keys[0].public_key, "recording": "n3.csv", "reference": "reference.json"}
    checked = powersig.check(tmp_path / "remote" / local.json["nodes"][1]["report"], **given)
    assert (checked.status, checked.verdict, checked.unchecked) == ("valid", "violation", ())


def test_a_node_gets_what_verify_gives_it_and_the_hours_add_up(site, tmp_path, monkeypatch):
    monkeypatch.chdir(site)
    logs = ["n3.csv", "n5.csv"]
    found = fleet(logs, report=tmp_path)
    alone = [powersig.verify(each, declared="inference", reference=steady_reference()) for each in logs]
    for node, result in zip(found.nodes, alone, strict=True):
        stored = json.loads((tmp_path / node.report).with_suffix(".json").read_text())
        assert {key: stored[key] for key in plain(result)} == plain(result)
        assert node.devices == {each.device: each.verdict for each in result.devices}
    assert found.nodes[0].undeclared_gpu_hours == pytest.approx(2 * 600 / 3600)
    assert sum(each.gpu_hours for each in found.usage.values()) == pytest.approx(8 * 600 / 3600)
    assert found.usage["inference"].energy_kwh == pytest.approx(0.3 * found.usage["inference"].gpu_hours, rel=0.01)


def test_the_text_has_the_worst_first_and_the_exit_code_of_verify(run, site):
    terms = ("--declared", "inference", "--reference", site / "reference.json", "--jobs", 1)
    done = run("fleet", site / "n0.csv", site / "n11.csv", *terms)
    assert done.code == 1 and done.out.startswith("VIOLATION (measured input). Nodes: 1 violation, 1 consistent.")
    assert done.out.index("work that was not enrolled ran on GPU 1") < done.out.index("n0 ")
    assert [run("fleet", site / "n0.csv", site / f"n{node}.csv", *terms).code for node in (1, 5)] == [0, 3]


def test_a_list_gives_nodes_their_own_files_and_terms(site, tmp_path):
    for seed, (name, part) in enumerate(product(("days", "rows"), range(2)), 30):
        (tmp_path / name).mkdir(exist_ok=True)
        write_log(tmp_path / f"{name}/{part}.csv", steady_gpus(2, 300, seed), BEGAN + timedelta(seconds=300 * part))
    (tmp_path / "days/.DS_Store").write_bytes(b"\0")
    write_trace(as_meter(readings(300, 600, 77)), tmp_path / "stored/gpu.npy")  # with a sidecar
    powersig.save_reference(steady_reference(500), tmp_path / "hot.json")
    declaration(tmp_path / "d.json", 600, BEGAN - timedelta(hours=1), site="Berlin")
    (tmp_path / "nodes.csv").write_text(
        f"Node;Path;Declared;Reference;Timezone;Note\nfolder;days;d.json;;Europe/Berlin;\nstored;stored;;;;\n"
        f"rows;rows\\1.csv;;;;rack 4\nrows;rows/0.csv;inference,idle;;;\nhot;{site}/n17.csv;;hot.json;;\n"
    )
    result = fleet(tmp_path / "nodes.csv")
    found = {each.node: each for each in result.nodes}
    assert result.warnings[0].endswith("the column 'note' is not read")
    assert {each.verdict for each in found.values()} == {"consistent"} and len(found) == 4
    assert (found["folder"].site, found["folder"].period_covered) == ("Berlin", 1)
    assert (found["rows"].period.end_s, "idle" in found["rows"].claim) == (600, True)


def test_one_bad_node_stops_no_other(site, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    good, audit = site / "n0.csv", fleet_run.audit
    rows = {
        "no file": {"path": "nowhere.csv"},
        "no path": {"path": ""},
        "no logs": {"path": "empty"},
        "no reference": {"path": good, "reference": "nowhere.json"},
        "no label": {"path": good, "declared": "mining"},
        "no zone": {"path": good, "timezone": "Mars"},
        "a bug": {"path": site / "n1.csv"},
        "good": {"path": good},
    }
    blank = dict.fromkeys(("reference", "declared", "timezone"), "")
    write_rows(tmp_path / "nodes.csv", [{"node": name, **blank, **row} for name, row in rows.items()])
    monkeypatch.setattr(
        fleet_run, "audit", lambda s, *a, **k: 1 / 0 if s[0].name.endswith("n1.csv") else audit(s, *a, **k)
    )
    found = fleet(tmp_path / "nodes.csv", report=tmp_path / "out")
    *bad, last = found.nodes
    assert (found.verdict, last.node, last.verdict, len(found.errors)) == ("inconclusive", "good", "consistent", 7)
    assert all(each.verdict == "inconclusive" and each.error and not each.report for each in bad)
    assert "ZeroDivisionError" in bad[0].error and os.listdir(tmp_path / "out/nodes") == ["good"]  # noqa: PTH208


def test_a_call_that_kills_its_process_costs_no_other_its_result():
    calls = [(abs, -1), (os._exit, 1), (abs, -3)]
    assert list(run_each(lambda function, value: function(value), calls, task="", jobs=2)) == [1, None, 3]


def test_a_log_that_is_handed_in_for_two_nodes_clears_neither_fleet_nor_overwrites_a_report(site, tmp_path):
    logs = [shutil.copy(site / "n0.csv", tmp_path / name) for name in ("a b.csv", "A-B.csv")]
    found = fleet([*logs, site / "n1.csv"], report=tmp_path / "out")
    assert (found.verdict, found.copies, found.counts["consistent"]) == ("inconclusive", (("A-B", "a b"),), 1)
    assert len({each.report.lower() for each in found.nodes}) == 3
    assert "A-B and a b share readings" in (tmp_path / "out/fleet.html").read_text()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("node,path,referense\na,b,c\n", "unknown column 'referense'"),
        ("node,path,channel\na,b,1\n", "manifest of the node's own"),
        ("node,path\n", "no rows"),
        ("node,path\n,b\n", "line 2: names no node"),
        ("node,path,declared\na,b,inference\na,c,training\n", "more than one `declared`"),
        ("node,path\na,b\nc,d\n", "does not exist"),
    ],
)
def test_a_list_that_cannot_be_used_is_refused_with_its_cause(tmp_path, table, cause):
    (tmp_path / "nodes.csv").write_text(table)
    with pytest.raises(InputError, match=cause):
        fleet(tmp_path / "nodes.csv")


def test_faults_of_the_whole_run_are_refused_before_any_node_is_read(site, keys, tmp_path, monkeypatch):
    log, key = site / "n0.csv", keys[0].private_key
    fleet(log, report=tmp_path / "signed", key=key)
    monkeypatch.setattr(fleet_run, "audit", lambda *_, **__: pytest.fail("a node was examined"))
    for nodes, more, cause in [
        ([], {}, "is empty"),
        ([log, log], {}, "more than once"),
        (log, {"declared": None}, "n0 has no declaration"),
        (log, {"reference": tmp_path / "none.json"}, "Name a reference"),
        (log, {"key": key}, "Add --report"),
        (log, {"report": tmp_path / "signed"}, "holds a signed report"),
        (log, {"report": log}, "is a file"),
        (site, {"report": site / "out"}, "among the inputs"),
    ]:
        with pytest.raises(InputError, match=cause):
            fleet(nodes, **more)
