"""Telling from a table's columns what a language model's rows hold, and reading them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from samestep.data.settings import ChatSettings
from samestep.data.tables import Table, arrow
from samestep.data.tables.cells import is_blank, parsed, spelling
from samestep.data.tables.columns import Column, count_present, first_name, listed, matching
from samestep.data.tables.text_file import TextFile
from samestep.data.text.chats import OTHER_NAMES, holds_messages
from samestep.data.text.folders import folder_source, text_folder
from samestep.data.text.samples import table_source
from samestep.data.text.tokens import Source
from samestep.errors import UserError

CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
PROMPTS = ("prompt", "question", "instruction", "conversations", "messages", "input")
VERDICT = ("label", "kto_tag")

BLOCK = 2**18  # characters of running text that are tokenised together
Columns = dict[str, Column]  # a table's columns, by the names under which `read_chat` takes them
CONVERSATION: Columns = {"messages": OTHER_NAMES["messages"]}
ALPACA: Columns = {"instruction": "instruction", "output": ("output", *OTHER_NAMES["output"])}
BESIDE_A_PAIR: Columns = {"system": ("system", *OTHER_NAMES["system"])}
BESIDE_A_CHAT: Columns = BESIDE_A_PAIR | {name: name for name in ("tools", "functions", "chat_template_kwargs")}
BESIDE_AN_INSTRUCTION: Columns = {"input": ("input", *OTHER_NAMES["input"]), "history": "history"}


def refuse_comparisons(table: Table) -> None:
    """Rows with a better and a worse answer, as for DPO."""
    headings = table.headings(CHOSEN, REJECTED)
    chosen, rejected, prompt = (
        [headings[position] for position in matching(names, headings)] for names in (CHOSEN, REJECTED, PROMPTS)
    )
    if not (chosen and rejected):
        return
    answer = next(table.records(chosen[0])).cells[0]
    if holds_messages(answer) and len(parsed(answer)) > 1:
        keys = f"data.messages_column={chosen[0]}"
    elif prompt:
        keys = f"data.prompt_column={prompt[0]} data.completion_column={chosen[0]}"
    else:
        keys = f"data.text_column={chosen[0]}"
    raise UserError(
        f"{table.name} is preference data, with the columns {chosen[0]!r} and {rejected[0]!r}, and task=causal_lm "
        f"cannot compare answers. To train on the chosen ones alone, set {keys}"
    )


def refuse_bad_answers(table: Table, columns: list[Column], form: str) -> None:
    """Rows that say whether their answer is good, as for KTO. `form` is the task.format that reads them all.

    0 and 1 may also be a class, which the answer puts into words. Each then has one answer, of its own.
    """
    if not matching(VERDICT, table.headings(*columns)):
        return
    bad, answers = None, set[tuple[str, str]]()
    for where, (*_, answer, verdict) in table.records(*columns, optional=[VERDICT]):
        word = spelling(verdict)
        if word not in ("true", "false", "1", "0"):
            return
        if not bad and word in ("false", "0"):
            bad = where, word
        if len(answers) <= 2:
            answers.add((word, str(parsed(answer)[-1] if holds_messages(answer) else answer)))
    are_classes = len(answers) == len({*dict(answers).values()})
    if bad and (bad[1] == "false" or not are_classes):
        raise UserError(
            f"{bad[0]}: the label is {bad[1]}, so this is preference data, as for KTO, and task=causal_lm would learn "
            f"its bad answers too. Remove those rows. To train on every row all the same, set task.format={form}"
        )


class Row(list[Any]):
    """A row's cells. What it knows beside them stays out of previews, and out of the search for duplicates."""

    def __init__(self, cells: list[Any], where: str, padded: Collection[str] = ()) -> None:
        super().__init__(cells)
        self.where = where  # the file and the line, for errors
        self.padded = padded  # as in `read_chat`


class _Shape(NamedTuple):
    """A way to lay rows out in columns."""

    columns: Columns  # The first holds the prompt.
    formats: tuple[str, ...]  # all that it can be read as. `task.format=auto` takes the first


def read_split(
    data: ChatSettings, split: str, chosen: str, has_template: bool = True, trained_on: str | None = None
) -> tuple[Source, str] | None:
    """Return a language model's rows for `split` and their format, or None if there is no such split.

    Pass both to `CausalLM.tokenise`.

    Args:
        data: The config's `data` section.
        split: "train", "val" or "test".
        chosen: The value of `task.format`.
        has_template: Whether the model has a chat template.
        trained_on: A format to keep, so that a run is scored on the same samples as before.
    """
    if chosen not in ("auto", "chat", "pairs", "text"):
        raise UserError(f"task.format={chosen} is not allowed. It must be auto, chat, pairs, text.")
    takes_text = chosen in ("auto", "text")
    table = Table.find(data, split)
    if table and takes_text and _is_plain_text(table):
        return table_source(table, rows=lambda: _blocks(table)), "running"
    if table:
        return _ChatTable(table, data).examples(chosen, has_template, trained_on)
    folder = data.root and text_folder(data.root, split, data)
    if not folder:
        return None
    if not takes_text:
        raise UserError(f"{folder} holds .txt files, which task.format={chosen} cannot read. Set task.format=text.")
    return folder_source(folder, encoding=data.encoding), "text"


