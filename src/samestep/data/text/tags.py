"""Tags such as B-person, and the entities that a sequence of them stands for."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from samestep.data.classes import count_labels
from samestep.errors import UserError, did_you_mean

OUTSIDE = "O"
MAYBE_OUTSIDE = ("o", "-", "_")
UNLABELLED = -100  # cross_entropy's ignore_index
NO_TAG = ("-100", "-1")  # how files mark a word without a label
PREFIXES = "BIMELSU"  # of IOB1, IOB2, BIOES, BILOU and BMES
PREFIXED = re.compile(rf"([{PREFIXES}])(?:-(\S.*))?")
ANY_PREFIX = re.compile(rf"(?P<prefix>(?i:[{PREFIXES}]))(?:[-_](?P<type>\S.*))?")  # also b-per and B_PER
SUFFIXED = re.compile(rf"(?P<type>\S.*)[-_](?P<prefix>[{PREFIXES}])")  # PER-B
BEGINS = re.compile(r"(?i:b[-_]).+|.+[-_]B")
WITHIN = re.compile(rf"=([{PREFIXES}]-[^|]+)")  # as in SpaceAfter=No|name=B-LOC
Locate = Callable[[str], str]  # gives the file and the line at which a tag first occurs


class TaggedSentence(NamedTuple):
    words: Any  # a list, or a raw text
    tags: list[str]
    places: list[str]  # of each word: the file and the line


def is_tag(cell: str) -> bool:
    return cell == OUTSIDE or bool(PREFIXED.fullmatch(cell))


def is_spaced_tag(parts: Sequence[str]) -> bool:
    """Whether these are the parts of one tag such as B-Company Name, and not several tags."""
    marked = [part in (OUTSIDE, "o", "0") or bool(part[2:] and ANY_PREFIX.fullmatch(part)) for part in parts]
    return len(parts) > 1 and marked[0] and len(parts[0]) > 1 and not any(marked[1:])


def has_prefixes(tags: Sequence[str]) -> bool:
    """Parts of speech have none, although some are one of those letters."""
    return any(is_tag(tag) and "-" in tag for tag in tags) or all(map(is_tag, tags))


def respelt(found: Sequence[str], known: Sequence[str] = (), commonest: str = "") -> list[str]:
    """The tags in their usual spelling, or in that of the `known` ones, which a model has.

    Without prefixes, `o`, `-` and `_` can be parts of speech. One stands for O if it is the `commonest` tag.
    """
    tags = [tag for tag in known or found if tag not in (*NO_TAG, OUTSIDE, "o", "0")]
    is_prefixed = any(BEGINS.fullmatch(tag) or (PREFIXED.fullmatch(tag) and "-" in tag) for tag in tags)
    is_prefixed |= all(map(ANY_PREFIX.fullmatch, tags)) and any(tag[1:] or tag in "bB" for tag in tags)
    outside = set()  # other spellings of O
    if is_prefixed or not any(map(str.isdigit, tags)):
        outside.add("0")
    if is_prefixed:
        outside.add("o")
    elif OUTSIDE in known:
        outside.update(MAYBE_OUTSIDE)
    elif commonest in MAYBE_OUTSIDE and not any(tag == OUTSIDE or "=" in tag for tag in found):
        outside.add(commonest)
    types: dict[str, str] = {}  # the first spelling of each, by its normal form in Unicode
    theirs = {_caseless(tag): tag for tag in known}

    def usual(tag: str) -> str:
        if tag in known:
            return tag
        prefix, name = "", tag
        if is_prefixed and (parts := ANY_PREFIX.fullmatch(tag) or SUFFIXED.fullmatch(tag)):
            prefix, name = parts["prefix"].upper(), parts["type"] or ""
        name = types.setdefault(unicodedata.normalize("NFC", name), name)
        name = "-".join(filter(None, [prefix, name]))
        return theirs.get(_caseless(name), OUTSIDE if tag in outside else name)

    return list(map(usual, found))


def model_tags(labels: Sequence[str]) -> list[str]:
    """What a model's outputs stand for. Their names may be spelt as those of any file are."""
    if any(map(WITHIN.search, labels)):
        return [found[1] if (found := WITHIN.search(label)) else OUTSIDE for label in labels]
    return respelt(labels)


def describe_respellings(written: Sequence[str], meant: Sequence[str]) -> str:
    """Empty if there are none."""
    shown = [f"{old!r} is read as {new!r}" for old, new in zip(written, meant, strict=True) if old != new]
    return ", ".join(shown[:3]) + (", and so on" if shown[3:] else "")


