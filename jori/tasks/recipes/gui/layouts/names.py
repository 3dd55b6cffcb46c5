"""The dataset that a file belongs to, by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

_ENDINGS = re.compile(r"\.\w+(\.(gz|zst|zstd|bz2|xz))?$", re.IGNORECASE)
_SHARD = re.compile(r"(^|[-_.])((part|shard|chunk)[-_.]?)?\d{1,6}([-_]of[-_]\d+(-[0-9a-f]{6,})?)?$", re.IGNORECASE)


def stem_of(path: str) -> str:
    """Without its shard's number. A file that has no other name takes its folder's."""
    file = PurePosixPath(path)
    return _SHARD.sub("", _ENDINGS.sub("", file.name)) or file.parent.name


def dataset_names(root: str, paths: Sequence[str]) -> dict[str, str]:
    """Files with one stem in several folders are told apart by the folder."""
    folders = defaultdict(set)
    for path in paths:
        folders[stem_of(path)].add(path.rpartition("/")[0])
    names = {}
    for path in paths:
        stem, folder = stem_of(path), path.removeprefix(f"{root}/").rpartition("/")[0]
        names[path] = f"{folder}/{stem}" if folder and len(folders[stem]) > 1 else stem
    return names
