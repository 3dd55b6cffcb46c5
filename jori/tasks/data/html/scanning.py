"""Numba passes over HTML as bytes: one that condenses a page before parsing, and one that lists its elements after it.

A word list is passed as a trie, an array with a row per state. Its first 256 columns give the next state for a byte,
and the last three give the flags of a match that ends there. `tries` are those of `vocabulary.py`.
"""

from itertools import islice

import numpy as np
from numba import njit, types

from jori.tasks.data.text.compiled import helper, kernel

MAX_DEPTH = 2048
MAX_ATTRIBUTES = 1024
MAX_REOPENED = 2_000_000
TOO_DEEP, TOO_MANY_ATTRIBUTES, TOO_MANY_UNCLOSED = 1, 2, 3

PREFIX, WORD, NAME = 256, 257, 258  # where a match has to end: anywhere, with a word, or with the whole name

_BITS = (1 << bit for bit in range(63))
# How the parser treats a tag.
VOID, RAW, FORMATTING, SELF_ENDING, TABLE_PART, SCOPE, BOUNDARY, FOREIGN, MERGED, ONLY_HTML = islice(_BITS, 10)
PASSED, LIST, IN_TABLE, UNREAD, READ_LATER, IDLE = islice(_BITS, 6)
# What a tag is.
BLOCK, HEADING, H1, GROUP, IMAGE, ANCHOR, CONTROL, TABLE, CELL, PARAGRAPH, FORM, ARTICLE = islice(_BITS, 12)
NOSCRIPT, STYLED, LOWERED, QUOTE, ITEM, NOTE = islice(_BITS, 6)
# What a tag, a class, an id or another attribute says about an element.
UNSEEN, HIDDEN, FURNITURE, COMMENTS, DOUBTFUL, BYLINE, SHARE, CREDIT, BODY, MAIN, TITLE, CAPTION = islice(_BITS, 12)
LEAD, CODE, GUTTER, FORMULA, ICON, LARGE, STATE = islice(_BITS, 7)
# Where a link leads. One to a picture or within the page has none of these.
INTERNAL, EXTERNAL, HOME = islice(_BITS, 3)
NAMED = HIDDEN | FURNITURE | COMMENTS | DOUBTFUL | BYLINE | SHARE | CREDIT

# What to do with an attribute's value. Any other attribute's flags go to its element as they are.
CLASS, ID, KEYWORD, STYLE, HREF, SIZE, TYPE = islice(_BITS, 7)

# The rows of the table of elements.
PARENT, END, FLAGS, OWNER, TEXT, INTERNAL_TEXT, EXTERNAL_TEXT, KIND, DEPTH = range(9)
_FLAGS, _CLASSES, _HREF_START, _HREF_END = range(4)  # the fields of a mark
_ICON_PIXELS, _KNOWN_CLASSES, _BODY_END = 50, 512, len("</body>")
_HASH, _DOT, _PERCENT, _COLON, _SEMICOLON, _BRACKET, _AMPERSAND, _ZERO, _NINE, _A, _N, _P, _Z = b"#.%:;[&09anpz"
_LT, _GT, _SLASH, _EQUALS, _QUOTE, _APOSTROPHE, _SPACE, _DASH, _BANG, _QUESTION = b"<>/=\"' -!?"

_memchr = types.ExternalFunction("memchr", types.uintp(types.uintp, types.intc, types.intp))
_memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.intp))
# Unlike a helper it is not inlined, which keeps compiling short.
routine = njit(_nrt=False, error_model="numpy")


@helper
def _is_letter(byte: int) -> bool:
    return _A <= (byte | 32) <= _Z


@helper
def _find(html: np.ndarray, at: int, byte: int) -> int:
    found = _memchr(html.ctypes.data + np.uint64(at), byte, len(html) - at) if at < len(html) else np.uint64(0)
    return np.int64(found - html.ctypes.data) if found else len(html)  # type: ignore[return-value]


