"""Tags in any spelling, a word in each row, and character spans, against the entities that the files were made from."""

import csv
import io
import json
import logging
import pickle
import unicodedata

import pyarrow.parquet
import pytest
from launching import forked, train
from tagged_words import conll
from test_entities import contents, jsonl, task_for  # noqa: F401

import samestep
from samestep.data.account import NoLabels
from samestep.data.columns import CarriedColumns, read_groups
from samestep.errors import UserError

ROWS = [
    (["w0", "w1", "NA", "null", "w2"], ["B-firm", "I-firm", "O", "O", "B-town"]),
    (["w3"], ["B-town"]),
    (['"', "w2", "w3", ",", '"', "None"], ["O", "B-town", "B-town", "O", "O", "O"]),
]
NAMED = {"text_column": "Word", "label_column": "Tag"}
SPANS = {"text_column": "text", "label_column": "label"}


@pytest.fixture
def make(task_for, tmp_path):  # noqa: F811
    return lambda files, **data: task_for(tmp_path, files, **data)


def retagged(change, rows=ROWS):
    return [(words, [change(tag) for tag in tags]) for words, tags in rows]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def entities(task, samples):
    batch = samples.collate([samples.load(index, False) for index in range(len(samples))])
    return [[(span["start"], span["end"], span["label"]) for span in row] for row in task.answers(batch)["target"]]


@pytest.mark.parametrize(
    "change",
    [
        lambda tag: tag.replace("O", "0"),
        str.lower,
        lambda tag: tag.replace("-", "_"),
        lambda tag: "-".join(tag.split("-")[::-1]),
    ],
    ids=["zero", "lower", "underscore", "suffix"],
)
def test_other_spellings_of_tags(make, tmp_path, change):
    text = conll(retagged(change))
    task = make({"train.txt": text, "dev.txt": conll(ROWS), "test.txt": text})
    assert [contents(task, task.read(split)) for split in ("train", "val", "test")] == [ROWS] * 3
    assert task.card["labels"] == ["O", "B-firm", "I-firm", "B-town", "I-town"]
    assert len(task.read_inputs(str(tmp_path / "test.txt"))) == len(ROWS)


@pytest.mark.parametrize("outside", ["0", "o", "-", "_"])
def test_outside_among_tags_without_prefixes(make, outside):
    task = make(
        {"train.txt": conll(retagged(lambda tag: tag[2:] or outside)), "dev.txt": f"w1 {outside}\nw2 town\nw3 town\n"}
    )
    samples = task.read("train")
    assert contents(task, samples) == retagged(lambda tag: tag[2:] or "O")
    assert next(task.describe_data({"train": samples})) == "entities town 3, firm 1"
    assert samples.respellings == f"{outside!r} is read as 'O'"
    assert contents(task, task.read("val")) == [(["w1", "w2", "w3"], ["O", "town", "town"])]


@pytest.mark.parametrize(
    "tags", [["n", "n", "o", "b", "Na", "NA"], ["0", "0", "1", "X"], ["Case=Nom|Number=Sing", "_", "_"]]
)
def test_parts_of_speech_stay_as_they_are(make, tags):
    task = make({"train.conll": conll([(["w1"] * len(tags), tags)])})
    samples = task.read("train")
    assert contents(task, samples)[0][1] == tags and not samples.respellings


def test_types_are_one_in_any_unicode_form_and_refused_in_two_cases(make):
    composed, apart = "B-cité", unicodedata.normalize("NFD", "B-cité")
    task = make({"train.conll": f"w1 {apart}\nw2 O\nw3 {composed}\n", "dev.conll": f"w1 {composed.upper()}\n"})
    assert contents(task, task.read("train"))[0][1] == [apart, "O", apart]
    assert contents(task, task.read("val"))[0][1] == [apart]
    for prefix in ("B-", ""):
        with pytest.raises(UserError, match="line 3: the types 'Town' and 'town' differ only in case"):
            make({"train.conll": f"w1 {prefix}town\nw2 O\nw3 {prefix}Town\n"}).read("train")
    task = make({}, exact_labels=True)
    assert contents(task, task.read("train"))[0][1] == ["town", "O", "Town"]


@pytest.mark.parametrize("labels", [["0", "firm"], ["SpaceAfter=No|name=O", "name=B-firm", "name=O"]])
def test_a_model_that_was_trained_on_misread_tags_says_what_they_mean(make, caplog, labels):
    task = make({})
    task.card["labels"] = labels
    with caplog.at_level(logging.WARNING):
        task.build_model(False)
    assert task.scheme.types == ["firm"] and f"the tag {labels[0]!r} is read as 'O'" in caplog.text


