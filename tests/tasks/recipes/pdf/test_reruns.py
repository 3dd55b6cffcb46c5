"""What a second run of the pdf flow pays for."""

import itertools
import os
import shutil
import time

import pytest

from jori.cli import exit_status
from jori.infra import cache, storage, versions
from jori.infra.errors import RunError
from jori.infra.runner import InProcess
from jori.tasks.data.pdf import render
from jori.tasks.data.pdf.render import render_pages
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.recipes.pdf import reading, recipe
from tests.helpers import read_table
from tests.model_server import ModelServer, error
from tests.pdf_runs import ONE_PER_CHUNK, run_flow, run_pdf, script, servers, write_pdfs
from tests.pdfs import make_pdf


@pytest.fixture
def server():
    with ModelServer(script()) as started:
        yield started


@pytest.fixture
def source(tmp_path):
    return write_pdfs(tmp_path / "in", a=7, b=2, c=1)


def asked(server):
    """The schemas of the requests since the last look."""
    calls, server.calls = server.calls, []
    return {call.schema or "markdown" for call in calls}


def test_a_second_run_needs_no_server(source, folder, server):
    first = run_pdf(source, folder, server)
    server.stop()
    second = run_pdf(source, folder, server, "models.concurrency=3", "workers=1")
    assert second.manifest.version == first.manifest.version and second.kept == first.kept
    assert (second.manifest.work.model_calls, second.manifest.work.measured) == (0, 0)
    tightened = run_pdf(source, folder, server, "edu.min_score=4")
    assert not tightened.kept and tightened.manifest.work.measured == 0


def test_a_source_and_output_on_s3_give_the_rows_of_a_local_run(source, tmp_path, bucket, server):
    for path in source.iterdir():
        storage.write(f"{bucket}/in/{path.name}", path.read_bytes())
    remote, local = run_pdf(f"{bucket}/in", f"{bucket}/out", server), run_pdf(source, tmp_path / "out", server)
    assert remote[1:] == local[1:] and len(remote.kept) == 4
    assert all(storage.stat(f"{bucket}/out/{image}") for row in remote.kept for image in row["images"])
    assert not storage.list_files(f"{bucket}/out/cache/scratch")


def test_a_changed_question_prompt_does_not_redo_the_markdown(source, tmp_path, server):
    run_pdf(source, tmp_path / "out", server)
    asked(server)
    assert exit_status(["prompts", "pdf", str(tmp_path / "prompts")]) == 0
    same = run_pdf(source, tmp_path / "out", server, f"prompts={tmp_path}/prompts")
    assert not asked(server) and len(same.kept) == 4
    (tmp_path / "prompts/reasoning.ko.txt").write_bytes("\ufeff어려운 질문을 만드세요.\r\n{{ markdown }}\r\n".encode())
    changed = run_pdf(source, tmp_path / "out", server, f"prompts={tmp_path}/prompts")
    assert "\n어려운 질문을 만드세요.\n<page" in server.of("ReasoningQuestion")[0].text
    assert asked(server) == {"ReasoningQuestion", "Solution", "Verification"} and changed.manifest.work.measured == 0


def test_only_new_pages_are_paid_for(source, tmp_path, server):
    run_pdf(source, tmp_path / "out", server)
    asked(server)
    (source / "a.pdf").rename(source / "renamed.pdf")
    write_pdfs(source, b=3)
    result = run_pdf(source, tmp_path / "out", server)
    assert len(server.of(None)) == 1 and len(server.calls) == 5 and result.manifest.work.measured == 2
    assert result[1:] == run_pdf(source, tmp_path / "fresh", server)[1:]


def test_unchanged_files_are_linked(source, tmp_path, server):
    first = run_pdf(source, tmp_path / "out", server)
    second = run_pdf(source, tmp_path / "out", server, "edu.min_score=4")
    files = [tmp_path / "out" / result.manifest.tables["pages"].files[0] for result in (first, second)]
    assert files[0] != files[1] and files[0].samefile(files[1])


def test_a_verifier_outage_rejects_nothing(tmp_path, server):
    source = write_pdfs(tmp_path / "in", long=50)
    served, usual = itertools.count(), script()
    with ModelServer(lambda call: usual(call) if next(served) < 10 else error(503)) as verifier:
        flags = (
            *servers(server, verifier),
            *ONE_PER_CHUNK,
            "chunks.max_pages=1",
            "models.patience=1",
            "render.longest_side=400",
        )
        with pytest.raises(RunError, match=f"verifier's server at {verifier.url}"):
            run_flow("pdf", source, tmp_path / "out", *flags)
        assert not (tmp_path / "out/manifest.json").exists()
        verifier.script, verifier.calls = usual, []
        result = run_flow("pdf", source, tmp_path / "out", *flags)
    assert len(result.kept) == 50 and not result.rejected and len(verifier.calls) == 90
    assert len({call.digest for call in server.calls}) == len(server.calls)


