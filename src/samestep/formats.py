"""What a checkpoint and a run directory record of a run, in today's formats. `migrations.py` upgrades other ones.

To add, remove or reinterpret a field, add an upgrade there and raise the number here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

CHECKPOINT_FORMAT = 3
RUN_FORMAT = 2  # of config.yaml and result.json

Inputs = dict[str, str | None]  # fingerprints of what a run is made from beside its settings


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The `samestep` entry of a checkpoint."""

    config: dict[str, Any]
    card: dict[str, Any]
    data: str  # the fingerprint of the training split
    inputs: Inputs
    changes: list[dict[str, Any]]  # those of the run's resumes
    fixed_order: bool  # This and the next four are its `Arithmetic`.
    micro_batches: int | None  # K, if it is known
    micro_batch_tokens: int | None
    threads: int | None
    deterministic_kernels: bool | str | None
    seen: dict[str, Any] | None  # a packed `Seen`. None: it must be worked out from the run's data
    divides_by_weight: bool  # False: a loss scale was found for losses that are divided by the sample count
    schedulers_stepped: bool = True  # False: a task's own schedulers were saved as they were made
    base: dict[str, Any] | None = None  # the `source` and the `digests` of the weights that are left out
    read_by: str | None = None  # the version that read the data, if its readers were others than today's
    unordered_by_default: bool = False  # It began when trainer.deterministic=false took no key, and so keeps that.

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Self:
        return cls(**_without_format(checkpoint["samestep"]))

    def stored(self) -> dict[str, Any]:
        return {"format": CHECKPOINT_FORMAT, **vars(self)}


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The `about` section of a run directory's config.yaml. Only training fills the fields that have defaults."""

    layout: str
    samestep: str | None
    commit: str | None
    python: str
    libraries: dict[str, str]
    inputs: Inputs = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)
    fixed_order: bool = False
    micro_batches: int | None = None
    micro_batch_tokens: int | None = None
    threads: int | None = None
    deterministic_kernels: bool | str | None = False
    ignores_copies: bool = False  # Its data is split with no regard to equal samples, groups or labels.
    maybe_unfinished: bool = False  # Its result can say `finished` though trainer.max_time cut it.
    read_by: str | None = None  # This and the next are as in Entry.
    unordered_by_default: bool = False

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> Self:
        return cls(**_without_format(about))

    def stored(self) -> dict[str, Any]:
        return {"format": RUN_FORMAT, **vars(self)}


def outdated_reading(version: str) -> str:
    """What the user is told of a run that has a `read_by`."""
    return f"samestep {version} wrote this run, and CHANGELOG.md lists what it misread in some data and models"


def _without_format(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name != "format"}
