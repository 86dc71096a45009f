"""Where a rank's output goes, and how results are shown."""

import faulthandler
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from samestep import redact
from samestep.report.page import cell

log = logging.getLogger("samestep")
INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff]")


class _Print(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)  # The progress bar replaces sys.stdout while it shows.


def redirect(path: Path, rank: int) -> TextIO:
    """Send all output to the rank's log, but for rank 0's `print` and our messages. Returns the former stderr."""
    sys.stdout.flush()
    screen, errors = (os.fdopen(os.dup(fd), "w", buffering=1, errors="backslashreplace") for fd in (1, 2))
    with path.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    redact.mask(screen, errors, sys.stdout, sys.stderr)
    faulthandler.enable(2)
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", level=logging.WARNING, force=True)
    log.setLevel(logging.INFO)
    if rank == 0:
        sys.stdout = screen
        log.addHandler(_Print())
    return errors


def visible(text: str) -> str:
    """With control characters as Python writes them, so that they can be seen and do nothing to the terminal."""
    return INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])
