"""The wheel carries the measurements and the model."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_wheel_classifies_its_own_measurements(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        assert {"powersig/__init__.pyi", "powersig/py.typed"} <= set(archive.namelist())
    code = (
        "import json, powersig; from powersig.corpus.sources import EMBEDDED_TABLES as tables; "
        "print(json.dumps([each.source for each in powersig.classify(tables).results]))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, check=True)
    sources = json.loads(done.stdout)
    assert len(sources) == 390
    assert all(source.startswith(str(tmp_path.resolve() / "site")) for source in sources)


def test_every_dependency_is_imported_and_every_import_is_declared():
    def names(listed):
        return {re.match(r"[\w.-]+", each)[0].lower().replace("_", "-").removesuffix("-cpu") for each in listed}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    nodes = [node for path in ROOT.glob("powersig/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    tops, homes = {each.partition(".")[0] for each in modules} - {"powersig"}, packages_distributions()
    imported = names(each for top in tops for each in homes.get(top, ()))
    extras = names(each for name, own in project["optional-dependencies"].items() if name != "dev" for each in own)
    assert imported - extras - names(project["dependencies"]) == set()
    assert names(project["dependencies"]) - imported == set()
