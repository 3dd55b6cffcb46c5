"""Shares the reading of source files among tasks, and bundles tiny files."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.runner import batches, shares
from jori.schemas.lineage import Shard
from jori.tasks.data.readers.formats import MARKUP_KINDS, WARC, read_chunks, stored_chunk_bytes
from jori.tasks.data.readers.records import Chunk, Part
from jori.tasks.data.readers.streams import compression

# Each range of a compressed file inflates all of it, and beyond this many that is all they would do.
_MOST_RANGES = 32
FILE_BYTES = 64 << 10  # what opening a file costs, in bytes of reading
ENDLESS = range(1 << 40)


class ChunkRange(NamedTuple):
    """The chunks of one part that one task reads."""

    key: str
    part: Part
    numbers: Sequence[int]
    size: float

    def chunks(self, chunk_bytes: int, skip: Container[int] = ()) -> Iterator[Chunk]:
        return read_chunks(self.part, (number for number in self.numbers if number not in skip), chunk_bytes)


def all_chunks(part: Part, chunk_bytes: int) -> range:
    """Only a file that can be read from any offset tells by its size how many it has."""
    return range(max(-(-part.size // stored_chunk_bytes(part, chunk_bytes)), 1)) if _can_jump(part) else ENDLESS


def text_bytes(part: Part) -> int:
    """Packed bytes stand for about four of text."""
    return part.size if _can_jump(part) and not compression(part.names[0]) else 4 * part.size


def _can_jump(part: Part) -> bool:
    return part.kind == WARC or (part.kind == "jsonl" and not compression(part.names[0]))


def plan_reads(
    wanted: Mapping[str, tuple[Part, Sequence[int]]], chunk_bytes: int, workers: int
) -> list[list[ChunkRange]]:
    """The ranges of each task, largest first.

    A plain file, or a WARC that is compressed per record, gets one range per chunk. Any other must be read from its
    start, so it gets as many ranges as its share of the workers, and they take its chunks in turn.
    """
    total = max(sum(part.size for part, _ in wanted.values()), 1)
    ranges = []
    for key, (part, numbers) in wanted.items():
        if _can_jump(part):
            ranges += [
                ChunkRange(key, part, [n], min(text_bytes(part) - n * chunk_bytes, chunk_bytes)) for n in numbers
            ]
        else:
            count = max(1, min(round(workers * part.size / total), _MOST_RANGES, len(numbers)))
            ranges += [ChunkRange(key, part, numbers[first::count], text_bytes(part) / count) for first in range(count)]
    ranges.sort(key=lambda read: -max(read.size, FILE_BYTES))  # small files keep their order, and so their neighbours
    return shares(ranges, lambda read: read.size + FILE_BYTES * len(read.part.files), chunk_bytes, workers)


MOST_TINY_ROWS = 1000
MOST_BUNDLE_BYTES = 16 << 20
_MOST_BYTES = 1 << 20
_MEAN_BUNDLE_BYTES = 4 << 20
_FEW_FILES = 100


def tiny_parts(parts: Mapping[str, Part]) -> set[str]:
    """Their keys. A few cost little, and are better left apart: a change to one then rewrites no other."""
    tiny = {key for key, part in parts.items() if len(part.files) == 1 and text_bytes(part) <= _MOST_BYTES}
    tiny = {key for key in tiny if parts[key].kind not in MARKUP_KINDS}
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
    whole = (
        bundle for keys in stretches for bundle in batches(keys, lambda key: weight(parts[key]), MOST_BUNDLE_BYTES)
    )
    return {key for bundle in whole for key in bundle[:-1]}


def bundles_of(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    """The shards that share their table files. Any but a tiny file's is alone."""
    bundle = []
    for shard in shards:
        bundle.append(shard)
        if not shard.joins_next:
            yield bundle
            bundle = []
