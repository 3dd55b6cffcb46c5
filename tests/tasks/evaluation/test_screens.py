"""How `evaluate` settles the coordinate convention of a file."""

import random

import pytest

from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.tasks.evaluation.setup import set_up
from tests.gui_runs import screenshot
from tests.helpers import read_table, write_jsonl
from tests.model_server import ModelServer
from tests.tasks.evaluation.test_flow import echo, evaluate, prepare, scores, served

POINTS = "gui.coordinates=qwen3-vl"
WIDTH, HEIGHT = 2000, 1200
ROWS = {
    "screenspot-v2": lambda box, text: {"img_filename": "s.png", "bbox": box, "instruction": text},
    "screenspot-pro": lambda box, text: ROWS["screenspot-v2"](box, text) | {"ui_type": "icon"},
    "osworld-g": lambda box, text: {
        "image_path": "s.png",
        "box_type": "bbox",
        "box_coordinates": box,
        "instruction": text,
    },
    "ui-vision": lambda box, text: {"image_path": "s.png", "bbox": box, "prompt_to_evaluate": text},
    "mmbench-gui": lambda box, text: {
        "image_path": "web/s.png",
        "bbox": box,
        "instruction": text,
        "platform": "web",
        "grounding_type": "basic",
    },
}


@pytest.fixture(scope="module")
def server():
    with ModelServer(echo) as server:
        yield server


@pytest.fixture
def run(tmp_path, server):
    def run(rows, *settings, size=(1000, 1000)):
        screenshot(tmp_path / "in/s.png", size)
        source = write_jsonl(tmp_path / "in/rows.jsonl", rows)
        manifest = evaluate(source, tmp_path / "out", *served(server), POINTS, *settings)
        return [row["score"] for row in read_table(tmp_path / "out", "replies")], manifest.evaluation.notes

    return run


def spot(box, *points, **fields):
    return [ROWS["screenspot-v2"](box, f"«{point}»") | fields for point in points]


def test_a_profile_asks_in_its_makers_words_from_a_file(run, server, tmp_path):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/gta1-system.en.txt").write_text("The maker's words, for {width} by {height}.")
    profile = "gui.coordinates=null", "gui.profile=gta1", f"prompts={tmp_path}/prompts"
    assert run(spot([600, 600, 50, 40], "(620,620)"), *profile)[0] == [1]
    assert server.calls[-1].body["messages"][0]["content"] == "The maker's words, for 1008 by 1008."


def elements(rng, count):
    """Small boxes all over the screen, as a corner and a size in pixels."""
    return [[rng.randrange(1800), rng.randrange(1100), rng.randint(20, 150), rng.randint(20, 60)] for _ in range(count)]


def written(element, space, box):
    left, top, width, height = element
    numbers = element if box == "xywh" else [left, top, left + width, top + height]
    scale = {"0-1": 1, "0-100": 100, "0-1000": 1000}.get(space)
    return [value * scale / (WIDTH, HEIGHT)[index % 2] for index, value in enumerate(numbers)] if scale else numbers


@pytest.mark.parametrize("layout", ROWS)
def test_any_convention_is_read_rightly_or_refused_until_it_is_set(tmp_path, server, layout):
    for name in ("s.png", "web/s.png"):
        screenshot(tmp_path / name, (WIDTH, HEIGHT))

    def targets(*settings):
        run = prepare(tmp_path / "rows.jsonl", tmp_path / "out", *served(server), POINTS, *settings)
        found = [item.target for item in set_up(run, InProcess(), None).suite.items]
        return [
            value / (target.size or (WIDTH, HEIGHT))[index % 2]
            for target in found
            for index, value in enumerate(target.numbers)
        ]

    rng, refused = random.Random(layout), set()
    for space in ("pixels", "0-1", "0-100", "0-1000"):
        for box in ("xyxy", "xywh"):
            true = elements(rng, 30)
            write_jsonl(tmp_path / "rows.jsonl", [ROWS[layout](written(each, space, box), "Go") for each in true])
            try:
                found = targets()
            except UserError as error:
                assert "--set space=" in str(error) and "box=xyxy" in str(error)
                refused.add((space, box))
                found = targets(f"space={space}", f"box={box}")
            assert found == pytest.approx([value for each in true for value in written(each, "0-1", "xyxy")])
    assert not refused & {("0-1", "xyxy")}
    assert refused >= {("0-100", "xyxy"), ("0-1000", "xywh")}


