"""The private parts of torch and torchmetrics still do what we use them for. Run this before raising their bounds."""

import copy
import inspect
import os
import pickle
import re
import sys
from functools import partial

import launching
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from launching import ROOT
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer import call
from torch import nn
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum

from samestep import torch_private, torchmetrics_private
from samestep.engine import dispatch

SOURCE = ROOT / "src/samestep"


def test_each_has_a_test_here_and_a_use():
    tests = inspect.getsource(sys.modules[__name__])
    uses = "".join(path.read_text() for path in SOURCE.rglob("*.py") if not path.stem.endswith("_private"))
    for module in (torch_private, torchmetrics_private):
        for name in re.findall(r"(?m)^(?:def )?([A-Z]?[a-z]\w+)(?: =|\()", inspect.getsource(module)):
            assert f"_private.{name}" in tests and name in uses, name


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(metrics)?(\.\w+)*(\.| import )_[a-zA-Z]")
    allowed = {"torch_private.py", "torchmetrics_private.py", "preload.py", "preloaded.py"}  # The last only import.
    assert not [path for path in SOURCE.rglob("*.py") if path.name not in allowed and private.search(path.read_text())]


def test_parameters_come_in_torchs_order_and_once():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 2), shared), nn.LayerNorm(2), shared, nn.Linear(2, 2))
    model[3].weight, model.scale, model.nothing = shared.weight, nn.Parameter(torch.ones(1)), None
    assert list(map(id, torch_private.parameters_of(model))) == list(map(id, model.parameters()))


def test_the_module_of_sync_batch_norms_collectives():
    assert "all_gather" in inspect.getsource(sys.modules[torch_private.SYNC_BATCH_NORM].SyncBatchNorm)


def test_the_norms_of_many_tensors():
    assert torch_private.foreach_norm([torch.tensor([3.0, 4.0]), torch.ones(4)]) == (5, 2)


def test_lightning_calls_the_hooks_of_a_step_through_the_functions_that_we_replace():
    for name in dispatch.REPLACED:
        assert list(inspect.signature(getattr(call, name)).parameters)[:3] == ["trainer", "hook_name", "args"]
    assert list(inspect.signature(_TrainingEpochLoop._build_kwargs).parameters)[1:] == ["kwargs", "batch", "batch_idx"]


