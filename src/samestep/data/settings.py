"""The keys of `data` that the readers take, and the section `shard`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ByteSize, Field, TypeAdapter

from samestep.settings import (
    FREE,
    RECORDED,
    TRAINING,
    Auto,
    Count,
    Location,
    Name,
    Options,
    Probability,
    Settings,
    Share,
    Whole,
    key,
)


class _Bytes(ByteSize):
    byte_string_re = re.compile(r"(\d*\.?\d+) *([a-z]+)?$", re.IGNORECASE)  # pydantic's own reads 1,5GB as 1 byte.


def parse_size(size: object) -> int | None:
    """Bytes, from a number or from text such as 500GB or 2TiB."""
    return None if size is None else int(TypeAdapter(_Bytes).validate_python(size))


def _a_size(size: object) -> object:
    if not parse_size(size):
        raise ValueError(size)
    return size


def _ascending(ends: list[float]) -> list[float]:
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise ValueError(ends)
    return ends


def _one_or_three(bands: list[int]) -> list[int]:
    if len(bands) not in (1, 3):
        raise ValueError(bands)
    return bands


Range = Annotated[list[float], AfterValidator(_ascending), "a low and a high value such as [0,4095]"]
Bands = Annotated[list[Whole], AfterValidator(_one_or_three), "one or three positions from 0, such as [3,2,1]"]
Size = Annotated[int | float | str, AfterValidator(_a_size), "a size such as 500GB"]
Separator = Annotated[str, Field(pattern=r"^(.|tab|\\t)$"), "one character or tab"]
Length = Annotated[Count, Field(ge=3), "a whole number from 3 up"]
Folds = Annotated[Count, Field(ge=2), "a whole number from 2 up"]
Cells = Annotated[list[Name], "a list of cells such as [NA,-1]"]
Patterns = Annotated[str | list[str], "a pattern such as train-*.csv, or a list of them"]


OUR_CROP = "data.train_transform._target_=None"


class SourceSettings(Settings):
    root: Location | None = key(
        None, "Where your data is, as a path or an fsspec URL. null: the task's built-in data", FREE
    )
    cache_dir: Location | None = key(
        None, "A folder on the node's own disk in which to cache images, shards and tokens", FREE
    )
    encoding: str | None = key(None, "A table's text encoding. null: detected", FREE)
    separator: Separator | None = key(None, "What separates a table's cells. null: detected", FREE)
    quoted: bool | None = key(
        None, "Whether quotation marks enclose a table's cells. null: yes in a CSV, and detected in a TSV", FREE
    )
    sheet: Name | None = key(None, "The sheet to read from a workbook. null: the one that has the needed columns", FREE)
    label_column: Name = key(
        "label", "The column that holds the label. For multi-label data, it may also be a list of 0/1 columns"
    )
    label_separator: Name | None = key(
        None, "What separates the labels in one cell, such as a comma or space", only="task.problem=multilabel"
    )
    missing_labels: Cells | None = key(
        None,
        "The cell values that mean that a label is missing. []: every value is a label. null: a doubtful "
        "value is an error",
        FREE,
    )
    exact_labels: bool = key(
        False, "Treat labels as different even if only their case, or the spelling of a number, differs", FREE
    )
    decimal: Literal["point", "comma"] | None = key(
        None, "The decimal mark in the target column. null: detected", FREE, only="task.problem=regression"
    )
    header: bool = key(
        True, "Whether a table's first row names its columns. If not, give columns by position, from 0", FREE
    )
    train_files: Patterns | None = key(
        None, "The tables within data.root to train on. null: found by their names", FREE
    )
    val_files: Patterns | None = key(
        None, "The tables to validate on. null: found by their names. []: none, so a hold-out is used", FREE
    )
    test_files: Patterns | None = key(None, "The tables to test on. null: found by their names. []: none", FREE)
    config_name: Name | None = key(
        None, "Which of the configs in a Hugging Face data set's README.md to read. null: its default one", FREE
    )
    train_on_all_rows: bool = key(
        False,
        "When a split is turned off, as by data.val_files=[], train also on the rows whose split column names it",
        FREE,
    )


class FoldSettings(Settings):
    _in_every_config = False
    folds: Folds | None = key(None, "The number of folds for cross-validation, which takes the place of the hold-out")
    fold: Whole | None = key(None, "The fold that this job validates on, counted from 0")
    group_column: Name | None = key(
        None,
        "A column such as a patient's id. Rows that share its value are never divided between training and validation",
    )


class HoldOutSettings(FoldSettings):
    _in_every_config = True
    val_fraction: Share = key(0.1, "The share of the training data that is held out if there is no validation split")
    split_seed: int = key(0, "The seed that chooses the hold-out or the folds. They do not change with the run's seed")


class FurtherSetSettings(Settings):
    _in_every_config = False
    val_sets: Options = key(
        {},
        "Further validation sets by name, each a table or a folder within data.root, as in `{legal: legal.csv}`. "
        "They are scored as val/legal/loss and so on",
        FREE,
    )


def named_sets(data: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """The patterns of data.val_sets by name, without the sets that null has turned off."""
    return {name: patterns for name, patterns in (data.get("val_sets") or {}).items() if patterns is not None}


class AugmentationSettings(Settings):
    _in_every_config = False
    mirror: bool = key(True, "Whether augmentation swaps left and right in half of the images", TRAINING, only=OUR_CROP)
    train_transform: Options = key(
        {},
        "Your own transform of a PIL image for training, named by `_target_`. It replaces the built-in augmentation",
        TRAINING,
    )
    eval_transform: Options = key(
        {}, "Your own transform for evaluation and prediction, named by `_target_`. It replaces the centre crop"
    )


class ImageSettings(SourceSettings, AugmentationSettings):
    """The type of `config.data` for the readers of images. Its keys are attributes, as in `data.image_size`."""

    _in_every_config = True
    image_size: Count | None = key(
        224, "The side of the model's input in pixels. null: the size that its weights were trained at"
    )
    augment: Literal["none", "basic", "strong"] = key(
        "none",
        "How training images are varied. basic: a random crop and flip. strong: TrivialAugment as well",
        TRAINING,
        only=OUR_CROP,
    )
    random_erasing: Probability = key(
        0.0, "The share of training images in which a random rectangle is blanked", TRAINING, only=OUR_CROP
    )
    image_column: Name | None = key(
        None, "The column that holds an image's bytes, path or id. null: one with a usual name, such as image or path"
    )
    pixel_range: Range | None = key(
        None, "The values of black and white in images of more than 8 bits. null: found from the training images"
    )
    bands: Bands | None = key(None, "Which bands or pages of a TIFF to read as grey, or as red, green and blue")
    skip_bad_images: bool = key(False, "Count and skip an unreadable image instead of stopping", RECORDED)
    cache_limit: Size | None = key(
        None, "The most disk space for cached images. null: until the disk is nearly full", FREE
    )
    shard_streams: Count | Auto = key(
        "auto",
        "The number of groups of shards that are read side by side. A multiple of the number of nodes is best",
        TRAINING,
    )
    shard_window: Count | Auto = key("auto", "How many shards each of those groups shuffles together", TRAINING)


class TextSettings(SourceSettings):
    """The type of `config.data` for the readers of texts. Its keys are attributes, as in `data.text_column`."""

    max_length: Length | Auto | None = key(
        256,
        "The most tokens that the model is given at once. auto: the model's limit, up to 4,096. null: "
        "the model's limit",
    )
    text_column: Name = key("text", "The column that holds the text")
    text_pair_column: Name | None = key(None, "The column that holds the second sentence of a pair")
    sentence_column: Name | None = key(
        None,
        "In a table with one word in each row, the column or columns that identify its sentence. null: "
        "one with a usual name, such as sentence_id",
    )


class ChatSettings(TextSettings):
    """The type of `config.data` for language models. It adds keys such as `data.messages_column` to `TextSettings`."""

    _in_every_config = False
    messages_column: Name = key("messages", "The column that holds a chat")
    prompt_column: Name = key("prompt", "The column that holds a prompt")
    completion_column: Name = key("completion", "The column that holds the prompt's completion")
    named_columns: list[str] = key(
        [],
        "You do not set this. It records the columns that the command line named, which are preferred to others",
        FREE,
    )


class DataModuleSettings(Settings):
    _in_every_config = False
    _target_: Name | None = key(
        None,
        "The import path of your LightningDataModule, or of a function that returns loaders. null: use the module's "
        "own loaders",
    )
    options: Options = key({}, "The arguments of your LightningDataModule or function")


class PackingSettings(Settings):
    size: Size | None = key(None, "The size of one shard. null: a 256th of the split, and at most 1GB")
    workers: Count | Auto = key("auto", "The number of processes that write shards. auto: one for each core")
