"""`export.merge=false`: LoRA's adapters alone, as the folder that peft's `save_pretrained` would write."""

import copy
from pathlib import Path
from typing import Any

import safetensors.torch

WEIGHTS = "adapter_model.safetensors"


def save_adapter(
    peft: Any,
    model: Any,
    heads: list[str],
    base: str,
    revision: str | None,
    folder: Path,
    tables: dict[str, Any],
    rows: dict[str, list[int]],
) -> None:
    """`model` has its adapters in place. `heads` names its children that were trained whole, as a classifier's are.

    Of embeddings that differ from the base model's, the `tables` are saved whole, and of others the `rows`.
    """
    config = copy.deepcopy(model.peft_config["default"])
    whole = [name for name in heads if name not in (config.modules_to_save or ())]
    for name in heads:  # peft puts no adapter into a module that it saves whole.
        for path, layer in list(model.get_submodule(name).named_modules(prefix=name)):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merge()
                model.set_submodule(path, layer.get_base_layer())
    # Left to itself, peft would ask the hub whether the base model's vocabulary has another size.
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    for name in whole:
        state |= model.get_submodule(name).state_dict(prefix=f"{name}.")
    for name, layer in tables.items():
        state |= layer.state_dict(prefix=f"{name}.")
    for name, tokens in rows.items():
        state[f"{name}.token_adapter.trainable_tokens_delta"] = model.get_submodule(name).weight[tokens]
    if rows:
        config.trainable_token_indices = rows
    config.modules_to_save = [*(config.modules_to_save or ()), *whole] or None
    config.base_model_name_or_path = str(Path(base).absolute()) if Path(base).is_dir() else base
    config.revision = revision
    config.inference_mode = True
    config.save_pretrained(folder)
    tensors = {f"base_model.model.{name}": tensor.float().clone().contiguous() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
