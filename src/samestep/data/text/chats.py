"""Reading one chat, from any shape in which chats are published, into the messages that a chat template takes."""

import json
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from samestep.data.tables.cells import TypedFloat, is_blank, parsed
from samestep.errors import UserError

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file")

Message = dict[str, Any]
ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
}
RARE_ROLES = {"developer": "system", "observation": "tool", "ipython": "tool"}  # Some templates know these names.
REASONING = ("reasoning_content", "thinking", "reasoning")
OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt",),
    "input": ("context",),
    "output": ("response",),
}
PARAGRAPH = "\n\n"
SECOND_START = "have a start token of their own, so the second one is dropped"


def as_json(value: Any) -> str:
    return value.typed if isinstance(value, TypedFloat) else json.dumps(value, ensure_ascii=False, default=str)


def is_nothing(cell: Any) -> bool:
    """Whether it is one of the ways to say that there are no tools or calls."""
    value = parsed(cell)
    if isinstance(value, Mapping):
        return all(map(is_blank, value.values()))
    return is_blank(value) or value is False or str(value).strip().lower() in ("null", "none", "false")


def are_plain_values(cell: Any) -> bool:
    """Such as the names of tools that were used. JSON that is broken is not among them."""
    found = parsed(cell)
    values = found if isinstance(found, list | tuple) else [found]
    return not is_nothing(cell) and not any("{" in str(value) for value in values)


def are_texts(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(each, str) for each in cell)


def are_parts(content: Any) -> bool:
    """Whether it is content in parts, and not data that happens to be a list."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(entry: Any) -> bool:
    fields = present(entry) if isinstance(entry, Mapping) else {}
    kind = fields.pop("type", None)
    if kind in TEXT_PARTS:
        return "text" in fields and fields.keys() <= {"text", "annotations", "cache_control", "weight"}
    return kind in MEDIA_PARTS and (not fields or bool(fields.keys() & {kind, "image_url", "source", "mimeType"}))


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in present(value).items()}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    learnt: list[int] = field(default_factory=list)  # the positions of the turns that count in the loss
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # further variables of the template
    remarks: set[str] = field(default_factory=set)  # as in Encoded

    def drop_last_answer(self) -> None:
        """What is left is the prompt of that answer."""
        if self.messages[-1]["role"] == "assistant":
            self.messages.pop()
        if not self.messages:
            raise UserError("the chat has nothing to answer. Add a user's turn.")


def read_chat(cell: Any, padded: Collection[str] = ()) -> Chat:
    """`cell` is a list of messages or its JSON, or a dict with the columns of a row under their usual names.

    `padded` names the columns in which each dict has the fields of all others too, as nulls, as Parquet stores them.
    """
    row = under_usual_names(cell) if isinstance(cell, Mapping) else {"messages": cell}
    reader = _Reader(padded=any(name in padded for name in ("messages", "prompt", "completion")))
    if "messages" in row:
        reader.add_turns(row["messages"])
    elif "prompt" in row:
        reader.add_pair(row["prompt"], row.get("completion"))
    elif "instruction" in row:
        reader.add_instruction(row)
    else:
        raise UserError(f"{_brief(cell)} is no chat. It needs the key messages, prompt, instruction or text.")
    chat = reader.chat
    if chat.learnt[:1] == [0]:
        chat.learnt.pop(0)
        chat.remarks.add("open with an assistant turn, which answers nothing and is context only")
    reader.add_system(row.get("system"))
    reader.padded = "tools" in padded or "functions" in padded
    reader.add_tools(row.get("tools"), row.get("functions"))
    reader.add_options(row.get("chat_template_kwargs"))
    return chat


def under_usual_names(row: Mapping[str, Any]) -> dict[str, Any]:
    """A `text` is the prompt of a row that has no other."""
    found = present(row)
    for name, others in OTHER_NAMES.items():
        given = next((key for key in (name, *others) if key in row), None)
        if given and (given in found or name == "output"):
            found[name] = row[given]
    if "text" in found and not found.keys() & {"messages", "prompt", "instruction"}:
        found["prompt"] = found["text"]
    return found


def holds_messages(cell: Any, known_roles: bool = False) -> bool:
    """Whether a cell that could be a plain text is a chat. A text may well be the JSON of staff or of e-mails."""
    turns = parsed(cell)
    if not (isinstance(turns, list | tuple) and turns):
        return False
    for turn in map(parsed, turns):
        if not isinstance(turn, Mapping):
            return False
        is_known = _plain(turn.get("role") or turn.get("from")) in ROLES | RARE_ROLES
        has_body = bool(turn.keys() & {"content", "value", "tool_calls", "function_call", "refusal"})
        if not (has_body and (is_known or (not known_roles and {"role", "content"} <= turn.keys()))):
            return False
    return True


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The name and arguments of a tool or a call, which lie in the entry itself or under its key `function`."""
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def wrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in OpenAI's shape."""
    if function_of(entry) is not entry:
        return entry
    outside = {"id": entry["id"]} if "id" in entry else {}
    inside = {key: value for key, value in entry.items() if key not in ("id", "type")}
    return {**outside, "type": "function", "function": inside}


