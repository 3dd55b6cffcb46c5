"""Finds and masks personal data: one DFA scan yields a few candidates, and each is validated in its context."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import Any

import re2

from jori.tasks.data.pii import addresses, line_breaks
from jori.tasks.data.pii.folding import NEEDS_FOLDING, fold
from jori.tasks.data.pii.internet import EMAIL_RULES, IP_RULES
from jori.tasks.data.pii.numbers import IDENTITY_RULES, PAYMENT_RULES, PHONE_RULES
from jori.tasks.data.pii.rule import DOUBTFUL, Candidate, Span, compiled, digits_of, options

NUMBER_KINDS = frozenset({"resident", "foreigner", "phone", "card", "account", "passport", "licence"})
MIN_DIGITS, MAX_DIGITS = 6, 19
MAX_GROUPS = 16
# Without the comma, which groups amounts and separates the items of an array.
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
    known = {digits: span for span in numbers for digits in digit_variants(text[span.start : span.end], span.kind)}
    for first, last in gaps_between(found, len(text)) if known else ():
        for number in compiled(NUMBER).finditer(text, first, last):
            for start, end, digits in digit_runs(number.group(), number.start()):
                if original := known.get(digits):
                    # A passport's letters, or a licence's province.
                    prefix = text[original.start : original.end].rstrip(b"0123456789-. ")
                    yield Span(start - len(prefix) if text.endswith(prefix, 0, start) else start, end, original.kind)


def digit_variants(value: bytes, kind: str) -> tuple[bytes, ...]:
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


def digit_runs(run: bytes, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Start, end and digits of each sequence of whole groups in `run` that is as long as a personal number."""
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


KINDS = ("resident", "foreigner", "phone", "email", "card", "account", "passport", "licence", "ip", "address")

# Of two rules that accept the same text, the earlier names its kind.
LINE_RULES = (*IDENTITY_RULES, *PHONE_RULES, *PAYMENT_RULES, *EMAIL_RULES, *IP_RULES, *addresses.RULES)
RULES = (*LINE_RULES, *line_breaks.rules(lambda joined: scan(joined, is_folded=True, rule_count=len(LINE_RULES)) or []))
PATTERNS = (*(rule.pattern for rule in RULES), NEEDS_FOLDING)
ANY_PATTERN = "|".join(PATTERNS)
MAX_PASSES = 4

Tokens = Mapping[str, str | None]  # what stands in for each kind
MaskedValue = tuple[bytes, str]  # a masked value, and its kind


def find_spans(text: bytes) -> list[Span]:
    """The personal data in NFC UTF-8, as byte offsets, sorted and never overlapping."""
    spans = scan(text, is_folded=False)
    if spans is not None:
        return spans
    folded, original_offset = fold(text)
    spans = scan(folded, is_folded=True) or []
    return [Span(original_offset(start), original_offset(end), kind) for start, end, kind in spans]


def mask(text: bytes, tokens: Tokens) -> tuple[bytes, list[str]]:
    """The text with each span replaced by the token for its kind, and the kinds of those spans."""
    (masked,), found = mask_together([(b"", text)], tokens)
    return masked, [kind for _, kind in found]


def mask_together(pieces: Sequence[tuple[bytes, bytes]], tokens: Tokens) -> tuple[list[bytes], list[MaskedValue]]:
    """Masks texts as if they were one. Each comes after a prefix, which is read as its context and not returned.

    A kind whose token is None stays.
    """
    prefixes, texts = [prefix for prefix, _ in pieces], [text for _, text in pieces]
    found: list[MaskedValue] = []
    # A token can uncover a value that was run together with its neighbour, so look again after masking.
    for _ in range(MAX_PASSES):
        parts = list(chain.from_iterable(zip(prefixes, texts, strict=True)))
        count = len(found)
        for index, spans in spans_by_text(find_spans(b"".join(parts)), parts).items():
            text, kept, position = texts[index], [], 0
            for start, end, kind in spans:
                if (token := tokens[kind]) is not None and text[start:end] not in token.encode():
                    kept += [text[position:start], token.encode()]
                    position = end
                    found.append((text[start:end], kind))
            texts[index] = b"".join([*kept, text[position:]])
        if len(found) == count:
            break
    return texts, found


def spans_by_text(spans: list[Span], parts: list[bytes]) -> dict[int, list[Span]]:
    """Cuts spans of the joined parts, which are prefixes and texts in turn, into spans of each text."""
    starts = [0, *accumulate(map(len, parts))] if spans else []
    result: dict[int, list[Span]] = {}
    for start, end, kind in spans:
        for index in range((bisect_right(starts, start) - 1) | 1, bisect_left(starts, end), 2):
            first, size = starts[index], len(parts[index])
            result.setdefault(index // 2, []).append(Span(max(start - first, 0), min(end - first, size), kind))
    return result


@cache
def patterns_at_start() -> Any:
    patterns = re2.Set.MatchSet(options())
    for pattern in PATTERNS:
        patterns.Add(pattern.encode())
    patterns.Compile()
    return patterns


def scan(text: bytes, is_folded: bool, rule_count: int = len(RULES)) -> list[Span] | None:
    """The spans that the first `rule_count` rules find, or None if the text must be folded first."""
    found: list[Span] = []
    doubtful: list[Span] = []
    search = compiled(ANY_PATTERN).search
    position = 0
    while match := search(text, position):
        start, end = match.span()
        if continues_a_decimal(text, start, end):
            position = end
            continue
        matching = sorted(patterns_at_start().Match(text[start:end]) or ())
        if len(RULES) in matching and not is_folded:
            return None
        matching = [index for index in matching if index < rule_count]
        span = longest_accepted(text, start, matching, found[-1] if found else None)
        if span and span.kind == DOUBTFUL:
            doubtful.append(span)
        elif span:
            found.append(span)
        # A real value may begin inside a candidate that was turned down.
        position = max(start + 1, span.end) if span and span.kind != DOUBTFUL else start + 1
    if not found:
        return found
    found = merged(found)
    return merged([*found, *find_repeats(text, found, doubtful)])


def continues_a_decimal(text: bytes, start: int, end: int) -> bool:
    """The commonest false candidate, so it is dropped before any rule sees it. "1.010.2345.6789" is a list item."""
    if start < 2 or text[start - 1] != ord(".") or not text[start - 2 : start - 1].isdigit():
        return False
    return not text[start:end].strip(b"0123456789.") and not text.startswith(b"010.", start)


def longest_accepted(text: bytes, start: int, matching: list[int], previous: Span | None) -> Span | None:
    best = None
    for index in matching:
        pattern, validate = RULES[index]
        match = compiled(pattern).match(text, start)
        span = validate(Candidate(text, start, match.end(), previous)) if match else None
        if span and (best is None or span.end > best.end):
            best = span
    return best


def merged(spans: list[Span]) -> list[Span]:
    """Overlapping spans become one, of the longer's kind: a phone number may be the start of an e-mail address."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.start < result[-1].end:
            last = result.pop()
            kind = span.kind if span.end - span.start > last.end - last.start else last.kind
            span = Span(last.start, max(last.end, span.end), kind)
        result.append(span)
    return result
