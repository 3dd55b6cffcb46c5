import json
import random
import unicodedata
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.flows.checks import prepare
from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.gui import GuiSettings
from jori.tasks.data.coordinates.conventions import rewrite
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.shards import load_signals, measure_source, peek_at_source
from jori.tasks.recipes.gui.actions import action_text, aimed_at, parse_calls
from jori.tasks.recipes.gui.layouts import LAYOUTS
from jori.tasks.recipes.gui.reading import sample_reader
from jori.tasks.recipes.gui.tables import GUI_SAMPLES

CLICK = "pyautogui.click(x=0.25, y=0.5)"
CLICKED = "click(<point>0.25, 0.5</point>)"
EPISODE = (
    "<image>\nPlease generate the next move according to the ui screenshot, instruction and previous actions.\n\n"
    "Instruction: Buy milk\n\nPrevious actions:\n"
)
JEDI_PROMPT = "<image>\nPlease generate the next move according to the UI screenshot and instruction.\n\nInstruction: "


def own(image="a.png", **fields):
    return {"image": image, "instruction": "Save", "point": [0.25, 0.5]} | fields


def talk(*texts, image="a.png", **fields):
    """Human and gpt in turn, unless a text comes with its speaker."""
    turns = [text if isinstance(text, tuple) else (("human", "gpt")[n % 2], text) for n, text in enumerate(texts)]
    return {"image": image, "conversations": [{"from": who, "value": text} for who, text in turns], **fields}


