"""Telling from a table's columns what a language model's rows hold, and reading them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from samestep.data.digests import digest
from samestep.data.settings import ChatSettings
from samestep.data.splits import input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table, arrow
from samestep.data.tables.columns import Column, first_name, matching
from samestep.data.text.chat_cells import is_blank, parsed
from samestep.data.text.chats import OTHER_NAMES, holds_messages
from samestep.data.text.folders import folder_source, text_folder
from samestep.data.text.preferences import refuse_bad_answers, refuse_comparisons
from samestep.data.text.samples import table_source
from samestep.data.text.tokens import Source, file_digest
from samestep.errors import UserError

BLOCK = 2**18  # characters of running text that are tokenised together
Columns = dict[str, Column]  # a table's columns, by the names under which `read_chat` takes them

BESIDE_A_CHAT: Columns = {
    "system": ("system", *OTHER_NAMES["system"]),
    "tools": "tools",
    "functions": "functions",
    "chat_template_kwargs": "chat_template_kwargs",
}
BESIDE_AN_INSTRUCTION: Columns = {"input": ("input", *OTHER_NAMES["input"]), "history": "history"}


class Row(list[Any]):
    """A row's cells. What it knows beside them stays out of previews, and out of the search for duplicates."""

    where = ""  # the file and the line, for errors
    padded: Collection[str] = ()  # as in `read_chat`


class _Shape(NamedTuple):
    """A way to lay rows out in columns."""

    form: str  # what `task.format=auto` makes of it
    columns: Columns
    forms: tuple[str, ...]  # all that it can be read as


def _shapes(data: ChatSettings) -> list[_Shape]:
    """In the order in which they are tried. The last two come before a text that only writes them out."""
    pair: Columns = {"prompt": data.prompt_column, "completion": data.completion_column}
    if str(data.prompt_column).casefold() == "instruction":
        pair = {"instruction": data.prompt_column, "output": data.completion_column}
    alpaca: Columns = {"instruction": "instruction", "output": ("output", *OTHER_NAMES["output"])}
    return [
        _Shape("chat", {"messages": data.messages_column}, ("chat",)),
        _Shape("pairs", pair, ("pairs", "chat")),
        _Shape("text", {"text": data.text_column}, ("text",)),
        _Shape("chat", {"messages": OTHER_NAMES["messages"]}, ("chat",)),
        _Shape("instructions", alpaca, ("instructions", "pairs", "chat")),
    ]


def _named(data: ChatSettings) -> set[str]:
    """The columns that the user has chosen."""
    given = {name: getattr(data, f"{name}_column") for name in ("messages", "prompt", "completion", "text")}
    changed = (str(column) for name, column in given.items() if column not in (name, None))
    return {*changed, *data.named_columns}


def _with_named(shapes: list[_Shape], named: set[str]) -> list[_Shape]:
    """Those that have the most of the `named` columns. All of them, if none has any."""

    def count(shape: _Shape) -> int:
        return sum(any(matching(column, [name]) for column in shape.columns.values()) for name in named)

    most = max(map(count, shapes))
    return [shape for shape in shapes if count(shape) == most]


def read_split(
    data: ChatSettings, split: str, chosen: str, has_template: bool = True, trained_on: str | None = None
) -> tuple[Source, str] | None:
    """The split's rows under `data.root` and their format, or None if it has none. `chosen` is `task.format`.

    `trained_on` is the format of a run that keeps it. It finds the samples that it had, to be scored on them.
    """
    table = Table.find(data, split)
    if table:
        if trained_on == "text" and chosen == "auto" and not _named(data) and _has(table, {"text": data.text_column}):
            chosen = "text"
        is_unaware = chosen == "auto" and not trained_on and table.suffix != ".txt"
        if is_unaware and not _named(data):
            refuse_comparisons(table)
        form = find_format(table, data, chosen, has_template)
        rows = read_rows(table, data, form)
        if form == "running":
            return rows, form
        columns = _find_shape(table, data, chosen).columns
        if is_unaware and form != "text":
            refuse_bad_answers(_apart(table), [*columns.values()], "pairs" if form == "pairs" else "chat")
        return rows, form
    folder = text_folder(data.root, split, data) if data.root else None
    if not folder:
        return None
    if chosen not in ("auto", "text"):
        raise UserError(f"{folder} holds .txt files, which task.format={chosen} cannot read. Set task.format=text.")
    return folder_source(folder, encoding=data.encoding), "text"


