"""Every random draw is a function of the seed and a position in the run, so no random state is saved."""

import hashlib
import random
from collections.abc import Callable

import numpy as np

MARKED = random.Random(0).random(), np.random.RandomState(0).random()


def derive(*position: int | str) -> int:
    """A 63-bit seed for a position such as (seed, "sample", epoch, index)."""
    digest = hashlib.blake2b("/".join(map(str, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def derive_each(*position: int | str) -> Callable[[int], int]:
    """`derive` for many positions that go on from this one."""
    start = hashlib.blake2b("".join(f"{part}/" for part in position).encode(), digest_size=8)

    def derive_for(last: int) -> int:
        hasher = start.copy()
        hasher.update(b"%d" % last)
        return int.from_bytes(hasher.digest()) >> 1

    return derive_for


def generator(*position: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*position))


def reseed(*position: int | str, cuda: bool = False) -> None:
    """Seed the global generators of Python, NumPy and torch, and with `cuda` that of this process's GPU."""
    seed = derive(*position)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    _seed_torch(seed, cuda)


def seed_torch(*position: int | str, cuda: bool = False) -> None:
    _seed_torch(derive(*position), cuda)


def _seed_torch(seed: int, cuda: bool) -> None:
    import torch  # here, so that `samestep shard` needs none

    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, which is slow
    if cuda:
        torch.get_device_module().manual_seed(seed)


def mark_numpy_and_python() -> None:
    """Put their global generators in a state that `still_marked` knows, which is quicker than reading it."""
    random.seed(0)
    np.random.seed(0)


def still_marked() -> bool:
    """Whether nothing has drawn from either since."""
    return (random.random(), np.random.random()) == MARKED
