"""The loaders that a script would pass to `trainer.fit`, when `data._target_` names a function that returns them."""

from collections.abc import Mapping
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader

from samestep.errors import UserError

SPLITS = ("train", "val", "test", "predict")  # in the order of a tuple


class GivenLoaders(LightningDataModule):
    """It has a hook only for the splits that are given, so that the module's own loaders serve the others."""

    def __init__(self, loaders: Mapping[str, Any]) -> None:
        super().__init__()
        for split, loader in loaders.items():
            if loader is not None:
                setattr(self, f"{split}_dataloader", lambda loader=loader: loader)


def as_data_module(given: Any, target: str) -> GivenLoaders:
    """`given` is what `target` returned. A dict may also have the names of the arguments of `Trainer.fit`."""
    if isinstance(given, DataLoader):
        return GivenLoaders({"train": given})
    if isinstance(given, tuple | list) and 0 < len(given) <= len(SPLITS):
        return GivenLoaders(dict(zip(SPLITS, given, strict=False)))
    found = f"a {type(given).__name__}"
    if isinstance(given, Mapping):
        loaders = {str(name).removesuffix("s").removesuffix("_dataloader"): each for name, each in given.items()}
        if loaders.keys() <= set(SPLITS) and len(loaders) == len(given):
            return GivenLoaders(loaders)
        found += f" with the keys {', '.join(map(str, given))}"
    raise UserError(
        f"data._target_={target} gave {found}, not a LightningDataModule. A function may instead return a DataLoader, "
        "a tuple (train, val, test), or a dict with some of the keys train, val, test and predict."
    )
