"""Campaigns and profiles, whose workloads run in another process."""

import os
import random
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import powersig
from powersig import InputError
from powersig.capture import nvml
from powersig.corpus.campaign import read_campaign
from powersig.corpus.profile import architectures, plan_runs
from powersig.formats.binary.psrec import read_notes
from powersig.simulation.timelines.files import read_events
from powersig.workloads import worker
from powersig.workloads.job import RealJob
from tests.drivers import FakeNvml, install_nvml, uuid_of
from tests.signals import read_rows

pytestmark = pytest.mark.usefixtures("torch")
CAMPAIGN = """
source = "replay:{folder}/{{family}}-{{workload}}.npy,speed=20"
device = "cpu"
warmup_s = 0.05
captures = 1
workloads = ["prefill", "full"]
evasions = {evasions}
"""
FAMILY = '[families.{}]\nhf_model = "tiny"\nsequence = 16\n'


def test_a_campaign_is_killed_resumes_and_trains_a_model(run, tmp_path):
    families, file, out = ("qwen4b", "yi9b"), tmp_path / "campaign.toml", tmp_path / "corpus"
    for family in families:
        for workload in ("prefill", "full"):
            powersig.simulate(workload, family=family, rate_hz=40_000, out=tmp_path / f"{family}-{workload}.npy")
    file.write_text(
        CAMPAIGN.format(folder=tmp_path, evasions=["throttle:pause=9"]) + "".join(map(FAMILY.format, families))
    )
    with subprocess.Popen([sys.executable, "-m", "powersig", "campaign", file, "--out", out]) as process:
        while process.poll() is None and not ((out / "manifest.csv").exists() and list(out.glob("*/*.partial"))):
            time.sleep(0.005)
        process.kill()
    before = {row["path"]: (out / row["path"]).read_bytes() for row in read_rows(out / "manifest.csv")}
    done = run("campaign", file, "--out", out, "--json").json
    assert (done["done_before"], done["recorded"], 0 < len(before) < 6) == (len(before), 6 - len(before), True)
    assert all((out / path).read_bytes() == content for path, content in before.items())
    assert not list(out.glob("*/*.partial"))
    rows = read_rows(out / "manifest.csv")
    assert (
        [row["path"] for row in rows]
        == [each.path for each in read_campaign(file).captures]
        != sorted(row["path"] for row in rows)
    )
    assert all(bool(row["throughput_kept"]) == bool(row["strategy"]) for row in rows)
    card = powersig.train(out, folds=2, shuffles=1, jobs=1).model.card
    assert (card["evidence"], card["corpus"]["recordings"]) == ("simulated", {"training": 2, "inference": 2})


def test_a_workload_that_fails_is_reported_and_tried_once(tmp_path):
    powersig.simulate("idle", seconds=0.1, out=tmp_path / "t.npy")
    text = f'source = "replay:{tmp_path}/t.npy"\ndevice = "cuda:99"\nworkloads = ["sort"]'
    (tmp_path / "c.toml").write_text(text)
    result = powersig.run_campaign(tmp_path / "c.toml", out=tmp_path / "corpus")
    assert (result.planned, result.recorded, [each.source for each in result.errors]) == (3, 0, ["other_sort"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('workloads = ["sort"]', "`source`"),
        ('source = "nvml"\nworkload = ["sort"]', "`workload`"),
        ('source = "nvml"\nworkloads = "sort"', r"\$.workloads"),
        ('source = "nvml"\nworkloads = ["sort"]\ncaptures = 0', r"\$.captures"),
        ('source = "nvml"\nworkloads = ["full"]\n' + FAMILY.format("a") + "size = 3", "`size`"),
        ('source = "nvml"\nworkloads = ["full"]', "no family"),
        ('source = "nvml"\nevasions = ["power_cap"]', "would mislabel"),
        ('source = "nvml"\nworkloads = ["ful"]\n' + FAMILY.format("a"), "no workload called"),
        ("source = nvml", "is not TOML"),
    ],
)
def test_a_bad_campaign_is_refused_before_it_starts(tmp_path, text, complaint):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        powersig.run_campaign(tmp_path / "c.toml", out=tmp_path / "corpus")


