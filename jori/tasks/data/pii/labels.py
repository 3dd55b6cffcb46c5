"""The words that say what a number is, and which of them applies to a candidate."""

from functools import lru_cache

from jori.tasks.data.pii.headings import heading_of
from jori.tasks.data.pii.rule import OTHER, Candidate, any_of, compiled, contains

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
        label, is_on_its_line = kind_named_by(match.group()), b"\n" not in text[first + match.start() : start]
    if not (label and is_on_its_line):
        label = heading_of(candidate) or label
    if label is None and contains(TRAILING_BANK, candidate.after(30)):
        return "account"
    return label


@lru_cache(maxsize=1024)
def kind_named_by(word: bytes) -> str | None:
    return next((kind for kind, pattern in LABELS.items() if compiled(pattern).fullmatch(word)), None)
