"""Conversations: which screenshot, prompt and reply go together, and what a step's own instruction is."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.gui.layouts.questions import Call, Fields, Question, each, read_images
from jori.tasks.readers.records import BadRow

_NUMBERED_IMAGE = re.compile(r"Image-\d+: ?<image>")
_BOILERPLATE = re.compile(r"(?:Please generate the next move[^\n]*+\s*+(?:Task:)?)?(?:Instruction:)?", re.IGNORECASE)
_HISTORY = re.compile(r"\s?\bPrevious (?:actions|operations) ?:", re.IGNORECASE)
_STEP = re.compile(r"^(?:Action|Low-level Instruction):", re.MULTILINE | re.IGNORECASE)


class Exchange(NamedTuple):
    image: str
    prompt: str  # without image marks
    replies: list[str]
    system: str
    is_goal: bool  # the prompt is that of a whole episode


def turns_of(fields: Fields) -> list[tuple[Any, Any]]:
    """Who speaks, and what they say."""
    turns = fields.get("conversations") or fields.get("messages")
    if not isinstance(turns, list):
        return []
    return [
        (turn.get("from") or turn.get("role"), turn.get("value", turn.get("content")))
        if isinstance(turn, dict)
        else (None, None)
        for turn in turns
    ]


def says(fields: Fields, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(text, str) and pattern.search(text) for _, text in turns_of(fields))


def read_exchanges(fields: Fields) -> list[Exchange]:
    system = ""
    prompts: list[str] = []
    replies: list[list[str]] = []
    for role, text in turns_of(fields):
        if not isinstance(text, str):
            text = ""  # its exchange will lack an instruction or a label
        role = str(role).strip().lower()
        if role in ("human", "user"):
            prompts.append(text)
            replies.append([])
        elif role == "system":
            system = text
        elif role not in ("gpt", "assistant"):
            # Passing over it could pair a reply with the wrong prompt.
            raise BadRow("unknown_role", "A turn is not from system, human, user, gpt or assistant.")
        elif replies:
            replies[-1].append(text)
    if not prompts:
        raise BadRow("no_instruction", "The row has no conversation with a human turn.")
    images = _current_images(read_images(fields), prompts)
    is_goal = len(prompts) > 1 and all(prompt.strip() == IMAGE_MARK for prompt in prompts[1:])
    is_episode = is_goal or any(map(_HISTORY.search, prompts))
    prompts = [without_images(prompt) for prompt in prompts]
    return [
        Exchange(image, prompts[0] if is_goal else prompt, reply, system, is_episode)
        for image, prompt, reply in zip(images, prompts, replies, strict=True)
    ]


def each_exchange(read: Callable[[Exchange], Sequence[Question]], fields: Fields) -> list[Question | BadRow]:
    return each(read, read_exchanges(fields))


def _current_images(images: list[str], prompts: list[str]) -> list[str]:
    """A turn is about the last screenshot shown so far; those before it are history."""
    if len(images) == 1:
        return images * len(prompts)
    current, shown = [], 0
    for prompt in prompts:
        shown += prompt.count(IMAGE_MARK)
        current.append(shown)
    if current[0] and shown == len(images) and not current[0] == len(images) == len(prompts):
        return [images[count - 1] for count in current]
    if len(images) == len(prompts):
        return images
    raise BadRow("unpaired_images", f"The row's {len(images)} screenshots match neither its marks nor its turns.")


def without_images(text: str) -> str:
    if "Image-" in text:
        text = _NUMBERED_IMAGE.sub("", text)
    return text.replace(IMAGE_MARK, "").strip()


def without_boilerplate(prompt: str) -> str:
    return _BOILERPLATE.sub("", prompt, count=1).strip()


def tagged(text: str, tag: str) -> list[str]:
    """What stands within each pair of these tags."""
    return [piece.partition(f"</{tag}>")[0].strip() for piece in text.split(f"<{tag}>")[1:]]


def step_in(prose: str) -> str:
    """What follows the observation and the thought."""
    _, *steps = _STEP.split(prose)
    return steps[-1].strip() if steps else ""


def action_question(exchange: Exchange, step: str, calls: Sequence[Call], space: str) -> Question:
    """A prompt with a history states the goal of an episode, which does not say what this step does."""
    if step:
        return Question(exchange.image, "action", step, space, (), calls)
    prompt = without_boilerplate(exchange.prompt)
    goal, *history = _HISTORY.split(prompt, maxsplit=1)
    instruction = goal if history and history[0].strip() in ("", "None") else prompt
    unchecked = "no_step_instruction" if history or exchange.is_goal else None
    return Question(exchange.image, "action", instruction, space, (), calls, unchecked)
