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


def best(candidates: Iterable[Candidate], size: int) -> list[Candidate]:
    different: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
        different.setdefault(candidate.identity, candidate)
    return list(different.values())[:size]
