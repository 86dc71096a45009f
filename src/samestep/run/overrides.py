"""Making a command line fit for Hydra, and its complaints fit for people."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from samestep.errors import UserError

PATHS = ("data.root", "data.cache_dir", "run_dir", "ckpt_path", "init_from", "input", "output", "hydra.sweep.dir")
NAMES = (
    "model.name",
    "data.text_column",
    "data.text_pair_column",
    "data.image_column",
    "data.label_column",
    *("data.messages_column", "data.prompt_column", "data.completion_column"),
    "data.separator",
)
OPEN = (
    "trainer.",
    "model.options.",
    "model.lora_options.",
    "cluster.",
    "sweep.space.",
)  # take keys that conf/ does not list
ADVICE = {
    "hydra/launcher": "Hydra's launchers would run a job as one process. For SLURM, use cluster=slurm.",
    "hydra/sweeper": "Hydra's sweepers are not supported. For a search, use sweep=optuna.",
    "data.batch_size": "data.batch_size would change meaning with the number of ranks, so there is none. Set "
    "data.global_batch_size, the samples per optimizer step over all ranks. To fit memory, set "
    "data.micro_batch_size or trainer.accumulate_grad_batches.",
    "trainer.strategy": "trainer.strategy is chosen with the group strategy=.",
    "trainer.logger": "trainer.logger is chosen with the group logger=, such as logger=csv or logger=none.",
    "trainer.callbacks": "trainer.callbacks are chosen with the group callbacks=.",
    "trainer.default_root_dir": "trainer.default_root_dir is called run_dir.",
    "trainer.fast_dev_run": "trainer.fast_dev_run is not supported. Use debug=quick.",
    "trainer.overfit_batches": "trainer.overfit_batches is not supported. Point data.root at a few samples.",
    "trainer.use_distributed_sampler": "trainer.use_distributed_sampler does not apply: the plan shares out the data.",
    "trainer.plugins": "trainer.plugins are set in run/trainer.py.",
}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_multirun(arguments: list[str]) -> bool:
    return "-m" in arguments or "--multirun" in arguments


def prepare(arguments: list[str]) -> list[str]:
    """Quote what Hydra's grammar would reject or misread, and spare the user a `+` for open keys."""
    prepared = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and not name.startswith("-"):
            name = name.replace("hydra.launcher.", "cluster.").replace("hydra.run.dir", "run_dir")
            if advice := ADVICE.get(key_of(name)):
                raise UserError(advice)
            if key_of(name) in PATHS + NAMES or not _parses(argument):
                choices = value.split(",") if is_multirun(arguments) and key_of(name) != "hydra.sweep.dir" else [value]
                value = value if value[:1] in ("'", '"') and _parses(argument) else ",".join(map(_quote, choices))
            argument = f"{'++' + name.lstrip('+') if name.lstrip('+').startswith(OPEN) else name}={value}"
        prepared.append(argument)
    return prepared


def _quote(value: str) -> str:
    if value == "null":
        return value
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), value) + "'"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
