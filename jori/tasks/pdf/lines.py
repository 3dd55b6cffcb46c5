"""From glyphs to words and lines, by where they stand and not by their order in the file."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jori.tasks.pdf.layout import Box, Glyph

# Distances are in ems, the size of the font.
_SAME_LINE = 0.55
_WORD_GAP = 0.3
_ASCENT, _DESCENT = 1.0, 0.3


class Word(NamedTuple):
    text: str
    box: Box


class Line(NamedTuple):
    glyphs: list[Glyph]
    words: list[Word]
    text: str
    left: float
    right: float
    baseline: float
    size: float


def lines_of(glyphs: Sequence[Glyph]) -> list[Line]:
    """From the top down. Columns that stand side by side come out as one line with a gap."""
    rows: list[list[int]] = []
    for index in sorted(range(len(glyphs)), key=lambda index: glyphs[index].baseline):
        glyph, first = glyphs[index], glyphs[rows[-1][0] if rows else index]
        if not rows or glyph.baseline - first.baseline > _SAME_LINE * max(glyph.style.size, first.style.size):
            rows.append([])
        rows[-1].append(index)
    return [line_of(sorted((glyphs[index] for index in sorted(row)), key=lambda glyph: glyph.left)) for row in rows]


def line_of(glyphs: list[Glyph]) -> Line:
    """The glyphs go from left to right."""
    groups = [[glyphs[0]]]
    for before, glyph in itertools.pairwise(glyphs):
        if before.spaced or glyph.left - before.right > _WORD_GAP * before.style.size:
            groups.append([])
        groups[-1].append(glyph)
    words = [_word(group) for group in groups]
    return Line(
        glyphs,
        words,
        " ".join(word.text for word in words),
        words[0].box.left,
        words[-1].box.right,
        statistics.median_high(glyph.baseline for glyph in glyphs),
        statistics.median_high(glyph.style.size for glyph in glyphs),
    )


def _word(glyphs: list[Glyph]) -> Word:
    top = min(glyph.baseline - _ASCENT * glyph.style.size for glyph in glyphs)
    bottom = max(glyph.baseline + _DESCENT * glyph.style.size for glyph in glyphs)
    return Word("".join(glyph.character for glyph in glyphs), Box(glyphs[0].left, top, glyphs[-1].right, bottom))
