"""The report as a person sees it, in Chromium."""

from typing import Any, NamedTuple

import pytest

from tests.helpers import TEXT_ONLY, Result, article, curate, document, photo, write_jsonl

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>{{ 7*7 }}<a href='javascript:ran=1'>글</a>"
FILE_NAME = "<b onclick='ran=1'>{{ 7*7 }}.jsonl"
MIN_WORDS = 250
SIZES = {"a.jpg": (320, 240), "icon.png": (27, 27), "dot.png": (5, 5), "small.png": (28, 28), "banner.png": (300, 100)}


class Opened(NamedTuple):
    page: Any
    result: Result
    requests: list[str]
    errors: list[str]


def make_source(folder):
    posts = [document(f"post-{n}", article(n, 2 + n % 8), ["a.jpg"]) for n in range(40)]
    write_jsonl(folder / "a.jsonl", [*posts[:20], document("original", article(100, 12), ["a.jpg"])])
    copy = document("copy", article(100, 12) + " 고맙습니다.", ["a.jpg"])
    gallery = document("gallery", article(101, 9), [*SIZES, "icon.png", f"{MARKUP}.png"])
    with write_jsonl(folder / "b.jsonl", [*posts[20:], copy, gallery]).open("a") as file:
        file.write('{"id": "cut", "texts": ["010-9876-5432\n')
    text = f"{MARKUP} 연락은 010-2345-6789 로 주세요.\n\n{article(102, 12)}"
    write_jsonl(folder / FILE_NAME, [document(MARKUP, text, url="javascript:ran=1")])
    for name, size in SIZES.items():
        (folder / name).write_bytes(photo(*size, "JPEG" if name.endswith("jpg") else "PNG"))
    return folder


@pytest.fixture(scope="module")
def opened(chromium, tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    source = make_source(tmp_path_factory.mktemp("source"))
    result = curate(source, output, f"quality.min_words={MIN_WORDS}", "language.min_score=0.1")
    opened = Opened(chromium.new_page(), result, [], [])
    opened.page.on("request", lambda request: opened.requests.append(request.url))
    opened.page.on("console", lambda message: opened.errors.append(message.text))
    opened.page.goto((output / result.manifest.report).as_uri())
    return opened


def texts(opened, selector):
    return [text.strip() for text in opened.page.locator(selector).all_text_contents()]


def test_markup_in_the_data_stays_text(opened):
    card = opened.page.locator("#near-images\\.min_images .breaks .card")
    assert card.locator(".text").inner_text().startswith(MARKUP)
    assert card.locator("footer").inner_text() == f"{MARKUP} · {FILE_NAME}:1"
    assert texts(opened, "#images-missing li") == [f"{MARKUP}.png"]
    assert opened.page.locator("script, [onerror], [onclick], a[href]:not([href^='#'])").count() == 0
    assert opened.page.evaluate("window.ran") is None


def test_personal_data_stays_masked(opened):
    html = opened.page.content()
    assert "연락은 [PHONE]" in html and "2345-6789" not in html and "9876-5432" not in html


def test_pictures_load_and_nothing_else_is_requested(opened):
    widths = opened.page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert {width for width in widths if width < 240} == {28, 27, 5} and max(widths) >= 300
    assert [url for url in opened.requests if not url.startswith("data:")] == [opened.page.url]
    assert opened.errors == []


def test_a_picture_is_large_enough_to_judge_and_the_keyboard_enlarges_it(opened):
    figure = opened.page.locator("#near-quality\\.min_words .passes figure").first
    assert figure.locator("img").bounding_box()["width"] == pytest.approx(240, abs=1)
    figure.get_by_role("checkbox").press("Space")
    assert figure.locator("img").bounding_box()["width"] > 250
    figure.get_by_role("checkbox").press("Space")


def test_the_policy_forbids_scripts_and_other_files(opened, tmp_path):
    (tmp_path / "a.jpg").write_bytes(photo())
    page = opened.page.context.browser.new_page()
    page.goto(opened.page.url)
    attempt = """url => new Promise(done => {
        document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}));
        Object.assign(new Image(), {onload: () => done('loaded'), onerror: () => done('refused'), src: url});
    })"""
    assert page.evaluate(attempt, (tmp_path / "a.jpg").as_uri()) == "refused"
    assert page.evaluate("window.ran") is None


def test_the_funnel_has_the_manifests_counts_and_its_links_lead_somewhere(opened):
    stages = opened.result.manifest.stages
    counts = [str(count) for stage in stages for count in (stage.entered, stage.rejected)]
    assert texts(opened, "#funnel td.n") == [*counts, str(len(opened.result.kept))]
    assert texts(opened, ".reason") == [f"{name} {rows}" for stage in stages for name, rows in stage.reasons.items()]
    assert texts(opened, ".warning") == opened.result.manifest.warnings != []
    assert opened.page.evaluate("[...document.links].every(link => document.getElementById(link.hash.slice(1)))")


def test_a_threshold_has_its_counts_and_the_nearest_rows_on_both_sides(opened):
    measured = sorted((row for row in opened.result.signals if row["stage"] != "read"), key=lambda row: row["words"])
    breaking = [row for row in measured if row["words"] < MIN_WORDS]
    rejected = sorted((row for row in measured if row["reason"] == "too_few_words"), key=lambda row: -row["words"])
    kept = [row for row in measured if row["stage"] is None]
    assert len(rejected) > 3 and len(kept) > 3

    assert texts(opened, "#rule-quality\\.min_words .set") == [f"--set quality.min_words={MIN_WORDS}"]
    assert texts(opened, "#rule-quality\\.min_words dd")[:2] == [str(len(breaking)), str(len(rejected))]
    bars = opened.page.locator("#signal-words [data-rows]").evaluate_all("bars => bars.map(bar => +bar.dataset.rows)")
    assert sum(bars) == len(measured)
    for side, rows in (("breaks", rejected[:3]), ("passes", kept[:3])):
        cards = f"#near-quality\\.min_words .{side} .card"
        assert texts(opened, f"{cards} .id") == [row["id"] for row in rows]
        assert texts(opened, f"{cards} .value") == [f"{row['words']:.0f}" for row in rows]
        openings = [article(int(row["id"].removeprefix("post-")))[:40] for row in rows]
        assert [text[:40] for text in texts(opened, f"{cards} .text")] == openings
        assert opened.page.locator(f"{cards} img").count() == (3 if side == "passes" else 0)


def test_a_cause_at_the_end_of_a_long_document_is_marked_in_sight_and_masked(opened, tmp_path):
    text = f"{article(1, 12)}\n\n연락은 010-2345-6789 로 주세요. Lorem ipsum <b>입니다.</b>"
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [document("late", text)])
    page = opened.page.context.browser.new_page()
    page.goto((tmp_path / "out" / curate(source, tmp_path / "out", TEXT_ONLY).manifest.report).as_uri())
    shown = page.locator("#near-sentences\\.max_lorem_ipsum .breaks .text")
    assert text.index("Lorem") > 1000 and shown.locator("mark").all_inner_texts() == ["Lorem ipsum"]
    assert shown.inner_text().endswith("[PHONE] 로 주세요. Lorem ipsum <b>입니다.</b>")
    assert shown.evaluate("text => text.scrollHeight <= text.clientHeight")


