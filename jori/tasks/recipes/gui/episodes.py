"""The layouts in which a record is a whole episode: AgentNet, AndroidControl, Android in the Zoo and GUI-Odyssey."""

import math
import posixpath
from functools import partial
from typing import Any

from jori.tasks.data.coordinates.evidence import STATED_SIZE
from jori.tasks.data.fields import first_filled, first_of, parsed
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.actions import bad_action, call_of_object, make_call, parse_calls
from jori.tasks.recipes.gui.questions import (
    Call,
    Fields,
    Question,
    as_object,
    as_size,
    optional_text,
    read_image,
    read_place,
    read_text,
)
from jori.tasks.recipes.gui.steps import ReadStep, read_episode, step_question

_SUCCESS, _FAILURE = (Call("terminate", (), (f'"{status}"',)) for status in ("success", "failure"))
_BACK, _HOME = Call("back"), Call("home")


def is_agentnet(fields: Fields) -> bool:
    return "traj" in fields or ("steps" in fields and "user_task_description" in fields)


def agentnet_questions(fields: Fields) -> list[Question | BadRow]:
    """PyAutoGUI calls from 0 to 1. AgentNetBench has other names for the same things."""
    goal = first_filled(fields, "instruction", "high_level_task_description", "user_task_description")
    read = partial(_agentnet_step, fields.get("task_completed") is not False)
    return read_episode(fields.get("task_id"), goal, first_of(fields, "traj", "steps"), read, "desktop")


def _agentnet_step(is_completed: bool, step: Fields) -> ReadStep:
    if "value" in step:
        prose = as_object(step["value"])
        code, instruction = prose.get("code"), prose.get("action")
    else:
        prose = as_object(step.get("inner_monologue") or {})
        code, instruction = step.get("action"), prose.get("low_level_instruction")
    calls = parse_calls(read_text(code, "action"))
    question = step_question(read_image(step), instruction, "0-1", calls, prose.get("thought"))
    # In spite of their names, these judge the step that has them: OpenCUA sets them from its result.
    is_wrong = prose.get("last_step_correct") is False or prose.get("last_step_redundant") is True
    if is_wrong or (not is_completed and calls[-1][:3] == _SUCCESS[:3]):
        return question, BadRow("marked_incorrect", "The dataset marks the step as wrong or redundant.")
    return question, None


def is_androidcontrol(fields: Fields) -> bool:
    return "step_instructions" in fields and "actions" in fields


def androidcontrol_questions(fields: Fields) -> list[Question | BadRow]:
    """Parallel lists, in pixels. The last screenshot has no action, and shows that the goal has been reached."""
    images, actions, instructions, widths, heights = (
        value if isinstance(value := parsed(fields.get(name)), list) else []
        for name in ("screenshots", "actions", "step_instructions", "screenshot_widths", "screenshot_heights")
    )
    if not images:
        raise BadRow("no_image", "The episode has no paths in `screenshots`.")
    if len(images) - len(actions) not in (0, 1) or len(instructions) != len(actions):
        raise BadRow("unpaired_images", "The episode's screenshots, actions and instructions differ in number.")
    sizes = list(zip(widths, heights, strict=True)) if len(widths) == len(heights) == len(images) else None
    steps = [
        {"image": image, "action": action, "instruction": instruction, "size": sizes and list(sizes[index])}
        for index, (image, action, instruction) in enumerate(
            zip(images, [*actions, {"action_type": "status"}], [*instructions, None], strict=False)
        )
    ]
    return read_episode(fields.get("episode_id"), fields.get("goal"), steps, _androidcontrol_step, "mobile")


def _androidcontrol_step(step: Fields) -> ReadStep:
    size, calls = as_size(step["size"]), [call_of_object(parsed(step["action"]))]
    question = step_question(read_image(step), step["instruction"], STATED_SIZE if size else "pixels", calls)
    return question._replace(resolution=size), None


# By `result_action_type`, as Android in the Wild numbers them.
_AITZ_CALLS = {5: _BACK, 6: _HOME, 7: Call("press", (), ('"enter"',)), 10: _SUCCESS, 11: _FAILURE}
_AITZ_TYPING, _AITZ_GESTURE = 3, 4
_LONGEST_TAP = 0.04  # its authors take a longer gesture for a swipe


def is_aitz(fields: Fields) -> bool:
    steps = fields.get("elements")
    return isinstance(steps, list) and any(isinstance(step, dict) and "result_touch_yx" in step for step in steps[:9])


def aitz_questions(fields: Fields) -> list[Question | BadRow]:
    """A file lists the steps of an episode, and has their screenshots beside it. Points are y first, from 0 to 1."""
    if not is_aitz(fields) or not isinstance(fields.get("name"), str):
        raise BadRow("no_label", "The record is not a file that lists the steps of one episode.")
    first = next(step for step in fields["elements"] if isinstance(step, dict))
    read = partial(_aitz_step, posixpath.dirname(fields["name"]))
    return read_episode(first.get("episode_id"), first.get("instruction"), fields["elements"], read, "mobile")


def _aitz_step(folder: str, step: Fields) -> ReadStep:
    kind = step.get("result_action_type")
    if kind == _AITZ_GESTURE:
        touch, lift = (read_place(parsed(step.get(f"result_{end}_yx")), 2)[::-1] for end in ("touch", "lift"))
        call = Call("click", (touch,)) if math.dist(touch, lift) <= _LONGEST_TAP else Call("swipe", (touch, lift))
    elif kind == _AITZ_TYPING:
        call = make_call("", "write", [step.get("result_action_text")], {})
    elif isinstance(kind, int) and kind in _AITZ_CALLS:
        call = _AITZ_CALLS[kind]
    else:
        raise bad_action("has an unknown `result_action_type`")
    image = posixpath.join(folder, posixpath.basename(read_image(step)))
    return step_question(image, step.get("coat_action_desc"), "0-1", [call], step.get("coat_action_think")), None


_ODYSSEY_CALLS = {"KEY_HOME": _HOME, "KEY_BACK": _BACK, "KEY_APPSELECT": Call("press", (), ('"app_switch"',))}
_ODYSSEY_CALLS |= {"COMPLETE": _SUCCESS, "INCOMPLETE": _FAILURE}


def is_odyssey(fields: Fields) -> bool:
    return "steps" in fields and "task_info" in fields


def odyssey_questions(fields: Fields) -> list[Question | BadRow]:
    """Points in thousandths. Its scroll gives the two ends of the finger's path."""
    goal = as_object(fields.get("task_info")).get("instruction")
    return read_episode(fields.get("episode_id"), goal, fields.get("steps"), _odyssey_step, "mobile")


def _odyssey_step(step: Fields) -> ReadStep:
    image = read_image({"image": step.get("screenshot")})
    calls = [_odyssey_call(optional_text(step.get("action"), "action"), step.get("info"))]
    return step_question(image, step.get("low_level_instruction"), "0-1000", calls, step.get("intention")), None


def _odyssey_call(action: str, info: Any) -> Call:
    if action in ("TEXT", "TYPE"):
        return make_call("", "write", [info], {})
    if call := _ODYSSEY_CALLS.get(info if action == "CLICK" and isinstance(info, str) else action):
        return call
    if not isinstance(info, list) or not info:
        raise bad_action("has no point in `info`")
    places = [list(read_place(place, 2)) for place in info[:2]]
    return make_call("", "swipe", places, {}) if action == "SCROLL" else make_call("", action, places[:1], {})
