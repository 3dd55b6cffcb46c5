"""Context that says what a number is: the name of its field, the heading of its column, or a word before it."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from jori.tasks.data.pii.rule import OTHER, Candidate, Span, any_of, compiled, contains
from jori.tasks.data.text.normal import nfc

# The name of a field labels its value.

_WORD = re.compile(r"(?i:ipv[46])|[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[가-힣]+")
_REFERENCE = re.compile("(url|uri|src|path|filename)s?$", re.IGNORECASE)
_LONGEST_NAME = 80


def _whole(words: str) -> re.Pattern[str]:
    return re.compile(rf"{any_of(words)}(?:s|no|num|number|번호)?")


# A Korean compound has no spaces, and its last part says what it is.
_FIELD_KINDS = {
    "phone": _whole(
        r"(?:tele|cell|mobile|home|work)?phone mobile tel fax hp msisdn \w*(?:전화|[대드]폰|연락처|팩스) 폰 휴대"
    ),
    "resident": _whole(r"rrn ssn jumin resident \w*주민(?:등록증?|번호) 주민 민번"),
    "foreigner": _whole(r"\w*외국인등록증? frn"),
    "passport": _whole(r"passport \w*여권"),
    "licence": _whole(r"\w*면허증?"),
    "account": _whole(r"acct iban bankaccount \w*(?:계좌|통장)"),
    "card": _whole("creditcard"),
}
# These also name things with many other numbers in them, such as a user's account or a card on a page.
_AMBIGUOUS_KINDS = {
    "phone": _whole("contact cell 연락 문의"),
    "account": _whole(r"account bank 입금 송금 \w*(?:은행|뱅크|농협)"),
    "card": _whole(r"card \w*카드"),
    "licence": _whole("licen[cs]e"),
}
# Words that only say which of several it is.
_GENERIC_WORD = _whole("""
    no num number nr value raw text info list detail home work office main primary secondary personal emergency
    번호 값 정보 집 자택 회사 직장
""")
_NOT_PERSONAL = _whole(r"""
    id uid uuid guid idx index seq key sku hash isbn at ts time timestamp date datetime epoch ms sec second milli
    [a-z]{3,}ed seen since until expiry expire count total size byte length offset amount price balance view version
    \w*(?:아이디|일시|일자|시각|시간|날짜|[성정록경]일|금액|잔액|가격|횟수|건수|조회수|코드)
""")
_NUMBERED = _whole(
    r"post article log order item product serial tracking invoice \w*(?:글|게시물|주문|상품|송장|사업자등록|법인등록)"
)
_STATES_A_VALUE = ("masked", "formatted", "normalized", "unmasked")
_LABEL_WORDS = {
    **{"phone": "전화", "resident": "주민번호", "foreigner": "외국인등록", "passport": "여권", "licence": "면허"},
    **{"account": "계좌", "card": "카드", OTHER: "일련번호"},
}


class FieldName(NamedTuple):
    words: str = ""
    kind: str | None = None
    """A kind of personal number, or OTHER for an id, a time or a measure."""
    is_ambiguous: bool = False
    is_reference: bool = False

    def label(self, value: str) -> str:
        """What to read before the value, in words that the rules for running text know."""
        is_number = value.isdigit()
        if is_number and len(value) in (6, 7) and self.kind in ("resident", "foreigner"):  # one half of it
            return f"{_LABEL_WORDS[self.kind]} {'앞' if len(value) == 6 else '뒷'}자리: "
        if is_number or self.kind not in (None, OTHER):
            return f"{_LABEL_WORDS[self.kind]}: " if self.kind else "- "
        return f"{self.words}: "


def field_name(outer: FieldName, key: str) -> FieldName:
    return _field_name(outer.kind, outer.is_ambiguous, key[-_LONGEST_NAME:])


@lru_cache(4096)
def _field_name(outer_kind: str | None, outer_is_ambiguous: bool, key: str) -> FieldName:
    words = [word.lower() for word in _WORD.findall(nfc(key))]
    name = FieldName(" ".join(words), is_reference=bool(_REFERENCE.search(key)))
    keywords = [word for word in words if not _GENERIC_WORD.fullmatch(word) and word not in _STATES_A_VALUE]
    if not keywords:
        return name._replace(kind=outer_kind, is_ambiguous=outer_is_ambiguous)
    last = keywords[-1]
    kind = next(filter(None, (_kind_of(word, _FIELD_KINDS) for word in reversed(keywords))), None)
    if last == "id" and kind in ("resident", "foreigner", "passport"):
        return name._replace(kind=kind)
    # "id_number" is a person's, and "order_number" is not.
    if (_NOT_PERSONAL.fullmatch(last) and (last != "id" or last == words[-1])) or _NUMBERED.fullmatch(last):
        return name._replace(kind=OTHER)
    if ambiguous := _kind_of(last, _AMBIGUOUS_KINDS):
        return name._replace(kind=ambiguous, is_ambiguous=True)
    return name._replace(kind=kind or (None if outer_is_ambiguous or outer_kind == OTHER else outer_kind))


def _kind_of(word: str, kinds: dict[str, re.Pattern[str]]) -> str | None:
    return next((kind for kind, pattern in kinds.items() if pattern.fullmatch(word)), None)


# The heading of a table's column labels every number below it, however far.

HEADING_WORD = any_of("""
    계좌 통장 카드 주민 민번 외국인 여권 면허 전화 연락처 휴대폰 핸드폰 팩스
    (?i:account|acct|iban|card|passport|licen[cs]e|resident|rrn|phone|mobile|\\btel\\b|\\bfax\\b)
