"""What a language model learns from: running text, rows of text, prompt/completion pairs, or chats.

Each becomes token ids, and a flag for each token that says whether it is a target.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError

from samestep.data.digests import digest
from samestep.data.settings import ChatSettings
from samestep.data.tables import Table
from samestep.data.tables.columns import MissingColumn
from samestep.data.text.long_texts import all_token_ids, shortened
from samestep.data.text.samples import Texts, table_source
from samestep.data.text.tokens import Encoded, Source, file_digest
from samestep.errors import UserError

IGNORED = -100  # cross_entropy's ignore_index
DATE = "2025-01-01"  # for chat templates that print one. With the real date, the tokens would change overnight
BLOCK = 2**18  # characters of running text that are tokenised together


def _columns(data: ChatSettings) -> dict[str, list[Any]]:
    return {
        "chat": [data.messages_column],
        "pairs": [data.prompt_column, data.completion_column],
        "text": [data.text_column],
        "prompts": [(data.messages_column, data.prompt_column, data.text_column)],
    }


def find_format(table: Table, data: ChatSettings, chosen: str) -> str:
    """The first whose columns the table has."""
    forms = ("chat", "pairs", "text")
    if chosen not in ("auto", *forms):
        raise UserError(f"task.format={chosen} is not allowed. It must be auto, {', '.join(forms)}.")
    if table.suffix == ".txt" and chosen in ("auto", "text"):
        return "running"
    for form in forms if chosen == "auto" else [chosen]:
        try:
            next(table.rows(*_columns(data)[form], nested=form == "chat"))
            return form
        except MissingColumn as error:
            found = error.found
    raise UserError(
        f"{table.path} needs a column {data.messages_column!r}, or {data.prompt_column!r} and "
        f"{data.completion_column!r}, or {data.text_column!r}. It has: {found}. Choose with data.messages_column, "
        "data.prompt_column, data.completion_column or data.text_column."
    )


def read_rows(table: Table, data: ChatSettings, form: str) -> Source:
    """A .txt file is running text to learn from, or a prompt on each line."""
    if table.suffix == ".txt" and form in ("running", "prompts"):
        lines = lambda: ([line.rstrip("\n")] for line in table.lines() if line.strip())  # noqa: E731
        key = digest(file_digest(table.path), repr(table.dialect))
        return Source(table.path, key, lines if form == "prompts" else lambda: _blocks(table), table.notes)
    return table_source(table, *_columns(data)[form], nested=form in ("chat", "prompts"))


def _blocks(table: Table) -> Iterator[list[str]]:
    block = ""
    for line in table.lines():
        block += line
        if len(block) > BLOCK:
            yield [block]
            block = ""
    if block.strip():
        yield [block]


@dataclass
class Encoder:
    """It has a method for each format."""

    tokenizer: Any
    limit: int | None
    prompt_limit: int | None
    date: str | None = None  # what a chat template prints as today's. None: the real one

    def running(self, rows: list[list[str]]) -> Encoded:
        """Windows overlap by one token, as nothing predicts a window's first."""
        size, blocks = self.limit or BLOCK, (all_token_ids(self.tokenizer, text) for (text,) in rows)
        windows = [tokens[start : start + size] for tokens in blocks for start in range(0, len(tokens) - 1, size - 1)]
        flags = {length: [0, *[1] * (length - 1)] for length in set(map(len, windows))}
        return Encoded(windows, 0, [flags[len(window)] for window in windows])

    def text(self, rows: list[list[str]]) -> Encoded:
        texts = [self._ended(tokens) for tokens in self._ids([text for (text,) in rows])]
        return self._cut(texts, [[1] * len(tokens) for tokens in texts])

    def pairs(self, rows: list[list[str]]) -> Encoded:
        """The two are tokenised apart, so that a prompt is the same tokens here and in `predict`."""
        prompts = self.prompts([row[0] for row in rows], chat=False, whole=True).tokens
        answers = [self._ended(tokens) for tokens in self._ids([row[1] for row in rows], special=False)]
        both = list(zip(prompts, answers, strict=True))
        return self._cut([p + a for p, a in both], [[0] * len(p) + [1] * len(a) for p, a in both])

    def chat(self, rows: list[list[Any]]) -> Encoded:
        chats = [_messages(cell) for (cell,) in rows]
        texts = [self._render(messages) for messages in chats]
        beginnings = [shortened(self.tokenizer, text, self.limit) for text in texts]
        found = self.tokenizer(beginnings, add_special_tokens=False, return_offsets_mapping=True)
        flags = []
        for messages, text, offsets in zip(chats, texts, found["offset_mapping"], strict=True):
            turns = [turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"]
            spans = [self._answer(messages, turn, text) for turn in turns]
            flags.append([int(any(start < last and first < end for start, end in spans)) for first, last in offsets])
        return self._cut(found["input_ids"], flags)

    def prompts(self, cells: Sequence[Any], chat: bool, whole: bool = False) -> Encoded:
        """A chat's last answer is left out. A prompt that is too long keeps its end."""
        end = not whole
        if chat or not all(isinstance(cell, str) for cell in cells):
            chats = [_messages(cell, or_question=True) for cell in cells]
            asked = [messages[:-1] if messages[-1]["role"] == "assistant" else messages for messages in chats]
            prompts = self._ids([self._render(messages, prompt=True) for messages in asked], False, keep_end=end)
        else:
            found = self._ids(cells, keep_end=end)
            prompts = [ids[:-1] if ids[1:][-1:] == [self.tokenizer.eos_token_id] else ids for ids in found]
        kept = prompts if whole or not self.prompt_limit else [tokens[-self.prompt_limit :] for tokens in prompts]
        return Encoded(kept, sum(len(a) < len(b) for a, b in zip(kept, prompts, strict=True)))

    def _answer(self, messages: list[dict[str, Any]], turn: int, text: str) -> tuple[int, int]:
        """Where a turn's answer and its end marker lie in the rendered chat."""
        before, through = self._render(messages[:turn], prompt=True), self._render(messages[: turn + 1])
        if text.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # Some templates render a turn differently once another follows it.
        content = (messages[turn].get("content") or "").strip()
        start = text.find(content, len(before[: _shared(before, text)].rstrip()))
        if start < 0 or not content:
            raise UserError(f"the chat template changes the answer {content[:60]!r}. Use prompt/completion pairs.")
        end = start + len(content)
        return start, end + _shared(through.rpartition(content)[2], text[end:])

    def _render(self, messages: list[dict[str, Any]], prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UserError("model.name has no chat template. Choose an instruct model, or prompt/completion pairs.")
        try:
            options = {"chat_template": self._dated_template, "add_generation_prompt": prompt}
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses {str(messages)[:120]}: {error}. Mend that chat.") from error

    @cached_property
    def _dated_template(self) -> str | None:
        """The date is written into the template's text, because transformers passes it no function of ours."""
        if not self.date:
            return None
        day, call = datetime.fromisoformat(self.date), r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
        return re.sub(call, lambda found: repr(day.strftime(found[2])), self.tokenizer.get_chat_template())

    def _ids(self, texts: Sequence[str], special: bool = True, keep_end: bool = False) -> list[list[int]]:
        """Of a very long text, only the beginning that a row keeps, or the end that a prompt keeps, and some more."""
        limit = self.prompt_limit if keep_end else self.limit
        parts = [shortened(self.tokenizer, text, limit, keep_end) for text in texts]
        return self.tokenizer(parts, add_special_tokens=special, return_attention_mask=False)["input_ids"]

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, rows: list[list[int]], flags: list[list[int]]) -> Encoded:
        truncated = sum(len(tokens) > self.limit for tokens in rows) if self.limit else 0
        return Encoded([row[: self.limit] for row in rows], truncated, [[0, *row[1 : self.limit]] for row in flags])


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def _messages(cell: Any, or_question: bool = False) -> list[dict[str, Any]]:
    """From a list, or from its JSON in a CSV cell."""
    try:
        messages = json.loads(cell) if isinstance(cell, str) else cell
        if isinstance(messages, list) and messages and all("content" in turn and turn["role"] for turn in messages):
            return [{key: value for key, value in turn.items() if value is not None} for turn in messages]
    except (ValueError, TypeError, KeyError):
        pass
    if or_question and isinstance(cell, str):
        return [{"role": "user", "content": cell}]
    raise UserError(f'the chat {str(cell)[:120]} is not a list of {{"role": ..., "content": ...}}. Mend that row.')


class Targets(Texts):
    """A batch is the model's inputs and, at each position, the token to predict next or IGNORED."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.idle = len(self) - int(np.maximum.reduceat(self.arrays["types"], self.arrays["ends"] - self.lengths).sum())
        if self.idle == len(self):
            raise UserError(f"{self.source_name} has no answer to learn from. Add some, or raise data.max_length.")

    def collate(self, samples: list[Any]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        inputs, _ = super().collate(samples)
        targets = inputs["input_ids"].masked_fill(inputs.pop("token_type_ids") == 0, IGNORED)
        return inputs, torch.nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED)

    def expected_weight(self, indices: np.ndarray) -> float:
        spans = (self.load(index, augment=False)[0] for index in indices)
        return float(sum(np.count_nonzero(self.arrays["types"][span]) for span in spans))

    def notes(self) -> list[str]:
        idle = f"{self.idle:,} rows of {self.source_name} have no answer within data.max_length, and teach nothing"
        return [*super().notes(), idle] if self.idle else super().notes()
