"""Patterns and validators for personal numbers: state-issued ids, telephones, cards and bank accounts."""

from jori.tasks.data.pii.labels import REACH_BYTES, label_of
from jori.tasks.data.pii.rule import (
    CELL_GAP,
    DOUBTFUL,
    OTHER,
    PROVINCE_SHORT,
    SEPARATOR,
    Candidate,
    Rule,
    Span,
    any_of,
    compiled,
    contains,
    digits_of,
    is_fragment,
    is_in_code,
    is_in_row_of_numbers,
    is_quantity,
    touches_a_date,
)

# Numbers issued by the state: resident, foreigner, passport and driving licence.

BIRTH = r"\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
HIDDEN = "[*xX●○•#■□]"
REGISTRATION = rf"{BIRTH} ?- ?[1-8]\d{{6}}|\b{BIRTH}(?:[./_]| {{1,2}})?[1-8]\d{{6}}\b"
STARRED_REGISTRATION = (
    rf"\b{BIRTH}(?: ?- ?| )?(?:[1-8]\d{{0,4}} ?(?:\\?{HIDDEN}){{2,8}}|(?:\\?\*){{7}})|\*{{6}} ?- ?[1-8]\d{{6}}\b"
)
# A mistyped date, or the part that shows birth and sex.
IRREGULAR_REGISTRATION = rf"\b\d{{6}} ?- ?\d{{7}}\b|\b{BIRTH}-[1-8]\b|\b\d\d\.\d\d\.\d\d ?- ?\d{{7}}\b"
# With the year in full, or with another mark between the halves.
LOOSE_REGISTRATION = rf"\b(?:19|20){BIRTH}(?: ?- ?| )[1-8]\d{{6}}\b|\b{BIRTH}(?: ?[~,*/] ?|--|{CELL_GAP})[1-8]\d{{6}}\b"
HALF_LEAD = r" ?(?:[67]|여섯|일곱)? ?자리(?:는|가|수)?[ :|]{0,3}"
HALF_REGISTRATION = rf"앞{HALF_LEAD}{BIRTH}\b|[뒤뒷]{HALF_LEAD}[1-8]\d{{6}}\b"
# Then the rules for a whole number apply.
OTHER_HALF = rf"^(?: ?- ?[1-8*]|(?: ?[./_~,*] ?|--| {{1,2}}|{CELL_GAP})[1-8]\d{{6}}\b)"
HANGUL_DIGIT = "[공영일이삼사오육칠팔구]"
SPOKEN_REGISTRATION = f"{HANGUL_DIGIT}{{6}}(?: ?- ?| | ?다시 ?|에 )?{HANGUL_DIGIT}{{7}}"

# Korean passports are M12345678 or, since 2021, M123A4567.
PASSPORT = r"\b[A-Z]{1,2}[ -]?\d{7,9}\b|\b[A-Za-z]\d{3}[A-Za-z]\d{4}\b|\b[msrgd]\d{8}\b"
KOREAN_PASSPORT = r"^[MSRGD](?:\d{8}|\d{3}[A-Z]\d{4})$"
LICENCE = rf"(?:{PROVINCE_SHORT}[ -]?(?:\d\d-)?|\b(?:1[1-9]|2[0-8]){SEPARATOR})\d\d{SEPARATOR}\d{{6}}{SEPARATOR}\d\d\b"
LICENCE_SERIAL = r"\b\d\d-\d{6}-\d\d\b"

CHECKSUM_WEIGHTS = (2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5)
REGISTRATION_KINDS = ("resident", "foreigner")


def registration_kind(value: bytes) -> str:
    sex = value[-7:-6] if value[-7:].isdigit() else digits_of(value)[6:7]
    return "foreigner" if sex in (b"5", b"6", b"7", b"8") else "resident"


def passes_old_checksum(digits: bytes) -> bool:
    total = sum(weight * (digit - ord("0")) for weight, digit in zip(CHECKSUM_WEIGHTS, digits[:12], strict=True))
    return (11 - total % 11) % 10 == int(digits[12:])


def is_born_after_2040(digits: bytes) -> bool:
    return digits[6] in b"3478" and digits[:2] > b"40"


