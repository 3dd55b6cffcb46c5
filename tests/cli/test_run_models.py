"""The gui and reasoning flows as users start them, with real engines."""

import json
import os
import signal

import pytest

from jori.cli import exit_status
from jori.infra.runner import InProcess
from tests.gui_runs import sample, write_samples
from tests.helpers import read_result, read_table
from tests.model_server import ModelServer
from tests.processes import finish, set_flags, start, wait_until
from tests.reasoning_runs import MODELS, purpose, run_reasoning, script, servers, write_photos


@pytest.mark.slow
def test_gui_runs_on_the_embedded_model_and_exports(small_vlm, tmp_path):
    rows = [sample("point"), sample("what", task="referring")]
    models = set_flags("models.default.url=embedded", "models.second.url=embedded", "models.attempts=1")
    manifest = finish(start(write_samples(tmp_path / "in", rows), tmp_path / "out", *models, flow="gui")[0])
    checked, _ = read_result(tmp_path / "out").signals
    assert checked["first_point"] is not None and manifest["usage"][0]["output_tokens"] > 0
    export = ["export", str(tmp_path / "out"), "--format", "ms-swift", "--to", str(tmp_path / "export")]
    assert exit_status([*export, "--coordinates", "qwen3-vl"]) == 0
    (shard,) = (tmp_path / "export").rglob("*.jsonl")
    assert "[500, 500]" in json.loads(shard.read_text().splitlines()[-1])["messages"][0]["content"]


@pytest.mark.slow
def test_a_killed_reasoning_run_repeats_no_answered_call(tmp_path):
    source, output = write_photos(tmp_path / "in", 4), tmp_path / "out"
    own = "dedup.max_similarity=null", "measures.images=0", "models.concurrency=4"
    with ModelServer(script(), MODELS, seconds=0.05) as server:
        flags = set_flags(*servers(server), *own, "workers=1")
        process, _ = start(source, output, *flags, flow="reasoning")
        wait_until(lambda: len(server.calls) >= 120)
        os.kill(process.pid, signal.SIGKILL)
        process.communicate()
        server.seconds = 0
        finish(start(source, output, *flags, flow="reasoning")[0])
        asked = [call.digest for call in server.calls if purpose(call) != "counting"]
        assert len(asked) - len(set(asked)) <= 4
        assert read_result(output)[1:] == run_reasoning(source, tmp_path / "plain", server, *own)[1:]


@pytest.mark.slow
def test_three_real_photos_go_through_on_real_small_models(
    shared, small_vlm, small_lm, small_detector, small_embedder, tmp_path
):
    models = "models.default.url=embedded", f"models.writer.name={small_lm}", f"models.thinker.name={small_lm}"
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/caption.en.txt").write_text("Describe this image in one sentence.")
    few = "limit=3", "objects.per_image=1", "rollouts.count=2", "models.attempts=1", "measures.images=0"
    short = [f"{section}.max_tokens=100" for section in ("caption", "questions", "rollouts", "traces")]
    flags = set_flags(*models, *few, *short, "images.longest_side=512", f"prompts={tmp_path}/prompts")
    manifest = finish(start(shared / "data/coco/val2017", tmp_path, *flags, flow="reasoning")[0])
    images = [row for row in read_table(tmp_path, "signals") if row["unit"] == "images"]
    assert len(images) == 3 and any(row["objects"] and row["caption"] for row in images)
    assert {one["purpose"] for one in manifest["usage"] if one["output_tokens"]} >= {"caption", "questions"}


@pytest.mark.slow
def test_a_real_solver_answers_and_a_real_thinker_continues(small_vlm, small_lm, tmp_path):
    source = write_photos(tmp_path / "in")
    few = "objects.per_image=1", "questions.per_object=1", "measures.images=0", "traces.max_tokens=40"
    few += ("dedup.max_similarity=null",)
    with ModelServer(script(), MODELS) as server:

        def run(role, name, *more):
            real = f"models.{role}.url=embedded", f"models.{role}.name={name}"
            return run_reasoning(source, tmp_path / role, server, *few, *real, *more, runner=InProcess()).manifest

        solved = run("solver", small_vlm, "rollouts.count=2", "rollouts.max_tokens=40")
        continued = run("thinker", small_lm, "traces.per_problem=1")
    assert [one.calls for one in solved.usage if one.role == "solver" and one.output_tokens] == [2]
    assert [one.calls for one in continued.usage if one.role == "thinker" and one.output_tokens] == [1]
