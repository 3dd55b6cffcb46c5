"""Numba passes over HTML as bytes: the limits before parsing, and a table of the elements after it.

A word list is passed as a trie, an array with a row per state. Its first 256 columns give the next state for a byte,
and the last three give the flags of a match that ends there.
"""

from itertools import islice

import numpy as np
from numba import njit

from jori.tasks.data.text.compiled import helper, kernel

MAX_DEPTH = 2048
MAX_ATTRIBUTES = 1024
MAX_REOPENED = 2_000_000
WITHIN_LIMITS, TOO_DEEP, TOO_MANY_ATTRIBUTES, TOO_MANY_UNCLOSED = range(4)

PREFIX, WORD, NAME = 256, 257, 258  # where a match has to end: anywhere, with a word, or with the whole name

_BITS = (1 << bit for bit in range(63))
# How the parser treats a tag.
VOID, RAW, FORMATTING, SELF_ENDING, TABLE_PART, SCOPE, BOUNDARY, FOREIGN, MERGED, ONLY_HTML = islice(_BITS, 10)
PASSED, LIST, IN_TABLE = islice(_BITS, 3)
# What a tag is.
BLOCK, HEADING, H1, GROUP, IMAGE, ANCHOR, CONTROL, TABLE, CELL, PARAGRAPH, FORM, ARTICLE = islice(_BITS, 12)
NOSCRIPT, STYLED, QUOTE, ITEM, NOTE = islice(_BITS, 5)
# What a tag, a class, an id or another attribute says about an element.
UNSEEN, HIDDEN, FURNITURE, COMMENTS, DOUBTFUL, BYLINE, SHARE, CREDIT, BODY, MAIN, TITLE, CAPTION = islice(_BITS, 12)
LEAD, CODE, GUTTER, FORMULA, ICON, LARGE, STATE = islice(_BITS, 7)
# Where a link leads. One to a picture or within the page has none of these.
INTERNAL, EXTERNAL, HOME = islice(_BITS, 3)
NAMED = HIDDEN | FURNITURE | COMMENTS | DOUBTFUL | BYLINE | SHARE | CREDIT

# What to do with an attribute's value. Any other attribute's flags go to its element as they are.
CLASS, ID, KEYWORD, STYLE, HREF, SIZE = islice(_BITS, 6)

# The rows of the table of elements.
PARENT, END, FLAGS, OWNER, TEXT, INTERNAL_TEXT, EXTERNAL_TEXT, KIND, DEPTH = range(9)
_ICON_PIXELS, _BODY_END = 50, len("</body>")
_HASH, _DOT, _PERCENT, _COLON, _SEMICOLON, _BRACKET, _AMPERSAND, _ZERO, _NINE, _A, _N, _P, _Z = b"#.%:;[&09anpz"
_LT, _GT, _SLASH, _EQUALS, _QUOTE, _APOSTROPHE, _SPACE, _DASH, _BANG, _QUESTION = b"<>/=\"' -!?"

# Unlike a helper it is not inlined, which keeps compiling short.
routine = njit(_nrt=False, error_model="numpy")


@helper
def _is_letter(byte: int) -> bool:
    return _A <= (byte | 32) <= _Z


@helper
def _find(html: np.ndarray, at: int, byte: int) -> int:
    position, size = np.uint64(at), np.uint64(len(html))  # an unsigned index needs no check for wrapping
    while position < size and html[position] != byte:
        position += np.uint64(1)
    return np.int64(position)  # type: ignore[return-value]


@routine
def _look_up(html: np.ndarray, start: int, stop: int, trie: np.ndarray) -> int:
    state = 1
    for at in range(start, stop):
        state = trie[state, html[at]]
        if not state:
            break
    return trie[state, NAME]


@routine
def _hash(html: np.ndarray, start: int, stop: int) -> int:
    value = 0
    for at in range(start, stop):
        value = value * 131 + (html[at] | 32)
    return value


@routine
def _name_end(html: np.ndarray, at: int) -> int:
    while at < len(html) and html[at] > _SPACE and html[at] != _GT and html[at] != _SLASH:
        at += 1
    return at


@routine
def _comment_end(html: np.ndarray, at: int) -> int:
    """The `>` that ends the comment or declaration at `at`."""
    dashed = at + 3 < len(html) and html[at + 1] == _BANG and html[at + 2] == _DASH and html[at + 3] == _DASH
    at = _find(html, at, _GT)
    while dashed and at < len(html):
        last = at - 1 - (html[at - 1] == _BANG)
        if html[last] == _DASH and html[last - 1] == _DASH:
            break
        at = _find(html, at + 1, _GT)
    return at


