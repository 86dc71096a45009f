"""What `verify` and `scale` share: short runs of the user's config, in folders of their own."""

from pathlib import Path

from samestep.config.compose import checked, one_job
from samestep.config.overrides import key_of
from samestep.config.schema import Config
from samestep.distributed.topology import Topology, find_topology
from samestep.errors import UserError
from samestep.processes import in_child
from samestep.run.launch.preload import preload
from samestep.run.tasks import build_task

TRIAL = {
    "ckpt_path": None,
    "logger": {"name": "none"},
    "data.micro_batch_size": None,  # Each run sets its own cut.
    "trainer.micro_batches": None,
    "trainer.enable_checkpointing": False,
    "trainer.max_time": None,
    "trainer.limit_val_batches": 0,
    "trainer.limit_test_batches": 0,
}


def trial_config(command: str, arguments: list[str], *defaults: str) -> Config:
    unset = [default for default in defaults if key_of(default) not in map(key_of, arguments)]
    config = checked(command, one_job([*unset, *arguments]), "data.root", "init_from").config
    if config.data.global_batch_size is None:  # The layouts are chosen by it, and the task takes it from its loader.
        preload(config)
        config = config.replace({"data.global_batch_size": in_child(lambda: _batch_size_of_loader(config))})
    say_that_auto_is_not_tried(config)
    return config


def _batch_size_of_loader(config: Config) -> int:
    build_task(config, None, Topology()).read("train")
    return config.data.global_batch_size


def say_that_auto_is_not_tried(config: Config) -> None:
    if config.data.micro_batch_size == "auto":
        print("note     only train and doctor try data.micro_batch_size=auto. Give the number that they print")


def empty_folder(command: str, config: Config, default: str) -> Path:
    if find_topology().launcher or config.trainer.num_nodes not in ("auto", 1):
        raise UserError(
            f"{command} starts its own ranks on one machine. Run it without a launcher or trainer.num_nodes."
        )
    folder = Path(config.run_dir or default)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"run_dir={folder} is not empty. Leave run_dir out, or name a new folder.")
    return folder
