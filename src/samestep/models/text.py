"""Building and exporting Hugging Face models: classifiers, taggers and language models."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from samestep.data.digests import digest
from samestep.engine.settings import names_weights
from samestep.engine.task import Outputs
from samestep.errors import UserError, did_you_mean
from samestep.models.lora import ADAPTER_FILE, Lora
from samestep.models.padding import Padding, length_limit
from samestep.models.settings import TextModelSettings
from samestep.models.text_export import PROBES, check_same_logits, load_copy
from samestep.models.text_files import GENERATION, TextFiles
from samestep.models.vocabulary import Vocabulary

FIRST_TOKEN_HEADS = ("bert", "camembert", "deberta-v2", "distilbert", "electra", "roberta", "xlm-roberta")


def keep_first_token(model: Any) -> None:
    """Speed up a BERT-like classifier, in place, by having the end of its last layer compute only the first token.

    The usual heads read no other token, so do not call this if yours does. Other kinds of model are left unchanged.
    """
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


class TextModel:
    """The Hugging Face model that `model.name` chooses. A text task has one as `self.source`.

    Attributes:
        tokenizer: The model's tokenizer.
        config: The model's transformers config, with `model.options` applied.
    """

    peft_task = "SEQ_CLS"
    prefix_space = False
    stops: Sequence[int] = ()  # the tokens that end an answer

    def __init__(self, settings: TextModelSettings, card: dict[str, Any], trust: bool = False) -> None:
        """`trust` lets a card's files name code, which transformers then runs."""
        if not isinstance(settings.name, str):
            raise UserError(f"model.name={settings.name} is not allowed. Give a Hugging Face id, or a folder.")
        self.name = settings.name
        self.card = card
        self.builder: Any = None  # the auto class of the latest `build`
        self.dtype = torch.bfloat16 if settings.lora and settings.base_dtype == "bfloat16" else torch.float32
        self.lora = Lora(settings.lora_options.plain(), self.dtype, self.peft_task) if settings.lora else None

        self.files = TextFiles(self.name, card)
        self.is_new = "files" not in card
        if self.is_new:
            self.files.fetch(bool(settings.get("trust_remote_code")), self.prefix_space)
        self.config, self.tokenizer = self.files.open(trust)
        self.digest = digest(sorted(card["files"].items()))
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise UserError(f"model.name={self.name} has no tokenizer files. Save its tokenizer there too.")
        for field in settings.options:
            if not hasattr(self.config, field) and field != "pad_token_id":
                raise UserError(f"{self.name} has no option {field}.{did_you_mean(field, self.config.to_dict())}")
        self.config.update(settings.options.plain())

        # A file's embeddings must fit. To read the key itself would count as the task's taking care of its value.
        if self.is_new and names_weights(settings.plain().get("weights")):
            card.setdefault("vocabulary", {"size": 0})
        settled = card.setdefault("vocabulary", {})
        self.vocabulary = Vocabulary(self.name, self.config, self.tokenizer, settled, bool(settings.pretrained))
        self.padding = Padding(self.config, self.tokenizer, self.vocabulary.size, self.vocabulary.keeps_padding)
        self._settle_tokens(settings)

    def limit(self, max_length: int | str | None) -> int | None:
        """Return the most tokens in an input, for this value of `data.max_length` and within the model's own limit."""
        return length_limit(self.config, self.tokenizer, max_length)

    def build(self, auto_class: str, pretrained: bool, fields: dict[str, Any]) -> nn.Module:
        """Return the network in training mode, with LoRA adapters if `model.lora` is set.

        `from_pretrained` alone would keep the saved dtype and turn dropout off.

        Args:
            auto_class: The name of a class of transformers, such as "AutoModelForSequenceClassification".
            pretrained: Whether to load the model's published weights.
            fields: Values to set in the model's config first, such as `id2label`.
        """
        self.config.update(fields)
        self.builder = self._builder(auto_class)
        if self.lora:
            self.lora.forget()
        self.vocabulary.settle_size()
        if pretrained:
            model = self._pretrained(self.config)
        else:
            config = self.vocabulary.for_loading(self.config)
            model = self.builder.from_config(config, dtype=self.dtype, trust_remote_code=self.files.remote_code)
        self.vocabulary.fit(model, self.stops)
        self.padding.apply(model)
        if self.lora:
            self.lora.add(model, auto_class, self.vocabulary.rows_to_train(model, pretrained, self.stops))
            if not self.vocabulary.allows_untied:
                self.lora.check_ties(model)
        if pretrained and self.is_new:
            self.vocabulary.report()
            if self.lora:
                self.lora.report(model, self.vocabulary.named)
        return model.train()

    def export(self, model: Any, folder: Path) -> Outputs:
        """The copy is loaded, and its inputs are tokenised, from the folder alone."""
        expected = self._probe(model, self.tokenizer)
        if self.lora:
            model = self.lora.merge(model)
        model.float().save_pretrained(folder)
        self._save_beside_weights(folder)
        copy = load_copy(model, self.builder, folder, self.files.remote_code)
        return Outputs(expected, {"model.safetensors": self._probe(copy, self.files.load_tokenizer(str(folder)))})

    def export_adapter(self, model: Any, folder: Path) -> Outputs:
        """The copy is what peft makes of the folder and of the base model, as that is today."""
        if not (self.lora and self.lora.tuner):
            raise UserError("export.merge=false is for a run with model.lora=true. Leave it out.")
        expected = self._probe(model, self.tokenizer)
        self.lora.save(model, self.name, self.files.revision, folder, self.vocabulary.is_enlarged)
        self._save_beside_weights(folder)
        base = self._pretrained(self._config_for_adapter(model, folder)).float()
        self.vocabulary.fit(base, [])
        self.padding.apply(base)
        copy = self.lora.load_copy(model, base, self.name, folder)
        return Outputs(expected, {ADAPTER_FILE: self._probe(copy, self.files.load_tokenizer(str(folder)))})

    def check_forward(self, model: Any, forward: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> None:
        """That the task's `forward`, which an export cannot hold, adds nothing to the model."""
        inputs = dict(self.tokenizer(PROBES, padding=True, truncation=True, return_tensors="pt"))
        check_same_logits(forward(inputs), model(**inputs).logits)

    def _builder(self, auto_class: str) -> Any:
        builder = getattr(transformers, auto_class)
        if type(self.config) not in builder._model_mapping:
            if auto_class not in getattr(self.config, "auto_map", ()):
                raise UserError(f"model.name={self.name} is no model for this task: {auto_class} does not take it.")
            if not self.files.remote_code:
                raise self.files.has_own_code()
        return builder

    def _pretrained(self, config: Any) -> nn.Module:
        with self.files.fetching():
            model, report = self.builder.from_pretrained(
                self.name,
                revision=self.files.revision,
                config=self.vocabulary.for_loading(config),
                dtype=self.dtype,
                ignore_mismatched_sizes=True,  # a head for other labels is replaced
                output_loading_info=True,
                trust_remote_code=self.files.remote_code,
                use_kernels=False,  # or a GPU fetches some from the hub, which a model from `from_config` lacks
            )
        for key, *_ in report["mismatched_keys"]:
            if model.base_model is model or key.startswith(f"{model.base_model_prefix}."):
                raise UserError(f"the weights of {self.name} do not fit at {key}. Check model.options.")
        return model

    def _probe(self, model: Any, tokenizer: Any) -> torch.Tensor:
        """The texts begin with some of the tokens whose rows LoRA has trained."""
        beginning = self.tokenizer.decode(self.lora.tokens[-3:]) if self.lora else ""
        texts = [beginning + text for text in PROBES]
        return self._compared(model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")))

    # What the other kinds of model do in their own way.

    def _compared(self, outputs: Any) -> torch.Tensor:
        """What an export must reproduce."""
        return outputs.logits

    def _settle_tokens(self, settings: TextModelSettings) -> None:
        self.padding.for_classification(given="pad_token_id" in settings.options)

    def _save_beside_weights(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def _config_for_adapter(self, model: Any, folder: Path) -> Any:
        """The one with which a reader builds the base model. It is exported too, for its labels."""
        model.config.save_pretrained(folder)
        return self.files.load_config(str(folder))


class Tagger(TextModel):
    """One that labels each word."""

    prefix_space = True

    def _settle_tokens(self, settings: TextModelSettings) -> None:
        self.padding.choose_token()
        self.padding.set_side("right")


class LanguageModel(TextModel):
    """A decoder that generates."""

    peft_task = "CAUSAL_LM"

    def build(self, auto_class: str, pretrained: bool, fields: dict[str, Any]) -> nn.Module:
        model: Any = super().build(auto_class, pretrained, fields)
        padding = self.tokenizer.pad_token_id
        model.generation_config = transformers.GenerationConfig(eos_token_id=self.stops, pad_token_id=padding)
        return model

    def _settle_tokens(self, settings: TextModelSettings) -> None:
        """Training pads on the right and prompts on the left, where `generate` takes the positions from the mask."""
        self.padding.choose_token()
        if "stops" not in self.card:
            with self.files.fetching():
                self.card["generation"] = self.files.generation_settings(fetch=True)
            own = (self.card["generation"] or {}).get("eos_token_id")  # An instruct model can have its own.
            found = {self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}
            if not found:
                raise UserError(f"model.name={self.name} has no end-of-text token. task=causal_lm needs a decoder.")
            self.card["stops"] = sorted(found)
        self.stops = self.card["stops"]

    def _save_beside_weights(self, folder: Path) -> None:
        super()._save_beside_weights(folder)
        settings = self.card.get("generation")
        if settings is None:  # They were not recorded, and a checkpoint must open without the hub.
            settings = self.files.generation_settings(fetch=False)
        if settings is None:
            print(f"note     model.name={self.name} is not on this machine, so the export lacks its sampling settings")
        # transformers itself refuses to save some that it loads, such as a temperature without `do_sample`.
        settings = (settings or {}) | {"eos_token_id": self.stops, "pad_token_id": self.tokenizer.pad_token_id}
        (folder / GENERATION).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    def _config_for_adapter(self, model: Any, folder: Path) -> Any:
        return self.files.published_config()
