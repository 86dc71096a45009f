"""How labels are spelled: which spellings are one label, and which stand for none."""

import json
import re
import unicodedata
from collections.abc import Iterable

# What programs write in place of a missing value, and what they write that may also be a word or a sign.
ERROR = re.compile(r"#N/A|#NV|#[A-Z/0]+[!?]|NaN|nan|NAN|<NA>|\\N")
GAP = re.compile(r"(?i:n/?a|n\.a\.|null|nil)|None|[-.?\u2013\u2014]|--")


def normal_label(label: str) -> str:
    """The one spelling of equal Unicode and of equal whole numbers. Codes such as 01 and 1.10 stay as they are."""
    whole = re.fullmatch(r"(-?\d+)\.0*", label)
    return whole[1] if whole else unicodedata.normalize("NFC", label)


def folded_label(label: str) -> str:
    """The same in any letter case, for matching a model's names to the data's."""
    return normal_label(normal_label(label).casefold())


def if_missing(cells: Iterable[object]) -> str:
    """A sentence for an error, if any of the cells looks like a missing value."""
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    gaps = [text for text in texts if ERROR.fullmatch(text) or GAP.fullmatch(text) or normal_label(text) in ("", "-1")]
    listed = json.dumps(gaps, separators=(",", ":"))
    return f" If that stands for no label, set 'data.missing_labels={listed}'." if gaps else ""
