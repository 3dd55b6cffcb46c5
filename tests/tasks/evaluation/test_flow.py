import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from jori.cli.commands import app
from jori.flows import checks
from jori.flows.evaluate import make_version
from jori.infra import storage, versions
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.engine.run import working
from jori.tasks.evaluation.compare import compare
from jori.tasks.evaluation.version import check_input
from tests.helpers import photo, read_table, write_jsonl
from tests.model_server import ModelServer, error, reply
from tests.multi_image_runs import mixed_rows, quiz, run_twins, said, write_source
from tests.pdf_runs import pages_shown, run_pdf, script, write_pdfs
from tests.pictures import encoded, scaled, scene
from tests.tiny_models import tiny_model

NONE = "None of the choices provided"


def prepare(source, output, *assignments):
    settings = load_settings(EvaluateSettings, None, assignments)
    run = checks.prepare("evaluate", str(source), str(output), settings)
    check_input(run)
    return run


def served(server):
    return f"models.default.url={server.url}", "models.default.name=small"


def evaluate(source, output, *assignments):
    with working(prepare(source, output, *assignments), InProcess(2)) as run:
        return make_version(run)


def scores(output, group="all"):
    rows = read_table(output, "scores")
    return {(row["benchmark"], row["metric"]): row["value"] for row in rows if row["group"] == group}


def echo(call):
    """Each question carries the reply that it is to get."""
    return call.text.partition("«")[2].partition("»")[0]


def muirbench(folder, *replies):
    """Even rows are answerable with A, and each odd one is the twin of the one before, with C."""
    rows = [
        quiz(str(n), ["cat", "dog", NONE], "AC"[n % 2], f"Which in {n}? «{text}»") | {"counterpart_idx": str(n ^ 1)}
        for n, text in enumerate(replies)
    ]
    return write_source(folder, rows)


@pytest.fixture
def server():
    with ModelServer(echo) as server:
        yield server


def test_muirbench_gives_both_accuracies_and_keeps_every_reply(tmp_path, server):
    source, out = muirbench(tmp_path / "in", "A", "C", "(A)", "A", "cat", "<b>Hmm</b>"), tmp_path / "out"
    manifest = evaluate(source, out, *served(server))
    wanted = {"accuracy": 4 / 6, "answerable": 1, "unanswerable": 1 / 3, "gap": 2 / 3, "unparsed": 1 / 6}
    assert scores(out) == pytest.approx({("muirbench", metric): value for metric, value in wanted.items()})
    rows = read_table(out, "replies")
    assert [row["read"] for row in rows] == ["A", "C", "A", "A", "A", None]
    assert [row["subject"] for row in rows] == list("002244")
    assert all(call.body["temperature"] == 0 and len(call.urls) == 2 for call in server.calls)
    report = (out / manifest.report).read_text()
    assert "&lt;b&gt;Hmm" in report
    assert "<b>Hmm" not in report

    def command(*words):
        return CliRunner().invoke(app, [words[0], str(out), *words[1:]])

    assert "0.667" in command("show").output
    assert "reply: <b>Hmm</b>" in command("show", "5").output
    assert "Nothing to remove" in command("gc").output
    assert "no thresholds" in str(command("tune").exception)


def test_bad_replies_are_wrong_and_never_stop_the_run(tmp_path):
    bad = {
        "cut": lambda: reply("A", "length"),
        "loop": lambda: "A. It is a cat, I think so. " * 60,
        "empty": lambda: reply(None),
        "prose": lambda: "Hi",
    }
    with ModelServer(lambda call: bad.get(echo(call), lambda: "Hi")()) as server:
        manifest = evaluate(
            muirbench(tmp_path / "in", *bad), tmp_path / "out", *served(server), "models.give_up_after=1"
        )
    assert manifest.stages[0].reasons == {"cut_off": 1, "loop": 1, "unparsable": 2}
    assert scores(tmp_path / "out")["muirbench", "accuracy"] == 0
    assert read_table(tmp_path / "out", "replies")[0]["reply"] == "A"