def tool(name="computer_use", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


_STEPS = [("Tap the field", CLICK), ("Type it", "pyautogui.write(message='milk')"), (None, "terminate('success')")]
_ZOO = {"episode_id": "e", "episode_length": 3, "step_id": 0, "instruction": "Buy milk", "image_path": "x/e/a.png"}
_ZOO |= {"result_action_type": 4, "coat_action_desc": "Do it", "coat_action_think": "It is empty."}
# One record of each layout that has episodes.
EPISODES = {
    "jori": {
        "id": "e",
        "goal": "Buy milk",
        "steps": [{"image": "a.png", "instruction": text, "action": code} for text, code in _STEPS],
    },
    "agentnet": {
        "task_id": "e",
        "instruction": "Buy milk",
        "traj": [{"image": "a.png", "value": {"action": text, "code": code}} for text, code in _STEPS],
    },
    "androidcontrol": {
        "episode_id": "e",
        "goal": "Buy milk",
        "screenshots": ["a.png"] * 3,
        "screenshot_widths": [200, 400, 400],  # the phone is turned after the first step
        "screenshot_heights": [400, 200, 200],
        "actions": ['{"action_type": "click", "x": 50, "y": 200}', {"action_type": "input_text", "text": "milk"}],
        "step_instructions": ["Tap the field", "Type it"],
    },
    "gui-odyssey": {
        "episode_id": "e",
        "device_info": {"w": 200, "h": 400},
        "task_info": {"instruction": "Buy milk"},
        "steps": [
            {"screenshot": "a.png", "action": action, "info": info, "low_level_instruction": text}
            for (text, _), action, info in zip(
                _STEPS, ["CLICK", "TEXT", "COMPLETE"], [[[250, 500]] * 2, "milk", ""], strict=True
            )
        ],
    },
    "aitz": {
        "name": "e/e.json",
        "elements": [
            _ZOO | {"result_touch_yx": "[0.5, 0.25]", "result_lift_yx": "[0.51, 0.25]"},
            _ZOO | {"result_touch_yx": "[0.9, 0.5]", "result_lift_yx": "[0.1, 0.5]"},
            _ZOO | {"result_action_type": 10},
        ],
    },
    "os-atlas": talk(
        "As CLICK <point>[[101, 872]]</point>\n<image>\nTask: Buy milk You need to: Tap\nHistory: \nStep 1: Open\n",
        "thoughts:\nTap the field\nactions:\nCLICK <point>[[250,500]]</point>",
    ),
}


def write(folder, files):
    """A value of None is a screenshot, which reading only has to find."""
    for name, rows in files.items():
        lines = name.endswith(".jsonl")
        text = "".join(json.dumps(row) + "\n" for row in rows) if lines else json.dumps(rows, indent=1)
        storage.write(f"{folder}/{name}", text.encode())


def start(source, output, **settings):
    return prepare("gui", str(source), str(output), GuiSettings(**settings))


def samples(run):
    recipe = sample_reader(run)
    peek_at_source(run, recipe, even_unchanged=True)
    return load_signals(run.output, measure_source(run, recipe).shards).to_pylist()


@pytest.fixture
def read(tmp_path):
    def read(files, source="", **settings):
        write(tmp_path / "in", files if isinstance(files, dict) else {"rows.jsonl": files, "a.png": None})
        return samples(start(tmp_path / "in" / source, tmp_path / "out", **settings))

    return read


def columns(rows, names):
    return [tuple(row[name] for name in names.split()) if " " in names else row[names] for row in rows]


def canonical(code):
    return action_text(parse_calls(code), lambda place: place)


def test_real_aguvis_rows(shared, tmp_path):
    rows = samples(start(shared / "data/gui", tmp_path))
    assert Counter(columns(rows, "problem task unchecked")) == {
        (None, "action", None): 11,
        (None, "action", "no_point"): 5,
    }
    assert set(columns(rows, "dataset image_root")) == {("aguvis_layout", str(shared / "data/gui"))}
    assert columns(rows[:2], "target action") == [
        ([0.3395, 0.6307], "click(<point>0.3395, 0.6307</point>)"),
        ([], 'write("SPOTIFY")\npress("enter")'),
    ]


def test_own_layout(read):
    rows = read(
        [
            own(id=7, instruction=unicodedata.normalize("NFD", "<image> 저장 "), domain="Android"),
            own(point=None, box=[0.4, 0.3, 0.2, 0.1]),
            own(task="referring"),
            own(point=None, box=[0, 0, 0.5, 0.5], action="double_click"),
            own(point=None, action='write("<point>1, 2</point>")'),
            own(point=None, action=CLICKED),
            own(point=[1.2, -0.1]),
        ]
    )
    assert columns(rows[:2], "id instruction domain") == [("7", "저장", "mobile"), ("rows.jsonl:2", "Save", None)]
    assert columns(rows, "task target action unchecked") == [
        ("grounding", [0.25, 0.5], None, None),
        ("grounding", [0.2, 0.1, 0.4, 0.3], None, None),
        ("referring", [0.25, 0.5], None, "referring"),
        ("action", [0, 0, 0.5, 0.5], "double_click(<box>0, 0, 0.5, 0.5</box>)", None),
        ("action", [], 'write("< point>1, 2< /point>")', "no_point"),
        ("action", [0.25, 0.5], CLICKED, None),
        ("grounding", [1.2, -0.1], None, None),
    ]


def test_a_bad_row_costs_only_itself(read):
    bad = {
        "invalid_label": [own(point=point) for point in ([float("nan"), 1], ["0.1", 0.2], [True, 0], [1], [10**30, 1])],
        "no_label": [own(point=None)],
        "no_instruction": [own(instruction=" <image>"), own(instruction=None)],
        "no_image": [own(image=None), own(image=[])],
        "unknown_task": [own(task=["x"])],
        "unknown_action": [own(action="os.system('x')")],
        "not_an_object": [[1]],
    }
    rows = read([own(), *(row for group in bad.values() for row in group), own()])
    assert columns(rows, "problem") == [None, *(reason for reason, group in bad.items() for _ in group), None]
    assert set(columns(rows, "dataset")) == {"rows"}


def test_each_turn_is_a_question_with_its_own_screenshot(read):
    rows = read(
        [
            talk("<image>\nOne", CLICK, "Two", "pyautogui.click(x=", "Three", CLICK, id="r"),
            talk("<image>One", CLICK, "Two", CLICK, "<image>Three", CLICK, image=["a.png", "b.png"]),
            talk("One", CLICK, "Two", CLICK, image=["a.png", "b.png"]),
            talk("Image-1: <image>\nImage-2: <image>\nOne", CLICK, image=["a.png", "b.png"]),
            talk("One", CLICK, image=["a.png", "b.png"]),
        ]
    )
    assert columns(rows[:3], "id problem") == [("r#1", None), ("r#2", "invalid_action"), ("r#3", None)]
    assert columns(rows[3:], "instruction images problem") == [
        *[
            (text, [f"{image}.png"], None)
            for text, image in zip("One Two Three One Two One".split(), "aababb", strict=True)
        ],
        (None, [], "unpaired_images"),
    ]


def test_a_reply_never_gets_another_turns_prompt(read):
    rows = read([talk(("Human ", "One"), CLICK, None, CLICK), talk("One", CLICK, ("person", "Two"), CLICK)])
    assert columns(rows, "instruction problem") == [("One", None), (None, "no_instruction"), (None, "unknown_role")]


def test_a_step_has_its_own_instruction_or_is_not_checked(read):
    prose = "Observation: A shop.\nThought: Next, the cart.\nAction: Tap the cart\n"
    system = ("system", 'You have these functions: {"name": "mobile.back"}')
    rows = read(
        [
            talk(system, ("human", EPISODE + "None"), ("gpt", prose), ("gpt", CLICK)),
            talk(EPISODE + "None", prose + CLICK),
            talk(EPISODE + "None", CLICK),
            talk(EPISODE + "Step 1: Open the shop", CLICK),
            talk("<image>Buy milk", "Action: Tap the cart\n" + CLICK, "<image>", CLICK, image=["a.png", "b.png"]),
        ]
    )
    assert columns(rows, "instruction unchecked domain") == [
        ("Tap the cart", None, "mobile"),
        ("Tap the cart", None, None),
        ("Buy milk", "no_step_instruction", None),
        ("Buy milk", "no_step_instruction", None),
        ("Tap the cart", None, None),
        ("Buy milk", "no_step_instruction", None),
    ]
    assert columns(rows, "action") == [CLICKED] * 6


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("Click Save at (0.25, 0.5).", "Click Save."),
        ("Click Save at the coordinates x=0.25, y=0.50 now", "Click Save now"),
        ("Click Save <point>[[250, 500]]</point>", "Click Save"),
        ("Click cell (3, 4) of 1,000", "Click cell (3, 4) of 1,000"),
    ],
)
def test_an_instruction_does_not_give_its_label_away(read, given, kept):
    assert columns(read([talk(given, CLICK)]), "instruction") == [kept]


