"""gc leaves a version alone for a day after its last use, and for as long as another run reads it."""

import base64
import os
import shutil

import pytest

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Part
from jori.schemas.train import TrainSettings
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.training.preparation import reserved_training
from tests.helpers import article, curate, document, photo, write_jsonl
from tests.model_server import ModelServer
from tests.pdf_runs import run_flow, run_pdf, script, servers, write_pdfs
from tests.tasks.training.data_inputs import chat, model_folder, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import train_here


def let_hours_pass(folder, hours=48):
    for path in {path.stat().st_ino: path for path in folder.rglob("*")}.values():
        os.utime(path, (path.stat().st_mtime - hours * 3600,) * 2)


def removed(output):
    return [item.what for item in find_garbage(str(output), delete=True).garbage]


@pytest.fixture
def run(tmp_path):
    """Each source has an embedded image of its own."""
    for seed in range(5):
        image = "data:image/jpeg;base64," + base64.b64encode(photo(seed=seed)).decode()
        write_jsonl(tmp_path / f"in{seed}/a.jsonl", [document(seed, article(seed), [image])])
    return lambda seed, output="out": curate(tmp_path / f"in{seed}", tmp_path / output).manifest


def test_the_day_counts_from_each_replacement(run, tmp_path):
    output, first = tmp_path / "out", run(0)
    let_hours_pass(tmp_path / "out")
    second = run(1)
    assert removed(output) == []
    let_hours_pass(output)
    assert run(0).version == first.version and removed(output) == []
    let_hours_pass(output, 20)
    run(2)
    let_hours_pass(output, 20)
    assert removed(output) == [f"version {second.version}", "unused cache", "unused images"]
    assert versions.finished(str(output), first.version)


def test_versions_without_a_record_count_from_the_next_known_commit(run, tmp_path):
    output, first = tmp_path / "out", run(0)
    run(1)
    let_hours_pass(output)
    run(2)
    shutil.rmtree(output / versions.LAST_USED)
    assert removed(output) == []
    for seed in (3, 4):  # a daily schedule does not keep them for ever
        run(seed)
        let_hours_pass(output, 20)
    assert f"version {first.version}" in removed(output)


def test_a_trial_that_is_run_again_gets_another_day(tmp_path):
    source, output = write_pdfs(tmp_path / "in", a=1, b=1), tmp_path / "out"
    with ModelServer(script()) as server:
        run_pdf(source, output, server)
        trial = run_pdf(source, output, server, "limit=1").manifest
        let_hours_pass(output)
        run_pdf(source, output, server, "limit=1")
    assert removed(output) == []
    let_hours_pass(output)
    assert f"version {trial.version}" in removed(output)


def test_a_part_stays_as_long_as_a_version_of_its_pipeline_names_it(run, tmp_path):
    output = str(tmp_path / "out")

    def commit_pipeline(part):
        named = [Part(name="web", flow="interleaved", output="web", version=part.version)]
        manifest = part.model_copy(update={"flow": "pipeline", "tables": {}, "parts": named})
        versions.seal(output, manifest, Lineage(code="", inputs={}, files={}))
        (tmp_path / "out" / manifest.report).touch()
        versions.commit(output, manifest, versions.read_head(output))

    commit_pipeline(first := run(0, "out/web"))
    second = run(1, "out/web")  # by hand, or by a pipeline that then failed
    let_hours_pass(tmp_path / "out")
    assert removed(output) == removed(f"{output}/web") == []
    commit_pipeline(second)
    assert removed(output) == []
    let_hours_pass(tmp_path / "out")
    assert f"version {first.version} in web" in removed(output)


def test_a_benchmark_stays_while_a_run_excludes_it(tmp_path):
    source, bench, spared = write_pdfs(tmp_path / "in", a=1, b=1), tmp_path / "bench", []

    class CollectingGarbage(InProcess):
        def map(self, *arguments):
            spared.extend(find_garbage(str(bench), delete=True).spared)
            return super().map(*arguments)

    with ModelServer(script()) as server:
        run_pdf(source / "a.pdf", bench, server, flow="benchmark")
        run_flow(
            "pdf", source, tmp_path / "out", *servers(server), f"exclude.benchmarks={bench}", runner=CollectingGarbage()
        )
    assert spared and all("a run is under way" in sentence for sentence in spared)
    assert "is current" in find_garbage(str(bench)).spared[0]


@pytest.fixture
def chats(tmp_path):
    return write_output(tmp_path / "data", "multi-image", [chat(str(n), f"{n}?", "Red.") for n in range(20)])


def test_a_replaced_model_keeps_its_checkpoints_for_the_day(chats, tmp_path):
    output = tmp_path / "out"
    assert train_here(chats, output, model_folder("qwen3_vl"), "steps=1") == 0
    first = versions.current(str(output)).version
    let_hours_pass(output)
    assert train_here(chats, output, model_folder("qwen3_vl"), "steps=2") == 0
    assert removed(output) == []
    let_hours_pass(output)
    assert {f"version {first}", f"the checkpoints of the finished version {first}"} <= set(removed(output))


def test_a_training_holds_its_data_and_refuses_a_second_copy_of_itself(chats, tmp_path):
    output, settings = str(tmp_path / "out"), load_settings(TrainSettings, None, [f"model={model_folder('qwen3_vl')}"])
    with reserved_training(str(chats), output, settings):
        assert "a run is under way" in find_garbage(str(chats)).spared[0]
        with pytest.raises(UserError, match="Another run is training"), reserved_training(str(chats), output, settings):
            pass
    with reserved_training(str(chats), output, settings) as (run, _):
        assert not run.finished
