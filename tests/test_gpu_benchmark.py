"""`python -m benchmarks.gpu` keeps what it has measured, and invents nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import compare, judge_goals
from benchmarks.gpu.results import Part, Results, Round, run_rounds

PARTS = """
import time
def crashes(tiny):
    yield "first", {"status": "measured", "seconds": 2}
    raise RuntimeError("CUDA error: an illegal memory access")
def hangs(tiny):
    time.sleep(600)
    yield
def works(tiny):
    yield "last", {"status": "passed"}
"""


def written(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_part_that_crashes_or_hangs_costs_only_its_own_remaining_results(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[1]}")
    rounds = [
        Round([Part("a", "parts:crashes", ("first", "second"))], 1),
        Round([Part("b", "parts:hangs", ("never",))], 0.001),
        Round([Part("c", "parts:works", ("last",))], 1),
    ]
    run_rounds(rounds, results := Results(tmp_path), 300, tiny=True)
    found = written(tmp_path)
    assert [fields["status"] for fields in found.values()] == ["measured", "not measured", "not measured", "passed"]
    assert "illegal memory access" in found["second"]["why"] and "out of time" in found["never"]["why"]
    assert results.has_failed and "Traceback" in (tmp_path / "a.log").read_text()


def test_goals_are_judged_only_by_figures_that_were_measured(tmp_path):
    results, step = Results(tmp_path), {"status": "measured", "loss": 12.0, "grad_norm": 3.0}
    results.add("jori, 32K", **step, seconds=5, model_tflops=410)
    results.add("jori, 32K packed", **step, seconds=3, model_tflops=390)
    results.add("jori, 64K", status="out of memory")
    results.add("peer, 32K", **step, seconds=7, liger="0.8.5")
    results.add("peer, 32K packed", **step | {"grad_norm": 4.0}, seconds=9, liger=False)
    compare(results)
    judge_goals(results, tiny=False)
    statuses = [fields["status"] for fields in written(tmp_path).values()][5:]
    assert statuses == ["passed", "failed", "met", "missed", "missed", "not measured"]
    judge_goals(results, tiny=True)
    assert {fields["status"] for name, fields in written(tmp_path).items() if "goal" in name} == {"not measured"}


@pytest.mark.slow
def test_the_whole_command_passes_with_tiny(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--output", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    assert [fields["status"] for fields in written(tmp_path).values()].count("passed") == 8
