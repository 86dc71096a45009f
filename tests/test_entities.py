"""Token classification, against seqeval, transformers and files as people save them."""

import gzip
import json
import re

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import seqeval.metrics as seqeval
import tokenizers
import torch
import transformers
from conftest import WORDS
from launching import forked, train
from seqeval.metrics.sequence_labeling import get_entities, precision_recall_fscore_support
from tagged_words import TYPES, conll, entity_job, random_sentences

import samestep
from samestep.batching.loader import MicroBatch, Step
from samestep.config.compose import compose
from samestep.config.saved import saved_config
from samestep.data.account import NoLabels
from samestep.data.text.sentences import Words
from samestep.engine.settings import FirstWeights
from samestep.engine.step import Outcome
from samestep.errors import UserError
from samestep.metrics.entities import EntityScores
from samestep.models.text import FIRST_TOKEN_HEADS, logits_at
from samestep.run.assembling import assemble
from samestep.run.tasks import build_task
from samestep.scores.evaluation import Evaluation
from samestep.scores.metric_states import HeldMetrics
from samestep.tools.export import export

ROWS = [
    (["#", "w0", "w1", "\u200b", "é"], ["O", "B-person", "I-person", "B-place", "O"]),
    (["#w2", '"', "w3-w4", "it's", "\xa0"], ["B-place", "O", "O", "O", "O"]),
]
TAGS = ["O", "B-person", "I-person", "B-place", "I-place"]
HUB = {"tokens": [words for words, _ in ROWS], "ner_tags": [tags for _, tags in ROWS]}
UD = {"text_column": "1", "label_column": "3"}
NUMBERED = HUB | {"ner_tags": [[TAGS[::-1].index(tag) for tag in tags] for _, tags in ROWS]}


def jsonl(columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def task_for(bert):
    """Makes a task whose `data.root` holds these files."""
    config = compose(["task=token_classification", f"model.name={bert}"])

    def make(root, files, **data):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return build_task(config.replace({f"data.{key}": value for key, value in (data | {"root": str(root)}).items()}))

    return make


def contents(task, samples):
    loaded = (samples.load(index, False) for index in range(len(samples)))
    return [(json.loads(each.written), [task.card["labels"][tag] for tag in each.tags]) for each in loaded]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("prefixes", "types"), [("BI", TYPES), ("BIES", TYPES), ("I", TYPES), ("BI", ["gene"])])
