"""Upgrading checkpoints and run directories as they are loaded. No other module knows what a release wrote.

Both releases call their formats 1. Here those of the first release, 0.1, count as 0. Where an old run must go on
behaving as it did, an upgrade sets a field that names the behaviour. The files themselves are never rewritten.
"""

import math
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml

from samestep.errors import check_format
from samestep.formats import CHECKPOINT_FORMAT, RUN_FORMAT

Stored = dict[str, Any]
MOST_RANKS = 4096


def find_entry(checkpoint: Stored) -> bool:
    """Whether it has a `samestep` entry. A project of 0.1 was a renamed copy, which gave the entry its own name."""
    for entry in list(checkpoint.values()):
        if isinstance(entry, dict) and entry.keys() >= {"format", "config", "card", "data"}:
            checkpoint.setdefault("samestep", entry)
    return "samestep" in checkpoint


def upgrade_checkpoint(checkpoint: Stored, path: Path) -> None:
    entry = checkpoint["samestep"]
    version = entry["format"]
    check_format(path, version, CHECKPOINT_FORMAT)
    if version == 1 and "inputs" not in entry:
        version = 0
    for upgrade in CHECKPOINT_UPGRADES[version:]:
        upgrade(checkpoint, path)
    entry["format"] = CHECKPOINT_FORMAT


def upgrade_run(config: Stored, path: Path) -> None:
    """`config` is all of a config.yaml."""
    about = config["about"]
    version = about["format"]
    check_format(path, version, RUN_FORMAT)
    if version == 1 and "inputs" not in about and about["layout"].startswith("global batch"):
        version = 0
    for upgrade in RUN_UPGRADES[version:]:
        upgrade(config)
    config["about"]["format"] = RUN_FORMAT


def upgrade_result(result: Stored, path: Path) -> None:
    """A `best` of None says that only best.ckpt has its scores."""
    version = result.get("format", RUN_FORMAT)  # An absent or damaged file reads as empty.
    check_format(path, version, RUN_FORMAT)
    if version == 1:
        if "warnings" not in result:
            result |= {"warnings": [], "best": None}
        if "train/samples_per_second" in result:  # No release looked for all that prevents equal bits.
            result |= {"same_bits": False, "repeat": []}
        result |= {"skipped_steps": [], "skip_details": []}
        result["format"] = RUN_FORMAT


def _checkpoint_0_to_1(checkpoint: Stored, path: Path) -> None:
    entry = checkpoint["samestep"]
    entry["read_by"] = "0.1"
    entry["inputs"] = {"train": entry["data"], **_validation_size(checkpoint)}
    entry["changes"] = []
    entry["micro_batches"] = _micro_batches_beside(path) or _micro_batches_by_settings(entry["config"])
    entry["threads"] = None
    entry["schedulers_stepped"] = False

    # Nothing noted who had asked for a stop, and the end of max_time passed for such a request.
    states = checkpoint["callbacks"]
    states["Checkpoints"]["best_step"] = None
    states["Checkpoints"]["stopped_by"] = list(entry["config"].get("callbacks") or ())
    if "Timer" in states and states["Timer"]["time_elapsed"]["train"] >= _time_limit(entry["config"]):
        states["Checkpoints"]["stopped"] = False

    card = entry["card"]
    if "stops" in card and any(b"strftime_now" in content for content in _text_model_files(card).values()):
        card["date"] = None  # The chat template prints the real one.
    checkpoint.setdefault("shard_checksums", None)  # of FSDP's folder


def _checkpoint_1_to_2(checkpoint: Stored, path: Path) -> None:
    """Format 2 was only for checkpoints that leave out a base model."""
    checkpoint["samestep"]["base"] = None


def _checkpoint_2_to_3(checkpoint: Stored, path: Path) -> None:
    """What was written after 0.2 has some of these fields already, and keeps them."""
    entry = checkpoint["samestep"]
    entry.setdefault("read_by", _reader_of(entry["inputs"]))
    entry["inputs"] = _fingerprints(entry["inputs"])
    for name, value in {"seen": None, "divides_by_weight": False, "schedulers_stepped": True, "base": None}.items():
        entry.setdefault(name, value)
    entry |= _arithmetic(entry["config"], entry["threads"])
    _free_predict_section(entry["config"])

    state = checkpoint["callbacks"]["Checkpoints"]
    state.setdefault("best_scores", {})
    state.setdefault("loss_breaks_ties", False)
    state.setdefault("withdrawn", [])
    if entry["fixed_order"] and entry["micro_batch_tokens"] and (entry["micro_batches"] or 1) > 1:
        state["withdrawn"].append("the release that began it added a token budget's micro-batches in another order.")
    state.setdefault("step_follows_ranks", False)
    state.setdefault("may_refuse", False)
    upgrade_card(entry["card"])

    for own in checkpoint["callbacks"].get("Logged", {}).get("ranks", ()):
        if "module" in own:
            own["module"].setdefault("step", {"gathers": False})

    skipped = checkpoint["callbacks"].get("SkippedSteps", {})
    if "count" in skipped:  # The loss scaler's were counted, and not listed.
        skipped |= {"overflows": skipped.pop("count"), "overflows_in_a_row": skipped.pop("streak"), "norms": []}


