"""Whether a command asks for a run that is already complete. This is settled before any rank is started or queued."""

import contextlib
from pathlib import Path
from typing import Any

from samestep.config.schema import Config
from samestep.formats import Entry
from samestep.processes import in_child
from samestep.run.directory import Earlier, RunDirectory
from samestep.run.launch.preload import preload
from samestep.run.rerun import changes


def has_finished(config: Config) -> bool:
    """True if the run directory holds the result of this very command. Refuses a command that it only resembles.

    False leaves the matter to the ranks, which know how many steps a longer run has, and fix damaged checkpoints.
    """
    directory = RunDirectory(config.run_dir)
    earlier = directory.finished_run()
    if not earlier:
        return False
    changes.check_allowed_names(config, earlier)
    step, found = directory.result()["step"], changes.setting_changes(earlier, config)
    if any(change.within(*changes.LENGTH) for change in found):
        changes.check_allowed(found, config, config.run_dir)
        return False
    if earlier.maybe_unfinished:
        return False
    changes.check_unchanged(found + changes.fold_prediction_changes(earlier, config), config.run_dir, step)

    mode_was_given = earlier.inputs.get("mode") in ("min", "max")
    if mode_was_given and config.checkpoint.likely_mode() != earlier.config.checkpoint.mode:
        return False  # It is `auto` now, which only the task's metric can settle.
    preload(config)
    return in_child(lambda: _is_intact(directory, earlier, config, step))


def _is_intact(directory: RunDirectory, earlier: Earlier, config: Config, step: int) -> bool:
    """Whether the run's checkpoints are whole. Refuses the command if its data is no longer the run's."""
    from samestep.checkpoint import format as checkpoint

    best, last = (directory.checkpoints / name for name in (checkpoint.BEST, checkpoint.LAST))
    present = [path for path in (best, last) if path.exists()]
    whole: dict[Path, dict[str, Any]] = {}
    for path in present:
        with contextlib.suppress(checkpoint.Damaged):
            whole[path] = checkpoint.load_verified_once(path, whole, config.trust_checkpoint)
    found = _changes_after_reading(config, earlier, whole.get(last) or whole.get(best))
    changes.check_unchanged(found, config.run_dir, step)

    # People delete checkpoints to save space. But what damage took is made again, however often that is cut short.
    set_aside = [path for path in (best, last) if path.with_suffix(".damaged").exists()]
    behind = last in set_aside and last in whole and whole[last]["global_step"] < step
    return len(whole) == len(present) and set(set_aside) <= set(present) and not behind


def _changes_after_reading(config: Config, earlier: Earlier, saved: dict[str, Any] | None) -> list[changes.Change]:
    """The data is read as the finished run read it. `saved` is its newest checkpoint, unless all are deleted."""
    from samestep.run.data.lineage import seen_by_finished
    from samestep.run.data.splits import read_splits
    from samestep.run.rerun.inputs import fingerprints, with_reasons
    from samestep.run.tasks import build_task

    kept = {"data.eval_batch_size": config.data.eval_batch_size or earlier.config.data.eval_batch_size}
    card = {}
    if saved:
        card = Entry.of(saved).card
        earlier = earlier._replace(inputs=earlier.inputs or Entry.of(saved).inputs)
    elif config.data["max_length"] == "auto":  # No card says what that stood for.
        kept["data.max_length"] = earlier.config.data["max_length"]
    config = config.replace(kept)
    seen = seen_by_finished(config, earlier, saved)
    task = build_task(config)
    if saved:
        task.continue_from(card)
    splits, fingerprint = read_splits(task, seen)
    found = changes.input_changes(earlier, config, fingerprints(config, splits, fingerprint))
    found += changes.model_changes(card, task.card)
    return with_reasons(found, earlier, splits) + changes.setting_changes(earlier, config)
