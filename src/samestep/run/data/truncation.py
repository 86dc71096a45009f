"""For result.json: how many texts were truncated, and how many were left out. A count of 0 is not listed."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning import Callback

from samestep.collectives import gather
from samestep.data.extras import account_of
from samestep.data.samples import Samples, origin
from samestep.data.text.samples import ANSWER_TRUNCATED, INPUT_TRUNCATED, Texts, are_truncated

log = logging.getLogger(__name__)


def truncation_counts(splits: Mapping[str, Samples]) -> dict[str, int]:
    counts = {}
    for split, samples in splits.items():
        whole = origin(samples)
        if not isinstance(whole, Texts):
            continue
        counts[f"{split}/truncated"] = int(are_truncated(samples, np.arange(len(samples))).sum())
        is_complete = len(samples) + whole.unanswered == len(whole)
        if split == "train" or is_complete:  # A hold-out would count the training file's rows a second time.
            account = account_of(whole)
            counts[f"{split}/left_out"] = whole.unanswered + (sum(account.left_out.values()) if account else 0)
    return {name: count for name, count in counts.items() if count}


class TruncatedRows(Callback):
    """Counts the predictions that are marked as truncated."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def on_predict_batch_end(self, trainer: Any, task: Any, outputs: Any, *_: Any) -> None:
        for column in (INPUT_TRUNCATED, ANSWER_TRUNCATED):
            self.counts[f"predict/{column}"] += sum(map(bool, (outputs or {}).get(column, ())))

    def on_predict_end(self, trainer: Any, task: Any) -> None:
        self.counts = sum(gather(self.counts), Counter())  # Adding counters drops their zeros.
        unfinished = self.counts[f"predict/{ANSWER_TRUNCATED}"]
        if unfinished:
            log.info(
                f"note     {unfinished:,} answers were cut off before their end, and are marked in {ANSWER_TRUNCATED}. "
                "For longer ones, raise task.max_new_tokens"
            )
