"""Run jobs in another process, which can be killed when it hangs and takes nothing with it when it crashes.

The two talk through small files in a folder, and never through a pipe: on Windows, a thread that waits on piped input
blocks the loading of some libraries, SciPy's among them. The parent holds a lock there. The system lifts it when the
parent dies, and the worker then ends too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.files import UPDATE, atomic_write, excerpt, lock
from powersig.workloads.job import RealJob

POLL_S, _GRACE_S = 0.02, 5.0
COMMAND = (sys.executable, "-m", "powersig.workloads.run")
# The line of an exception, in Python or C++. CUDA's errors go on with advice, so a log's last line is seldom the cause.
_CAUSE = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b| *what\(\)).*", re.MULTILINE)


class WorkloadError(InputError):
    """One workload fails. Unlike a fault of the source or the disk, it says nothing of the others."""


class NoDeviceError(WorkloadError):
    """The device cannot be used, so no other job on it would run either."""


class OverdueError(WorkloadError):
    """The worker did not answer in time, and was killed."""


class StoppedError(Exception):
    """The user asked for an end while the worker was awaited."""


def send(folder: Path, number: int, kind: str, /, **values: object) -> None:
    """Messages about a job are `job` and `stop` from the parent, and `warm` and `done` from the worker."""
    with atomic_write(folder / f"{number}.{kind}", UPDATE) as stream:
        stream.write(json.dumps(values).encode())


def received(folder: Path, number: int, kind: str) -> dict[str, Any] | None:
    path = folder / f"{number}.{kind}"
    return json.loads(path.read_bytes()) if path.exists() else None


class Worker:
    """One process serves job after job, since it takes seconds to start. A failure ends it, and a new one follows.

    `log` is all that the last process wrote, once that has ended.
    """

    def __init__(self, stop: threading.Event) -> None:
        self._stop, self._held = stop, ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._folder, self._number, self._name, self.log = Path(), 0, "", ""

    def start(self) -> None:
        """Have a process get ready. It leaves the GPU alone until it is given a job."""
        if self._process is None:
            folder = tempfile.TemporaryDirectory(prefix="powersig-", ignore_cleanup_errors=True)
            self._folder = Path(self._held.enter_context(folder))
            lock(self._held.enter_context((self._folder / "lock").open("wb")).fileno(), self._folder)
            with (self._folder / "log").open("wb") as log:
                command = [*COMMAND, folder.name]
                self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def begin(self, name: str, job: RealJob, timeout_s: float, *, timeline: Path | None = None) -> dict[str, Any]:
        """Start a job, and return its `device` and that GPU's `uuid` once it is warm. It then runs until `end`."""
        self.start()
        self._number, self._name = self._number + 1, name
        send(self._folder, self._number, "job", job=asdict(job), timeline=timeline and os.fspath(timeline))
        return self._answer("warm", timeout_s)

    def is_working(self) -> bool:
        has_ended = (self._folder / f"{self._number}.done").exists()
        return self._process is not None and self._process.poll() is None and not has_ended

    def end(self, timeout_s: float) -> dict[str, Any]:
        """Let the job finish its turn and save any timeline, and return what it measured."""
        send(self._folder, self._number, "stop")
        answer = self._answer("done", timeout_s)
        if answer.pop("holds_memory"):
            self.close()
        return answer

    def close(self) -> None:
        if self._process is not None:
            for end in (self._process.terminate, self._process.kill):
                end()
                with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver outlasts even a kill
                    self._process.wait(_GRACE_S)
            self.log = (self._folder / "log").read_text(errors="replace")
        self._held.close()
        self._process, self._number = None, 0

    def _answer(self, kind: str, timeout_s: float) -> dict[str, Any]:
        assert self._process is not None
        deadline, by_hand = time.monotonic() + timeout_s, "Try it with `powersig workload`"
        try:
            while True:
                has_died = self._process.poll() is not None  # asked first, since it may answer and then end
                found = received(self._folder, self._number, "done") or received(self._folder, self._number, kind)
                if found and "error" in found:
                    kind_of_error = WorkloadError if found["has_device"] else NoDeviceError
                    raise kind_of_error(self._name, ": ".join(found["error"][:2]), found["error"][2])
                if found:
                    return found
                if self._stop.wait(POLL_S):  # first, since a signal to the whole group ends the worker too
                    raise StoppedError
                if has_died:
                    said = (self._folder / "log").read_text(errors="replace").strip()
                    causes = dict.fromkeys(map(str.strip, _CAUSE.findall(said) or said.splitlines()[-1:]))
                    cause = f"crashed ({excerpt('; '.join(causes), 400)})" if causes else "crashed"
                    raise WorkloadError(self._name, f"{cause} with exit code {self._process.returncode}", by_hand)
                if time.monotonic() > deadline:
                    doing = "warm up" if kind == "warm" else "end"
                    raise OverdueError(self._name, f"did not {doing} within {timeout_s:.4g} s", by_hand)
        except BaseException:
            self.close()
            raise
