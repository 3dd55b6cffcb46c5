import base64
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jori
from jori.cli import exit_status
from jori.flows.serving.config import plan_deployments, read_serve_config
from jori.flows.serving.form import form_schema
from jori.flows.unnamed_settings import resolve_settings
from jori.tasks.engine import plugins
from tests import subflows
from tests.helpers import EXAMPLE, photo, write_jsonl
from tests.model_server import ModelServer, error, reply
from tests.plugin_runs import CAPTIONING, model, rows, run_here, verdicts, write_plugin
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

PLUGIN = f"plugins={CAPTIONING}"


@pytest.fixture(autouse=True)
def _no_recipes_of_other_tests():
    plugins.recipes.clear()


def captioner(call):
    """An image that is 100 + n pixels wide gets n words, and one that is 100 wide a reply that is cut off."""
    words = call.size[0] - 100
    return " ".join(f"word{n}" for n in range(words)) if words else reply("A", finish="length")


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(12):
        (tmp_path / f"photos/{n}.jpg").write_bytes(photo(100 + n, 64, seed=n))
    (tmp_path / "photos/broken.jpg").write_bytes(b"no image")
    (tmp_path / "photos/README.md").write_text("Photos.")
    return tmp_path / "photos"


@pytest.fixture
def server():
    with ModelServer(captioner) as server:
        yield server


@pytest.fixture
def run(photos, server, tmp_path):
    def caption(*assignments, source=photos, plugin=PLUGIN, **options):
        return run_here("captioning", source, tmp_path / "out", plugin, *model(server), *assignments, **options)

    return caption


def test_the_example_captions_a_folder_of_images(run, photos):
    assert len(CAPTIONING.read_text().splitlines()) <= 80
    out = run()
    assert verdicts(out) == {"broken.jpg": ("images", "broken_image"), "0.jpg": ("process", "cut_off")} | {
        f"{n}.jpg": ("length", "too_short") for n in range(1, 5)
    }
    row = next(row for row in rows(out) if row["id"] == "5.jpg")
    assert [message["content"] for message in row["messages"]] == [
        "<image>Describe this image in two sentences.",
        "word0 word1 word2 word3 word4",
    ]
    assert row["images"] == [str(photos / "5.jpg")] and out.image(row["images"][0]).size == (105, 64)
    assert [(line.role, line.model, line.calls) for line in out.manifest.usage] == [("captioner", "small", 14)]
    page = Path(out.report).read_text()
    assert "Histogram of words" in page and "word0 word1 word2 word3" in page and page.count("data:image/webp") > 6
    assert "The reply stopped short" in page.partition('id="process"')[2]


def test_show_tune_and_export_need_no_plugin(run, tmp_path, capsys):
    out = run()
    plugins.recipes.clear()
    assert exit_status(["show", out.path, "4.jpg"]) == 0
    assert "rejected at length as too_short: 4 against the threshold 5" in capsys.readouterr().out
    assert exit_status(["export", out.path, "--format", "ms-swift", "--to", str(tmp_path / "export")]) == 0
    assert "Exported 7 rows and 7 image references" in capsys.readouterr().out
    tuning = out.tune({"length": {"min_words": 2}, "length.max_words": 10})
    assert not plugins.recipes and tuning.exact and tuning.kept == 9
    assert "--set length.min_words=2 --set length.max_words=10" in tuning.command and "captioning.py" in tuning.command
    with pytest.raises(jori.UserError, match="another prompt would keep"):
        out.tune({"prompt": "Other."})
    with pytest.raises(jori.UserError, match=r"Did you mean length.min_words"):
        out.tune({"length.min_word": 2})

    applied = run("length.min_words=2", "length.max_words=10")
    assert applied.manifest.stages == tuning.stages
    assert (applied.manifest.work.measured, applied.manifest.work.model_calls) == (0, 0)


def test_a_failed_run_resumes_and_an_edit_pays_for_no_reply_twice(run, server, tmp_path):
    server.script = lambda call: captioner(call) if len(server.calls) <= 6 else error(503)
    with pytest.raises(jori.RunError):
        run("models.patience=0.2", "models.concurrency=1")
    server.script = captioner
    assert run().manifest.work.model_calls == 14 - 6

    def edited(old, new):
        plugin = write_plugin(tmp_path / "edited.py", CAPTIONING.read_text().replace(old, new))
        out = run(plugin=f"plugins={plugin}")
        return out.manifest.work.measured, out.manifest.work.model_calls, out

    assert edited('"too_short"', '"brief"')[:2] == (0, 0)
    *work, out = edited('"content": caption}', '"content": caption.upper()}')
    assert work == [12, 0] and rows(out)[0]["messages"][1]["content"].startswith("WORD0")
    assert edited("in two sentences", "briefly")[:2] == (12, 14)


def test_a_trial_estimates_the_whole_source(run):
    out = run("limit=4")
    assert out.manifest.stages[0].entered == 4 and out.manifest.estimate.records == 13


