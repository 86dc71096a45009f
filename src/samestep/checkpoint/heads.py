"""A new run's head: each label gets the row that its name has in the first weights, or else a fresh one.

The head is whatever changes its size with the number of labels. So this holds for any builder, a user's own included.
"""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.first_weights import find_file, open_start, read_for, read_start
from samestep.collectives import gather, rank
from samestep.engine.head_names import HeadNames, find_outputs, listed, placeholders
from samestep.engine.origins import Origin, Origins
from samestep.engine.protocols import HasPublishedHead
from samestep.engine.settings import FirstWeights
from samestep.errors import UserError
from samestep.parallel.fsdp import without_weights
from samestep.seeds import reseed

log = logging.getLogger(__name__)
ODD_COUNT = 1009  # labels. No other layer has that width, or a multiple of it
Tensors = dict[str, torch.Tensor]


class TrainedHead(NamedTuple):
    source: str  # for the console
    names: HeadNames
    read: Callable[[], Tensors]


class FirstHead(NamedTuple):
    """What takes the place of the head that was loaded, by the model's names. Nothing, if that one is right."""

    tensors: Tensors
    origin: Origin = Origin.DERIVED


AS_LOADED = FirstHead({})


def first_head(task: Any, first: FirstWeights) -> FirstHead:
    """On every rank at once, before a new model is assembled from those weights."""
    is_sharded = task.config.strategy.name == "fsdp"
    head = AS_LOADED
    if not is_sharded or rank() == 0:  # No other may then hold a whole model.
        head = Heads(task, first, trains=True).follow_labels()
    return gather(head)[0] if is_sharded else head


class _Part(NamedTuple):
    """A tensor of the head."""

    fresh: torch.Tensor
    axes: list[int]  # those that run over the labels

    def shape(self, count: int) -> tuple[int, ...]:
        return tuple(count if axis in self.axes else size for axis, size in enumerate(self.fresh.shape))

    def cells(self, outputs: list[int]) -> tuple[torch.Tensor, ...]:
        along = [torch.arange(size) for size in self.fresh.shape]
        for axis in self.axes:
            along[axis] = torch.tensor(outputs, dtype=torch.int64)
        return torch.meshgrid(*along, indexing="ij")