def validate_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    is_run_on = candidate.before(1).isdigit() or candidate.after(1).isdigit()
    if is_run_on and not (b"-" in value and touches_a_date(candidate)):
        return None
    found = candidate.span(registration_kind(value))
    if b"-" in value:
        # A company's registration number has the same pattern.
        return None if contains(r"법인 ?(?:등록)? ?번호[ :)|]*$", candidate.before(30)) else found
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label in REGISTRATION_KINDS:
        return found
    if label in (OTHER, "account") or b"." in value or is_in_row_of_numbers(candidate) or is_quantity(candidate):
        return None
    digits = digits_of(value)
    # Milliseconds since 1970 have thirteen digits too.
    if value.isdigit() and b"12" <= value[:2] <= b"19":
        is_child = digits[6] in b"34" and passes_old_checksum(digits) and not candidate.before(8).isascii()
        return found if is_child else None
    return None if is_born_after_2040(digits) or (is_in_code(candidate) and not passes_old_checksum(digits)) else found


def validate_starred_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    # Without a hyphen, two stars may close bold text.
    if b"-" not in value and value.count(b"*") in (2, 3) and label_of(candidate) not in REGISTRATION_KINDS:
        return None
    return None if is_fragment(candidate) else candidate.span(registration_kind(value))


def validate_irregular_registration(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    is_whole = contains(r"^\d{6}-[1-8]\d{6}$", candidate.value) and not is_in_code(candidate)
    return (
        candidate.span(registration_kind(candidate.value))
        if label in REGISTRATION_KINDS or (is_whole and label not in (OTHER, "account"))
        else None
    )


def validate_loose_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    label = label_of(candidate)
    # No range runs from a date to a number of seven digits, unless it is one of amounts.
    is_plain = b"~" in value and label != OTHER and not is_quantity(candidate)
    is_personal = (label in REGISTRATION_KINDS or is_plain) and not is_fragment(candidate)
    return candidate.span(registration_kind(value)) if is_personal else None


def validate_half_registration(candidate: Candidate) -> Span | None:
    """The label is looked for past the other half, which would be a barrier to `label_of`."""
    _, start, end, previous = candidate
    if contains(OTHER_HALF, candidate.after(16)):
        return None
    digits = compiled(r"\d{6,7}$").search(candidate.value).group()
    follows_half = previous is not None and previous.kind in REGISTRATION_KINDS and start - previous.end < REACH_BYTES
    if follows_half or contains("주민|민번|외국인 ?등록", candidate.before(REACH_BYTES)):
        return Span(end - len(digits), end, registration_kind(digits))
    return None


def validate_spoken_registration(candidate: Candidate) -> Span | None:
    label = label_of(candidate)
    return candidate.span(label if label in REGISTRATION_KINDS else DOUBTFUL)


def validate_passport(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    is_korean = contains(KOREAN_PASSPORT, candidate.value) and not is_in_code(candidate)
    is_passport = label == "passport" or (label != OTHER and (is_korean or follows_registration(candidate)))
    return candidate.span("passport" if is_passport else DOUBTFUL)


def follows_registration(candidate: Candidate) -> bool:
    """In a roster the column's label is far above, but the person's registration number is in the next cell."""
    text, start, _, previous = candidate
    if previous is None or previous.kind not in REGISTRATION_KINDS or start - previous.end > 8:
        return False
    return not text[previous.end : start].strip(b" \t|,/")


def validate_licence(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label == "licence" or (b"-" in candidate.value and label not in (OTHER, "account")):
        return candidate.span("licence")
    return None


def validate_licence_serial(candidate: Candidate) -> Span | None:
    return candidate.span("licence") if not is_fragment(candidate) and label_of(candidate) == "licence" else None


IDENTITY_RULES = (
    Rule(REGISTRATION, validate_registration),
    Rule(STARRED_REGISTRATION, validate_starred_registration),
    Rule(IRREGULAR_REGISTRATION, validate_irregular_registration),
    Rule(LOOSE_REGISTRATION, validate_loose_registration),
    Rule(HALF_REGISTRATION, validate_half_registration),
    Rule(SPOKEN_REGISTRATION, validate_spoken_registration),
    Rule(LICENCE, validate_licence),
    Rule(LICENCE_SERIAL, validate_licence_serial),
    Rule(PASSPORT, validate_passport),
)


# Telephone numbers: Korean ones in numerals or spelled out, and international ones.

AREA_CODE = r"(?:1[016789]|2|3[1-3]|4[1-4]|5[1-5]|6[1-4]|[678]0|50\d?|303)"
SUBSCRIBER = rf"\d{{3,4}}{SEPARATOR}?\d{{4}}"
# "02-123-4567~9" gives three lines.
MORE_LINES = r"(?:~\d{1,4}\b|-\d\b)?"
MOBILE_GAP = rf"(?: ?[-./_~,*] ?|[-*]{{2,3}}| {{1,2}}|{CELL_GAP})"
# Distinctive enough to count even when letters touch it.
MOBILE = rf"010(?:{MOBILE_GAP}\d{{4}}{MOBILE_GAP}\d{{4}}|\(\d{{4}}\)\d{{4}}|[2-9]\d{{7}})|\[010\] ?\d{{4}}[-. ]\d{{4}}"
HYPHENATED_MOBILE = r"^010-\d{4}-\d{4}"
DIGIT_BY_DIGIT = r"\b0 1 0(?: \d){8}\b|\b0-1-0(?:-\d){8}\b"
PHONE_IN_CELLS = rf"\b0{AREA_CODE}{CELL_GAP}\d{{3,4}}{CELL_GAP}\d{{4}}\b"
DOMESTIC = rf"(?:\(0{AREA_CODE}\)[ -]?|\b0{AREA_CODE}(?:\) ?|{SEPARATOR})?){SUBSCRIBER}\b{MORE_LINES}"
AFTER_LETTERS = rf"0{AREA_CODE}-\d{{3,4}}-\d{{4}}"
KOREA = (
    rf"(?:\(\+?82\)|\+ ?\(?82\)?|\b(?:00\d?)?82){SEPARATOR}?(?:\(0\) ?)?"
    rf"(?:\(0?{AREA_CODE}\)|0?{AREA_CODE}\)?){SEPARATOR}?{SUBSCRIBER}\b"
)
INTERNATIONAL = (
    r"(?:\+[1-9]\d{0,2}|\(\+[1-9]\d{0,2}\))"
    r"(?:(?:[-. ]?\(\d{1,4}\)[-. ]?\d{2,4}|[-. ]\d{1,5})(?:[-. ]\d{2,8}){1,4}|[- ]?\d{9,11})\b"
)
PHONE_STARRED = (
    r"\b01[016789][-. ](?:[\d*]{1,2}\*\*[-. ](?:\d{4}\b|\d\d\*\*|\*\*\d\d)|\d{3,4}[-. ](?:[\d*]{2}\*\*|\*\*\d\d))"
)
SERVICE = r"\b1[568]\d\d(?: ?- ?|[. ])\d{4}\b|\b1[568](?:00|11|22|33|44|55|66|77|88|99)\d{4}\b"
# Without an area code, or North American. Those that begin like a year are left out.
LOCAL = r"\b(?:[2-9]\d\d|2[1-9]\d\d|[3-9]\d{3})-\d{4}\b|(?:\(\d{3}\) ?|\b\d{3}[-.])\d{3}[-.]\d{4}\b"

SPOKEN_DIGIT = "(?:[0-9공영빵일이삼사오육륙칠팔구]|하나|둘)"
SPOKEN_GAP = r"(?: ?[-.,] ?| |[에의] ?| ?다시 ?)"
SPOKEN = (
    rf"[0공영oO] ?[1일] ?[0공영oO](?:{SPOKEN_GAP}?{SPOKEN_DIGIT}){{8}}"
    rf"|(?:[공영](?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공)|0{AREA_CODE})"
    rf"{SPOKEN_GAP}{SPOKEN_DIGIT}{{3,4}}{SPOKEN_GAP}{SPOKEN_DIGIT}{{4}}"
    rf"|공(?:일[일육칠팔구]|이|[삼사오육][일이삼사오]|[칠팔]공){SPOKEN_DIGIT}{{7,8}}"
    rf"|일(?:오팔팔|오칠칠|오사사|오구구|육사사|육팔팔|팔구구){SPOKEN_GAP}?{SPOKEN_DIGIT}{{4}}"
)
SERVICE_PREFIX = "^(?:15(?:22|33|44|51|55|66|77|88|99)|16(?:00|44|6[0168]|70|88)|18(?:00|11|33|55|66|77|99))"
CALL_BEFORE = r"(?i)\b(?:call|contact|reach|dial|text)(?:ing|ed)?\b[^.\n]*$"
LATITUDE_AND_LONGITUDE = r"^\+\d\d?\.\d{3,}[ -]\d{1,3}\.\d{3,}$"
US_POSTCODE = r"^\d{5}-\d{4}$"


def validate_mobile(candidate: Candidate) -> Span | None:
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


def validate_digit_by_digit(candidate: Candidate) -> Span | None:
    is_array = is_bits(digits_of(candidate.value)) or is_in_row_of_numbers(candidate) or candidate.before(1) == b"["
    return candidate.span("phone") if not is_array or label_of(candidate) == "phone" else None


def validate_domestic(candidate: Candidate) -> Span | None:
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


def validate_international(candidate: Candidate) -> Span | None:
    value = candidate.value
    if not 9 <= len(digits_of(value)) <= 15 or is_fragment(candidate) or candidate.before(1).isdigit():
        return None
    # A signed number.
    is_plain = value[1:].isdigit() or value.count(b".") == 1 or contains(LATITUDE_AND_LONGITUDE, value)
    return None if is_plain and label_of(candidate) != "phone" else candidate.span("phone")


def validate_service(candidate: Candidate) -> Span | None:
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


def validate_local(candidate: Candidate) -> Span | None:
    if is_fragment(candidate) or is_quantity(candidate):
        return None
    value, label = candidate.value, label_of(candidate)
    is_american = value.startswith(b"(") or (len(value) == 12 and contains(CALL_BEFORE, candidate.before(40)))
    return candidate.span("phone") if label == "phone" or (is_american and label != OTHER) else None


def validate_spoken(candidate: Candidate) -> Span | None:
    if not contains("[가-힣oO]", candidate.value) or candidate.before(1).isalpha() or is_fragment(candidate):
        return None
    return candidate.span("phone")


PHONE_RULES = (
    Rule(MOBILE, validate_mobile),
    Rule(f"{DOMESTIC}|{AFTER_LETTERS}|{KOREA}|{PHONE_STARRED}", validate_domestic),
    Rule(INTERNATIONAL, validate_international),
    Rule(SERVICE, validate_service),
    Rule(SPOKEN, validate_spoken),
    Rule(DIGIT_BY_DIGIT, validate_digit_by_digit),
    Rule(f"{LOCAL}|{PHONE_IN_CELLS}", validate_local),
)


# Cards and bank accounts, and the bare numbers that only a label identifies.

PARTLY_HIDDEN = r"[\d*xX●]{4}"
LAST_GROUP = r"(?:\d{3,4}\b|[\d*]{3}\*|[xX●]{4})"
CARD = (
    r"\d{4}-\d{4}-\d{4}-\d{4}(?:-\d{1,3}\b)?|\b[3-69]\d{3}(?:/\d{4}){3}\b"
    rf"|\b\d{{4}}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}{PARTLY_HIDDEN}{SEPARATOR}{LAST_GROUP}"
    rf"|\b3\d{{3}}{SEPARATOR}[\d*]{{6}}{SEPARATOR}\d{{4,5}}\b|\b\d{{4,6}}\*{{6,8}}\d{{4}}\b"
    rf"|(?:\*{{4}}[- ]){{3}}\d{{4}}\b"
)
# Dates, page ranges and CVE numbers are too short for these patterns, which keeps them from slowing the scan.
HYPHENATED = (
    r"\b(?:\d{2,6}-\d{3,8}-\d{1,8}|\d{2,6}-\d{1,2}-\d{4,8}|\d{3,6}-\d\d-\d{2,3}-\d{3,6}|\d{2,8}-\d{6,12}|\d{5,12}-\d{2,5})"
    r"(?:-\d{1,8}){0,2}\b"
)
ACCOUNT_STARRED = r"\b\d{3,6}-(?:\d{2,6}-)?\d{0,4}\*{2,7}\d{0,4}(?:-[\d*]{1,7}){0,2}"
SPACED = r"\b\d{3,6}(?: \d{2,6} \d{4,7}(?: \d{1,3})?|\.\d{2,6}\.\d{4,7}(?:\.\d{1,3})?)\b"
CARD_IN_CELLS = rf"\b[3-69]\d{{3}}(?:{CELL_GAP}\d{{4}}){{3}}\b"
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
# Four coordinates in pixels are grouped like a card.
BOX_BEFORE = r"(?i)(?:<\|?(?:box|quad|rect|points?)\w*\|?>|\bbbox\w*|\bbounding box|\bcoordinates|좌표)[\s\"':=(\[]*$"
CARD_ISSUER = r"^(?:(?:4\d|5[1-5]|2[2-7]|35|6[025]|94)\d{14}|3[47]\d{13}|36\d{12})$"


def passes_luhn(digits: bytes) -> bool:
    values = [digit - ord("0") for digit in reversed(digits)]
    return (sum(values[::2]) + sum(sum(divmod(2 * value, 10)) for value in values[1::2])) % 10 == 0


def validate_card(candidate: Candidate) -> Span | None:
    value = candidate.value
    if is_fragment(candidate) or (b" " in value and contains(BOX_BEFORE, candidate.before(24))):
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


def validate_by_label(candidate: Candidate) -> Span | None:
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


PAYMENT_RULES = (
    Rule(CARD, validate_card),
    Rule(f"{HYPHENATED}|{ACCOUNT_STARRED}|{SPACED}|{CARD_IN_CELLS}|{BARE}", validate_by_label),
)
