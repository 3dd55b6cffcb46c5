"""The Gopher, C4 and FineWeb measures of each text, from its tokens and lines."""

import functools

import numpy as np

from jori.tasks.data.text.compiled import helper, kernel
from jori.tasks.data.text.tokens import ALPHABETIC, BULLET, ELLIPSIS, STOPPED, WORD, Scan, pack, scan

WORD_SIGNALS = ("words", "mean_word_length", "alphabetic_share", "stop_words")
LINE_SIGNALS = (
    *("duplicate_paragraphs", "duplicate_paragraph_chars", "duplicate_lines", "duplicate_line_chars"),
    *("hash_marks", "ellipses", "sentences", "bullet_lines", "ellipsis_lines", "stopped_lines", "short_lines"),
    *("repeated_chars", "line_breaks"),
)
GRAM_SIGNALS = (*(f"top_{n}gram" for n in (2, 3, 4)), *(f"duplicate_{n}grams" for n in range(5, 11)))
_MIX = np.uint64(0x9E3779B97F4A7C15)


def measure(
    scanned: Scan, chars: np.ndarray, stop_words: tuple[str, ...], short_line_chars: int
) -> dict[str, np.ndarray]:
    """One array a signal. `chars` is the length of each text."""
    hashes, _, lengths, flags, token_offsets, lines, line_offsets = scanned
    chars = np.maximum(chars, 1)
    words = _word_signals(hashes, lengths, flags, token_offsets, _stop_hashes(stop_words))
    by_line = _line_signals(lines, line_offsets, np.diff(token_offsets), chars, short_line_chars)
    grams = _gram_signals(hashes, lengths, token_offsets, chars)
    names = (*WORD_SIGNALS, *LINE_SIGNALS, *GRAM_SIGNALS, "lorem_ipsum")
    return dict(zip(names, [*words, *by_line, *grams, _lorem_ipsum(scanned)], strict=True))


@functools.cache
def _filler_hashes() -> np.ndarray:
    return scan(pack(["lorem ipsum"])).folded


def _lorem_ipsum(scanned: Scan) -> np.ndarray:
    lorem, ipsum = _filler_hashes()
    places = np.flatnonzero(scanned.folded[1:] == ipsum) + 1
    places = places[(scanned.folded[places - 1] == lorem) & ~np.isin(places, scanned.token_offsets)]
    return np.diff(np.searchsorted(places, scanned.token_offsets)).astype(float)


@functools.cache
def _stop_hashes(stop_words: tuple[str, ...]) -> np.ndarray:
    # A stop word such as 했 may scan as two tokens; the last one spans it.
    scanned = scan(pack(stop_words))
    return np.unique(scanned.hashes[scanned.token_offsets[1:] - 1])


@helper
def _clear(slots: np.ndarray, entries: int) -> int:
    """Empty just enough of a hash table for `entries`, and return the bits of its size."""
    bits = 2
    while 1 << bits < 3 * entries:
        bits += 1
    for slot in range(1 << bits):
        slots[slot] = -1
    return bits


@helper
def _first_with_key(slots: np.ndarray, bits: int, keys: np.ndarray, index: int) -> int:
    """Enter `index` in the table, and return the first index entered with the same key."""
    key = keys[index]
    slot = np.int64(key * _MIX >> np.uint64(64 - bits))
    while slots[slot] >= 0:
        if keys[slots[slot]] == key:
            return slots[slot]
        slot = (slot + 1) & ((1 << bits) - 1)
    slots[slot] = index
    return index


@kernel
def _duplicates(slots: np.ndarray, keys: np.ndarray, sizes: np.ndarray, count: int) -> tuple[int, int]:
    bits = _clear(slots, count)
    repeats = chars = 0
    for index in range(count):
        if _first_with_key(slots, bits, keys, index) != index:
            repeats += 1
            chars += sizes[index]
    return repeats, chars


@kernel
def _word_signals(
    hashes: np.ndarray, lengths: np.ndarray, flags: np.ndarray, offsets: np.ndarray, stop_hashes: np.ndarray
) -> np.ndarray:
    out = np.zeros((len(WORD_SIGNALS), len(offsets) - 1))
    for text in range(len(offsets) - 1):
        start, end = offsets[text], offsets[text + 1]
        text_hashes, text_lengths, text_flags = hashes[start:end], lengths[start:end], flags[start:end]
        words = letters = alphabetic = stop_words = 0
        for token in range(len(text_flags)):
            words += text_flags[token] & WORD
            letters += text_lengths[token] * (text_flags[token] & WORD)
            alphabetic += text_flags[token] & ALPHABETIC != 0
        for stop_hash in stop_hashes:
            matches = 0
            for token in range(len(text_hashes)):  # without an early exit, this loop vectorises
                matches += text_hashes[token] == stop_hash
            stop_words += matches > 0
        out[0, text], out[1, text] = words, letters / max(words, 1)
        out[2, text], out[3, text] = alphabetic / max(end - start, 1), stop_words
    return out


