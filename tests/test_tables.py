"""Tables as people save them give the clean file's rows, or a message that names the cause."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep.data import tables
from samestep.data.splits import find_table
from samestep.data.tables import Table, delimited
from samestep.errors import UserError

PLAIN = [["null", "NA"], ["None", "007"], ['a, "b"; c\td', "1.0"], ["two\nlines", "=1+1"], ["<b>x</b>", "null"]]
WESTERN = [["Très déçu, l\u2019écran coûte 30 €", "négatif"], ["Größe paßt \u2013 schön", "gut"], ["¿Qué año?", "sí"]]
CHINESE = [["这个手机的质量非常好。我很喜欢", "好评"], ["物流太慢了、不满意", "差评"]]


def saved(rows, header=("text", "label"), **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([header, *rows])
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("read")

    def read(content, name="t.csv", columns=("text", "label"), **data):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Table(folder / name, data).rows(*columns))

    return read


cells = st.text("ab ,;\t|\"\n'é中\\", min_size=1).filter(str.strip)


@given(
    rows=st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    header=st.sampled_from([("text", "label"), ("Text", "LABEL"), ("text ", "label ")]),
    title=st.sampled_from(["", "Reviews, 2024\n\n", "sep=;\n", "Text\n", ",,\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    blank=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_whatever_a_spreadsheet_saves_is_read_back(
    read, rows, separator, ending, encoding, header, title, quoting, blank
):
    body = saved([*blank, *rows, *blank], header, delimiter=separator, quoting=quoting, lineterminator="\n")
    try:
        assert read((title + body).replace("\n", ending).encode(encoding)) == rows
    except UserError as error:
        assert separator == "\t" and "data.quoted" in str(error)


@pytest.mark.parametrize(
    ("rows", "encoding"),
    [(PLAIN, "ascii"), *(([row], "cp1252") for row in WESTERN), (WESTERN, "cp1252"), (CHINESE, "gb18030")],
)
def test_windows_encodings(read, rows, encoding):
    assert read(saved(rows, delimiter=";").encode(encoding)) == rows
    lines = [json.dumps({"Label": label, "id": 1, "TEXT": text}, ensure_ascii=False) for text, label in rows]
    assert read("\r\n\r\n".join(lines).encode(encoding), "t.jsonl") == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Příliš žluťoučký kůň", "cp1250"),
        ("Nagyon jó minőségű, öröm", "cp1250"),
        ("Çok güzel bir ürün, beğendim", "cp1254"),
        ("Очень хороший товар", "cp1251"),
        ("Πολύ καλό προϊόν", "cp1253"),
        ("這個手機的品質非常好我很喜歡", "big5"),
        ("この商品はとても良いです", "shift_jis"),
        ("この商品はとても良いです", "euc_jp"),
        ("이 제품은 정말 좋습니다 추천합니다", "euc_kr"),
        ("Très déçu du café", "mac_roman"),
        ("Größe für Männer", "cp850"),
    ],
)
def test_other_encodings_are_never_guessed_wrong(read, text, encoding):
    content = saved([[text, "a"]]).encode(encoding)
    with pytest.raises(UserError, match=r"data\.encoding"):
        read(content)
    assert read(content, encoding=encoding) == [[text, "a"]]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('label, text\npos, "a, b"\nneg, 5" nail\n', [["a, b", "pos"], ['5" nail', "neg"]]),
        ("text,label,,\na,b,,\n,,,\nc,d\n\x1a", [["a", "b"], ["c", "d"]]),
        ("text,label\na,b\n\ufefftext,label\nc,d", [["a", "b"], ["c", "d"]]),
        (",text,label\n0,a,b\n", [["a", "b"]]),
        ('text\tlabel\n"Good" film\ta\n"so\tb\n', [['"Good" film', "a"], ['"so', "b"]]),
        ('text\tlabel\n"one\ta\ntwo"\tb\n', [['"one', "a"], ['two"', "b"]]),
        ("Text,text,label\na,b,c\n", [["b", "c"]]),
    ],
)
def test_typed_and_joined_files(read, content, rows):
    assert read(content) == rows


def test_commas_in_a_table_of_one_column_are_text(read):
    assert read('text\na, b; c\n"d, ""e"""\n', columns=["text"]) == [["a, b; c"], ['d, "e"']]


def test_numbers_stay_as_typed(read, tmp_path):
    assert read('{"text": 1.50, "label": true}', "t.jsonl") == [["1.50", "true"]]
    pyarrow.parquet.write_table(pyarrow.table({"Text": ["NA", "b"], "label": [7, 8]}), tmp_path / "t.parquet")
    assert list(Table(tmp_path / "t.parquet").rows("text", "label")) == [["NA", "7"], ["b", "8"]]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ('text,label\n"a\nb",c\nd, e,f\n', "t.csv", "line 4: 3 cells under a header of 2"),
        ("text,label\na\n", "t.csv", "line 2: 1 cells"),
        ("text,label\na,b\nc, \n", "t.csv", "line 3: the 'label' cell is empty"),
        ('text,label\n"a,b\nc,d\n', "t.csv", "line 2: unexpected end"),
        ("review;stars\na;b\n", "t.csv", "It has: 'review', 'stars'"),
        ("text,label,label\na,b,c\n", "t.csv", "2 columns named 'label'"),
        ("text,label\n", "t.csv", "has no rows"),
        ("", "t.csv", "has no rows"),
        ("text,label\néé,a\n".encode() + b"\xe9,b\n", "t.csv", "line 3: not utf-8"),
        (b"PK\3\4....", "t.csv", "workbook"),
        ("", "t.xlsx", "Save it as one of"),
        ('[{"text": "a", "label": "b"}]', "t.json", "line 1: not one JSON object"),
        ('{"text": "a", "label": "b"}\n{"text": "c"}', "t.jsonl", "line 2, has no column 'label'"),
        ('{"text": "a", "label": NaN}', "t.jsonl", "is empty"),
        ('{"text": "\\ud83d", "label": 1}', "t.jsonl", "half of a character"),
        ('{"text": "a", "label": [1]}', "t.jsonl", "holds a list"),
        ("[" * 100_000, "t.jsonl", "not one JSON object"),
        ("text,label\n", "t.parquet", "cannot be read as Parquet"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_refusal_names_the_cause(read, content, name, words):
    with pytest.raises(UserError, match=name) as refusal:
        read(content, name)
    assert words in str(refusal.value)


def test_limits_lie_above_a_book_and_refuse_beyond(read):
    assert len(read(saved([["word " * 1_000_000, "a"]]))[0][0]) == 5_000_000
    with pytest.raises(UserError, match="line 2: field larger"):
        read(f"text,label\n{'x' * (delimited.FIELD_LIMIT + 1)},a")
    with pytest.raises(UserError, match="line 1: longer than"):
        read("x" * tables.LINE_LIMIT, "t.jsonl")


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("Train.CSV dev.tsv .val.csv ~$val.csv notes.txt", "Train.CSV", "dev.tsv"),
        ("train.jsonl validation.parquet", "train.jsonl", "validation.parquet"),
        ("reviews.csv README.txt", "reviews.csv", None),
        ("train.csv train.xlsx valid.xlsx", "train.csv", "valid.xlsx"),
    ],
)
def test_splits_are_found(names, train, val, tmp_path):
    for name in names.split():
        (tmp_path / name).touch()
    assert [find_table(str(tmp_path), split) for split in ("train", "val")] == [
        name and str(tmp_path / name) for name in (train, val)
    ]
