"""Finds the ID, card and account numbers that a page shows."""

import re
from collections.abc import Collection, Iterable

from jori.tasks.pdf.records import Verdict
from jori.tasks.pii.mask import find_spans
from jori.tasks.text.normal import nfc

_MARKUP = re.compile(r"[*_`\\]|</?[a-z]{1,6}\b[^<>]{0,100}>")
# Forms give each digit a box, which a reader writes as a table cell.
_BOXED_DIGITS = re.compile(r"\| ?(?:[\d-] ?\| ?){9,}")


def shown_numbers(texts: Iterable[str], kinds: Collection[str]) -> Verdict | None:
    if not kinds:
        return None
    text = _MARKUP.sub(lambda markup: " " * (len(markup[0]) > 1), nfc("\n\n".join(texts)))
    text = _BOXED_DIGITS.sub(lambda boxes: f" {re.sub('[| ]', '', boxes[0])} ", text)
    for span in find_spans(text.encode()):
        if span.kind in kinds:
            return Verdict(stage="pii", reason=span.kind, detail=f"It shows a number of the kind '{span.kind}'.")
    return None
