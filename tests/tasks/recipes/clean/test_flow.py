import json
import random
import shutil
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jori
from jori.flows.unnamed_settings import resolve_settings
from jori.infra import storage
from jori.infra.runner import InProcess
from jori.tasks.engine import garbage
from jori.tasks.export.formats import FORMATS, TRAINERS
from jori.tasks.export.write import export_table
from tests import subflows
from tests.gui_runs import run_gui, sample, write_samples
from tests.helpers import EXAMPLE, article, write_jsonl
from tests.pictures import chart, encoded, scaled, scene, undecodable_jpeg
from tests.plugin_runs import rows, run_here, verdicts
from tests.tasks.training.data_inputs import model_folder
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

CAPTIONS = EXAMPLE.parent / "captions.jsonl"
LONG = article(1, 2)


def llava(id, *texts, image="0.jpg", **fields):
    turns = [{"from": ("human", "gpt")[place % 2], "value": text} for place, text in enumerate(texts)]
    return {"id": id, "conversations": turns, **({"image": image} if image else {}), **fields}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(4):
        scene(number).save(tmp_path / f"data/{number}.jpg", quality=92)
    scaled(scene(0), 0.6).save(tmp_path / "data/copy.webp", quality=75)
    return tmp_path / "data"


@pytest.fixture
def clean(data, tmp_path):
    def run(records, *assignments, output="out", **options):
        (data / "set.json").write_text(json.dumps(records))
        return run_here("clean", data / "set.json", tmp_path / output, *assignments, **options)

    return run


def exported(output, format, to, **options):
    export_table(lambda _: nullcontext(InProcess()), output.path, format, str(to), **options)
    return [json.loads(line) for file in sorted(to.glob("data/*.jsonl")) for line in file.read_text().splitlines()]


def test_the_example_gives_each_row_its_verdict(tmp_path):
    output = run_here("clean", CAPTIONS, tmp_path / "out")
    assert verdicts(output) == {
        "copy-of-bicycle": ("dedup", "duplicate"),
        "missing-image": ("images", "missing_image"),
        "cut-short-image": ("images", "broken_image"),
        "icon": ("images", "too_small"),
        "blank": ("images", "blank_image"),
        "empty": ("text", "empty_answer"),
        "file-name": ("text", "file_name"),
        "loop": ("text", "loop"),
        "refusal": ("text", "refusal"),
    }
    kept = {row["id"]: [turn["content"] for turn in row["messages"]] for row in rows(output)}
    assert kept["bicycle"] == ["<image>\nDescribe the image.", "A red bicycle stands on the grass beside a river."]
    assert kept["stew"][0] == "<image>\n이 이미지를 설명해 주세요." and kept["tomatoes-with-contact"][1].endswith(
        "[PHONE]."
    )
    assert "IMG_2041.JPG" in storage.read(f"{output.path}/{output.manifest.report}").decode()
    korean = run_here("clean", CAPTIONS, tmp_path / "korean", "text.language=ko")
    assert [row["id"] for row in rows(korean)] == ["stew", "tea"]


