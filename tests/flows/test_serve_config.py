import json
import re
import subprocess
from pathlib import Path

import pytest
from prefect.utilities.schema_tools import is_valid_schema, validate

from jori.cli import exit_status
from jori.flows.catalog import FLOWS
from jori.flows.serving.config import plan_deployments, read_serve_config
from jori.flows.serving.form import form_schema
from jori.infra.errors import UserError
from jori.infra.settings import overridden
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.pipeline import PipelineSettings
from tests.processes import JORI, spawn

GOOD = {"flow": "interleaved", "source": "in", "output": "out", "cron": "0 3 * * mon"}


def write(folder, **changes):
    (folder / "serve.yaml").write_text(json.dumps({"deployments": {"weekly": GOOD | changes}}))
    return folder / "serve.yaml"


def plan(path):
    return plan_deployments(read_serve_config(path), path.parent)


def untouched(field):
    """What the form sends if nothing is changed."""
    if "properties" not in field:
        return field["default"]
    return {name: untouched(one) for name, one in field["properties"].items() if one.keys() & {"default", "properties"}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cron": "every monday"}, "cron line 'every monday'"),
        ({"cron": "0 0 31 2 *"}, "names no time"),
        ({"timezone": "Asia/Soul"}, "Did you mean Asia/Seoul?"),
        ({"flow": "interleave"}, "Unknown flow interleave"),
        ({"settings": {"dedup.treshold": 1}}, "Did you mean dedup.threshold?"),
        ({"settings": {"language": {"min_score": 2}}}, "language.min_score cannot be 2"),
        ({"flow": "pipeline", "settings": {"curate.pdf.settings.edu.min_scor": 1}}, "step pdf: Unknown setting"),
        (
            {"flow": "pipeline", "settings": {"curate.pdf.settings.models.default.api_key_env": "sk-hunter2"}},
            "step pdf",
        ),
        ({"settings": "absent.yaml"}, "absent.yaml"),
        ({"schedule": "daily"}, "weekly.schedule is wrong. The keys are: flow"),
        ({"output": None}, "needs an output"),
        ({"source": None}, "needs a source"),
        ({"source": "ftp://host"}, "neither a local path"),
        ({"source": "s3://key:hun/ter2@bucket/in"}, "holds a password"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=re.escape(message)) as refusal:
        plan(write(tmp_path, **changes))
    assert "weekly" in str(refusal.value) and "ter2" not in str(refusal.value)


def test_a_bad_cron_line_exits_2_before_anything_is_served(tmp_path):
    command = [*JORI, "serve", "--config", write(tmp_path, cron="61 * * * *"), "--port=0", "--report-port=0"]
    process, _ = spawn(command, stderr=subprocess.STDOUT, XDG_STATE_HOME=str(tmp_path))
    (message,) = process.communicate(timeout=120)[0].splitlines()
    assert process.returncode == 2 and "weekly: The cron line '61 * * * *'" in message


def test_the_command_line_refuses_a_key_in_an_address_without_repeating_it(tmp_path, capsys):
    assert exit_status(["run", "interleaved", "--source", "s3://key:hun/ter2@bucket", "--output", str(tmp_path)]) == 2
    assert "AWS_" in (message := capsys.readouterr().err) and "ter2" not in message


def test_settings_come_from_a_file_beside_the_config(tmp_path):
    (tmp_path / "own.yaml").write_text("preset: english\nquality.min_words: '30'")
    assert plan(write(tmp_path, settings="own.yaml"))[-1].given == {"preset": "english", "quality": {"min_words": 30}}


def test_every_flow_has_a_form_that_changes_nothing_if_left_alone():
    planned = plan(Path(__file__).parents[2] / "examples/serve.yaml")
    assert [one.deployment.flow for one in planned if one.name == "default"] == [*FLOWS, "captioning"]
    for one in planned:
        is_valid_schema(schema := form_schema(one.settings))
        sent = untouched(schema["properties"]["settings"])
        assert not validate({"output": "out", "settings": sent}, schema)
        assert overridden(type(one.settings), one.given, [sent]) == one.settings


def test_a_preset_chosen_in_the_form_takes_effect():
    sent = untouched(form_schema(InterleavedSettings())["properties"]["settings"]) | {"preset": "english"}
    assert overridden(InterleavedSettings, {}, [sent]) == InterleavedSettings(preset="english")


@pytest.mark.parametrize(
    "settings",
    [
        {"curate": {"web": {"source": "s3://key:secret@bucket"}}},
        {"train": {"mixture": [{"source": "s3://key:secret@bucket"}]}},
        {"models.default.api_key_env": "sk-secret"},
        {"models": {"default": {"url": ["http://host/v1?key=secret"]}}},
    ],
)
def test_the_form_refuses_a_secret_at_any_depth(settings):
    assert validate({"output": "out", "settings": settings}, form_schema(PipelineSettings()))
