"""Which numbers on a page cost its document."""

import random
from typing import get_args

import pytest

from jori.schemas.pdf import NumberKind
from jori.tasks.recipes.pdf.personal_data import shown_numbers


def kind_in(text):
    verdict = shown_numbers(text, get_args(NumberKind), "It")
    return verdict and verdict.reason


WRITINGS = {
    "text layer": lambda rows: "\n".join(f"판매량 {' '.join(row)}" for row in rows),
    "html": lambda rows: "".join("<tr>\n  <td>" + "</td>\n  <td>".join(row) + "</td>\n</tr>" for row in rows),
    "pipes": lambda rows: "\n".join(f"| 항목 | {' | '.join(row)} |" for row in rows),
}


@pytest.mark.parametrize("writing", WRITINGS)
@pytest.mark.parametrize(("columns", "digits"), [(4, 4), (13, 1), (16, 1), (1, 13), (2, 6), (3, 10), (1, 16)])
def test_tables_of_figures_show_none(writing, columns, digits):
    rng = random.Random(f"{columns} {digits}")
    for _ in range(30):
        rows = [[str(rng.randrange(10 ** (digits - 1), 10**digits)) for _ in range(columns)] for _ in range(10)]
        assert kind_in(WRITINGS[writing](rows)) is None


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("| 상호 | 법인등록번호 |\n|---|---|\n| 가나다 | 110111-1234567 |", None),
        ("법 인 등 록 번 호 110111-1234567", None),
        ("| 보통예금 | 1234567890 |", None),
        ("신용카드 2019 2020 2021 2022", None),
        ("주민등록번호: 000000-0000000", None),
        ("홍길동 900101-1234567", "resident"),
        ("| 성명 | 주민등록번호 |\n|---|---|\n| 홍길동 | 9001011234568 |", "resident"),
        ("주 민 등 록 번 호 9 0 0 1 0 1 - 1 2 3 4 5 6 7", "resident"),
        ("<td>" + "</td><td>".join("900101-1234567") + "</td>", "resident"),
        ("카드번호 4111 1111 1111 1111", "card"),
        ("결제 4111-1111-1111-1111", "card"),
        ("계좌번호: 국민은행 12345601234567", "account"),
    ],
)
def test_a_number_must_be_written_or_labelled_as_its_kind(text, kind):
    assert kind_in(text) == kind
