"""task=embedding, judged against sentence-transformers and against plain loops."""

import json
import shutil

import huggingface_hub
import numpy as np
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import write_table
from launching import distance, forked, train
from sentence_models import NO_DROPOUT, PROMPTS, edit, embedding_job, publish, triplets, write_triplets

import samestep
from samestep.batching.plan import ShuffledPlan
from samestep.config.compose import compose
from samestep.data.identity import Seen
from samestep.errors import UserError
from samestep.metrics import retrieval
from samestep.metrics.retrieval import RetrievalScores, Search
from samestep.models import hub, unpadded
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task
from samestep.tasks.embedding import in_batch_loss
from samestep.tools.preview.lines import preview_lines

slow = pytest.mark.slow
TEXTS = ["w5", "W6 w7 w8 w9", "w9 w8 W7 w6", " ".join(["w10 w11"] * 50), "w12 w13"]
LAYERS = [("Dense", 16, 12), ("LayerNorm", 12), ("Dropout", 0.0), ("Normalize",)]


def peer(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", **options)


def new_task(model, *settings):
    task = build_task(compose(["task=embedding", f"model.name={model}", *settings]))
    task.model = task.build_model(pretrained=True)
    return task.eval()


def assert_same_vectors(predict, model):
    for kind, encode in [("query", model.encode_query), ("document", model.encode_document)]:
        np.testing.assert_allclose(predict([{kind: text} for text in TEXTS]), encode(TEXTS), atol=1e-5)


def vectors_of(task):
    return lambda items: task.predict(task.batch_of(items))["embedding"]


def loaded(run):
    model = samestep.load(run.path)
    return lambda items: [row["embedding"] for row in model.predict(items)]


@pytest.fixture(scope="module")
def base(bert, tmp_path_factory):
    """With prompts that are not pooled, and a layer of each kind."""
    return publish(bert, tmp_path_factory.mktemp("base"), layers=LAYERS, include_prompt=False, prompts=PROMPTS)


# The loss and the scores


def drawn(texts):
    """Vectors and keys for anchors, positives and negatives that are given by their numbers."""
    table = torch.randn(20, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    table[19] = 3 * table[18]  # another text, with the same direction
    keys = Search(*map(torch.tensor, texts))
    return table.requires_grad_(), Search(*(table[each] for each in keys)), keys


# Anchor 0 has two positives, 11 is the positive of two anchors and a hard negative, and 2 is also a candidate.
WITH_COPIES = [0, 0, 1, 2, 3, 4, 5], [10, 12, 11, 11, 2, 18, 13], [11, 14, 14, 19, 10]


def rivals_of(anchor, candidates):
    anchors, positives, _ = WITH_COPIES
    right = {anchor} | {positive for other, positive in zip(anchors, positives, strict=True) if other == anchor}
    return [candidate for candidate in candidates if candidate not in right]


@pytest.mark.parametrize("block", [2**22, 25])
def test_no_copy_of_a_positive_is_a_negative(block, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", block)
    (table, vectors, keys), (anchors, positives, negatives) = drawn(WITH_COPIES), WITH_COPIES
    expected = 0
    for anchor, positive in zip(anchors, positives, strict=True):
        logits = 7 * F.cosine_similarity(table[anchor], table[[positive, *rivals_of(anchor, positives + negatives)]])
        expected = expected - logits.log_softmax(0)[0]
    found = in_batch_loss(vectors, keys, 7)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, table), torch.autograd.grad(expected, table))


@pytest.mark.parametrize("block", [2**22, 25])
def test_a_positive_is_ranked_among_distinct_rivals_and_loses_ties(block, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", block)
    (table, vectors, keys), (anchors, positives, negatives) = drawn(WITH_COPIES), WITH_COPIES
    places = []
    for anchor, positive in zip(anchors, positives, strict=True):
        texts = [positive, *rivals_of(anchor, {*positives, *negatives})]
        cosines = F.cosine_similarity(table[anchor], table[texts]).round(decimals=9)
        places.append(int((cosines >= cosines[0]).sum()))
    metric = RetrievalScores()
    for part in (slice(0, 3), slice(3, None)):
        metric.update(Search(*(each[part] for each in vectors)), Search(*(each[part] for each in keys)))
    expected = {"recall_at_1": np.mean(np.equal(places, 1)), "recall_at_10": 1, "mrr": np.mean(1 / np.array(places))}
    assert metric.compute() == pytest.approx(expected | {"candidates": 8})


@pytest.mark.parametrize("value", [1, 0, torch.nan])
def test_a_model_that_has_collapsed_finds_nothing(value):
    metric, keys = RetrievalScores(), torch.arange(24).split([12, 12, 0])
    metric.update(Search(*(torch.full((len(each), 3), float(value)) for each in keys)), Search(*keys))
    assert metric.compute() == pytest.approx({"recall_at_1": 0, "recall_at_10": 0, "mrr": 1 / 12, "candidates": 12})


@slow
def test_three_ranks_train_and_score_as_sentence_transformers_does_in_one_process(base, tmp_path):
    """An anchor keeps its own positive after the exchange, and an unpooled prompt is still attended to."""
    from sentence_transformers.sentence_transformer import evaluation, losses

    rows, scored = ([row for row in triplets(count, count) if row[2]] for count in (30, 45))
    job = [*embedding_job(base, tmp_path), *NO_DROPOUT, "trainer.precision=64-true", "seed=3", "scheduler=constant"]
    job += ["optimizer=sgd", "optimizer.lr=0.01", "optimizer.weight_decay=0", "trainer.gradient_clip_val=null"]
    write_triplets(tmp_path, train=rows, val=scored)
    job += ["data.micro_batch_tokens=100", "data.val_sets={again:other/rows.csv}"]
    write_triplets(tmp_path / "other", rows=scored)
    run = train(tmp_path / "run", *job, layout=(3, 1)).ok()
    assert run.result["val/again/mrr"] == run.result["val/mrr"]

    model = peer(base).double().eval()
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.01, 0.9), []
    plan = ShuffledPlan(len(rows), 12, seed=3, drop_last=False, lengths=None, pool=0, shuffle=True)
    for batch in (batch for epoch in range(2) for batch in plan.batches(epoch)):
        columns = zip(*(rows[index] for index in batch), strict=True)
        prompts = [PROMPTS["query"], PROMPTS["document"], PROMPTS["document"]]
        features = [model.preprocess(list(texts), prompt) for texts, prompt in zip(columns, prompts, strict=True)]
        loss = losses.MultipleNegativesRankingLoss(model)(features, None)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert [loss for _, loss in run.series()] == pytest.approx(expected, abs=1e-9)
    assert (
        distance(
            {n: run.weights[f"model.transformer.{n}"] for n in model[0].model.state_dict()}, model[0].model.state_dict()
        )
        < 1e-9
    )

    queries = {f"q{n}": row[0] for n, row in enumerate(scored)}
    corpus = {f"{column}-{n}": row[column] for n, row in enumerate(scored) for column in (1, 2)}
    relevant = {f"q{n}": {f"1-{n}"} for n in range(len(scored))}
    scores = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[60])(model)
    found = [run.result[f"val/{name}"] for name in ("recall_at_1", "recall_at_10", "mrr", "candidates")]
    assert found == pytest.approx([*(scores[f"cosine_{name}"] for name in ("recall@1", "recall@10", "mrr@60")), 60])