def test_lost_images_are_drawn_again_for_free(source, tmp_path, server):
    first = run_pdf(source, tmp_path / "out", server)
    asked(server)
    (tmp_path / "out" / first.kept[0]["images"][0]).unlink()
    second = run_pdf(source, tmp_path / "out", server)
    assert (tmp_path / "out" / first.kept[0]["images"][0]).exists() and second.manifest.work.measured == 1
    shutil.rmtree(tmp_path / "out/cache")
    assert run_pdf(source, tmp_path / "out", server).kept == first.kept and not asked(server)


def test_a_trial_estimates_the_whole_and_replaces_no_full_version(tmp_path, server):
    source = write_pdfs(tmp_path / "in", **{f"d{number}": 4 * (1 + number % 3) for number in range(9)})
    trial = run_pdf(source, tmp_path / "out", server, "limit=2")
    assert trial.manifest.stages[0].entered == 2 and trial.manifest.estimate.records == 9
    full = run_pdf(source, tmp_path / "out", server)
    assert trial.manifest.estimate.usage == full.manifest.usage and full.manifest.estimate is None
    assert len(server.calls) == sum(one.calls for one in full.manifest.usage)
    again = run_pdf(source, tmp_path / "out", server, "limit=1")
    assert versions.current(str(tmp_path / "out")).version == full.manifest.version != again.manifest.version
    assert "stays current" in again.manifest.warnings[0]


def test_gc_spares_what_is_in_use_and_replies_unless_asked(source, tmp_path, server):
    output = tmp_path / "out"
    gone = run_pdf(source, output, server).kept[-1]["images"]
    (source / "c.pdf").write_bytes(make_pdf(["다른 글"]))
    result = run_pdf(source, output, server)
    for path in output.rglob("*"):
        os.utime(path, (time.time() - 3 * 86400,) * 2)
    sweep = {
        item.what.split()[0] if "version" in item.what else item.what: item
        for item in find_garbage(str(output)).garbage
    }
    assert set(sweep) == {"version", "unused cache", "unused images"} and len(sweep["unused cache"].files) == 2
    assert [file.path for file in sweep["unused images"].files] == [f"{output}/{gone[0]}"]
    assert exit_status(["gc", str(output), "--delete"]) == 0 and any(output.glob("cache/replies/*/*"))
    assert exit_status(["gc", str(output), "--delete", "--replies"]) == 0 and not any(output.glob("cache/replies/*/*"))
    asked(server)
    assert run_pdf(source, output, server, "dedup.threshold=0.9").kept == result.kept and not asked(server)
    assert all((output / page["images"][0]).exists() for page in read_table(output, "pages"))


def test_a_page_that_lacked_a_font_is_drawn_again_once_there_is_one(source, tmp_path, server, monkeypatch):
    def without_font(*arguments):
        rendered = render_pages(*arguments)
        return rendered._replace(
            pages=[p._replace(problem="missing_font") if p.number == 7 else p for p in rendered.pages]
        )

    monkeypatch.setattr(recipe, "_FONT_FOLDERS", [tmp_path / "fonts"])
    with monkeypatch.context() as patched:
        patched.setattr(render, "render_pages", without_font)
        first = run_pdf(source, tmp_path / "out", server)
    assert first.reasons == {"a.pdf#page=7": ("pages", "missing_font")} and "Install one" in first.manifest.warnings[0]
    (tmp_path / "fonts/noto").mkdir(parents=True)
    second = run_pdf(source, tmp_path / "out", server)
    assert not second.rejected and second.manifest.work.measured == 1


def test_after_a_listing_only_the_image_that_has_gone_is_looked_for(source, tmp_path, server, monkeypatch):
    run_pdf(source, tmp_path / "out", server)
    gone = min((tmp_path / "out" / "images").rglob("*.jpg"))
    gone.unlink()
    looked_for, stat = set(), storage.stat
    monkeypatch.setattr(reading, "_is_worth_listing", lambda *_: True)
    monkeypatch.setattr(storage, "stat", lambda path: looked_for.add(path) or stat(path))
    entries = list(cache.finished(str(tmp_path / "out"), "pages").values())
    assert len(reading.stale_entries(InProcess(2), str(tmp_path / "out"), entries, None).incomplete) == 1
    assert looked_for == {str(gone)}
    assert run_pdf(source, tmp_path / "out", server).manifest.work.measured == 1
    assert gone.exists()
