"""The stand-in's NCCL. gloo moves the bytes, and torch refuses CPU tensors because it is registered for no CPU."""

import os
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from stand_in import NAME, runtime

BACKEND = "standin_ccl"
KIND = torch._C._autograd.DeviceType.PrivateUse1.value


def _on_host(value):
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    if not torch.is_tensor(value):
        return value
    assert value.device == torch.device(NAME, runtime.current_device()), f"a collective got a tensor on {value.device}"
    if not torch.ops.aten.is_non_overlapping_and_dense(value):
        raise ValueError("Tensors must be contiguous")
    return torch.ops.stand_in.host_view(value.detach())


class Work(dist.Work):
    """As NCCL's, it lies on its group's own stream, behind the current one. To wait for it holds up only a stream."""

    def __init__(self, stream, output=None):
        super().__init__()
        stream.wait_stream(runtime.current_stream())
        self.end, self.output = stream.record_event(), output

    def wait(self, timeout=None):
        runtime.current_stream().wait_event(self.end)
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self.output)
        return future


def _through_gloo(name):
    def collective(self, *arguments):
        self.entered += 1
        getattr(self.gloo, name)(*map(_on_host, arguments)).wait()
        return Work(self.stream, arguments[0])

    return collective


def _point_to_point(name):
    """As under NCCL, tags count for nothing, and two ranks that both send first hang unless they do so in a batch."""

    def transfer(self, tensors, peer, tag):
        started = getattr(self.gloo, name)(_on_host(tensors), peer, 0)
        if self.batch is None:
            started.wait()
        else:
            self.batch.append(started)
        return Work(self.stream)

    return transfer


class Collectives(Backend):
    supports_coalescing = True
    supports_splitting = True  # With it, torch connects as the group is made, as it does for NCCL.

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.store, self.entered = dist.ProcessGroupGloo(store, rank, size, timeout), store, 0
        self.stream = torch.Stream(stream_id=-1 - len(_alive), device_index=runtime.current_device(), device_type=KIND)
        self.batch = None  # the transfers of a `batch_isend_irecv` that is being made
        _alive.append(self)

    def eager_connect_single_device(self, device):
        fault = os.environ.get("STAND_IN_CONNECT")
        if fault == "hang" or (fault and self.rank() < self.size() - 1):
            time.sleep(3600)
        if fault:
            raise dist.DistBackendError(fault)
        if self.store.add(f"gpu {runtime.get_device_properties(device).uuid}", 1) > 1:
            raise dist.DistBackendError(f"Duplicate GPU detected: rank {self.rank()} shares {device}")

    @property
    def options(self):
        return Backend.Options(BACKEND)

    def split(self, store, ranks, options):
        return Collectives(store, ranks.index(self.rank()), len(ranks), options._timeout)

    def getBackendName(self):
        return BACKEND

    def _get_sequence_number_for_group(self):
        return self.entered

    def _set_sequence_number_for_group(self):
        pass

    allreduce = _through_gloo("allreduce")
    allgather = _through_gloo("allgather")
    _all_gather_flat = _through_gloo("_allgather_base")
    all_to_all_single = _through_gloo("alltoall_base")
    broadcast = _through_gloo("broadcast")
    gather = _through_gloo("gather")
    scatter = _through_gloo("scatter")
    reduce_scatter_single = _through_gloo("_reduce_scatter_base")
    send = _point_to_point("send")
    recv = _point_to_point("recv")

    def start_coalescing(self):
        self.batch = []

    def end_coalescing(self):
        batch, self.batch = self.batch, None
        for started in batch:
            started.wait()
        return Work(self.stream)

    def all_gather_single(self, whole, part, options):
        if whole.dtype != part.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        return self._all_gather_flat(whole.view(-1), part.view(-1), options)

    def all_gather_single_coalesced(self, wholes, parts, options):
        return [self.all_gather_single(*pair, options) for pair in zip(wholes, parts, strict=True)][-1]

    def barrier(self, options):
        work = self.allreduce([torch.zeros(1, device=NAME)], dist.AllreduceOptions())
        self.stream.synchronize()
        return work


_alive = []  # torch keeps only the C++ half of each


def register():
    dist.Backend.register_backend(BACKEND, Collectives, devices=[NAME])
    dist.Backend.backend_capability["gloo"].append(NAME)  # as with CUDA, for a gloo group beside the job's own
