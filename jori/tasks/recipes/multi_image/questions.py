"""Whether a question takes something in an image for granted, as "the car in image 2" does.

Only then does another image leave it without an answer. "Describe image 2" can be answered of any picture.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.multi_image import DELETE_OPTION, NONE_OPTION, REMOVE_IMAGE, REPLACE_IMAGE
from jori.tasks.data.questions import references as naming
from jori.tasks.data.questions.options import Kind, Menu, equal_to_right, read_menu
from jori.tasks.data.questions.question import Sample, Turn
from jori.tasks.data.questions.references import Reference
from jori.tasks.data.questions.wording import NONE_PHRASES, language_of_question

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


_LOOKS_BACK = re.compile(
    r"(?i)\A\W{0,3}(?:and|but|so|then|now|also|why|what about|how about|what else"
    r"|그럼|그러면|그렇다면|그리고|그건|그것|왜)\b|앞서|아까|방금|이전|위에서|말씀|언급|다시"
    r"|\b(?:previous(?:ly)?|earlier|aforementioned|mentioned|again|instead|your|you (?:said|just|described|chose))\b"
)
_ROUGH = re.compile(r"(?i)\b(?:closest|nearest(?! [a-z]{0,12}ths?\b)|approximately|odd one)\b|가까운|대략")
_AMONG = re.compile(r"(?i)\b(?:which|among|following|select|choose)\b|중|어느|것[은을]")
_SUPERLATIVE = re.compile(
    r"(?i)\b(?:least|fewest|worst|better|more similar|most(?! likely| appropriate| accurate| probabl)"
    r"|(?:larg|small|high|low|great|bigg|long|short|tall|old|young|new|bright|dark|fast|slow|strong|weak|earli|lat"
    r"|heavi|light|farth|furth|cheap|deep|wid|sharp)est)\b"
    r"|(?:가장|제일) (?!적절|알맞|옳|올바|적합|타당)"
)
_SENTENCE_END = re.compile(r"[.?!]\s")
# A longer question may well state all that its picture shows, as many in physics do.
_LONGEST_BARE_QUESTION = 200
# An unrelated image is a fine answer to these.
_NEGATIVE = re.compile(r"(?i)\b(?:not|except|different|differs?|unrelated|unlike)\b|n't|않|아닌|없는|다른")
# Options that may be true of any picture.
_LOOSE = re.compile(
    r"(?i)(?:yes|no|true|false|same|different|예|네|아니|같|다르)\b.{0,200}"
    r"|(?:아니|같|다르).{1,20}|\d{1,2} ?[가-힣]{0,2}"
    r"|zero|one|two|three|four|five|red|green|blue|yellow|black|white|gr[ae]y|brown|.{1,3}색|left|right|indoors?"
    r"|outdoors?|day|night"
)
# One image may settle "is there a dog in image 1 or image 2?".
_ANY_OF_THEM = re.compile(
    r"(?i)\b(?:either|any|is there|are there)\b[^.?]{0,120} or |(?:이나|또는|\d나) [^.?]{0,60}(?:있|보이)|중 하나라도"
)
# "At least 3" is true wherever "at least 5" is.
_BOUNDS = (
    re.compile(r"(?i)\b(?:at least|more than|greater than|over) \W?\d|\d or more|이상\Z|초과\Z|\A[>≥]"),
    re.compile(
        r"(?i)\b(?:at most|less than|fewer than|under|up to) \W?\d|\d or (?:less|fewer)|이하\Z|미만\Z|\A[<≤] ?\d"
    ),
)
_MARK = re.compile(IMAGE_MARK)
_OPENING_MARKS = re.compile(rf"(?:{IMAGE_MARK}\s*)+")
_RUNS_INTO_MARK = re.compile(r"(?i)\b(?:in|of|from|with|to|and|than|between|does|do|is|on|compare) \(?\Z")
_RUNS_FROM_MARK = re.compile(r" (?:shows?|is|and|or|with|depicts?)\b|(?:에서?|의|[은는이가을를와과]| 속)\s")


class Question(NamedTuple):
    """One turn, as a conversation of its own."""

    number: int
    turn: Turn  # its stem opens with the marks of the earlier turns
    images: int  # those up to here
    language: str
    menu: Menu | None
    references: list[Reference]  # in the stem; a mark within a sentence is one
    # By method: the images that it may take, or for the methods on options an empty list.
    methods: dict[str, list[int]]
    needs_unknown: bool  # nothing in it says which images it needs


def read_question(
    sample: Sample, number: int, hashes: Sequence[str], verifying: bool, needed: Sequence[int] = ()
) -> Question:
    """`needed` is the verifier's word. With `verifying`, a twin need not be certain, since it will be checked."""
    turn, before = sample.turns[number], sum(turn.image_count for turn in sample.turns[:number])
    images_in_turn = turn.image_count
    count = before + images_in_turn
    turn = turn._replace(stem=_opening(sample, before) + turn.stem)
    text, in_stem = turn.question, turn.stem.count(IMAGE_MARK)
    language = language_of_question(turn.stem)
    found = list(naming.find_references(text, count))
    menu = turn.choices and read_menu(turn.stem, turn.choices, in_stem, _names_images(sample, len(hashes)))
    question = Question(number, turn, count, language, menu, [], {}, False)

    # With images of its own, a later turn may count from those or from the first of all.
    stands_alone = not number or not ((before and images_in_turn) or _LOOKS_BACK.search(sample.turns[number].stem))
    if turn.unclear or not count or not stands_alone or language not in NONE_PHRASES or (menu and not _is_firm(menu)):
        return question
    methods = _option_methods(turn, menu, hashes) if menu else {}
    if not naming.are_reliable(text, found, count) or (menu and not menu.can_offer_none):
        return question._replace(methods=methods)

    references = [reference for reference in found if reference.end <= len(turn.stem) and _asks_about(text, reference)]
    question = question._replace(references=references + _inline_marks(turn.stem))
    phrases = [] if count > 1 and _ANY_OF_THEM.search(turn.stem) else _needing_phrases(question, sample.numbered)
    in_options = {image for option in menu.options for image in option.images} if menu else set()
    named = sorted(({image for image, _ in phrases} or set(needed)) - in_options)
    sure = {image for image, phrase in phrases if presupposes(turn.stem, *phrase)} - in_options
    replaceable = named if verifying or _has_telling_options(turn, menu) else sorted(sure)
    if menu and not _NEGATIVE.search(turn.stem) and not _is_relative(turn.stem):
        replaceable = [*replaceable, *_shown_by_right_option(menu)]
    # A second copy of an image would still give the answer.
    single = {image for image in range(count) if hashes[:count].count(hashes[image]) == 1}
    for method, images in ((REPLACE_IMAGE, replaceable), (REMOVE_IMAGE, _removable(question, named, found))):
        if usable := [image for image in images if image in single]:
            methods[method] = usable
    return question._replace(methods=methods, needs_unknown=not number and not phrases and in_stem > 0)