class _Reader:
    """It builds a chat up from the columns of a row."""

    def __init__(self, padded: bool) -> None:
        self.chat, self.padded = Chat(), padded

    def add_turns(self, cell: Any, learn: bool = True) -> None:
        turns = parsed(cell)
        if not (isinstance(turns, list | tuple) and turns):
            raise _no_messages(cell)
        for turn in map(parsed, turns):
            if not (isinstance(turn, Mapping) and turn.keys() & {"role", "from"}):
                raise _no_messages(cell)
            self._add_turn(present(turn), learn)

    def add_pair(self, prompt: Any, completion: Any) -> None:
        """Either may be a text, which is then one turn."""
        if isinstance(prompt, str) and not holds_messages(prompt):
            self._add_turn({"role": "user", "content": prompt})
        else:
            self.add_turns(prompt, learn=False)
        if isinstance(completion, Mapping):
            self.add_turns([completion])
        elif isinstance(completion, list) or holds_messages(completion):
            self.add_turns(completion)
        elif completion is not None:
            self._add_turn({"role": "assistant", "content": completion})

    def add_instruction(self, row: dict[str, Any]) -> None:
        """Alpaca's shape."""
        history = [] if is_blank(row.get("history")) else parsed(row["history"])
        if not isinstance(history, list) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in history):
            raise UserError(f"the history {_brief(history)} is not a list of [question, answer]. Fix that row.")
        for question, answer in history:
            self._add_turn({"role": "user", "content": question})
            self._add_turn({"role": "assistant", "content": answer})
        inputs = row["input"] if are_texts(row.get("input")) else [row.get("input")]  # Passages come as a list.
        cells = [("the instruction", row["instruction"]), *(("the input", each) for each in inputs)]
        asked = [self._text(cell, name) for name, cell in cells if not is_blank(cell)]
        if not asked:
            raise UserError("the instruction is empty. Fix or remove the row.")
        self._add_turn({"role": "user", "content": PARAGRAPH.join(asked)})
        if "output" not in row:
            return
        if is_blank(row["output"]):
            self._add_turn({"role": "assistant", "content": ""}, learn=False)
            self.chat.remarks.add("have an empty output, which is not learnt")
        else:
            self._add_turn({"role": "assistant", "content": row["output"]})

    def add_system(self, cell: Any) -> None:
        if is_blank(cell):
            return
        if not (isinstance(cell, str) or are_texts(cell) or are_parts(cell)):
            self.chat.remarks.add("have a column system that holds no text, which is not used")
            return
        chat, content = self.chat, self._text(cell, "the system column")
        if chat.messages[0]["role"] != "system":
            chat.messages.insert(0, {"role": "system", "content": content})
            chat.learnt = [turn + 1 for turn in chat.learnt]
        elif chat.messages[0]["content"].strip() != content.strip():
            chat.remarks.add("have a system message of their own, which is used in place of the column system")

    def add_tools(self, tools: Any, functions: Any) -> None:
        """`functions` is OpenAI's earlier name for them."""
        for name, cell in [("tools", tools), ("functions", functions)]:
            if are_plain_values(cell):
                self.chat.remarks.add(f"have a column {name} that holds no JSON objects, which is not used")
            else:
                entries = self._entries(cell, name)
                self.chat.tools += entries if name == "tools" else map(wrapped, entries)

    def add_options(self, cell: Any) -> None:
        options = {} if is_blank(cell) else parsed(cell)
        if not isinstance(options, Mapping):
            raise UserError(f"chat_template_kwargs is {_brief(cell)}, and must be a JSON object. Fix that row.")
        self.chat.options = present(options)

    def _add_turn(self, message: Message, learn: bool = True) -> None:
        chat = self.chat
        where = f"turn {len(chat.messages) + 1}"
        self._settle_role(message, where)
        self._settle_calls(message, where)
        self._settle_content(message, where)
        self._settle_reasoning(message, where)
        weight = message.pop("weight", None)
        if weight not in (None, 0, 1):
            raise UserError(f"{where} has the weight {weight!r}. Give 1 to learn the turn, or 0 for context only.")
        if message["role"] not in (*ROLES.values(), *RARE_ROLES):
            chat.remarks.add(f"have turns with the unknown role {message['role'][:40]!r}, which are context only")
        elif message["role"] != "assistant":
            if message["role"] == "user" and is_blank(message.get("content")):
                chat.remarks.add("have an empty turn of the user")
            if weight == 1:
                chat.remarks.add("give the weight 1 to a turn that is not the assistant's, which stays context only")
        elif learn and weight != 0:
            chat.learnt.append(len(chat.messages))
            if not ("tool_calls" in message or message["content"].strip()):
                chat.remarks.add("have an empty answer, from which the model learns to stop at once")
        chat.messages.append(message)

    def _settle_role(self, message: Message, where: str) -> None:
        if "role" in message:
            given = message["role"]
            message["role"] = ROLES.get(_plain(given), given)
        else:  # ShareGPT's shape
            given = message.pop("from", None)
            message["role"] = (ROLES | RARE_ROLES).get(_plain(given))
        if not (message["role"] and isinstance(message["role"], str)):
            raise UserError(f"{where} is from {given!r}, which is no role. Use system, user, assistant or tool.")
        if "content" not in message and "value" in message:
            message["content"] = message.pop("value")
        if given == "function_call" and "function_call" not in message:
            message["function_call"] = message.pop("content", None)

    def _settle_calls(self, message: Message, where: str) -> None:
        if "tool_calls" not in message and "function_call" not in message:
            return
        calls = self._entries(message.pop("tool_calls", None), f"the tool calls of {where}")
        calls += map(wrapped, self._entries(message.pop("function_call", None), f"the function call of {where}"))
        for function in map(function_of, calls):
            if is_blank(function.get("arguments")):
                function["arguments"] = function.pop("parameters", {})
        if calls:
            message["tool_calls"] = calls

    def _settle_content(self, message: Message, where: str) -> None:
        """Afterwards the content is a text, or any result of a tool. Only a turn that calls a tool may have none."""
        if "content" not in message and "refusal" in message:  # Where OpenAI's models decline, this is the answer.
            message["content"] = message.pop("refusal")
        content = message.get("content")
        is_result = RARE_ROLES.get(message["role"], message["role"]) == "tool"
        if is_result and not (content is None or isinstance(content, str) or are_parts(content)):
            message["content"] = self._unpadded(content)
        elif content is not None:
            message["content"] = self._text(content, where)
        elif "tool_calls" not in message:
            others = message.keys() - {"role", "weight", "name", "tool_call_id", *REASONING}
            if others:
                raise UserError(f"{where} has no 'content', only {min(others)!r}. Put its text under 'content'.")
            message["content"] = ""

    def _settle_reasoning(self, message: Message, where: str) -> None:
        given = {key: message.pop(key) for key in REASONING if key in message}
        switches = [key for key, value in given.items() if isinstance(value, int | float)]
        self.chat.remarks.update(f"have turns whose key {key!r} holds no text, and is not used" for key in switches)
        thoughts = {self._text(value, where) for key, value in given.items() if key not in switches} - {""}
        if len(thoughts) > 1:
            raise UserError(f"{where} has different reasoning under two of {', '.join(REASONING)}. Keep one.")
        if thoughts:  # Templates differ in the name that they look for.
            message.update(dict.fromkeys(REASONING, thoughts.pop()))

    def _text(self, content: Any, where: str) -> str:
        if isinstance(content, str):
            return content
        if isinstance(content, int | float):
            return as_json(content)
        if are_texts(content) and content[1:]:
            raise UserError(f"{where} holds a list of {len(content)} texts, not one. Join them, or keep one.")
        texts = []
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, str):
                texts.append(part)
            elif not isinstance(part, Mapping):
                raise UserError(f"{where} holds {_brief(part)}, which is no text. Fix that row.")
            elif part.get("weight") is not None:
                raise UserError(f"{where} has a weight in a part of its content. Give the weight to the whole turn.")
            elif (part.get("type") or "text") in TEXT_PARTS and isinstance(part.get("text"), str):
                texts.append(part["text"])
            else:
                kind = f"of type {part['type']!r}" if part.get("type") else _brief(part)
                raise UserError(f"{where} has a part {kind}, and only text parts are read. Remove it or make it text.")
        return "".join(texts)

    def _entries(self, cell: Any, what: str) -> list[dict[str, Any]]:
        """Copies of the tools or calls in `cell`, which holds one or a list, or the JSON of either."""
        if is_nothing(cell):
            return []
        found = parsed(self._unpadded(cell))
        entries = []
        for given in map(parsed, found if isinstance(found, list | tuple) else [found]):
            entry = present(given) if isinstance(given, Mapping) else {}
            if isinstance(entry.get("function"), Mapping):
                entry["function"] = dict(entry["function"])
            if not isinstance(function_of(entry).get("name"), str):
                raise UserError(f"{what}: {_brief(given)} is not a JSON object with a 'name'. Fix that row.")
            entries.append(entry)
        return entries

    def _unpadded(self, value: Any) -> Any:
        if not self.padded:
            return value
        kept = without_nulls(value)
        if kept != value:
            self.chat.remarks.add("have null fields in tools or calls, which are dropped as the padding of the format")
        return kept


def _plain(role: Any) -> str:
    return unicodedata.normalize("NFKC", str(role)).strip().lower()


def _brief(value: Any) -> str:
    return repr(value)[:120]


def _no_messages(cell: Any) -> UserError:
    return UserError(f'the chat {_brief(cell)} is not a list of {{"role": ..., "content": ...}}. Fix that row.')
