"""`profile`: take what a GPU with no probe can give."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from powersig.corpus import profile as design
from powersig.corpus.campaign import require_positive
from powersig.corpus.profile import GpuProfile, ProfileRunner, check_folder
from powersig.errors import InputError
from powersig.formats.files import locked_folder
from powersig.interop import import_extra
from powersig.parallel import Progress


def profile_gpu(
    *,
    out: str | os.PathLike[str],
    architectures: Sequence[str] | None = None,
    minutes: float = 9.0,
    seconds: float = 5.0,
    device: str | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> GpuProfile:
    """Run many architectures as inference, training and disguised training, with random weights and no download.

    The folder `out` gets each run's kernel timeline, and its throughput and NVML power over `seconds`. A call ends
    after about `minutes`; call again until none is `left`. `check_timelines` scores the folder at any stage. On the
    `device` cpu it is a rehearsal, with shrunk models and no power.
    """
    deadline, folder, is_rehearsal = time.monotonic() + 60 * minutes, Path(out), device == "cpu"
    require_positive({"--minutes": minutes, "--seconds": seconds})
    if seconds > 30 * minutes:
        raise InputError("--seconds", "leaves no time to load a model", "Give at most half of --minutes")
    runs = design.plan_runs(folder, architectures, device)
    import_extra(Path("profile"), "transformers", extra="torch")
    with locked_folder(folder):
        check_folder(folder, is_rehearsal=is_rehearsal)
        design.write_configs(folder, design.architectures(architectures, is_rehearsal=is_rehearsal))
        return ProfileRunner(folder, seconds, deadline, stop or threading.Event()).take(runs, progress)
