"""Fitting texts to a Hugging Face model: the padding token and side, and the most tokens that it takes.

A padding token and side with which a text's logits do not depend on its batch.

transformers numbers a row's positions from its left edge, whatever the mask says. And a decoder's classifier reads
the last token that is not its config's `pad_token_id`, whatever the tokenizer has padded with.
"""

from typing import Any

import transformers

from samestep.errors import UserError

NEW_TOKEN = "<pad>"
# Beside those with `rope_parameters`, these give the same logits when a text is moved to the right.
RELATIVE_POSITIONS = ("bloom", "codegen", "gptj", "jamba", "mpt", "mt5", "opt", "t5", "umt5", "xlnet")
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


class Padding:
    """It sets the tokenizer and the config in place."""

    def __init__(self, config: Any, tokenizer: Any, rows: int | None, keeps: bool) -> None:
        """`rows` are those of the embeddings, if they cannot grow. If it `keeps`, it changes only what is wrong."""
        self.config, self.tokenizer, self.rows, self.keeps = config, tokenizer, rows, keeps
        self.text = config.get_text_config()
        self.of_config = getattr(self.text, "pad_token_id", None)
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    def for_classification(self, given: bool) -> None:
        """`given` says that the config's id is the user's."""
        is_decoder = type(self.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_decoder and not self.config.is_encoder_decoder:
            self._share_token(given)
        else:
            self.choose_token()
        is_rotary = is_decoder and getattr(self.text, "rope_parameters", None)
        if getattr(self.config, "summary_type", None) == "last":  # XLNet reads a row's last position.
            self.set_side("left")
        elif not (self.keeps and (is_rotary or self.text.model_type in RELATIVE_POSITIONS)):
            self.set_side("right")

    def apply(self, model: Any) -> None:
        """Once the model's embeddings have a row for the token."""
        model.config.get_text_config().pad_token_id = self.text.pad_token_id

    def _share_token(self, given: bool) -> None:
        """A head that was trained with the config's id keeps it. That of an ordinary token would hide a text's end."""
        if given and not self.keeps and self.of_config not in {None, *self.special}:
            raise UserError(
                f"model.options.pad_token_id={self.of_config} is no special token of the tokenizer. Leave it out."
            )
        has_head = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ())
        stays = self.of_config in self.special and (given or has_head or self.keeps)
        self.choose_token(self.of_config if stays else None)
        self._set_in_config()

    def choose_token(self, preferred: int | None = None) -> None:
        """An encoder keeps its config's id, from which RoBERTa counts its positions."""
        tokenizer = self.tokenizer
        others = sorted(self.special, key=lambda token: (token != self.of_config, token == tokenizer.unk_token_id))
        tokens = [preferred, tokenizer.pad_token_id, tokenizer.eos_token_id, *others]
        usable = [token for token in tokens if token is not None and (self.rows is None or token < self.rows)]
        if usable:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(usable[0])
        else:
            tokenizer.add_special_tokens({"pad_token": NEW_TOKEN})
        if self.of_config is None or self.of_config >= getattr(self.text, "vocab_size", self.of_config + 1):
            self._set_in_config()

    def _set_in_config(self) -> None:
        self.config.pad_token_id = self.text.pad_token_id = self.tokenizer.pad_token_id

    def set_side(self, side: str) -> None:
        if side != self.tokenizer.padding_side:  # Only what it was made with is saved.
            self.tokenizer.padding_side = self.tokenizer.init_kwargs["padding_side"] = side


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
