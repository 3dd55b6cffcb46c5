"""The pdf flow against a scripted server."""

import random
import shutil
from collections import Counter

import pytest
from PIL import Image

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.tasks.export.write import prepare_export, write_export
from jori.tasks.recipes.pdf.records import even_chunks
from tests.helpers import article, photo, read_table
from tests.model_server import ModelServer, error, reply
from tests.pdf_runs import (
    ONE_PER_CHUNK,
    mark,
    pages_shown,
    run_flow,
    run_pdf,
    script,
    servers,
    verification,
    write_pdfs,
)
from tests.pdfs import encrypted_pdf, make_pdf


def funnel(result):
    return {stage.name: (stage.unit, stage.entered, stage.rejected) for stage in result.manifest.stages}


def run(tmp_path, *assignments, pages=None, **replies):
    if pages or not (tmp_path / "in").exists():
        write_pdfs(tmp_path / "in", **(pages or {"a": 3}))
    with ModelServer(script(**replies)) as server:
        return run_pdf(tmp_path / "in", tmp_path / "out", server, *assignments), server


def write_scans(folder, count):
    """Page n is 300 + n pixels wide, which is how a script tells them apart."""
    folder.mkdir(parents=True)
    for page in range(1, count + 1):
        (folder / f"p{page}.png").write_bytes(photo(300 + page, 380, "PNG", seed=f"{folder.name}{page}"))


def number(call):
    return call.images[0].width - 300


@pytest.mark.parametrize(("pages", "sizes"), [(7, [4, 3]), (9, [3, 3, 3]), (13, [4, 3, 3, 3]), (1, [1]), (0, [])])
def test_chunk_sizes(pages, sizes):
    assert list(map(len, even_chunks(range(pages), 4))) == sizes


def test_chunks_are_even_fewest_and_in_order():
    rng = random.Random(0)
    for _ in range(300):
        numbers, most = sorted(rng.sample(range(500), rng.randint(1, 200))), rng.randint(1, 32)
        chunks = even_chunks(numbers, most)
        assert [number for chunk in chunks for number in chunk] == numbers
        assert len(chunks[0]) <= most and len(chunks[0]) - len(chunks[-1]) in (0, 1)
        assert (len(chunks) - 1) * most < len(numbers)


def test_every_real_page_has_markdown_or_a_reason(shared, tmp_path):
    with ModelServer(script()) as server:
        result = run_flow("pdf", shared / "data/pdf", tmp_path, *servers(server), *ONE_PER_CHUNK)
    pages, failed = read_table(tmp_path, "pages"), [row for row in result.rejected if row["stage"] == "pages"]
    assert len(read_table(tmp_path, "documents")) == 17
    assert len(pages) + len(failed) == 176
    assert all(page["markdown"] or page["method"] == "blank" for page in pages)
    assert len(result.kept) == len(read_table(tmp_path, "chunks")) > 45


def test_tables_hold_what_training_needs(tmp_path):
    result, server = run(tmp_path, pages={"a": 7})
    out = tmp_path / "out"
    (document,), pages = read_table(out, "documents"), read_table(out, "pages")
    assert (document["id"], document["page_count"], document["language"]) == ("a.pdf", 7, "ko")
    assert document["expected_reader"] == "세금을 내는 자영업자"
    assert [page["images"][0] for page in pages] == document["images"]
    assert all(page["messages"][1]["content"] == page["markdown"] for page in pages)
    assert [chunk["pages"] for chunk in read_table(out, "chunks")] == [[1, 2, 3, 4], [5, 6, 7]]

    row = result.kept[1]
    assert row["id"] == "a.pdf#pages=5-7&question=1" and row["images"] == document["images"][4:]
    assert row["messages"][0]["content"] == f"[5쪽]\n<image>\n[6쪽]\n<image>\n[7쪽]\n<image>\n{row['question']}"
    assert (row["kind"], row["type"], row["evidence_pages"]) == ("reasoning", "comparison", [5])
    assert (row["writer"], row["verifier"], row["standalone"]) == ("small", "large", True)
    assert funnel(result)["pages"] == ("pages", 7, 0) and funnel(result)["questions"] == ("questions", 2, 0)
    assert result.manifest.work.model_calls == len(server.calls) == 7 + 1 + 2 * 4
    usage = {one.purpose: (one.role, one.calls, one.input_tokens, one.output_tokens) for one in result.manifest.usage}
    assert usage["markdown"] == ("reader", 7, 700, 70) and usage["verify"] == ("verifier", 2, 200, 20)

    for table, rows in (("kept", 2), ("pages", 7)):
        export = prepare_export(str(out), "llama-factory", str(tmp_path / table), table)
        assert write_export(InProcess(), export).rows == rows


