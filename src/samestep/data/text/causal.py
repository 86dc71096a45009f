"""What a language model learns from: running text, rows of text, prompt/completion pairs, instructions, or chats.

Each becomes token ids, and a flag for each token that says whether it is a target.
"""

import contextlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from samestep.data.samples import Samples
from samestep.data.subsets import Subset
from samestep.data.text.causal_formats import BLOCK
from samestep.data.text.causal_formats import find_format as find_format
from samestep.data.text.causal_formats import read_rows as read_rows
from samestep.data.text.causal_formats import read_split as read_split
from samestep.data.text.chat_template import ChatTemplate
from samestep.data.text.chats import PARAGRAPH, SECOND_START, Chat, read_chat, under_usual_names
from samestep.data.text.long_texts import all_token_ids, shortened
from samestep.data.text.samples import Texts
from samestep.data.text.tokens import Encoded
from samestep.errors import UserError

IGNORED = -100  # cross_entropy's ignore_index
DATE = "2025-01-01"  # for chat templates that print one. With the real date, the tokens would change overnight
READING = 5  # It is in the token cache's key. Raise it whenever some row gets other tokens or targets than before.
DROPPED = 64  # the most tokens to keep of those that the length limit cuts off a row


class _Findings:
    """What there is to say about some rows, as in `Encoded`."""

    def __init__(self) -> None:
        self.remarks: Counter[str] = Counter()

    def add(self, chat: Chat) -> None:
        self.remarks.update(sorted(chat.remarks))

    def add_encoded(self, encoded: Encoded) -> None:
        self.remarks.update(encoded.remarks)

    def add_second_start(self) -> None:
        self.remarks[SECOND_START] += 1

    def attached_to(self, encoded: Encoded) -> Encoded:
        return encoded._replace(remarks=dict(self.remarks))


class _Cells(list[Any]):
    """Prompts with the rows that they come from. An override of `Encoder.prompts` may pass on a plain list."""

    rows: Sequence[list[Any]] = ()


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
        return Encoded(windows, 0, [flags[len(window)] for window in windows], pieces=True)

    def text(self, rows: list[list[str]]) -> Encoded:
        findings = _Findings()
        texts = [self._ended(self._started_once(tokens, findings)) for tokens in self._ids([text for (text,) in rows])]
        return findings.attached_to(self._cut(texts, [[1] * len(tokens) for tokens in texts]))

    def pairs(self, rows: list[list[Any]]) -> Encoded:
        """A prompt is a text, or a dict with an instruction and the columns that go with it."""
        findings, prompts = _Findings(), []
        for row in rows:
            with _naming(row):
                prompts.append(row[0] if isinstance(row[0], str) else _plain_prompt(read_chat(row[0]), findings))
        return self._joined(prompts, [row[1] for row in rows], findings)

    def instructions(self, rows: list[list[Any]]) -> Encoded:
        """Alpaca's rows without a chat template. The output follows its prompt after an empty line."""
        findings, prompts, answers = _Findings(), [], []
        for row in rows:
            with _naming(row):
                chat = read_chat(row[0])
                answers.append(chat.messages.pop()["content"])
                prompts.append(_plain_prompt(chat, findings) + PARAGRAPH)
        encoded = self._joined(prompts, answers, findings)
        both = zip(encoded.types or (), answers, strict=True)
        return encoded._replace(types=[flags if answer else [0] * len(flags) for flags, answer in both])

    def chat(self, rows: list[list[Any]]) -> Encoded:
        findings, template, rendered = _Findings(), self.template, []
        for row in rows:
            with _naming(row):
                chat = read_chat(row[0], getattr(row, "padded", ()))
                rendered.append(template.with_answers(chat))
                rendered[-1].text.encode()
            findings.add(chat)
        beginnings = [shortened(self.tokenizer, text, self.limit) for text, _ in rendered]
        found = self.tokenizer(beginnings, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        flags = [_flags(offsets, spans) for offsets, (_, spans) in zip(found["offset_mapping"], rendered, strict=True)]
        return findings.attached_to(self._cut(found["input_ids"], flags))

    def prompt_rows(self, rows: list[list[Any]], trained_on: str) -> Encoded:
        """The tokens that come before the answer in a row of the format `trained_on`."""
        findings, cells = _Findings(), _Cells()
        cells.rows, ending = rows, PARAGRAPH if trained_on == "instructions" else ""
        for row in rows:
            with _naming(row):
                text = None if trained_on == "chat" else _without_template(row[0], findings)
            cells.append(row[0] if text is None else text + ending)
        encoded = self.prompts(cells, trained_on == "chat")
        findings.add_encoded(encoded)
        return findings.attached_to(encoded)

    def prompts(self, cells: Sequence[Any], chat: bool, whole: bool = False) -> Encoded:
        """`chat` says whether a plain text is a user's turn. A chat's last answer is left out.

        A prompt that is not kept `whole` keeps its end. Those of pairs and of `predict` all pass through here.
        """
        findings, texts = _Findings(), []
        templated = [chat or not isinstance(cell, str) for cell in cells]
        rows = getattr(cells, "rows", ()) or [[cell] for cell in cells]
        for cell, row, is_chat in zip(cells, rows, templated, strict=True):
            with _naming(row):
                texts.append(self._rendered(cell, getattr(row, "padded", ()), findings) if is_chat else cell)
                texts[-1].encode()
        plain = [text for text, is_chat in zip(texts, templated, strict=True) if not is_chat]
        chats = [text for text, is_chat in zip(texts, templated, strict=True) if is_chat]
        of_plain, of_chats = iter(self._opened(plain, findings, not whole)), iter(self._ids(chats, False, not whole))
        prompts, cut, limit = [], [], None if whole else self.prompt_limit
        for text, is_chat in zip(texts, templated, strict=True):
            tokens = next(of_chats if is_chat else of_plain)
            cut.append(bool(limit and len(tokens) > limit))
            if limit and cut[-1]:
                start = self.start if self._is_started(text, is_chat) else []
                tokens = start + tokens[len(start) - limit :]
            prompts.append(tokens)
        return findings.attached_to(Encoded(prompts, sum(cut), cut=cut))

    def _is_started(self, text: str, templated: bool) -> bool:
        return not templated or text.startswith(self.tokenizer.decode(self.start[:1]))

    def _rendered(self, cell: Any, padded: Collection[str], findings: _Findings) -> str:
        chat = read_chat({"prompt": cell} if isinstance(cell, str) else cell, padded)
        chat.drop_last_answer()
        text = self.template.prompt(chat)
        findings.add(chat)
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

    def _joined(self, prompts: list[str], completions: list[str], findings: _Findings) -> Encoded:
        """The two are tokenised apart, so that a prompt is the same tokens here and in `predict`."""
        rows, flags = [], []
        opened = self.prompts(prompts, chat=False, whole=True)
        findings.add_encoded(opened)
        for asked, answer in zip(opened.tokens, self._ids(completions, special=False), strict=True):
            if self._starts_at(answer, 0) and len(answer) > len(self.start):
                findings.add_second_start()
                del answer[: len(self.start)]
            rows.append(asked + self._ended(answer))
            flags.append([0] * len(asked) + [1] * (len(rows[-1]) - len(asked)))
        return findings.attached_to(self._cut(rows, flags))

    def _opened(self, prompts: list[str], findings: _Findings, keep_end: bool = False) -> list[list[int]]:
        """Plain prompts, without the end-of-text token that some tokenizers add."""
        found = (self._started_once(tokens, findings) for tokens in self._ids(prompts, keep_end=keep_end))
        return [tokens[:-1] if tokens[1:][-1:] == [self.tokenizer.eos_token_id] else tokens for tokens in found]

    def _ids(self, texts: Sequence[str], special: bool = True, keep_end: bool = False) -> list[list[int]]:
        """Of a very long text, only the beginning that a row keeps, or the end that a prompt keeps, and some more."""
        if not texts:
            return []
        limit = self.prompt_limit if keep_end else self.limit
        parts = [shortened(self.tokenizer, text, limit, keep_end) for text in texts]
        return self.tokenizer(parts, add_special_tokens=special, return_attention_mask=False)["input_ids"]

    def _started_once(self, tokens: list[int], findings: _Findings) -> list[int]:
        """A text that was written with a chat template already has the start token that the tokenizer adds."""
        first, size = 0, len(self.start)
        while self._starts_at(tokens, first + size) and len(tokens) > first + 2 * size:
            first += size
        if first:
            findings.add_second_start()
        return tokens[first:]

    def _starts_at(self, tokens: list[int], position: int) -> bool:
        return bool(self.start) and tokens[position : position + len(self.start)] == self.start

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, rows: list[list[int]], flags: list[list[int]]) -> Encoded:
        limit = self.limit
        dropped = [tokens[limit : limit + DROPPED] if limit else [] for tokens in rows]
        kept, kept_flags = [tokens[:limit] for tokens in rows], [[0, *row[1:limit]] for row in flags]
        cut = list(map(bool, dropped))
        return Encoded(kept, sum(cut), kept_flags, dropped=dropped, cut=cut)


