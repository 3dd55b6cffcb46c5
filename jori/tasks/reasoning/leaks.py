"""Finds where a text speaks of what the student will not see: the caption, or an object's box."""

import re

_NUMBER = r"\d{1,5}(?:\.\d{1,6})?"
_COORDINATES = re.compile(
    rf"[\[(] ?{_NUMBER}(?:, ?{_NUMBER}){{3}} ?[\])]|[\[(] ?0?\.\d{{1,6}}, ?0?\.\d{{1,6}} ?[\])]"
    rf"|\b[xy][12]? ?[=≈] ?0?\.\d"
    r"|\b(?:bounding[ -]?box(?:es)?|b-?box(?:es)?|coordinates|(?:given|provided|marked|highlighted) (?:box|region))\b"
    r"|바운딩|경계 ?(?:상자|박스)|좌표|(?:주어진|표시된|제공된) (?:상자|박스|영역)",
    re.IGNORECASE,
)
_CAPTION = re.compile(
    r"\b(?:caption(?:s|ed)?|descriptions?|describe[sd]|mention(?:s|ed)?|as stated|(?:i am|i'm|we are|we're) told"
    r"|(?:object|given|provided) (?:list|tags?|information|details)|annotations?"
    r"|(?:can(?:no|')t|do(?:n't| not)|unable to) (?:actually |really )?see the (?:image|picture|photo))\b"
    r"|캡션|설명(?:문|글|에|을 보|에서|대로|되어|된| 속)|묘사(?:에|되|된|하고)|언급|주어진 (?:정보|목록)",
    re.IGNORECASE,
)
# These may also be about writing that is in the image.
_OF_A_TEXT = re.compile(
    r"\b(?:the (?:text|passage|prompt)|it) (?:also |only )?(?:says|states|specifies)\b"
    r"|\baccording to the (?:text|passage)\b|(?:글|텍스트|지문)에(?:는|서| 따르면)",
    re.IGNORECASE,
)
_ABOUT_WRITING = re.compile(
    r"\b(?:text|words?|letters?|written|writing|says?|reads?|sign|label|logo|title|printed)\b|글자|글씨|문구|적[힌혀]|쓰[인여]|간판|표지판",
    re.IGNORECASE,
)


def leak_in(text: str, question: str = "") -> str | None:
    """Whole words only, since a texture is no text and a box of apples no bounding box."""
    if _COORDINATES.search(text):
        return "mentions_box"
    if _CAPTION.search(text) or (_OF_A_TEXT.search(text) and not _ABOUT_WRITING.search(question or text)):
        return "mentions_caption"
    return None
