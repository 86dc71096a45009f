"""Tokens that the model lacks or has never learnt get trained rows, which checkpoints and both exports keep."""

import json
import logging
from functools import partial

import peft
import pytest
import tokenizers
import torch
import transformers
from conftest import write_table
from decoders import ASSISTANT, END, PAD, SPARE, USER, VOCABULARY, new_task, save_model, tokenizer_of
from launching import assert_same_run, forked, train
from probes import probe
from safetensors.torch import load_file

import samestep
from samestep.errors import UserError
from samestep.processes import INTERRUPTED

ADDED = ["<ask>", "<say>"]
SIZE = len(VOCABULARY)
IDS = torch.tensor([[USER, 1, 2, END, ASSISTANT, 3, END]])
NEW_IDS = torch.tensor([[1, SIZE, 2, SIZE + 1, END]])
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Each answer is one word."""
    root = tmp_path_factory.mktemp("chats")
    for split, count in [("train", 32), ("val", 8)]:
        asked = [f"w{n % 8} w{10 + n // 8 + 9 * (split == 'val')}" for n in range(count)]
        turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "w30"}] for text in asked]
        (root / f"{split}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    return root


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Texts with the added tokens, for a language model, a classifier and a tagger."""
    root = tmp_path_factory.mktemp("marked")
    for split, count in [("train", 12), ("val", 4)]:
        rows = [(f"<ask> w{n} w{count}", f"<say> w{n}") for n in range(count)]
        write_table(root / "pairs" / f"{split}.csv", rows, ("prompt", "completion"))
        rows = [(f"w{n} w{count} {ADDED[n % 2]} <end>", "ab"[n % 2]) for n in range(count)]
        write_table(root / "texts" / f"{split}.csv", rows)
    (root / "tags").mkdir()
    (root / "tags/train.conll").write_text("w1 O\n<say> B-CUE\n\nw2 O\n")
    return root


def twins(model):
    """The end token's row of the head is that of an unused token, as after pretraining without either."""
    head = model.get_output_embeddings().weight
    head[END] = head[SPARE] * 0.999


def zero_input(model):
    model.get_input_embeddings().weight[USER] = 0


def mean_output(model):
    head = model.get_output_embeddings().weight
    head[END] = head.mean(0)


def unused_twins(model):
    """As in an instruct model: no answer has the user's marker, and nothing has the spare token."""
    head = model.get_output_embeddings().weight
    head[USER] = head[SPARE]


def with_lora(task, source, root, **options):
    return new_task(task, source, root, model__lora=True, model__lora_options=LORA | options)[0]


@torch.no_grad()
def move_trained_weights(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += torch.randn_like(weight) / 10


@torch.no_grad()
def assert_exports_agree(make, ids, folder, auto=transformers.AutoModelForCausalLM):
    """Read by transformers and by peft alone. Returns the merged model."""
    for merge in (False, True):
        task, out = make(), folder / f"merged {merge}"
        move_trained_weights(task.model)
        expected = task.model(input_ids=ids).logits
        out.mkdir()
        checked, found = task.export(out) if merge else task.export_adapter(out)
        torch.testing.assert_close(*found.values(), checked, atol=1e-4, rtol=0)
        if merge:
            copy = auto.from_pretrained(out)
        elif auto is transformers.AutoModelForCausalLM:
            copy = peft.AutoPeftModelForCausalLM.from_pretrained(out)
        else:
            config = transformers.AutoConfig.from_pretrained(out)
            base = auto.from_pretrained(task.source.name, config=config, ignore_mismatched_sizes=True)
            copy = peft.PeftModel.from_pretrained(base, out)
        torch.testing.assert_close(copy.eval()(input_ids=ids).logits, expected, atol=1e-4, rtol=0)
    return copy


@pytest.mark.parametrize(
    ("change", "tied", "rows"),
    [
        (twins, True, [[END]]),
        (twins, False, [[END]]),
        (mean_output, False, [[END]]),
        (zero_input, False, [[USER]]),
        (unused_twins, False, []),
        (None, True, []),
    ],
)
def test_lora_trains_the_untrained_rows_that_the_chats_need(change, tied, rows, chats, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(), change, tie_word_embeddings=tied)
    task = with_lora("causal_lm", source, chats)
    assert task.card["vocabulary"] == {"size": 0, "rows": rows}
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert torch.equal(task.model(input_ids=IDS).logits, base(input_ids=IDS).logits)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gemma", True)])
def test_both_exports_keep_the_trained_rows_and_no_others(family, tied, chats, tmp_path):
    source = save_model(tmp_path / "model", family, tokenizer_of(), twins, tie_word_embeddings=tied)
    merged = assert_exports_agree(lambda: with_lora("causal_lm", source, chats), IDS, tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == [END]
    assert merged.config.tie_word_embeddings == tied
    adapters = load_file(tmp_path / "merged False/adapter_model.safetensors")
    assert all(len(tensor) != SIZE for tensor in adapters.values())


@pytest.mark.parametrize("change", [None, pytest.param(twins, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_an_export_unties_what_lora_has_trained_apart(options, change, chats, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(), change, tie_word_embeddings=True)
    merged = assert_exports_agree(lambda: with_lora("causal_lm", source, chats, **options), IDS, tmp_path)
    assert not merged.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"trainable_token_indices": [END]}, "output"),
        ({"trainable_token_indices": {"embed_tokens": [END], "lm_head": [END]}}, None),
        ({"trainable_token_indices": None}, "output"),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, None),
    ],
    ids=str,
)
def test_the_users_choice_of_rows_holds(options, frozen, chats, tmp_path, caplog):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(), twins)
    with caplog.at_level(logging.WARNING, "samestep"):
        task = with_lora("causal_lm", source, chats, **options)
    assert not any("lora_rows" in name for name, _ in task.named_parameters())
    warnings = [message for message in caplog.messages if message.startswith("warning: model.lora_options")]
    assert [f"{frozen} embeddings of <end> ({END})" in warning for warning in warnings] == [True] * bool(frozen)