def _opening(sample: Sample, marks: int) -> str:
    """Spaced as the source has them, or the spacing alone would tell a twin."""
    opening = _OPENING_MARKS.match(sample.turns[0].stem)
    return opening[0] if opening and opening[0].count(IMAGE_MARK) == marks else f"{IMAGE_MARK}\n" * marks


def _asks_about(text: str, reference: Reference) -> bool:
    return not (reference.is_label or naming.is_caption(text, reference) or naming.is_set_aside(text, reference))


def _names_images(sample: Sample, count: int) -> bool:
    """Matters only where options hold images, which then cannot move."""
    if not any(IMAGE_MARK in option for turn in sample.turns if turn.choices for option in turn.choices.options):
        return False
    text = f"{sample.turns[0].question}\n{sample.turns[0].answer}"
    return (
        len(sample.turns) > 1 or any(naming.find_references(text, count)) or bool(naming.names_every_image(text, count))
    )


def _is_firm(menu: Menu) -> bool:
    """Whether a "none" could be told from every other option."""
    return not menu.of_kind(Kind.VAGUE) and menu.options[menu.right].kind not in (Kind.NONE, Kind.UNKNOWN)


def _is_relative(stem: str) -> bool:
    """Without its right option, "which of these is the largest" is answered by the next."""
    ranks = (_AMONG.search(sentence) and _SUPERLATIVE.search(sentence) for sentence in _SENTENCE_END.split(stem))
    return bool(_ROUGH.search(stem) or any(ranks))