def named_tags(found: Sequence[str], names: Sequence[str] | None, locate: Locate) -> tuple[list[str], Locate]:
    """Tags that are numbers become the `names` at those positions. The `Locate` that comes back takes such names."""
    numbers = [tag for tag in found if tag not in NO_TAG]
    if not all(re.fullmatch(r"-?\d+", tag) for tag in numbers) or (numbers == ["0"] and not names):
        return list(found), locate
    if not names:
        raise UserError(
            f"{locate(numbers[0])}: the tags are numbers, and nothing names them. Put a labels.txt beside the file, "
            "with a name such as O or B-PER on each line, in the order of the numbers."
        )
    for tag in numbers:
        if not 0 <= int(tag) < len(names):
            raise UserError(f"{locate(tag)}: the tag is {tag}, but only 0 to {len(names) - 1} have names. Fix it.")
    named = [tag if tag in NO_TAG else names[int(tag)] for tag in found]
    return named, lambda name: locate(found[named.index(name)])


def all_tags(found: Sequence[str], locate: Locate, exact: bool = False) -> list[str]:
    """The model's outputs. Each type gets every prefix, because a rare one may occur only in another split."""
    tags = [tag for tag in found if tag not in NO_TAG]
    if len(set(tags)) < 2:
        raise UserError(f"{locate(tags[0])}: this tag and all others are {tags[0]!r}. Check data.label_column.")
    for tag in tags:
        if WITHIN.search(tag) or ("=" in tag and any(map(is_tag, tag.split("|")))):
            raise UserError(
                f"{locate(tag)}: {tag[:40]!r} holds more than a tag. Put the tags in a column of their own."
            )
    if not has_prefixes(tags):
        if OUTSIDE in tags and not exact:  # Some sets of parts of speech do tell Na from NA.
            _check_case(tags, 0, locate)
        return sorted(set(tags), key=lambda tag: (tag != OUTSIDE, tag))
    for tag in tags:
        if not is_tag(tag) or (tag != OUTSIDE and "-" not in tag and any("-" in other for other in tags)):
            raise UserError(
                f"{locate(tag)}: {tag[:40]!r} is no tag like O, B-PER or I-PER. Fix it, or check data.label_column."
            )
    if not exact:
        _check_case(tags, 2, locate)
    seen = {tag[0] for tag in tags}
    seen.add("B")
    if "M" not in seen:
        seen.add("I")
    prefixes = [prefix for prefix in PREFIXES if prefix in seen]
    endings = sorted({tag[1:] for tag in tags if tag != OUTSIDE})
    return [OUTSIDE, *(prefix + ending for ending in endings for prefix in prefixes)]


def _caseless(tag: str) -> str:
    return unicodedata.normalize("NFKC", tag).casefold()


def _check_case(tags: Sequence[str], start: int, locate: Locate) -> None:
    """A tag's type begins at `start`."""
    first: dict[str, str] = {}
    for tag in tags:
        other = first.setdefault(_caseless(tag[start:]).rstrip(".") or tag, tag[start:])
        if other != tag[start:]:
            raise UserError(
                f"{locate(tag)}: the types {tag[start:]!r} and {other!r} differ only in case or spelling. Keep one. "
                "If they are two types, set data.exact_labels=true."
            )


def tag_indices(found: Sequence[str], tags: Sequence[str], locate: Locate) -> np.ndarray:
    index = dict.fromkeys(NO_TAG, UNLABELLED) | {tag: number for number, tag in enumerate(tags)}
    for tag in found:
        if tag not in index:
            raise UserError(
                f"{locate(tag)}: the model has no tag {tag[:40]!r}, as its training data had none."
                f"{did_you_mean(tag, tags)} Fix it, or add that tag to the training data."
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
        prefixes, names = dict.fromkeys(tags, "I"), {tag: tag for tag in tags}
        if has_prefixes(tags):
            for tag in filter(is_tag, tags):
                prefixes[tag], names[tag] = tag[0], tag[2:] or "entity"
        self.types = sorted({names[tag] for tag in tags if tag != OUTSIDE})
        self.type_of = np.array([-1 if tag == OUTSIDE else self.types.index(names[tag]) for tag in tags])
        self.stays_open = np.array([prefixes[tag] in "BIM" for tag in tags])
        self.continues = np.array([prefixes[tag] in "IMEL" for tag in tags])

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
