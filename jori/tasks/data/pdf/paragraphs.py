"""From the lines of one column to Markdown: headings, paragraphs and lists."""

import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# Distances are in ems, the size of the font.
_SAME_LINE = 0.55
_WORD_GAP = 0.3
_ASCENT, _DESCENT = 1.0, 0.3


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)


class Style(NamedTuple):
    font: str
    size: float
    plain: bool  # upright and visible


class Glyph(NamedTuple):
    character: str  # U+FFFD if the font does not say
    left: float
    right: float
    baseline: float
    style: Style
    spaced: bool = False  # a space follows it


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


# Word's bullets are private-use characters of the Symbol and Wingdings fonts.
BULLET = re.compile(r"[•·∙▪‣⁃–\uf0b7\uf0a7-] |[•▪]")
_NUMBER = re.compile(r"\d{1,2}[.)] (?!\d{1,2}\.)")
# Marks that Markdown has no list for. They begin a paragraph, and stay in it.
_OTHER_MARK = re.compile(r"[①-⓿❶-➓■-◿❍-❒➢➔☞⇒※]|(ㅇ|<|\*+|[가나다라마바사아자차카타파하a-z][.)]|\(\w{1,2}\)|[Ⅰ-Ⅻ]\.) ")
_HANGUL = re.compile("[가-힣]")
_ONLY_AN_ENDING = re.compile(
    r"([을를은는의에와과가로며고서여할된될]|에[서는게도]|으[로며]|하[는고여며]|[습었였았겠했한]?니?다)[.,]?"
)
_HAS_AN_ENDING = re.compile(r".([을를은는의에와며면]|으로|에서|에게|부터|까지|지만|[하되있][고여어]|[통위대]해)$")
_SENTENCE_END = re.compile(r"[.!?][”’\")]?$")
_HEADING_SIZES = {"#": 1.6, "##": 1.3, "###": 1.12}  # times the body's
_LONGEST_HEADING = 120

_ALWAYS_MARKUP = re.compile(r"[\\|]|<(?=[!-~])|&(?=#?\w+;)|\[(?=.*\][(:])")
_PAIRED_MARKUP = "*_`~$"
_BLOCK_MARKUP = re.compile(r"^(?=[#>]|[*+-]( |$)|-[- ]*$|\[[ xX]\])|^\d{1,9}(?=[.)]( |$))")


class NeedsReader(Exception):
    """Why the page is left to the reader."""


def escaped(text: str) -> str:
    """One line that Markdown shows as it is, with few more backslashes than that takes."""
    text = _ALWAYS_MARKUP.sub(r"\\\g<0>", text)
    for mark in _PAIRED_MARKUP:
        if text.count(mark) > 1:
            text = text.replace(mark, f"\\{mark}")
    return _BLOCK_MARKUP.sub(r"\g<0>\\", text)


def has_mark(text: str) -> bool:
    return any(mark.match(text) for mark in (BULLET, _NUMBER, _OTHER_MARK))


def to_markdown(lines: Sequence[Line], page_width: float) -> str:
    body_size = _body_size(lines)
    blocks = _blocks(lines, page_width)
    splits_words = _splits_words(blocks, lines)
    markdown = ""
    open_items: list[tuple[float, int]] = []  # where each enclosing item stands, and how far its content is indented
    for block in blocks:
        text, first = _joined(block, lines, splits_words), block[0]
        item = BULLET.match(text) or _NUMBER.match(text)
        heading = next((signs for signs, ratio in _HEADING_SIZES.items() if first.size >= ratio * body_size), None)
        if heading and len(text) <= _LONGEST_HEADING and not BULLET.match(text) and not text.endswith("."):
            number = item[0] if item else ""
            title = re.sub(r"(?<= )(?=#+$)", r"\\", escaped(text[len(number) :]))
            markdown += f"\n\n{heading} {number}{title}"
            open_items = []
        elif item:
            mark = item[0] if item.re is _NUMBER else "- "
            # Straight after text, only a list that starts at 1 would be taken for one.
            gap = "\n" if open_items else "\n\n"
            outer = [each for each in open_items if each[0] < first.left - first.size * 0.75]
            if open_items and outer == open_items and mark[:-2] not in ("", "1"):
                gap = "\n\n"
            indent = outer[-1][1] if outer else 0
            markdown += f"{gap}{' ' * indent}{mark}{escaped(text[item.end() :].lstrip())}"
            open_items = [*outer, (first.left, indent + len(mark))]
        else:
            markdown += f"\n\n{escaped(text)}"
            open_items = []
    return unicodedata.normalize("NFC", markdown.strip())