def test_a_dead_server_gives_no_score_and_only_a_revision_reuses_a_finished_run(tmp_path, server):
    source, out = muirbench(tmp_path / "in", *"ACACAC"), tmp_path / "out"
    settings = *served(server), "models.patience=0.2", "models.concurrency=1"
    server.script = lambda call: echo(call) if len(server.calls) <= 4 else error(503)
    with pytest.raises(RunError, match="has not answered"):
        evaluate(source, out, *settings)
    assert not (out / "manifest.json").exists()
    assert not (out / "versions").exists()
    server.script = echo
    runs = [evaluate(source, out, *settings, *more) for more in [(), (), *[["models.default.revision=a"]] * 2]]
    assert [run.work.model_calls for run in runs] == [2, 6, 6, 0]
    assert len({run.version for run in runs}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_list": ["gone.jpg", "0-1.jpg"]}, r"1 of the 3 images or PDFs of .*rows.jsonl .*gone.jpg"),
        ({"image_list": ["../outside.jpg", "0-1.jpg"]}, "lies outside"),
        ({"answer": "F"}, r"rows.jsonl has 1 row that cannot be read as muirbench. Row 2"),
    ],
)
def test_a_flawed_benchmark_is_refused_before_the_model_is_looked_for(tmp_path, change, message):
    source = muirbench(tmp_path / "in", "A", "C")
    (tmp_path / "outside.jpg").write_bytes(photo(32, 24))
    first, second = map(json.loads, (source / "rows.jsonl").read_text().splitlines())
    write_jsonl(source / "rows.jsonl", [first, second | change])
    with pytest.raises(UserError, match=message):
        prepare(source, tmp_path / "out", f"models.default.name={tmp_path}/no-model")
    assert not (tmp_path / "out").exists()


def test_limit_keeps_twins_together_and_overlap_is_reported(tmp_path, server):
    source, out = muirbench(tmp_path / "in", *"AC" * 6), tmp_path / "out"
    evaluate(source, tmp_path / "some", *served(server), "limit=4")
    ids = {int(row["id"]) for row in read_table(tmp_path / "some", "replies")}
    assert len(ids) == 4
    assert ids == {id ^ 1 for id in ids}

    def chat(image, question):
        (tmp_path / "train" / f"copy-{image}").write_bytes((source / image).read_bytes())
        turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": "A"}]
        return {"images": [f"copy-{image}"], "messages": turns}

    (tmp_path / "train").mkdir()
    write_jsonl(
        tmp_path / "train/rows.jsonl", [chat("0-1.jpg", "WHICH  in 0? «A»"), chat("3-2.jpg", "Which in 4? «A»")]
    )
    for _ in range(2):  # the second finds the version made
        manifest = evaluate(source, out, *served(server), "models.default.revision=a", f"trained_on=[{tmp_path}/train]")
        assert "of its 12 items, 1 are in it, and 1 more" in manifest.warnings[0]
    assert {row["id"]: row["overlap"] for row in read_table(out, "replies") if row["overlap"]} == {
        "0": "question",
        "3": "image",
    }


def test_overlap_counts_resized_and_embedded_copies(tmp_path, server):
    source, out = muirbench(tmp_path / "in", *"ACAC"), tmp_path / "out"
    for name, image in {"0-1": scene(0), "1-1": scaled(scene(0), 0.9), "2-2": scene(2), "3-1": scene(3)}.items():
        (source / f"{name}.jpg").write_bytes(encoded(image))
    (tmp_path / "train").mkdir()
    (tmp_path / "train/copy.jpg").write_bytes(encoded(scaled(scene(0), 0.5), "JPEG"))
    turns = [{"role": "user", "content": "<image>Which in 0? «A»"}, {"role": "assistant", "content": "A"}]
    write_jsonl(tmp_path / "train/files.jsonl", [{"images": ["copy.jpg"], "messages": turns}])
    embedded = [{"images": [{"bytes": encoded(scene(seed), "WEBP")}], "messages": turns} for seed in (2, 9)]
    pq.write_table(pa.Table.from_pylist(embedded), tmp_path / "train/embedded.parquet")

    def overlap(*assignments):
        evaluate(source, out, *served(server), f"trained_on=[{tmp_path}/train]", *assignments)
        return [row["overlap"] for row in read_table(out, "replies")]

    assert overlap() == ["question", "image", "image", None]
    assert overlap("near_copies=false") == [None] * 4


