"""A workbook gives the rows that its CSV would, or a message that names the cause."""

import datetime
import json
import re
import zipfile

import openpyxl
import pytest
from conftest import random_rows, write_table
from launching import forked, train

from samestep.data.tables import Table
from samestep.data.tables.answers import LabelSets
from samestep.data.tables.cells import NumberText
from samestep.errors import UserError
from samestep.testing.runs import assert_same_run

HEADER = ["text", "label"]
ROWS = [["très bon", "007"], ['a, "b"\nc', "NA"], [" padded ", "1.0"]]


def save(path, merged=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)
    return path


def read(path, **data):
    return list(Table(path, data).labelled(*HEADER))


def test_texts_stay_as_typed_also_at_a_url(tmp_path, url):
    save(tmp_path / "t.xlsx", Sheet1=[HEADER, *ROWS], Sheet2=[])
    assert read(tmp_path / "t.xlsx") == ROWS == read(f"{url}/t.xlsx")
    assert read((tmp_path / "t.xlsx").rename(tmp_path / "T.XLSM")) == ROWS


def test_typed_cells_read_as_in_a_csv(tmp_path):
    spelt = [
        (1, "1"),
        (10.0, "10"),
        (0, "0"),
        (-0.25, "-0.25"),
        (123456789012345, "123456789012345"),
        (True, "true"),
        (False, "false"),
        (datetime.datetime(2024, 1, 31), "2024-01-31"),
        (datetime.datetime(2024, 1, 31, 9, 30), "2024-01-31 09:30:00"),
        (datetime.time(9, 30), "09:30:00"),
    ]
    table = Table(save(tmp_path / "t.xlsx", a=[["text", 2024], *([cell, "1"] for cell, _ in spelt)]))
    assert list(table.rows("text")) == [[text] for _, text in spelt]
    number, text = next(table.records("text", "2024")).cells
    assert isinstance(number, NumberText) and not isinstance(text, NumberText)


def test_a_table_is_found_below_a_title_and_between_blank_rows_and_columns(tmp_path):
    header = [None, "Label ", None, "TEXT", "checked"]
    rows = [[], [None, "Reviews, 2024"], [], header, [None, "x", None, "a", "#REF!"], [" "], header]
    table = Table(save(tmp_path / "t.xlsx", ["B2:E2"], Reviews=[*rows, [None, "y", None, "b"], [None, ""]]))
    assert list(table.records(*HEADER)) == [
        (f"{table.path}, sheet 'Reviews', row 5", ["a", "x"]),
        (f"{table.path}, sheet 'Reviews', row 8", ["b", "y"]),
    ]
    left_out = {"above the header": 1, "a repeat of the header": 1}
    assert table.account()[1:4] == (["Label ", "TEXT"], ["checked"], left_out)
    assert table.notes() == []


def test_without_a_header_column_a_is_position_0(tmp_path):
    path = save(tmp_path / "t.xlsx", a=[[], [None, "a", 1], [None, "a", 1]])
    assert list(Table(path, {"header": False}).rows(1, 2)) == [["a", "1"]] * 2
    save(path, a=[["a", 1]], b=[["b", 2]])
    with pytest.raises(UserError, match=r"Set data\.sheet"):
        list(Table(path, {"header": False}).rows(0, 1))


def test_a_cell_that_spans_rows_belongs_to_each(tmp_path):
    rows = [HEADER, [], ["a", "x"], ["b"], ["c", "y"], []]
    path = save(tmp_path / "t.xlsx", ["A1:A2", "B1:B2", "B3:B4", "A5:A6", "B5:B6", "D1:E9"], a=rows)
    assert read(path) == [["a", "x"], ["b", "x"], ["c", "y"]]


def test_the_second_row_of_a_header_is_no_sample(tmp_path):
    rows = [[*HEADER, "scores"], [None, None, "first", "second"], ["a", "x", 1, 2]]
    path = save(tmp_path / "t.xlsx", ["A1:A2", "B1:B2", "C1:D1"], a=rows)
    assert read(path) == [["a", "x"]]
    assert list(Table(path).rows("text", "second")) == [["a", "2"]]