class Heads:
    """It builds the task's model for other labels than the card's, and keeps only the head."""

    def __init__(self, task: Any, first: FirstWeights, trains: bool) -> None:
        """A task that `trains` needs an output for each of its labels and no more. Another takes the head's."""
        self.task, self.config = task, task.config
        self.first, self.trains = first, trains
        self.given = [str(name) for name in self.config.model.get("output_names") or ()]

    @property
    def labels(self) -> list[str]:
        return [str(label) for label in self.task.card.get("labels", ())]

    def find(self) -> TrainedHead | None:
        """The head that is loaded last, under the names of `model.output_names` if there are any."""
        head = self._of_run() or self._of_file() or self._published()
        if not self.given:
            return head
        head = head or self.built_in(len(self.given))
        if not head:
            raise UserError("model.output_names names the outputs of a trained head, and there is none. Leave it out.")
        if head.names.size != len(self.given) or len(set(self.given)) < len(self.given):
            raise UserError(
                f"model.output_names has {len(set(self.given))} different names, and {head.source} has "
                f"{head.names.size} outputs. Give each output a name of its own, in their order."
            )
        return head._replace(names=head.names._replace(spellings=[self.given]))

    def built_in(self, size: int) -> TrainedHead | None:
        """One that `build_model` loads without telling its names."""
        tensors = self._loaded_by_builder(size)
        return TrainedHead("the model", HeadNames(size), lambda: tensors) if tensors else None

    def follow_labels(self) -> FirstHead:
        head, labels = self.find(), self.labels
        if not head:
            return AS_LOADED
        size, names = head.names.size, head.names.spelt_for(labels)
        outputs = find_outputs(labels, names)
        is_in_order = [outputs.get(label) for label in labels] == list(range(size))
        loaded = {each.names.size for each in (head, self._published()) if each}
        is_made_anew = not outputs and len(labels) not in loaded  # No loader takes a head of another size.
        if is_in_order or is_made_anew:
            self._report(head, names, outputs)
            return AS_LOADED
        if not self._parts:
            return AS_LOADED

        found = head.read() if outputs else {}
        trained = {name: each for name, each in found.items() if each.shape == self._parts[name].shape(size)}
        if not trained:
            outputs = {}
        kept = [number for number, label in enumerate(labels) if label in outputs]
        tensors = {}
        for name, part in self._parts.items():
            tensors[name] = part.fresh[part.cells(list(range(len(labels))))].double()
            if name in trained:
                rows = trained[name][part.cells([outputs[labels[number]] for number in kept])]
                tensors[name][part.cells(kept)] = rows.double()
        self._report(head, names, outputs)
        return FirstHead(tensors, Origin.DERIVED if len(kept) == len(labels) else Origin.FRESH)

    def _report(self, head: TrainedHead, names: list[str], outputs: dict[str, int]) -> None:
        labels, used = self.labels, set(outputs.values())
        if not outputs:
            log.info(f"head     replaced: that of {head.source} has none of these labels. New: {listed(labels)}")
            if head.names.size == len(labels) and not find_outputs(labels, names):
                log.warning(f"warning: the head of {head.source} is not used. {head.names.advice(labels)}")
            return
        groups = {
            "kept": [label for label in labels if label in outputs],
            "new": [label for label in labels if label not in outputs],
            "dropped": [name for number, name in enumerate(names) if number not in used],
        }
        rows = "; ".join(f"{what} {listed(group)}" for what, group in groups.items() if group)
        log.info(f"head     from {head.source}: {rows}")

    def _of_run(self) -> TrainedHead | None:
        source, trust = self.first.init_from, self.config.trust_checkpoint
        if not source:
            return None
        names = HeadNames.of_run(open_start(source, trust))
        if not names:
            return None
        return TrainedHead(f"init_from={source}", names, lambda: read_start(source, trust, self._parts))

    def _of_file(self) -> TrainedHead | None:
        if not self.first.file:
            return None
        parts, blank = self._probe
        tensors = read_for(blank, self.first.file, parts)
        for name, tensor in tensors.items():
            part = parts[name]
            size = tensor.shape[part.axes[0]] if tensor.ndim == part.fresh.ndim else 0
            if tensor.ndim > 1 and tensor.shape == part.shape(size):
                names = _names_in(find_file(self.first.file))
                if not names or names.size != size:
                    names = HeadNames(size)
                return TrainedHead(f"model.weights={self.first.file}", names, lambda: tensors)
        return None

    def _published(self) -> TrainedHead | None:
        if not (self.first.pretrained and isinstance(self.task, HasPublishedHead)):
            return None
        names = self.task.published_head()
        if not names:
            return None
        return TrainedHead(f"model.name={self.config.model.name}", names, lambda: self._loaded_by_builder(names.size))

    def _loaded_by_builder(self, size: int) -> Tensors:
        """The head of a model with `size` outputs, unless the builder has drawn it at random."""
        parts, origins = self._parts, Origins()
        origins.observe()
        with self._labelled(size), origins.watching():
            model = self.task.build_model(self.first.pretrained)
        origins.note_built(model)
        if not any(origins.by_name.get(name, Origin.FRESH) != Origin.FRESH for name in parts):
            return {}
        return {name: tensor.clone() for name, tensor in model.state_dict().items() if name in parts}

    @property
    def _parts(self) -> dict[str, _Part]:
        return self._probe[0]

    @cached_property
    def _probe(self) -> tuple[dict[str, _Part], Tensors]:
        """The head, and all the model's tensors without their values."""
        count = len(self.labels if self.trains else self.given or self.labels)
        odd = ODD_COUNT * math.ceil(max(count, 1) / ODD_COUNT)
        try:
            with self._labelled(odd), without_weights(but_of_width=odd), warnings.catch_warnings(action="ignore"):
                model = self.task.build_model(False)
        except Exception:
            model = self._built_whole(odd, count)
        tensors = {name: each for name, each in model.state_dict().items() if torch.is_tensor(each)}
        parts = {
            name: _Part(tensor, [axis for axis, size in enumerate(tensor.shape) if size == odd])
            for name, tensor in tensors.items()
            if odd in tensor.shape
        }
        shapes = {name: parts[name].shape(count) if name in parts else each.shape for name, each in tensors.items()}
        blank = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        return parts or _last_layer(model, count if self.trains else None), blank

    def _built_whole(self, odd: int, count: int) -> nn.Module:
        """A builder may compute with its weights, or insist on its number of outputs. Any other error comes again."""
        with contextlib.suppress(Exception), self._labelled(odd):
            return self.task.build_model(False)
        with self._labelled(count):
            return self.task.build_model(False)

    @contextlib.contextmanager
    def _labelled(self, count: int) -> Iterator[None]:
        """What a builder logs meanwhile is not about the run's model."""
        card, silenced = self.task.card, logging.root.manager.disable
        labels = card.get("labels")
        if labels is None or count != len(labels):
            card["labels"] = placeholders(count)
        reseed(self.config.seed, "head")
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(silenced)
            card["labels"] = labels
            if labels is None:
                del card["labels"]


def _names_in(weights: Path) -> HeadNames | None:
    with contextlib.suppress(UserError):  # It is no checkpoint of ours.
        return HeadNames.of_run(checkpoint.load(weights))
    return HeadNames.beside(weights)


def _last_layer(model: nn.Module, count: int | None) -> dict[str, _Part]:
    """Of a model whose size is fixed, if it has `count` outputs or any number will do."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if not layers or count not in (None, len(layers[-1][1].weight)):
        return {}
    prefix, layer = layers[-1]
    layer.to_empty(device="cpu").reset_parameters()  # Its builder may have loaded it.
    return {name: _Part(weight.detach(), [0]) for name, weight in layer.named_parameters(prefix)}
