import html
import random

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from jori.schemas.pdf import DocumentSettings, RenderSettings
from jori.tasks.data.pdf.paragraphs import escaped
from jori.tasks.data.pdf.render import render_pages
from jori.tasks.recipes.pdf.sources import find_documents
from tests.pdfs import Text, encoded, form_pdf, lines, make_pdf, stored

ENGLISH = (
    "A river is a natural stream of fresh water that flows on land or inside caves towards another body of water at "
    "a lower elevation, such as an ocean, a lake or another river. "
    "It may run dry before reaching the end of its course."
)
KOREAN = (
    "한강은 대한민국의 중부를 흐르는 강으로 태백산맥에서 발원하여 강원도와 충청북도, "
    "경기도와 서울특별시를 동서로 지나 경기도 김포시의 북쪽에서 황해로 들어간다. "
    "유역 면적은 압록강과 두만강 다음이며 길이는 네 번째이다."
)
PROSE = lines(ENGLISH)
FULL = "한강은 대한민국의 중부를 흐르는 강으로 태백산맥에서 발원하여 강원도와 충청북도를 동서로 "
PICTURE = encoded(Image.new("RGB", (40, 40), "grey"))


@pytest.fixture
def markdown(tmp_path):
    def of(page, **options):
        content = page if isinstance(page, bytes) else make_pdf([page], **options)
        (rendered,) = render_pages(stored(tmp_path, content), 1, 1, RenderSettings(), True).pages
        assert not rendered.blank and not rendered.problem
        return rendered.markdown

    return of


def grid(rows, step):
    return [Text(cell, 50 + step * x, 300 + 16 * y) for y, row in enumerate(rows) for x, cell in enumerate(row.split())]


def test_headings_paragraphs_and_lists_in_any_order_of_drawing(markdown):
    page = [
        Text("Rivers", y=110, size=22),
        *lines(ENGLISH, y=140),
        *lines(KOREAN, y=210),
        Text("1. Kinds", y=290, size=15),
        *lines(f"- {ENGLISH}", y=320),
        Text("• inner", x=70, y=370),
        Text("\uf0b7 outer", y=386),
        Text("□ 추진 배경", y=420),
        *lines("1. first\n2. second", y=450),
        Text("2022. 1. 27.", y=500),
        Text("# not a *heading*", y=530),
        Text("- 3 -", x=280, y=810),
    ]
    expected = (
        f"# Rivers\n\n{ENGLISH}\n\n{KOREAN}\n\n## 1. Kinds\n\n- {ENGLISH}\n  - inner\n- outer\n\n□ 추진 배경\n\n"
        "1. first\n2. second\n\n2022\\. 1. 27.\n\n\\# not a \\*heading\\*"
    )
    assert markdown(page) == expected
    random.Random(1).shuffle(page)
    assert markdown(page) == expected


def test_a_paragraph_comes_back_whole_at_any_size(markdown):
    chance = random.Random(2)
    for _ in range(30):
        words = chance.choice([ENGLISH, KOREAN]).split()
        text = " ".join(chance.sample(words, len(words)) * 2)
        size = chance.uniform(7, 16)
        # Filled by width, as a typesetter would.
        rows = [""]
        for word in text.split():
            if sum(0.5 if each.isascii() else 1 for each in rows[-1] + word) * size > 480:
                rows.append("")
            rows[-1] += f"{word} "
        leading = chance.uniform(1.15, 2) * size
        assert markdown([Text(row, 50, 120 + leading * n, size) for n, row in enumerate(rows)]) == text


@pytest.mark.parametrize(
    ("above", "below", "joined"),
    [
        (ENGLISH[:76] + " inter-", "national waters", "international"),
        (ENGLISH[:76] + " well-", "known, as well-known as any", " well-known, "),
        (ENGLISH[:76] + " anti-", "European", "anti-European"),
        (FULL + "지나 바다를", "향한다", "바다를 향한다"),
        (FULL + "지나 흘러간", "다. 그 길이는 ", "흘러간다. 그"),
    ],
)
def test_a_word_at_the_end_of_a_line(markdown, above, below, joined):
    assert joined in markdown([Text(above), Text(below, y=85)])


def test_frames_logos_drawn_bullets_and_running_titles_do_no_harm(markdown):
    page = [Text("Chapter one", y=40), Text("12", 520, 40), *lines(ENGLISH, y=140), Text("an item", 70, 242)]
    drawing = "40 640 515 80 re S 50 700 m 200 700 l S 58 602 m 60 606 62 606 62 602 c f"
    found = markdown(page, drawing=drawing, picture=PICTURE, picture_box=(50, 20, 60, 30))
    assert found == f"{ENGLISH}\n\n- an item"


