"""The gui flow never reads a file by a convention that the file contradicts."""

import json
import random

import pytest

from jori.infra.errors import UserError
from tests.gui_runs import run_gui, screenshot
from tests.helpers import write_jsonl
from tests.tasks.evaluation.test_screens import HEIGHT, WIDTH, elements, written
from tests.tasks.recipes.gui.test_layouts import talk, tool

ROWS = {
    "jori": lambda box: {"image": "app/s.png", "instruction": "Save", "box": box},
    "gta1": lambda box: talk("Save", "", image="app/s.png", bbox=box),
    "scalecua": lambda box: talk("Find <ref>Save</ref>", f"<box>[{box}]</box>", image="app/s.png"),
    "groundcua": lambda box: {"platform": "app", "id": "s", "instruction": "Save", "bbox": box},
    "aguvis": lambda box: talk("Save", f"pyautogui.click(x={box[0]}, y={box[1]})", image="app/s.png"),
    "jedi": lambda box: talk("Save", tool(action="left_click", coordinate=box[:2]), image="app/s.png"),
}
SPACES = {"jori": "0-1", "gta1": "0-1000", "scalecua": "0-1000", "groundcua": "pixels", "aguvis": "0-1"}


@pytest.fixture
def run(tmp_path):
    screenshot(tmp_path / "in/app/s.png", (WIDTH, HEIGHT))

    def run(rows, *settings):
        write_jsonl(tmp_path / "in/rows.jsonl", rows)
        return run_gui(tmp_path / "in", tmp_path / "out", None, "cross_check.enabled=false", *settings)

    return run


def rows_of(layout, count, space, box="xyxy", seed=0):
    return [ROWS[layout](written(element, space, box)) for element in elements(random.Random(seed), count)]


@pytest.mark.parametrize(
    ("layout", "space", "box"),
    [
        *[(layout, SPACES[layout], "xywh") for layout in ("jori", "gta1", "scalecua", "groundcua")],
        *[(layout, "pixels", "xyxy") for layout in ("jori", "gta1", "scalecua", "aguvis")],
        *[(layout, space, "xyxy") for layout in ("gta1", "groundcua") for space in ("0-1", "0-100")],
        ("groundcua", "0-1000", "xyxy"),
    ],
)
def test_another_convention_is_refused_wherever_it_starts(run, layout, space, box):
    usual, other = rows_of(layout, 150, SPACES[layout], seed=1), rows_of(layout, 100, space, box)
    assert len(run(usual).kept) == 150
    for rows in (other, usual + other):
        with pytest.raises(UserError, match=r"unclear.*dataset\.space.*dataset\.box"):
            run(rows)
    kept = run(other, f"dataset.space={space}", f"dataset.box={box}").kept
    true = [written(element, "0-1", "xyxy") for element in elements(random.Random(0), 100)]
    for row, corners in zip(kept, true, strict=True):
        assert row["target"] == pytest.approx(corners[: len(row["target"])], abs=1e-3)


def test_jedi_in_pixels_of_the_screenshot_that_was_not_resized(run):
    rows = [ROWS["jedi"](element) for element in elements(random.Random(0), 100)]
    with pytest.raises(UserError, match="in the space resized, it leaves the screen"):
        run(rows, "dataset.max_pixels=1000000")


def test_scattered_bad_labels_cost_only_themselves(run):
    rows = rows_of("groundcua", 200, "pixels")
    for index, box in ((20, [2500, 10, 2550, 40]), (120, [0.1, 0.2, 0.3, 0.4]), (150, [650, 440, 600, 400])):
        rows[index] = ROWS["groundcua"](box)
    result = run(rows)
    assert len(result.kept) == 198
    assert sorted(row["reason"] for row in result.rejected) == ["invalid_label", "off_screen"]


def test_a_stated_size_that_is_not_the_screenshots(run):
    rows = [ROWS["jori"]([100, 60, 200, 120]) | {"img_size": [WIDTH // 2, HEIGHT // 2]}]
    with pytest.raises(UserError, match=r"has 1000×600 pixels, though it has 2000×1200.*stated-size"):
        run(rows, "dataset.space=pixels")
    assert run(rows, "dataset.space=stated-size").kept[0]["target"] == pytest.approx([0.1, 0.1, 0.2, 0.2])


@pytest.mark.parametrize(
    "row",
    [
        {"img_filename": "other.png", "instruction": "Save", "img_size": [WIDTH, HEIGHT], "ui_type": "icon"},
        {"image_path": "other.png", "instruction": "Save", "grounding_type": "basic"},
        {"image_path": "other.png", "prompt_to_evaluate": "Save", "element_type": "text"},
    ],
)
def test_a_benchmark_is_not_taken_for_groundcua(tmp_path, row):
    screenshot(tmp_path / "in/app/s.png")
    (tmp_path / "in/rows.json").write_text(json.dumps([row | {"platform": "app", "id": "s", "bbox": [10, 10, 50, 50]}]))
    with pytest.raises(UserError, match="in no GUI layout"):
        run_gui(tmp_path / "in", tmp_path / "out", None, "cross_check.enabled=false")
