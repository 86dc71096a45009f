"""Fingerprints of what a run is made from beside its settings. A rerun compares them with those that it finds."""

from pathlib import Path

from samestep.config.schema import Config
from samestep.data.digests import digest
from samestep.data.samples import Samples, content_digest, spread
from samestep.data.storage import filesystem
from samestep.data.subsets import Subset, origin
from samestep.engine import checkpoint
from samestep.engine.weights import locate_start
from samestep.run.directory import Inputs


def fingerprints(config: Config, splits: dict[str, Samples], train: str) -> Inputs:
    """`splits` and `train` are from `read_splits`."""
    whole = origin(splits["train"])
    content = content_digest(whole)
    found: Inputs = {"train": train, "train_content": content, "val": None, "test": None}
    held_out = getattr(splits, "held_out", None)
    if held_out and held_out.groups:
        found["groups"] = held_out.groups
    for name in ("val", "test"):
        if name in splits and config.trainer[f"limit_{name}_batches"]:
            part, indices = splits[name], []
            while isinstance(part, Subset):
                indices.append(part.indices)
                part = part.whole
            source = (train, content) if part is whole else (part.fingerprint(), content_digest(part))
            found[name] = f"{len(splits[name])} samples with digest {digest(*source, *indices)[:12]}"
    if config.model.weights and Path(str(config.model.weights)).expanduser().is_file():
        found["weights"] = _sampled(Path(config.model.weights).expanduser())[:12]
    if config.init_from:
        found["init_from"] = checkpoint.fingerprint(locate_start(config.init_from, config.trust_checkpoint))
    elif config.model.pretrained and isinstance(config.model.name, str) and Path(config.model.name).is_dir():
        files = (path for path in Path(config.model.name).iterdir() if path.suffix in (".safetensors", ".bin"))
        found["pretrained"] = digest(*map(_sampled, sorted(files)))[:12]
    return found


def _sampled(path: Path) -> str:
    """A digest of 64 pieces of the file, which can be many gigabytes. Training moves nearly every weight."""
    size = path.stat().st_size
    return digest(size, *(filesystem.read(str(path), start, 4096) for start in spread(size, 64).tolist()))