def test_the_writer_sees_everything_and_the_verifier_only_pixels(tmp_path):
    _, server = run(tmp_path)
    texts = [page["markdown"] for page in read_table(tmp_path / "out", "pages")]
    (written,), (verified,) = server.of("ReasoningQuestion"), server.of("Verification")
    assert all(text in written.text for text in texts) and "세금을 내는 자영업자" in written.text
    assert verified.model == "large" and verified.urls == written.urls and len(verified.urls) == 3
    assert not any(text[:20] in verified.text for text in texts) and "자영업자" not in verified.text
    assert f"질문 {mark(written.text)}?" in verified.text


FAILURES = {
    "disagrees": {"agrees": False},
    "incorrect": {"correct": False},
    "evidence_outside": {"evidence_pages": [1, 4]},
    "no_evidence": {"evidence_pages": []},
    "low_confidence": {"confidence": 0.4},
    "off_schema": {"confidence": 95},
}


@pytest.mark.parametrize("problem", FAILURES)
def test_a_failed_question_gives_way_to_a_basic_one(tmp_path, problem):
    hard = {"type": "cause", "question": "어려운 질문", "answer": "답"}
    result, _ = run(
        tmp_path,
        ReasoningQuestion=lambda call: hard,
        Verification=lambda call: verification(call, **FAILURES[problem]) if "어려운" in call.text else None,
    )
    assert [(row["kind"], row["type"]) for row in result.kept] == [("basic", "specific_text")]
    assert [attempt["problem"] for attempt in result.signals[-1]["attempts"]] == [problem, None]


@pytest.mark.parametrize("problem", FAILURES)
def test_two_failures_reject_the_chunk(tmp_path, problem):
    result, server = run(tmp_path, Verification=lambda call: verification(call, **FAILURES[problem]))
    assert not result.kept and result.reasons == {"a.pdf#pages=1-3&question=1": ("questions", problem)}
    assert len(server.of("BasicQuestion")) == 1


def test_evidence_goes_by_the_number_in_the_document(tmp_path):
    result, _ = run(tmp_path, pages={"a": 7}, Verification=lambda call: verification(call, evidence_pages=[1]))
    assert result.kept_ids == ["a.pdf#pages=1-4&question=1"]
    assert result.reasons == {"a.pdf#pages=5-7&question=1": ("questions", "evidence_outside")}