def _has_nested_bounds(menu: Menu) -> bool:
    like_right = [bound for bound in _BOUNDS if bound.search(menu.options[menu.right].text)]
    return any(sum(bool(bound.search(option.text)) for option in menu.options) > 1 for bound in like_right)


def _option_methods(turn: Turn, menu: Menu, hashes: Sequence[str]) -> dict[str, list[int]]:
    """If "all of the above" or "A and B" is right, the options that would be left are partly right too."""
    gone = equal_to_right(menu, hashes)
    left = len(menu.options) - len(gone) - len(menu.of_kind(Kind.UNKNOWN))
    if (
        menu.options[menu.right].kind is not Kind.PLAIN
        or menu.options[menu.right].text.lower().startswith("both ")
        or any(option.place in menu.named for option in gone)
        or left < 2
        or not menu.spare
        or (menu.of_kind(Kind.ALL) and len(menu.of_kind(Kind.PLAIN)) - len(gone) < 2)
        or (len(gone) > 1 and not menu.can_shorten)
        or _is_relative(turn.stem)
        or _has_nested_bounds(menu)
    ):
        return {}
    possible = {NONE_OPTION: not menu.of_kind(Kind.NONE), DELETE_OPTION: menu.can_shorten}
    return {method: [] for method, is_possible in possible.items() if is_possible}


def _inline_marks(stem: str) -> list[Reference]:
    """Marks that the sentence reads as names, as in "the circuit in <image>"."""
    return [
        Reference(image, *mark.span(), mark.span(), False)
        for image, mark in enumerate(_MARK.finditer(stem))
        if (_RUNS_INTO_MARK.search(stem[: mark.start()][-12:]) or _RUNS_FROM_MARK.match(stem, mark.end()))
        and not stem[: mark.start()].rstrip(" ,\n").endswith(IMAGE_MARK)
        and not stem[mark.end() :].lstrip(" ,").startswith(IMAGE_MARK)
    ]


def _needing_phrases(question: Question, numbered: bool) -> list[tuple[int, tuple[int, int]]]:
    """Each image that the stem asks about, and where."""
    stem = question.turn.stem
    phrases = [(reference.image, reference.phrase) for reference in question.references]
    if every := naming.names_every_image(stem, question.images):
        phrases += [(image, every) for image in range(question.images)]
    if question.images == 1 == stem.count(IMAGE_MARK):
        phrases += [(0, _with_determiner(stem, *noun.span())) for noun in naming.ANY_IMAGE.finditer(stem)]
    if numbered and stem.count(IMAGE_MARK) == 1:
        phrases.append((0, (0, 0)))
    return phrases


def _with_determiner(text: str, start: int, end: int) -> tuple[int, int]:
    return start - len("this ") * text.endswith("this ", 0, start), end


def _has_telling_options(turn: Turn, menu: Menu | None) -> bool:
    """Options so particular that none would be true of an unrelated image."""
    if (
        menu is None
        or len(turn.stem) > _LONGEST_BARE_QUESTION
        or _NEGATIVE.search(turn.stem)
        or _is_relative(turn.stem)
    ):
        return False
    texts = [option.text.strip(" .") for option in menu.of_kind(Kind.PLAIN)]
    return not any(_LOOSE.fullmatch(text) or len(text) == 1 or naming.ANY_IMAGE.search(text) for text in texts)


def _shown_by_right_option(menu: Menu) -> Sequence[int]:
    right = menu.options[menu.right]
    return right.images if right.text == IMAGE_MARK and not menu.of_kind(Kind.ALL) else ()


def _removable(question: Question, named: Sequence[int], found: list[Reference]) -> list[int]:
    """The removed image takes the last number, so that its references point at nothing and all others stay true."""
    text, last = question.turn.question, question.images - 1
    if not last or question.turn.stem.count(IMAGE_MARK) != question.images or naming.names_the_last(text, found):
        return []
    if naming.has_captions(text, found):
        return []
    return [image for image in named if image == last or not naming.may_name_by_place(text)]
