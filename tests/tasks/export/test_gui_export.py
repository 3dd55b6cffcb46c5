"""Exporting conversations with places, in the convention of the model being trained."""

import json
import random

import pytest
from PIL import Image

from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.schemas.conversations import CONVERSATIONS
from jori.tasks.data.coordinates.conventions import Convention, in_convention, mark, unmarked
from jori.tasks.data.images.load import smart_resize
from jori.tasks.export import write
from jori.tasks.recipes.gui.tables import GUI_KEPT
from tests.helpers import photo
from tests.tasks.export.test_export import conversation, read_jsonl, version


def kept(question, answer, size=(1920, 1080), image="s.png"):
    return conversation("one", f"<image>{question}", answer, images=[image], width=size[0], height=size[1])


def said(row):
    return [message["content"].removeprefix("<image>") for message in row["messages"]]


def export(output, format, *options, table="kept"):
    write.write_export(
        InProcess(), write.prepare_export(str(output), format, str(output.parent / "to"), table, *options)
    )
    return read_jsonl(output.parent / "to"), (output.parent / "to/README.md").read_text()


@pytest.fixture
def output(tmp_path):
    row = kept("Where?", mark([0.25, 0.5]), (640, 360)) | {"target": [0.25, 0.5]}
    return version(tmp_path / "out", GUI_KEPT, [row, row], images={"s.png": photo(640, 360, "PNG")})


@pytest.mark.parametrize(
    ("name", "point", "box"),
    [
        ("qwen3-vl", '{"point_2d": [500, 250]}', '{"bbox_2d": [0, 100, 500, 1000]}'),
        ("qwen2.5-vl", '{"point_2d": [966, 273]}', '{"bbox_2d": [0, 109, 966, 1092]}'),
    ],
)
def test_places_are_rewritten_wherever_they_stand(name, point, box):
    at, around, convention = mark([0.5, 0.25]), mark([0, 0.1, 0.5, 1]), Convention(name)
    assert said(in_convention(kept(f"What is at {around}?", at), convention)) == [f"What is at {box}?", f"[{point}]"]
    row = kept(unmarked(f"Type {at}"), f"drag({at}, {at})")
    assert said(in_convention(row, convention)) == [unmarked(f"Type {at}"), f"drag({point}, {point})"]
    assert said(row)[1] == f"drag({at}, {at})" and in_convention(row, Convention("0-1")) == row


def test_a_place_in_pixels_is_the_same_place_in_the_resized_image():
    rng = random.Random(0)
    for _ in range(500):
        size, point = (rng.randint(200, 4000), rng.randint(200, 4000)), [rng.random(), rng.random()]
        convention = Convention("qwen2.5-vl", rng.randint(200_000, 9_000_000))
        row = in_convention(kept("Where?", mark(point), size), convention)
        frame = row["width"], row["height"]
        assert frame == smart_resize(*frame, 28, 3136, convention.max_pixels)
        expected = [share * side for share, side in zip(point, frame, strict=True)]
        assert json.loads(said(row)[1])[0]["point_2d"] == pytest.approx(expected, abs=0.71)


def test_other_formats_default_to_the_stored_places(output):
    rows, card = export(output, "jsonl")
    assert said(rows[0])[1] == "<point>0.25, 0.5</point>" and "- Coordinates: 0-1." in card


def test_thousandths_leave_the_image_alone(output):
    rows, card = export(output, "ms-swift", "qwen3-vl")
    assert said(rows[0])[1] == '[{"point_2d": [250, 500]}]' and rows[0]["target"] == [0.25, 0.5]
    assert (output.parent / "to" / rows[0]["images"][0]).read_bytes() == (output / "s.png").read_bytes()
    assert "- Coordinates: qwen3-vl." in card and "MAX_PIXELS" not in card


@pytest.mark.parametrize(
    ("format", "limit"), [("llama-factory", "--image_max_pixels 100000"), ("ms-swift", "MAX_PIXELS=100000 ")]
)
def test_pixels_come_with_the_resized_image_and_the_trainers_limit(output, format, limit):
    rows, card = export(output, format, "qwen2.5-vl", 100_000)
    assert [said(row)[1] for row in rows] == ['[{"point_2d": [105, 112]}]'] * 2
    assert Image.open(output.parent / "to" / rows[0]["images"][0]).size == (420, 224)
    assert "- Coordinates: qwen2.5-vl." in card and limit in card


def test_a_row_whose_image_the_trainer_would_refuse_is_left_out(tmp_path):
    rows = [kept("Where?", mark([0.5, 0.5]), (56, 56)), kept("Where?", mark([0.5, 0.5]), (8000, 41), "thin.png")]
    images = {"s.png": photo(56, 56, "PNG"), "thin.png": photo(8000, 41, "PNG")}
    rows, card = export(version(tmp_path / "out", GUI_KEPT, rows, images=images), "ms-swift", "qwen2.5-vl")
    assert [(tmp_path / "to" / row["images"][0]).read_bytes() for row in rows] == [images["s.png"]]
    assert "would resize again, or refuse: 1" in card


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("llama-factory", (), "needs --coordinates.*qwen3-vl.*qwen2.5-vl.*0-1"),
        ("ms-swift", (), "needs --coordinates"),
        ("jsonl", ("pixels",), "no coordinates 'pixels'.*qwen3-vl"),
        ("jsonl", ("qwen3-vl", 100_000), "only to qwen2.5-vl"),
        ("jsonl", ("qwen2.5-vl", 0), "3,136 to 12,845,056"),
        ("jsonl", ("qwen2.5-vl", 20_000_000), "3,136 to 12,845,056"),
    ],
)
def test_a_missing_or_wrong_choice_is_refused_before_anything_is_written(output, format, options, message):
    with pytest.raises(UserError, match=message):
        export(output, format, *options)
    assert not (output.parent / "to").exists()


def test_tables_of_other_flows_are_untouched(tmp_path):
    output = version(tmp_path / "out", CONVERSATIONS, [kept("Where?", mark([0.5, 0.5]), image="a.jpg")])
    rows, card = export(output, "ms-swift")
    assert said(rows[0])[1] == mark([0.5, 0.5]) and "Coordinates" not in card
    with pytest.raises(UserError, match="for conversations with places"):
        export(output, "ms-swift", "qwen3-vl")
