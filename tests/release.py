"""What programs can rely on in a release of powersig, as data.

To list a release, run this file in its checkout: `python tests/release.py VERSION`. In tests/releases/, VERSION.json
gets all that it has, and VERSION.txt the words that its user docs show as code. Neither is changed afterwards.
Every option and exit code is held. A name, parameter, field or key is held only if it is among those words.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
import textwrap
import typing
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

from typer.main import get_command

import powersig
from powersig.cli import main, make_app
from powersig.cli.commands import CommandLine
from powersig.corpus.sources import EMBEDDED_TABLES

STORED = Path(__file__).parent / "stored" / "1"
# Fields that a release showed and CHANGELOG.md withdraws.
WITHDRAWN = {"borrowed"}
SHOWN = {word for path in Path(__file__).parent.glob("releases/*.txt") for word in path.read_text().split()} - WITHDRAWN
RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("releases/*.json")}

# What each command prints with --json: a function's result, or one field of that.
PRINTS = {
    **{name: name for name in ("attack", "check", "convert", "evaluate", "fetch", "inspect", "keygen", "record")},
    **{name: name for name in ("reproduce", "simulate", "verify")},
    "campaign": "run_campaign",
    "classify": "classify.results",
    "enroll": "enroll.reference",
    "evaluate --rates": "evaluate_rates",
    "features": "extract_features.rows",
    "phases": "find_phases",
    "redteam": "red_team",
    "simulate corpus": "simulate_corpus",
    "simulator check": "check_simulator",
    "simulator fit": "fit_simulator",
    "simulator timelines": "check_timelines",
    "workload": "run_workload",
}
# Fitted numbers. Their stored form is held by tests/test_stored.py, and their classes are no part of the API.
_OPAQUE = {"Detector", "Fingerprints", "Signature"}
_GIVEN = "--model model.json --reference reference.json"
_SESSION = (
    f"verify table.csv --declared inference {_GIVEN}",
    f"verify honest.csv --declared inference {_GIVEN}",
    "verify trace.npy --declared inference --model model.json",
    "verify missing.npy --declared inference",
    "classify trace.npy --model model.json",
    "classify --no-such-option",
    "check report --public-key key.pub",
    "check changed --public-key key.pub",
    "check cut.log --public-key key.pub",
    "simulate full --seconds 12 --rate 40000 --out full.npy",
    "monitor full.npy --declared non-ai --model model.json --no-follow",
    "monitor trace.npy --declared inference --model model.json --no-follow",
)


def shown_words(checkout):
    """The words in the code of a checkout's user docs and notebooks. One that is called comes also as `word(`."""
    pages = [checkout / "README.md", *(page for page in checkout.glob("docs/*.md") if page.name != "architecture.md")]
    code = [each for page in pages for each in re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text())]
    for path in checkout.glob("notebooks/*.ipynb"):
        code += [
            "".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"
        ]
    text = "\n".join(code)
    return sorted({*re.findall(r"\b[A-Za-z]\w*", text), *re.findall(r"\b[A-Za-z]\w*\(", text)})


def _names_in(value):
    """The names of the module that defines something, with those that it imports only for type checkers."""
    module = inspect.getmodule(value)
    names = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body if module.__name__.startswith("powersig.api") else ():
        if isinstance(node, ast.If):
            exec(ast.unparse(node.body), names)
    return names


def parameters(function):
    """Each as `name` or `name=default`, in order. Those after `*` are given by keyword only."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        name = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        name += "/" * (each.kind is each.POSITIONAL_ONLY)
        found.append(name if each.default is each.empty else f"{name}={_spelt(each.default)}")
    return found


def _spelt(default):
    """A dataclass is spelt without the fields that have their defaults, since it may gain more."""
    if not dataclasses.is_dataclass(default):
        return re.sub(r" at 0x\w+", "", repr(default))
    given = {
        each.name: value
        for each in dataclasses.fields(default)
        if (value := getattr(default, each.name)) != each.default
    }
    return f"{type(default).__name__}({given or ''})"


def shape(hint, classes):
    """A type as the dataclass in it, within `[]` for a sequence and `{}` for a mapping. It is "" if there is none.

    `classes` gets each dataclass's fields. One that JSON leaves out starts with a dot.
    """
    if dataclasses.is_dataclass(hint) and hint.__name__ not in _OPAQUE:
        name = f"{hint.__module__.removeprefix('powersig.')}.{hint.__name__}"
        if name not in classes:
            classes[name], hints = {}, typing.get_type_hints(hint, localns=_names_in(hint))
            for field in dataclasses.fields(hint):
                classes[name]["." * (not field.repr) + field.name] = shape(hints[field.name], classes)
        return name
    if isinstance(hint, type) and typing.Protocol in hint.__bases__ and "__call__" in vars(hint):
        return shape(typing.get_type_hints(hint.__call__)["return"], classes)
    origin = typing.get_origin(hint)
    inner = next(filter(None, (shape(each, classes) for each in typing.get_args(hint))), "")
    if inner and isinstance(origin, type) and issubclass(origin, Mapping | tuple | list):
        return f"{{{inner}}}" if issubclass(origin, Mapping) else f"[{inner}]"
    return inner


def api(names):
    """The parameters of some public names and of their methods, their other members, and what they give."""
    calls, members, results, classes = {}, {}, {}, {}
    for name in names:
        value = getattr(powersig, name)
        if not isinstance(value, type):
            gives = value.__annotations__["return"]
            gives = _names_in(value).get(gives) if isinstance(gives, str) else gives
            calls[name], results[name] = parameters(value), shape(gives, classes)
            continue
        own = [base for base in value.__mro__ if base.__module__.startswith("powersig")]
        members[name] = sorted({each for base in own for each in vars(base) if not each.startswith("_")})
        results[name] = shape(value, classes)
        for each in ("__init__", *members[name]):
            if inspect.isfunction(method := getattr(value, each)):
                calls[f"{name}.{each}"] = parameters(method)
    return {"calls": calls, "members": members, "results": results, "classes": classes}


def commands(group=None, words=""):
    """Each command's arguments by position and its options by name, as [how many values it takes, its default]."""
    group, found = group or get_command(make_app()), {words: {}}
    for each in group.params:
        is_option = each.param_type_name == "option"
        takes = "nothing" if is_option and each.is_flag else "many" if each.multiple or each.nargs < 0 else "one"
        default = "required" if each.required else each.default
        default = default if isinstance(default, str | int | float) else None
        position = str(sum(map(str.isdigit, found[words])))
        for name in (*each.opts, *each.secondary_opts) if is_option else [position]:
            found[words][name] = [takes, default]
    for name, command in getattr(group, "commands", {}).items():
        found |= commands(command, f"{words} {name}".strip())
    return found