def find_format(table: Table, data: ChatSettings, chosen: str, has_template: bool = True) -> str:
    """That of the first shape whose columns the table has."""
    if chosen not in ("auto", "chat", "pairs", "text"):
        raise UserError(f"task.format={chosen} is not allowed. It must be auto, chat, pairs, text.")
    if table.suffix == ".txt" and chosen in ("auto", "text") and table.header:
        return "running"
    shape = _find_shape(table, data, chosen)
    if shape.form == "pairs" and chosen != "chat":
        prompt, completion = next(table.records(*shape.columns.values())).cells
        in_json = chosen == "auto" and has_template and holds_messages(prompt, known_roles=True)
        is_chat = in_json or isinstance(prompt, list) or isinstance(completion, list | dict)
        return "chat" if is_chat else "pairs"
    return "chat" if chosen == "chat" else shape.form


def read_rows(table: Table, data: ChatSettings, form: str) -> Source:
    """`form` is what `find_format` gave, or "prompts". A .txt file is running text."""
    if form == "prompts":
        return _prompts(table, data, "pairs")
    if form == "running":
        return _text_source(table, blocks=True)
    columns = _find_shape(table, data, "pairs" if form == "instructions" else form).columns
    if form == "text" or (form == "pairs" and "prompt" in columns):
        return table_source(table, *columns.values())
    if form == "pairs":  # The prompt is an instruction, and has its other columns with it.
        optional = _beside(columns, chat=False)

        def pairs() -> Iterator[list[Any]]:
            for where, (asked, answer, *others) in table.records(*columns.values(), optional=[*optional.values()]):
                prompt = {"instruction": table.text(asked, columns["instruction"], where)} | _filled(optional, others)
                yield _row([prompt, table.text(answer, columns["output"], where)], where)

        return table_source(table, *columns.values(), rows=pairs)
    return _chat_source(table, columns, _beside(columns, chat=True))


def read_inputs(data: ChatSettings, path: str, trained_on: str, chosen: str = "auto") -> Source:
    """The prompts for a model that was trained on that format: a table's, or one in each file of a folder."""
    tables = input_tables(path)
    if tables or filesystem.children(path) is None:
        return _prompts(Table(tables or path, data), data, trained_on, chosen)
    return folder_source(path, encoding=data.encoding)


def _prompts(table: Table, data: ChatSettings, trained_on: str, chosen: str = "auto") -> Source:
    """A .txt file has a prompt on each line."""
    if table.suffix == ".txt" and table.header:
        return _text_source(table, blocks=False)
    chat, shapes = trained_on in ("chat", "instructions"), _shapes(data)
    named = _named(data)
    wants_text = chosen == "text" or str(data.text_column) in named
    if str(data.text_column) not in data.named_columns:  # It is the run's, and may hold the answer to a `prompt`.
        named.discard(str(data.text_column))
    first = _with_named(shapes, named) if named else []
    if not wants_text and _is_written_out(table, data):
        shapes = [shape for shape in shapes if shape.form != "text"]
    asked = [_asked(shape) for shape in (*first, *shapes)]
    columns = next((columns for columns in asked if _has(table, columns)), None)
    if columns is None:
        raise _no_columns(table, asked)
    # Each row of a JSONL file may have another of the usual columns.
    usual = tuple(map(str, (data.messages_column, data.prompt_column, data.text_column)))
    if named:
        usual = (first_name(*columns.values()), *usual)
    if "instruction" in columns or columns.get("messages") == OTHER_NAMES["messages"]:
        return _chat_source(table, columns, _beside(columns, chat or "messages" in columns))
    if "text" in columns or ("prompt" in columns and not chat):
        return table_source(table, usual, nested=True)
    return _chat_source(table, {"prompt": usual}, _beside(columns, chat=True))


def _asked(shape: _Shape) -> Columns:
    """The column that holds the prompt."""
    return dict([next(iter(shape.columns.items()))])


def _is_written_out(table: Table, data: ChatSettings) -> bool:
    """Data sets often add a column `text` in which a whole conversation or instruction is written out."""
    text, conversation, alpaca = (shape.columns for shape in _shapes(data)[2:])
    if not _has(table, text):
        return False
    if _has(table, alpaca):
        return True
    cells = next(_apart(table).records(*text.values(), optional=[*conversation.values(), "instruction"])).cells
    turns, instruction = parsed(cells[1]), cells[2]
    if isinstance(turns, list) and turns and isinstance(parsed(turns[0]), Mapping):
        return True
    return not is_blank(instruction) and str(instruction).strip() in str(cells[0])


