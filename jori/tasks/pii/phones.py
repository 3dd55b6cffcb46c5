"""Telephone numbers: Korean ones in numerals or spelled out, and international ones."""

from jori.tasks.pii.digits import SEPARATOR, digits_of, is_fragment, is_in_code, is_in_row_of_numbers, is_quantity
from jori.tasks.pii.labels import OTHER, label_of
from jori.tasks.pii.rule import Candidate, Rule, Span, contains

PREFIX = r"(?:1[016789]|2|3[1-3]|4[1-4]|5[1-5]|6[1-4]|[678]0|50\d?|303)"
SUBSCRIBER = rf"\d{{3,4}}{SEPARATOR}?\d{{4}}"
# "02-123-4567~9" gives three lines.
MORE_LINES = r"(?:~\d{1,4}\b)?"
MOBILE = r"010(?: ?[-./_~,] ?| {1,2})\d{4}(?: ?[-./_~,] ?| {1,2})\d{4}"
DOMESTIC = rf"(?:\(0{PREFIX}\)[ -]?|\b0{PREFIX}(?:\) ?|{SEPARATOR})?){SUBSCRIBER}\b{MORE_LINES}"
KOREA = rf"(?:\(\+?82\)|\+ ?\(?82\)?|\b(?:00\d?)?82){SEPARATOR}?(?:\(0\) ?)?(?:\(0?{PREFIX}\)|0?{PREFIX}\)?){SEPARATOR}?{SUBSCRIBER}\b"
INTERNATIONAL = r"(?:\+[1-9]\d{0,2}|\(\+[1-9]\d{0,2}\))(?:[-. ]?\(\d{1,4}\)[-. ]?\d{2,4}|[-. ]\d{1,5})(?:[-. ]\d{2,8}){1,4}\b|\+[1-9]\d{9,13}\b"
STARRED = r"\b01[016789][-. ](?:[\d*]{1,2}\*\*[-. ](?:\d{4}\b|\d\d\*\*|\*\*\d\d)|\d{3,4}[-. ](?:[\d*]{2}\*\*|\*\*\d\d))"
SERVICE = r"\b1[568]\d\d(?: ?- ?|[. ])\d{4}\b|\b1[568](?:00|11|22|33|44|55|66|77|88|99)\d{4}\b"
LOCAL = r"\b[2-9]\d{2,3}-\d{4}\b|(?:\(\d{3}\) ?|\b\d{3}[-.])\d{3}[-.]\d{4}\b"

SPOKEN_DIGIT = "[0-9공영빵일이삼사오육륙칠팔구]"
SPOKEN_GAP = r"(?: ?[-.,] ?| |[에의] ?| ?다시 ?)"
SPOKEN = (
    rf"[0공영] ?[1일] ?[0공영](?:{SPOKEN_GAP}?{SPOKEN_DIGIT}){{8}}"
    rf"|(?:[공영](?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공)|0{PREFIX})"
    rf"{SPOKEN_GAP}{SPOKEN_DIGIT}{{3,4}}{SPOKEN_GAP}{SPOKEN_DIGIT}{{4}}"
    rf"|공(?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공){SPOKEN_DIGIT}{{7,8}}"
)
SERVICE_PREFIXES = frozenset(
    b"1522 1533 1544 1551 1555 1566 1577 1588 1599 1600 1644 1660 1661 1666 1668 1670 1688 1800 1811 1833 1855 1866 1877 1899".split()
)


def judge_mobile(candidate: Candidate) -> Span | None:
    if candidate.before(1).isdigit() or candidate.after(1).isdigit():
        return None
    # Only another long group makes it an account number; "1.010-…" is an item of a list.
    if contains(r"\d\d-$", candidate.before(3)) and is_fragment(candidate) and not follows_a_span(candidate):
        return None
    return candidate.span("phone")


def follows_a_span(candidate: Candidate) -> bool:
    return candidate.previous is not None and candidate.previous.end == candidate.start - 1


def judge_domestic(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    value = candidate.value
    if value.startswith(b"010") and len(digits_of(value)) == 11:
        return candidate.span("phone")
    label = label_of(candidate)
    if value.isdigit() and label in ("account", OTHER):
        return None
    is_plain = value.isdigit() or value.count(b".") == 1 or is_in_row_of_numbers(candidate)
    if label != "phone" and is_plain and (not value.isdigit() or value.startswith(b"82") or is_in_code(candidate)):
        return None
    return candidate.span("phone")


def judge_international(candidate: Candidate) -> Span | None:
    value = candidate.value
    if not 9 <= len(digits_of(value)) <= 15 or is_fragment(candidate) or candidate.before(1).isdigit():
        return None
    is_plain = value[1:].isdigit() or value.count(b".") == 1
    return None if is_plain and label_of(candidate) != "phone" else candidate.span("phone")


def judge_service(candidate: Candidate) -> Span | None:
    if is_fragment(candidate) or is_quantity(candidate):
        return None
    value = candidate.value
    first, last = value[:4], value[-4:]
    label = label_of(candidate)
    is_known = first in SERVICE_PREFIXES
    # "1600-1700" and "1588-1679" are spans of years.
    is_range = 0 < int(last) - int(first) <= 110
    if label == "phone":
        return candidate.span("phone") if is_known or not is_range else None
    return candidate.span("phone") if is_known and b"-" in value and not is_range and label != OTHER else None


def judge_local(candidate: Candidate) -> Span | None:
    if is_fragment(candidate) or is_quantity(candidate) or label_of(candidate) != "phone":
        return None
    return candidate.span("phone")


def judge_spoken(candidate: Candidate) -> Span | None:
    if candidate.value.isascii() or is_fragment(candidate):
        return None
    return candidate.span("phone")


RULES = (
    Rule(MOBILE, judge_mobile),
    Rule(f"{DOMESTIC}|{KOREA}|{STARRED}", judge_domestic),
    Rule(INTERNATIONAL, judge_international),
    Rule(SERVICE, judge_service),
    Rule(SPOKEN, judge_spoken),
    Rule(LOCAL, judge_local),
)
