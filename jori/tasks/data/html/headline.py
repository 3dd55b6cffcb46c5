"""Finds the element that shows a page's title."""

import re
from typing import NamedTuple

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.scoring import Elements
from jori.tasks.data.html.tree import Tree

_NOT_LETTERS = re.compile(r"\W+")
_MAX_CANDIDATES = 100
_MAX_TITLE_CHARS = 500
_MIN_OVERLAP = 0.3  # the rest of a <title> names the site and the section


class Headline(NamedTuple):
    element: int
    matches_title: bool


def find_headline(tree: Tree, page: Elements, titles: list[str], site: str) -> Headline | None:
    """The heading most like one of the titles, or else the first <h1> that is no link."""
    keys, site = [key for title in titles if (key := _key(title))], _key(site)
    letters = "".join(keys)
    longest = 3 * max(map(len, keys), default=40) + 20
    fits = (tree.all_text <= longest) & ((tree.all_text > longest // 16) | tree.has(s.H1))
    candidates = tree.has(s.HEADING | s.TITLE) & fits & ((page.outer | page.inner) & s.HOME == 0)
    best, found = 0.0, None
    for element in candidates.nonzero()[0][:_MAX_CANDIDATES].tolist():
        written, flags = tree.nodes[element].text().strip(), int(tree.flags[element])
        middle = len(written) // 2
        if not flags & s.H1 and _key(written[middle : middle + 8]) not in letters:  # most are teasers
            continue
        if not (text := _key(written)) or text == site:
            continue
        linked = page.outer[element] & s.INTERNAL or page.all_internal[element] > 0
        unlikely = page.is_unlikely[element]
        overlap = max((_overlap(text, key) for key in keys), default=0)
        if overlap < _MIN_OVERLAP and (not flags & s.H1 or linked):
            continue
        score = overlap if overlap >= _MIN_OVERLAP else 0.2
        score *= 1.5 if flags & s.H1 else 1.2 if flags & s.HEADING else 1
        score *= (0.5 if unlikely else 1) * (0.8 if linked else 1)
        if score > best:
            best, found = score, Headline(element, overlap >= _MIN_OVERLAP and not unlikely)
    return found


def _key(text: str) -> str:
    return _NOT_LETTERS.sub("", text)[:_MAX_TITLE_CHARS].casefold()


def _overlap(heading: str, title: str) -> float:
    if heading in title:
        return len(heading) / len(title)
    return 0.8 * len(title) / len(heading) if title in heading else 0
