"""`samestep export`."""

from samestep.config.saved import restored
from samestep.processes import StopRequest
from samestep.tools.export import export


def main(arguments: list[str], stop: StopRequest) -> int:
    export(restored("export", arguments, "ckpt_path"))
    return 0
