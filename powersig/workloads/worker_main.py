"""The process that worker.py starts. It has the GPU and an interpreter to itself."""

import gc
import math
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import lock_descriptor

from powersig.errors import InputError
from powersig.workloads import devices
from powersig.workloads.job import Job
from powersig.workloads.run import run_job
from powersig.workloads.worker import POLL_S, received, send

_LEFT_OVER_BYTES = 1 << 30  # more than the libraries' own workspaces


def main(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with (folder / "lock").open("ab") as held:

        def end_if_orphaned() -> None:
            with suppress(OSError):  # some file systems have no locks
                if lock_descriptor(held.fileno(), blocking=False):
                    shutil.rmtree(folder, ignore_errors=True)
                    sys.exit(1)

        for number in count(1):
            while not (order := received(folder, number, "job")):
                end_if_orphaned()
                time.sleep(POLL_S)
            device = None
            try:
                device = devices.choose_device(order["job"]["device"])
                measured = _run(folder, number, order, end_if_orphaned)
            except InputError as error:
                send(folder, number, "done", error=error.args, has_device=device is not None)
                return
            gc.collect()
            torch.cuda.empty_cache()
            held_bytes = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
            send(folder, number, "done", **measured, holds_memory=held_bytes > _LEFT_OVER_BYTES)


def _run(folder: Path, number: int, order: dict[str, Any], end_if_orphaned: Callable[[], None]) -> dict[str, Any]:
    def is_stopped() -> bool:
        end_if_orphaned()
        return received(folder, number, "stop") is not None

    def on_warm(device: Any) -> None:
        send(folder, number, "warm", device=devices.name_of(device), uuid=devices.uuid_of(device))

    limits: dict[str, Any] = {"seconds": math.inf, "turns": math.inf, "least_turns": 1}
    run = run_job(Job(**order["job"]), **limits, is_stopped=is_stopped, on_warm=on_warm, timeline=order["timeline"])
    return {"tokens_per_s": run.tokens_per_s, "turn_s": run.median_turn_s, "device": run.device}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
