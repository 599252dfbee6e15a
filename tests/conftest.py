import importlib
import json
import os
import socket
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import powersig
from powersig.cli import main
from tests.audits import as_trace, samples
from tests.release import missing_keys
from tests.signals import write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _no_feature_cache():
    """No test sees the user's feature cache or another test's results. Those of the cache name their own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POWERSIG_CACHE", "off")
        yield


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    """A test that looks up any other host fails, however a library is set up."""
    look_up = socket.getaddrinfo

    def guarded(host, *rest, **options):
        if host not in (None, "", "127.0.0.1", "::1", "localhost", socket.gethostname()):
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings, which are other people's and stay outside the repository."""
    folder = os.environ.get("POWERSIG_TEST_DATA")
    if folder:
        assert Path(folder).is_dir(), f"POWERSIG_TEST_DATA names {folder}, which is not a folder"
        return Path(folder).resolve()
    if os.environ.get("CI"):
        pytest.fail("POWERSIG_TEST_DATA must be set in CI")
    pytest.skip("set POWERSIG_TEST_DATA to the folder of real recordings")


@pytest.fixture(scope="session")
def torch():
    """PyTorch is a large extra. CI has to have it."""
    return importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A manifest of nine made-up probe recordings."""
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def small_forests(monkeypatch):
    """`reproduce` grows hundreds of forests. The tests of the model file grow them at their full size."""
    from powersig.detection import recipes

    monkeypatch.setattr(recipes, "RandomForestClassifier", partial(recipes.RandomForestClassifier, n_estimators=8))


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process. The result has `code`, `out`, `err` and, with --json, `json`."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["powersig", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        parsed = json.loads(out) if "--json" in arguments and out else None
        assert parsed is None or not list(missing_keys(arguments, parsed))
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err, json=parsed)

    return run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The file of a reference of simulated serving and prefill."""
    path = tmp_path_factory.mktemp("reference") / "reference.json"
    traces = [
        as_trace(samples(work, 20, seed), f"{work}{seed}") for work in ("serving", "prefill") for seed in (1, 2, 3)
    ]
    powersig.enroll(traces, declared="inference", out=path)
    return path


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """The auditor's key pair, and someone else's."""
    return [powersig.keygen(tmp_path_factory.mktemp("keys") / "key") for _ in range(2)]
