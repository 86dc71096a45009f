"""`samestep predict`."""

from samestep.config.saved import restored
from samestep.processes import StopRequest
from samestep.run.launch.start import start
from samestep.tools import predict


def main(arguments: list[str], stop: StopRequest) -> int:
    config = restored("predict", arguments, "input")
    predict.check_request(config)
    return start(predict.__name__, config, stop)