def test_corners_in_a_screenspot_file_give_no_false_hit(run):
    rows = spot([600, 600, 650, 640], [990, 990], [625, 620])
    hits, notes = run(rows)
    assert hits == [0, 1]
    assert "two corners (xyxy)" in notes[0]
    assert run(rows, "box=xywh")[0] == [1, 1]


def test_corners_that_also_fit_as_sizes_are_not_assumed_to_be_sizes(run):
    rows = [*spot([200, 300, 260, 330], [400, 500]), *spot([100, 400, 180, 440], [140, 420])]
    with pytest.raises(UserError, match=r"look like two corners \(xyxy\).*box=xyxy"):
        run(rows)
    assert run(rows, "box=xyxy")[0] == [0, 1]


@pytest.mark.parametrize(
    ("late", "why"),
    [([1200, 700, 1250, 740], "is one as two corners"), ([0.4, 0.4, 0.6, 0.6], "look like the space 0-1")],
)
def test_a_contradiction_after_the_first_rows_counts_whatever_the_limit(run, late, why):
    rows = [row for box in [*elements(random.Random(0), 300), late] for row in spot(box, [1, 1])]
    with pytest.raises(UserError, match=f"row 301 .*{why}"):
        run(rows, "limit=2", size=(WIDTH, HEIGHT))


def test_a_few_boxes_past_the_edge_are_only_bad_boxes(run):
    boxes = [*elements(random.Random(0), 100), [-1, -1, 30, 30], [1900, 10, 300, 5], [2500, 10, 30, 5]]
    _, notes = run([row for box in boxes for row in spot(box, [1, 1])], "limit=1", size=(WIDTH, HEIGHT))
    assert "No point can hit 1 of" in notes[0]


def test_a_stated_size_that_is_not_the_screenshots(run):
    doubled = spot([1200, 1200, 1300, 1300], [625, 625], [100, 100], img_size=[2000, 2000])
    assert run(doubled)[0] == [1, 0]  # only the stated size holds the box
    for size in ([2000, 2000], [1000, 600]):
        rows = spot([200, 200, 300, 300], [250, 250], img_size=size)
        with pytest.raises(UserError, match=rf"has {size[0]}×{size[1]} pixels, though it has 1000×1000.*stated-size"):
            run(rows)
        assert [run(rows, f"space={space}")[0] for space in ("pixels", "stated-size")] == [[1], [0]]


def test_copies_of_screenspot_with_other_field_names(run):
    points = "«[500, 500]»", "«[900, 900]»"
    for image, text, box in [
        ("file_name", "instruction", [0.4, 0.4, 0.6, 0.6]),
        ("image", "instruction", [480, 480, 40, 40]),
        ("image_path", "question", "[480, 480, 40, 40]"),
    ]:
        assert run([{image: "s.png", text: point, "bbox": box, "data_type": "icon"} for point in points])[0] == [1, 0]


def test_the_shared_unit_box(shared, tmp_path):
    with ModelServer(lambda call: "[500, 500]") as server:
        evaluate(shared / "cases/benchmarks/screenspot_unit_box.parquet", tmp_path, *served(server), POINTS)
    assert scores(tmp_path)["screenspot-v2", "accuracy"] == 1
    assert read_table(tmp_path, "replies")[0]["expected"] == "box 0.4 0.4 0.6 0.6"
