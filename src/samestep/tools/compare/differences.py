"""What runs were given differently, and which of that can alter a result."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from samestep.config.schema import KEYS, rule_of
from samestep.run.rerun.changes import INPUTS, Change
from samestep.settings import FREE, is_within
from samestep.tools.compare.stored import StoredRun

DEFAULTS = {name: declared.default for name, declared in KEYS.items() if not declared.is_section}
# A resume records these keys, but they change at most the rounding of a step.
OF_THE_ROUNDING = ("trainer.deterministic", "trainer.threads", "trainer.benchmark", "strategy.compile")
# These leave the steps alone. A run with a ckpt_path continues another, whose settings it must keep.
BESIDE_TRAINING = ("checkpoint", "trainer.enable_checkpointing", "trainer.limit_test_batches", "ckpt_path")
# Where both runs have the fingerprint, it counts in place of these keys.
FINGERPRINTED = {
    "train": ("data.root", "data.train_files", "data.config_name"),
    "train_content": (),
    "val": ("data.val_files",),
    "init_from": ("init_from",),
    "pretrained": ("model.name",),
    "weights": ("model.weights",),
}
INPUT_WORDS = {name: words.partition(",")[0] for name, (words, _, _) in INPUTS.items()}  # as a resume records them


def differing_keys(runs: list[StoredRun]) -> list[str]:
    """A key that a run lacks has its declared default there, as on a resume."""
    unequal = {key for run in runs[1:] for key, _ in run.written ^ runs[0].written} - {"run_dir"}
    keys = dict.fromkeys(key for run in runs for key in run.settings if key in unequal)
    sections = [*dict.fromkeys(key.partition(".")[0] for key in keys)]
    found = []
    for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0])):
        first, *others = (run.settings.get(key, DEFAULTS.get(key)) for run in runs if run.has_read(key))
        if any(Change(key, first, other, FREE).differs() for other in others):
            found.append(key)
    return found


def facts(run: StoredRun) -> dict[str, Any]:
    """What a run records beside its settings. A fact that it did not record is left out."""
    record = run.record
    found = {
        **{words.removeprefix("the "): record.inputs.get(name) for name, words in INPUT_WORDS.items()},
        "layout": record.layout.removeprefix("global batch "),
        "device": _device(run),
        "platform": record.inputs.get("platform"),
        "threads": record.threads,
        "samestep": record.samestep,
        "commit": record.commit,
        "python": record.python,
        **record.libraries,
    }
    if run.config:
        found["changed on a resume"] = "; ".join(map(_told, record.changes)) or "nothing"
    return {name: value for name, value in found.items() if value}


def defining_differences(first: StoredRun, second: StoredRun) -> list[str]:
    """What makes them two different runs. With none, they should be the same."""
    ours, theirs = first.record.inputs, second.record.inputs
    shared = [name for name in FINGERPRINTED if ours.get(name) and theirs.get(name)]
    settled = [key for name in shared for key in FINGERPRINTED[name]]
    unsettled = [key for keys in FINGERPRINTED.values() for key in keys if key not in settled]
    found = [
        key for key in differing_keys([first, second]) if key in unsettled or (_defines(key) and key not in settled)
    ]
    changed = [name.removesuffix("_content") for name in shared if ours[name] != theirs[name]]
    found += [INPUT_WORDS[name] for name in dict.fromkeys(changed)]
    if _defining_changes(first) != _defining_changes(second):
        found.append("what was changed on a resume")
    return found


def other_draws(first: StoredRun, second: StoredRun) -> list[str]:
    """What gives runs with the same settings other random numbers, or other batch statistics."""
    found = []
    ours, theirs = first.record.micro_batches, second.record.micro_batches
    if ours != theirs:
        found.append(f"K, the micro-batches in a step ({ours} and {theirs})")
    elif len({_cut(layout) for run in (first, second) for layout in _layouts(run)}) > 1:
        found.append("how their global batches were split into micro-batches")
    if _device(first) and _device(second) and _device(first) != _device(second):
        found.append(f"the kind of device ({_device(first)} and {_device(second)})")
    return found


def other_software(first: StoredRun, second: StoredRun) -> list[str]:
    ours, theirs = facts(first), facts(second)
    names = ("samestep", "commit", *first.record.libraries)
    return [name for name in names if name in ours and name in theirs and ours[name] != theirs[name]]


def same_order(first: StoredRun, second: StoredRun) -> bool:
    """Whether both add in the fixed order, and nothing else is known to change their rounding."""
    for run in (first, second):
        changed = [change["what"] for change in run.record.changes]
        if not (run.config and run.record.fixed_order) or run.result.get("same_bits") is False:
            return False
        if run.config.strategy.compile or run.config.trainer.get("benchmark") or set(changed) & set(OF_THE_ROUNDING):
            return False
    platforms = {run.record.inputs.get("platform") for run in (first, second)} - {None}
    return first.record.threads == second.record.threads and len(platforms) < 2


@cache
def _defines(key: str) -> bool:
    return rule_of(key) != FREE and not is_within(key, *OF_THE_ROUNDING, *BESIDE_TRAINING)


def _defining_changes(run: StoredRun) -> list[dict[str, Any]]:
    harmless = [words for name, words in INPUT_WORDS.items() if name not in ("train", "train_content")]
    changes = run.record.changes
    return [change for change in changes if change["what"] not in [*harmless, "init_from"] and _defines(change["what"])]


def _told(change: dict[str, Any]) -> str:
    return f"{change['what']} after step {change['step']:,} (was {change['was']})"


def _layouts(run: StoredRun) -> Iterator[str]:
    """All that the run has had, each as in "2 x 2 on cpu with K = 3 at 512 tokens"."""
    yield from (change["was"] for change in run.record.changes if change["what"] == INPUT_WORDS["layout"])
    yield run.record.inputs.get("layout") or f"1 x {run.record.micro_batches or 0}"


def _cut(layout: str) -> tuple[int, str | None]:
    """K and the token budget."""
    ranks, accumulation = map(int, re.findall(r"\d+", layout)[:2])
    uneven, budget = re.search(r"K = (\d+)", layout), re.search(r"(\d+) tokens", layout)
    micro_batches = int(uneven[1]) if uneven else ranks * accumulation
    return micro_batches, budget[1] if budget else None


def _device(run: StoredRun) -> str | None:
    found = re.search(r" on (\w+)", run.record.inputs.get("layout") or "")
    return found[1] if found else None
