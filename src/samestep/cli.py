"""The `samestep` command. Help is answered without importing torch."""

import importlib
import io
import sys
from pathlib import Path
from typing import NoReturn

from samestep import redact
from samestep.config import project
from samestep.config.project import cwd_came_with
from samestep.distributed import launchers
from samestep.errors import UserError, did_you_mean
from samestep.libraries import import_lightning
from samestep.processes import StopRequest, importing
from samestep.report.kept_warnings import warn_early
from samestep.version import __version__

WITHOUT_TORCH = ("train", "shard", "report", "compare", "examples")  # `train` first checks its keys.
COMMANDS = {  # Each is the module of that name in samestep.commands, with its help.
    "train": """Train, validate, and test the best checkpoint if there is a test split.

  samestep train                                      ResNet152 on the built-in digits
  samestep train data.root=photos trainer.devices=4   your class folders, on four ranks
  samestep train task=text_classification data.root=reviews
  samestep train task=causal_lm data.root=chats model.lora=true
  samestep train task=lightning model._target_=my.Module data._target_=my.DataModule
  samestep train -m optimizer.lr=1e-3,3e-4            a sweep; or sweep=optuna
  samestep train cluster=slurm trainer.num_nodes=4 trainer.devices=4
  samestep train --cfg job                            print every key

A run_dir that holds a checkpoint is resumed. init_from=PATH starts a new run from weights alone.
A setting that defines the run changes on a resume only if it is named, as in resume.allow=[optimizer.lr].""",
    "preview": """Show what the model will get, without training.

  samestep preview [the settings you would give to train] [split=val] [preview.rows=N] [output=SHEET.png]

Texts and chats are decoded, with their labels or their target tokens, and with what data.max_length cuts off.
Images go on a sheet, augmented as in the run's first steps. Of any other task, it lists what a batch holds.
It is one process on the CPU, which loads no weights and leaves run_dir alone.""",
    "eval": """Score a checkpoint on the validation split, into RUN_DIR/result.json.

  samestep eval ckpt_path=PATH [data.root=DIR] [split=test] [run_dir=DIR] [trainer.devices=N]

ckpt_path is a checkpoint file, or a run directory, which stands for its best checkpoint.
One that names code beyond samestep's, torch's and your own is refused, unless trust_checkpoint=true.
Without ckpt_path, give the settings you would give to train: the pretrained model is scored as it is.""",
    "predict": """Write id, prediction and confidence for each input, in input order.

  samestep predict ckpt_path=PATH input=IMAGES_OR_TABLE output=FILE.csv [trainer.devices=N]

A language model's prediction is its greedy completion, of up to task.max_new_tokens tokens.
task=lightning takes no input: it writes what predict_step returns on predict_dataloader.
Without ckpt_path, name a pretrained model, as in model.name=resnet50.""",
    "export": """Write a model that works without samestep, and check it against the checkpoint.

  samestep export ckpt_path=PATH output=DIR

A text model becomes a Hugging Face folder, with LoRA merged. An image model becomes safetensors and ONNX.
A LightningModule becomes a checkpoint as Lightning's own Trainer writes it.""",
    "shard": """Pack images into WebDataset tar shards with an index, or index shards that exist.

  samestep shard input=FOLDERS output=DIR [shard.size=1GB] [shard.workers=N]
  samestep shard input=SHARDS [output=DIR]     the tar files stay as they are; only the index is written

Then train with data.root=DIR. After an interruption, the same command continues.""",
    "report": """Write report.html for a run or a sweep. Each writes its own when it ends; this works at any time.

  samestep report RUN_OR_SWEEP_DIR""",
    "compare": """Show how runs differ: their settings, scores and curves, as one table and one page.

  samestep compare RUN RUN... [output=compare.html]

A sweep's directory stands for its jobs. Of runs that should be the same, it says whether they are, or gives the
first step at which they part.""",
    "scale": """Time your own config on 1, 2, 4... devices, and plot the speed-up.

  samestep scale [the settings you would give to train] [trainer.devices=MOST] [trainer.max_steps=22]""",
    "verify": """Check on your own config that a run repeats, resumes and agrees across layouts.

  samestep verify [the settings you would give to train] [trainer.max_steps=5]

It compares short runs in pairs, and names the first step at which two of them differ.""",
    "doctor": """Check the machines, network, data and run directory before a long job.

  samestep doctor [the settings you would give to train]

Start it as you would start the job: by itself, under torchrun or under srun.""",
    "examples": """Write the small generated data sets that the manual's examples use.

  samestep examples [output=examples]

There is one for each built-in task: photos, reviews, tagged sentences and chats. It overwrites nothing.""",
}


def run(arguments: list[str], conf: Path | None = None) -> int:
    command, *rest = arguments or ["--help"]
    summaries = "\n".join(f"  {name:<10}{text.splitlines()[0]}" for name, text in COMMANDS.items())
    usage = f"usage: {project.command} COMMAND [key=value ...]\n\n{summaries}\n\nCOMMAND --help says more."
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else usage)
        return 0
    if command not in COMMANDS:
        raise UserError(f"there is no command {command}.{did_you_mean(command, COMMANDS)}\n{usage}")
    if "-h" in rest or "--help" in rest:
        print(COMMANDS[command].replace("\n  samestep ", f"\n  {project.command} "))
        return 0
    stop = StopRequest()
    _use_working_directory(command, rest, conf)
    with importing():
        if command not in WITHOUT_TORCH:
            import_lightning()
        module = importlib.import_module(f"samestep.commands.{command}")
    return module.main(rest, stop)


def _use_working_directory(command: str, arguments: list[str], conf: Path | None) -> None:
    """It may hold your own task and its configs. If it came with a checkpoint, it must not choose what runs.

    It then stays off Python's path, where any library's optional import would find a file of its name.
    """
    typed = {argument.lstrip("+").partition("=")[0] for argument in arguments}
    task_is_stored = command in ("eval", "predict", "export") and not typed & {"task", "task._target_"}
    if not (task_is_stored and cwd_came_with(arguments, "ckpt_path")):
        sys.path.append(str(Path.cwd()))
    folders = [conf] if conf else []
    if not cwd_came_with(arguments, "ckpt_path", "init_from"):
        folders.insert(0, Path("conf"))
    elif Path("conf").is_dir() and Path("conf").resolve() not in (conf, project.CONF):
        warn_early(
            "warning: conf/ came with the checkpoint, and is not used without trust_checkpoint=true. "
            "If this folder is yours, move the checkpoint into a subfolder.",
            sys.stderr,
        )
    project.use_conf(*([] if typed & {"--config-path", "-cp"} else folders))


def main(arguments: list[str] | None = None, command: str = "samestep", conf: Path | None = None) -> NoReturn:
    """Run a command line and exit with its code. `arguments` defaults to those of the running program.

    A project passes the name of its own `command`, and its `conf` folder.
    """
    project.command = command
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path or a label may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    redact.learn_arguments(arguments)
    redact.learn_environment()
    redact.mask(sys.stdout, sys.stderr)
    try:
        sys.exit(run(arguments, conf))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        launchers.announce_restart(sys.stderr)
        launchers.tell_torchrun(f"error: {error}")
        sys.exit(2)
