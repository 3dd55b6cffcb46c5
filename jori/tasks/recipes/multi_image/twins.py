"""Chooses the method, the turn and the image of a row's twin. All of it follows from the row's id and the seed."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from jori.schemas.multi_image import DELETE_OPTION, NONE_OPTION, REMOVE_IMAGE, REPLACE_IMAGE, MultiImageSettings
from jori.tasks.data.questions.wording import NONE_PHRASES
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import redraw
from jori.tasks.engine.row_images import Image
from jori.tasks.recipes.multi_image.exchanges import Exchange, without_needed_image, without_right_option
from jori.tasks.recipes.multi_image.questions import Question, read_question
from jori.tasks.recipes.multi_image.replacements import Pool
from jori.tasks.recipes.multi_image.rows import Row

_TWINNING = 1
_WHY_NONE = {
    "other_language": "Refusals are written in Korean and English only.",
    "no_replacement": "No other row has an image that is unrelated to this row's.",
    "unclear_options": "The options or the answer cannot be read with certainty, or several options are right.",
    "no_safe_change": "With these options, no method that is on would certainly leave the question without an answer.",
    "no_needed_image": "No question certainly needs an image that a method could take away.",
}


class Twin(NamedTuple):
    """With a `stage`, it was rejected there."""

    exchange: Exchange | None = None
    images: Sequence[Image] = ()
    language: str | None = None
    method: str | None = None
    turn: int | None = None  # from 1
    changed: int | None = None  # the image, from 0 in the source's order
    stage: str | None = None
    reason: str | None = None
    detail: str | None = None
    check: str | None = None


def draft_twin(
    recipe: Recipe[MultiImageSettings], pool: Pool, row: Row, needed: Sequence[int] | None = None
) -> Twin | None:
    """None if the verifier must first say which images the first question has `needed`."""
    settings, rng, hashes = recipe.settings, Random(redraw(row.draw, _TWINNING)), row.hashes
    numbers = range(len(row.sample.turns))
    questions = [read_question(row.sample, n, hashes, bool(recipe.models), () if n else needed or ()) for n in numbers]
    lacks_replacement = False
    # A race, so the first that suits is drawn by weight among all that do.
    for _, method in sorted((rng.expovariate(weight), method) for method, weight in settings.methods if weight):
        on_options = method in (NONE_OPTION, DELETE_OPTION)
        if not (suited := [question for question in questions if method in question.methods]):
            if recipe.models and needed is None and not on_options and may_ask(questions[0], method):
                return None
            continue
        question = rng.choice(suited)
        twin, images = Twin(language=question.language, method=method, turn=question.number + 1), list(row.images)
        if on_options:
            exchange = without_right_option(question, method, hashes, settings.options.shuffle, rng)
        else:
            changed = rng.choice(question.methods[method])
            twin = twin._replace(changed=changed)
            exchange = without_needed_image(question, method, changed, settings.options.shuffle, rng)
            if method == REPLACE_IMAGE:
                if (replacement := pool.unrelated_to(row, rng)) is None:
                    lacks_replacement = True
                    continue
                images[changed] = replacement
        return twin._replace(exchange=exchange, images=[images[number] for number in exchange.images])
    reason = "no_replacement" if lacks_replacement else _why_none(questions)
    return Twin(stage="twin", reason=reason, detail=_WHY_NONE[reason])


def may_ask(question: Question, method: str) -> bool:
    """Whether the verifier's word could make this image method possible."""
    return question.needs_unknown and (method != REMOVE_IMAGE or question.images > 1)


def _why_none(questions: Sequence[Question]) -> str:
    if all(question.language not in NONE_PHRASES for question in questions):
        return "other_language"
    if all(question.turn.unclear for question in questions):
        return "unclear_options"
    return "no_safe_change" if any(question.menu for question in questions) else "no_needed_image"
