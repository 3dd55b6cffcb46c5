"""Brings a row's image marks into one form: a plain mark an image, in the order of the images."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.multi_image.references import renumbered
from jori.tasks.multi_image.wording import language_of_question, numbered_image
from jori.tasks.readers.records import BadRow

Image = TypeVar("Image")
_MARK = re.compile(r"<image(?:[ _]?(\d{1,4}))?>", re.IGNORECASE)


def has_numbered_marks(questions: Sequence[str]) -> bool:
    return any(number for question in questions for number in _MARK.findall(question))


def has_plain_mark(text: str) -> bool:
    return "" in _MARK.findall(text)


def place_images(
    questions: Sequence[str], answers: Sequence[str], images: Mapping[int, Image], may_lack_marks: bool
) -> tuple[list[str], list[str], list[Image]]:
    """`images` go by their number, from 1. A numbered mark that repeats becomes a reference in words."""
    numbers = [number for question in questions for number in _MARK.findall(question)]
    plain = numbers.count("")
    by_number = bool(numbers) and not plain
    order = list(dict.fromkeys(map(int, numbers))) if by_number else sorted(images)
    marks = len(order) if by_number else plain
    lacking = len(images) - marks if not numbers or (may_lack_marks and plain) else 0
    named = {int(number) for number in numbers if number}
    if marks + max(lacking, 0) != len(images) or not named <= images.keys():
        raise BadRow(
            "image_count_mismatch", f"The text marks {len(named) or marks} image(s); the row has {len(images)}."
        )
    if any(map(has_plain_mark, answers)):
        raise BadRow("image_in_answer", "An answer holds an image mark.")

    places = {number: place for place, number in enumerate(order)}
    unplaced = set(order) if by_number else set()

    def rewritten(text: str, mark: re.Match[str]) -> str:
        if not mark[1] or int(mark[1]) in unplaced:
            unplaced.discard(int(mark[1] or 0))
            return IMAGE_MARK
        number = int(mark[1])
        return numbered_image(places.get(number, number - 1) + 1, language_of_question(text[:1000]))

    def placed(text: str) -> str:
        if order != sorted(order):
            text = renumbered(text, len(order), lambda place: places.get(place + 1, place))
        return _MARK.sub(partial(rewritten, text), text)

    questions = [placed(question) for question in questions]
    questions[0] = f"{IMAGE_MARK}\n" * lacking + questions[0]
    return questions, [placed(answer) for answer in answers], [images[number] for number in order]