def test_rows_that_cannot_be_trained_on_go_and_long_images_stay(clean, data):
    scene(5, (400, 6000)).save(data / "long.jpg")
    scene(6, (3000, 40)).save(data / "strip.jpg")
    (data / "padded.jpg").write_bytes((data / "1.jpg").read_bytes()[:5000] + bytes(90_000))
    (data / "garbled.jpg").write_bytes(undecodable_jpeg())
    output = clean(
        [
            llava("screenshot", "<image>\nWhat is it?", "A page.", image="long.jpg"),
            llava("no-image", "What is two and two?", "4", image=None),
            llava("strip", "<image>\nWhat is it?", "A line.", image="strip.jpg"),
            llava("garbled", "<image>\nWhat is it?", "A scene.", image="garbled.jpg"),
            llava("marks", "<image><image>\nWhich?", "The first."),
            llava("unanswered", "<image>\nWhat is it?"),
            llava("blank-answer", "<image>\nWhat is it?", "A cat.", "And its colour?", " \n"),
            llava("outside", "<image>\nWhat is it?", "A file.", image="../../secret.png"),
            {"id": "pair", "prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
            7,
            llava("padded", "<image>\nWhat is it?", "A scene.", image="padded.jpg", split="train"),
            llava("held-out", "<image>\nWhat is it?", "A scene.", split="test"),
        ]
    )
    assert [row["id"] for row in rows(output)] == ["screenshot", "no-image"]
    assert verdicts(output) == {
        "strip": ("images", "extreme_aspect"),
        "garbled": ("images", "broken_image"),
        "padded": ("images", "broken_image"),
        "held-out": ("read", "test_split"),
        "marks": ("read", "image_count_mismatch"),
        "unanswered": ("read", "no_answer"),
        "blank-answer": ("text", "empty_answer"),
        "outside": ("images", "outside_root"),
        "pair": ("read", "preference_pair"),
        "set.json:10": ("read", "not_an_object"),
    }


def test_a_duplicate_matches_in_both_images_and_text(clean, data):
    chart([50, 120, 80]).save(data / "bars.png")
    chart([50, 100, 80]).save(data / "other-bars.png")
    template = f"<image>\n{LONG}\nIs the {{}} red?"
    output = clean(
        [
            llava("smaller-copy", "<image>\nTell me about it.", LONG, image="copy.webp"),
            llava("original", "<image>\nTell me about it.", LONG),
            llava("other-spelling", "tell me  about it <image>", LONG.upper()),
            llava("other-image", "<image>\nTell me about it.", LONG, image="1.jpg"),
            llava("other-question", "<image>\nWhat else?", LONG),
            llava("long", "<image>\nGo on.", LONG, image="2.jpg"),
            llava("long-edited", "<image>\nGo on.", f"{LONG} 끝", image="2.jpg"),
            *(llava(f"template-{name}", template.format(name), "Yes") for name in ("car", "door")),
            *(llava(f"box-{x}", "<image>\nWhere is a dog?", f"[0.{x}, 0.2, 0.8, 0.9]") for x in (1, 3)),
            *(llava(f"sum{sign}", f"<image>\nWhat is x {sign} 0?", "5") for sign in "+-"),
            *(
                llava(name, "<image>\nWhich bar is highest?", "B", image=f"{name}.png")
                for name in ("bars", "other-bars")
            ),
            llava("in-order", "<image><image>Which is first?", "Left", image=["0.jpg", "1.jpg"]),
            llava("swapped", "<image><image>Which is first?", "Left", image=["1.jpg", "0.jpg"]),
        ]
    )
    found = {row["id"]: row["duplicate_of"] for row in rows(output, "rejected")}
    assert found.pop("smaller-copy") == found.pop("other-spelling") == "original"
    assert found in ({"long": "long-edited"}, {"long-edited": "long"})


def test_shards_and_workers_change_no_row_and_tune_agrees_with_the_run(data, tmp_path):
    rng = random.Random(0)
    names, answers = (
        ["0.jpg", "1.jpg", "copy.webp", "lost.jpg"],
        ["", "Red", "Blue and green", "I can't help with that."],
    )
    records = [llava(n % 90, f"<image>\nQ{n % 3}", rng.choice(answers), image=rng.choice(names)) for n in range(120)]
    source = write_jsonl(data / "set.jsonl", records)
    whole = run_here("clean", source, tmp_path / "whole", runner=InProcess(1))
    cut = run_here("clean", source, tmp_path / "cut", "shard_mb=0.002", runner=InProcess(5))
    assert rows(whole, "signals") == rows(cut, "signals") and rows(whole) == rows(cut)
    usable = [row for row in records if row["image"] != "lost.jpg" and row["conversations"][1]["value"] in answers[1:3]]
    assert len(rows(whole)) == len({(str(row["conversations"]), row["image"] == "1.jpg") for row in usable})

    changes = "text.max_refusals=null", "text.min_answer_chars=4", "images.min_side=200"
    before = storage.list_files(whole.path)
    forecast = whole.tune(assignments=changes)
    assert storage.list_files(whole.path) == before
    again = run_here("clean", source, tmp_path / "whole", *changes)
    assert again.manifest.stages == forecast.stages != whole.manifest.stages and again.manifest.work.measured == 0
    with pytest.raises(jori.UserError, match=r"text\.language"):
        again.tune({"text.language": "ko"})


def test_personal_data_is_nowhere_in_the_output_and_the_rest_is_untouched(clean, data, tmp_path):
    shutil.copy(data / "1.jpg", data / "010-2345-6789.jpg")
    call = {"type": "function", "function": {"name": "mail", "arguments": '{"to": "kim@example.com"}'}}
    odd = "  Cafe\u0301\r\n<image> \t"
    records = [
        llava("kim@example.com", "<image>\n전화번호는?", "010-2345-6789입니다.", author={"phone": "010-2345-6789"}),
        llava("refused", "<image>\nCall 010-2345-6789", "I can't help with that."),
        {"id": "call", "messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]},
        llava("odd", odd, " As it\r\nwas. ", source="x", question="Asked elsewhere"),
    ]
    output = clean(records)
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    contents = [
        str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()
        for path in written
    ]
    assert not [content for content in contents if b"2345-6789" in content or b"kim@" in content]
    first, _, last = rows(output)
    assert first["messages"][1]["content"] == "[PHONE]입니다." and json.loads(first["metadata"]) == {
        "author": {"phone": "[PHONE]"}
    }
    assert [turn["content"] for turn in last["messages"]] == [odd, " As it\r\nwas. "]
    assert json.loads(last["metadata"]) == {"source": "x", "question": "Asked elsewhere"}

    (named,) = rows(clean([llava("a", "<image>", "A scene.", image="010-2345-6789.jpg")], output="named"))
    assert named["images"][0].startswith("images/")
    unmasked = clean(records, "pii.enabled=false", output="unmasked")
    assert rows(unmasked)[0]["id"] == "kim@example.com" and not unmasked.manifest.traits["kept"].pii_masked
    partly = clean(records, "pii.tokens.phone=null")
    assert "010-2345-6789입니다." in str(rows(partly)) and "kim@" not in str(rows(partly))
    exported(partly, "jsonl", tmp_path / "export")
    assert (
        "turned off for these kinds of personal data, which may occur anywhere: phone."
        in (tmp_path / "export/README.md").read_text()
    )


def test_embedded_images_with_several_captions_are_stored_once_and_survive_gc(tmp_path, monkeypatch):
    records = [
        {"image": {"bytes": encoded(scene(n), "JPEG")}, "caption": [f"Scene {n}.", "Blurred colours."]}
        for n in range(3)
    ]
    pq.write_table(pa.Table.from_pylist([{"image": None, "caption": ["None."]}, *records]), tmp_path / "set.parquet")
    output = run_here("clean", tmp_path / "set.parquet", tmp_path / "out", "caption_prompt=Caption it")
    monkeypatch.setattr(garbage, "SPARED_SECONDS", -1)
    garbage.find_garbage(output.path, delete=True)
    kept = rows(output)
    assert [row["id"] for row in kept] == [f"set.parquet:{n}#{part}" for n in (2, 3, 4) for part in (1, 2)]
    assert kept[0]["messages"][0]["content"] == "<image>\nCaption it" and kept[0]["images"] == kept[1]["images"]
    assert [Image.open(tmp_path / "out" / row["images"][0]).tobytes() for row in kept[::2]] == [
        Image.open(pa.BufferReader(record["image"]["bytes"])).tobytes() for record in records
    ]
    assert output.tune().stages == output.manifest.stages and len(list((tmp_path / "out/cache/copies").iterdir())) == 1


def test_an_image_mark_in_the_caption_prompt_hides_no_duplicate(clean, tmp_path):
    records = [{"id": "a", "image": "0.jpg", "caption": "A field."}]
    first = clean(records, "caption_prompt=<image> Caption it.")
    assert rows(first)[0]["messages"][0]["content"] == "<image>\nCaption it."
    assert verdicts(clean(records, f"dedup.against=[{first.path}]", output="next")) == {"a": ("dedup", "duplicate")}


def test_the_place_in_img2datasets_exif_is_not_carried(clean):
    exif = json.dumps({"Image Make": "Canon", "GPS GPSLatitude": "[37, 33, 59]"})
    (row,) = rows(clean([{"ID": 7, "image": "0.jpg", "caption": "A field.", "exif": exif}]))
    assert row["id"] == "7"
    assert json.loads(row["metadata"]) == {"exif": '{"Image Make": "Canon"}'}


def test_each_caption_of_a_record_has_its_own_details_and_no_image_mark(clean):
    sentences = [{"raw": "<image>\nA field.", "sentid": 1}, {"raw": "An <image> tag.", "sentid": 2}]
    kept = rows(clean([{"image": "0.jpg", "sentences": sentences}]))
    assert [row["messages"][1]["content"] for row in kept] == ["A field.", "An <image> tag."]
    assert [json.loads(row["metadata"]) for row in kept] == [{"caption_info": [{"sentid": n}]} for n in (1, 2)]


def test_a_pair_whose_sides_differ_only_in_personal_data_is_none(clean):
    pair = llava("a", "<image>\nWhose?", chosen="kim@example.com", rejected="lee@example.com")
    assert verdicts(clean([pair])) == {"a": ("read", "no_pair")}


def test_a_file_that_is_no_image_has_no_size(clean, data):
    (data / "page.jpg").write_text("<html>Not found</html>")
    output = clean([{"image": name, "caption": "A field."} for name in ("0.jpg", "page.jpg")])
    assert [row["shorter_side"] is None for row in rows(output, "signals")] == [False, True]


def test_preference_pairs_stay_pairs(clean, tmp_path):
    def pair(id, chosen, rejected):
        sides = {"chosen": {"from": "gpt", "value": chosen}, "rejected": {"from": "gpt", "value": rejected}}
        return llava(id, "<image>\nHi", "Hello.", "Colour?", **sides)

    pairs = [pair("a", "Red", "I can't help with that."), pair("b", "Red", "Blue"), pair("c", "Red", "Blue")]
    output = clean([*pairs, pair("d", "I can't help with that.", "Red"), llava("e", "<image>\nHi", "Hello.")])
    assert verdicts(output) == {"c": ("dedup", "duplicate"), "d": ("text", "refusal"), "e": ("read", "no_pair")}
    assert output.manifest.traits["kept"].kind == "preferences"
    row = exported(output, "llama-factory", tmp_path / "export")[1]
    assert (len(row["messages"]), row["chosen"]["content"], row["rejected"]["content"]) == (3, "Red", "Blue")
    assert exported(output, "ms-swift", tmp_path / "swift")[1]["rejected_response"] == "Blue"


def test_another_flows_kept_rows_keep_their_columns_and_their_meaning(tmp_path):
    run_gui(
        write_samples(tmp_path / "screens", [sample("a"), sample("b", (0.2, 0.7))]),
        tmp_path / "gui",
        None,
        "cross_check.enabled=false",
    )
    gui, cleaned = jori.open(tmp_path / "gui"), run_here("clean", tmp_path / "gui", tmp_path / "clean")
    assert cleaned.manifest.traits["kept"].verifiable and len(rows(cleaned)) == 2
    exports = (
        exported(output, "ms-swift", tmp_path / output.manifest.version, coordinates="qwen3-vl")
        for output in (gui, cleaned)
    )
    for before, after in zip(*exports, strict=True):
        assert before.items() <= after.items()

    documents = run_here("interleaved", EXAMPLE, tmp_path / "documents")
    again = run_here("clean", documents.path, tmp_path / "again")
    assert rows(again) == rows(documents) and again.manifest.traits["kept"].kind == "documents"
    with pytest.raises(jori.UserError, match="are both"):
        run_here("clean", again.path, again.path)


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([{"picture_of": "0.jpg", "words": "A cat."}], [], "Its fields are: picture_of, words. Name them"),
        ([{"image": "0.jpg", "question": "What?", "answers": ["A cat."]}], [], "also --set columns.question"),
        ([{"image": "0.jpg", "caption": "A cat."}], ["columns.text=titel"], "has no field titel"),
        ([{"image": "0.jpg", "caption": "A cat."}], ["text.language=xx"], "text.language cannot be"),
        ([{"image": "0.jpg", "caption": "A cat."}], ["signals.image_text_match.min=0"], "must be turned on"),
        ([{"image": "0.jpg", "caption": "A cat."}], ["scores.judge=true"], "No model is set for the judge"),
        ([{"image": "0.jpg", "caption": "A cat."}], ["rewrite.prompt=absent.txt"], "does not exist"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(clean, tmp_path, records, settings, message):
    with pytest.raises(jori.UserError, match=message):
        clean(records, *settings)
    assert not storage.list_files(str(tmp_path / "out"))


def test_every_export_takes_it_and_a_pipeline_trains_on_it(tmp_path, monkeypatch):
    train = {"model": model_folder("qwen3_vl"), "steps": 1, "packs_a_step": 1, "held_out.share": 0}
    chosen = resolve_settings(
        "pipeline", str(CAPTIONS), str(tmp_path / "out"), settings={"curate.clean": {}, "train": train}
    )
    subflows.run_here(monkeypatch, [], "pipeline", CAPTIONS, tmp_path / "out", chosen)
    training = jori.open(tmp_path / "out/train").manifest.training
    assert [(data.flow, data.rows) for data in training.datasets] == [("clean", 9)] and training.loss > 0
    for format in {*FORMATS, *TRAINERS}:
        assert (
            export_table(
                lambda _: nullcontext(InProcess()), training.datasets[0].source, format, str(tmp_path / format)
            ).rows
            == 9
        )
