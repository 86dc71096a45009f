"""Rendering a chat with the tokenizer's own template, and finding the answers in the result."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from samestep.data.tables.cells import parsed
from samestep.data.text.chat_tracers import Part, Traced
from samestep.data.text.chats import RARE_ROLES, REASONING, SECOND_START, Chat, Message, as_json, function_of, wrapped
from samestep.errors import UserError

MARKER = r"<(?!0x)[^<>\s]+>|\[[^\[\]\s]+\]"  # such as <|im_end|> or [INST], but no byte token such as <0x0A>
PIECE = re.compile(rf"{MARKER}|\w+|.", re.DOTALL)
KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING}

# A chat to try a template with.
QUESTION: Message = {"role": "user", "content": "Question"}
ANSWER: Message = {"role": "assistant", "content": "Answer0"}
CALL: Message = {"role": "assistant", "tool_calls": [wrapped({"id": "call00001", "name": "f", "arguments": {}})]}
RESULT: Message = {"role": "tool", "content": "Result", "name": "f", "tool_call_id": "call00001"}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters of each turn that counts, with its end marker


class _Checked(NamedTuple):
    chat: Chat  # spelt as the template takes it
    text: str
    traced: Traced
    traced_text: str


class ChatTemplate:
    def __init__(self, tokenizer: Any, date: str | None) -> None:
        """`date` is what the template prints as today's. None: the real one."""
        if not tokenizer.chat_template:
            raise UserError(
                "model.name has no chat template. Give one with model.chat_template=<a Jinja file, or a model whose "
                "template to take>, or choose an instruct model."
            )
        self.tokenizer, self.date = tokenizer, date
        self._sources: dict[bool, str] = {}
        self._renders: dict[tuple[str, str], bool] = {}

    def prompt(self, chat: Chat) -> str:
        """The text after which the model writes the next answer."""
        return self._checked(chat, prompt=True).text

    def with_answers(self, chat: Chat) -> Rendered:
        checked = self._checked(chat, prompt=False)
        text, spans = checked.text, []
        for turn in chat.learnt:
            start, end, closed = self._span(checked, turn)
            if not (closed or text[:end].rstrip().endswith(self.tokenizer.eos_token or ())):
                if text[end:].strip():
                    end += len(self._leading_marker(text[end:]))
                else:
                    text += self._next_markers["tool_calls" in chat.messages[turn]] or self.tokenizer.eos_token or ""
                    end = len(text)
            spans.append((start, end))
        return Rendered(text, spans)

    def stops(self, known: list[int]) -> list[int]:
        """The tokens with which the template ends an answer, for a model whose `known` stop tokens may lack them."""
        if self._end_markers:
            ends = self.tokenizer.convert_tokens_to_ids(self._end_markers)
            return [] if set(ends) & set(known) else ends[:1]
        return [self.tokenizer.convert_tokens_to_ids(text.strip()) for text in self._next_markers.values() if text]

    def check_fit(self, special: list[str]) -> None:
        """For a template from elsewhere. `special` are the added tokens of the tokenizer that it was written for."""
        chat = Chat([QUESTION, ANSWER], learnt=[1])
        text = self._try(chat.messages)
        if not text:
            self._render(chat)  # It raises the template's own error.
        asked, found, ending = text.partition(ANSWER["content"])
        if not (found and QUESTION["content"] in asked):
            raise UserError("it does not render the content of `messages`. Give a chat template, written in Jinja.")
        needed = [token for token in special if token.strip() and token in text] + re.findall(MARKER, ending)
        lacking = self._not_tokens(needed, text)
        if lacking:
            raise UserError(
                f"the tokenizer of model.name has no token {' or '.join(lacking[:4])}. Give a template that was made "
                "for this tokenizer, or one in plain words that ends an answer with {{ eos_token }}."
            )

    def split_markers(self) -> list[str]:
        """Those that the template writes, such as <|user|>, and that the tokenizer takes for ordinary text."""
        text = self._try([QUESTION, ANSWER])
        return self._not_tokens(re.findall(MARKER, text), text)

    def _not_tokens(self, pieces: list[str], text: str) -> list[str]:
        tokens = {token.strip() for token in self.tokenizer.tokenize(text)}
        return [piece for piece in dict.fromkeys(pieces) if piece.strip() not in tokens]

    # Rendering, and checking that nothing is lost.

    def _checked(self, chat: Chat, prompt: bool) -> _Checked:
        """The first spelling of the chat that the template renders whole."""
        self._check_options(chat)
        self._spell_results(chat)
        self._drop_second_start(chat)
        errors = []
        for spelling in _spellings(chat):
            try:
                checked = self._check(spelling, prompt)
            except UserError as error:
                errors.append(error)
            else:
                self._remark_on_unused_keys(checked, prompt)
                return checked
        # A spelling that the template could render tells the cause better than one that made it raise.
        raise next((error for error in errors[1:] if not error.__cause__), errors[1])

    def _check(self, chat: Chat, prompt: bool) -> _Checked:
        text, traced = self._render(chat, prompt=prompt), Traced(chat)
        traced_text = self._render(traced.chat, prompt=prompt)
        missing = traced.missing_from(traced_text)
        lost = [
            part for part in missing if not (part.kind == "reasoning" and (prompt or self._once_kept(traced, part)))
        ]
        if lost:
            names = [_in_words(part, chat) for part in lost if not _goes_with_its_call(part, lost)]
            raise UserError(
                f"the chat template drops {' and '.join(names[:3])}. Choose a model.name whose template renders that, "
                "give one with model.chat_template, or remove it from the data."
            )
        for arguments in (function["arguments"] for function in _functions(traced.chat)):
            if isinstance(arguments, str) and (arguments not in traced_text or f'"{arguments}"' in traced_text):
                shown = traced.removed_from(arguments)[:80]
                raise UserError(f"the arguments {shown!r} of a tool call are not a JSON object. Fix that row.")
        if missing:
            chat.remarks.add("have reasoning in earlier turns, which the chat template leaves out")
        return _Checked(chat, text, traced, traced_text)

    def _once_kept(self, traced: Traced, part: Part) -> bool:
        """Whether the template renders the part while its turn is the last, as it is when the model writes it."""
        assert part.turn is not None
        return part not in traced.missing_from(self._render(traced.chat, turns=part.turn + 1))

    def _check_options(self, chat: Chat) -> None:
        for name in chat.options:
            reserved = name in inspect.signature(self.tokenizer.apply_chat_template).parameters or name == "messages"
            used = re.search(rf"\b{re.escape(name)}\b", self._source(bool(chat.tools)))
            if not used or (reserved and name != "documents"):
                raise UserError(f"the chat template has no option {name!r}. Remove it from chat_template_kwargs.")

    def _spell_results(self, chat: Chat) -> None:
        """A tool's result that is no text stays as it is if the template renders its kind. Else it becomes JSON."""
        for message in chat.messages:
            role, content = message["role"], message.get("content", "")
            if isinstance(content, str):
                continue
            sample: Any = 7531
            if isinstance(content, dict):
                sample = {"a": sample}
            elif isinstance(content, list):
                sample = [{"a": sample}]
            key = role, str(sample)
            if key not in self._renders:
                self._renders[key] = "7531" in self._try([QUESTION, CALL, RESULT | {"role": role, "content": sample}])
            if not self._renders[key]:
                message["content"] = as_json(content)

    def _drop_second_start(self, chat: Chat) -> None:
        """Some data sets have the start token typed into the first turn."""
        start, first = self.tokenizer.bos_token, chat.messages[0]
        if start and str(first.get("content")).startswith(start) and self._try([QUESTION]).startswith(start):
            first["content"] = first["content"].removeprefix(start)
            chat.remarks.add(SECOND_START)

    def _remark_on_unused_keys(self, checked: _Checked, prompt: bool) -> None:
        chat = checked.chat

        def unused(keys: set[str]) -> bool:
            bare = [{key: turn[key] for key in turn if key not in keys & _own_keys(turn)} for turn in chat.messages]
            with contextlib.suppress(UserError):
                return self._render(replace(chat, messages=bare), prompt=prompt) == checked.text
            return False

        keys = {key for message in chat.messages for key in _own_keys(message)}
        if keys and not unused(keys):
            keys = {key for key in keys if unused({key})}
        chat.remarks.update(f"have turns with the key {key!r}, which the chat template does not use" for key in keys)

    def _render(self, chat: Chat, turns: int | None = None, prompt: bool = False) -> str:
        messages = chat.messages[:turns]
        if self._needs_parts:
            messages = _in_parts(messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                chat_template=self._source(bool(chat.tools)),
                add_generation_prompt=prompt,
                tokenize=False,
                **chat.options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the chat template refuses the chat: {str(error).rstrip('.')}. Fix it, or choose another model.name."
            ) from error

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template renders content only as a list of parts, as some of those for images and text do."""

        def renders(messages: list[Message]) -> bool:
            with contextlib.suppress(TemplateError, TypeError, ValueError):
                return QUESTION["content"] in self.tokenizer.apply_chat_template(messages, tokenize=False)
            return False

        return not renders([QUESTION]) and renders(_in_parts([QUESTION]))

    def _source(self, with_tools: bool) -> str:
        """The date is written into the template's text, because transformers passes it no function of ours."""
        if with_tools not in self._sources:
            source = self.tokenizer.get_chat_template(tools=[] if with_tools else None)
            if self.date:
                day, call = datetime.fromisoformat(self.date), r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
                source = re.sub(call, lambda found: repr(day.strftime(found[2])), source)
            self._sources[with_tools] = source
        return self._sources[with_tools]

    # Where an answer lies.

    def _span(self, checked: _Checked, turn: int) -> tuple[int, int, bool]:
        """The start and the end of a turn in the text, and whether it has an end marker."""
        chat, text = checked.chat, checked.text
        before = self._render(chat, turn, prompt=True)
        through = text if turn + 1 == len(chat.messages) else self._render(chat, turn + 1)
        if text.startswith(through) and through.startswith(before):
            return len(before), len(through), bool(self._end_markers)
        return self._traced_span(checked, turn)

    def _traced_span(self, checked: _Checked, turn: int) -> tuple[int, int, bool]:
        """For a template that renders a turn otherwise once another follows, as those do that strip reasoning.

        The turn starts with its content. If reasoning or a call comes first, with tags of its own, it starts where the
        text departs from the turn's prompt, compared from the tracer before the turn. It ends where the text departs
        from the chat that ends with this turn, compared from the turn's last tracer.
        """
        traced, whole = checked.traced, checked.traced_text
        before, through = self._render(traced.chat, turn, prompt=True), self._render(traced.chat, turn + 1)
        tracers = traced.found_in(whole)
        own = [found for found, part in tracers if part.turn == turn]
        lasts = [found for found, part in traced.found_in(through) if part.turn == turn and found[0] in whole]
        if not (own and lasts):
            raise _not_found(turn)

        start = own[0].start()
        if traced.parts[own[0][0]].kind not in ("content", "blank"):
            previous = [found for found, _ in tracers if found.end() <= start][-1:]
            lead = before.rpartition(previous[0][0])[2] if previous else before
            between = whole[previous[0].end() if previous else 0 : start]
            start -= len(between[_shared(lead, between) :].lstrip())

        body_end = whole.index(lasts[-1][0], start) + len(lasts[-1][0])
        ending = through[lasts[-1].end() :]
        tail = ending[: _shared(ending, whole[body_end:])]

        # Counted from the text's end, because templates are likelier to edit the system message than what follows.
        from_start, from_end = (traced.removed_from(whole[at:]) for at in (start, body_end + len(tail)))
        if not checked.text.endswith(from_start):
            raise _not_found(turn)
        size = len(checked.text)
        return size - len(from_start), size - len(from_end), bool(self._end_markers and self._markers(tail))

    # How the template ends an answer.

    @cached_property
    def _end_markers(self) -> list[str]:
        """The markers behind a chat's last answer. There are none if only the next role's marker ends a turn."""
        return self._markers(self._try([QUESTION, ANSWER]).partition(ANSWER["content"])[2])

    @cached_property
    def _next_markers(self) -> dict[bool, str]:
        """The marker that follows an answer (False) and a tool call (True) in mid-chat, or "" if there is none."""
        found = {}
        for calls, turns in [(False, [QUESTION, ANSWER, QUESTION]), (True, [QUESTION, CALL, RESULT])]:
            ended, continued = self._try(turns[:2]), self._try(turns)
            following = continued.removeprefix(ended) if calls else continued.partition(ANSWER["content"])[2]
            marker = self._leading_marker(following) if following != continued else ""
            found[calls] = marker.lstrip() if ended[-1:].isspace() else marker
        return {False: found[False], True: found[True] or found[False]}

    def _try(self, messages: list[Any]) -> str:
        """The rendered messages, or "" if the template takes them in no spelling."""
        for opening in ([], [{"role": "system", "content": "System"}]):
            for chat in _spellings(Chat([*opening, *messages])):
                with contextlib.suppress(UserError):
                    return self._render(chat)
        return ""

    def _markers(self, text: str) -> list[str]:
        """The special tokens in the text, and the tokens that look like one."""
        tokenizer = self.tokenizer
        tokens = (token for token in tokenizer.tokenize(text) if token != tokenizer.unk_token)
        return [token for token in tokens if token in self._special or re.fullmatch(MARKER, token)]

    @cached_property
    def _special(self) -> set[str]:
        return set(self.tokenizer.all_special_tokens)

    def _leading_marker(self, text: str) -> str:
        """The marker with which the text begins, with any whitespace before it."""
        found = re.match(rf"\s*({MARKER})", text)
        return found[0] if found and self._markers(found[1]) == [found[1]] else ""


