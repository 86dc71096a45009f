"""The keys that say where ranks run, and how long they wait for each other."""

from typing import Annotated, Literal

from pydantic import Field

from samestep.settings import FREE, Auto, Count, Number, Positive, Settings, Whole, key

Gpus = Annotated[list[Whole], Field(min_length=1), "a list of GPU indices"]


class DeviceSettings(Settings):
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = key(
        "auto", "The kind of device to run on. auto: CUDA if there is a GPU, and otherwise the CPU", FREE
    )
    devices: Count | Gpus | Literal["auto", -1] = key(
        "auto", "The ranks on each node. auto: one for each GPU, or as many as torchrun or srun started", FREE
    )
    num_nodes: Count | Auto = key("auto", "The number of nodes. auto: as many as torchrun or srun started", FREE)
    accumulate_grad_batches: Count = key(
        1, "The micro-batches that each rank runs in one step. More of them need less memory", FREE
    )
    micro_batches: Count | None = key(
        None,
        "K, the micro-batches in one step over all ranks. null: ranks x accumulation. A resumed run keeps its own",
        FREE,
    )
    threads: Count | None = key(
        None, "The CPU threads of each rank. null: its share of the cores. A resumed run keeps its own"
    )


class WatchdogSettings(Settings):
    timeout: Number | None = key(600, "End the job when no rank has made progress for this many seconds. null: never")
    collective_timeout: Positive = key(1800, "The seconds that a rank waits for the others in one collective operation")
    replica_check_every_n_steps: Whole | None = key(
        500, "The steps between two checks that all ranks have the same weights. They also check before each save"
    )
