"""Ranks and the jobs of a sweep are forks of a process that has imported the libraries, and has touched no device."""

import os
import sys
from collections import defaultdict

import pytest
import torch
from launching import command, forked

from samestep import cli
from samestep.errors import UserError
from samestep.processes import Child, in_child

WATCHED = """
import os, sys

def note(what):
    with open(os.environ["NOTES"], "a") as file:
        print(os.getpid(), what, file=file)

class Watcher:
    def find_spec(self, name, *_):
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":  # and not a look whether it is there
            note(name)

sys.meta_path.insert(0, Watcher())
note("command")
import torch

torch.cuda._device_count_nvml = lambda: 0
for name in ("_cuda_init", "_cuda_getDeviceCount"):
    setattr(torch._C, name, lambda: note("CUDA") or 0)
import samestep

samestep.main()
"""
OWN = """
import atexit, os
import torch, torchmetrics
from lightning.pytorch.utilities import rank_zero_only
from samestep.tasks.text_classification import TextClassification

torch._C._cuda_getDeviceCount()
unclosed = open(f"rank{os.environ['RANK']}", "a")
print("imported", rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank, file=unclosed)
atexit.register(print, "left", file=unclosed)

class Own(TextClassification):
    pass
"""
ONCE = {"torch", "lightning", "torch._dynamo", "samestep.run.train", "transformers.models.bert.modeling_bert"}


def watched(folder, *arguments):
    """What each process has imported, and whether it has started CUDA. The command's own comes first."""
    program = (sys.executable, "-c", WATCHED, "train")
    command(*arguments, path=folder / "run", program=program, cwd=folder, env={"NOTES": str(folder / "notes")}).ok()
    notes = defaultdict(set)
    for line in (folder / "notes").read_text().splitlines():
        pid, what = line.split()
        notes[pid].add(what)
    (folder / "notes").unlink()
    return list(notes.values())


@pytest.mark.slow
def test_libraries_are_imported_once_and_a_users_module_by_each_rank(text, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    parent, *others = watched(tmp_path, *text, "task._target_=own.Own", "trainer.max_steps=2", "trainer.devices=2")
    assert parent >= ONCE and not parent & {"CUDA", "own"}
    assert not ONCE & set().union(*others)
    for rank in range(2):
        assert (tmp_path / f"rank{rank}").read_text() == f"imported {rank} {rank}\nleft\n"


@pytest.mark.slow
def test_a_sweep_imports_once_even_after_it_has_checked_a_finished_job(text, tmp_path):
    for seeds in ("0,1", "0,1,2"):
        parent, *others = watched(tmp_path, "-m", *text, "trainer.max_steps=2", f"seed={seeds}")
        assert parent >= ONCE and "CUDA" not in parent
        assert not ONCE & set().union(*others)


@pytest.mark.slow
def test_an_image_job_imports_no_library_that_it_does_not_use(image, tmp_path):
    job = [option for option in image if not option.startswith("model.")]
    imported = set().union(*watched(tmp_path, *job, "model.name=resnet18", "model.pretrained=false", "debug=quick"))
    assert "torchvision" in imported
    assert not imported & {"transformers.utils", "tokenizers", "scipy.stats", "sklearn", "pandas", "timm", "s3fs"}


@pytest.mark.slow
def test_what_torchmetrics_did_not_import_works_when_it_is_used(bert):
    code = f"""
from samestep.libraries import import_lightning
import_lightning()
from torchmetrics.functional.text import bert_score
import scipy.signal, transformers
assert bert_score(["w1 w2"], ["w1 w2"], "{bert}", max_length=8)["f1"] > 0.99
assert scipy.signal.convolve([1], [2]) == 2 and isinstance(transformers.AutoModel, type)
"""
    command(program=(sys.executable, "-c", code)).ok()


def _with_cuda_started(arguments):
    torch._C._cuda_getDeviceCount()
    torch.accelerator.device_count = lambda: 2
    cli.main(arguments)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA to start")
def test_a_script_that_has_started_cuda_is_refused_its_ranks(text, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    run = forked("train", *text, "trainer.devices=2", path=tmp_path, env=env, main=_with_cuda_started)
    assert run.code == 2 and "has started CUDA before samestep.main()" in run.last_line


def _after_threads():
    torch.set_num_threads(2)
    total = torch.ones(2**20).exp().sum().item()
    return in_child(lambda: torch.ones(2**20).exp().sum().item()) == total


def test_a_fork_computes_on_threads_after_its_parent_has():
    assert in_child(_after_threads)


def test_a_fork_hands_back_its_refusal_and_its_exit_code():
    def refuse():
        raise UserError("planted")

    with pytest.raises(UserError, match="planted"):
        in_child(refuse)
    with pytest.raises(SystemExit, match="code 3"):
        in_child(lambda: os._exit(3))
    assert Child(lambda: 75).wait() == 75
