"""What the released commit stored opens, exports and reruns today. Its code comes from the Git history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest
import torch

from jori.cli import exit_status
from jori.flows.catalog import load
from jori.flows.unnamed_settings import settings_for_run
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.settings import given_settings, overridden
from jori.tasks.training.held_out_loss import HeldOutLoss
from jori.view.server import viewing
from tests import reasoning_runs
from tests.helpers import read_table
from tests.make_released_outputs import MODELS, run_subflows
from tests.model_server import ModelServer
from tests.pdf_runs import ONE_PER_CHUNK, run_flow, script
from tests.reasoning_runs import WithScriptedLocalModels
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import losses, train_here
from tests.viewing import crawl

pytestmark = pytest.mark.integration

RELEASE = "09759b1"
FLOWS = ["interleaved", "pdf", "benchmark", "gui", "multi-image", "reasoning"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the outputs, and each flow's source and settings."""
    code, folder = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"The Git history does not reach back to {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    shutil.copytree(next(code.rglob("item_cause.en.txt")).parent, folder / "pdf-prompts")
    maker = shutil.copy(Path(__file__).with_name("make_released_outputs.py"), code)
    environment = os.environ | {"PYTHONPATH": str(code), "GLOO_SOCKET_IFNAME": "lo"}
    environment["NUMBA_OPT"] = "0"  # its kernels are compiled afresh, for a few rows
    subprocess.run([sys.executable, maker, folder], cwd=code, env=environment, check=True)
    return folder, json.loads((folder / "runs.json").read_text())


