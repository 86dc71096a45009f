"""Reading and writing the files in which sentence-transformers says what surrounds a model's transformer."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch

from samestep.errors import UserError
from samestep.models.sentence_layers import LAYERS, POOLINGS, SentenceHead

MODULES, GENERAL = "modules.json", "config_sentence_transformers.json"
# The first is today's name.
OF_THE_TRANSFORMER = [
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
POOLING_FLAGS = {  # Older files have these, and the vectors of several are joined in this order.
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings that are taken only with the value of an ordinary model for texts.
USUAL_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
USUAL_LAYER = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}

Find = Callable[[str], Path | None]  # a model's file by its path there, or None if it has none


class Unsupported(Exception):
    """Completes "it has"."""


class SentenceFiles(NamedTuple):
    """What they say, in plain values that a card can hold."""

    poolings: list[str]
    include_prompt: bool = True
    layers: tuple[dict[str, Any], ...] = ()  # each one's kind, arguments and folder
    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: Mapping[str, str] = {}
    default_prompt_name: str | None = None
    similarity: str = "cosine"
    truncate_dim: int | None = None

    @classmethod
    def read(cls, name: str, find: Find) -> Self | None:
        """None for a model without such files. `name` is for messages."""
        if not find(MODULES):
            return None
        try:
            return cls(**_modules(find), **_transformer(find), **_general(find))
        except Unsupported as what:
            raise UserError(
                f"model.name={name} has {what}, which task=embedding cannot reproduce. Choose another model, or a "
                f"copy without it. A copy without {MODULES} is taken as a plain transformer."
            ) from None
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise UserError(
                f"the files of sentence-transformers in model.name={name} are damaged: {error!r}. Save it again."
            ) from error

    def prompt(self, *names: str) -> str:
        """The first of these that it has, or else its default one."""
        return next(filter(None, map(self.prompts.get, (*names, self.default_prompt_name or ""))), "")

    def build_head(self, find: Find | None) -> SentenceHead:
        """With the weights that `find` leads to, or with new ones."""
        layers = {}
        for number, entry in enumerate(self.layers):
            layers[str(number)] = layer = LAYERS[entry["kind"]](**entry["arguments"])
            if find and layer.state_dict():
                layer.load_state_dict(_weights(find, entry["folder"]))
        return SentenceHead(self.poolings, layers, self.truncate_dim)

    def write(self, folder: Path, head: SentenceHead, width: int) -> None:
        """In the spelling that old releases read too, where there is one. `width` is that of a token's state."""
        pooling: dict[str, Any] = {flag: name in self.poolings for name, flag in POOLING_FLAGS.items()}
        if self.poolings != [name for name in POOLING_FLAGS if name in self.poolings]:
            pooling = {"pooling_mode": self.poolings}
        pooling |= {"word_embedding_dimension": width, "include_prompt": self.include_prompt}
        _write(folder / "1_Pooling" / "config.json", pooling)

        paths = {"": "Transformer", "1_Pooling": "Pooling"}
        for entry, layer in zip(self.layers, head.layers.values(), strict=True):
            path = f"{len(paths)}_{entry['kind']}"
            paths[path] = entry["kind"]
            _write(folder / path / "config.json", entry["arguments"])
            if weights := {name: weight.float().contiguous() for name, weight in layer.state_dict().items()}:
                safetensors.torch.save_file(weights, folder / path / "model.safetensors", metadata={"format": "pt"})
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(paths.items())
        ]
        _write(folder / MODULES, modules)
        _write(
            folder / OF_THE_TRANSFORMER[0], {"max_seq_length": self.max_seq_length, "do_lower_case": self.do_lower_case}
        )
        general = {"prompts": self.prompts, "default_prompt_name": self.default_prompt_name}
        _write(folder / GENERAL, general | {"similarity_fn_name": self.similarity, "truncate_dim": self.truncate_dim})


def _modules(find: Find) -> dict[str, Any]:
    modules = _json(find, MODULES)
    kinds = [_kind(module["type"]) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not LAYERS.keys() >= set(kinds[2:]):
        raise Unsupported(f"the modules {', '.join(kinds)}")
    if modules[0]["path"]:
        raise Unsupported(f"its transformer in the folder {modules[0]['path']}")
    pooling = _json(find, f"{modules[1]['path']}/config.json")
    if not pooling:
        raise UserError(f"the model lacks {modules[1]['path']}/config.json, which {MODULES} names. Copy all its files.")
    poolings = pooling.get("pooling_mode") or [name for name, flag in POOLING_FLAGS.items() if pooling.get(flag)]
    poolings = [poolings] if isinstance(poolings, str) else poolings or ["mean"]
    if not POOLINGS.keys() >= set(poolings):
        raise Unsupported(f"the pooling {', '.join(poolings)}")
    layers = tuple(_layer(find, kind, module["path"]) for kind, module in zip(kinds[2:], modules[2:], strict=True))
    return {"poolings": poolings, "include_prompt": pooling.get("include_prompt", True), "layers": layers}


def _kind(import_path: str) -> str:
    """Their classes have moved between releases. One from elsewhere keeps its whole path."""
    return import_path.rpartition(".")[2] if import_path.startswith("sentence_transformers.") else import_path


def _layer(find: Find, kind: str, folder: str) -> dict[str, Any]:
    settings = _json(find, f"{folder}/config.json")
    arguments = {name: value for name, value in settings.items() if USUAL_LAYER.get(name) != value}
    try:
        with torch.device("meta"):
            LAYERS[kind](**arguments)
    except (TypeError, ValueError) as error:
        raise Unsupported(f"a {kind} module with the settings {arguments}") from error
    return {"kind": kind, "arguments": arguments, "folder": folder}


def _transformer(find: Find) -> dict[str, Any]:
    settings: dict[str, Any] = next(filter(None, (_json(find, file) for file in OF_THE_TRANSFORMER)), {})
    settings.pop("unpad_inputs", None)  # It changes only the speed.
    taken: dict[str, Any] = {
        name: settings.pop(name) for name in ("max_seq_length", "do_lower_case") if name in settings
    }
    for name, value in settings.items():
        if value and value != USUAL_TRANSFORMER.get(name):
            raise Unsupported(f"{name}={value} in {OF_THE_TRANSFORMER[0]}")
    return taken


def _general(find: Find) -> dict[str, Any]:
    settings = _json(find, GENERAL)
    if settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise Unsupported(f"the model_type {settings['model_type']}")
    return {
        "prompts": {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()},
        "default_prompt_name": settings.get("default_prompt_name"),
        "similarity": settings.get("similarity_fn_name") or "cosine",
        "truncate_dim": settings.get("truncate_dim"),
    }


def _weights(find: Find, folder: str) -> dict[str, torch.Tensor]:
    if path := find(f"{folder}/model.safetensors"):
        return safetensors.torch.load_file(path)
    if path := find(f"{folder}/pytorch_model.bin"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise UserError(f"the model has no weights in its folder {folder}. Copy all its files.")


def _json(find: Find, file: str) -> Any:
    path = find(file)
    return json.loads(path.read_bytes()) if path else {}


def _write(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
