import asyncio
import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from prefect.utilities.schema_tools import is_valid_schema, validate
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from jori.cli import exit_status
from jori.flows.catalog import FLOWS, load
from jori.flows.serving.config import plan_deployments, read_serve_config
from jori.flows.serving.form import blank_fields, form_schema
from jori.flows.serving.parameters import in_form_words, location, named_settings
from jori.infra.errors import UserError
from jori.infra.models.roles import choose_roles
from jori.infra.prefect_server import retrying_when_busy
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
        is_valid_schema(schema := form_schema(one.deployment.flow, one.settings))
        sent = untouched(schema["properties"]["settings"])
        run = blank_fields(one.deployment.flow, one.settings) | {"source": "in", "output": "out", "settings": sent}
        assert not validate(run, schema)
        assert named_settings(one.deployment.flow, one.given, {}, run) == one.given


def test_a_preset_chosen_in_the_form_takes_effect():
    sent = untouched(form_schema("interleaved", InterleavedSettings())["properties"]["settings"]) | {
        "preset": "english"
    }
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
    run = blank_fields("pipeline", PipelineSettings()) | {"output": "out"}
    schema = form_schema("pipeline", PipelineSettings())
    assert validate(run | {"settings": settings}, schema) and not validate(run, schema)


@pytest.mark.parametrize("typed", [{"source": "\ns3://key:secret@bucket"}, {"models.default.url": "http://h/?key=1"}])
def test_the_first_fields_refuse_a_secret_too(typed):
    settings = load("pdf", "settings")()
    run = blank_fields("pdf", settings) | {"source": "in", "output": "out"}
    assert validate(run | typed, form_schema("pdf", settings)) and not validate(run, form_schema("pdf", settings))


WRITER, VERIFIER = (f"models.{role}.url models.{role}.name" for role in ("default", "verifier"))


@pytest.mark.parametrize(
    ("flow", "given", "required"),
    [
        ("clean", {}, "source output"),
        ("pdf", {}, f"source output {WRITER} {VERIFIER}"),
        ("pdf", {"models.default.url": "embedded"}, f"source output {VERIFIER}"),
        ("gui", {}, "source output models.first.url models.first.name models.second.url models.second.name"),
        ("gui", {"cross_check.enabled": False}, "source output"),
        ("train", {}, "source output model"),
        ("train", {"model": "base", "mixture": [{"source": "in"}]}, "output"),
        ("pipeline", {}, "output curate train.model"),
    ],
)
def test_what_must_be_filled_in_comes_first_and_is_marked(flow, given, required):
    schema = form_schema(flow, overridden(load(flow, "settings"), {}, [given]))
    fields = sorted(schema["properties"], key=lambda name: schema["properties"][name]["position"])
    assert [name for name in fields if name in schema["required"]] == required.split()
    assert [name for name in fields if name not in (*schema["required"], "source")] == fields[-1:] == ["settings"]


def test_a_run_overrides_the_first_fields_of_its_deployment_in_either_place():
    deployed = {"model": "edited\n", "settings": {"steps": 7}}
    assert named_settings("train", {"seed": 1}, deployed, deployed) == {"seed": 1, "steps": 7, "model": "edited"}
    for run in ({"model": "other"}, {"settings": {"model": "other"}}):
        assert named_settings("train", {}, deployed, deployed | run) == {"steps": 7, "model": "other"}


def test_the_nulls_that_a_schedules_form_sends_unasked_change_nothing():
    deployed, run = {"settings": {"images.root": "pictures"}}, {"images": {"root": None}, "dedup": {"threshold": None}}
    named = named_settings("interleaved", {}, deployed, {"settings": run}, scheduled=True)
    assert named == {"images": {"root": "pictures"}, "dedup": {"threshold": None}}


def test_a_location_is_trimmed_and_is_one_line():
    assert [location({"output": text}, "output") for text in ("out\n", " a b\r\n", "\n")] == ["out", "a b", None]
    for wrong in ("a\nb", 5):
        with pytest.raises(UserError, match="one line"):
            location({"output": wrong}, "output")


def test_a_refusal_names_fields_and_no_flags():
    with pytest.raises(UserError) as refusal:
        choose_roles(load("pdf", "settings")().models, ["writer"])
    message = in_form_words(f"{refusal.value} The pdf flow needs --source. Add --set limit=1.")
    assert "--" not in message and "models.default.url=vllm and models.default.name=MODEL" in message
    assert message.endswith("needs the source. Set limit=1.")


def test_a_request_that_finds_the_database_busy_is_repeated_with_its_body(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0)
    bodies = []

    async def busy_at_first(request):
        bodies.append(await request.json())
        if len(bodies) <= bodies[0]["busy"]:
            raise OSError("database is locked")
        return JSONResponse(bodies[-1])

    answer_503 = {Exception: lambda *_: Response(status_code=503)}
    app = Starlette(routes=[Route("/", busy_at_first, methods=["POST"])], exception_handlers=answer_503)

    async def post(busy):
        bodies.clear()
        transport = httpx.ASGITransport(retrying_when_busy(app), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post("http://127.0.0.1/", json={"busy": busy})

    assert asyncio.run(post(3)).json() == {"busy": 3} and len(bodies) == 4
    assert asyncio.run(post(1000)).status_code == 503
