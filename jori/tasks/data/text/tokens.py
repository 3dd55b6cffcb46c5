"""The one compiled pass over text. Every filter and the MinHash work from the tokens and lines that it yields."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jori.tasks.data.text import korean
from jori.tasks.data.text.compiled import helper, kernel

# Neighbours of one class form one token, except for SINGLE.
SPACE, NEWLINE, HANGUL, LATIN, LETTER, DIGIT, STOP, PAUSE, DASH, SYMBOL, SINGLE = range(11)
KIND = 0x0F
PUNCTUATION = 0x10  # tokens made only of these are not words
TABLE_SIZE = 0x10000  # what lies beyond is nearly always emoji, and shares the last entry


class Texts(NamedTuple):
    points: np.ndarray  # uint32; each text is followed by a newline, so looking one ahead is always safe
    offsets: np.ndarray


def pack(texts: Sequence[str]) -> Texts:
    points = np.frombuffer("\n".join([*texts, ""]).encode("utf-32-le"), np.uint32)
    return Texts(points, np.cumsum([0, *(len(text) + 1 for text in texts)]))


@functools.cache
def classes() -> np.ndarray:
    characters = np.arange(TABLE_SIZE, dtype=np.uint32).view("U1")
    table = np.full(TABLE_SIZE, SYMBOL, np.uint8)
    table[np.strings.isalpha(characters)] = LETTER
    table[:0x250][table[:0x250] == LETTER] = LATIN
    table[0xAC00:0xD7A4] = HANGUL
    table[np.strings.isdecimal(characters)] = DIGIT
    table[np.strings.isspace(characters)] = SPACE
    table[0x2500:0x27C0] = table[-1] = SINGLE
    marks = {
        SPACE: "\0\u200b\ufeff\ufe0f",
        NEWLINE: "\n",
        STOP | PUNCTUATION: ".?!。？！．…",
        PAUSE | PUNCTUATION: ",:;/·、，：；",
        DASH | PUNCTUATION: "-~～",
        SYMBOL | PUNCTUATION: "#$%&*+=@\\^_`|—–━►％",
        SINGLE | PUNCTUATION: "()[]{}<>\"'‘’“”„«»《》〈〉「」『』【】〔〕（）",
    }
    for kind, members in marks.items():
        table[[ord(member) for member in members]] = kind
    return table


WORD, ALPHABETIC = 1, 2  # token flags
BULLET, ELLIPSIS, STOPPED = 1, 2, 4  # line flags

LINE = np.dtype(
    [
        ("hash", np.uint64),  # of the line without its outer spaces
        ("chars", np.int32),
        ("indent", np.int32),
        ("trailing", np.int32),
        ("sentences", np.int32),
        ("hash_marks", np.int32),
        ("ellipses", np.int32),
        ("flags", np.int32),
    ],
    align=True,
)

_PRIME = np.uint64(0x100000001B3)
_SEED = np.uint64(0xCBF29CE484222325)
_DOT, _HASH, _AT, _COLON, _SLASH, _COMMA, _HYPHEN, _BULLET, _DOTS, _DA = map(ord, ".#@:/,-•…다")
_QUOTE, _APOSTROPHE, _LESS, _GREATER, _OPEN, _CLOSE = map(ord, "\"'<>()")
_CURLY_APOSTROPHE = ord("’")
_MOST_PIECES = 10  # a stem, and a tail of each role


class Scan(NamedTuple):
    hashes: np.ndarray
    folded: np.ndarray  # hashes that ignore the case of Latin letters
    lengths: np.ndarray
    flags: np.ndarray
    token_offsets: np.ndarray
    lines: np.ndarray
    line_offsets: np.ndarray


def scan(texts: Texts) -> Scan:
    return Scan(*_scan(texts.points, texts.offsets, classes(), *korean.tails()))


@helper
def _class_of(table: np.ndarray, point: int) -> int:
    return table[min(point, TABLE_SIZE - 1)]


@helper
def _end_of_run(points: np.ndarray, table: np.ndarray, at: int, kind: int) -> int:
    while _class_of(table, points[at]) & KIND == kind:
        at += 1
    return at


@helper
def _end_of_address(points: np.ndarray, at: int) -> int:
    while 32 < points[at] < 127:
        point = points[at]
        if point in (_QUOTE, _APOSTROPHE, _LESS, _GREATER):
            break
        at += 1
    return at


@helper
def _end_of_latin(points: np.ndarray, table: np.ndarray, at: int) -> int:
    """URLs, e-mail addresses, dotted names and contractions stay whole."""
    while True:
        at = _end_of_run(points, table, at, LATIN)
        point = points[at]
        if point == _COLON and points[at + 1] == _SLASH and points[at + 2] == _SLASH:
            return _end_of_address(points, at)
        if point not in (_DOT, _AT, _APOSTROPHE, _CURLY_APOSTROPHE) or _class_of(table, points[at + 1]) != LATIN:
            return at
        at += 1


@helper
def _end_of_number(points: np.ndarray, table: np.ndarray, at: int) -> int:
    """Decimals, versions, dates and times stay whole."""
    while True:
        at = _end_of_run(points, table, at, DIGIT)
        point = points[at]
        joins = point in (_DOT, _COMMA, _HYPHEN, _COLON, _SLASH)
        if not joins or _class_of(table, points[at + 1]) != DIGIT:
            return at
        at += 1


@helper
def _end_of_label(points: np.ndarray, table: np.ndarray, at: int) -> int:
    """The labels (1) and (가) stay whole; any other opening bracket stands alone."""
    end = at + 1
    if points[at] == _OPEN:
        end = end + 1 if _class_of(table, points[end]) == HANGUL else _end_of_run(points, table, end, DIGIT)
        if at + 1 < end <= at + 3 and points[end] == _CLOSE:
            return end + 1
    return at + 1


@helper
def _peel(
    points: np.ndarray,
    start: int,
    end: int,
    attached: bool,
    keys: np.ndarray,
    traits: np.ndarray,
    longest: np.ndarray,
    may_precede: np.ndarray,
    pieces: np.ndarray,
) -> tuple[int, bool]:
    """Split a run of Hangul into `pieces`, last one first. Returns their number, and whether it ends a sentence.

    A run `attached` to a foreign word or a number (React를) may be all tails.
    """
    count, allowed, final = 0, korean.LAST_IN_WORD, False
    word_end = end
    while allowed and end > start:
        size, trait, key = 0, 0, np.uint64(0)
        for length in range(1, min(longest[points[end - 1] - korean.FIRST_SYLLABLE], end - start) + 1):
            syllable = np.uint64(points[end - length] - korean.FIRST_SYLLABLE + 1)
            key = key << np.uint64(korean.SYLLABLE_BITS) | syllable
            slot = np.int64(key * korean.MULTIPLIER >> np.uint64(64 - korean.SLOT_BITS))
            while keys[slot] != 0 and keys[slot] != key:
                slot = (slot + 1) & (len(keys) - 1)
            found, stem = traits[slot], end - start - length
            if found & korean.WHOLE and stem == 0 and not attached:
                size = 0
                break
            roles = found & allowed
            shortest_stem = 0 if found & korean.FUSED else 1
            if roles & -roles >= korean.VERB or found & (korean.LONG_STEM | korean.FUSED) == korean.LONG_STEM:
                shortest_stem = 2 if found & korean.LONG_STEM else 1
            if roles and (stem >= shortest_stem or attached):
                size, trait = length, found
        if size == 0:
            break
        pieces[count, 0], pieces[count, 1] = end - size, end
        roles = trait & allowed
        fused = trait & korean.FUSED != 0 and roles & -roles not in (korean.VERB, korean.AUXILIARY)
        final = final or (count == 0 and trait & korean.ENDS_SENTENCE != 0)
        count += 1
        allowed = may_precede[roles]
        end -= size - fused
    if end > start:
        pieces[count, 0], pieces[count, 1] = start, end
        count += 1
    # A plain 다 closes a sentence after another tail or a final consonant: 중요하다 and 있다, not 바다 or 날마다.
    plain_ending = count > 1 and pieces[0, 0] == word_end - 1 and points[word_end - 1] == _DA
    plain_ending = plain_ending and (count > 2 or (points[word_end - 2] - korean.FIRST_SYLLABLE) % 28 != 0)
    return count, final or plain_ending


@kernel
def _scan(
    points: np.ndarray,
    offsets: np.ndarray,
    table: np.ndarray,
    keys: np.ndarray,
    traits: np.ndarray,
    longest: np.ndarray,
    may_precede: np.ndarray,
) -> tuple:
    room = 3 * len(points)  # a fused syllable is up to three tokens; untouched pages cost no memory
    hashes, folded = np.empty(room, np.uint64), np.empty(room, np.uint64)
    lengths, flags = np.empty(room, np.int32), np.empty(room, np.uint8)
    lines = np.empty(len(points), LINE)
    token_offsets, line_offsets = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    pieces = np.empty((_MOST_PIECES, 2), np.int64)
    tokens = line_count = 0

    for text in range(len(offsets) - 1):
        at = offsets[text]
        while at < offsets[text + 1]:
            line_start = at
            first = last = at = _end_of_run(points, table, at, SPACE)
            line_hash, sentences, hash_marks, ellipses = _SEED, 0, 0, 0
            kind, in_sentence, closing = SPACE, False, False

            while points[at] != 10:
                point = points[at]
                traits_here = _class_of(table, point)
                kind, count, final = traits_here & KIND, 1, False
                flag = 0 if traits_here & PUNCTUATION else WORD
                if kind == HANGUL:
                    end = _end_of_run(points, table, at, HANGUL)
                    attached = at == last and at > first
                    count, final = _peel(points, at, end, attached, keys, traits, longest, may_precede, pieces)
                    flag = WORD | ALPHABETIC
                else:
                    tagged = point in (_HASH, _AT) and _class_of(table, points[at + 1]) == LATIN
                    if kind == LATIN or tagged:
                        end = _end_of_latin(points, table, at + 1)
                        hash_marks += point == _HASH
                        flag = WORD | ALPHABETIC
                    elif kind == DIGIT or (point == _HASH and _class_of(table, points[at + 1]) == DIGIT):
                        end = _end_of_number(points, table, at + 1)
                        hash_marks += point == _HASH
                        end += at == first and points[end] in (_DOT, _CLOSE)  # an item's number
                    elif kind == SINGLE:
                        end = _end_of_label(points, table, at)
                    elif kind == LETTER:
                        end = _end_of_run(points, table, at, LETTER)
                        flag = WORD | ALPHABETIC
                    else:
                        end = _end_of_run(points, table, at, kind)
                        dots = 0
                        for inner in range(at, end):
                            hash_marks += points[inner] == _HASH
                            dots = dots + 1 if points[inner] == _DOT else 0
                            ellipses += points[inner] == _DOTS or (dots > 0 and dots % 3 == 0)
                        final = kind == STOP
                    pieces[0, 0], pieces[0, 1] = at, end

                for piece in range(count - 1, -1, -1):
                    exact = caseless = _SEED
                    for inner in range(pieces[piece, 0], pieces[piece, 1]):
                        code = np.uint64(points[inner])
                        exact = (exact ^ code) * _PRIME
                        upper = code - np.uint64(65) < np.uint64(26)
                        caseless = (caseless ^ (code | np.uint64(upper) << np.uint64(5))) * _PRIME
                    hashes[tokens], folded[tokens] = exact, caseless
                    lengths[tokens], flags[tokens] = pieces[piece, 1] - pieces[piece, 0], flag
                    tokens += 1
                    line_hash = (line_hash ^ exact ^ (line_hash >> np.uint64(29))) * _PRIME + np.uint64(at - last)

                if flag & ALPHABETIC and not in_sentence:
                    sentences += 1
                    in_sentence = True
                closing = final or (closing and kind == SINGLE)  # a closing quote belongs to its sentence
                last = end
                at = _end_of_run(points, table, end, SPACE)
                if closing and at > end:
                    in_sentence = False

            line = lines[line_count]
            line.hash, line.chars, line.indent, line.trailing = line_hash, last - first, first - line_start, at - last
            line.sentences, line.hash_marks, line.ellipses, line.flags = sentences, hash_marks, ellipses, 0
            if last > first:
                dotted = last - first >= 3 and points[last - 1] == points[last - 2] == points[last - 3] == _DOT
                line.flags |= BULLET * (points[first] == _HYPHEN or points[first] == _BULLET)
                line.flags |= ELLIPSIS * (dotted or points[last - 1] == _DOTS)
                line.flags |= STOPPED * (kind == STOP)
            line_count += 1
            at += 1
        token_offsets[text + 1], line_offsets[text + 1] = tokens, line_count

    used = slice(0, tokens)
    return hashes[used], folded[used], lengths[used], flags[used], token_offsets, lines[:line_count], line_offsets
