"""`evaluate` gives no score for what a server refuses, or for a broken model."""

import json
import shlex

import pytest
from aiohttp import web

from jori.infra.errors import RunError, UserError
from jori.tasks.evaluation.asking import settings_under
from tests.helpers import read_table
from tests.model_server import ModelServer, error, reply
from tests.multi_image_runs import mixed_rows, quiz, run_twins, write_source
from tests.pdf_runs import write_pdfs
from tests.tasks.evaluation.test_flow import echo, evaluate, muirbench, scores, served
from tests.tiny_models import tiny_model

QUICK = "models.patience=0.1"


def out_of_room():
    choice = {"message": {"content": "Let me"}, "finish_reason": "length"}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 4094, "completion_tokens": 2}})


def is_the_large_item(call):
    return "Large" in call.text


def has_many_images(call):
    return len(call.urls) > 2


REFUSALS = {
    "too long": (is_the_large_item, lambda: error(400, "This model's maximum context length is 8 tokens.")),
    "too large": (is_the_large_item, lambda: error(413)),
    "filtered": (is_the_large_item, lambda: reply("", "content_filter")),
    "no room to reply": (is_the_large_item, out_of_room),
    "server error": (is_the_large_item, lambda: error(500, "Out of memory")),
    "too many images": (has_many_images, lambda: error(400, "At most 2 image(s) may be provided in one prompt.")),
    "fails on many images": (has_many_images, lambda: error(500, "Out of memory")),
}


def three_items(folder):
    rows = [quiz(f"q{n}", ["cat", "dog"], "A", f"Small {n} «{'AB'[n]}»") for n in range(2)]
    return write_source(folder, [*rows, quiz("it's 7", ["cat", "dog"], "A", "Large «A»", images=3)])


def accuracy(output):
    return next(value for (_, metric), value in scores(output).items() if metric == "accuracy")


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        ("", "content_filter: PROHIBITED_CONTENT"),
        ("A", "SAFETY"),
        ("A", "sensitive"),
        ("No.", "refusal"),
        ("", "OTHER"),
    ],
)
def test_a_filtered_reply_gives_no_score_under_any_name(tmp_path, text, finish):
    server = ModelServer(lambda call: reply(text, finish) if is_the_large_item(call) else echo(call))
    with server, pytest.raises(RunError, match="no score yet, because 1 of the 3 items"):
        evaluate(three_items(tmp_path / "in"), tmp_path / "out", *served(server), QUICK)


def pasted(raised):
    flag, setting = shlex.split(str(raised.value).splitlines()[-1])
    assert flag == "--set"
    return setting


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_refused_item_is_answered_or_left_out_by_name(tmp_path, kind):
    (applies, refuse), source, out = REFUSALS[kind], three_items(tmp_path / "in"), tmp_path / "out"
    with ModelServer(lambda call: refuse() if applies(call) else echo(call)) as server:
        settings = *served(server), QUICK, "models.default.revision=a"
        with pytest.raises(RunError, match="no score yet, because 1 of the 3 items") as raised:
            evaluate(source, out, *settings)
        assert not (out / "manifest.json").exists()

        manifest = evaluate(source, out, *settings, pasted(raised))
        assert (accuracy(out), manifest.work.model_calls) == (0.5, 0)
        assert list(manifest.evaluation.left_out.values()) == [["it's 7"]]
        assert "leave out 1 of its 3 items: it's 7" in manifest.warnings[0]
        assert "Left out of these scores" in (out / manifest.report).read_text()

        server.script = echo
        assert evaluate(source, out, *settings).work.model_calls == 1
        assert accuracy(out) == pytest.approx(2 / 3)


def test_a_rerun_without_a_revision_asks_only_what_was_refused(tmp_path):
    source, out = three_items(tmp_path / "in"), tmp_path / "out"
    with ModelServer(lambda call: error(413) if is_the_large_item(call) else echo(call)) as server:
        with pytest.raises(RunError) as raised, settings_under("evaluate"):
            evaluate(source, out, *served(server))
        assert pasted(raised) == 'evaluate.leave_out=["it\'s 7"]'
        server.script = echo
        assert evaluate(source, out, *served(server)).work.model_calls == 1


def test_an_id_of_several_benchmarks_is_named_with_its_benchmark(tmp_path):
    first, second = muirbench(tmp_path / "a", "A", "C", "A", "C"), muirbench(tmp_path / "b", "A", "long", "A", "C")
    with ModelServer(lambda call: error(413) if echo(call) == "long" else echo(call)) as server:
        settings = *served(server), f"benchmarks=[{{source: {second}, name: other}}]"
        with pytest.raises(RunError) as raised:
            evaluate(first, tmp_path / "out", *settings, "leave_out=other:3")
        assert pasted(raised) == 'leave_out=["other:3", "other:1"]'
        assert evaluate(first, tmp_path / "out", *settings, pasted(raised)).evaluation.left_out == {"other": ["1", "3"]}
        with pytest.raises(UserError, match="Write muirbench:1 or other:1"):
            evaluate(first, tmp_path / "out", *settings, "leave_out=[1]")
        with pytest.raises(UserError, match="every item of muirbench"):
            evaluate(first, tmp_path / "alone", *served(server), "leave_out=[0, 1, 2, 3]")


@pytest.mark.parametrize("failure", [lambda: error(413), lambda: reply("7", "length"), lambda: reply("")])
def test_a_failed_extractor_makes_no_wrong_answer(tmp_path, failure):
    source, out = write_pdfs(tmp_path / "in", report=1), tmp_path / "out"
    rows = [{"doc_id": "report.pdf", "question": f"«{n}»?", "answer": str(n), "answer_format": "Int"} for n in (6, 7)]
    (source / "samples.json").write_text(json.dumps(rows))
    with ModelServer(lambda call: failure() if (call.model, echo(call)) == ("large", "7") else echo(call)) as server:
        settings = *served(server), "pages.longest_side=256", "models.extractor.name=large"
        with pytest.raises(RunError, match="the extractor failed") as raised:
            evaluate(source, out, *settings)
        evaluate(source, out, *settings, pasted(raised))
    assert [row["score"] for row in read_table(out, "replies")] == [1]


def with_weight(folder, value, name):
    from safetensors.torch import load_file, save_file

    tiny_model(folder, "qwen3_vl")
    weights = load_file(folder / "model.safetensors")
    for key in [key for key in weights if name in key]:
        weights[key].fill_(value)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("value", "why"), [(float("nan"), "weights of"), (float("-inf"), "weights of"), (3e38, "its (output|loss)")]
)
def test_a_diverged_checkpoint_fails(tmp_path, value, why):
    model, made = with_weight(tmp_path / "model", value, "layers.0.mlp"), tmp_path / "twins"
    run_twins(write_source(tmp_path / "in", mixed_rows(4)), made)
    for settings in (["layout=loss", "held_out.share=1"], ["max_tokens=2", "limit=1"]):
        with pytest.raises(UserError, match=f"{why}.* NaN or infinite"):
            evaluate(made, tmp_path / "out", f"models.default.name={model}", *settings)
    assert not (tmp_path / "out/manifest.json").exists()


def test_the_embedded_model_refuses_nan_weights_in_any_flow(tmp_path):
    model = with_weight(tmp_path / "model", float("nan"), "visual.blocks.0")
    from jori.infra.models.embedded import EmbeddedModel

    with pytest.raises(UserError, match="NaN or infinite"):
        EmbeddedModel(str(model), None)
