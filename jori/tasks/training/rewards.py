"""What GRPO checks a reply for: the right answer, a readable form, and a click inside its box."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.train import Rewards
from jori.tasks.data.conversations.conversation import Message
from jori.tasks.data.coordinates.conventions import Convention, distance_to, read_place
from jori.tasks.data.questions.choices import STYLE_COMMANDS, comparable, read_choice, without_markup

_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*+"
# A template may have opened the thinking in the prompt.
_THOUGHT = rf"\s*+(?:<think>)?+{_UNTAGGED}</think>"
_ANSWER = rf"{_UNTAGGED}<answer>{_UNTAGGED}</answer>\s*+"
_TAGGED = re.compile(rf"<answer>({_UNTAGGED})</answer>", re.DOTALL)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\[{}]|[{}]")
_ANSWER_LINE = re.compile(
    r"(?:\A|\n)[#>* _]{0,8}(?:(?:(?:the )?(?:final )?answer|정답|답)[*_]{0,3} ?:|the (?:final )?answer is:?(?=\s))"
    r"(?:[*_]{1,3}(?=\s))?\s{0,9}([^\n]+)\Z",
    re.IGNORECASE,
)
# Only what encloses a whole answer, since $, * and _ within one may be part of it.
_WRAPPER = re.compile(
    r"(?:(\*{1,3}|_{1,3}|\${1,2}|`{1,2})((?:(?!\1).)++)\1|\\\(((?:(?!\\\)).)++)\\\)|\\\[((?:(?!\\\]).)++)\\\]"
    rf"|\\(?:{STYLE_COMMANDS}) ?\{{((?:[^{{}}]|\{{[^{{}}]*+\}})++)\}}|```(?:[a-z]*+\n)?((?:(?!```).)++)```"
    r"|<(?:b|i|em|strong|code)>([^<]++)</[a-z]+>)\.?",
    re.DOTALL,
)
_MAX_WRAPPERS = 8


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
    """What it tags, boxes or ends on after "Answer:", or else all of it, outside its thinking and without markup
    around it. Several different answers are none."""
    said = outside_thinking(reply).replace("<|begin_of_box|>", "\\boxed{").replace("<|end_of_box|>", "}")
    tagged = _TAGGED.findall(said)
    answers = [answer for text in tagged for answer in _boxed(text) or [text]] + _boxed(_TAGGED.sub("", said))
    answers = [_unwrapped(answer) for answer in answers or [said]]
    return answers[0] if len(set(map(comparable, answers))) == 1 and answers[0] else None


def _boxed(text: str) -> list[str]:
    """The contents of each box that is closed, and holds no other box."""
    contents, start, depth = [], None, 0
    for found in _BOX_OR_BRACE.finditer(text):
        if len(found[0]) > 2:
            start, depth = found.end(), 0
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if start is not None and depth < 0:
            contents.append(text[start : found.start()])
            start = None
    return contents


def _unwrapped(answer: str) -> str:
    answer = answer.strip()
    for _ in range(_MAX_WRAPPERS):
        last_line = answer.rpartition("\n")[2]
        if found := _WRAPPER.fullmatch(answer):
            answer = found[found.lastindex or 0].strip()
        elif (found := _WRAPPER.fullmatch(last_line)) and _ANSWER_LINE.match(found[found.lastindex or 0]):
            answer = found[found.lastindex or 0]  # **Answer: 42**
        elif found := _ANSWER_LINE.search(answer):
            answer = found[1].strip()
        else:
            break
    return answer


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
        right = readable and comparable(without_markup(answer or "")) == comparable(without_markup(problem.answer))
    return Verdict(worth * right + rewards.format * (readable and _has_asked_tags(problem, reply)), right)


def _has_asked_tags(problem: Problem, reply: str) -> bool:
    asked = "".join(part for turn in problem.turns if turn.role != "assistant" for part in turn.parts if part)
    form = _THOUGHT * ("<think>" in asked) + (_ANSWER if "<answer>" in asked else ".*")
    return bool(re.fullmatch(form, reply, re.DOTALL))
