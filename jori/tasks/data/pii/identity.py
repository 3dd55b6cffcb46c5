"""Numbers issued by the state: resident, foreigner, passport and driving licence."""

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
    compiled,
    contains,
    digits_of,
    is_fragment,
    is_in_code,
    is_in_row_of_numbers,
    is_quantity,
    touches_a_date,
)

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
SPOKEN_DIGIT = "[공영일이삼사오육칠팔구]"
SPOKEN_REGISTRATION = f"{SPOKEN_DIGIT}{{6}}(?: ?- ?| | ?다시 ?|에 )?{SPOKEN_DIGIT}{{7}}"

# Korean passports are M12345678 or, since 2021, M123A4567.
PASSPORT = r"\b[A-Z]{1,2}[ -]?\d{7,9}\b|\b[A-Za-z]\d{3}[A-Za-z]\d{4}\b|\b[msrgd]\d{8}\b"
KOREAN_PASSPORT = r"^[MSRGD](?:\d{8}|\d{3}[A-Z]\d{4})$"
LICENCE = rf"(?:{PROVINCE_SHORT}[ -]?(?:\d\d-)?|\b(?:1[1-9]|2[0-8]){SEPARATOR})\d\d{SEPARATOR}\d{{6}}{SEPARATOR}\d\d\b"
LICENCE_SERIAL = r"\b\d\d-\d{6}-\d\d\b"

CHECKSUM_WEIGHTS = (2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5)
PERSONAL = ("resident", "foreigner")


def registration_kind(value: bytes) -> str:
    sex = value[-7:-6] if value[-7:].isdigit() else digits_of(value)[6:7]
    return "foreigner" if sex in (b"5", b"6", b"7", b"8") else "resident"


def passes_old_checksum(digits: bytes) -> bool:
    total = sum(weight * (digit - ord("0")) for weight, digit in zip(CHECKSUM_WEIGHTS, digits[:12], strict=True))
    return (11 - total % 11) % 10 == int(digits[12:])


def is_born_after_2040(digits: bytes) -> bool:
    return digits[6] in b"3478" and digits[:2] > b"40"


def judge_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    is_run_on = candidate.before(1).isdigit() or candidate.after(1).isdigit()
    if is_run_on and not (b"-" in value and touches_a_date(candidate)):
        return None
    found = candidate.span(registration_kind(value))
    if b"-" in value:
        # A company's registration number has the same shape.
        return None if contains(r"법인 ?(?:등록)? ?번호[ :)|]*$", candidate.before(30)) else found
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label in PERSONAL:
        return found
    if label in (OTHER, "account") or b"." in value or is_in_row_of_numbers(candidate) or is_quantity(candidate):
        return None
    digits = digits_of(value)
    # Milliseconds since 1970 have thirteen digits too.
    if value.isdigit() and b"12" <= value[:2] <= b"19":
        is_child = digits[6] in b"34" and passes_old_checksum(digits) and not candidate.before(8).isascii()
        return found if is_child else None
    return None if is_born_after_2040(digits) or (is_in_code(candidate) and not passes_old_checksum(digits)) else found


def judge_starred_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    # Without a hyphen, two stars may close bold text.
    if b"-" not in value and value.count(b"*") in (2, 3) and label_of(candidate) not in PERSONAL:
        return None
    return None if is_fragment(candidate) else candidate.span(registration_kind(value))


def judge_irregular_registration(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    is_whole = contains(r"^\d{6}-[1-8]\d{6}$", candidate.value) and not is_in_code(candidate)
    return (
        candidate.span(registration_kind(candidate.value))
        if label in PERSONAL or (is_whole and label not in (OTHER, "account"))
        else None
    )


def judge_loose_registration(candidate: Candidate) -> Span | None:
    value = candidate.value
    label = label_of(candidate)
    # No range runs from a date to a number of seven digits, unless it is one of amounts.
    is_plain = b"~" in value and label != OTHER and not is_quantity(candidate)
    is_personal = (label in PERSONAL or is_plain) and not is_fragment(candidate)
    return candidate.span(registration_kind(value)) if is_personal else None


def judge_half_registration(candidate: Candidate) -> Span | None:
    """The label is looked for past the other half, which would be a barrier to `label_of`."""
    _, start, end, previous = candidate
    if contains(OTHER_HALF, candidate.after(16)):
        return None
    digits = compiled(r"\d{6,7}$").search(candidate.value).group()
    follows_half = previous is not None and previous.kind in PERSONAL and start - previous.end < REACH_BYTES
    if follows_half or contains("주민|민번|외국인 ?등록", candidate.before(REACH_BYTES)):
        return Span(end - len(digits), end, registration_kind(digits))
    return None


def judge_spoken_registration(candidate: Candidate) -> Span | None:
    label = label_of(candidate)
    return candidate.span(label if label in PERSONAL else DOUBTFUL)


def judge_passport(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    is_korean = contains(KOREAN_PASSPORT, candidate.value) and not is_in_code(candidate)
    is_passport = label == "passport" or (label != OTHER and (is_korean or follows_registration(candidate)))
    return candidate.span("passport" if is_passport else DOUBTFUL)


def follows_registration(candidate: Candidate) -> bool:
    """In a roster the column's label is far above, but the person's registration number is in the next cell."""
    text, start, _, previous = candidate
    if previous is None or previous.kind not in PERSONAL or start - previous.end > 8:
        return False
    return not text[previous.end : start].strip(b" \t|,/")


def judge_licence(candidate: Candidate) -> Span | None:
    if is_fragment(candidate):
        return None
    label = label_of(candidate)
    if label == "licence" or (b"-" in candidate.value and label not in (OTHER, "account")):
        return candidate.span("licence")
    return None


def judge_licence_serial(candidate: Candidate) -> Span | None:
    return candidate.span("licence") if not is_fragment(candidate) and label_of(candidate) == "licence" else None


RULES = (
    Rule(REGISTRATION, judge_registration),
    Rule(STARRED_REGISTRATION, judge_starred_registration),
    Rule(IRREGULAR_REGISTRATION, judge_irregular_registration),
    Rule(LOOSE_REGISTRATION, judge_loose_registration),
    Rule(HALF_REGISTRATION, judge_half_registration),
    Rule(SPOKEN_REGISTRATION, judge_spoken_registration),
    Rule(LICENCE, judge_licence),
    Rule(LICENCE_SERIAL, judge_licence_serial),
    Rule(PASSPORT, judge_passport),
)
