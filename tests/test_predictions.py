"""The predictions file against plain transformers, timm and torchvision, and as pyarrow, json and csv read it."""

import csv
import datetime
import json
import tracemalloc
from functools import partial

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import random_rows, write_images, write_table
from launching import forked, train
from odd_tasks import FromDataset
from torch import nn

import samestep
from samestep.config.schema import Config
from samestep.data.account import Account
from samestep.data.columns import CarriedColumns, check_columns
from samestep.data.samples import Samples, Subset
from samestep.engine.predicting import check_predict_keys, predicted_columns
from samestep.engine.settings import FirstWeights
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.report import predictions
from samestep.report.predictions import Rows, write_rows
from samestep.run.assembling import assemble
from samestep.run.predictions import Spool, carried_names
from samestep.tasks.text_classification import TextClassification

NAN = float("nan")


def read(path, **options):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("utf-8").splitlines()]
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **options))


def column(rows, name):
    return [row[name] for row in rows]


def weights(run, prefix="model."):
    state = run.checkpoint("best")["state_dict"]
    return {name.removeprefix(prefix).replace("/", "."): state[name] for name in state if name.startswith(prefix)}


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *text, "trainer.max_epochs=1", "predict.top_k=2").ok()


def test_texts_on_one_and_three_ranks_and_in_python(run, bert, tmp_path):
    texts = [words for words, _ in random_rows(11, 7)]
    rows = [(f"{number:03}", words, f"=Zoë\n{number}") for number, words in enumerate(texts)]
    header = ("id", "text", "author")
    write_table(tmp_path / "in/part-2.csv", [header, *rows[:3], (), ("", "", ""), *rows[3:5]], ["author"])  # a title
    write_table(tmp_path / "in/part-10.csv", [row[::-1] for row in [*rows[5:8], header, *rows[8:]]], header[::-1])
    job = [f"ckpt_path={run.path}", f"input={tmp_path / 'in'}", "data.eval_batch_size=2", "predict.embeddings=true"]
    job += ["predict.columns=[author,id]", "trainer.threads=1"]
    assert "ignores" not in forked("predict", *job, f"output={tmp_path / 'out/1.jsonl'}").ok().output
    forked("predict", *job, f"output={tmp_path / 'out/3.parquet'}", ranks=3).ok()
    written = read(tmp_path / "out/1.jsonl")
    assert written == read(tmp_path / "out/3.parquet") and len(list((tmp_path / "out").iterdir())) == 2
    assert pq.read_schema(tmp_path / "out/3.parquet").field("embedding").type.value_type == pa.float32()
    assert [(row["id"], row["author"]) for row in written] == [row[::2] for row in rows]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=6).eval()
    model.load_state_dict(weights(run))
    inputs = transformers.AutoTokenizer.from_pretrained(bert)(texts, padding=True, return_tensors="pt")
    expected = model.bert(**inputs).pooler_output.detach()
    predictor = samestep.load(run.path)
    in_python = predictor.predict(texts, embeddings=True)
    made = ["prediction", "confidence", "prediction_2", "confidence_2", "embedding"]  # The run's top_k is its default.
    made.append("input_truncated")
    assert (list(written[0]), list(in_python[0])) == (["id", "author", *made], made)
    for found in (written, in_python):
        torch.testing.assert_close(torch.tensor(column(found, "embedding")), expected, atol=1e-6, rtol=0)
    assert list(predictor.predict(texts[:1], top_k=1)[0]) == [*made[:2], "input_truncated"]
    with pytest.raises(UserError, match="top_k=0 is not allowed"):
        predictor.predict(texts, top_k=0)


def test_a_clash_is_refused_and_an_earlier_file_stays(run, tmp_path):
    table, output = write_table(tmp_path / "in.csv", [("w1", 0.5)], ("text", "confidence")), tmp_path / "out.xlsx"
    output.write_text("earlier")
    job = [f"ckpt_path={run.path}", f"input={table}", f"output={output}", "predict.columns=confidence"]
    failed = forked("predict", *job, "overwrite=true")
    assert failed.code and "names 'confidence', and the predictions have" in failed.last_line
    assert "out.xlsx will be CSV" in failed.output and output.read_text() == "earlier"


