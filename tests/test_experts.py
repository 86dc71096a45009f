"""The balancing loss of a mixture of experts, judged against transformers' own loss."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import random_pairs
from launching import forked, train

import samestep
from samestep.models.token_loss import TokenLoss

SIZES = {"vocab_size": 44, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.3, "max_position_embeddings": 160}
SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8, "router_aux_loss_coef": 0.3},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8, "aux_loss_coef": 0.2},
}


def build(family, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | fields)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def save(model, gpt, folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(gpt).save_pretrained(folder)
    return folder


def padded(rows, width):
    """transformers' arguments for rows of prompt and answer, as lists of tokens."""
    tokens, labels = torch.zeros(len(rows), width, dtype=torch.long), torch.full((len(rows), width), -100)
    mask = torch.zeros_like(tokens)
    for number, (prompt, answer) in enumerate(rows):
        end = len(prompt) + len(answer)
        tokens[number, :end], mask[number, :end] = torch.tensor(prompt + answer), 1
        labels[number, len(prompt) : end] = torch.tensor(answer)
    return {"input_ids": tokens, "attention_mask": mask}, labels


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("all_logits", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_its_gradient_are_those_of_transformers_however_much_padding(family, all_logits):
    rows = [([5, 6, 7], [8, 9, 0]), ([10], list(range(11, 30))), ([31, 32], [0])]
    theirs, ours = (build(family, output_router_logits=True) for _ in range(2))
    inputs, labels = padded(rows, 20)
    expected, count = theirs(**inputs, labels=labels).loss, (labels >= 0).sum()
    plain = theirs(**inputs, labels=labels, output_router_logits=False).loss
    assert expected > plain + 0.3

    if all_logits:
        ours.lm_head.register_forward_hook(lambda *_: None)
    token_loss, (inputs, labels) = TokenLoss(ours), padded(rows, 50)
    targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    found = token_loss(inputs, targets) / count
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient(ours, found), gradient(theirs, expected))
    ours.eval()
    torch.testing.assert_close(token_loss(inputs, targets) / count, plain)


def test_a_run_trains_with_it_and_is_scored_without(lm, gpt, tmp_path):
    model = build("mixtral")
    job = [*lm, f"model.name={save(model, gpt, tmp_path / 'model')}", "+model.options.output_router_logits=true"]
    job += ["data.global_batch_size=29", "data.micro_batch_tokens=null", "trainer.max_epochs=1"]
    run, encode = train(tmp_path / "run", *job).ok(), transformers.AutoTokenizer.from_pretrained(gpt).encode

    def loss(count, **options):
        rows = [(encode(prompt), [*encode(answer), 0]) for prompt, answer in random_pairs(count, count)]
        inputs, labels = padded(rows, 120)
        return model(**inputs, labels=labels, **options).loss.item()

    assert run.series()[0][1] == pytest.approx(loss(29, output_router_logits=True), rel=1e-5)
    model.load_state_dict({name.removeprefix("model."): weight for name, weight in run.weights.items()})
    assert run.result["val/loss"] == pytest.approx(loss(11), rel=1e-5)
    assert run.result["val/perplexity"] == pytest.approx(math.exp(loss(11)), rel=1e-4)

    forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'export'}").ok()
    exported, prompt = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"),
        torch.tensor([encode("w1 w2")]),
    )
    written = exported.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)[0, 2:]
    answer = transformers.AutoTokenizer.from_pretrained(gpt).decode(written, skip_special_tokens=True)
    assert samestep.load(run.path).predict(["w1 w2", "w3"])[0]["prediction"] == answer


@pytest.mark.slow
def test_it_has_the_same_bits_on_any_number_of_ranks(lm, gpt, tmp_path):
    folder = save(build("qwen3_moe", output_router_logits=True), gpt, tmp_path / "model")
    job = [*lm, f"model.name={folder}", "trainer.deterministic=true", "data.micro_batch_size=3"]
    alone, spread = (train(tmp_path / str(ranks), *job, layout=(ranks, 1)).ok().result for ranks in (1, 3))
    sharded = [*lm, f"model.name={folder}", "strategy=fsdp", "strategy.activation_checkpointing=true"]
    sharded = train(tmp_path / "fsdp", *sharded, "data.micro_batch_size=3", layout=(2, 1)).ok().result
    assert sharded["val/loss"] == pytest.approx(alone["val/loss"], rel=1e-4)
    without = train(tmp_path / "without", *job, "+model.options.output_router_logits=false").ok().result
    assert alone["digest"] == spread["digest"] != without["digest"]