def conllu(change):
    return conll(retagged(change), "1\t{}" + "\t_" * 7 + "\t{}\n")


@pytest.mark.parametrize(
    ("change", "column"),
    [
        (lambda tag: f"SpaceAfter=No|name={tag}|Gloss=x", "9"),
        (lambda tag: "_" if tag == "O" else f"NE={tag}", "ner_tags"),
        (lambda tag: f"Chunk=B-NP|NER={tag}", "NER"),
    ],
)
def test_tags_among_the_pairs_of_conll_u(make, change, column):
    task = make(
        {"train.conllu": conllu(change), "test.conllu": conllu(lambda _: "_")}, text_column=1, label_column=column
    )
    assert contents(task, task.read("train")) == ROWS
    with pytest.raises(NoLabels):
        task.read("test")


@pytest.mark.parametrize("change", [lambda tag: f"Chunk=B-NP|NER={tag}", lambda tag: f"NER={tag[2:]}|SpaceAfter=No"])
def test_pairs_without_one_clear_name_are_refused(make, change):
    with pytest.raises(UserError, match=r"Set data.label_column to the name .* It has: .*NER"):
        make({"train.conllu": conllu(change)}, text_column=1, label_column=9).read("train")


def test_a_tag_beside_pairs_is_no_type(make):
    with pytest.raises(UserError, match=r"line 1: 'B-firm.SpaceAfter=No' holds more than a tag"):
        make({"train.conll": "w1 B-firm|SpaceAfter=No\nw2 O\n"}).read("train")


@pytest.mark.parametrize("line", ["{} -X- _ {}\n", "{} {}\n", "{}\t{}\n"])
def test_types_with_spaces(make, tmp_path, line):
    rows = retagged(lambda tag: tag.replace("firm", "Place").replace("town", "Place of Birth"))
    task = make({"train.txt": conll(rows, line), "dev.txt": conll(rows[1:2] * 2 + rows[:1], line)})
    assert contents(task, task.read("train")) == rows and len(task.read("val")) == 3
    assert len(task.read_inputs(str(tmp_path / "dev.txt"))) == 3


@pytest.mark.parametrize("line", ["w1 B-town 0.9\n", "w1 B-town w2 O\n", "w1 w2 B-town\n"])
def test_a_stray_cell_is_no_part_of_a_type(make, line):
    with pytest.raises(UserError, match="line 16"):
        make({"train.conll": conll(ROWS, "{} {}\n") + line}).read("train")


def test_conll_files_under_any_suffix(make):
    files = {
        "zh.train.char": conll(ROWS),
        "zh.dev.char": conll(ROWS[:2]),
        "test.char": "import this\n",
        "test.out": conll(ROWS),
    }
    task = make(files | {"train.bin": bytes(range(256))})
    assert [contents(task, task.read(split)) for split in ("train", "val")] == [ROWS, ROWS[:2]]
    assert task.read("test") is None


def word_rows(name_of, heading="Sentence #", gap=()):
    rows = [[heading, "Word", "Tag", "Author"]]
    for number, (words, tags) in enumerate(ROWS):
        rows += [
            [name_of(number, at), *pair, f"a{number // 2}"] for at, pair in enumerate(zip(words, tags, strict=True))
        ]
        rows += gap
    return rows


EVERY = word_rows(lambda number, _: number, "sentence_id")
FIRST = word_rows(lambda number, at: "" if at else f"Sentence: {number}")


