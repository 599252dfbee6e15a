"""`simulate --torch-model`: a user's own model, traced."""

import json

import numpy as np
import pytest

import powersig
from powersig import InputError
from powersig.simulation.evasions.builtin import EVASIONS

LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "vocab_size": 1000,
}
MINE = """
import torch
net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
model = net, torch.zeros(3, 64)
"""


def samples(workload, model, **options):
    made = powersig.simulate(workload, model=model, seconds=0.2, **options)
    return np.concatenate([block.samples for block in made.trace.blocks()])


@pytest.fixture
def folder(tmp_path, torch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path


@pytest.mark.parametrize(
    ("workload", "model", "label", "family"),
    [
        ("lora", "config.json", "training", "llama"),
        ("decode", "", "inference", "llama"),
        ("accum", "mine.py:model", "training", "Sequential"),
    ],
)
def test_the_command_takes_a_config_its_folder_or_a_module(run, folder, workload, model, label, family):
    options = ("--torch-model", folder / model, "--seconds", 0.2, "--out", folder / "t.npy", "--json")
    made = run("simulate", workload, *options).json
    assert (made["label"], made["family"], made["evidence"]) == (label, family, "simulated")
    assert "traced" in powersig.inspect(folder / "t.npy").origin


def test_a_config_object_runs_as_its_traced_program_and_sizes_count(torch):
    from transformers import LlamaConfig

    config = LlamaConfig.from_dict(LLAMA)
    program = powersig.trace_config(config, sequence=128)
    usual = samples("prefill", program)
    assert np.array_equal(samples("prefill", config, sequence=128), usual)
    assert not np.array_equal(samples("prefill", program, batch=2), usual)
    watts = [samples("prefill", program, sensor="meter", pause_s=pause_s).mean() for pause_s in (0, 0.05)]
    assert watts[1] < watts[0] / 2


def test_the_command_disguises_a_traced_model(run, folder):
    options = ("--torch-model", folder / "config.json", "--seconds", 0.2, "--out", folder / "t.npy", "--json")
    made = run("simulate", "full", "--evasion", "rare_update:passes=2+throttle", *options).json
    assert (made["label"], made["evasion"], len(made["learning"])) == ("training", "rare_update:passes=2+throttle", 1)
    assert made["throughput_kept"] == pytest.approx(0.5, abs=0.05)


@pytest.fixture(scope="module")
def llamas(torch):
    from transformers import LlamaConfig

    config = LlamaConfig.from_dict(LLAMA | {"num_hidden_layers": 4})
    return {name: powersig.trace_config(config, lora=name == "lora") for name in ("full", "lora")}


@pytest.mark.parametrize("name", EVASIONS)
def test_every_evasion_changes_a_traced_model_and_gains_nothing(llamas, name):
    workload = EVASIONS[name].workload or "full"
    # Its turn is so short that the default period would hold a hundred steps.
    text = "time_share:period_s=0.5" if name == "time_share" else name
    honest, hidden = (
        powersig.simulate(workload, model=llamas[workload], evasion=each, seconds=0.5) for each in (None, text)
    )
    assert 0.02 < hidden.throughput_kept <= 1
    assert not np.array_equal(honest.trace.samples(), hidden.trace.samples())
    control = powersig.simulate("prefill", model=llamas[workload], evasion=text, seconds=0.1)
    assert (control.label, len(control.trace.samples())) == ("inference", 20_000)


def test_a_trace_knows_its_layers_its_loss_and_its_weights_gradients(llamas):
    program = llamas["full"]
    assert (program.layers, program.backward.is_weight_gradient.sum()) == (4, 4 * 7 + 1)
    assert program.forward.is_loss[-1] and program.backward.is_loss[0]
    assert 0 < program.forward.is_loss.sum() < 10


def test_a_model_that_neither_generates_nor_has_blocks_can_be_disguised(torch):
    model = torch.nn.Linear(4096, 4096, bias=False), torch.zeros(4096, 4096)
    text = "split_passes+checkpoint+defer_weights+interleave+spread_update+share_serving"
    assert 0.1 < powersig.simulate("full", model=model, evasion=text).throughput_kept < 0.6


def test_example_inputs_give_the_batch(torch):
    net = torch.nn.Linear(4096, 4096)
    from_example = samples("full", (net, torch.zeros(300, 4096)))
    assert np.array_equal(from_example, samples("full", (net, lambda batch: torch.zeros(batch, 4096)), batch=300))


def test_what_cannot_run_says_why(torch):
    net, example = torch.nn.Linear(8, 8), torch.zeros(2, 8)
    huge = torch.nn.Linear(200_000, 200_000, device="meta"), torch.zeros(1, 200_000)
    for workload, model, options, message in [
        ("full", net, {}, "example inputs"),
        ("full", (net, (example, torch.zeros(3, 8))), {}, "batch size"),
        ("full", (net, torch.zeros(2, 9)), {}, "cannot be traced"),
        ("full", (net, example), {"sequence": 9}, "--sequence"),
        ("decode", (net, example), {}, "generate"),
        ("lora", (net, example), {}, "frozen"),
        ("full", huge, {}, "141 GB"),
    ]:
        with pytest.raises(InputError, match=message):
            powersig.simulate(workload, model=model, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serving", "--torch-model", "config.json"], "serving"),
        (["corpus", "--torch-model", "config.json"], "corpus"),
        (["full", "--torch-model", "config.json", "--family", "phi4"], "--family"),
        (["full", "--torch-model", "mine.py:model", "--evasion", "decode_cover"], "generate"),
        (["full", "--family", "config.json"], "with --torch-model"),
        (["config.json"], "with --torch-model"),
        (["full", "--torch-model", "mine.py"], "mine.py:model"),
        (["full", "--torch-model", "mine.py:other"], "defines no 'other'"),
        (["full", "--torch-model", "absent"], "cannot be read"),
    ],
)
def test_a_misplaced_model_gets_one_message(run, folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder)
    done = run("simulate", *arguments, "--out", "t.npy")
    assert (done.code, done.err.count("\n"), (folder / "t.npy").exists()) == (2, 1, False)
    assert message in done.err
