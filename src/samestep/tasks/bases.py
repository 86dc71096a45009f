"""What several built-in tasks share: a length limit for texts, and outputs that a trained head has named."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from samestep.batching.loader import Step
from samestep.checkpoint.heads import Heads, TrainedHead
from samestep.data.samples import origin
from samestep.data.text.samples import INPUT_TRUNCATED, Texts, are_truncated
from samestep.engine.head_names import TAGS, HeadNames, find_outputs, listed
from samestep.engine.protocols import read_and_inspect
from samestep.engine.settings import FirstWeights
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.tasks.settings import BuiltInConfig

if TYPE_CHECKING:  # An image job needs no transformers.
    from samestep.models.text import TextModel

# Entries of the card by which a run departs from the defaults. It keeps them when it is resumed.
KEPT = (
    "auto_length",  # what data.max_length=auto stands for
    "keeps_unanswered",  # Rows without an answer are samples.
    "balancing_loss",  # False: a mixture of experts gets none.
    "keeps_format",  # The rows are read in the card's format, whatever other columns they have.
    "date",  # what a chat template prints as today's
)


class TextTask(Task):
    config: BuiltInConfig
    chose_length = False  # whether data.max_length was left to the model

    def continue_from(self, card: dict[str, Any]) -> None:
        self.card |= {name: card[name] for name in KEPT if name in card}
        if "auto_length" in card and self.config.data.max_length == "auto":
            self.config.data["max_length"] = card["auto_length"]
        super().continue_from(card)

    def settle_length(self, source: "TextModel") -> None:
        """Replace `auto` in the run's config, so that checkpoints record the number."""
        if self.config.data.max_length == "auto":
            self.config.data["max_length"] = source.limit("auto")
            self.chose_length = True

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        columns = super().predict_step(step)
        samples = self.trainer.datamodule.splits["predict"]  # type: ignore[attr-defined]
        if columns and isinstance(origin(samples), Texts):  # A subclass may read its inputs in a way of its own.
            columns[INPUT_TRUNCATED] = are_truncated(samples, columns["id"]).tolist()
        return columns


class NamedOutputs(Task):
    def __init__(self, config: Any, card: dict[str, Any] | None = None) -> None:
        super().__init__(config, card)
        self.has_trained_labels = "labels" in self.card  # They are a model's, and not taken from the data

    @property
    def problem_name(self) -> str:
        return self.card.get("problem", "multiclass")

    def respelt(self, found: list[str]) -> list[str]:
        """The data's labels as a trained model spells them. One that it lacks stays as it is."""
        if not self.has_trained_labels:
            return found
        labels = self.card["labels"]
        outputs = find_outputs(found, labels)
        return [labels[outputs[label]] if label in outputs else label for label in found]

    def prepare_baseline(self, with_data: bool) -> Iterator[str]:
        """The card gets the names of the trained head, which must have all of the data's labels."""
        is_regression = self.problem_name == "regression"
        refusal = self._read_labels() if with_data and not is_regression else None  # A builder may need the card.
        heads = Heads(self, FirstWeights.of(self.config), trains=False)
        head = heads.find()
        if head:
            self._check_problem(head.names.problem)
        if is_regression:
            self.card["labels"] = ["target"]  # With that, no scale is taken from the data.
            if head and head.names.scale:
                self.card["scale"] = head.names.scale
        elif with_data:
            self._match_data(heads, head, refusal)
        elif not head:
            self._match_data(heads, head, self._read_labels())
        elif head.names.spellings:
            self.card["labels"] = list(head.names.spellings[0])
        else:
            self.card["labels"] = [str(number) for number in range(head.names.size)]
            yield "note     the classes are numbered. To name them, set model.output_names"
        self.has_trained_labels = True

    def _check_problem(self, trained: str | None) -> None:
        if trained in (None, self.problem_name):
            return
        fix = f"task.problem={trained}"
        if trained == TAGS:
            fix = "task=token_classification"
        elif self.problem_name == TAGS:
            fix = f"task=text_classification {fix}"
        raise UserError(f"the model was trained for another problem than this. Set {fix}.")

    def _match_data(self, heads: Heads, head: TrainedHead | None, refusal: UserError | None) -> None:
        if refusal:  # Data with a single class gives a new model no labels, but a trained one can be scored on it.
            if head and any(map(self._can_read_as, head.names.spellings)):
                return
            raise refusal
        labels = self.card["labels"]
        head = head or heads.built_in(len(labels))
        if not head:  # The runner will name the layer that is not trained.
            return
        names = head.names.spelt_for(labels)
        outputs = find_outputs(labels, names)
        self.card["labels"], self.has_trained_labels = names, True
        missing = [label for label in labels if label not in outputs]
        if missing and not (outputs and set(missing).isdisjoint(names) and self._can_read_as(names)):
            raise UserError(
                f"{head.source} has no output named {listed(missing, 5)}, so it could only guess. "
                f"{head.names.advice(labels)} Otherwise train it, and give that run as ckpt_path."
            )

    def _read_labels(self) -> UserError | None:
        """From the first split that there is. Returns what is wrong with it."""
        try:
            if any(read_and_inspect(self, split) for split in ("train", "val", "test")):
                return None
        except UserError as error:
            return error
        return UserError(f"data.root={self.config.data.root} has no split from which to take the labels.")

    def _can_read_as(self, names: Sequence[str]) -> bool:
        """The data may declare a label that no sample has, as each type of entity gets every prefix."""
        self.card["labels"], self.has_trained_labels = list(names), True
        return not self._read_labels()


class HubOutputs(NamedOutputs):
    """For a task whose `source` is a TextModel."""

    source: Any

    def build_with_labels(self, auto_class: str, pretrained: bool) -> nn.Module:
        labels = dict(enumerate(self.card["labels"]))
        fields = {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
        return self.source.build(auto_class, pretrained, fields)

    def published_head(self) -> HeadNames | None:
        return HeadNames.of_hub(self.source.files.published | self.config.model.options.plain())
