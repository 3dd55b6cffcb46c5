"""The published layouts of GUI datasets: how each is recognised, and the questions that a row of it holds."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from jori.tasks.data.conversations.reader import has_conversation
from jori.tasks.data.coordinates.evidence import STATED_SIZE
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui import episodes
from jori.tasks.recipes.gui.actions import (
    MAX_CALLS,
    bad_action,
    make_call,
    parse_calls,
    parse_tool_call,
    with_whole_drags,
)
from jori.tasks.recipes.gui.own_layout import is_jori, jori_questions
from jori.tasks.recipes.gui.questions import (
    NUMBERS,
    Call,
    Exchange,
    Fields,
    Layout,
    Place,
    Question,
    any_turn_matches,
    check_learned,
    place_of,
    read_each,
    read_exchanges,
    read_image,
    read_place,
    read_text,
    step_in,
    tagged,
    without_boilerplate,
)
from jori.tasks.recipes.gui.steps import action_question, in_episode, read_each_exchange, read_history, step_question

_BRACKETED_PLACE = re.compile(rf"[\[({{]{NUMBERS}\s{{0,9}}[\])}}]")


def _single_place(text: str) -> Place:
    places = set(map(place_of, _BRACKETED_PLACE.finditer(text)))
    if len(places) > 1:
        raise BadRow("several_targets", "The turn gives several places for one description.")
    return places.pop() if places else ()


def _prose_questions(space: str | None, exchange: Exchange) -> list[Question]:
    """For places that are bare numbers. One in the prompt is asked about, and one in the reply is the answer."""
    reply = "\n".join(exchange.replies)
    answered = _BRACKETED_PLACE.search(reply)
    if not (answered and len(reply) < 2 * len(answered[0])) and (place := _single_place(exchange.prompt)):
        return [Question(exchange.image, "referring", reply, space, place)]
    if not answered:
        raise BadRow("no_label", "The turn has no point, box or action.")
    return [Question(exchange.image, "grounding", without_boilerplate(exchange.prompt), space, _single_place(reply))]


def _is_gta1(fields: Fields) -> bool:
    return fields.get("bbox") is not None and has_conversation(fields)


def _gta1_questions(fields: Fields) -> list[Question]:
    """The label is `bbox`, in thousandths, and the reply is filler."""
    exchange, *others = read_exchanges(fields)
    check_learned(exchange)
    if others:
        raise BadRow("no_label", "The row has several questions, but one box.")
    return [Question(exchange.image, "grounding", exchange.prompt, "0-1000", read_place(fields.get("bbox"), 4))]


_TOOL_CALL = "<tool_call>"
_GIVING_UP = Call("terminate", (), ('"failure"',))


def _jedi_questions(exchange: Exchange) -> list[Question]:
    """Tool calls, and boxes as a corner and a size, in pixels of the resized screenshot.

    The description of its tool states that size. Other sets in this layout state another, such as Qwen3-VL's 1000x1000.
    """
    reply = "\n".join(exchange.replies)
    space = STATED_SIZE if exchange.resolution else "resized"
    if not (texts := tagged(reply, "tool_call")):
        return _prose_questions(space, exchange)
    if len(texts) > MAX_CALLS:
        raise bad_action(f"has over {MAX_CALLS} calls")
    prose, calls = reply.partition(_TOOL_CALL)[0], with_whole_drags([parse_tool_call(text) for text in texts])
    step = step_in(prose)
    question = action_question(exchange, step, calls, space, prose)
    if step or question.unchecked or len(question.calls) > 1:
        return [question]
    # Outside an episode, these say that the screen does not have what was asked for.
    call = _GIVING_UP if question.places == [(-1, -1)] else question.calls[0]
    refuses = call.name == "wait" or call[:3] == _GIVING_UP[:3]
    return [question._replace(calls=[call], unchecked="refusal") if refuses else question]


# A call without its module could also be a line within ScaleCUA's <action>.
_AGUVIS_CALL = re.compile(r"(?:^(?:pyautogui|mobile|browser)\.\w+|\A(?:answer|click))\(", re.MULTILINE)


def _aguvis_questions(exchange: Exchange) -> list[Question]:
    """PyAutoGUI calls from 0 to 1. In stage 2, a turn of prose comes before the turn of code."""
    reply = "\n".join(exchange.replies)
    # The last turn holds the code, in some copies after the prose.
    last = exchange.replies[-1] if exchange.replies else ""
    if not last.strip():
        raise BadRow("no_label", "The turn has no reply.")
    code = last[call.start() :] if (call := _AGUVIS_CALL.search(last)) and step_in(last[: call.start()]) else last
    prose = reply.removesuffix(code)
    question = action_question(exchange, prose and step_in(prose), parse_calls(code), "0-1", prose)
    # The system turn lists the functions on offer.
    return [question._replace(domain="mobile") if "mobile." in exchange.system else question]


_SCALECUA_TAG = re.compile(r"<action>|<ref>|<(?:box|point)>\[\[")
_SCALECUA_PLACE = re.compile(r"(?:\[\[|<(?:box|point)>[\[(]?) ?\d")
_REF = re.compile(r"</?ref>")


def _is_scalecua(fields: Fields) -> bool:
    return any_turn_matches(fields, _SCALECUA_TAG) or (
        "width" in fields and any_turn_matches(fields, re.compile(r"\[\[\d"))
    )


def _scalecua_questions(exchange: Exchange) -> list[Question]:
    """Actions run from 0 to 1; grounding and referring count in thousandths."""
    reply = "\n".join(exchange.replies)
    if code := tagged(reply, "action"):
        step = " ".join(tagged(reply, "operation"))
        return [action_question(exchange, step, parse_calls("\n".join(code)), "0-1")]
    # A place within <ref> is part of the description.
    asks_about_a_place = _SCALECUA_PLACE.search(exchange.prompt.partition("<ref>")[0])
    if not asks_about_a_place and "<ref>" in reply:
        return [
            _scalecua_grounding(exchange.image, *piece.partition("</ref>")[::2]) for piece in reply.split("<ref>")[1:]
        ]
    if not asks_about_a_place and (described := tagged(exchange.prompt, "ref")):
        return [_scalecua_grounding(exchange.image, described[0], reply)]
    return _prose_questions("0-1000", exchange._replace(replies=[_REF.sub("", reply)]))


def _scalecua_grounding(image: str, description: str, answer: str) -> Question:
    if not (place := _single_place(answer)):
        raise BadRow("invalid_label", "A description is followed by no point or box.")
    return Question(image, "grounding", description, "0-1000", place)


_ATLAS_ACTION = re.compile(r"^actions:\n([A-Z_]+)(?: (.*))?\s*\Z", re.MULTILINE)
_ATLAS_CALLS = {
    "PRESS_BACK": "back()",
    "PRESS_HOME": "home()",
    "PRESS_RECENT": "press('app_switch')",
    "ENTER": "press('enter')",
    "COMPLETE": "terminate('success')",
    "IMPOSSIBLE": "terminate('failure')",
}


def _atlas_questions(exchange: Exchange) -> list[Question]:
    """OS-Atlas's steps, in thousandths. What it calls thoughts is the step's instruction."""
    reply = "\n".join(exchange.replies)
    if not (found := _ATLAS_ACTION.search(reply)):
        raise BadRow("no_label", "The turn has no action.")
    name, argument = found[1], (found[2] or "").strip()
    if name in _ATLAS_CALLS:
        calls = parse_calls(_ATLAS_CALLS[name])
    elif argument.startswith("<point>"):
        calls = [make_call("", name, [list(_single_place(argument))], {})]
    else:
        value = argument.removeprefix("[").removesuffix("]")
        calls = [make_call("", name, [value.lower() if name == "SCROLL" else value] if value else [], {})]
    step = reply[: found.start()].strip().removeprefix("thoughts:")
    task, has_history, history = exchange.prompt.rpartition("\nTask:")[2].partition("\nHistory:")
    goal = task.partition(" You need to:")[0].strip()
    question = step_question(exchange.image, step, "0-1000", calls)
    return [in_episode(question, None, goal, read_history(history) if has_history else None)]


_CENTRES = ("coordinate", "cordinate")  # some published files have the second spelling
_IMAGE_FIELDS = ("image", "images", "image_path", "img_filename", "file_name")


def _is_groundcua_for_rl(fields: Fields) -> bool:
    return all(fields.get(name) is not None for name in ("unique_id", "image_path", "bbox"))


def _is_groundcua(fields: Fields) -> bool:
    """Benchmarks have a platform and a box too. But they name their screenshot, where these rows imply it."""
    if _is_groundcua_for_rl(fields):
        return True
    implied = f"{fields.get('platform')}/{fields.get('id')}.png"
    if any(fields.get(name) and not str(fields[name]).endswith(implied) for name in _IMAGE_FIELDS):
        return False
    return "elements" in fields or ("platform" in fields and any(name in fields for name in ("bbox", *_CENTRES)))


def _groundcua_questions(fields: Fields) -> Sequence[Question | BadRow]:
    """In pixels: files of instructions, and a file of elements for each screenshot."""
    if isinstance(elements := fields.get("elements"), list) and isinstance(fields.get("path"), str):
        path = PurePosixPath(fields["path"])
        return read_each(partial(_groundcua_element, f"{path.parent.name}/{path.stem}.png"), elements)
    if _is_groundcua_for_rl(fields):
        image = read_image(fields)
    elif isinstance(fields.get("platform"), str) and fields.get("id") is not None:
        image = f"{fields['platform']}/{fields['id']}.png"
    else:
        raise BadRow("no_image", "The row has no platform and id to name its screenshot.")
    instruction = fields.get("instruction")
    if not instruction and isinstance(variants := fields.get("all_instructions"), dict):
        instruction = next(filter(None, variants.values()), None)
    centre = next(filter(None, map(fields.get, _CENTRES)), None)
    place = read_place(fields["bbox"], 4) if fields.get("bbox") else read_place(centre, 2)
    return [Question(image, "grounding", read_text(instruction, "instruction"), "pixels", place, domain="desktop")]


def _groundcua_element(image: str, element: Any) -> list[Question]:
    if not isinstance(element, dict):
        raise BadRow("not_an_object", "The element is not a JSON object.")
    text, box = read_text(element.get("text"), "element's text"), read_place(element.get("bbox"), 4)
    return [Question(image, "grounding", text, "pixels", box, domain="desktop")]


# A row is in the first that recognises it.
LAYOUTS = {
    "jori": Layout(is_jori, jori_questions),
    "agentnet": Layout(episodes.is_agentnet, episodes.agentnet_questions),
    "androidcontrol": Layout(episodes.is_androidcontrol, episodes.androidcontrol_questions),
    "aitz": Layout(episodes.is_aitz, episodes.aitz_questions),
    "gui-odyssey": Layout(episodes.is_odyssey, episodes.odyssey_questions),
    "os-atlas": Layout(partial(any_turn_matches, pattern=_ATLAS_ACTION), partial(read_each_exchange, _atlas_questions)),
    "gta1": Layout(_is_gta1, _gta1_questions),
    "jedi": Layout(
        partial(any_turn_matches, pattern=re.compile(_TOOL_CALL)), partial(read_each_exchange, _jedi_questions), "xywh"
    ),
    "aguvis": Layout(partial(any_turn_matches, pattern=_AGUVIS_CALL), partial(read_each_exchange, _aguvis_questions)),
    "scalecua": Layout(_is_scalecua, partial(read_each_exchange, _scalecua_questions)),
    "groundcua": Layout(_is_groundcua, _groundcua_questions),
    "plain conversation": Layout(
        partial(any_turn_matches, pattern=_BRACKETED_PLACE),
        partial(read_each_exchange, partial(_prose_questions, None)),
    ),
}


def recognise(rows: Iterable[Fields]) -> str | None:
    """The layout of most rows. Plain conversations count only where there is no other."""
    votes = Counter(next((name for name, layout in LAYOUTS.items() if layout.recognises(row)), None) for row in rows)
    return max(filter(None, votes), key=lambda name: (name != "plain conversation", votes[name]), default=None)


def read_questions(layout: str, fields: Fields | BadRow) -> Sequence[Question | BadRow]:
    """At least one."""
    if isinstance(fields, BadRow):
        return [fields]
    try:
        return LAYOUTS[layout].questions(fields) or [BadRow("no_label", "The record has no question.")]
    except BadRow as bad:
        return [bad.with_traceback(None)]
