"""Personal data in ids, URLs and file names.

These are full of long numbers that mean nothing personal: post ids, timestamps, hashes. So a number counts here only
if it is unmistakably written as its kind, is named by a query's key, or is known from the rest of the record.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import re2

from jori.tasks.data.pii.folding import CODED_DIGIT_OR_AT, CODED_STREET, DASHES, fold
from jori.tasks.data.pii.labels import FieldName, field_name, label_of
from jori.tasks.data.pii.mask import NUMBER, NUMBER_KINDS, MaskedValue, Tokens, digit_runs, digit_variants, merged, scan
from jori.tasks.data.pii.numbers import (
    BIRTH,
    REGISTRATION_KINDS,
    is_born_after_2040,
    passes_luhn,
    passes_old_checksum,
    registration_kind,
)
from jori.tasks.data.pii.rule import OTHER, Candidate, Span, compiled, contains, digits_of, options

_GAP = f"(?:[-._+ ){DASHES}]|%2[0dD])"
# Links that call a number or open a chat with it.
_DIALLING = r"(?i:\b(?:wa\.me/|zalo\.me/|whatsapp\.com/send/?\?phone=|(?:tel|sms|callto):(?://)?))"
_START = r"(?:^|\D|%2\d)"
_KEYS = "(?i:acc|bank|iban|card|pass|licen|resid|rrn|ssn|frn|jumin|phone|mobile|cell|tel|fax|hp|contact|msisdn)"
# Every id and URL is searched for this RE2 pattern, and only a match is looked at more closely.
SUSPECT = "|".join(
    (
        rf"[@＠０-９]|골뱅이|[\[(](?:at|AT)[\])]|{CODED_DIGIT_OR_AT}",
        rf"{_DIALLING}\d|(?i:passport)",
        rf"{_START}(?:0|82)10\d{{8}}|\d{_GAP}\d{{3,4}}{_GAP}[\d*]{{4}}|-\*{{3}}|(?:\+|%2[bB])\d\d",
        rf"{_START}{BIRTH}{_GAP}?[1-8][\d*]{{6}}(?:\D|$)|\d\.\d+\.\d+\.\d",
        rf"[로길동리가][ +]?\d|{CODED_STREET}|%[89AB][0-9A-F]\+\d",
        rf"{_KEYS}\w*=|(?:[가-힣]|%[89ABab][0-9A-Fa-f])[-_=: ]{{0,3}}[A-Z]?\d[-\d]{{7}}",
    )
)

# These separate words, where the rules for text expect a space or a slash.
_UNDERSCORE_BESIDE_NUMBER = re.compile(rb"(?<=\D)_(?=[A-Z]?\d)|(?<=\d)_(?=\D)")
_PLUS_AS_SPACE = re.compile(rb"(?<=[\x80-\xff\d])\+")
_PARAMETER = re.compile(rb"(?:^|[?&;#/])([^?&;#/=]{1,80})=([^&;#/?]+)")
_DIALLED = re.compile(rf"{_DIALLING}(\d{{8,15}})(?!\d)".encode())
# A third long group makes it the name of a file on a photo host.
_SPLIT_RESIDENT = re.compile(rf"(?<![\da-f]){BIRTH}[_ ][1-8]\d{{6}}(?![\da-f]|[-_]\d{{5}})".encode())
_EMAIL = r"[\w.+-]+@[\w.-]*\w"
_IP_KEY = re.compile(r"\bip(?:v[46])?\b")
_PHONE = (
    r"^(?:010[1-9]\d{7}|8210[2-9]\d{7}|82 10 \d{4} \d{4}|010_[1-9]\d{3}_\d{4}"
    r"|01[016789][. ]\d{3,4}[. ]\d{4}"
    r"|\(?0\d{1,3}(?:-|\) ?)[\d*]{3,4}-[\d*]{4}|\+[\d(][-\d.() ]+|82-10-\d{4}-\d{4})$"
)
_KOREAN_LABEL = r"(?:번호|계좌|은행|통장|사본|카드|여권|면허증?|등록증|전화|폰|팩스|연락처)[-/ :]{0,3}$"


class Reference(str):
    """Marks a string of metadata as a reference, whatever it looks like."""


class MaskedValues(NamedTuple):
    """The values that were masked elsewhere in a record."""

    numbers: dict[bytes, str]  # the kind of each, by its digits
    emails: set[bytes]

    @classmethod
    def of(cls, found: Sequence[MaskedValue]) -> "MaskedValues":
        found = [(value if value.isascii() else fold(value)[0], kind) for value, kind in found]
        numbers = {
            digits: kind for value, kind in found if kind in NUMBER_KINDS for digits in digit_variants(value, kind)
        }
        return cls(numbers, {value.lower() for value, kind in found if kind == "email"})


_NONE_MASKED = MaskedValues({}, set())


def holds_personal_data(reference: str) -> bool:
    return bool(_find_spans(reference.encode(errors="replace"), _NONE_MASKED))


def mask_reference(reference: str, tokens: Tokens, known: MaskedValues = _NONE_MASKED) -> str:
    text = reference.encode(errors="replace")
    if not (spans := [span for span in _find_spans(text, known) if tokens[span.kind] is not None]):
        return reference
    parts, position = [], 0
    for start, end, kind in spans:
        parts += [text[position:start], (tokens[kind] or "").encode()]
        position = end
    return b"".join([*parts, text[position:]]).decode()


@cache
def _suspects() -> Any:
    """A set says whether it matches, but not where, in a fraction of the time that a search takes on a short text."""
    patterns = re2.Set.SearchSet(options())
    patterns.Add(SUSPECT.encode())
    patterns.Compile()
    return patterns


def _find_spans(text: bytes, known: MaskedValues) -> list[Span]:
    if not known.numbers and not _suspects().Match(text):
        return []
    folded, original_offset = fold(text)
    plain = _PLUS_AS_SPACE.sub(b" ", folded)
    if b"@" not in plain:
        plain = _UNDERSCORE_BESIDE_NUMBER.sub(b"/", plain)
    spans = [span for span in scan(plain, is_folded=True) or () if _is_unmistakable(plain, span)]
    spans = merged([*spans, *_only_in_references(plain), *_named_by_keys(folded), *_repeats(folded, known)])
    return [Span(original_offset(start), original_offset(end), kind) for start, end, kind in spans]


def _is_unmistakable(text: bytes, span: Span) -> bool:
    candidate = Candidate(text, span.start, span.end, None)
    value, digits = candidate.value, digits_of(candidate.value)
    if span.kind in ("email", "address"):
        return True
    if span.kind == "ip":  # as a host it names a server, and in a path a version
        return value == text
    if contains(_KOREAN_LABEL, candidate.before(20)) and label_of(candidate) == span.kind:
        return True
    if span.kind in REGISTRATION_KINDS:
        if contains(rf"^{BIRTH}-[1-8][\d*]{{6}}$", value) or (len(digits) == 13 and passes_old_checksum(digits)):
            return True
        return label_of(candidate) in REGISTRATION_KINDS and not _may_be_a_time(digits)
    if span.kind == "passport":
        return label_of(candidate) == "passport"
    if span.kind == "card":
        return value.count(b"-") == 3 and passes_luhn(digits)
    return span.kind == "phone" and contains(_PHONE, value)


def _may_be_a_time(digits: bytes) -> bool:
    """Whether a resident number's digits are likelier a recent date or a Unix time than a birth around 1920."""
    return b"10" <= digits[:2] <= b"29" and digits[6:7] in b"1256"


