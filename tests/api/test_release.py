"""Every flag and exit code of each release is still there, as is each name, parameter and key that its docs show.

The `run` fixture also holds every `--json` output of every other test to the released keys.
"""

from itertools import takewhile

import pytest

import powersig
from tests.release import RELEASES, SHOWN, api, commands, missing_keys, session


@pytest.fixture(params=sorted(RELEASES))
def release(request):
    return RELEASES[request.param]


@pytest.fixture
def today(release):
    assert set(release["results"]) & SHOWN <= set(powersig.__all__)
    return api(set(release["results"]) & SHOWN)


def broken_calls(then, now):
    """The parameters that keep some call of `then` from meaning the same to `now`."""
    old, new = (dict(each.partition("=")[::2] for each in listed if each != "*") for listed in (then, now))
    by_place = [[each.partition("=")[0] for each in takewhile(lambda p: p != "*", listed)] for listed in (then, now)]
    moved = [name for place, name in enumerate(by_place[0]) if by_place[1][place : place + 1] != [name]]
    changed = [name for name, default in old.items() if name not in new or default not in ("", new[name])]
    return moved + changed + [name for name in new if name not in old and not new[name] and name[0] != "*"]


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b=1 * c=2", False),
        ("a=0 b=1 new=3 c=2 * more=4", False),
        ("a new=3 b=1 * c=2", True),
        ("a * b=1 c=2", True),
        ("renamed b=1 * c=2", True),
        ("a b=1 * c=3", True),
        ("a b=1 * c", True),
        ("a b=1", True),
        ("a b=1 * c=2 needed", True),
    ],
)
def test_what_breaks_a_call(now, is_broken):
    assert bool(broken_calls(["a", "b=1", "*", "c=2"], now.split())) == is_broken


def test_every_call_still_means_the_same(release, today):
    """A class that the docs only hand to the user, and never call, is free to be made in another way."""
    broken = [
        (name, each)
        for name, then in release["calls"].items()
        if name.replace(".__init__", "(").rpartition(".")[2] in SHOWN
        for each in broken_calls(then, today["calls"].get(name, []))
        if each in SHOWN or each not in [old.partition("=")[0] for old in then]  # or it is new, and required
    ]
    assert set(broken) <= {("train", "rescue")}  # on by default: CHANGELOG.md has the upgrade step


def test_public_classes_keep_their_members(release):
    lost = [
        f"{name}.{member}"
        for name, members in release["members"].items()
        for member in members
        if {name, member} <= SHOWN
        and not hasattr(kind := getattr(powersig, name), member)
        and member not in getattr(kind, "__dataclass_fields__", ())
    ]
    assert lost == []


def test_results_keep_their_fields_and_json_keys(release, today):
    """Classes are matched by where they stand in a result, so one may move or get another name."""
    pairs, seen, lost = [(name, release["results"][name], now) for name, now in today["results"].items()], set(), []
    for where, then, now in pairs:
        if not then or (then, now) in seen:
            continue
        seen.add((then, now))
        if not now or then.replace(then.strip("[]{}"), "") != now.replace(now.strip("[]{}"), ""):
            lost.append(f"{where} was {then}")
            continue
        fields = today["classes"][now.strip("[]{}")]
        for field, kind in release["classes"][then.strip("[]{}")].items():
            if found := next((each for each in (field, field.lstrip(".")) if each in fields), None):
                pairs.append((f"{where}.{field}", kind, fields[found]))
            elif field.lstrip(".") in SHOWN:
                lost.append(f"{where}.{field}")
    assert lost == []


def test_every_command_line_still_means_the_same(release):
    today, broken = commands(), []
    for command, then in release["commands"].items():
        now = today[command]
        broken += [f"{command} needs {name}" for name in now if name not in then and now[name][1] == "required"]
        for name, (takes, default) in then.items():
            takes_now, default_now = now.get(name, (None, None))
            is_taken = takes_now == takes or (takes, takes_now) == ("one", "many")
            if not (is_taken and default in ("required", default_now)):
                broken.append(f"{command} {name}")
    assert set(broken) <= {"train --rescue"}  # as above


def test_exit_codes_events_and_the_card(release, tmp_path):
    today = session(tmp_path)
    assert today["exit_codes"] == release["exit_codes"]
    lost = [(name, key) for name, keys in release["keys"].items() for key in keys if key not in today["keys"][name]]
    assert [(name, key) for name, key in lost if key.rpartition(".")[2] in SHOWN] == []


def test_a_key_that_goes_missing_from_any_output_is_noticed():
    assert "workflows.keygen.KeyPair.public_key" in missing_keys(["keygen", "--json"], {})
    assert "audit.verdict.Finding.kind" in missing_keys(["verify", "x", "--json"], {"findings": [{}]})
