"""The keys of `data` that the readers take, and the section `shard`."""

import re
from typing import Annotated, Literal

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
    root: Location | None = key(None, "The data, as a path or an fsspec URL. null: the task's embedded data", FREE)
    cache_dir: Location | None = key(None, "A folder on the node's own disk for images, shards and tokens", FREE)
    encoding: str | None = key(None, "A table's text encoding. null: detected", FREE)
    separator: Separator | None = key(None, "What separates a table's cells. null: detected", FREE)
    quoted: bool | None = key(None, "Whether quotes enclose cells. null: yes in a CSV, detected in a TSV", FREE)
    sheet: Name | None = key(None, "The name of a workbook's sheet. null: the one that has the columns", FREE)
    label_column: Name = key("label", "The column that holds the label. Multi-label: or a list of 0/1 columns")
    label_separator: Name | None = key(
        None, "What separates the labels in one cell, such as a comma or space", only="task.problem=multilabel"
    )
    missing_labels: Cells | None = key(
        None, "Label cells that stand for no label, such as [NA,-1]. []: none. null: refused where in doubt", FREE
    )
    exact_labels: bool = key(False, "Keep labels apart that differ only in case, or in how a number is written", FREE)
    decimal: Literal["point", "comma"] | None = key(
        None, "The targets' decimal mark. null: as the numbers show", FREE, only="task.problem=regression"
    )
    header: bool = key(True, "Whether a table has a header. If not, the column keys take positions, from 0", FREE)
    train_files: Patterns | None = key(None, "The training tables within data.root. null: found by name", FREE)
    val_files: Patterns | None = key(None, "The same for validation. []: none, so some samples are held out", FREE)
    test_files: Patterns | None = key(None, "The same for the test split", FREE)
    config_name: Name | None = key(None, "One of the configs in a hub data set's README.md. null: the default", FREE)
    train_on_all_rows: bool = key(
        False, "Train also on the rows of one table for all splits that name another split", FREE
    )


class FoldSettings(Settings):
    _in_every_config = False
    folds: Folds | None = key(
        None, "Cross-validation: the parts into which the training split is cut, in place of the hold-out"
    )
    fold: Whole | None = key(None, "The part that this job validates on, counted from 0")
    group_column: Name | None = key(None, "A column, such as the patient, whose values stay in one fold or hold-out")


class HoldOutSettings(FoldSettings):
    _in_every_config = True
    val_fraction: Share = key(0.1, "The share that is held out when there is no validation split")
    split_seed: int = key(0, "Chooses the held-out samples or the folds, which runs with different seeds share")


class AugmentationSettings(Settings):
    _in_every_config = False
    mirror: bool = key(True, "Whether augmentation swaps left and right in half of the images", TRAINING, only=OUR_CROP)
    train_transform: Options = key(
        {}, "A callable on a PIL image, by `_target_`, in place of our augmentation", TRAINING
    )
    eval_transform: Options = key({}, "The same in place of our centre crop, for evaluation and prediction")


class ImageSettings(SourceSettings, AugmentationSettings):
    _in_every_config = True
    image_size: Count | None = key(224, "The side of the model's input in pixels. null: that of its weights")
    augment: Literal["none", "basic", "strong"] = key(
        "none", "The augmentation of training images", TRAINING, only=OUR_CROP
    )
    random_erasing: Probability = key(
        0.0, "The share of training images that lose a rectangle", TRAINING, only=OUR_CROP
    )
    image_column: Name | None = key(None, "The column of an image's bytes, path or id. null: image, path or the like")
    pixel_range: Range | None = key(None, "Black and white in images of more than 8 bits. null: found from train")
    bands: Bands | None = key(None, "The bands or pages of a TIFF that are grey, or red, green and blue")
    skip_bad_images: bool = key(False, "Count and skip an unreadable image instead of stopping", RECORDED)
    cache_limit: Size | None = key(None, "The most images to cache. null: until the disk is nearly full", FREE)
    shard_streams: Count | Auto = key("auto", "Groups of shards read at once; best a multiple of the nodes", TRAINING)
    shard_window: Count | Auto = key("auto", "The shards that each stream shuffles together", TRAINING)


class TextSettings(SourceSettings):
    max_length: Length | Auto | None = key(
        256, "The most tokens of a text. auto: the model's limit, up to 4,096. null: the model's limit"
    )
    text_column: Name = key("text", "The column that holds the text")
    text_pair_column: Name | None = key(None, "The column that holds the second sentence of a pair")
    sentence_column: Name | None = key(
        None, "Entities with a word in each row: the column, or columns, of its sentence. null: sentence_id or the like"
    )


class ChatSettings(TextSettings):
    _in_every_config = False
    messages_column: Name = key("messages", "The column that holds a chat")
    prompt_column: Name = key("prompt", "The column that holds a prompt")
    completion_column: Name = key("completion", "The column that holds the prompt's completion")
    named_columns: list[str] = key([], "Filled in for you: the columns that the command names, which come first", FREE)


class DataModuleSettings(Settings):
    _in_every_config = False
    _target_: Name | None = key(None, "task=lightning: the LightningDataModule. null: the module's own loaders")
    options: Options = key({}, "task=lightning: the arguments of the LightningDataModule")


class PackingSettings(Settings):
    size: Size | None = key(None, "The size of a shard. null: a 256th of the split, at most 1GB")
    workers: Count | Auto = key("auto", "The processes that pack. auto: one for each core")