def upgrade_card(card: Stored) -> None:
    """From format 2 to 3. What a card holds tells which of the built-in tasks filled it, perhaps for a subclass."""
    card.setdefault("training_mode", False)
    card.setdefault("no_weight_decay", [])
    if card.get("problem") == "regression":
        card.setdefault("decimal", "point")
    if "preprocessing" in card and "pixel_range" not in card:
        card |= {"pixel_range": None, "lossy_pixels": True}
    if not _text_model_files(card):
        return

    generates = "stops" in card
    if card.get("vocabulary") is None:
        card["vocabulary"] = {"size": 0, "rows": [], "keeps_padding": True, "allows_untied": True}
    if generates:
        card.setdefault("generation", None)
    if card.pop("text_rules", 1) == 1:
        if generates:
            card |= {"auto_length": 512, "keeps_unanswered": True, "balancing_loss": False, "keeps_format": True}
        else:
            card["auto_length"] = 256


def _run_0_to_1(config: Stored) -> None:
    about = config["about"]
    about["read_by"] = "0.1"
    about["micro_batches"] = _micro_batches_in(about)
    about["maybe_unfinished"] = bool(config["trainer"].get("max_time"))


def _run_1_to_2(config: Stored) -> None:
    about = config["about"]
    inputs = about.get("inputs", {})
    kept = ("layout", "samestep", "commit", "python", "libraries", "micro_batches", "threads")
    config["about"] = {name: about.get(name) for name in kept} | {
        "inputs": _fingerprints(inputs),
        "changes": about.get("changes", []),
        "ignores_copies": inputs.get("copies") != "together",
        "maybe_unfinished": about.get("maybe_unfinished", False),
        "read_by": about.get("read_by") or _reader_of(inputs),
    }
    config["about"] |= _arithmetic(config, about.get("threads"))
    _free_predict_section(config)


CHECKPOINT_UPGRADES = (_checkpoint_0_to_1, _checkpoint_1_to_2, _checkpoint_2_to_3)
RUN_UPGRADES = (_run_0_to_1, _run_1_to_2)


def _reader_of(inputs: Stored) -> str | None:
    if "reading" in inputs:
        return None
    return "0.2"


def _arithmetic(config: Stored, threads: int | None) -> Stored:
    """The fields that followed from the config. The fixed order came with the record of the `threads`."""
    trainer, strategy = config["trainer"], config["strategy"]
    trainer.setdefault("deterministic", False)
    by_layout = strategy.get("name") == "fsdp" or strategy.get("compression") or trainer.get("sync_batchnorm")
    return {
        "fixed_order": bool(threads and trainer["deterministic"] and not by_layout),
        "micro_batch_tokens": config["data"].get("micro_batch_tokens"),
        "deterministic_kernels": trainer["deterministic"],
        "unordered_by_default": not trainer["deterministic"],
    }


def _fingerprints(inputs: Stored) -> Stored:
    return {name: value for name, value in inputs.items() if name not in ("reading", "copies")}


def _free_predict_section(config: Stored) -> None:
    """A task could have a value of its own there, such as true."""
    if not isinstance(config.get("predict", {}), dict):
        del config["predict"]


def _text_model_files(card: Stored) -> Stored:
    files = card.get("files")
    if isinstance(files, dict) and "config.json" in files:
        return files
    return {}


def _validation_size(checkpoint: Stored) -> Stored:
    """It stands in for a fingerprint, if the latest validation scored every sample."""
    config = checkpoint["samestep"]["config"]
    scored = checkpoint["callbacks"]["Checkpoints"]["scores"].get("val/samples")
    is_limited = repr(config["trainer"].get("limit_val_batches")) not in ("None", "1.0")
    if not scored or is_limited or config["data"].get("skip_bad"):
        return {}
    return {"val_size": f"{int(scored)} samples"}


def _time_limit(config: Stored) -> float:
    """trainer.max_time in seconds."""
    limit = config["trainer"].get("max_time")
    if not limit:
        return math.inf
    if isinstance(limit, str):
        limit = dict(zip(("days", "hours", "minutes", "seconds"), map(int, limit.split(":")), strict=True))
    return timedelta(**limit).total_seconds()


def _micro_batches_in(about: Stored) -> int | None:
    """0.1 tells K only through its layout, as in "global batch 12 = 2 ranks x 3 x 2"."""
    layout = re.search(r"= (\d+) ranks? x (\d+) x", about["layout"])
    if about.get("micro_batches") or not layout:
        return about.get("micro_batches")
    return int(layout[1]) * int(layout[2])


def _micro_batches_beside(path: Path) -> int | None:
    """By the config.yaml of the checkpoint's run directory."""
    try:
        return _micro_batches_in(yaml.safe_load((path.parents[1] / "config.yaml").read_bytes())["about"])
    except (OSError, yaml.YAMLError, KeyError, TypeError, IndexError):
        return None  # The checkpoint was copied without it.


def _micro_batches_by_settings(config: Stored) -> int | None:
    """If they leave the ranks open, the evaluation's batch size tells: it was the mean micro-batch unless set."""
    data, trainer = config["data"], config["trainer"]
    size = data["global_batch_size"]

    def micro_batches(ranks: int) -> int:
        if data.get("micro_batch_size"):
            return ranks * math.ceil(size / (ranks * data["micro_batch_size"]))
        return ranks * trainer["accumulate_grad_batches"]

    devices, nodes = trainer["devices"], trainer["num_nodes"]
    if isinstance(devices, list):
        devices = len(devices)
    if devices in ("auto", -1):
        devices = 1
    elif nodes != "auto":
        return micro_batches(devices * nodes)
    counts = {micro_batches(ranks) for ranks in range(devices, MOST_RANKS, devices)}
    fitting = [count for count in counts if max(1, round(size / count)) == data.get("eval_batch_size")]
    if len(fitting) == 1:
        return fitting[0]
    return None
