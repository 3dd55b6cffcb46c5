"""A conversation about images, whatever layout it was read from. Each mark stands for the next image."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from jori.schemas.conversations import IMAGE_MARK

ALPHABETS = (string.ascii_uppercase, string.ascii_lowercase, "123456789", "①②③④⑤⑥⑦⑧⑨⑩", "가나다라마바사")


class Choices(NamedTuple):
    """The options of a question, and how they were written."""

    options: Sequence[str]
    right: int
    places: Sequence[int]  # where the answer has the right option's label
    alphabet: str = ALPHABETS[0]
    label: str = "{}. "
    separator: str = "\n"
    tail: str = ""  # what follows the last option

    def written(self, options: Sequence[str]) -> str:
        labelled = (self.label.format(self.alphabet[place]) + option for place, option in enumerate(options))
        return self.separator.join(labelled) + self.tail


class Turn(NamedTuple):
    stem: str  # the question, up to its options
    answer: str
    choices: Choices | None = None
    unclear: bool = False  # it has options, which are left in the stem because they or the answer are ambiguous

    @property
    def question(self) -> str:
        return self.stem + self.choices.written(self.choices.options) if self.choices else self.stem

    @property
    def image_count(self) -> int:
        return self.question.count(IMAGE_MARK)


class Sample(NamedTuple):
    turns: Sequence[Turn]
    system: str | None = None
    numbered: bool = False  # the source wrote <image 1>, which names an image besides placing it
    # What the source says of a row that is one of a pair already.
    counterpart: str | None = None
    answerable: bool | None = None
    method: str | None = None
    unchanged: dict[str, Any] | None = None  # the stored columns of a row that gets no twin and no other change

    def dump(self) -> bytes:
        return orjson.dumps(self, default=list)

    @classmethod
    def load(cls, content: bytes) -> "Sample":
        turns, *rest = orjson.loads(content)
        return cls([Turn(stem, answer, own and Choices(*own), unclear) for stem, answer, own, unclear in turns], *rest)
