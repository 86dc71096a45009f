"""peft's LoRA in a Hugging Face model. The adapters are put in place, so that the model keeps its class."""

from pathlib import Path
from typing import Any

import torch

from samestep.engine.base_model import without_lora
from samestep.engine.weight_files import is_adapter
from samestep.errors import UserError, require
from samestep.models.adapter_export import save_adapter
from samestep.models.text_export import check_stock

TASKS = {"AutoModelForTokenClassification": "TOKEN_CLS"}  # peft's names


class Lora:
    def __init__(self, options: dict[str, Any], dtype: torch.dtype, generates: bool) -> None:
        """`dtype` is that of the frozen weights."""
        self.options, self.dtype, self.generates = options, dtype, generates
        self.peft: Any = require("peft", "lora")
        self.tuner: Any = None

    def add(self, model: Any, auto_class: str) -> None:
        """A classifier's new head is trained whole."""
        others = {name: child for name, child in model.named_children() if child is not model.base_model}
        self.heads = [name for name, child in others.items() if list(child.parameters()) and not self.generates]
        head = [weight for name in self.heads for weight in others[name].parameters()]
        try:
            options = self.peft.LoraConfig(**self.options, task_type="CAUSAL_LM" if self.generates else "SEQ_CLS")
            self.tuner = self.peft.LoraModel(model, options, "default")
        except (TypeError, ValueError) as error:
            raise UserError(f"model.lora_options are refused: {error}") from error
        if auto_class in TASKS:  # Only now, because all-linear leaves out the head of a SEQ_CLS model alone.
            model.peft_config["default"].task_type = TASKS[auto_class]
        for weight in head:
            weight.requires_grad_(True)
        if self.dtype != torch.float32:  # A loaded model and a new one must agree on every type, for a resume.
            exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
            for name, weight in model.named_parameters():
                wide = weight.requires_grad or any(part in name for part in exact)
                weight.data = weight.data.to(torch.float32 if wide else self.dtype)

    def merge(self, model: Any) -> Any:
        """A task that has loaded its model by itself has no adapters of ours."""
        return self.tuner.merge_and_unload() if self.tuner else model

    def save(self, model: Any, base: str, revision: str | None, folder: Path) -> None:
        save_adapter(self.peft, model, self.heads, base, revision, folder)

    def load_copy(self, model: Any, base: Any, base_name: str, folder: Path) -> Any:
        """What peft makes of `base` and of the folder in which `model`'s adapters were saved."""
        own = {without_lora(name): weight for name, weight in model.named_parameters() if not is_adapter(name)}
        if not self.options.keys() & {"modules_to_save", "trainable_token_indices"}:  # peft renames those layers.
            check_stock(base, list(own.keys() ^ dict(base.named_parameters()).keys()))
        for name, weight in base.named_parameters():
            if name in own and not own[name].requires_grad and not torch.equal(weight, own[name].float()):
                raise UserError(
                    f"the adapters need other frozen weights than those of model.name={base_name}, first in {name}. "
                    "The run began elsewhere, or that model lacks them or has changed. Leave export.merge=false out."
                )
        return self.peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
