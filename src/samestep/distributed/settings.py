"""The keys that say where ranks run, and how long they wait for each other."""

from typing import Annotated, Literal

from pydantic import Field

from samestep.settings import FREE, Auto, Count, Number, Positive, Settings, Whole, key

Gpus = Annotated[list[Whole], Field(min_length=1), "a list of GPU indices"]


class DeviceSettings(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = key("auto", "auto: CUDA if there is a GPU", FREE)
    devices: Count | Gpus | Literal["auto", -1] = key("auto", "Ranks per node. auto: all GPUs, or the launcher's", FREE)
    num_nodes: Count | Auto = key("auto", "The nodes. auto: those that torchrun or srun started", FREE)
    accumulate_grad_batches: Count = key(1, "The micro-batches for each rank and step", FREE)
    micro_batches: Count | None = key(
        None, "K, a step's micro-batches over all ranks. null: ranks x accumulation, or the resumed run's", FREE
    )
    threads: Count | None = key(None, "A rank's CPU threads. null: its share of the cores, or the resumed run's")


class WatchdogSettings(Settings):
    timeout: Number | None = key(600, "The seconds without progress on any rank that end the job. null: never")
    collective_timeout: Positive = key(1800, "The seconds that a rank waits for the others in one collective")
    replica_check_every_n_steps: Whole | None = key(500, "How often ranks compare weights, besides before each save")
