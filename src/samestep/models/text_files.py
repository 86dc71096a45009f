"""What a Hugging Face model comes with: its config, tokenizer, settings for generation and chat template."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.utils import cached_file

from samestep.data.text.chat_template import ChatTemplate
from samestep.errors import Untrusted, UserError
from samestep.models import hub

GENERATION = "generation_config.json"
SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")  # A name with one of these is not looked for on the hub.
Template = str | dict[str, str]  # Some models have several, by name.


class TextFiles:
    """A model's name, and whether its own code may run."""

    def __init__(self, name: str, card: dict[str, Any]) -> None:
        self.name = name
        self.card = card
        self.remote_code = False
        transformers.logging.disable_progress_bar()
        transformers.logging.disable_default_handler()  # Its notes go to the rank's log.
        transformers.logging.enable_propagation()

    @cached_property
    def revision(self) -> str | None:
        """The commit of a model from the hub. To ask for it may reach the hub."""
        return hub.pin(self.name, self.card)

    @property
    def published(self) -> dict[str, Any]:
        """Its config.json."""
        return json.loads(self.card["files"]["config.json"])

    def fetch(self, remote_code: bool, prefix_space: bool) -> None:
        """Into the card. With `prefix_space`, a tokenizer like RoBERTa's takes a text's first word as any other."""
        self.remote_code = remote_code
        with self.fetching():
            config = self.load_config(self.name, revision=self.revision)
            tokenizer = self.load_tokenizer(self.name, revision=self.revision)
            if prefix_space and _is_byte_level(tokenizer):
                tokenizer = self.load_tokenizer(self.name, revision=self.revision, add_prefix_space=True)
            self.card["files"] = _files_of(config, tokenizer)
        if remote_code and any(b'"auto_map"' in content for content in self.card["files"].values()):
            self.card["remote_code"] = True

    def open(self, trust: bool) -> tuple[Any, Any]:
        """The card's config and tokenizer. `trust` lets them name code to run, which a stored config cannot allow."""
        if self.card.get("remote_code") and not self.remote_code:
            self._allow_code(trust)
        with _folder_of(self.card["files"]) as folder:
            try:
                return self.load_config(folder), self.load_tokenizer(folder)
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                self._allow_code(trust)
                return self.load_config(folder), self.load_tokenizer(folder)

    def load_config(self, source: str, **options: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=self.remote_code, **options)
        if self.remote_code:
            config.name_or_path = self.name  # The model's code is read from there.
        return config

    def published_config(self) -> Any:
        """As the model's source has it today."""
        with self.fetching():
            return self.load_config(self.name, revision=self.revision)

    def load_tokenizer(self, source: str, **options: Any) -> Any:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=self.remote_code, **options)

    def generation_settings(self, fetch: bool) -> dict[str, Any] | None:
        """Such as the temperature. None if the model is out of reach. An older one has them in its config.json."""
        settings = self._read(GENERATION, fetch)
        if settings is None:
            config = self._read("config.json", fetch)
            if config is None:
                return None
            known = transformers.GenerationConfig().to_dict()
            settings = {key: value for key, value in config.items() if key in known and not key.endswith("_token_id")}
        settings.pop("transformers_version", None)
        return {key: value for key, value in settings.items() if not key.startswith("_")}

    def find(self, file: str) -> Path | None:
        """One of the model's files, or None if it has no such file."""
        with self.fetching():
            return hub.find(self.name, file, self.revision)

    def _read(self, file: str, fetch: bool) -> dict[str, Any] | None:
        try:
            path = cached_file(self.name, file, revision=self.revision if fetch else None, local_files_only=not fetch)
            return json.loads(Path(path).read_bytes()) if path else None
        except OSError:
            return None

    def has_own_code(self) -> UserError:
        return UserError(
            f"model.name={self.name} comes with Python code of its own, which would run with your rights. "
            "If you trust its source, set model.trust_remote_code=true."
        )

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise self.has_own_code() from error
            raise UserError(
                f"cannot load model.name={self.name}: {str(error).splitlines()[0]} "
                "Give a Hugging Face id that this machine can reach, or a folder."
            ) from error

    def _allow_code(self, trust: bool) -> None:
        if not trust:
            raise Untrusted("the checkpoint", f"custom code for {self.name}", "under auto_map")
        self.remote_code = True


def _is_byte_level(tokenizer: Any) -> bool:
    splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    return isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)


def _files_of(*parts: Any) -> dict[str, bytes]:
    """What they save, by path. A tokenizer keeps its further chat templates in a folder of their own."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@contextlib.contextmanager
def _folder_of(files: dict[str, bytes]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            if not path.resolve().is_relative_to(Path(folder).resolve()):  # A card is not trusted to choose where.
                path = Path(folder, path.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield folder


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
