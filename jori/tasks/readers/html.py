"""The main content of a web page.

trafilatura says where it is. Its own output loses figures, linked images and those without a file ending, so the
blocks are read from the page itself, cut down to what holds the text it chose.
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
from jori.tasks.readers.furniture import drop_furniture, has_furniture_name, is_in_post, is_mostly_links, text_length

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


def read_html(content: bytes) -> tuple[list[str | Image], dict[str, Any]]:
    page = parse_html(_text_of(content))
    metadata = {
        "title": " ".join(page.xpath("string(//head/title)").split()),
        "url": page.xpath("string(//link[@rel='canonical']/@href)")
        or page.xpath("string(//meta[@property='og:url']/@content)"),
    }
    drop_furniture(page, metadata["title"])
    return blocks_of(_main_content(page)), {name: str(value) for name, value in metadata.items() if value}


def _text_of(content: bytes) -> str:
    """UTF-8 comes before the declaration, which an editor leaves as it was."""
    if not is_utf8(content) and (declared := _DECLARED.search(content[:4096])):
        with suppress(LookupError, UnicodeError):
            name = codecs.lookup(declared[1].decode()).name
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
    return has_paragraph and element.getparent().tag != "body" and not has_furniture_name(element)


def _are_alike(one: HtmlElement, other: HtmlElement) -> bool:
    """Editors give every module of a post one class. The rows and columns of a grid have one too."""
    name = one.get("class")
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
        return has_furniture_name(box) or is_mostly_links(box)
    return box.tag in ("div", "section", "article") and bool(box.xpath(_TEASER_TITLES)) and is_mostly_links(box)


def _is_picture(element: HtmlElement) -> bool:
    """Editors put a post's pictures beside the container of its text. Logos and teasers are links."""
    images = element.xpath("descendant-or-self::img")
    if not images or any(link.text_content().strip() for link in element.iter("a")):
        return False
    return element.getparent().tag != "body" or any(next(image.iterancestors("a"), None) is None for image in images)
