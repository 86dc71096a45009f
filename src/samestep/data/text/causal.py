"""What a language model learns from: running text, rows of text, prompt/completion pairs, instructions, or chats.

Each becomes token ids, and a flag for each token that says whether it is a target.
"""

import contextlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from samestep.data.samples import Samples, Subset
from samestep.data.tables.cells import has_half_a_character
from samestep.data.text.causal_formats import BLOCK
from samestep.data.text.causal_formats import read_split as read_split
from samestep.data.text.chat_template import ChatTemplate
from samestep.data.text.chats import PARAGRAPH, SECOND_START, Chat, read_chat, under_usual_names
from samestep.data.text.samples import Texts
from samestep.data.text.tokens import Encoded, all_token_ids, shortened
from samestep.errors import UserError

#: The target at positions that do not count, such as padding and prompts. It is `cross_entropy`'s `ignore_index`.
IGNORED = -100
DATE = "2025-01-01"  # for chat templates that print one. With the real date, the tokens would change overnight
READING = 5  # It is in the token cache's key. Raise it whenever some row gets other tokens or targets than before.
DROPPED = 64  # the most tokens to keep of those that the length limit cuts off a row


@dataclass
class Encoder:
    """It has a method for each format."""

    tokenizer: Any
    limit: int | None
    prompt_limit: int | None
    date: str | None = None  # what a chat template prints as today's. None: the real one

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date)

    @cached_property
    def start(self) -> list[int]:
        """The tokens that the tokenizer puts before each text. Most have one or none, and GLM's has two."""
        added, plain = (self.tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
        return added[: added.index(plain[0])] if plain and plain[0] in added else []

    def running(self, rows: list[list[str]]) -> Encoded:
        windows = [window for (text,) in rows for window in self._windows(all_token_ids(self.tokenizer, text))]
        given = len(self.start) or 1
        flags = {length: [0] * given + [1] * (length - given) for length in set(map(len, windows))}
        return Encoded(windows, types=[flags[len(window)] for window in windows], pieces=True)

    def text(self, rows: list[list[str]]) -> Encoded:
        remarks = Counter[str]()
        texts = [self._ended(self._started_once(tokens, remarks)) for tokens in self._ids([text for (text,) in rows])]
        return self._cut(texts, [[1] * len(tokens) for tokens in texts], remarks)

    def pairs(self, rows: list[list[Any]]) -> Encoded:
        """A prompt is a text, or a dict with an instruction and the columns that go with it."""
        remarks = Counter[str]()
        prompts = []
        for row in rows:
            with _naming(row):
                prompts.append(row[0] if isinstance(row[0], str) else _plain_prompt(read_chat(row[0]), remarks))
                _check_characters(prompts[-1])
        return self._joined(prompts, [row[1] for row in rows], remarks)

    def instructions(self, rows: list[list[Any]]) -> Encoded:
        """Alpaca's rows without a chat template. The output follows its prompt after an empty line."""
        remarks = Counter[str]()
        prompts, answers = [], []
        for row in rows:
            with _naming(row):
                chat = read_chat(row[0])
                answers.append(chat.messages.pop()["content"])
                prompts.append(_plain_prompt(chat, remarks) + PARAGRAPH)
                _check_characters(prompts[-1])
        encoded = self._joined(prompts, answers, remarks)
        for flags, answer in zip(encoded.types or (), answers, strict=True):
            if not answer:
                flags[:] = [0] * len(flags)
        return encoded

    def chat(self, rows: list[list[Any]]) -> Encoded:
        remarks = Counter[str]()
        template = self.template
        beginnings, answers = [], []
        for row in rows:
            with _naming(row):
                chat = read_chat(row[0], getattr(row, "padded", ()))
                text, spans = template.with_answers(chat)
                _check_characters(text)
            remarks.update(sorted(chat.remarks))
            beginnings.append(shortened(self.tokenizer, text, self.limit))
            answers.append(spans)
        found = self.tokenizer(beginnings, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        flags = [_flags(offsets, spans) for offsets, spans in zip(found["offset_mapping"], answers, strict=True)]
        return self._cut(found["input_ids"], flags, remarks)

    def prompts(self, rows: list[list[Any]], trained_on: str) -> Encoded:
        """The tokens that come before the answer in a row of the format `trained_on`. A long prompt keeps its end."""
        remarks = Counter[str]()
        ending = PARAGRAPH if trained_on == "instructions" else ""
        plain, rendered = {}, {}  # texts, by the positions of their rows
        for position, row in enumerate(rows):
            with _naming(row):
                text = None if trained_on == "chat" else _without_template(row[0], remarks)
                if text is None:
                    text = rendered[position] = self._rendered(row, remarks)
                else:
                    plain[position] = text + ending
                _check_characters(text)
        found = dict(zip(plain, self._opened([*plain.values()], remarks, keep_end=True), strict=True))
        found.update(zip(rendered, self._ids([*rendered.values()], special=False, keep_end=True), strict=True))
        prompts = [found[position] for position in range(len(rows))]
        cut = [False] * len(rows)
        for position, tokens in enumerate(prompts):
            if self.prompt_limit and len(tokens) > self.prompt_limit:
                is_started = position in plain or rendered[position].startswith(self.tokenizer.decode(self.start[:1]))
                start = self.start if is_started else []
                prompts[position] = start + tokens[len(start) - self.prompt_limit :]
                cut[position] = True
        return Encoded(prompts, cut=cut, remarks=remarks)

    def _rendered(self, row: list[Any], remarks: Counter[str]) -> str:
        """A plain text is a user's turn. A chat's last answer is left out."""
        cell = {"prompt": row[0]} if isinstance(row[0], str) else row[0]
        chat = read_chat(cell, getattr(row, "padded", ()))
        chat.drop_last_answer()
        text = self.template.prompt(chat)
        remarks.update(sorted(chat.remarks))
        return text

    def _windows(self, tokens: list[int]) -> Iterator[list[int]]:
        """Nothing predicts a window's first token. That is the start token, or else the last of the window before."""
        size = self.limit or BLOCK
        if not self.start:
            yield from (tokens[first : first + size] for first in range(0, len(tokens) - 1, size - 1))
            return
        first, room = 0, max(size - len(self.start), 1)
        while first < len(tokens):
            if self._starts_at(tokens, first):
                first += len(self.start)
            else:
                yield self.start + tokens[first : first + room]
                first += room

    def _joined(self, prompts: list[str], completions: list[str], remarks: Counter[str]) -> Encoded:
        """The two are tokenised apart, so that a prompt is the same tokens here and in `predict`."""
        rows, flags = [], []
        opened = self._opened(prompts, remarks, keep_end=False)
        for asked, answer in zip(opened, self._ids(completions, special=False), strict=True):
            if self._starts_at(answer, 0) and len(answer) > len(self.start):
                remarks[SECOND_START] += 1
                del answer[: len(self.start)]
            rows.append(asked + self._ended(answer))
            flags.append([0] * len(asked) + [1] * (len(rows[-1]) - len(asked)))
        return self._cut(rows, flags, remarks)

    def _opened(self, prompts: list[str], remarks: Counter[str], keep_end: bool) -> list[list[int]]:
        """Plain prompts, without the end-of-text token that some tokenizers add."""
        found = [self._started_once(tokens, remarks) for tokens in self._ids(prompts, keep_end=keep_end)]
        for tokens in found:
            if len(tokens) > 1 and tokens[-1] == self.tokenizer.eos_token_id:
                tokens.pop()
        return found

    def _ids(self, texts: Sequence[str], special: bool = True, keep_end: bool = False) -> list[list[int]]:
        """Of a very long text, only the beginning that a row keeps, or the end that a prompt keeps, and some more."""
        if not texts:
            return []
        limit = self.prompt_limit if keep_end else self.limit
        parts = [shortened(self.tokenizer, text, limit, keep_end) for text in texts]
        return self.tokenizer(parts, add_special_tokens=special, return_attention_mask=False)["input_ids"]

    def _started_once(self, tokens: list[int], remarks: Counter[str]) -> list[int]:
        """A text that was written with a chat template already has the start token that the tokenizer adds."""
        first, size = 0, len(self.start)
        while self._starts_at(tokens, first + size) and len(tokens) > first + 2 * size:
            first += size
        if first:
            remarks[SECOND_START] += 1
        return tokens[first:]

    def _starts_at(self, tokens: list[int], position: int) -> bool:
        return bool(self.start) and tokens[position : position + len(self.start)] == self.start

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, rows: list[list[int]], flags: list[list[int]], remarks: Counter[str]) -> Encoded:
        limit = self.limit or max(map(len, rows), default=0)
        return Encoded(
            [tokens[:limit] for tokens in rows],
            types=[[0, *row[1:limit]] for row in flags],  # Nothing predicts the first token.
            cut=[len(tokens) > limit for tokens in rows],
            dropped=[tokens[limit : limit + DROPPED] for tokens in rows],
            remarks=remarks,
        )


def _without_template(cell: Any, remarks: Counter[str]) -> str | None:
    """The prompt for a model that was not trained on chats. None for messages, which need the template anyway."""
    if not isinstance(cell, Mapping):
        return cell if isinstance(cell, str) else None
    row = under_usual_names(cell)
    if "messages" in row:
        return None
    if "prompt" in row:
        return row["prompt"] if isinstance(row["prompt"], str) else None
    chat = read_chat(row)
    chat.drop_last_answer()
    return _plain_prompt(chat, remarks)


def _plain_prompt(chat: Chat, remarks: Counter[str]) -> str:
    """An instruction, behind its system message and its history, as paragraphs."""
    if chat.tools or chat.options:
        raise UserError("tools and chat_template_kwargs need a chat template. Use an instruct model, task.format=chat.")
    remarks.update(sorted(chat.remarks))
    return PARAGRAPH.join(message["content"] for message in chat.messages)


def _flags(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[int]:
    """1 for each token that has a character in one of the spans."""
    flags = [0] * len(offsets)
    for start, end in spans:
        first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
        flags[first:last] = [1] * (last - first)
    return flags


def _check_characters(text: str) -> None:
    if has_half_a_character(text):
        raise UserError("it holds half of a character. Fix or remove the row.")


@contextlib.contextmanager
def _naming(row: list[Any]) -> Iterator[None]:
    """An error says which row it is about: by its file and line, or else by how it begins."""
    try:
        yield
    except UserError as error:
        where = getattr(row, "where", "") or f"the row {ascii(row[0])[:80]}"
        raise UserError(f"{where}: {error}") from error


class Targets(Texts):
    """A batch is the model's inputs and, at each position, the token to predict next or IGNORED."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.idle = len(self.without_target())
        if self.idle == len(self):
            raise UserError(f"{self.source_name} has no answer to learn from. Add some, or raise data.max_length.")

    def without_target(self) -> np.ndarray:
        return np.flatnonzero(np.maximum.reduceat(self.arrays["types"], self.arrays["ends"] - self.lengths) == 0)

    def answered(self) -> Samples:
        """The rows that have a target. The others would cost a forward pass, and take the place of one that teaches."""
        self.unanswered = self.idle
        if not self.idle:
            return self
        return Subset(self, np.delete(np.arange(len(self)), self.without_target()))

    def collate(self, samples: list[Any]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        inputs, _ = super().collate(samples)
        targets = inputs["input_ids"].masked_fill(inputs.pop("token_type_ids") == 0, IGNORED)
        return inputs, torch.nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED)

    def expected_weight(self, indices: np.ndarray) -> float:
        return float(sum(np.count_nonzero(self.arrays["types"][self.span(index)]) for index in indices))

    def notes(self) -> list[str]:
        notes = super().notes()
        if self.idle:
            fate = "are left out" if self.unanswered else "teach nothing"
            notes.append(f"{self.idle:,} rows of {self.source_name} have no answer within data.max_length, and {fate}")
        return notes
