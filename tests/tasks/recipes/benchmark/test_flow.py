"""The benchmark flow, its reviews, and keeping its documents out of training data."""

import pytest

from jori.infra.errors import UserError
from jori.schemas.pdf import QUESTION_TYPES
from jori.tasks.recipes.benchmark.reviews import Review, save_review
from tests.helpers import article, read_table
from tests.model_server import ModelServer
from tests.pdf_runs import mark, run_pdf, script, verification, write_pdfs
from tests.pdfs import make_pdf
from tests.plugin_runs import write_plugin


def draft(tmp_path, *assignments, **replies):
    if not (tmp_path / "in").exists():
        write_pdfs(tmp_path / "in", a=9)
    with ModelServer(script(**replies)) as server:
        return run_pdf(tmp_path / "in", tmp_path / "bench", server, *assignments, flow="benchmark")


def test_items_cover_the_eight_types_and_the_whole_document(tmp_path):
    result = draft(tmp_path)
    items = read_table(tmp_path / "bench", "items")
    assert [item["type"] for item in items] == list(QUESTION_TYPES)
    assert [item["kind"] for item in items] == ["basic"] * 4 + ["reasoning"] * 4
    assert {tuple(item["pages"]) for item in items} == {(1, 2, 3), (4, 5, 6), (7, 8, 9)}
    assert all(
        item["image_pages"] == [*range(1, 10)] and item["messages"][0]["content"].count("<image>") == 9
        for item in items
    )
    assert not result.kept and set(result.reasons.values()) == {("review", "awaiting_review")}


def test_a_table_question_goes_to_the_chunk_with_a_table(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(make_pdf([*(f"가 {n}" for n in range(11)), "english"]))
    table = "| 연도 | 값 |\n|---|---|\n| 작년 | 셋 |"
    draft(tmp_path, "items.types=[table_or_figure]", markdown=lambda call: table if "Transcribe" in call.text else None)
    assert [item["pages"] for item in read_table(tmp_path / "bench", "items")] == [[9, 10, 11, 12]]


@pytest.mark.parametrize(
    ("replies", "reasons"),
    [
        ({"Item": lambda call: {"possible": False, "question": "", "answer": ""}}, {"not_possible": 8}),
        ({"Item": lambda call: {"question": "왜?", "answer": article(1)}}, {"long_answer": 8}),
        ({"Item": lambda call: {"question": "제목은?", "answer": "가"}}, {"repeated": 7}),
        ({"Verification": lambda call: verification(call, standalone=False)}, {"not_standalone": 8}),
        ({"Verification": lambda call: verification(call, correct=False)}, {"incorrect": 8}),
    ],
)
def test_items_that_no_reviewer_need_see(tmp_path, replies, reasons):
    stages = {stage.name: stage for stage in draft(tmp_path, **replies).manifest.stages}
    assert stages["questions"].reasons == reasons
    assert len(read_table(tmp_path / "bench", "items")) == stages["review"].entered == 8 - sum(reasons.values())


def test_two_different_reviewers_must_accept(tmp_path):
    draft(tmp_path)
    output = str(tmp_path / "bench")
    items = read_table(output, "items")
    given = [[("A", True), ("B", True)], [("A", True), (" a", True)], [("A", True), ("B", True), ("C", False)]]
    for item, reviews in zip(items, given, strict=False):
        for name, accepted in reviews:
            save_review(output, item["review_key"], Review(name, accepted, "" if accepted else "오타"))
    result = draft(tmp_path)
    assert result.kept_ids == [items[0]["id"]] and result.kept[0]["accepted_by"] == ["a", "b"]
    assert result.reasons[items[1]["id"]] == ("review", "awaiting_review")
    assert [row["detail"] for row in result.rejected if row["reason"] == "reviewer_rejected"] == ["c: 오타"]
    assert result.manifest.work.model_calls == 0

    # Reviews follow an item through a renaming, and never pass to another question.
    (tmp_path / "in/a.pdf").rename(tmp_path / "in/b.pdf")
    assert len(draft(tmp_path, "allow_shrink=true").kept) == 1
    reworded = {"Item": lambda call: {"question": f"다른 {mark(call.text)}", "answer": "가"}}
    assert not draft(tmp_path, "models.writer.revision=2", **reworded).kept


def test_pdf_excludes_a_benchmarks_documents_and_their_near_duplicates(tmp_path):
    write_pdfs(tmp_path / "in", held=3, told=1)
    draft(tmp_path)
    told = read_table(tmp_path / "bench", "pages")[-1]["markdown"]
    source = write_pdfs(tmp_path / "train", held=8, free=2)
    (source / "retyped.pdf").write_bytes(make_pdf(["english"]))

    def another_reader(call):
        return told + " 끝" if "Transcribe" in call.text else article("other" + mark(*call.urls))

    with ModelServer(script(markdown=another_reader)) as server:
        result = run_pdf(source, tmp_path / "out", server, f"exclude.benchmarks=[{tmp_path}/bench]")
        assert result.reasons == {
            "held.pdf": ("exclude", "benchmark_pages"),
            "retyped.pdf": ("exclude", "benchmark_text"),
        }
        assert {row["document"] for row in read_table(tmp_path / "out", "pages") + result.kept} == {"free.pdf"}
        with pytest.raises(UserError, match="output of the pdf flow"):
            run_pdf(source, tmp_path / "more", server, f"exclude.benchmarks=[{tmp_path}/out]")


def test_an_item_that_a_plugin_rejects_is_not_evaluated_as_unreviewed(tmp_path):
    draft(tmp_path)
    first, second, *others = read_table(tmp_path / "bench", "items")
    for item in (first, second):
        for reviewer in "ab":
            save_review(str(tmp_path / "bench"), item["review_key"], Review(reviewer, True, ""))
    plugin = write_plugin(tmp_path / "p.py", "@jori.signal(max=0)\ndef easy(row):\n    return row.id.count('struct')")
    result = draft(tmp_path, f"plugins={plugin}")
    assert result.kept_ids == [second["id"]] and result.reasons[first["id"]] == ("signals", "easy")
    assert [item["id"] for item in read_table(tmp_path / "bench", "items")] == [row["id"] for row in (second, *others)]
