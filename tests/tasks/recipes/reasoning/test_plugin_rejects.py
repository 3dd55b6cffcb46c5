"""What the reasoning flow does with traces that a plugin's signal took out of `kept`."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.recipes.reasoning.recipe import Reasoning
from tests.model_server import ModelServer
from tests.reasoning_runs import MODELS, continuation, letters, run_reasoning, script, write_photos
from tests.tasks.recipes.gui.test_report import report_after_a_plugin


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    source, output = write_photos(tmp_path_factory.mktemp("source"), 3), tmp_path_factory.mktemp("output")
    sometimes_wrong = script(expansion=lambda call: continuation(letters(call)[call.body["seed"] % 2 == 0]))
    with ModelServer(sometimes_wrong, MODELS) as server:
        manifest = run_reasoning(source, output, server, "rollouts.count=4", "measures.images=0").manifest
    return {name: pq.read_table(output / table.files[0]) for name, table in manifest.tables.items()}


def reject(tables, ids):
    goes = pc.is_in(tables["kept"]["id"], pa.array(ids, pa.string()))
    remaining = tables | {"kept": tables["kept"].filter(pc.invert(goes))}
    mended = Reasoning(ReasoningSettings()).drop_dependents(remaining, tables["kept"].filter(goes))
    assert all(mended[name].schema.equals(table.schema) for name, table in tables.items())
    return {name: table.to_pylist() for name, table in mended.items()}


def test_a_pair_goes_with_the_trace_on_either_of_its_sides(tables):
    kept, pairs = tables["kept"].to_pylist(), tables["preferences"].to_pylist()
    sides = set()
    for trace in kept:
        if sum(other["problem"] == trace["problem"] for other in kept) > 1:
            reply = trace["messages"][-1:]
            holding = {pair["id"]: side for pair in pairs for side in ("chosen", "rejected") if pair[side] == reply}
            mended = reject(tables, [trace["id"]])
            assert mended["preferences"] == [pair for pair in pairs if pair["id"] not in holding]
            assert all(mended[name] == tables[name].to_pylist() for name in ("problems", "signals", "rejected"))
            sides.update(holding.values())
    assert sides == {"chosen", "rejected"}


def test_a_problem_goes_with_its_last_trace_and_takes_its_pairs(tables):
    kept = [row for row in tables["kept"].to_pylist() if row["image_id"] != "p1"]
    gone = {row["problem"] for row in kept}
    problems, pairs = tables["problems"].to_pylist(), tables["preferences"].to_pylist()
    assert any(row["image_id"] != "p1" and row["id"] not in gone for row in problems)  # it never had a kept trace

    mended = reject(tables, [row["id"] for row in kept])
    for name in ("problems", "solved_problems"):
        assert mended[name] == [row for row in tables[name].to_pylist() if row["id"] not in gone]
    assert mended["preferences"] == [pair for pair in pairs if pair["problem"] not in gone] != pairs
    for name in ("signals", "rejected"):
        verdicts = {row["id"]: row["reason"] for row in mended[name] if row["stage"] == "signals"}
        assert verdicts == dict.fromkeys(gone, "no_trace_left")
    excerpts = {row["id"]: row["excerpt"] for row in mended["rejected"]}
    assert all(excerpts[row["id"]] == row["question"] for row in problems if row["id"] in gone)


def test_a_file_may_have_no_pairs(tables):
    remaining = {name: tables[name] for name in ("signals", "problems")}
    mended = Reasoning(ReasoningSettings()).drop_dependents(remaining, tables["kept"])
    assert set(mended["rejected"]["id"].to_pylist()) == set(tables["kept"]["problem"].to_pylist())


def test_the_report_shows_the_traces_on_both_sides_of_a_plugins_bound(tmp_path, monkeypatch):
    with ModelServer(script(), MODELS) as server:
        result = run_reasoning(write_photos(tmp_path / "in"), tmp_path / "out", server, "rollouts.count=2")
    html = report_after_a_plugin(tmp_path / "out", result.manifest, [result.kept[0]["id"]], monkeypatch)
    cards = html.partition('id="signal-casino"')[2].partition("</section>")[0]
    assert cards.count("rejected: casino") == 1 and cards.count("What about thing") == 4
