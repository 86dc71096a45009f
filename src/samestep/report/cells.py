"""A cell of the predictions file as JSON."""

import base64
import json
import math
from typing import Any

from samestep.data.tables.cells import NumberText


def as_number(cell: Any) -> Any:
    """The number that a cell was in a JSON table, whose reader gives it as it was typed. Any other cell as it is."""
    return json.loads(cell) if isinstance(cell, NumberText) else cell


def as_json(cell: Any) -> str:
    return json.dumps(_plain(cell), ensure_ascii=False)


def as_text(cell: Any) -> str:
    """JSON, without the quotes around a text."""
    plain = _plain(cell)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """In JSON's types. It has neither NaN nor infinity, so those become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return as_number(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):  # an array or a tensor
        return _plain(value.tolist())
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
