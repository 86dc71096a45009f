"""What the outputs of a trained head stand for, and which of them a label is."""

import contextlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from samestep.data.tables.spellings import folded_label, normal_label
from samestep.formats import Entry

HUB_PROBLEMS = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
DESCRIBED = ("model.safetensors", "pytorch_model.bin")  # If a folder has one, its config.json is about no other file.
TAGS = "tags"  # in the place of a task.problem, for a head that labels each word
DIGITS = 10  # Up to this many numbers have one order, whether they are sorted by value or as text.


class HeadNames(NamedTuple):
    size: int
    spellings: Sequence[Sequence[str]] = ()  # Each has a name for every output. A bare state dict has none.
    problem: str | None = None  # that it was trained for
    scale: Sequence[float] | None = None  # of a regression's target

    @classmethod
    def of(cls, spellings: Sequence[Sequence[str]], problem: str | None = None) -> Self | None:
        return cls(len(spellings[0]), spellings, problem) if spellings else None

    @classmethod
    def of_run(cls, saved: Mapping[str, Any]) -> Self | None:
        """From a checkpoint."""
        card, task = Entry.of(saved).card, Entry.of(saved).config["task"]
        names = [str(label) for label in card.get("labels") or ()]
        return cls(len(names), [names], task.get("problem"), card.get("scale")) if names else None

    @classmethod
    def of_hub(cls, config: Mapping[str, Any]) -> Self | None:
        """From a transformers config.json, which leaves out the names if they are two placeholders."""
        by_number = config.get("id2label") or dict(enumerate(placeholders(2)))
        names = [str(by_number[number]) for number in sorted(by_number, key=int)]
        classes = " ".join(config.get("architectures") or ())
        if "Classifi" not in classes and names == placeholders(len(names)):
            return None
        if "ForTokenClassification" in classes:
            return cls.of([names], TAGS)
        usual = "regression" if len(names) == 1 else None
        return cls.of([names], HUB_PROBLEMS.get(config.get("problem_type", ""), usual))

    @classmethod
    def beside(cls, weights: Path) -> Self | None:
        """From the config.json of an export, of transformers or of timm that lies beside the file."""
        if weights.name not in DESCRIBED and any(weights.with_name(name).exists() for name in DESCRIBED):
            return None
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):  # any program's
            about = json.loads(weights.with_name("config.json").read_bytes())
            if "preprocessing" in about:
                return cls.of([about["labels"]], about.get("problem", "multiclass"))
            if about.get("label_names"):
                return cls.of([list(about["label_names"])])
            return cls.of_hub(about)
        return None

    @property
    def are_numbered(self) -> bool:
        return all(list(names) == placeholders(self.size) for names in self.spellings)

    def spelt_for(self, labels: Sequence[str]) -> list[str]:
        """The spelling that has most of the labels. Numbered outputs are the labels only if those are their numbers."""
        numbers = [str(number) for number in range(self.size)]
        if self.are_numbered and set(labels) == set(numbers) and (self.spellings or self.size <= DIGITS):
            return numbers
        return list(max(self.spellings, key=lambda names: len(find_outputs(labels, names)), default=[]))

    def advice(self, labels: Sequence[str]) -> str:
        """For labels that are not found."""
        names = self.spelt_for(labels)
        state = "have no names" if self.are_numbered else f"are {listed(names)}"
        has_example = self.size == len(labels) <= 12 and not find_outputs(labels, names)
        example = f", as in 'model.output_names=[{','.join(labels)}]'" if has_example else " with model.output_names"
        return f"Its {self.size:,} outputs {state}. If they stand for your labels, name each in its order{example}."


def placeholders(count: int) -> list[str]:
    return [f"LABEL_{number}" for number in range(count)]


def find_outputs(labels: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The position of each label that one of the names spells best: exactly, as equal Unicode, or in another case."""
    found: dict[str, int] = {}
    distinct = dict.fromkeys(labels)
    for spell in (_loosely, normal_label, str):
        positions = defaultdict(list)
        for position, name in enumerate(names):
            positions[spell(name)].append(position)
        found |= {label: alike[0] for label in distinct if len(alike := positions[spell(label)]) == 1}
    return found


def _loosely(name: str) -> str:
    return folded_label(unicodedata.normalize("NFKC", name.strip()))


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in names[:most]) + rest
