"""The manual's commands and the notebooks run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from typer.main import get_command

import powersig
from powersig.cli.app import app
from powersig.workflows.campaign_file import read_campaign

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("models/*.md"), *ROOT.glob("traces/*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    return [(language, code) for language, code in BLOCK.findall(page.read_text()) if language in languages]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")], ids=name_of)
def test_the_examples_run(page, tmp_path, request):
    if page.name == "workloads.md":
        request.getfixturevalue("torch")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in blocks(page, "sh", "python"):
        script = re.sub(r"^(.*?) +# exits (\d)$", r"code=0; \1 || code=$?; test $code = \2", code, flags=re.MULTILINE)
        command = ["bash", "-e", "-c", script] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


def commands(group=None, words=()):
    for name, command in (group or get_command(app)).commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]


def test_every_command_that_is_shown_has_real_options():
    known = dict(commands())
    text = "\n".join([*(page.read_text() for page in PAGES), *(each.help for each in known.values())])
    shown = re.findall(r"(?:^ *|`|-- |Example: )powersig ((?!is )[a-z][^`|#\n]*)", text, re.MULTILINE)
    checked = 0
    for words in (shlex.split(line.partition(" -- ")[0]) for line in shown if " --" in line):
        command = known.get(tuple(words[:2])) or known[words[0],]
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= options, words
        checked += 1
    assert checked > 70


def test_every_command_has_an_example_json_and_quiet():
    for words, command in commands():
        assert f"Example: powersig {' '.join(words)}" in command.help
        assert {"--json", "--quiet"} <= {name for each in command.params for name in each.opts}


def test_the_campaign_that_is_shown_is_sound(tmp_path, torch):
    ((_, text),) = blocks(ROOT / "docs/workloads.md", "toml")
    (tmp_path / "c.toml").write_text(text)
    (tmp_path / "recipe.json").write_bytes((ROOT / "tests/stored/1/recipe.json").read_bytes())
    assert len(read_campaign(tmp_path / "c.toml").captures) == (5 + 25 + 3) * 10


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in powersig.__all__ if f"`{name}`" not in page or not getattr(powersig, name).__doc__] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name_of)
def test_a_notebook_runs_on_the_public_api_and_draws(path, tmp_path):
    notebook = nbformat.read(path, 4)
    source = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert set(re.findall(r"powersig\.(\w+)", source)) <= set(powersig.__all__)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, record_timing=False).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
