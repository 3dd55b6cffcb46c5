"""Which elements of a page are its main content.

As in Readability (https://github.com/mozilla/readability), paragraphs score for the elements around them, and the
best element is widened to the parts of the article beside it. Furniture within it is then dropped, and the headline,
the lead and the opening pictures are added. The loops over all elements are in `scoring.py`.
"""

import numpy as np

from jori.tasks.data.html import phrases, scoring
from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.headline import Headline, find_headline
from jori.tasks.data.html.scoring import HEADLINE_REACH, LABEL, LEAD, NOTICE, Elements
from jori.tasks.data.html.tree import Tree

_LAST_LINES, _MAX_COPIES = 3, 8
_BYLINE_KINDS = 1021  # a prime, since kinds are counted by their remainder


def unseen(tree: Tree) -> np.ndarray:
    return tree.within(tree.has(s.UNSEEN | s.HIDDEN | s.GUTTER))


def select(tree: Tree, titles: list[str], site: str) -> tuple[np.ndarray, np.ndarray]:
    """The elements to drop, and those that only hold others to write."""
    page, size = scoring.describe(tree), tree.size
    headline = find_headline(tree, page, titles, site)
    title, trust = (headline.element, 1.0 if headline.matches_title else 0.3) if headline else (0, 0.0)
    if headline:
        page.holds_headline[:] = tree.around(title)
    core = scoring.best_container(page, title, trust, np.zeros((4, size)))
    root = scoring.widen(page, core, np.zeros((4, size)))
    chosen = _pictures_beside(tree, page, root, headline)
    chosen[root : tree.end[root]] = True
    if headline and tree.end[title] <= root:
        chosen |= _opening(tree, page, root, headline)
    furniture = np.empty(size, bool)
    scoring.find_furniture(page, root, core, title, np.zeros((2, size)), np.zeros(_BYLINE_KINDS), furniture)
    if (posts := _thread(tree, page, core)) is not None:
        chosen |= tree.within(posts)
        furniture &= tree.total(posts) == 0
    if page.outer[core] & s.NOSCRIPT:  # it is the page for readers without scripts
        tree.flags[tree.around(core)] &= ~s.NOSCRIPT
    dropped = tree.within(furniture) | (tree.total(chosen) == 0)
    _drop_lines(tree, page, dropped, chosen)
    if headline and not dropped[title]:
        _drop_copies(tree, page, dropped, title)
    scoring.drop_empty_headings(page, dropped, np.zeros((2, size + 1)))
    return dropped, ~chosen


def _thread(tree: Tree, page: Elements, core: int) -> np.ndarray | None:
    """A forum's posts, if `core` is one. They are alike, have a byline each, and share the headline."""
    posts = page.place == page.place[core]
    if np.count_nonzero(posts) == 1:
        return None
    posts &= (2 * page.all_links < tree.all_text) & (page.place[tree.parent] == page.place[tree.parent[core]])
    posts &= ~tree.within(tree.has(s.UNSEEN | s.HIDDEN) & ~tree.around(core))
    counts = tree.total(posts)
    frames = (counts == 1) & (counts[tree.parent] > 1)
    has_byline = tree.total(tree.has(s.BYLINE) & ~tree.within(posts)) > 0
    is_thread = (frames & has_byline).sum() >= max(2, 0.8 * counts[0]) and not (frames & page.holds_headline).any()
    return posts if is_thread else None


def _opening(tree: Tree, page: Elements, root: int, headline: Headline) -> np.ndarray:
    """The headline, and the lead and pictures between it and the body."""
    start, stop = headline.element, tree.end[headline.element]
    distance = page.prose[start:root] @ page.is_open[start:root]
    parts = np.zeros(tree.size, bool)
    if not headline.matches_title and distance > HEADLINE_REACH / 3:
        return parts
    if distance <= HEADLINE_REACH:
        gap = slice(stop, root)
        prose, flags = page.prose[gap], tree.flags[gap]
        leads = (prose >= LEAD) & page.is_leaf[gap] | (flags & s.LEAD != 0) & (prose > LEAD / 3)
        figures = page.is_picture[gap] | (flags & s.CAPTION != 0) & (page.all_pictures[tree.parent[gap]] > 0)
        parts[gap] = (leads | figures) & (tree.end[gap] <= root)
    parts[start] = True
    return tree.within(parts)


def _pictures_beside(tree: Tree, page: Elements, root: int, headline: Headline | None) -> np.ndarray:
    """Editors put a post's pictures beside the container of its text, and its cover above the headline."""
    near: list[int] = []
    if (above := tree.parent[root]) and not tree.flags[root] & (s.BODY | s.MAIN):
        before = (tree.end[above:root] == root).nonzero()[0][:1] + above
        near += before.tolist() + [tree.end[root]] * int(tree.end[root] < tree.end[above])
    if headline and page.outer[title := headline.element] & s.ARTICLE:
        article = title
        while not tree.flags[article] & s.ARTICLE:
            article = tree.parent[article]
        covers = page.is_picture[article:title] | (tree.flags[article:title] & s.CAPTION != 0)
        near += (covers.nonzero()[0] + article).tolist()
    figures = np.zeros(tree.size, bool)
    for at in near:
        is_figure = page.all_pictures[at] and not page.all_links[at] and tree.all_text[at] < NOTICE
        figures[at] = is_figure and page.is_open[at] and not page.holds_headline[at]
    return tree.within(figures)


def _drop_lines(tree: Tree, page: Elements, dropped: np.ndarray, chosen: np.ndarray) -> None:
    """Labels, notices and repeated captions, which take reading."""
    shown = chosen & ~dropped & (tree.text > 0)
    last = shown.nonzero()[0][1:][-_LAST_LINES:].tolist()
    lines, repeatable = np.zeros(tree.size, bool), np.zeros(tree.size, bool)
    scoring.find_lines(page, shown, lines, repeatable)
    suspect = (tree.text < LABEL) | (page.links > 0)
    suspect[last] = True
    seen: dict[str, str] = {}
    for element in (lines & (suspect & (tree.text < NOTICE) | repeatable)).nonzero()[0].tolist():
        line = _line(tree, element)
        if repeatable[element]:
            unwanted = _repeats(line, seen)
        else:
            linked = page.links.item(element) / tree.text.item(element)
            unwanted = phrases.is_furniture(line[: 2 * NOTICE], linked, is_near_end=element in last)
        if unwanted:
            dropped[element : tree.end[element]] = True


def _drop_copies(tree: Tree, page: Elements, dropped: np.ndarray, headline: int) -> None:
    """A video or the body may be headed by the headline again."""
    copies = (tree.all_text == tree.all_text[headline]) & (tree.text > 0) & ~dropped
    for element in copies.nonzero()[0][:_MAX_COPIES].tolist():
        is_other_line = element >= tree.end[headline] and page.is_leaf[element] and not page.in_cell[element]
        if is_other_line and not page.inner[element] & s.IMAGE and not page.outer[element] & (s.CODE | s.ITEM):
            dropped[element : tree.end[element]] |= _line(tree, element) == _line(tree, headline)


def _line(tree: Tree, element: int) -> str:
    return " ".join(tree.nodes[element].text().split())


def _repeats(line: str, seen: dict[str, str]) -> bool:
    """A gallery has a caption in full, cut short before a "more", and again for its overlay."""
    earlier = seen.get(line[:LEAD], "")
    common = max(min(len(line), len(earlier)) - len(" ... more"), LEAD)
    if len(line) > LEAD and line[:common] == earlier[:common]:
        return True
    seen[line[:LEAD]] = line
    return False
