"""What GRPO checks a reply for: the right answer, a readable form, and a click inside its box."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.train import Rewards
from jori.tasks.choices import comparable, read_choice
from jori.tasks.data.conversations.conversation import Message
from jori.tasks.gui.conventions import Convention, read_place
from jori.tasks.gui.verdicts import distance_to

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*+"
# A template may have opened the thinking in the prompt.
_THOUGHT = rf"\s*+(?:<think>)?+{_UNTAGGED}</think>"
_ANSWER = rf"{_UNTAGGED}<answer>{_UNTAGGED}</answer>\s*+"
_FINAL = re.compile(rf"<answer>({_UNTAGGED})</answer>|\\boxed\{{((?:[^{{}}]|\{{[^{{}}]*+\}})*+)\}}", re.DOTALL)


class Problem(NamedTuple):
    """One with a target is to be clicked, one with options to be chosen from, and any other to be answered."""

    turns: Sequence[Message]
    answer: str = ""  # for options, a capital letter
    options: Sequence[str] = ()
    target: Sequence[float] = ()  # a point or a box, from 0 to 1
    frame: tuple[int, int] = (1, 1)  # the size at which the model sees its screenshot


class Verdict(NamedTuple):
    reward: float
    right: bool


def outside_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(reply: str) -> str | None:
    """What it tags or boxes outside its thinking, or else all of that. Several different answers are none."""
    said = outside_thinking(reply)
    answers = [inner for found in _FINAL.finditer(said) for inner in found.groups() if inner is not None] or [said]
    answers = [
        final_answer(one) or "" if one != said and "\\boxed{" in one and len(one) < 500 else one for one in answers
    ]
    return answers[0].strip() if len(set(map(comparable, answers))) == 1 and answers[0].strip() else None


def judge(problem: Problem, reply: str, convention: Convention, rewards: Rewards) -> Verdict:
    if problem.target:
        place = read_place(reply, convention, *problem.frame)
        readable, worth = bool(place), rewards.click
        point = ((place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2) if place else None
        right = round(distance_to(problem.target, point), 9) <= rewards.distance * (len(problem.target) == 2)
    elif problem.options:
        choice = read_choice(reply, problem.options)
        readable, right, worth = choice is not None, choice == ord(problem.answer) - ord("A"), rewards.correctness
    else:
        answer = final_answer(reply)
        readable, worth = answer is not None, rewards.correctness
        right = readable and comparable(answer or "") == comparable(problem.answer)
    return Verdict(worth * right + rewards.format * (readable and _has_asked_tags(problem, reply)), right)


def _has_asked_tags(problem: Problem, reply: str) -> bool:
    asked = "".join(part for turn in problem.turns if turn.role != "assistant" for part in turn.parts if part)
    form = _THOUGHT * ("<think>" in asked) + (_ANSWER if "<answer>" in asked else ".*")
    return bool(re.fullmatch(form, reply, re.DOTALL))
