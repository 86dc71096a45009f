"""Making a command line fit for Hydra, and its complaints fit for people."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from samestep.config.schema import KEYS, keys_of_type
from samestep.data.settings import Separator
from samestep.errors import UserError
from samestep.settings import Location, Name

PATHS = keys_of_type(Location)
AS_TYPED = (*PATHS, *keys_of_type(Name, Separator), "hydra.sweep.dir")  # Hydra's grammar does not apply to these.
OPEN = (  # New keys need no `+`.
    *("trainer.", "model.options.", "model.lora_options.", "cluster.", "sweep.space."),
    *("data.options.", "data.train_transform.", "data.eval_transform.", "data.val_sets."),
)
OWN_PARTS = (  # Neither do these, which are in no config until they are set.
    *("model._target_", "model.weights", "model.options", "data._target_", "data.options", "data.mirror"),
    *("data.train_transform", "data.eval_transform", "optimizer._target_", "optimizer.groups", "scheduler._target_"),
    *("model.trust_remote_code", "model.base_dtype", "model.chat_template", "model.output_names"),
    *("task.problem", "task.threshold", "data.folds", "data.fold", "data.group_column", "data.val_sets"),
)
SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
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
    "trainer.use_distributed_sampler": "trainer.use_distributed_sampler does not apply: samestep has its own sampler.",
    "trainer.plugins": "trainer.plugins are not supported: samestep installs its own, which keep the promises.",
}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_multirun(arguments: list[str]) -> bool:
    return "-m" in arguments or "--multirun" in arguments


def prepare(arguments: list[str]) -> list[str]:
    """Quote what Hydra's grammar would reject or misread, and spare the user a `+` for open keys."""
    # With a class of the user's choice, any key of its section may be an argument.
    chosen = [name for name in ("optimizer.", "scheduler.") if f"{name}_target_" in map(key_of, arguments)]
    prepared = []
    for argument in arguments:
        if "=" in argument and not argument.startswith("-"):
            name, _, value = argument.partition("=")
            name = name.replace("hydra.launcher.", "cluster.").replace("hydra.run.dir", "run_dir")
            if key_of(name) in ADVICE:
                raise UserError(ADVICE[key_of(name)])
            value = _for_hydra(key_of(name), value, _parses(argument), is_multirun(arguments))
            argument = f"{_with_pluses(name, chosen)}={value}"
        prepared.append(argument)
    return prepared


def _with_pluses(name: str, open_sections: list[str]) -> str:
    """With `++`, Hydra sets a key whether or not the config has it."""
    key = key_of(name)
    is_open = key.startswith((*OPEN, *open_sections)) or key in OWN_PARTS
    has_spare_plus = name.startswith("+") and key in KEYS and not KEYS[key].is_section
    if (is_open and not name.startswith("~")) or has_spare_plus:
        return f"++{key}"
    return name


def _for_hydra(key: str, value: str, parses: bool, sweeps: bool) -> str:
    is_quoted = value[:1] in ("'", '"')
    is_list = key == "data.label_column" and re.fullmatch(r"\[.+,.+\]", value)
    if parses and (key not in AS_TYPED or is_quoted or is_list):
        return value
    if sweeps and key != "hydra.sweep.dir" and value != ",":
        return ",".join(map(_quote, value.split(",")))
    return _quote(value)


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
