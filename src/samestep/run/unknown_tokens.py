"""Telling that a model's tokenizer cannot read the data, as an English one cannot read Chinese."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samestep.data.samples import Samples, spread
from samestep.data.subsets import origin
from samestep.data.text.samples import Texts

TOLERATED = 0.1  # the share of unknown tokens. English with some emoji and foreign names stays well below it
BLOCK, MOST_BLOCKS = 4096, 256  # a large file is judged by so many evenly spaced blocks of tokens


def unknown_tokens(splits: Mapping[str, Samples], model_name: object) -> list[str]:
    """A warning that covers each file with too many, or none."""
    files = {whole.source_name: whole for whole in map(origin, splits.values()) if isinstance(whole, Texts)}
    shares = []
    for name, texts in files.items():
        share = _unknown_share(texts)
        if share > TOLERATED:
            shares.append(f"{share:.0%} of the tokens of {name.rpartition('/')[2]}")
    if not shares:
        return []
    return [
        f"warning: {' and '.join(shares)} are unknown to the tokenizer of model.name={model_name}, so the model "
        "cannot tell those words apart. Choose a model.name for the data's language, or a multilingual one."
    ]


def _unknown_share(texts: Texts) -> float:
    """Among the text's own tokens, and so without such as [CLS]."""
    tokenizer, tokens = texts.tokenizer, texts.arrays["tokens"]
    unknown = _unknown_id(tokenizer)
    if unknown is None:
        return 0
    starts = BLOCK * spread(-(-len(tokens) // BLOCK), MOST_BLOCKS)
    sample = np.concatenate([tokens[start : start + BLOCK] for start in starts])
    count = int(np.count_nonzero(sample == unknown))
    known = int(np.count_nonzero(~np.isin(sample, [unknown, *tokenizer.all_special_ids])))
    return count / max(count + known, 1)


def _unknown_id(tokenizer: Any) -> int | None:
    """GPT-2's tokenizer knows every byte, and names its end-of-text token as the unknown one."""
    vocabulary = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    token = getattr(vocabulary, "unk_token", None) or getattr(tokenizer, "unk_token", None)
    if token is None or token in (tokenizer.eos_token, tokenizer.bos_token):
        return None
    return tokenizer.convert_tokens_to_ids(token)
