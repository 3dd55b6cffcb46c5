"""Rewrites the answer to a multiple-choice question, in the manner of the source's."""

import re

from jori.tasks.data.questions.options import labels_in
from jori.tasks.data.questions.question import Choices

# What is left of an answer without an explanation, once its label and its option's text are taken out.
_FRAME = re.compile(
    r"(?i)(?:[\W_]|the|correct|right|best|final|answer|option|choice|is|boxed|정답|답|은|번|입니다|이다){0,40}"
)


def relabelled(answer: str, choices: Choices, place: int) -> str:
    if place == choices.right:
        return answer
    characters = list(answer)
    for at in choices.places:
        characters[at] = choices.alphabet[place]
    return "".join(characters)


def _apart_from_pick(answer: str, choices: Choices) -> str:
    rest = "".join(character for at, character in enumerate(answer) if at not in choices.places)
    return rest.replace(choices.options[choices.right].removesuffix("."), " ")


def labels_explained(answer: str, choices: Choices) -> set[int]:
    """The options that an explanation names by their labels."""
    rest, labels = _apart_from_pick(answer, choices), choices.alphabet[: len(choices.options)]
    by_place = re.search(r"(?i)(?:first|second|third|fourth|last) (?:option|choice)|째 (?:보기|선택지)", rest)
    return set(range(len(labels))) if by_place else labels_in(rest, labels)


def picking(answer: str, choices: Choices, place: int, text: str, why: str) -> str:
    """An answer that picks the option `text`. The source's explanation is of another option, so `why` takes over."""
    if not _FRAME.fullmatch(_apart_from_pick(answer, choices)):
        return f"{choices.label.format(choices.alphabet[place])}{text.removesuffix('.')}. {why}"
    if not choices.places:
        return text
    answer, after = relabelled(answer, choices, place), choices.places[0] + 1
    old = choices.options[choices.right].removesuffix(".")
    return answer[:after] + answer[after:].replace(old, text.removesuffix("."), 1)
