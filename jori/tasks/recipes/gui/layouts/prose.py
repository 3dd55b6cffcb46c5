"""Conversations whose places are bare numbers in the text, which says nothing of their space."""

import re
from functools import partial

from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.questions import Layout, Place, Question, read_place
from jori.tasks.recipes.gui.layouts.turns import Exchange, each_exchange, says, without_boilerplate

_NUMBER = r"""\s{0,9}(?:["']?(?:[xy][12]?|w|h|width|height)["']? ?[=:] ?)?(-?[0-9]{1,9}(?:\.[0-9]{1,20})?)"""
NUMBERS = rf"{_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?"
PLACE = re.compile(rf"[\[({{]{NUMBERS}\s{{0,9}}[\])}}]")


def place_of(found: re.Match[str]) -> Place:
    return read_place([float(number) for number in found.groups() if number], 2, 4)


def one_place(text: str) -> Place:
    places = set(map(place_of, PLACE.finditer(text)))
    if len(places) > 1:
        raise BadRow("several_targets", "The turn gives several places for one description.")
    return places.pop() if places else ()


def prose_question(space: str | None, exchange: Exchange) -> list[Question]:
    """A place in the prompt is asked about, and one in the reply is the answer."""
    reply = "\n".join(exchange.replies)
    answered = PLACE.search(reply)
    if not (answered and len(reply) < 2 * len(answered[0])) and (place := one_place(exchange.prompt)):
        return [Question(exchange.image, "referring", reply, space, place)]
    if not answered:
        raise BadRow("no_label", "The turn has no point, box or action.")
    return [Question(exchange.image, "grounding", without_boilerplate(exchange.prompt), space, one_place(reply))]


PROSE = Layout(partial(says, pattern=PLACE), partial(each_exchange, partial(prose_question, None)))
