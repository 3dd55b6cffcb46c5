"""Cheap tests that a crawled page is not in the wanted language, which spare it from being parsed."""

import functools
import re
import sys
from typing import Any

import numpy as np
import orjson
import re2

from jori.tasks.data.readers.records import is_utf8

_SCRIPTS = {
    language: script
    for script, languages in {
        r"\p{Hangul}": "ko",
        r"\p{Hiragana}|\p{Katakana}|\p{Han}": "ja",
        r"\p{Han}": "zh",
        r"\p{Cyrillic}": "ru uk be bg mk",
        r"\p{Arabic}": "ar fa ur",
        r"\p{Devanagari}": "hi mr ne",
        r"\p{Bengali}": "bn",
        r"\p{Hebrew}": "he",
        r"\p{Tamil}": "ta",
        r"\p{Thai}": "th",
    }.items()
    for language in languages.split()
}
# Languages in Latin script that CLD2 and fastText both tell from their neighbours, with their ISO 639-3 codes.
_IDENTIFIED = dict(
    zip(
        ["en", "de", "fr", "es", "it", "pt", "nl", "pl", "tr", "vi", "sv", "fi", "hu", "ro"],
        ["eng", "deu", "fra", "spa", "ita", "por", "nld", "pol", "tur", "vie", "swe", "fin", "hun", "ron"],
        strict=True,
    )
)
_REFERENCE = re.compile(rb"&#(?:[xX]0*([0-9a-fA-F]{3,6})|0*(\d{4,7}))")
_CLD2 = re.compile(rb"\nlanguages-cld2: *(\{.*\})")
_METADATA_BYTES = 8192


@functools.cache
def _letter(language: str) -> Any:
    return re2.compile(_SCRIPTS[language].encode())


def lacks_script(language: str, page: bytes) -> bool:
    """Whether the page has not one letter of the language's script, even in its markup or as a reference."""
    # UTF-16 and ISO-2022 write other scripts with the bytes of ASCII.
    if language not in _SCRIPTS or b"\0" in page[:4] or b"\x1b" in page:
        return False
    codes = np.frombuffer(page, np.uint8)
    beyond_ascii = codes[codes > 127].tobytes()
    if not is_utf8(beyond_ascii) or _letter(language).search(beyond_ascii):
        return False
    points = {
        int(hexadecimal, 16) if hexadecimal else int(decimal) for hexadecimal, decimal in _REFERENCE.findall(page)
    }
    letters = "".join(chr(point) for point in points if point <= sys.maxunicode)
    return not _letter(language).search(letters.encode(errors="ignore"))


def identified_as_other(language: str, header: str | None, following: bytes) -> bool:
    """Whether Common Crawl names up to three languages for the page, and this is not among them.

    It names them in a header, or in the metadata record that follows the page.
    """
    if language not in _IDENTIFIED:
        return False
    if header:
        return _IDENTIFIED[language] not in re.findall("[a-z]+", header.lower())
    head = following[:_METADATA_BYTES]
    if b"\nWARC-Type: metadata\r" not in head.partition(b"\n\r\n")[0] or not (found := _CLD2.search(head)):
        return False
    try:
        verdict = orjson.loads(found[1])
        named = [entry["code"] for entry in verdict["languages"]]
        return bool(verdict["reliable"] and named) and language not in named
    except (ValueError, KeyError, TypeError):
        return False
