"""peft's LoRA in a Hugging Face model. The adapters are put in place, so that the model keeps its class."""

import copy
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from samestep.checkpoint.base_model import without_lora
from samestep.checkpoint.first_weights import is_adapter
from samestep.errors import UserError, require
from samestep.models.text_export import check_stock
from samestep.models.vocabulary import add_rows, merge_rows, tables

log = logging.getLogger(__name__)
ADAPTER_FILE = "adapter_model.safetensors"
TASKS = {"AutoModelForTokenClassification": "TOKEN_CLS"}  # peft's names


class Lora:
    def __init__(self, options: dict[str, Any], dtype: torch.dtype, task_type: str) -> None:
        """`dtype` is that of the frozen weights, and `task_type` is peft's."""
        self.options = options
        self.dtype = dtype
        self.task_type = task_type
        self.peft: Any = require("peft", "lora")
        self.forget()

    def forget(self) -> None:
        """The model of an earlier `add`, so that its memory is free for the next."""
        self.tuner: Any = None
        self.tokens: list[int] = []  # those whose rows need training
        self.tables: list[Any] = []  # the layers that have these rows
        self.has_rows = False  # whether we train them. If the options choose rows or whole layers, those hold.

    def add(self, model: Any, auto_class: str, rows: list[list[int]]) -> None:
        """A classifier's new head is trained whole."""
        self.tokens = [token for group in rows for token in group]
        self.tables = tables(model) if rows else []
        self.heads = _heads(model) if self.task_type == "SEQ_CLS" else []
        head = [weight for name in self.heads for weight in model.get_submodule(name).parameters()]
        try:
            given = copy.deepcopy(self.options)  # peft changes its lists.
            options = self.peft.LoraConfig(**given, task_type=self.task_type)
            self.tuner = self.peft.LoraModel(model, options, "default")
        except (TypeError, ValueError) as error:
            raise UserError(f"model.lora_options are refused: {error}") from error
        if auto_class in TASKS:  # Only now, because all-linear leaves out the head of a SEQ_CLS model alone.
            model.peft_config["default"].task_type = TASKS[auto_class]
        for weight in head:
            weight.requires_grad_(True)
        is_chosen = "trainable_token_indices" in self.options or any(
            getattr(layer, "original_module", None) in self.tables for layer in model.modules()
        )
        self.has_rows = bool(rows) and not is_chosen
        if self.has_rows:
            add_rows(self.tables, rows)
        if self.dtype != torch.float32:  # A loaded model and a new one must agree on every type, for a resume.
            exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
            for name, weight in model.named_parameters():
                wide = weight.requires_grad or any(part in name for part in exact)
                weight.data = weight.data.to(torch.float32 if wide else self.dtype)

    def check_ties(self, model: Any) -> None:
        """peft ties adapters as two parameters in the same memory, which part when they are copied or moved."""
        if getattr(model.peft_config["default"], "target_modules_to_tie", None):
            raise UserError(
                "model.lora_options.ensure_weight_tying cannot keep the adapters of the embeddings and of the head "
                "tied in training. Leave it out, so that each has its own, or give those layers in modules_to_save."
            )

    def report(self, model: Any, named: Callable[[list[int]], str]) -> None:
        if self.has_rows:
            log.info(f"note     beside LoRA's adapters, the embeddings of {named(self.tokens)} are trained")
        elif self.tokens:
            ends = {"output": model.get_output_embeddings(), "input": model.get_input_embeddings()}
            for side, layer in ends.items():
                if frozen := sorted(_frozen(layer, self.tokens)):
                    log.warning(
                        f"warning: model.lora_options leave the untrained {side} embeddings of {named(frozen)} frozen. "
                        "Without trainable_token_indices and modules_to_save, they are trained."
                    )
                    return

    def merge(self, model: Any) -> Any:
        if not self.tuner:  # The task has loaded its model by itself.
            return model
        self._merge_rows()
        _untie_adapted(model)
        return self.tuner.merge_and_unload()

    def save(self, model: Any, base: str, revision: str | None, folder: Path, is_enlarged: bool) -> None:
        """The adapters alone, as the folder that peft's `save_pretrained` would write."""
        config = copy.deepcopy(model.peft_config["default"])
        config.base_model_name_or_path = str(Path(base).absolute()) if Path(base).is_dir() else base
        config.revision = revision
        config.inference_mode = True
        had_rows = self._merge_rows()  # or peft would save them as adapters
        self._merge_heads(model)
        # Left to itself, peft would ask the hub whether the base model's vocabulary has another size.
        state = self.peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        heads = [name for name in self.heads if name not in (config.modules_to_save or ())]
        config.modules_to_save = [*(config.modules_to_save or ()), *heads] or None

        # The rows become peft's trainable tokens. Where it would not take those, their layers are saved whole.
        layers = {name: layer for name, layer in model.named_modules() if layer in self.tables}
        whole = heads
        if is_enlarged or (had_rows and any(name.endswith(".base_layer") for name in layers)):
            whole = [*heads, *layers]
        elif had_rows:
            first = {layer.weight: name for name, layer in reversed(layers.items())}  # peft follows ties itself.
            config.trainable_token_indices = dict.fromkeys(first.values(), self.tokens)
            for weight, name in first.items():
                state[f"{name}.token_adapter.trainable_tokens_delta"] = weight[self.tokens]
        for name in whole:
            state |= model.get_submodule(name).state_dict(prefix=f"{name}.")

        config.save_pretrained(folder)
        tensors = {f"base_model.model.{name}": tensor.float().clone().contiguous() for name, tensor in state.items()}
        safetensors.torch.save_file(tensors, folder / ADAPTER_FILE, metadata={"format": "pt"})

    def _merge_heads(self, model: Any) -> None:
        """peft puts no adapter into a module that it saves whole."""
        for name in self.heads:
            for path, layer in list(model.get_submodule(name).named_modules(prefix=name)):
                if isinstance(layer, self.peft.tuners.lora.LoraLayer):
                    layer.merge()
                    model.set_submodule(path, layer.get_base_layer())

    def _merge_rows(self) -> bool:
        had_rows, self.has_rows = self.has_rows, False
        if had_rows:
            merge_rows(self.tables)
        return had_rows

    def load_copy(self, model: Any, base: Any, base_name: str, folder: Path) -> Any:
        """What peft makes of `base` and of the folder in which `model`'s adapters were saved."""
        own = {without_lora(name): weight for name, weight in model.named_parameters() if not is_adapter(name)}
        if not self.options.keys() & {"modules_to_save", "trainable_token_indices"}:  # peft renames those layers.
            check_stock(base, list(own.keys() ^ dict(base.named_parameters()).keys()))
        exported = {weight for layer in self.tables for weight in layer.parameters()}
        if self.task_type == "FEATURE_EXTRACTION" and getattr(model, "pooler", None):  # Its output is not read.
            exported.update(model.pooler.parameters())
        own = {name: weight for name, weight in own.items() if weight not in exported}
        for name, weight in base.named_parameters():
            if name in own and not own[name].requires_grad and not torch.equal(weight, own[name].float()):
                raise UserError(
                    f"the adapters need other frozen weights than those of model.name={base_name}, first in {name}. "
                    "The run began elsewhere, or that model lacks them or has changed. Leave export.merge=false out."
                )
        return self.peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")


def _heads(model: Any) -> list[str]:
    return [name for name, part in model.named_children() if part is not model.base_model and list(part.parameters())]


def _frozen(layer: Any, tokens: list[int]) -> set[int]:
    """Those whose rows peft does not train in this layer."""
    if layer is None or hasattr(layer, "modules_to_save"):
        return set()
    listed = layer.token_adapter.token_indices["default"] if hasattr(layer, "token_adapter") else ()
    return set(tokens) - set(listed)


def _untie_adapted(model: Any) -> None:
    """An adapter on one of two tied layers would be merged into both."""
    places = [(layer, *item) for layer in model.modules() for item in layer.named_parameters(recurse=False)]
    uses = Counter(weight for *_, weight in places)
    adapted = (layer.get_base_layer() for layer in model.modules() if hasattr(layer, "lora_embedding_A"))
    if not any(uses[weight] > 1 for layer in adapted for weight in layer.parameters()):
        return
    for layer, name, weight in places:
        if uses[weight] > 1:
            uses[weight] -= 1
            setattr(layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