def _without_template(cell: Any, findings: _Findings) -> str | None:
    """The prompt for a model that was not trained on chats. None for messages, which need the template anyway."""
    if not isinstance(cell, Mapping):
        return cell if isinstance(cell, str) else None
    row = under_usual_names(cell)
    if "messages" in row or "prompt" in row:
        return row["prompt"] if "messages" not in row and isinstance(row["prompt"], str) else None
    chat = read_chat(row)
    chat.drop_last_answer()
    return _plain_prompt(chat, findings)


def _plain_prompt(chat: Chat, findings: _Findings) -> str:
    """An instruction, behind its system message and its history, as paragraphs."""
    if chat.tools or chat.options:
        raise UserError("tools and chat_template_kwargs need a chat template. Use an instruct model, task.format=chat.")
    findings.add(chat)
    return PARAGRAPH.join(message["content"] for message in chat.messages)


def _flags(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> list[int]:
    """1 for each token that has a character in one of the spans."""
    flags = [0] * len(offsets)
    for start, end in spans:
        first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
        flags[first:last] = [1] * (last - first)
    return flags


@contextlib.contextmanager
def _naming(row: list[Any]) -> Iterator[None]:
    """An error says which row it is about: by its file and line, or else by how it begins."""
    try:
        yield
    except (UserError, UnicodeEncodeError) as error:
        where = getattr(row, "where", "") or f"the row {ascii(row[0])[:80]}"
        cause = error if isinstance(error, UserError) else "it holds half of a character. Mend or remove the row."
        raise UserError(f"{where}: {cause}") from error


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
        spans = (self.load(index, augment=False)[0] for index in indices)
        return float(sum(np.count_nonzero(self.arrays["types"][span]) for span in spans))

    def notes(self) -> list[str]:
        fate = "are left out" if self.unanswered else "teach nothing"
        idle = f"{self.idle:,} rows of {self.source_name} have no answer within data.max_length, and {fate}"
        return [*super().notes(), idle] if self.idle else super().notes()
