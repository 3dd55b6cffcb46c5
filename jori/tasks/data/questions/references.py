"""Where a text names an image, in English or Korean: "the second image", "Image B", "2번 사진", "both photos"."""

import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jori.schemas.conversations import IMAGE_MARK

ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()  # noqa: SIM905
_CARDINALS = "one two three four five six seven eight nine ten".split()  # noqa: SIM905
_KOREAN = "첫 두 세 네 다섯 여섯 일곱 여덟 아홉 열".split()  # noqa: SIM905
_KOREAN_SHORT = "첫째 둘째 셋째 넷째 다섯째 여섯째 일곱째 여덟째 아홉째 열째".split()  # noqa: SIM905
_LAST = ("last", "final", "마지막")
# The ways to write 1, 2, 3 and so on, but for digits.
_SERIES = (ORDINALS, _CARDINALS, _KOREAN, _KOREAN_SHORT, list(string.ascii_lowercase))

_NOUN = r"(?ai:image|picture|photograph|photo|screenshot|frame|img|pic)"
_NOUN_KO = r"(?:이미지|사진|그림|스크린샷|프레임)"
ANY_IMAGE = re.compile(rf"(?<![A-Za-z<]){_NOUN}s?(?![a-z])|{_NOUN_KO}")
_AND = r"(?:, and |, or | and | or | ?[,&] ?| vs\.? )"
_AND_KO = r"(?:[와과나]|이나|,| 및| 또는) ?"
_DIGITS = r"\d{1,3}(?![\dA-Za-z%]|[.,:]\d| ?[장개])"
_LETTER = r"[A-HJ-Z](?![A-Za-z\d'])"
_CARDINAL = rf"(?ai:{'|'.join(_CARDINALS)})\b"
_ORDINAL = rf"(?ai:{'|'.join(ORDINALS)}|last|final|\d{{1,3}}(?:st|nd|rd|th))"
_ORDINAL_KO = rf"(?:(?:{'|'.join(_KOREAN)}|\d{{1,3}}) ?번 ?째|{'|'.join(_KOREAN_SHORT)}|\d{{1,3}}번|마지막|첫|[A-HJ-Z])"


def _series(item: str, joint: str) -> str:
    return rf"{item}(?:{joint}{item}){{0,20}}"


