"""The lines and words behind a signal, for `jori view`. They come from the scan that the signal was measured on."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.data.text.tokens import ALPHABETIC, BULLET, ELLIPSIS, STOPPED, pack, scan
from jori.tasks.engine.reread import Span

Piece = tuple[int, str]  # where it starts, and its text

_PATTERNS = {"hash_marks": r"#+", "ellipses": r"\.{3,}|…", "lorem_ipsum": r"(?i)lorem\s+ipsum"}
_GRAMS = re.compile(r"(top|duplicate)_(\d+)grams?")


def find_marks(
    signal: str, text: str, prose: str, settings: InterleavedSettings, count_blocked: Callable[[list[str]], np.ndarray]
) -> list[Span]:
    """`prose` is the part of `text` that the rules judged."""
    lines = _pieces(r"[^\n]+", [(0, text)])
    if signal == "blocked_words":
        lines = _where(lines, count_blocked([line for _, line in lines]))
        words = [_pieces(r"\S+", [line]) for line in lines]
        listed = [_where(some, count_blocked([word for _, word in some])) for some in words]
        return _spans(piece for line, found in zip(lines, listed, strict=True) for piece in found or [line])
    judged = set(prose.split("\n"))
    lines = [(start, line) for start, line in lines if line in judged and not line.isspace()]
    if signal in _PATTERNS:
        return _spans(_pieces(_PATTERNS[signal], lines))
    if signal in ("duplicate_paragraphs", "duplicate_paragraph_chars"):
        paragraphs = [piece for piece in _pieces(r"[^\n]+(?:\n[^\n]+)*", [(0, text)]) if piece[1] in prose]
        return _spans(_where(paragraphs, _repeats(paragraph for _, paragraph in paragraphs)))
    return _spans(_marked_lines(signal, lines, settings) or _marked_words(signal, _pieces(r"\S+", lines), settings))


def _marked_lines(signal: str, lines: list[Piece], settings: InterleavedSettings) -> list[Piece]:
    scanned = scan(pack([line for _, line in lines])).lines
    repeated = _repeats(line for _, line in lines)
    by_signal = {
        "duplicate_lines": repeated,
        "duplicate_line_chars": repeated,
        "repeated_chars": _repeats(scanned["hash"].tolist()),
        "bullet_lines": scanned["flags"] & BULLET,
        "ellipsis_lines": scanned["flags"] & ELLIPSIS,
        "stopped_lines": scanned["flags"] & STOPPED == 0,
        "short_lines": scanned["chars"] <= settings.lines.short_line_chars,
    }
    return _where(lines, by_signal.get(signal, ()))


def _marked_words(signal: str, words: list[Piece], settings: InterleavedSettings) -> list[Piece]:
    """A word is marked whole, though it may be several tokens."""
    scanned = scan(pack([word for _, word in words]))
    word_of = np.repeat(np.arange(len(words)), np.diff(scanned.token_offsets))
    if signal == "alphabetic_share":
        return _where(words, np.bincount(word_of, scanned.flags & ALPHABETIC, len(words)) == 0)
    if signal == "stop_words":
        stop_words = scan(pack(settings.quality.stop_words))
        is_marked = np.isin(scanned.hashes, stop_words.hashes[stop_words.token_offsets[1:] - 1])
    elif grams := _GRAMS.fullmatch(signal):
        is_marked = _in_repeated_grams(scanned.hashes.tolist(), int(grams[2]), only_commonest=grams[1] == "top")
    else:
        return []
    return _where(words, np.bincount(word_of, is_marked, len(words)))


def _in_repeated_grams(tokens: list[int], size: int, only_commonest: bool) -> np.ndarray:
    grams = list(zip(*(tokens[start:] for start in range(size)), strict=False))
    commonest = [gram for gram, _ in Counter(grams).most_common(1)]
    is_marked = np.zeros(len(tokens), bool)
    for start in np.flatnonzero([gram in commonest for gram in grams] if only_commonest else _repeats(grams)):
        is_marked[start : start + size] = True
    return is_marked


def _repeats(keys: Iterable[Hashable]) -> list[bool]:
    """Whether each came before."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, place) != place for place, key in enumerate(keys)]


def _pieces(pattern: str, within: Iterable[Piece]) -> list[Piece]:
    return [(start + found.start(), found[0]) for start, text in within for found in re.finditer(pattern, text)]


def _where(pieces: Sequence[Piece], flags: Iterable[object]) -> list[Piece]:
    return list(itertools.compress(pieces, flags))


def _spans(pieces: Iterable[Piece]) -> list[Span]:
    return [(start, start + len(text)) for start, text in pieces]
