"""What the keys above a carried value say about it."""

import re
from functools import lru_cache
from typing import NamedTuple

from jori.tasks.data.pii.rule import OTHER, any_of
from jori.tasks.data.text.normal import nfc

_WORD = re.compile(r"(?i:ipv[46])|[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[가-힣]+")
_REFERENCE = re.compile("(url|uri|src|path|filename)s?$", re.IGNORECASE)
_LONGEST_NAME = 80


def _whole(words: str) -> re.Pattern[str]:
    return re.compile(rf"{any_of(words)}(?:s|no|num|number|번호)?")


# A Korean compound has no spaces, and its last part says what it is.
_KINDS = {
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
_LOOSE_KINDS = {
    "phone": _whole("contact cell 연락 문의"),
    "account": _whole(r"account bank 입금 송금 \w*(?:은행|뱅크|농협)"),
    "card": _whole(r"card \w*카드"),
    "licence": _whole("licen[cs]e"),
}
# Words that only say which of several it is.
_FILLER = _whole("""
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
_LABELS = {
    **{"phone": "전화", "resident": "주민번호", "foreigner": "외국인등록", "passport": "여권", "licence": "면허"},
    **{"account": "계좌", "card": "카드", OTHER: "일련번호"},
}


class Name(NamedTuple):
    words: str = ""
    kind: str | None = None
    """A kind of personal number, or OTHER for an id, a time or a measure."""
    is_loose: bool = False
    is_reference: bool = False

    def label(self, value: str) -> str:
        """What to read before the value, in words that the rules for running text know."""
        is_number = value.isdigit()
        if is_number and len(value) in (6, 7) and self.kind in ("resident", "foreigner"):  # one half of it
            return f"{_LABELS[self.kind]} {'앞' if len(value) == 6 else '뒷'}자리: "
        if is_number or self.kind not in (None, OTHER):
            return f"{_LABELS[self.kind]}: " if self.kind else "- "
        return f"{self.words}: "


def name_under(outer: Name, key: str) -> Name:
    return _name_under(outer.kind, outer.is_loose, key[-_LONGEST_NAME:])


@lru_cache(4096)
def _name_under(outer_kind: str | None, outer_is_loose: bool, key: str) -> Name:
    words = [word.lower() for word in _WORD.findall(nfc(key))]
    name = Name(" ".join(words), is_reference=bool(_REFERENCE.search(key)))
    telling = [word for word in words if not _FILLER.fullmatch(word) and word not in _STATES_A_VALUE]
    if not telling:
        return name._replace(kind=outer_kind, is_loose=outer_is_loose)
    last = telling[-1]
    kind = next(filter(None, (_kind_of(word, _KINDS) for word in reversed(telling))), None)
    if last == "id" and kind in ("resident", "foreigner", "passport"):
        return name._replace(kind=kind)
    # "id_number" is a person's, and "order_number" is not.
    if (_NOT_PERSONAL.fullmatch(last) and (last != "id" or last == words[-1])) or _NUMBERED.fullmatch(last):
        return name._replace(kind=OTHER)
    if loose := _kind_of(last, _LOOSE_KINDS):
        return name._replace(kind=loose, is_loose=True)
    return name._replace(kind=kind or (None if outer_is_loose or outer_kind == OTHER else outer_kind))


def _kind_of(word: str, kinds: dict[str, re.Pattern[str]]) -> str | None:
    return next((kind for kind, pattern in kinds.items() if pattern.fullmatch(word)), None)
