"""The chunked loss, judged against each model's own logits and loss."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.models import token_loss as chunked_loss
from samestep.models.token_loss import CPU_CHUNK, Scaling, TokenLoss

VOCABULARY = 211
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5}
MODELS = {  # the model's type, the fields of its config, and what it does to its logits
    "llama": ("llama", SIZES, Scaling()),
    "llama, tied": ("llama", SIZES | {"tie_word_embeddings": True}, Scaling()),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2}, Scaling()),
    "qwen2": ("qwen2", SIZES, Scaling()),
    "qwen3": ("qwen3", SIZES, Scaling()),
    "gemma": ("gemma", SIZES, Scaling()),
    "gemma2": ("gemma2", SIZES | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": None}, Scaling(1, 3)),
    "gemma3": ("gemma3_text", SIZES | {"final_logit_softcapping": 5.0}, Scaling(1, 5)),
    "cohere": ("cohere", SIZES | {"logit_scale": 0.3}, Scaling(0.3)),
    "granite": ("granite", SIZES | {"logits_scaling": 3.0}, Scaling(1 / 3)),
    "phi, with a bias": ("phi", SIZES, Scaling()),
}


def build(name):
    kind, fields, _ = MODELS[name]
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **special, **fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).double().train()


@pytest.fixture(scope="module")
def batch():
    """Padded rows with prompts, and targets for more than two chunks. `labels` is what transformers takes."""
    tokens = torch.randint(3, VOCABULARY, (12, 70), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(70) < torch.arange(59, 71)[:, None]
    labels = tokens.masked_fill(~mask | (torch.arange(70) < 15), -100)
    assert (labels >= 0).sum() > 2 * CPU_CHUNK
    inputs = {"input_ids": tokens * mask, "attention_mask": mask.long()}
    return inputs, F.pad(labels[:, 1:], (0, 1), value=-100), labels


def plain(model, inputs, targets):
    logits = model(**inputs, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).double(), targets.flatten(), reduction="sum")


def loss_and_gradients(model, compute):
    torch.manual_seed(1)  # GPT-2 has dropout, which the probe must not disturb.
    loss = compute()
    return loss, torch.autograd.grad(loss / 7, [weight for weight in model.parameters() if weight.requires_grad])


def assert_equals_plain(model, batch):
    inputs, targets, _ = batch
    token_loss = TokenLoss(model)
    expected = loss_and_gradients(model, lambda: plain(model, inputs, targets))
    found = loss_and_gradients(model, lambda: token_loss(inputs, targets))
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)
    assert all(module.training for module in model.modules())
    return token_loss


class Largest(TorchDispatchMode):
    """Finds the most logits that any operation makes."""

    rows = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if torch.is_tensor(result) and result.shape[-1:] == (VOCABULARY,):
            self.rows = max(self.rows, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_the_models_own(name, batch):
    model, (inputs, targets, labels) = build(name), batch
    token_loss = assert_equals_plain(model, batch)
    assert token_loss.scaling == MODELS[name][2]
    with Largest() as largest:
        token_loss(inputs, targets).backward()
        with torch.inference_mode():
            model.eval()
            mean = token_loss(inputs, targets) / (targets >= 0).sum()
    assert 0 < largest.rows <= CPU_CHUNK
    assert mean.item() == pytest.approx(model(**inputs, labels=labels).loss.item(), rel=1e-6)  # Theirs is in float32.


def test_a_tied_embedding_adds_to_the_heads_gradient_in_place(batch, monkeypatch):
    model, add_product, addresses = build("llama, tied"), chunked_loss._add_product, set()

    def watched(*arguments):
        total = add_product(*arguments)
        addresses.add(total.data_ptr())
        return total

    monkeypatch.setattr(chunked_loss, "_add_product", watched)
    TokenLoss(model)(*batch[:2]).backward()
    assert addresses == {model.lm_head.weight.grad.data_ptr()}


@pytest.mark.parametrize("name", ["llama", "gemma2", "cohere"])
@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}, {}])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_with_adapters_on_the_head_or_a_frozen_one(name, options, batch):
    model = build(name)
    peft.LoraModel(model, peft.LoraConfig(init_lora_weights=False, **{"target_modules": ["q_proj"]} | options), "a")
    token_loss = assert_equals_plain(model, batch)
    with Largest() as largest:
        token_loss(*batch[:2]).backward()
    assert 0 < largest.rows <= CPU_CHUNK


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.clamp(-4, 4),
        lambda logits: logits + torch.arange(VOCABULARY),
        lambda logits: logits.index_fill(2, torch.tensor([0]), -1e4),
        lambda logits: logits.cumsum(1),
        lambda logits: F.pad(logits, (0, 3)),
    ],
    ids=["clamped", "shifted", "one token banned", "positions mixed", "more tokens"],
)
def test_a_model_that_does_more_to_its_logits_takes_the_plain_path(change, batch):
    model = build("llama")
    forward = model.forward
    model.forward = lambda **inputs: transformers.modeling_outputs.CausalLMOutput(logits=change(forward(**inputs)[0]))
    assert assert_equals_plain(model, batch).scaling is None


def test_a_hook_still_sees_all_logits(batch):
    model, shapes = build("llama"), []
    token_loss = assert_equals_plain(model, batch)
    for module in (model, model.lm_head):
        with module.register_forward_hook(lambda _, __, output: shapes.append(getattr(output, "logits", output).shape)):
            token_loss(*batch[:2])
    assert shapes == [(12, 70, VOCABULARY)] * 2


def test_a_retained_graph_and_a_batch_without_targets(batch):
    model, (inputs, targets, _) = build("gemma2"), batch
    token_loss, weights = TokenLoss(model), list(model.parameters())
    loss = token_loss(inputs, targets) / 7
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2)))
    nothing = token_loss(inputs, torch.full_like(targets, -100))
    assert nothing == 0 and not any(gradient.any() for gradient in torch.autograd.grad(nothing, weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_loss_is_taken_in_float32(dtype, batch):
    model, (inputs, targets, _) = build("gpt2").float(), batch
    with torch.autocast("cpu", dtype):
        loss, gradients = loss_and_gradients(model, lambda: TokenLoss(model)(inputs, targets))
        expected, expected_gradients = loss_and_gradients(model, lambda: plain(model, inputs, targets))
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected.item(), rel=1e-6)
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()