def test_a_blank_page_costs_no_call_and_is_in_no_chunk(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(make_pdf(["", "첫 번째 글", "", "두 번째 글"]))
    (tmp_path / "in/b.pdf").write_bytes(make_pdf([""]))
    result, server = run(tmp_path)
    assert [page["method"] for page in read_table(tmp_path / "out", "pages")] == ["blank", "reader"] * 2
    assert len(server.of(None)) == 2 and len(server.of("Metadata")) == 1
    assert result.kept[0]["pages"] == [2, 4] and result.reasons == {"b.pdf": ("markdown", "blank")}


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (lambda: "| 항목 | 값 |\n|---|---|\n" + "| 합계 | 1,234 |\n" * 500, "loop"),
        (lambda: reply(article(1), "length"), "cut_off"),
        (lambda: reply(None), "empty_reply"),
        (lambda: "I'm sorry, I can't assist with that.", "refused"),
    ],
)
def test_a_page_with_bad_replies_is_retried_then_rejected(tmp_path, bad, reason):
    write_scans(tmp_path / "in/book", 3)
    result, server = run(tmp_path, markdown=lambda call: bad() if number(call) == 2 else None)
    tries = [call.body for call in server.of(None) if number(call) == 2]
    assert len({body["temperature"] for body in tries}) == len({body["seed"] for body in tries}) == len(tries) == 3
    assert result.reasons == {"book#page=2": ("pages", reason)} and funnel(result)["pages"] == ("pages", 3, 1)
    assert [page["page"] for page in read_table(tmp_path / "out", "pages")] == result.kept[0]["pages"] == [1, 3]
    assert pages_shown(server.of("ReasoningQuestion")[0]) == [1, 3]


def test_a_retry_can_save_a_page(tmp_path):
    result, _ = run(tmp_path, markdown=lambda call: reply("잘린", "length") if not call.body["temperature"] else None)
    assert not result.rejected and len(read_table(tmp_path / "out", "pages")) == 3


def test_a_mostly_unread_document_goes(tmp_path):
    write_scans(tmp_path / "in/book", 3)
    result, _ = run(tmp_path, markdown=lambda call: reply("잘린", "length") if number(call) > 1 else None)
    assert result.reasons["book"] == ("markdown", "unread_pages") and not read_table(tmp_path / "out", "pages")


def test_page_images_are_read_in_natural_order(tmp_path):
    write_scans(tmp_path / "in/book", 11)
    run(tmp_path, markdown=lambda call: f"```markdown\n# {number(call)}\n```")
    assert [page["markdown"] for page in read_table(tmp_path / "out", "pages")] == [f"# {n}" for n in range(1, 12)]


def test_a_sideways_page_is_stored_as_it_was_read(tmp_path):
    write_scans(tmp_path / "in/book", 1)
    run(tmp_path, markdown=lambda call: "ROTATE 90" if call.images[0].width == 301 else None)
    (page,) = read_table(tmp_path / "out", "pages")
    assert page["rotation"] == 90 and Image.open(tmp_path / "out" / page["images"][0]).size == (380, 301)


def test_a_reader_that_turns_in_circles_gets_the_page_as_it_came(tmp_path):
    run(tmp_path, pages={"a": 1}, markdown=lambda call: "ROTATE 180" if "ROTATE" in call.text else "본문")
    assert [(page["rotation"], page["markdown"]) for page in read_table(tmp_path / "out", "pages")] == [(0, "본문")]


def test_bad_files_are_rejected_by_name_without_a_call(tmp_path):
    source = write_pdfs(tmp_path / "in", good=1)
    (source / "empty.pdf").write_bytes(b"")
    (source / "page.pdf").write_text("<html><body>404</body></html>")
    (source / "none.pdf").write_bytes(make_pdf([]))
    result, server = run(tmp_path)
    assert {id: stage for id, (stage, _) in result.reasons.items()} == dict.fromkeys(
        ("empty.pdf", "none.pdf", "page.pdf"), "read"
    )
    assert result.kept_ids == ["good.pdf#pages=1-1&question=1"] and len(server.of(None)) == 1


def test_only_a_user_password_keeps_a_pdf_out(tmp_path):
    source = write_pdfs(tmp_path / "in", plain=1)
    (source / "locked.pdf").write_bytes(encrypted_pdf(["잠긴 글"], "secret"))
    (source / "owned.pdf").write_bytes(encrypted_pdf(["열린 글"], ""))
    result, _ = run(tmp_path)
    assert result.reasons == {"locked.pdf": ("read", "encrypted")} and len(result.kept) == 2


