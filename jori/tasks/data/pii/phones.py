"""Telephone numbers: Korean ones in numerals or spelled out, and international ones."""

from jori.tasks.data.pii.labels import label_of
from jori.tasks.data.pii.rule import (
    CELL_GAP,
    OTHER,
    SEPARATOR,
    Candidate,
    Rule,
    Span,
    contains,
    digits_of,
    is_fragment,
    is_in_code,
    is_in_row_of_numbers,
    is_quantity,
    touches_a_date,
)

PREFIX = r"(?:1[016789]|2|3[1-3]|4[1-4]|5[1-5]|6[1-4]|[678]0|50\d?|303)"
SUBSCRIBER = rf"\d{{3,4}}{SEPARATOR}?\d{{4}}"
# "02-123-4567~9" gives three lines.
MORE_LINES = r"(?:~\d{1,4}\b|-\d\b)?"
MOBILE_GAP = rf"(?: ?[-./_~,*] ?|[-*]{{2,3}}| {{1,2}}|{CELL_GAP})"
# Distinctive enough to count even when letters touch it.
MOBILE = rf"010(?:{MOBILE_GAP}\d{{4}}{MOBILE_GAP}\d{{4}}|\(\d{{4}}\)\d{{4}}|[2-9]\d{{7}})|\[010\] ?\d{{4}}[-. ]\d{{4}}"
HYPHENATED_MOBILE = r"^010-\d{4}-\d{4}"
DIGIT_BY_DIGIT = r"\b0 1 0(?: \d){8}\b|\b0-1-0(?:-\d){8}\b"
IN_CELLS = rf"\b0{PREFIX}{CELL_GAP}\d{{3,4}}{CELL_GAP}\d{{4}}\b"
DOMESTIC = rf"(?:\(0{PREFIX}\)[ -]?|\b0{PREFIX}(?:\) ?|{SEPARATOR})?){SUBSCRIBER}\b{MORE_LINES}"
AFTER_LETTERS = rf"0{PREFIX}-\d{{3,4}}-\d{{4}}"
KOREA = (
    rf"(?:\(\+?82\)|\+ ?\(?82\)?|\b(?:00\d?)?82){SEPARATOR}?(?:\(0\) ?)?"
    rf"(?:\(0?{PREFIX}\)|0?{PREFIX}\)?){SEPARATOR}?{SUBSCRIBER}\b"
)
INTERNATIONAL = (
    r"(?:\+[1-9]\d{0,2}|\(\+[1-9]\d{0,2}\))"
    r"(?:(?:[-. ]?\(\d{1,4}\)[-. ]?\d{2,4}|[-. ]\d{1,5})(?:[-. ]\d{2,8}){1,4}|[- ]?\d{9,11})\b"
)
STARRED = r"\b01[016789][-. ](?:[\d*]{1,2}\*\*[-. ](?:\d{4}\b|\d\d\*\*|\*\*\d\d)|\d{3,4}[-. ](?:[\d*]{2}\*\*|\*\*\d\d))"
SERVICE = r"\b1[568]\d\d(?: ?- ?|[. ])\d{4}\b|\b1[568](?:00|11|22|33|44|55|66|77|88|99)\d{4}\b"
# Without an area code, or North American. Those that begin like a year are left out.
LOCAL = r"\b(?:[2-9]\d\d|2[1-9]\d\d|[3-9]\d{3})-\d{4}\b|(?:\(\d{3}\) ?|\b\d{3}[-.])\d{3}[-.]\d{4}\b"

SPOKEN_DIGIT = "(?:[0-9공영빵일이삼사오육륙칠팔구]|하나|둘)"
SPOKEN_GAP = r"(?: ?[-.,] ?| |[에의] ?| ?다시 ?)"
SPOKEN = (
    rf"[0공영oO] ?[1일] ?[0공영oO](?:{SPOKEN_GAP}?{SPOKEN_DIGIT}){{8}}"
    rf"|(?:[공영](?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공)|0{PREFIX})"
    rf"{SPOKEN_GAP}{SPOKEN_DIGIT}{{3,4}}{SPOKEN_GAP}{SPOKEN_DIGIT}{{4}}"
    rf"|공(?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공){SPOKEN_DIGIT}{{7,8}}"
    rf"|일(?:오팔팔|오칠칠|오사사|오구구|육사사|육팔팔|팔구구){SPOKEN_GAP}?{SPOKEN_DIGIT}{{4}}"
)
SERVICE_PREFIX = "^(?:15(?:22|33|44|51|55|66|77|88|99)|16(?:00|44|6[0168]|70|88)|18(?:00|11|33|55|66|77|99))"
US_POSTCODE = r"^\d{5}-\d{4}$"


