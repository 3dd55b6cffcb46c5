"""A rerun never silently drops a setting of the current version."""

import json
import random
import shlex

import pytest

from jori.cli import exit_status
from jori.flows.catalog import FLOWS, load, settings_class
from jori.flows.serving.form import form_schema
from jori.flows.serving.parameters import named_in_run
from jori.flows.unnamed_settings import settings_for_run
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.overrides import recorded_overrides, settings_fields
from jori.infra.settings import as_assignments, given_settings, overridden, undotted
from jori.schemas.manifest import Manifest, Part, Table, Work
from jori.tasks.pipeline.steps import plan_steps, sparing_benchmarks
from tests.flows.test_serve_config import untouched
from tests.helpers import read_result
from tests.model_server import ModelServer
from tests.pdf_runs import script, servers, write_pdfs
from tests.processes import set_flags
from tests.subflows import run_here

SERVER = {"models.default.url": "http://127.0.0.1:1/v1", "models.default.name": "small"}


def made_with(output, flow, given, parts=(), **fields):
    """Leaves the manifest of a run with these settings, and nothing else."""
    settings = overridden(load(flow, "settings"), {}, [given])
    about = {"flow": flow, "version": "0" * 16, "created": "", "source": "/in", "report": "", "work": Work()}
    manifest = Manifest(
        **about,
        stages=[],
        tables={"kept": Table(rows=0, files=[])},
        parts=list(parts),
        **settings_fields(settings) | fields,
    )
    versions.commit(str(output), manifest, versions.read_head(str(output)))
    return settings


def rerun(output, flow, given, source=None, **options):
    return settings_for_run(flow, source, str(output), undotted(load(flow, "settings"), given), **options)


@pytest.fixture
def jori(monkeypatch, tmp_path, capsys):
    """The command line, without engines."""
    monkeypatch.setattr("jori.flows.launch.launch", lambda *arguments: run_here(monkeypatch, [], *arguments))
    monkeypatch.chdir(tmp_path)
    return lambda *words: (exit_status(list(words)), *capsys.readouterr())


def test_a_benchmark_stays_excluded_through_the_tuning_loop(jori, tmp_path, monkeypatch):
    write_pdfs(tmp_path / "it's in", a=1, b=1)
    with ModelServer(script()) as server:
        usual = set_flags(*servers(server), "render.longest_side=400")
        run = ["run", "pdf", "--source", "it's in", "--output", "out", *usual]
        assert jori("run", "benchmark", "--source", "it's in/a.pdf", "--output", "my bench", *usual)[0] == 0
        assert jori(*run, *set_flags("exclude.benchmarks=[my bench]", "dedup.threshold=0.9"))[0] == 0

        def trained_on():
            return {row["document"] for row in read_result(tmp_path / "out").kept}

        status, _, message = jori(*run, "--set", "questions.min_confidence=0.8")
        assert status == 2 and 'exclude.benchmarks=["my bench"]' in message and "dedup.threshold=0.9" in message
        assert jori(*run, "--set", "limit=1")[0] == 2

        printed = jori("tune", "out", *set_flags("questions.min_confidence=0.8", "dedup.threshold=0.8"))[1]
        assert jori(*shlex.split(printed.splitlines()[-1])[1:])[0] == 0 and trained_on() == {"b.pdf"}
        now = versions.current(f"{tmp_path}/out")
        assert (now.settings["questions"]["min_confidence"], now.settings["dedup"]["threshold"]) == (0.8, 0.8)

        assert jori(*run[:6], "--keep")[0] == 0 and versions.current(f"{tmp_path}/out").version == now.version
        monkeypatch.chdir(tmp_path / "it's in")
        assert jori("run", "pdf", "--source", ".", "--output", "../out", "--keep")[0] == 0 and trained_on() == {"b.pdf"}
        monkeypatch.chdir(tmp_path)
        assert jori(*run, "--keep", "--reset")[0] == 2
        assert jori(*run, "--reset")[0] == 0 and trained_on() == {"a.pdf", "b.pdf"}
        assert jori(*run)[0] == 0

        # A setting that leaves the version as it is must not stop every later run.
        assert jori(*run, "--set", "models.reader.name=small")[0] == 0 and jori(*run)[0] == 2
        assert jori(*run, "--reset")[0] == 0 and jori(*run)[0] == 0


