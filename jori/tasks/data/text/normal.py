"""Unicode's composed form, in linear time."""

import unicodedata

import re2

_CROWDED_MARKS = re2.compile(r"\p{M}{30}")
_GRAPHEME_JOINER = "\u034f"


def nfc(text: str) -> str:
    if unicodedata.is_normalized("NFC", text):
        return text
    # Sorting a run of combining marks is quadratic, so runs are broken up as Unicode's stream-safe format says.
    return unicodedata.normalize("NFC", _CROWDED_MARKS.sub(lambda run: run.group() + _GRAPHEME_JOINER, text))
