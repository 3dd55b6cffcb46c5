"""Parses HTML as a browser does, within limits."""

import codecs
from typing import NamedTuple

import numpy as np
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.charsets import as_utf8, looks_like_utf8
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


def parse(html: bytes, charset: str | None = None) -> Page:
    """UTF-8 comes before any declaration, which an editor leaves as it was. `charset` is what a server said."""
    source = np.frombuffer(html.removeprefix(codecs.BOM_UTF8), np.uint8)
    fault, condensed, marks = s.condense(source, TRIES)
    if not looks_like_utf8(condensed.tobytes()):  # scripts, which are most of a page, need no check
        source = np.frombuffer(as_utf8(html, charset), np.uint8)
        fault, condensed, marks = s.condense(source, TRIES)
    if fault:
        raise BadRow("invalid_html", _REFUSALS[fault])
    return Page(LexborHTMLParser(condensed.tobytes(), options=LexborDocumentOptions.WO_EVENTS), source, marks)