def test_a_rule_may_run_far_off_the_page(markdown):
    assert markdown(PROSE, drawing=f"50 100 m {10**30}.0 100 l S") == ENGLISH


NEEDS_THE_READER = {
    "a scan with hidden text": ([line._replace(state="3 Tr") for line in PROSE], {"drawing": "50 740 99 40 re f"}),
    "text over a scan": (PROSE, {"picture": PICTURE}),
    "a picture": (PROSE, {"picture": PICTURE, "picture_box": (50, 300, 200, 200)}),
    "a drawing": (PROSE, {"drawing": "100 300 m 200 400 l S"}),
    "a table": (PROSE + grid(["name city", "Alice Seoul"], 120), {}),
    "a tight table": (PROSE + grid(["name city", "Anna Rome", "Ruth Oslo"], 36), {}),
    "a tight ruled table": (PROSE + grid(["name city"], 28), {"drawing": "75 538 m 75 555 l S"}),
    "a last row in the margin": ([*PROSE, Text("The sums:", y=760), Text("all", y=775), Text("12", 300, 775)], {}),
    "two columns": (lines(ENGLISH, width=230) + lines(ENGLISH, x=310, width=230), {}),
    "two columns out of step": (lines(ENGLISH, width=230) + lines(ENGLISH, x=310, y=77.7, width=230), {}),
    "a power": ([*PROSE, Text("E = mc", y=300), Text("2", 83, 296, 7)], {}),
    "a formula": ([*PROSE, Text("∑ α ≤ β", y=300)], {}),
    "private-use characters": ([*PROSE, Text("water is \ue034\ue035", y=300)], {}),
    "shifted letters": (lines("".join(chr(ord(c) + 1) if c.islower() and c < "z" else c for c in ENGLISH)), {}),
    "wrong syllables": (lines("".join(chr(ord(c) + 3) if c > "z" else c for c in KOREAN)), {}),
    "a wrong encoding": (lines("ÇÑ°Àº ´ëÇÑ¹Î±¹ÀÇ the river of ÁßºÎ¸¦ Korea and so on"), {}),
    "only figures": (lines("7 ( ) 5.3 , 4.2"), {}),
    "contents": ([*PROSE, Text("Rivers ........ 3", y=300)], {}),
    "white on white": ([*PROSE, Text("unseen words", y=300, state="1 g")], {}),
    "a black bar": ([*PROSE, Text("secret", y=300)], {"drawing": "45 535 60 22 re f"}),
    "struck out": ([*PROSE, Text("no longer true", y=300)], {"drawing": "50 545.5 m 130 545.5 l S"}),
    "cropped away": ([*PROSE, Text("beyond the edge", y=700)], {"entries": "/CropBox[0 400 595 842]"}),
    "turned": (PROSE, {"entries": "/Rotate 90"}),
    "an annotation": (PROSE, {"entries": "/Annots[<</Subtype/Ink/Rect[90 90 300 300]/InkList[[99 99 290 290]]>>]"}),
    "unclear breaks": ([Text(FULL + "지나 삼국시"), Text("대 초기", y=85)], {}),
}


@pytest.mark.parametrize("case", NEEDS_THE_READER)
def test_what_needs_the_reader(markdown, case):
    page, options = NEEDS_THE_READER[case]
    assert markdown(page, **options) is None


def test_a_filled_form_needs_the_reader(markdown):
    assert markdown(form_pdf("Seoul")) is None


def test_text_never_turns_into_markup():
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    pieces = [*"\\`*_{}[]()<>#+-.!|~&;:=$ 1a가", " ", "&amp;", "<b>", "1. ", "](x)", "---", "```", "]: ", "<a@b.c>"]
    chance = random.Random(3)
    for _ in range(20_000):
        if text := " ".join("".join(chance.choices(pieces, k=chance.randint(1, 7))).split()):
            assert parser.render(escaped(text)) == f"<p>{html.escape(text, quote=False)}</p>\n"
    assert escaped("1~3월, [붙임] 5*3 < 20 & R&D") == "1~3월, [붙임] 5*3 < 20 & R&D"


def test_only_plain_real_pages_take_the_cheap_path(shared):
    cheap = {
        (document.name, page.number): page.markdown
        for document in find_documents(str(shared / "data/pdf"), "/out", DocumentSettings()).parts
        for page in render_pages(document, 1, 99, RenderSettings(), True).pages
        if page.markdown
    }
    slides = {("ko_slides_translation.pdf", number) for number in (4, 5, 6, 8, 9, 15, 20)}
    assert cheap.keys() == {("ko_plan_nikl.pdf", 28), *slides}
    assert (
        "ㅇ 시스템 개발 : 500백만원\n\n- 평가 모형, 평가 지표 관리 기능 개발\n- 자동" in cheap["ko_plan_nikl.pdf", 28]
    )