@helper
def _copy(html: np.ndarray, start: int, stop: int, out: np.ndarray, length: int) -> int:
    _memcpy(out.ctypes.data + np.uint64(length), html.ctypes.data + np.uint64(start), stop - start)
    return length + stop - start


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
        elif html[end] == _SLASH and slashes < 0 and end < start + 7 and end + 1 < stop and html[end + 1] == _SLASH:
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
def _value_flags(html: np.ndarray, start: int, stop: int, action: int, values: np.ndarray) -> int:
    if action & TYPE:
        return _look_up(html, start, min(start + 5, stop), values) & FORMULA
    if action & KEYWORD:
        return _look_up(html, start, stop, values) & ~(IMAGE | ANCHOR | FORMULA)
    if action & STYLE:
        state, flags = 1, 0
        for at in range(start, stop + 1):
            if at == stop or html[at] == _SEMICOLON or html[at] == _BANG:
                state, flags = 1, flags | values[state, NAME] & (HIDDEN | GUTTER | STYLED | LOWERED)
            elif html[at] > _SPACE:
                state = values[state, html[at]]
        return flags
    if action & HIDDEN and _look_up(html, start, stop, values) & STATE:  # a folded section
        return 0
    if action & SIZE:
        pixels = 0
        while start < stop and _ZERO <= html[start] <= _NINE:
            pixels, start = min(10 * pixels + html[start] - _ZERO, 10**6), start + 1
        return LARGE if pixels > _ICON_PIXELS or html[start] == _PERCENT else ICON if pixels > 2 else 0
    return action


@routine
def _read_attributes(
    html: np.ndarray, at: int, tag: int, mark: np.ndarray, known: np.ndarray, tries: tuple[np.ndarray, ...]
) -> tuple[int, int]:
    """Fills in a tag's `mark`, and gives the tag's end and its number of attributes. `known` caches classes."""
    _, attributes, words, values = tries
    count = 0
    for field in range(len(mark)):
        mark[field] = 0
    while at < len(html) and html[at] != _GT:
        if html[at] <= _SPACE or html[at] == _SLASH:
            at += 1
            continue
        start, count = at, count + 1
        name_end, value, value_end, at = _attribute(html, at)
        action = _look_up(html, start, name_end, attributes)
        if not action or at >= len(html):
            continue
        if action & HREF:
            mark[_HREF_START], mark[_HREF_END] = value, value_end
        elif action & CLASS:
            classes = _hash(html, value, value_end)
            slot = (classes ^ classes >> 20) & _KNOWN_CLASSES - 1
            if known[slot, 0] != classes:
                known[slot, 0], known[slot, 1] = classes, _name_flags(html, value, value_end, words)
            mark[_FLAGS] |= known[slot, 1]
            mark[_CLASSES] += classes
        elif not action & ID:
            mark[_FLAGS] |= _value_flags(html, value, value_end, action, values)
        elif not tag & (HEADING | PARAGRAPH | ANCHOR):  # their ids are made from their text
            mark[_FLAGS] |= _name_flags(html, value, value_end, words)
    return at, count


@routine
def _raw_text_end(html: np.ndarray, at: int, name: int, length: int) -> int:
    """The `<` of the end tag. In a comment within a script, a start tag takes the next end tag for itself."""
    comment_end, nested = 0, False
    while True:
        at = _find(html, at, _LT)
        if at + length + 3 > len(html):
            return len(html)
        closes = html[at + 1] == _SLASH
        start = at + 1 + closes
        if _hash(html, start, start + length) == name and not _is_letter(html[start + length]):
            if closes and not (nested and at < comment_end < len(html)):
                return at
            nested = not closes and at < comment_end
        elif at > comment_end and html[at + 1] == _BANG and html[at + 2] == _DASH and html[at + 3] == _DASH:
            comment_end = _comment_end(html, at)
        at += 1


@helper
def _is_blank(html: np.ndarray, start: int, stop: int) -> bool:
    while start < stop and html[start] <= _SPACE:
        start += 1
    return start == stop


