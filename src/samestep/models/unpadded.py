"""Running a BERT-like encoder on a CPU without padding: a batch's texts lie end to end, and each attends to itself."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from samestep.engine.step import at_least_float32
from samestep.models.padding import COUNTED_FROM_PADDING

# Their positions are added to the embeddings, and only attention looks from one token to another.
KINDS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
ATTENTION = "samestep_unpadded"
STEPS = 2**16  # in which a probability of dropout is taken


def prepare(model: Any) -> None:
    """In place, if the model is of such a kind. It can still be called with padded texts."""
    config = model.config
    is_stock = type(model).__module__.startswith("transformers.models.") and config.model_type in KINDS
    if not is_stock or getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0):
        return
    transformers.AttentionInterface.register(ATTENTION, _attention)
    transformers.AttentionMaskInterface.register(ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
    if config._attn_implementation == "sdpa":
        model.set_attn_implementation(ATTENTION)
    for layer in model.modules():
        if type(layer) is nn.Dropout:
            layer.__class__ = QuickDropout


def token_states(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The last layer's, for texts that are padded on the right. Those of the padding mean nothing."""
    config = model.config
    if config._attn_implementation != ATTENTION or not tokens.is_cpu or torch.compiler.is_compiling():
        return model(input_ids=tokens, attention_mask=mask).last_hidden_state
    positions = mask.cumsum(1) - 1
    if config.model_type in COUNTED_FROM_PADDING:
        counts = tokens != config.pad_token_id
        positions = counts.cumsum(1) * counts + config.pad_token_id
    places = mask.flatten().nonzero()[:, 0]
    inputs = {"input_ids": tokens.flatten()[None, places], "position_ids": positions.flatten()[None, places]}
    if config.model_type != "distilbert":
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    states = model(**inputs, text_lengths=mask.sum(1).tolist()).last_hidden_state[0]
    return states.new_zeros(mask.numel(), states.shape[1]).index_copy(0, places, states).unflatten(0, mask.shape)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    text_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The three are 1 x heads x tokens x width. Neighbours of one length are taken as a batch."""
    if text_lengths is None:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    runs = [(len(list(texts)), length) for length, texts in groupby(text_lengths)]
    sizes = [texts * length for texts, length in runs]
    parts = (each[0].transpose(0, 1).split(sizes) for each in (query, key, value))
    found = []
    for shape, *three in zip(runs, *parts, strict=True):
        queries, keys, values = (each.unflatten(0, shape).transpose(1, 2) for each in three)
        attended = _attend(queries, keys, values, options["scaling"], options["dropout"])
        found.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(found)[None], None


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, p: float) -> torch.Tensor:
    if not p:
        return F.scaled_dot_product_attention(queries, keys, values, scale=scale)
    weights = at_least_float32((queries * scale) @ keys.mT).softmax(-1)
    return _dropout(weights, p).to(values.dtype) @ values


class QuickDropout(nn.Dropout):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.training and self.p and values.is_cpu and not torch.compiler.is_compiling():
            return _dropout(values, self.p)
        return super().forward(values)


def _dropout(values: torch.Tensor, p: float) -> torch.Tensor:
    """torch's own draws take a ninth of a small encoder's step. These are 16 bits each, from a seed that it draws."""
    dropped, count = round(p * STEPS), values.numel()
    if dropped == STEPS:
        return values * 0
    bits = np.random.PCG64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
    is_kept = torch.from_numpy(bits.view(np.uint16)[:count] >= dropped).view(values.shape)
    factors = is_kept.view(torch.uint8).to(torch.promote_types(values.dtype, torch.float32))
    return (values * factors.mul_(STEPS / (STEPS - dropped))).to(values.dtype)
