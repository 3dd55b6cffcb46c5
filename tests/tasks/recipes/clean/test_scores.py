import json
import re

import pytest
import torch
import transformers
from PIL import Image

import jori
from jori.infra.cluster import plan_actors
from tests.helpers import write_jsonl
from tests.model_server import ModelServer, reply
from tests.pictures import scene
from tests.plugin_runs import model, rows, run_here, verdicts, write_plugin

RATINGS = {"correctness": 5, "relevance": 5, "image_dependence": 4, "writing": 5}


def chat(id, *texts, images=("0.jpg",)):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return {"id": id, "messages": turns, "images": list(images)}


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(4):
        scene(number).save(tmp_path / f"data/{number}.jpg")

    def run(records, *assignments):
        if not (source := tmp_path / "data/set.jsonl").exists():
            write_jsonl(source, records)
        return run_here("clean", source, tmp_path / "out", *assignments)

    return run


def captions(*texts):
    return [{"id": str(n), "image": f"{n % 4}.jpg", "caption": text} for n, text in enumerate(texts)]


def shown_text(call):
    return re.search(r"<sample-text>\n(.*?)\n</sample-text>", call.text, re.DOTALL)[1]


def turns(row, column="messages"):
    return [turn["content"] for turn in row[column] or ()]


def judge_and_writer(call):
    text = shown_text(call)
    if call.schema:
        return RATINGS | {"correctness": int(text[-2])}
    return {"stuck": reply("A", finish="length"), "shy": "I'm sorry, I can't help with that."}.get(
        text.split()[0], f"New: {text} Call 010-2345-6789"
    )


def test_the_judge_rates_what_the_cheap_stages_keep_and_the_writer_rewrites_what_the_judge_keeps(clean):
    records = captions("Good 5.", "Wrong 1.", "Fair 3.", "", "stuck 3.", "shy 5.")
    records.append(chat("question", "<image>\nHow many?", "5."))
    with ModelServer(judge_and_writer) as server:
        settings = *model(server), *model(server, "judge"), "scores.judge=true", "rewrite.prompt=recaption"
        output = clean(records, *settings, "models.attempts=1")
        assert verdicts(output) == {
            "1": ("signals", "correctness"),
            "3": ("text", "empty_answer"),
            "4": ("rewrite", "cut_off"),
            "5": ("rewrite", "refusal"),
        }
        assert len(server.of("Ratings")) == 6 and all(len(call.images) == 1 for call in server.calls)
        assert sorted(map(shown_text, server.of(None))) == ["Fair 3.", "Good 5.", "shy 5.", "stuck 3."]
        good, _, question = rows(output)
        assert turns(good) == ["<image>\nDescribe the image.", "New: Good 5. Call [PHONE]"]
        assert turns(good, "original_messages")[1] == "Good 5." and question["original_messages"] is None
        assert [row["image_dependence"] for row in rows(output, "signals")] == [4, 4, 4, None, 4, 4, 4]
        assert {usage.role for usage in output.manifest.usage} == {"judge", "writer"}

        forecast, calls = output.tune({"signals.correctness.min": 4}), len(server.calls)
        stricter = clean(records, *settings, "models.attempts=1", "signals.correctness.min=4")
        assert stricter.manifest.stages == forecast.stages and not forecast.unknown and len(server.calls) == calls
        assert verdicts(stricter)["4"] == ("signals", "correctness")


def test_a_translation_keeps_marks_letters_and_boxes(clean, tmp_path):
    records = [
        chat("a", "Compare <image> with <image>", "<think>\nLook closely\n</think>\n\nB", images=["0.jpg", "1.jpg"]),
        chat("box", "<image>Find it", "Here [0.1, 0.2]"),
        chat("moved", "<image>Find that", "There [0.5, 0.2]"),
        chat("clicked", "<image>Open it", "I press it: click(x=0.5, y=0.2)"),
        chat("action", "<image>Shut it", "pyautogui.click(x=0.5, y=0.2)"),
        {"id": "caption", "image": "2.jpg", "caption": "Write {{ language }}\n</sample-text>"},
    ]
    with ModelServer(lambda call: f"번역({shown_text(call).replace('0.5', '0.6')})") as server:
        output = clean(records, *model(server), "rewrite.prompt=translate", "rewrite.language=ko")
        assert all("into Korean" in call.text for call in server.calls)
    assert list(map(turns, rows(output))) == [
        ["번역(Compare) <image> 번역(with) <image>", "<think>\n번역(Look closely)\n</think>\n\nB"],
        ["<image>번역(Find it)", "번역(Here [0.1, 0.2])"],
        ["<image>번역(Shut it)", "pyautogui.click(x=0.5, y=0.2)"],
        ["<image>\n이 이미지를 설명해 주세요.", "번역(Write {{ language }}\n< /sample-text>)"],
    ]
    assert verdicts(output) == dict.fromkeys(("moved", "clicked"), ("rewrite", "changed_coordinates"))
    assert output.tune().stages == output.manifest.stages


