"""What each command does before its ranks start. Each returns an exit code."""

from pathlib import Path

from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run.checks import check
from samestep.run.compose import compose
from samestep.run.directory import RunDirectory
from samestep.run.launch import start
from samestep.run.overrides import key_of
from samestep.settings import Settings


def train(arguments: list[str], stop: StopRequest) -> int:
    return start("train", check(compose(arguments), ("data.root", "ckpt_path", "init_from")), stop)


def eval(arguments: list[str], stop: StopRequest) -> int:
    return start("eval", _trained(arguments, "data.root"), stop)


def predict(arguments: list[str], stop: StopRequest) -> int:
    config = _trained(arguments, "input")
    if not (config.input and config.output):
        raise UserError("predict needs input=<images or a table> and output=<file.csv>.")
    if Path(config.output).is_dir() or Path(config.output).resolve() == Path(config.input).resolve():
        raise UserError(f"output={config.output} is a folder, or the input itself. Name a new CSV file.")
    return start("predict", config, stop)


def verify(arguments: list[str], stop: StopRequest) -> int:
    from samestep.run import verify

    defaults = {"trainer.precision": "64-true", "trainer.max_steps": 5}
    unset = [f"{key}={value}" for key, value in defaults.items() if key not in map(key_of, arguments)]
    return verify.verify(check(compose([*unset, *arguments]), ("data.root", "init_from")), stop)


def _trained(arguments: list[str], source: str) -> Settings:
    from samestep.run.restore import restored_config

    config = check(restored_config(arguments), (source,))
    if config.run_dir and RunDirectory(config.run_dir).checkpoints.exists():
        raise UserError(f"run_dir={config.run_dir} holds a training run, whose result would be lost. Choose another.")
    return config
