"""The one rule for running again in a run's directory: what may differ from before. Each key declares its own part."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from samestep import redact
from samestep.config.schema import KEYS, Config, rule_of
from samestep.data.splits.sets import is_further, loader_of, stage_of
from samestep.engine.settings import fixes_order
from samestep.errors import UserError, did_you_mean
from samestep.formats import Inputs
from samestep.run.directory import Earlier
from samestep.settings import Rule, is_within

# What a run is made from beside its settings: the words for each, its rule, and the key that stands for it.
INPUTS = {
    "train": ("the training data", Rule.REFUSED, "data.root"),
    "train_content": ("the content of the training data", Rule.REFUSED, "data.root"),
    "train_samples": ("the content of the training data", Rule.REFUSED, "data.root"),
    "groups": ("the grouping by data.group_column", Rule.REFUSED, "data.root"),
    "val": ("the validation data", Rule.RECORDED, "val"),
    "val_samples": ("the validation data", Rule.RECORDED, "val"),
    "test": ("the test data", Rule.RECORDED, "test"),
    "test_samples": ("the test data", Rule.RECORDED, "test"),
    # A resume reads none of these again, so they only tell that the result is not that of a new run.
    "init_from": ("the checkpoint of init_from, which only step 0 reads,", Rule.RECORDED, "init_from"),
    "pretrained": ("the weights in model.name, which only step 0 reads,", Rule.RECORDED, "pretrained"),
    "weights": ("the file of model.weights, which only step 0 reads,", Rule.RECORDED, "weights"),
    "pretrained_whole": ("the weights in model.name, which only step 0 reads,", Rule.RECORDED, "pretrained"),
    "weights_whole": ("the file of model.weights, which only step 0 reads,", Rule.RECORDED, "weights"),
    "layout": ("the layout", Rule.RECORDED, "layout"),
}
LENGTH = ("trainer.max_epochs", "trainer.max_steps", "trainer.min_epochs", "trainer.min_steps", "callbacks")
OF_THE_FILE = ("transformers_version", "_name_or_path")  # fields of a config.json that say nothing of the model
SETTLED_BY_THE_TASK = {"checkpoint.mode": "auto", "data.global_batch_size": None, "data.max_length": "auto"}
SCORING = ("checkpoint.monitor", "checkpoint.mode")


class Change(NamedTuple):
    key: str
    was: Any
    now: Any
    rule: Rule
    words: str = ""  # for an input, which is no setting
    why: str = ""

    def __str__(self) -> str:
        was, now = ("unset" if value is None else value for value in (self.was, self.now))
        if self.words:
            return f"{self.words} changed (it was {was}, and is now {now}){self.why}"
        return f"{self.key} was {was} and is now {now}"

    def differs(self) -> bool:
        """To Lightning's limits, 1 is one batch and 1.0 is all of them."""
        counts_or_shares = self.key.startswith(("trainer.limit_", "trainer.val_check_interval"))
        return self.was != self.now or (counts_or_shares and type(self.was) is not type(self.now))

    def within(self, *names: str) -> bool:
        return is_within(self.key, *names)

    def defines_run(self) -> bool:
        return self.rule in (Rule.REFUSED, Rule.TRAINING)

    def alters_scores(self) -> bool:
        """Whether the same weights now get other validation scores."""
        return self.key == "val" or (self.within("task", "model", "data") and rule_of(self.key) == Rule.REFUSED)

    def record(self, step: int) -> dict[str, Any]:
        return {"step": step, "what": self.words.partition(",")[0] or self.key, "was": self.was, "now": self.now}


def former_defaults(earlier: Earlier | None, config: Config) -> dict[str, Any]:
    """What the run's own command stood for, if it began before the fixed order was the default."""
    if not earlier or not earlier.unordered_by_default or config.trainer.deterministic != "auto":
        return {}
    if "trainer.deterministic" in config.resume.allow:
        return {}
    kept = {"trainer.deterministic": earlier.config.trainer.deterministic}
    if earlier.config.trainer.get("benchmark") and "trainer.benchmark" not in config.resume.allow:
        kept["trainer.benchmark"] = True  # A task's file derives it from the other key.
    return kept


def setting_changes(earlier: Earlier, config: Config) -> list[Change]:
    """A key that one side lacks has its declared default there, or else counts as null."""
    config = config.replace(former_defaults(earlier, config))
    defaults = {name: declared.default for name, declared in KEYS.items() if not declared.is_section}
    before, after = (defaults | redact.comparable(each.flat()) for each in (earlier.config, config))
    for key, unsettled in SETTLED_BY_THE_TASK.items():  # These are compared once it has done so.
        if after[key] == unsettled:
            after[key] = before[key]
    if earlier.fixed_order and fixes_order(config) and config.trainer.threads in (None, earlier.threads):
        after["trainer.threads"] = before["trainer.threads"]  # It keeps its threads.
    found = []
    for key in before | after:
        change = Change(key, before.get(key), after.get(key), rule_of(key))
        if not change.differs() or change.rule == Rule.FREE:
            continue
        if key == "ckpt_path" and _is_taken_anyway(config):
            continue
        if key == "init_from" and change.now is None:  # The rest of the run is the same without it.
            change = change._replace(rule=Rule.RECORDED)
        elif key == "init_from" and earlier.inputs.get("init_from"):  # Its fingerprint is compared instead.
            continue
        found.append(change)
    return found


