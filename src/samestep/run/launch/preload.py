"""Importing once, before the ranks are forked, what each of them would import for itself. It only saves time.

A user's own modules are left to the ranks: as they are imported, they may read their rank or use their GPU.
"""

import contextlib
import importlib
import json
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.config.schema import Config
from samestep.config.source import imported_names
from samestep.libraries import import_lightning
from samestep.processes import importing
from samestep.run.directory import versions

# To import these, it makes no difference which process does.
LIBRARIES = "samestep torch torchvision torchmetrics transformers timm peft sklearn scipy pandas pyarrow"
LATE_IMPORTS = ("torch._dynamo", "torch.utils.serialization")  # by any optimizer, and by any save


def preload(config: Config, *modules: str) -> None:
    """`modules` are samestep's own."""
    with importing():
        import_lightning()

        from samestep.distributed.hardware import sees_gpus

        for name in ("samestep.run.launch.rank", *LATE_IMPORTS, *modules):
            importlib.import_module(name)
        versions()
        if sees_gpus():
            return  # A model's code may import libraries of kernels, and some of those start CUDA.
        values = config.flat()
        with contextlib.suppress(Exception):  # A rank meets the same error, and explains it.
            for name in _libraries(values):
                with contextlib.suppress(ImportError, AttributeError):
                    pkgutil.resolve_name(name)
            if "samestep.models.text" in sys.modules:
                _prepare_for_texts(values["model.name"])


def _libraries(values: dict[str, Any]) -> Iterator[str]:
    targets = [value for key, value in values.items() if key.endswith("._target_") and value]
    for target in targets:
        yield from _libraries_behind(target, seen=set())
    if values["logger.name"] == "tensorboard":
        yield "torch.utils.tensorboard"
    if "samestep.data.images.digits" in sys.modules and not values["data.root"]:
        yield "sklearn.datasets"
    if str(values.get("model.name")).startswith("timm/"):
        yield "timm"
    if values.get("model.lora"):
        yield "peft"


def _libraries_behind(name: str, seen: set[str]) -> Iterator[str]:
    """`name` if it is a library's. If it is the user's, what its module imports, and those of the same package."""
    package = name.partition(".")[0]
    if package in LIBRARIES.split():
        yield name
        return
    for module in {name, name.rpartition(".")[0]} - seen:
        seen.add(module)
        for imported in imported_names(module):
            if imported.partition(".")[0] in (package, *LIBRARIES.split()):
                yield from _libraries_behind(imported, seen)


def _prepare_for_texts(model: str) -> None:
    """With the code of the model's kind, if that can be told without the network."""
    import chardet
    import huggingface_hub
    from transformers import AutoModel, AutoTokenizer, conversion_mapping, modeling_utils  # noqa: F401
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    chardet.detect(b"text")  # Its first call loads its models.
    conversion_mapping.get_checkpoint_conversion_mapping("")  # Its first call compiles a thousand patterns.
    path = Path(model, "config.json")
    if not path.exists():
        path = Path(str(huggingface_hub.try_to_load_from_cache(model, "config.json")))
    name = model_type_to_module_name(json.loads(path.read_bytes())["model_type"])
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    importlib.import_module("transformers.tokenization_utils_tokenizers")
    importlib.import_module(f"transformers.models.{name}.tokenization_{name}")  # Not every kind has one.