def test_the_bases_of_the_norms():
    assert all(issubclass(kind, torch_private.BatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm2d, torch_private.NormWithStatistics)
    assert not issubclass(nn.InstanceNorm2d, torch_private.BatchNorm)


def test_a_dispatch_mode_sees_operations():
    seen = []

    class Mode(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(str(operation))
            return operation(*args, **(kwargs or {}))

    with Mode():
        torch.ones(1).neg()
    assert seen == ["aten.ones.default", "aten.neg.default"]


@pytest.mark.parametrize(
    ("operation", "arguments", "expected"),
    [
        (torch_private.foreach_add_, [[torch.tensor(6.0)]], 8),
        (torch_private.foreach_copy_, [[torch.tensor(6.0)]], 6),
        (torch_private.foreach_lerp_, [[torch.tensor(6.0)], 0.25], 3),
        (torch_private.foreach_mul_, [5], 10),
        (torch_private.foreach_neg_, [], -2),
        (torch_private.foreach_zero_, [], 0),
    ],
)
def test_operations_on_lists_work_in_place(operation, arguments, expected):
    tensor = torch.tensor(2.0)
    operation([tensor], *arguments)
    assert tensor == expected


def test_what_a_tensor_tells():
    tensor = torch.ones(2)
    before = torch_private.version(tensor)
    tensor[:1].add_(1)
    assert torch_private.version(tensor) > before
    assert torch_private.is_view(tensor[:]) and not torch_private.is_view(tensor)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [2], check_invariants=True)
    assert [part.tolist() for part in torch_private.sparse_entries(sparse)] == [[[1, 1]], [2, 3]]


def test_what_a_module_tells():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("passing", torch.ones(1), persistent=False)
    assert torch_private.is_saved(layer, "kept") and not torch_private.is_saved(layer, "passing")
    parameters, buffers = torch_private.tensor_tables(layer)
    buffers["kept"] = torch.zeros(1)
    assert parameters["weight"] is layer.weight and layer.kept == 0
    after, before = layer.register_forward_hook(print), layer.register_forward_pre_hook(repr)
    assert torch_private.forward_hooks(layer) == {after.id: print}
    assert torch_private.forward_pre_hooks(layer) == {before.id: repr}


def test_a_compiled_call_is_told_by_its_frame():
    def is_compiled():
        return any(torch_private.is_compiled_call(each.frame) for each in inspect.stack(0))

    found = []
    look = torch.compiler.disable(lambda: found.append(is_compiled()))
    look()
    torch.compile(lambda: look(), backend="eager")()
    assert found == [False, True]


def test_a_callback_runs_at_the_end_of_the_backward_pass():
    weight, found = torch.ones(1, requires_grad=True), []
    loss = (weight * 3).sum()
    loss.register_hook(lambda _: torch_private.after_this_backward_pass(lambda: found.append(weight.grad.item())))
    loss.backward()
    assert found == [3]


def test_a_profiler_is_noticed():
    with torch.autograd.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def _on_a_rank(path):
    dist.init_process_group("gloo", f"file://{path}/store", rank=int(os.environ["RANK"]), world_size=2)
    rank, layer = dist.get_rank(), nn.Linear(1, 1)
    for weight in layer.parameters():
        nn.init.constant_(weight, rank)
    torch_private.copy_first_rank(layer, except_for=["bias"], buffers=False)
    assert (layer.weight.item(), layer.bias.item()) == (0, rank)

    wrapper = nn.parallel.DistributedDataParallel(layer)
    torch_private.remove_hooks_of(wrapper)
    entered = torch_private.collectives_entered(dist.group.WORLD)
    wrapper(torch.full((1,), float(rank))).backward()
    assert layer.weight.grad == rank
    dist.barrier()
    assert torch_private.collectives_entered(dist.group.WORLD) == entered + 1
    dist.destroy_process_group()


def test_what_needs_ranks(tmp_path):
    launching._fork(partial(_on_a_rank, tmp_path), tmp_path, 2, {"GLOO_SOCKET_IFNAME": "lo"}).ok()


def test_what_cuda_tells_without_a_gpu():
    assert torch_private.is_fork_of_started_cuda() is False
    if not torch.version.cuda:
        pytest.skip("this build of torch has no CUDA")
    assert "sm_" in torch_private.cuda_architectures()
    assert "version" in pickle.loads(torch_private.nccl_flight_record())


def test_what_a_metric_tells():
    mean, values = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
    assert mean(torch.tensor([1.0, 3.0])) == torchmetrics_private.latest_value(mean) == 2
    assert torchmetrics_private.defaults(mean)["weight"] == 0
    assert torchmetrics_private.reductions(mean)["weight"] is dim_zero_sum
    assert torchmetrics_private.reductions(values) == {"value": dim_zero_cat}
    torchmetrics_private.set_update_count(mean, 7)
    assert copy.deepcopy(mean).update_count == 7


def test_an_aggregator_keeps_its_inputs_in_float64():
    values = torchmetrics.CatMetric()
    torchmetrics_private.set_input_dtype(values, torch.float64)
    values.update(0.1)
    assert values.compute().item() == 0.1


def test_compute_calls_our_merge():
    total = torchmetrics.SumMetric(sync_on_compute=False, distributed_available_fn=lambda: True)
    torchmetrics_private.replace_merge(total, lambda *_, **__: setattr(total, "sum_value", total.sum_value + 10))
    total.update(1.0)
    assert total.compute() == 11


def test_metrics_count_with_our_function():
    original, calls = torchmetrics.utilities.data._bincount, []
    torchmetrics_private.replace_bincount(partial(_counted, calls))
    try:
        torchmetrics.ConfusionMatrix("multiclass", num_classes=3).update(torch.tensor([1]), torch.tensor([2]))
    finally:
        torchmetrics_private.replace_bincount(original)
    assert calls == [9]


def _counted(calls, values, minlength):
    calls.append(minlength)
    return torch.bincount(values, minlength=minlength)