# It speaks the worker's protocol without PyTorch, as if on a GPU, and notes each job's process. Its profile is real.
ON_A_GPU = """
import itertools, json, os, pathlib, shutil, sys, time
uuid, profile, hangs_in, crashes_in, jobs, folder = *sys.argv[1:6], pathlib.Path(sys.argv[6])
def wait(kind):
    while not (folder / f"{number}.{kind}").exists():
        time.sleep(0.005)
    return json.loads((folder / f"{number}.{kind}").read_text())
def send(kind, **values):
    (folder / "new").write_text(json.dumps(values))
    (folder / "new").replace(folder / f"{number}.{kind}")
for number in itertools.count(1):
    order = wait("job")
    job = order["job"]
    what = job["workload"] + "-disguised" * bool(job["moves"])
    with open(jobs, "a") as stream:
        print(os.getpid(), job["workload"], file=stream)
    time.sleep(60 * (hangs_in in ("warm-up", what)))
    send("warm", device="NVIDIA H200", uuid=uuid)
    if crashes_in == what:
        raise RuntimeError("CUDA error: an illegal memory access\\nCompile with `TORCH_USE_CUDA_DSA`.")
    wait("stop")
    time.sleep(60 * (hangs_in == "end"))
    if order["timeline"]:
        shutil.copy(profile, order["timeline"])
    send("done", tokens_per_s=250.0 if job["moves"] else 1000.0, turn_s=0.2, device="NVIDIA H200", holds_memory=False)
"""


@pytest.fixture
def on_gpu(monkeypatch, tmp_path):
    """CUDA's only GPU is NVML's second."""
    install_nvml(monkeypatch, FakeNvml())

    def on_gpu(profile="", hangs_in="", crashes_in=""):
        given = (f"GPU-{uuid_of(1)}", str(profile), hangs_in, crashes_in, str(tmp_path / "jobs.txt"))
        monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-S", "-c", ON_A_GPU, *given))

    return on_gpu


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "kernels.csv").write_text("start_us,duration_us,step,name\n0,5,0,gemm\n9,5,1,gemm\n")
    return tmp_path / "kernels.csv"


def sorting(tmp_path, settings):
    (tmp_path / "c.toml").write_text(f'workloads = ["sort"]\ncaptures = 1\nseconds = 0.15\nwarmup_s = 0\n{settings}')
    return powersig.run_campaign(tmp_path / "c.toml", out=tmp_path / "corpus")


def test_a_gpus_uuid_is_spelt_as_nvml_does(monkeypatch, torch):
    from powersig.workloads import models

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda own: SimpleNamespace(uuid=uuid_of(1 - own.index)))
    assert [models.uuid_of(torch.device(name)) for name in ("cuda:0", "cpu")] == [f"GPU-{uuid_of(1)}", None]


@pytest.mark.parametrize("source", ["nvml", "nvml:1"])
def test_a_campaign_records_the_gpu_that_does_the_work(on_gpu, tmp_path, source):
    on_gpu()
    assert sorting(tmp_path, f'source = "{source}"').recorded == 1
    path = tmp_path / "corpus/other_sort/0.psrec"
    assert (powersig.inspect(path).first, read_notes(path)[0]["instrument"]["uuid"]) == (351, f"GPU-{uuid_of(1)}")


@pytest.mark.parametrize("settings", ['source = "nvml:0"', 'source = "nvml"\nchannel = "0"'])
def test_a_campaign_that_names_another_gpu_is_refused(on_gpu, tmp_path, settings):
    on_gpu()
    with pytest.raises(InputError, match=f"GPU-{uuid_of(1)}"):
        sorting(tmp_path, settings)


@pytest.mark.parametrize(("hangs_in", "doing"), [("warm-up", "warm up"), ("end", "end")])
def test_a_worker_that_hangs_is_killed(on_gpu, hangs_in, doing):
    on_gpu(hangs_in=hangs_in)
    with closing(worker.Worker(threading.Event())) as own, pytest.raises(InputError, match=f"did not {doing} within"):
        own.begin("sort", RealJob("sort"), 30 if hangs_in == "end" else 0.2)
        own.end(0.2)
    assert not own.is_working()


def test_a_campaign_waits_no_longer_than_its_timeout(on_gpu, tmp_path):
    on_gpu(hangs_in="warm-up")
    (error,) = sorting(tmp_path, 'source = "nvml"\ntimeout_s = 0.2').errors
    assert "warm up" in error.cause


