import csv
import gzip
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powersig.errors import InputError
from powersig.formats import read_table, write_table
from powersig.formats.text.table import read_settings
from tests.formats.test_dialects import IN_VOLTS

KEYS = ("path", "label")
CLEAN = "path,label,rate_hz\na b,training,1250.5\nµ,non-ai,\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVINGS = {
    "clean": CLEAN,
    "semicolons": GERMAN,
    "tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "sep line": "sep=;\r\n" + GERMAN.replace("\n", "\r\n"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode()),
    "titles": "Runs by path, label and rate\n# label, see below\n\n" + CLEAN,
    "padding": CLEAN.replace("\n", ",,\n,,,,\n").replace(",", " , "),
    "spelling": CLEAN.replace("path,label,rate_hz", "Path, LABEL ,Rate Hz"),
    "digit groups": GERMAN.replace("1250", "1.250"),
    "quoted digit groups": CLEAN.replace("1250.5", '"1,250.5"'),
    "short row": CLEAN.replace("non-ai,", "non-ai"),
    "second header": CLEAN + CLEAN.splitlines()[0] + "\n",
}


@pytest.fixture
def table(tmp_path):
    def save_and_read(content):
        (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "a.csv", key_columns=KEYS)

    return save_and_read


@pytest.mark.parametrize("name", SAVINGS)
def test_every_saving_gives_the_same_table(table, name):
    got = table(SAVINGS[name])
    assert (got.columns, got.warnings) == (("path", "label", "rate_hz"), ())
    assert [(row["path"], row["label"]) for row in got.rows] == [("a b", "training"), ("µ", "non-ai")]
    assert [got.number(index, "rate_hz") for index in range(2)] == [1250.5, None]


def test_recordings_are_not_tables(table):
    for content in [*IN_VOLTS.values(), b"\x93NUMPY" + bytes(99) + b"\npath,label\n", b""]:
        assert table(content) is None


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        (CLEAN + "c,trai", 2, "line 4.*cut"),
        (CLEAN + "c,training,12", 3, "'12'"),
        (CLEAN + "# more to come\n", 2, "line 4.*comment"),
        (CLEAN + "Total,,1250.5\n", 2, "line 4.*total"),
        (CLEAN.replace("\n", "\n-,-,Hz\n", 1), 2, "line 2.*units"),
        (",path\n0,a\n", 1, "column 1"),
    ],
)
def test_nothing_is_left_out_silently(table, content, rows, warning):
    got = table(content)
    assert len(got.rows) == rows and re.search(warning, got.warnings[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,Label,label\n", "named label"),
        ("path,rate_hz\na,1,5\n", "line 2.*cells"),
        ('path,rate_hz\n"a,1\nb,2\n', "line 2.*quote"),
        ("path,rate_hz\n\na,fast\n", "line 3, column rate_hz: 'fast'"),
        ('path,rate_hz\na,"1,234"\n', "thousands"),
    ],
)
def test_refusals_name_the_place(table, content, cause):
    with pytest.raises(InputError, match=cause):
        table(content).number(0, "rate_hz")


TEXT = st.text("=+-@'\",;\t\n aµ1", max_size=8).map(str.strip)


@given(rows=st.lists(st.tuples(TEXT, st.floats()), max_size=6))
def test_tables_read_back_exactly_and_hold_no_formula(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    write_table(path, ["label", "x"], rows)
    got = read_table(path, key_columns=KEYS)
    assert [row["label"] for row in got.rows] == [label for label, _ in rows]
    np.testing.assert_array_equal([got.number(index, "x") for index in range(len(rows))], [x for _, x in rows])
    with path.open(newline="", encoding="utf-8") as stream:
        assert not any(cells[0].lstrip().startswith(("=", "+", "-", "@")) for cells in csv.reader(stream))


@pytest.mark.parametrize(
    ("note", "encoding"),
    [
        ("обучение модели", "cp1251"),
        ("тест", "cp1251"),
        *((note, "cp1252") for note in ("Müller", "é", "à 5 °C", "größe €")),
    ],
)
def test_a_code_page_is_recognised(table, note, encoding):
    got = table(f"path,label,note\na.csv,training,{note}\n".encode(encoding))
    assert (got.rows[0]["note"], len(got.warnings)) == (note, encoding == "cp1251")


@pytest.mark.parametrize(
    ("note", "encoding"), [("時間です", "cp932"), ("训练模型", "gbk"), ("żółć", "cp1250"), ("εκπαίδευση", "cp1253")]
)
def test_no_other_script_is_garbled_in_silence(table, note, encoding):
    assert "UTF-8" in table(f"path,label,note\na.csv,training,{note}\n".encode(encoding)).warnings[0]


def test_letters_that_follow_a_stray_byte_are_not_garbled_in_silence(table):
    assert "UTF-8" in table(b"path,label\nb\xff,training\n" + "µ,non-ai\n".encode()).warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_letter_may_come_late(table, encoding):
    got = table(("path,label\n" + f"{'a' * 999},training\n" * 1100 + "é,non-ai\n").encode(encoding))
    assert (got.rows[-1]["path"], got.warnings) == ("é", ())


def test_a_stray_byte_spoils_only_itself(table):
    got = table(CLEAN.encode() + b"b\xff,training,\n")
    assert [row["path"] for row in got.rows] == ["a b", "µ", "b\ufffd"] and "UTF-8" in got.warnings[0]


def test_a_key_of_thousands_of_parts_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text("a." * 40_000 + "a = 1\n")
    with pytest.raises(InputError, match="40,001"):
        read_settings(tmp_path / "a.toml")
