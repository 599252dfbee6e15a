"""Real workloads and evasions in PyTorch, with a tiny model on the CPU, and campaigns."""

import inspect
import subprocess
import sys
import time

import numpy as np
import pytest

import powersig
from powersig import InputError, run_workload
from powersig.simulation.disguise import parse_disguise, recipe_text
from powersig.simulation.evasions import EVASIONS
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.workflows.campaign_file import read_campaign
from tests.signals import read_rows

pytestmark = pytest.mark.usefixtures("torch")
TINY = {"hf_model": "tiny", "batch": 8, "sequence": 32, "device": "cpu"}
REAL = [name for name in EVASIONS if name != "power_cap"]


def weights(run):
    return np.concatenate([each.detach().numpy().ravel() for each in run.network.parameters()])


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, torch):
    """Another architecture, with dropout and tied embeddings, saved with its weights."""
    import transformers

    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(vocab_size=64, n_positions=48, n_embd=16, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", NON_AI_WORKLOADS)
def test_every_kernel_runs(name):
    run = run_workload(name, device="cpu", turns=1)
    assert (run.turns, run.tokens_per_s) == (1, None)


@pytest.mark.parametrize(
    ("name", "tokens"), [("prefill", 256), ("decode", 8), ("full", 256), ("lora", 256), ("accum", 1024)]
)
def test_every_workload_runs_and_only_training_changes_weights(name, tokens):
    short, long = (run_workload(name, turns=turns, **TINY) for turns in (1, 3))
    assert [turn.tokens for turn in long.log] == [tokens] * 3
    assert np.array_equal(weights(short), weights(long)) == (name in ("prefill", "decode"))


def test_lora_changes_only_its_adapters():
    short, long = (dict(run_workload("lora", turns=turns, **TINY).network.named_parameters()) for turns in (1, 3))
    assert all(short[name].equal(long[name]) != ("lora_" in name) for name in short)


def test_the_evasions_have_the_simulators_names_and_parameters():
    from powersig.workloads.evasions import EVASIONS as real

    for name in REAL:
        required = [key for key, p in inspect.signature(real[name]).parameters.items() if p.default is p.empty]
        assert required[2:] == list(EVASIONS[name].parameters)


@pytest.mark.parametrize("name", REAL)
def test_each_evasion_really_trains(name):
    text, turns = ("time_share:period_s=0.5", 3) if name == "time_share" else (name, 40)
    losses = [
        turn.loss for turn in run_workload(EVASIONS[name].workload or "full", evasion=text, turns=turns, **TINY).log
    ]
    third = len(losses) // 3
    assert np.mean(losses[-third:]) < np.mean(losses[:third]) - 0.01


@pytest.mark.parametrize("workload", ["full", "accum", "lora"])
@pytest.mark.parametrize(
    "evasion",
    [
        "throttle",
        "dilute",
        "chunked_opt",
        "jitter",
        "fused_opt",
        "share_serving:slice_s=0.0002",
        "fused_opt+chunked_opt+dilute",
    ],
)
def test_an_evasion_ends_with_the_weights_of_honest_training(gpt2, workload, evasion):
    given = TINY | {"hf_model": gpt2, "turns": 3}
    honest, hidden = (run_workload(workload, evasion=each, **given) for each in (None, evasion))
    assert np.array_equal(weights(hidden), weights(honest))
    assert [turn.tokens for turn in hidden.log] == [turn.tokens for turn in honest.log]


@pytest.mark.parametrize(
    ("evasion", "passes"), [("dilute:decoys=3", 3), ("chunked_opt:chunks=5,decoys=2", 10), ("lora_dilute", 4)]
)
def test_decoys_run_as_often_as_asked_and_change_no_weight(monkeypatch, evasion, passes):
    from powersig.workloads.inference import Inference

    forward, unchanged = Inference.forward, []

    def watched(self, **options):
        before = [each.clone() for each in self._model.parameters()]
        forward(self, **options)
        unchanged.append(all(a.equal(b) for a, b in zip(before, self._model.parameters(), strict=True)))

    monkeypatch.setattr(Inference, "forward", watched)
    run_workload(parse_disguise(evasion).workload or "full", evasion=evasion, turns=2, **TINY)
    assert unchanged == [True] * 2 * passes


def test_varied_work_counts_the_tokens_of_each_step():
    assert len({turn.tokens for turn in run_workload("full", evasion="vary_work", turns=6, **TINY).log}) > 3


def test_a_model_runs_from_its_weights_or_from_its_config_alone(gpt2):
    def start(name, seed, **more):
        return weights(run_workload("decode", **TINY | {"hf_model": name}, turns=60, seed=seed, **more))

    assert np.array_equal(start(gpt2, 0), start(gpt2, 1))
    assert np.array_equal(start(gpt2, 1, from_config=True), start(f"{gpt2}/config.json", 1))
    assert not np.array_equal(start(gpt2, 0), start(gpt2, 0, from_config=True))


def test_a_recipe_runs_and_what_cannot_is_named(run, tmp_path):
    (tmp_path / "r.json").write_text(recipe_text(parse_disguise("lora_dilute:decoys=2+power_cap:watts=300"), {}))
    files = ("--log", tmp_path / "log.csv", "--timeline", tmp_path / "timeline")
    given = ("--hf-model", "tiny", "--device", "cpu", "--sequence", 16, "--turns", 4, "--evasion", tmp_path / "r.json")
    done = run("workload", "lora", *given, *files, "--json")
    assert (done.code, done.json["evasion"], "nvidia-smi -pl 300" in done.err) == (0, "lora_dilute:decoys=2", True)
    log = read_rows(tmp_path / "log.csv")
    assert done.json["tokens_per_s"] == pytest.approx(4 * 128 / (float(log[-1]["start_s"]) + float(log[-1]["seconds"])))
    assert powersig.simulate(tmp_path / "timeline", seconds=0.1).samples == 20_000
    assert "Run it on lora" in run("workload", "full", *given).err


@pytest.mark.parametrize(
    ("name", "given", "complaint"),
    [
        ("full", {"device": "cpu"}, "needs a language model"),
        ("sort", TINY, "does not apply"),
        ("serve", TINY, "Choose"),
        ("sort", {"device": "cuda:99"}, "Install NVIDIA's driver"),
        ("full", TINY | {"sequence": 5000}, "more than the model takes"),
        ("full", TINY | {"hf_model": "/no/such/folder"}, "cannot be loaded"),
        ("full", TINY | {"batch": 0}, "too low"),
    ],
)
def test_bad_input_is_explained(name, given, complaint):
    with pytest.raises(InputError, match=complaint):
        run_workload(name, **given)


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
        ('workloads = ["sort"]', "lacks a `source`"),
        ('source = "nvml"\nworkload = ["sort"]', "unknown key"),
        ('source = "nvml"\nworkloads = "sort"', "does not suit"),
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
