"""Telling a text file's encoding. A legacy one is accepted only if it alone gives plausible text.

General detectors always name a winner, and often the wrong one of two European code pages.
"""

import codecs
import re
from typing import IO

from samestep.errors import UserError

CHUNK = 2**20
MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
NO_TEXT = {b"PK\3\4": "a workbook or zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "compressed"}
ALPHABETS = {  # each language's letters beyond ASCII
    "cp1252": ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñªº", "áàâãçéêíóôõúªº", "àèéìòù", "åäöé", "åæøé", "àçéèíïóòúü"),
    "cp1250": ("ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"),
    "cp1254": ("çğıöşüâîû",),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
}
WESTERN = set("".join(ALPHABETS["cp1252"]) + "µ")
OTHERS = "gb18030, big5, shift_jis, euc_kr, cp1250, cp1251, cp1252 or mac_roman"


def detect(file: IO[bytes], name: str) -> str:
    head = file.read(4096)
    for mark, what in NO_TEXT.items():
        if head.startswith(mark):
            raise UserError(f"{name} is {what}, not text. Unpack it, or save it as CSV UTF-8.")
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    if head[:64].count(0) > len(head[:64]) / 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    file.seek(0)
    words: list[bytes] = []
    decoder, valid = codecs.getincrementaldecoder("utf-8")(), 0
    while len(words) < 20_000 and (chunk := file.read(CHUNK) + file.readline(CHUNK)):
        try:
            valid += len(chunk) - len(decoder.decode(chunk))
        except UnicodeDecodeError:
            decoder.reset()
            words += [word for word in chunk.split() if not word.isascii()]
    text = b" ".join(words).decode(errors="replace")
    broken = text.count("\ufffd")
    if not words or valid + sum(not letter.isascii() for letter in text) - broken >= broken:
        return "utf-8"  # A stray byte in it is then reported with its line.
    return _legacy(b" ".join(words), name)


def _legacy(sample: bytes, name: str) -> str:
    """`sample` holds words that are not ASCII."""
    fitting = [page for page in ALPHABETS if _one_language(sample, page)]
    plausible = {"gb18030": _chinese(sample), "cp1252": _western(sample) and ("cp1252" in fitting or not fitting)}
    found = [encoding for encoding in plausible if plausible[encoding]]
    if len(found) == 1:
        return found[0]
    raise UserError(
        f"{name} is not UTF-8, and its encoding is unclear. Save it as UTF-8, or set data.encoding, "
        f"probably to {' or '.join(found or fitting) or OTHERS}."
    )


def _decoded(sample: bytes, encoding: str) -> str:
    try:
        return sample.decode(encoding)
    except UnicodeDecodeError:
        return ""


def _one_language(sample: bytes, page: str) -> bool:
    text = _decoded(sample, page).lower()
    letters = {letter for letter in text if letter.isalpha() and not letter.isascii()}
    return bool(text) and any(letters <= set(alphabet) for alphabet in ALPHABETS[page])


def _western(sample: bytes) -> bool:
    """Other scripts come out as runs of accents, and other code pages as signs inside words."""
    text = _decoded(sample, "cp1252").lower()
    letters = [letter for letter in text if letter.isalpha() and not letter.isascii()]
    odd = re.findall(r"[à-ÿ]{3}|[a-z][\u0192\u201a\u2020\u2021\u02c6\u2030¡-©«-¬¯-³¶\xb8¹¼-¿]+[a-z]|[¡-ÿ]{4}", text)
    return bool(text) and len(odd) + sum(letter not in WESTERN for letter in letters) <= len(text.split()) / 50


def _chinese(sample: bytes) -> bool:
    """Nearly all of a Chinese text is in the common part of GB2312. Korean comes out in its first half only."""
    codes = [letter.encode("gb18030") for letter in _decoded(sample, "gb18030") if not letter.isascii()]
    common = [code for code in codes if len(code) == 4 or (code[1] > 0xA0 and code[0] <= 0xD7 and code[0] > 0xA0)]
    kana = sum(code[0] in (0xA4, 0xA5) for code in common)
    hanzi = [code[0] for code in common if len(code) == 2 and code[0] >= 0xB0]
    korean = len(hanzi) > 8 and max(hanzi) <= 0xC8
    return bool(codes) and len(common) - kana >= 0.85 * len(codes) and not korean
