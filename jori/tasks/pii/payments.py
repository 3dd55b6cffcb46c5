"""Cards and bank accounts, and the bare numbers that only a label identifies."""

from jori.tasks.pii.digits import SEPARATOR, digits_of, is_fragment, is_in_code, is_in_row_of_numbers, is_quantity
from jori.tasks.pii.labels import OTHER, label_of
from jori.tasks.pii.rule import Candidate, Rule, Span, any_of, contains

PARTLY_HIDDEN = r"[\d*xX●]{4}"
CARD = (
    rf"\d{{4}}-\d{{4}}-\d{{4}}-\d{{4}}"
    rf"|\b\d{{4}}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}(?:\d{{3,4}}\b|[\d*]{{3}}\*|[xX●]{{4}})"
    rf"|\b3\d{{3}}{SEPARATOR}[\d*]{{6}}{SEPARATOR}\d{{4,5}}\b|\b\d{{4,6}}\*{{6,8}}\d{{4}}\b"
    rf"|(?:\*{{4}}[- ]){{3}}\d{{4}}\b"
)
# Dates, which start with their year or have only short groups, are left out because they would slow the scan.
HYPHENATED = (
    r"\b(?:\d{3,6}-\d{3,8}|\d{2}-\d{4,8}|(?:\d{2,3}|\d{5,6})-\d{1,2}-\d{4,8}|\d{4}-\d{1,2}-\d{5,8})(?:-\d{1,8}){0,3}\b"
)
STARRED = r"\b\d{3,6}-(?:\d{2,6}-)?\d{0,4}\*{2,7}\d{0,4}(?:-[\d*]{1,7}){0,2}"
SPACED = r"\b\d{3,6}(?: \d{2,6} \d{4,7}(?: \d{1,3})?|\.\d{2,6}\.\d{4,7}(?:\.\d{1,3})?)\b"
BARE = r"\b\d{9,16}\b"

# Lengths of the groups in the layouts that Korean banks use.
ACCOUNT_LAYOUTS = frozenset(
    tuple(map(int, layout))
    for layout in "336 326 436 427 426 626 365 3442 3443 4441 3261 3623 3624 3243 2723 3281 327 337 346 526 4251".split()
)
TOSS_PREFIX = b"1000-"
# How many digits a number may have for its label to count.
DIGIT_COUNTS = {
    "account": range(10, 17),
    "card": range(14, 17),
    "resident": range(13, 14),
    "foreigner": range(13, 14),
    "licence": range(10, 13),
    "passport": range(9, 10),
    "phone": range(9, 13),
}
CARD_ISSUER = any_of(r"^4\d{15}$ ^5[1-5]\d{14}$ ^3[47]\d{13}$ ^3[56]\d{12,14}$ ^6[025]\d{14}$ ^9\d{15}$ ^2[2-7]\d{14}$")


def passes_luhn(digits: bytes) -> bool:
    values = [digit - 48 for digit in reversed(digits)]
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
    if is_valid and not is_in_row_of_numbers(candidate):
        return candidate.span("card")
    if label == OTHER or is_in_row_of_numbers(candidate) or is_series(digits) or candidate.before(1) == b"[":
        return None
    return candidate.span("card")


def is_series(digits: bytes) -> bool:
    """Whether four groups read as bits, years, sizes or even steps rather than as a card."""
    groups = [int(digits[index : index + 4]) for index in range(0, len(digits), 4)]
    return (
        digits[:1] == b"0"
        or not digits.strip(b"01")
        or all(1900 <= group <= 2100 for group in groups)
        or all(group % 100 == 0 or group % 256 == 0 for group in groups)
        or (len(groups) == 4 and max(groups) - min(groups) < 100 and len(set(groups)) > 1)
    )


def judge_by_label(candidate: Candidate) -> Span | None:
    value = candidate.value
    count = len(digits_of(value)) + value.count(b"*")
    if not 9 <= count <= 16 or is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label in DIGIT_COUNTS and count in DIGIT_COUNTS[label]:
        return None if is_quantity(candidate) else candidate.span(label)
    if label == OTHER:
        return None
    if value.isdigit():
        is_card = count >= 14 and contains(CARD_ISSUER, value) and passes_luhn(value) and not is_in_code(candidate)
        return candidate.span("card") if is_card else None
    layout = tuple(len(group) for group in value.split(b"-"))
    is_account = layout in ACCOUNT_LAYOUTS or (layout == (4, 4, 4) and value.startswith(TOSS_PREFIX))
    # Document numbers begin with a year or a department's code.
    if is_account and not contains(r"^(?:19|20)\d\d-", value) and not contains(r"\w[-/]$", candidate.before(2)):
        return candidate.span("account")
    return None


RULES = (
    Rule(CARD, judge_card),
    Rule(f"{HYPHENATED}|{STARRED}|{SPACED}|{BARE}", judge_by_label),
)
