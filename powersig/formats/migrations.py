"""All that the stored files of earlier releases need. The rest of powersig knows only today's forms.

Each function takes JSON values as some release wrote them, and gives them as today's would. It changes neither its
argument nor a file, and leaves what is damaged for the caller's checks. tests/stored/ holds files of each release.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np

Json = dict[str, Any]
EARLIER_RELEASES = ("0.1.0", "0.2.0")
_SITE_TRAINING = "the training that was recorded at this site"
# The words of release 0.1 for a cut: in WAV, in SideCapture and in all other formats.
_CUT_IN_RELEASE_1 = re.compile(r".* samples but the file holds |its record gives the shape |.* cut short")


def migrate_description(document: Json) -> Json:
    """Give notes to the description of a trace or a .psrec file. Release 0.1 told of a cut only in a warning."""
    warnings = document.get("warnings")
    if document.get("version") != 1 or "notes" in document or not isinstance(warnings, list):
        return document
    cuts = [each for each in warnings if isinstance(each, str) and _CUT_IN_RELEASE_1.match(each)]
    return document | {"notes": [{"kind": "cut-short", "detail": each} for each in cuts]}


def migrate_reference(body: Json) -> Json:
    """A reference of format 1 or 2 with its examples in today's form, and no patterns: those have to be fitted again.

    Its limits, bridges and notes came from rules that no longer judge. It never measured lockstep, which -1 says.
    """
    signature, examples = body["signature"], list[tuple[Any, ...]]()
    workloads, recording, training = dict[str, Json](), 0, []
    pairs = list(zip(body["workloads"], signature["patterns"], strict=True))
    names = list(dict.fromkeys(each["name"] for each in body["workloads"]))
    like = (body["training_like_accepted"] or 0) / max(sum(each["windows"] for each in body["workloads"]), 1)
    lockstep = -1.0 if body["needs"]["sensor"] == "meter" else 0.0
    for workload, pattern in sorted(pairs, key=lambda pair: names.index(pair[0]["name"])):
        name, rows, origins = workload["name"], iter(pattern["examples"]), list(_origins(workload, pattern, body))
        starts = (each["pattern"] for each in signature.get("warm_ups", ()) if name not in workloads)
        warm_up = [row for each in starts if each["name"] == name for row in each["examples"]]
        merged = workloads.setdefault(name, {"label": "", **workload, "outliers": 0, "outcomes": [], "origins": []})
        if sum(len(each["starts_s"]) for each in origins) != len(pattern["examples"]):
            raise ValueError("its parts do not fit together")
        for number, origin in enumerate(origins):
            own = [(next(rows), start_s) for start_s in origin["starts_s"]]
            own += [(row, -1e6) for row in np.array_split(warm_up, len(origins))[number].tolist()]
            examples += [(row, lockstep, start_s, recording, names.index(name)) for row, start_s in own]
            windows = len(np.array_split(range(workload["windows"]), len(origins))[number])
            mixtures, is_own = origin.get("mixtures", []), origin.get("training") == _SITE_TRAINING
            longest_s = max((each["seconds"] for each in mixtures), default=0)
            pure = (each["rows"] for each in mixtures if is_own and each["seconds"] == longest_s)
            training += [(each[len(each) // 2], origin.get("evidence", "simulated")) for each in pure]
            counts = {
                "windows": windows,
                "training_like": round(like * windows),
                "outliers": workload["strays"] * (not number),
            }
            merged["origins"].append(
                origin | counts | {"run": recording, "mixtures": mixtures * (is_own or not lockstep)}
            )
            recording += 1
    columns = dict(
        zip(("rows", "lockstep", "starts_s", "recording", "workload"), zip(*examples, strict=True), strict=True)
    )
    known = {"name": _SITE_TRAINING, "rows": [row for row, _ in training], "lockstep": [0] * len(training)}
    return body | {
        "workloads": list(workloads.values()),
        "signature": {"columns": signature["columns"], "examples": columns, "patterns": []},
        "false_alarms_per_day": (body.get("sequential") or {}).get("false_alarms_per_day", 0.01),
        "site_training": [known | {"evidence": training[0][1]}] if training else [],
        "notes": [
            each for each in body["notes"] if re.search("set aside|nothing was enrolled|look like training", each)
        ],
    }


def _origins(workload: Json, pattern: Json, body: Json) -> Iterator[Json]:
    """Format 1 kept its examples in order and nothing of whose they are, so those are shared out evenly."""
    if workload.get("origins"):
        yield from workload["origins"]
        return
    count, name = len(pattern["examples"]), workload["name"]
    named = "" if name.removesuffix(" and others") in body["sources"] else name
    days = [f"day {n + 1} of {name}" for n in range(min(workload["days"], count))] or [""]
    starts_s = np.arange(count) * body["needs"]["window_s"]
    for n, part in enumerate(np.array_split(starts_s, min(max(workload["recordings"], 1), count))):
        yield {"source": name, "workload": named, "day": days[n % len(days)], "load": {}, "starts_s": part.tolist()}


def end_as_read_before(end: str | None) -> str | None:
    """A declaration's end as the earlier releases read and signed a bare date: the start of that day."""
    is_midnight = end and end.endswith("T00:00:00+00:00")
    return (datetime.fromisoformat(end) - timedelta(1)).isoformat() if end and is_midnight else end
