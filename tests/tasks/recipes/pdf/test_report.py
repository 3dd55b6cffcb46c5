"""The report of the pdf and benchmark flows, mostly as a person sees it in Chromium."""

import base64
import io
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest
from PIL import Image

from jori.infra import storage
from jori.infra.runner import InProcess
from jori.schemas.pdf import QUESTION_TYPES
from jori.tasks.engine.report import summary
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.summary import Picture
from jori.tasks.recipes.benchmark.reviews import Review, save_review
from jori.tasks.recipes.pdf import filters
from jori.tasks.recipes.pdf.report import rendered
from tests.helpers import Result, article, photo, read_table, write_report_again
from tests.model_server import ModelServer, reply
from tests.pdf_runs import pages_shown, run_pdf, script, verification, write_pdfs
from tests.pdfs import make_pdf
from tests.plugin_runs import write_plugin

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>{{ 7*7 }}"
LINKS = "[a](javascript:ran=1) ![b](b.png) <file:b.png> [c][d]\n\n[d]: b.png"
FILE_NAME = "<b onclick='ran=1'>{{ 7*7 }}"
# A script tells pages apart by their width, and so does a test their pictures.
WIDTHS = {
    "good": [301, 302, 300],
    "hard": [311, 312],
    "wrong": [321],
    "unsure": [331],
    "advert": [341],
    "original": [351],
    "same": [351],
    "form": [361, 362],
    "unread": [300],
    FILE_NAME: [371],
}
TEXTS = {
    361: "홍길동의 신청서",
    362: "주민등록번호 900101-1234567",
    371: f"# 제목\n\n{MARKUP}\n\n{LINKS}\n\n{article(371)}",
}


def width(call):
    return call.images[0].width


def verdict(call):
    changes = {
        311: {"correct": "어려운" not in call.text},
        321: {"correct": False},
        331: {"confidence": 0.65},
        371: {"check": MARKUP, "confidence": 0.75, "difficulty": "hard", "standalone": False},
    }
    return verification(call, evidence_pages=pages_shown(call)[-1:], **changes.get(width(call), {}))


REPLIES = {
    "markdown": lambda call: (
        reply("잘", "length") if width(call) == 300 else TEXTS.get(width(call), article(width(call)))
    ),
    "EduLabel": lambda call: {"score": 1 if article(341) in call.text else 3},
    "ReasoningQuestion": lambda call: {"type": "cause", "question": f"어려운 {MARKUP}", "answer": f"답 {MARKUP}"},
    "Verification": verdict,
}


def write_scans(folder, widths):
    for name, own in widths.items():
        (folder / name).mkdir(parents=True)
        for page, pixels in enumerate(own, 1):
            (folder / name / f"{page}.png").write_bytes(photo(pixels, 200, "PNG"))
    return folder


def run(source, output, *assignments, flow="pdf", **replies):
    # Playwright keeps an event loop running in this thread, and a flow needs its own.
    with ModelServer(script(**replies)) as server, ThreadPoolExecutor(1) as thread:
        return thread.submit(run_pdf, source, output, server, *assignments, flow=flow).result()


def html_of(output, result):
    return storage.read(f"{output}/{result.manifest.report}").decode()


class Opened(NamedTuple):
    page: Any
    result: Result
    requests: list[str]
    errors: list[str]

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.page.locator(selector).all_text_contents()]

    def widths(self, selector):
        return self.page.locator(f"{selector} img").evaluate_all("images => images.map(image => image.naturalWidth)")


def open_report(chromium, output, result):
    opened = Opened(chromium.new_page(), result, [], [])
    opened.page.on("request", lambda request: opened.requests.append(request.url))
    opened.page.on("console", lambda message: opened.errors.append(message.text))
    opened.page.goto((output / result.manifest.report).as_uri())
    assert opened.page.evaluate("[...document.links].every(link => document.getElementById(link.hash.slice(1)))")
    return opened


@pytest.fixture(scope="module")
def opened(chromium, tmp_path_factory):
    source, output = write_scans(tmp_path_factory.mktemp("source"), WIDTHS), tmp_path_factory.mktemp("output")
    (source / f"{FILE_NAME}-2.pdf").write_bytes(b"")
    return open_report(chromium, output, run(source, output, **REPLIES))


def test_markup_stays_text_and_nothing_is_requested(opened):
    page = opened.page.locator(".page", has_text="제목")
    assert page.locator(".id").inner_text() == f"{FILE_NAME}#page=1"
    assert page.locator(".markdown").text_content() == TEXTS[371]
    assert page.locator(".rendered h1").text_content() == "제목"
    assert MARKUP in page.locator(".rendered").text_content()
    question = opened.page.locator(".question", has_text=FILE_NAME)
    assert question.locator(".text").all_text_contents() == [f"어려운 {MARKUP}", f"답 {MARKUP}", MARKUP]
    assert opened.texts("#unreadable .id") == [f"{FILE_NAME}-2.pdf"]
    assert opened.page.locator("script, [onerror], [onclick], .rendered :is(a, img)").count() == 0
    assert [url for url in opened.requests if not url.startswith("data:")] == [opened.page.url]
    assert opened.page.evaluate("window.ran") is None and opened.errors == []


def test_a_small_run_shows_every_page_beside_its_markdown(opened):
    pages = opened.page.locator(".page").all()
    assert opened.widths(".page") == [371, 341, 301, 302, 311, 312, 351, 331, 321]
    for page, pixels in zip(pages, opened.widths(".page"), strict=True):
        assert article(pixels) in page.locator(".markdown").text_content()
        picture, text = page.locator("img").bounding_box(), page.locator(".markdown").bounding_box()
        assert picture["x"] + picture["width"] < text["x"] and text["y"] < picture["y"] + picture["height"]


def test_a_click_enlarges_a_picture_and_another_puts_it_back(opened):
    picture = opened.page.locator(".page img").first
    small = picture.bounding_box()["width"]
    picture.click()
    assert picture.bounding_box()["width"] > 2 * small
    picture.click()
    assert picture.bounding_box()["width"] == small


def test_a_question_has_its_verdict_and_its_evidence(opened):
    assert len(opened.texts("#verified-reasoning .question")) == 3
    good = "#verified-reasoning .question:has-text('good#pages=1-2&question=1')"
    assert opened.texts(f"{good} dd") == ["yes", "0.9", "medium", "yes", "2"]
    assert opened.texts(f"{good} .check") == ["맞습니다."] and opened.widths(good) == [302]
    assert opened.texts("#verified-basic h5") == [
        "reasoning · cause · failed: incorrect",
        "basic · specific_text · passed",
    ]
    assert opened.widths("#verified-basic") == [312]
    assert opened.texts("#rejected-incorrect .id") == ["wrong#pages=1-1&question=1"]
    assert opened.widths("#rejected-low_confidence") == [331]


def test_the_counts_are_those_of_the_tables(opened):
    manifest = opened.result.manifest
    assert opened.texts("#funnel h1") == ["4 of 6 questions kept 66.7%"]
    assert opened.texts("#funnel tbody th") == [
        *(f"{one.name} {one.unit}" for one in manifest.stages),
        "kept questions",
    ]
    bars = opened.page.locator("#funnel .flow div").evaluate_all(
        "bars => bars.map(bar => [...bar.children].reduce((sum, part) => sum + parseFloat(part.style.width), 0))"
    )
    assert [round(bars[stage]) for stage in (0, 2, 6)] == [100] * 3  # each unit's first stage
    for name in ("kind", "type", "difficulty"):
        shown = zip(opened.texts(f"#by-{name} td:first-child"), map(int, opened.texts(f"#by-{name} .n")), strict=True)
        assert Counter(dict(shown)) == Counter(row[name] for row in opened.result.kept)
    assert opened.texts("#calls") == [str(manifest.work.model_calls)]
    assert opened.texts("#usage td.n")[:-3:3] == [str(one.calls) for one in manifest.usage]


def test_each_threshold_has_examples_from_both_sides(opened):
    def side(setting, name):
        cards = f"[id='near-{setting}'] .{name}"
        return list(zip(opened.texts(f"{cards} .id"), opened.texts(f"{cards} .value"), strict=True))

    assert side("questions.min_confidence", "breaks") == [("unsure#pages=1-1&question=1", "0.65")]
    assert side("questions.min_confidence", "passes")[0] == (f"{FILE_NAME}#pages=1-1&question=1", "0.75")
    assert side("edu.min_score", "breaks") == [("advert#pages=1-1", "1")] and len(side("edu.min_score", "passes")) == 3
    assert side("markdown.max_unread_share", "breaks") == [("unread", "1")]
    assert side("markdown.max_unread_share", "passes")[0] == ("good", "0.333")
    assert opened.texts("#signal-edu_score .set") == ["--set edu.min_score=1.5"]
    assert opened.texts(".gate") == [gate.sentence for gate in opened.result.manifest.gates] != []
    assert "model-labelled" in opened.texts("#gate")[0]


def test_what_was_left_out_has_its_reason(opened):
    assert sorted(opened.texts("#pages-cut_off .id")) == ["good#page=3", "unread#page=1"]
    assert opened.texts("#markdown-unread_pages .id") == ["unread"]
    assert opened.texts(".pair .id") == ["same", "original"] and len(opened.widths(".pair")) == 2
    assert [text[:30] for text in opened.texts(".pair .excerpt")] == [article(351)[:30]] * 2
    assert opened.texts("#personal-data .panel") == ["resident 1 form"] and "홍길동" not in opened.page.content()


def test_it_fits_a_narrow_window(opened):
    page = opened.page.context.browser.new_page(viewport={"width": 400, "height": 800})
    page.goto(opened.page.url)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_benchmark_has_its_standing_by_type(chromium, tmp_path):
    source, output = write_pdfs(tmp_path / "in", a=2), tmp_path / "out"
    run(source, output, flow="benchmark")
    first, second, *_ = read_table(output, "items")
    for item, name, accepted in ((first, "a", True), (first, "b", True), (second, "a", False)):
        save_review(str(output), item["review_key"], Review(name, accepted, MARKUP))
    opened = open_report(chromium, output, run(source, output, flow="benchmark"))
    assert opened.texts("#review tbody th") == list(QUESTION_TYPES)
    assert "".join(opened.texts("#review td")) == "1100" + "1010" + "1001" * 6
    assert opened.texts("#questions .verdict") == ["kept", *["awaiting review"] * 6]
    assert opened.texts("#rejected-reviewer_rejected .detail") == [f"a: {MARKUP}"]


def test_a_trial_without_the_gate_says_both(chromium, tmp_path):
    result = run(write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out", "limit=1", "edu.min_score=null")
    opened = open_report(chromium, tmp_path / "out", result)
    assert opened.texts("#gate .warning")[0].startswith("The gate is off")
    assert "limit=1" in opened.texts("#funnel .warning")[0]
    assert opened.texts("#estimate td.n")[-3] == str(3 * result.manifest.work.model_calls)


def test_a_copy_of_a_document_with_personal_data_shows_nothing_either(tmp_path):
    leak = {"type": "cause", "question": "주민등록번호는?", "answer": "900101-1234567입니다."}
    source = write_scans(tmp_path / "in", {"a": [301, 300], "b": [301, 300]})
    result = run(source, tmp_path / "out", **REPLIES | {"ReasoningQuestion": lambda call: leak})
    html = html_of(tmp_path / "out", result)
    assert result.reasons["a"] == ("pii", "resident")
    assert "<img" not in html and article(301)[:20] not in html and "1234567" not in html


def test_a_run_of_nothing_but_bad_files_has_a_page(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/empty.pdf").write_bytes(b"")
    html = html_of(tmp_path / "out", run(tmp_path / "in", tmp_path / "out"))
    assert "0 of 0 questions kept" in html and "empty.pdf" in html and "No chunk reached the gate" in html


def test_samples_spread_over_documents_however_the_work_is_shared_out(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(filters, "_MAX_DOCUMENTS", 2)
    source = write_pdfs(tmp_path / "in", long=30, **dict.fromkeys("abcde", 1))
    (source / "gaps.pdf").write_bytes(make_pdf(["", "", "글", ""]))
    result = run(source, folder, "chunks.max_pages=1")
    html = html_of(folder, result)
    for section, count in (("pages", 16), ("questions", 8)):
        ids = re.findall(r'class="id">(\w+)', html.partition(f'<section id="{section}">')[2].partition("</section>")[0])
        assert len(ids) == count and set(ids) == {"long", "gaps", *"abcde"}
    assert "This page is blank" not in html and len(result.manifest.tables["signals"].files) > 2

    monkeypatch.setattr(summary, "_ROWS_AT_ONCE", 1)
    for tasks in (2, 100):
        monkeypatch.setattr(summary, "_MOST_TASKS", tasks)
        write_report_again(folder, result.manifest)
        assert html_of(folder, result) == html


def test_readable_pictures_are_bounded_even_for_noise(tmp_path):
    (tmp_path / "0.jpg").write_bytes(photo(1132, 1600))
    groups = [[Picture(None, f"{number}.jpg", 1132, 1600, None)] for number in range(100)]
    made = make_thumbnails(InProcess(), str(tmp_path), groups, READABLE)
    assert len(made) * len(made["0.jpg"]) < 5_200_000
    assert Image.open(io.BytesIO(base64.b64decode(made["0.jpg"].partition(",")[2]))).height > 400


def test_a_short_text_cannot_render_as_a_huge_table():
    assert "<td>" in rendered("|a|\n|-|\n|b|")
    assert rendered("|a" * 200 + "|\n" + "|-" * 200 + "|\n" + "|b\n" * 200) is None


def test_a_question_that_a_plugin_rejected_is_shown_and_still_counts_as_verified(tmp_path):
    plugin = write_plugin(tmp_path / "p.py", "@jori.signal(min=1)\ndef low_score(row):\n    return int(row.id > 'b')")
    result = run(write_pdfs(tmp_path / "in", a=1, b=1), tmp_path / "out", f"plugins={plugin}")
    questions, _, rejected = html_of(tmp_path / "out", result).partition('<section id="rejected">')
    assert 'Verified questions <span class="note">2<' in questions and "a.pdf#pages=1-1&" not in questions
    assert "a.pdf#pages=1-1" in rejected.partition("</section>")[0]
