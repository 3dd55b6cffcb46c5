import itertools
import random

import pytest

from jori.tasks.recipes.reasoning.context import Problem
from jori.tasks.recipes.reasoning.options import BLIND_RULES, blind_rule_scores, imbalance, rotated


def problem(options, right=0):
    return Problem(name="q1", level="single", question="What is on the red rug?", options=options, right=right)


def test_each_blind_rule_is_scored_with_its_ties():
    scores = blind_rule_scores(problem(["a red cup", "a red jug", "a blue cup", "a spoon"]))
    assert scores == {"most_typical": 1, "longest": 0, "shortest": 0, "echoes_question": 0.5}


@pytest.mark.parametrize(
    ("options", "is_balanced"),
    [
        (["red", "green", "blue", "light purple"], True),
        (["a red cup", "a red jug", "a blue cup", "a blue jug"], True),
        (["on the left", "on the right", "in the middle", "at the back"], True),
        (["빨간 컵을", "빨간 병을", "파란 컵이", "숟가락"], False),
        (["red", "green", "blue", "dark red with a thin white rim"], False),
    ],
)
def test_an_option_that_stands_out_is_noticed_in_any_place(options, is_balanced):
    assert {imbalance(order) is None for order in itertools.permutations(options)} == {is_balanced}


def test_a_rule_scores_one_in_all_over_the_four_possible_answers_and_rotation_changes_nothing():
    rng, words = random.Random(0), ["red", "blue", "cup", "jug", "rug", "the", "small"]
    for _ in range(200):
        options = [" ".join(rng.sample(words, rng.randint(1, 4))) for _ in range(4)]
        scores = [blind_rule_scores(problem(options, right)) for right in range(4)]
        assert [sum(own[rule] for own in scores) for rule in BLIND_RULES] == pytest.approx([1] * 4)
        turned = rotated(problem(options), rng.randrange(9))
        assert turned.options[turned.right] == options[0] and blind_rule_scores(turned) == scores[0]