def test_jedi(read):
    drag = tool(action="left_click", coordinate=[10, 20]) + tool(action="left_click_drag", coordinate=[30, 40])
    rows = read(
        [
            talk(JEDI_PROMPT + "Save", tool(action="left_click", coordinate=[700, 20])),
            talk("Select the word", drag),
            talk("Go back", tool("mobile_use", action="system_button", button="Back")),
            talk("Open the absent menu", tool(action="wait", time=10)),
            talk("Open the absent menu", tool(action="left_click", coordinate=[-1, -1])),
            talk("Save", "[10, 20, 30, 40]"),
            talk("Describe (x=10, y=20, w=30, h=40).", "The Save button"),
            talk("Save", "<tool_call>{</tool_call>"),
        ],
        dataset={"max_pixels": 1_000_000},
    )
    assert columns(rows[:-1], "task instruction target action unchecked") == [
        ("action", "Save", [700, 20], "click(<point>700, 20</point>)", None),
        ("action", "Select the word", [], "drag(<point>10, 20</point>, <point>30, 40</point>)", "several_points"),
        ("action", "Go back", [], "back()", "no_point"),
        ("action", "Open the absent menu", [], "wait(10)", "refusal"),
        ("action", "Open the absent menu", [], 'terminate("failure")', "refusal"),
        ("grounding", "Save", [10, 20, 40, 60], None, None),
        ("referring", "The Save button", [10, 20, 40, 60], None, "referring"),
    ]
    assert set(columns(rows[:-1], "space max_pixels")) == {("resized", 1_000_000)}
    assert (rows[2]["domain"], rows[-1]["problem"]) == ("mobile", "invalid_action")


def test_gta1(read):
    rows = read({"g.json": [talk("<image>Search", CLICK, bbox=[38, 166, 961, 218])], "a.png": None})
    assert columns(rows, "task instruction target space") == [
        ("grounding", "Search", [0.038, 0.166, 0.961, 0.218], "0-1")
    ]


SCALECUA_TASK = "<image>\nPlease generate the next move.\n\nTask: Read a book\n\nPrevious operations:\nNone"
SCALECUA_ACTION = "<action>\nclick(x=0.25, y=0.5)\n</action>"


