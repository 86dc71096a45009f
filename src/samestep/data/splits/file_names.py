"""What a data file's name says: its format, its split, and its place among numbered parts."""

import posixpath
import re
from typing import NamedTuple

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")  # These give way to any other table.
ALSO = (".txt", ".tab", ".json", ".ndjson", ".arrow", *WORKBOOKS)  # These give way to their namesakes in FORMATS.
EXPORTS = (*FORMATS, ".json", ".ndjson", ".arrow")  # as programs write tables
HEIC = (".heic", ".heif", ".hif")
IMAGES = (*(f".{kind}" for kind in "jpg jpeg jpe jfif png bmp gif webp avif tif tiff ppm pgm".split()), *HEIC)  # noqa: SIM905
# A word and its tag on each line. Only token classification reads these. CoNLL-2003 has eng.train and eng.testa.
CONLL = (".conll", ".conll03", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes", ".train", ".testa", ".testb")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
UNREAD = (".numbers", *COMPRESSED)  # A split in one of these must not go unnoticed.
NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test", "testing")}
SPLIT_OF = {name: split for split, names in NAMES.items() for name in names}
FILLERS = ("set", "data", "dataset", "split")  # test_set.csv is test.csv
# What the Hugging Face hub, `save_to_disk` and Kaggle put beside the data.
BOOKKEEPING = re.compile(
    r"(state|dataset_(dict|infos?)|dataset-metadata)\.json|(cache-.*|indices)\.arrow|(readme|licen[cs]e)(\.(txt|md))?",
    re.IGNORECASE,
)
PART = re.compile(
    rf"(?P<family>|.*?(?:{'|'.join(SPLIT_OF)})|.*?(?=[-_. ]))[-_. ]?(?:part|shard|chunk)?[-_.]?(?P<number>\d{{1,9}})"
    r"(?:[-_]of[-_](?P<total>\d{1,9})(?:-[0-9a-f]+)?)?"
)


class FileName(NamedTuple):
    name: str
    suffix: str  # of the format
    compression: str
    family: str  # the stem without the number of a part
    number: int | None
    total: int | None  # from train-00000-of-00004
    split: str | None
    other_words: tuple[str, ...]  # beside the split's, as `sft` in train_sft


def parse(name: str) -> FileName:
    path = name
    if name.startswith(("http://", "https://")):  # A signed URL has a query.
        path = name.partition("?")[0]
    stem, suffix = posixpath.splitext(re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", posixpath.basename(path)).lower())
    compression = ""
    if suffix in COMPRESSED and stem.endswith(FORMATS + ALSO + CONLL):
        compression = suffix
        stem, suffix = posixpath.splitext(stem)
    family, number, total = stem, None, None
    if part := PART.fullmatch(re.sub(r"^(part-\d+)-.*", r"\1", stem)):  # Spark adds an id of its job.
        family, number = part["family"], int(part["number"])
        total = int(part["total"]) if part["total"] else None
    words = re.findall(r"[^\W_]+", family)
    splits = {SPLIT_OF[word] for word in words if word in SPLIT_OF}
    split = splits.pop() if len(splits) == 1 else None
    other_words = tuple(word for word in words if word not in SPLIT_OF and word not in FILLERS)
    return FileName(name, suffix, compression, family, number, total, split, other_words)


def table_suffix(name: str) -> str:
    """The format's suffix, such as .jsonl for train.jsonl.gz."""
    return parse(name).suffix


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def starts_with_split(name: str) -> bool:
    """As train.csv and dev.en.tsv do."""
    return name.lower().partition(".")[0] in SPLIT_OF


def is_plain(path: str, root: str) -> bool:
    """Whether it lies directly in the root, and starts with a split's name."""
    name = posixpath.relpath(path, root)
    return "/" not in name and starts_with_split(name)


def in_order(names: list[str]) -> list[str]:
    """part2 comes before part10, and train.csv before train-2.csv."""

    def key(name: str) -> tuple[str, str, int, str]:
        found = parse(name)
        return posixpath.dirname(name), found.family, -1 if found.number is None else found.number, name

    return sorted(names, key=key)
