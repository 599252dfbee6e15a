"""A real Dask scheduler with two worker processes, all on loopback."""

import os
import signal
import socket
import sys
import time

import pytest
from distributed import Client, LocalCluster

import powersig
from powersig import InputError, parallel
from powersig.parallel import run_all

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50, "memory_limit": None}


def start(workers, **options):
    # Without a dashboard, a scheduler still serves HTTP, by default on every interface.
    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False, "allowed_failures": 1}
    return LocalCluster(n_workers=workers, threads_per_worker=1, scheduler_kwargs=scheduler, **LOOPBACK, **options)


@pytest.fixture(scope="module")
def client():
    with start(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def address(client):
    client.wait_for_workers(2, timeout=120)
    return client.scheduler.address


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_calls_run_on_both_workers_and_keep_their_order(client, address):
    with powersig.cluster(address):
        found = run_all(lambda n: time.sleep(0.2) or (n, os.getpid()), [(n,) for n in range(8)], task="")
        assert run_all(os.getpid, [(), ()], task="", jobs=1) == [os.getpid()] * 2
    assert [n for n, _ in found] == list(range(8))
    assert {pid for _, pid in found} == set(client.run(os.getpid).values())
    assert run_all(os.getpid, [()], task="") == [os.getpid()]


@pytest.mark.parametrize(
    "command",
    [
        ("features", "manifest.csv", "missing.npy"),
        ("classify", "manifest.csv"),
        ("evaluate", "manifest.csv", "--folds", 3, "--shuffles", 1, "--no-control"),
    ],
    ids=lambda command: command[0],
)
def test_commands_give_what_a_local_run_does(run, corpus, client, address, monkeypatch, command):
    monkeypatch.chdir(corpus.parent)  # the workers stay where they started
    before = tasks_run(client)
    remote = run(*command, "--json", "--scheduler", address)
    assert tasks_run(client) > before
    local = run(*command, "--json", "--jobs", 1)
    assert remote.json and (remote.code, remote.json) == (local.code, local.json)


def test_a_simulated_corpus_is_the_same(run, address, tmp_path):
    command = ("simulate", "corpus", "--workloads", "lora,sort", "--family", "qwen4b", "--captures", 2, "--seconds", 1)
    assert run(*command, "--out", tmp_path / "remote", "--scheduler", address).code == 0
    assert run(*command, "--out", tmp_path / "local", "--jobs", 1).code == 0
    remote, local = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (tmp_path / "remote", tmp_path / "local")
    )
    assert len(local) == 9 and remote == local


def test_workers_get_paths_not_samples(corpus, address, monkeypatch):
    import cloudpickle

    sizes, send = [], Client.map

    def measured(client, function, tasks, **options):
        sizes.extend(len(cloudpickle.dumps(task)) for task in tasks)
        return send(client, function, tasks, **options)

    monkeypatch.setattr(Client, "map", measured)
    with powersig.cluster(address):
        powersig.extract_features(corpus, feature_set="sub20k")
    assert len(sizes) == 9 and max(sizes) < 10_000


def test_a_worker_killed_midway_changes_nothing(corpus, client, address):
    inputs, victim, killed = [corpus] * 5, min(client.run(os.getpid).values()), []

    def kill(task, done, total):
        if done == 5:
            os.kill(victim, signal.SIGKILL)
            killed.append(done)

    with powersig.cluster(address):
        remote = powersig.extract_features(inputs, progress=kill)
    assert killed and remote == powersig.extract_features(inputs, jobs=1)
    client.wait_for_workers(2, timeout=120)
    assert victim not in client.run(os.getpid).values()


def test_an_error_in_a_task_comes_back_as_it_is(address):
    with powersig.cluster(address), pytest.raises(InputError, match=r"^missing.npy"):
        run_all(powersig.open_trace, [("missing.npy",)], task="")


def test_a_task_that_kills_every_worker_ends_with_a_message(address):
    with powersig.cluster(address), pytest.raises(InputError, match="died"):
        run_all(os._exit, [(1,)], task="")


def test_one_worker_is_used_and_a_scheduler_that_stops_ends_the_run(tmp_path):
    with start(1, processes=False, protocol="tcp") as cluster, powersig.cluster(cluster.scheduler_address):
        assert "Dask" in run_all(lambda: __import__("threading").current_thread().name, [()], task="")[0]
        with pytest.raises(InputError, match="cancelled"):
            run_all(time.sleep, [(0.3,)] * 20, task="", progress=lambda _, done, __: done == 1 and cluster.close())


def test_a_scheduler_with_no_worker_or_one_that_is_gone_ends_the_run(monkeypatch):
    monkeypatch.setattr(parallel, "_WORKERS_S", 0.3)
    monkeypatch.setattr(parallel, "_CONNECT_S", 2)
    with start(0, processes=False, protocol="tcp") as cluster, powersig.cluster(address := cluster.scheduler_address):
        with pytest.raises(InputError, match="dask worker"):
            run_all(os.getpid, [()], task="")
        cluster.close()
        with pytest.raises(InputError, match=address):
            run_all(os.getpid, [()], task="")


def test_a_worker_with_another_version_is_refused(address, monkeypatch):
    monkeypatch.setattr(parallel, "_DISTRIBUTION", "numpy")
    monkeypatch.setattr(Client, "run", lambda *_, **__: {"tcp://127.0.0.1:1": "0.0.1"})
    with pytest.raises(InputError, match=r"0\.0\.1"), powersig.cluster(address):
        pass


def test_no_scheduler_and_no_extra_are_bad_input(run, corpus, monkeypatch):
    monkeypatch.setattr(parallel, "_CONNECT_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        result = run("classify", corpus, "--scheduler", address)
        assert result.code == 2 and f"{address}:" in result.err
        assert "--scheduler:" in run("classify", corpus, "--scheduler", "").err
        monkeypatch.setitem(sys.modules, "distributed", None)
        result = run("classify", corpus, "--scheduler", address)
    assert result.code == 2 and 'pip install ".[dask]"' in result.err
