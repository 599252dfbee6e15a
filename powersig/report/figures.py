"""What all plots share. Figures are made without pyplot, so no display and no global state is involved."""

import os
from pathlib import Path

from matplotlib.figure import Figure

from powersig.errors import InputError
from powersig.formats.files import atomic_write

# From Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#777777"


def new_figure(width_in: float, height_in: float, title: str = "", size: float = 11) -> Figure:
    figure = Figure(figsize=(width_in, height_in), dpi=120, layout="constrained")
    if title:
        figure.suptitle(literal(title), size=size)
    return figure


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure atomically, in the format that its suffix names."""
    kind = Path(path).suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf"):
        raise InputError(path, "is not the name of a picture", "End it in .png, .svg or .pdf")
    with atomic_write(path) as stream:
        figure.savefig(stream, format=kind)