@routine
def _attribute(html: np.ndarray, at: int) -> tuple[int, int, int, int]:
    """The end of the name of the attribute at `at`, the start and end of its value, and its own end."""
    size = len(html)
    at += 1
    while at < size and html[at] > _SPACE and html[at] != _EQUALS and html[at] != _GT and html[at] != _SLASH:
        at += 1
    name_end = start = stop = at
    while at < size and html[at] <= _SPACE:
        at += 1
    if at < size and html[at] == _EQUALS:
        at += 1
        while at < size and html[at] <= _SPACE:
            at += 1
        if at < size and (html[at] == _QUOTE or html[at] == _APOSTROPHE):
            start = at + 1
            stop = _find(html, start, html[at])
            at = stop + 1
        else:
            start = at
            while at < size and html[at] > _SPACE and html[at] != _GT:
                at += 1
            stop = at
    return name_end, start, stop, at


@routine
def _ended_by(names: np.ndarray, kinds: np.ndarray, depth: int, name: int, kind: int, closes: bool) -> int:
    """The depth of the open element that a tag ends, or 0. The search stops at an element of the kind `barrier`."""
    barrier, passed = SCOPE | BOUNDARY | BLOCK, 0
    if kind & TABLE_PART and (closes or not kind & TABLE):
        barrier = TABLE | BOUNDARY
    elif closes:
        if kind & BLOCK and not kind & FORM:
            barrier = SCOPE | BOUNDARY | (LIST if kind & ITEM else 0)
    elif kind & ITEM:
        passed = PASSED
    elif kind & BLOCK and not kind & TABLE:
        name = _P
    elif not kind & SELF_ENDING or names[depth] != name:
        return 0
    while depth and names[depth] != name:
        if kinds[depth] & barrier and not kinds[depth] & passed:
            return 0
        depth -= 1
    return depth


@kernel
def check_limits(html: np.ndarray, tags: np.ndarray) -> int:
    """Follows the standard's tree building roughly, since its time is quadratic in what these limits bound.

    Where it is in doubt, it leaves an element open.
    """
    names, kinds = np.zeros(MAX_DEPTH + 2, np.int64), np.zeros(MAX_DEPTH + 2, np.int64)
    unclosed_before = np.zeros(MAX_DEPTH + 2, np.int64)
    size, depth, unclosed, reopened, merged, at = len(html), 0, 0, 0, 0, 0
    while True:
        at = _find(html, at, _LT)
        if at + 2 >= size:
            return WITHIN_LIMITS
        closes = html[at + 1] == _SLASH
        start = at + 1 + closes
        if not _is_letter(html[start]):
            at = _comment_end(html, at) if closes or html[start] == _BANG or html[start] == _QUESTION else start
            continue
        at = _name_end(html, start)
        name, kind, length, attributes = _hash(html, start, at), _look_up(html, start, at, tags), at - start, 0
        while at < size and html[at] != _GT:
            if html[at] <= _SPACE or html[at] == _SLASH:
                at += 1
            else:
                at, attributes = _attribute(html, at)[3], attributes + 1
        merged += attributes if kind & MERGED else 0
        if attributes > MAX_ATTRIBUTES or merged > 16 * MAX_ATTRIBUTES:
            return TOO_MANY_ATTRIBUTES
        if kinds[depth] & FOREIGN and not kind & ONLY_HTML and not closes:
            kind = kind & BOUNDARY or FOREIGN  # within SVG and MathML, a tag's name has no effect
        if at >= size or kind & (VOID | MERGED) or (kind & (FOREIGN | BOUNDARY) and html[at - 1] == _SLASH):
            continue
        if kind & RAW and not closes:
            at = _find(html, at, _LT)
            while at + length + 2 < size and (html[at + 1] != _SLASH or _hash(html, at + 2, at + 2 + length) != name):
                at = _find(html, at + 1, _LT)
            at += 1
            continue
        if kind & TABLE_PART and not kind & TABLE and not kinds[depth] & IN_TABLE:
            continue
        if kind & (HEADING | CELL) or (kind & ITEM and not kind & GROUP):  # any of the kind ends any other
            name = -(kind & (HEADING | CELL | ITEM))
        ended = _ended_by(names, kinds, depth, name, kind, closes)
        if ended:
            depth = ended - 1
            unclosed = unclosed_before[ended] if kind & TABLE_PART else unclosed
        if closes:
            unclosed -= unclosed > 0 and kind & (FORMATTING | ANCHOR) == FORMATTING
            continue
        if depth == MAX_DEPTH:
            return TOO_DEEP
        kind |= IN_TABLE if kind & TABLE else kinds[depth] & IN_TABLE
        depth += 1
        names[depth], kinds[depth], unclosed_before[depth] = name, kind, unclosed
        unclosed += kind & (FORMATTING | ANCHOR) == FORMATTING
        reopened += unclosed  # each paragraph gets a copy of those that are still open
        if reopened > MAX_REOPENED + size:
            return TOO_MANY_UNCLOSED