def test_a_duplicate_stands_beside_the_row_that_stays_in_another_file(opened):
    [duplicate] = [row for row in opened.result.rejected if row["stage"] == "dedup"]
    assert texts(opened, ".pair .id") == [duplicate["id"], duplicate["duplicate_of"]]
    assert texts(opened, ".pair .verdict") == ["rejected: duplicate", "kept"]


def test_an_unreadable_row_has_its_file_and_line(opened):
    assert texts(opened, "#unreadable td code") == ["b.jsonl:23"]


def test_dropped_images_are_counted_and_shown_once_nearest_first(opened):
    assert texts(opened, "#images-too_small h4 b") == ["3"]
    assert texts(opened, "#images-too_small .dropped .reference") == ["icon.png", "dot.png"]
    assert texts(opened, "#images-too_small .spared .reference") == ["small.png", "a.jpg"]
    assert texts(opened, "#images-extreme_aspect .dropped .reference") == ["banner.png"]


def test_the_sample_is_of_kept_rows_with_their_blocks_in_order(opened):
    kept = {row["id"]: row for row in opened.result.kept}
    articles = opened.page.locator("#sample article").all()
    assert len(articles) == 6
    for shown in articles:
        row = kept[shown.locator(".id").inner_text()]
        assert shown.locator(".text").inner_text()[:100] == row["texts"][0][:100]
        tags = shown.locator(".text, img").evaluate_all("blocks => blocks.map(block => block.tagName)")
        assert tags == ["P" if text else "IMG" for text in row["texts"]]


def test_it_fits_a_narrow_window_and_follows_the_dark_theme(opened):
    page = opened.page.context.browser.new_page(viewport={"width": 400, "height": 800}, color_scheme="dark")
    page.goto(opened.page.url)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) != opened.page.evaluate(background)
