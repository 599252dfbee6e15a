"""The command line's contract: JSON keys, exit codes and messages."""

import os
import re
import signal
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest
from rich.cells import cell_len
from typer.main import get_command

import powersig
from powersig.cli import make_app
from powersig.cli.output import printable
from powersig.corpus.sources import EMBEDDED_TABLES, SHIPPED_MODEL
from tests.release import commands
from tests.signals import read_rows, work, write_rows

LLM, SMALL = EMBEDDED_TABLES
QUICK = ("--shuffles", 1, "--jobs", 1)

PLUGIN = """
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from powersig import FeatureSet, FrontEnd

def compute(window):
    x = window.samples
    return {"Kurtosis": (x**4).mean(), "roughness": abs(x[1:] - x[:-1]).mean()}

MINE = FeatureSet("mine", 1, FrontEnd("probe", 40_000), 5.0, ("Kurtosis", "roughness"), compute)
NEAREST = KNeighborsClassifier(1)

def linear():
    return LogisticRegression(C=100)
"""


@pytest.fixture
def recording(tmp_path):
    np.save(tmp_path / "good.npy", work(rate_hz=40_000, seconds=11))
    return tmp_path / "good.npy"


def modules_after(*arguments):
    probe = "import sys, powersig.cli\ntry: powersig.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", probe, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"]])
def test_help_imports_no_scientific_library(arguments):
    assert not modules_after(*arguments) & {"numpy", "scipy", "pandas", "sklearn", "joblib", "matplotlib"}


def test_classify_imports_no_slow_library(recording):
    """Of numba it needs only the runtime, once a first run has compiled its loops. numba asks SciPy for its version."""
    slow = {"numba.np.arraymath", "scipy.linalg", "scipy.signal", "scipy.fft", "scipy.special", "scipy.stats"}
    slow |= {"pandas", "sklearn", "xgboost", "librosa", "joblib", "matplotlib"}
    modules_after("classify", recording, "--rate", 40_000)
    assert not modules_after("classify", recording, "--rate", 40_000) & slow


def test_a_command_loads_no_other_subject(recording):
    loaded = modules_after("classify", recording, "--rate", 40_000)
    assert not [each for each in loaded if re.match(r"powersig\.(\w+\.)?(audit|redteam|report|simulation)\b", each)]


@pytest.mark.parametrize("words", commands())
def test_help_explains_every_option_and_shows_no_python_type(run, words):
    done = run(*words.split(), "--help")
    assert (done.code, re.findall(r"<[a-z][^>]*>|list\[", done.out)) == (0, [])
    command = reduce(lambda group, word: group.commands[word], words.split(), get_command(make_app(*words.split()[:1])))
    assert [each.name for each in command.params if not each.help] == []


def test_model_names_only_a_detector(run, tmp_path):
    done = run("simulate", "full", "--model", "config.json", "--out", tmp_path / "a.npy")
    assert (done.code, "--torch-model" in done.err) == (2, True)


def test_commands_run_without_docstrings(tmp_path):
    subprocess.run([sys.executable, "-OO", "-m", "powersig", "keygen", "--out", tmp_path / "key"], check=True)
    assert (tmp_path / "key.pub").exists()


def test_every_public_name_resolves():
    assert all(getattr(powersig, name).__doc__ for name in powersig.__all__)


def test_features_prints_each_window_and_reports_the_rest(run, recording):
    done = run("features", recording, "--set", "survey", "--rate", 40_000, "--json")
    assert done.code == 0
    assert [(row["source"], row["start_s"], len(row["features"])) for row in done.json] == [
        (str(recording), 0, 25),
        (str(recording), 5, 25),
    ]
    assert "10-11 s left out" in done.err
    quiet = run("features", recording, "--rate", 40_000, "--quiet")
    assert "sub_env_cv" in quiet.out
    assert quiet.err == ""


def test_train_then_classify_and_evaluate(run, corpus, recording, tmp_path):
    model = tmp_path / "model.json"
    card = run("train", corpus, "--out", model, "--json", *QUICK).json
    assert (card["evidence"], card["feature_set"], card["cross_validation"]["accuracy"]) == ("measured", "sub20k", 1)
    (result,) = run("classify", recording, "--model", model, "--rate", 40_000, "--json").json
    assert (result["source"], result["label"]) == (str(recording), "training")
    assert list(result["probabilities"]) == ["training", "inference", "non-ai"]
    scored = run("evaluate", corpus, "--model", model, "--json").json
    assert scored["confusion"]["training"] == {"training": 3, "inference": 0, "non-ai": 0}
    assert (scored["accuracy"], scored["macro_f1"], scored["recall"]["non-ai"], scored["unseen"]) == (1, 1, 1, None)
    assert "6 seen families" in run("evaluate", corpus, "--model", model).out


