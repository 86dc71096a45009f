"""What `verify` and `scale` share: short runs of the user's config, in folders of their own."""

from pathlib import Path

from samestep.errors import UserError
from samestep.run.place import find_place
from samestep.settings import Settings

BRIEF = {
    "ckpt_path": None,
    "logger": {"name": "none"},
    "data.micro_batch_size": None,  # Each run sets its own accumulation.
    "trainer.enable_checkpointing": False,
    "trainer.max_time": None,
    "trainer.limit_val_batches": 0,
    "trainer.limit_test_batches": 0,
}


def empty_folder(command: str, config: Settings, default: str) -> Path:
    if find_place().launcher or config.trainer.num_nodes not in ("auto", 1):
        raise UserError(
            f"{command} starts its own ranks on one machine. Run it without a launcher or trainer.num_nodes."
        )
    folder = Path(config.run_dir or default)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"run_dir={folder} is not empty. Leave run_dir out, or name a new folder.")
    return folder
