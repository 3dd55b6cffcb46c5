"""`jori tune` on the pdf and benchmark flows, against real reruns."""

import asyncio
import csv
import random
import shutil

import pytest

from jori.flows.catalog import load
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.settings import load_settings
from jori.tasks.recipes.benchmark.reviews import Review, save_review
from jori.tasks.recipes.pdf import filters
from jori.tasks.recipes.pdf.recipe import DocumentRecipe
from tests.helpers import article, forecast, photo, read_table
from tests.model_server import ModelServer, error, reply
from tests.pdf_runs import mark, run_pdf, script, verification

# Pages of one width have one text. Those 300 wide cannot be read, and 303 is nearly 302.
WIDTHS = {
    "patchy": [300, 301, 304],
    "unread": [300, 300, 305],
    "original": [302],
    "near": [303],
    "long": range(310, 314),
    **{f"plain{number}": range(320 + 4 * number, 324 + 4 * number) for number in range(6)},
}


def markdown(call):
    width = call.images[0].width
    return {300: reply("잘린", "length"), 303: f"{article(302)} {article(1, 1)[:40]}"}.get(width, article(width))


def verdict(call):
    rng = random.Random(call.text)
    confidence = rng.choice([0.3, 0.6, 0.8, 0.95])
    return verification(call, correct=rng.random() > 0.2, confidence=confidence, standalone=rng.random() > 0.2)


def label(call):
    if article(310)[:50] in call.text:
        return {"score": 3}
    return {"score": 9 if article(320)[:50] in call.text else random.Random(call.text).choice([0, 2, 3, 4, 5])}


def question(call):
    too_long = article(310)[:50] in call.text and len(call.urls) > 1
    return error(400, "This model's maximum context length is 8192 tokens.") if too_long else None


def item(call):
    return {"question": f"질문 {mark(call.text)[0]}?", "answer": "답"}


REPLIES = {
    "markdown": markdown,
    "Verification": verdict,
    "EduLabel": label,
    "ReasoningQuestion": question,
    "Item": item,
}


class Project:
    def __init__(self, folder, flow="pdf", widths=WIDTHS, **replies):
        self.source, self.output, self.flow, self.replies = folder / "in", folder / "out", flow, REPLIES | replies
        for name, own in widths.items():
            (self.source / name).mkdir(parents=True)
            for page, width in enumerate(own, 1):
                (self.source / name / f"{page}.png").write_bytes(photo(width, 60, "PNG", seed=f"{name}{page}"))

    def run(self, *assignments):
        with ModelServer(script(**self.replies)) as server:
            return run_pdf(
                self.source, self.output, server, "chunks.max_pages=2", *assignments, flow=self.flow
            ).manifest

    def tune(self, *assignments):
        """No server is running meanwhile."""
        manifest, before = versions.current(str(self.output)), self.files()
        settings = load_settings(load(self.flow, "settings"), None, assignments, manifest.settings)
        foreseen = forecast(self.output, manifest, settings)
        assert self.files() == before
        return foreseen

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.output.rglob("*")}


def kept(stages):
    return stages[-1].entered - stages[-1].rejected


@pytest.mark.parametrize(
    ("flow", "first", "then"),
    [
        ("pdf", [], ["markdown.max_unread_share=0.2"]),
        ("pdf", ["dedup.threshold=null"], ["dedup.threshold=0.7"]),
        ("pdf", [], ["edu.min_score=3.5"]),
        ("pdf", ["questions.min_confidence=0.9"], ["questions.min_confidence=0.5"]),
        ("pdf", [], ["questions.min_confidence=null", "edu.min_score=2.5", "workers=3"]),
        ("benchmark", [], ["questions.min_confidence=0.9"]),
        ("benchmark", [], ["questions.min_confidence=null", "markdown.max_unread_share=0"]),
    ],
)
def test_counts_are_those_of_a_run_where_stored_results_decide(tmp_path, monkeypatch, flow, first, then):
    monkeypatch.setattr(filters, "_MAX_DOCUMENTS", 3)
    project = Project(tmp_path, flow)
    before = project.run(*first)
    assert len(before.tables["signals"].files) > 2 and project.tune() == (before.stages, [])
    forecast, after = project.tune(*then), project.run(*first, *then)
    assert forecast == (after.stages, []) and after.stages != before.stages


@pytest.mark.parametrize(
    ("flow", "first", "then", "unknown"),
    [
        ("pdf", [], "edu.min_score=0", "now pass the gate"),
        ("pdf", [], "edu.min_score=null", "now pass the gate"),
        ("pdf", ["edu.min_score=null"], "edu.min_score=2", "no score"),
        ("pdf", [], "questions.min_confidence=0.9", "need a basic question"),
        ("pdf", [], "dedup.threshold=1", "never asked about: 1."),
        ("pdf", [], "markdown.max_unread_share=null", "never asked about: 1."),
        ("benchmark", [], "dedup.threshold=null", "awaiting review"),
    ],
)
def test_what_needs_new_replies_counts_as_passing_and_is_said(tmp_path, flow, first, then, unknown):
    project = Project(tmp_path, flow)
    project.run(*first)
    (stages, (sentence,)), after = project.tune(then), project.run(*first, then)
    assert unknown in sentence and after.work.model_calls
    assert stages[:-2] == after.stages[:-2] and stages[-2].entered == after.stages[-2].entered
    assert kept(stages) >= kept(after.stages)


