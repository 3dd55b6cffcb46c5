"""Street addresses, by road name or by lot number, with the building, floor and unit that follow."""

from jori.tasks.data.pii.folding import DASHES
from jori.tasks.data.pii.rule import (
    AREA,
    CITY,
    COUNTY,
    PROVINCE_SHORT,
    Candidate,
    Rule,
    Span,
    any_of,
    compiled,
    contains,
)

NUMBER = rf"\d{{1,5}}(?:[-－{DASHES}]\d{{1,4}})?"
NAME = r"[가-힣0-9][가-힣0-9.]{0,11}"
ROAD = rf"{NAME}(?:로|길| 대로)(?: ?\d{{1,4}} ?(?:번|[가-하])?안?길)?,? ?(?:지하 ?)?{NUMBER}(?: ?번지)?"
LOT = rf"[가-힣]{{1,6}}(?:\d{{0,2}}[동리읍면]| ?\d가) ?(?:산 ?)?{NUMBER}(?: ?번지(?: ?\d{{1,3}}호)?)?"
AREAS = (
    rf"(?:(?:{AREA}|{CITY}|{COUNTY}),? {{0,2}}){{0,3}}"
    r"(?:[가-힣]{1,5}[시군구] ){0,2}(?:[가-힣]{1,5}\d?[읍면동리] ){0,2}"
)
STREET = f"{AREAS}(?:{ROAD}|{LOT})"

BLOCK = r"(?:제 ?)?(?:\d{1,4}|[A-Za-z가나다라마바]) ?동(?: [1-9]\d{2,3}\b)?"
UNIT = rf"(?:{BLOCK}|(?:제 ?|지하 ?|[A-Z]-?)?\d{{1,5}}(?:[-~]\d{{1,4}})? ?(?:층|호실?|단지|F\b)|반?지하층?|옥탑방?)"
UNITS = rf"{UNIT}(?:,? ?{UNIT}){{0,4}}"
WORD = r"[가-힣A-Za-z0-9&-]{1,16}"
BUILDING_TYPE = any_of("""
    아파트 APT 빌라 빌딩 타워 오피스텔 맨션 연립 주택 하우스 센터 청사 상가 플라자 프라자 스퀘어 타운 캐슬 파크 팰리스
    빌리지 빌 자이 래미안 푸르지오 힐스테이트 더샵 편한세상 리조트 레지던스 원룸 고시원 회관 본관 별관 밸리 시티 마을
""")
BUILDING = rf"[가-힣A-Za-z0-9]{{0,14}}{BUILDING_TYPE}"
# "(상계동, 한신아파트)"
REFERENCE = rf" ?\((?:[가-힣]{{1,6}}\d{{0,2}}[동리가](?:[, ][^()\n]{{1,24}})?|{BUILDING})\)"
# "102-1203" is block and unit.
SHORT_UNIT = rf",? (?:{WORD} ){{0,3}}(?:[1-9]\d{{0,3}}|[A-Z])-\d{{3,4}}\b"
TAIL_PART = rf",? ?{UNITS}|(?:, ?| )(?:(?:{WORD} ){{0,2}}{WORD} ?{UNITS}|{BUILDING})|{SHORT_UNIT}|{REFERENCE}"
TAIL_PARTS = 4
# A word with a particle or an ending belongs to the sentence, and a road's name to the next address.
NOT_A_BUILDING = (
    r"(?:에서|에|으로|[^마]을|[를은는]|하고|이고|이며|니다|있던|위치한|근처|인근|앞|옆"
    r"|전화|번호|연락처|문의|팩스|(?i:tel|fax)) "
    r"|[시구] .*[로길] ?\d"
)
# Seen three bytes either side of a part's end: the start of a longer number, or a subway line.
RUNS_ON = r"\d\d\d-\d|호선"
COUNTED = any_of("""
    개 명 년 월 일 시 시간 분 초 회 번 번째 배 위 점 건 대 곳 억 천 만 원 퍼센트 가지 호선 주 세 살 차 차선 층
""")
COUNTER = rf"^(?:[.:]\d|,\d{{3}}\b[^동호]|[a-z%]|{COUNTED}(?:[^가-힣]|$|[이가을를은는의에으씩간째도만부까입원]))"

