"""A parsed page, with its elements in arrays so that most work takes no Python per element."""

import re

import numpy as np
from selectolax.lexbor import LexborHTMLParser, LexborNode

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html import subtrees
from jori.tasks.data.html.formulas import normalize_delimiters, reveal_scripts
from jori.tasks.data.html.parsing import Page
from jori.tasks.data.html.vocabulary import TRIES
from jori.tasks.data.readers.records import BadRow

_HOST = re.compile(r"(?:https?:)?//(?:(?:www|m|amp)\.)?([^/?#]+)")
# The parser writes out what these hold unescaped, or apart from the tree.
_NO_CONTENT = "script, style, svg, template, iframe, noembed, noframes, xmp, plaintext"


class Tree:
    """The body's elements, by their number in document order. See `scanning.tabulate` for the arrays."""

    def __init__(self, page: Page, url: str = "") -> None:
        body = page.document.body or page.document.create_node("body")
        _remove_unwritten(page.document, body)
        self.nodes: list[LexborNode] = body.css("*")
        written = body.html or ""
        if "\\" in written and ("\\)" in written or "\\]" in written):
            normalize_delimiters(body)
        html = np.frombuffer(written.encode(), np.uint8)
        host = np.frombuffer(found[1].encode() if (found := _HOST.match(url)) else b"", np.uint8)
        self.table = table = s.tabulate(html, len(self.nodes), page.source, page.marks, host, TRIES)
        self.parent, self.end, self.flags, self.owner = table[: s.TEXT]
        self.text, self.internal_text, self.external_text, self.kind, self.depth = table[s.TEXT :]
        self.size = len(self.nodes)
        if self.end[0] != self.size or not self.end.all():
            raise BadRow("invalid_html", "The HTML has no tree that can be written out again.")
        self.all_text = self.total(self.text)

    def has(self, flags: int) -> np.ndarray:
        """Whether each element has any of these flags."""
        return (self.flags & flags).astype(bool)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums over each element and its descendants."""
        subtrees.total(self.parent, values, sums := np.zeros(self.size, int))
        return sums

    def within(self, marked: np.ndarray) -> np.ndarray:
        """Whether each element is marked, or is in one that is."""
        subtrees.within(self.end, marked, inside := np.empty(self.size, bool))
        return inside

    def around(self, element: int) -> np.ndarray:
        """Whether each element is this one or an ancestor of it."""
        holds = self.end > element
        holds[element + 1 :] = False
        return holds


def _remove_unwritten(page: LexborHTMLParser, body: LexborNode) -> None:
    formulas = []
    for node in reversed(body.css(_NO_CONTENT)):
        tag = node.tag
        if tag == "script" and node.attrs.sget("type").startswith("math/"):
            formulas.append(node)
        elif tag in ("xmp", "plaintext"):
            code = page.create_node("pre")
            code.insert_child(node.text())
            node.replace_with(code)
        elif tag != "svg" or not (node.parent and node.parent.tag == "mjx-container"):
            node.decompose(recursive=False)
    reveal_scripts(page, formulas)
