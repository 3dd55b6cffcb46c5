"""Which elements of a page are its main content.

As in Readability (https://github.com/mozilla/readability), paragraphs score for the elements around them, and the
best element is widened to the parts of the article beside it. Furniture within it is then dropped, and the headline,
the lead and the opening pictures are added. Lengths are in letters, and arrays have an entry per element.
"""

from collections import Counter

import numpy as np

from jori.tasks.data.html import phrases, subtrees
from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.headline import find_headline
from jori.tasks.data.html.tree import Tree

# Lengths. A block that is shorter than a sentence counts for less as prose.
_LABEL, _LEAD, _SENTENCE, _PARAGRAPH, _BYLINE, _NOTICE, _ARTICLE = 40, 60, 80, 200, 250, 300, 500
_PICTURE = 40  # the prose that a picture is worth
_HEADLINE_REACH = 1500  # this much prose between the headline and an element halves its score
# Factors on a score.
_SHORTEST_WEIGHT, _NESTED_SHARE, _BODY_BOOST, _MAIN_BOOST = 0.25, 0.7, 1.5, 1.15
_IN_FURNITURE, _IN_DOUBTFUL, _IN_COMMENTS, _BEFORE_HEADLINE = 0.3, 0.5, 0.1, 0.4
# The prose that widening has to add, as a share of what there is.
_MIN_GAIN, _MIN_ALIKE_GAIN = 0.33, 0.1
# Shares of text that are links.
_LINK_LIST, _DOUBTFUL_LINKS, _MAX_GAIN_LINKS, _TEASER_LINKS = 0.7, 0.3, 0.25, 0.2
_LAST_LINES, _MAX_BYLINES = 3, 4


def unseen(tree: Tree) -> np.ndarray:
    return tree.within(tree.has(s.UNSEEN | s.HIDDEN | s.GUTTER))


def select(tree: Tree, titles: list[str], site: str) -> tuple[np.ndarray, np.ndarray]:
    """The elements to drop, and those that only hold others to write."""
    page = _Page(tree, titles, site)
    core = page.best_container()
    root = page.widen(core)
    tree.flags[tree.around(core)] &= ~s.NOSCRIPT  # it is the page for readers without scripts
    posts = page.thread(core)
    chosen = tree.between(root, tree.end[root]) | page.opening(root) | page.pictures_beside(root) | tree.within(posts)
    furniture = page.furniture_in(root, core) & (tree.total(posts) == 0)
    dropped = tree.within(furniture) | (tree.total(chosen) == 0)
    page.drop_lines(dropped, chosen)
    page.drop_empty_headings(dropped)
    return dropped, ~chosen


