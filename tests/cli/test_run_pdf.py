"""`jori run pdf` as users start it, with real engines."""

import os
import shutil
import signal

import pytest

from jori.cli import exit_status
from tests.helpers import read_result, read_table
from tests.model_server import ModelServer
from tests.pdf_runs import ONE_PER_CHUNK, run_pdf, script, servers, write_pdfs
from tests.pdfs import crashing_pdf
from tests.processes import finish, set_flags, start, wait_until


@pytest.mark.integration
def test_a_stopped_run_sends_only_unanswered_requests_again_and_a_crashing_pdf_costs_only_itself(tmp_path):
    source, output = write_pdfs(tmp_path / "in", a=30, b=9, c=5, e=1), tmp_path / "out"
    with ModelServer(script(), seconds=0.1) as server:
        flags = set_flags(*servers(server), *ONE_PER_CHUNK, "render.longest_side=400", "models.concurrency=4")

        def repeats():
            return len(server.calls) - len({call.digest for call in server.calls})

        for stop, status in [(signal.SIGTERM, 130), (signal.SIGKILL, -9)]:
            before, repeated = len(server.calls), repeats()
            process, family = start(source, output, *flags, "--set", "workers=1", flow="pdf")
            wait_until(lambda before=before: len(server.calls) >= before + 20)
            os.kill(process.pid, stop)
            stderr = process.communicate(timeout=60)[1]
            assert process.returncode == status and "Traceback" not in stderr
            wait_until(lambda family=family: not family(), 10)
            assert repeats() - repeated <= 4

        (source / "d.pdf").write_bytes(crashing_pdf())
        before, repeated, server.seconds = len(server.calls), repeats(), 0
        manifest = finish(start(source, output, *flags, flow="pdf")[0])
        assert manifest["work"]["model_calls"] == len(server.calls) - before and server.most_in_flight == 4
        assert repeats() - repeated <= 4
        result = read_result(output)
        assert result[1:] == run_pdf(source, tmp_path / "plain", server)[1:]
    assert len(result.kept) == 8 + 3 + 2 + 1  # a row per four pages
    assert result.reasons == {"d.pdf": ("read", "renderer_crashed")}


def test_a_wrong_model_is_named_before_anything_starts(tmp_path, capsys):
    source = write_pdfs(tmp_path / "in", a=1)
    command = ["run", "pdf", "--source", str(source), "--output", str(tmp_path / "out")]
    assert exit_status(command) == 2 and "models.default.url=embedded" in capsys.readouterr().err
    with ModelServer(script()) as server:
        assert exit_status([*command, *set_flags(*servers(server), "models.verifier.name=huge")]) == 2
    assert "verifier's server" in (said := capsys.readouterr().err) and "no model with the name 'huge'" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_real_pdfs_go_through_on_the_embedded_model(shared, small_vlm, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("en_scan_book.pdf", "ko_press_1page.pdf"):
        shutil.copy(shared / "data/pdf" / name, tmp_path / "in")
    models = "models.default.url=embedded", "models.verifier.url=embedded", "models.attempts=2"
    small = "render.longest_side=512", "markdown.max_tokens=150", "questions.max_tokens=150", "edu.min_score=0"
    manifest = finish(start(tmp_path / "in", tmp_path / "out", *set_flags(*models, *small), flow="pdf")[0])
    result, pages = read_result(tmp_path / "out"), read_table(tmp_path / "out", "pages")
    assert pages and len(pages) + sum(row["stage"] == "pages" for row in result.rejected) == 2
    assert all(page["reader"] == small_vlm and page["markdown"] for page in pages)
    assert {one["purpose"] for one in manifest["usage"] if one["output_tokens"]} >= {"markdown", "label", "question"}
