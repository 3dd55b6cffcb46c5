import gzip
import json
import random

import pytest

from jori.infra.models.loops import is_looping

SYLLABLES = "가나다라마바사아자차카타파하國家經濟abcdefghijklmnop"
ROW = "| 콘크리트 | 압축강도 | KS F 2405 | 1회 |\n"
HTML_ROW = "<tr><td>콘크리트</td><td>압축강도</td><td>3</td></tr>"


def prose(rng, length):
    return "".join(rng.choices(SYLLABLES + "    \n", k=length))


def numbered(template, count):
    return "".join(template.format(number) for number in range(1, count + 1))


def figures(count):
    rng = random.Random(0)
    return "".join(f"| {1900 + row} | {rng.randrange(1000)} | {rng.randrange(3)} |\n" for row in range(count))


LOOPS = {
    "letter": "아" * 300,
    "mark": "!" * 1200,
    "white space": " \n" * 600,
    "line ends": "\n" * 1200,
    "digit": "0." + "3" * 1200,
    "short unit": "ha" * 150,
    "word": "그리고 " * 60,
    "sentence": "The table shows the results. " * 12,
    "line": "- 자세한 내용은 누리집을 참고하시기 바랍니다.\n" * 12,
    "row": ROW * 500,
    "forty rows": ROW * 40,
    "two rows in turn": (ROW + "| 철근 | 인장강도 | KS D 3504 | 2회 |\n") * 60,
    "html row": HTML_ROW * 100,
    "blank row": "|   |   |   |\n" * 300,
    "blank html row": "<tr><td></td><td></td><td></td></tr>" * 300,
    "row of figures": "| 0 | 0 | 0 |\n" * 300,
    "cell": "| 합계 " * 400,
    "row that is itself repetitive": ("| 값 " + "|   " * 40 + "|\n") * 40,
    "spacer": "&nbsp;" * 400,
    "formula": r"\frac{a}{b} + " * 40,
    "block": (prose(random.Random(1), 700) + "\n\n") * 4,
    "page": prose(random.Random(2), 3500) * 4,
    "counted row": numbered("| {} | 콘크리트 | KS F 2405 |\n", 300),
    "counted blank row": numbered("| {} |  |  |\n", 300),
    "two counters": numbered("Step {0}: check option {0} again.\n\nIt is not 12.\n\n", 200),
    "counter after real rows": figures(40) + numbered("| {} | 7 | 7 |\n", 200),
}
REAL = {
    "nothing": "",
    "contents": "".join(f"제{n}장 {SYLLABLES[n : n + 3]} {'.' * 150} {n * 7}\n" for n in range(25)),
    "korean leaders": "서론 " + "ㆍ" * 250 + " 1",
    "spaced leaders": "Introduction " + ". " * 150 + "1",
    "latex leaders": "Introduction " + r"\dots " * 60 + "1",
    "rules": "-" * 400 + "\n본문\n" + "=" * 400,
    "wide separator": "|:----------------:" * 60 + "|\n",
    "padded cell": "| 이름" + " " * 600 + "|\n",
    "blank form": "|      |      |      |      |      |      |\n" * 60,
    "blank html form": '<tr><td class="blank">&nbsp;</td><td><br></td></tr>\n' * 60,
    "lines to write on": ("_" * 80 + "\n\n") * 40,
    "signatures": "성명: ______________ (서명 또는 인)\n" * 20,
    "check boxes": "□ 동의함 □ 동의하지 않음 □ 해당 없음\n" * 15,
    "a block a person": "| 성명 |  | 생년월일 |  |\n| 주소 |  | 전화번호 |  |\n| 관계 |  | 서명 |  |\n" * 10,
    "numbered form": numbered("| {} |  |  | (인) |\n", 100),
    "a month of equal cells": "".join(f"| {name} " + "| 해당없음 " * 31 + "|\n" for name in SYLLABLES),
    "equal rows": ROW * 12,
    "equal html rows": HTML_ROW * 12,
    "zeros": "| 0 | 0 | 0 | 0 | 0 | 0 |\n" * 40,
    "long table": figures(400),
    "refrain": "아리랑 아리랑 아라리요 아리랑 고개로 넘어간다\n" * 4,
    "code": "```c\nint table[] = {\n" + "    0, 0, 0, 0, 0, 0, 0, 0,\n" * 32 + "};\n```",
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_wherever_it_lies(name):
    rng = random.Random(name)
    assert is_looping(LOOPS[name])
    for _ in range(10):
        before, after = prose(rng, rng.randrange(3000)), prose(rng, rng.choice([0, 2000]))
        assert is_looping(before + LOOPS[name] + after)


@pytest.mark.parametrize("name", REAL)
def test_what_real_pages_repeat_is_no_loop(name):
    rng = random.Random(name)
    assert not is_looping(REAL[name])
    assert not is_looping(prose(rng, 500) + REAL[name] + prose(rng, 500))


def test_a_json_string_is_judged_as_its_text():
    for texts, expected in ((LOOPS, True), (REAL, False)):
        for name, text in texts.items():
            assert is_looping(json.dumps({"markdown": text}, ensure_ascii=False)) is expected, name


def test_the_limit_holds_exactly_for_any_unit_at_any_place():
    rng = random.Random(0)
    for _ in range(400):
        unit = "글" + prose(rng, int(2 ** rng.uniform(0, 12)) - 1)
        enough = min(max(10, -(-200 // len(unit))), max(4, -(-1200 // len(unit))))
        before, after = prose(rng, rng.randrange(600)) + "#", "#" + prose(rng, rng.randrange(600))
        assert is_looping(before + unit * enough + after)
        assert not is_looping(before + unit * (enough - 1) + after)


def test_real_documents_and_replies_are_no_loops(shared):
    with (shared / "data/multi_image/mmmu_pro_replies.jsonl").open() as lines:
        assert not any(is_looping(json.loads(line)["response"]) for line in lines)
    for name in ("gyoogle", "opensource_guide", "react_ko"):
        with gzip.open(shared / f"data/interleaved/{name}.jsonl.gz") as lines:
            assert not any(is_looping(text) for line in lines for text in json.loads(line)["texts"] if text)
