"""The wheel carries the measurements and the model."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def test_the_wheel_classifies_its_own_measurements(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parent.parent)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = (
        "import json, powersig; from powersig.corpus.embedded import EMBEDDED_TABLES as tables; "
        "print(json.dumps([each.source for each in powersig.classify(tables).results]))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, check=True)
    sources = json.loads(done.stdout)
    assert len(sources) == 390
    assert all(source.startswith(str(tmp_path.resolve() / "site")) for source in sources)
