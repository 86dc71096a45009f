"""What samestep makes of a machine's drivers, GPUs and errors. Tests that compute on a GPU are in test_gpu.py."""

import copy
import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, forked, train
from lightning import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samestep import atomic, cli
from samestep.commands import doctor
from samestep.commands.verify import WithoutNoise
from samestep.distributed import group, hardware, heartbeats, launchers
from samestep.distributed.for_lightning import Joined, placement
from samestep.distributed.heartbeats import Heartbeat
from samestep.distributed.settings import DeviceSettings
from samestep.distributed.topology import Topology
from samestep.engine.deterministic import POOLS, PoolingBySlices
from samestep.errors import UserError
from samestep.parallel.batch_norm import synchronise
from samestep.run.strategies import Unwrapped

AUTO = DeviceSettings({})


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a program of that name on the path, which lists one GPU."""

    def install(row):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{row}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    return install


@pytest.fixture
def cuda(monkeypatch):
    """Has NVML and CUDA's runtime answer as they do for the pinned build. NVML counts GPUs on any driver."""

    def answer(count, available=True):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
        monkeypatch.setenv(hardware.ASK_NVML, "1")  # as Lightning does
        monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: count)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: count * available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "sm_120"])

    return answer


def test_more_gpus_than_exist(cuda):
    cuda(2)
    assert hardware.pick_device(AUTO, Topology("torchrun", 1, 1, 2, 2)) == torch.device("cuda", 1)
    with pytest.raises(UserError, match=r"needs 4 GPUs, but this machine shows 2\. Use trainer\.devices=2"):
        hardware.pick_device(DeviceSettings({"devices": 4}), Topology("samestep", 0, 0, 4, 4))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("NVIDIA A100-SXM4-40GB, 535.183.01, 8.0", "needs driver 580 or newer.*has 535.183.01.*make setup TORCH=cu126"),
        ("Tesla T4, 470.256.02, 7.5", "Update the driver to 525 or newer"),
        ("NVIDIA B200, 570.86.15, 10.0", "Update the driver to 580 or newer"),
        ("Failed to initialize NVML", "counts 4 GPUs and can use none. Check that nvidia-smi works"),
    ],
)
def test_gpus_under_an_older_driver_are_refused_with_the_build_to_install(cuda, nvidia_smi, row, words):
    cuda(4, available=False)
    nvidia_smi(row)
    with pytest.raises(UserError, match=f"{words}.*trainer.accelerator=cpu"):
        hardware.pick_device(DeviceSettings({"devices": 4}), Topology("samestep", 0, 0, 4, 4))
    assert hardware.pick_device(DeviceSettings({"accelerator": "cpu"}), Topology()).type == "cpu"


def test_a_gpu_that_the_build_has_no_kernels_for_is_refused(cuda, nvidia_smi, monkeypatch):
    cuda(1)
    nvidia_smi("Tesla V100-SXM2-32GB, 580.65.06, 7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100.*TORCH=cu126"):
        hardware.use_device(torch.device("cuda", 0))
    assert hardware.has_kernels(89) and not hardware.has_kernels(100)


def test_the_builds_are_those_that_torch_publishes():
    for build, (cuda, capabilities) in hardware.BUILDS.items():
        published = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{cuda}.{build[-1]}"]["x86_64"]
        assert (capabilities[0], capabilities[-1] // 10) == (min(published), max(published) // 10)


def test_doctor_knows_the_kernels_of_the_build_without_a_usable_gpu(nvidia_smi):
    nvidia_smi("Tesla K80, 999.1, 3.7")
    (finding,) = doctor._build(torch.device("cpu"), wants_gpus=True)
    assert finding.status == "FAILED" and "Tesla K80" in finding.text and "No published build" in finding.fix


def test_doctor_and_train_report_a_build_that_cannot_use_the_gpu(text, nvidia_smi, tmp_path):
    nvidia_smi("NVIDIA A100-SXM4-40GB, 535.183.01, 8.0")
    doctor = forked("doctor", *text, path=tmp_path / "doctor")
    assert doctor.code == 1 and "FAILED  torch build" in doctor.output and "make setup TORCH=cu126" in doctor.output
    assert "forward and backward passes take" in doctor.output
    run = train(tmp_path / "run", *text, "trainer.max_steps=1", "trainer.tf32=true", env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert "this run is on the CPU, as torch" in run.ok().output and "tf32 has no effect on a CPU" in run.output


def test_doctor_takes_an_infiniband_port_without_a_cable(tmp_path):
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    (port / "rate").symlink_to("/sys/class/net/lo/speed")  # Reading it gives EINVAL too.
    (finding,) = doctor._infiniband(True, tmp_path)
    assert (finding.status, finding.text) == ("warning", "mlx5_0/1 DOWN, no rate")


@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (["abcd"] * 4, "abcd"),
        (["c", "a", "d", "b"], "cadb"),  # --gpus-per-task=1
        (["ab", "cd", "ab", "cd"], "acbd"),  # --gpu-bind=closest
        (["ab", "a"], "ba"),
    ],
)
def test_each_rank_takes_a_gpu_of_its_own_however_they_are_bound(cuda, seen, taken, monkeypatch):
    for rank, own in enumerate(seen):
        cuda(len(own))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda index, own=own: SimpleNamespace(uuid=own[index])
        )
        topology = Topology("slurm", rank, rank, len(seen), len(seen))
        assert own[hardware.pick_device(AUTO, topology, lambda _: [*map(list, seen)]).index] == taken[rank]
    with pytest.raises(UserError, match="rank 0 sees no GPU"):
        hardware.pick_device(AUTO, topology, lambda own: [[]] + [own] * rank)


