"""Tags such as B-person, and the entities that a sequence of them stands for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samestep.data.labels import count_labels
from samestep.errors import UserError, did_you_mean

OUTSIDE = "O"
UNLABELLED = -100  # cross_entropy's ignore_index
NO_TAG = ("-100", "-1")  # how files mark a word without a label
PREFIXES = "BIMELSU"  # of IOB1, IOB2, BIOES, BILOU and BMES
PREFIXED = re.compile(rf"([{PREFIXES}])(?:-(\S.*))?")
MISSPELT = re.compile(r"(?i:b[-_]).+|.+[-_]B")  # b-per, B_PER and PER-B must not pass for tags without a prefix
Locate = Callable[[str], str]  # gives the file and the line at which a tag first occurs


def is_tag(cell: str) -> bool:
    return cell == OUTSIDE or bool(PREFIXED.fullmatch(cell))


def has_prefixes(tags: Sequence[str]) -> bool:
    """Parts of speech have none, although some are one of those letters."""
    return any(is_tag(tag) and "-" in tag for tag in tags) or all(map(is_tag, tags))


def named_tags(found: Sequence[str], names: Sequence[str] | None, locate: Locate) -> tuple[list[str], Locate]:
    """Tags that are numbers become the `names` at those positions. The `Locate` that comes back takes such names."""
    numbers = [tag for tag in found if tag not in NO_TAG]
    if not all(re.fullmatch(r"-?\d+", tag) for tag in numbers):
        return list(found), locate
    if not names:
        raise UserError(
            f"{locate(numbers[0])}: the tags are numbers, and nothing names them. Put a labels.txt beside the file, "
            "with a name such as O or B-PER on each line, in the order of the numbers."
        )
    for tag in numbers:
        if not 0 <= int(tag) < len(names):
            raise UserError(f"{locate(tag)}: the tag is {tag}, but only 0 to {len(names) - 1} have names. Mend it.")
    named = [tag if tag in NO_TAG else names[int(tag)] for tag in found]
    return named, lambda name: locate(found[named.index(name)])


def all_tags(found: Sequence[str], locate: Locate) -> list[str]:
    """The model's outputs. Each type gets every prefix, because a rare one may occur only in another split."""
    tags = [tag for tag in found if tag not in NO_TAG]
    if len(set(tags)) < 2:
        raise UserError(f"{locate(tags[0])}: this tag and all others are {tags[0]!r}. Check data.label_column.")
    if not has_prefixes(tags) and not any(map(MISSPELT.fullmatch, tags)):
        return sorted(set(tags), key=lambda tag: (tag != OUTSIDE, tag))
    for tag in tags:
        if not is_tag(tag) or (tag != OUTSIDE and "-" not in tag and any("-" in other for other in tags)):
            raise UserError(
                f"{locate(tag)}: {tag[:40]!r} is no tag like O, B-PER or I-PER. Mend it, or check data.label_column."
            )
    seen = {tag[0] for tag in tags}
    prefixes = [prefix for prefix in PREFIXES if prefix in seen or prefix in ("B" if "M" in seen else "BI")]
    endings = sorted({tag[1:] for tag in tags if tag != OUTSIDE})
    return [OUTSIDE, *(prefix + ending for ending in endings for prefix in prefixes)]


def tag_indices(found: Sequence[str], tags: Sequence[str], locate: Locate) -> np.ndarray:
    index = dict.fromkeys(NO_TAG, UNLABELLED) | {tag: number for number, tag in enumerate(tags)}
    for tag in found:
        if tag not in index:
            raise UserError(
                f"{locate(tag)}: the model has no tag {tag[:40]!r}, as its training data had none."
                f"{did_you_mean(tag, tags)} Mend it, or add that tag to the training data."
            )
    return np.array([index[tag] for tag in found], np.int64)


class Entities(NamedTuple):
    """Words are counted through all the sentences."""

    first: np.ndarray
    last: np.ndarray
    types: np.ndarray  # positions in `Scheme.types`


class Scheme:
    """It reads tags as conlleval does, and seqeval by default.

    A word continues an entity if its tag is I or E, and the word before has B or I of the same type. Any other tag but
    O begins one. This one rule covers IOB1, IOB2 and BIOES. A tag without a prefix counts as I.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        prefixed = has_prefixes(tags)
        parts = [(tag[0], tag[2:] or "entity") if prefixed and is_tag(tag) else ("I", tag) for tag in tags]
        names = [None if tag == OUTSIDE else name for tag, (_, name) in zip(tags, parts, strict=True)]
        self.types = sorted({name for name in names if name is not None})
        self.type_of = np.array([-1 if name is None else self.types.index(name) for name in names])
        self.stays_open = np.array([prefix in "BIM" for prefix, _ in parts])
        self.continues = np.array([prefix in "IMEL" for prefix, _ in parts])

    def entities(self, tags: np.ndarray, sentences: np.ndarray) -> Entities:
        """Each word has the index of its tag, and the number of its sentence."""
        types = self.type_of[tags]
        joined = np.zeros(len(tags) + 1, bool)  # whether each word belongs with the one before it
        joined[1:-1] = self.stays_open[tags[:-1]] & self.continues[tags[1:]]
        joined[1:-1] &= (types[:-1] == types[1:]) & (sentences[:-1] == sentences[1:])
        first, last = (np.flatnonzero((types >= 0) & ~side) for side in (joined[:-1], joined[1:]))
        return Entities(first, last, types[first])


def describe_types(tags: Sequence[str], counts: np.ndarray) -> Iterator[str]:
    """Lines for the console. `counts` has the entities of each type."""
    types = Scheme(tags).types
    yield f"entities {count_labels(types, counts)}"
    if not has_prefixes(tags):
        yield (
            "note     the tags have no prefixes such as B-, so neighbours with one tag count as one entity. "
            "For parts of speech, set checkpoint.monitor=val/accuracy"
        )
    spellings = defaultdict(list)
    for name in types:
        spellings[name.casefold()].append(name)
    for alike in spellings.values():
        if len(alike) > 1:
            yield f"warning: {' and '.join(map(repr, alike))} count as different types."
