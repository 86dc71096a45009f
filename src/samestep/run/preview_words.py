"""`samestep preview` for tagged words: the tokens of each window, and the tags that the model learns at them."""

import sys
from collections.abc import Iterator
from typing import Any

from samestep.data.samples import Samples
from samestep.data.subsets import origin
from samestep.data.text.sentences import Sentences
from samestep.data.text.tags import OUTSIDE
from samestep.data.text.windows import Words
from samestep.report.marked_text import brackets, indented
from samestep.run.first_samples import Row
from samestep.run.job import counted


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
