"""Parses HTML as a browser does, within limits."""

import numpy as np
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.vocabulary import TAGS
from jori.tasks.data.readers.records import BadRow

_REFUSALS = {
    s.TOO_DEEP: f"The HTML is nested deeper than the limit of {s.MAX_DEPTH:,} elements.",
    s.TOO_MANY_ATTRIBUTES: f"A tag has more than the limit of {s.MAX_ATTRIBUTES:,} attributes.",
    s.TOO_MANY_UNCLOSED: "The HTML leaves too many formatting tags, such as <font>, unclosed.",
}


def parse(html: bytes) -> LexborHTMLParser:
    """`html` is UTF-8."""
    if fault := s.check_limits(np.frombuffer(html, np.uint8), TAGS):
        raise BadRow("invalid_html", _REFUSALS[fault])
    return LexborHTMLParser(html, options=LexborDocumentOptions.WO_EVENTS)