def test_scalecua(read):
    rows = read(
        [
            talk(SCALECUA_TASK, f"<think>\nHm\n</think>\n<operation>\nTap Books\n</operation>\n{SCALECUA_ACTION}"),
            talk(SCALECUA_TASK, SCALECUA_ACTION),
            talk("<image>\nTap Books", SCALECUA_ACTION),
            talk("Locate <ref>cell [3, 4]</ref>", "<ref>cell [3, 4]</ref><point>[[250, 500]]</point>"),
            talk("Find all", "<ref>A</ref>[[100, 200, 300, 400]]\n<ref>B</ref><box>[[0, 0, 10, 10]]</box>"),
            talk("What is <box>[[100, 200, 300, 400]]</box>?", "<ref>The Books tab</ref>"),
            talk("Locate <ref>tabs</ref>", "<ref>tabs</ref><box>[[1, 2, 3, 4], [5, 6, 7, 8]]</box>"),
        ]
    )
    assert columns(rows[:-1], "task instruction target unchecked") == [
        ("action", "Tap Books", [0.25, 0.5], None),
        ("action", "Read a book", [0.25, 0.5], "no_step_instruction"),
        ("action", "Tap Books", [0.25, 0.5], None),
        ("grounding", "cell [3, 4]", [0.25, 0.5], None),
        ("grounding", "A", [0.1, 0.2, 0.3, 0.4], None),
        ("grounding", "B", [0, 0, 0.01, 0.01], None),
        ("referring", "The Books tab", [0.1, 0.2, 0.3, 0.4], "referring"),
    ]
    assert rows[-1]["problem"] == "several_targets"


@pytest.mark.parametrize("source", ["", "/meta.json"])
def test_a_meta_file_names_datasets_and_their_roots(folder, tmp_path, source):
    meta = {
        f"{name}_navigation": {"root": f"shots/{name}", "annotation": f"notes/{name[0]}.jsonl"}
        for name in ("android", "web", "mac")
    }
    row = talk("Tap Books", SCALECUA_ACTION)
    files = {"notes/a.jsonl": [row], "notes/w.jsonl": [row], "shots/android/a.png": None, "shots/web/a.png": None}
    write(folder, files | {"meta.json": meta})
    run = start(folder + source, tmp_path / "out")
    assert columns(samples(run), "dataset domain image_root source_file") == [
        ("android_navigation", "mobile", f"{folder}/shots/android", "notes/a.jsonl"),
        ("web_navigation", "web", f"{folder}/shots/web", "notes/w.jsonl"),
    ]
    assert "mac_navigation" in run.warnings[0]


@pytest.mark.parametrize("source", ["", "data", "data/Veusz"])
def test_groundcua_elements_are_bundled(tmp_path, source):
    elements = [{"bbox": [50.5, 40, 10, 20], "text": "File"}, {"bbox": [1, 2, 3, 4], "text": ""}]
    write(tmp_path / "in", {f"data/Veusz/{n:03}.json": elements if n else [] for n in range(300)})
    write(tmp_path / "in", {f"images/Veusz/{n:03}.png": None for n in range(300)})
    run = start(tmp_path / "in" / source, tmp_path / "out")
    rows = samples(run)
    assert len(run.source.parts) < 10
    assert Counter(columns(rows, "problem")) == {"no_label": 1, None: 299, "no_instruction": 299}
    assert len(set(columns(rows, "id"))) == len(rows)
    assert columns(rows[-2:-1], "dataset images image_root instruction target space domain") == [
        ("groundcua", ["Veusz/299.png"], f"{tmp_path}/in/images", "File", [10, 20, 50.5, 40], "pixels", "desktop")
    ]


def test_groundcua_instructions(read):
    shot = {"id": "f0", "platform": "Brave Browser", "instruction": "Export"}
    files = {"x/direct.json": [shot | {"bbox": [9, 8, 7, 6], "text": "export"}], "images/Brave Browser/f0.png": None}
    files |= {"x/spatial.json": [shot | {"coordinate": [169.5, 153]}, shot | {"cordinate": [20, 30]}]}
    assert columns(
        read(files | {"x/f0.json": [{"bbox": [5, 6, 7, 8], "text": "File"}], "images/x/f0.png": None}),
        "id dataset target domain",
    ) == [
        ("x/direct.json:1", "direct", [7, 6, 9, 8], "desktop"),
        ("x/f0.json:1", "groundcua", [5, 6, 7, 8], "desktop"),
        ("x/spatial.json:1", "spatial", [169.5, 153], "desktop"),
        ("x/spatial.json:2", "spatial", [20, 30], "desktop"),
    ]


