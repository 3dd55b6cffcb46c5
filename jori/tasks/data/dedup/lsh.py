"""The arithmetic of near-duplicate search, on arrays. A row's rank is its place in the order of precedence."""

import numpy as np

from jori.schemas.tables import PERMUTATIONS

# Each row is compared with this many of the first rows in each of its buckets, which keeps a crowded bucket linear.
BUCKET_NEIGHBOURS = 8
_RECALL = 0.98
_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAIRS_AT_ONCE = 2048
HALF = np.uint64(32)


def band_width(threshold: float) -> int:
    """The widest bands that still find 98% of pairs at the threshold. False candidates only cost a comparison."""
    widths = range(1, PERMUTATIONS + 1)
    return max(width for width in widths if 1 - (1 - threshold**width) ** (PERMUTATIONS // width) >= _RECALL)


def band_keys(signatures: np.ndarray, width: int) -> np.ndarray:
    """One row of bucket keys a signature."""
    bands = PERMUTATIONS // width
    keys = np.tile(np.arange(1, bands + 1, dtype=np.uint64) * _MIX, (len(signatures), 1))
    for step in range(width):
        keys ^= signatures[:, step : bands * width : width]
        keys *= _MIX
        keys ^= keys >> HALF
    return keys


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """True where a value differs from the one before it."""
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def distinct(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)  # many times faster than np.unique
    return ordered[run_starts(ordered)]


def candidate_pairs(keys: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Pairs that share a bucket, each as later << 32 | earlier, sorted."""
    order = np.argsort(keys)
    starts = run_starts(keys[order])
    shared = ~(starts & np.append(starts[1:], True)[: len(starts)])
    members = np.sort(np.cumsum(starts[shared], dtype=np.uint64) << HALF | ranks[order[shared]])
    ranks = members & np.uint64(0xFFFFFFFF)
    later = np.arange(len(members))
    earlier = np.maximum.accumulate(np.where(run_starts(members >> HALF), later, 0))
    pairs = [np.empty(0, np.uint64)]
    for _ in range(BUCKET_NEIGHBOURS):
        later, earlier = later[earlier < later], earlier[earlier < later]
        pairs.append(distinct(ranks[later] << HALF | ranks[earlier]))
        earlier += 1
    return distinct(np.concatenate(pairs))


def split_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (pairs >> HALF).astype(np.int64), (pairs & np.uint64(0xFFFFFFFF)).astype(np.int64)


def owners(ranks: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The partition of each rank, given the first rank of each."""
    return np.searchsorted(bounds, ranks, side="right") - 1


def similarities(left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    """The estimated Jaccard similarity of each pair of signatures."""
    agreeing = np.empty(len(left_rows), np.uint8)
    for start in range(0, len(agreeing), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        agreeing[some] = (left[left_rows[some]] == right[right_rows[some]]).sum(axis=1, dtype=np.uint8)
    return agreeing / PERMUTATIONS


def choose_edges(edges: np.ndarray, gone: bytearray) -> list[int]:
    """Remove each row that has an earlier neighbour that stays, and return the index of the edge to the first such.

    Edges must come in rising order, also from call to call, so that every earlier row is already settled.
    """
    chosen = []
    for start in range(0, len(edges), _PAIRS_AT_ONCE):
        later, earlier = split_pairs(edges[start : start + _PAIRS_AT_ONCE])
        for index, (row, neighbour) in enumerate(zip(later.tolist(), earlier.tolist(), strict=True), start):
            if not gone[row] and not gone[neighbour]:
                gone[row] = True
                chosen.append(index)
    return chosen
