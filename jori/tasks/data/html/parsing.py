"""Parses HTML as a browser does, within limits."""

from typing import NamedTuple

import numpy as np
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.vocabulary import TRIES
from jori.tasks.data.readers.records import BadRow

_REFUSALS = {
    s.TOO_DEEP: f"The HTML is nested deeper than the limit of {s.MAX_DEPTH:,} elements.",
    s.TOO_MANY_ATTRIBUTES: f"A tag has more than the limit of {s.MAX_ATTRIBUTES:,} attributes.",
    s.TOO_MANY_UNCLOSED: "The HTML leaves too many formatting tags, such as <font>, unclosed.",
}


class Page(NamedTuple):
    """Most elements of `document` have lost their attributes; see `scanning.condense`."""

    document: LexborHTMLParser
    source: np.ndarray
    marks: np.ndarray


def parse(html: bytes) -> Page:
    """`html` is UTF-8."""
    source = np.frombuffer(html, np.uint8)
    fault, condensed, marks = s.condense(source, TRIES)
    if fault:
        raise BadRow("invalid_html", _REFUSALS[fault])
    return Page(LexborHTMLParser(condensed.tobytes(), options=LexborDocumentOptions.WO_EVENTS), source, marks)