def test_parquet(read, tmp_path):
    (tmp_path / "in").mkdir()
    pq.write_table(pa.Table.from_pylist([talk("Save", CLICK, image={"path": "a.png"})]), tmp_path / "in/a.parquet")
    assert columns(read({"a.png": None}), "images action") == [(["a.png"], CLICKED)]


def test_datasets_are_named_by_their_files(read):
    names = "aitw-l1 x-00001 x-00002-of-00009 shop/part-3 shop/part-4 a/train b/train".split()
    rows = read({f"{name}.jsonl": [own()] for name in names} | {"a.png": None, "dataset_info.json": {}})
    assert columns(rows, "dataset") == "a/train aitw-l1 b/train shop shop x x".split()
    assert columns(rows, "domain") == [None, "mobile", *[None] * 5]


def test_entries_override_only_what_they_set(tmp_path):
    write(tmp_path / "in", {"a.jsonl": [own(point=[500, 250])], "b/c.jsonl": [own(point=None, box=[10, 20, 30, 40])]})
    write(tmp_path / "in", {"d.jsonl": [own()], "a.png": None, "shots/a.png": None})
    entries = [{"files": "a.*"}, {"files": "b", "name": "B", "space": "pixels", "box": "xywh", "image_root": "shots"}]
    dumped = GuiSettings(dataset={"space": "0-1000", "domain": "web"}, datasets=entries).model_dump()
    run = start(tmp_path / "in", tmp_path / "out", **dumped)
    assert columns(samples(run), "dataset target space domain image_root") == [
        ("a", [0.5, 0.25], "0-1", "web", f"{tmp_path}/in"),
        ("B", [10, 20, 40, 60], "pixels", "web", f"{tmp_path}/in/shots"),
    ]
    assert "d.jsonl" in run.warnings[0]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"files": "*.jsonl"}, {"files": "rows.jsonl"}], r"rows.jsonl is named by both datasets\[0\]"),
        ([{"files": "rows.jsonl"}, {"files": "other*"}], r"datasets\[1\].files is other\*, which matches no"),
        ([{"name": "a"}], r"Set datasets\[0\].files"),
    ],
)
def test_wrong_entries(read, entries, message):
    with pytest.raises(UserError, match=message):
        read([own()], datasets=entries)


def test_predictions_are_not_data(read, tmp_path):
    files = {"rows.jsonl": [own()], "a.png": None, "one.jsonl": [{"id": 1}], "two/b.jsonl": [{"id": 1}]}
    models = {"first": {"predictions": f"{tmp_path}/in/one.jsonl"}, "second": {"predictions": f"{tmp_path}/in/two"}}
    assert columns(read(files, models=models), "source_file") == ["rows.jsonl"]


@pytest.mark.parametrize(
    ("annotations", "root"),
    [
        ("x/rows.jsonl", "x"),
        ("x/rows.jsonl", "images"),
        ("x/rows.jsonl", "images/rows"),
        ("ricosca.json", "ricosca/images"),
        ("aitw-l2.json", "aitw-v1/images"),
        ("seeclick.json", "seeclick/seeclick_web_imgs"),
        ("datasets/icons/icon_v0222_grounding_conversations.jsonl", "images/icons_v0222"),
    ],
)
def test_the_image_root_is_the_folder_with_most_screenshots(read, tmp_path, annotations, root):
    files = {annotations: [own(f"{name}.png") for name in "abc"], "a.png": None}
    rows = read(files | {f"{root}/b.png": None, f"{root}/c.png": None})
    assert set(columns(rows, "image_root")) == {f"{tmp_path}/in/{root}"}


def test_a_dataset_without_screenshots_stops_the_run(read):
    with pytest.raises(UserError, match=r"dataset lost, such as b\.png .* dataset\.image_root"):
        read({"found.jsonl": [own()], "lost.jsonl": [own("b.png")], "a.png": None})


def test_a_new_dataset_leaves_the_others_cached(tmp_path):
    for name, fresh in (("b", {0}), ("a", {0}), ("c", {2})):
        write(tmp_path / "in", {f"{name}.jsonl": [own()], "a.png": None})
        run = start(tmp_path / "in", tmp_path / "out")
        assert measure_source(run, sample_reader(run)).fresh == fresh


def test_moved_screenshots_are_found_again(read, tmp_path):
    read([own()])
    (tmp_path / "in/a.png").unlink()
    assert columns(read({"images/a.png": None}), "image_root") == [f"{tmp_path}/in/images"]


