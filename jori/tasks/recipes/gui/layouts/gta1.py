"""GTA1: the label is `bbox`, in thousandths, and the reply is filler."""

from jori.tasks.data.conversations.reader import has_conversation
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.questions import Fields, Layout, Question, read_place
from jori.tasks.recipes.gui.layouts.turns import check_learned, read_exchanges


def _recognises(fields: Fields) -> bool:
    return fields.get("bbox") is not None and has_conversation(fields)


def _questions(fields: Fields) -> list[Question]:
    exchange, *others = read_exchanges(fields)
    check_learned(exchange)
    if others:
        raise BadRow("no_label", "The row has several questions, but one box.")
    return [Question(exchange.image, "grounding", exchange.prompt, "0-1000", read_place(fields.get("bbox"), 4))]


GTA1 = Layout(_recognises, _questions)
