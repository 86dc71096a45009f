"""Keeping alive what a release offered and what has since moved or been renamed. New code uses none of it."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {  # a module of the first release, and those that now hold its names
    "callbacks.board": "distributed.heartbeats",
    "data.ahead": "data.storage.cache",
    "data.cache": "data.storage.cache data.settings",
    "data.columns": "data.tables.columns",
    "data.cut": "batching.cut",
    "data.delimited": "data.tables.delimited",
    "data.embedded": "data.images.digits",
    "data.encodings": "data.tables.encodings",
    "data.images": "data.images.samples",
    "data.listing": "data.images.listing",
    "data.module": "batching.loader",
    "data.once": "data.storage.shared",
    "data.packing": "data.shards.packing",
    "data.plan": "batching.plan",
    "data.sampler": "batching.sampler",
    "data.samples": "data.subsets",
    "data.seeds": "seeds",
    "data.shard_index": "data.shards.index",
    "data.shards": "data.shards.samples",
    "data.storage": "data.storage.filesystem",
    "data.streams": "batching.streams data.samples data.shards.samples",
    "data.tables": "data.tables.table data.splits",
    "data.texts": "data.text.samples",
    "data.timeline": "batching.timeline",
    "data.tokens": "data.text.tokens",
    "data.transforms": "data.images.transforms",
    "engine.averaging": "engine.ema",
    "engine.metrics": "engine.evaluation",
    "engine.norms": "engine.batch_norm",
    "engine.sharding": "engine.fsdp",
    "outputs": "report",
    "outputs.charts": "report.charts",
    "outputs.console": "report.console",
    "outputs.page": "report.page",
    "outputs.predictions": "report.predictions",
    "outputs.records": "report.records",
    "outputs.report": "report.html",
    "run.checks": "config.checks",
    "run.compose": "config.compose",
    "run.datasets": "run.splits",
    "run.models": "run.tasks",
    "run.place": "distributed.topology",
    "run.verify": "commands.verify",
    "tasks.causal_formats": "data.text.causal data.text.causal_formats",
    "tasks.image_convolutions": "models.small_maps",
    "tasks.image_export": "models.image_export",
    "tasks.image_models": "models.images",
    "tasks.text_classification": "models.text",
    "tasks.text_models": "models.text",
}
RENAMED = {
    "Average": "EMA",
    "Board": "Heartbeats",
    "Data": "DataModule",
    "Order": "Request",
    "Shelf": "ShardLayout",
    "content_digest": "file_digest",
    "once": "compute_once",
    "patiently": "with_retries",
}
METHODS = {"marks": "sample_hashes", "place": "path"}  # of Samples


def moved_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost names."""

    def find(name: str) -> Any:
        if not name.startswith("_"):
            for home in MOVED[module.removeprefix("samestep.")].split():
                found = vars(importlib.import_module(f"samestep.{home}")).get(RENAMED.get(name, name))
                if found is not None:
                    return found
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _Finder:
    """It comes last on `sys.meta_path`, so it is asked only for a module that has no file."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        known = name.startswith("samestep.") and name.removeprefix("samestep.") in MOVED
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = moved_names(module.__name__)  # type: ignore[method-assign]


def forward_moved_modules() -> None:
    sys.meta_path.append(_Finder())


def link_method_names(kind: type) -> None:
    """A method that a class defines under one of its two names gets the other too."""
    for pair in METHODS.items():
        for defined, other in (pair, pair[::-1]):
            if callable(vars(kind).get(defined)) and other not in vars(kind):
                setattr(kind, other, vars(kind)[defined])


def alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def find_entry(checkpoint: dict[str, Any]) -> bool:
    """A project of the first release was a renamed copy, and its checkpoints' `samestep` entry has its own name."""
    for entry in list(checkpoint.values()):
        if isinstance(entry, dict) and entry.keys() >= {"format", "config", "card", "data"}:
            checkpoint.setdefault("samestep", entry)
    return "samestep" in checkpoint
