"""MinHash signatures of 5-token shingles, bit for bit those of datasketch's default scheme."""

import numpy as np

from jori.schemas.tables import PERMUTATIONS
from jori.tasks.data.text.compiled import kernel
from jori.tasks.data.text.tokens import WORD, Scan

SHINGLE_TOKENS = 5
_MIX = np.uint64(0x9E3779B97F4A7C15)

_random = np.random.RandomState(1)
_SLOPES = _random.randint(0, 1 << 31, PERMUTATIONS, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
_SHIFTS = _random.randint(0, 1 << 32, PERMUTATIONS, dtype=np.uint32)


def sign(scanned: Scan) -> np.ndarray:
    """One row of PERMUTATIONS minima a text. Case, spacing and punctuation do not count."""
    return _minima(*shingles(scanned.folded, scanned.flags, scanned.token_offsets), _SLOPES, _SHIFTS)


@kernel
def shingles(hashes: np.ndarray, flags: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = np.empty(len(hashes) + SHINGLE_TOKENS, np.uint64)
    out, out_offsets = np.empty(len(hashes) + len(offsets), np.uint32), np.zeros(len(offsets), np.int64)
    for text in range(len(offsets) - 1):
        count = 0
        for token in range(offsets[text], offsets[text + 1]):
            words[count] = hashes[token]
            count += flags[token] & WORD
        # A text shorter than a shingle is one shingle.
        words[count : count + SHINGLE_TOKENS] = 0
        text_keys = out[out_offsets[text] : out_offsets[text] + max(count - SHINGLE_TOKENS + 1, 1)]
        for start in range(len(text_keys)):
            key = np.uint64(0)
            for step in range(SHINGLE_TOKENS):
                key = (key ^ key >> np.uint64(32) ^ words[start + step]) * _MIX
            text_keys[start] = key >> np.uint64(32)
        out_offsets[text + 1] = out_offsets[text] + len(text_keys)
    return out[: out_offsets[-1]], out_offsets


@kernel
def _minima(values: np.ndarray, offsets: np.ndarray, slopes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    out = np.empty((len(offsets) - 1, len(slopes)), np.uint32)
    for text in range(len(out)):
        text_keys = values[offsets[text] : offsets[text + 1]].copy()
        for index in range(len(text_keys)):  # MurmurHash3's finaliser
            value = np.uint32((text_keys[index] ^ text_keys[index] >> np.uint32(16)) * np.uint32(0x85EBCA6B))
            value = np.uint32((value ^ value >> np.uint32(13)) * np.uint32(0xC2B2AE35))
            text_keys[index] = value ^ value >> np.uint32(16)
        for permutation in range(len(slopes)):
            slope, shift, least = slopes[permutation], shifts[permutation], np.uint32(0xFFFFFFFF)
            for index in range(len(text_keys)):
                least = min(least, np.uint32(text_keys[index] * slope + shift))
            out[text, permutation] = least
    return out
