"""Telling the user of a released checkpoint that its version misread the data at hand."""

from collections.abc import Iterator, Mapping
from typing import Any

from samestep.data.account import SINCE_SECOND
from samestep.data.samples import Samples
from samestep.run.directory import Inputs


def corrected(inputs: Inputs, splits: Mapping[str, Samples]) -> list[str]:
    """What both releases read otherwise in these splits, if one of them wrote the run that has these `inputs`."""
    if "reading" in inputs:
        return []
    accounts = filter(None, (samples.account() for samples in splits.values()))
    found = (words for account in accounts for words in account.corrections if words.startswith(SINCE_SECOND))
    return list(dict.fromkeys(found))


def correction_warnings(about: Mapping[str, Any], splits: Mapping[str, Samples]) -> Iterator[str]:
    """`about` is a checkpoint's `samestep` entry."""
    for words in corrected(about.get("inputs", {}), splits):
        yield f"warning: the checkpoint's version read this data otherwise: {words}."
