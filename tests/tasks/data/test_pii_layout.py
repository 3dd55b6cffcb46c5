"""Values that are broken across lines, or stand far below their label."""

import random

import pytest

from jori.tasks.data.pii import mask as masking
from jori.tasks.data.pii.record import mask_record
from tests.tasks.data.test_pii import TOKENS, masked

VALUES = [
    ("홍길동 | ", "850315-1234567", "resident"),
    ("", "900101-5234567", "foreigner"),
    ("주민등록번호: ", "8503151234567", "resident"),
    ("", "010-2345-6789", "phone"),
    ("", "010.2345.6789", "phone"),
    ("", "01023456789", "phone"),
    ("문의는 ", "02-345-6789", "phone"),
    ("카드번호 ", "4532-0151-1283-0366", "card"),
    ("계좌번호는 ", "110-234-567891", "account"),
    ("여권번호 ", "M23456789", "passport"),
]
BREAKS = ["\n", "\r\n", " \n  ", "\n\n", "\\\n", "\n> "]


@pytest.mark.parametrize(("label", "value", "kind"), VALUES)
def test_a_number_is_found_wherever_it_is_broken(label, value, kind):
    rng = random.Random(value)
    for cut in range(2, len(value) - 1):
        text = f"안내\n{label}{value[:cut]}{rng.choice(BREAKS)}{value[cut:]} 입니다."
        # What stands before a late break may pass for a whole account number, and then the last few digits stay.
        if kind in ("card", "account") and cut >= len(value) - 4:
            assert sum(map(str.isdigit, masked(text))) <= 4, text
        else:
            assert masked(text) == f"안내\n{label}{TOKENS[kind]} 입니다.", text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("010-\n2345-\n6789로", "[PHONE]로"),
        ("010\n\n2345\n\n6789", "[PHONE]"),
        ("+82 10 2345\n6789", "[PHONE]"),
        ("850315–\n1234567", "[RESIDENT]"),
        ("주민번호 850315\n- 1234567", "주민번호 [RESIDENT]"),
        ("카드번호 4532 0151\n1283 0366", "카드번호 [CARD]"),
        ("국민은행 110-234-\n567891", "국민은행 [ACCOUNT]"),
        ("메일 gildong@\nexample.com 으로", "메일 [EMAIL] 으로"),
        ("메일 gildong\n@example.com", "메일 [EMAIL]"),
        ("메일 gildong@exam\nple.com", "메일 [EMAIL]"),
        ("메일 gildong@example.\ncom", "메일 [EMAIL]"),
        ("gildong@example.com\nexample.org", "[EMAIL]\nexample.org"),
        ("서울특별시 마포구\n월드컵로 123, 4층", "[ADDRESS]"),
        ("서울 마포구 월드컵로\n123-4", "[ADDRESS]"),
        ("010-2345-6789\n2. 다음", "[PHONE]\n2. 다음"),
    ],
)
def test_other_broken_values(text, expected):
    assert masked(text) == expected


def test_a_value_is_found_across_an_image():
    assert mask_record(["번호는 850315-", "1234567 입니다."], None, TOKENS)[0] == [
        "번호는 [RESIDENT]".encode(),
        "[RESIDENT] 입니다.".encode(),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "입금일 2020-01-01\n2020-01-02",
        "입금 2020-01-15\n120000",
        "입금액\n1200000\n3400000",
        "- 120101\n- 3456789",
        "번호\n120101\n3456789",
        "1234\n-5678\n-9012\n-3456",
        "카드 매출\n2019\n2020\n2021\n2022",
        "pp. 12-\n345",
        "def f():\n    pass\n@app.route",
        "서울 마포구 쪽으로\n1. 첫째",
        "| 계좌 잔고 | 입금액 |\n|---|---|\n| 1 | 2 |\n| 1234 | 5678 |\n| 7771234567891 | 7771234567892 |",
        "| 계좌번호 | 주문번호 |\n|---|---|\n| 없음 | 1234 |\n| 없음 | 7771234567891 |",
        "| 이름 | 계좌번호 |\n|---|---|\n| 가 | 1234 |\n\n| 이름 | 조회수 |\n|---|---|\n| 나 | 7771234567891 |",
        "계좌번호\n\n다른 이야기를 합니다.\n\n7771234567891",
    ],
)
def test_innocent_lines_stay(text):
    assert masked(text) == text


def test_columns_of_figures_stay():
    rng = random.Random(0)
    for _ in range(300):
        lengths = rng.choice([[4], [3, 4], [6, 7], [1, 2, 3, 4, 5, 6, 7, 8]])
        lead = rng.choice(["", "- ", "합계 ", "x = "])
        text = "\n".join(f"{lead}{rng.randrange(10 ** (size - 1), 10**size)}" for size in rng.choices(lengths, k=12))
        assert masked(text) == text


WRITINGS = {
    "markdown": lambda rows: "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * 3, *rows[1:]]),
    "bare pipes": lambda rows: "\n".join(map(" | ".join, rows)),
    "a paragraph per row": lambda rows: "\n\n".join(map(" | ".join, rows)),
    "tabs": lambda rows: "\n".join(map("\t".join, rows)),
    "csv": lambda rows: "\n".join(map(",".join, rows)),
    "spaces": lambda rows: "\n".join(map("  ".join, rows)),
}


@pytest.mark.parametrize("writing", WRITINGS)
@pytest.mark.parametrize(
    ("heading", "number", "kind"),
    [
        ("계좌번호", "1102345678{:02}", "account"),
        ("Account No", "1102345678{:02}", "account"),
        ("여권번호", "5482177{:02}", "passport"),
    ],
)
def test_a_heading_labels_its_whole_column_and_no_other(writing, heading, number, kind):
    def table(cell):
        rows = [[f"사람{row}", cell(row), f"77712345{row:02}"] for row in range(30)]
        return "명단\n\n" + WRITINGS[writing]([["이름", heading, "조회수"], *rows])

    assert masked(table(number.format)) == table(lambda row: TOKENS[kind])


def test_a_heading_labels_the_list_below_it():
    assert masked("## 계좌 번호\n\n- 110234567891\n- 110234567892\n\n끝 110234567893") == (
        "## 계좌 번호\n\n- [ACCOUNT]\n- [ACCOUNT]\n\n끝 110234567893"
    )


@pytest.mark.parametrize("line", ["12-", "010", "가 1234 5678", "| 계좌번호 | 가 |", "계좌번호"])
def test_each_break_costs_a_bounded_number_of_scans(monkeypatch, line):
    scanned, scan = [], masking.scan
    monkeypatch.setattr(masking, "scan", lambda text, **options: scanned.append(len(text)) or scan(text, **options))
    masked(f"{line}\n" * 300 + "1234567891")
    assert sum(scanned) < 300 * 3000
