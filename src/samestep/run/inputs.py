"""Fingerprints of what a run is made from beside its settings. A rerun compares them with those that it finds."""

from pathlib import Path

from samestep.data import storage
from samestep.data.digests import digest
from samestep.data.samples import Samples, Subset, spread
from samestep.engine import checkpoint
from samestep.engine.task import Task
from samestep.run import datasets
from samestep.run.changes import Inputs


def fingerprints(task: Task, splits: dict[str, Samples], train: str) -> Inputs:
    """`splits` and `train` are from `datasets.read_splits`."""
    config, whole = task.config, _unsplit(splits["train"])
    content = whole.content_digest()
    found: Inputs = {"train": train, "train_content": content, "val": None, "test": None}
    for name in ("val", "test"):
        if name in splits and config.trainer.get(f"limit_{name}_batches", 1.0):
            part, indices = splits[name], []
            while isinstance(part, Subset):
                indices.append(part.indices)
                part = part.whole
            source = (train, content) if part is whole else (part.fingerprint(), part.content_digest())
            found[name] = f"{len(splits[name])} samples with digest {digest(*source, *indices)[:12]}"
    if config.init_from:
        found["init_from"] = checkpoint.fingerprint(checkpoint.locate(Path(config.init_from), checkpoint.BEST))
    elif config.model.pretrained and isinstance(config.model.name, str) and Path(config.model.name).is_dir():
        files = (path for path in Path(config.model.name).iterdir() if path.suffix in (".safetensors", ".bin"))
        found["pretrained"] = digest(*map(_sampled, sorted(files)))[:12]
    return found


def _sampled(path: Path) -> str:
    """A digest of 64 pieces of the file, which can be many gigabytes. Training moves nearly every weight."""
    size = path.stat().st_size
    return digest(size, *(storage.read(str(path), start, 4096) for start in spread(size, 64).tolist()))


def read_alone(task: Task) -> Inputs:
    """For a process that is no rank."""
    return fingerprints(task, *datasets.read_splits(task))


def _unsplit(samples: Samples) -> Samples:
    return samples.whole if isinstance(samples, Subset) else samples
