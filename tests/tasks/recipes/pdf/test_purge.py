"""Of a document that is rejected for personal data, only the verdict stays."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from jori.infra import storage
from jori.tasks.recipes.pdf import reading
from jori.tasks.recipes.pdf import recipe as pdf
from jori.tasks.recipes.pdf.recipe import Pdf
from tests.helpers import read_table
from tests.model_server import ModelServer
from tests.pdf_runs import run_pdf, script, verification
from tests.plugin_runs import write_plugin
from tests.tasks.recipes.pdf.test_flow import number, write_scans

NUMBER, NAME = "900101-1234567", "홍길동"
LOOSER = "pii.reject=[card]"


def on_the_form(reply):
    """The form alone has a third page."""
    return lambda call: reply(call) if any(image.width == 303 for image in call.images) else None


LEAKS = {
    "page": {"markdown": on_the_form(lambda call: f"{NAME} {NUMBER}")},
    "answer": {"ReasoningQuestion": on_the_form(lambda call: {"type": "cause", "question": NAME, "answer": NUMBER})},
    "check": {"Verification": on_the_form(lambda call: verification(call, check=f"{NAME} {NUMBER}"))},
    "failed attempt": {"ReasoningQuestion": on_the_form(lambda call: f"{NAME}의 번호는 {NUMBER}입니다.")},
}


@pytest.fixture
def source(tmp_path):
    """A form and a report, with one cover."""
    write_scans(tmp_path / "in/form", 3)
    write_scans(tmp_path / "in/report", 2)
    shutil.copy(tmp_path / "in/report/p1.png", tmp_path / "in/form/p1.png")
    return tmp_path / "in"


def run(source, output, leak, *assignments, **options):
    with ModelServer(script(**LEAKS[leak])) as server:
        return run_pdf(source, output, server, *assignments, **options)


def files_with(output, text):
    return [file.path for file in storage.list_files(str(output)) if text.encode() in storage.read(file.path)]


def assert_only_the_report_is_left(output):
    assert not files_with(output, NUMBER) and not files_with(output, NAME)
    images = {Path(file.path).name for file in storage.list_files(str(output)) if file.path.endswith(".jpg")}
    assert images == {Path(row["images"][0]).name for row in read_table(output, "pages")} and len(images) == 2


@contextmanager
def upgraded(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Pdf, "revisions", dict.fromkeys(Pdf.revisions, 0))
        yield


@pytest.mark.parametrize("leak", LEAKS)
def test_the_verdict_outlasts_the_replies(source, tmp_path, monkeypatch, leak):
    first = run(source, tmp_path / "out", leak)
    assert first.reasons == {"form": ("pii", "resident")}
    assert_only_the_report_is_left(tmp_path / "out")

    (source / "form").rename(source / "renamed")
    with upgraded(monkeypatch):
        again = run(source, tmp_path / "out", leak, "allow_shrink=true")
    assert again.reasons == {"renamed": ("pii", "resident")} and again.manifest.work.model_calls == 0
    assert (again.kept, again.manifest.usage) == (first.kept, first.manifest.usage)
    assert_only_the_report_is_left(tmp_path / "out")


def test_on_s3_and_in_a_benchmark_too(source, bucket):
    assert run(source, f"{bucket}/out", "check", "items.types=[cause]", flow="benchmark").reasons["form"][0] == "pii"
    assert_only_the_report_is_left(f"{bucket}/out")


def test_a_copy_goes_too_and_is_no_duplicate_of_a_rejected_document(source, tmp_path):
    shutil.copytree(source / "form", source / "copy")
    assert run(source, tmp_path / "out", "answer").reasons == dict.fromkeys(("copy", "form"), ("pii", "resident"))
    assert_only_the_report_is_left(tmp_path / "out")


def test_replies_about_a_page_before_it_was_turned_go_too(source, tmp_path):
    def reader(call):
        is_sideways = number(call) == 3
        return f"<think>{NAME}</think>ROTATE 90" if is_sideways else NUMBER if call.images[0].height == 303 else None

    with ModelServer(script(markdown=reader)) as server:
        run_pdf(source, tmp_path / "out", server)
    assert_only_the_report_is_left(tmp_path / "out")


@pytest.mark.parametrize(
    ("leak", "module", "function"),
    [
        ("page", reading, "store_document"),
        ("page", pdf, "filter_documents"),
        ("answer", Pdf, "seal_version"),
        ("answer", pdf, "purge_rejected"),
    ],
)
def test_the_next_run_finishes_what_a_killed_one_left(source, tmp_path, monkeypatch, leak, module, function):
    original = getattr(module, function)

    def killed(*arguments):
        if function == "store_document" and arguments[-2].id != "form":
            return original(*arguments)
        raise OSError("killed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(module, function, killed)
        patch.setattr(storage, "delete_folder", lambda folder: None)  # its scratch folder stays
        run(source, tmp_path / "out", leak)
    assert files_with(tmp_path / "out", NUMBER)
    assert run(source, tmp_path / "out", leak).reasons == {"form": ("pii", "resident")}
    assert_only_the_report_is_left(tmp_path / "out")


@pytest.mark.parametrize("leak", ["page", "answer"])
def test_a_looser_setting_asks_again_and_a_stricter_one_clears_the_cache(source, tmp_path, leak):
    run(source, tmp_path / "out", leak)
    looser = run(source, tmp_path / "out", leak, LOOSER)
    assert not looser.rejected and looser.manifest.work.model_calls and files_with(tmp_path / "out/cache", NUMBER)

    stricter = run(source, tmp_path / "out", leak)
    assert stricter.reasons == {"form": ("pii", "resident")} and not files_with(tmp_path / "out/cache", NUMBER)
    assert stricter.manifest.warnings[0].startswith(f"Version {looser.manifest.version} still holds form")
    pages = read_table(tmp_path / "out", "pages", looser.manifest)
    assert all((tmp_path / "out" / page["images"][0]).exists() for page in pages)


def test_another_writer_is_asked_again(source, tmp_path):
    run(source, tmp_path / "out", "answer")
    with ModelServer(script()) as server:
        assert not run_pdf(source, tmp_path / "out", server, "models.writer.revision=better").rejected


def test_the_number_of_a_document_that_has_left_the_source_goes_but_not_in_a_trial(source, tmp_path):
    """As in an output of an earlier jori, nothing says that the cache is clean."""
    run(source, tmp_path / "out", "answer", LOOSER)
    shutil.rmtree(tmp_path / "out/cache/pii")
    shutil.rmtree(source / "form")
    run(source, tmp_path / "out", "answer", "limit=1")
    assert files_with(tmp_path / "out/cache/replies", NUMBER)
    assert run(source, tmp_path / "out", "answer", "allow_shrink=true").manifest.work.model_calls == 0
    assert not files_with(tmp_path / "out/cache", NUMBER)


ASKING_PLUGIN = """
@jori.signal(min=1, role="writer")
async def legible(sample, models):
    return len(await models.ask("Read the last page aloud.", sample.images[-1:]))
"""


def test_what_a_plugin_asked_about_an_earlier_version_goes_too(source, tmp_path):
    """The first writer misses the number, but a plugin's model reads it, and then a better writer does."""
    output, plugin = tmp_path / "out", write_plugin(tmp_path / "legible.py", ASKING_PLUGIN)
    aloud = on_the_form(lambda call: f"{NAME} {NUMBER}" if "aloud" in call.text else None)
    with ModelServer(script(markdown=aloud)) as server:
        derived = run_pdf(source, output, server, f"plugins={plugin}").manifest
    assert files_with(output / "cache/replies", NUMBER)

    result = run(source, output, "answer", f"plugins={plugin}", "models.writer.revision=better")
    assert result.reasons == {"form": ("pii", "resident")} and not files_with(output, NUMBER)
    assert f"Version {derived.version} still holds form" in " ".join(result.manifest.warnings)
    pages = read_table(output, "pages", derived)
    assert len(pages) == 5 and all((output / page["images"][0]).exists() for page in pages)
