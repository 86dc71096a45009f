"""What a data set may add to `Samples`, for the report, the checks before training, float16 and slow storage."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from samestep.data.account import Account


class Extras:
    """Each is optional. A `Subset` passes them on to its whole data set."""

    def account(self) -> Account | None:
        """The files and columns that the samples come from, for the console."""
        return None

    def preview(self, index: int) -> dict[str, str]:
        """The sample for the report: as `text`, or as a `jpeg` in base64."""
        return {}

    def sample_hashes(self) -> np.ndarray | None:
        """A whole number for each sample, which only equal inputs share. None: all are loaded to tell, if quick."""
        return None

    def groups_by(self, column: str) -> Sequence[Any] | np.ndarray | None:
        """Each sample's group, for `data.group_column`. None: the samples are the rows of the table that has it."""
        return None

    def first_rows(self) -> Iterator[bool] | None:
        """Whether each row of the table begins a sample, for its group and its carried cells. None: all do."""
        account = self.account()
        if not account or not account.unlabelled_rows:
            return None
        unlabelled = {*account.unlabelled_rows}
        return (position not in unlabelled for position in count())

    def expected_weight(self, indices: np.ndarray) -> float | None:
        """What these samples' loss is summed over, if not the samples. It keeps `16-mixed` from overflowing."""
        return None

    def lookahead(self, step_size: int) -> int:
        """How many steps before its use a sample should be passed to `prefetch`."""
        return 0

    def prefetch(self, indices: np.ndarray) -> None:
        """Start fetching one step's samples from slow storage, and return at once."""

    def stand_in(self: Any) -> Any:
        """Any sample, for the filler that replaces a micro-batch whose samples were all skipped."""
        loaded = (self.load(index, augment=False) for index in range(len(self)))
        return next(sample for sample in loaded if sample is not None)