def _is_taken_anyway(config: Config) -> bool:
    """Whether `ckpt_path` asks for nothing, or for the run's own last checkpoint."""
    own = [Path(config.run_dir, inside) for inside in ("", "checkpoints", "checkpoints/last.ckpt")]
    return config.ckpt_path is None or Path(config.ckpt_path) in own


def fold_prediction_changes(earlier: Earlier, config: Config) -> list[Change]:
    """The keys of `predict` alter nothing in training, but a fold that has finished has written its predictions."""
    if not config.data.folds:
        return []
    before, after = earlier.config.predict.flat(), config.predict.flat()
    changes = (Change(f"predict.{key}", before.get(key), after.get(key), Rule.RECORDED) for key in before | after)
    return [change for change in changes if change.differs()]


def input_changes(earlier: Earlier, config: Config, inputs: Inputs) -> list[Change]:
    changes = []
    for name, (words, rule, key) in INPUTS.items():
        if name not in inputs or name not in earlier.inputs or earlier.inputs[name] == inputs[name]:
            continue
        if name == "init_from" and config.init_from != earlier.config.init_from:
            changes.append(Change(key, earlier.config.init_from, config.init_from, Rule.REFUSED))
        elif not any(change.key == key for change in changes):
            changes.append(Change(key, earlier.inputs[name], inputs[name], rule, words))
    return changes + _further_set_changes(earlier.inputs, config, inputs)


def _further_set_changes(before: Inputs, config: Config, inputs: Inputs) -> list[Change]:
    """One counts as a change of the validation data only if a monitored score may depend on it."""
    if "val" not in inputs:  # The data has not been read.
        return []
    monitored = [str(value) for name, value in config.flat().items() if name.endswith(".monitor")]
    changes = []
    for split in filter(is_further, before | inputs):
        key = stage_of(split)
        if loader_of(split) is None and not any(name.startswith(f"{split}/") for name in monitored):
            key = split.replace("/", ".")
        changes.append(Change(key, before.get(split), inputs.get(split), Rule.RECORDED, f"the data of {split}"))
    return [change for change in changes if change.differs()]


def model_changes(earlier_card: dict[str, Any], card: dict[str, Any]) -> list[Change]:
    """In the config.json of a text model, which a resume reads again. A newer library may write further fields."""
    files = [each.get("files") for each in (earlier_card, card)]
    if not all(isinstance(each, dict) and "config.json" in each for each in files):
        return []
    before, after = (json.loads(each["config.json"]) for each in files if each)
    changed = [name for name in before if name in after and name not in OF_THE_FILE and before[name] != after[name]]
    return [
        Change("model.name", before[name], after[name], Rule.REFUSED, f"{name} in the model's config.json")
        for name in changed
    ]


def check_allowed_names(config: Config, earlier: Earlier | None) -> None:
    """A name in resume.allow may also be that of a key which this resume, or an earlier one, has taken away."""
    before = earlier.config.flat() if earlier else {}
    known = [*config.flat(), *before, *before.get("resume.allow", ())]
    for name in config.resume.allow:
        if not any(is_within(key, name) for key in known):
            raise UserError(f"resume.allow names {name}, which is no key.{did_you_mean(name, known)}")


def check_allowed(changes: list[Change], config: Config, source: object) -> None:
    """`source` is the checkpoint or the run directory that would be continued."""
    refused = [change for change in changes if change.defines_run() and not change.within(*config.resume.allow)]
    if any(change.key == "ckpt_path" for change in refused):
        raise UserError(
            f"run_dir={config.run_dir} has checkpoints of its own, so ckpt_path={config.ckpt_path} would not be used. "
            "Leave ckpt_path out to continue this run, or continue that checkpoint in a new run_dir."
        )
    if refused:
        names = ",".join(dict.fromkeys([*config.resume.allow, *(change.key for change in refused)]))
        raise UserError(
            f"cannot resume {source}: {'; '.join(map(str, refused))}. Undo that, go on with it by adding "
            f"'resume.allow=[{names}]', or start from its weights alone in a new run_dir with init_from={source}"
        )


def check_unchanged(changes: list[Change], run_dir: object, step: int) -> None:
    """For a run that has no step left, and whose result would therefore pass for that of the new command."""
    found = [change for change in changes if change.key != "layout"]
    if found:
        raise UserError(
            f"{run_dir} finished at step {step}, and no step is left for this to take effect: "
            f"{'; '.join(map(str, found))}. Its result is kept. Undo that or choose another run_dir; to go on from "
            "here, raise the run's length or, if it stopped early, its patience instead."
        )
