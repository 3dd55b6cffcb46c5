"""`exclude.benchmarks` in every recipe."""

import base64
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pypdfium2
import pytest

from jori.flows.catalog import declared_tables, settings_class
from jori.flows.checks import check
from jori.flows.unnamed_settings import SettingsDropped, resolve_settings
from jori.infra.errors import UserError
from jori.infra.settings import overridden
from jori.schemas.benchmarks import Benchmark
from jori.schemas.pipeline import PipelineSettings
from jori.tasks.engine import fingerprints
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.evaluation import benchmark_images
from jori.tasks.pipeline.steps import plan_steps, sparing_benchmarks
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import article, document, write_jsonl
from tests.model_server import ModelServer
from tests.pictures import encoded, page, scaled, scene
from tests.plugin_runs import rows, run_here, verdicts, write_plugin

OVERLAP = ("exclude", "benchmark_overlap")
COPY, OTHER = encoded(scaled(scene(1), 0.7), "JPEG"), encoded(scene(5), "JPEG")


def write_benchmark(folder, *images):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images):
        (folder / f"{number}.png").write_bytes(encoded(image))
    item = {"question": "What is it?", "options": ["a", "b"], "answer": "A"}
    return write_jsonl(folder / "quiz.jsonl", [item | {"id": f"q{n}", "image": f"{n}.png"} for n in range(len(images))])


@pytest.fixture
def exclude(tmp_path):
    return f"exclude.benchmarks={write_benchmark(tmp_path / 'bench', scene(0), scene(1))}"


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "copy.jpg").write_bytes(COPY)
    (folder / "other.jpg").write_bytes(OTHER)
    return folder


def excluded(output):
    """Also checks that the funnel and `tune` agree with the tables."""
    details = {row["id"]: row["detail"] for row in rows(output, "rejected") if (row["stage"], row["reason"]) == OVERLAP}
    (stage,) = [stage for stage in output.manifest.stages if stage.name == "exclude"]
    assert stage.reasons.get("benchmark_overlap", 0) == len(details)
    assert output.tune({"plugins": output.manifest.settings["plugins"]}).stages == output.manifest.stages
    return details


def test_a_benchmark_in_any_layout_can_be_named_by_its_images(tmp_path, source):
    write_benchmark(bench := tmp_path / "bench", scene(0), scene(1)).unlink()
    write_jsonl(
        source / "set.jsonl", [{"id": id, "image": f"{id}.jpg", "text": "A field."} for id in ("copy", "other")]
    )
    expected = {"copy": f"Image 1 is a near copy of one in the file 1.png of {bench}."}
    assert excluded(run_here("clean", source, tmp_path / "out", f"exclude.benchmarks={bench}")) == expected

    (bench / "questions.tsv").write_text("It may hold images as Base64.")
    with pytest.raises(UserError, match=r"questions\.tsv"):
        run_here("clean", source, tmp_path / "out", f"exclude.benchmarks={bench}")
    assert excluded(run_here("clean", source, tmp_path / "out", f"exclude.benchmarks={bench}/*.png")) == expected