def _in_parts(messages: list[Message]) -> list[Message]:
    return [turn | {"content": [{"type": "text", "text": turn.get("content", "")}]} for turn in messages]


def _spellings(chat: Chat) -> Iterator[Chat]:
    """The chat as it is, then in transformers' standard spelling, and then with arguments as JSON text."""
    yield chat
    for as_text in (False, True):
        messages = [_respelt(message, as_text) for message in chat.messages]
        yield replace(chat, messages=messages, tools=[wrapped(tool) for tool in chat.tools])


def _respelt(message: Message, as_text: bool) -> Message:
    copy = {"content": "", **message, "role": RARE_ROLES.get(message["role"], message["role"])}
    if "tool_calls" in message:
        copy["tool_calls"] = []
        for call in map(wrapped, message["tool_calls"]):
            arguments = parsed(call["function"]["arguments"])
            if as_text and not isinstance(arguments, str):
                arguments = as_json(arguments)
            copy["tool_calls"].append(call | {"function": call["function"] | {"arguments": arguments}})
    return copy


def _functions(chat: Chat) -> Iterator[dict[str, Any]]:
    return (function_of(call) for message in chat.messages for call in message.get("tool_calls", ()))


def _own_keys(message: Message) -> set[str]:
    """Those that the data added. A tool's name only repeats that of the call."""
    keys = message.keys() - KNOWN_KEYS
    return keys - {"name"} if message["role"] == "tool" else keys


def _goes_with_its_call(part: Part, lost: list[Part]) -> bool:
    return part.kind == "arguments" and Part(part.turn, "tool call") in lost


def _in_words(part: Part, chat: Chat) -> str:
    if part.turn is None:
        return "the row's tools"
    return f"the {part.kind} of turn {part.turn + 1} ({chat.messages[part.turn]['role']})"


def _not_found(turn: int) -> UserError:
    return UserError(f"the chat template changes turn {turn + 1} beyond recognition. Use prompt/completion pairs.")


def _shared(first: str, second: str) -> int:
    """The length of their common beginning, in whole words and markers: <think> shares nothing with <tool_call>."""
    length = 0
    for ours, theirs in zip(PIECE.finditer(first), PIECE.finditer(second), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return length
