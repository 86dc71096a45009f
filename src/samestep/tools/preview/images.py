"""`samestep preview` for images: a sheet of the pixels that the model gets, and a list of what is on it."""

from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from samestep import atomic, output_rule
from samestep.data.images.samples import Images
from samestep.data.samples import Samples, origin
from samestep.engine.task import Task, output_names
from samestep.report.console import table, visible
from samestep.seeds import reseed
from samestep.tasks.image_classification import ImageClassification
from samestep.tools.preview.rows import Row
from samestep.tools.preview.sheet import as_bytes, can_draw, draw_sheet


def holds_images(task: Task, samples: Samples, batch: Any) -> bool:
    match batch:
        case (torch.Tensor(ndim=4) as pixels, torch.Tensor(ndim=1 | 2)):
            ours = isinstance(task, ImageClassification) or isinstance(origin(samples), Images)
            return ours and (pixels.is_floating_point() or pixels.shape[3] == 3)
    return False


def write_sheet(task: Task, samples: Samples, rows: list[Row], path: Path) -> list[str]:
    """Returns the lines for the console."""
    lines = []
    asked = [f"task.{name}" for name in ("mixup", "cutmix") if task.config.task.get(name)]
    if isinstance(task, ImageClassification) and asked and rows[0].loaded.step is not None:
        with task.assembling():  # It makes the mixers.
            rows = _mixed(task, rows)
        lines.append(f"note     the images are mixed within their micro-batches, by {' or '.join(asked)}")
    images, how = as_bytes([row.loaded.batch[0][row.position] for row in rows])
    if how:
        lines.append(f"note     {how}")

    labels = [visible(str(label)) for label in output_names(task.card) or ()]
    drawn = [label if can_draw(label) else f"class {number}" for number, label in enumerate(labels)]
    named = partial(_named, task.card.get("problem"))
    captions, listed = [], []
    for number, row in enumerate(rows, 1):
        answer = row.loaded.batch[1][row.position]
        first, *others = named(answer, drawn)
        captions.append([f"#{number}  {first}", *others])
        step = None if row.loaded.step is None else row.loaded.step + 1
        listed.append([number, step, visible(samples.name(row.sample)), ", ".join(named(answer, labels))])
    if drawn != labels:
        lines.append("note     the sheet gives a class's number where its font lacks the letters. The names are below")
    with atomic.replacing(path) as staged:
        staged.write_bytes(draw_sheet(images, captions))
    output_rule.mark(path, output_rule.PREVIEW)
    listing: list[Any] = [["image", "step", "sample", "label"], *listed]
    if rows[0].loaded.step is None:
        listing = [[number, *rest] for number, _, *rest in listing]
    return [*lines, "", table(listing), "", f"sheet    {path}"]


def _mixed(task: ImageClassification, rows: list[Row]) -> list[Row]:
    """As the training step has it done: for each micro-batch, with the seed of its step and its place in the cut."""
    mixed = []
    for (step, number), group in groupby(rows, lambda row: (row.loaded.step or 0, row.loaded.number)):
        together = list(group)
        reseed(task.config.seed, "model", step, number)
        loaded = together[0].loaded._replace(batch=task.mixed(together[0].loaded.batch))
        mixed += [row._replace(loaded=loaded) for row in together]
    return mixed


def _named(problem: str | None, answer: torch.Tensor, labels: list[str]) -> list[str]:
    """`answer` is a number, a flag for each label, a class, or a share of every class."""
    if problem == "regression":
        return [f"{answer.item():,.7g}"]
    if problem == "multilabel":
        shares = zip(labels, answer.double().tolist(), strict=True)
        named = [name if share > 0.995 else f"{share:.0%} {name}" for name, share in shares if share > 0]
        unsure = [f"{name} (unsure)" for name, is_unsure in zip(labels, answer.isnan(), strict=True) if is_unsure]
        return named + unsure or ["no label"]

    def name(number: Any) -> str:
        return labels[number] if isinstance(number, int) and number < len(labels) else str(number)

    if not answer.ndim:
        return ["no label" if labels and answer < 0 else name(answer.item())]
    present = [number for number in answer.argsort(descending=True).tolist() if answer[number] > 0]
    if len(present) == 1:
        return [name(present[0])]
    return [f"{answer[number]:.0%} {name(number)}" for number in present] or ["no label"]