def test_keep_finds_the_plugin_of_the_current_version(run, photos, tmp_path):
    version = run().manifest.version
    plugins.recipes.clear()
    with pytest.raises(jori.UserError, match=r"Unknown flow captioning.*--set plugins=FILE"):
        run_here("captioning", photos, tmp_path / "out")
    assert run_here("captioning", photos, tmp_path / "out", keep=True).manifest.version == version


def _write_layout(layout, folder):
    content = photo(107, 64)
    folder.mkdir()
    (folder / "a.jpg").write_bytes(content)
    if layout == "parquet":
        row = {"id": "a", "image": {"bytes": content, "path": None}, "lang": "en"}
        pq.write_table(pa.Table.from_pylist([row]), folder / "data.parquet")
    elif layout == "webdataset":
        with tarfile.open(folder / "data.tar", "w") as archive:
            for name, data in {"a.jpg": content, "a.txt": b"Alt.", "a.json": b'{"lang": "en"}'}.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    elif layout == "json":
        turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "That."}]
        (folder / "data.json").write_text(
            json.dumps([{"id": "a", "image": "a.jpg", "conversations": turns, "lang": "en"}])
        )
    else:
        image = {
            "path": {"image": "a.jpg"},
            "captioned": {"image": "a.jpg", "caption": "Alt."},
            "imagefolder": {"file_name": "a.jpg", "text": "Alt."},
            "data_uri": {"images": [f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"]},
            "interleaved": {"texts": ["Alt.", None], "images": [None, "a.jpg"]},
        }[layout]
        write_jsonl(folder / "metadata.jsonl", [{"id": "a", "lang": "en", **image}])
    return folder


@pytest.mark.parametrize(
    "layout", ["parquet", "webdataset", "json", "path", "captioned", "imagefolder", "data_uri", "interleaved"]
)
def test_every_layout_gives_its_image_and_carries_its_other_fields(run, tmp_path, layout):
    out = run(source=_write_layout(layout, tmp_path / "in"))
    (row,) = rows(out)
    metadata = json.loads(row["metadata"])
    assert (
        row["id"] == "a" and out.image(*row["images"]).width == 107 and row["messages"][1]["content"].endswith("word6")
    )
    assert metadata.pop("original_text", None) == {"json": "What?\n\nThat."}.get(
        layout, None if layout in ("parquet", "path", "data_uri") else "Alt."
    )
    assert metadata == {"lang": "en"}


QUIZ = """
class Quiz(jori.Recipe):
    name = "quiz"

    class Settings(jori.Settings):
        min_letters: int = 2
        suffix: str = "?"

    def parse(self, fields):
        if "q" not in fields:
            raise jori.Reject("no_question")
        return {"id": fields["key"], "text": fields["q"], "answer": fields["a"]}

    def rules(self):
        return [self.rule("min_letters", "letters", "too_short")]

    def process(self, sample):
        answer = sample.metadata["answer"]
        turns = [{"role": "user", "content": sample.text + self.settings.suffix}]
        turns.append({"role": "assistant", "content": answer})
        return jori.Result(turns, {"letters": len(answer)})

@jori.signal(max=0)
def rude(sample):
    return "Bah" in sample.text
"""


@pytest.fixture
def quiz(tmp_path):
    answers = {"good": "Yes.", "short": "Y", "empty": "", "rude": "Bah."}
    source = write_jsonl(
        tmp_path / "in.jsonl", [*({"key": k, "q": "Well", "a": a} for k, a in answers.items()), {"id": "x"}]
    )

    def run(plugin, *assignments):
        return run_here(
            "quiz", source, tmp_path / "out", f"plugins={write_plugin(tmp_path / 'quiz.py', plugin)}", *assignments
        )

    return run


def test_a_recipe_without_a_model_parses_rejects_and_takes_signals(quiz):
    out = quiz(QUIZ)
    assert verdicts(out) == {
        "short": ("rules", "too_short"),
        "empty": ("process", "empty_text"),
        "rude": ("signals", "rude"),
        "x": ("read", "no_question"),
    }
    assert [message["content"] for message in rows(out)[0]["messages"]] == ["Well?", "Yes."]
    tuning = out.tune({"min_letters": 5})
    assert tuning.stages == quiz(QUIZ, "min_letters=5").manifest.stages and tuning.kept == 0
    assert rows(quiz(QUIZ, "min_letters=2", "suffix=!"))[0]["messages"][0]["content"] == "Well!"


@pytest.mark.parametrize(
    ("old", "new", "raised", "message"),
    [
        (
            'fields["key"]',
            'fields["kye"]',
            jori.RunError,
            r"parse failed on the record 'in.jsonl:1': KeyError.*line 13",
        ),
        ('["answer"]\n', '["reply"]\n', jori.RunError, r"process failed on the record 'good': KeyError.*line 19"),
        ("settings.suffix", "settings.min_letters", jori.RunError, "has no attribute 'min_letters'"),
        ("return jori.Result(turns, ", "return (turns, ", jori.RunError, "returned tuple, not a jori.Result"),
        ('{"letters"', '{"other"', jori.UserError, "judges the signal letters, which the Result"),
        ('"min_letters", "letters"', '"suffix", "letters"', jori.UserError, "must start with min or max"),
        ('name = "quiz"', 'name = "quiz"; roles = ["writer"]', jori.UserError, "needs `async def process"),
        ("def process", "async def process", jori.UserError, "an async `process` but no `roles`"),
        ('"min_letters", "letters"', '"min_leters", "letters"', jori.UserError, "min_leters, which its Settings lack"),
        ('"too_short")', '"too_short")._replace(threshold=4)', jori.UserError, "threshold 4, but that setting is 2"),
        ("def process", "def proces", jori.UserError, "needs a method `process`"),
        ('suffix: str = "?"', "suffix: str", jori.UserError, "suffix of the recipe quiz needs a default"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(quiz, old, new, raised, message):
    with pytest.raises(raised, match=message):
        quiz(QUIZ.replace(old, new))


def test_another_output_is_a_source(run, tmp_path):
    first = run(source=_write_layout("parquet", tmp_path / "in"))  # whose image is stored in the OUTPUT
    plugin = """
    class Again(jori.Recipe):
        name = "again"
        def process(self, sample):
            return jori.Result(metadata={"width": sample.images[0].width, "fields": list(sample.metadata)})
    """
    plugins = f"plugins={write_plugin(tmp_path / 'again.py', plugin)}"
    (row,) = rows(run_here("again", first.path, tmp_path / "again", plugins))
    assert (row["id"], row["messages"]) == ("a", rows(first)[0]["messages"])
    assert json.loads(row["metadata"]) == {"lang": "en", "width": 107, "fields": ["lang"]}


def test_another_first_role_or_another_prompt_in_parse_is_not_taken_from_the_cache(tmp_path):
    plugin = """
    import os
    class Ask(jori.Recipe):
        name, prompt_folder = "ask", os.path.dirname(__file__)
        roles = ROLES
        def parse(self, fields):
            return {"text": self.prompts["question.txt"]}
        async def process(self, sample, models):
            reply = await models.ask("Who are you?")
            return jori.Result([{"role": "user", "content": sample.text}, {"role": "assistant", "content": reply}])
    """
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": "a"}])

    def turns(roles, question):
        (tmp_path / "question.txt").write_text(question)
        file = write_plugin(tmp_path / "ask.py", plugin.replace("ROLES", repr(roles)))
        settings = f"plugins={file}", *model(server), "models.b.name=large"
        return [turn["content"] for turn in rows(run_here("ask", source, tmp_path / "out", *settings))[0]["messages"]]

    with ModelServer(lambda call: call.model) as server:
        assert turns(["a", "b"], "One?") == ["One?", "small"]
        assert turns(["b", "a"], "One?") == ["One?", "large"]
        assert turns(["b", "a"], "Two?") == ["Two?", "large"]


def test_a_plugin_may_extend_a_built_in_recipe(tmp_path):
    plugin = """
    from jori.tasks.recipes.interleaved.recipe import Interleaved

    class Noted(Interleaved):
        name = "noted"

        def steps(self, run):
            run.warnings.append("Mine.")
            return super().steps(run)
    """
    named = f"plugins={write_plugin(tmp_path / 'noted.py', plugin)}"
    out = run_here("noted", EXAMPLE, tmp_path / "out", named)
    assert len(rows(out)) == 8 and out.manifest.warnings == ["Mine."]
    with pytest.raises(jori.UserError, match="add --set plugins=FILE"):
        out.tune({"quality.min_words": 100})
    assert out.tune(assignments=[named, "quality.min_words=900"]).kept < 8


def test_settings_and_the_form_list_the_recipes_own(tmp_path, capsys):
    assert exit_status(["settings", "captioning", "--set", PLUGIN]) == 0
    printed = capsys.readouterr().out
    assert "min_words: 5  # Fewest words." in printed and "captioner:" in printed
    (tmp_path / "printed.yaml").write_text(printed)
    assert exit_status(["settings", "captioning", "--config", str(tmp_path / "printed.yaml")]) == 0

    config = EXAMPLE.parent / "serve.yaml"
    planned = plan_deployments(read_serve_config(config), config.parent)
    (default,) = [plan for plan in planned if plan.deployment.flow == "captioning"]
    fields = form_schema("captioning", default.settings)["properties"]["settings"]["properties"]
    assert fields["length"]["properties"]["min_words"]["default"] == 5 and default.given == {
        "plugins": [str(CAPTIONING)]
    }


def test_a_pipeline_trains_on_the_recipes_output(photos, server, tmp_path, monkeypatch):
    settings = {
        "curate.captions": {"flow": "captioning", "settings": {"plugins": str(CAPTIONING)}},
        "models.default": {"url": server.url, "name": "small"},
        "train": {"model": model_folder("qwen3_vl"), "steps": 1, "packs_a_step": 1, "held_out.share": 0},
    }
    chosen = resolve_settings("pipeline", str(photos), str(tmp_path / "out"), settings=settings)
    subflows.run_here(monkeypatch, [], "pipeline", photos, tmp_path / "out", chosen)
    training = jori.open(tmp_path / "out/train").manifest.training
    assert [(data.flow, data.rows) for data in training.datasets] == [("captioning", 7)] and training.loss > 0
