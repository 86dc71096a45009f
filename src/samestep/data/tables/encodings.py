"""Asking chardet for a text file's encoding."""

from typing import IO

import chardet

# chardet's statistics end after this many bytes. Given more, it would name a code page without having seen an accent.
SAMPLE = 16_384
OTHERS = "utf-8, gb18030, big5, cp932, cp949, cp1250, cp1251, cp1252 or mac_roman"
# ISO-2022 is valid UTF-8 too. Windows has a superset of each of the others.
EXCLUDED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "shift_jis_2004", "euc_kr", "tis-620")


def detect(file: IO[bytes]) -> str:
    found = chardet.detect(
        file.read(SAMPLE + 1),  # By the byte too many, it knows that the last character may be cut.
        max_bytes=SAMPLE,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=EXCLUDED,
        compat_names=False,
    )["encoding"]
    return "utf-8" if found in (None, "ascii") else found
