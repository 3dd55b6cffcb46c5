"""Near copies within a run, in the recipes that look for them on request."""

from tests import reasoning_runs
from tests.helpers import article, document, write_jsonl
from tests.model_server import ModelServer
from tests.pictures import encoded, scaled, scene
from tests.plugin_runs import rows, run_here, verdicts


def write_images(folder):
    folder.mkdir(exist_ok=True)
    for name, image in {"big": scene(1), "half": scaled(scene(1), 0.5), "other": scene(2)}.items():
        (folder / f"{name}.jpg").write_bytes(encoded(image, "JPEG"))


def test_a_logo_is_repeated_in_whatever_size(tmp_path):
    write_images(tmp_path)
    posts = [document(name, article(name), [f"{name}.jpg"]) for name in ("big", "half", "other")]
    source = write_jsonl(tmp_path / "posts.jsonl", posts)
    plain = run_here("interleaved", source, tmp_path / "out", "images.max_repeats=1")
    tuned = plain.tune({"images.near_copies": True})
    output = run_here("interleaved", source, tmp_path / "out", "images.max_repeats=1", "images.near_copies=true")
    assert len(rows(plain)) == 3 and [row["id"] for row in rows(output)] == ["other"]
    assert tuned.stages == output.manifest.stages


def test_gui_keeps_one_of_the_same_questions_on_copies_of_a_screenshot(tmp_path):
    write_images(tmp_path)
    asked = {"a": ("half", 0.5, "Open it"), "b": ("big", 0.502, "open  it"), "elsewhere": ("half", 0.7, "Open it")}
    asked |= {"another": ("half", 0.5, "Shut it"), "other": ("other", 0.5, "Open it"), "c": ("big", 0.5, "Open it")}
    samples = [
        {"id": id, "image": f"{image}.jpg", "point": [x, 0.5], "instruction": text}
        for id, (image, x, text) in asked.items()
    ]
    source, settings = write_jsonl(tmp_path / "data.jsonl", samples), ["cross_check.enabled=false", "shard_mb=0.001"]
    output = run_here("gui", source, tmp_path / "out", *settings, "dedup.near_copies=true")
    assert verdicts(output) == dict.fromkeys("ac", ("dedup", "near_copy"))
    assert rows(output, "rejected")[0]["detail"].startswith("It repeats b,")
    assert output.tune().stages == output.manifest.stages
    assert len(rows(run_here("gui", source, tmp_path / "plain", *settings))) == 6


def test_reasoning_asks_about_one_copy_of_a_photo(tmp_path):
    source = reasoning_runs.write_photos(tmp_path / "in", 2)
    for number, factor in enumerate((0.5, 1)):
        (tmp_path / f"in/photos/{number}.jpg").write_bytes(encoded(scaled(scene(1), factor), "JPEG"))
    with ModelServer(reasoning_runs.script(), reasoning_runs.MODELS) as server:
        settings, runner = reasoning_runs.servers(server), reasoning_runs.WithScriptedLocalModels()
        output = run_here("reasoning", source, tmp_path / "out", *settings, "dedup.near_copies=true", runner=runner)
    assert verdicts(output)["p0"] == ("image", "near_copy")
    assert {row["image_id"] for row in rows(output, "problems")} == {"p1"}
    assert len(list((tmp_path / "out/cache/studies").iterdir())) == 1