@routine
def _starts_word(html: np.ndarray, at: int) -> bool:
    return not _is_letter(html[at - 1]) or (html[at] < _A <= html[at - 1])


@routine
def _name_flags(html: np.ndarray, start: int, stop: int, words: np.ndarray) -> int:
    """The flags of the words in a list of names. A word starts after a mark or at a capital."""
    flags = 0
    while start < stop:
        end, found = start, 0
        while end < stop and html[end] > _SPACE:
            found |= STATE if html[end] == _COLON or html[end] == _BRACKET else 0  # md:hidden, w-[var(--sidebar)]
            end += 1
        for first in range(start, end):
            if not _is_letter(html[first]) or not _starts_word(html, first):
                continue
            state = 1
            for at in range(first, end):
                if _is_letter(html[at]):
                    state = words[state, html[at]]
                    if not state:
                        break
                    here = words[state, PREFIX]
                    if at + 1 == end:
                        here |= words[state, WORD] & ~STATE | (words[state, NAME] if first == start else 0)
                    elif not _is_letter(html[at + 1]) or _starts_word(html, at + 1):
                        here |= words[state, WORD]
                    if here & STATE:  # the words after it, as in has-sidebar, do not name the element
                        flags |= 0 if found & STATE else found
                        found = STATE
                    found |= here
        flags |= 0 if found & STATE else found
        start = end + 1
    return flags


@routine
def _link_flags(html: np.ndarray, start: int, stop: int, host: np.ndarray, values: np.ndarray) -> int:
    if start == stop or html[start] == _HASH or _look_up(html, start, min(start + 11, stop), values) & CONTROL:
        return CONTROL
    slashes, path, end, dot = -1, stop, start, start
    while end < stop and html[end] != _QUESTION and html[end] != _HASH:
        if html[end] == _DOT:
            dot = end
        elif html[end] == _SLASH and slashes < 0 and end < start + 7 and html[end + 1] == _SLASH:
            slashes = end = end + 1
        elif html[end] == _SLASH:
            path = min(path, end)
        end += 1
    if _look_up(html, dot, end, values) & IMAGE:
        return 0
    path = min(path, end)
    home = HOME if stop - (start if slashes < 0 else path) <= 1 else 0
    if slashes < 0 or not len(host):
        return INTERNAL | home
    same = path - slashes > len(host) and _hash(html, path - len(host), path) == _hash(host, 0, len(host))
    return INTERNAL | home if same else EXTERNAL


@routine
def _value_flags(html: np.ndarray, start: int, stop: int, action: int, words: np.ndarray, values: np.ndarray) -> int:
    if action & (CLASS | ID):
        return _name_flags(html, start, stop, words)
    if action & KEYWORD:
        return _look_up(html, start, stop, values) & ~(IMAGE | ANCHOR)
    if action & STYLE:
        state, flags = 1, 0
        for at in range(start, stop + 1):
            if at == stop or html[at] == _SEMICOLON or html[at] == _BANG:
                state, flags = 1, flags | values[state, NAME] & (HIDDEN | GUTTER)
            elif html[at] > _SPACE:
                state = values[state, html[at]]
        return flags
    if action & SIZE:
        pixels = 0
        while start < stop and _ZERO <= html[start] <= _NINE:
            pixels, start = min(10 * pixels + html[start] - _ZERO, 10**6), start + 1
        return LARGE if pixels > _ICON_PIXELS or html[start] == _PERCENT else ICON if pixels > 2 else 0
    return action


@routine
def _text_length(html: np.ndarray, start: int, stop: int) -> int:
    """In letters. A Korean, Chinese or Japanese character says about as much as three."""
    length = 0
    for at in range(start, stop):
        byte = html[at]
        if byte == _AMPERSAND and html[at + 1] == _N:  # &nbsp;
            length -= 5
        elif 0xE3 <= byte <= 0xED:
            length += 3 if byte > 0xE3 or html[at + 1] != 0x80 else 0
        elif _SPACE < byte < 0x80 or (byte >= 0xC2 and byte != 0xE2):
            length += 1
    return length


