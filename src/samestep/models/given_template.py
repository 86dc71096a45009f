"""Reading `model.chat_template`: a file, or a model whose template to take."""

import json
from pathlib import Path
from typing import Any

import transformers

from samestep.data.text.chat_template import ChatTemplate
from samestep.errors import UserError

SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")  # A name with one of these is not looked for on the hub.
Template = str | dict[str, str]  # Some models have several, by name.


def read_template(name: str, tokenizer: Any, trust_remote_code: bool) -> Template:
    """The template is set on `tokenizer`, and tried with it."""
    path, special = Path(name).expanduser(), []
    try:
        if "{%" in name or "{{" in name:
            raise UserError("that is a template itself. Save it in a file, and give its path.")
        if path.is_file() or (path.suffix in SUFFIXES and not path.is_dir()):
            template = _of_file(path)
        else:
            other = transformers.AutoTokenizer.from_pretrained(
                path if path.is_dir() else name, trust_remote_code=trust_remote_code
            )
            template, special = other.chat_template, list(other.get_added_vocab())
        if not template:
            raise UserError("it has no chat template. Give a Jinja file, or an instruct model.")
        tokenizer.chat_template = template
        ChatTemplate(tokenizer, None).check_fit(special)
    except UserError as error:
        raise UserError(f"model.chat_template={name[:200]}: {error}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"cannot read model.chat_template={name[:200]}: {str(error).splitlines()[0].rstrip('.: ')}. "
            "Give a Jinja file in UTF-8, a model's folder, or a Hugging Face id that this machine can reach."
        ) from error
    return template


def _of_file(path: Path) -> Template | None:
    """Jinja, or a file such as tokenizer_config.json."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".json":
        return text
    match json.loads(text):
        case {"chat_template": str(template)}:
            return template
        case {"chat_template": list(several)}:
            return {each["name"]: each["template"] for each in several}
    return None
