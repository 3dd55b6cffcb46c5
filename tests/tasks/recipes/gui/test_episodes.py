"""Episodes in each layout, column mapping, and the planning samples that are made of them."""

import json
import random

import pytest

import jori
from jori.infra.errors import UserError
from jori.tasks.recipes.gui.instructions import without_places
from jori.tasks.recipes.gui.steps import read_history
from tests.gui_runs import run_gui, screenshot
from tests.tasks.export.test_gui_export import export, said
from tests.tasks.recipes.gui.test_layouts import (  # noqa: F401
    CLICK,
    CLICKED,
    EPISODE,
    EPISODES,
    columns,
    read,
    talk,
    write,
)

# ruff: noqa: F811
FINISHED = 'terminate("success")'


def past(instruction=None, action=None):
    return {"instruction": instruction, "action": action}


def agentnet(*values, id="t", goal="Buy milk", **fields):
    return {"task_id": id, "instruction": goal, "traj": [{"image": "a.png", "value": v} for v in values], **fields}


def curated(folder, files, *assignments, size=(200, 400)):
    write(folder / "in", files)
    screenshot(folder / "in/a.png", size)
    run_gui(folder / "in", folder / "out", None, "cross_check.enabled=false", *assignments)
    output = jori.open(folder / "out")
    return [output.table(name).to_pylist() for name in ("kept", "planning", "rejected")]


@pytest.mark.parametrize("layout", ["agentnet", "androidcontrol", "gui-odyssey", "jori"])
@pytest.mark.parametrize("file", ["rows.jsonl", "one.json"])
def test_each_layout_gives_the_same_episode(read, layout, file):
    rows = read({file: [EPISODES[layout]] if file.endswith("l") else EPISODES[layout], "a.png": None})
    assert columns(rows, "id step action unchecked") == [
        ("e#1", 1, CLICKED, None),
        ("e#2", 2, 'write("milk")', "no_point"),
        ("e#3", 3, FINISHED, "no_step_instruction"),
    ]
    assert set(columns(rows, "episode goal")) == {("e", "Buy milk")}
    steps = [past("Tap the field", CLICKED), past("Type it", 'write("milk")')]
    assert columns(rows, "previous_steps") == [[], steps[:1], steps]


def test_aitz_points_are_y_first_and_its_screenshots_lie_beside_it(read):
    rows = read({"train/e/e.json": EPISODES["aitz"]["elements"], "train/e/a.png": None})
    assert columns(rows, "action") == [CLICKED, "swipe(<point>0.5, 0.9</point>, <point>0.5, 0.1</point>)", FINISHED]
    assert columns(rows[:1], "dataset images thought domain") == [("aitz", ["train/e/a.png"], "It is empty.", "mobile")]


def test_os_atlas_is_not_taken_for_grounding(read):
    (row,) = read([EPISODES["os-atlas"]])
    assert columns([row], "task instruction action goal step") == [("action", "Tap the field", CLICKED, "Buy milk", 2)]


def test_groundcua_for_reinforcement_learning(read):
    rows = read([{"unique_id": "u", "image_path": "a.png", "bbox": [30.5, 40, 10, 20], "instruction": "Save"}])
    assert columns(rows, "id images target space") == [("u", ["a.png"], [10, 20, 30.5, 40], "pixels")]


def test_a_wrong_or_unreadable_step_is_rejected_and_stays_in_the_history(read):
    steps = {"code": CLICK, "last_step_correct": False}, {"code": "dance()"}, {"code": "back()"}, {"code": FINISHED}
    rows = read([agentnet(*steps, task_completed=False), agentnet(*[{"code": CLICK}] * 1001)])
    assert columns(rows, "problem") == ["marked_incorrect", "unknown_action", None, "marked_incorrect", "too_large"]
    assert rows[2]["previous_steps"] == [past(action=CLICKED), past()]


def test_conversations_keep_their_goal_history_and_thought(read):
    prose = "Observation: A shop.\nThought: The cart is at (0.25, 0.5).\nAction: Tap the cart\n"
    rows = read(
        [
            talk(EPISODE + "None", CLICK),
            talk(EPISODE + "Step 1: Open\nthe shop\nStep 2: " + CLICK, prose + CLICK),
            talk("<image>Buy milk", "<think>Hm.</think>" + CLICK, "<image>", "back()", image=["a.png", "a.png"]),
            talk("Save", CLICK),
        ]
    )
    assert columns(rows, "step previous_steps thought") == [
        (1, [], None),
        (3, [past("Open\nthe shop"), past(action=CLICKED)], "The cart is."),
        (1, [], "Hm."),
        (2, [past(action=CLICKED)], None),
        (None, None, None),
    ]
    assert len(set(columns(rows[:4], "episode goal"))) == 1 and rows[4]["episode"] is None


def test_a_final_answer_may_have_bare_quotes_and_line_breaks(read):
    rows = read([talk(EPISODE + "None", "answer('It is Kim's.\nIt is new.')")])
    assert columns(rows, "action") == ['answer("It is Kim\'s.\\nIt is new.")']


def test_a_history_reads_alike_as_a_list_and_as_text():
    rng = random.Random(0)
    for _ in range(200):
        entries = rng.choices(["Open it", CLICK, f"Tap it {CLICK}", "mobile.back()", "Use print(x) here"], k=4)
        numbered = "\n".join(f"Step {number}: {entry}" for number, entry in enumerate(entries, 1))
        steps = read_history(entries)
        assert steps == read_history(numbered) == read_history("\n".join(entries)) == read_history(json.dumps(entries))
        assert [bool(step.calls) for step in steps] == ["." in entry for entry in entries]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("Tap it at (540, 200) now", "Tap it now"),
        ("Tap it x=540, y=200", "Tap it"),
        ("Select cell (3, 4) at 1,000 won", "Select cell (3, 4) at 1,000 won"),
    ],
)
def test_coordinates_leave_prose_and_other_numbers_stay(given, kept):
    assert without_places(given, []) == kept


