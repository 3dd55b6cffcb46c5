"""Keeps a problem's options from giving its answer away: by their wording, their length or their order."""

import random
import re
from collections.abc import Sequence

from jori.tasks.recipes.reasoning.context import LETTERS, Problem

BLIND_RULES = ("most_typical", "longest", "shortest", "echoes_question")
_WORD = re.compile(r"\w+")
_KOREAN_PARTICLE = re.compile(r"(?<=[가-힣])(?:에서|으로|[은는이가을를의에와과로])$")
_FUNCTION_WORDS = set(_WORD.findall("a an the of to in on at by for with from and or is are it its s his her their"))
_MAX_LENGTH_RATIO, _MIN_CHARS_LONGER = 1.6, 12


def _words(text: str) -> set[str]:
    return {_KOREAN_PARTICLE.sub("", word) for word in _WORD.findall(text.casefold())} - _FUNCTION_WORDS


def _shared_words(options: Sequence[str]) -> list[int]:
    """Per option, the words that it shares with each of the others, summed."""
    words = list(map(_words, options))
    return [sum(len(own & other) for other in words if other is not own) for own in words]


def blind_rule_scores(problem: Problem) -> dict[str, float]:
    """The chance that each rule, which reads neither the image nor the caption, picks the answer. Ties are drawn."""
    lengths, asked = list(map(len, problem.options)), _words(problem.question)
    preferences = (
        _shared_words(problem.options),
        lengths,
        [-length for length in lengths],
        [len(asked & _words(option)) for option in problem.options],
    )
    return {
        rule: (values[problem.right] == max(values)) / values.count(max(values))
        for rule, values in zip(BLIND_RULES, preferences, strict=True)
    }


def imbalance(options: Sequence[str]) -> str | None:
    """Says how one option stands out.

    It does not matter whether that option is right. If only right ones were rejected, a student could learn to rule
    out whichever stands out.
    """
    *_, second, most = sorted(_shared_words(options))
    if most > second:
        return "One option shares more words with the others than they do, as if they were made from it."
    *_, second, longest = sorted(map(len, options))
    if longest > _MAX_LENGTH_RATIO * second and longest - second >= _MIN_CHARS_LONGER:
        return "One option is far longer than the others."
    return None


def shuffle_options(problems: Sequence[Problem], rng: random.Random) -> None:
    """The right option takes each place once in every four problems, in an order that cannot be learnt."""
    places: list[int] = []
    for problem in problems:
        places = places or rng.sample(range(len(LETTERS)), len(LETTERS))
        right, *wrong = problem.options
        rng.shuffle(wrong)
        problem.right = places.pop()
        problem.options = [*wrong[: problem.right], right, *wrong[problem.right :]]


def rotated(problem: Problem, places: int) -> Problem:
    """A model that favours a letter must not pass or fail every try of a check for that reason."""
    count = len(problem.options)
    options = [problem.options[(index - places) % count] for index in range(count)]
    return problem.model_copy(update={"options": options, "right": (problem.right + places) % count})