def test_lightning_takes_a_rank_that_sees_only_its_own_gpu(cuda):
    cuda(1)
    topology, device = Topology("slurm", 7, 3, 4, 8), torch.device("cuda", 0)
    trainer = Trainer(**placement(topology, device), strategy=Unwrapped(), plugins=[Joined(topology)], logger=False)
    assert isinstance(trainer.accelerator, CUDAAccelerator) and trainer.strategy.root_device == device
    assert (trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.world_size) == (7, 3, 1, 8)
    Trainer(accelerator="cpu", logger=False)  # Lightning keeps the rank in a global.


def test_ranks_meet_on_the_first_node_of_their_step_and_on_a_port_of_its_own(monkeypatch):
    found = set()
    for step in "01":
        job = {"SLURM_JOB_ID": "41", "SLURM_NODELIST": "n[1-4]", "SLURM_STEP_NODELIST": "n[3-4]", "SLURM_STEP_ID": step}
        monkeypatch.setattr(os, "environ", job)
        group._name_the_first_node()
        found.add((job["MASTER_ADDR"], job["MASTER_PORT"]))
    assert len(found) == 2 and {address for address, _ in found} == {"n3"}


def test_a_large_model_under_torchrun_gets_a_word_on_its_thirty_seconds(monkeypatch):
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in next(launchers.remarks(10**9)) and not list(launchers.remarks(10**6))
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    assert not list(launchers.remarks(10**9))


NCCL = "NCCL error in: NCCLUtils.cpp:93, {}, NCCL version 2.28.9\n{}: A call failed.\nLast error:\n{}"


@pytest.mark.parametrize(
    ("text", "echo", "words"),
    [
        (
            "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported\n"
            "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n",
            False,
            "CUDA error: device-side assert triggered. CUDA reports errors late",
        ),
        (
            NCCL.format("unhandled cuda error", "ncclUnhandledCudaError", "Cuda failure 101 'invalid device ordinal'"),
            False,
            "'invalid device ordinal'. If SLURM hides the other tasks' GPUs, add --gpu-bind=none",
        ),
        (
            NCCL.format("internal error", "ncclInternalError", "no socket interface found"),
            False,
            "interface found. NCCL_",
        ),
        (NCCL.format("remote process exited", "ncclRemoteError", "socketProgress: peer is gone"), True, "peer is gone"),
        (NCCL.format("system error", "ncclSystemError", "Connect failed : Connection refused"), True, "refused"),
        ("CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA`", False, "rank 1 on n ran out of memory"),
    ],
)
def test_the_last_line_has_the_cause_of_a_gpu_error(text, echo, words):
    error = RuntimeError(text)
    assert heartbeats.lost_contact(error) == echo
    assert words in heartbeats.raised(Heartbeat(1, "n"), error, 2).splitlines()[-1]


def test_two_nodes_with_one_process_id_stage_different_files(tmp_path):
    with atomic.replacing(tmp_path / "file") as first, atomic.replacing(tmp_path / "file") as second:
        first.write_text("first")
        second.write_text("second")
    assert (tmp_path / "file").read_text() == "first"


