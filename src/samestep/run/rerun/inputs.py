"""Fingerprints of what a run is made from beside its settings, and why a rerun may find others."""

import zlib
from pathlib import Path

import numpy as np

from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.first_weights import locate_start
from samestep.config.schema import Config
from samestep.data.digests import digest
from samestep.data.extras import content_digest_of
from samestep.data.samples import Samples, Subset, origin, spread
from samestep.data.splits.sets import is_further, stage_of
from samestep.data.storage import filesystem
from samestep.formats import Inputs, outdated_reading
from samestep.run.data.splits import Splits
from samestep.run.directory import Earlier
from samestep.run.rerun.changes import Change
from samestep.settings import Rule

MOST_HASHED = 2**29  # bytes of first weights


def fingerprints(config: Config, splits: Splits, train: str) -> Inputs:
    """`splits` and `train` are from `read_splits`."""
    whole = origin(splits["train"])
    content = content_digest_of(whole)
    found: Inputs = {"train": train, "train_content": content, "val": None, "test": None}
    if splits.held_out and splits.held_out.groups:
        found["groups"] = splits.held_out.groups
    for name, samples in splits.contents.items():
        if samples and not is_further(name) and (name == "train" or config.trainer[f"limit_{name}_batches"]):
            found[f"{name}_samples"] = samples
    for name in splits:
        if name != "train" and config.trainer[f"limit_{stage_of(name)}_batches"]:
            part, indices = splits[name], []
            while isinstance(part, Subset):
                indices.append(part.indices)
                part = part.whole
            if part is whole:
                source = train, content
            else:
                source = part.fingerprint(), content_digest_of(part)
            if is_further(name):
                source = digest(*source), splits.contents[name]
            found[name] = f"{len(splits[name])} samples with digest {digest(*source, *indices)[:12]}"
    return found | _of_first_weights(config)


def _of_first_weights(config: Config) -> Inputs:
    found: Inputs = {}
    if config.model.weights and Path(str(config.model.weights)).expanduser().is_file():
        file = Path(config.model.weights).expanduser()
        found |= {"weights": _sampled(file)[:12], "weights_whole": _whole([file])}
    if config.init_from:
        if Path(config.init_from).exists():  # A resume does not need it.
            found["init_from"] = checkpoint.fingerprint(locate_start(config.init_from, config.trust_checkpoint))
    elif config.model.pretrained and isinstance(config.model.name, str) and Path(config.model.name).is_dir():
        files = sorted(path for path in Path(config.model.name).iterdir() if path.suffix in (".safetensors", ".bin"))
        found |= {"pretrained": digest(*map(_sampled, files))[:12], "pretrained_whole": _whole(files)}
    return found


def _sampled(path: Path) -> str:
    """A digest of 64 pieces of the file, which can be many gigabytes. Training moves nearly every weight."""
    size = path.stat().st_size
    return digest(size, *(filesystem.read(str(path), start, 4096) for start in spread(size, 64).tolist()))


def _whole(files: list[Path]) -> str | None:
    """A digest of every byte, where that is cheap."""
    if sum(path.stat().st_size for path in files) > MOST_HASHED:
        return None
    return digest([zlib.crc32(np.memmap(path, np.uint8, "r").data) for path in files if path.stat().st_size])[:12]


def with_reasons(changes: list[Change], earlier: Earlier, splits: dict[str, Samples]) -> list[Change]:
    """The changes, of which the first to the data says that it may only be read otherwise."""
    changes = changes + _other_validation(earlier, splits)
    of_data = [at for at, change in enumerate(changes) if change.key in ("data.root", "val", "test")]
    if earlier.read_by and of_data:
        first = changes[of_data[0]]
        changes[of_data[0]] = first._replace(why=f"{first.why}. Note that {outdated_reading(earlier.read_by)}")
    return changes


def _other_validation(earlier: Earlier, splits: dict[str, Samples]) -> list[Change]:
    """Without a fingerprint, only their number shows that the validation samples are others.

    If the run's were held out, they would now be trained on.
    """
    was, val = earlier.inputs.get("val_size"), splits.get("val")
    if not was or "val" in earlier.inputs or val is None:
        return []
    if origin(val) is origin(splits["train"]) or was == f"{len(val)} samples":
        return []
    why = ". If the run held its own out of train, 'data.val_files=[]' goes on as before"
    return [Change("data.root", was, f"{len(val)} samples", Rule.REFUSED, "the validation data", why)]
