"""`simulate --model`: a user's own model, traced."""

import json

import numpy as np
import pytest

import powersig
from powersig import InputError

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
    options = ("--model", folder / model, "--seconds", 0.2, "--out", folder / "t.npy", "--json")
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


def test_example_inputs_give_the_batch(torch):
    net = torch.nn.Linear(4096, 4096)
    from_example = samples("full", (net, torch.zeros(300, 4096)))
    assert np.array_equal(from_example, samples("full", (net, lambda batch: torch.zeros(batch, 4096)), batch=300))


def test_what_cannot_run_says_why(torch):
    net, example = torch.nn.Linear(8, 8), torch.zeros(2, 8)
    huge = torch.nn.Linear(200_000, 200_000, device="meta"), torch.zeros(1, 200_000)
    for workload, model, options, message in [
        ("full", net, {}, "example inputs"),
        ("full", (net, (example, torch.zeros(3, 8))), {}, "no one batch size"),
        ("full", (net, torch.zeros(2, 9)), {}, "cannot be traced"),
        ("full", (net, example), {"sequence": 9}, "--sequence"),
        ("decode", (net, example), {}, "does not generate"),
        ("lora", (net, example), {}, "no frozen parameter"),
        ("full", huge, {}, "and the GPU has 141 GB"),
    ]:
        with pytest.raises(InputError, match=message):
            powersig.simulate(workload, model=model, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serving", "--model", "config.json"], "Simulate prefill, decode"),
        (["corpus", "--model", "config.json"], "does not apply to a corpus"),
        (["full", "--model", "config.json", "--family", "phi4"], "Leave out one"),
        (["full", "--model", "config.json", "--evasion", "dilute"], "--evasion"),
        (["full", "--family", "config.json"], "with --model"),
        (["config.json"], "with --model"),
        (["full", "--model", "mine.py"], "mine.py:model"),
        (["full", "--model", "mine.py:other"], "defines no 'other'"),
        (["full", "--model", "absent"], "cannot be read"),
    ],
)
def test_a_misplaced_model_gets_one_message(run, folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder)
    done = run("simulate", *arguments, "--out", "t.npy")
    assert (done.code, done.err.count("\n"), (folder / "t.npy").exists()) == (2, 1, False)
    assert message in done.err
