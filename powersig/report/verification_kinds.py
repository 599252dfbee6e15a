"""What each kind of finding means, and what to do about it, in plain words. docs/verify.md has the exact rules."""

from dataclasses import dataclass

from powersig.audit.verdict import DOUBTS, Verdict


@dataclass(frozen=True)
class Wording:
    """The `title` can be followed by `link` and some GPUs. Kinds with one wording are like findings, and are merged."""

    title: str
    meaning: str = ""
    advice: str = ""
    link: str = "on"


_ASK = "Ask the operator what ran at the times given below, and for the records of those jobs."
_RECORD_AGAIN = "Have the sensor and its settings checked, and record again."
MISSING = Wording(
    "readings are missing",
    "Anything may have run while nothing was recorded.",
    "Ask the operator why readings are missing, and for any log that covers those times.",
    "for",
)
_FAULTY = Wording("the sensor's signal was faulty", "Such readings cannot show what ran.", _RECORD_AGAIN, "for")
_UNSUITED = Wording(
    "the readings do not suit this test",
    "They come from another kind of sensor, or at another rate, than the test needs.",
    "Record with the sensor and rate that the test needs, or enrol the allowed work with this one.",
    "for",
)
_UNTOLD = Wording(
    "the kind of work could not be told",
    "Something ran, but it is unlike the examples that the test knows, or lies between them.",
    "Have the allowed work enrolled, which is to record it under supervision, and audit again against that.",
)
_OTHER_HARDWARE = Wording("the test has not been validated on this hardware", "Its error rates may not hold here.")

# The first that applies heads the page, so what says most comes first.
_WEIGHTY = {
    "training-evidence": Wording(
        "signs of training were found",
        "The power rose and fell in the pattern that training a model makes, and training was not declared.",
        _ASK,
    ),
    "reference-mismatch": Wording(
        "work that was not enrolled ran",
        "The power drawn at these times is unlike all of the enrolled work.",
        _ASK,
    ),
    "undeclared-work": Wording(
        "work of an undeclared kind ran", "The power drawn looks like a kind of work that was not declared.", _ASK
    ),
    "over-budget": Wording(
        "more work ran than the budget allows",
        "Even the lowest estimate of the time is above the budget.",
        "Ask the operator to account for the hours beyond the budget.",
    ),
    "unenrolled-work": Wording(
        "new work that needs review ran",
        "It is unlike all of the enrolled work. The declaration allows new work, if it is of the declared kind.",
        "Ask the operator what the new work was. If it is allowed, have it enrolled.",
    ),
    "replay": Wording(
        "readings repeat earlier ones",
        "Real readings never repeat exactly, so these were copied, by a fault or on purpose. What ran then is unknown.",
        "Find out who could reach the sensor and its files, and ask for the originals.",
        "for",
    ),
    "conflicting-logs": Wording(
        "two logs contradict each other",
        "They give different readings for the same GPU at the same time.",
        "Ask which log is the true one, and whether they come from different machines.",
        "for",
    ),
    "device-missing": Wording(
        "there are no readings at all",
        "The declaration names GPUs that are in none of the files.",
        "Ask the operator for the logs of the missing GPUs.",
        "for",
    ),
    "unreadable": Wording(
        "a file could not be read", "Nothing in it was examined.", "Ask for a sound copy of each such file."
    ),
    "weak-match": Wording(
        "work ran that could not be cleared",
        "It is too unlike the enrolled work to be cleared and too like it to be accused, or training can pass for it.",
        "Ask the operator what ran at the times given below. If it was allowed, have it enrolled and audit again.",
    ),
    "brief-mismatch": Wording(
        "something unusual ran briefly",
        "It was too brief to count as a violation, and too unusual to be cleared.",
        _ASK,
    ),
    **dict.fromkeys(("gaps", "unobserved", "lost-samples", "sensor-silent", "sensor-failed"), MISSING),
    "cut-short": Wording(
        "the end of a file is missing", "What ran after the cut is unknown.", "Ask for the whole file.", "for"
    ),
    "stopped-early": Wording(
        "the monitor was stopped early",
        "What ran after that was not examined.",
        "Run the monitor again, so that it takes up the rest.",
    ),
    "idle-or-detached": Wording(
        "the probe showed only noise",
        "An idle GPU gives such readings, and so does a probe that has been taken off.",
        "Check the probe and its seal.",
    ),
    **dict.fromkeys(("unfamiliar", "ambiguous"), _UNTOLD),
    **dict.fromkeys(("too-slow", "wrong-sensor", "other-rate"), _UNSUITED),
    **dict.fromkeys(("clipped", "flat", "non-finite", "mains-hum"), _FAULTY),
    "too-short": Wording(
        "a recording is too short to judge", "The test needs a longer stretch.", "Ask for a longer recording.", "for"
    ),
    "period-not-covered": Wording(
        "the declared period is not covered",
        "Time that was not judged is never cleared.",
        "Ask for readings of the rest of the declared period.",
        "for",
    ),
}
_OF_OTHER_WEIGHT: dict[tuple[str, Verdict], Wording] = {
    ("over-budget", "inconclusive"): Wording(
        "the budget may have been exceeded",
        "The time is known only within a range, and the budget lies inside it.",
        "Ask the operator for the records of the jobs that count against the budget.",
    ),
    ("training-evidence", "consistent"): Wording(
        "the classifier suspected training", "That can withhold an all-clear, but only the enrolled work can accuse."
    ),
    **{
        (kind, "consistent"): Wording(
            "some time was not cleared", "It counts against the budget for training, which holds all the same."
        )
        for kind in DOUBTS
    },
}
_NOTES = {
    "left-out": Wording("some GPUs in the files were not examined", link=""),
    "trimmed": Wording("only part of a recording was examined", link="for"),
    "whole-feed": Wording("one sensor measures a whole server", link=""),
    "accepted-training-like": Wording("some of the enrolled work looks like training"),
    "undated": Wording("the readings have no dates"),
    "assumed-utc": Wording("the time zone is assumed"),
    "clock-stepped": Wording("the clock was set back", link="for"),
    "other-terms": Wording("part of the log was made under other terms"),
    **dict.fromkeys(("other-hardware", "unvalidated-hardware"), _OTHER_HARDWARE),
    "idle": Wording("noise was taken for idle time"),
    "stall": Wording("the logger stalled for some seconds", "That time is not cleared.", link="for"),
    "transition": Wording("the work changed from one allowed state to another"),
}
_PLACES = {kind: place for place, kind in enumerate((*_WEIGHTY, *_NOTES))}


def wording_of(kind: str, verdict: Verdict) -> Wording:
    """A kind that has no wording goes by its own name, and its details explain it."""
    known = _OF_OTHER_WEIGHT.get((kind, verdict)) or _WEIGHTY.get(kind) or _NOTES.get(kind)
    advice = "Have an expert read this finding in the detail at the end."
    return known or Wording(f"there is a finding of “{kind.replace('-', ' ')}”", advice=advice, link="for")


def place_of(kind: str) -> int:
    return _PLACES.get(kind, len(_PLACES))
