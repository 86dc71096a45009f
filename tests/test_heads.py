"""Each label gets the row that its name has in the first weights. The sources are made with their own libraries."""

import json
import logging
import random
import unicodedata

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from conftest import WORDS, random_rows, write_images, write_table
from launching import forked, train
from safetensors.torch import save_file

from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.config.saved import saved_config
from samestep.engine.head_names import find_outputs
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.run.assembling import assemble_new
from samestep.run.rerun.resume import Start
from samestep.run.tasks import build_task
from samestep.run.training.first_weights import assemble_to_train, prepare_first_weights
from samestep.tasks.text_classification import TextClassification
from samestep.tools.export import export

CPU = torch.device("cpu")
NAMES = ["wren", "Émeu", "owl", "KITE", "crow"]
TAGS = ["I-ORG", "O", "B-PER", "B-ORG", "I-PER"]
TOKENS = {"input_ids": torch.tensor([[2, 7, 9, 30, 3], [2, 11, 5, 6, 3]])}
STILL = ["trainer.max_steps=1", "optimizer.lr=0"]
KINDS = {  # the settings, the names, and transformers' class and problem_type
    "classes": (["task=text_classification"], NAMES, "ForSequenceClassification", None),
    "sets": (
        ["task=text_classification", "task.problem=multilabel"],
        NAMES,
        "ForSequenceClassification",
        "multi_label_classification",
    ),
    "tags": (["task=token_classification"], TAGS, "ForTokenClassification", None),
}


def publish(base, folder, names, head="ForSequenceClassification", problem=None):
    torch.manual_seed(1)
    kind = getattr(transformers, f"AutoModel{head}")
    model = kind.from_pretrained(base, id2label=dict(enumerate(names)), problem_type=problem).eval()
    for name, weight in model.named_parameters():
        if not name.startswith(model.base_model_prefix):
            weight.data.normal_()
    for part in (model, transformers.AutoTokenizer.from_pretrained(base)):
        part.save_pretrained(folder)
    return model


def configured(*settings):
    return check(compose(list(settings)))


def started(config, labels):
    """The model as a new run on those labels has it before its first step."""
    task = build_task(config)
    prepare_first_weights(task, Start.fresh())
    task.card["labels"] = list(labels)
    assemble_to_train(task, CPU, Start.fresh(), config.checkpoint.trainable_only)
    return task.model.eval()


def baseline(*settings):
    task = build_task(configured(*settings), baseline=True)
    list(task.prepare_baseline(True))
    assemble_new(task, CPU, keeps_head=True)
    return task.eval()


def write_checkpoint(path, model, names, config):
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    arithmetic = ("fixed_order", "micro_batches", "micro_batch_tokens", "threads", "deterministic_kernels")
    unknown = dict.fromkeys(("data", "seen", "divides_by_weight", *arithmetic))
    entry = Entry(config=config, card={"labels": names}, inputs={}, changes=[], **unknown)
    torch.save({"state_dict": state, "samestep": entry.stored()}, path)


def varied(names, rng):
    """Some of the names in another order and spelling, and new ones. For each, its output in the source or None."""
    spellings = [str, str.upper, str.lower, str.title, lambda name: unicodedata.normalize("NFD", name)]
    kept = rng.sample(range(len(names)), rng.randint(1, len(names)))
    added = rng.choice([len(names) - len(kept), rng.randint(1, 3)])  # Often as many labels as before.
    labels = [(rng.choice(spellings)(names[row]), row) for row in kept] + [(f"B-new{n}", None) for n in range(added)]
    return dict(rng.sample(labels, len(labels)))


def assert_follows(logits, source, rows):
    for column, row in enumerate(rows):
        same = [n for n in range(source.shape[-1]) if torch.allclose(logits[..., column], source[..., n], atol=1e-5)]
        assert same == ([] if row is None else [row])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("key", ["model.name", "init_from", "model.weights"])
def test_shared_labels_keep_the_logits_of_the_source(kind, key, bert, tmp_path):
    settings, names, head, problem = KINDS[kind]
    source = publish(bert, tmp_path / "model", names, head, problem)
    config = configured(*settings, f"model.name={bert}")
    write_checkpoint(tmp_path / "a.ckpt", source, names, config.plain())
    places = {"model.name": "model", "init_from": "a.ckpt", "model.weights": "model/model.safetensors"}
    config, rng = config.replace({key: str(tmp_path / places[key])}), random.Random(kind + key)
    for _ in range(4):
        labels = varied(names, rng)
        assert_follows(started(config, labels)(**TOKENS).logits, source(**TOKENS).logits, labels.values())