@pytest.mark.parametrize(
    ("row", "merged", "words"),
    [
        (["b", "#N/A"], [], "row 4: the 'label' cell holds the error #N/A"),
        (["b", "=B2"], [], "row 4: the 'label' cell is a formula without a result"),
        (["Second batch"], ["A4:B4"], "row 4: the 'label' cell is merged"),
    ],
)
def test_a_cell_without_a_value_is_refused_with_its_row(row, merged, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(save(tmp_path / "t.xlsx", merged, a=[HEADER, ["a", "x"], [], row]))


def test_a_formula_gives_the_value_that_was_saved_with_it(tmp_path):
    path = save(tmp_path / "t.xlsx", a=[HEADER, ["a", "=1+1"]])
    with pytest.raises(UserError, match=r"row 2: .* formula"):
        read(path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in source.namelist():
            saved.writestr(name, source.read(name).replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"))
    assert read(tmp_path / "saved.xlsx") == [["a", "2"]]


@pytest.mark.parametrize("result", [b"<v></v>", b"<v>0</v>"])
def test_a_formula_that_nothing_has_computed_is_no_flag(tmp_path, result):
    rows = [["text", *[None] * 26, "a", "b"], ["x", *[None] * 26, 1, "=1-0"]]
    path = save(tmp_path / "t.xlsx", first=[["notes"]], second=rows)
    for name, mark in [("script.xlsx", b'fullCalcOnLoad="1"'), ("program.xlsx", b"")]:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / name, "w") as saved:
            for part in source.namelist():
                content = re.sub(b"<v ?/>|<v></v>", result, source.read(part))
                saved.writestr(part, content.replace(b'fullCalcOnLoad="1"', mark))
    with pytest.raises(UserError, match="sheet 'second', row 2: the 'b' cell is a formula without a result"):
        list(Table(tmp_path / "script.xlsx").labelled("text", LabelSets(("a", "b"))))
    assert list(Table(tmp_path / "script.xlsx").rows("text", "a")) == [["x", "1"]]
    assert list(Table(tmp_path / "program.xlsx").labelled("text", LabelSets(("a", "b")))) == [["x", '["a"]']]


def test_the_only_sheet_with_the_columns_is_read_and_the_others_are_named(tmp_path):
    legend = [["label", "meaning"], ["x", "good"]]
    table = Table(save(tmp_path / "t.xlsx", hidden=["old"], Legend=legend, Data=[HEADER, *ROWS], old=[HEADER, [*"ab"]]))
    assert list(table.rows(*HEADER)) == ROWS
    assert table.notes() == ["t.xlsx is read from the sheet 'Data', and not 'Legend' (data.sheet)."]
    assert read(table.path, sheet="old") == [["a", "b"]]


def test_of_two_sheets_that_fit_the_key_chooses(tmp_path):
    path = save(tmp_path / "t.xlsx", **{"Spring": [HEADER, ["a", "x"]], "2024": [HEADER, ["b", "y"]]})
    with pytest.raises(UserError, match=r"'Spring', '2024' could each be the table. Set data\.sheet"):
        read(path)
    assert read(path, sheet="spring") == [["a", "x"]]
    assert read(path, sheet=2024) == [["b", "y"]]
    with pytest.raises(UserError, match=r"data\.sheet=Autumn is not in .*'Spring', '2024'"):
        read(path, sheet="Autumn")


def test_a_key_that_cannot_apply_is_named(tmp_path):
    table = Table(save(tmp_path / "t.xlsx", a=[HEADER, *ROWS]), {"encoding": "cp1251", "quoted": False})
    assert list(table.rows(*HEADER)) == ROWS
    assert table.notes() == [f"data.{key} has no effect on t.xlsx." for key in ("encoding", "quoted")]
    (tmp_path / "t.jsonl").write_text(json.dumps({"text": "a"}))
    assert Table(tmp_path / "t.jsonl", {"sheet": "a"}).notes() == ["data.sheet has no effect on t.jsonl."]


def test_a_file_that_is_no_workbook_is_refused(tmp_path):
    path = save(tmp_path / "t.xlsx", a=[HEADER, *ROWS])
    for content in (path.read_bytes()[:900], b"text,label\na,b\n", b""):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"t\.xlsx cannot be read as a workbook"):
            read(path)
    with pytest.raises(UserError, match="has no rows"):
        read(save(path, a=[]))


def test_an_opendocument_sheet_is_read(tmp_path):
    def cell(text, kind='office:value-type="string"'):
        return f"<table:table-cell {kind}><text:p>{text}</text:p></table:table-cell>"

    rows = [cell("text") + cell("label"), cell("été") + cell("3,00", 'office:value-type="float" office:value="3"')]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<office:body><table:table table:name="a">{body}</table:table></office:body>')
    assert read(tmp_path / "t.ods") == [["été", "3"]]


@pytest.mark.slow
def test_workbooks_train_and_predict_as_their_csv_files(text, tmp_path):
    books = tmp_path / "books"
    books.mkdir()
    for split, count in (("train", 13), ("val", 4)):
        rows = random_rows(count, count, labels=(0, 1, 10))
        write_table(tmp_path / "csv" / f"{split}.csv", rows)
        save(books / f"{split}.xlsx", About=[["Made by hand"]], Data=[["Reviews"], [], HEADER, *rows])
    (books / "~$train.xlsx").write_text("the lock of an open workbook")
    run, plain = (train(tmp_path / f"{name}-run", *text, f"data.root={tmp_path / name}") for name in ("books", "csv"))
    assert_same_run(run.ok(), plain.ok())
    for name, table in (("a.csv", books / "val.xlsx"), ("b.csv", tmp_path / "csv" / "val.csv")):
        keys = [f"input={table}", f"output={tmp_path / name}", "predict.columns=[label]"]
        forked("predict", f"ckpt_path={tmp_path / 'books-run'}", *keys).ok()
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