def test_scores_equal_seqevals_for_any_sequence_of_tags(prefixes, types):
    """Random tags hold all that IOB1, IOB2 and BIOES allow, and all that they forbid."""
    rng, tags = np.random.default_rng(0), ["O", *(f"{prefix}-{kind}" for kind in types for prefix in prefixes)]
    metrics, held = {"entities": EntityScores(tags)}, HeldMetrics(torch.nn.Module())
    evaluation = Evaluation(metrics, lambda _: None, held, samples=240, seed=0, device=torch.device("cpu"))
    true, said = [], []
    for _ in range(20):
        sentences = np.sort(rng.integers(0, 12, 90))
        ours, theirs = rng.integers(0, len(tags), (2, 90))
        ours, theirs = np.where(rng.random(90) < 0.7, theirs, ours), np.where(rng.random(90) < 0.05, -100, theirs)
        words = Words(None, torch.from_numpy(theirs), torch.from_numpy(sentences), [])
        micro = MicroBatch(0, torch.arange(12), Outcome(0, 1, torch.from_numpy(ours), words))
        evaluation.run(Step([micro], 12), lambda micro: micro.batch)
        for found, indices in [(true, theirs), (said, ours)]:
            found += [[tags[tag] for tag in indices[(sentences == number) & (theirs >= 0)]] for number in range(12)]
    scores = evaluation.compute()
    for name in ("f1", "precision", "recall"):
        assert scores[f"entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(true, said), abs=1e-12)
    assert scores["accuracy"] == seqeval.accuracy_score(true, said) and scores["label_names"] == sorted(types)
    by_type = precision_recall_fscore_support(true, said)
    for name, expected in zip(("precision", "recall", "f1", "support"), by_type, strict=True):
        assert scores[f"label_{name}"] == pytest.approx(expected.tolist(), abs=1e-12)


@pytest.mark.parametrize(
    ("name", "text", "data"),
    [
        ("train.conll", conll(ROWS, gap="\t\n"), {}),
        ("wnut17train.conll", conll(ROWS).rstrip("\n"), {}),
        ("eng.train", "-DOCSTART- -X- -X- O\n\n" + conll(ROWS, "{} NN I-NP {}\n", " \n\n"), {}),
        ("train.txt", "\ufeff" + conll(ROWS, "{}  {} \r\n", "\r\n"), {}),
        ("train.iob", conll(ROWS).encode("utf-16"), {}),
        ("train.bio.gz", gzip.compress(conll(ROWS).encode(), mtime=0), {}),
        ("train.tsv", conll(ROWS), {}),
        ("train.tsv", "tag\tword\n" + conll(ROWS, "{1}\t{0}\n"), {"text_column": "word", "label_column": "tag"}),
        ("train/a.conll", "# id 1f\tdomain=en\n# text = # w0\n" + conll(ROWS, "{} _ _ {}\n"), {}),
        ("mine.txt", conll(ROWS, "{1} x {0}\n"), {"text_column": "2", "label_column": "0"}),
        ("train.jsonl", jsonl(HUB), {}),
        (
            "en_ud-train.conllu",
            "# newdoc\n1-2\tx" + "\t_" * 8 + "\n" + conll(ROWS, "1\t{}\t_\t{}" + "\t_" * 6 + "\n"),
            UD,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_people_save_them(task_for, tmp_path, name, text, data):
    task = task_for(tmp_path, {name: text, "README.md": "Ours."}, **data)
    assert contents(task, task.read("train")) == ROWS and task.card["labels"] == TAGS
    assert task.read("val") is None


def test_splits_are_found_under_their_usual_names(task_for, tmp_path):
    for number, names in enumerate(
        [
            ("eng.train", "eng.testa", "eng.testb"),
            ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"),
            ("ner.train", "ner.dev", "ner.test"),
            ("train.tsv", "devel.tsv", "test.tsv"),
            ("train.txt", "valid.txt", "test.txt"),
        ]
    ):
        task = task_for(tmp_path / str(number), {name: conll(ROWS * size) for size, name in enumerate(names, 1)})
        assert [len(task.read(split)) for split in ("train", "val", "test")] == [2, 4, 6]


def test_what_datasets_writes(task_for, tmp_path):
    named = datasets.Dataset.from_dict(HUB)
    numbered = datasets.Dataset.from_dict(NUMBERED)
    numbered = numbered.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=TAGS[::-1])))
    numbered.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    datasets.DatasetDict(train=numbered, validation=numbered).save_to_disk(tmp_path / "saved")
    named.to_csv(tmp_path / "csv/train.csv")
    named.to_csv(tmp_path / "tsv/train.tsv", sep="\t")
    older = numbered.data.table.schema.metadata[b"huggingface"].replace(b'"List"', b'"Sequence"')
    (tmp_path / "older").mkdir()
    table = numbered.data.table.replace_schema_metadata({"huggingface": older})
    pyarrow.parquet.write_table(table, tmp_path / "older/train.parquet")
    beside = {"older": {"dev.jsonl": jsonl(NUMBERED)}, "listed": {"train.jsonl": jsonl(NUMBERED)}}
    beside["listed"]["labels.txt"] = "\n".join(TAGS[::-1])
    beside["numbered"] = {
        "train.conll": conll(zip(*NUMBERED.values(), strict=True)),
        "labels.txt": "\n".join(TAGS[::-1]),
    }
    for folder in ("hub", "saved", "older", "listed", "numbered", "csv", "tsv"):
        task = task_for(tmp_path / folder, beside.get(folder, {}))
        for split in ["train", "val"] if folder in ("saved", "older") else ["train"]:
            assert contents(task, task.read(split)) == ROWS, folder
        assert task.card["labels"] == (TAGS if "sv" in folder else TAGS[::-1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.conll": conll(ROWS) + "w1\n"}, "train.conll, line 13: 'w1' has 1 of the file's 2 columns"),
        ({"train.conll": conll(ROWS) + "w1\tplace\n"}, "train.conll, line 13: 'place' is no tag"),
        ({"train.conll": conll(ROWS) + "w1\t1\n"}, "train.conll, line 13: '1' is no tag"),
        ({"train.conll": conll(ROWS), "dev.conll": "w1 O\nw2 B-plase\n"}, "dev.conll, line 2: .* 'B-plase'.*B-place"),
        ({"train.conll": conll(ROWS, "{1} {0}\n")}, "it holds tags. .* data.text_column=1"),
        ({"train.conll": "w1 O\nw2 B_place\nw3 X_place\n"}, "line 3: 'X_place' is no tag"),
        ({"train.conll": "w1 O\nw2 O\n"}, "line 1: this tag and all others are 'O'"),
        ({"train.conll": "\n"}, "train.conll has no"),
        ({"a.train.conll": "", "b.train.conll": ""}, "could each be the train split. Choose with data.train_files"),
        ({"train.jsonl": jsonl(HUB) + '{"tokens": ["a", "b"], "ner_tags": ["O"]}'}, "line 3: 2 words have 1 tags"),
        ({"train.jsonl": jsonl(HUB) + '{"tokens": [null], "ner_tags": ["O"]}'}, "line 3: None stands where a word"),
        ({"train.jsonl": jsonl(NUMBERED), "labels.txt": "0 O\n1 B-a\n"}, "labels.txt has the line '0 O'"),
        ({"train.jsonl": jsonl(NUMBERED)}, "line 1: the tags are numbers, and nothing names them. Put a labels.txt"),
        ({"train.jsonl": jsonl(NUMBERED), "labels.txt": "O\nB-a\nI-a\nB-b\n"}, "line 1: the tag is 4, but only 0 to 3"),
    ],
)
def test_bad_labels_are_refused_with_their_place(task_for, tmp_path, files, message):
    task = task_for(tmp_path, files)
    with pytest.raises(UserError, match=message):
        task.read("train"), task.read("val")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("test.conll", conll(ROWS, "{0}\n").replace("\xa0", "-"), [ROWS[0][0], [*ROWS[1][0][:-1], "-"]]),
        ("test.txt", "w1\nw2\n\nw3\n", [["w1", "w2"], ["w3"]]),
        ("test.jsonl", jsonl({"tokens": HUB["tokens"]}), HUB["tokens"]),
        ("test.jsonl", jsonl(HUB | {"ner_tags": [[-1] * 5] * 2}), HUB["tokens"]),
        ("new.txt", conll(ROWS), HUB["tokens"]),
        ("new.txt", "I saw w1.\r\n\r\nSo did I\r\n", ["I saw w1.", "", "So did I"]),
        ("new.txt", "Today I saw B-movies\n", ["Today I saw B-movies"]),
        ("new.txt", f"{'中文' * 9}\n\n{'文' * 20}\n", ["中文" * 9, "", "文" * 20]),
        ("test.conll", conll(ROWS, "{0} _ _\n"), HUB["tokens"]),
        ("new.csv", 'id,text\n1,"[1] w1,  w2"\n2,\n', ["[1] w1,  w2", ""]),
        ("new.tsv", "text\nw1 w2\nw3\n", ["w1 w2", "w3"]),
    ],
)
def test_inputs_without_tags(task_for, tmp_path, name, text, expected):
    task = task_for(tmp_path, {"train.conll": conll(ROWS), name: text})
    task.read("train")
    inputs = task.read_inputs(str(tmp_path / name))
    assert [json.loads(inputs.load(index, False).written) for index in range(len(inputs))] == expected
    if name.startswith("test"):
        with pytest.raises(NoLabels):
            task.read("test")


