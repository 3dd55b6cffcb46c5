"""GRPO's problems from rows: jori's own, and those of TRL, ms-swift and verl."""

import string
from contextlib import suppress
from typing import Any

from jori.tasks.data.conversations.conversation import Conversation, check_turns
from jori.tasks.data.conversations.messages import unsupported
from jori.tasks.data.conversations.reader import read_conversation, read_prompt
from jori.tasks.data.fields import first_of, parsed
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.data.questions.question import read_turn
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.packs import NotCheckable, Unfit
from jori.tasks.training.rewards import Problem, final_answer


def own_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    if "target" in row and (row.get("task") == "referring" or not row["target"]):
        raise NotCheckable("A GUI sample has nothing to click.")
    asked = _prompt(row)
    if "target" in row:
        return asked, Problem(asked.messages, target=row["target"])
    if "options" in row:
        return asked, Problem(asked.messages, row["answer"], row["options"])
    with suppress(Unfit):
        if (problem := _answered(asked, _last_reply(row))).options:
            return asked, problem
    raise NotCheckable("A question has no options, so its answer cannot be checked.")


def users_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    nested = [inner for name in ("reward_model", "extra_info") if isinstance(inner := parsed(row.get(name)), dict)]
    fields = {name: value for layer in (*nested, row) for name, value in layer.items() if value is not None}
    answer = first_of(fields, "answer", "solution", "ground_truth")
    if not isinstance(answer, str | int | float | None):
        raise Unfit("An answer is neither text nor a number.")
    asked = _prompt(row)
    if isinstance(target := parsed(first_of(fields, "target", "box", "bbox", "point")), list):
        in_range = all(type(number) in (int, float) and 0 <= number <= 1 for number in target)
        if (
            len(target) not in (2, 4)
            or not in_range
            or not asked.images
            or target[0] > target[-2]
            or target[1] > target[-1]
        ):
            raise Unfit(
                "A target is not [x, y] or [x1, y1, x2, y2], from 0 to 1, on an image. The gui flow converts others."
            )
        return asked, Problem(asked.messages, target=target)
    options = parsed(first_of(fields, "options", "choices"))
    options = list(map(str, options)) if isinstance(options, list) else []
    return asked, _answered(asked, _last_reply(row) if answer is None else str(answer), options)


def _prompt(row: dict[str, Any]) -> Conversation:
    asked = read_prompt(row)
    check_turns(asked.messages)
    if fields := [field for field in asked.special_fields if field != "weight"]:
        raise unsupported(fields[0], "which GRPO's prompts and rewards do not have")
    if not asked.messages or asked.messages[-1].role != "user":
        raise Unfit("A prompt does not end in a user's turn.")
    return asked


def _last_reply(row: dict[str, Any]) -> str:
    conversation = read_conversation(row)
    if (last := conversation.messages[-1]).role != "assistant":
        raise Unfit("A row has no `answer`, `solution` or last reply to check against.")
    if not last.weight:
        raise unsupported("loss", "or `weight` that marks its last reply as one not to learn")
    if conversation.objects or last.tool_calls:
        raise unsupported(conversation.special_fields[0], "which GRPO's prompts and rewards do not have")
    return last.text


def _answered(asked: Conversation, reply: str, options: list[str] | None = None) -> Problem:
    """Options that have no column may be written in the question."""
    if not (answer := final_answer(reply)):
        raise Unfit("A row has no one final answer.")
    if options:
        if (right := read_choice(answer, options)) is None:
            raise Unfit("An answer is not the letter or the text of one option.")
        return Problem(asked.messages, string.ascii_uppercase[right], options)
    with suppress(BadRow):
        choices = read_turn(asked.messages[-1].text, answer).choices
        if choices and choices.alphabet == string.ascii_uppercase:
            return Problem(asked.messages, choices.alphabet[choices.right], choices.options)
    return Problem(asked.messages, answer)
