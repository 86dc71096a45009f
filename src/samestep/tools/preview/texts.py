"""`samestep preview` for texts, chats, pairs and tagged words: rows decoded from the batches that the model gets."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samestep.data.samples import Samples, origin, positions
from samestep.data.text.causal import IGNORED, Targets
from samestep.data.text.pairs import ROLES, Pairs
from samestep.data.text.samples import Texts
from samestep.data.text.sentences import Sentences, Words
from samestep.data.text.tags import OUTSIDE
from samestep.engine.protocols import Answers
from samestep.engine.task import Task, output_names
from samestep.report.console import visible
from samestep.run.job import counted
from samestep.tools.preview.printing import brackets, indented, marked
from samestep.tools.preview.rows import Row, plain_rows

MOST_TRIED = 32  # rows of the greatest length, among which one that was cut is looked for


def holds_texts(samples: Samples, batch: Any) -> bool:
    """A subclass may have given its batches another shape."""
    match batch:
        case ({"input_ids": torch.Tensor(), "attention_mask": torch.Tensor()}, torch.Tensor()):
            return isinstance(origin(samples), Texts)
    return False


def text_lines(task: Task, samples: Samples, rows: list[Row]) -> Iterator[str]:
    """The `rows`, and then one that is cut and one without a target, if there are such and `rows` has none."""
    whole, members = origin(samples), positions(samples)
    assert isinstance(whole, Texts)
    shown = [(int(members[row.sample]), row, _step_of(row)) for row in rows]
    chosen = [index for index, _, _ in shown]
    idle = _without_target(whole, members, chosen)
    cut_off, cut = _cuts(whole, members, [*chosen, *idle])
    for indices, why in ((cut, "a cut"), (idle, "a row without a target")):
        for index in indices:
            where = "" if index in members else ", from the part of the data that is not in this split"
            shown.append((index, plain_rows(whole, np.array([index]))[0], f"added to show {why}{where}"))

    marks = brackets(sys.stdout.encoding)
    if isinstance(whole, Targets):
        yield f"targets  the model learns to write what is between {marks[0]} and {marks[1]}"
    for index, row, remark in shown:
        tokens, targets, about = _unpacked(task, row)
        text, rest = marked(whole.tokenizer, tokens, targets, cut_off.get(index, []), marks)
        title = f"sample {whole.name(index)}" + (f" ({remark})" if remark else "")
        yield f"\n{title}: {counted(len(tokens), 'token')}, {about}"
        yield indented(text, marks[1])
        if cut_off.get(index):
            yield "  cut off by data.max_length, beginning with:"
            yield indented(rest, marks[1])


def _without_target(whole: Texts, members: np.ndarray, chosen: list[int]) -> list[int]:
    """One such row, of this split if it can be, unless one is chosen already."""
    if not isinstance(whole, Targets):
        return []
    idle = whole.without_target()
    if not len(idle) or np.isin(chosen, idle).any():
        return []
    return [int(next(iter(np.intersect1d(idle, members)), idle[0]))]


def _cuts(whole: Texts, members: np.ndarray, chosen: list[int]) -> tuple[dict[int, list[int]], list[int]]:
    """The tokens that were cut off each row, and one row that is cut, unless one is chosen already."""
    if whole.first_cut is None:
        return {}, []
    longest = members[whole.lengths[members] >= whole.lengths[whole.first_cut]][:MOST_TRIED].tolist()
    asked = sorted({*chosen, *longest, whole.first_cut})
    cut_off = dict(zip(asked, whole.cut_off(asked), strict=True))
    if any(cut_off[index] for index in chosen):
        return cut_off, []
    return cut_off, [next((index for index in longest if cut_off[index]), whole.first_cut)]


def _step_of(row: Row) -> str:
    return "" if row.loaded.step is None else f"step {row.loaded.step + 1}"


def _unpacked(task: Task, row: Row) -> tuple[list[int], list[bool], str]:
    """The row's tokens without padding, which of them are targets, and its label or the count of its targets."""
    inputs, answers = row.loaded.batch
    real, answer = inputs["attention_mask"][row.position].bool(), answers[row.position]
    tokens = inputs["input_ids"][row.position][real].tolist()
    is_index = not answer.is_floating_point() and answer.dtype != torch.bool
    if not is_index and isinstance(task, Answers) and (given := task.answers(row.loaded.batch).get("target")):
        return tokens, [], _in_words(given[row.position])
    labels = output_names(task.card)
    if is_index and answer.ndim and answer.shape == real.shape:  # Each position holds the token that follows it.
        targets = [False, *(answer[real][:-1] != IGNORED).tolist()]
        return tokens, targets, counted(sum(targets), "target") if any(targets) else "no target, so it teaches nothing"
    if answer.ndim or not is_index or not labels:
        return tokens, [], f"label {answer.tolist()}"
    return tokens, [], f"label {visible(labels[answer])}" if answer >= 0 else "no label"


