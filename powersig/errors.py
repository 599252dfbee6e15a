"""The exceptions that powersig raises on purpose. Anything else is a bug."""

import os


class PowersigError(Exception):
    """The root of powersig's exceptions."""


class InputError(PowersigError):
    """A file or argument cannot be used. The message names it, the cause and the mend."""

    def __init__(self, source: str | os.PathLike[str], cause: str, mend: str) -> None:
        # All three go to the base class so that the error survives the trip back from a worker process.
        super().__init__(os.fspath(source), cause, mend)
        self.source = os.fspath(source)
        self.cause = cause
        self.mend = mend

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. {self.mend}."
