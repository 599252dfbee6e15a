import copy

import pytest

from powersig.formats.migrations import migrate_description

CUT = "the last segment is cut short; reading what it holds"


def test_a_cut_that_was_only_a_warning_becomes_a_note():
    stored = {"version": 1, "warnings": ["check the rate", CUT]}
    before = copy.deepcopy(stored)
    migrated = migrate_description(stored)
    assert migrated == before | {"notes": [{"kind": "cut-short", "detail": CUT}]}
    assert stored == before and migrate_description(migrated) == migrated


@pytest.mark.parametrize(
    "stored",
    [{"version": 1, "warnings": [CUT], "notes": []}, {"version": 2, "warnings": [CUT]}, {"version": 1, "warnings": 3}],
)
def test_what_is_current_or_damaged_is_left_alone(stored):
    assert migrate_description(stored) == stored