@pytest.mark.parametrize("max_length", [3, 4, 7, 16, 64])
def test_each_word_is_read_once_at_its_first_token(task_for, tmp_path, max_length):
    rows = [*ROWS, *random_sentences(10, 0), (["-".join(WORDS), "w7"], ["B-place", "I-place"])]
    task = task_for(tmp_path, {"train.conll": conll(rows)}, max_length=max_length)
    samples, tokenizer = task.read("train"), task.source.tokenizer
    inputs, words = samples.collate([samples.load(index, True) for index in range(len(rows))])
    firsts = [(tokenizer.tokenize(word) or ["[UNK]"])[0] for sentence, _ in rows for word in sentence]
    assert tokenizer.convert_ids_to_tokens(inputs["input_ids"].flatten()[words.positions]) == firsts
    assert words.positions.diff().min() > 0 and inputs["input_ids"].shape[1] == max_length
    assert inputs["attention_mask"].sum() == samples.lengths.sum()
    for window in tokenizer.batch_decode(inputs["input_ids"]):
        assert re.fullmatch(r"\[CLS\] (\S+ )+\[SEP\]( \[PAD\])*", window)
    for (sentence, tags), found in zip(rows, task.answers((inputs, words))["target"], strict=True):
        expected = [(kind, " ".join(sentence[first : last + 1])) for kind, first, last in get_entities(tags)]
        assert [(span["label"], " ".join(sentence)[span["start"] : span["end"]]) for span in found] == expected


