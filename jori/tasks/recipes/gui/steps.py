"""Makes a question a step of its episode: with the goal, the thought, and the steps before it."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from jori.tasks.data.fields import as_id, parsed
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.actions import call_of_object, parse_calls, parse_tool_call
from jori.tasks.recipes.gui.questions import (
    HISTORY,
    MAX_GOAL_CHARS,
    MAX_STEPS,
    NO_STEP_INSTRUCTION,
    STEP,
    Call,
    Context,
    Exchange,
    Fields,
    PastStep,
    Question,
    as_object,
    check_learned,
    not_learned,
    optional_text,
    read_exchanges,
    tagged,
    without_boilerplate,
)

# A step, and why it is not to be learned. Such a step was taken all the same, so it stays in the later ones' history.
ReadStep = tuple[Question, BadRow | None]


def step_question(image: str, instruction: Any, space: str, calls: Sequence[Call], thought: Any = None) -> Question:
    context = Context(thought=optional_text(thought, "thought"))
    return Question(image, "action", optional_text(instruction, "instruction"), space, (), calls, context=context)


def in_episode(question: Question, id: Any, goal: str, history: Sequence[PastStep] | None) -> Question:
    """A step without an instruction of its own gets the goal, which no verifier can check."""
    if len(goal) > MAX_GOAL_CHARS:
        raise BadRow("too_large", f"The goal is over the limit of {MAX_GOAL_CHARS:,} characters.")
    context = (question.context or Context())._replace(id=as_id(id), goal=goal, history=history)
    if question.instruction:
        return question._replace(context=context)
    return question._replace(context=context, instruction=goal, unchecked=NO_STEP_INSTRUCTION)


def as_past(question: Question) -> PastStep:
    instruction = "" if question.unchecked == NO_STEP_INSTRUCTION else question.instruction
    return PastStep(instruction, question.calls, question.resolution)


def _check_length(steps: Sequence[Any]) -> None:
    if len(steps) > MAX_STEPS:
        raise BadRow("too_large", f"The episode is over the limit of {MAX_STEPS:,} steps.")


def read_episode(
    id: Any, goal: Any, steps: Any, read: Callable[[Fields], ReadStep], domain: str | None = None
) -> list[Question | BadRow]:
    """One for each step. A step that cannot be read leaves a gap in the history, which says so."""
    if not isinstance(steps := parsed(steps), list):
        raise BadRow("no_label", "The episode has no list of steps.")
    _check_length(steps)
    goal = optional_text(goal, "goal")
    questions: list[Question | BadRow] = []
    history: list[PastStep] = []
    for step in steps:
        try:
            question, problem = read(as_object(step))
            questions.append(problem or in_episode(question._replace(domain=domain), id, goal, tuple(history)))
            history.append(as_past(question))
        except BadRow as bad:
            questions.append(bad.with_traceback(None))
            history.append(PastStep())
    return questions


_NUMBERED = re.compile(r"^[ \t]*(?:Step \d+ ?[:.]|\d+\.(?= ))", re.MULTILINE | re.IGNORECASE)
_CODE = re.compile(r"\b(?:pyautogui|mobile|browser|computer)\.\w+\(|^[A-Za-z_]+\(", re.MULTILINE)
_LABEL = re.compile(r"\AAction: ?", re.IGNORECASE)


def read_history(history: Any) -> list[PastStep]:
    """A list, or a text with a step per number or per line. A step is prose, calls, both, or an object."""
    if isinstance(history := parsed(history), str):
        history = _NUMBERED.split(history) if _NUMBERED.search(history) else history.splitlines()
        history = [entry for entry in history if entry.strip() not in ("", "None")]
    if not isinstance(history, list):
        raise BadRow("wrong_type", "The history is neither text nor a list.")
    _check_length(history)
    return [_past_step(entry) for entry in history]


def _past_step(entry: Any) -> PastStep:
    if isinstance(entry := parsed(entry), dict) and "action_type" in entry:
        return PastStep("", [call_of_object(entry)])
    if isinstance(entry, dict):
        action = _past_step(entry.get("action") or "")
        return action._replace(instruction=optional_text(entry.get("instruction"), "history") or action.instruction)
    text = _LABEL.sub("", optional_text(entry, "history"))
    with suppress(BadRow):  # it was prose after all
        if calls := tagged(text, "tool_call"):
            return PastStep(text.partition("<tool_call>")[0].strip(), list(map(parse_tool_call, calls)))
        if code := _CODE.search(text):
            return PastStep(text[: code.start()].strip(), parse_calls(text[code.start() :]))
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1]
    return PastStep(text[1:-1] if is_quoted else text)


_THOUGHT = re.compile(r"^Thoughts?:", re.MULTILINE | re.IGNORECASE)


def thought_in(prose: str) -> str:
    """What stands between the observation and the step."""
    _, *thoughts = _THOUGHT.split(prose, maxsplit=1)
    return STEP.split(thoughts[0], maxsplit=1)[0].strip() if thoughts else ""


def action_question(exchange: Exchange, step: str, calls: Sequence[Call], space: str, prose: str = "") -> Question:
    """A prompt with a history states the goal of an episode, which does not say what this step does."""
    prompt = without_boilerplate(exchange.prompt)
    goal, *history = HISTORY.split(prompt, maxsplit=1)
    if not (history or exchange.is_goal):
        return Question(exchange.image, "action", step or prompt, space, (), calls)
    question = step_question(exchange.image, step, space, calls, exchange.thought or thought_in(prose))
    return in_episode(question, None, goal.strip(), read_history(history[0]) if history else None)


def read_each_exchange(read: Callable[[Exchange], Sequence[Question]], fields: Fields) -> list[Question | BadRow]:
    """A bad turn costs only itself. Where the later prompts are only screenshots, the turns are an episode's steps."""
    questions: list[Question | BadRow] = []
    earlier: list[PastStep] = []
    exchanges = read_exchanges(fields)
    if exchanges[0].is_chained:
        _check_length(exchanges)
    for exchange in exchanges:
        past = PastStep()
        try:
            found = [question._replace(resolution=exchange.resolution) for question in read(exchange)]
            if exchange.is_chained and found and (context := found[0].context):
                past = as_past(found[0])
                found = [found[0]._replace(context=context._replace(history=(*(context.history or ()), *earlier)))]
            check_learned(exchange)
            questions += found
        except BadRow as bad:
            questions.append(bad.with_traceback(None) if exchange.is_learned else not_learned())
        earlier.append(past)
    return questions