def test_a_table_of_images_with_an_unreadable_one_and_averaged_weights(image, tmp_path):
    job = ["trainer.max_epochs=1", "model.ema_decay=0.9", "optimizer.lr=0.05"]
    run = train(tmp_path / "run", *image, *job).ok()
    paths = sorted(write_images(tmp_path / "new", 5, 3).glob("*/*"), reverse=True)
    paths[1].write_text("no image")
    rows = [(f"-{number}.5", path.relative_to(tmp_path)) for number, path in enumerate(paths)]
    table = write_table(tmp_path / "new.csv", rows[1:], rows[0])
    job = [f"ckpt_path={run.path}", f"input={table}", "data.header=false", "data.image_column=1", "predict.columns=[0]"]
    job += ["data.skip_bad_images=true", "data.eval_batch_size=2", "predict.embeddings=true"]
    forked("predict", *job, f"output={tmp_path / 'out.tsv'}", ranks=2).ok()
    written = read(tmp_path / "out.tsv", delimiter="\t")
    assert column(written, "0") == [row[0] for row in rows]
    assert list(written.pop(1).values()) == ["1", "-1.5", "", "", ""]

    model = timm.create_model("test_resnet", num_classes=3).eval()
    model.load_state_dict(weights(run) | weights(run, "average."))
    task = samestep.load(run.path).task
    pixels, how = task.batch_of([paths[0], *paths[2:]])[0] / 255, task.preprocessing
    inputs = ((pixels - torch.tensor(how.mean)) / torch.tensor(how.std)).permute(0, 3, 1, 2)
    expected = model.forward_head(model.forward_features(inputs), pre_logits=True).detach()
    found = torch.tensor([json.loads(cell) for cell in column(written, "embedding")])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


class Embedding(Task):
    predict_keys = ("embeddings",)

    def __init__(self, model, **settings):
        super().__init__(Config({"predict": {"embeddings": True}} | settings))
        self.model = model.eval()

    def predict(self, batch):
        return {"prediction": self.model(batch).flatten(1).argmax(1).tolist()}

    @torch.no_grad()
    def embed(self, batch):
        return torch.tensor(np.array(predicted_columns(self, batch, len(batch))["embedding"]))


def test_the_head_is_found_behind_other_linear_layers_lora_and_a_compiled_graph():
    pixels, model = torch.randn(2, 3, 32, 32), torchvision.models.mobilenet_v3_small().eval()
    expected = model.classifier[:-1](model.avgpool(model.features(pixels)).flatten(1))
    assert torch.equal(Embedding(model).embed(pixels), expected)

    inputs, model = torch.randn(3, 4), nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    peft.LoraModel(model, peft.LoraConfig(target_modules=["0", "1"], init_lora_weights=False), "default")
    task = Embedding(model, strategy={"compile": "eager"})
    model.compile(backend="eager")
    with torch.no_grad():
        task.predict(inputs)  # as a validation would, before the embeddings are asked for
    assert torch.equal(task.embed(inputs), model[0](inputs))
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_a_decoders_embedding_is_the_state_of_its_last_token(gpt):
    config = Config({"model": {"name": str(gpt)}, "predict": {"embeddings": True}})
    task = assemble(
        TextClassification(config, {"labels": ["a", "b"]}), torch.device("cpu"), FirstWeights(pretrained=True)
    ).eval()
    texts = ["w1", "w2 w3 w4"]
    found = predicted_columns(task, task.batch_of(texts), 2)["embedding"]
    alone = [task.model.transformer(**task.batch_of([text])[0]).last_hidden_state[0, -1] for text in texts]
    torch.testing.assert_close(torch.tensor(np.array(found)), torch.stack(alone))


def test_a_model_without_such_a_head_is_refused_until_the_task_names_one():
    maps, task = torch.randn(2, 3, 4, 4), Embedding(nn.Sequential(nn.Linear(4, 4), nn.Conv2d(3, 2, 1)))
    with pytest.raises(UserError, match=r"does not end in one.*find_head"):
        task.embed(maps)
    task.find_head = lambda: task.model[1]
    with pytest.raises(UserError, match=r"gets \[2, 3, 4, 4\] for 2 samples.*pool"):
        task.embed(maps)
    task.pool = lambda features, batch: features.mean((2, 3), keepdim=True)
    assert torch.equal(task.embed(maps), task.model[0](maps).mean((2, 3)))