def test_interleaved_excludes_before_dedup_and_decodes_each_image_once(tmp_path, source, exclude, monkeypatch):
    embedded = f"data:image/png;base64,{base64.b64encode(encoded(scaled(scene(0), 0.8))).decode()}"
    posts = {"a": ["other.jpg", "copy.jpg"], "embedded": [embedded], "b": ["other.jpg"], "c": ["other.jpg"]}
    texts = {"a": 1, "b": 1, "embedded": 2, "c": 3}
    write_jsonl(source / "posts.jsonl", [document(id, article(texts[id]), images) for id, images in posts.items()])
    plain = run_here("interleaved", source, tmp_path / "out")
    assert "exclude" not in [stage.name for stage in plain.manifest.stages]
    tuned = plain.tune(assignments=[exclude])
    assert not (tmp_path / "out/cache/fingerprints").exists()

    output = run_here("interleaved", source, tmp_path / "out", exclude)
    benchmark = f"of quiz ({tmp_path}/bench/quiz.jsonl)."
    assert excluded(output) == {
        "a": f"Image 2 is a near copy of one in the item q1 {benchmark}",
        "embedded": f"Image 1 is a near copy of one in the item q0 {benchmark}",
    }
    assert [row["id"] for row in rows(output)] == ["b", "c"] and tuned.stages == output.manifest.stages
    assert "the item q1" in (tmp_path / "out" / output.manifest.report).read_text()
    with pytest.raises(SettingsDropped, match=r"exclude\.benchmarks"):
        run_here("interleaved", source, tmp_path / "out")

    for file in (tmp_path / "out").rglob("*"):
        os.utime(file, (0, 0))
    assert not [file for item in find_garbage(output.path).garbage for file in item.files if "fingerp" in file.path]

    # Only the benchmark's content counts, and only what has changed in it is decoded.
    decoded, decode = [], fingerprints.fingerprint_image
    monkeypatch.setattr(fingerprints, "fingerprint_image", lambda content: decoded.append(content) or decode(content))
    os.utime(tmp_path / "bench/0.png", (1, 1))
    assert run_here("interleaved", source, tmp_path / "out", exclude).manifest.version == output.manifest.version
    (tmp_path / "bench/1.png").write_bytes(encoded(scene(7)))
    assert set(excluded(run_here("interleaved", source, tmp_path / "out", exclude))) == {"embedded"}
    assert len(decoded) == 2


def test_clean_excludes_after_text_and_before_dedup(tmp_path, source, exclude, monkeypatch):
    captions = {
        "empty": ("copy", " "),
        "a": ("copy", "A scene."),
        "b": ("copy", "A scene."),
        "c": ("other", "A scene."),
    }
    chats = [
        multi_image_runs.chat(id, "<image>What?", text) | {"images": [f"{name}.jpg"]}
        for id, (name, text) in captions.items()
    ]
    plain = run_here("clean", write_jsonl(source / "rows.jsonl", chats), tmp_path / "out")
    decoded, decode = [], fingerprints.fingerprint_image
    monkeypatch.setattr(fingerprints, "fingerprint_image", lambda content: decoded.append(content) or decode(content))
    output = run_here("clean", source / "rows.jsonl", tmp_path / "out", exclude)
    assert verdicts(output) == {"empty": ("text", "empty_answer"), "a": OVERLAP, "b": OVERLAP}
    assert "the item q1" in excluded(output)["a"] and len(decoded) == 2  # the benchmark's
    assert plain.tune(assignments=[exclude]).stages == output.manifest.stages


def test_gui_asks_no_verifier_about_an_excluded_screenshot(tmp_path, source, exclude):
    samples = [gui_runs.sample(id, image=f"{id.strip('12')}.jpg") for id in ("copy1", "other", "copy2")]
    with ModelServer(gui_runs.as_told, gui_runs.MODELS) as server:
        settings = *gui_runs.verifiers(server), exclude
        output = run_here("gui", write_jsonl(source / "data.jsonl", samples), tmp_path / "out", *settings)
    assert set(excluded(output)) == {"copy1", "copy2"} and [row["id"] for row in rows(output)] == ["other"]
    assert server.calls and not any("copy" in call.text for call in server.calls)


def test_reasoning_makes_no_problem_from_an_excluded_photo(tmp_path, exclude):
    source = reasoning_runs.write_photos(tmp_path / "in", 2)
    (tmp_path / "in/photos/0.jpg").write_bytes(COPY)
    with ModelServer(reasoning_runs.script(), reasoning_runs.MODELS) as server:
        settings, runner = reasoning_runs.servers(server), reasoning_runs.WithScriptedLocalModels()
        output = run_here("reasoning", source, tmp_path / "out", *settings, exclude, runner=runner)
        assert set(excluded(output)) == {"p0"} and {row["image_id"] for row in rows(output, "problems")} == {"p1"}
        paid = len(server.calls)
        assert run_here(
            "reasoning", source, tmp_path / "out", *settings, runner=runner, reset=True
        ).manifest.work.model_calls
    assert len(server.calls) == 2 * paid


