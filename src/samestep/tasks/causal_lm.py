"""Finetuning a Hugging Face decoder. The loss is a sum over target tokens, so each counts the same in any batch."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from samestep.batching.loader import Step
from samestep.checkpoint.first_weights import card_of
from samestep.data.digests import digest
from samestep.data.embedded import docstrings
from samestep.data.samples import Samples
from samestep.data.text.causal import DATE, READING, Encoder, Targets
from samestep.data.text.causal_formats import read_inputs, read_split
from samestep.data.text.samples import ANSWER_TRUNCATED, TextBatch, Texts, list_source
from samestep.data.text.tokens import Source
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.metrics.perplexity import Perplexity
from samestep.models.text import LanguageModel
from samestep.models.text_files import read_template
from samestep.models.token_loss import TokenLoss, asks_for_balance, note_positions, without_balance
from samestep.tasks.bases import TextTask
from samestep.tasks.settings import BuiltInConfig


class CausalLM(TextTask):
    """`task=causal_lm`: finetuning a Hugging Face language model on chats, prompts with completions, or text.

    A batch is (inputs, targets). `targets` holds the next token at each position, or `IGNORED`.
    """

    def __init__(self, config: BuiltInConfig, card: dict[str, Any] | None = None) -> None:
        super().__init__(config, card)
        self.is_restored = card is not None

    @cached_property
    def source(self) -> LanguageModel:
        """The `TextModel` for `model.name`, which holds the tokenizer and builds the network."""
        source = LanguageModel(self.config.model, self.card, trust=self.config.trust_checkpoint)
        self.settle_length(source)
        if not self.is_restored:  # A checkpoint holds its template, and may not choose a file to be read.
            self._settle_template(source.tokenizer)
        if "chat_template" in self.card:
            source.tokenizer.chat_template = self.card["chat_template"]["text"]
        return source

    def _settle_template(self, tokenizer: Any) -> None:
        """That of model.chat_template, or else the one that was given to the run which this one continues."""
        config = self.config
        earlier = self.resumed_card or card_of(config.init_from, config.trust_checkpoint)
        held = earlier.get("chat_template")
        name = config.model.chat_template and str(config.model.chat_template)
        is_same = held and held["name"] == name
        if name and not (is_same and not Path(name).expanduser().exists()):
            given = {"name": name, "text": read_template(name, tokenizer, config.model.trust_remote_code)}
            if self.resumed_card and is_same and given != held:
                raise UserError(
                    f"cannot resume: the template in model.chat_template={name} has changed. Undo that, or start "
                    "from this run's weights in a new run_dir, with init_from."
                )
            self.card["chat_template"] = given
        elif held:
            self.card["chat_template"] = held

    @cached_property
    def encoder(self) -> Encoder:
        limit = self.source.limit(self.config.data.max_length)
        room = self.source.limit(None)
        for_prompts = room and max(room - self.config.task.max_new_tokens, room // 2)
        date = self.card.setdefault("date", DATE) if self._prints_a_date() else None
        return Encoder(self.source.tokenizer, limit, for_prompts, date)

    def _prints_a_date(self) -> bool:
        return "strftime_now" in str(self.source.tokenizer.chat_template)

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        if "chat_template" in self.card:
            yield self._describe_template(f"model.chat_template={self.card['chat_template']['name']}")
        if self.card.get("date") and self.card.get("format") == "chat":
            yield f"note     the chat template prints a date, which is always {self.card['date']}"
        if not self.card.get("balancing_loss", True) and asks_for_balance(self.source.config):
            yield "warning: this run began without the experts' balancing loss, and goes on so. A new run adds it."

    def _describe_template(self, given: str) -> str:
        if self.card.get("format") != "chat":
            return f"warning: {given} is not trained on, because the rows are not read as chats. See task.format."
        split = self.encoder.template.split_markers()
        if split:
            return f"warning: {given} writes {', '.join(split)}, which the tokenizer of model.name reads as plain text."
        return f"note     chats are written with {given}"

    def _key(self, rows: Source, *more: object) -> str:
        """Of the token cache. With the real date, a run's tokens are only there, so its key never changes."""
        if "chat_template" in self.card:
            more = (*more, repr(self.card["chat_template"]["text"]))
        if "date" in self.card and self.card["date"] is None:
            return digest(rows.key, self.source.digest, *more)
        return digest(rows.key, self.source.digest, *more, self.encoder.date, READING)

    def read(self, split: str) -> Samples | None:
        """Return the rows of `split` under `data.root`, or the built-in data if that is not set."""
        data = self.config.data
        if data.root is None and split == "train":
            return self.tokenise(list_source("the built-in data", [[text] for text, _ in docstrings()]), "text")
        has_template = bool(self.source.tokenizer.chat_template)
        found = read_split(data, split, self.config.task.format, has_template, self._kept_format())
        return self.tokenise(*found) if found else None

    def _kept_format(self) -> str | None:
        """A run that keeps its format is scored on a `text` beside better columns, but learns no more of it."""
        if not self.card.get("keeps_format"):
            return None
        if self.is_restored:
            return self.card.get("format")
        form = (self.resumed_card or {}).get("format")
        return None if form == "text" else form

    def tokenise(self, rows: Source, form: str) -> Samples:
        """Tokenise `rows` and return them as samples.

        `form` says what a row holds: "text" for [text], "pairs" for [prompt, completion], "chat" for [list of
        messages], or "running" for a block of a longer text. Alpaca's "instructions" are read as chats if the model has
        a chat template.
        """
        if form == "instructions" and self.source.tokenizer.chat_template and self.config.task.format != "pairs":
            form = "chat"
        if "format" not in self.card:
            self._settle_format(form)
        rows = rows._replace(key=self._key(rows, self.encoder.limit, form))
        targets = Targets(
            rows, getattr(self.encoder, form), self.source.tokenizer, self.config.data.cache_dir, pad_left=False
        )
        self.source.vocabulary.note(targets.arrays)
        return targets if self.card.get("keeps_unanswered") else targets.answered()

    def _settle_format(self, form: str) -> None:
        """Generation must stop at the marker with which the model learns to end an answer."""
        self.card["format"] = form
        if form == "chat":
            stops = list(self.source.stops)
            self.source.stops = self.card["stops"] = sorted({*stops, *self.encoder.template.stops(stops)})

    def prepare_baseline(self, with_data: bool) -> list[str]:
        """Without data to tell the format, prompts go through the chat template if the model has one."""
        if not (with_data and any(self.read(split) for split in ("train", "val", "test"))):
            usual = "chat" if self.source.tokenizer.chat_template else "pairs"
            self._settle_format(usual if self.config.task.format == "auto" else self.config.task.format)
        return []

    def read_inputs(self, path: str) -> Samples:
        data, form = self.config.data, self.card["format"]
        rows = read_inputs(data, path, form, self.config.task.format)
        rows = rows._replace(key=self._key(rows, self.encoder.prompt_limit, "prompts", form))
        encode = partial(self.encoder.prompts, trained_on=form)
        return Texts(rows, encode, self.source.tokenizer, data.cache_dir, pad_left=True)

    def batch_of(self, items: Sequence[Any]) -> Any:
        encoded = self.encoder.prompts([[item] for item in items], self.card["format"])
        inputs = self.source.tokenizer.pad({"input_ids": encoded.tokens}, padding_side="left", return_tensors="pt")
        return TextBatch(dict(inputs), list(encoded.cut))

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the language model of `model.name`."""
        return self.source.build("AutoModelForCausalLM", pretrained, {})

    @cached_property
    def token_loss(self) -> TokenLoss:
        """Call it as `self.token_loss(inputs, targets)` to get the summed cross-entropy of the target tokens.

        Where the model allows, it avoids holding the logits of all tokens in memory at once.
        """
        return TokenLoss(self.model, bool(self.config.strategy.compile), balances=self.card.get("balancing_loss", True))

    def measure(self, batch: Any) -> Outcome:
        """Return the loss summed over the target tokens, with their number as its weight."""
        inputs, targets = batch
        loss, count = self.token_loss(inputs, targets), (targets >= 0).sum()
        return Outcome(loss, count, loss.detach(), count)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if isinstance(batch, Step):
            for here, there in zip(batch.micro_batches, moved.micro_batches, strict=True):
                match here.batch:
                    case (_, torch.Tensor() as targets):  # A subclass may have batches of another form.
                        note_positions(targets, there.batch[1])
        return moved

    def metrics(self) -> dict[str, Metric]:
        """Return the perplexity."""
        return {"perplexity": Perplexity()}

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        """Greedy. The confidence is the geometric mean of the chosen tokens' probabilities."""
        inputs, chosen = batch[0], []
        model: Any = self.model

        def note(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            chosen.append(scores.float().log_softmax(1).amax(1))
            return scores

        start, room = inputs["input_ids"].shape[1], self.source.limit(None)
        most = min(self.config.task.max_new_tokens, room // 2 if room else 10**9)
        sharded = self.config.strategy.name == "fsdp"  # Its ranks must make equally many forward passes.
        with without_balance(model.config):
            whole = model.generate(**inputs, max_new_tokens=most, logits_processor=[note], synced_gpus=sharded)
        tokens = whole[:, start:]
        # `written` marks each answer's tokens, up to and with its first stop token. Padding follows.
        stops = torch.isin(tokens, tokens.new_tensor(self.card["stops"]))
        written = stops.cumsum(1) - stops.long() == 0
        confidence = (torch.stack(chosen, 1)[:, : tokens.shape[1]] * written).sum(1) / written.sum(1)
        answers = [row[kept].tolist() for row, kept in zip(tokens, written & ~stops, strict=True)]
        texts = self.source.tokenizer.batch_decode(answers, skip_special_tokens=True)
        unfinished = ~stops.any(1)
        return {"prediction": texts, "confidence": confidence.exp().tolist(), ANSWER_TRUNCATED: unfinished.tolist()}

    def export(self, folder: Path) -> Outputs:
        with without_balance(getattr(self.model, "config", None)):  # The export is for generating.
            return self.source.export(self.model, folder)

    def export_adapter(self, folder: Path) -> Outputs:
        return self.source.export_adapter(self.model, folder)
