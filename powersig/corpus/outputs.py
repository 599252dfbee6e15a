"""Keep what a command writes from destroying what cannot be made again."""

import os
from collections.abc import Sequence

from powersig.corpus.sources import Source
from powersig.errors import InputError


def protect_inputs(out: str | os.PathLike[str], sources: Sequence[Source]) -> None:
    """Refuse to write over a file that is being read."""
    read = [source.table.source if source.table else source.name for source in sources]
    read += [os.path.join(source.name, "manifest.csv") for source in sources]  # noqa: PTH118
    read += [entry.source for source in sources for entry in source.entries]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise InputError(out, "is one of the inputs", "Write to another file")