def _body_size(lines: Sequence[Line]) -> float:
    """The largest size that much of the page is in, since notes in small print may outweigh the body."""
    sizes = Counter(line.size for line in lines for _ in line.glyphs)
    return max((size for size, glyphs in sizes.items() if 3 * glyphs > sizes.total()), default=max(sizes))


def _blocks(lines: Sequence[Line], page_width: float) -> list[list[Line]]:
    margin = max(0.75 * page_width, *(line.right for line in lines))
    pairs = list(itertools.pairwise(lines))
    leadings = [_leading(*pair) for pair in pairs if _runs_on(*pair, margin)]
    widest_leading = min(2.6, 1.2 * statistics.median_low(leadings or [0]))
    blocks = [[lines[0]]]
    for above, line in pairs:
        indented = len(blocks[-1]) > 1 and line.left > above.left + line.size * 0.7 and not line.text[0].islower()
        if not _runs_on(above, line, margin) or _leading(above, line) > widest_leading or indented:
            blocks.append([])
        blocks[-1].append(line)
    return blocks


def _leading(above: Line, line: Line) -> float:
    return (line.baseline - above.baseline) / max(line.size, above.size)


def _runs_on(above: Line, line: Line, margin: float) -> bool:
    """Whether `line` begins where it does only because there was no more room above."""
    sizes = (above.size, line.size), (above.glyphs[-1].style.size, line.glyphs[0].style.size)
    if all(abs(upper - lower) > 0.1 * lower for upper, lower in sizes):
        return False
    next_word = line.words[0].box
    full = above.right + line.size + (next_word.right - next_word.left) > margin - line.size
    if has_mark(line.text):
        # The last syllable of a sentence looks like the third of 가. 나. 다.
        return full and line.text.startswith("다.") and not above.glyphs[-1].spaced and above.text[-1].isalpha()
    return full or (line.text[0].islower() and len(above.words) > 3 and not _SENTENCE_END.search(above.text))


def _joined(block: Sequence[Line], page: Sequence[Line], splits_words: bool) -> str:
    text = block[0].text
    for above, line in itertools.pairwise(block):
        if re.search(r"\w-$", text):
            compound = (above.words[-1].text + line.words[0].text).strip(".,;:()").lower()
            in_one_word = re.fullmatch(r"[^\W\d]+-", above.words[-1].text.lstrip("(“")) and line.text[0].islower()
            if in_one_word and not any(compound in other.text.lower() for other in page):
                text = text[:-1]
        elif above.glyphs[-1].spaced or not (splits_words and _HANGUL.match(text[-1]) and line.text[0].isalnum()):
            text += " "
        text += line.text
    return text


def _splits_words(blocks: Sequence[Sequence[Line]], page: Sequence[Line]) -> bool:
    """Korean may be set to break within words, and a file need not keep the space at which a line broke."""
    breaks = [
        (above.words[-1].text, line.words[0].text)
        for block in blocks
        for above, line in itertools.pairwise(block)
        if _HANGUL.match(above.text[-1]) and _HANGUL.match(line.text) and not above.glyphs[-1].spaced
    ]
    text = " " + " ".join(line.text for line in page)
    within = [(end, start) for end, start in breaks if _ONLY_AN_ENDING.fullmatch(start) or f" {end}{start[0]}" in text]
    between = [end for end, start in breaks if (end, start) not in within and _HAS_AN_ENDING.search(end)]
    if not within and 2 * len(between) >= len(breaks):
        return False
    if not between and 3 * len(within) >= len(breaks) and any(line.glyphs[-1].spaced for line in page):
        return True
    raise NeedsReader("it is unclear which lines break within a word")
