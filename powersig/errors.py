"""The exceptions that powersig raises on purpose. Anything else is a bug."""

import os


class PowersigError(Exception):
    """The root of powersig's exceptions.

    Examples
    --------
    >>> issubclass(InputError, PowersigError)
    True
    """


class InputError(PowersigError):
    """A file or argument cannot be used.

    Parameters
    ----------
    source, cause, mend : str
        The file or option, what is wrong with it, and what to do about it. Each is also an attribute.

    Examples
    --------
    >>> print(InputError("node.csv", "is empty", "Check that it was saved"))
    node.csv: is empty. Check that it was saved.
    """

    def __init__(self, source: str | os.PathLike[str], cause: str, mend: str) -> None:
        # All three go to the base class so that the error survives the trip back from a worker process.
        super().__init__(os.fspath(source), cause, mend)
        self.source, self.cause, self.mend = os.fspath(source), cause, mend

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. {self.mend}."