@pytest.mark.parametrize(
    ("tied", "options"),
    [(True, {}), (False, {}), (True, {"target_modules": ["lm_head"]}), (False, {"modules_to_save": ["lm_head"]})],
    ids=str,
)
def test_added_tokens_get_rows_that_both_exports_keep(tied, options, marked, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(ADDED), tie_word_embeddings=tied)
    make = partial(with_lora, "causal_lm", source, marked / "pairs", **options)
    merged = assert_exports_agree(make, NEW_IDS, tmp_path)
    assert merged.config.vocab_size == SIZE + 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "bart", "llama"])
def test_a_classifier_learns_added_tokens_under_lora(family, marked, tmp_path):
    tokenizer, auto = tokenizer_of(ADDED, pad_token="<pad>"), transformers.AutoModelForSequenceClassification
    if family == "bart":  # Its head reads the end token.
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "$A <end>", special_tokens=[("<end>", END)]
        )
    source = save_model(tmp_path / "model", family, tokenizer, auto=transformers.AutoModel, pad_token_id=PAD)

    def make():
        task = with_lora("text_classification", source, marked / "texts", target_modules=["query", "q_proj"])
        assert task.card["vocabulary"] == {"size": SIZE + 2, "rows": [[SIZE, SIZE + 1]]}
        return task

    assert_exports_agree(make, NEW_IDS, tmp_path, auto)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "bart"])
def test_both_exports_keep_the_adapters_in_a_classifiers_head(family, marked, tmp_path):
    tokenizer = tokenizer_of(pad_token="<pad>", model_input_names=["input_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", END)]
    )
    source = save_model(tmp_path / "model", family, tokenizer, auto=transformers.AutoModel, pad_token_id=PAD)
    make = partial(with_lora, "text_classification", source, marked / "texts", target_modules="all-linear")
    assert_exports_agree(make, IDS[:, :4], tmp_path, transformers.AutoModelForSequenceClassification)


def test_tied_adapters_are_refused_and_tied_copies_are_not(chats, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(), tie_word_embeddings=True)
    make = partial(with_lora, "causal_lm", source, chats, ensure_weight_tying=True)
    with pytest.raises(UserError, match=r"ensure_weight_tying cannot keep the adapters.*modules_to_save"):
        make(target_modules=["embed_tokens", "lm_head"])
    assert make(modules_to_save=["lm_head"]).config.model.lora_options.modules_to_save == ["lm_head"]
    assert_exports_agree(partial(make, modules_to_save=["embed_tokens", "lm_head"]), IDS, tmp_path)


@pytest.mark.parametrize(
    ("task", "data"), [("causal_lm", "pairs"), ("text_classification", "texts"), ("token_classification", "tags")]
)
def test_a_token_that_can_get_no_row_is_refused_when_its_split_is_read(task, data, marked, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(ADDED))
    with pytest.raises(UserError, match=f"has {SIZE + 2} tokens and the model {SIZE}, .* nothing of <say>"):
        new_task(task, source, marked / data, model__weights=str(source / "model.safetensors"))


