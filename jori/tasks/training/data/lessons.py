"""Preference pairs and checkable problems from rows: jori's own, and those of TRL, LLaMA-Factory, ms-swift and verl."""

import string
from contextlib import suppress
from typing import Any

from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.train import Method
from jori.tasks.choices import read_choice
from jori.tasks.interleaved.columns import parsed
from jori.tasks.multi_image.prose import read_turn
from jori.tasks.readers.records import BadRow
from jori.tasks.training.data.files import Row
from jori.tasks.training.data.layouts import (
    Conversation,
    Unfit,
    as_messages,
    first_of,
    messages_of,
    own_conversation,
    role_of,
    users_conversation,
)
from jori.tasks.training.rewards import Problem, final_answer

_UNKNOWN = {"role": "assistant", "content": "?"}  # lets a prompt be read and checked as a conversation is


def users_images(method: Method, row: Row) -> list[str | bytes]:
    if isinstance(row, BadRow) or method == "sft":
        return users_conversation(row).images
    return (users_pair if method == "dpo" else users_problem)(row)[0].images


def users_subject(row: dict[str, Any]) -> str | bytes:
    """Its first image, or else its text; of a pair, that of its prompt."""
    with suppress(Unfit):
        if first_of(row, "rejected", "rejected_response", "rejected_messages") is None:
            turns, images = users_conversation(row)
            return images[0] if images else repr([turn.parts for turn in turns])
    turns, images = _ending(row, [_UNKNOWN])
    return images[0] if images else repr([turn.parts for turn in turns])


def own_pair(row: dict[str, Any]) -> tuple[Conversation, Conversation]:
    return own_conversation(row, *row["chosen"]), own_conversation(row, *row["rejected"])


def users_pair(row: dict[str, Any]) -> tuple[Conversation, Conversation]:
    chosen = as_messages(row.get("chosen"), "assistant")
    rejected = as_messages(first_of(row, "rejected", "rejected_response", "rejected_messages"), "assistant")
    if not rejected or row.get("rejected_images"):
        raise Unfit("A row has no `rejected` or `rejected_response` to the same prompt and images.")
    better, worse = _ending(row, chosen[-1:] or messages_of(row)[-1:]), _ending(row, rejected[-1:])
    if len(rejected) > 1 and users_conversation(row | {"messages": rejected}).turns[-2] != better.turns[-2]:
        raise Unfit("The chosen and the rejected reply of a row answer different questions.")
    if better.turns[-1] == worse.turns[-1]:
        raise Unfit("The chosen and the rejected reply of a row are the same.")
    return better, worse


def _ending(row: dict[str, Any], reply: list[dict[str, Any]]) -> Conversation:
    """The row's prompt with this reply, in place of its own."""
    chosen = as_messages(row.get("chosen"), "assistant")
    messages = chosen if len(chosen) > 1 else messages_of(row)  # a pair may hold its prompt twice
    prompt = messages[:-1] if messages and role_of(messages[-1]) == "assistant" else messages
    if [role_of(message) for message in reply] != ["assistant"]:
        raise Unfit("A row's prompt is not followed by one reply of the assistant.")
    return users_conversation(row | {"messages": [*prompt, *reply], "completion": None})


def own_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    if "target" in row:
        if row["task"] == "referring" or not row["target"]:
            raise Unfit("A GUI sample has nothing to click.")
        asked = _without_reply(own_conversation(row))
        return asked, Problem(asked.turns, target=row["target"])
    if "options" in row:
        asked = _without_reply(own_conversation(row, _UNKNOWN))
        return asked, Problem(asked.turns, row["answer"], row["options"])
    asked, problem = _answered(own_conversation(row))
    if not problem.options:
        raise Unfit("A question has no options, so its answer cannot be checked.")
    return asked, problem


def users_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    nested = [one for name in ("reward_model", "extra_info") if isinstance(one := parsed(row.get(name)), dict)]
    fields = {name: value for one in (*nested, row) for name, value in one.items() if value is not None}
    if isinstance(target := parsed(first_of(fields, "target", "box", "bbox", "point")), list):
        asked = _without_reply(_ending(row, [_UNKNOWN]))
        is_a_place = len(target) in (2, 4) and all(type(one) in (int, float) and 0 <= one <= 1 for one in target)
        if not is_a_place or not asked.images or target[0] > target[-2] or target[1] > target[-1]:
            raise Unfit(
                "A target is not [x, y] or [x1, y1, x2, y2], from 0 to 1, on an image. The gui flow converts others."
            )
        return asked, Problem(asked.turns, target=target)
    answer = first_of(fields, "answer", "solution", "ground_truth")
    if not isinstance(answer, str | int | float | None):
        raise Unfit("An answer is neither text nor a number.")
    whole = users_conversation(row) if answer is None else _ending(row, as_messages(str(answer), "assistant"))
    options = parsed(first_of(fields, "options", "choices"))
    return _answered(whole, list(map(str, options)) if isinstance(options, list) else [])


def _without_reply(whole: Conversation) -> Conversation:
    return whole._replace(turns=whole.turns[:-1])


def _answered(whole: Conversation, options: list[str] | None = None) -> tuple[Conversation, Problem]:
    """Options that have no column may be written in the question."""
    asked = _without_reply(whole)
    if not (answer := final_answer(str(whole.turns[-1].parts[0]))):
        raise Unfit("A row has no one final answer.")
    if options:
        if (right := read_choice(answer, options)) is None:
            raise Unfit("An answer is not the letter or the text of one option.")
        return asked, Problem(asked.turns, string.ascii_uppercase[right], options)
    with suppress(BadRow):
        choices = read_turn("".join(part or IMAGE_MARK for part in asked.turns[-1].parts), answer).choices
        if choices and choices.alphabet == string.ascii_uppercase:
            return asked, Problem(asked.turns, choices.alphabet[choices.right], choices.options)
    return asked, Problem(asked.turns, answer)
