"""Finding the state that a step changes by itself, which would move once for each micro-batch of a rank.

A value that changes where it lies is such state. One that is replaced may be a cache, or merely the latest of its
kind, so it counts only if the micro-batch has computed with the earlier one. The same goes for a list that grows.
"""

import contextlib
import io
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from samestep.adapter.attributes import MOST_KEYS, Habits
from samestep.adapter.tracing import Trace, can_be_traced, plain, without_tracers
from samestep.engine.snapshots import stamp_of
from samestep.observers.contents import contents_of
from samestep.observers.kept import fingerprints
from samestep.observers.places import GENERATORS, Kind, Place, find_places
from samestep.observers.spread import Spread
from samestep.parallel.fsdp import is_sharded

ONLY_SHARED = "Use only the step's loss and the weights there."


class StateWatch:
    """What it finds moving is in `moved`. Whatever else makes the result follow the layout is in `reasons`."""

    def __init__(self, roots: Mapping[str, object], collected: Mapping[str, Habits], updated: list[Any]) -> None:
        """`collected` are the holders whose attributes the adapter traces itself, and whose sums it makes exact.

        The step may change what is `updated`.
        """
        self.updated = set(map(id, updated))
        self.moved: set[str] = set()
        self.found_late: set[str] = set()  # among those
        self.worth_a_pass: set[str] = set()  # Numbers and lists that a step changes are mostly its bookkeeping.
        self.known: dict[str, Place] = {}  # to move, and seen to by others
        self.roots = roots
        self.habits = {id(habits.holder): habits for habits in collected.values()}
        self.reasons: list[str] = []
        self.places: dict[str, Place] = {}
        self.suspects: set[str] = set()  # what a micro-batch has changed, replaced, or added items to
        self.tainted: dict[str, str] = {}  # what no micro-batch may read, and the reason if one does
        self.lost: set[str] = set()  # by a resume
        self.read: set[str] = set()  # those of either kind that a micro-batch has read
        self.set_once: set[str] = set()  # the numbers that have taken the place of None
        self.flips: Counter[str] = Counter()  # of each flag
        self.steady: dict[str, Place] = {}  # the tensors and the schedulers that no close look has seen touched

    def is_updated(self, place: Place) -> bool:
        return id(place.value) in self.updated or place.attribute[0] in self.updated

    def leave_out(self, places: Mapping[str, Place]) -> None:
        """From now on they move once in a step."""
        self.known |= places
        self.moved = set()
        self.suspects = {path for path in self.suspects if not self._is_known(path)}
        self.steady = {path: place for path, place in self.steady.items() if not self._is_known(path)}
        for place in places.values():
            holder, name = place.attribute
            if holder in self.habits and place.depth == 0:
                self.habits[holder].leave_out(name)

    def untraced(self, earlier: set[str]) -> set[str]:
        """The suspects that are new since `earlier`, and that are worth a further pass, which would trace them."""
        new = (self.suspects - earlier - self.moved) & self.worth_a_pass
        return {path for path in new if self._is_ours(self.places[path])}

    def _note_traced(self, path: str) -> None:
        """A rank with one micro-batch finds it a step later, unless it has taken a further pass."""
        self.moved.add(path)
        if path not in self.worth_a_pass:
            self.found_late.add(path)

    def _is_known(self, path: str) -> bool:
        return path in self.known or path.rpartition(".")[0] in self.known

    def _find_places(self) -> dict[str, Place]:
        places = find_places(self.roots).items()
        return {
            path: place
            for path, place in places
            if not (self._is_known(path) or self.is_updated(place) or is_sharded(place.value))
        }

    @contextlib.contextmanager
    def close_look(self) -> Iterator[None]:
        """Around a step's gradient. It compares values, because a change through `.data` leaves no other sign."""
        self.places = self._find_places()
        values = {path: place.value for path, place in self.places.items()}
        stamps = {path: stamp_of(value) for path, value in values.items()}
        before = contents_of(values)
        self.worth_a_pass = {path for path, value in values.items() if isinstance(value, torch.Tensor | tuple | deque)}
        yield
        self.steady = {}
        for path, place in self.places.items():
            if place.kind is Kind.SAVED:
                values[path] = place.value
            is_kept_in_sight = place.kind is not Kind.IN_OBJECT and isinstance(place.value, torch.Tensor | LRScheduler)
            if is_kept_in_sight and stamp_of(place.value) == stamps[path]:
                self.steady[path] = place
        after = contents_of(values)
        for path, content in before.items():
            if content != after.get(path):
                self.suspects.add(path)
                if not self._may_change(self.places[path], content, after.get(path)):
                    self._note_change(path, values[path])
        self._ask_the_adapter()

    @contextlib.contextmanager
    def glance(self) -> Iterator[None]:
        """Around a later step's gradient. It reads no tensor."""
        values = [place.value for place in self.steady.values()]
        stamps = list(map(stamp_of, values))
        yield
        for (path, place), value, stamp in zip(self.steady.items(), values, stamps, strict=True):
            now = place.value if place.kind is Kind.SAVED else value  # Any other may be a cache, and be replaced.
            if stamp_of(now) != stamp and not self._is_sum(place):
                self._note_change(path, now)
        self._ask_the_adapter()

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        """Around one of its micro-batches."""
        places = {path: place for path, place in self.places.items() if place.kind is Kind.SAVED} | self.known
        before = fingerprints(places)
        yield
        for path, content in fingerprints(places).items():
            if content != before[path]:
                self.reasons.append(f"each micro-batch of a validation changes {path}. Keep that in a Metric.")

    @contextlib.contextmanager
    def end_of_step(self, given: Any) -> Iterator[None]:
        """Around an `on_train_batch_end`. What it is `given`, and what the micro-batches left, is this rank's own."""
        places = find_places(self.roots)
        left = [place.value for path, place in places.items() if path in self.suspects and not self._is_sum(place)]
        spread = Spread(own=[given, left], shared=[each.value for each in places.values() if each.kind is Kind.SAVED])
        reached = {path for path, place in places.items() if _is_reached(place, spread)}
        with spread:
            yield
        if spread.has_trained:
            self.reasons.append(f"on_train_batch_end trains on each rank's last micro-batch. {ONLY_SHARED}")
        for path, place in find_places(self.roots).items():
            if path not in reached and _is_reached(place, spread):
                reason = f"on_train_batch_end computes {path} from each rank's last micro-batch. {ONLY_SHARED}"
                if place.kind is Kind.SAVED:
                    self.reasons.append(reason)
                else:
                    self.tainted[path] = reason

    def note_iterators(self, takers: set[int]) -> None:
        """Those whose holder has called `next`. Nothing tells how far an iterator has come."""
        for path, place in self.places.items():
            is_iterator = isinstance(place.value, Iterator) and not isinstance(place.value, io.IOBase)
            if is_iterator and place.attribute[0] in takers:
                self.reasons.append(f"each micro-batch takes from the iterator {path}. Index by global_step instead.")

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around a micro-batch, within `close_look`. Only what an earlier one has changed is traced."""
        places = {path: place for path, place in self.places.items() if place.kind is not Kind.SAVED}
        values = {path: place.value for path, place in places.items()}
        stamps = {path: stamp_of(value) for path, value in values.items()}
        in_doubt = self.suspects - self.tainted.keys()
        suspects = {path: place for path, place in places.items() if path in in_doubt and self._is_ours(place)}
        with self._tracing_values(suspects), self._tracing_items(suspects), self._tracing_tainted():
            yield
        for path, place in places.items():
            if stamp_of(place.value) != stamps[path]:
                self.suspects.add(path)
                self._judge_assignment(path, values[path], place.value)
            elif path in self.set_once:
                self.tainted[path] = f"the step keeps {path} from each rank's first micro-batch. Compute it in setup."

    def _judge_assignment(self, path: str, old: Any, new: Any) -> None:
        is_number = type(new) is float or (type(new) is torch.Tensor and not new.ndim and new.is_floating_point())
        self.tainted.pop(path, None)
        self.lost.discard(path)
        self.set_once.discard(path)
        if old is None and is_number:  # A cache would be larger.
            self.set_once.add(path)
        if type(new) is bool:
            self.flips[path] += 1
            if self.flips[path] > 2:
                self.reasons.append(f"each micro-batch turns {path} over. Derive it from global_step.")

    @contextlib.contextmanager
    def _tracing_tainted(self) -> Iterator[None]:
        places = {path: self.places[path] for path in {*self.tainted, *self.lost} if path in self.places}
        traces = _put_tracers({path: place for path, place in places.items() if not isinstance(place.table, tuple)})
        yield
        for path, trace in traces.items():
            is_kept = plain(places[path].value) is trace.value  # Otherwise the micro-batches change it, as a meter.
            _take_tracer(places[path])
            if is_kept and trace.used:
                self.read.add(path)
        self.reasons += [reason for path, reason in self.tainted.items() if path in self.read]

    @contextlib.contextmanager
    def _tracing_values(self, places: dict[str, Place]) -> Iterator[None]:
        traces = _put_tracers(places)
        yield
        sums = {path for path, trace in traces.items() if trace.is_in(places[path].value) or trace.before is not None}
        sums_in_object = Counter(id(places[path].table) for path in sums if places[path].kind is Kind.IN_OBJECT)
        for path, trace in traces.items():
            _take_tracer(places[path])
            # An object with a total and a count is a meter. It feeds a score, and the weights do not depend on it.
            is_meter = path in sums and sums_in_object[id(places[path].table)] > 1
            if trace.is_carried_into(places[path].value) and not is_meter:
                self._note_traced(path)

    @contextlib.contextmanager
    def _tracing_items(self, places: dict[str, Place]) -> Iterator[None]:
        """Of lists, and of tuples such as an LSTM's state."""
        lists = {path: place.value for path, place in places.items() if type(place.value) in (list, deque)}
        tuples = {path: place for path, place in places.items() if type(place.value) is tuple}
        traces: dict[str, list[Trace]] = defaultdict(list)
        for path, items in lists.items():
            for index in range(len(items))[-MOST_KEYS:]:
                items[index] = _with_tracers(items[index], traces[path])
        for path, place in tuples.items():
            place.table[place.key] = _with_tracers(place.value, traces[path])
        yield
        for path, items in lists.items():
            for each in (items, places[path].value):
                if type(each) in (list, deque):
                    for index in range(len(each)):
                        each[index] = without_tracers(each[index])
            if any(trace.reads for trace in traces[path]):
                self._note_traced(path)
        for path, place in tuples.items():
            if type(place.value) is tuple:
                place.table[place.key] = without_tracers(place.value)
                if any(map(Trace.is_carried_into, traces[path], filter(can_be_traced, place.value))):
                    self._note_traced(path)

    def _is_ours(self, place: Place) -> bool:
        """To trace."""
        if not isinstance(place.table, dict):
            return False
        habits = self.habits.get(place.attribute[0])
        is_adapters = habits and place.attribute[1] in vars(habits.holder) and place.kind is Kind.ATTRIBUTE
        return not is_adapters or type(place.value) in (list, deque, tuple)

    def _is_sum(self, place: Place) -> bool:
        holder, name = place.attribute
        return holder in self.habits and name in self.habits[holder].sums

    def _may_change(self, place: Place, before: Any, after: Any) -> bool:
        if self._is_sum(place):
            return True
        if isinstance(place.value, torch.Generator):  # The step may seed it anew.
            return before[0] != after[0]
        return place.kind is Kind.IN_OBJECT and getattr(place.value, "ndim", None) == 0  # Tracing tells a meter's.

    def _ask_the_adapter(self) -> None:
        """A counter beside other sums may be what they are divided by, and so counts micro-batches as they do."""
        for holder, habits in self.habits.items():
            names = habits.carried - habits.sums
            if habits.counters == habits.sums:
                names |= habits.counters
            for name in names:
                self.moved.update(self._paths_within((holder, name)))

    def _paths_within(self, attribute: tuple[int, str]) -> list[str]:
        """An attribute's own, or if it is a dict those of its values."""
        places = {path: place for path, place in self.places.items() if place.attribute == attribute}
        return [path for path, place in places.items() if can_be_traced(place.value)]

    def _note_change(self, path: str, value: Any) -> None:
        if isinstance(value, GENERATORS):
            self.reasons.append(f"the step draws from its own generator {path}. Use the global ones, which are seeded.")
        else:
            self.moved.add(path)


def _is_reached(place: Place, spread: Spread) -> bool:
    return isinstance(place.value, torch.Tensor) and spread.has_reached(place.value)


def _put_tracers(places: Mapping[str, Place]) -> dict[str, Trace]:
    traces = {path: Trace(place.value) for path, place in places.items() if can_be_traced(place.value)}
    for path, trace in traces.items():
        places[path].table[places[path].key] = trace.tracer
    return traces


def _take_tracer(place: Place) -> None:
    if place.value is not None:
        place.table[place.key] = plain(place.value)


def _with_tracers(item: Any, traces: list[Trace]) -> Any:
    if type(item) is tuple:
        return tuple(_with_tracer(member, traces) for member in item)
    return _with_tracer(item, traces)


def _with_tracer(value: Any, traces: list[Trace]) -> Any:
    if not can_be_traced(value):
        return value
    traces.append(Trace(value))
    return traces[-1].tracer