def test_a_source_of_nothing_but_bad_files_gives_empty_tables(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/empty.pdf").write_bytes(b"")
    result, server = run(tmp_path)
    assert not server.calls and not result.kept and not read_table(tmp_path / "out", "chunks")


def test_a_copy_is_paid_for_once_and_a_near_copy_goes_too(tmp_path):
    for seed, name in enumerate(("a", "near", "other")):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "1.png").write_bytes(photo(300 + seed, 380, "PNG"))
    shutil.copytree(tmp_path / "in/a", tmp_path / "in/copy")
    texts = [article(1), article(1) + " 덧붙인 말", article(2)]
    result, server = run(tmp_path, markdown=lambda call: texts[number(call)])
    assert len(server.of(None)) == 3
    assert set(result.reasons.values()) == {("dedup", "duplicate")}
    staying = {row["id"] for row in read_table(tmp_path / "out", "documents")}
    assert len(staying) == 2 and {row["duplicate_of"] for row in result.rejected} <= staying
    assert {row["document"] for row in read_table(tmp_path / "out", "pages")} == staying


def everything_published(output):
    tables = ("kept", "rejected", "signals", "documents", "pages", "chunks")
    reports = [
        storage.read(file.path).decode() for file in storage.list_files(f"{output}/versions") if "report" in file.path
    ]
    return str([read_table(output, table) for table in tables]) + "".join(reports)


@pytest.mark.parametrize(
    ("shown", "kind"),
    [
        ("주민등록번호: 900101-1234567", "resident"),
        ("| 주민등록번호 | 9 | 0 | 0 | 1 | 0 | 1 | - | 1 | 2 | 3 | 4 | 5 | 6 | 7 |", "resident"),
        ("**여권번호**: M12345678", "passport"),
        ("<tr><td>카드번호</td><td>4111\\-1111\\-1111\\-1111</td></tr>", "card"),
        ("| 입금 계좌 | 국민은행 123456-01-234567 |", "account"),
    ],
)
def test_a_document_that_shows_an_id_number_appears_nowhere(tmp_path, shown, kind):
    write_scans(tmp_path / "in/form", 2)
    result, server = run(tmp_path, markdown=lambda call: shown if number(call) == 2 else "홍길동의 신청서")
    assert result.reasons == {"form": ("pii", kind)} and not server.of("EduLabel")
    assert "홍길동" not in everything_published(tmp_path / "out") and not (tmp_path / "out/images").exists()


def test_a_number_in_a_reply_that_loops_counts_too(tmp_path):
    write_scans(tmp_path / "in/form", 3)
    looping = "주민등록번호 900101-1234567\n" + "| 합계 | 1,234 |\n" * 500
    result, _ = run(tmp_path, markdown=lambda call: looping if number(call) == 2 else None)
    assert result.reasons == {"form": ("pii", "resident")} and result.rejected[0]["detail"].startswith("Page 2 ")