# The base's modules


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "layers": [("Dense", 16, 8, False, None, None, None, "sentence_embedding", None, True)]},
        {"pooling": ("lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens"), "include_prompt": False},
        {"pooling": ("max", "mean"), "layers": [("Normalize",)], "truncate_dim": 20},
    ],
)
def test_the_modules_of_a_base_are_kept_and_exported(options, bert, tmp_path):
    folder = publish(bert, tmp_path / "base", prompts=PROMPTS, **options)
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    edit(folder / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    task = new_task(folder)
    assert_same_vectors(vectors_of(task), peer(folder))
    (tmp_path / "export").mkdir()
    task.export(tmp_path / "export")
    assert_same_vectors(vectors_of(task), peer(tmp_path / "export"))
    assert_same_vectors(vectors_of(new_task(tmp_path / "export")), peer(folder))


@slow
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "mpnet", "t5", "llama"])
def test_a_plain_model_is_pooled_as_sentence_transformers_pools_it(kind, bert, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, vocab_size=45, pad_token_id=0, d_ff=8, hidden_dim=8, **sizes)
    builder = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModel
    builder.from_config(config).save_pretrained(tmp_path)
    names = ["input_ids", "attention_mask"]
    transformers.AutoTokenizer.from_pretrained(bert, model_input_names=names).save_pretrained(tmp_path)
    task = new_task(tmp_path)
    assert (task.model.transformer.config._attn_implementation == unpadded.ATTENTION) == (kind in unpadded.KINDS)
    assert_same_vectors(vectors_of(task), peer(tmp_path))