@pytest.mark.parametrize(
    ("name", "text", "data"),
    [
        ("ner.csv", delimited(FIRST), {}),
        ("ner.csv", delimited([*EVERY[:3], [], *EVERY[3:]], delimiter=";"), {}),
        ("ner.csv", delimited(word_rows(lambda *_: "NN", "POS", [["", "", "", ""]])), {}),
        ("ner.csv", delimited(word_rows(lambda number, _: number % 2, "Satz")), {"sentence_column": "Satz"}),
        (
            "ner.csv",
            delimited(word_rows(lambda number, _: min(number, 1))),
            {"sentence_column": ["Author", "Sentence #"]},
        ),
        ("ner.tsv", delimited(EVERY, delimiter="\t"), {}),
        ("ner.tsv", delimited(word_rows(lambda *_: "NN", "POS", [[]]), delimiter="\t"), {}),
        ("train.txt", "".join("\t".join(row) + "\n" for row in FIRST), {}),
        ("ner.jsonl", jsonl({column[0]: column[1:] for column in zip(*EVERY, strict=True)}), {}),
    ],
    ids=["first", "every", "gaps", "key", "two keys", "tsv", "tsv gaps", "bare quotes", "jsonl"],
)
def test_a_word_in_each_row(make, tmp_path, name, text, data):
    task = make({name: text}, **NAMED, **data)
    samples, inputs = task.read("train"), task.read_inputs(str(tmp_path / name))
    assert contents(task, samples) == ROWS and len(pickle.loads(pickle.dumps(samples))) == 3
    assert [json.loads(inputs.load(index, False).written) for index in range(3)] == [words for words, _ in ROWS]
    if name != "train.txt":
        assert read_groups(samples, task.config.data, "Author").numbers().tolist() == [0, 0, 1]
        assert list(CarriedColumns(inputs, task.config.data, ["Author"], None).rows()) == [["a0"], ["a0"], ["a1"]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", delimited(word_rows(lambda number, _: number, "Satz")), r"data.sentence_column \(it has 'Satz'"),
        ("a.tsv", delimited(word_rows(lambda number, _: number, "id"), delimiter="\t"), "data.sentence_column"),
        ("a.csv", delimited(word_rows(lambda number, _: number % 2)), "line 8: sentence '0' has had other rows"),
        ("a.csv", delimited([["id", *EVERY[0][1:]], *EVERY[1:3], [], *EVERY[3:]]), "Set data.sentence_column=id"),
        ("a.csv", "sent,Word,Tag\n,w1,B-town\n,w2,O\n", "line 2: the 'sent' cell is empty"),
        ("a.csv", "sent,sentence_id,Word,Tag\n1,1,w1,O\n", "could each tell .* data.sentence_column"),
        (
            "a.csv",
            'sent,Word,Tag\n1,",O\n1,w1,B-town\n1,",O\n1,a,O\n1,b,O\n',
            "line 2: .* several lines. Set data.quoted=false",
        ),
        ("a.csv", "sent,Word,Tag\n1,w1,B-town\n1,,O\n", "line 3: the word is empty"),
        ("a.csv", "sent,Word,Tag\n1,w1,B-town\n1,w2,\n", "line 3: a tag is empty"),
    ],
)
def test_rows_of_words_that_cannot_be_joined(make, name, text, message):
    with pytest.raises(UserError, match=message):
        make({name: text}, **NAMED).read("train")


def test_short_texts_with_an_id_stay_texts(make, tmp_path):
    task = make({"train.conll": conll(ROWS), "new.csv": "sentence_id,tokens\n1,中文\n2,文\n"})
    task.read("train")
    inputs = task.read_inputs(str(tmp_path / "new.csv"))
    assert [json.loads(inputs.load(index, False).written) for index in range(2)] == ["中文", "文"]


def marked(*parts):
    """A text and its spans. A part is plain text, or an entity's text and type."""
    text, spans = "", []
    for part in parts:
        if isinstance(part, tuple):
            spans.append((len(text), len(text) + len(part[0]), part[1]))
        text += part if isinstance(part, str) else part[0]
    return text, spans


TEXTS = [
    marked("nothing here"),
    marked("  ", ("w0 w1", "Firm Name"), " left ", ("w2", "town"), "."),
    marked(("w2", "town"), " ", ("w3", "town"), ("w4", "town"), "s, of ", ("U.S.", "town")),
    marked("😀😀 w5\r\n\r\n", ("w2", "town"), " and more"),
    marked("私は", ("東京", "town"), "の", ("トヨタ", "Firm Name"), "です"),
]


def objects(text, spans, names=("start", "end", "label")):
    return [dict(zip(names, span, strict=True)) for span in spans]


def label_studio(text, spans):
    def units(end):
        return len(text[:end].encode("utf-16-le")) // 2

    return [{"start": units(a), "end": units(b), "text": text[a:b], "labels": [kind]} for a, b, kind in spans]


def lines(cell):
    rows = ({"text": text} | ({"label": cell(text, spans)} if spans else {}) for text, spans in TEXTS)
    return "".join(json.dumps(row) + "\n" for row in rows)