def test_a_guess_is_right_when_the_new_replies_pass(tmp_path):
    def confident_when_basic(call):
        return verification(call, confidence=0.8 if "어려운" in call.text else 1)

    hard = {"type": "cause", "question": "어려운 질문", "answer": "답"}
    project = Project(tmp_path, ReasoningQuestion=lambda call: hard, Verification=confident_when_basic)
    project.run()
    changes = "questions.min_confidence=0.9", "edu.min_score=null", "dedup.threshold=null"
    stages, unknown = project.tune(*changes)
    assert len(unknown) == 3 and stages == project.run(*changes).stages


def test_a_stored_scorer_gates_a_document_that_now_stays(tmp_path):
    rows = [(f"{'특가 할인' if n % 2 else '원리 증명'} {article(n, 1)}", 0 if n % 2 else 4) for n in range(200)]
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "score"), *rows])
    project = Project(tmp_path, widths={"a": [301], "b": [302]}, markdown=lambda call: rows[1][0])
    labels = f"edu.labels={tmp_path}/labels.csv"
    assert project.run(labels).gates[0].scorer
    forecast = project.tune("dedup.threshold=null")
    assert forecast == (project.run(labels, "dedup.threshold=null").stages, [])
    assert forecast.stages[-2].reasons == {"low_score": 2}


def test_other_documents_would_train_another_scorer(tmp_path):
    project = Project(tmp_path, widths={"patchy": [300, 301], "book": [302] * 101})
    project.run("chunks.max_pages=1", "edu.samples=100")
    assert not project.tune("edu.min_score=3").unknown
    assert "another sample" in project.tune("markdown.max_unread_share=0").unknown[0]


def test_a_benchmark_can_be_excluded_and_its_latest_reviews_count(tmp_path):
    bench = Project(tmp_path / "bench", "benchmark", {"original": [302], "plain1": WIDTHS["plain1"]})
    bench.run()
    for reviewer in "ab":
        save_review(str(bench.output), read_table(bench.output, "items")[0]["review_key"], Review(reviewer, True, ""))
    forecast = bench.tune()
    assert kept(forecast.stages) == 1 and forecast == (bench.run().stages, [])

    project, exclude = Project(tmp_path), f"exclude.benchmarks=[{bench.output}]"
    project.run()
    forecast = project.tune(exclude)
    assert forecast == (project.run(exclude).stages, [])
    assert forecast.stages[4].reasons == {"benchmark_pages": 2, "benchmark_text": 1}
    assert project.tune("exclude.threshold=1").stages[4].reasons == {"benchmark_pages": 2}


def test_personal_data_that_only_the_writer_read_stays_rejected(tmp_path):
    leak = {"type": "cause", "question": "주민등록번호는?", "answer": "900101-1234567입니다."}
    project = Project(tmp_path, widths={"a": [310]}, ReasoningQuestion=lambda call: leak)
    stages = project.run().stages
    assert stages[1].rejected == 1 and project.tune() == (stages, [])
    assert project.tune("edu.min_score=5") == (project.run("edu.min_score=5").stages, [])


@pytest.mark.parametrize(
    ("assignment", "name"),
    [
        ("chunks.max_pages=3", "chunks.max_pages"),
        ("markdown.text_layer=true", "markdown.text_layer"),
        ("edu.samples=200", "edu.samples"),
        ("limit=1", "limit"),
        ("models.verifier.name=other", "verifier model"),
    ],
)
def test_what_is_no_threshold_is_refused(tmp_path, assignment, name):
    project = Project(tmp_path, widths={"a": [301]})
    project.run()
    with pytest.raises(UserError, match=f"another {name} would keep"):
        project.tune(assignment)


def test_it_needs_the_cache(tmp_path):
    project = Project(tmp_path, widths={"a": [301]})
    project.run()
    shutil.rmtree(project.output / "cache")
    with pytest.raises(UserError, match="no stored signals"):
        project.tune()


@pytest.mark.parametrize("flow", ["pdf", "benchmark"])
def test_it_decides_by_the_code_of_a_run_even_inside_an_event_loop(tmp_path, monkeypatch, flow):
    project = Project(tmp_path, flow, {"a": [301]}, Verification=verification, EduLabel=lambda call: {"score": 3})
    project.run()
    monkeypatch.setattr(DocumentRecipe, "problem_of", lambda *_: "too_long")

    async def in_a_notebook():
        return project.tune()

    questions = next(stage for stage in asyncio.run(in_a_notebook()).stages if stage.name == "questions")
    assert questions.reasons == {"too_long": questions.entered} and questions.entered
