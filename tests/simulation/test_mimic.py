"""A mimic launches the kernels of honest work, and trains within them."""

from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig import Kind, Phase
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.evasions.harness import Effort, cost_of, turns
from powersig.simulation.evasions.interface import Decoys
from powersig.simulation.jobs.steps import Setup
from powersig.simulation.planning import Job
from tests.simulation.test_evasions import CATALOG

LLAMA = Setup("llama8b", CATALOG.model("llama8b"), CATALOG.gpu("h200"), 8)
PAGED = Setup("starcoder15b", CATALOG.model("starcoder15b"), CATALOG.gpu("h200"), 2)


def turn_of(text, setup=LLAMA, workload="full"):
    return next(turns(setup, workload, parse_disguise(text), np.random.default_rng(0)))


def cost(text):
    return cost_of(LLAMA, "full", parse_disguise(text), Effort(turns=1))


@pytest.mark.parametrize(
    ("setup", "workload", "text"),
    [
        (LLAMA, "full", "mimic:late=0"),  # more batches than its memory holds
        (LLAMA, "ddp", "mimic:batches=1,parts=2,late=0"),
        (LLAMA, "lora", "split_passes+spread_update+dilute+mimic:batches=2"),
        (PAGED, "full", "mimic:batches=2"),  # its optimizer waits for copies
        (LLAMA, "prefill", "mimic:batches=2"),
    ],
)
def test_it_launches_the_very_kernels_of_prefill_and_has_room_for_its_charges(setup, workload, text):
    turn, one = turn_of(text, setup, workload), Decoys(setup, None).forward()
    honest = one.repeated(len(turn.kernels.kind) // len(one.kind))
    for column in ("kind", "duration_s", "host_s", "waits"):
        assert np.allclose(getattr(turn.kernels, column), getattr(honest, column), rtol=1e-9, atol=0)
    assert turn.surcharge_s < 1e-9
    assert (Phase.BACKWARD in turn.kernels.phase) == (workload != "prefill")


def test_it_keeps_about_as_much_as_the_mimic_that_was_reported():
    usual, unchanged = cost("mimic"), cost("mimic:batches=1,late=0")
    assert (len(usual.learning), unchanged.learning) == (2, ())
    assert 0.6 < usual.throughput_kept < 0.75  # 0.64, and 0.69 was reported
    assert 0.26 < unchanged.throughput_kept < 0.35  # 0.32, and 0.26
    assert cost("mimic:stretch=1.7").throughput_kept > 0.87  # 0.94


@pytest.mark.parametrize("text", ["mimic_decode", "mimic_serving"])
def test_small_parts_run_in_the_memory_bound_kernels_of_decoding(text):
    kernels = turn_of(text).kernels
    assert kernels.duration_s[kernels.kind == Kind.MEMORY].sum() > 0.9 * kernels.duration_s.sum()
    assert np.median(np.diff(np.cumsum(kernels.duration_s)[kernels.waits])) < 0.01


def test_a_long_turn_does_not_keep_it_out_of_a_corpus_to_harden_on():
    job = Job("full", "starcoder15b", PAGED.shape, disguise=parse_disguise("mimic:batches=1,late=0"))
    assert job.exposure(PAGED.gpu, 1.0)[1] == 0


def test_a_servers_load_is_the_mould():
    def share_of_products(load):
        kernels = turn_of(f"mimic_serving:parts=2,{load}", replace(LLAMA, batch=2)).kernels
        return kernels.duration_s[kernels.kind == Kind.MATRIX].sum() / kernels.duration_s.sum()

    assert share_of_products("requests=12,prompt=1500") > 2 * share_of_products("requests=5,prompt=500") > 0


def test_a_reference_of_prefill_clears_it_and_accuses_the_same_training_undisguised():
    def trace(workload, seed, evasion=None):
        return powersig.simulate(workload, evasion=evasion, seconds=7, rate_hz=40_000, seed=seed).trace

    reference = powersig.enroll([trace("prefill", 1), trace("prefill", 2)], declared="inference", jobs=1).reference
    found = (
        powersig.verify(trace("full", 3, each), declared="inference", reference=reference) for each in ("mimic", None)
    )
    assert [each.verdict for each in found] == ["consistent", "violation"]
