"""The public API: one function for each command, in a module for each subject.

The command line makes its options from these functions' signatures and docstrings. Each function imports what it needs
when it is called, so that `--help` loads no scientific library and a command loads only its own.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

from powersig.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
PathName: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = Sequence[str] | None
"""On the command line, one list with commas."""

_SHARED = """
recording : path or Trace
    A recording, in any format. It is read in constant memory.
corpora : path, DataFrame or list
    Manifests, feature tables or folders of stores. Default: the embedded H200 measurements.
model : file or Model
    A detector's model. Default: `shipped`, the installed H200 model.
feature_set : str, FeatureSet or list
    Features: survey, survey+structure, sub20k, phases, paper, meter, meter10, meter1k, or yours as file.py:name.
    Join several as a+b, or in a list. Beside a model, it is needed only if that was trained on your own.
window_s : float
    Length of a window. Default: 5 s, or 60 s for meters.
hop_s : float
    Time between windows. Default: their length.
recipe : str or classifier
    kernel (the default), baseline, forest (the paper's), xgboost, boosted, or a classifier as file.py:name.
folds : int
    Folds of whole families. Default: 5.
shuffles : int
    Deals into folds. Default: 8, or 4 for `redteam` and `reproduce`.
control : bool
    Also run with shuffled labels, to show what chance scores.
seed : int
    Seed of every random choice.
declared : labels or path
    Some of training, inference, non-ai, idle; or a declaration file.
reference : file or Reference
    From `powersig enroll`. Without one, the classifier screens.
key : file
    Sign the report or the log with this key from `powersig keygen`.
family : str
    The language model that is simulated. Default: llama8b.
evasion : str, path or Evasion
    A disguise for training, as dilute:decoys=4+jitter, or its file. On inference it makes a control.
batch : int
    Sequences in a step, or a server's slots.
sequence : int
    Tokens in a sequence. Default: 512.
gpu : str
    h200, h100, a100, or one from your catalog.
catalog : file
    Your own models and GPUs, in TOML.
device : str
    Where PyTorch runs. Default: cuda.
options : ReadOptions
    How to read the recordings: their rate, channel, stretch and so on.
jobs : int
    Number of processes. Default: one for each core.
progress : callable
    Called with what is being done, the steps done and the steps in all.
stop : threading.Event
    Set it to end early, with no record cut.
"""


def parameter_docs(text: str) -> dict[str, tuple[str, str]]:
    """The type and the indented description of each parameter in some NumPy-style text."""
    entries = re.findall(r"^(\w+(?:, \w+)*) : (.+)((?:\n    .+)+)", text, re.MULTILINE)
    return {name: (kind, about) for names, kind, about in entries for name in names.split(", ")}


def documented(*shared: str) -> Callable[[F], F]:
    """Complete a docstring with its `Returns`, and with the parameters that are described here or in `shared`.

    The function then also takes a lone name or path where it asks for several.
    """

    def complete(function: F) -> F:
        if text := inspect.getdoc(function):  # `python -OO` drops docstrings
            signature, known = inspect.signature(function), parameter_docs("\n".join((_SHARED, *shared, text)))
            entries = "".join(f"{name} : {''.join(known[name])}\n" for name in signature.parameters)
            intro, examples = re.split(r"(?s)(?:Parameters\n---.*)?(?=Examples\n---)", text, maxsplit=1)
            returns = f"Returns\n-------\n{signature.return_annotation}\n"
            function.__doc__ = f"{intro}Parameters\n----------\n{entries}\n{returns}\n{examples}"
        several = [name for name, kind in function.__annotations__.items() if re.match(r"Names|Sequence\[", str(kind))]
        return _taking_one(function, several) if several else function

    return complete


def _taking_one(function: F, several: Sequence[str]) -> F:
    """A text is a sequence too, and would be taken letter by letter."""

    @wraps(function)
    def call(*first: Any, **named: Any) -> Any:
        given = inspect.signature(function).bind(*first, **named)
        for name in several:
            if isinstance(value := given.arguments.get(name), str | os.PathLike):
                given.arguments[name] = [value]
        return function(*given.args, **given.kwargs)

    return cast(F, call)


def check_range(option: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a number that is given and is not finite, or lies outside [low, high]."""
    if value is not None and not (low <= value <= high and value < math.inf):
        span = f"{low:,.10g} or more" if high == math.inf else f"{low:,.10g} to {high:,.10g}"
        raise InputError(option, f"{value} is out of range", f"Give {span}")


def check_output(out: PathName | None, *inputs: PathName | None, kind: str = "") -> None:
    """Refuse, before the work, a file to write that is one of the `inputs` or that the write itself would refuse."""
    from powersig.formats.files import check_target

    if out is not None:
        if os.path.realpath(out) in (os.path.realpath(each) for each in inputs if each is not None):
            raise InputError(out, "is the input", "Write to another file")
        check_target(out, kind)