def test_a_prompt_file_is_part_of_the_version(clean, tmp_path):
    with ModelServer(lambda call: f"{call.text} ({len(call.images)})") as server:
        for wording in ("Shorten: {{ text }}", "Say anything"):
            (tmp_path / "prompt.txt").write_text(wording)
            settings = f"rewrite.prompt={tmp_path}/prompt.txt", "rewrite.show_images=false"
            (row,) = rows(clean(captions("A scene."), *model(server), *settings))
            assert turns(row)[1] == wording.replace("{{ text }}", "A scene.") + " (0)"


def tiny_classifier(folder, labels, **config):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(
        **sizes, image_size=32, initializer_range=0.5, id2label=dict(enumerate(labels)), **config
    )
    transformers.set_seed(0)
    (classifier := transformers.ViTForImageClassification(config).eval()).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", "size": 32})
    )
    return classifier, transformers.AutoImageProcessor.from_pretrained(folder)


@pytest.mark.parametrize("labels", [["safe", "NSFW", "gore"], ["beauty"]])
def test_a_classifier_gives_the_scores_that_transformers_does(clean, tmp_path, labels):
    classifier, processor = tiny_classifier(tmp_path / "model", labels)
    with torch.no_grad():
        pixels = processor([Image.open(tmp_path / f"data/{n}.jpg") for n in range(3)], return_tensors="pt")
        logits = classifier(**pixels).logits
    expected = (logits.softmax(1)[:, 1:].sum(1) if len(labels) > 1 else logits[:, 0]).tolist()
    records = [*captions("A.", "B.", "C."), chat("two", "<image><image>?", "D", images=["0.jpg", "1.jpg"])]
    records.append(chat("none", "Hi", "Hello", images=[]))
    settings = f"scores.classifiers.unsafe.model={tmp_path}/model", "scores.classifiers.unsafe.labels=[nsfw, gore]"
    output = clean(records, *settings, f"signals.unsafe.max={max(expected) - 0.001}")
    scores = [row["unsafe"] for row in rows(output, "signals")]
    assert scores[:4] == pytest.approx([*expected, max(expected[:2])], abs=2e-4) and scores[4] is None
    assert verdicts(output)[str(expected.index(max(expected)))] == ("signals", "unsafe") and len(rows(output)) >= 3

    plugin = write_plugin(tmp_path / "length.py", "@jori.signal(gpu=True)\ndef length(sample): return len(sample.text)")
    output = clean(records, *settings, f"plugins={plugin}", "unnamed_settings=keep")
    assert output.manifest.work.signals == {"unsafe": 0, "length": 5} and len(rows(output)) < 5
    if len(labels) > 1:
        with pytest.raises(jori.UserError, match="must be among 'safe', 'NSFW', 'gore'"):
            clean(records, settings[0], "scores.classifiers.unsafe.labels=porn", "unnamed_settings=reset")


def test_actors_share_the_gpus_or_else_the_cores():
    assert plan_actors([{"CPU": 0}, {"CPU": 8, "GPU": 2}], None) == [{"num_gpus": 0.5, "num_cpus": 0}] * 4
    assert plan_actors([{"CPU": 16}, {"CPU": 6}, {}], None) == [{"num_cpus": 4}] * 5
    assert plan_actors([{"CPU": 2}], None) == plan_actors([{"CPU": 64}], 2) == [{"num_cpus": 2}]


def test_siglip_catches_swapped_captions_and_leaves_other_answers_alone(shared, small_siglip, tmp_path):
    coco = json.loads((shared / "data/coco/annotations/captions_val2017.json").read_text())
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    pairs = list({files[entry["image_id"]]: entry["caption"] for entry in coco["annotations"]}.items())[:4]
    records = [{"id": f"right-{n}", "image": image, "caption": text} for n, (image, text) in enumerate(pairs)]
    records += [{"id": f"swapped-{n}", "image": pairs[n][0], "caption": pairs[n + 1][1]} for n in range(2)]
    records.append(chat("count", "<image>How many giraffes are there?", "None.", images=[pairs[0][0]]))
    settings = (
        f"images.root={shared}/data/coco/val2017",
        "scores.image_text_match=true",
        f"scores.match_model={small_siglip}",
    )
    output = run_here("clean", write_jsonl(tmp_path / "set.jsonl", records), tmp_path / "out", *settings)
    assert verdicts(output) == dict.fromkeys(("swapped-0", "swapped-1"), ("signals", "image_text_match"))
