"""Rewrites a question and its answer, in the manner of the source's, so that the question cannot be answered."""

import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.multi_image import DELETE_OPTION, NONE_OPTION, REMOVE_IMAGE
from jori.tasks.data.questions import references as naming
from jori.tasks.data.questions.options import (
    Kind,
    Menu,
    Option,
    arranged,
    equal_to_right,
    labels_in,
    offering_none,
    without,
)
from jori.tasks.data.questions.question import Choices, Turn
from jori.tasks.data.questions.wording import NONE_PHRASES, image_name, numbered_image, only_image, refusal
from jori.tasks.recipes.multi_image.questions import Question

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


class Shape(NamedTuple):
    """All that someone who sees only the options could go by. Places count from 1."""

    options: int
    right_option: int | None
    none_option: int | None
    shortened: bool


class Exchange(NamedTuple):
    question: str
    answer: str
    images: list[int]  # of the conversation, from 0, in the order of the marks
    shape: Shape | None = None


def as_it_is(turn: Turn, first_image: int) -> Exchange:
    return Exchange(turn.question, turn.answer, list(range(first_image, first_image + turn.image_count)))


def _exchange(
    stem: str, choices: Choices, options: Sequence[Option], right: int | None, answer: str, images: Sequence[int]
) -> Exchange:
    """`images` are those outside the options: the stem's, then the tail's."""
    in_stem = stem.count(IMAGE_MARK)
    order = [*images[:in_stem], *(image for option in options for image in option.images), *images[in_stem:]]
    none = next((place for place, option in enumerate(options, 1) if option.kind is Kind.NONE), None)
    shape = Shape(len(options), None if right is None else right + 1, none, len(options) < len(choices.options))
    return Exchange(stem + choices.written([option.text for option in options]), answer, order, shape)


def _outside(menu: Menu, images: range) -> list[int]:
    inside = {image for option in menu.options for image in option.images}
    return [image for image in images if image not in inside]


def disguised(
    turn: Turn,
    choices: Choices,
    menu: Menu,
    first_image: int,
    like: str | None,
    phrase: str,
    shuffle: bool,
    rng: Random,
) -> Exchange:
    """Still answerable, with the options of a twin by the method `like`."""
    options = menu.options
    if like == DELETE_OPTION and menu.can_shorten:
        options = without(options, [rng.choice(menu.spare)])
    elif like not in (None, DELETE_OPTION) and menu.can_offer_none:
        options = offering_none(menu, phrase, rng)
    options = arranged(options, menu, shuffle, rng)
    right = options.index(menu.options[menu.right])
    images = _outside(menu, range(first_image, first_image + turn.image_count))
    return _exchange(turn.stem, choices, options, right, relabelled(turn.answer, choices, right), images)


def without_right_option(
    question: Question, method: str, hashes: Sequence[str], shuffle: bool, rng: Random
) -> Exchange:
    menu, language = question.menu, question.language
    assert menu
    options = list(menu.options)
    if method == NONE_OPTION:
        options[menu.right] = Option(rng.choice(NONE_PHRASES[language]), (), Kind.NONE)
    options = arranged(without(options, equal_to_right(menu, hashes)), menu, shuffle, rng)
    why = refusal("no_option", language, rng)
    return _refusing(question.turn, options, [Kind.NONE], why, _outside(menu, range(question.images)))


def without_needed_image(question: Question, method: str, image: int, shuffle: bool, rng: Random) -> Exchange:
    """A replaced image keeps its place in `images`, for the caller to fill."""
    turn, menu, language, count = question.turn, question.menu, question.language, question.images
    written = next(
        (turn.stem[reference.start : reference.end] for reference in question.references if reference.image == image),
        None,
    )
    images = list(range(count)) if menu is None else _outside(menu, range(count))
    if method == REMOVE_IMAGE:
        is_named = written or naming.names_every_image(turn.stem, count)
        name = image_name(count, "1" if written == IMAGE_MARK else written or "", language)
        why = refusal("missing" if is_named else "lacking", language, rng, name, count - 1)
        turn = _lacking(question, image)
        images.remove(image)
    else:
        name = image_name(image + 1, written or "", language) if count > 1 else only_image(language)
        why = refusal("replaced", language, rng, name)
    if menu is None or turn.choices is None:
        return Exchange(turn.stem, why, images)

    rewritten = zip(menu.options, turn.choices.options, strict=True)
    menu = menu._replace(options=[option._replace(text=text) for option, text in rewritten])
    options = arranged(offering_none(menu, rng.choice(NONE_PHRASES[language]), rng), menu, shuffle, rng)
    if image in menu.options[menu.right].images:
        return _refusing(turn, options, [Kind.NONE], refusal("no_option", language, rng), images)
    return _refusing(turn._replace(choices=question.turn.choices), options, [Kind.UNKNOWN, Kind.NONE], why, images)


def _refusing(turn: Turn, options: list[Option], kinds: list[Kind], why: str, images: Sequence[int]) -> Exchange:
    """It picks an option of the first of `kinds` that is offered, or else says `why` it picks none."""
    assert turn.choices
    right = next((place for kind in kinds for place, option in enumerate(options) if option.kind is kind), None)
    answer = why if right is None else picking(turn.answer, turn.choices, right, options[right].text, why)
    return _exchange(turn.stem, turn.choices, options, right, answer, images)


def _lacking(question: Question, image: int) -> Turn:
    """Without that image's mark and label. It takes the last number, and those after it move up."""
    turn, count = question.turn, question.images

    def renumbered(text: str) -> str:
        return naming.renumbered(text, count, lambda old: count - 1 if old == image else old - (old > image))

    pieces = turn.stem.split(IMAGE_MARK)
    before, after = IMAGE_MARK.join(pieces[: image + 1]), IMAGE_MARK.join(pieces[image + 1 :])
    labels = [
        reference
        for reference in naming.find_references(turn.stem, count)
        if reference.is_label and reference.image == image
    ]
    if labels:
        before = re.sub(r"(?i)(?:\bthe )?\Z", "", before[: labels[0].phrase[0]], count=1)
        if before[-1:] + after[:1] in ("()", "[]"):
            before, after = before[:-1], after[1:]
        after = after.lstrip(",;.")
    if not labels and any(reference.start == len(before) for reference in question.references):
        stem = before + naming.followed_by(numbered_image(image + 1, question.language), after)
    else:
        stem = before + (after.lstrip() if not before or before[-1].isspace() else after)
    choices = turn.choices and turn.choices._replace(options=list(map(renumbered, turn.choices.options)))
    return turn._replace(stem=renumbered(stem) if choices else renumbered(stem).rstrip(), choices=choices)
