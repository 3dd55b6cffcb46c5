"""Cards and bank accounts, and the bare numbers that only a label identifies."""

from jori.tasks.data.pii.labels import label_of
from jori.tasks.data.pii.phones import HYPHENATED_MOBILE
from jori.tasks.data.pii.rule import (
    CELL_GAP,
    OTHER,
    SEPARATOR,
    Candidate,
    Rule,
    Span,
    any_of,
    contains,
    digits_of,
    is_fragment,
    is_in_code,
    is_in_row_of_numbers,
    is_quantity,
)

PARTLY_HIDDEN = r"[\d*xX●]{4}"
LAST_GROUP = r"(?:\d{3,4}\b|[\d*]{3}\*|[xX●]{4})"
CARD = (
    r"\d{4}-\d{4}-\d{4}-\d{4}(?:-\d{1,3}\b)?|\b[3-69]\d{3}(?:/\d{4}){3}\b"
    rf"|\b\d{{4}}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}{LAST_GROUP}"
    rf"|\b3\d{{3}}{SEPARATOR}[\d*]{{6}}{SEPARATOR}\d{{4,5}}\b|\b\d{{4,6}}\*{{6,8}}\d{{4}}\b"
    rf"|(?:\*{{4}}[- ]){{3}}\d{{4}}\b"
)
# Dates, page ranges and CVE numbers are too short for these shapes, which keeps them from slowing the scan.
HYPHENATED = (
    r"\b(?:\d{2,6}-\d{3,8}-\d{1,8}|\d{2,6}-\d{1,2}-\d{4,8}|\d{3,6}-\d\d-\d{2,3}-\d{3,6}|\d{2,8}-\d{6,12}|\d{5,12}-\d{2,5})"
    r"(?:-\d{1,8}){0,2}\b"
)
STARRED = r"\b\d{3,6}-(?:\d{2,6}-)?\d{0,4}\*{2,7}\d{0,4}(?:-[\d*]{1,7}){0,2}"
SPACED = r"\b\d{3,6}(?: \d{2,6} \d{4,7}(?: \d{1,3})?|\.\d{2,6}\.\d{4,7}(?:\.\d{1,3})?)\b"
IN_CELLS = rf"\b[3-69]\d{{3}}(?:{CELL_GAP}\d{{4}}){{3}}\b"
BARE = r"\b\d{9,16}\b"

# Lengths of the groups in the layouts that Korean banks use.
ACCOUNT_LAYOUTS = any_of("""
    3-2-6 3-2-7 3-3-6 3-3-7 3-4-6 3-6-5 4-2-6 4-2-7 4-3-6 5-2-6 6-2-6
    2-7-2-3 3-2-4-3 3-2-6-1 3-2-8-1 3-4-4-2 3-4-4-3 3-6-2-3 3-6-2-4 4-2-5-1 4-4-4-1
""")
TOSS_ACCOUNT = r"^100\d-\d{4}-\d{4}$"
YEAR_FIRST = r"^(?:19|20)\d\d-"
TIME_OR_AMOUNT = r"^20[0-3]\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)$|000000$"
# How many digits a number may have for its label to count.
DIGIT_COUNTS = {
    "account": range(10, 17),
    "card": range(14, 17),
    "resident": range(13, 14),
    "foreigner": range(13, 14),
    "licence": range(10, 13),
    "passport": range(9, 10),
    "phone": range(10, 13),
}
CARD_ISSUER = r"^(?:(?:4\d|5[1-5]|2[2-7]|35|6[025]|94)\d{14}|3[47]\d{13}|36\d{12})$"


def passes_luhn(digits: bytes) -> bool:
    values = [digit - ord("0") for digit in reversed(digits)]
    return (sum(values[::2]) + sum(sum(divmod(2 * value, 10)) for value in values[1::2])) % 10 == 0


def judge_card(candidate: Candidate) -> Span | None:
    value = candidate.value
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label in ("card", "account"):
        return candidate.span(label)
    digits = digits_of(value)
    is_valid = contains(CARD_ISSUER, digits) and passes_luhn(digits)
    if b"-" in value:
        is_in_uuid = contains(r"[0-9a-fA-F]{4}-$", candidate.before(5)) or contains(
            r"^-?[0-9a-fA-F]{4}", candidate.after(5)
        )
        return None if is_in_uuid or (label == OTHER and not is_valid) else candidate.span("card")
    if is_valid:
        is_card = not contains(r"(?:^|\s)\d{4} +$", candidate.before(8)) or follows_a_card(candidate)
    else:
        is_printed_array = is_in_row_of_numbers(candidate) or candidate.before(1) == b"["
        is_card = label != OTHER and not is_printed_array and not is_series(digits)
    return candidate.span("card") if is_card else None


def follows_a_card(candidate: Candidate) -> bool:
    return candidate.previous is not None and candidate.start - candidate.previous.end <= 2


def is_series(digits: bytes) -> bool:
    """Whether four groups read as bits, years, sizes or even steps rather than as a card."""
    groups = [int(digits[index : index + 4]) for index in range(0, len(digits), 4)]
    return (
        digits[:1] == b"0"
        or not digits.strip(b"01")
        or all(1900 <= group <= 2100 for group in groups)
        or all(group % 10 == 0 or group % 256 == 0 for group in groups)
        or (groups == sorted(groups) and bool(groups) and groups[-1] < 1.5 * groups[0])
        or 0 < max(groups, default=0) - min(groups, default=0) < 100
    )


def judge_by_label(candidate: Candidate) -> Span | None:
    value = candidate.value
    count = len(digits_of(value)) + value.count(b"*")
    closes_bold_text = value.endswith(b"**") and value.count(b"*") == 2
    if not 9 <= count <= 16 or closes_bold_text or is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label in DIGIT_COUNTS and count in DIGIT_COUNTS[label]:
        is_document = contains(YEAR_FIRST, value) and (label == "phone" or has_code_in_front(candidate))
        is_other = is_document or is_quantity(candidate) or contains(TIME_OR_AMOUNT, value)
        return None if is_other else candidate.span(label)
    if label == OTHER:
        return None
    if value.isdigit():
        is_card = count >= 14 and contains(CARD_ISSUER, value) and passes_luhn(value) and not is_in_code(candidate)
        return candidate.span("card") if is_card else None
    # A phone number with the next thing's digits run on.
    if contains(HYPHENATED_MOBILE, value) or (contains(r"^:\d\d", candidate.after(3)) and value.startswith(b"0")):
        return None
    is_document = has_code_in_front(candidate) or contains(YEAR_FIRST, value)
    return candidate.span("account") if has_account_layout(value) and not is_document else None


def has_code_in_front(candidate: Candidate) -> bool:
    return contains(r"\w[-/]$", candidate.before(2))


def has_account_layout(value: bytes) -> bool:
    layout = "-".join(str(len(group)) for group in value.split(b"-"))
    return contains(f"^{ACCOUNT_LAYOUTS}$", layout.encode()) or contains(TOSS_ACCOUNT, value)


RULES = (
    Rule(CARD, judge_card),
    Rule(f"{HYPHENATED}|{STARRED}|{SPACED}|{IN_CELLS}|{BARE}", judge_by_label),
)