@routine
def _write_number(number: int, out: np.ndarray, length: int) -> int:
    """Writes ` n=NUMBER `, lowest digit first."""
    out[length], out[length + 1], out[length + 2] = _SPACE, _N, _EQUALS
    length += 3
    while number:
        out[length], length, number = _ZERO + number % 10, length + 1, number // 10
    out[length] = _SPACE
    return length + 1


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
def condense(html: np.ndarray, tries: tuple[np.ndarray, ...]) -> tuple[int, np.ndarray, np.ndarray]:
    """The limit that a page breaks, the page without what is never read, and the marks that stand for attributes.

    Scripts, styles, drawings, comments and attributes are most of a page. A tag keeps only `n`, the number of its mark,
    unless its attributes are read later. An IDLE tag goes altogether if its attributes say nothing.

    The limits bound what the standard's tree building is quadratic in. That is followed roughly here, and an element
    stays open in case of doubt.
    """
    size = len(html)
    out, marks = np.empty(4 * size + 32, np.uint8), np.empty((size // 4 + 2, _HREF_END + 1), np.int64)
    known, stack = np.zeros((_KNOWN_CLASSES, 2), np.int64), np.zeros((3, MAX_DEPTH + 1), np.int64)
    names, kinds, unclosed_before = stack[0], stack[1], stack[2]
    fault = at = copied = length = depth = unclosed = reopened = drawing = drawing_start = last_kind = last_end = 0
    marked = 1
    while not fault:
        opening = _find(html, at, _LT)
        if opening + 2 >= size:
            break
        closes = html[opening + 1] == _SLASH
        start = opening + 1 + closes
        if not _is_letter(html[start]):
            at = start
            if closes or html[start] == _BANG or html[start] == _QUESTION:
                at = min(_comment_end(html, opening) + 1, size)
                if html[opening + 2] == _DASH and (not opening or html[opening - 1] != _LT):
                    length, copied = _copy(html, copied, opening, out, length), at
            continue
        name_end = _name_end(html, start)
        name, kind = _hash(html, start, name_end), _look_up(html, start, name_end, tries[0])
        mark = marks[marked]
        at, attributes = _read_attributes(html, name_end, kind | kinds[depth] & HEADING, mark, known, tries)
        if at >= size:
            break
        fault = TOO_MANY_ATTRIBUTES if attributes > MAX_ATTRIBUTES else fault
        if kind & last_kind & BLOCK and not kinds[depth] & CODE and _is_blank(html, last_end, opening):
            length, copied = _copy(html, copied, last_end, out, length), opening
        can_go = opening > 0 and html[opening - 1] != _LT and html[opening - 1] != _AMPERSAND
        self_closing, at = html[at - 1] == _SLASH, at + 1
        last_kind, last_end = kind, at
        if not closes:
            while kind & ONLY_HTML and kinds[depth] & FOREIGN:
                depth, drawing = depth - 1, 0
            kind |= (mark[_FLAGS] | kinds[depth]) & (FORMULA | CODE)
            if kinds[depth] & FOREIGN:  # within SVG and MathML, a tag's name has no effect
                kind = kind & (BOUNDARY | FORMULA) | (0 if kind & BOUNDARY else FOREIGN)
        if kind & RAW and not closes:
            text_end = _raw_text_end(html, at, name, name_end - start)
            at = min(_find(html, text_end, _GT) + 1, size)
            if kind & UNREAD and not kind & FORMULA and can_go:
                length, copied = _copy(html, copied, opening, out, length), at
            continue
        if kind & UNREAD and not kind & FORMULA and not closes and not self_closing:  # a drawing
            length, copied = _copy(html, copied, opening, out, length), opening
            drawing, drawing_start = depth + 1, length
        if mark[_FLAGS] or kind & (FORMULA | CODE) or not can_go or drawing:
            kind &= ~IDLE
        if kind & IDLE and not closes:
            length, copied = _copy(html, copied, opening, out, length), at
        elif attributes and not closes:
            length, copied = _copy(html, copied, name_end, out, length), name_end
            # The parser copies an unclosed formatting tag into each paragraph, but at most three that are equal.
            if kind & (READ_LATER | FORMULA) or mark[_FLAGS] or not kind & (FORMATTING | MERGED) or kind & ANCHOR:
                length, marked = _write_number(marked, out, length), marked + 1
            if not kind & (READ_LATER | FORMULA) or kind & MERGED:
                copied = at - 1 - self_closing
        if kind & (VOID | MERGED) or (kind & (FOREIGN | BOUNDARY) and self_closing):
            continue
        if kind & TABLE_PART and not kind & TABLE and not kinds[depth] & IN_TABLE:
            continue
        if kind & (HEADING | CELL) or (kind & ITEM and not kind & GROUP):  # any of the kind ends any other
            name = -(kind & (HEADING | CELL | ITEM))
        ended = _ended_by(names, kinds, depth, name, kind, closes)
        if 0 < ended <= drawing:
            if ended == drawing and closes and (not drawing_start or out[drawing_start - 1] != _LT):
                length, copied = drawing_start, at
            drawing = 0
        if ended and closes and kind & kinds[ended] & IDLE:
            length, copied = _copy(html, copied, opening, out, length), at
        if ended:
            depth = ended - 1
            unclosed = unclosed_before[ended] if kind & TABLE_PART else unclosed
        is_formatting = kind & (FORMATTING | ANCHOR) == FORMATTING
        if closes:
            unclosed -= unclosed > 0 and is_formatting
        elif depth == MAX_DEPTH:
            fault = TOO_DEEP
        else:
            kind |= IN_TABLE if kind & TABLE else kinds[depth] & IN_TABLE
            depth += 1
            names[depth], kinds[depth], unclosed_before[depth] = name, kind, unclosed
            unclosed += is_formatting
            reopened += unclosed
            fault = TOO_MANY_UNCLOSED if reopened > MAX_REOPENED + size else fault
    return fault, out[: _copy(html, copied, size, out, length)], marks[:marked]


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


@routine
def _read_number(html: np.ndarray, at: int) -> int:
    """What `_write_number` wrote, as the parser writes it out, or 0."""
    number, place = 0, 1
    if html[at] == _SPACE and html[at + 1] == _N and html[at + 2] == _EQUALS:
        at += 4
        while _ZERO <= html[at] <= _NINE:
            number, place, at = number + place * (html[at] - _ZERO), 10 * place, at + 1
    return number


@routine
def _in_context(flags: int, tag: int, around: int) -> int:
    """An element's flags, given those of the elements around it."""
    if flags & LARGE:
        flags &= ~ICON
    if tag & ANCHOR and around & HEADING:  # a heading links to itself
        flags &= ~CONTROL
    if (around & FORMULA and not tag & BLOCK) or (around & CODE and not tag & (HEADING | PARAGRAPH | ITEM)):
        # A highlighter has "comment" and "meta" too.
        flags &= ~(NAMED & ~HIDDEN | CONTROL | INTERNAL | EXTERNAL) | tag & CONTROL
    return flags if around & CODE else flags & ~GUTTER


@kernel
def tabulate(
    html: np.ndarray, count: int, source: np.ndarray, marks: np.ndarray, host: np.ndarray, tries: tuple[np.ndarray, ...]
) -> np.ndarray:
    """A column per element of a tree that the parser wrote out, in document order. Element 0 is its own parent.

    An element's descendants are those up to its END. Its OWNER is the nearest block or named element, itself included,
    and the three lengths are of the text that it owns. `source` and `marks` are what `condense` took and gave.
    """
    tags, values = tries[0], tries[3]
    table = np.zeros((DEPTH + 1, count), np.int64)
    within = np.zeros(count, np.int64)  # the flags of an element and of those around it
    size, at, current, made = len(html), 0, 0, 0
    while at < size:
        around = within[current]
        if html[at] != _LT:
            start, at = at, _find(html, at, _LT)
            if not around & (UNSEEN | GUTTER):
                length, owner = _text_length(html, start, at), table[OWNER, current]
                length = length // 3 if around & FORMULA else length  # it is often there three times
                table[TEXT, owner] += length
                is_address = around & ANCHOR and at - start > 4 and _look_up(html, start, start + 4, values) & ANCHOR
                if around & (INTERNAL | EXTERNAL | CONTROL) and not is_address:
                    table[EXTERNAL_TEXT if around & EXTERNAL else INTERNAL_TEXT, owner] += length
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
        kind, number = _hash(html, start, at), _read_number(html, at)
        if made and 0 < number < len(marks):
            flags, kind = flags | marks[number, _FLAGS], kind + marks[number, _CLASSES]
            if tag & ANCHOR and marks[number, _HREF_END]:
                flags |= _link_flags(source, marks[number, _HREF_START], marks[number, _HREF_END], host, values)
        while at < size and html[at] != _GT:
            at = _attribute(html, at + 1)[3]
        at += 1
        flags = _in_context(flags, tag, around)
        table[PARENT, made], table[END, made], table[FLAGS, made], table[KIND, made] = current, made + 1, flags, kind
        table[OWNER, made] = made if flags & (BLOCK | NAMED | NOSCRIPT) else table[OWNER, current]
        table[DEPTH, made], within[made] = table[DEPTH, current] + 1, around | flags
        if tag & BLOCK and not flags & FORMULA:  # what it is in only has the name of one
            within[made] &= ~FORMULA
        if tag & BOUNDARY and not tag & (UNSEEN | NOSCRIPT | CONTROL):  # MathML's tokens hold HTML
            within[made] &= ~FOREIGN
        current, made = current if tag & VOID and not around & FOREIGN else made, made + 1
    table[END, 0] = made
    return table
