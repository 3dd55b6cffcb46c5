"""Texts as one array of code points, and the class of each code point."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
