"""Whether a question takes something in an image for granted, as "the car in image 2" does.

Only then does another image leave it without an answer. "Describe image 2" can be answered of any picture.
"""

import re

_REACH = 80  # characters on each side of a reference
# What every picture has.
_GENERIC = re.compile(
    r"(?:main|most|best|least|same|overall|dominant|primary|key|common|central|following|other|first|last|number|amount"
    r"|object|item|thing|element|feature|subject|content|scene|scenery|setting|context|detail|aspect|information|part"
    r"|colou?r|palette|tone|style|mood|theme|atmosphere|lighting|light|composition|background|foreground|contrast|shape"
    r"|difference|similarit(?:y|ie)|change|relation|relationship|connection|order|story|message|meaning|purpose|idea"
    r"|activit(?:y|ie)|action|event|location|place|environment|weather|time|season|focus|quality|size|resolution|view"
    r"|brightness|texture|pattern|perspective|angle|visual|imagery|aesthetic|emotion|concept|description|caption|one"
    r"|left|right|top|bottom|cent(?:er|re)|middle|image|picture|photo|two|three|four|use|type|kind|given|provided"
    r"|impact|effect|role|[a-z]{3,20}(?:ance|ence|ity|ness|ism))s?"
)
_ENDS_A_NOUN = re.compile(
    r"in|on|at|of|from|to|with|for|and|or|that|which|who|is|are|was|were|has|have|do|does|can|could|would|both|the"
    r"|shown|seen|depicted|portrayed|pictured|visible|featured|displayed|presented|represented"
)
_BEFORE = re.compile(r"\b(?:the|these|those) ((?:(?!the )[a-z'-]{1,30} ){1,6})(?:in|from|of|on) (?:the )?\Z")
_DEFINITE = re.compile(r"\bthe ((?:[a-z'-]{1,30}\b ?){1,3})")
_SETS_THE_SCENE = re.compile(r"(?:\A|[\n>.] ?)(?:in|from|looking at|based on|according to) (?:the )?\Z")
# Of any picture, "is the dog in image 2?" can be answered with a no.
_YES_OR_NO = re.compile(
    r"(?:\A|[\n>.,?] ?)(?:is|are|was|were|do|does|did|can|could) (?!you (?!see|find|spot))[^.?,\n>]*\Z"
)
_IS_IT_THERE_KO = re.compile(r" (?:볼 수 |찾을 수 )?(?:있|없|보이|보입|보여|나오|나옵|등장)(?!는 )")

_AFTER_KO = re.compile(
    r"(?:의| ?속의?| ?안의|에서의?|에 (?:있는|나온|나오는|보이는|등장하는|찍힌|담긴))"
    r" (?:(?:보이는|나온|있는|[가-힣]{1,6}[적한운된]인?) ){0,2}([가-힣]{1,20})"
)
_GENERIC_KO = re.compile(
    r"무엇|무슨|뭐|뭘|어떤|어느|어디|어떻|누구|누가|몇|얼마|가장|제일|왜|것|볼|알|느껴|느낄|찾|보이|보여|확인|모두|각각|서로|공통|차이"
    r"|다른|달라|같은|비슷|유사|바뀐|변화|관계|순서|내용|주제|주요|주된|분위기|느낌|색|배경|전경|구도|조명|밝기|특징|요소|물체|사물"
    r"|대상|피사체|장면|상황|장소|날씨|시간|계절|의미|스타일|화질|크기|전체|중심|중앙|왼쪽|오른쪽|일어|눈에|핵심|모습|설명|정보|더$"
)


def presupposes(text: str, start: int, end: int) -> bool:
    """For the reference to an image that lies between `start` and `end`."""
    before, after = text[max(start - _REACH, 0) : start].lower(), text[end : end + _REACH].lower()
    if korean := _AFTER_KO.match(after):
        return not _GENERIC_KO.match(korean[1]) and not _IS_IT_THERE_KO.match(after, korean.end())
    if after.startswith("?") and _YES_OR_NO.search(before):
        return False
    if phrase := _BEFORE.search(before):
        return _is_particular(phrase[1])
    about_it = _SETS_THE_SCENE.search(before) and after.startswith(",")
    return bool(about_it) and any(_is_particular(phrase[1]) for phrase in _DEFINITE.finditer(after))


def _is_particular(phrase: str) -> bool:
    words = phrase.split()
    noun = words[: next((place for place, word in enumerate(words) if _ENDS_A_NOUN.fullmatch(word)), None)]
    return bool(noun) and not any(map(_GENERIC.fullmatch, words))
