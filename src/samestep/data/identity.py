"""Telling samples apart by their content, and a checkpoint's record of those that its weights have seen."""

import hashlib
import io
import pickle
import time
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from samestep.data.digests import digest
from samestep.data.extras import hashes_of, own_object
from samestep.data.samples import DatasetSamples, Samples, origin, positions, spread
from samestep.data.storage.shared import compute_once
from samestep.seeds import derive, reseed

BITS = 48  # Among 10 million samples, two that differ share a key in one data set of six. They then stay together.
PATIENCE = 20.0  # seconds for loading every sample of a split that has no `sample_hashes`
PROBED = 16
NO_KEYS = np.zeros(0, np.int64)
KEY_SETS = ("trained", "held", "overlap")


class Source(Enum):
    HASHES = "the data set's sample_hashes"
    WINDOWS = "the same, for windows of running text"
    LOADING = "what it loads"
    TRANSFORMS = "what it loads through random transforms, under one seed"
    POSITION = "its fingerprint and the index"


class Keys:
    """A number for each sample. Equal inputs share theirs, unless the keys only stand for positions."""

    def __init__(self, values: np.ndarray, source: Source, content: str | None = None) -> None:
        """`content` is a digest of every sample, by which a resume notices a change."""
        self.values = values
        self.source = source
        self.content = content

    @property
    def by_content(self) -> bool:
        return self.source is not Source.POSITION

    def part(self, chosen: np.ndarray) -> "Keys":
        values = self.values[chosen]
        return Keys(values, self.source, self.content and digest(self.content, values)[:12])

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.values)

    @cached_property
    def _ascending(self) -> np.ndarray:
        return self.values[self._order]

    def key_set(self, chosen: np.ndarray | None = None) -> np.ndarray:
        """The distinct keys in ascending order, of all samples or of those that a mask chooses."""
        keys = self._ascending
        if chosen is not None:
            keys = keys[chosen[self._order]]
        return keys[_run_starts(keys)]

    def among(self, key_set: np.ndarray) -> np.ndarray:
        """Whether each sample's key is in the set."""
        found = np.zeros(len(self.values), bool)
        if len(key_set):
            found[self._order] = key_set.take(key_set.searchsorted(self._ascending), mode="clip") == self._ascending
        return found

    def first_copies(self) -> np.ndarray:
        """For each sample, the index of the first that equals it."""
        starts = _run_starts(self._ascending)
        firsts = np.empty(len(self.values), np.int64)
        firsts[self._order] = np.minimum.reduceat(self._order, np.flatnonzero(starts))[np.cumsum(starts) - 1]
        return firsts


def union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two key sets."""
    keys = np.sort(np.concatenate([first, second]), kind="stable")  # which merges the two runs in one pass
    return keys[_run_starts(keys)]


def keys_of(samples: Samples, name: str, patience: float = PATIENCE) -> Keys:
    """By `sample_hashes`, or else by loading all. `name` tells the data set from the others of this job."""
    hashes = hashes_of(samples)
    if hashes is not None:
        values = _mixed(hashes)
        source = Source.WINDOWS if getattr(origin(samples), "are_windows", False) else Source.HASHES
        return Keys(values, source, digest(values)[:12])
    loaded = compute_once(f"hashes of {name}", lambda: {"all": _loaded_hashes(samples, patience)})["all"]
    if not len(loaded):
        return keys_by_position(samples)
    source = Source.TRANSFORMS if _has_random_transforms(samples) else Source.LOADING
    if getattr(type(own_object(samples)), "fingerprint", Samples.fingerprint) is not Samples.fingerprint:
        # Such a data set has said itself what counts as a change.
        return Keys(_mixed(loaded[:, 0]), source)
    return Keys(_mixed(loaded[:, 0]), source, digest(loaded)[:12])


def keys_by_position(samples: Samples) -> Keys:
    """They find a sample again only in the very same data set."""
    return Keys(_mixed(np.arange(len(samples)) ^ derive(samples.fingerprint())), Source.POSITION)


def _has_random_transforms(samples: Samples) -> bool:
    if not isinstance(origin(samples), DatasetSamples):
        return False
    probed = spread(len(samples), PROBED).tolist()
    return any(_hash(_load_alike(samples, index)) != _hash(_load_as_scored(samples, index)) for index in probed)


def _run_starts(ascending: np.ndarray) -> np.ndarray:
    starts = np.ones(len(ascending), bool)
    starts[1:] = ascending[1:] != ascending[:-1]
    return starts


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, since a data set's hashes may differ in their low bits alone. Checkpoints store it."""
    keys = hashes.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return (keys >> np.uint64(64 - BITS)).view(np.int64)


def _loaded_hashes(samples: Samples, patience: float) -> np.ndarray:
    """For each sample, the hashes of its input and of its label.

    Empty if that would take longer than `patience`, or if what is loaded does not tell the samples apart.
    """
    nothing = np.zeros(0, np.uint64)
    probed = spread(len(samples), PROBED).tolist()
    try:
        found = [_hash(_load_alike(samples, index)) for index in probed]
        if found != [_hash(_load_alike(samples, index)) for index in probed]:
            return nothing
        as_scored = {_hash(_load_as_scored(samples, index)) for index in probed}
        if len(as_scored) > 3 * len(set(found)):  # The samples are drawn as they are loaded.
            return nothing
        inputs = {_hash(_input_and_label(_load_alike(samples, index))[0]) for index in probed}
        numbers_count = len(set(found)) > 3 * len(inputs)  # They are what tells the samples apart.
        hashes = np.empty((len(samples), 2), np.uint64)
        began = time.monotonic()
        for index in range(len(samples)):
            sample = _load_alike(samples, index)
            label = None
            if not numbers_count:
                sample, label = _input_and_label(sample)
            hashes[index] = _hash(sample), _hash(label)
            spent = time.monotonic() - began
            if spent > 1 and spent * len(samples) / (index + 1) > patience:
                return nothing
    except pickle.PicklingError:
        return nothing
    return hashes