def test_multi_image_lends_no_twin_an_excluded_image(tmp_path, source, exclude):
    questions = multi_image_runs.mixed_rows(6)
    copies = [multi_image_runs.chat(f"c{n}", "<image>What?", "That.") | {"images": ["copy.jpg"]} for n in range(20)]
    multi_image_runs.write_source(source, questions + copies)
    settings = "share=1", *multi_image_runs.only("replace_image"), exclude
    output = run_here("multi-image", source, tmp_path / "out", *settings)
    assert set(excluded(output)) == {row["id"] for row in copies}
    assert any(row["method"] for row in rows(output)) and "copy.jpg" not in str(rows(output))


def test_pdf_excludes_a_document_with_a_page_of_a_benchmarks_pdf(tmp_path, monkeypatch):
    (tmp_path / "bench").mkdir()
    page(1).save(tmp_path / "bench/report.pdf", save_all=True, append_images=[page(2)], quality=95)
    item = {"doc_id": "report.pdf", "question": "How many?", "answer": "3", "answer_format": "Int"}
    exclude = f"exclude.benchmarks={write_jsonl(tmp_path / 'bench/samples.jsonl', [item | {'evidence_pages': '[1]'}])}"
    for name, seeds in {"held": (3, 4, 2), "free": (5,)}.items():
        (tmp_path / "in" / name).mkdir(parents=True)
        for number, seed in enumerate(seeds):
            (tmp_path / f"in/{name}/{number}.png").write_bytes(encoded(page(seed)))
    with ModelServer(pdf_runs.script()) as server:
        output = run_here("pdf", tmp_path / "in", tmp_path / "out", *pdf_runs.servers(server), exclude)
    monkeypatch.setattr(benchmark_images, "render_pages", None)  # since its pages are cached
    assert excluded(output)["held"].startswith("Page 3 is a near copy of page 2 of report.pdf in the item")
    assert {row["document"] for row in rows(output, "pages")} == {"free"}


def test_a_page_of_a_benchmarks_pdf_is_known_at_any_resolution(tmp_path, source, shared):
    """The renderer snaps the letters of real fonts to its pixels, and those of the made-up PDFs not."""
    pdfs = {"same": "ko_press_1page.pdf", "other": "ko_press_hongbo.pdf"}
    for id, name in pdfs.items():
        with pypdfium2.PdfDocument(shared / "data/pdf" / name) as pdf:
            pdf[0].render(1.5).to_pil().save(source / f"{id}.jpg")
    item = {"doc_id": pdfs["same"], "question": "How?", "answer": "3", "answer_format": "Int", "evidence_pages": "[1]"}
    benchmark = {"source": str(write_jsonl(tmp_path / "samples.jsonl", [item])), "image_root": f"{shared}/data/pdf"}
    captions = write_jsonl(source / "rows.jsonl", [{"id": id, "image": f"{id}.jpg", "caption": "Text."} for id in pdfs])
    output = run_here("clean", captions, tmp_path / "out", settings={"exclude.benchmarks": [benchmark]})
    assert verdicts(output) == {"same": OVERLAP}


PER_SAMPLE = """
class Echo(jori.Recipe):
    name = "echo"

    def process(self, sample):
        assert sample.id != "copy" or "unchecked" in sample.metadata
        return jori.Result([{"role": "user", "content": "What?"}, {"role": "assistant", "content": "That."}])
"""


def test_a_plugins_recipe_processes_no_excluded_sample_and_an_output_is_a_benchmark_too(tmp_path, source):
    plugin = f"plugins={write_plugin(tmp_path / 'echo.py', PER_SAMPLE)}"
    held = [{"id": "held", "image": {"bytes": encoded(scene(1))}}]
    pq.write_table(pa.Table.from_pylist(held), tmp_path / "held.parquet")
    run_here("echo", tmp_path / "held.parquet", tmp_path / "held", plugin)
    write_jsonl(source / "rows.jsonl", [{"id": id, "image": f"{id}.jpg"} for id in ("copy", "other")])
    output = run_here("echo", source, tmp_path / "out", plugin, f"exclude.benchmarks={tmp_path}/held")
    assert excluded(output) == {"copy": f"Image 1 is a near copy of one in the row held of {tmp_path}/held."}
    assert verdicts(output) == {"copy": OVERLAP} and output.tune().stages == output.manifest.stages


