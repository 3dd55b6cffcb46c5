"""The few best of many, in an order that is the same however the shards were shared out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Candidate(NamedTuple):
    rank: tuple[float, ...]  # lowest first; it ends with the place in the table, so there are no ties
    identity: str
    item: Any


def lowest(scores: np.ndarray, among: np.ndarray, size: int) -> list[int]:
    """The indices of the lowest scores where `among` is true. Of equal ones, the earliest."""
    indices = np.flatnonzero(among)
    if len(indices) > size:
        own = scores[indices]
        indices = indices[own <= np.partition(own, size - 1)[size - 1]]
    return indices[np.argsort(scores[indices], kind="stable")[:size]].tolist()


def lowest_in_turns(
    scores: np.ndarray, among: np.ndarray, size: int, groups: np.ndarray, luck: np.ndarray
) -> list[tuple[int, tuple[float, ...]]]:
    """Indices with their ranks. Of equal scores, every group has its luckiest before any has a second."""
    indices = np.flatnonzero(among)
    indices = indices[np.lexsort((luck[indices], scores[indices], groups[indices]))]
    turns = np.arange(len(indices)) - np.searchsorted(groups[indices], groups[indices])
    ranks = scores[indices], turns, luck[indices]
    return [(int(indices[at]), tuple(float(part[at]) for part in ranks)) for at in np.lexsort(ranks[::-1])[:size]]


def shuffled(places: np.ndarray) -> np.ndarray:
    """Scores that look random, yet depend on nothing but the place."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed >> np.uint64(12)  # what a float holds exactly


def best(candidates: Iterable[Candidate], size: int) -> list[Candidate]:
    different: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
        different.setdefault(candidate.identity, candidate)
    return list(different.values())[:size]