def test_a_key_that_the_task_does_not_list_is_refused(lm, tmp_path):
    refused = train(tmp_path, *lm, "predict.top_k=3")
    assert refused.code and "CausalLM does not take predict.top_k" in refused.last_line
    task = FromDataset(Config({}))
    with pytest.raises(UserError, match=r"predict.embeddings\. .* list it in the task's predict_keys"):
        check_predict_keys(task, {"embeddings": True})
    check_predict_keys(task, {"top_k": 5, "probabilities": False}, stored={"top_k": 5})


def test_a_task_reads_its_own_keys_under_predict(tmp_path):
    job = ["task._target_=sampling_task.Sampling", "checkpoint.monitor=val/loss", "trainer.max_steps=1"]
    run = train(tmp_path / "run", *job, "predict.top_k=50", "+predict.beams=4").ok()
    torch.save(torch.randn(1, 16), tmp_path / "in.pt")
    files = [f"input={tmp_path / 'in.pt'}", f"output={tmp_path / 'out.csv'}"]
    assert "warning" not in forked("predict", f"ckpt_path={run.path}", *files, "predict.top_k=7").ok().output
    assert (tmp_path / "out.csv").read_bytes() == b"id,a\r\n0,7 of 4\r\n"
    assert carried_names(Config({"predict": {"columns": "[é, 1,é]"}}).predict) == ["é", "1"]


class Listed(Samples):
    def __init__(self, size, *files):
        self.size, self.files = size, [str(file) for file in files]

    def __len__(self):
        return self.size

    def account(self):
        return Account(self.files)


def carry(samples, names, output):
    carried = CarriedColumns(samples, {}, names, None)
    notes = write_rows(output, Rows(names, carried.rows, names, carried.types()))
    return read(output), notes