OWN_STEPS = """
from jori.tasks.engine.tables import file_slots, join_written, tables_from_rows, write_tables

class Own(jori.Recipe):
    name = "own"
    stages = {"read": "samples"}

    def check(self, run):
        pass

    def steps(self, run):
        version, written = self.version_id(run), []
        for slot in file_slots(run, version, ["other", "copy"]):
            row = {"id": slot.name, "source_file": "", "source_row": 1}
            kept = row | {"messages": [], "images": [f"{run.source.root}/{slot.name}.jpg"]}
            written.append(write_tables(slot, tables_from_rows([("kept", kept), ("signals", row)], self.tables)))
        return self.seal(run, version, join_written(run.output, version, written, self.tables))
"""


def test_the_engine_excludes_for_a_recipe_whose_steps_know_nothing_of_it(tmp_path, source, exclude):
    plugin = f"plugins={write_plugin(tmp_path / 'own.py', OWN_STEPS)}"
    output = run_here("own", source, tmp_path / "out", plugin, exclude)
    assert set(excluded(output)) == {"copy"} and [row["id"] for row in rows(output)] == ["other"]
    assert [(stage.name, stage.entered, stage.rejected) for stage in output.manifest.stages][-1] == ("exclude", 2, 1)
    files = {str(file) for file in (tmp_path / "out/versions").rglob("*.parquet")}
    assert files == {file for table in output.manifest.tables for file in output.files(table)}


def test_a_benchmark_that_cannot_be_read_is_refused_before_anything_is_written(tmp_path, source, exclude):
    write_jsonl(source / "posts.jsonl", [document("a", article(1), ["copy.jpg"])])
    (tmp_path / "bench/images").mkdir()
    (tmp_path / "bench/quiz.jsonl").rename(tmp_path / "quiz.jsonl")

    def check_with(benchmark):
        arguments = "interleaved", str(source), str(tmp_path / "out")
        check(*arguments, resolve_settings(*arguments, settings={"exclude.benchmarks": [benchmark]}))

    check_with({"source": f"{tmp_path}/quiz.jsonl", "image_root": f"{tmp_path}/bench"})
    for benchmark, message in [
        (tmp_path / "quiz.jsonl", "In exclude.benchmarks: 2 of the 2 images .* are missing"),
        (tmp_path / "nowhere", "In exclude.benchmarks"),
        (source / "posts.jsonl", "no rows in a layout"),
        (tmp_path / "out", "own OUTPUT"),
        ({"source": "x", "root": "y"}, "root"),
    ]:
        with pytest.raises(UserError, match=message):
            check_with(benchmark)
    assert not (tmp_path / "out").exists()


def test_a_pipeline_keeps_what_it_scores_out_of_every_step():
    def excluded_by_step(train):
        scored = [{"source": "/mmmu", "name": "x"}, {"source": "/gui", "image_root": "/shots"}, {"source": "twins"}]
        steps = {"interleaved": {}, "gui": {}, "twins": {"flow": "multi-image"}}
        settings = overridden(
            PipelineSettings, {"curate": steps, "evaluate": {"benchmarks": scored}, "train": train}, []
        )
        planned = plan_steps("/in", "/out", settings, settings_class, declared_tables)
        return [(step.name, sparing_benchmarks(step, planned, "/out", settings).exclude.benchmarks) for step in planned]

    files = ["/mmmu", Benchmark(source="/gui", image_root="/shots")]
    on_twins = {"mixture": [{"source": "twins"}]}
    assert excluded_by_step(on_twins) == [("interleaved", files), ("gui", files), ("twins", files)]
    # A step that is scored and that no mixture names is a benchmark.
    both = ["/out/twins", *files]
    for train in ({}, {"mixture": [{"source": "gui"}]}):
        assert excluded_by_step(train) == [("twins", []), ("interleaved", both), ("gui", both)]
