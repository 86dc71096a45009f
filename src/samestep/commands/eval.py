"""`samestep eval`."""

from samestep.config.saved import restored
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run.launch.start import start


def main(arguments: list[str], stop: StopRequest) -> int:
    config = restored("eval", arguments, "data.root")
    if config.trainer[f"limit_{config.split}_batches"] == 0:
        raise UserError(f"trainer.limit_{config.split}_batches=0 leaves nothing to score. Leave it out.")
    return start("samestep.tools.eval", config, stop)
