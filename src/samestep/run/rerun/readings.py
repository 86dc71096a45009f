"""Why data that has not changed may be other data than the run had: its version read some files otherwise."""

from samestep.data.samples import Samples
from samestep.data.subsets import origin
from samestep.formats import outdated_reading
from samestep.run.directory import Earlier
from samestep.run.rerun.changes import Change
from samestep.settings import Rule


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
