"""What a training step is told of ranks. The answers follow the micro-batch, so that they do not follow the layout."""

from typing import NamedTuple


class Seat(NamedTuple):
    """A micro-batch's."""

    rank: int | None  # None: the process's own, unless it is only compared with 0
    world_size: int
    is_first: bool


class Rank(int):
    """Comparing it with 0 is to ask `is_global_zero`."""

    is_first = False

    def is_zero(self) -> bool:
        return self.is_first

    def __eq__(self, other: object) -> bool:
        if other == 0:
            return self.is_zero()
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return not self.is_zero()

    __hash__ = int.__hash__


class WorldSize(int):
    """It is 1 to compute with, until the step is seen to work with other ranks. To find that out, it compares as K."""

    micro_batches = 1

    @classmethod
    def of(cls, micro_batches: int) -> "WorldSize":
        size = cls(1)
        size.micro_batches = micro_batches
        return size

    def __eq__(self, other: object) -> bool:
        return self.micro_batches == other

    def __ne__(self, other: object) -> bool:
        return self.micro_batches != other

    def __gt__(self, other: int) -> bool:
        return self.micro_batches > other

    def __ge__(self, other: int) -> bool:
        return self.micro_batches >= other

    def __lt__(self, other: int) -> bool:
        return self.micro_batches < other

    def __le__(self, other: int) -> bool:
        return self.micro_batches <= other

    __hash__ = int.__hash__
