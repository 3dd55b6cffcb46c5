"""Finds the folder that a file's images are in, by trying some of them."""

from collections.abc import Sequence

from jori.tasks.images.find import locate_files

_TRIED_IMAGES = 16


def best_root(roots: Sequence[str], references: Sequence[str]) -> str | None:
    """The first that has the most of these images, if any has one."""
    distinct = list(dict.fromkeys(references))
    tried = distinct[:: max(len(distinct) // _TRIED_IMAGES, 1)]
    best, most = None, 0
    for root in dict.fromkeys(roots):
        found = sum(not isinstance(file, str) for file in locate_files(root, tried).values())
        if found > most:
            best, most = root, found
        if found == len(tried):
            break
    return best