def test_the_loss_is_that_of_transformers_over_the_labelled_words(task_for, tmp_path):
    rows = [row for row in random_sentences(10, 1) if len(row[0]) < 30]
    rows[1][1][0] = -100
    task = task_for(tmp_path, {"train.jsonl": jsonl(dict(zip(HUB, zip(*rows, strict=True), strict=True)))})
    samples = task.read("train")
    assemble(task, torch.device("cpu"), FirstWeights(pretrained=True)).eval()
    outcome = task.measure(samples.collate([samples.load(index, False) for index in range(len(rows))]))
    inputs = task.source.tokenizer([w for w, _ in rows], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for number, (_, tags) in enumerate(rows):
        for word, tag in enumerate(tags):
            labels[number, inputs.word_to_tokens(number, word).start] = task.model.config.label2id.get(tag, -100)
    assert outcome.weight == sum(len(tags) for _, tags in rows) - 1
    assert (outcome.loss / outcome.weight).item() == pytest.approx(task.model(**inputs, labels=labels).loss.item())


@pytest.fixture(scope="module")
def job(bert, tmp_path_factory):
    return entity_job(bert, tmp_path_factory.mktemp("entities"))


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    """It learns some entities, and not all."""
    settings = ["model.lora=true", "optimizer.lr=0.01", "trainer.max_epochs=8", "trainer.check_val_every_n_epoch=8"]
    return train(tmp_path_factory.mktemp("run"), *job, *settings).ok()


def test_scores_equal_seqevals_of_the_predictions_on_any_rank_count(run, job, tmp_path):
    root, output = next(setting for setting in job if setting.startswith("data.root="))[10:], tmp_path / "spans.jsonl"
    forked("predict", f"ckpt_path={run.path}", f"input={root}/dev.conll", f"output={output}", ranks=2).ok()
    rows, said = random_sentences(11, 11), []
    for (words, _), line in zip(rows, output.read_text().splitlines(), strict=True):
        said.append(tags := ["O"] * len(words))
        for span in json.loads(line)["prediction"]:
            first, count = " ".join(words)[: span["start"]].count(" "), len(span["text"].split())
            tags[first : first + count] = [f"B-{span['label']}", *[f"I-{span['label']}"] * (count - 1)]
    true = [tags for _, tags in rows]
    assert 0.1 < seqeval.f1_score(true, said) < 1
    settings = [f"ckpt_path={run.path}", "data.eval_batch_size=4"]  # The fourth rank gets no sentence.
    others = [forked("eval", *settings, path=tmp_path / str(ranks), ranks=ranks).ok() for ranks in (2, 4)]
    for scored in (run, *others):
        for name in ("f1", "precision", "recall"):
            assert scored.result[f"val/entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(true, said))
    details = json.loads((run.path / "details.json").read_text())
    assert details["val/label_names"] == sorted(TYPES) and "creative-work" in (run.path / "report.html").read_text()
    assert "overlapping windows" in run.output


def test_the_export_gives_the_same_spans_in_transformers_and_as_a_baseline(run, job, tmp_path):
    export(saved_config(run.path).replace({"output": str(tmp_path / "model")}))
    export(saved_config(run.path).replace({"output": str(tmp_path / "adapter"), "export.merge": False}))
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["task_type"] == "TOKEN_CLS"
    texts = ["  ".join(words[:4]).upper() + "!" for words, _ in random_sentences(12, 2)]
    texts += ["😀 é w0 w1, w2\nw3 中文", ""]
    predictor = samestep.load(run.path)
    ours = predictor.predict(texts)
    pipeline = transformers.pipeline("token-classification", str(tmp_path / "model"), aggregation_strategy="first")
    for text, row, theirs in zip(texts, ours, [*pipeline(texts[:-1]), []], strict=True):
        spans = [(span["label"], span["start"], span["end"]) for span in row["prediction"]]
        assert spans == [(span["entity_group"], span["start"], span["end"]) for span in theirs]
        assert [span["text"] for span in row["prediction"]] == [text[start:end] for _, start, end in spans]
        assert row["confidence"] == pytest.approx([span["score"] for span in theirs], abs=1e-4)
    with pytest.raises(UserError, match="None is neither a text nor a list of words"):
        predictor.predict([None])
    assert sum(len(row["prediction"]) for row in ours) > 8
    settings = [setting for setting in job if setting.startswith(("task", "data"))]
    baseline = forked("eval", *settings, f"model.name={tmp_path / 'model'}", path=tmp_path / "baseline").ok()
    assert baseline.result["val/entity_f1"] == run.result["val/entity_f1"]


@pytest.mark.parametrize("kind", [*FIRST_TOKEN_HEADS, "albert"])
def test_skipping_the_other_tokens_in_the_last_layer_changes_no_logit_or_gradient(kind):
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8)
    model = transformers.AutoModelForTokenClassification.from_config(config).double().eval()
    inputs, positions = {"input_ids": torch.arange(3, 9).view(2, 3)}, torch.tensor([1, 3, 5])
    found, expected = logits_at(model, inputs, positions), model(**inputs).logits.flatten(0, 1)[positions]
    gradients = [torch.autograd.grad(each.square().sum(), [*model.parameters()]) for each in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))


