"""`jori demo`: in this process with a tiny model and a scripted server, and as users run it."""

import re
import sys

import pytest

from jori.cli import exit_status
from jori.infra import versions
from jori.infra.runner import InProcess
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs, subflows
from tests.helpers import read_table
from tests.model_server import ModelServer
from tests.processes import set_flags, spawn
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

MODEL = "Qwen3-VL-8B"


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    """Runs the command without its engines, and returns what it printed."""
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jori.flows.launch.launch", lambda *run: subflows.run_here(monkeypatch, [], *run))
    small = f"train.model={model_folder('idefics3')}", "train.steps=1", "train.max_length=1024", "evaluate.max_tokens=1"

    def demo(*flags):
        status, printed = exit_status(["demo", *set_flags(*small, "evaluate.limit=3"), *flags]), capsys.readouterr()
        assert status == 0 and "warning" not in printed.err, printed.err
        return printed.out

    yield demo
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def test_it_rejects_the_faulty_rows_compares_scores_and_ends_with_the_viewer(demo, tmp_path, monkeypatch):
    printed = demo()
    assert re.findall(r"Kept (\d+ of \d+)", printed) == ["24 of 30", "8 of 17"]
    assert {row["id"]: row["reason"] for row in read_table(tmp_path / "jori-demo/clean", "rejected")} == {
        "blank": "blank_image",
        "copy-of-test-image": "benchmark_overlap",
        "duplicate": "duplicate",
        "loop": "loop",
        "refusal": "refusal",
        "truncated-image": "broken_image",
    }
    assert "before training" in printed and "did not run: pdf, benchmark, gui, multi-image, reasoning." in printed
    assert printed.endswith("jori view jori-demo\n")

    monkeypatch.setattr("jori.view.server._wait", print)
    assert re.search(r"jori-demo at http://127\.0\.0\.1:\d+/\?token=\S+\n$", demo("--view"))


def test_a_setting_of_a_step_that_needs_a_server_is_refused_without_one(tmp_path, capsys):
    assert exit_status(["demo", "--output", f"{tmp_path}/out", "--set", "curate.pdf.settings.limit=1"]) == 2
    assert "--set models.default.url=" in capsys.readouterr().err and not (tmp_path / "out").exists()


def _reasoning(call):
    """The script tells its roles apart by their models' names, and here they have one."""
    if "count to ten" in call.text.lower():
        return "en, eight"
    if call.body.get("continue_final_message"):
        call.body["model"] = "sage"
    else:
        call.body["model"] = "student" if call.urls else "pen"
    return reasoning_runs.script()(call)


@pytest.mark.slow
def test_a_named_server_runs_the_other_recipes(demo, tmp_path, monkeypatch):
    labels = {"Save the note": (0.2, 0.8), "Wi-Fi": (0.5, 0.2), "battery": (0.5, 0.5), "away": (0.5, 0.8)}
    scripts = dict.fromkeys(("pdf", "benchmark"), pdf_runs.script()) | {
        "gui": lambda call: gui_runs.said(call, next((labels[key] for key in labels if key in call.text), (0.8, 0.8))),
        "multi-image": multi_image_runs.script(),
        "reasoning": _reasoning,
    }
    prepare = subflows.prepare

    def prepare_with_script(flow, *arguments):
        server.script = scripts.get(flow)
        runner = reasoning_runs.WithScriptedLocalModels if flow == "reasoning" else InProcess
        monkeypatch.setattr(subflows, "InProcess", runner)
        return prepare(flow, *arguments)

    monkeypatch.setattr(subflows, "prepare", prepare_with_script)
    with ModelServer(None, [MODEL]) as server:
        printed = demo(*set_flags(f"models.default.url={server.url}", f"models.default.name={MODEL}"))
    assert "did not run" not in printed and "jori review" in printed
    for step in scripts:
        assert read_table(tmp_path / "jori-demo" / step, "items" if step == "benchmark" else "kept"), step


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_real_model_learns_to_read_unseen_labels(small_vlm, tmp_path, seed):
    process, _ = spawn([sys.executable, "-m", "jori", "demo", "--set", f"train.seed={seed}"], cwd=tmp_path)
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and not re.search("warning|error", stdout + stderr, re.IGNORECASE), stderr
    manifest = versions.current(f"{tmp_path}/jori-demo")
    after = next(score for score in manifest.evaluation.scores if score.metric == "exact_match")
    assert after.items == 30 and after.low > manifest.score_before_training(after).high
