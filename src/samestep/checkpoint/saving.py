"""Writing a checkpoint, as a file or as FSDP's folder, and while training goes on from a copy in host memory."""

import copy
import threading
from collections import ChainMap
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities import apply_to_collection

from samestep import atomic
from samestep.checkpoint.format import (
    BEST,
    INDEX,
    LARGE,
    LAST,
    META,
    PREVIOUS,
    blank,
    checksum,
    load,
    outdated_best,
    tensors_of,
)
from samestep.checkpoint.plain_values import without_numpy_scalars
from samestep.collectives import gather
from samestep.errors import UserError

NEWEST = ".newest.partial"  # a checkpoint's name until it is whole
THREAD = "checkpoint writer"
SLOWEST_WRITE = timedelta(hours=6)  # The watchdog ends a job whose write is stuck.


class Writer:
    """Writes a run's checkpoints one after another, and keeps the last, the one before it and the best.

    It reaches the strategy as Lightning's `storage_options`, and the strategy hands it the work.
    """

    def __init__(self, folder: Path, trust: bool, keeps_best: bool) -> None:
        """Unless it `keeps_best`, a best.ckpt that is there was chosen by scores that no longer count."""
        self.folder = folder
        self.trust = trust
        self.sets_best_aside = not keeps_best and (folder / BEST).exists()
        self.in_background = False
        self.is_pending = False  # Not all ranks have waited for the latest save yet.
        self._is_best = self._gives_names = False
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(self, trainer: Trainer, *, is_best: bool, in_background: bool) -> None:
        """On every rank at once, after `finish`."""
        self.in_background = in_background
        self.is_pending = True
        self._is_best = is_best
        self._gives_names = trainer.is_global_zero
        trainer.save_checkpoint(self.folder / NEWEST, weights_only=False, storage_options=self)

    def start(self, work: Callable[[], None]) -> None:
        if self.in_background:
            self._thread = threading.Thread(target=self._run, args=(work,), name=THREAD, daemon=True)
            self._thread.start()
        else:
            self._run(work)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        error = self._error
        if isinstance(error, UserError):
            raise UserError(f"{str(error).replace(NEWEST, LAST)} Earlier saves are kept.") from error
        if error:
            raise RuntimeError(f"cannot write {self.folder}/{LAST}: {type(error).__name__}: {error}") from error

    def wait(self) -> None:
        """For this rank's part."""
        if self._thread:
            self._thread.join()

    def finish(self, trainer: Trainer) -> None:
        """On every rank at once. The latest save has its names afterwards."""
        if self.is_pending:
            self.wait()
            self.check()
            self.is_pending = False
            trainer.strategy.barrier()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            if self._gives_names:
                self._give_names()
        except BaseException as error:
            self._error = error

    def _give_names(self) -> None:
        """A kill at any line leaves whole files that agree with each other."""
        newest, last, best = self.folder / NEWEST, self.folder / LAST, self.folder / BEST
        with atomic.writing(last):
            if self.sets_best_aside:
                atomic.replace(best, self.folder / outdated_best(load(best, self.trust)["global_step"]))
                self.sets_best_aside = False
            if self._is_best:
                atomic.link(newest, best)
            if last.exists():
                atomic.replace(last, self.folder / PREVIOUS)
            newest.replace(last)
            atomic.sync(self.folder)


def wait_for_writes(seconds: float) -> None:
    """For a process that is about to exit after a failure. What it is writing is still a good checkpoint."""
    for thread in threading.enumerate():
        if thread.name == THREAD:
            thread.join(seconds)


def host_copy(state: dict[str, Any]) -> dict[str, Any]:
    """A copy that later steps cannot change. Tied weights stay one tensor."""
    by_place: dict[tuple, torch.Tensor] = {}
    by_id: dict[int, Any] = {}  # `deepcopy` takes these as they are

    def add(value: torch.Tensor | bytes) -> torch.Tensor | bytes:
        if isinstance(value, bytes):  # As a sequence, a tokenizer's file would be walked byte by byte, for seconds.
            return value
        if value.layout != torch.strided:
            by_id[id(value)] = value.detach().to("cpu", copy=True)
        elif not value.is_meta:
            place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if place not in by_place:
                by_place[place] = value.detach().to("cpu", copy=True)
            by_id[id(value)] = by_place[place]
        return value

    apply_to_collection(state, (torch.Tensor, bytes), add, allow_frozen=True)
    return copy.deepcopy(state, by_id)


class AtomicIO(CheckpointIO):
    """Lightning's own stages a save in the temp folder, and says nothing when the target is unwritable."""

    def __init__(self, trust: bool = False) -> None:
        self.trust = trust

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not isinstance(storage_options, Writer):
            _write_file(checkpoint, Path(path))
            return
        if storage_options.in_background:
            checkpoint = host_copy(checkpoint)
        storage_options.start(partial(_write_file, checkpoint, Path(path)))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        # Not lazily: the optimizer would keep pages of a file that later saves delete.
        return load(Path(path), self.trust, lazily=False)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def save_sharded(checkpoint: dict[str, Any], path: Path, rank: int, writer: Writer | None = None) -> None:
    """On every rank at once. Each writes its own slices."""
    meta, group = checkpoint | blank(checkpoint, "meta"), None
    slices: Callable[[], object] = partial(dcp.save, tensors_of(checkpoint), checkpoint_id=path)
    if writer and writer.in_background:
        meta, group = host_copy(meta), _writers_group()
        # To copy ahead, the new thread would use its current GPU, which is the first one on every rank.
        files = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)
        upload: Any = dcp.async_save(tensors_of(checkpoint), storage_writer=files, process_group=group)
        slices = upload.result

    def finish() -> None:
        try:
            slices()
        except (dcp.CheckpointException, OSError) as error:
            raise UserError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}.") from error
        own = [*path.glob(f"__{rank}_*")]
        if rank == 0:
            own.append(path / INDEX)
        everyone = gather({file.name: checksum(file) for file in own}, group)
        if rank == 0:
            _write_file(meta | {"shard_checksums": dict(ChainMap(*everyone))}, path / META)

    if writer:
        writer.start(finish)
    else:
        finish()


def _write_file(checkpoint: dict[str, Any], path: Path) -> None:
    small = {key: value for key, value in checkpoint.items() if key not in (*LARGE, "samestep")}
    checkpoint = checkpoint | without_numpy_scalars(small)
    if "optimizer_states" in checkpoint:
        checkpoint["optimizer_states"] = [
            optimizer | {"param_groups": without_numpy_scalars(optimizer["param_groups"])}
            for optimizer in checkpoint["optimizer_states"]
        ]
    with atomic.replacing(path) as staged, staged.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch's clean-up hides that of a full disk.
                raise error.__context__ from None
            raise


@cache
def _writers_group() -> Any:
    """In the job's own group, the collectives of the threads that write would get between those of training."""
    try:
        return dist.new_group(backend="gloo", timeout=SLOWEST_WRITE)
    except RuntimeError as error:
        raise UserError(
            f"FSDP's saves in the background need gloo, which cannot connect the ranks ({error}). "
            "Name the network interface in GLOO_SOCKET_IFNAME, or set checkpoint.background=false."
        ) from error
