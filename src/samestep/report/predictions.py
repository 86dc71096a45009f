"""The predictions file."""

import csv
import re
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.data.samples import Samples

FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")  # how a cell that a spreadsheet would run begins


def write_predictions(path: Path, batches: list[dict[str, list[Any]]], inputs: Samples) -> None:
    """One row for each input, in input order. `id` arrives as the sample's index."""
    rows = {index: rest for batch in batches for index, *rest in zip(*batch.values(), strict=True)}
    skipped = [""] * (len(batches[0]) - 1)
    with replacing(path) as staged, staged.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(batches[0])
        writer.writerows(map(_inert, (inputs.name(index), *rows.get(index, skipped))) for index in range(len(inputs)))


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell
