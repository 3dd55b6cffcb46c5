"""`jori show OUTPUT ID` on the pdf and benchmark flows."""

import json

import pytest

from jori.cli.records import print_record
from jori.schemas.tables import VERDICT
from jori.tasks.engine.rules import Rule
from tests.cli.test_commands import jori  # noqa: F401
from tests.helpers import article, photo
from tests.model_server import ModelServer, reply
from tests.pdf_runs import run_pdf, script, verification

# ruff: noqa: F811

ESCAPES = "\x1b[2J\x9b2J\r\x07"
WIDTHS = {"book": [301, 300, 303], "copy": [301, 303], "form": [304]}


def markdown(call):
    width = call.images[0].width
    return {300: reply("잘린", "length"), 304: "홍길동 주민등록번호 900101-1234567"}.get(
        width, ESCAPES + article(width)
    )


def make(folder, output, flow):
    for name, widths in WIDTHS.items():
        (folder / name).mkdir(parents=True)
        for page, width in enumerate(widths, 1):
            (folder / name / f"{page}.png").write_bytes(photo(width, 60, "PNG"))
    replies = script(
        markdown=markdown,
        Metadata=lambda call: {"expected_reader": f"학생{ESCAPES}", "domain": "세무", "author_expertise": "세법"},
        ReasoningQuestion=lambda call: {"type": "cause", "question": f"어려운{ESCAPES} 질문", "answer": "긴 답"},
        Verification=lambda call: verification(call, confidence=0.4 if "어려운" in call.text else 0.9, check=ESCAPES),
    )
    with ModelServer(replies) as server:
        run_pdf(folder, output, server, flow=flow)
    return output


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return make(tmp_path_factory.mktemp("in"), tmp_path_factory.mktemp("out"), "pdf")


def test_a_document_has_its_metadata_pages_and_chunks(jori, output):
    lines = jori("show", output, "book").splitlines()
    assert lines[2] == "kept" and {"domain: 세무", "language: ko"} <= set(lines)
    assert [line.split() for line in lines if ".m" in line] == [["markdown.max_unread_share", "0.5", "0.333333"]]
    assert lines[-5:] == [
        "book#page=1: reader",
        "book#page=2: rejected at pages as cut_off",
        "book#page=3: reader",
        "book#pages=1-3: kept",
        "book#pages=1-3&question=1: kept",
    ]
    record = json.loads(jori("show", output, "book", "--json"))["record"]
    assert record["domain"] == "세무" and [part["pages"] for part in record["parts"]] == [[1], [2], [3], [1, 3], [1, 3]]


def test_a_page_has_its_markdown_or_its_reason(jori, output):
    assert article(303) in jori("show", output, "book#page=3")
    assert json.loads(jori("show", output, "book#page=3", "--json"))["record"]["markdown"].endswith(article(303))
    assert "rejected at pages as cut_off" in jori("show", output, "book#page=2")
    assert "no record" in jori("show", output, "book#page=4", status=2)
    assert "'copy' was rejected at dedup as duplicate" in jori("show", output, "copy#page=1", status=2)


def test_a_chunk_has_its_score_and_a_question_each_attempt(jori, output):
    scores, first, second = jori("show", output, "book#pages=1-3&question=1").split("attempts, ")
    scores = jori("show", output, "book#pages=1-3") + scores
    rules = [line.split() for line in scores.splitlines() if ".min_" in line]
    assert rules == [["edu.min_score", "1.5", "3"], ["questions.min_confidence", "0.7", "0.9"]]
    assert "scored_by: writer" in scores and "question:" not in scores
    assert "answer: 긴 답" in first and "confidence: 0.4" in first and "problem: low_confidence" in first
    assert "kind: basic" in second and "evidence_pages: [1]" in second and "problem" not in second


def test_a_document_with_personal_data_has_only_its_reason(jori, output):
    assert jori("show", output, "form").splitlines()[-1].startswith("rejected at pii as resident")
    assert "홍길동" not in jori("show", output, "form", "--json")


@pytest.mark.parametrize("id", ["book", "book#page=1", "book#pages=1-3&question=1", "copy"])
def test_a_models_text_sends_no_escape_codes(jori, output, id):
    shown = jori("show", output, id)
    assert "\ufffd[2J" in shown and not set(shown) & set("\x1b\x9b\r\x07")


def test_an_item_has_its_standing(jori, tmp_path, folder):
    shown = jori("show", make(tmp_path / "in", folder, "benchmark"), "book#pages=1-3&type=cause")
    assert "awaiting_review: 0 of two reviewers" in shown and "question: 질문" in shown and "review_key: " in shown
    assert "book#pages=1-3&type=cause: rejected at review as awaiting_review" in jori("show", folder, "book")


def test_any_conversation_is_shown(capsys):
    signals = dict.fromkeys(VERDICT.names) | {"id": "a", "source_file": "a.jsonl", "source_row": 7, "area": 0.25}
    messages = [{"role": "user", "content": "<image>\n어디?"}, {"role": "assistant", "content": "여기"}]
    row = {"id": "a", "messages": messages, "images": ["images/a.png"], "platform": "web"}
    print_record(signals, row, [Rule("boxes.max_area", "area", "too_large", 0.5)])
    shown = capsys.readouterr().out
    assert shown.startswith("a\nfrom a.jsonl, row 7\nkept\n") and "boxes.max_area" in shown
    assert shown.endswith("\nplatform: web\n\nimage images/a.png\n\nuser:\n<image>\n어디?\n\nassistant:\n여기\n")