@kernel
def tabulate(
    html: np.ndarray,
    count: int,
    host: np.ndarray,
    tags: np.ndarray,
    attributes: np.ndarray,
    words: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """A column per element of a tree that the parser wrote out, in document order. Element 0 is its own parent.

    An element's descendants are those up to its END. Its OWNER is the nearest block or named element, itself included,
    and the three lengths are of the text that it owns.
    """
    table = np.zeros((DEPTH + 1, count), np.int64)
    within = np.zeros(count, np.int64)  # the flags of an element and of those around it
    size, at, current, made = len(html), 0, 0, 0
    while at < size:
        if html[at] != _LT:
            start, at = at, _find(html, at, _LT)
            if not within[current] & (UNSEEN | GUTTER):
                length, owner = _text_length(html, start, at), table[OWNER, current]
                length = length // 3 if within[current] & FORMULA else length  # it is often there three times
                table[TEXT, owner] += length
                if within[current] & (INTERNAL | EXTERNAL | CONTROL) and not (
                    at - start > 4 and _look_up(html, start, start + 4, values) & ANCHOR  # an address in full
                ):
                    table[EXTERNAL_TEXT if within[current] & EXTERNAL else INTERNAL_TEXT, owner] += length
            continue
        if html[at + 1] == _SLASH:
            if not current and at + _BODY_END < size:
                made = 0  # an end tag too many
                break
            table[END, current], current, at = made, table[PARENT, current], _find(html, at, _GT) + 1
            continue
        if not _is_letter(html[at + 1]):
            at = _comment_end(html, at) + 1
            continue
        if made == count:
            break
        start, at = at + 1, _name_end(html, at + 1)
        tag = flags = _look_up(html, start, at, tags)
        kind = _hash(html, start, at)
        while at < size and html[at] != _GT:
            start = at + 1
            name_end, value, value_end, at = _attribute(html, start)
            action = _look_up(html, start, name_end, attributes)
            if action & HREF:
                flags |= _link_flags(html, value, value_end, host, values) if tag & ANCHOR else 0
            elif action:
                found = _value_flags(html, value, value_end, action, words, values)
                if action & ID and (tag & (HEADING | PARAGRAPH | ANCHOR) or within[current] & HEADING):
                    found = 0  # it is made from the text
                flags |= found
                kind += _hash(html, value, value_end) if action & CLASS else 0
        at += 1
        in_code = within[current] & CODE and not tag & (HEADING | PARAGRAPH | ITEM)
        if flags & LARGE:
            flags &= ~ICON
        if tag & ANCHOR and within[current] & HEADING:  # a heading links to itself
            flags &= ~CONTROL
        if (within[current] & FORMULA and not tag & BLOCK) or in_code or not made:
            # A highlighter has "comment" and "meta" too.
            flags &= ~(NAMED & ~HIDDEN | CONTROL | INTERNAL | EXTERNAL) | tag & CONTROL
        if not within[current] & CODE:
            flags &= ~GUTTER
        table[PARENT, made], table[END, made], table[FLAGS, made], table[KIND, made] = current, made + 1, flags, kind
        table[OWNER, made] = made if flags & (BLOCK | NAMED | NOSCRIPT) else table[OWNER, current]
        table[DEPTH, made], within[made] = table[DEPTH, current] + 1, within[current] | flags
        if tag & BLOCK and not flags & FORMULA:  # what it is in only has the name of one
            within[made] &= ~FORMULA
        is_void = tag & VOID and not within[current] & FOREIGN
        if tag & BOUNDARY and not tag & (UNSEEN | NOSCRIPT | CONTROL):  # MathML's tokens hold HTML
            within[made] &= ~FOREIGN
        current, made = current if is_void else made, made + 1
    table[END, 0] = made
    return table


@kernel
def concentrate(parent: np.ndarray, prose: np.ndarray, share: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Each element's own prose, and a `share` of each child's. A wrapper around one child loses none of it."""
    scores, best, passed = prose.copy(), np.zeros(len(prose)), np.zeros(len(prose))
    for element in range(len(prose) - 1, 0, -1):
        above = parent[element]
        passed[element] = max(scores[element], best[element])
        if share[element]:
            scores[above] += share[element] * passed[element]
            best[above] = max(best[above], passed[element] * (1.0 if text[element] == text[above] else 0.8))
    return scores