@pytest.mark.parametrize(
    ("flow", "name", "value"),
    [
        ("interleaved", "preset", "english"),
        ("interleaved", "dedup.threshold", None),
        ("pdf", "models.reader.extra.chat_template_kwargs.enable_thinking", False),
        ("benchmark", "items.per_type", 2),
        ("gui", "models.second.predictions", "points.jsonl"),
        ("reasoning", "detector.labels", ["cat"]),
        ("multi-image", "models.verifier.url", "embedded"),
        ("train", "held_out.share", 0.5),
        ("evaluate", "models.extractor.name", "large"),
        ("ablation", "variants.a.steps", 3),
        ("ablation", "train.lora.rank", 4),
    ],
)
def test_a_forgotten_setting_stops_the_run_until_the_user_chooses(tmp_path, flow, name, value):
    before = made_with(tmp_path, flow, {name: value})
    with pytest.raises(UserError) as refusal:
        rerun(tmp_path, flow, {})
    shown = value if isinstance(value, str) else json.dumps(value)
    assert str(refusal.value).splitlines()[1:-1] == [f"  {name}={shown}"]
    assert rerun(tmp_path, flow, {name: value}) == before
    for choice, expected in (("keep", before), ("reset", load(flow, "settings")())):
        chosen = {"unnamed_settings": choice}
        assert rerun(tmp_path, flow, chosen) == expected.model_copy(update=chosen)


@pytest.mark.parametrize(
    ("flow", "before", "now"),
    [
        ("pdf", {"limit": 5, "workers": 1, "shard_mb": 1, "allow_shrink": True, "models.concurrency": 2}, {}),
        ("pdf", SERVER | {"models.default.api_key_env": "KEY"}, {"models.default.name": "small"}),
        ("pdf", SERVER | {"models.default.revision": "2"}, {"models.default.name": "large"}),
        ("train", {"parallel.sequence": 2, "checkpoints.every": 1, "grpo.at_once": 2}, {}),
        ("ablation", {"train.parallel.sequence": 2, "evaluate.limit": 5}, {}),
        ("ablation", {"variants": {"a": {"lora.rank": 4}}}, {"variants": {"a": {"lora": {"rank": 8}}}}),
        ("reasoning", {"detector.actors": 2}, {}),
        ("interleaved", {"preset": "english"}, {"preset": "english"}),
        ("interleaved", {"preset": "english"}, {"preset": "korean"}),
        ("interleaved", {"language.code": "en"}, {"preset": "english"}),
    ],
)
def test_what_drops_no_decision_goes_on(tmp_path, flow, before, now):
    made_with(tmp_path, flow, before)
    assert rerun(tmp_path, flow, now) == overridden(load(flow, "settings"), {}, [now])


def test_an_empty_section_names_nothing_and_a_value_under_a_preset_counts(tmp_path):
    made_with(tmp_path, "interleaved", {"preset": "english", "language.min_score": 0.9})
    with pytest.raises(UserError, match=r"language\.min_score=0\.9"):
        rerun(tmp_path, "interleaved", {"preset": "english", "language": None})


def test_keep_sends_no_key_to_another_server_and_repeats_no_trial(tmp_path):
    made_with(tmp_path, "pdf", SERVER | {"models.default.api_key_env": "KEY", "limit": 3, "allow_shrink": True})
    kept = rerun(tmp_path, "pdf", {"unnamed_settings": "keep"})
    assert (kept.models.default.api_key_env, kept.limit, kept.allow_shrink) == ("KEY", None, False)
    moved = rerun(tmp_path, "pdf", {"unnamed_settings": "keep", "models.default.url": "http://127.0.0.1:2/v1"})
    assert (moved.models.default.name, moved.models.default.api_key_env) == ("small", None)


def test_a_manifest_of_the_first_release_goes_by_that_releases_defaults(tmp_path, monkeypatch):
    schema = load("train", "settings")
    old = {"model": "base", "max_length": 4096, "steps": 1000, "optimiser": {"beta2": 0.99}}
    made_with(tmp_path, "train", {}, settings=old, overrides=None)
    newer = type("Newer", (schema,), {"__annotations__": {"steps": int, "added": int}, "steps": 5, "added": 1})
    monkeypatch.setattr("jori.flows.unnamed_settings.load", lambda *_: newer)
    assert recorded_overrides(versions.current(str(tmp_path))) == {"model": "base", "optimiser": {"beta2": 0.99}}
    kept = rerun(tmp_path, "train", {"unnamed_settings": "keep"})
    assert (kept.model, kept.optimiser.beta2, kept.steps) == ("base", 0.99, 5)


