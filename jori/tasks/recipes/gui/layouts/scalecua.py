"""ScaleCUA: actions from 0 to 1; grounding and referring in thousandths."""

import re
from functools import partial

from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.code import parse_calls
from jori.tasks.recipes.gui.layouts.prose import one_place, prose_question
from jori.tasks.recipes.gui.layouts.questions import Fields, Layout, Question
from jori.tasks.recipes.gui.layouts.turns import Exchange, action_question, each_exchange, says, tagged

_TAG = re.compile(r"<action>|<ref>|<(?:box|point)>\[\[")
_PLACE = re.compile(r"(?:\[\[|<(?:box|point)>[\[(]?) ?\d")
_REF = re.compile(r"</?ref>")


def _recognises(fields: Fields) -> bool:
    return says(fields, _TAG) or ("width" in fields and says(fields, re.compile(r"\[\[\d")))


def _questions(exchange: Exchange) -> list[Question]:
    reply = "\n".join(exchange.replies)
    if code := tagged(reply, "action"):
        step = " ".join(tagged(reply, "operation"))
        return [action_question(exchange, step, parse_calls("\n".join(code)), "0-1")]
    # A place within <ref> is part of the description.
    asks_about_a_place = _PLACE.search(exchange.prompt.partition("<ref>")[0])
    if not asks_about_a_place and "<ref>" in reply:
        return [_grounding(exchange.image, *piece.partition("</ref>")[::2]) for piece in reply.split("<ref>")[1:]]
    if not asks_about_a_place and (described := tagged(exchange.prompt, "ref")):
        return [_grounding(exchange.image, described[0], reply)]
    return prose_question("0-1000", exchange._replace(replies=[_REF.sub("", reply)]))


def _grounding(image: str, description: str, answer: str) -> Question:
    if not (place := one_place(answer)):
        raise BadRow("invalid_label", "A description is followed by no point or box.")
    return Question(image, "grounding", description, "0-1000", place)


SCALECUA = Layout(_recognises, partial(each_exchange, _questions))
