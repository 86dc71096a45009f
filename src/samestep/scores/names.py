"""What the name of a score says without doubt: which end of it is best, and whether it is the loss."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from samestep.data.splits.sets import loader_of, without_loader

LOWER = r"(?<!g)loss(?!less)|error|perplexity|distance|\b(err|r?mse|mae|mape|wer|cer|nll|fid)\b"
HIGHER = (
    r"accuracy|precision|recall|pearson|spearman|rouge|bleu"
    r"|\b(acc|f1|auc|auroc|m?iou|dice|map|mrr|ndcg|psnr|ssim|r2|mcc)\d*\b"
)
REVERSED = r"\b(neg|negative|negated|minus|inv|inverse|gain|drop|gap|reduction|improvement)\b"
OF_THE_SPLIT = {"val", "valid", "validation", "eval", "dev", "test", "epoch", "avg", "mean"}


def higher_is_better(name: str) -> bool | None:
    """None unless the name settles it. `dice_loss` is a loss, but `neg_loss` and `error_recall` could be either."""
    words = _words(name)
    text = " ".join(words)
    if re.search(REVERSED, text):
        return None
    if "loss" in words:
        return False
    lower, higher = bool(re.search(LOWER, text)), bool(re.search(HIGHER, text))
    return None if lower == higher else higher


def losses(names: Iterable[str]) -> list[str]:
    """The names that could stand for the loss. One that is logged by step and by epoch counts once."""
    found = [name for name in names if re.search(r"(?<!g)loss(?!less)", name.lower())]
    found = [name for name in found if name.removesuffix("_epoch") == name or name.removesuffix("_epoch") not in found]
    plain = [name for name in found if set(_words(name)) - OF_THE_SPLIT == {"loss"}]
    if plain:
        return [min(plain, key=len)]
    return found


def first_loaders_losses(names: Collection[str], loaders: int) -> list[str]:
    """The same for an evaluation of several loaders, where the first one's loss is meant.

    A module that names the loaders' losses itself, one for each, is taken to log them in order.
    """
    by_plain_name = {without_loader(name): name for name in names if loader_of(name) == 0}
    by_plain_name |= {name: name for name in names if loader_of(name) is None}
    found = [by_plain_name[name] for name in losses(by_plain_name)]
    if len(found) == loaders and all(loader_of(name) is None for name in found):
        return found[:1]
    return found


def numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """The scores that are single numbers, without lists and matrices."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