@slow
@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "has the pooling median"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, "has a Dense module with .*os.abort"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "has a Dense module with .*token_emb"),
        ("sentence_bert_config.json", {"query_length": 8}, "has query_length=8"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "has the model_type SparseEncoder"),
        ("modules.json", '[{"type": "mine.Pooling", "path": ""}]', "has the modules mine.Pooling"),
        ("modules.json", "[{", "are damaged"),
        ("2_Dense/model.safetensors", None, "no weights in its folder 2_Dense"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
    ],
)
def test_a_base_that_cannot_be_reproduced_is_refused(file, changes, message, base, tmp_path):
    path = shutil.copytree(base, tmp_path / "base") / file
    if isinstance(changes, dict):
        edit(path, **changes)
    elif changes:
        path.write_text(changes)
    else:
        path.unlink()
    with pytest.raises(UserError, match=message):
        new_task(tmp_path / "base")


@slow
def test_prompts_are_found_under_their_other_names_and_can_be_replaced(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    prompts = {"document": "", "passage": "w7 ", "any": "w8 "}
    edit(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="any")
    assert new_task(folder).prompts == {"query": "w8 ", "document": "w7 "}
    assert new_task(folder, "task.query_prompt='w9: '", "task.document_prompt=''").prompts == {
        "query": "w9: ",
        "document": "",
    }
    with pytest.raises(UserError, match="leaves no room for a text"):
        new_task(base, "data.max_length=5").batch_of(["w1"])


def test_a_file_that_the_hub_cannot_be_asked_for_is_not_taken_for_absent_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.find("nobody/nothing", "modules.json", "0" * 40) is None
    assert "is taken to have no modules.json" in caplog.text


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_quick_dropout_keeps_the_mean_and_follows_torchs_seed(p):
    layer, ones = unpadded.QuickDropout(p), torch.ones(301, 333)
    torch.manual_seed(0)
    first, second = layer(ones), layer(ones)
    torch.manual_seed(0)
    assert torch.equal(layer(ones), first) and torch.equal(layer.eval()(ones), ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    shares = [(first == 0).float().mean(), ((first == 0) & (second == 0)).float().mean()]
    assert shares == pytest.approx([p, p * p], abs=0.005)


def test_attention_with_dropout_is_on_average_that_without():
    torch.manual_seed(0)
    three = [each.expand(20_000, -1, -1, -1) for each in torch.randn(3, 1, 2, 5, 4)]
    found = unpadded._attend(*three, scale=0.3, p=0.2)
    assert found.std(0).min() > 0.01
    torch.testing.assert_close(found.mean(0), F.scaled_dot_product_attention(*three, scale=0.3)[0], atol=0.02, rtol=0)


# The data


def previewed(model, root, *settings):
    return "\n".join(preview_lines(compose(["task=embedding", f"model.name={model}", f"data.root={root}", *settings])))


def test_negatives_are_found_and_previewed_with_their_prompts(bert, tmp_path):
    rows = [{"q": "w1", "positive": "w2 " * 9}, {"q": "w3", "positive": "w4", "negative": "w5"}]
    for split in ("train", "val"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=r"no column 'anchor'.*Choose with data.anchor_column"):
        previewed(bert, tmp_path)
    shown = previewed(bert, tmp_path, "data.anchor_column=q", "task.query_prompt='w9 '", "data.max_length=6")
    assert "train.jsonl has 2 pairs and 1 hard negatives" in shown and "1 of 5 texts in val.jsonl are trunc" in shown
    assert "anchor: 4 tokens\n    [CLS] w9 w3 [SEP]\n  positive: 3 tokens\n    [CLS] w4 [SEP]\n  negative: 3" in shown
    assert "preview  2 of 2 val" in shown and "positive: 6 tokens, cut by data.max_length" in shown


@slow
def test_columns_of_negatives_can_be_several_or_none(bert, tmp_path):
    rows = [[*row, "w7"] for row in triplets(9, 0)]
    write_table(tmp_path / "train.csv", rows, ("anchor", "positive", "negative_1", "Negative_2"))
    assert "9 pairs and 15 hard negatives" in previewed(bert, tmp_path)
    assert "ignores negative_1, Negative_2" in previewed(bert, tmp_path, "data.negative_column=[]")
    for setting, message in [("hard", "no column 'hard'"), ("positive", "name a column twice")]:
        with pytest.raises(UserError, match=message):
            previewed(bert, tmp_path, f"data.negative_column={setting}")


def test_the_rows_of_one_anchor_stay_on_one_side_of_the_hold_out(bert, tmp_path):
    rows = [[f"w{index % 10}", *row[1:]] for index, row in enumerate(triplets(40, 0))]
    write_triplets(tmp_path, train=rows)
    task = build_task(
        compose(["task=embedding", f"model.name={bert}", f"data.root={tmp_path}", "data.val_fraction=0.3"])
    )
    splits, _ = read_splits(task, Seen())
    trained, held = ({rows[index][0] for index in splits[split].indices} for split in ("train", "val"))
    assert (len(trained), len(held), len(splits["val"])) == (7, 3, 12)


# After training


@slow
def test_a_checkpoint_predicts_and_exports_without_its_base(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    job = [*embedding_job(copy, tmp_path / "data"), "task.query_prompt='w9 w9 '", "data.max_length=24"]
    run = train(tmp_path / "run", *job).ok()
    shutil.rmtree(copy)
    forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'export'}").ok()
    model = peer(tmp_path / "export")
    assert (model.prompts, model.max_seq_length) == (PROMPTS | {"query": "w9 w9 "}, 24)
    assert_same_vectors(loaded(run), model)
    with pytest.raises(UserError, match="cannot embed"):
        loaded(run)([{"question": "w1"}])

    inputs, output = write_table(tmp_path / "in.csv", [[text] for text in TEXTS], ["text"]), tmp_path / "out.parquet"
    keys = [f"ckpt_path={run.path}", f"input={inputs}", f"output={output}", "task.predict_as=query"]
    forked("predict", *keys, path=tmp_path / "predict", ranks=2).ok()
    written = pyarrow.parquet.read_table(output).to_pydict()
    np.testing.assert_allclose(written["embedding"], model.encode_query(TEXTS), atol=1e-5)
    assert written["input_truncated"] == [False, False, False, True, False]


@slow
def test_lora_trains_adapters_and_the_layers_after_the_pooling(base, tmp_path):
    job = [*embedding_job(base, tmp_path / "data"), "model.lora=true"]
    run = train(tmp_path / "run", *job, "trainer.deterministic=false", layout=(2, 1)).ok()
    assert all(".lora_" in name or name.startswith("model.head.") for name in run.weights)
    assert np.abs(loaded(run)(TEXTS) - peer(base).encode_document(TEXTS)).max() > 0.01
    for merge in (True, False):
        folder = tmp_path / f"merged_{merge}"
        forked("export", f"ckpt_path={run.path}", f"output={folder}", f"export.merge={merge}").ok()
        assert (folder / "adapter_config.json").exists() != merge
        assert_same_vectors(loaded(run), peer(folder))


@slow
def test_sharding_and_recomputing_change_nothing(base, tmp_path):
    job = [
        *embedding_job(base, tmp_path / "data"),
        "trainer.precision=64-true",
        "trainer.max_steps=2",
        "trainer.micro_batches=2",
    ]
    plain = train(tmp_path / "plain", *job).ok()
    sharded = train(tmp_path / "fsdp", *job, "strategy=fsdp", "strategy.activation_checkpointing=true", layout=(2, 1))
    assert distance(sharded.ok().weights, plain.weights) < 1e-9
    assert sharded.result["val/mrr"] == plain.result["val/mrr"]
