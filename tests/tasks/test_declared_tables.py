"""An OUTPUT of a flow that jori does not know is exported, trained on and scored by what its tables declare."""

import json

import pytest
import torch

from jori.flows.catalog import load
from jori.infra.errors import UserError
from jori.schemas.base import FlowSettings
from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.manifest import TableTraits
from jori.schemas.pipeline import PipelineSettings
from jori.schemas.tables import DOCUMENTS, extended
from jori.tasks.pipeline.learning import check_training_data
from jori.tasks.pipeline.steps import plan_steps
from jori.tasks.training.data.lanes import held_out_packs
from tests.helpers import read_table
from tests.tasks.evaluation.test_flow import evaluate
from tests.tasks.export.test_export import export
from tests.tasks.training.data_inputs import chat, encoder_of, model_folder, picture, plan_of, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import train_here

SCHEMA = extended(FULL_CONVERSATIONS, url=DOCUMENTS.field("url").type, metadata=DOCUMENTS.field("metadata").type)


def captions(folder, **traits):
    """Every other image is given relative to OUTPUT. Three rows share each site."""
    rows = []
    for number in range(30):
        image = picture(folder / ("out/pictures" if number % 2 else "in") / f"{number}.png", 40 + number)
        columns = {"url": f"https://example.org/{number // 3}", "metadata": json.dumps({"label": False})}
        images = [image.removeprefix(f"{folder}/out/")]
        rows.append(chat(f"r{number}", "<image>Describe.", f"Photo {number}.", images=images, **columns))
    traits = TableTraits(**{"kind": "conversations"} | traits)
    return write_output(folder / "out", "captions", rows, 2, traits=traits, schema=SCHEMA, signals=[{"id": "r0"}] * 2)


@pytest.mark.parametrize("format", ["jsonl", "webdataset", "huggingface", "llama-factory", "ms-swift", "trl", "verl"])
def test_it_is_exported_in_every_format(tmp_path, format):
    exported = export(captions(tmp_path), format, tmp_path / "to")
    assert (exported.rows, exported.images, exported.warnings) == (30, 30, [])
    assert "Personal data is not masked" in (tmp_path / "to/README.md").read_text()


def test_it_is_trained_on_and_scored_on_the_rows_held_out(tmp_path):
    output = captions(tmp_path)
    assert train_here(output, tmp_path / "model", model_folder("idefics3"), "steps=2", "held_out.packs=99") == 0
    (score,) = evaluate(output, tmp_path / "scores", f"models.default.name={tmp_path}/model").evaluation.scores
    torch.distributed.destroy_process_group()
    assert 0 < score.items < 15
    assert score.value == pytest.approx(read_table(tmp_path / "model", "held_out")[-1]["held_out_loss"], rel=1e-2)


def test_rows_are_held_out_by_the_declared_column(tmp_path):
    plan = plan_of(captions(tmp_path, group_by="url"), held_out={"share": 0.4, "packs": 99})
    held_out = {int(sample.id[1:]) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}
    assert held_out and held_out == {number // 3 * 3 + offset for number in held_out for offset in range(3)}


def test_a_test_set_and_plain_records_are_never_trained_on(tmp_path):
    output = captions(tmp_path / "a", test_only=True, pii_masked=True)
    with pytest.raises(UserError, match="is a benchmark"):
        plan_of(output)
    with pytest.raises(UserError, match="format for training"):
        export(output, "trl", tmp_path / "to")
    export(output, "jsonl", tmp_path / "to")
    card = (tmp_path / "to/README.md").read_text()
    assert "This is a test set" in card and "Personal data is masked" in card and "reviewers" not in card
    with pytest.raises(UserError, match="holds no answers or documents"):
        plan_of(captions(tmp_path / "b", kind="records"))


def test_a_pipeline_plans_any_flow_whose_settings_it_is_given(tmp_path):
    declared = {"captions": {"kept": TableTraits(kind="conversations")}, "quiz": {"kept": TableTraits(test_only=True)}}

    def check(method):
        settings = PipelineSettings.model_validate(
            {"curate": {key: {} for key in declared}, "train": {"method": method}}
        )
        schemas = lambda flow, *_: FlowSettings if flow in declared else load(flow, "settings")  # noqa: E731
        steps = plan_steps(str(tmp_path), f"{tmp_path}/out", settings, schemas, declared.get)
        check_training_data(f"{tmp_path}/out", settings, steps)
        return [step.flow for step in steps]

    assert check("sft") == ["quiz", "captions"]
    with pytest.raises(UserError, match="No step makes data for dpo"):
        check("dpo")
