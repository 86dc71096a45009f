"""What a cell or a field of a published chat holds: JSON, parts, or one of the many ways to say nothing."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from samestep.data.tables.json_rows import TypedFloat

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file")


def parsed(cell: Any) -> Any:
    """The list or dict that a text spells, as JSON or as pandas writes it into a CSV. Any other value as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell, strict=False)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell


def as_json(value: Any) -> str:
    return value.typed if isinstance(value, TypedFloat) else json.dumps(value, ensure_ascii=False, default=str)


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or cell != cell  # pandas writes NaN for a missing value


def is_nothing(cell: Any) -> bool:
    """Whether it is one of the ways to say that there are no tools or calls."""
    value = parsed(cell)
    if isinstance(value, Mapping):
        return all(map(is_blank, value.values()))
    return is_blank(value) or value is False or str(value).strip().lower() in ("null", "none", "false")


def are_plain_values(cell: Any) -> bool:
    """Such as the names of tools that were used. JSON that is broken is not among them."""
    found = parsed(cell)
    values = found if isinstance(found, list | tuple) else [found]
    return not is_nothing(cell) and not any("{" in str(value) for value in values)


def are_texts(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(each, str) for each in cell)


def are_parts(content: Any) -> bool:
    """Whether it is content in parts, and not data that happens to be a list."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(entry: Any) -> bool:
    fields = present(entry) if isinstance(entry, Mapping) else {}
    kind = fields.pop("type", None)
    if kind in TEXT_PARTS:
        return "text" in fields and fields.keys() <= {"text", "annotations", "cache_control", "weight"}
    return kind in MEDIA_PARTS and (not fields or bool(fields.keys() & {kind, "image_url", "source", "mimeType"}))


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in present(value).items()}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value
