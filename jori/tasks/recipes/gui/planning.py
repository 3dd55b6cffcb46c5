"""What is kept of a step's episode, with personal data masked, and the planning sample that is made of it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import xxhash

from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.prompts import Prompts, fill
from jori.tasks.recipes.gui.actions import as_plain_text
from jori.tasks.recipes.gui.decide import on_screen
from jori.tasks.recipes.gui.instructions import without_places
from jori.tasks.recipes.gui.questions import PastStep, Question, without_images
from jori.tasks.recipes.gui.steps import as_past

STEP_TYPE = pa.struct({"instruction": pa.string(), "action": pa.string()})
# To trainers, a column named `history` holds the earlier turns of a conversation.
EPISODE_COLUMNS = {
    "episode": pa.string(),
    "step": pa.int32(),
    "goal": pa.string(),
    "previous_steps": pa.list_(STEP_TYPE),
    "thought": pa.string(),
}
Step = Mapping[str, str | None]


class EpisodeFields(NamedTuple):
    """EPISODE_COLUMNS, and the step itself, masked as they are."""

    episode: str | None = None
    step: int | None = None  # from 1
    goal: str | None = None
    previous_steps: Sequence[Step] | None = None  # None if the source does not tell them
    thought: str | None = None
    masked_step: Step | None = None
    source_step: int | None = None  # if the previous steps are to be taken from other rows


def episode_fields(
    question: Question, action_of: Callable[[PastStep], str], tokens: Tokens, max_history: int
) -> EpisodeFields:
    if not (context := question.context):
        return EpisodeFields()
    goal = as_plain_text(without_images(context.goal))
    episode = mask_reference(context.id, DEFAULT_TOKENS) if context.id else _named_by_goal(goal) if goal else None
    number = None if context.history is None else len(context.history) + 1
    if not goal:
        return EpisodeFields(episode, number)
    steps = [*(context.history or ())[-max_history:], as_past(question)]
    texts = [goal, without_places(context.thought, question.places)]
    for step in steps[:-1]:
        texts += [without_places(step.instruction, [at for call in step.calls for at in call.places]), action_of(step)]
    masked_goal, thought, *rest = _masked([*texts, steps[-1].instruction, action_of(steps[-1])], tokens)
    *previous, current = ({"instruction": rest[index], "action": rest[index + 1]} for index in range(0, len(rest), 2))
    return EpisodeFields(episode, number, masked_goal, previous if number else None, thought, current, context.number)


@lru_cache(256)
def _named_by_goal(goal: str) -> str:
    """Where a row is one step and has no episode id, only the goal ties it to the other steps."""
    (masked,) = _masked([goal], DEFAULT_TOKENS)
    return "goal-" + xxhash.xxh3_64_hexdigest(" ".join(str(masked).casefold().split()).encode())


_PLACE = re.compile(r"(<(?:point|box)>[^<]*</(?:point|box)>)")


def _masked(texts: Sequence[str], tokens: Tokens) -> list[str | None]:
    """In one scan, so that a value goes from all of them. Places are left out of it: they can look like a number."""
    pieces = [_PLACE.split(text) for text in texts]
    masked = iter(mask_record([prose for parts in pieces for prose in parts[::2]], None, tokens)[0])
    for parts in pieces:
        parts[::2] = [next(masked).decode() for _ in parts[::2]]
    return ["".join(parts) or None for parts in pieces]


def steps_in_unit_space(steps: Iterable[Step], extent: tuple[int, int]) -> list[Step]:
    """An action with a place off the screen is left out, since no convention can spell it."""

    def converted(action: str | None) -> str | None:
        if not action or None in [on_screen(place, extent) for place in marks.places(action)]:
            return None
        return action_in_unit_space(action, extent)

    return [{**step, "action": converted(step["action"])} for step in steps]


def action_in_unit_space(action: str, extent: tuple[int, int]) -> str:
    return marks.rewrite(action, lambda place: marks.mark(on_screen(place, extent) or place))


def planning_prompt(prompts: Prompts, language: str, goal: str, fields: EpisodeFields) -> str:
    previous, unknown = fields.previous_steps, fill(prompts, "not_recorded", language)
    lines = [
        f"{number}. {' → '.join(_on_one_line(step)) or unknown}"
        for number, step in enumerate(previous or (), (fields.step or 1) - len(previous or ()))
    ]
    history = unknown if previous is None else "\n".join(lines) or fill(prompts, "no_steps", language)
    return fill(prompts, "next_action", language, goal=goal, steps=history)


def _on_one_line(step: Step) -> list[str]:
    parts = " ".join((step["instruction"] or "").split()), (step["action"] or "").replace("\n", "; ")
    return list(filter(None, parts))


def planning_turns(prompts: Prompts, language: str, fields: EpisodeFields) -> tuple[str, str]:
    """The prompt asks for the parts that the reply has, so that datasets with and without thoughts can be mixed."""
    assert fields.goal and fields.masked_step
    parts = {"Thought": fields.thought, "Step": fields.masked_step["instruction"]}
    parts = {label: text for label, text in (parts | {"Action": fields.masked_step["action"]}).items() if text}
    asked = planning_prompt(prompts, language, fields.goal, fields)
    if len(parts) == 1:
        return asked, str(parts["Action"])
    request = fill(prompts, "plan_first", language, parts=", ".join(parts))
    return f"{asked} {request}", "\n".join(f"{label}: {text}" for label, text in parts.items())