def test_an_exact_name_comes_first_and_a_doubtful_one_is_not_taken():
    assert find_outputs(["A", "a", "B"], ["a", "b", "A"]) == {"a": 0, "B": 1, "A": 2}
    assert find_outputs(["aB", "crane", "1"], ["ab", "AB", "crane", "crane", "1.0"]) == {"1": 4}


def test_the_console_names_what_is_kept_and_what_is_replaced(bert, tmp_path, caplog):
    source = publish(bert, tmp_path, ["neg", "pos"])(**TOKENS).logits
    config = configured("task=text_classification", f"model.name={tmp_path}")
    with caplog.at_level(logging.INFO, "samestep"):
        started(config, ["Pos", "mixed", "odd"])
        assert "kept Pos; new mixed, odd; dropped neg" in caplog.text and "warning" not in caplog.text
        assert_follows(started(config, "01")(**TOKENS).logits, source, [None, None])
        assert "head     replaced" in caplog.text and "model.output_names=[0,1]" in caplog.text
    assert_follows(started(config.replace({"model.output_names": [1, 0]}), "01")(**TOKENS).logits, source, [1, 0])
    with pytest.raises(UserError, match=r"has 3 different names.*has 2 outputs"):
        started(config.replace({"model.output_names": [0, 1, 2]}), "01")
    with pytest.raises(UserError, match="there is none"):
        started(config.replace({"model.output_names": [0, 1], "model.name": str(bert)}), "01")


def test_a_head_of_two_layers_under_lora_and_in_a_builder_of_ones_own(bert, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.RobertaModel(transformers.RobertaConfig(vocab_size=45, **sizes)).save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path / "base")
    names = WORDS[:16]  # as many as the other layers are wide
    source = publish(tmp_path / "base", tmp_path / "model", names)(**TOKENS).logits
    config = configured("task=text_classification", f"model.name={tmp_path / 'model'}")
    for more in ({"model.lora": True}, {"task._target_": "own_models.Loaded"}):
        model = started(config.replace(more), [*names[:0:-1], "other"])
        assert_follows(model(**TOKENS).logits, source, [*range(15, 0, -1), None])


@pytest.mark.parametrize("name", ["squeezenet1_1", "timm/deit_tiny_distilled_patch16_224"])
def test_convolutions_and_twin_heads_follow_the_names_beside_a_file(name, tmp_path):
    if name.startswith("timm/"):
        source, options = timm.create_model(name[5:], num_classes=3, img_size=32, depth=1), ["model.options.depth=1"]
    else:
        source, options = torchvision.models.get_model(name, num_classes=3), []
        source.classifier[1].bias.data += torch.tensor([1, 2, 3])
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"label_names": ["owl", "cat", "dog"]}))
    config = configured(f"model.name={name}", "data.image_size=32", f"model.weights={tmp_path}/w.safetensors", *options)
    pixels = torch.randn(2, 3, 32, 32)
    assert_follows(started(config, ["Cat", "elk", "owl"])(pixels), source.eval()(pixels), [1, None, 0])


def test_imagenets_classes_keep_their_published_rows(monkeypatch):
    source = torchvision.models.squeezenet1_1().eval()
    source.classifier[1].bias.data += torch.arange(1, 1001)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: source.state_dict())
    config, pixels = configured("model.name=squeezenet1_1", "model.pretrained=true"), torch.randn(1, 3, 32, 32)
    for labels in (["Goldfish", "my cat", "tench"], ["n01443537", "my cat", "n01440764"]):
        assert_follows(started(config, labels)(pixels), source(pixels), [1, None, 0])


@pytest.mark.parametrize(
    ("names", "labels", "given", "outputs"),
    [
        (["POS", "NEG", "MIXED"], ["neg", "pos"], None, [1, 0]),
        (["LABEL_0", "LABEL_1"], ["0", "1"], None, [0, 1]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["1", "2", "3"], "[1,2,3]", [0, 1, 2]),
        (["LABEL_0", "LABEL_1"], ["bad", "good"], "[good,bad]", [1, 0]),
        (["POS", "NEG"], ["0", "1"], "[1,0]", [1, 0]),
        (["POS", "NEG"], ["bad", "pos"], "[pos,bad]", [1, 0]),
    ],
)
def test_a_baseline_matches_names_and_never_positions(names, labels, given, outputs, bert, tmp_path):
    publish(bert, tmp_path / "model", names)
    write_table(tmp_path / "data/val.csv", random_rows(len(labels), 0, labels))
    job = ["task=text_classification", f"model.name={tmp_path / 'model'}", f"data.root={tmp_path / 'data'}"]
    if given:
        with pytest.raises(UserError, match=r"could only guess.*model\.output_names"):
            baseline(*job)
        job.append(f"model.output_names={given}")
    assert baseline(*job).read("val").classes.tolist() == outputs


