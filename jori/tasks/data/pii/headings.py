"""The heading of a table's column is the label of every number below it, however far."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

from jori.tasks.data.pii.names import Name, name_under
from jori.tasks.data.pii.rule import OTHER, Candidate, Span, any_of, compiled

HEADING_WORD = any_of("""
    계좌 통장 카드 주민 민번 외국인 여권 면허 전화 연락처 휴대폰 핸드폰 팩스
    (?i:account|acct|iban|card|passport|licen[cs]e|resident|rrn|phone|mobile|\\btel\\b|\\bfax\\b)
""")
_MAX_HEADING_BYTES, _MAX_LINE_BYTES = 40, 4000
_MAX_RESCANNED_BYTES = 400
_CELL_EDGES = b'|\t,;"*` \r\n'
# Markdown, TSV and CSV. Otherwise cells are parted by spaces, as in a PDF's text layer.
_CELLS = {
    b"|": re.compile(rb"(?<=\|)[^|]*(?=\|)|^[^|]*[^|\s][^|]*|(?<=\|)\s*[^|\s][^|]*$"),
    b"\t": re.compile(rb"(?:^|(?<=\t))[^\t]*"),
    b",": re.compile(rb'(?:^|(?<=,))(?: ?"[^"]*"|[^,]*)'),
    b"": re.compile(rb"\S+"),
}
_LINE = re.compile(rb"[^\n]+")
_RULING = re.compile(rb"[\s|:+=-]*")
_NUMBER = re.compile(rb"\d{4}")
_SAYS_NUMBER = re.compile(r"번호|no\b|num", re.IGNORECASE)


def heading_of(candidate: Candidate) -> str | None:
    """The kind that the heading above a number names, if the number fills its cell."""
    text, start, end, _ = candidate
    if text[start - 1 : start] not in _CELL_EDGES or text[end : end + 1] not in _CELL_EDGES:
        return None
    # Short stretches are scanned again in between, and must not push their whole text out of the cache.
    cells = _cached_cells(text) if len(text) > _MAX_RESCANNED_BYTES else _cells_under_headings(text)
    index = bisect_right(cells, (start, len(text) + 1)) - 1
    return cells[index].kind if index >= 0 and end <= cells[index].end else None


def _cells_under_headings(text: bytes) -> list[Span]:
    cells: list[Span] = []
    position = 0
    while word := compiled(HEADING_WORD).search(text, position):
        line = _LINE.match(text, text.rfind(b"\n", 0, word.start()) + 1)
        assert line
        cells += _cells_below(text, line)
        position = line.end()
        if cells and cells[-1].end > position:  # the rows of that table are no headings
            position = text.find(b"\n", cells[-1].end)
            if position < 0:
                break
    return cells


_cached_cells = lru_cache(maxsize=1)(_cells_under_headings)


def _cells_below(text: bytes, header: re.Match[bytes]) -> Iterator[Span]:
    if len(header[0]) > _MAX_LINE_BYTES or _NUMBER.search(header[0]):
        return
    separator = next(mark for mark in _CELLS if mark in header[0])
    # Where spaces part the cells, "## 계좌 번호 :" is still one heading.
    words = header[0] if separator else re.sub(rb" (?=%s|(?i:num|no\b)|:)|^[#*>-]+ " % "번호".encode(), b"", header[0])
    kinds = [_kind_named_by(cell) for cell in _CELLS[separator].findall(words)]
    position = header.end()
    for line in _LINE.finditer(text, position) if any(kinds) else ():
        is_after_a_gap, position = line.start() > position + 1, line.end()
        if _RULING.fullmatch(line[0]):
            continue
        row = list(_CELLS[separator].finditer(line[0])) if len(line[0]) <= _MAX_LINE_BYTES else []
        if not separator and row and row[0][0] in (b"-", b"*"):
            row = row[1:]
        # Where a row could be mistaken for prose, or for the headings of another table, it must hold a number.
        needs_number = is_after_a_gap or separator in (b"", b",")
        if len(row) != len(kinds) or (needs_number and not _NUMBER.search(line[0])):
            return
        yield from (
            Span(line.start() + cell.start(), line.start() + cell.end(), kind)
            for cell, kind in zip(row, kinds, strict=True)
            if kind
        )


def _last_word(words: str) -> str:
    return next((word for word in reversed(words.split()) if not _SAYS_NUMBER.match(word)), "")


def _kind_named_by(heading: bytes) -> str | None:
    if len(heading.strip()) > _MAX_HEADING_BYTES:
        return None
    words = heading.decode(errors="ignore")
    name = name_under(Name(), words)
    # Only the last word says what a column holds: "계좌 잔고" is a balance, and "전화 요금" a price.
    if not name_under(Name(), _last_word(name.words)).kind:
        return None
    # A column of accounts or cards may hold any of their figures.
    return None if name.kind == OTHER or (name.is_loose and not _SAYS_NUMBER.search(words)) else name.kind
