"""Finds the other places where a masked value stands, without the label that gave it away."""

from collections.abc import Iterator

from jori.tasks.pii import addresses
from jori.tasks.pii.digits import digits_of
from jori.tasks.pii.rule import Span, compiled

NUMBER_KINDS = frozenset({"resident", "foreigner", "phone", "card", "account", "passport", "licence"})
MIN_DIGITS, MAX_DIGITS = 6, 19
MAX_GROUPS = 16
# Without the comma, which groups amounts and parts the items of an array.
GAPS = "-. \t/_~|*"
GAPS_TO_SPACES = bytes.maketrans(GAPS.encode(), b" " * len(GAPS))
NUMBER = rf"\d(?:[{GAPS}]{{0,3}}\d){{{MIN_DIGITS - 1},}}"
ROAD_OR_LOT = f"{addresses.ROAD}|{addresses.LOT}"
STREET_ENDING = rf"[로길동리읍면가],? ?(?:산 ?|지하 ?)?{addresses.NUMBER}"


def find_repeats(text: bytes, found: list[Span], doubtful: list[Span]) -> Iterator[Span]:
    kind_of_value = {text[start:end].lower(): kind for start, end, kind in found}
    for start, end, _ in doubtful:
        if kind := kind_of_value.get(text[start:end].lower()):
            yield Span(start, end, kind)
    yield from repeated_numbers(text, found)
    yield from repeated_streets(text, found)


def repeated_numbers(text: bytes, found: list[Span]) -> Iterator[Span]:
    numbers = (span for span in found if span.kind in NUMBER_KINDS)
    known = {digits: span for span in numbers for digits in spellings(text[span.start : span.end], span.kind)}
    for first, last in gaps_between(found, len(text)) if known else ():
        for number in compiled(NUMBER).finditer(text, first, last):
            for start, end, digits in stretches(number.group(), number.start()):
                if original := known.get(digits):
                    # A passport's letters, or a licence's province.
                    prefix = text[original.start : original.end].rstrip(b"0123456789-. ")
                    yield Span(start - len(prefix) if text.endswith(prefix, 0, start) else start, end, original.kind)


def spellings(value: bytes, kind: str) -> tuple[bytes, ...]:
    """The digits of a value, and what becomes of them when it is stored as a number, dialled from abroad or halved."""
    digits = digits_of(value)
    if kind == "phone" and len(digits) >= 9 and digits.startswith((b"0", b"82")):
        national = digits.lstrip(b"0").removeprefix(b"82").lstrip(b"0")
        return digits, national, b"0" + national, b"82" + national
    if kind in ("resident", "foreigner") and len(digits) >= 13:
        return digits, digits[-13:], digits.lstrip(b"0"), digits[-7:]
    return (digits, digits.lstrip(b"0")) if len(digits) >= 10 else (digits,)


def repeated_streets(text: bytes, found: list[Span]) -> Iterator[Span]:
    """An address given in full is often mentioned again by its road and number alone."""
    matches = (compiled(ROAD_OR_LOT).search(text[start:end]) for start, end, kind in found if kind == "address")
    known = {match.group() for match in matches if match}
    sizes = sorted({len(words) for words in known}, reverse=True)
    for first, last in gaps_between(found, len(text)) if known else ():
        for ending in compiled(STREET_ENDING).finditer(text, first, last):
            end = ending.end()
            if size := next((size for size in sizes if size <= end and text[end - size : end] in known), None):
                yield addresses.with_tail(text, end - size, end)


def gaps_between(spans: list[Span], size: int) -> Iterator[tuple[int, int]]:
    position = 0
    for start, end, _ in [*spans, Span(size, size, "")]:
        if start - position >= MIN_DIGITS:
            yield position, start
        position = end


def stretches(run: bytes, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Start, end and digits of each stretch of whole groups in `run` that is as long as a personal number."""
    groups = run.translate(GAPS_TO_SPACES).split(b" ")
    for index, first in enumerate(groups):
        digits, end = b"", offset - 1
        for group in groups[index : index + MAX_GROUPS] if first else ():
            digits += group
            end += len(group) + 1
            if len(digits) > MAX_DIGITS:
                break
            if group and len(digits) >= MIN_DIGITS:
                yield offset, end, digits
        offset += len(first) + 1
