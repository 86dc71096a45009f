"""`samestep preview`."""

import logging
import os
import signal
import sys

from samestep.config.compose import checked, expand
from samestep.config.overrides import is_multirun, key_of
from samestep.config.schema import Config
from samestep.distributed.topology import find_topology
from samestep.errors import UserError
from samestep.processes import INTERRUPTED, STOP_SIGNALS, StopRequest
from samestep.run.trainer import trainer_options
from samestep.tools.preview.lines import check_sheet, preview_lines


def main(arguments: list[str], stop: StopRequest) -> int:
    for number in STOP_SIGNALS:  # There is nothing to save, so Ctrl-C may end it at once.
        signal.signal(number, signal.SIG_DFL)
    if stop.signal:
        return INTERRUPTED
    config = _config(arguments)
    if find_topology().rank:  # It was started by the launcher of a training job.
        return 0
    log = logging.getLogger("samestep")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("transformers").addHandler(logging.NullHandler())  # In training, its notes go to a log file.
    try:
        for line in preview_lines(config):
            print(line, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _config(arguments: list[str]) -> Config:
    jobs = [] if is_multirun(arguments) else expand(arguments)
    if len(jobs) != 1:
        raise UserError("preview shows the data of one job. Leave out --multirun, and give each key one value.")
    if jobs[0].config.ckpt_path:
        raise UserError("preview reads no checkpoint. Leave ckpt_path out, and give the settings of that run.")
    if jobs[0].config.input:
        raise UserError("preview shows the splits of a training run, and takes no input. Set data.root instead.")
    config = checked("preview", jobs[0], "data.root").config
    trainer_options(config.trainer)  # It refuses a wrong name.
    if config.output:
        check_sheet(config)
    if config.split == "val" and "split" not in map(key_of, arguments):  # That default is for eval.
        return config.replace({"split": "train"})
    return config