@pytest.mark.parametrize("kind", KINDS)
def test_data_with_a_single_label_is_scored_by_a_head_that_has_it(kind, bert, tmp_path):
    settings, names, head, problem = KINDS[kind]
    publish(bert, tmp_path / "model", names, head, problem)
    job = [*settings, f"model.name={tmp_path / 'model'}", f"data.root={tmp_path / 'data'}"]

    def targets(label):
        if kind == "tags":
            (tmp_path / "data").mkdir(exist_ok=True)
            (tmp_path / "data/val.conll").write_text(f"w1 {label}\n\nw2 {label}\n")
        else:
            write_table(tmp_path / "data/val.csv", random_rows(2, 0, [label]))
        samples = baseline(*job).read("val")
        found = samples.collate([samples.load(index, False) for index in range(2)])[1]
        return getattr(found, "tags", found).tolist()

    expected = {"classes": 3, "sets": [0, 0, 0, 1, 0], "tags": 1}[kind]
    assert targets("O" if kind == "tags" else "Kite") == [expected] * 2
    with pytest.raises(UserError, match="B-elk"):
        targets("B-elk")


@pytest.mark.parametrize("classes", [None, ["BertModel"], ["ReviewRater"]])
def test_names_count_whatever_class_the_config_has(classes, bert, tmp_path):
    source = publish(bert, tmp_path, ["pos", "neg"])(**TOKENS).logits
    about = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(about | {"architectures": classes}))
    config = configured("task=text_classification", f"model.name={tmp_path}")
    assert_follows(started(config, ["neg", "pos"])(**TOKENS).logits, source, [1, 0])


def test_a_head_that_ones_own_code_loads_is_scored_only_once_its_outputs_are_named(folders, tmp_path):
    source, pixels = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(1, 3, 32, 32)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    job = ["model._target_=timm.create_model", f"data.root={folders}", "model.options.model_name=test_resnet"]
    job.append(f"model.options.checkpoint_path={tmp_path / 'w.pt'}")
    with pytest.raises(UserError, match=r"could only guess.*model\.output_names"):
        baseline(*job)
    named, labels = "model.output_names=[owl,cat,dog]", ["cat", "dog", "owl"]
    assert baseline(*job, named).card["labels"] == ["owl", "cat", "dog"]
    assert_follows(started(configured(*job), labels)(pixels), source(pixels), [0, 1, 2])
    assert_follows(started(configured(*job, named), labels)(pixels), source(pixels), [1, 2, 0])


def test_finding_the_head_draws_no_other_weights(bert, tmp_path, monkeypatch):
    publish(bert, tmp_path, ["pos", "neg"])
    build, drawn = TextClassification.build_model, []

    def noting(task, pretrained):
        model = build(task, pretrained)
        drawn.extend(name for name, weight in model.named_parameters() if not (pretrained or weight.is_meta))
        return model

    monkeypatch.setattr(TextClassification, "build_model", noting)
    started(configured("task=text_classification", f"model.name={tmp_path}"), ["neg", "pos"])
    assert drawn == ["classifier.weight", "classifier.bias"]


def test_a_bare_file_is_scored_only_once_its_outputs_are_named(folders, tmp_path):
    source = timm.create_model("test_resnet", num_classes=3)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    job = ["model.name=timm/test_resnet", f"model.weights={tmp_path / 'w.pt'}", f"data.root={folders}"]
    with pytest.raises(UserError, match=r"have no names.*model\.output_names=\[cat,dog,owl\]"):
        baseline(*job)
    task = baseline(*job, "model.output_names=[owl,cat,dog]")
    assert task.card["labels"] == ["owl", "cat", "dog"] and torch.equal(task.model.fc.weight, source.fc.weight)


def test_a_folders_config_does_not_name_another_file_in_it(bert, tables, tmp_path):
    torch.save(publish(bert, tmp_path, "fedcba").state_dict(), tmp_path / "mine.pt")
    job = ["task=text_classification", f"model.name={tmp_path}", f"data.root={tables}"]
    assert baseline(*job, f"model.weights={tmp_path / 'model.safetensors'}").card["labels"] == list("fedcba")
    with pytest.raises(UserError, match="have no names"):
        baseline(*job, f"model.weights={tmp_path / 'mine.pt'}")