def test_a_worker_has_no_piped_input_to_wait_on(monkeypatch):
    """On Windows, waiting on one hangs the import of SciPy."""
    is_null = "import os, sys; sys.exit(f'null: {os.path.samestat(os.fstat(0), os.stat(os.devnull))}')"
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", is_null))
    with pytest.raises(InputError, match=r"crashed \(null: True\)"):
        worker.Worker(threading.Event()).begin("sort", RealJob("sort"), 30)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("try: 1 / 0\nfinally: raise RuntimeError('CUDA error: misaligned\\nadvice')", "ZeroDivision.*misaligned"),
        ("import sys; sys.exit('terminate called\\n  what():  CUDA error: ECC\\nframe #0')", "ECC"),
        ("import os; os._exit(137)", "137"),
    ],
)
def test_a_crash_keeps_its_cause(monkeypatch, ending, cause):
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-S", "-c", ending))
    with pytest.raises(InputError, match=cause):
        worker.Worker(threading.Event()).begin("sort", RealJob("sort"), 30)


def test_a_worker_that_dies_with_a_stop_has_not_failed(monkeypatch):
    """As when `timeout` or a scheduler signals the whole group of processes."""
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-S", "-c", "pass"))
    own = worker.Worker(stop := threading.Event())
    own.start()
    own._process.wait()
    stop.set()
    with pytest.raises(worker.StoppedError):
        own.begin("sort", RealJob("sort"), 30)


# The real worker, which hangs on its device. It is spared a slow import.
HANGS = """
import pathlib, runpy, sys, time
from powersig.workloads import models
models.choose_device = lambda _: pathlib.Path(sys.argv[1], "1.warm").touch() or time.sleep(600)
sys.modules["transformers"].PreTrainedModel = None
runpy.run_module("powersig.workloads.run", run_name="__main__")
"""


@pytest.mark.skipif(os.name != "posix", reason="Windows keeps an open file")
def test_a_worker_that_hangs_ends_with_its_parent(monkeypatch):
    monkeypatch.setattr(worker, "COMMAND", (sys.executable, "-c", HANGS))
    with closing(worker.Worker(threading.Event())) as own:
        own.start()
        worker.send(own._folder, 1, "job", job={"workload": "sort"}, timeline=None)
        while own.is_working() and not (own._folder / "1.warm").exists():
            time.sleep(0.01)
        process, own._process = own._process, None
        assert process.poll() is None
    assert process.wait(30) == 1  # closing lifted the lock, as a parent's death does


def test_a_rehearsal_is_scored_as_it_stands(run, tmp_path):
    command = ("profile", "--out", tmp_path, "--device", "cpu", "--seconds", 0.01, "--architectures", "resnet50")
    done = run(*command, "--json")
    assert (done.json["recorded"], done.json["left"], "rehearsal" in done.err) == (3, 0, True)
    rows = read_rows(tmp_path / "index.csv")
    assert [(row["label"], bool(row["throughput_kept"]), row["mean_power_w"]) for row in rows] == [
        ("inference", False, ""),
        ("training", False, ""),
        ("training", True, ""),
    ]
    assert all(len(read_events(tmp_path / f"{row['name']}.csv.gz").marked_steps) == 4 for row in rows)
    assert "has 3 of 3" in run(*command).out
    assert "holds runs on cpu" in run("profile", "--out", tmp_path).err
    assert sum(run("simulator", "timelines", tmp_path, "--jobs", 1, "--json").json["totals"].values()) == 3


def test_a_profile_keeps_timelines_throughput_and_power_piece_by_piece(on_gpu, data, tmp_path):
    given = {"out": tmp_path, "architectures": ["resnet50"], "seconds": 0.15}
    profile, stop = data / "timelines/kineto/mi300x-decode.json.gz", threading.Event()
    on_gpu(profile)
    first = powersig.profile_gpu(**given, stop=stop, progress=lambda _, done, __: done and stop.set())
    assert (first.recorded, first.left) == (1, 2)
    on_gpu(profile, hangs_in="full")
    late = powersig.profile_gpu(**given, minutes=0.01)
    assert (late.done_before, late.failed, late.left, "did not warm up" in late.errors[0].cause) == (1, 1, 1, True)
    (tmp_path / "failed.csv").unlink()
    on_gpu(profile)
    last, rows = powersig.profile_gpu(**given), read_rows(tmp_path / "index.csv")
    assert (last.device, last.recorded, last.failed, last.left) == ("NVIDIA H200", 2, 0, 0)
    assert [(row["mean_power_w"], row["throughput_kept"]) for row in rows] == [*[("351.0", "")] * 2, ("351.0", "0.250")]
    assert powersig.inspect(tmp_path / rows[0]["power_file"]).unit == "W"
    assert (tmp_path / "resnet50-full.csv.gz").stat().st_size < profile.stat().st_size