# The scan finds an address by the name of its area or, failing that, by a mark that only addresses have.
NAMED = (
    rf"{AREA},? {{0,2}}(?:[가-힣]{{1,6}}\d? ){{0,3}}[가-힣0-9.]{{1,12}}(?:[로길동리읍면]|\d가),? ?(?:산 ?|지하 ?)?\d"
)
MARKED = (
    rf"로 ?\d{{1,4}}번?길 ?\d|[동리가] ?(?:산 ?)?{NUMBER} ?번지|[로길] ?{NUMBER} ?\([가-힣]{{1,5}}\d?동"
    rf"|[로길동] ?{NUMBER}(?:, ?| )(?:[가-힣]{{2,12}} )?(?:\d{{1,4}}동 ?)?\d{{1,4}}[층호]"
    r"|동 \d{3,4}-\d{1,2}\b"
)
LABELLED = r"(?:주소지?|거주지|소재지|배송지|자택)(?: ?: ?|[는은] )(?:[가-힣]{1,6} ){0,3}[가-힣0-9]{2,12}[로길동리] ?\d"
DWELLING = r"\d{1,4}동 ?\d{3,4}호"
ROMANISED = r"\b\d{1,4}(?:-\d{1,3})?,? [A-Z][a-z]{2,20}(?:-(?:dae)?ro|-gil| \d{1,3}-(?:ro|gil))\b"
ROMANISED_TAIL = (
    r"(?: \d{1,4}(?:beon)?-gil)?(?:,? [A-Z][a-z]+-(?:gu|si|gun|do|dong|eup|myeon)\b){0,4}"
    r"(?:,? (?:Seoul|Busan|Incheon|Daegu|Daejeon|Gwangju|Ulsan|Sejong))?"
)
HEAD_BYTES = 60
STREET_BYTES = 240

# 로 is also a particle, and many everyday words end like the name of a village.
EVERYDAY_WORD = any_of("""
    (?:그|순서|마음|제|차례|반|상|예정|계획)대로
    (?:실제|추가|최대|최소|별도|임의|새|바|따|주|서|도|경|결과|대표|무료|기준)로
    (?:버스|택시|지하철|기차|열차|차|도보|자전거|비행기|숫자|주소|정도)로 (?:관|거|처|정|자|우|요|원|소|머)리
    (?:활|운|행|자|노|작)동 (?:화|측|장|전|반|하|이|라|보)면
""")
NOT_A_STREET = rf"(?:으로|에서[가-힣]*|(?:^|[ :]){EVERYDAY_WORD}),? ?[\d-]+$"
# After a province's short name, which may be an everyday word itself, only a plain road or neighbourhood counts.
WEAK_HEAD = rf"^{PROVINCE_SHORT},? ?[가-힣]+,? ?\d+$"
PLAIN_STREET = r"^[^경][가-힣] (?:[가-힣]{2,}[로길동]|종로|명동) ?\d"


def with_tail(text: bytes, start: int, end: int) -> Span:
    for _ in range(TAIL_PARTS):
        part = compiled(TAIL_PART).match(text, end, end + STREET_BYTES)
        if not part or contains(NOT_A_BUILDING, part.group()):
            break
        if contains(RUNS_ON, text[part.end() - 3 : part.end() + 3]):
            break
        end = part.end()
    return Span(start, end, "address")


def street_around(candidate: Candidate, first: int) -> Span | None:
    """The address that begins at or after `first` and overlaps the candidate."""
    text = candidate.text
    for street in compiled(STREET).finditer(text, first, candidate.start + STREET_BYTES):
        start, end = street.span()
        if start >= candidate.end:
            break
        if end > candidate.start:
            return with_tail(text, start, end) if is_street(street.group(), text[end : end + 16]) else None
    return None


def is_street(words: bytes, following: bytes) -> bool:
    if contains(NOT_A_STREET, words) or (words[-1:].isdigit() and contains(COUNTER, following)):
        return False
    # "종로 3가" is a neighbourhood, with no house number yet.
    if contains(r"로 ?\d$", words) and following.startswith("가".encode()):
        return False
    return not contains(WEAK_HEAD, words) or contains(PLAIN_STREET, words) or contains("[시구군]", words)


def head_start(candidate: Candidate) -> int:
    return max(candidate.start - HEAD_BYTES, candidate.previous.end if candidate.previous else 0)


def validate_named(candidate: Candidate) -> Span | None:
    found = street_around(candidate, candidate.start)
    # Otherwise prose stands between the area and what looks like a street.
    if found is None or found.start != candidate.start:
        return None
    # A city may go without its suffix, as in "성남 분당구".
    city = compiled(f"(?:{CITY}|{COUNTY}) $").search(candidate.before(10))
    return found._replace(start=found.start - len(city.group())) if city else found


def validate_marked(candidate: Candidate) -> Span | None:
    return street_around(candidate, head_start(candidate))


def validate_labelled(candidate: Candidate) -> Span | None:
    return street_around(candidate, candidate.start + candidate.value.replace(b":", b" ").index(b" "))


def validate_dwelling(candidate: Candidate) -> Span | None:
    first = head_start(candidate)
    building = compiled(rf"{AREAS}{BUILDING} ?(?:\d{{1,2}}(?:단지|차) ?)?$").search(
        candidate.text[first : candidate.start]
    )
    return with_tail(candidate.text, first + building.start() if building else candidate.start, candidate.end)


def validate_romanised(candidate: Candidate) -> Span | None:
    tail = compiled(ROMANISED_TAIL).match(candidate.after(STREET_BYTES))
    return Span(candidate.start, candidate.end + tail.end(), "address")


RULES = (
    Rule(NAMED, validate_named),
    Rule(LABELLED, validate_labelled),
    Rule(MARKED, validate_marked),
    Rule(DWELLING, validate_dwelling),
    Rule(ROMANISED, validate_romanised),
)