@pytest.mark.parametrize(
    "rows",
    [
        [own(point=[512, 300])],
        [talk("Save", "pyautogui.click(x=512, y=300)")],
        [talk("Save", "(512, 300)")],
        [talk("Save", "", bbox=[0.1, 0.2, 0.3, 0.4])],
        [talk("Save", "", bbox=[x, 20, x + 50, 40]) for x in range(0, 1900, 100)],
        [talk("Save", tool(action="left_click", coordinate=[0.5, 0.5]))],
    ],
)
def test_an_unclear_space_is_asked_for_in_any_file(read, rows):
    files = {f"{name}.jsonl": [own()] for name in "abcdefghijklmnopqrst"} | {"z.jsonl": rows, "a.png": None}
    with pytest.raises(UserError, match=r"space of z\.jsonl is unclear.*dataset\.space"):
        read(files)
    assert set(columns(read({}, "z.jsonl", dataset={"space": "0-1"}), "space problem")) == {("0-1", None)}


def test_one_label_off_the_screen_does_not_stop_the_run(read):
    assert columns(read([own(point=[512, 300]), own()]), "target") == [[512, 300], [0.25, 0.5]]


def test_the_wrong_file_is_refused(read):
    with pytest.raises(UserError, match=r"no GUI layout.*img_filename, bbox"):
        read([{"img_filename": "a.png", "bbox": [1, 2, 3, 4]}])
    with pytest.raises(UserError, match=r"no readable row.*layout gta1"):
        read([own()] * 5, dataset={"layout": "gta1"})


def test_rows_do_not_depend_on_the_sharding(read):
    files = {"a.json": [talk(f"One {n}", CLICK, "Two", CLICK) for n in range(100)], "a.png": None}
    whole, split = (columns(read(files, shard_mb=size), "id instruction content_hash") for size in (8, 0.001))
    assert whole == split
    assert whole[-1][0] == "a.json:100#2"


@pytest.mark.parametrize(
    ("code", "text", "unchecked"),
    [
        ("pyautogui.click(0.25, 0.5)", CLICKED, None),
        ("import pyautogui\npyautogui.click(y=.5, x=.25, duration=1)", CLICKED, None),
        ("```python\nclick(x=0.25, y=0.5, clicks=2)\n```", f"double_{CLICKED}", None),
        ("click(x=0.25, y=0.5, button='right')", f"right_{CLICKED}", None),
        (f"{CLICK}\npyautogui.write(message='a\\n\"b\" <image>')", f'{CLICKED}\nwrite("a\\n\\"b\\" < image>")', None),
        ("browser.select_option(x=0.1, y=0.2, value='S')", 'select(<point>0.1, 0.2</point>, "S")', None),
        (
            "moveTo(x=0, y=1)\ndragTo(x=1, y=0, button='left')",
            "drag(<point>0, 1</point>, <point>1, 0</point>)",
            "several_points",
        ),
        (
            "mobile.swipe(from_coord=[0,1], to_coord=(1,0))",
            "swipe(<point>0, 1</point>, <point>1, 0</point>)",
            "several_points",
        ),
        (f"{CLICK}; click(1, 1)", f"{CLICKED}\nclick(<point>1, 1</point>)", "several_points"),
        ("swipe(direction='up', amount=0.7)", 'swipe("up", amount=0.7)', "no_point"),
        ("scroll(clicks=-4, x=0.5, y=0.5)", "scroll(<point>0.5, 0.5</point>, -4)", "no_point"),
        ("pyautogui.hscroll(page=-0.1)", "hscroll(page=-0.1)", "no_point"),
        ("pyautogui.doubleClick()", "double_click()", "no_point"),
        ("hotkey(keys=['ctrl', 'c'])\nhotkey('ctrl', 'v')", 'hotkey("ctrl", "c")\nhotkey("ctrl", "v")', "no_point"),
        ("write('C:\\data \\ud83d')", 'write("C:\\\\data \ufffd")', "no_point"),
        ("terminate(status='success', info='Done')", 'terminate("success", info="Done")', "no_point"),
    ],
)
def test_actions_have_one_spelling(code, text, unchecked):
    assert (canonical(code), aimed_at(parse_calls(code))[1]) == (text, unchecked)
    assert canonical(text) == text


