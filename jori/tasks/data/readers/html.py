"""HTML as plain text and images in reading order, and the main content of a web page.

trafilatura finds that content. Its own output loses figures, linked images and those without a file ending, so the
blocks are read from the page itself, cut down to what holds the text it chose.
"""

import codecs
import copy
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urljoin

from lxml import etree
from lxml.html import HtmlElement, HTMLParser

from jori.tasks.data.readers.records import BadRow, decoded, is_utf8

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


_ROLES = {"navigation", "banner", "contentinfo", "complementary", "search", "dialog"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NAMES = re.compile(
    "nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|share|sharing|sharedaddy|social|sns|related|teasers?|toc"
    "|pagination|pager|paging|tags|taglist|ads?|advert|advertisement|popular|recommended|newsletter|subscribe|another"
)
_WHOLE_NAMES = re.compile(
    r"(^|\s)((post|site|entry)[-_])?"
    r"(nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|share|related|pagination|toc|ads?)(\s|$)"
)
_COMMENTS = re.compile(
    r"(^|\s)((post|entry|article|area)[-_]+)?(comments|comments?[-_]?(list|area|respond|form|wrap|wrapper|section))(\s|$)"
)
_POST = re.compile(r"(^|\s)(post|entry|article)([-_]*(content|body|view|text))?(\s|$)")
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|webp|avif)\b", re.IGNORECASE)
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_TEXT_TAGS = {"span", "a", "img", "em", "strong", "b", "i", "code", *_HEADINGS}
_WRAPPER_SHARE = 0.95
_LEAD_CHARS = 150  # more than a site's motto


def drop_boilerplate(page: HtmlElement, title: str) -> None:
    all_text = page.xpath("string-length(normalize-space(body))")
    for element in [element for element in page.iterfind("body//*") if _is_boilerplate(element, title, all_text)]:
        element.drop_tree()


def text_length(element: HtmlElement) -> int:
    return sum(len(text.strip()) for text in element.xpath(".//text()[not(parent::script or parent::style)]"))


def is_mostly_links(element: HtmlElement) -> bool:
    """A picture's link to its own large version does not count."""
    links = [link for link in element.xpath(".//a[@href] | .//button") if not _IMAGE_FILE.search(link.get("href", ""))]
    if length := text_length(element):
        return 2 * sum(map(text_length, links)) >= length
    return 2 * sum(len(link.findall(".//img")) for link in links if link.tag == "a") > len(element.findall(".//img"))


def is_in_post(element: HtmlElement) -> bool:
    return len(element.getparent().findall("p")) > 1 or any(
        above.tag == "article" or (above.tag not in ("body", "html") and _POST.search(_names(above).lower()))
        for above in element.iterancestors()
    )


def has_boilerplate_name(element: HtmlElement) -> bool:
    return any(_NAMES.fullmatch(word.lower()) for word in _WORDS.findall(_names(element)))


def _names(element: HtmlElement) -> str:
    return f"{element.get('class', '')} {element.get('id', '')}"


def _is_boilerplate(element: HtmlElement, title: str, all_text: float) -> bool:
    if element.tag == "noscript":  # beside a lazy image, it repeats that image
        before = element.getprevious()
        return (before is not None and before.tag == "img") or element.find(".//img") is None
    if element.tag in _TEXT_TAGS:
        return False
    if element.tag == "header":
        return not _heads_post(element, title)
    if element.tag == "aside":  # within a post, it holds notes
        return not is_in_post(element) or is_mostly_links(element)
    names = _names(element).lower()
    by_tag = element.tag == "nav" or (
        element.tag == "footer" and element.getparent().tag not in ("blockquote", "figure")
    )
    certain = by_tag or element.get("role") in _ROLES or _COMMENTS.search(names)
    if not (certain or has_boilerplate_name(element)) or element.xpath(".//main | self::main | self::article | .//h1"):
        return False
    if by_tag:
        return True
    # A theme may name the wrapper of the whole page after its sidebar.
    if element.xpath("string-length(normalize-space())") >= _WRAPPER_SHARE * all_text:
        return False
    # Within a post, a "menu" may be a restaurant's.
    return bool(certain or is_mostly_links(element) or (_WHOLE_NAMES.search(names) and not is_in_post(element)))