def test_a_tagger_is_scored_on_the_tags_that_occur_and_is_no_classifier(bert, tables, tmp_path):
    publish(bert, tmp_path / "model", ["I-PER", "B-LOC", "O"], "ForTokenClassification")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/val.conll").write_text("w1 I-per\nw2 O\n\nw3 O\nw4 I-per\n")
    job = ["task=token_classification", f"model.name={tmp_path / 'model'}", f"data.root={tmp_path / 'data'}"]
    samples = baseline(*job).read("val")
    assert samples.collate([samples.load(index, False) for index in range(2)])[1].tags.tolist() == [0, 2, 2, 0]
    (tmp_path / "data/val.conll").write_text("w1 S-PER\nw2 O\n\nw3 O\nw4 S-PER\n")
    with pytest.raises(UserError, match=r"no output named .*S-PER"):
        baseline(*job)
    with pytest.raises(UserError, match="Set task=token_classification"):
        baseline("task=text_classification", job[1], f"data.root={tables}")


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["multiclass", "multilabel"])
def test_a_run_starts_from_the_published_loss_and_is_scored_in_any_case(problem, bert, tmp_path):
    source, rows = publish(bert, tmp_path / "model", ["C", "A", "B"]), random_rows(9, 1, "abc")
    write_table(tmp_path / "data/train.csv", random_rows(12, 0, "abc"))
    write_table(tmp_path / "data/val.csv", rows)
    write_table(tmp_path / "upper/val.csv", [(text, label.upper()) for text, label in rows])
    tokens = transformers.AutoTokenizer.from_pretrained(bert)([t for t, _ in rows], padding=True, return_tensors="pt")
    logits, true = source(**tokens).logits, F.one_hot(torch.tensor(["cab".index(label) for _, label in rows])).float()
    loss = (F.cross_entropy if problem == "multiclass" else F.binary_cross_entropy_with_logits)(logits, true).item()
    job = ["task=text_classification", f"task.problem={problem}", f"model.name={tmp_path / 'model'}"]
    run = train(tmp_path / "run", *job, f"data.root={tmp_path / 'data'}", "model.lora=true", *STILL).ok()
    scored = forked("eval", f"ckpt_path={run.path}", f"data.root={tmp_path / 'upper'}", path=tmp_path / "eval").ok()
    assert [run.result["val/loss"], scored.result["val/loss"]] == pytest.approx([loss, loss], abs=1e-5)


@pytest.mark.slow
def test_a_regressions_checkpoint_is_scored_in_its_own_units(text, tmp_path):
    for split, count in [("train", 12), ("val", 5)]:
        write_table(tmp_path / f"data/{split}.csv", random_rows(count, count, [100, 250, 900]))
    job = [*text[:2], "task.problem=regression", f"data.root={tmp_path / 'data'}"]
    run = train(tmp_path / "run", *job, "trainer.max_steps=1").ok()
    scored = forked("eval", *job, f"model.weights={run.path}/checkpoints/last.ckpt", path=tmp_path / "eval").ok()
    assert scored.result["val/mae"] == pytest.approx(run.result["val/mae"], rel=1e-6)


@pytest.mark.slow
def test_rows_follow_from_a_sharded_average_and_from_its_export(image, tmp_path):
    sharded = [*image, "strategy=fsdp", "model.ema_decay=0.9", "trainer.max_steps=2"]
    first = train(tmp_path / "a", *sharded, layout=(2, 1)).ok()
    export(saved_config(first.path).replace({"output": str(tmp_path / "model")}))
    for split in ("train", "val"):
        write_images(tmp_path / "data" / split, 6, len(split) + 7, ("Dog", "Owl", "elk"))
    job = [*sharded, f"data.root={tmp_path / 'data'}", "model.ema_decay=null", "optimizer.weight_decay=0", *STILL]
    average = first.checkpoint()["state_dict"]["average.fc/weight"]
    sources = [f"init_from={first.path}", f"model.weights={tmp_path / 'model/model.safetensors'}"]
    for name, source in zip("bc", sources, strict=True):
        run = train(tmp_path / name, *job, source, layout=(2, 1)).ok()
        head = run.weights["model.fc.weight"]
        assert torch.equal(head[:2], average[1:]) and not torch.equal(head[2], average[2])
        assert "kept Dog, Owl; new elk; dropped cat" in run.output