def _apart(table: Table) -> Table:
    """A copy, to look at columns that are not to count as used."""
    return Table(table.paths, table.dialect)


def _allowed(data: ChatSettings, form: str) -> list[_Shape]:
    return [shape for shape in _shapes(data) if form == "auto" or form in shape.forms]


def _find_shape(table: Table, data: ChatSettings, form: str) -> _Shape:
    shapes = _with_named(_allowed(data, form), _named(data))
    found = (shape for shape in shapes if _has(table, shape.columns))
    first = next(found, None)
    if not first:
        refuse_comparisons(table)
        raise _no_columns(table, [shape.columns for shape in shapes])
    if first.form == "text" and shapes[1:] and _is_written_out(table, data):
        return next(found, first)
    return first


def _has(table: Table, columns: Columns) -> bool:
    headings = table.headings(*columns.values())
    return all(matching(column, headings) for column in columns.values())


def _no_columns(table: Table, choices: list[Columns]) -> UserError:
    headings = table.headings()
    if not headings:
        return UserError(f"{table.name} has no rows.")
    wanted = (" and ".join(repr(first_name(column)) for column in columns.values()) for columns in choices)
    return UserError(
        f"{table.path} needs a column {', or '.join(dict.fromkeys(wanted))}. "
        f"It has: {', '.join(repr(heading[:40]) for heading in headings[:30])}. Choose with data.messages_column, "
        "data.prompt_column, data.completion_column or data.text_column, by position if you set data.header=false."
    )


def _beside(columns: Columns, chat: bool) -> Columns:
    """The columns that a row may have beside these. One that the user has put to another use is not among them."""
    optional = dict(BESIDE_A_CHAT) if chat else {"system": BESIDE_A_CHAT["system"]}
    if "instruction" in columns:
        optional |= BESIDE_AN_INSTRUCTION
    taken = [first_name(column) for column in columns.values()]
    return {name: column for name, column in optional.items() if not matching(column, taken)}


def _chat_source(table: Table, columns: Columns, optional: Columns) -> Source:
    """Each row is one cell, as `read_chat` takes it."""

    def rows() -> Iterator[list[Any]]:
        padded = _padded(table, columns | optional)
        for where, cells in table.records(*columns.values(), optional=[*optional.values()]):
            chat = {}
            for (name, column), cell in zip(columns.items(), cells, strict=False):
                may_be_empty = name in ("instruction", "output") and is_blank(cell)
                as_it_is = may_be_empty or (cell and isinstance(cell, list | dict))
                chat[name] = cell if as_it_is else table.text(None if cell == [] else cell, column, where)
            chat |= _filled(optional, cells[len(columns) :])
            is_alone = list(chat) in (["messages"], ["prompt"])
            yield _row([next(iter(chat.values())) if is_alone else chat], where, padded)

    return table_source(table, *columns.values(), rows=rows)


def _filled(columns: Columns, cells: list[Any]) -> dict[str, Any]:
    return {name: cell for name, cell in zip(columns, cells, strict=True) if not is_blank(cell)}


def _padded(table: Table, columns: Columns) -> list[str]:
    """The columns that Parquet or Arrow holds as structs. In one that holds JSON, a null is the data's own."""
    if table.suffix not in arrow.SUFFIXES:
        return []
    structs = [field.name for field in arrow.schema(table.path) if "arrow.json" not in str(field.type)]
    return [name for name, column in columns.items() if matching(column, structs)]


def _row(cells: list[Any], where: str, padded: Collection[str] = ()) -> Row:
    row = Row(cells)
    row.where, row.padded = where, padded
    return row


def _text_source(table: Table, blocks: bool) -> Source:
    def rows() -> Iterator[list[Any]]:
        for part in table.parts():
            yield from _blocks(part) if blocks else ([line.rstrip("\n")] for line in part.lines() if line.strip())

    key = digest(*map(file_digest, table.paths), repr(table.dialect))
    return table_source(table, rows=rows)._replace(key=key)


def _blocks(table: Table) -> Iterator[list[str]]:
    block = ""
    for line in table.lines():
        block += line
        if len(block) > BLOCK:
            yield [block]
            block = ""
    if block.strip():
        yield [block]
