"""Saying so when a model scores no better than one that has learnt nothing."""

import math
from collections.abc import Mapping
from statistics import pstdev
from typing import Any

from samestep.report.page import cell
from samestep.report.records import SPLITS, are_numbers, has_earlier_best

NOISE = 2  # standard errors
UNEQUAL = 0.8  # the share of the commonest class, from which on accuracy says little
FEW_SAMPLES = 100
WHAT_TO_TRY = "Train for longer, try another optimizer.lr, and check the labels with the command preview."
NEVER_RIGHT = {"entity_f1": "entity", "f1_micro": "label"}  # scores that are 0 if the model finds nothing

Values = Mapping[str, Any]


def baseline_note(result: Values, details: Values) -> str:
    """From result.json and details.json, on the weights that the run directory stands for. Empty if they do better."""
    scores = result.get("best") or result
    split = next((split for split in SPLITS if f"{split}/samples" in scores), "val")
    note = _note(scores, details, split)
    if not (note and has_earlier_best(result)):
        return note
    if split == "val" and "val/samples" in result and not _note(result, details, split):
        return f"in best.ckpt, {note} The final weights do better: checkpoint.monitor chooses which are kept as best."
    return f"in best.ckpt, {note}"


def _note(scores: Values, details: Values, split: str) -> str:
    for name, thing in NEVER_RIGHT.items():
        if scores.get(f"{split}/{name}") == 0:
            return f"{split}/{name} is 0: the model gets no {thing} right. {WHAT_TO_TRY}"
    return _on_accuracy(scores, details, split) or _on_error(scores, details, split)


def _on_accuracy(scores: Values, details: Values, split: str) -> str:
    accuracy, support = scores.get(f"{split}/accuracy"), details.get(f"{split}/class_support")
    if not (isinstance(accuracy, int | float) and isinstance(support, list) and are_numbers(support, len(support))):
        return ""
    counts = [count for count in support if count]
    if len(counts) < 2:  # Where all samples have one class, the guess is perfect.
        return ""
    total = sum(counts)
    guess = max(counts) / total
    if not accuracy <= guess + NOISE * math.sqrt(guess * (1 - guess) / total):
        return ""
    verdict = "no better than" if accuracy <= guess + 1e-9 else "within noise of"
    finding = (
        f"{split}/accuracy {cell(float(accuracy))} is {verdict} always guessing the commonest class, "
        f"which scores {cell(guess)} on these {total:,.0f} samples."
    )
    if accuracy == 1:
        return f"{finding} They are too few to tell: score it on more."
    if guess >= UNEQUAL:
        return f"{finding} With classes this unequal, judge by {split}/f1_macro, and try task.class_weights=true."
    if total < FEW_SAMPLES and accuracy > guess + 1e-9:
        return f"{finding} More samples would tell the two apart. {WHAT_TO_TRY}"
    return f"{finding} {WHAT_TO_TRY}"


def _on_error(scores: Values, details: Values, split: str) -> str:
    """Only where details.json holds every target of the split."""
    error, points = scores.get(f"{split}/rmse"), details.get(f"{split}/points")
    if not (isinstance(error, int | float) and isinstance(points, list)):
        return ""
    targets = [point[0] for point in points if are_numbers(point, 2) and point[0] is not None]
    if len(targets) < 2 or len(targets) != scores.get(f"{split}/samples"):
        return ""
    guess = float(pstdev(targets))
    if not 0 < guess <= error:
        return ""
    return (
        f"{split}/rmse {cell(float(error))} is no better than always predicting the mean, "
        f"which scores {cell(guess)} on these {len(targets):,} samples. {WHAT_TO_TRY}"
    )