def _heads_post(header: HtmlElement, title: str) -> bool:
    """A site's header names the site, in a link to its home."""
    if is_in_post(header) or next(header.iterancestors("main"), None) is not None:
        return True
    if any(text_length(lead) > _LEAD_CHARS and not is_mostly_links(lead) for lead in header.iter("p")):
        return True
    heading = next(header.iter(*_HEADINGS), None)
    if heading is None or header.find(".//nav") is not None or heading.xpath(".//a[@href] | ancestor::a"):
        return False
    words = " ".join(heading.text_content().split())
    return header.getparent().tag != "body" or (bool(words) and title.startswith(words))


with warnings.catch_warnings(action="ignore"):  # it warns that it could not download through a SOCKS proxy
    import trafilatura

_DECLARED = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# Browsers read these labels as their Windows supersets, and pages rely on it.
_SUPERSETS = {"euc_kr": "cp949", "iso8859-1": "cp1252", "shift_jis": "cp932", "gb2312": "gb18030"}
_CONTAINERS = {"body", "main", "article", "section", "div", "form", "center", "table", "tbody", "tr", "td"}
_GRID = re.compile(r"\b(row|col|container|grid|wrap|wrapper)\b")
_TEASER_TITLES = " | ".join(f".//a//{tag} | .//{tag}/a[not(starts-with(@href, '#'))]" for tag in ("h2", "h3", "h4"))
_MAIN_SHARE = 0.9
_CHOSEN, _BARELY_CHOSEN = 1 / 15, 1 / 60  # chosen phrases a character; a word has five to seven
_BOXES = ("div", "section", "form", "ul", "td", "article")


def read_html(
    content: bytes, url: str | None = None, charset: str | None = None
) -> tuple[list[str | Image], dict[str, Any]]:
    """`url` and `charset` are what a crawler recorded. With a `url`, the addresses of images are absolute."""
    page = parse_html(_text_of(content, charset))
    metadata = {
        "title": " ".join(page.xpath("string(//head/title)").split()),
        "url": page.xpath("string(//link[@rel='canonical']/@href)")
        or page.xpath("string(//meta[@property='og:url']/@content)"),
    }
    drop_boilerplate(page, metadata["title"])
    base = url and _resolved(url, page.xpath("string(//base/@href)"))
    blocks = [
        block._replace(source=_resolved(base, block.source)) if base and isinstance(block, Image) else block
        for block in blocks_of(_main_content(page))
    ]
    return blocks, {name: str(value) for name, value in metadata.items() if value}


def _resolved(base: str, address: str) -> str:
    try:
        return urljoin(base, address.strip())
    except ValueError:
        return address


def _text_of(content: bytes, charset: str | None) -> str:
    """UTF-8 comes before the declaration, which an editor leaves as it was, and that before the server's default."""
    if not is_utf8(content):
        declared = _DECLARED.search(content[:4096])
        for label in filter(None, (declared and declared[1].decode(), charset)):
            with suppress(LookupError, ValueError):
                name = codecs.lookup(label).name
                if not name.startswith("utf"):
                    return content.decode(_SUPERSETS.get(name, name))
    return decoded(content, "post")


def _phrases(text: str | None) -> Iterator[tuple[str, ...]]:
    words = (text or "").split()
    return zip(words, words[1:], words[2:], strict=False)