def test_a_tokenizer_like_robertas_gets_its_prefix_space(tmp_path):
    learner = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    learner.train_from_iterator([" ".join(WORDS)] * 2, show_progress=False, special_tokens=special)
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = transformers.RobertaTokenizer(vocab=learnt["vocab"], merges=list(map(tuple, learnt["merges"])))
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.RobertaConfig(vocab_size=len(tokenizer), **sizes).save_pretrained(tmp_path)
    config = compose(["task=token_classification", f"model.name={tmp_path}", "model.pretrained=false"])
    task = build_task(config)
    task.card["labels"] = TAGS
    assemble(task, torch.device("cpu")).eval().export(tmp_path / "model")
    expected = tokenizer(" w1 w2 w3")["input_ids"]
    assert expected != tokenizer("w1 w2 w3")["input_ids"]
    assert task.batch_of(["w1 w2 w3", ["w1", "w2", "w3"]])[0]["input_ids"].tolist() == [expected] * 2
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("w1 w2 w3")["input_ids"] == expected


def test_preview_shows_the_windows_and_the_tags(job, bert):
    shown = forked("preview", *job, "split=val", "preview.rows=11").ok().output
    assert re.search(r"sample 1: 6\d words in \d windows\n    \[CLS\] ", shown)
    tags = [tag for _, tags in random_sentences(11, 11) for tag in tags if tag != "O"]
    assert re.findall(r"w\d+⟦(.*?)⟧", shown) == tags
    embedded = forked("preview", "task=token_classification", f"model.name={bert}").ok().output
    assert re.search(r"entities function \d+, class \d+", embedded)
    assert all("unknown to the tokenizer" in line for line in re.findall("warning.*", embedded))
