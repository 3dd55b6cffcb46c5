"""Finds where a text speaks of what the student will not see: the caption, or an object's box."""

import re

_NUMBER = r"\d{1,5}(?:\.\d{1,6})?"
_COORDINATES = re.compile(
    rf"[\[(] ?{_NUMBER}(?:, ?{_NUMBER}){{3}} ?[\])]|[\[(] ?0?\.\d{{1,6}}, ?0?\.\d{{1,6}} ?[\])]"
    r"|\b[xy][12]? ?(?:[=≈]|from|is|of) ?0?\.\d|\b0\.\d{1,3}(?: to | ?[-–~] ?|에서 |부터 )0\.\d"
    r"|\b(?:bounding[ -]?box(?:es)?|b-?box(?:es)?|coordinates|(?:given|provided|marked|highlighted) (?:box|region)"
    r"|(?:its|their) box(?:es)? (?:spans?|covers?|starts?|overlaps?|extends?))\b"
    r"|바운딩|경계 ?(?:상자|박스)|좌표|(?:주어진|표시된|제공된) (?:상자|박스|영역)",
    re.IGNORECASE,
)
_CAPTION = re.compile(
    r"\b(?:caption(?:s|ed)?|descriptions?|describe[sd]|mention(?:s|ed)?|(?:as|is|was) (?:stated|specified)"
    r"|(?:i am|i['’]m|we are|we['’]re) told|the user (?:said|says|states?d?|gave|provided|wrote|told)"
    r"|(?:object|given|provided) (?:list|tags?|information|details|text)|annotations?"
    r"|(?:information|details|text) (?:provided|given)"
    r"|(?:can(?:no|['’])t|do(?:n['’]t| not)|unable to) (?:actually |really )?(?:see|view) the "
    r"(?:image|picture|photo))\b"
    r"|캡션|설명(?:문|글|에|을|대로|되어|된| 속)|묘사(?:에|되|된|하고)|언급|(?:주어진|제공된) (?:정보|목록|내용)",
    re.IGNORECASE,
)
# The same words, said of the question, its options or the thinking so far.
_INNOCENT = re.compile(
    r"\b(?:best|correctly|accurately|which|that) describes|\bbest description"
    r"|\b(?:question|options?|choices?|option \(?[A-D]\)?|I|we) (?:also |only |just )?(?:mention(?:s|ed)?|describe[sd])"
    r"|\b(?:mentioned|described|stated|specified) (?:in (?:the )?(?:question|options?)|earlier|before|above)"
    r"|(?:문제|질문|보기|앞)(?:에서|서|에|가|이) (?:언급|묘사|설명)|설명(?:으로|한 것)",
    re.IGNORECASE,
)
# These may also be about writing that is in the image.
_OF_A_TEXT = re.compile(
    r"\b(?:the (?:text|passage|prompt)|it) (?:also |only )?(?:says|states|specifies|indicates|notes)\b"
    r"|\b(?:according to|in|from) the (?:text|passage)\b|(?<![가-힣])(?:글|텍스트|지문)에(?:는|서| 따르면)",
    re.IGNORECASE,
)
_ABOUT_WRITING = re.compile(
    r"\b(?:text|words?|letters?|written|writing|says?|reads?|printed)\b|글자|글씨|문구|적[힌혀]|쓰[인여]", re.IGNORECASE
)


def leak_in(text: str, question: str = "") -> str | None:
    """Whole words only, since a texture is no text and a box of apples no bounding box."""
    if _COORDINATES.search(text):
        return "mentions_box"
    rest = _INNOCENT.sub(" ", text)
    if _CAPTION.search(rest) or (_OF_A_TEXT.search(rest) and not _ABOUT_WRITING.search(question or text)):
        return "mentions_caption"
    return None
