"""HTML as plain text and images, in reading order."""

import re
from typing import NamedTuple

from lxml import etree
from lxml.html import HtmlElement, HTMLParser

from jori.tasks.data.readers.records import BadRow

_UNSEEN = {"head", "script", "style", "template", "svg", "iframe", "button", "select", "textarea", "rp", "video"}
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "table", "figure", "hr", "ul", "ol", "dl"}
_LINES = {"div", "li", "tr", "dt", "dd", "caption", "figcaption", "section", "article", "header", "summary", "center"}
# Where a page loads images lazily, src holds a placeholder.
_SOURCES = ("data-src", "data-lazy-src", "data-original", "data-lazy", "src")
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PAGE_END = re.compile(r"</(body|html)\s*>", re.IGNORECASE)
_SPACES = re.compile(r"[ \t\r\n\f\xa0]+")


class Image(NamedTuple):
    source: str
    alt: str | None


def parse_html(text: str) -> HtmlElement:
    parser = HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # A browser shows what follows the end of the page, and lxml would drop it.
    page = etree.fromstring(_PAGE_END.sub("", text).encode(), parser)
    if any(error.level == etree.ErrorLevels.FATAL for error in parser.error_log) and page is not None:
        raise BadRow("invalid_html", "The HTML is nested too deeply to be read to its end.")
    if page is None:
        return parser.makeelement("html")
    # lxml parses control characters, but refuses them when an edit moves their text.
    if _CONTROLS.search("".join(page.itertext())):
        for element in page.iter():
            element.text = element.text and _CONTROLS.sub(" ", element.text)
            element.tail = element.tail and _CONTROLS.sub(" ", element.tail)
    return page


class _Writer:
    """Holds white space back until text follows it, so that no block starts or ends with any."""

    def __init__(self) -> None:
        self.blocks: list[str | Image] = []
        self.pieces: list[str] = []
        self.breaks, self.gap, self.marker = 0, "", ""

    def end_line(self, breaks: int) -> None:
        self.breaks = max(self.breaks, breaks)

    def write(self, text: str) -> None:
        if self.pieces:
            self.pieces.append("\n" * self.breaks or self.gap)
        self.pieces += [self.marker, text]
        self.breaks, self.gap, self.marker = 0, "", ""

    def write_prose(self, text: str) -> None:
        text = _SPACES.sub(" ", text)
        if text.startswith(" "):
            self.gap = self.gap or " "
        if words := text.strip(" "):
            self.write(words)
            self.gap = " " if text.endswith(" ") else ""

    def write_image(self, image: Image | None) -> None:
        if image:
            self.end_block()
            self.blocks.append(image)

    def end_block(self) -> None:
        if (text := "".join(self.pieces)).strip("| \n"):  # a table of pictures leaves only its rules
            self.blocks.append(text)
        self.pieces = []


def blocks_of(root: HtmlElement) -> list[str | Image]:
    writer = _Writer()
    counts: list[int | None] = []  # for each open list: its last number, or None if it has bullets
    walk = etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        tag, opens = element.tag, event == "start"
        if tag in _UNSEEN or element.get("hidden") is not None:
            if opens:
                if tag == "button" and element.get("hidden") is None:  # one that zooms holds the picture
                    for picture in element.iter("img"):
                        writer.write_image(_image(picture))
                walk.skip_subtree()
                continue
        elif tag in ("td", "th"):
            if opens and element is not root and element.getprevious() is not None:
                writer.write_prose(" | ")
        elif tag == "br":
            writer.breaks = min(writer.breaks + opens, 2)
        elif tag in ("img", "image"):
            if opens:
                writer.write_image(_image(element))
        elif tag in _PARAGRAPHS or tag in _LINES:
            if tag in ("ul", "ol") and not opens:
                counts.pop()
            if not _fills_cell(element):
                writer.end_line(1 if counts or tag in _LINES else 2)
            if tag in ("ul", "ol") and opens:
                start = element.get("start", "1")
                counts.append(None if tag == "ul" else int(start[:9]) - 1 if start.isdecimal() else 0)
            elif tag == "li":
                writer.marker = _next_marker(counts) if opens else ""
            elif tag == "pre" and opens:
                _write_code(writer, element)
                walk.skip_subtree()
                continue
        if text := element.text if opens else element is not root and element.tail:
            writer.write_prose(text)
    writer.end_block()
    return writer.blocks


def _fills_cell(element: HtmlElement) -> bool:
    """A cell's only paragraph stays on the line of its row."""
    parent = element.getparent()
    return element.tag in ("p", "div") and parent.tag in ("td", "th") and len(parent) == 1


def _next_marker(counts: list[int | None]) -> str:
    indent = "  " * (len(counts) - 1)
    if not counts or counts[-1] is None:
        return f"{indent}- "
    counts[-1] += 1
    return f"{indent}{counts[-1]}. "


def _write_code(writer: _Writer, pre: HtmlElement) -> None:
    pieces = []
    for event, element in etree.iterwalk(pre, events=("start", "end")):
        if event == "start":
            pieces.append(element.text or "")
        elif element is not pre:
            # Highlighters end a line with an element as often as with a newline.
            ends_line = element.tag == "br" or (element.tag == "div" and not "".join(pieces[-2:]).endswith("\n"))
            pieces.append("\n" * ends_line + (element.tail or ""))
    if code := "".join(pieces).replace("\xa0", " ").lstrip("\n").rstrip():
        writer.write(code)


def _image(element: HtmlElement) -> Image | None:
    candidates = (element.get("data-srcset") or element.get("srcset") or "").split()
    source = next(filter(None, (element.get(name, "").strip() for name in _SOURCES)), None)
    if candidates and (not source or source.startswith("data:")):
        source = candidates[0].rstrip(",")
    return Image(source, element.get("alt", "").strip() or None) if source else None