def test_gui_benchmarks_in_one_folder_each_count_in_their_own_space(tmp_path, server):
    source, out = tmp_path / "in", tmp_path / "out"
    (source / "images/os_web").mkdir(parents=True)
    for name in ("s.jpg", "os_web/s.jpg"):
        (source / "images" / name).write_bytes(photo(100, 200))
    edge, beyond, sized = "«[300, 150]»", "«[310, 150]»", {"image_path": "s.jpg", "image_size": [100, 200]}
    square, triangle = [10, 10, 30, 30], [0, 0, 100, 0, 0, 100]

    def both(field, **row):
        return [row | {field: text} for text in (edge, beyond)]

    files = {
        "screenspot_web_v2": both("instruction", img_filename="s.jpg", bbox=[10, 10, 20, 20], data_type="icon"),
        "pro": both("instruction", img_filename="s.jpg", bbox=square, img_size=[100, 200], ui_type="text", group="CAD"),
        "L2": both("instruction", **sized, bbox=[0.1, 0.05, 0.3, 0.15], platform="os_web", grounding_type="basic"),
        "element": both("prompt_to_evaluate", **sized, bbox=[30, 30, 10, 10], platform="GIMP"),
        "layout": [sized | {"name": "Bar", "explanation": "«[100, 50, 200, 150]»", "bbox": square}],
        "OSWorld-G": [
            sized | {"instruction": f"{shape} «{text}»", "box_type": shape, "box_coordinates": numbers}
            for shape, numbers, text in [
                ("bbox", [10, 10, 20, 20], "[300, 150]"),
                ("polygon", triangle, "[400, 200]"),
                ("polygon", triangle, "[600, 300]"),
                ("refusal", [], "[-1, -1]"),
                ("refusal", [], "[-1, 5]"),
                ("refusal", [], "What?"),
            ]
        ],
    }
    for name, rows in files.items():
        (source / f"{name}.json").write_text(json.dumps(rows, indent=1), "utf-8-sig", newline="\r\n")
    (source / "categories.json").write_text(json.dumps({"classified": {}}, indent=1))
    with pytest.raises(UserError, match=r"gui\.coordinates"):
        prepare(source, out, *served(server))
    assert "categories.json" in evaluate(source, out, *served(server), "gui.coordinates=qwen3-vl").warnings[0]
    found = scores(out)
    for name in ("screenspot-v2", "screenspot-pro", "mmbench-gui", "ui-vision", "OSWorld-G"):
        assert found[name, "accuracy"] == 0.5, name
    assert [found["ui-vision-layout", metric] for metric in ("iou", "precision", "recall")] == [0.5, 0.5, 1]
    assert scores(out, "platform/type=web/icon")["screenspot-v2", "accuracy"] == 0.5


def test_a_checkpoint_is_asked_and_read_as_it_was_trained(tmp_path):
    source, model = tmp_path / "in", tmp_path / "model"
    write_jsonl(source / "web.jsonl", [{"img_filename": "s.jpg", "bbox": [490, 240, 20, 20], "instruction": "Save"}])
    (source / "s.jpg").write_bytes(photo(1000, 500))
    model.mkdir()
    (model / "jori.json").write_text(json.dumps({"coordinates": {"convention": "qwen2.5-vl", "max_pixels": 30_000}}))
    with ModelServer(lambda call: '[{"point_2d": [112, 56]}]', [str(model)]) as server:
        evaluate(source, tmp_path / "out", f"models.default.url={server.url}", f"models.default.name={model}")
    (call,) = server.calls
    assert (call.size, call.text) == ((224, 112), "\nPoint to the element for this instruction: Save")
    assert scores(tmp_path / "out")["screenspot-v2", "accuracy"] == 1


