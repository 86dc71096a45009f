"""Finding a split under `data.root`."""

from pathlib import Path

from samestep.data.tables import FORMATS
from samestep.errors import UserError

NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test",)}


def visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in ("__MACOSX", "@eaDir")


def _only(found: list[Path], split: str) -> Path | None:
    if len(found) > 1:
        raise UserError(f"{' and '.join(map(str, found))} could each be the {split} split. Keep one.")
    return found[0] if found else None


def find_folder(root: Path, split: str) -> Path | None:
    """The split's folder of classes. A root with no split folders is the training split itself."""
    if not root.is_dir():
        raise UserError(f"data.root={root} is a file. Images need a folder with train/<class>/ in it.")
    folders = sorted(path for path in root.iterdir() if path.is_dir())
    found = {key: [path for path in folders if path.name.lower() in names] for key, names in NAMES.items()}
    return root if split == "train" and not any(found.values()) else _only(found[split], split)


def find_table(root: Path, split: str) -> Path | None:
    """The split's table. A lone table, or a root that is one, is the training split."""
    if root.is_file():
        return root if split == "train" else None
    tables = sorted(path for path in root.iterdir() if path.suffix.lower() in FORMATS and visible(path.name))
    found = {key: [path for path in tables if path.stem.lower() in names] for key, names in NAMES.items()}
    return _only(tables if split == "train" and not any(found.values()) else found[split], split)
