"""What each command does before its ranks start. Each returns an exit code."""

from pathlib import Path

from samestep.errors import UserError
from samestep.outputs.report import write_report
from samestep.processes import StopRequest
from samestep.run.checks import check
from samestep.run.compose import Composed, compose, expand
from samestep.run.directory import RunDirectory
from samestep.run.launch import start
from samestep.run.overrides import is_multirun, key_of
from samestep.run.place import find_place
from samestep.run.sweep import run_sweep
from samestep.settings import Settings


def train(arguments: list[str], stop: StopRequest) -> int:
    def checked(arguments: list[str]) -> list[Composed]:
        inputs = ("data.root", "ckpt_path", "init_from")
        return [job._replace(config=check(job.config, inputs)) for job in expand(arguments)]

    jobs = checked(arguments)
    config = jobs[0].config
    if not (is_multirun(arguments) or len(jobs) > 1 or config.sweep or config.cluster):
        return start("train", config, stop)
    if launcher := find_place().launcher:
        raise UserError(f"a sweep or cluster= starts its own ranks. Run it as one plain process, without {launcher}.")
    return run_sweep(jobs, lambda more: checked([*arguments, *more, f"hydra.sweep.dir={jobs[0].sweep_dir}"])[0], stop)


def eval(arguments: list[str], stop: StopRequest) -> int:
    return start("eval", _trained(arguments, "data.root"), stop)


def predict(arguments: list[str], stop: StopRequest) -> int:
    config = _trained(arguments, "input")
    if not (config.input and config.output):
        raise UserError("predict needs input=<images or a table> and output=<file.csv>.")
    if Path(config.output).is_dir() or Path(config.output).resolve() == Path(config.input).resolve():
        raise UserError(f"output={config.output} is a folder, or the input itself. Name a new CSV file.")
    return start("predict", config, stop)


def export(arguments: list[str], stop: StopRequest) -> int:
    from samestep.run import export

    config = _trained(arguments, "ckpt_path")
    if not config.output:
        raise UserError("export needs output=<a new folder>.")
    return export.export(config)


def shard(arguments: list[str], stop: StopRequest) -> int:
    from samestep.run import shard

    config = check(compose(arguments), ("input",))
    if not config.input:
        raise UserError("shard needs input=<class folders, or tar shards> and output=<a folder>.")
    return shard.shard(config, stop)


def verify(arguments: list[str], stop: StopRequest) -> int:
    from samestep.run import verify

    return verify.verify(_brief(arguments, "trainer.precision=64-true", "trainer.max_steps=5"), stop)


def scale(arguments: list[str], stop: StopRequest) -> int:
    from samestep.run import scale

    return scale.scale(_brief(arguments, "trainer.max_steps=22"), stop)


def report(arguments: list[str], stop: StopRequest) -> int:
    if len(arguments) != 1:
        raise UserError("report takes one directory, of a run or of a sweep.")
    print(write_report(Path(arguments[0].removeprefix("run_dir=")).expanduser()))
    return 0


def doctor(arguments: list[str], stop: StopRequest) -> int:
    config = check(compose(arguments), must_exist=())  # Missing data is a finding, rank by rank.
    if config.run_dir:  # The job that it is meant for may be running there.
        config = config.replace({"run_dir": str(Path(config.run_dir, "doctor"))})
    return start("doctor", config, stop)


def _brief(arguments: list[str], *defaults: str) -> Settings:
    unset = [default for default in defaults if key_of(default) not in map(key_of, arguments)]
    return check(compose([*unset, *arguments]), ("data.root", "init_from"))


def _trained(arguments: list[str], source: str) -> Settings:
    from samestep.run.restore import restored_config

    config = check(restored_config(arguments), (source,))
    if config.run_dir and RunDirectory(config.run_dir).holds_training():
        raise UserError(f"run_dir={config.run_dir} holds a training run, whose result would be lost. Choose another.")
    return config
