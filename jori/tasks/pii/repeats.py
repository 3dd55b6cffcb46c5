"""Finds the other places where a masked value stands, without the label that gave it away."""

from collections.abc import Iterator

from jori.tasks.pii.digits import digits_of
from jori.tasks.pii.rule import Span, compiled

NUMBER_KINDS = frozenset({"resident", "foreigner", "phone", "card", "account", "passport", "licence"})
MIN_DIGITS, MAX_DIGITS = 7, 16
MAX_GROUPS = 6
NUMBER = rf"\d(?:[-. ]{{0,3}}\d){{{MIN_DIGITS - 1},}}"


def find_repeats(text: bytes, found: list[Span], doubtful: list[Span]) -> Iterator[Span]:
    kind_of_value = {text[start:end].lower(): kind for start, end, kind in found}
    for start, end, _ in doubtful:
        if kind := kind_of_value.get(text[start:end].lower()):
            yield Span(start, end, kind)
    kind_of_digits = {
        digits: kind
        for value, kind in kind_of_value.items()
        if kind in NUMBER_KINDS and len(digits := digits_of(value)) >= MIN_DIGITS and not value[:1].isalpha()
    }
    if kind_of_digits:
        for first, last in gaps_between(found, len(text)):
            for number in compiled(NUMBER).finditer(text, first, last):
                yield from known_numbers(number.group(), number.start(), kind_of_digits)


def gaps_between(spans: list[Span], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, end, _ in [*spans, Span(size, size, "")]:
        if start - position >= MIN_DIGITS:
            yield position, start
        position = end


def known_numbers(run: bytes, offset: int, kind_of_digits: dict[bytes, str]) -> Iterator[Span]:
    """The stretches of whole groups of digits in `run` that spell a known number, however they are separated."""
    groups = run.replace(b"-", b" ").replace(b".", b" ").split(b" ")
    for index, first in enumerate(groups):
        digits, end = b"", offset - 1
        for group in groups[index : index + 2 * MAX_GROUPS] if first else ():
            digits += group
            end += len(group) + 1
            if len(digits) > MAX_DIGITS:
                break
            if group and digits in kind_of_digits:
                yield Span(offset, end, kind_of_digits[digits])
        offset += len(first) + 1
