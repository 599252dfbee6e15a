"""The manual's commands and the notebooks run, and its links lead somewhere.

`sh` and `python` blocks are executed, page by page in an empty folder. A command has to exit with 0, or with N if its
line ends in `# exits N`. An `output` block has to match what the block before it printed, apart from numbers and
spacing, and `…` stands for anything. A command that needs hardware, a network or minutes goes in a `text` block, and
only its options are checked. Those of audit.md run on the test data.
"""

import json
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
from powersig.cli import make_app
from powersig.corpus.campaign import read_campaign

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("models/*.md"), *ROOT.glob("traces/*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PLAIN = r"powersig [\w ,.:=+/-]+(?: #.*)?"
LOOP = re.compile(r"^for (\w+) in ([\w ]+); do (powersig [^;\n]*); done$", re.MULTILINE)
STEP = re.compile(
    rf"^(?:{PLAIN}|#.*|(?:head|mv) [\w ./-]+|for .*; done|cat > \S+ <<'END'\n(?:.*\n)*?END)$", re.MULTILINE
)
EXITS = re.compile(r"^(.*?) +# exits (\d)$", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d+(?:[,.]\d+)*(?:e[-+]\d+)?")
AUDIT, RESEARCH = ROOT / "docs/audit.md", ROOT / "docs/research.md"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    return [(language, code) for language, code in BLOCK.findall(page.read_text()) if language in languages]


def steps(script):
    """A script's commands one by one, if none of them can depend on the shell's state. Else the script whole."""
    script = LOOP.sub(lambda loop: "\n".join(loop[3].replace(f"${loop[1]}", each) for each in loop[2].split()), script)
    return [each for each in STEP.findall(script) if each[0] != "#"] if not STEP.sub("", script).strip() else [script]


def is_shown(shown, printed):
    """Whether the pieces between ellipses were printed, in order. Numbers and spacing vary with the machine."""
    shown, printed = (" ".join(NUMBER.sub("#", each).split()) for each in (shown, printed))
    for piece in filter(None, map(str.strip, shown.split("…"))):
        _, found, printed = printed.partition(piece)
        if not found:
            return False
    return True


@pytest.fixture
def follow(run, tmp_path, monkeypatch, capsys):
    """Run a page's examples. Plain commands run in this process, as loading scikit-learn takes longer than most do."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def take(step):
        if re.fullmatch(PLAIN, step):
            done, said = run(*shlex.split(step, comments=True)[1:]), EXITS.search(step)
            assert done.code == (int(said[2]) if said else 0), f"{step}\n{done.out}\n{done.err}"
            return done.out
        script = EXITS.sub(r"code=0; \1 || code=$?; test $code = \2", step)
        done = subprocess.run(["bash", "-e", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, f"{step}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def follow(page, shell="sh"):
        printed = ""
        for language, code in blocks(page, shell, "python", "output"):
            if language == "output":
                assert is_shown(code, printed), f"{page.name} shows\n{code}\nand the example printed\n{printed}"
            elif language == "python":
                exec(code, {})
                printed = capsys.readouterr().out
            else:
                printed = "".join(map(take, steps(code)))

    return follow


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh", "python") and page != RESEARCH], ids=name_of
)
def test_the_examples_run(page, follow, request):
    if page.name == "workloads.md":
        request.getfixturevalue("torch")
    follow(page)


def test_the_audit_of_real_logs_goes_as_it_is_told(follow, data):
    Path("DATA").symlink_to(data)
    follow(AUDIT, "text")


def test_the_researchers_guide_runs_and_reproduce_says_what_the_embedded_rows_cannot_answer(follow, small_forests):
    follow(RESEARCH)
    found = json.loads(Path("reproduction/reproduction.json").read_text())
    assert [found[key] for key in ("evidence", "decimation", "parity")] == ["measured", {}, None]
    assert (len(found["unanswered"]), found["published"]["macro_f1"]) == (4, 0.955)
    assert found["classification"]["paper"]["macro_f1"] >= 0.79  # 0.808, with small forests
    assert found["classification"]["powersig"]["macro_f1"] >= 0.91  # 0.931
    assert "cannot answer" in Path("reproduction/reproduction.html").read_text()


def test_only_commands_that_stand_alone_are_taken_out_of_their_shell():
    file = "cat > a <<'END'\npowersig no\nEND"
    assert steps(f"# why\n{file}\npowersig a --b c=1  # exits 1\n") == [file, "powersig a --b c=1  # exits 1"]
    assert steps("for n in 1 2; do powersig a b$n.npy; done\n") == ["powersig a b1.npy", "powersig a b2.npy"]
    for script in ("cd a\npowersig b\n", "powersig a | head\npowersig b\n", "powersig a *.npy\npowersig b\n"):
        assert steps(script) == [script]


def test_output_may_be_trimmed_and_may_not_be_reworded():
    printed = "VALID after 1,200.5 s\n  ok: a\n  ok: b\n"
    assert is_shown("VALID after 7 s\n…\nok: b", printed)
    assert not any(is_shown(each, printed) for each in ("INVALID …", "ok: b … ok: a", "VALID after 7 s\nok: b"))


def commands(group=None, words=()):
    for name, command in (group or get_command(make_app())).commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]


def test_every_command_that_is_shown_has_real_options():
    known = dict(commands())
    text = "\n".join([*(page.read_text() for page in PAGES), *(each.help for each in known.values())])
    shown = re.findall(r"(?:^ *|`|-- |Example: )powersig ((?!is )[a-z][^`|#\n]*)", text, re.MULTILINE)
    checked = 0
    for words in (shlex.split(line.partition(" -- ")[0]) for line in shown if " --" in line):
        command = known.get(tuple(words[:2])) or known[words[0],]
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options, words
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
