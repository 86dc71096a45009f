"""What a cell or a field of a published chat holds: JSON, parts, or one of the many ways to say nothing."""

import json
from collections.abc import Mapping
from typing import Any

from samestep.data.tables.cells import TypedFloat, is_blank, parsed

TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file")


def as_json(value: Any) -> str:
    return value.typed if isinstance(value, TypedFloat) else json.dumps(value, ensure_ascii=False, default=str)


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
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value