@kernel
def _line_signals(
    all_lines: np.ndarray, offsets: np.ndarray, tokens: np.ndarray, chars: np.ndarray, short_line_chars: int
) -> np.ndarray:
    out = np.zeros((len(LINE_SIGNALS), len(chars)))
    room = len(all_lines) + 1
    slots = np.empty(6 * room, np.int32)
    # Gopher compares paragraphs, and lines as they stand; FineWeb compares lines without their outer spaces.
    keys, sizes = np.empty((3, room), np.uint64), np.empty((3, room), np.int64)
    for text in range(len(chars)):
        lines = all_lines[offsets[text] : offsets[text + 1]]
        paragraphs = whole = filled = filled_chars = 0
        hash_marks = ellipses = sentences = bullets = trailing_off = stopped = short = 0
        in_paragraph = False
        for line in lines:
            size = line.indent + line.chars + line.trailing
            if size:
                key = line.hash + (np.uint64(line.indent) << np.uint64(32) | np.uint64(line.trailing)) * _MIX
                keys[1, whole], sizes[1, whole] = key, size
                whole += 1
                if not in_paragraph:
                    keys[0, paragraphs], sizes[0, paragraphs] = 0, -1
                    paragraphs += 1
                keys[0, paragraphs - 1] = keys[0, paragraphs - 1] * _MIX + key
                sizes[0, paragraphs - 1] += size + 1
            in_paragraph = size > 0
            if line.chars:
                keys[2, filled], sizes[2, filled] = line.hash, line.chars
                filled += 1
                filled_chars += line.chars
                short += line.chars <= short_line_chars
            hash_marks += line.hash_marks
            ellipses += line.ellipses
            sentences += line.sentences
            bullets += line.flags & BULLET != 0
            trailing_off += line.flags & ELLIPSIS != 0
            stopped += line.flags & STOPPED != 0

        row, per_token = out[:, text], max(tokens[text], 1)
        repeats, repeated = _duplicates(slots, keys[0], sizes[0], paragraphs)
        row[0], row[1] = repeats / max(paragraphs, 1), repeated / chars[text]
        repeats, repeated = _duplicates(slots, keys[1], sizes[1], whole)
        row[2], row[3] = repeats / max(whole, 1), repeated / chars[text]
        row[4], row[5], row[6] = hash_marks / per_token, ellipses / per_token, sentences
        row[7], row[8] = bullets / len(lines), trailing_off / len(lines)
        row[9], row[10] = stopped / max(filled, 1), short / max(filled, 1)
        row[11] = _duplicates(slots, keys[2], sizes[2], filled)[1] / max(filled_chars, 1)
        row[12] = (len(lines) - 1) / per_token
    return out


@kernel
def _gram_signals(
    all_hashes: np.ndarray, all_lengths: np.ndarray, offsets: np.ndarray, chars: np.ndarray
) -> np.ndarray:
    """An n-gram can repeat only where its first n - 1 tokens do, so each size looks at fewer places than the last."""
    out = np.zeros((len(GRAM_SIGNALS), len(chars)))
    room = len(all_hashes) + 1
    slots, keys, before = np.empty(6 * room, np.int32), np.empty(room, np.uint64), np.zeros(room, np.int32)
    places, firsts, counts = np.empty(room, np.int32), np.empty(room, np.int32), np.empty(room, np.int32)
    for text in range(len(chars)):
        hashes = all_hashes[offsets[text] : offsets[text + 1]]
        alive = len(hashes)
        for token in range(alive):
            places[token], keys[token] = token, hashes[token]
            before[token + 1] = before[token] + all_lengths[offsets[text] + token]

        for n in range(2, min(10, len(hashes)) + 1):
            while alive and places[alive - 1] + n > len(hashes):
                alive -= 1
            bits = _clear(slots, alive)
            for index in range(alive):
                keys[index] = (keys[index] ^ keys[index] >> np.uint64(31)) * _MIX + hashes[places[index] + n - 1]
                counts[index] = 0
                firsts[index] = _first_with_key(slots, bits, keys, index)
                counts[firsts[index]] += 1

            survivors, top, top_place = 0, 1, 0
            for index in range(alive):
                if counts[index] > top:
                    top, top_place = counts[index], places[index]
                places[survivors], keys[survivors], firsts[survivors] = places[index], keys[index], firsts[index]
                survivors += counts[firsts[index]] > 1
            alive = survivors

            if n <= 4:
                out[n - 2, text] = top * (before[top_place + n] - before[top_place] + n - 1) / chars[text]
                continue
            repeated = resume = 0
            for index in range(alive):
                place = places[index]
                if place < resume:
                    continue
                if counts[firsts[index]] == 0:
                    repeated += before[place + n] - before[place]
                    resume = place + n
                counts[firsts[index]] = 0  # marks the n-gram as seen
            out[n - 2, text] = repeated / chars[text]
    return out