# In "which image two people share", the number counts something else.
_NOT_COUNTING = r"(?ai:(?<!this )(?<!each )(?<!which )(?<!that )(?<!\ban ))"
_AFTER_NOUN = rf"{_series(_DIGITS, _AND)}|{_series(_LETTER, _AND)}"
_NAMING = re.compile(
    rf"(?<![A-Za-z\d<]){_NOT_COUNTING}{_NOUN}s?(?:[ _-]?| ?#| (?ai:no\.|number) ?)({_AFTER_NOUN})"
    rf"|\b{_NOT_COUNTING}(?<![Tt]he ){_NOUN}s? ({_series(_CARDINAL, _AND)})"
    rf"|\b({_series(_ORDINAL, _AND + '(?:the )?')}) {_NOUN}s?\b"
    rf"|(?<!\w)({_series(_ORDINAL_KO, _AND_KO)}) ?{_NOUN_KO}"
    rf"|{_NOUN_KO} ?({_series(_DIGITS, '번?' + _AND_KO)}|{_series(_LETTER, _AND_KO)})번?"
)
_WORDS = sorted({*_LAST, *(word for series in _SERIES[:-1] for word in series)}, key=lambda word: (-len(word), word))
_NUMBER = re.compile(rf"\d+(?:st|nd|rd|th)?|(?ai:{'|'.join(_WORDS)})|(?<![A-Za-z])[A-Z](?![A-Za-z])")
_COUNT, _COUNT_KO = rf"(\d{{1,3}}|(?ai:{'|'.join(_CARDINALS[1:])}))", rf"(\d{{1,3}}|{'|'.join(_KOREAN[1:])})"
_EVERY = re.compile(
    rf"\b(?ai:both)(?: of)?(?: the| these)? {_NOUN}s?\b(?! ?(?:\d|[A-Z]\b))"
    rf"|\b(?ai:(?<!which of )(?<!one of )(?<!any of )(?<!either of )(?:the|these|those|all))"
    rf" {_COUNT} (?:given |provided )?{_NOUN}s\b"
    rf"|(?<!\w)(?<!어느 )(?<!어떤 ){_COUNT_KO} ?(?:[장개]의? ?)?{_NOUN_KO}|{_NOUN_KO} {_COUNT_KO} ?장"
)
# These count from the end or span a range, so the numbers found are not the images meant.
_MISLEADING = re.compile(
    rf"(?ai:(?:to|from|second|third|next)[ -](?:the )?(?:last|end)\b)|(?:끝|뒤|마지막|오른쪽)에서|열[한두세네] ?번"
    rf"|(?:{_NOUN}s?|{_NOUN_KO}) ?\d{{1,3}} ?(?:[-–~]|to|through|부터) ?(?:{_NOUN} )?\d"
)
# What might name an image in a way that is not understood here.
_POSITIONAL = re.compile(
    rf"\b(?:{_ORDINAL}|(?ai:former|latter|previous|next|preceding|middle|other|remaining|fig|figure))\b"
    rf"|\b(?ai:left|right|top|bottom|upper|lower) (?:{_NOUN}|one)|[번첫둘셋넷]째|번 째|\d번|마지막|나머지|[전후]자"
    rf"|(?:왼쪽|오른쪽|가운데|이전|다른) ?{_NOUN_KO}"
)
# After "which image", a bare number is an image's.
_WHICH_IMAGE = re.compile(rf"\b(?ai:which|what) (?:of the \w{{0,9}} ?)?{_NOUN}|(?:어느|어떤) ?{_NOUN_KO}")
_BARE_NUMBER = re.compile(r"(?<![\w.])\d{1,2}(?![\w%]|[.)] \S)")
_LABELLING = re.compile(rf"(?:[ \t]?[:=][ \t\n]{{0,2}}| is:? |[ \t]?){IMAGE_MARK}")
# Labels of other kinds: "Here is the first image: <image>", "<image> (Image 1)", "Before: <image>".
_INTRODUCING = re.compile(rf"(?:[이입][가-힣]{{1,3}})?[.:]\s{{0,2}}{IMAGE_MARK}(?!\s{{0,2}}{IMAGE_MARK})")
_AFTER_A_MARK = re.compile(rf"{IMAGE_MARK}\s{{0,2}}[(\[]?(?:[Tt]he )?\Z")
_ENDS_A_CAPTION = re.compile(rf"[)\]]|\.? ?(?:\n|{IMAGE_MARK})")
_TITLED_MARK = re.compile(rf":\s{{0,2}}{IMAGE_MARK}")
_SETS_ASIDE = re.compile(
    r"(?i)\b(?:ignor(?:e|ing)|disregard(?:ing)?|skip|forget|except(?: for)?|regardless of|(?:apart|aside) from"
    r"|other than|(?:not|n't|without) (?:look(?:ing)? at|us(?:e|ing)|consider(?:ing)?)) (?:the )?\Z"
)
_SET_ASIDE_KO = re.compile(r"[은는을를]? ?(?:무시|제외|빼고|말고|보지 말|신경 ?쓰지)")
# Which particle follows a Korean word depends on whether it ends in a consonant, as 1 (일) does and 2 (이) does not.
_PARTICLES = ("은", "는"), ("이", "가"), ("을", "를"), ("과", "와"), ("이나", "나"), ("이랑", "랑"), ("으로", "로")
_PARTICLE = re.compile(
    rf"(?:{'|'.join(form for pair in _PARTICLES for form in pair)})(?![가-힣])|[과와](?=[의는])|으?로(?=[부는])"
)
_OPENS_A_LABEL = re.compile(r"(?:\A|[\n>(\[,;.?:] ?)(?:[Tt]he )?\Z")


class Reference(NamedTuple):
    image: int  # from 0
    start: int  # of its number
    end: int
    phrase: tuple[int, int]  # with the noun, and any other numbers in its list
    is_label: bool  # as in "Image 2: <image>", which asks nothing of that image


def find_references(text: str, count: int) -> Iterator[Reference]:
    """`count` is how many images there are."""
    for phrase in _NAMING.finditer(text) if ANY_IMAGE.search(text) else ():
        label = _LABELLING.match(text, phrase.end()) and _OPENS_A_LABEL.search(text[: phrase.start()][-8:])
        for number in _NUMBER.finditer(text, *phrase.span(phrase.lastindex or 0)):
            yield Reference(_value(number[0], count) - 1, *number.span(), phrase.span(), bool(label))


def _value(number: str, count: int) -> int:
    word = number.lower()
    if word[0].isdigit():
        return int(word.rstrip(string.ascii_lowercase))
    return count if word in _LAST else next(series.index(word) + 1 for series in _SERIES if word in series)


