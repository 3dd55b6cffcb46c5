import json
import subprocess
import sys

import pytest

from jori.infra.errors import UserError
from jori.schemas.train import TrainSettings
from jori.tasks.training.data.datasets import files_of
from jori.tasks.training.data.plan import plan_data
from tests.helpers import write_jsonl
from tests.tasks.training.data_inputs import chat, document, plan_of, write_output

ROWS = [chat("a", "Q", "A")]


def test_bad_input_is_refused(tmp_path):
    def refused(message, source=None, **settings):
        with pytest.raises(UserError, match=message):
            plan_of(source, **settings)

    good = write_output(tmp_path / "good", "reasoning", ROWS, problems=[chat("a", "Q")])
    refused("no data")
    refused("does not exist", tmp_path / "nothing")
    refused("Both --source", tmp_path / "other", mixture=[{"source": good}])
    refused("no table `problems`", mixture=[{"source": good, "table": "problems"}])
    refused("is a benchmark", write_output(tmp_path / "benchmark", "benchmark", ROWS))
    refused("is empty", write_output(tmp_path / "empty", "gui", []))
    refused("context=document", mixture=[{"source": good, "context": "document"}])
    refused("needs the `kept` table of a pdf", good, preset="long-context")
    (file := tmp_path / "a.jsonl").write_text('{"text": "a"}')
    refused("does not hold conversations", file)
    file.write_text(json.dumps(chat("a", "<image>", "A", images=["a.png"])))
    refused("image_root", file)


def test_a_mixture_wins_if_it_names_the_source_and_a_trial_is_warned_of(tmp_path):
    whole, trial = write_output(tmp_path / "a", "gui", ROWS), write_output(tmp_path / "b", "gui", ROWS, limit=5)
    plan = plan_of(whole + "/", mixture=[{"source": whole, "share": 3}, {"source": trial}])
    assert [one.share for one in plan.stages[0].ingredients] == [0.75, 0.25]
    assert plan.warnings == [f"{trial} is a trial, made with limit=5."]


def test_the_long_context_preset(tmp_path):
    pdf = write_output(tmp_path / "p", "pdf", [ROWS[0] | {"pages": [1], "standalone": True}])
    posts = write_output(tmp_path / "i", "interleaved", [document("d", "text")] * 5000)
    mixture = [{"source": pdf}, {"source": posts, "share": 6}]
    first, second = plan_of(mixture=mixture, preset="long-context", steps=9, stages=[{"steps": 4}]).stages
    assert [(one.steps, one.max_length) for one in (first, second)] == [(4, 9216), (9, 32_768)]
    assert {(one.context, one.fraction) for one in first.ingredients} == {("chunk", 1)}
    assert [(one.dataset.flow, one.context, round(one.share, 6), one.fraction) for one in second.ingredients] == [
        ("pdf", "document", 0.3, 1),
        ("pdf", "chunk", 0.1, 1),
        ("interleaved", "chunk", 0.6, 0.25),
    ]


def test_a_plan_does_not_grow_with_its_files_or_count_the_runs_own(tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(ROWS[0]))
    plan = plan_data(str(tmp_path), str(tmp_path / "run"), TrainSettings())
    (tmp_path / "run").mkdir()
    (tmp_path / "run/job.json").write_text("{}")
    assert plan == plan_data(str(tmp_path), str(tmp_path / "run"), TrainSettings())
    assert plan.datasets[0].rows == len(files_of(plan.datasets[0])) == 100
    assert "99.jsonl" not in plan.model_dump_json()


def test_planning_needs_no_heavy_library():
    heavy = {"torch", "transformers", "ray", "prefect", "numba"}
    code = f"import sys, jori.tasks.training.data.plan; sys.exit(bool({heavy} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_benchmarks_export_is_refused(tmp_path):
    source = write_jsonl(tmp_path / "data/test-00000-of-00001.jsonl", [chat("a", "Q", "A", review_key="0" * 32)])
    with pytest.raises(UserError, match="export of a benchmark"):
        plan_of(source.parents[1])
