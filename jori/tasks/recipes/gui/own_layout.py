"""jori's own layout, and `dataset.columns`, which puts any table of samples or episodes into it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jori.infra.errors import UserError
from jori.schemas.gui import GuiColumns
from jori.tasks.data.fields import as_id, has_field, is_blank, parsed, pop_field
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.recipes.gui.actions import call_of_object, parse_calls
from jori.tasks.recipes.gui.questions import (
    Call,
    Context,
    Fields,
    Place,
    Question,
    optional_text,
    read_image,
    read_place,
    read_text,
    stated_size,
)
from jori.tasks.recipes.gui.steps import ReadStep, in_episode, read_episode, read_history

_POINTING_ACTIONS = {"click", "double_click", "triple_click", "right_click", "middle_click", "long_press"}
_POINTING_ACTIONS |= {"move", "select"}
_LISTED_FIELDS = 30

# jori's name for a field, and the source's. A place may be spread over several.
Columns = Mapping[str, Sequence[str]]


def is_jori(fields: Fields) -> bool:
    has_label = "point" in fields or "box" in fields or "action" in fields
    return ("instruction" in fields and has_label) or ("goal" in fields and (has_label or "steps" in fields))


def jori_questions(fields: Fields) -> list[Question | BadRow]:
    """An image, an instruction or a goal, and a point, a box or an action, from 0 to 1. Or a goal and its `steps`."""
    if steps := _steps(fields):
        return read_episode(fields.get("episode") or fields.get("id"), fields.get("goal"), steps, _step)
    goal, episode = optional_text(fields.get("goal"), "goal"), fields.get("episode")
    if not goal:
        read_text(fields.get("instruction"), "instruction")
    question = _question(fields, "action" if goal else None)
    if (not goal or question.task != "action") and is_blank(episode):
        return [question]
    history = read_history(fields["history"]) if goal and fields.get("history") is not None else None
    if history is None and as_id(episode) and (number := _step_number(fields.get("step"))) is not None:
        question = question._replace(context=(question.context or Context())._replace(number=number))
    return [in_episode(question, episode, goal if question.task == "action" else "", history)]


def _step_number(value: Any) -> int | None:
    number = as_id(value) or ""
    return int(number) if number.isdecimal() and len(number) < 10 else None


def _steps(fields: Fields) -> list[Any]:
    steps = parsed(fields.get("steps"))
    return steps if isinstance(steps, list) and any(isinstance(step, dict) for step in steps) else []


def _step(step: Fields) -> ReadStep:
    return _question(step | {"task": "action"}, None)._replace(resolution=stated_size(step)), None


def _question(fields: Fields, usual_task: str | None) -> Question:
    image, instruction = read_image(fields), optional_text(fields.get("instruction"), "instruction")
    place, action = _place(fields), fields.get("action")
    task = fields.get("task") or usual_task or ("action" if action else "grounding")
    if task not in ("grounding", "action", "referring"):
        raise BadRow("unknown_task", "The task is not grounding, action or referring.")
    if not place and not (task == "action" and action):
        raise BadRow("no_label", "The row has no point, box or action for its task.")
    calls = _calls(action or "click", place) if task == "action" else ()
    thought = optional_text(fields.get("thought"), "thought") if calls else ""
    return Question(
        image, task, instruction, "0-1", place, calls, context=Context(thought=thought) if thought else None
    )


def _place(fields: Fields) -> Place:
    for name, length in (("box", 4), ("point", 2)):
        if (value := parsed(fields.get(name))) not in (None, "", []):
            return read_place(value, length)
    return ()


def _calls(action: Any, place: Place) -> list[Call]:
    """An action may be only a name, and may leave its place to the row."""
    if isinstance(described := parsed(action), dict):
        first, rest = call_of_object(described), list[Call]()
    else:
        first, *rest = parse_calls(f"{action}()" if read_text(action, "action").isidentifier() else action)
    if place and not first.places and first.name in _POINTING_ACTIONS:
        first = first._replace(places=(place,))
    return [first, *rest]


def chosen_columns(settings: GuiColumns) -> Columns:
    return {name: [given] if isinstance(given, str) else given for name, given in settings if given}


def with_columns_mapped(columns: Columns, record: Record) -> Record:
    if not columns or not isinstance(record.fields, dict):
        return record
    fields = _renamed(columns, record.fields)
    if steps := _steps(fields):
        fields["steps"] = [_renamed(columns, step) if isinstance(step, dict) else step for step in steps]
    return record._replace(fields=fields)


def _renamed(columns: Columns, fields: Fields) -> Fields:
    """A field that is mapped no longer means what its own name would."""
    taken = {source for sources in columns.values() for source in sources}
    renamed = {name: value for name, value in fields.items() if name not in taken}
    if renamed.get("task") not in ("grounding", "action", "referring"):  # other tables mean other things by it
        renamed.pop("task", None)
    for name, sources in columns.items():
        values = [pop_field(dict(fields), source) for source in sources]
        renamed[name] = None if all(map(is_blank, values)) else values[0] if len(values) == 1 else values
    return renamed


def check_columns(columns: Columns, records: Sequence[Record]) -> None:
    """Any row may lack a mapped field, but one that none of the first has is misspelt."""
    rows = list(_rows_and_steps(columns, records))
    for name, sources in columns.items():
        for source in sources:
            if rows and not any(has_field(row, source) for row in rows):
                seen = list(dict.fromkeys(field for row in rows for field in row))
                raise UserError(
                    f"{records[0].file} has no field {source}, which dataset.columns.{name} names. Its fields are: "
                    f"{', '.join(seen[:_LISTED_FIELDS])}. A dot reaches into an object, as in meta.key."
                )


def _rows_and_steps(columns: Columns, records: Sequence[Record]) -> Iterator[Fields]:
    for record in records:
        if isinstance(record.fields, dict):
            yield record.fields
            yield from (step for step in _steps(_renamed(columns, record.fields)) if isinstance(step, dict))
