import random

import pytest

from jori.tasks.data.readers.markdown import read_markdown
from jori.tasks.data.text.prose import prose_of
from tests.helpers import TEXT_ONLY, article, curate, document, write_jsonl

CODE = "```python\n" + "".join(f"x[{n}] = f(x[{n}], 0.5) * (a + b);\n\n" for n in range(30)) + "```"
MARKED = [
    CODE,
    "````\n```\n$ a | b\n```\n````",
    "    indented = [1, 2]",
    "$$\n\\sum_{i} x_i \\\\ = |y|\n$$",
    "- $a_1$\n- $b$",
    "| | 나 |\n|---|---|\n| 1 \\| 2 | 3 |\n| 4 | |",
    "<table><tr><td>1</td><td>2</td></tr><tr><td>3</td><td>4</td></tr></table>",
]


def test_what_markup_marks_is_left_out():
    rng = random.Random(0)
    for seed in range(40):
        paragraphs = article(seed, 3).split("\n\n")
        written = "\n\n".join(part for paragraph in paragraphs for part in (rng.choice(MARKED), paragraph))
        (text,), _ = read_markdown(f"{written}\n\n{rng.choice(MARKED)}".encode(), False)
        assert prose_of(text) == "\n\n".join(paragraphs)


@pytest.mark.parametrize(
    ("written", "left"),
    [
        (r"값 $x^2$는 \(y_{(1)}\)와 \[a \\ b\]다.", "값 는 와 다."),
        ("$5 또는 $6, US$3와 US$4", None),
        ("홈 | 소개 | 연락", None),
        ("```\n닫히지 않은", None),
    ],
)
def test_marks_in_a_sentence(written, left):
    assert prose_of(f"{article(0)}\n\n{written}") == f"{article(0)}\n\n{left or written}"


@pytest.mark.parametrize("unit", ["$a ", "$$ $ ", "\\(", "\\[ \\a", "\\|", "\n ", "\n```a"])
def test_unclosed_marks_take_one_pass(unit):
    assert prose_of(f"{article(0)}\n{unit * 50_000}").startswith(article(0))


def test_the_rules_judge_a_posts_prose_and_all_of_a_plain_row(tmp_path):
    posts = {
        "article": f"{article(0, 3)}\n\n{CODE}",
        "dump": f"코드를 올린다.\n\n{CODE}",
        "preformatted": f"```\n{article(1)}\n```",
        "spam": f"{'최저가 할인 행사를 지금 확인하세요. ' * 40}\n\n{CODE}",
    }
    (tmp_path / "posts").mkdir()
    for name, text in posts.items():
        (tmp_path / f"posts/{name}.md").write_text(text, encoding="utf-8")
    result = curate(tmp_path / "posts", tmp_path / "out", TEXT_ONLY)
    assert result.kept_ids == ["article.md", "preformatted.md"]
    (text,) = next(row["texts"] for row in result.kept if row["id"] == "article.md")
    assert "x[29] = f" in text
    assert not curate(write_jsonl(tmp_path / "rows.jsonl", [document("a", text)]), tmp_path / "plain", TEXT_ONLY).kept
