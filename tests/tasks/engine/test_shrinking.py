"""A version that has lost most of its rows does not become current by accident."""

import shutil
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra import versions
from jori.infra.errors import UserError
from jori.schemas.manifest import Manifest, Stage, Table, Work
from jori.schemas.tables import VERDICT
from jori.tasks.engine.shrinking import refuse_unexplained_loss
from jori.tasks.recipes.benchmark.reviews import Review, save_review
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import article, curate, document, photo, read_table, write_jsonl
from tests.model_server import ModelServer, error


def refused(output, run, *expected):
    """The run stops, and with allow_shrink it pays nothing. `run` takes further settings."""
    before = versions.current(str(output)).version
    with pytest.raises(UserError, match="allow_shrink=true") as refusal:
        run()
    assert all(words in str(refusal.value) for words in expected), refusal.value
    assert versions.current(str(output)).version == before
    allowed = run("allow_shrink=true").manifest
    assert (allowed.work.measured, allowed.work.model_calls) == (0, 0)
    assert versions.current(str(output)).version == allowed.version != before


def keep_lines(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.fixture
def posts(tmp_path):
    """Two long ones in one file and eight short ones in another, all kept."""
    rows = [document(number, article(number, 12 if number < 2 else 5), [f"{number}.jpg"]) for number in range(10)]
    write_jsonl(tmp_path / "in/long.jsonl", rows[:2])
    write_jsonl(tmp_path / "in/short.jsonl", rows[2:])
    for number in range(10):
        (tmp_path / f"in/{number}.jpg").write_bytes(photo(40, 40, seed=number))
    assert len(curate(tmp_path / "in", tmp_path / "out").kept) == 10
    return lambda *assignments: curate(tmp_path / "in", tmp_path / "out", *assignments)


@pytest.mark.parametrize("lines", [0, 1])
@pytest.mark.parametrize("unrelated", [[], ["quality.min_words=60", "dedup.threshold=0.7"]])
def test_a_source_that_was_cut_or_emptied(posts, tmp_path, lines, unrelated):
    keep_lines(tmp_path / "in/short.jsonl", lines)
    refused(tmp_path / "out", lambda *more: posts(*unrelated, *more), f"The source has {2 + lines} instead of 10")


@pytest.mark.parametrize(
    "unrelated",
    [[], ["quality.min_words=60"], ["images.min_side=10"], ["images.min_side=32", "images.max_aspect=2.9"]],
)
def test_images_that_were_deleted(posts, tmp_path, unrelated):
    for number in range(7):
        (tmp_path / f"in/{number}.jpg").unlink()
    refused(
        tmp_path / "out", lambda *more: posts(*unrelated, *more), "images leaves 3 instead of 10", "too_few_images +7"
    )


def test_a_tighter_threshold_does_not_explain_rows_that_the_old_one_rejects(posts, tmp_path):
    error_page = "Access denied. You do not have permission to view this page. " * 9
    write_jsonl(tmp_path / "in/short.jsonl", [document(f"e{n}", error_page, ["0.jpg"]) for n in range(8)])
    refused(tmp_path / "out", lambda *more: posts("language.min_score=0.91", *more), "other_language +8")


def test_limits_on_images_explain_only_the_images_that_they_drop(posts, tmp_path):
    for number in range(7):
        (tmp_path / f"in/{number}.jpg").write_bytes(photo(30, 60, seed=number))
    for tighter in ("images.min_side=35", "images.max_aspect=1.5"):
        assert len(posts(tighter).kept) == 3 and len(posts().kept) == 10
    assert not posts("images.min_images=2").kept and len(posts().kept) == 10
    for number in range(7):
        (tmp_path / f"in/{number}.jpg").write_bytes(photo(2, 2, seed=number))
    refused(tmp_path / "out", lambda *more: posts("images.min_side=35", *more), "too_few_images +7")


def test_a_wrong_image_root_explains_nothing(posts, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "in/0.jpg", tmp_path / "other")
    refused(tmp_path / "out", lambda *more: posts(f"images.root={tmp_path}/other", *more), "too_few_images +9")


@pytest.mark.parametrize(("reason", "value", "is_explained"), [("a", 3, True), ("a", 9, False), ("b", 3, False)])
def test_the_threshold_of_a_named_signal(tmp_path, reason, value, is_explained):
    def manifest(version, rejected, maximum):
        stage = Stage(name="signals", unit="rows", entered=10, rejected=rejected, reasons={reason: rejected})
        tables = {name: Table(rows=10, files=["signals.parquet"]) for name in ("kept", "signals")}
        settings = {"signals": {"a": {"max": maximum}, "b": {"max": 2}}}
        described = {"flow": "mine", "created": "", "source": "", "report": "", "work": Work()}
        return Manifest(version=version, settings=settings, stages=[stage], tables=tables, **described)

    verdict = {"stage": "signals", "reason": reason, "value": value, "threshold": 2}
    pq.write_table(pa.Table.from_pylist([verdict] * 8 + [{}] * 2, VERDICT), tmp_path / "signals.parquet")
    with nullcontext() if is_explained else pytest.raises(UserError, match="allow_shrink"):
        refuse_unexplained_loss(str(tmp_path), manifest("old", 0, 5), manifest("new", 8, 2))


def test_a_tighter_threshold_explains_its_loss_and_half_is_enough(posts, tmp_path):
    assert len(posts("sentences.min_sentences=30").kept) == 2 and len(posts().kept) == 10
    keep_lines(tmp_path / "in/short.jsonl", 3)
    assert len(posts().kept) == 5


@pytest.mark.parametrize("change", ["models.verifier.revision=2", "models.verifier.name=small"])
def test_a_server_that_now_refuses_the_questions(tmp_path, change):
    source, output = pdf_runs.write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out"
    with ModelServer(pdf_runs.script()) as server:
        pdf_runs.run_pdf(source, output, server)
        server.script = pdf_runs.script(Verification=lambda call: error(400) if "질문" in call.text else {})
        with pytest.raises(UserError, match=r"questions leaves 0 instead of 3 questions \(refused \+3"):
            pdf_runs.run_pdf(source, output, server, change)


def test_a_verifier_that_now_rejects_everything_unless_another_was_chosen(tmp_path):
    source, output = pdf_runs.write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out"
    with ModelServer(pdf_runs.script()) as server:
        pdf_runs.run_pdf(source, output, server)
        server.script = pdf_runs.script(Verification=lambda call: pdf_runs.verification(call, correct=False))
        assert not pdf_runs.run_pdf(source, output, server, "models.verifier.name=small").kept
        assert len(pdf_runs.run_pdf(source, output, server).kept) == 3
        refused(output, lambda *more: pdf_runs.run_pdf(source, output, server, "models.verifier.revision=2", *more))


def test_broken_files_beside_a_changed_setting_of_their_stage(tmp_path):
    source, output = pdf_runs.write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out"
    with ModelServer(pdf_runs.script()) as server:
        pdf_runs.run_pdf(source, output, server)
        assert not pdf_runs.run_pdf(source, output, server, "edu.min_score=5").kept
        assert not pdf_runs.run_pdf(source, output, server).rejected
        assert not pdf_runs.run_pdf(source, output, server, "questions.min_confidence=1").kept
        assert not pdf_runs.run_pdf(source, output, server).rejected
        for name in "ab":
            (source / f"{name}.pdf").write_bytes(b"not a PDF")
        changed = "render.max_pages=100", "render.longest_side=300"
        refused(output, lambda *more: pdf_runs.run_pdf(source, output, server, *changed, *more), "not_a_pdf +2")


def test_a_benchmark_guards_its_drafts_and_its_reviews(tmp_path):
    source, output = pdf_runs.write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out"
    with ModelServer(pdf_runs.script()) as server:

        def draft(*assignments):
            return pdf_runs.run_pdf(source, output, server, *assignments, flow="benchmark")

        def review(name, accepted):
            key = read_table(output, "items")[0]["review_key"]
            save_review(str(output), key, Review(name, accepted, "" if accepted else "typo"))

        draft()
        for name in "ab":
            (source / f"{name}.pdf").write_bytes(b"not a PDF")
        refused(output, draft, "read leaves 1 instead of 3")
        review("A", True), review("B", True)
        assert len(draft().kept) == 1
        shutil.move(output / "reviews", tmp_path / "reviews")
        refused(output, draft, "awaiting_review +1")
        shutil.move(tmp_path / "reviews", output / "reviews")
        assert len(draft().kept) == 1
        review("C", False)
        assert not draft().kept


def test_the_other_flows(tmp_path):
    screens = gui_runs.write_samples(tmp_path / "screens", [gui_runs.sample(f"s{number}") for number in range(6)])
    chats = multi_image_runs.write_source(tmp_path / "chats", multi_image_runs.mixed_rows(6))
    photos = reasoning_runs.write_photos(tmp_path / "photos", 4)
    with ModelServer(reasoning_runs.script(), reasoning_runs.MODELS) as server:
        runs = {
            screens / "data.jsonl": lambda *more: gui_runs.run_gui(
                screens, output, None, "cross_check.enabled=false", *more
            ),
            chats / "rows.jsonl": lambda *more: multi_image_runs.run_twins(chats, output, *more),
            photos: lambda *more: reasoning_runs.run_reasoning(photos, output, server, "rollouts.count=2", *more),
        }
        for file, run in runs.items():
            output = tmp_path / f"out-{file.parent.name}"
            run()
            keep_lines(file, 1)
            refused(output, run, "The source has 1 instead of")