@pytest.mark.parametrize(
    "code",
    [
        "write(open('{path}', 'w').name)",
        "__import__('pathlib').Path('{path}').touch()",
        "click(x=1e999, y=0)",
        "click(x=0.5)",
        "click(start_box='(1, 2)')",
        "click(**[1])",
        "write(b'a')",
        "write()",
        "click(x=" + "-" * 9000 + "1, y=0)",
        "click(x=" + "1+" * 4000 + "1, y=0)",
        "write(" + "[" * 3000 + "]" * 3000 + ")",
        "write('" + "a" * 20_000 + "')",
        "back()\n" * 101,
        "back(\0)",
    ],
    ids=lambda code: code[:20].replace("\0", ""),
)
def test_anything_but_plain_calls_is_a_bad_row(code, tmp_path):
    with pytest.raises(BadRow):
        parse_calls(code.format(path=tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("seed", range(5))
def test_places_and_typed_text_survive(seed):
    rng = random.Random(seed)
    for _ in range(200):
        x, y = (round(rng.uniform(0, rng.choice([1, 4000])), rng.randrange(5)) for _ in range(2))
        typed = "".join(rng.choices(["'", '"', "\\", "\n", ")", "한", "<point>1, 2</point>", "click(x=1, y=2)"], k=5))
        click = rng.choice([f"pyautogui.click(x={x}, y={y})", f"click({x}, {y})", f"click( y={y}, x={x} )"])
        text = canonical(f"{click}\nwrite(message={typed!r})")
        first, second = text.split("\n")
        assert canonical(click) == first
        assert rewrite(text, str) == f"click({[x, y]})\n{second}"
        assert json.loads(second[len("write(") : -1]).replace("< ", "<") == typed
        assert canonical(text) == text


def damaged(rng, value):
    if rng.random() < 0.06:
        return rng.choice([None, True, 7, -1.5, "", "x", [], [[]], {}, [1, 2], {"a": [1]}, ["a", None]])
    if isinstance(value, dict):
        return {key: damaged(rng, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [damaged(rng, inner) for inner in value]
    if isinstance(value, str) and rng.random() < (0.5 if len(value) > 5 else 0.05):
        at = rng.randrange(len(value) + 1)
        return (
            value[:at] + rng.choice(["", "[", "'", "-", ",", "[1,2],", "None", "\n"]) + value[at + rng.randrange(4) :]
        )
    return value


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if " " not in name])
def test_any_record_gives_sound_rows(tmp_path, layout):
    whole = [
        own(id=1, domain="web", task="action", action="drag(<point>0, 1</point>, <point>1, 0</point>)"),
        talk("<image>Save (1, 2)", f"{CLICK}\nhotkey('a', 'b')", "<image>", "scroll(-3, 1, 1)", image=["a", "b"]),
        talk("Save", tool(action="left_click", coordinate=[1, 2], button="left"), bbox=[1, 2, 3, 4]),
        talk("Find <ref>A</ref>", "<ref>A</ref>[[1, 2, 3, 4]]", SCALECUA_TASK, SCALECUA_ACTION, "[[1, 2]]?", "A"),
        {"id": "a", "platform": "b", "coordinate": [1, 2], "all_instructions": {"a": "Save"}},
        {"path": "a/b.json", "elements": [{"text": "File", "bbox": [1, 2, 3, 4]}]},
        own(goal="Go", episode=1, step=2, history=[{"action": CLICK}], thought="So"),
        *([EPISODES[layout]] * 7 if layout in EPISODES else []),
    ]
    write(tmp_path / "in", {"a.jsonl": []})
    recipe = sample_reader(start(tmp_path / "in", tmp_path / "out", dataset={"layout": layout}))
    rng = random.Random(layout)
    records = [{key: damaged(rng, value) for key, value in rng.choice(whole).items()} for _ in range(2000)]
    table = recipe.measure(Record("a.jsonl", row, fields) for row, fields in enumerate(records))
    assert table.schema == recipe.measure(iter(())).schema == GUI_SAMPLES
    assert set(table["source_row"].to_pylist()) == set(range(len(records)))
    good = [row for row in table.to_pylist() if not row["problem"]]
    assert len(good) > 100
    for row in good:
        assert row["instruction"] and len(row["images"]) == 1
        assert row["unchecked"] or len(row["target"]) in (2, 4)
        assert (row["task"] == "action") == bool(row["action"])
