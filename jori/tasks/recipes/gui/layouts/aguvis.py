"""Aguvis: PyAutoGUI calls from 0 to 1. In stage 2, a turn of prose comes before the turn of code."""

import re
from functools import partial

from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.code import parse_calls
from jori.tasks.recipes.gui.layouts.questions import Layout, Question
from jori.tasks.recipes.gui.layouts.turns import Exchange, action_question, each_exchange, says, step_in

# A call without its module could also be a line within ScaleCUA's <action>.
_CALL = re.compile(r"(?:^(?:pyautogui|mobile|browser)\.\w+|\A(?:answer|click))\(", re.MULTILINE)


def _question(exchange: Exchange) -> list[Question]:
    reply = "\n".join(exchange.replies)
    # The last turn holds the code, in some copies after the prose.
    last = exchange.replies[-1] if exchange.replies else ""
    if not last.strip():
        raise BadRow("no_label", "The turn has no reply.")
    code = last[call.start() :] if (call := _CALL.search(last)) and step_in(last[: call.start()]) else last
    prose = reply.removesuffix(code)
    question = action_question(exchange, prose and step_in(prose), parse_calls(code), "0-1")
    # The system turn lists the functions on offer.
    return [question._replace(domain="mobile") if "mobile." in exchange.system else question]


AGUVIS = Layout(partial(says, pattern=_CALL), partial(each_exchange, _question))
