"""`gather` for use in every step. `gather` itself drains a GPU's queue, and brings each tensor to the host and back."""

import io
import pickle
from typing import Any

import torch

from samestep.collectives import Sum, gather, rank, ranks

HEADER = 2  # in a rank's row, the bytes of its pickle and those of its tensors
ALIGNMENT = 16  # bytes, which suits every dtype


class EarlyGather:
    """The pickles travel behind other work, in a table that has a row for each rank. Tensors stay on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.room = 256  # the bytes for a pickle. All ranks raise it alike.

    def start(self, value: Any) -> None:
        """On every rank at once. Its tensors must not change until `finish`."""
        self.packer = _Packer(self.device)
        self.packer.dump(value)
        pickled = self.packer.file.getvalue()
        table = torch.zeros(ranks(), HEADER + self.room // 8, dtype=torch.int64)
        row = table[rank()].numpy()
        row[:HEADER] = len(pickled), self.packer.size
        if len(pickled) <= self.room:
            row[HEADER:].view("uint8")[: len(pickled)] = memoryview(pickled)
        self.table = Sum(table.to(self.device, non_blocking=True), fetch=True)

    def finish(self) -> list[Any]:
        """Every rank's value, in rank order. The host waits only if the pickles have outgrown their room."""
        table = self.table.on_host()
        longest, largest = table[:, :HEADER].amax(0).tolist()
        if longest > self.room:
            self.room = 8 * (longest // 4)
            pickles = gather(self.packer.file.getvalue())
        else:
            pickles = [row[HEADER:].numpy().tobytes() for row in table]
        tensors = torch.zeros(ranks(), largest, dtype=torch.uint8, device=self.device)
        if largest:
            for offset, data in self.packer.tensors.items():
                tensors[rank(), offset : offset + len(data)].copy_(data)
            tensors = Sum(tensors).tensor()
        return [_Unpacker(pickled, data).load() for pickled, data in zip(pickles, tensors, strict=True)]


class _Packer(pickle.Pickler):
    """Leaves the device's tensors out."""

    def __init__(self, device: torch.device) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.device = device
        self.tensors: dict[int, torch.Tensor] = {}  # as bytes, by their offsets
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.device.type == self.device.type and value.numel()):
            return None
        offset = self.size
        self.tensors[offset] = value.detach().contiguous().view(-1).view(torch.uint8)
        self.size += value.nbytes + -value.nbytes % ALIGNMENT
        return offset, value.nbytes, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: torch.Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self.tensors = tensors

    def persistent_load(self, place: Any) -> torch.Tensor:
        offset, size, dtype, shape = place
        return self.tensors[offset : offset + size].view(dtype).view(shape)