class _Page:
    def __init__(self, tree: Tree, titles: list[str], site: str) -> None:
        self.tree, has = tree, tree.has
        self.links = tree.internal_text + tree.external_text
        self.all_links = tree.total(self.links)
        self.blocks, self.headings, self.images = has(s.BLOCK), has(s.HEADING), has(s.IMAGE)
        self.leaves = tree.total(self.blocks) == self.blocks
        self.in_link = tree.within(has(s.INTERNAL | s.EXTERNAL))
        self.in_caption = tree.within(has(s.CAPTION) & (tree.all_text < 4 * _ARTICLE))
        self.pictures = self.images & ~has(s.ICON) & ~self.in_link
        self.all_pictures = tree.total(self.pictures)
        # An editor gives all of an article's paragraphs one place in the same kinds of elements.
        self.kinds = 31 * tree.kind + 17 * tree.kind[tree.parent] + tree.depth

        plain = tree.text - self.links
        weight = np.minimum(np.maximum(plain / _SENTENCE, _SHORTEST_WEIGHT), 1) * (self.links < 0.6 * tree.text)
        self.prose = plain * np.where(self.headings, 0.3 * weight, weight) + _PICTURE * self.pictures

        # A word within a sentence is no furniture, whatever its class.
        in_sentence = ~self.blocks & (plain[tree.owner[tree.parent]] > 20) & ~(self.in_caption & has(s.CREDIT))
        in_sentence |= has(s.BYLINE) & ~self.blocks & (has(s.PARAGRAPH | s.ITEM) & (plain > 3))[tree.parent]
        self.names = np.where(in_sentence, 0, tree.flags)
        self.names[self._sections()] = 0
        self.long_paragraphs = tree.total((plain > _PARAGRAPH) & (self.links < plain / 4))
        # An article's own section may be named after the advertisements or the buttons in it.
        self.names[(self.long_paragraphs > 1) & (self.all_links < 0.1 * tree.all_text)] &= ~s.SHARE
        self.hidden = has(s.HIDDEN | s.UNSEEN | s.GUTTER)
        bodies = has(s.BODY) & (tree.all_text > _ARTICLE)
        self.comments = self._named(s.COMMENTS) & ~bodies
        self.furniture = self._named(s.FURNITURE | s.COMMENTS) & ~bodies
        self.doubtful = has(s.NOTE) | self._named(s.DOUBTFUL | s.SHARE | s.BYLINE) & ~has(s.BODY | s.MAIN)
        self.headline = find_headline(tree, titles, site, tree.within(self.furniture | self.hidden))
        self.holds_headline = tree.around(self.headline.element) if self.headline else np.zeros(tree.size, bool)
        # A theme may name the wrapper of the whole article after its sidebar.
        wrappers = self.holds_headline & (tree.all_text > _NOTICE)
        self.apart = (self.furniture | self.doubtful | self.hidden | has(s.NOSCRIPT)) & ~wrappers
        # What is apart gives no score to the elements around it, and the rest is open.
        self.open = ~tree.within(self.apart)

    def _named(self, flags: int) -> np.ndarray:
        return (self.names & flags).astype(bool)

    def _sections(self) -> list[int]:
        """Those like their neighbours but for an id such as "related-work", which a generator made of the heading."""
        tree = self.tree
        sections = (self.headings[1:] & (tree.parent[1:] == np.arange(tree.size - 1))).nonzero()[0]
        sections = sections[self.all_links[sections] < _DOUBTFUL_LINKS * tree.all_text[sections]]
        kinds = zip(tree.parent[sections].tolist(), tree.kind[sections].tolist(), strict=True)
        named = list(zip(sections.tolist(), kinds, tree.has(s.NAMED)[sections].tolist(), strict=True))
        unnamed = Counter(kind for _, kind, is_named in named if not is_named)
        return [section for section, kind, is_named in named if is_named and unnamed[kind] > 1]

    def thread(self, core: int) -> np.ndarray:
        """A forum's posts, if `core` is one. They are alike, have a byline each, and share the headline."""
        tree, none = self.tree, np.zeros(self.tree.size, bool)
        posts = self.kinds == self.kinds[core]
        if np.count_nonzero(posts) == 1:
            return none
        posts &= (2 * self.all_links < tree.all_text) & (self.kinds[tree.parent] == self.kinds[tree.parent[core]])
        posts &= ~tree.within(self.hidden & ~tree.around(core))
        counts = tree.total(posts)
        frames = (counts == 1) & (counts[tree.parent] > 1)
        has_header = tree.total(tree.has(s.BYLINE) & ~tree.within(posts)) > 0
        is_thread = (frames & has_header).sum() >= max(2, 0.8 * counts[0]) and not (frames & self.holds_headline).any()
        return posts if is_thread else none

    def best_container(self) -> int:
        tree, has, apart = self.tree, self.tree.has, self.apart
        shares = np.where(self.leaves | has(s.GROUP), 1.0, _NESTED_SHARE) * ~apart
        shares[has(s.ARTICLE)] *= 0.5
        scores = subtrees.concentrate(tree.parent, self.prose, shares, tree.all_text)
        open_density = tree.total(self.links * self.open) / (tree.total(tree.text * self.open) + 1)
        scores *= 1 - np.where(self.open, open_density, self.all_links / (tree.all_text + 1))
        scores = np.sqrt(np.maximum(scores, 0))  # so that length alone does not outweigh a name or a place
        scores *= np.where(has(s.BODY), _BODY_BOOST, np.where(has(s.MAIN), _MAIN_BOOST, 1))
        # Nothing is ruled out, since some pages hide or misname all that they have.
        scores[tree.within((self.furniture | has(s.NOTE)) & apart)] *= _IN_FURNITURE
        scores[tree.within(self.doubtful & apart)] *= _IN_DOUBTFUL
        scores[tree.within((self.comments | self.hidden | has(s.NOSCRIPT)) & apart)] *= _IN_COMMENTS
        scores[tree.within(self.hidden & self.leaves)] = 0  # data for scripts
        if self.headline:
            element, trust = self.headline.element, 1 if self.headline.matches_title else 0.3
            prose = self.prose * self.open
            before = prose.cumsum() - prose
            scores /= 1 + trust * np.maximum(before - before[element], 0) / _HEADLINE_REACH
            scores[tree.end <= element] *= _BEFORE_HEADLINE**trust
        scores[has(s.PARAGRAPH | s.HEADING | s.GROUP | s.CODE | s.FORMULA) | self.leaves & ~self.blocks] *= 0.01
        return int(scores.argmax())

    def widen(self, core: int) -> int:
        """Climbs from `core` for as long as that adds more of the article."""
        tree = self.tree
        holds_core = tree.around(core)
        self.open = ~tree.within(self.apart & ~holds_core)
        open_prose = self.prose * self.open
        typical = self.kinds[core + open_prose[core : tree.end[core]].argmax()]
        path = holds_core.nonzero()[0][::-1]
        prose, alike, links, text = (
            tree.total(values)[path].tolist()
            for values in (
                open_prose,
                open_prose * (self.kinds == typical),
                tree.internal_text * self.open,
                tree.text * self.open,
            )
        )
        flags, titled = tree.flags[path].tolist(), self.holds_headline[path].tolist()
        root, misses = 0, 0
        for step in range(1, len(path)):
            if flags[step - 1] & s.ARTICLE and (titled[step - 1] or misses):
                break
            gain, alike_gain, cost = prose[step] - prose[root], alike[step] - alike[root], links[step] - links[root]
            continues = alike_gain > max(_MIN_ALIKE_GAIN * prose[root], gain / 2) and cost < gain / 2
            is_clean = cost < _MAX_GAIN_LINKS * gain and not flags[root] & (s.ARTICLE | s.BODY)
            is_large = gain > _MIN_GAIN * prose[root] and (not misses or (flags[step] & s.ARTICLE and titled[step]))
            is_free = not (cost or misses or titled[root]) and path[step]
            is_scant = text[root] < min(_SENTENCE, text[step]) and not titled[root] and cost < gain and path[step]
            if is_scant or (continues and not flags[root] & s.ARTICLE) or (is_clean and (is_large or is_free)):
                root, misses = step, 0
            elif text[step] > text[step - 1] and (misses := misses + 1) > 2:
                break
        return int(path[root])

    def opening(self, root: int) -> np.ndarray:
        """The headline, and the lead and pictures between it and the body."""
        tree, has = self.tree, self.tree.has
        if not self.headline or (start := self.headline.element) >= root or tree.end[start] > root:
            return np.zeros(tree.size, bool)
        headline, distance = tree.between(start, tree.end[start]), (self.prose * self.open)[start:root].sum()
        if not self.headline.matches_title and distance > _HEADLINE_REACH / 3:
            return np.zeros(tree.size, bool)
        if distance > _HEADLINE_REACH:
            return headline
        leads = (self.prose >= _LEAD) & self.leaves | has(s.LEAD) & (self.prose > _LEAD / 3)
        figures = self.pictures | has(s.CAPTION) & ((self.all_pictures > 0) | (self.all_pictures[tree.parent] > 0))
        return headline | tree.within((leads | figures) & tree.between(tree.end[start], root) & (tree.end <= root))

    def pictures_beside(self, root: int) -> np.ndarray:
        """Editors put a post's pictures beside the container of its text, and its cover above the headline."""
        tree = self.tree
        figures = (self.all_pictures > 0) & (self.all_links == 0) & (tree.all_text < _NOTICE) & self.open
        beside = np.zeros(tree.size, bool)
        if tree.parent[root] and not tree.flags[root] & (s.BODY | s.MAIN):
            beside = (tree.parent == tree.parent[root]) & (
                (tree.end == root) | tree.between(tree.end[root], tree.end[root] + 1)
            )
        if self.headline and len(articles := (tree.has(s.ARTICLE) & self.holds_headline).nonzero()[0]):
            beside |= tree.between(articles[-1], self.headline.element) & (self.pictures | tree.has(s.CAPTION))
        return tree.within(figures & beside & ~self.holds_headline)

    def furniture_in(self, root: int, core: int) -> np.ndarray:
        tree = self.tree
        holds_core = tree.around(core)
        prose = tree.total(self.prose * ~tree.within(self.hidden & ~holds_core))
        self.in_cell = tree.within(tree.has(s.CELL) & ~holds_core)
        in_site_link = tree.within(tree.has(s.INTERNAL))
        thumbnails = tree.total(self.images & in_site_link & ~self.in_caption)
        internal = tree.total(tree.internal_text)
        no_quote = tree.total(tree.has(s.QUOTE)) == 0  # an embedded post is a quotation amid links
        dropped = self._named_furniture(prose, thumbnails > 0, no_quote) | self._bylines()
        dropped |= self._teasers(internal, in_site_link, thumbnails) & no_quote
        # A table's cells are named after their column, such as "rating" or "comment".
        values = tree.has(s.CELL) & self.leaves & (tree.all_text < _PARAGRAPH) & (self.all_links == 0)
        dropped &= ~tree.within(values)
        # What holds most of the article is misnamed.
        open_prose = (self.prose * self.open)[root : tree.end[root]].sum()
        dropped &= (prose <= max(prose[root] / 2, open_prose)) | self.comments
        if self.headline:
            element = self.headline.element
            dropped[element : tree.end[element]] = False
            if root < element < tree.end[root] and self.prose[root:element].sum() < 0.7 * prose[root]:
                unlike_lead = (prose < _LEAD) | (internal > 0.1 * tree.all_text)
                dropped |= tree.between(root, element) & (self.all_pictures == 0) & unlike_lead & ~self.in_caption
        return (dropped | self.hidden) & ~holds_core & ~self.holds_headline

    def _named_furniture(self, prose: np.ndarray, has_thumbnails: np.ndarray, no_quote: np.ndarray) -> np.ndarray:
        """A "menu" may be a restaurant's, so a doubtful name needs links too."""
        tree, has = self.tree, self.tree.has
        linked = self.all_links > _DOUBTFUL_LINKS * tree.all_text
        shares = self._named(s.SHARE) & (linked | (self.all_pictures == 0) & (prose < 2 * _SENTENCE))
        doubtful = (self._named(s.DOUBTFUL) | has(s.NOTE)) & (linked | has_thumbnails | (prose < 5))
        forms = has(s.FORM) & (tree.total(has(s.CONTROL)) > 0) & (prose < _ARTICLE)
        return self.furniture & ~has(s.QUOTE)[tree.parent] | (shares | doubtful) & no_quote | forms

    def _bylines(self) -> np.ndarray:
        tree, text = self.tree, self.tree.all_text
        bylines = self._named(s.BYLINE) & ~self.in_cell & ~self.headings & (tree.total(tree.has(s.CAPTION)) == 0)
        # The dates of a timetable, or the authors in a bibliography, repeat.
        plain = (bylines & (self.all_links == 0) & (text > 0)).nonzero()[0]
        kinds = tree.kind[plain].tolist()
        counts = Counter(kinds)
        bylines[plain] = [counts[kind] <= _MAX_BYLINES for kind in kinds]
        bylines |= self._named(s.CREDIT) & ~tree.has(s.CAPTION)
        return bylines & ((text < _BYLINE) | (text < 3 * _BYLINE) & (self.all_links > 0) & ~self.leaves)

    def _teasers(self, internal: np.ndarray, in_site_link: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
        """Links to the site's other pages. A list of links to other sites is the author's own."""
        tree, text = self.tree, self.tree.all_text
        has_titles = tree.total(self.headings & ((internal > 0.8 * text) | in_site_link)) > 0
        boxes = (
            self.blocks & (self.all_pictures == 0) & ~(self.in_cell | self.in_caption | tree.has(s.TABLE_PART | s.ITEM))
        )
        boxes &= (self.long_paragraphs < 3) | (internal > 2 * _TEASER_LINKS * text)
        cards = ~self.leaves & (has_titles | (thumbnails > 0))
        cards &= internal > np.where(thumbnails > 2, _TEASER_LINKS / 2, _TEASER_LINKS) * text
        return boxes & (cards | (internal > _LINK_LIST * text)) | tree.has(s.ARTICLE) & has_titles

    def drop_lines(self, dropped: np.ndarray, chosen: np.ndarray) -> None:
        """Labels, notices and repeated captions, which take reading."""
        tree = self.tree
        shown = chosen & ~dropped & (tree.text > 0)
        last = shown.nonzero()[0][1:][-_LAST_LINES:].tolist()
        lines = (
            shown & (self.all_pictures == 0) & (2 * tree.text > tree.all_text) & ~self.in_cell & ~self.holds_headline
        )
        lines &= ~tree.within(tree.has(s.CODE | s.ITEM | s.QUOTE) & ~self.holds_headline) | self.in_caption
        repeatable = self.in_caption | tree.within(tree.has(s.LEAD) & (tree.all_text < _ARTICLE))
        suspect = (tree.text < _LABEL) | (self.links > 0)
        suspect[last] = True
        seen: dict[str, str] = {}
        for element in (lines & (suspect & (tree.text < _NOTICE) | repeatable)).nonzero()[0].tolist():
            line = " ".join(tree.nodes[element].text().split())
            if repeatable[element]:
                unwanted = _repeats(line, seen)
            else:
                linked = self.links[element] / tree.text[element]
                unwanted = phrases.is_furniture(line[: 2 * _NOTICE], linked, is_near_end=element in last)
            if unwanted:
                dropped[element : tree.end[element]] = True

    def drop_empty_headings(self, dropped: np.ndarray) -> None:
        """Those whose list of links or share buttons has gone."""
        tree = self.tree
        filled = (tree.text > 0) | self.images
        content = filled & ~dropped & ~tree.within(self.headings)
        lost_text = (tree.text * dropped).cumsum()
        running = content.cumsum()
        last = tree.end[tree.parent] - 1
        is_empty = (
            (running[last] == running) & (lost_text[last] > lost_text[tree.end - 1]) & (tree.text[tree.parent] == 0)
        )
        is_empty &= (running == running[-1]) | (tree.total(content)[tree.parent] == 0) & (
            self.all_links[tree.parent] > 0
        )
        dropped |= tree.within(self.headings & is_empty & ~self.holds_headline & (self.all_pictures == 0))


def _repeats(line: str, seen: dict[str, str]) -> bool:
    """A gallery has a caption in full, cut short before a "more", and again for its overlay."""
    earlier = seen.get(line[:_LEAD], "")
    common = max(min(len(line), len(earlier)) - len(" ... more"), _LEAD)
    if len(line) > _LEAD and line[:common] == earlier[:common]:
        return True
    seen[line[:_LEAD]] = line
    return False