def test_mmlongbench_doc_gives_its_f1_with_and_without_an_extractor(tmp_path, server):
    source, out = tmp_path / "in", tmp_path / "out"
    write_pdfs(source / "documents", report=3)
    cases = [("7", "Int", "7"), ("abcd", "Str", "abcx"), ("9", "Int", "Not answerable")]
    cases += [("Not answerable", "None", "1"), ("Not answerable", "None", "2")]
    rows = [
        {"doc_id": "report.pdf", "question": f"What? «{text}»", "answer": answer, "answer_format": format}
        for answer, format, text in cases
    ]
    (source / "samples.json").write_text(json.dumps(rows))
    manifest = evaluate(source, out, *served(server), "pages.longest_side=256")
    recall, precision = 1.75 / 3, 1.75 / 4
    assert scores(out)["mmlongbench-doc", "f1"] == pytest.approx(2 * recall * precision / (recall + precision))
    assert all(pages_shown(call) == [1, 2, 3] and len(call.urls) == 3 for call in server.calls)
    assert "asked for short answers" in manifest.evaluation.notes[0]

    server.script = lambda call: echo(call) if call.model == "large" else "Let me look at the pages."
    manifest = evaluate(source, out, *served(server), "pages.longest_side=256", "models.extractor.name=large")
    assert scores(out)["mmlongbench-doc", "score"] == pytest.approx(1.75 / 5)
    assert "large took a short answer" in manifest.evaluation.notes[0]


def test_parquet_that_holds_its_images_and_several_sources(tmp_path, server):
    image = {"bytes": photo(40, 30), "path": None}
    mmmu = {"id": "validation_Art_1", "image_1": image, "image_2": image, "question_type": "multiple-choice"}
    tables = {
        "mmmu": [
            mmmu | {"question": "In <image 1>? «(B)»", "options": "['x', 'y']", "answer": "B"},
            mmmu | {"question": "<image 2> «It is 3.141»", "options": "[]", "answer": "3.14", "question_type": "open"},
        ],
        "slides": [{"deck_name": "d", "page_1": image, "question": "Who? «The two cats»", "answer": "2 dogs"}],
    }
    for name, rows in tables.items():
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    more = f"benchmarks=[{{source: {tmp_path}/slides.parquet, name: decks}}]"
    evaluate(tmp_path / "mmmu.parquet", tmp_path / "out", *served(server), more)
    found = scores(tmp_path / "out")
    assert (found["mmmu", "accuracy"], found["decks", "f1"], found["decks", "exact_match"]) == (1, 0.5, 0)
    assert [len(call.urls) for call in server.calls] == [1, 1, 1]


def test_joris_pdf_benchmark_is_asked_with_whole_documents(tmp_path, server):
    made, out = tmp_path / "benchmark", tmp_path / "out"
    with ModelServer(script()) as writer:
        run_pdf(write_pdfs(tmp_path / "in", report=5), made, writer, flow="benchmark")
    with pytest.raises(UserError, match="jori review"):
        prepare(made, out, *served(server))
    items = read_table(made, "items")
    server.script = lambda call: next(item["answer"] + "." for item in items if item["question"] in call.text)
    evaluate(made, out, *served(server), "pages.unreviewed=true")
    found = scores(out, "type=cause")
    assert (found["pdf", "exact_match"], found["pdf", "anls"]) == (0, pytest.approx(14 / 15))
    assert all(pages_shown(call) == [1, 2, 3, 4, 5] for call in server.calls)


def test_twins_score_their_own_answers_right_and_runs_are_paired(tmp_path, server):
    made = tmp_path / "twins"
    kept = run_twins(write_source(tmp_path / "in", mixed_rows(40)), made, "share=1").kept
    assert len({row["method"] for row in kept}) == 5

    def key(text, images):
        return "".join(text.replace("<image>", "").split()), tuple(image.tobytes() for image in images)

    answers = {key(said(row)[0], [Image.open(made / path) for path in row["images"]]): said(row)[1] for row in kept}
    server.script = lambda call: answers[key(call.text, call.images)]
    evaluate(made, tmp_path / "right", *served(server))
    server.script = lambda call: "I can't answer this."
    evaluate(made, tmp_path / "refusing", *served(server))
    rows = compare([str(tmp_path / "right")], [str(tmp_path / "refusing")])
    totals = {row["metric"]: (row["value"], row["difference"]) for row in rows if row["group"] == "all"}
    assert [totals[metric] for metric in ("answerable", "unanswerable", "gap")] == [(1, 1), (1, 0), (0, 1)]
    with pytest.raises(UserError, match="a server does not give"):
        prepare(made, tmp_path / "loss", *served(server), "layout=loss")


