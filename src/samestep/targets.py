"""Building what a `_target_` names, with a short error where that fails."""

from collections.abc import Mapping
from typing import Any

import hydra
from hydra.errors import InstantiationException

from samestep.errors import UserError
from samestep.settings import Settings


def locate(key: str, target: str) -> Any:
    """The class or function at the import path `target`. `key` is its section, for the error."""
    try:
        return hydra.utils.get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot import {key}._target_={target}: {error.__cause__ or error}") from error


def build(key: str, section: Mapping[str, Any], **given: Any) -> Any:
    """Call the section's `_target_`. Its other keys are the arguments, and may be `_target_` sections themselves."""
    locate(key, section["_target_"])
    return build_arguments(key, given | dict(section))


def build_arguments(key: str, section: Mapping[str, Any]) -> Any:
    try:
        return hydra.utils.instantiate({"_convert_": "all", **Settings(section).plain()})
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, UserError):
            raise cause from None
        where = str(error).partition("full_key: ")[2].strip()
        what = str(error).splitlines()[0].rstrip(":,") if where or not cause else f"{section.get('_target_')} failed"
        reason = f": {type(cause).__name__}: {cause.__cause__ or cause}" if cause else ""
        raise UserError(f"cannot build {key}{f', at {where}' if where else ''}. {what}{reason}") from error
