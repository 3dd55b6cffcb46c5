"""Tool calls count in the resolution that their row tells the model."""

import pytest

from jori.infra.errors import UserError
from tests.gui_runs import run_gui, screenshot
from tests.helpers import write_jsonl


def click(point, system="You are a helpful assistant.", prompt="Open the menu", step="", **fields):
    call = {"name": "computer_use", "arguments": {"action": "left_click", "coordinate": point}}
    turns = [("system", system), ("user", f"<image>{prompt}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    reply = {"role": "assistant", "content": step, "tool_calls": [call]}
    return {"image": "s.png", "messages": [*messages, reply], **fields}


@pytest.fixture
def kept(tmp_path):
    def run(rows, *assignments):
        screenshot(tmp_path / "in/s.png", (1920, 1080))
        write_jsonl(tmp_path / "in/data.jsonl", rows)
        return run_gui(tmp_path / "in", tmp_path / "out", None, "cross_check.enabled=false", *assignments).kept

    return run


def test_the_stated_resolution_is_the_space(kept):
    tool = {"name": "computer_use"}
    rows = [
        click([320, 360], "The screen's resolution is 1280x720."),
        click([322, 364], "<tools>\\n* The screen's resolution is 1288x728.\\n</tools>"),
        click([250, 500], "Screen size: 1000 x 1000"),
        click([320, 360], tools=[tool | {"description": "The screen's resolution is 1280x720."}]),
        click([160, 180], tools=[tool | {"display_width_px": 640, "display_height_px": 360}]),
        click([483, 546], prompt="Check that the screen's resolution is 800x600"),
    ]
    rows = [row | {"id": str(number)} for number, row in enumerate(rows)]
    assert [row["target"] for row in kept(rows)] == [pytest.approx([0.25, 0.5], abs=0.001)] * len(rows)


def test_a_resolution_of_another_shape_stops_the_run_unless_the_space_is_set(kept):
    rows = [click([480, 540], "The screen's resolution is 1080x2400.")]
    with pytest.raises(UserError, match="1080×2400 pixels, though it has 1920×1080"):
        kept(rows)
    assert kept(rows, "dataset.space=pixels")[0]["target"] == [0.25, 0.5]


def test_a_numbered_step_is_the_instruction_of_its_click(kept):
    (row,) = kept([click([480, 540], prompt="Find the cheapest fare", step="Step 1: Click on Fares.")])
    assert row["instruction"] == "Click on Fares."