def test_columns_are_mapped(read):
    row = {"shot": {"file": "a.png"}, "task": "Save", "x": 50, "y": 200, "w": 200, "h": 400}
    mapping = {"image": "shot.file", "instruction": "task", "point": ["x", "y"], "image_size": ["w", "h"]}
    rows = read([row, row | {"y": None}], dataset={"columns": mapping, "space": "stated-size"})
    assert columns(rows, "instruction target problem") == [("Save", [0.25, 0.5], None), (None, [], "invalid_label")]
    with pytest.raises(UserError, match=r"coordinate space.*Set dataset.space"):
        read([row], dataset={"columns": mapping})
    with pytest.raises(UserError, match=r"no field txet, which dataset.columns.goal names.*shot, task"):
        read([row], datasets=[{"files": "rows.jsonl", "columns": mapping | {"goal": "txet"}}])


def test_the_columns_of_nested_steps_are_mapped(read):
    row = {"aim": "Buy milk", "log": [{"png": "a.png", "do": CLICK}, {"png": "a.png", "do": "back"}]}
    rows = read([row], dataset={"columns": {"goal": "aim", "steps": "log", "image": "png", "action": "do"}})
    assert columns(rows, "action previous_steps") == [(CLICKED, []), ("back()", [past(action=CLICKED)])]


def test_a_benchmark_is_named_as_one(read):
    row = {"img_filename": "a.png", "id": "a", "platform": "macos", "bbox": [1, 2, 3, 4], "ui_type": "icon"}
    with pytest.raises(UserError, match="a benchmark's, such as ScreenSpot-Pro's"):
        read([row | {"instruction": "Save"}])


def test_planning_samples_are_masked_and_exported_in_the_models_convention(tmp_path):
    episode = EPISODES["androidcontrol"] | {
        "goal": "Mail kim@naver.com",
        "actions": [
            {"action_type": "click", "x": 50, "y": 200},
            {"action_type": "input_text", "text": "kim@naver.com"},
        ],
    }
    del episode["screenshot_widths"]  # so that the history is in pixels until the screenshot is opened
    kept, planning, rejected = curated(tmp_path, {"rows.jsonl": [episode]})
    assert columns(kept, "id") == columns(planning, "id") == ["e#1", "e#2", "e#3"] and not rejected
    assert "kim@" not in json.dumps([planning, kept[2], columns(kept, "goal previous_steps")])
    assert said(kept[1])[1] == 'write("kim@naver.com")' and kept[2]["previous_steps"][0]["action"] == CLICKED
    assert said(planning[1])[1] == 'Step: Type it\nAction: write("[EMAIL]")'
    rows, _ = export(tmp_path / "out", "ms-swift", "qwen3-vl", table="planning")
    assert [text.strip() for text in said(rows[2])] == [
        'Goal: Mail [EMAIL]\n\nPrevious steps:\n1. Tap the field → click({"point_2d": [250, 500]})\n'
        '2. Type it → write("[EMAIL]")\n\nGive the next action.',
        FINISHED,
    ]
    assert said(planning[2]) == said(kept[2])


def test_an_annotators_address_leaves_the_ids_and_names_of_planning_samples(tmp_path):
    rows = [agentnet({"code": CLICK}, id=id) for id in ("1_kim@naver.com_a", None)]
    kept, planning, _ = curated(tmp_path, {"kim@naver.com/rows.jsonl": rows}, "dataset.image_root=.")
    assert len(planning) == 2 and columns(kept, "id") == columns(planning, "id") and "kim@" not in json.dumps(planning)


def test_steps_that_are_rows_get_their_history_from_any_shard(tmp_path):
    steps = [
        {"id": f"{episode}{step}", "image": "a.png", "goal": "Go", "episode": episode, "step": step, "point": [x, 0.5]}
        for episode in "ab"
        for step, x in [(0, 0.25), (1, 1.5), (3, 0.75), (4, 0.5)]
    ]
    random.Random(0).shuffle(steps)
    files = {"one.jsonl": steps[:4], "two.jsonl": steps[4:]}
    kept, planning, rejected = curated(tmp_path, files, "dataset.name=ours", "planning.max_history=3")
    assert sorted(columns(rejected, "id reason")) == [("a1", "off_screen"), ("b1", "off_screen")]
    by_id = {row["id"]: row for row in planning}
    assert len(kept) == len(by_id) == 6 and by_id["a0"]["previous_steps"] == []
    assert by_id["b3"]["previous_steps"] == [past(action=CLICKED), past(), past()]
    assert "steps:\n2. Not recorded\n3. Not recorded\n4. click(<point>0.75, 0.5</point>)\n" in said(by_id["a4"])[0]


def test_a_row_that_a_plugin_rejects_leaves_planning_too(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "import jori\n\n@jori.signal(max=0)\ndef typing(sample):\n    return sample.id.count('#2')\n"
    )
    kept, planning, rejected = curated(tmp_path, {"rows.jsonl": [EPISODES["agentnet"]]}, f"plugins={plugin}")
    assert columns(kept, "id") == columns(planning, "id") == ["e#1", "e#3"] and columns(rejected, "id") == ["e#2"]
