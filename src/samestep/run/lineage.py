"""Which samples the weights that a job starts from have seen, by the checkpoint that holds them."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from samestep.config.schema import Config, rule_of
from samestep.data.division import Division
from samestep.data.seen import NO_KEYS, Seen
from samestep.data.storage.filesystem import is_url
from samestep.engine import checkpoint
from samestep.engine.settings import names_weights
from samestep.engine.weights import open_start
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.run.directory import Earlier, read_config
from samestep.run.recognition import root_digest
from samestep.run.splits import read_splits
from samestep.run.tasks import build_task, wraps_module
from samestep.settings import FREE


def seen_at_start(config: Config, resumed: Path | None) -> Seen:
    """Of the checkpoint that a training run is `resumed` from, or else of its first weights."""
    if resumed:
        return seen_by(Entry.of(checkpoint.load(resumed, config.trust_checkpoint)), config)
    return seen_by_first_weights(config)


def seen_by_finished(config: Config, earlier: Earlier, saved: dict[str, Any] | None) -> Seen:
    """Enough to split the same data as a finished run did. `saved` is its last checkpoint, unless that is deleted."""
    packed = Entry.of(saved).seen if saved else None
    if packed:
        return Seen.unpacked(packed)
    if earlier.ignores_copies:
        return unrecorded(earlier.config, earlier.inputs.get("train"))
    return seen_by_first_weights(config)


def seen_by_first_weights(config: Config) -> Seen:
    """For a new run, and for `eval` without a checkpoint. Other files of weights do not tell."""
    trust = config.trust_checkpoint
    seen = Seen()
    if config.init_from:
        seen = seen_by(Entry.of(open_start(config.init_from, trust)), config)
    elif names_weights(config.model.weights):
        with contextlib.suppress(UserError):
            seen = seen_by(Entry.of(checkpoint.load(Path(str(config.model.weights)).expanduser(), trust)), config)
    elif config.data.folds and config.run_dir:
        return _of_the_other_folds(config)
    if not len(seen.trained):
        seen = seen._replace(data=None)
    return seen._replace(ignores_copies=False)


def _of_the_other_folds(config: Config) -> Seen:
    """The jobs of a sweep must deal the same folds, so if its first one ignores copies, all do."""
    sweep = Path(config.run_dir).parent
    if (sweep / "sweep.json").exists() and (first := min(sweep.glob("*/config.yaml"), default=None)):
        _, record = read_config(first)
        if record.ignores_copies and "train" in record.inputs:
            return unrecorded(config, record.inputs["train"])
    return Seen()


def seen_by(entry: Entry, config: Config) -> Seen:
    """This may build a task, so it comes before the job's own is read."""
    if entry.seen:
        return Seen.unpacked(entry.seen)
    if wraps_module(config) and config.seed == entry.config["seed"]:
        return Seen()  # Its loaders are not built a second time, unless another seed could split their data anew.
    return _drawn_again(entry, config)


def unrecorded(earlier: Config, fingerprint: str | None) -> Seen:
    """For a run without a record: enough to draw its hold-out again, from the very same data."""
    division = Division.of(earlier.data)._asdict()
    return Seen(division=division, data=fingerprint, root=root_digest(earlier), ignores_copies=True)


def _drawn_again(entry: Entry, config: Config) -> Seen:
    """The record of a checkpoint that has none. It needs the run's data, where it was or where it is now."""
    earlier = Config(entry.config)
    seen = unrecorded(earlier, entry.data)
    if earlier.init_from:
        with contextlib.suppress(UserError):  # It may be gone.
            parent = seen_by_first_weights(config.replace({"init_from": earlier.init_from}))
            seen = seen._replace(trained=parent.trained)
    for keys in _ways_to_read(earlier, config):
        with contextlib.suppress(UserError, OSError):
            task = build_task(config.replace(keys), copy.deepcopy(entry.card))
            task.continue_from(entry.card)
            splits, fingerprint = read_splits(task, seen)
            if fingerprint == seen.data:
                return splits.seen._replace(root=seen.root)
    return seen._replace(trained=NO_KEYS, by_content=False)


def _ways_to_read(earlier: Config, config: Config) -> list[dict[str, Any]]:
    """The changes to `config` under which it may read the data as the `earlier` run did."""
    # Sections can name code, and so stay those of the command.
    kept = {f"data.{name}": value for name, value in earlier.data.items() if not isinstance(value, dict)}
    kept = {name: value for name, value in kept.items() if name not in ("data._target_", "data.cache_dir")}
    division = {f"data.{name}": value for name, value in Division.of(earlier.data)._asdict().items()}
    kept |= division | {"seed": earlier.seed, "trainer.limit_val_batches": 1.0, "trainer.limit_test_batches": 1.0}
    # The command may have a key, such as data.decimal, that reads the files as the run's version did.
    given = {name: value for name, value in config.flat().items() if name in kept and rule_of(name) == FREE}
    ways = [kept | {"data.root": config.data.root}, kept | given | division]
    if not is_url(earlier.data.root or ""):  # Only the command may name a URL.
        ways.append(kept)
    return [keys for number, keys in enumerate(ways) if keys not in ways[:number]]
