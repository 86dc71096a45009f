"""Hugging Face models and tokenizers. The card keeps their files, so a checkpoint needs no hub or folder."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from samestep.data.digests import digest
from samestep.engine.settings import names_weights
from samestep.engine.task import Outputs
from samestep.errors import Untrusted, UserError, did_you_mean
from samestep.models import generation, hub
from samestep.models.adapter_export import WEIGHTS
from samestep.models.lengths import length_limit
from samestep.models.lora import Lora
from samestep.models.padding import Padding
from samestep.models.settings import TextModelSettings
from samestep.models.text_export import PROBES, check_same_logits, load_copy, probe
from samestep.models.vocabulary import Vocabulary

FIRST_TOKEN_HEADS = ("bert", "camembert", "deberta-v2", "distilbert", "electra", "roberta", "xlm-roberta")


def keep_first_token(model: Any) -> None:
    """These heads read only the first token, so after its attention the last layer need not compute the others."""
    if layer := _after_last_attention(model):
        layer.register_forward_pre_hook(lambda _, inputs: tuple(states[:, :1] for states in inputs))


def logits_at(model: Any, inputs: dict[str, torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
    """A token classifier's, at `positions` in the flattened batch. Its last layer skips the others where it can."""
    layer = _after_last_attention(model)
    if layer is None:
        return model(**inputs).logits.flatten(0, 1)[positions]

    def select(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(states.flatten(0, 1).index_select(0, positions)[None] for states in arguments)

    with layer.register_forward_pre_hook(select):
        return model(**inputs).logits[0]


def _after_last_attention(model: Any) -> nn.Module | None:
    """From there on, these encoders treat each token by itself."""
    kind, base = model.config.model_type, model.base_model
    chunk_size = getattr(model.config, "chunk_size_feed_forward", 0)
    if kind not in FIRST_TOKEN_HEADS or chunk_size:
        return None
    return base.transformer.layer[-1].sa_layer_norm if kind == "distilbert" else base.encoder.layer[-1].attention.output


def _is_byte_level(tokenizer: Any) -> bool:
    splitter = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    return isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)


def _files_of(parts: tuple[Any, ...]) -> dict[str, bytes]:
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


