"""`monitor`: its sources, its alarms and its log."""

import json
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions, check, monitor, verify
from powersig.audit.node import replay
from powersig.formats.binary.psrec import RecordingWriter
from powersig.formats.document import canonical, sha256
from powersig.trace import Block
from tests.audits import RATE_HZ, as_trace, joined, samples, save

RAW = ReadOptions(rate_hz=RATE_HZ, dtype="float32")
PATIENCE_S = 60


def hidden():
    return joined(("serving", 12), ("full", 3), ("serving", 12))


@contextmanager
def watching(source, **given):
    """Run a monitor on a thread. `until` waits for an event with some fields, and returns it."""
    events, stop = [], threading.Event()

    def until(**fields):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := [each for each in events if fields.items() <= each.items()]):
            assert time.monotonic() < deadline and not (running.done() and running.exception()), events
            time.sleep(0.02)
        return found[0]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(monitor, source, declared="inference", on_event=events.append, stop=stop, **given)
        try:
            yield until, running
        finally:
            stop.set()


def test_it_finds_what_verify_finds_and_says_so_within_seconds(run, tmp_path, reference):
    path = save(hidden(), tmp_path / "t.npy")
    done = run("monitor", path, "--declared", "inference", "--reference", reference)
    events = [json.loads(line) for line in done.out.splitlines()]
    assert (done.code, events[0]["event"], events[-1]["verdict"]) == (1, "started", "violation")
    assert 12 < next(each["at_s"] for each in events if each["event"] == "opened") <= 16
    closed = [(each["kind"], each["start_s"], each["end_s"]) for each in events if each["event"] == "closed"]
    found = verify(path, declared="inference", reference=reference).findings
    assert sorted(closed) == sorted((each.kind, each.start_s, each.end_s) for each in found)


def test_it_follows_a_growing_file_and_silence_is_an_alarm(tmp_path, reference):
    path, data = tmp_path / "t.bin", hidden().tobytes()
    path.write_bytes(data[: 40 * RATE_HZ + 1])
    with watching(path, reference=reference, options=RAW, silence_s=0.3, metrics_port=0) as (until, running):
        until(event="opened", kind="sensor-silent")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{until(event='started')['metrics_port']}/metrics") as answer:
            assert b'powersig_open_findings{verdict="inconclusive"} 1.0' in answer.read()
        with path.open("ab") as stream:
            stream.write(data[40 * RATE_HZ + 1 :])
        until(event="closed", kind="sensor-silent")
        until(event="closed", kind="reference-mismatch")
    assert running.result().verdict == "violation"


def test_it_follows_a_recording_until_it_is_closed(tmp_path, reference):
    values = samples("serving", 8, 90)
    writer = RecordingWriter(tmp_path / "t.psrec", as_trace(values))
    with watching(tmp_path / "t.psrec", reference=reference, silence_s=PATIENCE_S) as (until, running):
        until(event="started")
        for second in range(8):
            writer.append(Block(values[second * RATE_HZ : (second + 1) * RATE_HZ], second))
        writer.close()
        assert (until(event="ended")["verdict"], running.result().time.used_s) == ("consistent", pytest.approx(8))


def test_it_follows_a_log_of_two_gpus_with_a_hole_in_it(tmp_path):
    rng, began = np.random.default_rng(0), datetime(2026, 1, 1, 23, 55)
    traces = [powersig.trace_from_array(rng.normal(300, 5, 900), rate_hz=1, unit="W") for _ in range(4)]
    made = powersig.enroll(traces, declared="inference").reference

    def lines(seconds, level_w):
        stamps = (f"{began + timedelta(seconds=second):%Y/%m/%d %H:%M:%S}.000" for second in seconds)
        return "".join(f"{stamp}, 0, 60.00 W\n{stamp}, 1, {rng.normal(level_w, 5):.2f} W\n" for stamp in stamps)

    path = tmp_path / "smi.csv"
    path.write_text("timestamp, index, power.draw [W]\n" + lines(range(300), 300))
    with watching(path, reference=made, options=ReadOptions(channel="1")) as (until, _):
        until(event="started")
        with path.open("a") as stream:
            stream.write(lines(range(400, 700), 300) + lines(range(700, 1200), 400))
        gap = until(event="closed", kind="gaps")
        assert (gap["start_s"], gap["end_s"]) == (300, 400)
        assert 640 <= until(event="opened", kind="reference-mismatch")["start_s"] <= 700


def test_a_replaced_file_is_an_alarm(tmp_path):
    (tmp_path / "t.bin").write_bytes(samples("prefill", 6).tobytes())
    with watching(tmp_path / "t.bin", options=RAW, silence_s=0.2) as (until, running):
        until(kind="sensor-silent")
        (tmp_path / "t.bin").write_bytes(b"")
        until(kind="sensor-failed")
    assert (running.result().verdict, "replaced or cut" in str(running.result().error)) == ("inconclusive", True)


def test_it_takes_a_live_source(tmp_path):
    result = monitor(f"replay:{save(samples('full', 8), tmp_path / 't.npy')},speed=inf,loops=1", declared="inference")
    assert (result.verdict, result.findings) == ("violation", {"training-evidence": 1})


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "powersig", "monitor", *map(str, arguments)]
    command += ["--declared", "inference", "--rate", str(RATE_HZ), "--dtype", "float32"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stdout), process.stderr.read()


