"""Writing a checkpoint, as a file or as FSDP's folder, and while training goes on from a copy in host memory."""

import copy
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities import apply_to_collection

from samestep.atomic import replacing
from samestep.engine.checkpoint import LARGE, META, blank, load, tensors_of
from samestep.engine.checkpoint_folders import own_checksums
from samestep.engine.collectives import gather
from samestep.engine.plain_values import without_numpy_scalars
from samestep.errors import UserError

THREAD = "checkpoint writer"
SLOWEST_WRITE = timedelta(hours=6)  # The watchdog ends a job whose write is stuck.


class Write:
    """One save. It reaches the strategy as Lightning's `storage_options`, and the strategy hands it the work."""

    def __init__(self, publish: Callable[[], None], in_background: bool) -> None:
        """`publish` gives the checkpoint its names, once it is on the disk."""
        self.publish, self.in_background = publish, in_background
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, work: Callable[[], None]) -> None:
        if self.in_background:
            self.thread = threading.Thread(target=self._run, args=(work,), name=THREAD, daemon=True)
            self.thread.start()
        else:
            self._run(work)

    def wait(self) -> None:
        """`error` is final afterwards."""
        if self.thread:
            self.thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.publish()
        except BaseException as error:
            self.error = error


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
        if not isinstance(storage_options, Write):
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


def save_sharded(checkpoint: dict[str, Any], path: Path, rank: int, write: Write | None = None) -> None:
    """On every rank at once. Each writes its own slices."""
    meta, group = checkpoint | blank(checkpoint, "meta"), None
    slices: Callable[[], object] = partial(dcp.save, tensors_of(checkpoint), checkpoint_id=path)
    if write and write.in_background:
        meta, group = host_copy(meta), _writers_group()
        upload: Any = dcp.async_save(tensors_of(checkpoint), checkpoint_id=path, process_group=group)
        slices = upload.result

    def finish() -> None:
        try:
            slices()
        except (dcp.CheckpointException, OSError) as error:
            raise UserError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}.") from error
        everyone = gather(own_checksums(path, rank), group)
        if rank == 0:
            files = {
                "shard_sizes": {file.name: file.stat().st_size for file in path.iterdir()},
                "shard_checksums": {name: crc for checksums in everyone for name, crc in checksums.items()},
            }
            _write_file(meta | files, path / META)

    if write:
        write.start(finish)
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
    with replacing(path) as staged, staged.open("wb") as file:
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
