"""A log that is rotated while the monitor follows it."""

import gzip
import os
import shutil
import threading

import pytest

from powersig import ReadOptions, check, monitor
from powersig.formats.opening import follow_devices
from powersig.trace import Block
from tests.node_logs import declaration, steady_gpus, steady_reference, write_log

WATTS = steady_gpus(2, 900)


def append(path, text):
    with path.open("a") as stream:
        stream.write(text)


def renamed(path, late, new):
    old = path.rename(f"{path}.1")
    yield
    path.touch()
    yield
    append(old, late)
    append(path, new)


def copied(path, late, new):
    append(path, late)
    shutil.copy(path, f"{path}.1")
    path.write_text(new)
    yield


def packed(path, late, new):
    path.with_name("smi-20260301.csv.gz").write_bytes(gzip.compress((path.read_text() + late).encode()))
    path.write_text("")
    yield
    append(path, new)


def renamed_twice(path, late, new):
    append(path, late)
    os.utime(path.rename(f"{path}.2"), (1, 1))
    middle = new.index("\n", len(new) // 2) + 1
    path.with_name("smi.csv.1").write_text(new[:middle])
    path.write_text(new[middle:])
    yield


def copied_under_a_logger_that_does_not_append(path, late, new):
    yield from copied(path, late, "\0" * (path.stat().st_size + len(late)) + new)


class Steps(threading.Event):
    """Takes one step of a rotation whenever the reader has caught up."""

    def __init__(self, steps):
        super().__init__()
        self.steps = iter([None]), steps, iter([None])

    def wait(self, timeout=None):
        if all(next(each, True) for each in self.steps):
            self.set()


@pytest.fixture
def parts(tmp_path):
    header, *lines = write_log(tmp_path / "whole", WATTS).read_text().splitlines(keepends=True)
    (tmp_path / "smi.csv").write_text(header + "".join(lines[:401]))
    return header, "".join(lines[401:500]), "".join(lines[500:1200]), "".join(lines[1200:])


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("rotate", [renamed, renamed_twice, copied, packed, copied_under_a_logger_that_does_not_append])
def test_no_line_is_lost_or_read_twice(tmp_path, parts, rotate, has_header):
    (header, late, new, _), path, found = parts, tmp_path / "smi.csv", {"GPU 0": [], "GPU 1": []}
    for trace, block in follow_devices(str(path), ReadOptions(), Steps(rotate(path, late, header * has_header + new))):
        found[trace.device].extend(block.samples)
    assert list(found.values()) == [each[:600].tolist() for each in WATTS]


def test_rows_without_stamps_are_lost_samples_if_there_is_no_copy(tmp_path):
    (path := tmp_path / "smi.csv").write_text("power_w\n" + "300\n" * 99)
    stop = Steps(path.write_text("310\n" * 50) and None for _ in range(1))
    items = [item for _, item in follow_devices(str(path), ReadOptions(rate_hz=1), stop)]
    assert [each.kind for each in items if not isinstance(each, Block)] == ["lost-samples"]
    assert sum(len(each.samples) for each in items if isinstance(each, Block)) == 149


@pytest.mark.parametrize(("rotate", "follow"), [(renamed, True), (copied, False)])
def test_the_signed_log_is_checked_and_resumed(tmp_path, keys, parts, rotate, follow):
    (_, late, new, last), path, log = parts, tmp_path / "smi.csv", tmp_path / "log"
    terms = {"declared": declaration(tmp_path / "d.json", 900), "reference": steady_reference(), "give_up_s": 2}
    terms |= {"log": log, "key": keys[0].private_key, "options": ReadOptions(timezone="UTC")}
    steps = rotate(path, late, new)
    first = monitor(path, **terms, silence_s=0.5, on_event=lambda event: event["event"] == "opened" and list(steps))
    assert (first.error, first.time.read_s) == (None, pytest.approx(1200, abs=2))
    append(path, last)
    second = monitor(path, **terms, follow=follow)
    assert second.time.read_s < 700 and [each.period_covered for each in second.devices] == [1, 1]
    files = [tmp_path / "smi.csv.1", path]
    assert check(log, public_key=keys[0].public_key, recording=files).status == "valid"
    path.write_text(path.read_text().replace(" W", "1 W", 1))
    assert check(log, public_key=keys[0].public_key, recording=files).status == "invalid"