def tasks():
    results = ([{"type": "labels", "value": value} for value in label_studio(*row)] for row in TEXTS)
    rows = [{"text": {"text": t}, "label": [{"result": r}]} for (t, _), r in zip(TEXTS, results, strict=True)]
    return json.dumps([*rows, {"text": {"text": "w2"}, "label": []}])


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"text": t, "label": objects(t, s)} for t, s in TEXTS]), file
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("doccano.jsonl", lines(lambda _, spans: spans[::-1] + spans[:1])),
        ("relations.jsonl", lines(lambda *row: objects(*row, ("start_offset", "end_offset", "label")))),
        ("spacy.jsonl", lines(lambda _, spans: {"entities": spans})),
        ("prodigy.jsonl", lines(objects) + '{"text": "w2", "label": [[0, 1, "x"]], "answer": "reject"}\n'),
        ("studio-min.jsonl", lines(label_studio)),
        ("studio.json", tasks()),
        ("hub.parquet", parquet()),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_character_spans(make, name, text):
    task = make({name: text}, **SPANS)
    samples = task.read("train")
    assert entities(task, samples) == [spans for _, spans in TEXTS]
    assert any(note.startswith(f"1 rows of {name} have a span that begins or ends inside") for note in samples.notes())
    for index in (0, 1, 3, 4):  # `predict` cuts these texts as training does.
        ours, theirs = samples.collate([samples.load(index, False)]), task.batch_of([TEXTS[index][0]])
        assert ours[0]["input_ids"].equal(theirs[0]["input_ids"]) and ours[1].positions.equal(theirs[1].positions)


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_spans_as_text_in_a_cell(make, write):
    task = make({"a.csv": delimited([("text", "label"), *((text, write(spans)) for text, spans in TEXTS)])}, **SPANS)
    assert entities(task, task.read("train")) == [spans for _, spans in TEXTS]


@pytest.mark.parametrize("text", ["w1\r\nw2 w3.", "we\u0301 w2 w3."])
def test_spans_that_count_two_characters_as_one(make, text):
    task = make({"a.jsonl": jsonl({"text": [text], "label": [[[6, 8, "a"]]]})}, **SPANS)
    assert entities(task, task.read("train")) == [[(7, 9, "a")]]


def test_spans_in_the_first_column_of_a_tsv_file_with_an_empty_row(make):
    task = make({"a.tsv": 'label\ttext\n[[0,2,"a"]]\tw1 w2\n\n[[3,5,"a"]]\tw1 w2\n'}, **SPANS)
    assert entities(task, task.read("train")) == [[(0, 2, "a")], [(3, 5, "a")]]


def test_spaces_at_the_ends_of_a_span_are_no_part_of_it(make):
    task = make({"a.jsonl": jsonl({"text": ["w1 w2 w3 w4"], "label": [[[2, 6, "a"], [5, 9, "a"]]]})}, **SPANS)
    assert entities(task, task.read("train")) == [[(3, 5, "a"), (6, 8, "a")]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 5, "a"], [3, 8, "b"]], r"line 2: the spans \[0, 5, 'a'\] and \[3, 8, 'b'\] overlap"),
        ([[6, 9, "a"]], "line 2: .* not within 8 characters"),
        ([[-2, 8, "a"]], "line 2: .* not within 8 characters"),
        ([[2, 3, "a"]], "line 2: .* is empty"),
        ([[0, 2]], "line 2: .* is no span"),
        ([{"start": 0, "end": 2, "labels": ["a", "b"]}], "line 2: .* is no span with one type"),
        ([{"start": 0, "end": 2, "label": "a", "text": "w2"}], "line 2: .* covers 'w1', not 'w2'"),
        ([[3, 4, "a"]], "ends one character before its word does"),
        ([[0, 1, "a"], [1, 2, "b"]], "most spans cut a word, and all could be positions of words"),
    ],
)
def test_bad_spans_are_refused(make, spans, message):
    with pytest.raises(UserError, match=message):
        make({"a.jsonl": jsonl({"text": ["w1 w2 w3"] * 2, "label": [[[0, 1, "a"]], spans]})}, **SPANS).read("train")