@pytest.mark.slow
def test_the_small_model_is_scored_by_name_and_not_asked_twice(tmp_path, small_vlm):
    rows = [quiz(str(n), ["a photo", "a song"], "A", "What is this?", images=1) for n in range(2)]
    source, out = write_source(tmp_path / "in", rows), tmp_path / "out"
    runs = [evaluate(source, out, f"models.default.name={small_vlm}", "max_tokens=8") for _ in range(2)]
    assert [run.work.model_calls for run in runs] == [2, 0]
    assert versions.current(str(out)).version == runs[0].version
    assert all(row["parsed"] for row in read_table(out, "replies"))


def test_a_folder_gives_its_loss_and_is_known_by_its_files(tmp_path):
    made, model, out = tmp_path / "twins", tmp_path / "model", tmp_path / "out"
    run_twins(write_source(tmp_path / "in", mixed_rows(4)), made)
    tiny_model(model, "qwen3_vl")
    settings = f"models.default.name={model}", "layout=loss", "held_out.share=1", "held_out.rows=3"
    first, again = (evaluate(made, out, *settings) for _ in range(2))
    vocabulary = json.loads((model / "config.json").read_text())["text_config"]["vocab_size"]
    assert scores(out)["loss", "loss"] == pytest.approx(math.log(vocabulary), rel=0.25)  # random weights
    assert (first.tables["replies"].rows, again.version, again.work.measured) == (3, first.version, 0)
    (model / "jori.json").write_text("{}")
    assert evaluate(made, out, *settings).version != first.version


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_a_qwen_runs_embedded_and_its_config_says_how_it_points(tmp_path, family):
    source = write_jsonl(tmp_path / "web.jsonl", [{"img_filename": "s.jpg", "bbox": [1, 1, 9, 9], "instruction": "Go"}])
    (tmp_path / "s.jpg").write_bytes(photo())
    model = f"models.default.name={tiny_model(tmp_path / 'model', family)}"
    manifest = evaluate(source, tmp_path / "out", model, "max_tokens=3")
    assert (manifest.stages[0].reasons, manifest.usage[0].output_tokens) == ({"cut_off": 1}, 3)
    assert {"qwen3_vl": "qwen3-vl", "qwen2_5_vl": "qwen2.5-vl"}[family] in manifest.evaluation.notes[0]


def test_source_output_and_checkpoint_may_be_on_s3(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    muirbench(tmp_path / "up/in", "A", "C")
    tiny_model(tmp_path / "up/model", "qwen3_vl")
    for file in storage.list_files(str(tmp_path / "up")):
        storage.write(bucket + file.path.removeprefix(str(tmp_path / "up")), storage.read(file.path))
    hosted, host = [], InProcess.host
    monkeypatch.setattr(InProcess, "host", lambda self, *given: hosted.append(given[1]) or host(self, *given))
    limits = "models.default.extra={mm_processor_kwargs: {size: {shortest_edge: 1024, longest_edge: 4096}}}"
    manifest = evaluate(f"{bucket}/in", f"{bucket}/out", f"models.default.name={bucket}/model", "max_tokens=2", limits)
    assert hosted == [f"{bucket}/model"]  # an actor may share no disk with the flow
    assert (manifest.tables["replies"].rows, manifest.usage[0].output_tokens) == (2, 4)


def test_an_answer_that_is_not_learned_is_no_key_and_thinking_is_no_part_of_one(tmp_path, server):
    rows = [quiz("hint", ["cat", "dog"], "B") | {"hint": "nan", "context": "It barks."}]
    for id, fields in (("wrong", {"loss": False}), ("thinks", {"reasoning_content": "No cat."})):
        turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "dog", **fields}]
        rows.append({"id": id, "messages": turns, "images": [f"{id}.jpg"]})
    kept = run_twins(write_source(tmp_path / "in", rows), tmp_path / "twins", "share=0").kept
    assert said(kept[0])[0].startswith("It barks.\n<image>")
    server.script = lambda call: "dog"
    manifest = evaluate(tmp_path / "twins", tmp_path / "out", *served(server))
    assert {row["id"]: row["score"] for row in read_table(tmp_path / "out", "replies")} == {"hint": 1, "thinks": 1}
    assert "no plain answer to score: 1." in " ".join([*manifest.evaluation.notes, *manifest.warnings])