def read_inputs(data: ChatSettings, path: str, trained_on: str, chosen: str = "auto") -> Source:
    """The prompts for a model that was trained on that format: a table's, a text's lines, or a folder's files."""
    table = Table.find_input(data, path)
    if not table:
        return folder_source(path, encoding=data.encoding)
    if _is_plain_text(table):
        return table_source(table, rows=lambda: _lines(table))
    return _ChatTable(table, data).prompts(chosen, trained_on)


class _ChatTable:
    def __init__(self, table: Table, data: ChatSettings) -> None:
        self.table, self.data = table, data
        self.text: Columns = {"text": data.text_column}
        pair: Columns = {"prompt": data.prompt_column, "completion": data.completion_column}
        if str(data.prompt_column).casefold() == "instruction":
            pair = {"instruction": data.prompt_column, "output": data.completion_column}
        self.shapes = [  # They are tried in order, but the last two come before a text that only writes them out.
            _Shape({"messages": data.messages_column}, ("chat",)),
            _Shape(pair, ("pairs", "chat")),
            _Shape(self.text, ("text",)),
            _Shape(CONVERSATION, ("chat",)),
            _Shape(ALPACA, ("instructions", "pairs", "chat")),
        ]
        self.named = set(data.named_columns)  # the columns that the user has chosen
        for usual in ("messages", "prompt", "completion", "text"):
            column = data[f"{usual}_column"]
            if column not in (usual, None):
                self.named.add(str(column))

    def examples(self, chosen: str, has_template: bool, trained_on: str | None) -> tuple[Source, str]:
        """The rows to learn from, and their format."""
        if trained_on == "text" and chosen == "auto" and not self.named and self._has(self.text):
            chosen = "text"
        may_be_preferences = chosen == "auto" and not trained_on and self.table.suffix != ".txt"
        if may_be_preferences and not self.named:
            refuse_comparisons(self.table)
        form = self._format(chosen, has_template)
        columns = self._shape(form).columns
        if may_be_preferences and form != "text":
            refuse_bad_answers(self.table.copy(), [*columns.values()], "pairs" if form == "pairs" else "chat")
        if form in ("chat", "instructions"):
            return self._chats(columns, BESIDE_A_CHAT), form
        if "instruction" in columns:
            return self._instruction_pairs(columns), form
        return table_source(self.table, *columns.values()), form

    def prompts(self, chosen: str, trained_on: str) -> Source:
        data, named = self.data, set(self.named)
        wants_text = chosen == "text" or str(data.text_column) in named
        if str(data.text_column) not in data.named_columns:  # It is the run's, and may hold the answer to a `prompt`.
            named.discard(str(data.text_column))
        shapes = self.shapes
        if not wants_text and self._is_written_out():
            shapes = [shape for shape in shapes if shape.columns != self.text]
        if named:
            shapes = _with_most_of(named, self.shapes) + shapes
        choices = [dict([next(iter(shape.columns.items()))]) for shape in shapes]
        columns = next(filter(self._has, choices), None)
        if columns is None:
            raise self._no_columns(choices)

        is_chat = trained_on in ("chat", "instructions")
        if "instruction" in columns and not is_chat:
            return self._chats(columns, BESIDE_A_PAIR)
        if "instruction" in columns or columns == CONVERSATION:
            return self._chats(columns, BESIDE_A_CHAT)
        # Each row of a JSONL file may have another of the usual columns.
        usual = tuple(map(str, (data.messages_column, data.prompt_column, data.text_column)))
        if named:
            usual = (first_name(*columns.values()), *usual)
        if "text" in columns or ("prompt" in columns and not is_chat):
            return table_source(self.table, usual, nested=True)
        return self._chats({"prompt": usual}, BESIDE_A_CHAT)

    # Choosing the columns.

    def _format(self, chosen: str, has_template: bool) -> str:
        shape = self._shape(chosen)
        if chosen == "chat":
            return "chat"
        if shape.formats[0] == "pairs":
            prompt, completion = next(self.table.records(*shape.columns.values())).cells
            if isinstance(prompt, list) or isinstance(completion, list | dict):
                return "chat"
            if chosen == "auto" and has_template and holds_messages(prompt, known_roles=True):
                return "chat"
        return shape.formats[0]

    def _shape(self, form: str) -> _Shape:
        """The first that can be read in this format, and whose columns the table has."""
        shapes = _with_most_of(self.named, [shape for shape in self.shapes if form in ("auto", *shape.formats)])
        found = (shape for shape in shapes if self._has(shape.columns))
        first = next(found, None)
        if not first:
            refuse_comparisons(self.table)
            raise self._no_columns([shape.columns for shape in shapes])
        if first.columns == self.text and len(shapes) > 1 and self._is_written_out():
            return next(found, first)
        return first

    def _has(self, columns: Columns) -> bool:
        wanted = list(columns.values())
        return count_present(wanted, self.table.headings(*wanted)) == len(wanted)

    def _is_written_out(self) -> bool:
        """Data sets often add a column `text` in which a whole conversation or instruction is written out."""
        if not self._has(self.text):
            return False
        if self._has(ALPACA):
            return True
        records = self.table.copy().records(self.text["text"], optional=[CONVERSATION["messages"], "instruction"])
        text, conversation, instruction = next(records).cells
        turns = parsed(conversation)
        if isinstance(turns, list) and turns and isinstance(parsed(turns[0]), Mapping):
            return True
        return not is_blank(instruction) and str(instruction).strip() in str(text)

    def _no_columns(self, choices: list[Columns]) -> UserError:
        headings = self.table.headings()
        if not headings:
            return UserError(f"{self.table.name} has no rows.")
        wanted = (" and ".join(repr(first_name(column)) for column in columns.values()) for columns in choices)
        return UserError(
            f"{self.table.path} needs a column {', or '.join(dict.fromkeys(wanted))}. It has: {listed(headings)}. "
            "Choose with data.messages_column, data.prompt_column, data.completion_column or data.text_column, by "
            "position if you set data.header=false."
        )

    # Reading them.

    def _records(self, columns: Columns, beside: Columns) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """Where each row is, its cells in `columns`, and those of its other cells that are filled."""
        if "instruction" in columns:
            beside = beside | BESIDE_AN_INSTRUCTION
        taken = [first_name(column) for column in columns.values()]  # The user may have put one to another use.
        optional = {name: column for name, column in beside.items() if not matching(column, taken)}
        for where, cells in self.table.records(*columns.values(), optional=[*optional.values()]):
            own = dict(zip(columns, cells, strict=False))
            others = zip(optional, cells[len(columns) :], strict=True)
            yield where, own, {name: cell for name, cell in others if not is_blank(cell)}

    def _instruction_pairs(self, columns: Columns) -> Source:
        """Each prompt is a dict of the instruction and the columns that go with it."""

        def rows() -> Iterator[list[Any]]:
            for where, own, others in self._records(columns, BESIDE_A_PAIR):
                instruction, output = (self.table.text(cell, columns[name], where) for name, cell in own.items())
                yield Row([{"instruction": instruction} | others, output], where)

        return table_source(self.table, *columns.values(), rows=rows)

    def _chats(self, columns: Columns, beside: Columns) -> Source:
        """Each row is one cell, as `read_chat` takes it."""

        def rows() -> Iterator[list[Any]]:
            padded = self._padded(beside | columns)
            for where, own, others in self._records(columns, beside):
                chat = {name: self._chat_cell(name, cell, columns[name], where) for name, cell in own.items()} | others
                if list(chat) in (["messages"], ["prompt"]):
                    yield Row(list(chat.values()), where, padded)
                else:
                    yield Row([chat], where, padded)

        return table_source(self.table, *columns.values(), rows=rows)

    def _chat_cell(self, name: str, cell: Any, column: Column, where: str) -> Any:
        if is_blank(cell):
            return cell if name in ALPACA else self.table.text(None, column, where)
        if cell and isinstance(cell, list | dict):
            return cell
        return self.table.text(cell, column, where)

    def _padded(self, columns: Columns) -> list[str]:
        """The columns that Parquet or Arrow holds as structs. In one that holds JSON, a null is the data's own."""
        if self.table.suffix not in arrow.SUFFIXES:
            return []
        structs = [field.name for field in arrow.schema(self.table.path) if not arrow.holds_json(field)]
        return [name for name, column in columns.items() if matching(column, structs)]


def _with_most_of(named: set[str], shapes: list[_Shape]) -> list[_Shape]:
    """Those that have the most of the `named` columns. All of them, if none has any."""

    def count(shape: _Shape) -> int:
        return sum(any(matching(column, [name]) for column in shape.columns.values()) for name in named)

    most = max(map(count, shapes))
    return [shape for shape in shapes if count(shape) == most]


def _is_plain_text(table: Table) -> bool:
    return table.suffix == ".txt" and table.header


def _lines(table: Table) -> Iterator[list[str]]:
    for path in table.paths:
        for line in TextFile(path, table.dialect["encoding"]).lines():
            if line.strip():
                yield [line.rstrip("\n")]


def _blocks(table: Table) -> Iterator[list[str]]:
    for path in table.paths:
        block = ""
        for line in TextFile(path, table.dialect["encoding"]).lines():
            block += line
            if len(block) > BLOCK:
                yield [block]
                block = ""
        if block.strip():
            yield [block]
