"""Load an object that the user names on the command line. Names found in files never come here."""

import importlib
import runpy
from pathlib import Path

from powersig.errors import InputError


def is_reference(text: str) -> bool:
    """Whether the text has the form `module:attribute` or `file.py:attribute`."""
    return ":" in text


def load_reference(reference: str) -> object:
    """Run the named file or import the named module, and return the attribute."""
    place, _, attribute = reference.rpartition(":")
    if Path(f"{place}.py").is_file():
        place += ".py"
    if attribute not in (names := load_names(place, reference)):
        raise InputError(place, f"defines no {attribute!r}", "Check the name after the colon")
    return names[attribute]


def load_names(place: str, reference: str = "") -> dict[str, object]:
    """Run a file or import a module, and return all that it defines."""
    try:
        # What a file defines belongs to no importable module, so joblib sends it to its workers by value.
        return runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        cause = f"cannot be loaded ({type(error).__name__}: {error})"
        raise InputError(place or reference, cause, "Name a Python file or an installed module that runs") from error