def test_a_table_is_enlarged_only_where_that_is_right(pairs, marked, tmp_path):
    larger = save_model(tmp_path / "larger", "gpt2", tokenizer_of(ADDED), vocab_size=64)
    assert new_task("causal_lm", larger, marked / "pairs")[0].model.lm_head.out_features == 64
    source = save_model(tmp_path / "model", "gpt2", tokenizer_of(ADDED))
    unused = new_task("causal_lm", source, pairs)[0]
    assert unused.model.lm_head.out_features == SIZE
    with pytest.raises(UserError, match=f"has {SIZE + 2} tokens and the model {SIZE}, .* nothing of <say>"):
        unused.predict(unused.batch_of(["w1 <say>"]))
    foreign = save_model(tmp_path / "foreign", "gpt2", tokenizer_of(), vocab_size=20)
    with pytest.raises(UserError, match=f"has {SIZE} tokens and the model 20, .* another model's tokenizer"):
        new_task("causal_lm", foreign, pairs)


def test_full_training_reaches_an_end_token_that_also_pads(chats, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of())
    task, samples = new_task("causal_lm", source, chats)
    task.measure(samples.collate([samples.load(0, False)])).loss.backward()
    assert task.model.get_input_embeddings().weight.grad[END].any()


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["model.base_dtype=bfloat16", "trainer.precision=bf16-mixed"]], ids=len)
def test_lora_on_a_base_model_learns_to_stop(more, chats, tmp_path):
    def outbid(model):
        """Wherever the end token would win, one of its two neighbours wins."""
        head = model.get_output_embeddings().weight
        head[SPARE], head[END], head[39] = head[39] * 1.02, head[39] * 1.01, head[39]

    source = save_model(tmp_path / "model", "llama", tokenizer_of(), outbid, tie_word_embeddings=not more)
    job = ["experiment=lora", f"model.name={source}", f"data.root={chats}", "data.global_batch_size=8"]
    run = train(tmp_path / "run", *job, "trainer.max_epochs=6", "optimizer.lr=1e-2", "task.max_new_tokens=4", *more)
    assert f"the embeddings of <end> ({END}) are trained" in run.ok().output
    rows = samestep.load(run.path).predict([f"w{n} w19" for n in range(8)])
    assert [(row["prediction"], row["answer_truncated"]) for row in rows] == [("w30", False)] * 8


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_new_and_untrained_rows_resume_on_two_ranks(strategy, marked, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(ADDED), twins, tie_word_embeddings=True)
    job = ["experiment=lora", f"model.name={source}", f"data.root={marked / 'pairs'}", "data.global_batch_size=4"]
    job += [f"strategy={strategy}", "optimizer.lr=1e-2"]
    unbroken = train(tmp_path / "unbroken", *job, layout=(2, 1)).ok()
    assert f"<end> ({END}), <ask> ({SIZE}), <say> ({SIZE + 1}) are trained" in unbroken.output
    stopped = train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=1), layout=(2, 1))
    assert stopped.code == INTERRUPTED, stopped.output
    assert_same_run(train(tmp_path / "run", *job, layout=(2, 1)).ok(), unbroken)
    scored = forked("eval", f"ckpt_path={unbroken.path}/checkpoints/last.ckpt", path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == pytest.approx(unbroken.result["val/loss"], abs=1e-5)


@pytest.mark.slow
def test_init_from_keeps_the_rows_and_an_untrained_model_is_not_scored_on_new_ones(marked, tmp_path):
    source = save_model(tmp_path / "model", "llama", tokenizer_of(ADDED))
    job = ["task=causal_lm", f"model.name={source}", f"data.root={marked / 'pairs'}"]
    refused = forked("eval", *job, path=tmp_path / "refused")
    assert f"has {SIZE + 2} tokens and the model {SIZE}" in refused.last_line
    losses, earlier = [], []
    for name, keys in [("full", []), ("lora", ["model.lora=true"])]:
        run = train(tmp_path / name, *job, *keys, *earlier, "optimizer.lr=1e-2").ok()
        earlier = [f"init_from={run.path}"]
        still = train(tmp_path / f"after {name}", *job, *earlier, "model.lora=true", "optimizer.lr=0").ok()
        assert still.result["val/loss"] == pytest.approx(run.result["val/loss"], abs=1e-5)
        losses.append(run.result["val/loss"])
    assert losses[1] < losses[0]


@torch.no_grad()
def test_the_templates_end_of_a_turn_stops_the_export_beside_another_end_token(chats, tmp_path):
    tokenizer = tokenizer_of(eos_token="<pad>")
    source = save_model(tmp_path / "model", "llama", tokenizer, twins, eos_token_id=PAD)
    task = with_lora("causal_lm", source, chats)
    assert task.card["vocabulary"]["rows"] == [[END]]
    task.export(tmp_path / "out")
    assert task.card["stops"] == transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert task.card["stops"] == [END, PAD]