@pytest.mark.slow
def test_the_score_on_spans_is_a_plain_count_of_the_predictions(bert, tmp_path):
    rows = [
        marked(f" w{7 + n % 5}, ", (f"w0 w{1 + n % 2}", "firm"), f"; の{'は' * (n % 3)}", (f"w{n % 9}", "town"), ".")
        for n in range(40)
    ]
    for name, part in [("train", rows[:30]), ("val", rows[30:])]:
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": t, "label": s}) + "\n" for t, s in part))
    keys = [f"data.root={tmp_path}", "data.text_column=text", "data.label_column=label", "data.global_batch_size=10"]
    keys += ["task=token_classification", f"model.name={bert}", "optimizer.lr=0.01", "trainer.max_epochs=4"]
    run = train(tmp_path / "run", *keys).ok()
    found = samestep.load(run.path / "checkpoints/last.ckpt").predict([text for text, _ in rows[30:]])
    said = {
        (at, span["start"], span["end"], span["label"]) for at, row in enumerate(found) for span in row["prediction"]
    }
    true = {(at, *span) for at, (_, spans) in enumerate(rows[30:]) for span in spans}
    assert said & true and run.result["val/entity_f1"] == pytest.approx(2 * len(said & true) / (len(said) + len(true)))


@pytest.mark.slow
def test_groups_and_predictions_are_of_sentences(bert, tmp_path):
    rows = [[n, f"w{n}" if at else "w0", "O" if at else "B-town", n // 3] for n in range(12) for at in range(3)]
    table, output = tmp_path / "ner.csv", tmp_path / "out.jsonl"
    table.write_text(delimited([["Satz", "Word", "Tag", "Doc"], *rows]))
    keys = [f"data.root={table}", "data.text_column=Word", "data.label_column=Tag", "data.sentence_column=Satz"]
    keys += ["data.group_column=Doc", "data.folds=4", "data.fold=1", "trainer.max_steps=1"]
    run = train(tmp_path / "run", "task=token_classification", f"model.name={bert}", *keys).ok()
    assert "9 train, 3 val" in run.output
    forked("predict", f"ckpt_path={run.path}", f"input={table}", f"output={output}", "predict.columns=[Satz]").ok()
    assert [json.loads(line)["Satz"] for line in output.read_text().splitlines()] == [str(n) for n in range(12)]


@pytest.mark.parametrize("layout", ["lists", "words", "spans"])
def test_rows_of_a_split_that_is_turned_off_are_left_out(make, layout):
    rows, keys = [], {"lists": {}, "words": NAMED, "spans": SPANS}[layout]
    for number, split in enumerate(["test", "train", "test", "train"]):
        words, about = [f"w{number}", "w9"], {"split": split, "author": f"a{number}"}
        if layout == "words":
            rows += [{"sentence_id": number, "Word": w, "Tag": t} | about for w, t in zip(words, "BO", strict=True)]
        else:
            lists, spans = {"tokens": words, "ner_tags": [*"BO"]}, {"text": " ".join(words), "label": [[0, 2, "X"]]}
            rows.append((lists if layout == "lists" else spans) | about)
    task = make({"all.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}, test_files=[], **keys)
    samples, data = task.read("train"), task.config.data
    assert [samples.preview(index)["text"] for index in range(len(samples))] == ["w1 w9", "w3 w9"]
    assert read_groups(samples, data, "author").names == ["a1", "a3"]
    assert list(CarriedColumns(samples, data, ["author"], None).rows()) == [["a1"], ["a3"]]


@pytest.mark.parametrize("indent", [None, 2])
def test_the_error_for_wrapped_annotations_says_how_to_go_on(make, indent):
    rows = [["w1 w2", {"entities": [[3, 5, "town"]]}]]
    with pytest.raises(UserError, match='within "annotations"') as refusal:
        make({"train.json": json.dumps({"classes": ["town"], "annotations": rows}, indent=indent)}).read("train")
    assert str(refusal.value).endswith("data.header=false data.text_column=0 data.label_column=1")
    with pytest.raises(UserError, match=r"but a list.*data.header=false"):
        make({"train.json": json.dumps(rows)}).read("train")
    task = make({"train.json": json.dumps(rows)}, header=False, text_column=0, label_column=1)
    assert entities(task, task.read("train")) == [[(3, 5, "town")]]


def test_a_korean_particle_after_each_span_is_no_slip(make):
    rows = [{"text": f"w1 서울{particle}", "label": [[3, 5, "town"]]} for particle in "에은"]
    task = make({"train.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}, **SPANS)
    assert entities(task, task.read("train")) == [[(3, 5, "town")]] * 2


def test_a_table_whose_rows_all_belong_to_a_split_that_is_turned_off_is_refused(make):
    row = {"tokens": ["w0"], "ner_tags": ["B-firm"], "split": "test"}
    with pytest.raises(NoLabels):
        make({"all.jsonl": json.dumps(row)}, test_files=[]).read("train")