def names_every_image(text: str, count: int) -> tuple[int, int] | None:
    """Where it says "both images" or the like, with the right count. "Which of the two" may need only one."""
    for phrase in _EVERY.finditer(text):
        picks_one = text[phrase.end() :][:2].lstrip().startswith("중")
        if not picks_one and (_value(phrase[phrase.lastindex], count) if phrase.lastindex else 2) == count:
            return phrase.span()
    return None


def are_reliable(text: str, references: list[Reference], count: int) -> bool:
    """Whether they count this text's own marks, from 1."""
    labels_fit = all(
        text.count(IMAGE_MARK, 0, reference.start) == reference.image for reference in references if reference.is_label
    )
    return labels_fit and all(0 <= reference.image < count for reference in references) and not _MISLEADING.search(text)


def is_caption(text: str, reference: Reference) -> bool:
    """Whether it only says which image the mark beside it is, in other words than a label's."""
    (start, end), marks = reference.phrase, text.count(IMAGE_MARK, 0, reference.start)
    if reference.is_label or marks == reference.image:
        return not reference.is_label and bool(_INTRODUCING.match(text, end))
    return marks == reference.image + 1 and bool(
        _AFTER_A_MARK.search(text[:start][-16:]) and _ENDS_A_CAPTION.match(text, end)
    )


def has_captions(text: str, references: list[Reference]) -> bool:
    """One that lost its image would be read as the next image's. The first mark may follow any colon."""
    titled = len(_TITLED_MARK.findall(text.partition(IMAGE_MARK)[2]))
    labelled = sum(reference.is_label and reference.image > 0 for reference in references)
    return titled > labelled or any(is_caption(text, reference) for reference in references)


def is_set_aside(text: str, reference: Reference) -> bool:
    """As in "ignore the first image"."""
    return bool(_SETS_ASIDE.search(text[: reference.phrase[0]][-30:]) or _SET_ASIDE_KO.match(text, reference.phrase[1]))


def names_the_last(text: str, references: list[Reference]) -> bool:
    return any(text[reference.start : reference.end].lower() in _LAST for reference in references)


def may_name_by_place(text: str) -> bool:
    """Besides the references that are understood."""
    rest = _NAMING.sub(" ", text)
    return bool(_POSITIONAL.search(rest) or (_WHICH_IMAGE.search(rest) and _BARE_NUMBER.search(rest)))


def renumbered(text: str, count: int, new_index: Callable[[int], int]) -> str:
    """Each reference keeps its style."""
    pieces, done = [], 0
    for reference in find_references(text, count):
        if 0 <= reference.image < count and (index := new_index(reference.image)) != reference.image:
            number = _number_written_like(index + 1, text[reference.start : reference.end], text[reference.end :][:2])
            particle = _PARTICLE.match(text, reference.end)
            pieces += [text[done : reference.start], number, _particle_after(particle[0], number) if particle else ""]
            done = particle.end() if particle else reference.end
    return "".join(pieces) + text[done:]


def followed_by(name: str, text: str) -> str:
    """With the Korean particle that opens `text`, if any, made to fit a name that ends in a number."""
    particle = _PARTICLE.match(text)
    return name + (_particle_after(particle[0], name) + text[particle.end() :] if particle else text)


def _particle_after(particle: str, name: str) -> str:
    after_consonant, after_vowel = next(pair for pair in _PARTICLES if particle in pair)
    # 로 also follows the ㄹ of 일, 칠 and 팔.
    return after_consonant if name[-1] in ("036MN" if after_vowel == "로" else "013678LMNR") else after_vowel


def _number_written_like(number: int, like: str, following: str) -> str:
    word = like.lower()
    if word == "첫" and "번" not in following:  # only the first does without 번째
        return ordinal(number, "ko")
    series = next((series for series in _SERIES if word in series), [])
    if word.isdigit() or (number > len(series) and series in (_CARDINALS, _KOREAN)):
        return str(number)
    if number > len(series):
        return f"{number}{_suffix(number)}" if like.isascii() else f"{number}번째"
    return series[number - 1].capitalize() if like[0].isupper() else series[number - 1]


def ordinal(number: int, language: str) -> str:
    if language == "ko":
        return f"{_KOREAN[number - 1]} 번째" if number <= len(_KOREAN) else f"{number}번째"
    return ORDINALS[number - 1] if number <= len(ORDINALS) else f"{number}{_suffix(number)}"


def _suffix(number: int) -> str:
    return "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
