"""Counts a list's words and phrases in texts. The time does not depend on the length of the list."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jori.tasks.data.text.compiled import helper, kernel
from jori.tasks.data.text.korean import is_tail
from jori.tasks.data.text.tokens import TABLE_SIZE, pack

# A word starts and ends where the class changes. Marks, and scripts that write no spaces, have a boundary anywhere.
_FREE, _HANGUL, _LETTER = range(3)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f]")
_SPACE, _INVISIBLE = ord(" "), 0
_MIX = np.uint64(0x9E3779B97F4A7C15)
_LONGEST_TAIL = 12


class WordList(NamedTuple):
    """An open-addressing table of the hashes of all the entries' beginnings."""

    keys: np.ndarray
    is_entry: np.ndarray


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """For each character, the one that it is compared as, and its class."""
    folded, classes = np.arange(TABLE_SIZE, dtype=np.uint32), np.full(TABLE_SIZE, _FREE, np.uint8)
    for point, character in enumerate(map(chr, range(TABLE_SIZE))):
        plain = chr(point - 0xFEE0) if "！" <= character <= "～" else character
        folded[point] = _SPACE if plain.isspace() else ord(plain.lower()[0])
        if unicodedata.category(plain)[0] in "LNM" and not _UNSPACED.match(plain):
            classes[point] = _LETTER
    classes[0xAC00:0xD7A4], classes[0x3131:0x318F], classes[0xFE0F] = _HANGUL, _FREE, _FREE
    folded[ord("’")] = ord("'")
    folded[[ord(character) for character in "\u200b\u200c\u200d\u2060\ufeff\xad"]] = _INVISIBLE
    return folded, classes


def compile_words(entries: Sequence[str]) -> WordList:
    packed = pack([" ".join(entry.split()) for entry in entries])
    return WordList(*_index(packed.points, packed.offsets, _tables()[0]))


def count_words(written: Sequence[str], words: WordList) -> np.ndarray:
    """Matches do not overlap. Of those that start at one place, the longest counts."""
    texts, counts, reached = pack(written), np.zeros(len(written)), 0
    matches = _matches(texts.points, texts.offsets, *_tables(), *words)
    for text, start, end, word_end in sorted(matches, key=lambda match: (match[1], -match[2])):
        if start >= reached and (end == word_end or is_tail(*_last_and_rest(texts.points[end - 1 : word_end]))):
            counts[text] += 1
            reached = end
    return counts


def _last_and_rest(points: np.ndarray) -> tuple[str, str]:
    written = points.tobytes().decode("utf-32-le")
    return written[0], written[1:]


@helper
def _fold(folded: np.ndarray, point: int) -> int:
    return folded[point] if point < TABLE_SIZE else point


@helper
def _class_of(classes: np.ndarray, point: int) -> int:
    return classes[min(point, TABLE_SIZE - 1)]


@helper
def _extend(key: np.uint64, point: int) -> np.uint64:
    return (key ^ key >> np.uint64(32) ^ np.uint64(point) << np.uint64(1)) * _MIX | np.uint64(1)


@helper
def _slot_of(keys: np.ndarray, key: np.uint64) -> np.int64:
    slot = np.int64(key >> np.uint64(32)) & (len(keys) - 1)
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@kernel
def _index(points: np.ndarray, offsets: np.ndarray, folded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = 1024
    while size < 2 * len(points):
        size *= 2
    keys, is_entry = np.zeros(size, np.uint64), np.zeros(size, np.bool_)
    for entry in range(len(offsets) - 1):
        key = _MIX
        for point in points[offsets[entry] : offsets[entry + 1] - 1]:
            if _fold(folded, point) != _INVISIBLE:
                key = _extend(key, _fold(folded, point))
                keys[_slot_of(keys, key)] = key
        is_entry[_slot_of(keys, key)] = key != _MIX
    return keys, is_entry


@kernel
def _matches(
    points: np.ndarray,
    offsets: np.ndarray,
    folded: np.ndarray,
    classes: np.ndarray,
    keys: np.ndarray,
    is_entry: np.ndarray,
) -> list[tuple[int, int, int, int]]:
    """The text, start and end of each, and the end of the Hangul that follows it without a space."""
    found: list[Any] = [(0, 0, 0, 0) for _ in range(0)]  # empty, with a type that Numba can infer
    for text in range(len(offsets) - 1):
        stop, before = offsets[text + 1] - 1, _FREE
        for start in range(offsets[text], stop):
            first = _fold(folded, points[start])
            if first == _INVISIBLE:
                continue
            inside_word = before != _FREE and before == _class_of(classes, first)
            before = _class_of(classes, first)
            if inside_word:
                continue
            key, last = _MIX, _INVISIBLE
            for at in range(start, stop):
                point = _fold(folded, points[at])
                if point == _INVISIBLE or point == last == _SPACE:
                    continue
                key, last = _extend(key, point), point
                slot = _slot_of(keys, key)
                if keys[slot] == 0:
                    break
                if is_entry[slot]:
                    word_end = _end_of_word(points, folded, classes, at + 1, _class_of(classes, point))
                    if word_end >= 0:
                        found.append((text, np.int64(start), np.int64(at + 1), word_end))
    return found


@helper
def _end_of_word(points: np.ndarray, folded: np.ndarray, classes: np.ndarray, end: int, last_class: int) -> int:
    """-1 if the word goes on in a way that no Korean tail does. A newline follows every text."""
    at = end
    if last_class == _HANGUL:
        while _class_of(classes, points[at]) == _HANGUL and at - end <= _LONGEST_TAIL:
            at += 1
        return at if at - end <= _LONGEST_TAIL else -1
    while _fold(folded, points[at]) == _INVISIBLE:
        at += 1
    return -1 if last_class == _LETTER and _class_of(classes, points[at]) == _LETTER else end