def judge_mobile(candidate: Candidate) -> Span | None:
    if candidate.before(1).isdigit() or candidate.after(1).isdigit():
        is_whole = contains(HYPHENATED_MOBILE, candidate.value) and not candidate.before(1).isdigit()
        is_phone = is_whole or (not candidate.value.isdigit() and touches_a_date(candidate))
        return candidate.span("phone") if is_phone else None
    if is_bits(candidate.value) and label_of(candidate) != "phone":
        return None
    if candidate.value.isdigit():
        is_in_hash = contains(r"\d[A-Za-z]+$", candidate.before(8)) or candidate.after(1).isalpha()
        if is_in_hash or is_fragment(candidate) or label_of(candidate) == OTHER:
            return None
    return candidate.span("phone")


def is_bits(value: bytes) -> bool:
    return not value.strip(b"01 \t,|")


def judge_digit_by_digit(candidate: Candidate) -> Span | None:
    is_array = is_bits(digits_of(candidate.value)) or is_in_row_of_numbers(candidate) or candidate.before(1) == b"["
    return candidate.span("phone") if not is_array or label_of(candidate) == "phone" else None


def judge_domestic(candidate: Candidate) -> Span | None:
    value = candidate.value
    if is_fragment(candidate) and not (value.count(b"-") == 2 and touches_a_date(candidate)):
        return None
    label = label_of(candidate)
    if label == "phone":
        return candidate.span("phone")
    if is_bits(value):
        return None
    digits = digits_of(value)
    is_mobile = digits.startswith((b"010", b"8210")) and len(digits.lstrip(b"082")) == 10
    if value.isdigit():
        is_phone = label not in ("account", OTHER)
        is_phone = is_phone and (is_mobile or (value.startswith(b"0") and not is_in_code(candidate)))
    else:
        is_decimal = value.replace(b".", b"", 1).isdigit()
        is_phone = is_mobile or not (is_decimal or contains(US_POSTCODE, value) or is_in_row_of_numbers(candidate))
    return candidate.span("phone") if is_phone or value.startswith(b"+") else None


def judge_international(candidate: Candidate) -> Span | None:
    value = candidate.value
    if not 9 <= len(digits_of(value)) <= 15 or is_fragment(candidate) or candidate.before(1).isdigit():
        return None
    # A signed number.
    is_plain = value[1:].isdigit() or value.count(b".") == 1
    return None if is_plain and label_of(candidate) != "phone" else candidate.span("phone")


def judge_service(candidate: Candidate) -> Span | None:
    if is_fragment(candidate) or is_quantity(candidate):
        return None
    value = candidate.value
    first, last = value[:4], value[-4:]
    label = label_of(candidate)
    is_known = contains(SERVICE_PREFIX, first)
    # "1600-1700" and "1588-1679" are spans of years.
    is_range = 0 < int(last) - int(first) <= 110
    if label == "phone":
        return candidate.span("phone") if is_known or not is_range else None
    is_measure = is_range or first[2:] == last[2:] == b"00"
    return candidate.span("phone") if is_known and b"-" in value and not is_measure and label != OTHER else None


def judge_local(candidate: Candidate) -> Span | None:
    if is_fragment(candidate) or is_quantity(candidate) or label_of(candidate) != "phone":
        return None
    return candidate.span("phone")


def judge_spoken(candidate: Candidate) -> Span | None:
    if not contains("[가-힣oO]", candidate.value) or candidate.before(1).isalpha() or is_fragment(candidate):
        return None
    return candidate.span("phone")


RULES = (
    Rule(MOBILE, judge_mobile),
    Rule(f"{DOMESTIC}|{AFTER_LETTERS}|{KOREA}|{STARRED}", judge_domestic),
    Rule(INTERNATIONAL, judge_international),
    Rule(SERVICE, judge_service),
    Rule(SPOKEN, judge_spoken),
    Rule(DIGIT_BY_DIGIT, judge_digit_by_digit),
    Rule(f"{LOCAL}|{IN_CELLS}", judge_local),
)