@pytest.mark.parametrize("cores", [1, 16])
def test_a_hang_or_a_crash_costs_one_run_and_each_run_has_its_own_process(
    on_gpu, monkeypatch, kernels, tmp_path, cores
):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    on_gpu(kernels, hangs_in="full", crashes_in="lora")
    given = {"out": tmp_path / "p", "architectures": ["vit-base"], "seconds": 0.01, "timeout_s": 2}
    done = powersig.profile_gpu(**given)
    assert (done.recorded, done.failed, done.left) == (3, 2, 0)
    hung, crashed = read_rows(tmp_path / "p/failed.csv")
    assert (hung["name"], "illegal memory" in crashed["cause"]) == ("vit-base-full", True)
    assert "Traceback" in (tmp_path / "p/logs/vit-base-lora.log").read_text()
    assert powersig.profile_gpu(**given).errors == ()
    assert len({line.split()[0] for line in (tmp_path / "jobs.txt").read_text().splitlines()}) == 5
    (tmp_path / "p/failed.csv").unlink()
    on_gpu(kernels)
    assert powersig.profile_gpu(**given).recorded == 2
    assert all(row["mean_power_w"] for row in read_rows(Path(done.index)))  # also where the crash left a recording


def test_a_run_that_the_calls_end_cuts_short_has_not_failed(on_gpu, kernels, tmp_path):
    on_gpu(kernels, hangs_in="full")
    done = powersig.profile_gpu(out=tmp_path / "p", architectures=["resnet50"], seconds=0.01, minutes=0.03)
    assert (done.recorded, done.failed, done.left) == (1, 0, 2)
    assert float(read_rows(Path(done.index))[0]["profiled_turn_s"]) == pytest.approx(9e-6)  # with its pause


def test_the_long_runs_are_a_corpus_for_enroll(on_gpu, monkeypatch, kernels, tmp_path):
    clock, rng = SimpleNamespace(now=0.0), random.Random(0)
    watts = {"decode": [210], "prefill": [600], "full": [650, 650, 650, 380, 380], "lora": [560, 560, 470]}

    class Hurried(threading.Event):
        def wait(self, timeout):
            clock.now += timeout
            return self.is_set()

    def read_w(_):
        jobs = tmp_path / "jobs.txt"
        step = watts[jobs.read_text().split()[-1]] if jobs.exists() else [70]
        return step[round(10 * clock.now) % len(step)] + rng.gauss(0, 5)

    monkeypatch.setattr(nvml, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(nvml, "threading", SimpleNamespace(Event=Hurried))
    monkeypatch.setattr(nvml._PolledGpu, "read_w", read_w)
    on_gpu(kernels)
    given = {"out": tmp_path / "p", "architectures": ["llama1b"], "seconds": 0.1}
    short = powersig.profile_gpu(**given, minutes=1)
    assert (short.recorded, short.left, short.serving, "--minutes" in short.warnings[0]) == (6, 0, None, True)
    done = powersig.profile_gpu(**given)
    index, serving, training = (read_rows(Path(each)) for each in (done.index, done.serving, done.training))
    assert (done.recorded, len(index), len(serving), len(training)) == (14, 6, 8, 6)
    reference = powersig.enroll(done.serving, training=done.training, declared="inference", jobs=1).reference
    trained = tmp_path / "p/training" / training[0]["path"]
    assert read_notes(trained)[0]["instrument"]["uuid"] == f"GPU-{uuid_of(1)}"
    assert powersig.verify(trained, declared="inference", reference=reference).verdict == "violation"


def test_a_gpu_whose_power_cannot_be_read_still_gives_timelines(on_gpu, monkeypatch, data, tmp_path):
    on_gpu(data / "timelines/kineto/mi300x-decode.json.gz")
    install_nvml(monkeypatch, None)
    done = powersig.profile_gpu(out=tmp_path, architectures=["resnet50"], seconds=0.01)
    assert (done.recorded, sum("no power is recorded" in each for each in done.warnings)) == (3, 1)


def test_every_architecture_comes_first_as_inference_training_and_disguised_training(tmp_path):
    runs, configs = plan_runs(tmp_path, None, None, 5, 0), architectures(None, is_rehearsal=False)
    expected = [(family, kind) for family in configs for kind in ("prefill", "full", "evasion")]
    assert [(each.tags["family"], each.tags["kind"]) for each in runs[: len(expected)]] == expected
    assert len({each["model_type"] for each in configs.values()}) == len(configs) == 20
    assert plan_runs(tmp_path, ["opt1b"], None, 5, 0) == [each for each in runs if each.tags["family"] == "opt1b"]
    with pytest.raises(InputError, match="Choose from llama1b"):
        plan_runs(tmp_path, ["llama"], None, 5, 0)