def session(folder):
    """Run some quick commands on the stored files. Give their exit codes, and the keys that no dataclass declares."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    shutil.copytree(folder / "report", folder / "changed")
    (folder / "changed/report.html").write_text("<p>consistent")
    for whole, part in (("table.csv", "honest.csv"), ("monitor.log", "cut.log")):
        (folder / part).write_bytes(b"".join((folder / whole).read_bytes().splitlines(keepends=True)[:-1]))
    header, *rows = EMBEDDED_TABLES[0].read_text().splitlines(keepends=True)
    (folder / "few.csv").write_text(header + "".join(row for row in rows if re.search("qwen|llama", row)))
    codes, keys = {}, {}
    with contextlib.chdir(folder):
        for line in _SESSION:
            codes[line], printed = _run(line)
            for event in map(json.loads, printed.splitlines() if line.startswith("monitor") else ()):
                keys.setdefault(f"monitor {event['event']}", _keys(event, ("declaration", "inputs", "head")))
        with mock.patch.object(CommandLine, "call", side_effect=ZeroDivisionError):
            codes["a bug"], _ = _run("keygen --out key")
        with mock.patch.object(CommandLine, "call", side_effect=KeyboardInterrupt):
            codes["Ctrl-C"], _ = _run("keygen --out key")
        with mock.patch("powersig.cli.output.write_line", return_value=False):
            codes["a closed pipe"], _ = _run("inspect trace.npy")
        _, card = _run("train few.csv --folds 2 --shuffles 1 --jobs 1 --out new.json --json")
    return {"exit_codes": codes, "keys": keys | {"train": _keys(json.loads(card), ("corpus", "cross_validation"))}}


def _keys(document, nested):
    return [*document, *(f"{name}.{key}" for name in nested for key in document.get(name) or ())]


def _run(line):
    with (
        mock.patch("sys.argv", ["powersig", *line.split()]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0, printed.getvalue()


def missing_keys(arguments, printed):
    """The keys that a release showed and printed for a command line with --json, and that today's output lacks."""
    words = [str(each) for each in arguments]
    for release in RELEASES.values():
        names = (f"{words[0]} --rates" if "--rates" in words else "", " ".join(words[:2]), words[0])
        if words[:2] not in (["simulate", "sweep"], ["simulate", "world"]):
            for name in [each for each in names if each in release["prints"]][:1]:
                yield from _missing(release["prints"][name], printed, release["classes"])


def _missing(kind, value, classes):
    if kind and value is not None:
        if kind[0] in "[{":
            for each in value if kind[0] == "[" else value.values():
                yield from _missing(kind[1:-1], each, classes)
        else:
            for key, inner in classes[kind].items():
                if key in value:
                    yield from _missing(inner, value[key], classes)
                elif key in SHOWN:
                    yield f"{kind}.{key}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        listed = {**api(powersig.__all__), "commands": commands(), **session(Path(scratch)), "prints": {}}
    for command, (function, _, field) in ((name, each.partition(".")) for name, each in PRINTS.items()):
        result = listed["results"][function]
        listed["prints"][command] = listed["classes"][result][field] if field else result
    parts = (
        f'"{part}":{{\n' + ",\n".join(f'"{k}":{json.dumps(v, separators=",:")}' for k, v in entries.items()) + "}"
        for part, entries in listed.items()
    )
    Path(f"tests/releases/{sys.argv[1]}.json").write_text("{" + ",\n".join(parts) + "}\n")
    Path(f"tests/releases/{sys.argv[1]}.txt").write_text(textwrap.fill(" ".join(shown_words(Path())), 120) + "\n")
