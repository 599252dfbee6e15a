"""`benchmark`: detectors of any kind in one table."""

import shutil

import pytest

import powersig
from powersig import InputError
from tests.audits import MEASURED
from tests.signals import write_rows

MINE = """
def always(trace):
    assert (trace.source, trace.origin, trace.samples().ndim) == ("array", "", 1)
    return 0.9
"""


def test_a_function_stands_beside_the_shipped_model(run, tmp_path, data):
    (tmp_path / "mine.py").write_text(MINE)
    listed = {"infer-qwen1.5-0.5b-prefill-h100": "inference", "train-hta-ddp-cnn-a100": "training"}
    write_rows(tmp_path / "index.csv", [{"name": name, "label": label} for name, label in listed.items()])
    for name in listed:
        shutil.copy(next((data / "timelines").glob(f"{name}.csv*")), tmp_path)
    mine = f"{tmp_path}/mine.py:always"
    done = run("benchmark", mine, "--recordings", 10, "--timelines", tmp_path, "--jobs", 1, "--json")
    scores = {(each["part"], each["detector"]): each for each in done.json["scores"]}
    simulated = ["sweep", "sweep, the paper's evasions", "known attacks", "timelines"]
    assert [part for part, name in scores if name == "shipped"] == [
        "measured families",
        "measured evasions",
        *simulated,
    ]
    assert [[scores[part, mine][key] for key in ("caught", "accused", "auc")] for part in simulated] == [
        [1, 1, 0.5]
    ] * 4
    assert "measured families" in done.err

    evasions, said = scores["measured evasions", "shipped"], [row for row in MEASURED if row["strategy"]]
    labels = powersig.classify(write_rows(tmp_path / "t.csv", said)).to_frame()["label"]
    assert (evasions["caught"], evasions["seen"]) == (pytest.approx((labels == "training").mean()), 1)
    assert [scores["sweep", "shipped"][key] for key in ("caught", "accused")] == [1, 0]


@pytest.mark.parametrize(
    "function, complaint", [(lambda _: "yes", "returned 'yes'"), (lambda _: 1 / 0, "ZeroDivision")]
)
def test_a_faulty_function_is_named(function, complaint):
    with pytest.raises(InputError, match=f"mine.*{complaint}"):
        powersig.benchmark({"mine": function}, recordings=10, jobs=1)
