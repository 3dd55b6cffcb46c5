"""Curation, training and evaluation from one file, in this process, on a tiny model."""

import re
from pathlib import Path

import pytest
import torch

from jori.cli import exit_status
from jori.infra import versions
from jori.infra.errors import RunError, UserError
from jori.infra.locks import lease, new_scratch
from jori.infra.settings import overridden
from jori.schemas.pipeline import PipelineSettings
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.recipes.benchmark.reviews import Review, save_review
from tests.helpers import article, document, read_result, read_table, write_jsonl
from tests.model_server import ModelServer
from tests.pdf_runs import script, write_pdfs
from tests.subflows import run_here
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

WEB = {"flow": "interleaved", "source": "posts", "settings": {"images.min_images": 0}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "in/posts/0.jsonl", [document(number, article(number)) for number in range(12)])

    def run(**given):
        train = {
            "model": model_folder("qwen3_vl"),
            "steps": 1,
            "packs_a_step": 1,
            "held_out": {"share": 0.3, "packs": 1},
        }
        settings = overridden(PipelineSettings, {"curate": {"web": WEB}, "train": train}, [given])
        return run_here(monkeypatch, run.trained, "pipeline", tmp_path / "in", tmp_path / "out", settings)

    run.trained = []
    yield run
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def test_only_what_changed_is_done_again(run, tmp_path, capsys):
    first = run()
    assert [(part.name, part.output) for part in first.parts] == [(name, name) for name in ("web", "train", "evaluate")]
    assert versions.current(f"{tmp_path}/out/train").training.datasets[0].version == first.parts[0].version
    (score,) = first.evaluation.scores
    assert (score.benchmark, score.metric) == ("web", "loss") and 0 < score.items < 12
    page = tmp_path / "out" / first.report
    links = re.findall(r'href="(\.\./[^"]+)"', page.read_text())
    assert len(links) == 3 and all((page.parent / link).is_file() for link in links)

    again = run()
    assert (again.version, again.work.measured, run.trained) == (first.version, 0, ["train"])
    write_jsonl(tmp_path / "in/posts/1.jsonl", [document(number, article(number)) for number in range(20, 23)])
    more = run()
    assert more.version != first.version and run.trained == ["train"] * 2
    assert versions.current(f"{tmp_path}/out/web").work.measured == 3

    assert exit_status(["show", f"{tmp_path}/out"]) == 0 and "15 of 15 documents" in capsys.readouterr().out
    assert exit_status(["tune", f"{tmp_path}/out"]) == 2 and "lists the outputs" in capsys.readouterr().err

    with lease(output := f"{tmp_path}/out", new_scratch(output)):  # gc keeps out of the outputs inside, too
        (sentence,) = find_garbage(output, delete=True).spared
    assert "a run is under way" in sentence


def test_the_base_model_is_scored_on_the_same_rows_without_training_again(run, tmp_path, capsys):
    (alone,) = run().evaluation.scores
    manifest = run(evaluate_base_model=True)
    assert [part.name for part in manifest.parts][-2:] == ["evaluate-base", "evaluate"] and run.trained == ["train"]
    assert manifest.evaluation.scores == [alone]
    before = manifest.score_before_training(alone)
    assert before.value != alone.value and manifest.base_evaluation.model == model_folder("qwen3_vl")
    ids = [[row["id"] for row in read_table(tmp_path / "out" / part.output, "replies")] for part in manifest.parts[-2:]]
    assert ids[0] == ids[1]
    assert f"{before.value:.3f}" in (tmp_path / "out" / manifest.report).read_text()
    assert exit_status(["show", f"{tmp_path}/out"]) == 0
    assert re.search(rf"before training +after.* {before.value:.3f} +{alone.value:.3f}", capsys.readouterr().out, re.S)


def test_an_item_that_is_too_long_is_left_out_without_training_again(run, tmp_path):
    rows = [{"id": size, "question": "Which " * size, "options": ["x", "y"], "answer": "A"} for size in (1, 20_000)]
    write_jsonl(tmp_path / "quiz.jsonl", rows)
    scoring = {"benchmarks": [{"source": f"{tmp_path}/quiz.jsonl"}], "max_tokens": 1}
    with pytest.raises(RunError, match=r"""--set evaluate.leave_out='\["20000"\]'"""):
        run(evaluate=scoring)
    manifest = run(evaluate=scoring | {"leave_out": ["20000"]})
    assert (manifest.evaluation.left_out, run.trained) == ({"quiz": ["20000"]}, ["train"])
    assert "leave out 1 of its 2 items" in (tmp_path / "out" / manifest.report).read_text()


def test_a_benchmarks_documents_are_never_trained_on(run, tmp_path):
    write_pdfs(tmp_path / "in/pdfs", a=2, b=2)
    with ModelServer(script()) as server:
        models = {
            role: {"url": server.url, "name": name}
            for role, name in zip(("default", "verifier"), server.models, strict=True)
        }
        small = {"render.longest_side": 400}
        steps = {
            "pdf": {"source": "pdfs", "settings": small},
            "test": {"flow": "benchmark", "source": "pdfs/a.pdf", "settings": small},
        }
        listed = {"benchmarks": [{"source": "test"}]}
        manifest = run(models=models, curate=steps, evaluate=listed)
        # One review makes a new version of the benchmark, and leaves its pages as they were.
        item = read_table(tmp_path / "out/test", "items")[0]
        save_review(f"{tmp_path}/out/test", item["review_key"], Review("A", False, "typo"))
        reviewed = run(models=models, curate=steps, evaluate=listed)
    assert reviewed.parts[0].version != manifest.parts[0].version
    assert reviewed.parts[1:] == manifest.parts[1:] and run.trained == ["train"]
    assert [part.name for part in manifest.parts][:4] == ["test", "web", "pdf", "train"]
    result = read_result(tmp_path / "out/pdf")
    assert result.reasons["a.pdf"][0] == "exclude" and {row["document"] for row in result.kept} == {"b.pdf"}
    trained_on = versions.current(f"{tmp_path}/out/train").training.datasets
    assert [Path(one.source).name for one in trained_on] == ["web", "pdf"]
    assert "test has no reviewed item, so the model is not scored on it." in manifest.warnings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"curate.web.settings.language.min_scor": 1}, "step web: Unknown setting language.min_scor"),
        ({"curate.web.source": "absent"}, "step web: .*absent does not exist"),
        ({"curate.other": {"source": "posts"}}, "step other: Set its flow"),
        ({"curate.train": WEB}, "Choose another"),
        ({"curate.pdf": {"source": "posts"}}, "step pdf: "),
        ({"models.verifer.url": "embedded"}, "No flow has the role models.verifer"),
        ({"train.model": None}, "Name the model"),
        ({"train.method": "dpo"}, "No step makes data for dpo"),
        ({"train.mixture": [{"source": "web"}, {"source": "wbe"}]}, "wbe does not exist"),
        ({"evaluate.benchmarks": [{"source": "absent.jsonl"}]}, "absent.jsonl does not exist"),
        ({"evaluate.models.default.url": "http://127.0.0.1:1/v1"}, "only be embedded or vllm"),
    ],
)
def test_a_mistake_in_any_part_is_refused_before_the_first_runs(run, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        run(**given)
    assert not (tmp_path / "out").exists()