def without_nulls(value):
    """A column that a later release added is null in the rows that the released one could make."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("name", [*FLOWS, "trained", "ablation"])
def test_an_output_can_be_viewed(released, name):
    with (
        viewing(str(released[0] / name)) as address,
        httpx.Client(base_url=address.partition("?")[0], timeout=120) as client,
    ):
        client.get(address)
        answers = crawl(client, per_kind=1)
    refused = [address.split("/")[1] for address, answer in answers.items() if answer.status_code != 200]
    assert refused == (["reports"] if name == "interleaved" else [])  # which has unmasked ids
    assert (name in FLOWS) == any(address.startswith("/record?") for address in answers)
    assert not any(b"Only the start of this" in answer.content for answer in answers.values())


@pytest.mark.parametrize("flow", FLOWS)
def test_an_output_opens_exports_and_reruns_to_the_same_rows_without_a_call(released, tmp_path, capsys, flow):
    folder, runs = released
    output = shutil.copytree(folder / flow, tmp_path / "out")
    before = versions.current(str(output))
    tables = {name: read_table(output, name) for name in before.tables}
    table = "items" if flow == "benchmark" else "kept"
    assert exit_status(["show", str(output)]) == exit_status(["show", str(output), tables["signals"][0]["id"]]) == 0
    assert (
        exit_status(["export", str(output), "--format", "jsonl", "--table", table, "--to", str(tmp_path / "to")]) == 0
    )
    assert f"Exported {len(tables[table])} rows" in capsys.readouterr().out and tables[table]

    if flow in ("pdf", "benchmark", "reasoning"):  # whose prompts have changed
        return
    source, settings = runs[flow]
    with ModelServer(lambda call: "en, eight", models=MODELS) as server:
        settings = [setting.replace("URL", server.url) for setting in settings]
        after = run_flow(flow, source, output, *settings, runner=WithScriptedLocalModels()).manifest
    assert after.work.model_calls == 0 and after.stages == before.stages
    for name, rows in tables.items():
        assert without_nulls(read_table(output, name)) == without_nulls(rows), name
    assert exit_status(["tune", str(output)]) == 0


@pytest.mark.parametrize(
    ("flow", "table", "column"), [("pdf", "kept", "question"), ("benchmark", "items", "review_key")]
)
def test_with_the_released_prompts_documents_are_only_verified_again(released, tmp_path, flow, table, column):
    folder, runs = released
    (source, settings), output = runs[flow], shutil.copytree(folder / flow, tmp_path / "out")
    before = [row[column] for row in read_table(output, table)]
    with ModelServer(script(), models=MODELS) as server:
        settings = [setting.replace("URL", server.url) for setting in settings]
        run_flow(flow, source, output, *settings, f"prompts={folder}/pdf-prompts", *ONE_PER_CHUNK * (flow == "pdf"))
    assert {call.schema for call in server.calls} == {"Solution", "Verification"}
    assert [row[column] for row in read_table(output, table)] == before


def test_a_rerun_of_reasoning_makes_a_new_version_and_leaves_the_released_one(released, tmp_path):
    folder, runs = released
    (source, settings), output = runs["reasoning"], shutil.copytree(folder / "reasoning", tmp_path / "out")
    before = versions.current(str(output))
    with ModelServer(reasoning_runs.script(), models=MODELS) as server:
        settings = [setting.replace("URL", server.url) for setting in settings]
        result = run_flow("reasoning", source, output, *settings, runner=WithScriptedLocalModels())
    assert result.kept and result.manifest.version != before.version
    assert sum(pq.read_metadata(output / file).num_rows for file in before.tables["kept"].files) == 24


@pytest.mark.parametrize("flow", [*FLOWS, "train"])
def test_a_rerun_is_checked_against_the_settings_that_the_output_was_made_with(released, flow):
    folder, runs = released
    (source, settings), output = runs[flow], str(folder / ("trained" if flow == "train" else flow))
    schema, before = load(flow, "settings"), versions.current(output)
    kept = settings_for_run(flow, source, output, {"unnamed_settings": "keep"})
    assert overridden(schema, before.settings, [{"unnamed_settings": "keep"}]) == kept
    if flow != "train":
        given = given_settings(schema, None, [setting.replace("URL", "http://127.0.0.1:1") for setting in settings])
        assert settings_for_run(flow, source, output, given) == overridden(schema, given, [])
    if flow in ("pdf", "train"):
        with pytest.raises(UserError, match="does not name"):
            settings_for_run(flow, source, output, {})


@pytest.mark.parametrize("flow", ["interleaved", "pdf"])
def test_a_run_drops_the_rows_that_a_released_output_kept(released, tmp_path, flow):
    folder, runs = released
    (source, settings), earlier = runs[flow], shutil.copytree(folder / flow, tmp_path / "earlier")
    (tmp_path / "out").mkdir()
    shutil.move(earlier / "cache", tmp_path / "out")  # for its stored replies
    with ModelServer(lambda call: "en, eight", models=MODELS) as server:
        settings = [setting.replace("URL", server.url) for setting in settings]
        settings += [f"prompts={folder}/pdf-prompts"] * (flow == "pdf")
        result = run_flow(flow, source, tmp_path / "out", *settings, f"dedup.against={earlier}")
    kept_before = read_table(earlier, "documents" if flow == "pdf" else "kept")
    named = {row["duplicate_of"] for row in result.rejected} - {None}
    assert not result.kept and named == {f"{earlier}#{row['id']}" for row in kept_before}


def test_a_stopped_training_goes_on_to_the_losses_of_an_unbroken_one(released, capsys):
    folder, runs = released
    source, settings = runs["train"]
    assert train_here(source, folder / "stopped", folder / "model", *settings) == 0
    assert "from the checkpoint of step 2" in capsys.readouterr().err
    # The release adds up the gradient's norm in another order, and may use other kernels for its products.
    assert losses(folder / "stopped") == [pytest.approx(step, rel=1e-4) for step in losses(folder / "trained")]
    resumed, unbroken = (without_nulls(read_table(folder / name, "held_out")) for name in ("stopped", "trained"))
    assert resumed == [pytest.approx(row, rel=1e-4) for row in unbroken]


def test_a_checkpoint_without_keys_is_scored_on_the_rows_that_it_held_out(released, tmp_path):
    folder, _ = released
    model = shutil.copytree(next(folder.glob("trained/versions/*/model")), tmp_path / "model")
    rows = HeldOutLoss(str(model), None).measure(str(folder / "gui"), None, None, 999)
    torch.distributed.destroy_process_group()
    during = read_table(folder / "trained", "held_out")[-1]["held_out_loss"]
    assert sum(row["loss"] for row in rows) / sum(row["tokens"] for row in rows) == pytest.approx(during, rel=1e-4)

    notes = json.loads((model / "jori.json").read_text())
    (model / "jori.json").write_text(json.dumps(notes | {"base_model": f"/gone/versions/{'0' * 16}/model"}))
    with pytest.raises(UserError, match="which has gone"):
        HeldOutLoss(str(model), None).measure(str(folder / "gui"), None, None, 999)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_finished_training_is_reused_after_its_data_was_curated_again(released, capsys, has_checkpoints):
    folder, runs = released
    (screens, curation), (source, settings) = runs["gui"], runs["train"]
    before = versions.current(str(folder / "trained"))
    with ModelServer(lambda call: "en, eight", models=MODELS) as server:
        curated = run_flow("gui", screens, source, *(setting.replace("URL", server.url) for setting in curation))
    assert curated.manifest.version != before.training.datasets[0].version
    if not has_checkpoints:  # as after `jori gc`
        for name in ("checkpoints", "cache"):
            shutil.rmtree(folder / "trained" / name, ignore_errors=True)
    assert train_here(source, folder / "trained", folder / "model", *settings) == 0
    assert "is trained already" in capsys.readouterr().err
    assert versions.current(str(folder / "trained")).version == before.version


def test_a_pipeline_and_an_ablation_train_nothing_again(released):
    folder, _ = released
    web, pipeline, ablation = (
        versions.current(str(folder / name)) for name in ("pipeline/web", "pipeline", "ablation")
    )
    assert run_subflows(folder) == []
    assert versions.current(str(folder / "pipeline/web")).version != web.version
    for before, after in (
        (pipeline.evaluation, versions.current(str(folder / "pipeline")).evaluation),
        (ablation.ablation, versions.current(str(folder / "ablation")).ablation),
    ):
        assert [(row.items, pytest.approx(row.value, rel=1e-5)) for row in before.scores] == [
            (row.items, row.value) for row in after.scores
        ]
    # A new variant holds out other rows than the released ones did, so it cannot be compared with them.
    assert len(run_subflows(folder, sample={"average": "sample"})) == 3
    torch.distributed.destroy_process_group()


def test_other_weights_in_the_base_models_folder_are_trained_again(released, capsys):
    folder, runs = released
    source, settings = runs["train"]
    shutil.rmtree(folder / "trained/checkpoints", ignore_errors=True)
    os.utime(next(folder.glob("model/*.safetensors")), (1, 1))  # as if an older file had been moved there
    assert train_here(source, folder / "trained", folder / "model", *settings) == 0
    assert "Step 4 of 4" in capsys.readouterr().err
