"""Values that a line break, a paragraph or an image has cut in two.

The lines around the break are joined and scanned again. Unrelated numbers often end one line and start the next, so
what is found there must also be punctuated or labelled as its kind is.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

from jori.tasks.data.pii.labels import label_of
from jori.tasks.data.pii.numbers import BIRTH
from jori.tasks.data.pii.rule import Candidate, Rule, Span, compiled, contains, digits_of

Scan = Callable[[bytes], list[Span]]

# With Markdown's hard break before it, and its quotation marks after it.
BREAK = r"[ \t\\]*\r?\n[\s>]*"
DOMAIN_ENDING = r"\.(?:com|net|org|edu|gov|kr|io)\b"
BREAK_IN_DIGITS = rf"(?: ?[-.)])?{BREAK}(?:[-.] ?)?"
# A personal number is long on one side of its break at least, which keeps most short figures from slowing the scan.
IN_NUMBER = rf"(?:\d[-. ]?){{4}}\d{BREAK_IN_DIGITS}\d|\d{BREAK_IN_DIGITS}\d(?:[-. ]?\d){{3}}"
IN_EMAIL = (
    rf"\w{BREAK}@[\w.-]+{DOMAIN_ENDING}|@[\w.-]*{BREAK}[\w.-]*{DOMAIN_ENDING}|@[\w.-]+\.{BREAK}(?:com|net|org|kr)\b"
)
IN_ADDRESS = rf"[시군구],?{BREAK}(?:[가-힣0-9]+ )?[가-힣0-9]+[로길동리] ?\d|[로길]{BREAK}\d+(?:[-,]|번| \d| ?\()"

CONTEXT_BYTES, LINE_BYTES = 120, 120
MAX_BREAKS = 3
NEXT_BREAK = rf"[\d.() -]{{1,20}}{BREAK}"
NAMES_THE_NUMBER = r"(?:번호|계좌|민번|여권|연락처|전화|(?i:number|\bno|tel|phone|passport))[은는:|.\s]*"
MOBILE_DIGITS = r"^010[2-9]\d{7}$"
# The fewest hyphens with which each kind is written.
HYPHENS = {"phone": 2, "account": 2, "card": 3, "licence": 3}

_PUNCTUATED_BEFORE = re.compile(rb"(?:\d ?[-)]|\+82|(?<![\d.])01)[\d.() -]*\Z")
_PUNCTUATED_AFTER = re.compile(rb"\d* ?-")
_DATE = rb"(?<![\d-])(?:19|20)\d\d[-.] ?[01]?\d(?:[-.] ?[0-3]?\d)?"
_ENDS_IN_DATE = re.compile(_DATE + rb"\.?\Z")
_DATE_OR_LIST_ITEM = re.compile(rb"(?:- )?%s(?![\d-])|\d\d?[.)] " % _DATE)


def rules(scan: Scan) -> tuple[Rule, ...]:
    """`scan` finds the values that stand on one line."""
    validators = {IN_NUMBER: validate_number, IN_EMAIL: validate_email, IN_ADDRESS: validate_address}
    return tuple(Rule(pattern, partial(validate, scan)) for pattern, validate in validators.items())


def joined_spans(
    scan: Scan, text: bytes, breaks: list[tuple[int, int]], filler: bytes
) -> Iterator[tuple[Span, Candidate]]:
    """Each value that crosses all these breaks once `filler` stands for them, and the same within the joined text."""
    earliest, last = max(0, breaks[0][0] - CONTEXT_BYTES), breaks[-1][1]
    lines_above = text[earliest : breaks[0][0]].rpartition(b"\n")[0].rstrip()
    first = earliest + lines_above.rfind(b"\n") + 1  # the nearest of them may hold the label
    starts, ends = [first, *(end for _, end in breaks)], [*(start for start, _ in breaks), last + LINE_BYTES]
    lines = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    lines[-1] = lines[-1].partition(b"\n")[0]
    joined = filler.join(lines)
    last_line = len(joined) - len(lines[-1])
    for start, end, kind in scan(joined):
        if start < len(lines[0]) and end > last_line:
            yield Span(first + start, last + end - last_line, kind), Candidate(joined, start, end, None)


def break_in(candidate: Candidate) -> tuple[int, int]:
    return compiled(BREAK).search(candidate.text, candidate.start, candidate.end).span()


def validate_number(scan: Scan, candidate: Candidate) -> Span | None:
    text, breaks = candidate.text, [break_in(candidate)]
    before = text[max(0, breaks[0][0] - 30) : breaks[0][0]]
    if _ENDS_IN_DATE.search(before) or _DATE_OR_LIST_ITEM.match(text, breaks[0][1]):
        return None
    # Most candidates are columns of figures, which are turned down here without another scan.
    is_punctuated = _PUNCTUATED_BEFORE.search(before) or _PUNCTUATED_AFTER.match(text, breaks[0][1])
    if not is_punctuated and not contains(
        rf"{NAMES_THE_NUMBER}[A-Z]?[\d. ]+$", text[max(0, breaks[0][0] - 60) : breaks[0][0]]
    ):
        return None
    for _ in range(MAX_BREAKS):
        for filler in (b"", b" "):
            for span, joined in joined_spans(scan, text, breaks, filler):
                if is_written_as(span.kind, joined, text[span.start : span.end]):
                    return span
        if not (line := compiled(NEXT_BREAK).match(text, breaks[-1][1])):
            break
        breaks.append(break_in(Candidate(text, line.start(), line.end(), None)))
    return None


def is_written_as(kind: str, joined: Candidate, broken: bytes) -> bool:
    value = joined.value
    if label_of(joined) == kind and contains(f"{NAMES_THE_NUMBER}$", joined.before(40)):
        return True
    if contains(r"\n[\s>]*- ", broken):  # the items of a list
        return False
    if kind in ("resident", "foreigner"):
        return contains(rf"^{BIRTH} ?- ?[1-8]\d{{6}}$", value)
    if kind == "phone" and (contains(MOBILE_DIGITS, digits_of(value)) or value.startswith(b"+82")):
        return True
    has_only_minus_signs = not contains(r"\d ?-", broken)
    return kind in HYPHENS and value.count(b"-") >= HYPHENS[kind] and not has_only_minus_signs


def validate_email(scan: Scan, candidate: Candidate) -> Span | None:
    start, end = break_in(candidate)
    found = (span for span, _ in joined_spans(scan, candidate.text, [(start, end)], b"") if span.kind == "email")
    is_whole_already = contains(rf"{DOMAIN_ENDING}\.?$", candidate.text[candidate.start : start])
    return None if is_whole_already else next(found, None)


def validate_address(scan: Scan, candidate: Candidate) -> Span | None:
    found = joined_spans(scan, candidate.text, [break_in(candidate)], b" ")
    return next((span for span, _ in found if span.kind == "address"), None)
