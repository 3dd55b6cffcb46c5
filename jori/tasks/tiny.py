"""Tiny source files, which cost more to handle one by one than to read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import xxhash

from jori.infra import storage
from jori.infra.runner import batches
from jori.schemas.lineage import Shard
from jori.tasks.lanes import FILE_BYTES, text_bytes
from jori.tasks.readers.records import Part

MOST_ROWS = 1000
MOST_BUNDLE_BYTES = 16 << 20
_MOST_BYTES = 1 << 20
_MEAN_BUNDLE_BYTES = 4 << 20
_FEW_FILES = 100


def tiny_parts(parts: Mapping[str, Part]) -> set[str]:
    """Their keys. A few cost little, and are better left apart: a change to one then rewrites no other."""
    tiny = {key for key, part in parts.items() if len(part.files) == 1 and text_bytes(part) <= _MOST_BYTES}
    return tiny if len(tiny) > _FEW_FILES else set()


def weight(part: Part) -> int:
    return text_bytes(part) + FILE_BYTES


def preloaded(parts: Sequence[Part]) -> list[Part]:
    """Fetches them side by side, since on a distant store the wait is most of what they cost."""
    files = storage.overlapped(parts[0].files[0].path, storage.preloaded, [part.files[0] for part in parts])
    return [part._replace(files=(file,)) for part, file in zip(parts, files, strict=True)]


def joining_next(parts: Mapping[str, Part], bundled: set[str]) -> set[str]:
    """Those of the `bundled` parts that do not end a bundle.

    The hash of its name says whether a file ends one, so a new file leaves the other bundles as they were.
    """
    stretches: list[list[str]] = [[]]
    for key, part in parts.items():
        if key in bundled:
            stretches[-1].append(key)
        if key not in bundled or xxhash.xxh32_intdigest(part.names[0].encode()) % _MEAN_BUNDLE_BYTES < weight(part):
            stretches.append([])
    whole = (one for keys in stretches for one in batches(keys, lambda key: weight(parts[key]), MOST_BUNDLE_BYTES))
    return {key for bundle in whole for key in bundle[:-1]}


def bundles_of(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    """The shards that share their table files. Any but a tiny file's is alone."""
    bundle = []
    for shard in shards:
        bundle.append(shard)
        if not shard.joins_next:
            yield bundle
            bundle = []
