"""Unicode's composed form, in linear time."""

import functools
import re
import unicodedata

_GRAPHEME_JOINER = "\u034f"


@functools.cache
def _crowded_marks() -> re.Pattern[str]:
    characters = map(chr, range(0x300, 0x1F000))
    marks = "".join(c for c in characters if unicodedata.combining(unicodedata.normalize("NFD", c)[0]))
    return re.compile(f"[{marks}]{{30}}(?=[{marks}])")


def nfc(text: str) -> str:
    if unicodedata.is_normalized("NFC", text):
        return text
    # Sorting a run of combining marks is quadratic, so runs are broken up as Unicode's stream-safe format says.
    return unicodedata.normalize("NFC", _crowded_marks().sub(rf"\g<0>{_GRAPHEME_JOINER}", text))