def _in_words(target: Any) -> str:
    """A list of names, or a number."""
    if isinstance(target, list):
        names = ", ".join(visible(str(name)) for name in target)
        return f"{'labels' if target[1:] else 'label'} {names}" if target else "no label"
    return f"label {target:.7g}" if isinstance(target, float) else f"label {visible(str(target))}"


def pair_lines(samples: Samples, rows: list[Row]) -> Iterator[str]:
    whole = origin(samples)
    assert isinstance(whole, Pairs)
    marks = brackets(sys.stdout.encoding)
    for row in rows:
        inputs, roles, _ = row.loaded.batch
        step = f" ({_step_of(row)})" if _step_of(row) else ""
        yield f"\nsample {samples.name(row.sample)}{step}"
        own = [position for position, sample in enumerate(row.loaded.indices) if sample == row.sample]
        for position, entry in zip(own, whole.entries(int(positions(samples, row.sample))), strict=True):
            tokens = inputs["input_ids"][position][inputs["attention_mask"][position].bool()].tolist()
            cut = ", cut by data.max_length" if whole.arrays["cut"][entry] else ""
            yield f"  {ROLES[roles[position]]}: {counted(len(tokens), 'token')}{cut}"
            yield indented(marked(whole.tokenizer, tokens, [], [], marks)[0], marks[1])


def holds_words(samples: Samples, batch: Any) -> bool:
    """A subclass may have given its batches another shape."""
    match batch:
        case ({"input_ids": _, "attention_mask": _}, Words()):
            return isinstance(origin(samples), Sentences)
    return False


def word_lines(samples: Samples, rows: list[Row], labels: list[str]) -> Iterator[str]:
    whole = origin(samples)
    assert isinstance(whole, Sentences)
    opening, closing = brackets(sys.stdout.encoding)
    yield f"targets  a word's tag follows its first token, as in {opening}{labels[-1]}{closing}. {OUTSIDE} is not shown"
    for row in rows:
        inputs, words = row.loaded.batch
        own, width = words.sentences == row.position, inputs["input_ids"].shape[1]
        names = [labels[tag] if tag >= 0 else "no label" for tag in words.tags[own].tolist()]
        tags = dict(zip(words.positions[own].tolist(), names, strict=True))
        windows = sorted({position // width for position in tags})
        step = "" if row.loaded.step is None else f" (step {row.loaded.step + 1})"
        parts = f" in {len(windows)} windows" if windows[1:] else ""
        yield f"\nsample {samples.name(row.sample)}{step}: {counted(len(tags), 'word')}{parts}"
        for window in windows:
            ids = inputs["input_ids"][window][inputs["attention_mask"][window].bool()].tolist()
            shown = []
            for position, token in enumerate(whole.tokenizer.convert_ids_to_tokens(ids), window * width):
                tag = tags.get(position, OUTSIDE)
                shown.append(token if tag == OUTSIDE else f"{token}{opening}{tag}{closing}")
            yield indented(" ".join(shown), closing)
