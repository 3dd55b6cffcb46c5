"""Checks that every kind of number needs."""

from jori.tasks.pii.rule import Candidate, contains

SEPARATOR = r"(?: ?[-.] ?| {1,2})"
# Between the cells of a table's row, one of which may hold only the hyphen.
CELL_GAP = r"(?: ?\| ?(?:- ?\| ?)?|\t(?:-\t)?)"
UNIT_AFTER = r"^(?: ?(?:원(?:[^가-힣]|$|[을이은의에으입정씩만까])|달러|바이트|%|[mn]s\b|bytes)|년|개|명|건|만 ?원)"
CODE_BEFORE = r"(?:[=*/%^<#$&_+`\[]|\w[(-]|[=*+%<] |= -|\d, |return )$"
CODE_AFTER = r"^(?:[;_]|, \d| [*+=%] |\.[a-z]{2})"
NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


def digits_of(value: bytes) -> bytes:
    return value.translate(None, NOT_DIGITS)


def is_fragment(candidate: Candidate) -> bool:
    """Whether the match is only part of something longer: a decimal, a UUID, a serial number."""
    before, after, value = candidate.before(2), candidate.after(2), candidate.value
    if (before[-1:].isdigit() and value[:1].isdigit()) or after[:1].isdigit():
        return True
    # A dot beside "02-123-4567" numbers a list or ends a sentence; beside "021234567" it makes a decimal.
    joiners = (b"-",) if b"-" in value else (b"-", b".")
    return (before[:1].isdigit() and before[1:] in joiners) or (after[1:].isdigit() and after[:1] in joiners)


def touches_a_date(candidate: Candidate) -> bool:
    """Whether the digits that run into a value are a date or a time, as adjacent HTML spans leave them."""
    before, after = candidate.before(5), candidate.after(8)
    is_date_before = contains(r"\d\d[-./:]\d\d$", before)
    is_date_after = contains(r"^(?:(?:19|20)\d\d(?:[-./] ?\d|년)|\d\d?:\d\d|\d\d\.\d\d\.\d\d)", after)
    is_clear = (is_date_before or not before[-1:].isdigit()) and (is_date_after or not after[:1].isdigit())
    return is_clear and (is_date_before or is_date_after)


def is_quantity(candidate: Candidate) -> bool:
    return contains(UNIT_AFTER, candidate.after(12))


def is_in_row_of_numbers(candidate: Candidate) -> bool:
    """Whether a value written with spaces has more numbers on either side, as in a printed array."""
    return b" " in candidate.value and (
        contains(r"(?:^|[\s\[])\d+ +$", candidate.before(12)) or contains(r"^ +\d+(?:[\s\]]|$)", candidate.after(12))
    )


def is_in_code(candidate: Candidate) -> bool:
    """Whether a bare number is an operand, an element of an array, a commit or part of a URL."""
    return contains(CODE_BEFORE, candidate.before(8)) or contains(CODE_AFTER, candidate.after(4))
