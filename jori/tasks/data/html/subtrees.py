"""Numba passes over a tree whose elements are numbered in document order."""

import numpy as np

from jori.tasks.data.text.compiled import kernel


@kernel
def total(parent: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    """Sums over each element and its descendants, in `sums`, which starts as zeros."""
    for element in range(len(parent) - 1, 0, -1):
        sums[element] += values[element]
        sums[np.uint64(parent[element])] += sums[element]
    sums[0] += values[0]


@kernel
def within(end: np.ndarray, marked: np.ndarray, inside: np.ndarray) -> None:
    """Whether each element is marked, or is in one that is."""
    reach = 0
    for element in range(len(end)):
        reach = max(reach, end[element] * marked[element])
        inside[element] = reach > element
