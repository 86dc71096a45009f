"""State that a step changes by itself, such as a momentum teacher, a queue or a scheduler. It moves once in a step.

Every forward pass starts from the state that the step began with. If all micro-batches leave the same, that stands.
If they do not, the methods that have changed it are called once more for the whole batch, as writers.py describes.
Failing that, queues.py may know what to do.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.batching.loader import MicroBatch, Step
from samestep.checkpoint.plain_values import NotPlain
from samestep.collectives import broadcast, gather, gather_tensors, rank, ranks
from samestep.engine.guard import Skip
from samestep.observers import queues, writers
from samestep.observers.contents import is_plain_tensor
from samestep.observers.kept import Kept, fingerprints, restore, stored
from samestep.observers.places import Kind, Place, find_owners, find_places, moved_by_schedulers
from samestep.observers.writers import Call, CannotJoin, Method, Search
from samestep.parallel.fsdp import is_sharded
from samestep.seeds import reseed

# The bytes that are copied to the host in a step that is looked at, before it is known what changes.
LIKELY_BYTES, OTHER_BYTES = 2**32, 2**26


class Left(NamedTuple):
    """By one micro-batch."""

    number: int
    size: int
    fingerprints: dict[str, Any]


class MovingState:
    def __init__(self, task: Any, roots: Mapping[str, object], copies_weights: bool) -> None:
        self.task, self.roots, self.copies_weights = task, roots, copies_weights
        self.places: dict[str, Place] = {}  # of what moves
        self.writers: dict[Method, set[str]] = {}  # with what each changes
        self.apart: set[str] = set()  # what has differed between micro-batches, and could not be joined
        self.compared: dict[str, Place] = {}  # what the stepper sees to, and must be the same too
        self.search: Search | None = None
        self.owners: dict[str, object] = {}
        self.before: dict[str, Kept] = {}
        self.spare: dict[str, Kept] = {}  # in a step that is looked at, whatever else may turn out to move

    def state_dict(self) -> dict[str, Any]:
        """The model's state dict and the optimizers' have the values that are not here."""
        values = {}
        for path, place in self.places.items():
            if place.kind is not Kind.SAVED and not self._is_in_optimizer(place):
                with contextlib.suppress(NotPlain):
                    values[path] = stored(place)
        found = [[*method, sorted(paths)] for method, paths in self.writers.items()]
        return {"paths": sorted(self.places), "values": values, "writers": found, "apart": sorted(self.apart)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.add(set(saved["paths"]))
        self.apart = set(saved["apart"])
        self.writers = {
            (path, name): set(paths) for path, name, paths in saved["writers"] if hasattr(self.owners.get(path), name)
        }
        for path in saved["values"].keys() & self.places.keys():
            restore(self.places[path], saved["values"][path], self.task.device)

    def add(self, paths: set[str]) -> None:
        """A scheduler moves its optimizer's settings along."""
        places, self.owners = find_places(self.roots), find_owners(self.roots)
        paths = paths | moved_by_schedulers(places, paths)
        self.places |= {path: place for path, place in places.items() if path in paths}

    def begin(self, looks: bool) -> None:
        """Before a step's passes. If it `looks`, they can be taken back whatever they turn out to change."""
        self.before = {path: Kept(place) for path, place in self.places.items()}
        self.spare = {path: Kept(place, on_host=True) for path, place in self._candidates().items()} if looks else {}
        self.left: list[Left] = []
        self.calls: dict[int, list[Call]] = {}  # by the micro-batch's number
        self.entries: dict[int, dict[str, queues.Entries]] = {}  # likewise
        self.has_run = False

    def take_back_all(self) -> None:
        for kept in (self.spare | self.before).values():
            kept.put_back()

    def count_as_run(self, step: Step) -> None:
        """For passes that were taken before all that moves was known, and that stand."""
        real = [micro for micro in step.micro_batches if micro.real][-1:]
        self.left = [Left(each.number, len(each.samples), fingerprints(self.places | self.compared)) for each in real]

    def take_back_if(self, skip: Skip) -> None:
        if skip is not False:
            for kept in self.before.values():
                kept.put_back_if(skip)

    def look_for_writers(self) -> None:
        """In the next step's passes."""
        places = {
            path: place
            for path, place in find_places(self.roots).items()
            if path in self.places or not isinstance(place.value, nn.Parameter)
        }
        self.search = Search(self.owners, places, set(self.places))

    def adopt_writers(self) -> set[str]:
        """On every rank at once, after those passes. Returns what else they have changed."""
        assert self.search
        for theirs in gather(self.search.writers):
            for method, paths in theirs.items():
                self.writers.setdefault(method, set()).update(paths)
        self.search = None
        return self._written() - self.places.keys()

    @contextlib.contextmanager
    def forward_pass(self, micro: MicroBatch) -> Iterator[None]:
        reached = {}
        if self.left and not micro.real:  # A filler must leave what a real one has.
            reached = {path: Kept(place) for path, place in self.places.items()}
        if self.has_run:
            self.take_back_if(True)
        self.has_run = True
        recording = writers.recording(self.owners, [] if self.search else list(self.writers))
        searching = self.search.watching(len(micro.samples)) if self.search and micro.real else contextlib.nullcontext()
        with recording as calls, searching:
            yield
        if micro.real:
            self.left.append(Left(micro.number, len(micro.samples), fingerprints(self.places | self.compared)))
            self.calls[micro.number] = calls
            unwritten = {path: self.before[path] for path in sorted(self.before.keys() - self._written())}
            self.entries[micro.number] = queues.find_entries(unwritten, len(micro.samples))
        for kept in reached.values():
            kept.put_back()

    def finish(self) -> set[str]:
        """On every rank at once, after the passes. Returns what has differed, for the first time, and stays apart."""
        everyone = gather(self.left)
        left = sorted((each for theirs in everyone for each in theirs), key=lambda each: each.number)
        if not left:
            return set()
        first = left[0].fingerprints
        differing = {path for path in first if any(each.fingerprints[path] != first[path] for each in left)}
        written, joined = self._written(), set()
        if differing & written and self._write_once(written, [each.size for each in left]):
            joined |= written
        if inline := (differing & self.before.keys()) - written - self.apart:
            joined |= queues.fill(self.before, self._of_all_ranks(self.entries), inline)
        new = differing - joined - self.apart
        self.apart |= new
        # DDP gives every rank the buffers of rank 0, and leaves each its attributes.
        shared = [path for path in self.places if path in self.apart - joined and self._is_shared(path)]
        if not all(everyone):
            shared = [path for path in self.places if path not in joined]
        self._take_from_first_rank(shared)
        return new

    def _written(self) -> set[str]:
        return set().union(*self.writers.values())

    def _of_all_ranks(self, own: dict[int, Any]) -> list[Any]:
        """What each micro-batch has left, in their order."""
        found = {number: each for theirs in gather_tensors(own, self.task.device) for number, each in theirs.items()}
        return [found[number] for number in sorted(found)]

    def _write_once(self, written: set[str], sizes: list[int]) -> bool:
        task = self.task
        try:
            whole = writers.joined(self._of_all_ranks(self.calls), sizes)
        except CannotJoin:
            return False
        for path in written & self.before.keys():
            self.before[path].put_back()
        with torch.no_grad(), task.logged_values.micro_batch(False, None, (task.global_step, 1, 0)):
            reseed(task.config.seed, "state", task.global_step, cuda=task.device.type != "cpu")
            for (path, name), (arguments, options) in whole:
                getattr(self.owners[path], name)(*arguments, **options)
        task.stepper.seed_for_update()
        return True

    def _take_from_first_rank(self, paths: list[str]) -> None:
        if not paths or ranks() == 1:
            return
        values = {}
        for path in paths if rank() == 0 else ():
            with contextlib.suppress(NotPlain):
                values[path] = stored(self.places[path])
        for path, value in broadcast(values).items():
            if rank():
                restore(self.places[path], value, self.task.device)

    def is_number(self, path: str) -> bool:
        value = self.places[path].value
        return isinstance(value, int | float) or getattr(value, "ndim", None) == 0

    def _is_shared(self, path: str) -> bool:
        holder = self.owners.get(path.rpartition(".")[0])
        is_buffer = isinstance(holder, nn.Module) and self.places[path].table is not vars(holder)
        return is_buffer or self.is_number(path)

    def _is_in_optimizer(self, place: Place) -> bool:
        return any(place.attribute[0] == id(each) for each in self.task.stepper.schedule.optimizers)

    def _candidates(self) -> dict[str, Place]:
        """A teacher is frozen, and has the shapes of weights that are trained. A model's large base has not."""
        found = find_places(self.roots).items()
        places = {path: place for path, place in found if path not in self.places and not is_sharded(place.value)}
        tensors = {path: place.value for path, place in places.items() if is_plain_tensor(place.value)}
        trained = {each.shape for each in tensors.values() if each.requires_grad}
        room = {True: LIKELY_BYTES, False: OTHER_BYTES}
        for path, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
            is_weight = isinstance(tensor, nn.Parameter)
            is_likely = tensor.is_floating_point() and not tensor.requires_grad
            is_likely &= not is_weight or tensor.shape in trained
            room[is_likely] -= tensor.nbytes
            if room[is_likely] < 0 or (not self.copies_weights and (is_weight or tensor.nbytes > OTHER_BYTES)):
                del places[path]
        return places