@given(st.sampled_from(list(POOLS)), st.data())
def test_pooling_by_slices_is_adaptive_pooling(kind, data):
    sizes = st.lists(st.integers(1, 6), min_size=POOLS[kind][0], max_size=POOLS[kind][0])
    theirs, shape = kind(tuple(data.draw(sizes))), data.draw(sizes)
    maps = torch.rand(2, 3, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, pooling = copy.deepcopy(theirs), PoolingBySlices()
    pooling.find_layers(ours)
    pooling.put_in()
    results = [layer(maps) for layer in (ours, theirs)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), maps) for result in results))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, _, arguments, options=None):
        result = operation(*arguments, **options or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


def _score_a_thousand_classes(arguments):
    assert not cli.run(arguments) and torch.are_deterministic_algorithms_enabled()
    with LargestTensor() as largest:
        matrix = torchmetrics.functional.confusion_matrix(*[torch.arange(16)] * 2, "multiclass", num_classes=1000)
    assert matrix.trace() == 16 and largest.size == 1000 * 1000


def test_torchmetrics_counts_in_little_memory_with_deterministic_kernels(text, tmp_path):
    job = [*text, "trainer.max_steps=1", "trainer.deterministic=true"]
    forked("train", *job, path=tmp_path, main=_score_a_thousand_classes).ok()


def test_sync_batchnorm_refuses_a_layer_whose_forward_it_would_drop():
    class WithReLU(nn.BatchNorm2d):
        def forward(self, maps):
            return super().forward(maps).relu()

    with pytest.raises(UserError, match="forward method of 1, a WithReLU"):
        synchronise(nn.Sequential(nn.BatchNorm2d(2), WithReLU(2)))


def test_sync_batchnorm_converts_a_shared_layer_in_all_its_places():
    shared = nn.BatchNorm1d(2)
    model = synchronise(nn.Sequential(shared, nn.Sequential(shared)))
    assert model[0] is model[1][0] and isinstance(model[0], nn.SyncBatchNorm)


def test_a_lost_store_is_the_echo_of_its_host():
    assert heartbeats.lost_contact(torch.distributed.DistNetworkError("Failed to recv, got 0 bytes."))


def test_verify_leaves_recurrent_layers_in_the_mode_that_cudnn_can_train():
    model = nn.Sequential(nn.Dropout(), nn.LSTM(2, 2, 2, dropout=0.5))
    WithoutNoise().on_train_start(None, model)
    assert (model[0].training, model[1].training, model[1].dropout) == (False, True, 0)


@pytest.mark.slow
def test_what_forked_ranks_import_does_not_start_cuda():
    """A process that is forked after that cannot use a GPU, so `make test-gpu` would fail at once."""
    forbid = "import torch; del torch._C._cuda_getDeviceCount, torch._C._cuda_init; torch.cuda._is_compiled = lambda: 1"
    code = f"{forbid}; torch.cuda._device_count_nvml = lambda: 1; import preloaded, gpu_peers"
    env = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT / "benchmarks", env=env, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr


@pytest.mark.slow
def test_make_setup_takes_the_build_of_torch_that_it_is_told(tmp_path):
    for build in ("cu126", "cu130"):
        for name, version in [("torch", f"2.0+{build}"), ("torchvision", f"1.0+{build}"), ("nvidia_nccl_cu12", "1")]:
            (folder := tmp_path / "index" / build / name).mkdir(parents=True)
            wheel, about = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
            with zipfile.ZipFile(folder / wheel, "w") as archive:
                archive.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
                archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                archive.writestr(f"{about}/RECORD", "")
            (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "constraints.txt").write_text("torch==2.0\n")
    (tmp_path / "pyproject.toml").touch()
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "TORCH_INDEX": (tmp_path / "index").as_uri()}

    def run(*words):
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout

    planned = run("make", "--dry-run", "setup", "TORCH=cu126")
    assert planned.index("/cu126 torch") < planned.index("--editable")
    run("make", ".venv/.torch-cu126", f"PYTHON={sys.executable}")
    run(".venv/bin/pip", "install", "--no-index", "--find-links=index/cu126/nvidia_nccl_cu12", "nvidia_nccl_cu12")
    run("make", ".venv/.torch-cu130", "PYTHON=true")
    assert run(".venv/bin/pip", "freeze").split() == ["torch==2.0+cu130", "torchvision==1.0+cu130"]
    assert [path.name for path in tmp_path.glob(".venv/.torch-*")] == [".torch-cu130"]