class TextModel:
    def __init__(
        self,
        model: TextModelSettings,
        card: dict[str, Any],
        generates: bool = False,
        trust: bool = False,
        takes_words: bool = False,
    ) -> None:
        """`trust` lets a card's files name code, which transformers then runs. A stored config cannot allow that.

        With `takes_words`, a tokenizer like RoBERTa's gives a text's first word the tokens that it has after a space.
        """
        if not isinstance(model.name, str):
            raise UserError(f"model.name={model.name} is not allowed. Give a Hugging Face id, or a folder.")
        self.name, stored = model.name, "files" in card
        self.card, self.remote_code, self.is_new = card, False, not stored
        self.builder: Any = None
        self.dtype = torch.bfloat16 if model.lora and model.base_dtype == "bfloat16" else torch.float32
        self.lora = Lora(model.lora_options.plain(), self.dtype, generates) if model.lora else None
        transformers.logging.disable_progress_bar()
        transformers.logging.disable_default_handler()  # Its notes go to the rank's log.
        transformers.logging.enable_propagation()
        untrusted = Untrusted("the checkpoint", f"custom code for {self.name}", "under auto_map")
        if not stored:
            self.remote_code = bool(model.get("trust_remote_code"))
            with self._fetching():
                parts = self._load(self.name, self.revision)
                if takes_words and _is_byte_level(parts[1]):
                    parts = self._load(self.name, self.revision, add_prefix_space=True)
                card["files"] = _files_of(parts)
                if generates:
                    card["generation"] = generation.published_settings(self.name, self.revision)
            if self.remote_code and any(b'"auto_map"' in content for content in card["files"].values()):
                card["remote_code"] = True
        elif card.get("remote_code"):
            if not trust:
                raise untrusted
            self.remote_code = True
        with _folder_of(card["files"]) as folder:
            try:
                self.config, self.tokenizer = self._load(folder)
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
                if not trust:
                    raise untrusted from error
                self.remote_code = True
                self.config, self.tokenizer = self._load(folder)
        if self.remote_code:
            self.config.name_or_path = self.name  # The model's code is read from there.
        self._published = self.config.architectures or [], dict(self.config.id2label or {})
        self.digest = digest(sorted(card["files"].items()))
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise UserError(f"model.name={self.name} has no tokenizer files. Save its tokenizer there too.")
        for field in model.options:
            if not hasattr(self.config, field) and field != "pad_token_id":
                raise UserError(f"{self.name} has no option {field}.{did_you_mean(field, self.config.to_dict())}")
        self.config.update(model.options.plain())
        # A file's embeddings must fit. To read the key itself would count as the task's taking care of its value.
        if not stored and names_weights(model.plain().get("weights")):
            card.setdefault("vocabulary", {"size": 0})
        settled = card.setdefault("vocabulary", {})
        self.vocabulary = Vocabulary(self.name, self.config, self.tokenizer, settled, bool(model.pretrained))
        self.padding = Padding(self.config, self.tokenizer, self.vocabulary.size, self.vocabulary.keeps_padding)
        if generates:
            self.padding.for_generation()
        elif takes_words:
            self.padding.for_tagging()
        else:
            self.padding.for_classification(given="pad_token_id" in model.options)
        if generates and "stops" not in card:
            card["stops"] = self._stops()
        self.stops = card.get("stops")

    @cached_property
    def revision(self) -> str | None:
        """The commit of a model from the hub. To ask for it may reach the hub."""
        return hub.pin(self.name, self.card)

    def limit(self, max_length: int | str | None) -> int | None:
        """`max_length`, or less where the model has fewer positions."""
        return length_limit(self.config, self.tokenizer, max_length)

    def labels(self, head: str) -> list[str]:
        """The names of the published model's outputs, if the name of its class ends in `head`."""
        classes, names = self._published
        return [names[index] for index in sorted(names)] if any(name.endswith(head) for name in classes) else []

    def build(self, auto_class: str, pretrained: bool, fields: dict[str, Any]) -> nn.Module:
        """In our own dtype and in training mode: `from_pretrained` alone keeps the saved one and turns dropout off."""
        self.config.update(fields)
        builder = getattr(transformers, auto_class)
        custom = auto_class in getattr(self.config, "auto_map", ())
        if type(self.config) not in builder._model_mapping and not (custom and self.remote_code):
            if custom:
                raise self._has_own_code()
            raise UserError(f"model.name={self.name} is no model for this task: {auto_class} does not take it.")
        self.builder = builder
        if self.lora:
            self.lora.forget()
        self.vocabulary.settle_size()
        if pretrained:
            model = self._pretrained(self.config)
        else:
            config = self.vocabulary.for_loading(self.config)
            model = builder.from_config(config, dtype=self.dtype, trust_remote_code=self.remote_code)
        self.vocabulary.fit(model, self.stops or [])
        self.padding.apply(model)
        if self.stops:
            padding = self.tokenizer.pad_token_id
            model.generation_config = transformers.GenerationConfig(eos_token_id=self.stops, pad_token_id=padding)
        if self.lora:
            self.lora.add(model, auto_class, self.vocabulary.rows_to_train(model, pretrained, self.stops or []))
            if not self.vocabulary.allows_untied:
                self.lora.check_ties(model)
        if pretrained and self.is_new:
            self.vocabulary.report()
            if self.lora:
                self.lora.report(model, self.vocabulary.named)
        return model.train()

    def export(self, model: Any, folder: Path) -> Outputs:
        """The copy is loaded, and its inputs are tokenised, from the folder alone."""
        expected = probe(model, self.tokenizer, self._trained_tokens())
        model = self.lora.merge(model) if self.lora else model
        model.float().save_pretrained(folder)
        self._save_beside_weights(folder)
        copy = load_copy(model, self.builder, folder, self.remote_code)
        found = probe(copy, self._load_tokenizer(str(folder)), self._trained_tokens())
        return Outputs(expected, {"model.safetensors": found})

    def export_adapter(self, model: Any, folder: Path) -> Outputs:
        """The copy is what peft makes of the folder and of the base model, as that is today."""
        if not (self.lora and self.lora.tuner):
            raise UserError("export.merge=false is for a run with model.lora=true. Leave it out.")
        expected = probe(model, self.tokenizer, self._trained_tokens())
        self.lora.save(model, self.name, self.revision, folder, self.vocabulary.is_enlarged)
        self._save_beside_weights(folder)
        if self.stops:
            with self._fetching():
                config = self._load(self.name, self.revision)[0]
        else:
            model.config.save_pretrained(folder)  # for its labels
            config = self._load(str(folder))[0]
        if self.remote_code:
            config.name_or_path = self.name
        base = self._pretrained(config).float()
        self.vocabulary.fit(base, [])
        self.padding.apply(base)
        copy = self.lora.load_copy(model, base, self.name, folder)
        return Outputs(expected, {WEIGHTS: probe(copy, self._load_tokenizer(str(folder)), self._trained_tokens())})

    def _trained_tokens(self) -> str:
        return self.tokenizer.decode(self.lora.tokens[-3:]) if self.lora else ""

    def check_forward(self, model: Any, forward: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> None:
        """That the task's `forward`, which an export cannot hold, adds nothing to the model."""
        inputs = dict(self.tokenizer(PROBES, padding=True, truncation=True, return_tensors="pt"))
        check_same_logits(forward(inputs), model(**inputs).logits)

    def _save_beside_weights(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        if not self.stops:
            return
        settings = self.card.get("generation")
        if settings is None:  # They were not recorded, and a checkpoint must open without the hub.
            settings = generation.published_settings(self.name, None, fetch=False)
        if settings is None:
            print(f"note     model.name={self.name} is not on this machine, so the export lacks its sampling settings")
        generation.save_settings(settings or {}, self.stops, self.tokenizer.pad_token_id, folder)

    def _stops(self) -> list[int]:
        """The tokens that end an answer. An instruct model can have one besides its tokenizer's."""
        try:
            own = transformers.GenerationConfig.from_pretrained(
                self.name, revision=self.revision or "main"
            ).eos_token_id
        except OSError:
            own = None
        found = {self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}
        if not found:
            raise UserError(f"model.name={self.name} has no end-of-text token. task=causal_lm needs a decoder.")
        return sorted(found)

    def _pretrained(self, config: Any) -> nn.Module:
        with self._fetching():
            model, report = self.builder.from_pretrained(
                self.name,
                revision=self.revision,
                config=self.vocabulary.for_loading(config),
                dtype=self.dtype,
                ignore_mismatched_sizes=True,  # a head for other labels is replaced
                output_loading_info=True,
                trust_remote_code=self.remote_code,
                use_kernels=False,  # or a GPU fetches some from the hub, which a model from `from_config` lacks
            )
        for key, *_ in report["mismatched_keys"]:
            if key.startswith(f"{model.base_model_prefix}."):
                raise UserError(f"the weights of {self.name} do not fit at {key}. Check model.options.")
        return model

    def _load(self, source: str, revision: str | None = None, **for_tokenizer: Any) -> tuple[Any, ...]:
        config = transformers.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=self.remote_code)
        return config, self._load_tokenizer(source, revision=revision, **for_tokenizer)

    def _load_tokenizer(self, source: str, **options: Any) -> Any:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=self.remote_code, **options)

    def _has_own_code(self) -> UserError:
        return UserError(
            f"model.name={self.name} comes with Python code of its own, which would run with your rights. "
            "If you trust its source, set model.trust_remote_code=true."
        )

    @contextlib.contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise self._has_own_code() from error
            raise UserError(
                f"cannot load model.name={self.name}: {str(error).splitlines()[0]} "
                "Give a Hugging Face id that this machine can reach, or a folder."
            ) from error
