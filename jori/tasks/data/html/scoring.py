"""Numba passes that score a page's elements, choose the article's, and find the furniture in it.

Elements are numbered in document order, so a rising loop passes values down the tree and a falling one sums them up.
Lengths are in letters.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.tree import Tree

# Numba compiles the flags in, and notices a change only in this file. So whoever moves them has to edit it.
assert (s.BLOCK, s.UNSEEN, s.LEAD, s.HOME) == (1 << 16, 1 << 34, 1 << 46, 1 << 55)
# These allocate nothing, and without Numba's runtime a page's arrays cost no reference counts.
kernel = njit(cache=True, _nrt=False, error_model="numpy")

# Lengths. A block that is shorter than a sentence counts for less as prose.
LABEL, LEAD, SENTENCE, PARAGRAPH, BYLINE, NOTICE, ARTICLE = 40, 60, 80, 200, 250, 300, 500
_PICTURE = 40  # the prose that a picture is worth
HEADLINE_REACH = 1500  # this much prose between the headline and an element halves its score
# Factors on a score.
_SHORTEST_WEIGHT, _NESTED_SHARE, _BODY_BOOST, _MAIN_BOOST = 0.25, 0.7, 1.5, 1.15
_IN_FURNITURE, _IN_DOUBTFUL, _IN_COMMENTS, _BEFORE_HEADLINE = 0.3, 0.6, 0.3, 0.4
# The prose that widening has to add, as a share of what there is.
_MIN_GAIN, _MIN_ALIKE_GAIN = 0.33, 0.1
# Shares of text that are links.
_LINK_LIST, _DOUBTFUL_LINKS, _MAX_GAIN_LINKS, _TEASER_LINKS = 0.7, 0.3, 0.25, 0.2
_MAX_BYLINES, _MAX_SECTIONS = 4, 64
_UNSEEN, _LINK = s.HIDDEN | s.UNSEEN | s.GUTTER, s.INTERNAL | s.EXTERNAL


class Elements(NamedTuple):
    """Arrays with an entry per element. One named `all_...` counts the descendants too."""

    # From the tree.
    parent: np.ndarray
    end: np.ndarray
    flags: np.ndarray
    owner: np.ndarray
    text: np.ndarray
    internal_text: np.ndarray
    external_text: np.ndarray
    kind: np.ndarray
    depth: np.ndarray
    all_text: np.ndarray
    # Whole numbers.
    outer: np.ndarray  # its flags and those of the elements around it
    inner: np.ndarray  # its flags and those of the elements in it
    names: np.ndarray  # the flags that are believed
    place: np.ndarray  # the same for all paragraphs that an editor wrote
    links: np.ndarray
    all_links: np.ndarray
    all_internal: np.ndarray
    all_pictures: np.ndarray
    all_long_paragraphs: np.ndarray
    all_thumbnails: np.ndarray
    # Real numbers.
    prose: np.ndarray
    # Truths.
    is_leaf: np.ndarray  # it holds no block
    is_picture: np.ndarray
    is_furniture: np.ndarray
    is_comments: np.ndarray
    is_doubtful: np.ndarray
    is_unlikely: np.ndarray  # to be the headline
    is_apart: np.ndarray  # it gives no score to the elements around it
    is_open: np.ndarray  # neither it nor an element around it is apart
    in_caption: np.ndarray
    in_cell: np.ndarray
    holds_headline: np.ndarray


def describe(tree: Tree) -> Elements:
    size = tree.size
    made = [*np.zeros((10, size), int), np.zeros(size), *np.zeros((11, size), bool)]
    page = Elements._make([*tree.table, tree.all_text, *made])
    _measure(page)
    return page


@kernel
def _measure(page: Elements) -> None:
    parent, flags, all_text = page.parent, page.flags, page.all_text
    for at in range(len(parent)):
        above, own = parent[at], flags[at]
        page.outer[at] = own | page.outer[above]
        page.in_caption[at] = page.in_caption[above] or (own & s.CAPTION and all_text[at] < 4 * ARTICLE)
        page.is_picture[at] = own & (s.IMAGE | s.ICON) == s.IMAGE and not page.outer[at] & _LINK
        page.place[at] = 31 * page.kind[at] + 17 * page.kind[above] + page.depth[at]
        page.links[at] = links = page.internal_text[at] + page.external_text[at]
        plain = page.text[at] - links
        weight = min(max(plain / SENTENCE, _SHORTEST_WEIGHT), 1.0) * (links < 0.6 * page.text[at])
        page.prose[at] = plain * (0.3 * weight if own & s.HEADING else weight) + _PICTURE * page.is_picture[at]
        page.all_links[at], page.all_internal[at] = links, page.internal_text[at]
        page.all_pictures[at], page.all_long_paragraphs[at] = page.is_picture[at], PARAGRAPH < plain > 4 * links
        page.all_thumbnails[at] = own & s.IMAGE != 0 and page.outer[at] & s.INTERNAL != 0 and not page.in_caption[at]
    for at in range(len(parent) - 1, -1, -1):
        page.is_leaf[at] = not page.inner[at] & s.BLOCK
        page.inner[at] |= flags[at]
        if at:
            above = parent[at]
            page.inner[above] |= page.inner[at]
            page.all_links[above] += page.all_links[at]
            page.all_internal[above] += page.all_internal[at]
            page.all_pictures[above] += page.all_pictures[at]
            page.all_long_paragraphs[above] += page.all_long_paragraphs[at]
            page.all_thumbnails[above] += page.all_thumbnails[at]
    for at in range(len(parent)):
        above, own = parent[at], flags[at]
        names = own
        if own & s.BLOCK:
            names = 0 if own & s.NAMED and _is_section(page, at) else own
        else:  # a word within a sentence is no furniture, whatever its class
            line = page.owner[above]
            if page.text[line] - page.links[line] > 20 and not (page.in_caption[at] and own & s.CREDIT):
                names = 0
            if own & s.BYLINE and flags[above] & (s.PARAGRAPH | s.ITEM) and page.text[above] - page.links[above] > 3:
                names = 0
        # An article's own section may be named after the advertisements or the buttons in it.
        if page.all_long_paragraphs[at] > 1 and page.all_links[at] < 0.1 * all_text[at]:
            names &= ~s.SHARE
        page.names[at] = names
        if not (own & s.BODY and all_text[at] > ARTICLE):
            page.is_comments[at], page.is_furniture[at] = names & s.COMMENTS, names & (s.FURNITURE | s.COMMENTS)
        named = 0 if own & (s.BODY | s.MAIN) else names & (s.DOUBTFUL | s.SHARE | s.BYLINE)
        page.is_doubtful[at] = own & s.NOTE | named
        page.is_unlikely[at] = page.is_unlikely[above] or page.is_furniture[at] or own & _UNSEEN != 0


@kernel
def _is_section(page: Elements, section: int) -> bool:
    """Whether it is like its neighbours but for an id such as "related-work", which was made from its heading."""
    if page.all_links[section] >= _DOUBTFUL_LINKS * page.all_text[section]:
        return False
    at, alike = page.parent[section] + 1, 0
    for _ in range(_MAX_SECTIONS):
        if at >= page.end[page.parent[section]]:
            break
        if page.kind[at] == page.kind[section] and not page.flags[at] & s.NAMED:
            alike += page.end[at] > at + 1 and page.flags[at + 1] & s.HEADING != 0
        at = page.end[at]
    return alike > 1 and page.end[section] > section + 1 and page.flags[section + 1] & s.HEADING != 0


@kernel
def best_container(page: Elements, headline: int, trust: float, work: np.ndarray) -> int:
    """`trust` in the headline is 0 if there is none. `work` is four rows of zeros."""
    parent, flags, all_text, size = page.parent, page.flags, page.all_text, len(page.parent)
    scores, best, open_links, open_text = work[0], work[1], work[2], work[3]
    before_headline = 0.0
    for at in range(size):
        # A theme may name the wrapper of the whole article after its sidebar.
        is_wrapper = page.holds_headline[at] and all_text[at] > NOTICE
        is_named = page.is_furniture[at] or page.is_doubtful[at] or flags[at] & (_UNSEEN | s.NOSCRIPT) != 0
        page.is_apart[at] = is_named and not is_wrapper
        page.is_open[at] = not page.is_apart[at] and (not at or page.is_open[parent[at]])
        scores[at] = page.prose[at]
        if page.is_open[at]:
            open_links[at], open_text[at] = page.links[at], page.text[at]
            before_headline += page.prose[at] * (at < headline)
    # An element has its own prose and a share of each child's. A wrapper around one child loses none of it.
    for at in range(size - 1, 0, -1):
        above, passed = parent[at], max(scores[at], best[at])
        open_links[above] += open_links[at]
        open_text[above] += open_text[at]
        if not page.is_apart[at]:
            share = 1.0 if page.is_leaf[at] or flags[at] & s.GROUP else _NESTED_SHARE
            scores[above] += (share / 2 if flags[at] & s.ARTICLE else share) * passed
            best[above] = max(best[above], passed * (1.0 if all_text[at] == all_text[above] else 0.8))
    # Nothing is ruled out, since some pages hide or misname all that they have. These are the ends of such elements.
    furniture = doubtful = comments = data = 0
    core, most, before = 0, -1.0, 0.0
    for at in range(size):
        own, end = flags[at], page.end[at]
        if page.is_apart[at]:
            furniture = max(furniture, end * (page.is_furniture[at] or own & s.NOTE != 0))
            doubtful = max(doubtful, end * page.is_doubtful[at])
            comments = max(comments, end * (page.is_comments[at] or own & (_UNSEEN | s.NOSCRIPT) != 0))
        data = max(data, end * (page.is_leaf[at] and own & _UNSEEN != 0))  # for scripts
        linked = open_links[at] / (open_text[at] + 1) if page.is_open[at] else page.all_links[at] / (all_text[at] + 1)
        # The root keeps length alone from outweighing a name or a place.
        score = max(scores[at] * (1 - linked), 0.0) ** 0.5 * (at >= data)
        score *= _BODY_BOOST if own & s.BODY else _MAIN_BOOST if own & s.MAIN else 1.0
        score *= (_IN_FURNITURE if at < furniture else 1.0) * (_IN_DOUBTFUL if at < doubtful else 1.0)
        score *= (_IN_COMMENTS if at < comments else 1.0) * (_BEFORE_HEADLINE**trust if end <= headline else 1.0)
        score /= 1 + trust * max(before - before_headline, 0.0) / HEADLINE_REACH
        if own & (s.PARAGRAPH | s.HEADING | s.GROUP | s.CODE | s.FORMULA) or (page.is_leaf[at] and not own & s.BLOCK):
            score *= 0.01
        if score > most:
            core, most = at, score
        before += page.prose[at] * page.is_open[at]
    return core


@kernel
def widen(page: Elements, core: int, work: np.ndarray) -> int:
    """Climbs from `core` for as long as that adds more of the article. `work` is four rows of zeros."""
    parent, flags, titled = page.parent, page.flags, page.holds_headline
    prose, alike, links, text = work[0], work[1], work[2], work[3]
    longest = core
    for at in range(len(parent)):
        holds_core = at <= core < page.end[at]
        page.is_open[at] = holds_core or (page.is_open[parent[at]] and not page.is_apart[at])
        if page.is_open[at]:
            prose[at], links[at], text[at] = page.prose[at], page.internal_text[at], page.text[at]
            longest = at if core < at < page.end[core] and prose[at] > prose[longest] else longest
    for at in range(len(parent) - 1, -1, -1):
        alike[at] += page.prose[at] * (page.is_open[at] and page.place[at] == page.place[longest])
        for row in range(len(work) if at else 0):
            work[row, parent[at]] += work[row, at]
    root, below, misses = core, core, 0
    while below and not (flags[below] & s.ARTICLE and (titled[below] or misses)):
        at = parent[below]
        gain, alike_gain, cost = prose[at] - prose[root], alike[at] - alike[root], links[at] - links[root]
        continues = alike_gain > max(_MIN_ALIKE_GAIN * prose[root], gain / 2) and cost < gain / 2
        is_clean = cost < _MAX_GAIN_LINKS * gain and not flags[root] & (s.ARTICLE | s.BODY)
        is_large = gain > _MIN_GAIN * prose[root] and (not misses or (flags[at] & s.ARTICLE != 0 and titled[at]))
        may_grow = at > 0 and not titled[root]
        is_free = may_grow and cost == 0 and misses == 0
        is_scant = may_grow and text[root] < SENTENCE and text[root] < text[at] and cost < gain
        if is_scant or (continues and not flags[root] & s.ARTICLE) or (is_clean and (is_large or is_free)):
            root, misses = at, 0
        elif text[at] > text[below]:
            misses += 1
            if misses > 2:
                break
        below = at
    return root


@kernel
def find_furniture(
    page: Elements, root: int, core: int, headline: int, work: np.ndarray, bylines: np.ndarray, found: np.ndarray
) -> None:
    """`headline` is 0 if there is none. `work` is two rows of zeros, and `bylines` zeros to count them by kind."""
    parent, flags, all_text, end = page.parent, page.flags, page.all_text, page.end
    prose, titles = work[0], work[1]
    hidden, open_prose, before_headline = 0, 0.0, 0.0
    for at in range(len(parent)):
        own, is_beside_core = flags[at], not at <= core < end[at]
        hidden = max(hidden, end[at] * (own & _UNSEEN != 0 and is_beside_core))
        prose[at] = page.prose[at] * (at >= hidden)
        page.in_cell[at] = page.in_cell[parent[at]] or (own & s.CELL != 0 and is_beside_core)
        if own & s.HEADING:
            titles[at] = page.all_internal[at] > 0.8 * all_text[at] or page.outer[at] & s.INTERNAL != 0
        if _is_byline(page, at) and not page.all_links[at] and all_text[at] > 0:
            bylines[page.kind[at] % len(bylines)] += 1
        open_prose += page.prose[at] * (page.is_open[at] and root <= at < end[root])
        before_headline += page.prose[at] * (root <= at < headline)
    for at in range(len(parent) - 1, 0, -1):
        prose[parent[at]] += prose[at]
        titles[parent[at]] += titles[at]
    starts_at_headline = root < headline < end[root] and before_headline < 0.7 * prose[root]
    values = 0
    for at in range(len(parent)):
        own, text = flags[at], all_text[at]
        # The dates of a timetable, or the authors in a bibliography, repeat.
        repeats = not page.all_links[at] and text > 0 and bylines[page.kind[at] % len(bylines)] > _MAX_BYLINES
        is_credit = page.names[at] & s.CREDIT != 0 and not own & s.CAPTION
        is_short = text < BYLINE or (text < 3 * BYLINE and page.all_links[at] > 0 and not page.is_leaf[at])
        goes = (is_credit or (_is_byline(page, at) and not repeats)) and is_short
        goes = goes or _is_named_furniture(page, at, prose[at]) or _is_teaser(page, at, titles[at] > 0)
        # A table's cells are named after their column, such as "rating" or "comment".
        if own & s.CELL and page.is_leaf[at] and text < PARAGRAPH and not page.all_links[at]:
            values = end[at]
        is_misnamed = prose[at] > max(prose[root] / 2, open_prose) and not page.is_comments[at]  # it is most of all
        goes = goes and at >= values and not is_misnamed and not 0 < headline <= at < end[headline]
        if starts_at_headline and root <= at < headline and not (page.all_pictures[at] or page.in_caption[at]):
            goes = goes or prose[at] < LEAD or page.all_internal[at] > 0.1 * text
        found[at] = (goes or own & _UNSEEN != 0) and not (at <= core < end[at] or page.holds_headline[at])


@kernel
def _is_byline(page: Elements, at: int) -> bool:
    is_other = page.in_cell[at] or page.flags[at] & s.HEADING != 0 or page.inner[at] & s.CAPTION != 0
    return page.names[at] & s.BYLINE != 0 and not is_other


@kernel
def _is_named_furniture(page: Elements, at: int, prose: float) -> bool:
    """A "menu" may be a restaurant's, so a doubtful name needs links too."""
    if page.is_furniture[at] and not page.flags[page.parent[at]] & s.QUOTE:
        return True
    if page.flags[at] & s.FORM and page.inner[at] & s.CONTROL and prose < ARTICLE:
        return True
    if page.inner[at] & s.QUOTE:  # an embedded post is a quotation amid links
        return False
    linked = page.all_links[at] > _DOUBTFUL_LINKS * page.all_text[at]
    if page.names[at] & s.SHARE and (linked or (not page.all_pictures[at] and prose < 2 * SENTENCE)):
        return True
    is_doubtful = (page.names[at] & s.DOUBTFUL | page.flags[at] & s.NOTE) != 0
    return is_doubtful and (linked or page.all_thumbnails[at] > 0 or prose < 5)


