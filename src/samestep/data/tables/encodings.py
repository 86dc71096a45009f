"""Asking chardet for a text file's encoding."""

from functools import partial
from typing import IO

import chardet

from samestep.errors import UserError

SAMPLE = 200_000  # bytes, as many as chardet looks at
OTHERS = "utf-8, gb18030, big5, cp932, cp949, cp1250, cp1251, cp1252 or mac_roman"


def detect(file: IO[bytes], name: str) -> str:
    """chardet gets the lines that can tell. A file's first accent may come late, and ASCII fits any encoding."""
    sample = bytearray()
    for line in iter(partial(file.readline, 4096), b""):
        if not line.isascii() or b"\0" in line:  # UTF-16 can be all ASCII bytes.
            sample += line
            if len(sample) > SAMPLE:
                break
    found = chardet.detect(
        sample, prefer_superset=True, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False
    )
    if not found["encoding"]:
        raise UserError(
            f"{name} is not text but {found['mime_type']}, such as a workbook or an archive. "
            "Save it as CSV UTF-8, or give it the suffix of its compression."
        )
    return found["encoding"]