def test_it_reads_standard_input_and_ends_cleanly_on_ctrl_c(tmp_path, keys):
    with started("-", "--log", tmp_path / "log", "--key", keys[0].private_key) as process:
        process.stdin.write(samples("full", 8).tobytes() + bytes(4000))
        process.stdin.flush()
        read_until(process, b"training-evidence")
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE_S), process.stderr.read()) == (1, b"")
    assert check(tmp_path / "log", public_key=keys[0].public_key).status == "valid"


def test_the_log_survives_kill_9_and_resumes(run, tmp_path, keys, reference):
    path, log, public = tmp_path / "t.bin", tmp_path / "log", keys[0].public_key
    path.write_bytes(hidden().tobytes())
    given = {"declared": "inference", "reference": reference, "log": log, "key": keys[0].private_key, "options": RAW}
    with started(path, "--reference", reference, "--log", log, "--key", keys[0].private_key) as process:
        read_until(process, b'"closed"')
        with pytest.raises(InputError, match="another powersig"):
            monitor(path, **given)
        process.kill()
    with log.open("ab") as stream:
        stream.write(b'{"at_s":1')
    done = run("check", log, "--public-key", public, "--json")
    assert (done.code, done.json["status"], done.json["verdict"]) == (3, "cut-short", "violation")

    assert monitor(path, follow=False, **given).time.read_s == pytest.approx(27)
    with path.open("ab") as stream:
        stream.write(samples("serving", 8, 90).tobytes())
    assert monitor(path, follow=False, **given).time.read_s == pytest.approx(8)
    assert monitor(as_trace(samples("serving", 8, 91)), **given).findings == {"unobserved": 1}
    found = check(log, public_key=public, reference=reference)
    assert (found.status, found.verdict) == ("valid", "violation")
    assert "ran 4 times, and resumed after 1" in found.passed[-1]
    assert b'"torn":"eyJhdF9zIjox"' in log.read_bytes()


@pytest.fixture(scope="module")
def log_lines(tmp_path_factory, keys, reference):
    log = tmp_path_factory.mktemp("log") / "log"
    monitor(as_trace(hidden()), declared="inference", reference=reference, log=log, key=keys[0].private_key)
    return log.read_bytes().splitlines(keepends=True)


def test_any_changed_byte_of_a_log_fails(tmp_path, keys, log_lines):
    content = b"".join(log_lines)
    for place in (*range(0, len(content), 7), len(content) - 1):
        for flip in (1, 32):
            (tmp_path / "log").write_bytes(content[:place] + bytes([content[place] ^ flip]) + content[place + 1 :])
            assert check(tmp_path / "log", public_key=keys[0].public_key).status != "valid"


def rechained(lines):
    previous = ""
    for number, record in enumerate(map(json.loads, lines)):
        signature = record.pop("signature")
        record |= {"number": number, "previous": previous}
        previous = record["hash"] = sha256(canonical({key: record[key] for key in record if key != "hash"}))
        yield canonical(record | {"signature": signature}) + b"\n"


def test_a_removed_line_a_rebuilt_chain_and_a_wrong_key_fail(tmp_path, keys, log_lines):
    log, without = tmp_path / "log", [log_lines[0], *log_lines[2:]]
    for lines, key, status, problem in [
        (without, 0, "invalid", "removed"),
        (log_lines[1:], 0, "invalid", "removed"),
        (rechained(without), 0, "invalid", "line 2 is not signed"),
        (log_lines, 1, "invalid", "line 1 is not signed"),
        (log_lines[:-1], 0, "cut-short", "no closing record"),
    ]:
        log.write_bytes(b"".join(lines))
        found = check(log, public_key=keys[key].public_key)
        assert (found.status, problem in found.problem) == (status, True)


def test_a_log_that_does_not_check_is_not_continued(tmp_path, keys, log_lines):
    for content, key in [
        (b"".join(log_lines[1:]), keys[0].private_key),
        (b"".join(log_lines), keys[1].private_key),
        (b"".join(log_lines), None),
        (b"my notes", None),
    ]:
        (tmp_path / "log").write_bytes(content)
        with pytest.raises(InputError):
            monitor(as_trace(samples("prefill", 5)), declared="inference", log=tmp_path / "log", key=key)
        assert (tmp_path / "log").read_bytes() == content


def test_memory_does_not_grow_with_the_stream(monkeypatch):
    monkeypatch.setattr(replay, "_RECENT", 160)
    monkeypatch.setattr(replay, "_OLDER", 160)
    rng, held = np.random.default_rng(0), []
    traces = [powersig.trace_from_array(rng.normal(300, 5, 600), rate_hz=1, unit="W") for _ in range(3)]
    made = powersig.enroll(traces, declared="inference").reference

    def read(_):
        for number in range(60):
            held.append(tracemalloc.get_traced_memory()[0])
            yield Block(rng.normal(300, 5, 500), 500.0 * number)

    tracemalloc.start()
    try:
        assert monitor(replace(traces[0], read=read), declared="inference", reference=made).windows > 1400
    finally:
        tracemalloc.stop()
    assert min(held[-10:]) - min(held[25:35]) < 100_000
