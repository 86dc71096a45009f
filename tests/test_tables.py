"""Tables as people save them give the clean file's rows, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentences import SENTENCES

from samestep.data.storage import filesystem
from samestep.data.tables import Table, delimited, json_rows, text_file
from samestep.errors import UserError

PLAIN = [["null", "NA"], ["None", "007"], ['a, "b"; c\td', "1.0"], ["two\nlines", "=1+1"], ["<b>x</b>", "null"]]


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


@pytest.mark.parametrize(("encoding", "texts"), SENTENCES, ids=[encoding for encoding, _ in SENTENCES])
def test_windows_code_pages_are_read_and_named(encoding, texts, read, tmp_path):
    rows = [[text, "a"] for text in texts.split("|")]
    assert read(saved(rows, delimiter=";").encode(encoding)) == rows
    lines = [json.dumps({"Label": label, "id": 1, "TEXT": text}, ensure_ascii=False) for text, label in rows]
    assert read("\r\n\r\n".join(lines).encode(encoding), "t.jsonl") == rows
    assert read(gzip.compress(f"[{','.join(lines)}]".encode(encoding)), "t.json.gz") == rows
    (tmp_path / "t.csv").write_bytes(saved(rows).encode(encoding))
    (note,) = Table(tmp_path / "t.csv").notes()
    assert note.startswith("t.csv is read as ") and "data.encoding" in note


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "We met at the café"), ("cp1251", "Всем советую")])
def test_a_late_accent_is_utf8_or_asks_for_the_encoding(encoding, text, read):
    rows = [*[["plain words " * 9, "a"]] * 5000, [text, "b"]]
    assert read(saved(rows).encode()) == rows
    with pytest.raises(UserError, match=r"line 5002: not utf-8.*data\.encoding"):
        read(saved(rows).encode(encoding))
    assert read(saved(rows).encode(encoding), encoding=encoding) == rows


@pytest.mark.parametrize("text", ["so naïve", "déjà vu", "it\u2019s £5", "São Paulo", "Straße", "El Niño"])
def test_one_western_word_in_a_short_file_is_read(text, read):
    rows = [*([f"an ordinary review, the {number}th", "a"] for number in range(4, 12)), [text, "b"]]
    assert read(saved(rows).encode("cp1252")) == rows


@pytest.mark.parametrize("first", ["id", "BMI", "ID3", "GIF89a"])
@pytest.mark.parametrize("text", ["<meta charset=windows-1251>", "\x1b[31mred\x1b[0m", "\x1b$B$3$s\x1b(B", "+AGEAYg-"])
def test_utf8_that_looks_like_something_else_is_utf8(first, text, read):
    rows = [[text, "a"], ["café", "b"]]
    assert read(saved([["1", *row] for row in rows], (first, "text", "label"))) == rows


@pytest.mark.parametrize("text", ["<meta charset=windows-1251>", "\x1b[31mred\x1b[0m"])
def test_utf8_whose_start_misleads_chardet_is_utf8(text, read):
    rows = [[text, "a"], *[["plain words", "a"]] * 2000, ["café", "b"]]
    assert read(saved(rows)) == rows == read(saved(rows), encoding="utf-8")


@pytest.mark.parametrize("letter", ["é", "中", "😀"])
@pytest.mark.parametrize("before", range(5))
def test_the_first_accent_may_lie_at_the_end_of_what_chardet_sees(letter, before, read):
    rows = [["a" * (text_file.SAMPLE - len("text,label\r\n") - before) + letter, "a"]]
    assert read(saved(rows)) == rows


@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_the_end_of_what_chardet_sees(shift, read):
    rows = [["a" * shift + "😀" * text_file.SAMPLE, "a"]]
    assert read(saved(rows)) == rows == read(saved(rows).encode("utf-16"))


def test_a_stray_byte_further_down_in_utf8_is_refused_with_its_line(read):
    content = saved([["Le café était fermé", "a"]] * 1000).encode() + b"Un th\xe9,b\n"
    with pytest.raises(UserError, match=r"line 1002: not utf-8.*data\.encoding"):
        read(content)


def test_the_console_shows_what_a_stray_byte_does_to_utf8_and_the_key_overrides_it(read, tmp_path):
    content = "text,label\nLe café était fermé,a\n".encode() + b"Un th\xe9,b\n"
    (tmp_path / "t.csv").write_bytes(content)
    encoding = text_file.TextFile(str(tmp_path / "t.csv")).encoding
    assert f"read as {encoding}, as in '{'Le café'.encode().decode(encoding)}" in Table(tmp_path / "t.csv").notes()[0]
    with pytest.raises(UserError, match="line 3: not utf-8"):
        read(content, encoding="utf-8")
    assert read(saved([["Größe für Männer", "a"]]).encode("cp850"), encoding="cp850") == [["Größe für Männer", "a"]]


def packed(content, suffix):
    file = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("t.csv", content)
            archive.writestr("__MACOSX/._t.csv", "")
        return file.getvalue()
    if suffix in (".zst", ".lz4"):
        return pyarrow.compress(content, {".zst": "zstd", ".lz4": "lz4"}[suffix], asbytes=True)
    return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix].compress(content)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"])
def test_a_compressed_file_is_read_and_one_that_is_cut_short_is_refused(suffix, read, tmp_path, url):
    rows = [*PLAIN, *([f"é {number**7}", "a"] for number in range(500))]
    content = packed(saved(rows).encode(), suffix)
    (tmp_path / f"t.csv{suffix}").write_bytes(content)
    assert read(content, f"t.csv{suffix}") == rows == list(Table(f"{url}/t.csv{suffix}").rows("text", "label"))
    with pytest.raises(UserError, match=r"cannot read .*Fetch it again"):
        read(content[: len(content) // 2], f"t.csv{suffix}")


def test_an_archive_of_several_tables_is_refused(read):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", saved(PLAIN))
        archive.writestr("b.csv", saved(PLAIN))
    with pytest.raises(UserError, match="holds 2 files"):
        read(file.getvalue(), "t.csv.zip")


@pytest.mark.parametrize("folder", ["~", "file:a", "a::b", "[a]*?", "50%20 #1"])
def test_a_local_path_is_taken_as_it_is_spelt(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / folder).mkdir()
    content = packed(saved(PLAIN).encode(), ".gz")
    (tmp_path / folder / "t.csv.gz").write_bytes(content)
    path = f"{folder}/t.csv.gz"
    assert list(Table(path).rows("text", "label")) == PLAIN
    assert filesystem.read(path) == content and filesystem.read(path, 3, 4) == content[3:7]
    assert [*filesystem.walk(folder)] == [filesystem.stat(path)._replace(name="t.csv.gz")]


def test_an_array_has_the_cells_of_the_same_rows_on_lines(read):
    lines = ['{"text": "a\tb", "label": 1e-05, "score": NaN}', '{"text": 123456789012345678901234567890, "label": -0}']
    rows = [["a\tb", "1e-05"], ["123456789012345678901234567890", "-0"]]
    assert read(f"[{','.join(lines)}]", "t.json") == rows == read("\n".join(lines), "t.jsonl")
    with pytest.raises(UserError, match="item 1: the 'text' cell holds half of a character"):
        read('[{"text": "\\ud83d", "label": 1}]', "t.json")


@given(
    rows=st.lists(
        st.lists(st.text('a ,]}[{"\\\né\ufeff', min_size=1).filter(str.strip), min_size=2, max_size=2), min_size=1
    ),
    indent=st.sampled_from([None, 0, 2]),
    piece=st.integers(1, 60),
)
def test_a_json_array_is_read_wherever_its_pieces_end(read, rows, indent, piece):
    content = json.dumps([{"text": text, "label": label} for text, label in rows], indent=indent, ensure_ascii=False)
    with mock.patch.object(json_rows, "PIECE", piece):
        assert read(f"\n {content}\n", "t.json") == rows


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('a, b\t0\nc "d", e\t1\n', "t.txt"),
        ('"a, b",0\r\n\r\n"c ""d"", e",1\r\n', "t.csv"),
        ('"a, b";0\n"c ""d"", e";1\n', "t.csv"),
        ('["a, b", 0]\n["c \\"d\\", e", 1]\n', "t.jsonl"),
        ('[["a, b", 0], ["c \\"d\\", e", 1]]', "t.json"),
    ],
)
def test_without_a_header_columns_are_positions(read, content, name):
    assert read(content, name, ("1", 0), header=False) == [["0", "a, b"], ["1", 'c "d", e']]


def test_what_is_unclear_without_a_header_is_named(read, tmp_path):
    assert read('0, "a, b"\n1, c\n', columns=(1, 0), header=False) == [["a, b", "0"], ["c", "1"]]
    for content, columns, words in [
        ("a,b;0\nc,d;1\n", (0, 1), "Set data.separator"),
        ("a,0\nb,c,1\nd,1\n", (0,), "line 2: 3 cells where other rows have 2"),
        ("a,0\n", ("text",), "Give data.text_column"),
    ]:
        with pytest.raises(UserError, match=words):
            read(content, columns=columns, header=False)
    assert read("a, b\nc, d\n", "t.tsv", (0,), header=False) == [["a, b"], ["c, d"]]
    assert read("0,1\n0,1\n", columns=(0, 1), header=False) == [["0", "1"]] * 2
    (tmp_path / "t.csv").write_text("text,label\na,b\n")
    assert "looks like a header" in Table(tmp_path / "t.csv", {"header": False}).notes()[0]


def test_several_files_are_one_table_whatever_the_order_of_their_columns(tmp_path):
    (tmp_path / "a.csv").write_text("Reviews\ntext,id,label\na,1,x\ntext,id,label\nb,2,y\n")
    (tmp_path / "b.jsonl").write_text('{"label": "z", "text": "c", "source": 1}')
    (tmp_path / "empty.csv").touch()
    table = Table([tmp_path / "a.csv", tmp_path / "empty.csv", tmp_path / "b.jsonl"])
    assert list(table.rows("text", "label")) == [["a", "x"], ["b", "y"], ["c", "z"]]
    left_out = {"above the header": 1, "a repeat of the header": 1}
    assert table.account() == (table.paths, ["text", "label"], ["id", "source"], left_out, [], False)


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
    assert read('[{"text": 1e3, "label": 7}]', "t.json") == [["1e3", "7"]]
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
        (packed(b"text,label", ".zip"), "t.csv", "workbook"),
        (gzip.compress(b"text,label", mtime=0), "t.csv", "the suffix of its compression"),
        ("a\t0\nb\t1\n", "t.txt", "data.header=false"),
        ("", "t.numbers", "Save it as one of"),
        ('{\n"data": []\n}', "t.json", "line 1: not one JSON object"),
        ('[{"text": "a", "label": "b"}, {"text": "c", "lab', "t.json", "item 2: not one JSON object"),
        ('[{"text": "a", "label": "b"}', "t.json", "after item 1: a comma or the array's end is missing"),
        ('[{"text": "a", "label": "b"}]\n[{"text": "c", "label": "d"}]', "t.json", "more follows it"),
        ("[]", "t.json", "has no rows"),
        ('{"text": "a", "label": "b",}', "t.jsonl", '"label": "b",}'),
        ("```csv\ntext,label\na,b\n```\n", "t.csv", "line 4: 1 cells under a header of 2, from '```' on. Remove"),
        ("version https://git-lfs.github.com/spec/v1", "t.parquet", "git lfs pull"),
        ('{"text": "a", "label": "b"}\n{"text": "c"}', "t.jsonl", "line 2, has no column 'label'"),
        ('{"text": "a", "label": NaN}', "t.jsonl", "is empty"),
        ('{"text": "\\ud83d", "label": 1}', "t.jsonl", "half of a character"),
        ('{"text": "a", "label": [1]}', "t.jsonl", "holds a list"),
        ("[" * 100_000, "t.jsonl", "not one JSON object"),
        ("text,label\n", "t.parquet", "cannot be read as Parquet"),
    ],
    ids=lambda value: repr(value[:4] if isinstance(value, bytes) else value)[:30],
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
        read("x" * text_file.LINE_LIMIT, "t.jsonl")


def test_a_return_within_a_cell_is_kept_for_those_who_count_characters(tmp_path):
    (tmp_path / "t.csv").write_bytes(b',\r\ntext,label\r\n"a\r\nb",c\r\n')
    table = Table(tmp_path / "t.csv", keeps_returns=True)
    assert list(table.rows("text", "label")) == [["a\r\nb", "c"]] and not table.account().left_out
    assert list(Table(tmp_path / "t.csv").rows("text", "label")) == [["a\nb", "c"]]


@pytest.mark.parametrize(("option", "top"), [("", ""), ("\n  header: 0", "stars;review\n")])
def test_a_readme_names_the_columns(option, top, tmp_path):
    card = f"---\nconfigs:\n- data_files: t.csv\n  sep: ';'\n  names: [label, text]{option}\n---\n"
    (tmp_path / "README.md").write_text(card)
    (tmp_path / "t.csv").write_text(f"{top}1;a, b\n2;c, d\n")
    table = Table(tmp_path / "t.csv", {"root": str(tmp_path)})
    assert list(table.rows("text", "label")) == [["a, b", "1"], ["c, d", "2"]] and table.notes() == []
    (tmp_path / "t.csv").write_text("1;a;b\n")
    with pytest.raises(UserError, match=r"3 columns, and README\.md names 2"):
        list(table.rows("text", "label"))
