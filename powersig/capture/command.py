"""A user's command, run while a recording is made."""

import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from powersig.errors import InputError

_GRACE_S, _POLL_S = 5.0, 0.05
_STDERR = 2


class Command:
    """It starts only when it is first asked after, so that its start is in the recording. An empty one never ends."""

    def __init__(self, words: Sequence[str]) -> None:
        if words and shutil.which(words[0]) is None:
            raise InputError(words[0], "is not a program that can be run", "Check its name and PATH")
        self.words = list(words)
        self.exit_code: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def is_running(self) -> bool:
        if self.words and self._process is None:
            try:
                self._process = subprocess.Popen(self.words, stdout=_STDERR)
            except OSError as error:
                raise InputError(self.words[0], f"cannot be started ({error.strerror})", "Check the command") from error
        return self._process is None or self._process.poll() is None

    def wait(self, stop: threading.Event) -> None:
        while self._process and self._process.poll() is None and not stop.wait(_POLL_S):
            pass

    def close(self) -> None:
        if self._process is not None:
            self._process.terminate()  # this does nothing to one that has ended
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            self._process.kill()
            self.exit_code = self._process.wait()

    def failure(self, stop: threading.Event, mend: str) -> InputError | None:
        """Say why it did not run to a good end, once it is closed."""
        cause = "was stopped" if stop.is_set() else f"failed with exit code {self.exit_code}"
        return (
            InputError(shlex.join(self.words), cause, mend)
            if self.words and (self.exit_code or stop.is_set())
            else None
        )
