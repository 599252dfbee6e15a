"""Arguments and options that several commands share, so that each is spelled and explained once."""

from typing import Annotated, cast

from typer import Argument, Option

from powersig.errors import InputError
from powersig.trace import Coupling, ReadOptions, Sensor

_READING, _OUTPUT, _FITTING = "Reading recordings", "Output", "Fitting"

Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="Recordings, manifests, feature tables or folders.")]
Corpora = Annotated[
    list[str] | None,
    Argument(
        metavar="[CORPUS]...",
        help="Manifests, feature tables or folders of stores. Default: the embedded H200 measurements.",
    ),
]

Json = Annotated[bool, Option("--json", help="Print one JSON document.", rich_help_panel=_OUTPUT)]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress or warnings.", rich_help_panel=_OUTPUT)]

Rate = Annotated[
    float | None, Option("--rate", metavar="HZ", help="Sample rate, if the file has none.", rich_help_panel=_READING)
]
Channel = Annotated[
    str | None, Option("--channel", metavar="NAME", help="Channel, column or GPU.", rich_help_panel=_READING)
]
SensorKind = Annotated[
    str | None,
    Option("--sensor", metavar="probe|meter", help="Default: by rate and unit.", rich_help_panel=_READING),
]
Start = Annotated[
    float | None, Option("--start", metavar="S", help="Skip to this many seconds in.", rich_help_panel=_READING)
]
End = Annotated[float | None, Option("--end", metavar="S", help="Stop this many seconds in.", rich_help_panel=_READING)]
CouplingKind = Annotated[
    str,
    Option("--coupling", metavar="auto|ac|dc", help="A DC-coupled probe is high-passed.", rich_help_panel=_READING),
]
Dtype = Annotated[
    str | None,
    Option("--dtype", metavar="TYPE", help="Type of the samples in a raw file, as int16.", rich_help_panel=_READING),
]
Timezone = Annotated[
    str | None,
    Option("--timezone", metavar="ZONE", help="Of stamps that name none, as Europe/Berlin.", rich_help_panel=_READING),
]

FeatureSetName = Annotated[
    str | None,
    Option(
        "--set",
        metavar="NAME",
        help="Feature set: survey, survey+structure, sub20k, phases, paper, meter, meter10, meter1k, sub20k+dips, "
        "or yours as file.py:name.",
    ),
]
WindowLength = Annotated[
    float | None, Option("--window", metavar="S", help="Length of a window. Default: 5 s, or 60 s for meters.")
]
Hop = Annotated[float | None, Option("--hop", metavar="S", help="Time between windows. Default: their length.")]
Jobs = Annotated[int | None, Option("--jobs", metavar="N", help="Number of processes. Default: one for each core.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, as tcp://head:8786.")
]

ModelFile = Annotated[str | None, Option("--model", metavar="FILE", help="Default: the shipped H200 model.")]
ReferenceFile = Annotated[list[str] | None, Option("--reference", metavar="FILE", help="From `powersig enroll`.")]
Declared = Annotated[
    str,
    Option("--declared", metavar="LABELS", help="Some of training, inference, non-ai, idle; or a declaration file."),
]
KeyFile = Annotated[str | None, Option("--key", metavar="FILE", help="Sign with this key from `powersig keygen`.")]
GpuName = Annotated[str, Option("--gpu", metavar="NAME", help="h200, h100, a100, or one from your catalog.")]
CatalogFile = Annotated[str | None, Option("--catalog", metavar="TOML", help="Your own models and GPUs.")]

RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME",
        help="kernel (the default), baseline, forest (the paper's), xgboost, boosted, or file.py:name.",
        rich_help_panel=_FITTING,
    ),
]
Folds = Annotated[
    int | None, Option("--folds", metavar="N", help="Folds of whole families. Default: 5.", rich_help_panel=_FITTING)
]
Shuffles = Annotated[
    int | None, Option("--shuffles", metavar="N", help="Deals into folds. Default: 8.", rich_help_panel=_FITTING)
]
FewerShuffles = Annotated[
    int | None, Option("--shuffles", metavar="N", help="Deals into folds. Default: 4.", rich_help_panel=_FITTING)
]
Seed = Annotated[int, Option("--seed", metavar="N", help="Seed of every random choice.", rich_help_panel=_FITTING)]


def one_reference(given: list[str] | None) -> str | None:
    """A second would otherwise replace the first in silence."""
    if given and len(given) > 1:
        mend = "Give one. To add a workload to it, run `powersig enroll RECORDING --extend REFERENCE --out NEW`"
        raise InputError("--reference", f"is given {len(given)} times, and an audit has one", mend)
    return given[0] if given else None


def read_options(
    rate: float | None,
    channel: str | None,
    sensor: str | None,
    start: float | None,
    end: float | None,
    coupling: str,
    dtype: str | None,
    timezone: str | None = None,
) -> ReadOptions:
    """Gather the options for reading recordings. `ReadOptions` checks them."""
    return ReadOptions(
        rate, channel, cast(Sensor | None, sensor), start, end, cast(Coupling, coupling), dtype, timezone
    )


def split_list(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