def test_the_text_output_shows_what_a_researcher_needs(run, tmp_path):
    text = run("evaluate", SMALL, "--compare", "xgboost", *QUICK).out
    for part in ("(measured)", "0.955", "shuffled labels", "false alarms", "workload got wrong", "kernel minus"):
        assert part in text
    assert "On held-out families" in run("train", SMALL, "--out", tmp_path / "m", *QUICK).out


def test_a_researcher_plugs_in_a_feature_set_and_an_estimator(run, corpus, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    mine = ("--set", "mine.py:MINE")
    assert run("features", corpus, *mine, "--out", "t.csv", "--jobs", 2).code == 0
    assert run("evaluate", "t.csv", *mine, "--recipe", "mine:NEAREST", "--shuffles", 1, "--json").json["accuracy"] == 1
    assert run("train", corpus, *mine, "--recipe", "mine.py:linear", "--out", "m", *QUICK).code == 0
    labelled = run("classify", corpus, "--model", "m", *mine, "--json").json
    assert [each["label"] for each in labelled] == [row["label"] for row in read_rows(corpus)]
    assert "--set file.py:attribute" in run("classify", corpus, "--model", "m").err
    refused = run("train", "t.csv", *mine, "--recipe", "mine.py:NEAREST", "--out", "other", *QUICK)
    assert (refused.code, (tmp_path / "other").exists()) == (2, False)
    assert "KNeighborsClassifier can be evaluated, but not saved" in refused.err


def test_inconclusive_exits_0(run, recording):
    done = run("classify", recording, "--rate", 40_000, "--end", 2)
    assert done.code == 0
    assert "inconclusive" in done.out
    assert "too short" in done.out


@pytest.mark.parametrize("command", [["classify"], ["features", "--set", "survey"]])
def test_one_bad_file_is_reported_and_the_rest_still_run(run, recording, tmp_path, command):
    (tmp_path / "empty.npy").touch()
    done = run(*command, tmp_path / "empty.npy", recording, "--rate", 40_000, "--json", "--quiet")
    assert done.code == 2
    assert done.json[-1]["source"] == str(recording)
    assert done.err.count("\n") == 1
    assert "empty.npy" in done.err


def table(keep=lambda row: True, drop=(), **cells):
    rows = [
        {name: cell for name, cell in (row | cells).items() if name not in drop} for row in read_rows(LLM) if keep(row)
    ]
    return lambda folder: write_rows(folder / "t.csv", rows)


def file(name, content):
    def write(folder):
        (folder / name).write_bytes(content)
        return folder / name

    return write


def array(folder):
    np.save(folder / "a.npy", work(rate_hz=40_000, seconds=1))
    return folder / "a.npy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["classify", file("a.csv", b"")], "empty"),
        (["classify", file("a.npy", b"\x93NUMPY\x01\x00v\x00{'descr'")], "a.npy"),
        (["classify", file("a.png", b"\x89PNG\r\n\x1a\n" + bytes(99))], "a.png"),
        (["classify", lambda folder: folder / "absent.npy"], "absent.npy"),
        (["classify", lambda folder: folder], "neither a manifest.csv nor"),
        (["classify", array], "--rate"),
        (["classify", array, "--rate", 0], "not a sample rate"),
        (["classify", array, "--start", 3, "--end", 2], "not after the start"),
        (["classify", array, "--sensor", "coil"], "probe or meter"),
        (["classify", table(drop=["env_cv"])], "lacks survey columns: env_cv"),
        (["classify", LLM, "--model", file("m", SHIPPED_MODEL.read_bytes()[:999])], "damaged"),
        (["classify", LLM, "--set", "sub20k"], "needs the features 'survey'"),
        (["features", array, "--rate", 40_000], "too short"),
        (["features", array, "--rate", 40_000, "--window", 0], "--window"),
        (["features", array, "--set", "absent.py:X"], "cannot be loaded"),
        (["evaluate", array], "is not a corpus"),
        (["evaluate", lambda folder: folder / "absent.csv"], "absent.csv"),
        (["evaluate", file("m.csv", b"path,label,family\n")], "no rows"),
        (["evaluate", file("m.csv", b"path,label\na.npy,training\n")], "gives no family"),
        (["evaluate", table(drop=["label"])], "no `label` column"),
        (["evaluate", table(drop=["env_skew"])], "lacks survey columns: env_skew"),
        (["evaluate", table(label="mining")], "line 2: 'mining' is not a label"),
        (["evaluate", table(env_cv="high")], "line 2"),
        (["evaluate", table(lambda row: row["label"] == "training")], "only one class"),
        (["evaluate", table(lambda row: row["family"] in ("phi4", "qwen4b"))], "fewer families (2) than folds (5)"),
        (["evaluate", table(lambda row: row["kind"] == "evasion")], "156 evasion"),
        (["evaluate", SMALL, "--folds", 7], "fewer families (6) than folds (7)"),
        (["evaluate", SMALL, "--shuffles", 0], "--shuffles"),
        (["evaluate", SMALL, "--jobs", 0], "--jobs"),
        (["evaluate", SMALL, "--recipe", "best"], "forest, xgboost"),
        (["evaluate", SMALL, "--recipe", "math:pi"], "Name a scikit-learn classifier"),
        (["train", SMALL, *QUICK, "--out", lambda folder: folder], "is a folder"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(run, tmp_path, arguments, message):
    done = run(*(each(tmp_path) if callable(each) else each for each in arguments), "--quiet")
    assert (done.code, done.out) == (2, "")
    assert done.err.count("\n") == 1
    assert message in done.err


def test_a_bug_exits_4(run, monkeypatch):
    monkeypatch.setattr("powersig.api.recordings.Classifications", lambda *_: 1 / 0)
    done = run("classify", LLM)
    assert done.code == 4
    assert "internal error (ZeroDivisionError" in done.err


@pytest.mark.parametrize("name", ["a.npy", "folder/" * 20 + "a.npy", "电源" * 30 + "a.npy", "\u202e" * 30 + "a.npy"])
def test_a_row_of_classify_fits_a_terminal_and_its_reason_follows(run, tmp_path, name):
    path = write_rows(tmp_path / "t.csv", [read_rows(LLM)[0] | {"source": name, "env_cv": ""}])
    lines, (result,) = run("classify", path).out.splitlines(), run("classify", path, "--json").json
    assert max(map(cell_len, lines)) <= 80 and re.search("a.npy +inconclusive", lines[1])
    below = f"{printable(name)}:" * (name != "a.npy") + result["reason"]
    assert below.replace(" ", "") in "".join(lines[2:]).replace(" ", "")


@pytest.mark.parametrize("unseen", ["\x1b", "\x9b", "\u202e", "\u2066", "\u200b", "\u2028", "\u3164", "\U000e0041"])
def test_no_name_can_drive_the_terminal_reorder_text_or_hide(run, tmp_path, monkeypatch, unseen):
    name = f"é{unseen}b"
    table = write_rows(tmp_path / "t.csv", [read_rows(LLM)[0] | {"source": name}])
    (log := tmp_path / f"{name}.csv").write_text(f"time_s,power_{name}_w\n0,300\n1,310\n2,305", "utf-8")
    said = [run("classify", table).out, run("inspect", log).out, run("inspect", log).err]
    said += [run("inspect", name).err, run("inspect", log, name).err, run("inspect", f"--{name}").err]
    monkeypatch.setattr("powersig.cli.output._LOG_EVERY_S", 0)
    monkeypatch.setenv("POWERSIG_DEBUG", "1")

    def noisy(*_, progress, **__):
        progress(name, 1, 2)
        sys.stderr.write(name)
        raise ValueError(name)

    monkeypatch.setattr("powersig.corpus.extraction.extract_sources", noisy)
    for text in (*said, run("classify", table).err):
        assert unseen not in text and "é\\" in text


def test_a_closed_pipe_is_quiet_and_no_verdict():
    command = [sys.executable, "-m", "powersig", "verify", LLM, "--declared", "inference", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_is_quiet(run, monkeypatch):
    monkeypatch.setattr("powersig.api.recordings.Classifications", lambda *_: signal.default_int_handler(2, None))
    done = run("classify", LLM)
    assert (done.code, done.err.strip()) == (130, "")


def test_the_shell_can_complete_a_command():
    words = {"_POWERSIG_COMPLETE": "complete_bash", "COMP_WORDS": "powersig ver", "COMP_CWORD": "1"}
    done = subprocess.run([sys.executable, "-m", "powersig"], env=os.environ | words, capture_output=True)
    assert done.stdout.split() == [b"verify"]
