"""Answerable rows, with options that look as a twin's do.

Among n options, "none of these" should be right once in n times that it is offered. Twins make it right for `share`
of the rows, so n - 1 times as many answerable rows get it as a wrong option. Likewise for a list that is one short.
"""

from random import Random

from jori.schemas.multi_image import REMOVE_IMAGE, REPLACE_IMAGE, MultiImageSettings
from jori.tasks.data.questions.options import Kind, also_naming, kind_of, labels_in
from jori.tasks.data.questions.question import Sample
from jori.tasks.data.questions.wording import NONE_PHRASES
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import redraw
from jori.tasks.recipes.multi_image.exchanges import Exchange, as_it_is, disguised, labels_explained
from jori.tasks.recipes.multi_image.questions import Question, read_question
from jori.tasks.recipes.multi_image.rows import Row
from jori.tasks.recipes.multi_image.twins import may_ask

_DISGUISING = 2


def is_answerable(sample: Sample) -> bool:
    """MuirBench tells the two of a pair apart only by the text of the right option."""
    if sample.answerable is not None:
        return sample.answerable
    rights = (turn.choices.options[turn.choices.right] for turn in sample.turns if turn.choices)
    return not (sample.counterpart and any(kind_of(right) is Kind.NONE for right in rights))


def original_exchanges(recipe: Recipe[MultiImageSettings], row: Row) -> list[Exchange]:
    exchanges, first_image = [], 0
    for number, turn in enumerate(row.sample.turns):
        exchanges.append(
            _multiple_choice(recipe, row, number, first_image) if turn.choices else as_it_is(turn, first_image)
        )
        first_image += turn.image_count
    return exchanges


def _multiple_choice(recipe: Recipe[MultiImageSettings], row: Row, number: int, first_image: int) -> Exchange:
    turns, rng = row.sample.turns, Random(redraw(row.draw, _DISGUISING + number))
    question, turn = read_question(row.sample, number, row.hashes, bool(recipe.models)), turns[number]
    assert question.menu and turn.choices
    labels = turn.choices.alphabet[: len(turn.choices.options)]
    named = labels_explained(turn.answer, turn.choices)
    # A later turn may come back to them: "Why not B?"
    for later in turns[number + 1 :]:
        if later.choices:
            break
        named |= labels_in(f"{later.stem}\n{later.answer}", labels)
    menu = also_naming(question.menu, named)
    if not row.may_get_twin:  # one of a pair stays as its counterpart knows it
        return disguised(turn, turn.choices, menu, first_image, None, "", False, rng)
    like = _method_to_resemble(recipe, question, len(turns), rng)
    phrase = rng.choice(NONE_PHRASES[question.language]) if like else ""
    return disguised(turn, turn.choices, menu, first_image, like, phrase, recipe.settings.options.shuffle, rng)


def _method_to_resemble(recipe: Recipe[MultiImageSettings], question: Question, turns: int, rng: Random) -> str | None:
    settings = recipe.settings
    asked = [method for method in (REPLACE_IMAGE, REMOVE_IMAGE) if recipe.models and may_ask(question, method)]
    weights = {
        method: weight for method, weight in settings.methods if weight and method in (*question.methods, *asked)
    }
    assert question.menu
    wrong_options = max(len(question.menu.options) - 1, 2)
    if not settings.options.disguise or not weights or rng.random() >= settings.share * wrong_options / turns:
        return None
    return rng.choices(list(weights), list(weights.values()))[0]