def _only_in_references(text: bytes) -> Iterator[Span]:
    for number in _DIALLED.finditer(text):
        yield Span(*number.span(1), "phone")
    for number in _SPLIT_RESIDENT.finditer(text):
        if not _may_be_a_time(digits := digits_of(number[0])) and not is_born_after_2040(digits):
            yield Span(*number.span(), registration_kind(digits))


def _named_by_keys(text: bytes) -> Iterator[Span]:
    """A query's keys label its values, as the names of metadata fields do."""
    named = ((field_name(FieldName(), found[1].decode(errors="ignore")), found) for found in _PARAMETER.finditer(text))
    for kind, group in itertools.groupby(named, lambda pair: pair[0].kind):
        parameters = list(group)
        for name, parameter in parameters:
            if kind not in (None, OTHER) or _IP_KEY.search(name.words):
                label = name.label(parameter[2].decode(errors="ignore")).encode()
                shift = parameter.start(2) - len(label)
                for span in scan(label + _PLUS_AS_SPACE.sub(b" ", parameter[2]), is_folded=True) or ():
                    yield Span(max(span.start, len(label)) + shift, span.end + shift, span.kind)
        # A form sends each box of a number on its own, as in tel1=010&tel2=2345&tel3=6789.
        boxes = [parameter for _, parameter in parameters if parameter[2].isdigit()]
        if kind not in (None, OTHER) and len(boxes) > 1:
            whole = parameters[0][0].label("").encode() + b"-".join(box[2] for box in boxes)
            for span in scan(whole, is_folded=True) or ():
                yield from (Span(*box.span(2), span.kind) for box in boxes if box[2] in whole[span.start : span.end])


def _repeats(text: bytes, known: MaskedValues) -> Iterator[Span]:
    for email in compiled(_EMAIL).finditer(text) if known.emails else ():
        if email.group().lower() in known.emails:
            yield Span(email.start(), email.end(), "email")
    for number in compiled(NUMBER).finditer(text.replace(b"+", b" ")) if known.numbers else ():
        for start, end, digits in digit_runs(number.group(), number.start()):
            if kind := known.numbers.get(digits):
                yield Span(start, end, kind)
