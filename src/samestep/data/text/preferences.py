"""Refusing preference data, of which a language model would learn the bad answers too, or the wrong column."""

from samestep.data.tables import Table
from samestep.data.tables.cells import parsed, spelling
from samestep.data.tables.columns import Column, matching
from samestep.data.text.chats import holds_messages
from samestep.errors import UserError

CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
PROMPTS = ("prompt", "question", "instruction", "conversations", "messages", "input")
VERDICT = ("label", "kto_tag")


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
