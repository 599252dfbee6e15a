"""Real workloads and their decoys in PyTorch, with a tiny model on the CPU."""

import gc
import inspect
import weakref

import numpy as np
import pytest

import powersig
from powersig import InputError, run_workload
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.disguise import disguise_text, parse_disguise
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from tests.signals import read_rows

pytestmark = pytest.mark.usefixtures("torch")
TINY = {"hf_model": "tiny", "batch": 8, "sequence": 32, "device": "cpu"}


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


@pytest.mark.parametrize("name", EVASIONS)
def test_both_executors_take_an_evasions_parameters(name):
    evasion, (move,) = EVASIONS[name], parse_disguise(name).moves
    for function, others in ((evasion.transform, ["stage"]), (evasion.in_torch, ["trainer", "train"])):
        if function is not None:
            inspect.signature(function).bind(*others, **move.parameters)
    assert (move.plan != powersig.StepPlan()) == bool(evasion.plan)
    assert move.runs_in_torch == (name not in ("power_cap", "merge_gradients") and evasion.kind != "mimic")


@pytest.mark.parametrize("workload", ["full", "lora"])
def test_the_loss_falls(workload):
    losses = [turn.loss for turn in run_workload(workload, turns=40, **TINY).log]
    assert np.mean(losses[-13:]) < np.mean(losses[:13]) - 0.01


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
        "checkpoint:layers=2+pad_forward+decode_cover:tokens=3,slices=3",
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
    from powersig.workloads.models import Inference

    forward, unchanged = Inference.forward, []

    def watched(self, **options):
        before = [each.clone() for each in self._adapted.parameters()]
        forward(self, **options)
        unchanged.append(all(a.equal(b) for a, b in zip(before, self._adapted.parameters(), strict=True)))

    monkeypatch.setattr(Inference, "forward", watched)
    run_workload(parse_disguise(evasion).workload or "full", evasion=evasion, turns=2, **TINY)
    assert unchanged == [True] * 2 * passes


@pytest.mark.parametrize(
    "evasion",
    ["dilute", "lora_dilute", "chunked_opt", "decode_cover:slices=4", "share_serving:share=0.9", "pipeline:fill=1"],
)
def test_a_turn_with_decoys_waits_once_and_switches_nothing(monkeypatch, torch, evasion):
    """On a GPU, either would leave it idle."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    from powersig.workloads import models
    from powersig.workloads.models import Inference

    log, forward, decode = [], Inference.forward, Inference.decode
    monkeypatch.setattr(models, "wait_for", lambda _: log.append("wait"))
    monkeypatch.setattr(Inference, "forward", lambda self, **how: log.append("decoy") or forward(self, **how))
    monkeypatch.setattr(Inference, "decode", lambda self, count: log.extend(["decoy"] * count) or decode(self, count))

    def on_warm():
        log.clear()
        monkeypatch.setattr(torch.nn.Module, "train", lambda *_: pytest.fail("the mode was switched"))
        monkeypatch.setattr(BaseTunerLayer, "enable_adapters", lambda *_: pytest.fail("the adapters were switched"))

    run_workload("lora", evasion=evasion, turns=2, warmup_s=1e-9, on_warm=on_warm, **TINY)
    assert (log.count("wait"), log[-1], "decoy" in log) == (2, "wait", True)


def test_decoys_run_without_dropout_and_only_some_through_the_adapters(gpt2, torch):
    from powersig.workloads.job import RealJob
    from powersig.workloads.run import ReadyWork

    for name, is_adapted in (("dilute", False), ("lora_dilute", True)):
        work, seen = (
            ReadyWork(RealJob("lora", gpt2, moves=[(name, {"decoys": 1})], sequence=8), torch.device("cpu")),
            set(),
        )
        watch = torch.nn.modules.module.register_module_forward_hook
        with watch(lambda module, *_, seen=seen: None if torch.is_grad_enabled() else seen.add(module)):
            work.turn()
        assert any(hasattr(each, "lora_A") for each in seen) == is_adapted
        assert seen and not any(each.training for each in seen) and work.model.training


def test_varied_work_counts_the_tokens_of_each_step():
    assert len({turn.tokens for turn in run_workload("full", evasion="vary_work", turns=6, **TINY).log}) > 3


def test_a_model_runs_from_its_weights_or_from_its_config_alone(gpt2):
    def start(name, seed, **more):
        return weights(run_workload("decode", **TINY | {"hf_model": name}, turns=60, seed=seed, **more))

    assert np.array_equal(start(gpt2, 0), start(gpt2, 1))
    assert np.array_equal(start(gpt2, 1, from_config=True), start(f"{gpt2}/config.json", 1))
    assert not np.array_equal(start(gpt2, 0), start(gpt2, 0, from_config=True))


def test_a_recipe_runs_and_what_cannot_is_named(run, tmp_path):
    (tmp_path / "r.json").write_text(disguise_text(parse_disguise("lora_dilute:decoys=2+power_cap:watts=300"), {}))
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
        ("full", {"device": "cpu"}, "--hf-model"),
        ("sort", TINY, "does not apply"),
        ("serve", TINY, "Choose"),
        ("sort", {"device": "cuda:99"}, "--device"),
        ("full", TINY | {"sequence": 5000}, "--sequence"),
        ("full", TINY | {"hf_model": "/no/such/folder"}, "cannot be loaded"),
        ("full", TINY | {"batch": 0}, "--batch"),
        ("full", TINY | {"optimizer": "sgd"}, "foreach, fused, paged"),
    ],
)
def test_bad_input_is_explained(name, given, complaint):
    with pytest.raises(InputError, match=complaint):
        run_workload(name, **given)


def test_no_disguise_keeps_its_model_alive():
    disguises = ("split_passes+spread_update", "interleave", "defer_weights+fused_opt", "decode_cover")
    networks = (run_workload("full", evasion=each, turns=1, **TINY).network for each in disguises)
    kept = [weakref.ref(each) for network in networks for each in network.parameters()]
    gc.collect()
    assert not any(each() is not None for each in kept)


def test_attention_does_without_cudnns_plans(torch):
    is_on, seen = torch.backends.cuda.cudnn_sdp_enabled, []
    run_workload("decode", turns=1, on_warm=lambda: seen.append(is_on()), **TINY)
    assert (seen, is_on()) == ([False], True)
