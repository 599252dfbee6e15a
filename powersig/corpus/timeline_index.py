"""The index.csv of a folder of kernel timelines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats import read_table

_REPOSITORY = "source_repo"
_SUFFIXES = ("", ".csv", ".csv.gz", ".json", ".json.gz", ".sqlite")


@dataclass(frozen=True)
class ListedTimeline:
    """A row of the index. If none of the files that its name allows is there, `path` is the name itself."""

    path: Path
    name: str
    label: str
    repository: str


def list_timelines(
    folder: Path, repositories: Sequence[str] | None, except_repositories: Sequence[str] | None
) -> list[ListedTimeline]:
    """The timelines of the `repositories`, by default all, that are not among the `except_repositories`."""
    index = folder / "index.csv"
    table = read_table(index, key_columns={"name", "label"})
    if table is None or not table.rows or not {"name", "label"} <= set(table.columns):
        raise InputError(index, "does not list timelines", "Give it the columns name and label")
    rows = list(table.rows)
    listed = sorted({row.get(_REPOSITORY, "") for row in rows} - {""})
    for option, named, keeps in (
        ("--repositories", repositories, True),
        ("--except-repositories", except_repositories, False),
    ):
        if named is None:
            continue
        # A misspelt name would otherwise score the very timelines that were to stay unseen.
        if unknown := [name for name in named if name not in listed]:
            mend = f"Choose from {', '.join(listed)}" if listed else f"Give it a {_REPOSITORY} column"
            raise InputError(option, f"{index} lists no repository {unknown[0]!r}", mend)
        rows = [row for row in rows if (row.get(_REPOSITORY) in named) == keeps]
        if not rows:
            raise InputError(option, "leaves no timeline", "Name other repositories")
    return [_listed(folder, row) for row in rows]


def _listed(folder: Path, row: Mapping[str, str]) -> ListedTimeline:
    paths = [(folder / (row["name"] + suffix)).absolute() for suffix in _SUFFIXES]
    path = next((path for path in paths if path.is_file()), paths[0])
    return ListedTimeline(path, row["name"], parse_label(row["label"]), row.get(_REPOSITORY, ""))