def _input_and_label(sample: Any) -> tuple[Any, Any]:
    """A sample stays the same one under another label or index. Beside an array or a text, single numbers are such."""
    if isinstance(sample, Mapping):
        fields = dict(sample)
    elif isinstance(sample, tuple | list):
        fields = dict(enumerate(sample))
    else:
        return sample, None
    numbers = {name: value for name, value in fields.items() if _is_number(value)}
    rest = {name: value for name, value in fields.items() if name not in numbers}
    has_array = any(isinstance(value, torch.Tensor | np.ndarray | Image.Image | list) for value in rest.values())
    if has_array or (len(rest) == 1 and numbers.keys() in ({1}, {"label"})):
        return rest, numbers
    return sample, None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _load_alike(samples: Samples, index: int) -> Any:
    """Every sample of a Dataset gets the same seed, so that its random transforms leave equal samples equal."""
    whole = origin(samples)
    if not isinstance(whole, DatasetSamples):
        return _load_as_scored(samples, index)
    reseed("sample hashes")
    whole.generators.reseed()
    return _content(whole, whole.dataset[int(positions(samples, index))])


def _load_as_scored(samples: Samples, index: int) -> Any:
    return _content(samples, samples.load(index, augment=False))


def _content(samples: Samples, loaded: Any) -> Any:
    """`load` may give only a place in the data, which `collate` looks up."""
    if isinstance(loaded, int | np.integer | slice):
        return samples.collate([loaded])
    return loaded


class _ByValue(pickle.Pickler):
    """Writes equal values as equal bytes, whatever memory they share."""

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:  # NumPy has none.
                value = value.float()
            value = value.to_dense().numpy(force=True)
        elif isinstance(value, Image.Image):
            value = np.asarray(value)
        elif isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value))).encode()
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return repr(value.shape).encode() + value.tobytes()
        return None


def _hash(sample: Any) -> int:
    file = io.BytesIO()
    pickler = _ByValue(file, protocol=5)
    pickler.fast = True  # No memo, which would tell one object that occurs twice from two that are equal.
    try:
        pickler.dump(sample)
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise pickle.PicklingError from error
    return int.from_bytes(hashlib.sha256(file.getbuffer()).digest()[:8])


class Seen(NamedTuple):
    """Of a run and all those that it was resumed or started from. `Seen()` is that of new weights."""

    trained: np.ndarray = NO_KEYS  # Every sample of a training split counts, however short the run was.
    held: np.ndarray = NO_KEYS  # held out by `division`. If `opaque`, also those of the data's own val and test
    overlap: np.ndarray = NO_KEYS  # trained, and also in the latest run's validation or test split
    division: dict[str, Any] | None = None  # the keys of `data` that chose the held-out samples
    data: str | None = None  # the fingerprint of the latest run's training split
    root: str | None = None  # a digest of its data.root
    by_content: bool = True  # False: no sample can be found again in other data than that
    opaque: bool = False  # A trained sample would have another key in a split of its own, as without its transforms.
    sizes: Mapping[str, int] = {}  # the distinct samples of the latest run's splits, before any hold-out
    ignores_copies: bool = False  # It was split with no regard to equal samples and groups, and a resume repeats that.

    def with_scored(self, split: str, keys: Keys, trained: np.ndarray, overlap: np.ndarray) -> Self:
        """Adds a validation or test split. The masks are those that earlier runs and this one were trained on."""
        scored = keys.key_set(~trained)
        return self._replace(
            trained=union(self.trained, keys.key_set(trained)) if trained.any() else self.trained,
            held=union(self.held, scored) if self.opaque else self.held,
            overlap=union(self.overlap, keys.key_set(overlap)),
            sizes={**self.sizes, split: len(scored)},
        )

    def packed(self) -> dict[str, Any]:
        """For a checkpoint."""
        return self._asdict() | {name: _packed(getattr(self, name)) for name in KEY_SETS}

    @classmethod
    def unpacked(cls, stored: dict[str, Any]) -> Self:
        values: dict[str, Any] = {name: stored[name] for name in cls._fields}
        values |= {name: _unpacked(**stored[name]) for name in KEY_SETS}
        return cls(**values)


def _packed(key_set: np.ndarray) -> dict[str, torch.Tensor]:
    """The keys ascend, so their high bits come in runs."""
    highs, counts = np.unique(key_set >> 32, return_counts=True)
    parts = {"highs": highs, "counts": counts, "lows": key_set}
    return {name: torch.from_numpy(part.astype(np.int32)) for name, part in parts.items()}


def _unpacked(highs: torch.Tensor, counts: torch.Tensor, lows: torch.Tensor) -> np.ndarray:
    return np.repeat(highs.numpy().astype(np.int64), counts.numpy()) << 32 | lows.numpy().view(np.uint32)