""")
_MAX_HEADING_BYTES, _MAX_LINE_BYTES = 40, 4000
_MAX_RESCANNED_BYTES = 400
_CELL_EDGES = b'|\t,;"*` \r\n'
# Markdown, TSV and CSV. Otherwise cells are separated by spaces, as in a PDF's text layer.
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
    # Where spaces separate the cells, "## 계좌 번호 :" is still one heading.
    words = header[0] if separator else re.sub(rb" (?=%s|(?i:num|no\b)|:)|^[#*>-]+ " % "번호".encode(), b"", header[0])
    kinds = [_kind_of_heading(cell) for cell in _CELLS[separator].findall(words)]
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


def _kind_of_heading(heading: bytes) -> str | None:
    if len(heading.strip()) > _MAX_HEADING_BYTES:
        return None
    words = heading.decode(errors="ignore")
    name = field_name(FieldName(), words)
    # Only the last word says what a column holds: "계좌 잔고" is a balance, and "전화 요금" a price.
    if not field_name(FieldName(), _last_word(name.words)).kind:
        return None
    # A column of accounts or cards may hold any of their figures.
    return None if name.kind == OTHER or (name.is_ambiguous and not _SAYS_NUMBER.search(words)) else name.kind


# In running text, the nearest label counts.

BANKS = any_of("""
    은행 뱅크 농협 수협 축협 신협 새마을금고 저축 우체국 증권 미래에셋 키움 신한 카뱅 케뱅 토스 씨티 SC제일
    \\bKB\\b \\bNH\\b \\bIBK\\b \\bKEB\\b
""")
# Also everyday words, so they name a bank only right before a number.
SHORT_BANKS = any_of("국민 우리 하나 기업 산업 외환 제일 카카오 새마을")
NUMBERED_THINGS = any_of("""
    주문 등기 접수 승인 거래 예약 사건 문서 관리 일련 증권 증서 계약 고객 회원 상품 제품 모델 처방전? 보험증? 납부
    특허 출원 시리얼
""")
LABELS = {
    "resident": any_of(r"""
        주민\s?(?:등록|번호) 주민증 민번 생년월일 앞\s?(?:7|일곱)\s?자리 실명\s?번호
        \b(?i:rrn|jumin|resident\s?(?:reg|num|no))
    """),
    "foreigner": r"외국인 ?(?:등록|번호)|거소 ?(?:신고|번호)|\b(?i:alien reg)",
    "phone": any_of(r"""
        전화 연락 휴대폰 핸드폰 폰\s?번호 팩스 전송\s?: 문의 상담 콜센터 고객\s?센터 대표\s?번호 직통 \bARS\b ☎ ☏ 📞
        (?i:\b(?:tel|mobile|fax|h\.?p)\b) (?i:(?:\b|_|tele|cell)phone)
    """),
    "card": r"카드|아멕스|\b(?i:(?:credit|master)?card(?:\b|_|no|num)|visa\b|amex\b)",
    "account": any_of(rf"""
        계좌 통장 입금 송금 이체 예금 {BANKS} {SHORT_BANKS}[\s:)(]*$ \b(?i:bank|iban|acct|account[\s_]?(?:no|num))
    """),
    "passport": r"여권|(?i:passport)",
    "licence": r"면허|(?i:driver'?s? ?licen[cs]e)",
    OTHER: any_of(rf"""
        {NUMBERED_THINGS}\s?(?:번호|코드) (?:모델|제품)명 품번 해상도
        (?:사업자|법인)\s?(?:등록|번호) 송장 바코드 타임스탬프 금액 잔액 일시\s?: 일자 시각
        (?i:isbn|issn|timestamp|\bdoi\b|\bsku\b)
    """),
}
ANY_LABEL = "|".join(LABELS.values())

REACH_BYTES = 90
# A label does not reach past another long number, a token left by masking, or the end of a paragraph.
BARRIER = r"\d{4}|[A-Z_]{2,}\]|\n\s*\n"
LIST_SEPARATOR = r"^ ?(?:[,/]|또는|및|혹은|이나|와|과|or) ?$"
# As in "1101234567890 (국민은행)" and "1101234567890 신한 홍길동".
TRAILING_BANK = (
    r"^[ (/,]{1,3}(?:[가-힣A-Z]{0,6}(?:은행|뱅크)|농협|신협|수협|새마을금고|우체국|예금주"
    rf"|(?:{SHORT_BANKS}|신한)(?:[)/\n]|$)|신한 )|^ ?계좌"
)


def label_of(candidate: Candidate) -> str | None:
    """The kind that the nearest label, or else the heading of its column, names: one of `LABELS`, or None."""
    text, start, _, previous = candidate
    first = max(0, start - REACH_BYTES)
    if previous and previous.end > first:
        first = min(previous.end, start)
        # In a table, a comma starts another column.
        if contains(LIST_SEPARATOR, text[first:start]) and not heading_of(Candidate(text, *previous[:2], None)):
            return previous.kind
    label, is_on_its_line = None, False
    for match in compiled(f"{ANY_LABEL}|{BARRIER}").finditer(text[first:start]):
        label, is_on_its_line = kind_of_label(match.group()), b"\n" not in text[first + match.start() : start]
    if not (label and is_on_its_line):
        label = heading_of(candidate) or label
    if label is None and contains(TRAILING_BANK, candidate.after(30)):
        return "account"
    return label


@lru_cache(maxsize=1024)
def kind_of_label(word: bytes) -> str | None:
    return next((kind for kind, pattern in LABELS.items() if compiled(pattern).fullmatch(word)), None)
