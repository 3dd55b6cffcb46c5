"""The main content of a web page.

trafilatura says where it is. Its own output loses figures, linked images and those without a file ending, so the
blocks are read from the page's element that holds the text it chose.
"""

import codecs
import copy
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lxml.html import HtmlElement

from jori.tasks.readers.blocks import Image, blocks_of, parse_html
from jori.tasks.readers.encoding import decoded, is_utf8

with warnings.catch_warnings(action="ignore"):  # it warns that it could not download through a SOCKS proxy
    import trafilatura

_DECLARED = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# Browsers read these labels as their Windows supersets, and pages rely on it.
_SUPERSETS = {"euc_kr": "cp949", "iso8859-1": "cp1252", "shift_jis": "cp932", "gb2312": "gb18030"}
_FURNITURE_TAGS = {"nav", "footer"}
_FURNITURE_ROLES = {"navigation", "banner", "contentinfo", "complementary", "search"}
_FURNITURE_NAMES = re.compile(
    r"(^|\s)((post|site|entry)[-_])?"
    r"(nav|navbar|navigation|menu|sidebar|footer|breadcrumbs?|comments|share|related|pagination|toc|ads?)(\s|$)"
)
_CONTAINERS = {"body", "main", "article", "section", "div", "form", "center", "table", "tbody", "tr", "td"}
_MAIN_SHARE = 0.95


def read_html(content: bytes) -> tuple[list[str | Image], dict[str, Any]]:
    page = parse_html(_text_of(content))
    metadata = {
        "title": " ".join(page.xpath("string(//head/title)").split()),
        "url": page.xpath("string(//link[@rel='canonical']/@href)")
        or page.xpath("string(//meta[@property='og:url']/@content)"),
    }
    all_text = page.xpath("string-length(normalize-space(body))")
    for element in [element for element in page.iterfind("body//*") if _is_furniture(element, all_text)]:
        element.drop_tree()
    return blocks_of(_main_element(page)), {name: str(value) for name, value in metadata.items() if value}


def _text_of(content: bytes) -> str:
    """UTF-8 comes before the declaration, which an editor leaves as it was."""
    if not is_utf8(content) and (declared := _DECLARED.search(content[:4096])):
        with suppress(LookupError, UnicodeError):
            name = codecs.lookup(declared[1].decode()).name
            if not name.startswith("utf"):
                return content.decode(_SUPERSETS.get(name, name))
    return decoded(content, "post")


def _is_furniture(element: HtmlElement, all_text: float) -> bool:
    if element.tag == "noscript":  # beside a lazy image, it repeats that image
        before = element.getprevious()
        return (before is not None and before.tag == "img") or element.find(".//img") is None
    if element.tag in ("header", "aside"):  # within a post, they hold its title and its notes
        return next(element.iterancestors("article", "main"), None) is None
    marked = (
        element.tag in _FURNITURE_TAGS
        or element.get("role") in _FURNITURE_ROLES
        or _FURNITURE_NAMES.search(f"{element.get('class', '')} {element.get('id', '')}".lower())
    )
    is_text = element.tag in ("span", "h1", "h2", "h3", "h4", "h5", "h6")
    if not marked or is_text or element.xpath(".//main | self::main | self::article | .//h1"):
        return False
    # A theme may name the wrapper of the whole page after its sidebar.
    return element.tag in _FURNITURE_TAGS or element.xpath("string-length(normalize-space())") < _MAIN_SHARE * all_text


def _phrases(text: str | None) -> Iterator[tuple[str, ...]]:
    words = (text or "").split()
    return zip(words, words[1:], words[2:], strict=False)


def _main_element(page: HtmlElement) -> HtmlElement:
    """The innermost container with nearly all of the chosen text, or the article that it is in."""
    text = trafilatura.extract(copy.deepcopy(page), fast=True, include_comments=False)
    chosen = set(_phrases(text))
    weights: Counter[HtmlElement] = Counter()
    for element in reversed(list(page.iter())):
        texts = (element.text, *(child.tail for child in element)) if element.tag not in ("head", "script") else ()
        weights[element] += sum(phrase in chosen for text in texts for phrase in _phrases(text))
        if element.tag != "head":
            weights[element.getparent()] += weights[element]
    main = page
    while main.tag != "article" and weights[page]:
        heaviest = max((child for child in main if child.tag in _CONTAINERS), key=weights.__getitem__, default=None)
        if heaviest is None or weights[heaviest] < _MAIN_SHARE * weights[page]:
            break
        if heaviest.tag not in ("body", "main", "article") and any(_is_picture(c) for c in main if c is not heaviest):
            break
        main = heaviest
    return main


def _is_picture(element: HtmlElement) -> bool:
    """Editors put a post's pictures beside the container of its text. Logos and teasers are links."""
    images = element.xpath("descendant-or-self::img")
    if not images or any(link.text_content().strip() for link in element.iter("a")):
        return False
    return element.getparent().tag != "body" or any(next(image.iterancestors("a"), None) is None for image in images)
