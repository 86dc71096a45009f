"""Following the parts of a chat through a template, which is a program that may move, change or drop any of them.

A copy of the chat gets a numbered tracer, such as @@tracer7@@, at both ends of each text and behind each name. One
that is missing from the rendered copy shows what the template dropped, and the others show where each turn went.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from samestep.data.text.chats import REASONING, Chat, Message, function_of

TRACER = re.compile(r"@@tracer\d+@@")
THINK_TAGS = re.compile(r"(</?think>)")


class Part(NamedTuple):
    turn: int | None  # None: it belongs to the chat as a whole
    kind: str  # "content", "reasoning", "tool call", "arguments" or "tools". "blank" is a content with nothing to lose


class Traced:
    def __init__(self, chat: Chat) -> None:
        self.parts: dict[str, Part] = {}  # by tracer
        messages = [self._message(message, turn) for turn, message in enumerate(chat.messages)]
        tools = [self._named(tool, Part(None, "tools")) for tool in chat.tools]
        self.chat = replace(chat, messages=messages, tools=tools)

    def missing_from(self, text: str) -> list[Part]:
        found = set(TRACER.findall(text))
        lost = (part for tracer, part in self.parts.items() if tracer not in found and part.kind != "blank")
        return list(dict.fromkeys(lost))

    def found_in(self, text: str) -> list[tuple[re.Match[str], Part]]:
        return [(found, self.parts[found[0]]) for found in TRACER.finditer(text) if found[0] in self.parts]

    def removed_from(self, text: str) -> str:
        return TRACER.sub("", text)

    def _message(self, message: Message, turn: int) -> Message:
        copy = dict(message)
        if REASONING[0] in message:
            copy.update(dict.fromkeys(REASONING, self._around(message[REASONING[0]], Part(turn, "reasoning"))))
        if isinstance(message.get("content"), str):  # A tool's result that is no text is tried by the template itself.
            copy["content"] = self._content(message, turn)
        if "tool_calls" in message:
            copy["tool_calls"] = [self._call(call, turn) for call in message["tool_calls"]]
        return copy

    def _content(self, message: Message, turn: int) -> str:
        """Reasoning between <think> tags is a part of its own, as templates treat it apart from the answer."""
        has_reasoning = message["role"] == "assistant" and "</think>" in message["content"]
        pieces = THINK_TAGS.split(message["content"]) if has_reasoning else [message["content"]]
        for position in range(0, len(pieces), 2):  # The tags lie between these.
            kind = "reasoning" if pieces[position + 1 : position + 2] == ["</think>"] else "content"
            pieces[position] = self._around(pieces[position], Part(turn, kind))
        if message["role"] != "system" and "tool_calls" not in message and not pieces[-1].strip():
            pieces[-1] += self._tracer(Part(turn, "blank"))
        return "".join(pieces)

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        copy, part = self._named(call, Part(turn, "tool call")), Part(turn, "arguments")
        function = function_of(copy)
        if isinstance(function["arguments"], dict):
            function["arguments"] = {f"{key}{self._tracer(part)}": v for key, v in function["arguments"].items()}
        elif isinstance(function["arguments"], str):
            function["arguments"] = self._around(function["arguments"], part)
        return copy

    def _named(self, entry: dict[str, Any], part: Part) -> dict[str, Any]:
        function = function_of(entry)
        copy = function | {"name": function["name"] + self._tracer(part)}
        return copy if function is entry else entry | {"function": copy}

    def _around(self, text: str, part: Part) -> str:
        """Inside the text's outer whitespace, which many templates trim."""
        body = text.strip()
        if not body:
            return text
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}{self._tracer(part)}{body}{self._tracer(part)}{text[start + len(body) :]}"

    def _tracer(self, part: Part) -> str:
        tracer = f"@@tracer{len(self.parts)}@@"
        self.parts[tracer] = part
        return tracer