def test_the_form_names_only_what_was_changed_in_it_and_a_schedule_keeps_the_rest(tmp_path):
    made_with(tmp_path, "pdf", {"exclude.benchmarks": ["/bench"]})
    schema, deployed = load("pdf", "settings"), {"chunks": {"max_pages": 2}}
    sent = untouched(form_schema("pdf", overridden(schema, deployed, []))["properties"]["settings"])
    with pytest.raises(UserError, match=r"exclude\.benchmarks"):
        rerun(tmp_path, "pdf", named_in_run(schema, deployed, sent))
    reset = rerun(tmp_path, "pdf", named_in_run(schema, deployed, sent | {"unnamed_settings": "reset"}))
    assert (reset.exclude.benchmarks, reset.chunks.max_pages) == ([], 2)
    assert rerun(tmp_path, "pdf", deployed, unattended=True).exclude.benchmarks == ["/bench"]
    with pytest.raises(UserError):
        rerun(tmp_path, "pdf", deployed | {"unnamed_settings": "stop"}, unattended=True)


def test_a_pipeline_never_silently_stops_excluding_a_benchmark(tmp_path):
    output, scored = tmp_path / "out", str(tmp_path / "scored")
    made_with(scored, "benchmark", {})
    (tmp_path / "scored/versions/0").mkdir(parents=True)
    (tmp_path / "scored/versions/0/manifest.json").touch()
    steps = {"pdf": {"settings": {"exclude.benchmarks": ["/listed"]}}, "benchmark": {}}
    whole = SERVER | {"curate": steps, "evaluate.benchmarks": [{"source": scored}]}
    parts = [Part(name=name, flow=name, output=name, version="0" * 16) for name in steps]
    made_with(output, "pipeline", whole, parts)
    everything = ["/listed", f"{output}/benchmark", scored]
    made_with(output / "pdf", "pdf", SERVER | {"exclude.benchmarks": everything})

    def excluded(given, **options):
        settings = rerun(output, "pipeline", given, "/in", **options)
        planned = plan_steps("/in", str(output), settings, settings_class)
        return sparing_benchmarks(planned[-1], planned, str(output), settings).exclude.benchmarks

    assert excluded(whole) == excluded({"unnamed_settings": "keep"}) == everything
    assert excluded(whole | {"curate.pdf.settings": {"exclude.benchmarks": []}}) == everything[1:]
    for change, lost in [
        ({"evaluate.benchmarks": []}, scored),
        ({"curate": {"pdf": steps["pdf"]}}, "curate.benchmark"),
        ({"curate": steps | {"pdf": {}}}, "/listed"),
    ]:
        with pytest.raises(UserError, match=lost):
            excluded(whole | change)
        assert excluded(whole | change, unattended=True) == everything
        assert len(excluded(whole | change | {"unnamed_settings": "reset"})) == 2

    output = output.rename(tmp_path / "moved")
    assert excluded(whole) == ["/listed", f"{output}/benchmark", scored]


def test_a_step_is_checked_against_its_own_output(tmp_path):
    made_with(tmp_path / "web", "interleaved", {"quality.min_words": 30})
    given = {"curate.web.flow": "interleaved"}
    with pytest.raises(UserError, match=r"curate\.web\.settings\.quality\.min_words=30"):
        rerun(tmp_path, "pipeline", given, "/in")
    kept = rerun(tmp_path, "pipeline", given | {"curate.web.settings.unnamed_settings": "keep"}, "/in")
    assert kept.curate["web"].settings["quality"] == {"min_words": 30}


def test_printed_assignments_read_back_as_they_were():
    rng, pieces = random.Random(0), [*"a1 '\"[]{}:,#$*\\-~=\n\x85한😀", "null", "true", "1e3"]
    schema = load("pdf", "settings")
    for _ in range(200):
        texts = ["x" + "".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(3)] + rng.choices(pieces[-3:])
        rng.shuffle(texts)
        role = {"url": rng.choice([texts[0], texts]), "extra": {texts[1]: {"a.b": texts[2]}}}
        given = {"exclude": {"benchmarks": texts, "threshold": rng.random() / 10**6}, "models": {"default": role}}
        given |= {"prompts": rng.choice([None, "x" + texts[3]]), "dedup": {"threshold": None}}
        assert given_settings(schema, None, shlex.split(shlex.join(as_assignments(schema, given)))) == given


@pytest.mark.parametrize("flow", FLOWS)
def test_the_defaults_have_no_overrides(flow):
    assert settings_fields(load(flow, "settings")())["overrides"] == {}