@kernel
def _is_teaser(page: Elements, at: int, has_titles: bool) -> bool:
    """Links to the site's other pages. A list of links to other sites is the author's own."""
    own, text, internal, thumbnails = page.flags[at], page.all_text[at], page.all_internal[at], page.all_thumbnails[at]
    if page.inner[at] & s.QUOTE:
        return False
    if own & s.ARTICLE and has_titles:
        return True
    if own & (s.BLOCK | s.TABLE_PART | s.ITEM) != s.BLOCK or page.all_pictures[at]:
        return False
    if page.in_cell[at] or page.in_caption[at]:
        return False
    if page.all_long_paragraphs[at] > 2 and internal <= 2 * _TEASER_LINKS * text:
        return False
    is_card = not page.is_leaf[at] and (has_titles or thumbnails > 0)
    return internal > text * (_LINK_LIST if not is_card else _TEASER_LINKS / 2 if thumbnails > 2 else _TEASER_LINKS)


@kernel
def find_lines(page: Elements, shown: np.ndarray, lines: np.ndarray, repeatable: np.ndarray) -> None:
    """The shown lines that their words may give away, and the captions and leads among them, which may be repeats."""
    verbatim = lead = 0
    for at in range(len(shown)):
        own, titled = page.flags[at], page.holds_headline[at]
        verbatim = max(verbatim, page.end[at] * (own & (s.CODE | s.ITEM | s.QUOTE) != 0 and not titled))
        lead = max(lead, page.end[at] * (own & s.LEAD != 0 and page.all_text[at] < ARTICLE))
        if shown[at] and 2 * page.text[at] > page.all_text[at] and not (page.all_pictures[at] or page.in_cell[at]):
            lines[at] = not titled and (at >= verbatim or page.in_caption[at])
            repeatable[at] = page.in_caption[at] or at < lead


@kernel
def drop_empty_headings(page: Elements, dropped: np.ndarray, work: np.ndarray) -> None:
    """Those whose list of links or share buttons has gone. `work` is two rows of zeros, one longer than the rest."""
    content, lost = work[0], work[1]  # before each element
    for at in range(len(dropped)):
        is_filled = page.text[at] > 0 or page.flags[at] & s.IMAGE != 0
        content[at + 1] = content[at] + (is_filled and not dropped[at] and not page.outer[at] & s.HEADING)
        lost[at + 1] = lost[at] + page.text[at] * dropped[at]
    for at in range(len(dropped)):
        above = page.parent[at]
        stop = page.end[above]
        if not page.flags[at] & s.HEADING or page.holds_headline[at] or page.all_pictures[at] or page.text[above]:
            continue
        is_last = content[at] == content[-1] or (content[above] == content[stop] and page.all_links[above] > 0)
        if is_last and not dropped[at] and content[stop] == content[at] and lost[stop] > lost[page.end[at]]:
            for inner in range(at, page.end[at]):
                dropped[inner] = True
