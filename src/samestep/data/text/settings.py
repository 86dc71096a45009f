"""The keys of `data` that the reader of pairs and triplets takes."""

from typing import Annotated

from samestep.data.settings import TextSettings
from samestep.settings import Name, key

Names = Annotated[list[Name], "a list of names"]


class PairSettings(TextSettings):
    """The type of `config.data` for embedding models. It adds keys such as `data.anchor_column` to `TextSettings`."""

    _in_every_config = False
    anchor_column: Name = key("anchor", "The column that holds the text to search with, such as a question")
    positive_column: Name = key("positive", "The column that holds the text which the anchor should find")
    negative_column: Name | Names | None = key(
        None,
        "The column or columns of texts which the anchor should not find. null: negative, or negative_1, negative_2 "
        "and so on, if the table has them. []: none",
    )
