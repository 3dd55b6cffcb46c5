"""fastText's probability of one language, on whole texts.

The model is a mean of rows and a few sigmoids. Compiled here, that gives the library's scores many times faster, which
makes it cheap enough to score every document without sampling.
"""

import functools

import numpy as np

from jori.tasks.data.text.compiled import helper, kernel
from jori.tasks.data.text.fasttext_file import load_model
from jori.tasks.data.text.tokens import Texts, pack

_BUCKETS, _WIDTH = 2_000_000, 16  # of the bundled model; as constants they compile to a multiply and one vector
_BASIS, _PRIME = np.uint32(2166136261), np.uint32(16777619)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_WORD_BITS = 15
_SEPARATORS = sum(1 << ord(separator) for separator in " \n\r\t\v\f\0")
_OPEN, _CLOSE = ord("<"), ord(">")


def score_language(texts: Texts, language: str) -> np.ndarray:
    model = load_model()
    means = _mean_rows(texts.points, texts.offsets, *_word_table(), _kept_buckets(), model.row_of_bucket, model.inputs)
    scores = np.ones(len(means))
    for direction in _path_to(language):
        # No matrix product: its rounding would depend on the other texts in the batch.
        scores *= 0.5 + 0.5 * np.tanh((means * direction).sum(axis=1) / 2)
    return scores


@functools.cache
def _path_to(language: str) -> list[np.ndarray]:
    """The signed decisions that lead to a language in the Huffman tree of fastText's hierarchical softmax."""
    model = load_model()
    leaves = len(model.languages)
    counts = [*model.language_counts, *[10**15] * (leaves - 1)]
    leaf, inner, tracked = leaves - 1, leaves, model.languages.index(language)
    path = []
    for parent in range(leaves, 2 * leaves - 1):
        children = []
        for _ in range(2):
            if leaf >= 0 and counts[leaf] < counts[inner]:
                children.append(leaf)
                leaf -= 1
            else:
                children.append(inner)
                inner += 1
        counts[parent] = sum(counts[child] for child in children)
        if tracked in children:
            path.append(model.outputs[parent - leaves] * (1 if tracked == children[1] else -1))
            tracked = parent
    return path


@functools.cache
def _word_table() -> tuple[np.ndarray, np.ndarray]:
    return _index_words(*pack(load_model().words))


@functools.cache
def _kept_buckets() -> np.ndarray:
    """A bit a bucket. Most were pruned, and this fits the processor's cache where the table of rows does not."""
    return np.packbits(load_model().row_of_bucket > 0, bitorder="little")


@helper
def _extend(key: np.uint64, point: int) -> np.uint64:
    return (key + np.uint64(point)) * _MIX


@helper
def _slot_of(keys: np.ndarray, key: np.uint64) -> np.int64:
    slot = np.int64(key >> np.uint64(64 - _WORD_BITS))
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


@kernel
def _index_words(points: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, rows = np.zeros(1 << _WORD_BITS, np.uint64), np.zeros(1 << _WORD_BITS, np.uint16)
    for row in range(1, len(offsets) - 1):
        key = _MIX
        for point in points[offsets[row] : offsets[row + 1] - 1]:
            key = _extend(key, point)
        slot = _slot_of(keys, key)
        keys[slot], rows[slot] = key, row
    return keys, rows


@helper
def _feed_byte(state: np.uint32, byte: int) -> np.uint32:
    # fastText hashes bytes as signed.
    return np.uint32((state ^ np.uint32(np.int8(byte))) * _PRIME)


@helper
def _feed(state: np.uint32, point: int) -> np.uint32:
    """FNV-1a over the UTF-8 bytes of a code point."""
    if point < 0x80:
        return _feed_byte(state, point)
    if point < 0x800:
        state = _feed_byte(state, 0xC0 | point >> 6)
    else:
        if point < 0x10000:
            state = _feed_byte(state, 0xE0 | point >> 12)
        else:
            state = _feed_byte(_feed_byte(state, 0xF0 | point >> 18), 0x80 | point >> 12 & 0x3F)
        state = _feed_byte(state, 0x80 | point >> 6 & 0x3F)
    return _feed_byte(state, 0x80 | point & 0x3F)


@helper
def _separates(point: int) -> bool:
    return point <= 32 and _SEPARATORS >> point & 1 != 0


@kernel
def _mean_rows(
    points: np.ndarray,
    offsets: np.ndarray,
    word_keys: np.ndarray,
    word_rows: np.ndarray,
    kept_buckets: np.ndarray,
    row_of_bucket: np.ndarray,
    inputs: np.ndarray,
) -> np.ndarray:
    """For each text, the mean row of its known words and of the 2- to 4-character pieces of "<word>"."""
    means = np.zeros((len(offsets) - 1, _WIDTH))
    grams, rows = np.empty(3 * len(points) + 3, np.uint32), np.empty(4 * len(points) + 4, np.uint16)
    found = np.empty_like(grams)
    opened = _feed(_BASIS, _OPEN)
    for text in range(len(means)):
        at, gram_count, row_count = offsets[text], 0, 1
        rows[0] = 0
        while at < offsets[text + 1]:
            # The hashes of the last one, two and three characters.
            one, two, three, length, key = opened, opened, opened, 0, _MIX
            while not _separates(points[at]):
                point = points[at]
                key = _extend(key, point)
                one, two, three, four = _feed(_BASIS, point), _feed(one, point), _feed(two, point), _feed(three, point)
                grams[gram_count], grams[gram_count + 1], grams[gram_count + 2] = two, three, four
                length += 1
                gram_count += min(length, 3)
                at += 1
            at += 1
            if length:
                grams[gram_count], grams[gram_count + 1] = _feed(one, _CLOSE), _feed(two, _CLOSE)
                grams[gram_count + 2] = _feed(three, _CLOSE)
                gram_count += min(length + 1, 3)
                rows[row_count] = word_rows[_slot_of(word_keys, key)]
                row_count += rows[row_count] != 0
        # Separate loops without branches let these scattered reads overlap.
        for index in range(gram_count):
            grams[index] = np.uint32(grams[index] % np.uint32(_BUCKETS))
        hits = np.uint64(0)
        for index in range(gram_count):
            bucket = grams[index]
            found[hits] = bucket
            hits += np.uint64(kept_buckets[bucket >> np.uint32(3)] >> (bucket & np.uint32(7)) & np.uint32(1))
        for index in range(hits):
            rows[row_count + index] = row_of_bucket[found[index]]
        row_count += int(np.int64(hits))
        total = means[text]
        for row in rows[:row_count]:
            for column in range(_WIDTH):
                total[column] += inputs[row, column]
        total /= row_count
    return means
