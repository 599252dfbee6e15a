"""Folders of SideCapture stores, labelled by their names as the public H200 dataset is."""

import re
from dataclasses import replace
from pathlib import Path

from powersig.corpus.records import Entry, Tags
from powersig.formats import find_captures
from powersig.trace import ReadOptions

_AI_NAME = re.compile(
    r"(?P<family>.+?)_(?:(?P<inference>inference)|training_(?P<kind>full|lora|accum)\d*|adv(?P<strategy>.+?))"
    r"_bs\d+_seq\d+"
)


def tags_from_name(name: str) -> Tags:
    """Read a name such as `llama8b_training_lora_bs8_seq512` or `other_sort`. Any other gives no label."""
    if name.startswith("other_"):
        return Tags(name, label="non-ai", family=name.removeprefix("other_").lower(), kind="kernel")
    match = _AI_NAME.fullmatch(name)
    if match is None:
        return Tags(name)
    label = "inference" if match["inference"] else "training"
    kind = match["inference"] or match["kind"] or "evasion"
    return Tags(name, label=label, family=match["family"].lower(), kind=kind, strategy=match["strategy"] or "")


def store_entries(folder: Path, options: ReadOptions) -> list[Entry]:
    """List every capture at or below a folder."""
    entries = []
    for capture in find_captures(folder):
        tags = replace(tags_from_name(Path(capture.store).resolve().name), capture=str(capture.index))
        entries.append(Entry(str(capture.path), str(capture.path), options, tags))
    return entries