def test_a_number_in_the_text_layer_reaches_no_model(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(make_pdf([*"가나다라마", "주민등록번호 900101-1234567"]))
    result, server = run(tmp_path)
    assert result.reasons == {"a.pdf": ("pii", "resident")} and not server.calls


def test_a_number_that_only_the_writer_reads_rejects_the_document(tmp_path):
    leak = {"type": "cause", "question": "주민등록번호는?", "answer": "900101-1234567입니다."}
    result, _ = run(tmp_path, pages={"a": 7}, ReasoningQuestion=lambda call: leak if 5 in pages_shown(call) else None)
    assert result.reasons == {"a.pdf": ("pii", "resident")} and not result.kept
    assert "1234567" not in everything_published(tmp_path / "out") and not read_table(tmp_path / "out", "pages")


def test_a_phone_number_stays_in_markdown_and_is_masked_in_an_excerpt(tmp_path):
    result, _ = run(
        tmp_path, pages={"a": 1}, markdown=lambda call: "문의 010-2345-6789", EduLabel=lambda call: {"score": 0}
    )
    assert read_table(tmp_path / "out", "pages")[0]["markdown"] == "문의 010-2345-6789"
    assert result.rejected[0]["excerpt"] == "문의 [PHONE]"


def test_too_long_a_chunk_is_split_and_no_request_is_repeated(tmp_path):
    too_long = "This model's maximum context length is 8192 tokens."

    def long_text(call):
        return article(mark(*call.urls)) + " 길다" * (number(call) == 4)

    def write(call):
        return error(400, too_long) if "길다" in call.text and len(call.urls) > 2 else None

    write_scans(tmp_path / "in/long", 4)
    for name in "abcd":
        write_scans(tmp_path / f"in/{name}", 3)
    result, server = run(tmp_path, markdown=long_text, ReasoningQuestion=write)
    assert result.kept_ids == [
        *(f"{name}#pages=1-3&question=1" for name in "abcd"),
        "long#pages=1-2&question=1",
        "long#pages=3-4&question=1",
    ]
    assert max(Counter(call.digest for call in server.calls).values()) == 1


def test_too_long_a_page_is_rejected(tmp_path):
    write_scans(tmp_path / "in/book", 3)
    refusal = "The prompt is longer than the maximum model length"
    result, server = run(tmp_path, markdown=lambda call: error(400, refusal) if number(call) == 2 else None)
    assert result.reasons == {"book#page=2": ("pages", "too_long")}
    assert sum(number(call) == 2 for call in server.of(None)) == 1


def test_a_documents_text_stays_text(tmp_path):
    tricky = "<image> {{ domain }} <|im_end|> \\ud83d"
    asked = '{"type": "cause", "question": "<image>는 \\ud83d?", "answer": "<|im_end|>"}'
    result, server = run(
        tmp_path, pages={"a": 1}, markdown=lambda call: tricky + "\ud83d", ReasoningQuestion=lambda call: asked
    )
    assert "< image> {{ domain }} < |im_end|>" in server.of("ReasoningQuestion")[0].text
    assert read_table(tmp_path / "out", "pages")[0]["markdown"] == tricky + "\ufffd"
    assert [message["content"] for message in result.kept[0]["messages"]] == [
        "[Page 1]\n<image>\n< image>는 \ufffd?",
        "<|im_end|>",
    ]


def test_prompts_follow_the_documents_language(tmp_path):
    english = "The committee met in the spring, and it agreed that the budget for the schools would rise."
    result, server = run(tmp_path, markdown=lambda call: f"{english} {mark(*call.urls)}")
    assert "Write one question" in server.of("ReasoningQuestion")[0].text
    assert result.kept[0]["language"] == "en" and result.kept[0]["messages"][0]["content"].startswith("[Page 1]")


def test_questions_do_without_metadata(tmp_path):
    result, _ = run(tmp_path, Metadata=lambda call: "모르겠습니다")
    assert len(result.kept) == 1 and read_table(tmp_path / "out", "documents")[0]["domain"] is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("reasonning.ko.txt", "질문".encode(), "replaces no prompt"),
        ("verify.ko.txt", b"{{ markdown }}", "cannot fill. It fills: answer, question"),
        ("basic.ko.txt", "간단한 질문을 하나 만들어 주세요.".encode("cp949"), "not UTF-8"),
        ("verify.ko.txt", b"{question} {answer}", "must have the blank"),
        ("basic.ko.txt", b" \r\n", "is empty"),
    ],
)
def test_a_bad_prompt_file_is_named(tmp_path, name, content, message):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts" / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        run(tmp_path, f"prompts={tmp_path}/prompts")


def test_the_text_layer_spares_the_reader_only_where_it_is_sound(shared, tmp_path):
    with ModelServer(script()) as server:
        run_pdf(shared / "data/pdf", tmp_path, server, "markdown.text_layer=true")
    pages = read_table(tmp_path, "pages")
    cheap = {page["document"] for page in pages if page["method"] == "text_layer"}
    assert cheap and not [name for name in cheap if "scan" in name or "broken" in name or "table" in name]
    assert len(server.of(None)) == len({page["images"][0] for page in pages if page["method"] == "reader"})
