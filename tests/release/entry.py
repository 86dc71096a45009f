"""What the forked processes of test_release.py run."""

import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

from samestep import cli, tasks
from samestep.distributed.topology import RENDEZVOUS


def main(arguments):
    """The command line, as it is once the release's example task has been copied into src/samestep/tasks."""
    tasks.__path__.append(str(Path("example").absolute()))
    cli.main(arguments)


def problem():
    torch.manual_seed(0)
    return torch.randn(300, 5).double(), torch.randint(3, (300,)), torch.nn.Linear(5, 3).double()


def fit_with_the_sampler(arguments):
    """Calls the `fit` of a page's Python, and keeps the weights and this rank's batches."""
    page, folder = map(Path, arguments)
    rank, names, batches = int(os.environ["RANK"]), {}, []
    dist.init_process_group("gloo", os.environ[RENDEZVOUS], rank=rank, world_size=2)
    exec(re.search(r"(?s)```python\n(.*?)```", page.read_text())[1], names)
    inputs, labels, model = problem()

    def pad(indices):
        batches.append(indices)
        return inputs[indices], labels[indices]

    replicated, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.5)
    names["fit"](replicated, optimizer, range(300), [1 + index % 37 for index in range(300)], pad, 2)
    torch.save({"weights": model.state_dict(), "batches": batches}, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