def test_carried_cells_keep_their_types(tmp_path):
    given = [{"n": 7, "x": -1.5, "tags": [], "key": 1}, {"n": 2**60, "tags": ["é"], "key": "a"}]
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, given)))
    samples, names = Listed(2, tmp_path / "in.jsonl", tmp_path / "labels.txt"), list(given[0])
    assert carry(samples, names, tmp_path / "out.jsonl") == ([given[0], given[1] | {"x": None}], [])
    rows, (note,) = carry(samples, names, tmp_path / "out.parquet")
    assert rows == [given[0] | {"key": "1"}, given[1] | {"x": None}] and "values of key" in note
    assert carry(Subset(samples, np.array([1])), ["key"], tmp_path / "part.csv")[0] == [{"key": "a"}]

    table = pa.table({"n": pa.array([3], pa.int8()), "day": [datetime.date(2020, 1, 2)], "raw": [b"\xff"]})
    pq.write_table(table, tmp_path / "in.parquet")
    samples = Listed(1, tmp_path / "in.parquet")
    carry(samples, table.column_names, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").equals(table)
    assert carry(samples, ["day", "raw"], tmp_path / "out.jsonl")[0] == [{"day": "2020-01-02", "raw": "/w=="}]


def test_columns_that_cannot_be_carried_are_refused(folders, tmp_path):
    first = write_table(tmp_path / "part-1.csv", [("a", "b")], ("text", "author"))
    write_table(tmp_path / "part-2.csv", [("a", "b")])
    (tmp_path / "one.json").write_text('{"text": "a"}')
    attempts = {
        "part-2.csv lacks. It has: 'text', 'label'": partial(check_columns, f"{tmp_path}/part-*.csv", {}, ["author"]),
        "is not read as one": partial(check_columns, str(folders / "val"), {}, ["author"]),
        "the input is not read as one": partial(check_columns, None, {}, ["author"]),
        "'author', which no row of": partial(CarriedColumns, Listed(1, tmp_path / "one.json"), {}, ["author"], None),
        "one sample for each row": partial(CarriedColumns, Listed(2, first), {}, ["author"], None),
    }
    for words, attempt in attempts.items():
        with pytest.raises(UserError, match=words):
            attempt()


def test_lists_are_lists_in_each_format(tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "GROUP_BYTES", 1)  # Each row is a group, and the first ones show no type.
    span, names = {"label": "PER", "text": "Zoë\u2028", "start": 0}, ["spans", "scores", "value"]
    rows = [[[], [], 1], [None, None, None], [[span], [0.5, NAN], NAN]]
    for suffix in ("csv", "jsonl", "parquet"):
        write_rows(tmp_path / f"out.{suffix}", Rows(names, lambda: rows))
    assert [list(row.values()) for row in read(tmp_path / "out.jsonl")] == [*rows[:2], [[span], [0.5, None], None]]
    np.testing.assert_equal([list(row.values()) for row in read(tmp_path / "out.parquet")], rows)
    first, empty, last = (list(row.values()) for row in read(tmp_path / "out.csv"))
    assert (first, empty) == (["[]", "[]", "1"], [""] * 3)
    assert [json.loads(last[0]), *last[1:]] == [[span], "[0.5, null]", "nan"]


def test_text_stays_text_in_a_spreadsheet_and_untouched_elsewhere(tmp_path):
    formulas, hidden = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"], [" =1+1", "\uff1d1+1"]
    converted, plain = ["007", "+4930123", "12E5", "3-4", "SEPT2", "123456789012"], ["-1.5", -1e-9, "42", "猫", "a=b"]
    cells = [*formulas, *hidden, *converted, *plain]
    rows = Rows(["=mine", "prediction"], lambda: ([cell, cell] for cell in cells), ["=mine"])

    def guarded(risky):
        return [f"'{cell}" if cell in risky else str(cell) for cell in cells]

    count, note = write_rows(tmp_path / "out.csv", rows)
    assert "predict.excel=true" in note and f"has {len([*formulas, *formulas, *hidden, '=mine'])} cells" in count
    assert column(read(tmp_path / "out.csv"), "prediction") == guarded(formulas)
    assert column(read(tmp_path / "out.csv"), "'=mine") == guarded(formulas + hidden)
    (count,) = write_rows(tmp_path / "out.csv", rows, excel=True)
    assert f"has {2 * len(formulas + hidden + converted) + 1} cells" in count and "JSONL" in count
    for name in ("\ufeff'=mine", "prediction"):
        assert column(read(tmp_path / "out.csv"), name) == guarded(formulas + hidden + converted)
    write_rows(tmp_path / "out.jsonl", rows)
    assert column(read(tmp_path / "out.jsonl"), "=mine") == cells

    broken = Rows(["name"], lambda: [["a\udcff"], ["\ud83d"]])  # a byte of a file's name, and half an emoji
    for suffix in ("csv", "jsonl", "parquet"):
        write_rows(tmp_path / f"out.{suffix}", broken)
    assert (tmp_path / "out.csv").read_bytes() == b"name\r\na\xff\r\n" + "\ufffd\r\n".encode()
    assert column(read(tmp_path / "out.jsonl"), "name") == ["a\udcff", "\ud83d"]
    assert column(read(tmp_path / "out.parquet"), "name") == ["a\\udcff", "\\ud83d"]


def test_rows_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "GROUP_BYTES", 2**18)
    write_rows(tmp_path / "out.parquet", Rows(["imports"], lambda: [[np.zeros(1)]]))
    size, width = 1000, 4096  # 16 MB of embeddings
    spool = Spool(tmp_path / "out.parquet", size, False, [])
    tracemalloc.start()
    for batch in np.random.default_rng(0).permutation(size).reshape(-1, 10):
        outputs = {"id": batch.tolist(), "embedding": [np.full(width, index, np.float32) for index in batch]}
        spool.on_predict_batch_end(None, None, outputs, None)
    write_rows(tmp_path / "out.parquet", Rows(spool.names, lambda: map(spool.row, range(size))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    spool.close()
    assert peak < 2e6
    assert [vector[0].as_py() for vector in pq.read_table(tmp_path / "out.parquet")["embedding"]] == list(range(size))
