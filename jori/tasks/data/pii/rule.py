"""What every kind of personal data has in common: a pattern to scan for, and a function that validates each match."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import re2

# RE2 falls back to an engine a hundred times slower when its DFA outgrows this. Memory is taken only as needed.
DFA_BYTES = 64 << 20


class Span(NamedTuple):
    start: int
    end: int
    kind: str


class Candidate(NamedTuple):
    text: bytes
    start: int
    end: int
    previous: Span | None
    """The last span found before this candidate."""

    @property
    def value(self) -> bytes:
        return self.text[self.start : self.end]

    def before(self, size: int) -> bytes:
        return self.text[max(0, self.start - size) : self.start]

    def after(self, size: int) -> bytes:
        return self.text[self.end : self.end + size]

    def span(self, kind: str) -> Span:
        return Span(self.start, self.end, kind)


# The kind of a span that stays, unless the same value is masked elsewhere in the text.
DOUBTFUL = "doubtful"
# The label of a number that is known not to be personal data.
OTHER = "other"


class Rule(NamedTuple):
    pattern: str
    """An RE2 pattern without capture groups, which would take the scan off the DFA."""
    validate: Callable[[Candidate], Span | None]


def options() -> Any:
    chosen = re2.Options()
    chosen.longest_match = True
    chosen.never_capture = True
    chosen.max_mem = DFA_BYTES
    return chosen


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode(), options())


def contains(pattern: str, text: bytes) -> bool:
    return compiled(pattern).search(text) is not None


def any_of(words: str) -> str:
    """A pattern for any of the alternatives, which white space separates."""
    return f"(?:{'|'.join(words.split())})"


SEPARATOR = r"(?: ?[-.] ?| {1,2})"
# Between the cells of a table's row, one of which may hold only the hyphen.
CELL_GAP = r"(?: ?\| ?(?:- ?\| ?)?|\t(?:-\t)?)"
UNIT_AFTER = r"^(?: ?(?:원(?:[^가-힣]|$|[을이은의에으입정씩만까])|달러|바이트|%|[mn]s\b|bytes)|년|개|명|건|만 ?원)"
CODE_BEFORE = r"(?:[=*/%^<#$&_+`\[]|\w[(-]|[=*+%<] |= -|\d, |return )$"
CODE_AFTER = r"^(?:[;_]|, \d| [*+=%] |\.[a-z]{2})"
NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


def digits_of(value: bytes) -> bytes:
    return value.translate(None, NOT_DIGITS)


def is_fragment(candidate: Candidate) -> bool:
    """Whether the match is only part of something longer: a decimal, a UUID, a serial number."""
    before, after, value = candidate.before(2), candidate.after(2), candidate.value
    if (before[-1:].isdigit() and value[:1].isdigit()) or after[:1].isdigit():
        return True
    # A dot beside "02-123-4567" numbers a list or ends a sentence; beside "021234567" it makes a decimal.
    joiners = (b"-",) if b"-" in value else (b"-", b".")
    return (before[:1].isdigit() and before[1:] in joiners) or (after[1:].isdigit() and after[:1] in joiners)


def touches_a_date(candidate: Candidate) -> bool:
    """Whether the digits that run into a value are a date or a time, as adjacent HTML spans leave them."""
    before, after = candidate.before(5), candidate.after(8)
    is_date_before = contains(r"\d\d[-./:]\d\d$", before)
    is_date_after = contains(r"^(?:(?:19|20)\d\d(?:[-./] ?\d|년)|\d\d?:\d\d|\d\d\.\d\d\.\d\d)", after)
    is_clear = (is_date_before or not before[-1:].isdigit()) and (is_date_after or not after[:1].isdigit())
    return is_clear and (is_date_before or is_date_after)


def is_quantity(candidate: Candidate) -> bool:
    return contains(UNIT_AFTER, candidate.after(12))


def is_in_row_of_numbers(candidate: Candidate) -> bool:
    """Whether a value written with spaces has more numbers on either side, as in a printed array."""
    return b" " in candidate.value and (
        contains(r"(?:^|[\s\[])\d+ +$", candidate.before(12)) or contains(r"^ +\d+(?:[\s\]]|$)", candidate.after(12))
    )


def is_in_code(candidate: Candidate) -> bool:
    """Whether a bare number is an operand, an element of an array, a commit or part of a URL."""
    return contains(CODE_BEFORE, candidate.before(8)) or contains(CODE_AFTER, candidate.after(4))


PROVINCE_SHORT = any_of("서울 부산 대구 인천 광주 대전 울산 세종 경기 강원 충북 충남 전북 전남 경북 경남 제주")
PROVINCE = rf"(?:{PROVINCE_SHORT}(?:특별시|광역시|직할시|특별자치[시도]|시|도)?|(?:충청|전라|경상)[남북]도)"
CITY = any_of("""
    수원 성남 의정부 안양 부천 광명 평택 동두천 안산 고양 과천 구리 남양주 오산 시흥 군포 의왕 하남 용인 파주 이천
    안성 김포 화성 광주 양주 포천 여주 춘천 원주 강릉 동해 태백 속초 삼척 청주 충주 제천 천안 공주 보령 아산 서산
    논산 계룡 당진 전주 군산 익산 정읍 남원 김제 목포 여수 순천 나주 광양 포항 경주 김천 안동 구미 영주 영천 상주
    문경 경산 창원 진주 통영 사천 김해 밀양 거제 양산 제주 서귀포 마산 진해
""")
COUNTY = any_of("""
    기장 달성 군위 강화 옹진 울주 연천 가평 양평 홍천 횡성 영월 평창 정선 철원 화천 양구 인제 고성 양양 보은 옥천
    영동 증평 진천 괴산 음성 단양 금산 부여 서천 청양 홍성 예산 태안 완주 진안 무주 장수 임실 순창 고창 부안 담양
    곡성 구례 고흥 보성 화순 장흥 강진 해남 영암 무안 함평 영광 장성 완도 진도 신안 의성 청송 영양 영덕 청도 고령
    성주 칠곡 예천 봉화 울진 울릉 의령 함안 창녕 남해 하동 산청 함양 거창 합천
""")
DISTRICT = any_of("""
    중 동 서 남 북 종로 용산 성동 광진 동대문 중랑 성북 강북 도봉 노원 은평 서대문 마포 양천 강서 구로 금천 영등포
    동작 관악 서초 강남 송파 강동 영도 부산진 동래 해운대 사하 금정 연제 수영 사상 수성 달서 미추홀 연수 남동 부평
    계양 광산 유성 대덕 장안 권선 팔달 영통 수정 중원 분당 만안 동안 원미 소사 오정 상록 단원 덕양 일산동 일산서
    처인 기흥 수지 상당 서원 흥덕 청원 동남 서북 완산 덕진 의창 성산 마산합포 마산회원 진해
""")
AREA = rf"(?:{PROVINCE}|{CITY}(?:특례)?시|{COUNTY}군|{DISTRICT}구)"
