"""jori's own layout: image, instruction, and a point, a box or an action, from 0 to 1."""

from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.code import parse_calls
from jori.tasks.recipes.gui.layouts.questions import (
    Call,
    Fields,
    Layout,
    Place,
    Question,
    read_image,
    read_place,
    read_text,
)

_POINTING = ("click", "double_click", "triple_click", "right_click", "middle_click", "long_press", "move", "select")


def _recognises(fields: Fields) -> bool:
    return "instruction" in fields and ("point" in fields or "box" in fields or "action" in fields)


def _questions(fields: Fields) -> list[Question]:
    image, instruction = read_image(fields), read_text(fields.get("instruction"), "instruction")
    place, action = _place(fields), fields.get("action")
    task = fields.get("task") or ("action" if action else "grounding")
    if task not in ("grounding", "action", "referring"):
        raise BadRow("unknown_task", "The task is not grounding, action or referring.")
    if not place and not (task == "action" and action):
        raise BadRow("no_label", "The row has no point, box or action for its task.")
    calls = _calls(read_text(action or "click", "action"), place) if task == "action" else ()
    return [Question(image, task, instruction, "0-1", place, calls)]


def _place(fields: Fields) -> Place:
    for name, length in (("box", 4), ("point", 2)):
        if (value := fields.get(name)) not in (None, "", []):
            return read_place(value, length)
    return ()


def _calls(action: str, place: Place) -> list[Call]:
    """An action may be only a name, and may leave its place to the row."""
    first, *rest = parse_calls(f"{action}()" if action.isidentifier() else action)
    if place and not first.places and first.name in _POINTING:
        first = first._replace(places=(place,))
    return [first, *rest]


JORI = Layout(_recognises, _questions)
