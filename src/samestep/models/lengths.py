"""The most tokens that a Hugging Face model takes."""

from typing import Any

AUTO_LENGTH = 4096  # the most that data.max_length=auto stands for
POSITION_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# These number their positions from the one after the padding token's id, so RoBERTa's 514 hold 512 tokens.
COUNTED_FROM_PADDING = (
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "layoutlmv3",
    "lilt",
    "longformer",
    "luke",
    "markuplm",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


def length_limit(config: Any, tokenizer: Any, max_length: int | str | None) -> int | None:
    """`max_length`, or less where the model or its tokenizer takes fewer. None if nothing sets a limit."""
    asked = AUTO_LENGTH if max_length == "auto" else max_length
    text = config.get_text_config()
    positions = [(getattr(text, field, None) or 0) - _unused_positions(text) for field in POSITION_FIELDS]
    limits: list[Any] = [asked, tokenizer.model_max_length, *positions]
    return min((limit for limit in limits if limit and 0 < limit < 10**9), default=None)


def _unused_positions(config: Any) -> int:
    if config.model_type == "mpnet":  # Its embeddings take 1 for the padding token's id, whatever the config says.
        return 2
    if config.model_type in COUNTED_FROM_PADDING:
        return config.pad_token_id + 1
    return 0