def _weights(page: HtmlElement) -> Counter[HtmlElement]:
    """How many phrases of the chosen text each element holds."""
    try:
        chosen = set(_phrases(trafilatura.extract(copy.deepcopy(page), fast=True, include_comments=False)))
    except Exception:  # it trips on odd pages, such as one that spells out &#12;, and then the whole page is read
        chosen = set()
    weights: Counter[HtmlElement] = Counter()
    for element in reversed(list(page.iter())):
        texts = (element.text, *(child.tail for child in element)) if element.tag not in ("head", "script") else ()
        weights[element] += sum(phrase in chosen for text in texts for phrase in _phrases(text))
        if element.tag != "head":
            weights[element.getparent()] += weights[element]
    return weights


def _main_content(page: HtmlElement) -> HtmlElement:
    """Narrows down to the container with nearly all of the chosen text, or the article that it is in."""
    weights = _weights(page)
    if not weights[page]:
        return page
    path = [page]
    while path[-1].tag != "article":
        heaviest = max((child for child in path[-1] if child.tag in _CONTAINERS), key=weights.__getitem__, default=None)
        if heaviest is None or weights[heaviest] < _MAIN_SHARE * weights[path[-1]]:
            break
        path.append(heaviest)
    for inner in path[1:]:
        _drop_siblings(inner, weights)
    for box in [box for box in path[-1].iterdescendants(*_BOXES) if _is_stray(box, weights)]:
        box.drop_tree()
    return page


def _drop_siblings(inner: HtmlElement, weights: Counter[HtmlElement]) -> None:
    """Beside the text's container, a post has its title, its lead and its pictures."""
    before = list(inner.itersiblings(preceding=True))  # the nearest first
    # What stands between the title and the text is the lead.
    reach = next((place + 1 for place, sibling in enumerate(before) if _is_title(sibling)), 0)
    nearest = next(filter(text_length, before), None)
    for place, sibling in enumerate([*before, *inner.itersiblings()]):
        if sibling.tag == "head" or place == reach - 1:
            continue
        belongs = (
            place < reach
            or weights[sibling] > _CHOSEN * text_length(sibling)
            or (place < len(before) and is_in_post(sibling))
            or (_is_prose(sibling) and (sibling is nearest or is_in_post(sibling) or _are_alike(sibling, inner)))
        )
        if belongs and not is_mostly_links(sibling):
            continue
        if inner.tag in ("body", "main", "article") or not _is_picture(sibling):
            sibling.drop_tree()


def _is_title(element: HtmlElement) -> bool:
    return element.tag == "header" or bool(element.xpath("descendant-or-self::h1[not(.//a | ancestor::a)]"))


def _is_prose(element: HtmlElement) -> bool:
    has_paragraph = next(element.iter("p"), None) is not None
    return has_paragraph and element.getparent().tag != "body" and not has_boilerplate_name(element)


def _are_alike(first: HtmlElement, other: HtmlElement) -> bool:
    """Editors give every module of a post one class. The rows and columns of a grid have one too."""
    name = first.get("class")
    return bool(name) and name == other.get("class") and not _GRID.search(name)


def _is_stray(box: HtmlElement, weights: Counter[HtmlElement]) -> bool:
    """Forms and teasers, of which trafilatura chose next to nothing. A post's own list of links stays."""
    if (
        not (length := text_length(box))
        or weights[box] > _BARELY_CHOSEN * length
        or box.xpath(".//h1 | .//pre | ancestor::pre")
    ):
        return False
    if box.tag == "form":
        return True
    if not is_in_post(box):
        return has_boilerplate_name(box) or is_mostly_links(box)
    return box.tag in ("div", "section", "article") and bool(box.xpath(_TEASER_TITLES)) and is_mostly_links(box)


def _is_picture(element: HtmlElement) -> bool:
    """Editors put a post's pictures beside the container of its text. Logos and teasers are links."""
    images = element.xpath("descendant-or-self::img")
    if not images or any(link.text_content().strip() for link in element.iter("a")):
        return False
    return element.getparent().tag != "body" or any(next(image.iterancestors("a"), None) is None for image in images)
