"""Fingerprints of what a run is made from beside its settings. A rerun compares them with those that it finds."""

import zlib
from pathlib import Path

import numpy as np

from samestep.config.schema import Config
from samestep.data.digests import digest
from samestep.data.extras import content_digest_of
from samestep.data.samples import spread
from samestep.data.storage import filesystem
from samestep.data.subsets import Subset, origin
from samestep.engine import checkpoint
from samestep.engine.weights import locate_start
from samestep.formats import Inputs
from samestep.run.splits import Splits

MOST_HASHED = 2**29  # bytes of first weights


def fingerprints(config: Config, splits: Splits, train: str) -> Inputs:
    """`splits` and `train` are from `read_splits`."""
    whole = origin(splits["train"])
    content = content_digest_of(whole)
    found: Inputs = {"train": train, "train_content": content, "val": None, "test": None}
    if splits.held_out and splits.held_out.groups:
        found["groups"] = splits.held_out.groups
    for name, samples in splits.contents.items():
        if samples and (name == "train" or config.trainer[f"limit_{name}_batches"]):
            found[f"{name}_samples"] = samples
    for name in ("val", "test"):
        if name in splits and config.trainer[f"limit_{name}_batches"]:
            part, indices = splits[name], []
            while isinstance(part, Subset):
                indices.append(part.indices)
                part = part.whole
            if part is whole:
                source = train, content
            else:
                source = part.fingerprint(), content_digest_of(part)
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
