"""Fingerprints of the images that rows use. Each image is decoded once, however many rows and runs have it.

Images fall into buckets by their name. A partition is a range of buckets, and is also the unit of the step cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra import cache, storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner, batches
from jori.tasks.data.image_hashes import content_hash
from jori.tasks.data.images.near_copies import FINGERPRINT_REVISION, fingerprint_image
from jori.tasks.engine.run import Workspace
from jori.tasks.engine.shards import with_columns

STEP = "fingerprints"
# One row per image of a record. `number` is its place there, from 1. `name` changes whenever its content does.
USES = pa.schema({"key": pa.uint64(), "number": pa.int64(), "name": pa.string(), "path": pa.string()})
_CACHED = pa.schema({"name": pa.string(), "hash": pa.string(), "fingerprint": pa.binary()})
_BUCKETS, _MAX_PARTITIONS = 1 << 16, 4096
_MOST_PER_PARTITION, _FEWEST_PER_PARTITION = 16_000, 16
_IMAGES_AT_ONCE = 32

Group = TypeVar("Group")


class Fingerprinted(NamedTuple):
    """One partition."""

    images: Inbox  # the `name`, `path`, `hash` and `fingerprint` of each. A file that has gone has neither of the last.
    uses: Inbox  # the `key`, `number` and `group` of each, and the `hash` of its image


def file_name(file: storage.File) -> str:
    """The name of an image whose hash is not known."""
    return f"{file.path} {file.stamp}"


def fingerprint_uses(
    runner: Runner, space: Workspace, purpose: str, uses_of: Callable[[Group], pa.Table], groups: Sequence[Group]
) -> list[Fingerprinted]:
    """`uses_of` gives a table with the columns of USES. Each `purpose` has its own entries in the cache."""
    if not groups:
        return []
    listed, sizes = zip(*runner.map("list images", partial(_list, space.scratch, uses_of), groups), strict=True)
    wanted = max(sum(sizes) // _MOST_PER_PARTITION, min(4 * runner.workers, sum(sizes) // _FEWEST_PER_PARTITION), 1)
    count = min(1 << (wanted - 1).bit_length(), _MAX_PARTITIONS)
    sent = route(runner.map("sort images", partial(_send, space.scratch, count), range(len(groups)), listed))

    size, step_key = _BUCKETS // count, fingerprint(purpose, FINGERPRINT_REVISION)
    overlapping: list[list[str]] = [[] for _ in range(count)]
    for key, entry in cache.finished(space.output, STEP).items():
        prefix, start, end = key.split("-")
        for names in overlapping[int(start) // size : -(-int(end) // size)] if prefix == step_key else ():
            names.append(entry.name)
    keys = [f"{step_key}-{start}-{start + size}" for start in range(0, _BUCKETS, size)]
    measure = partial(_fingerprint, space.output, space.scratch, space.store)
    parts, entries = zip(*runner.map("fingerprints", measure, keys, overlapping, sent), strict=True)
    space.entries.update(*entries)
    return list(parts)


def _list(scratch: str, uses_of: Callable[[Group], pa.Table], group: Group) -> tuple[Inbox, int]:
    uses = uses_of(group).select(USES.names).cast(USES)
    return stash(scratch, uses), len(uses)


def _buckets(names: pa.ChunkedArray) -> np.ndarray:
    encoded = names.cast(pa.binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh32_intdigest, encoded), np.int64, len(encoded)) % _BUCKETS


def _send(scratch: str, count: int, number: int, listed: Inbox) -> Outbox:
    uses = gather(listed)
    uses = with_columns(uses, group=np.full(len(uses), number))
    return scatter(scratch, uses, _buckets(uses["name"]) // (_BUCKETS // count), count)


def _fingerprint(
    output: str, scratch: str, store: str, key: str, entries: list[str], sent: Inbox
) -> tuple[Fingerprinted, list[str]]:
    uses, (start, end) = gather(sent), map(int, key.split("-")[1:])
    known = pa.concat_tables([_CACHED.empty_table(), *cache.get_each(output, entries)])
    buckets = _buckets(known["name"])
    known = _each_once(known.filter((start <= buckets) & (buckets < end)))
    images = _each_once(uses.select(["name", "path"]))
    lacking = images.filter(pc.invert(pc.is_in(images["name"], known["name"].combine_chunks()))).to_pylist()
    new = [
        row
        for some in batches(lacking, lambda _: 1, _IMAGES_AT_ONCE)
        for row in storage.overlapped(some[0]["path"], _measure, some)
        if row
    ]
    if new:
        known = pa.concat_tables([known, pa.Table.from_pylist(new, _CACHED)])
        entries = [cache.put(store, STEP, key, "0", known).name]

    def lookup(column: str, names: pa.ChunkedArray) -> pa.ChunkedArray:
        return known[column].take(pc.index_in(names, known["name"].combine_chunks()))

    images = with_columns(images, **{column: lookup(column, images["name"]) for column in ("hash", "fingerprint")})
    uses = with_columns(uses.select(["key", "number", "group"]), hash=lookup("hash", uses["name"]))
    return Fingerprinted(stash(scratch, images), stash(scratch, uses)), entries


def _each_once(table: pa.Table) -> pa.Table:
    return table.take(pc.index_in(pc.unique(table["name"]), table["name"].combine_chunks()))


def _measure(image: dict[str, str]) -> dict[str, str | bytes | None] | None:
    try:
        content = storage.read(image["path"])
    except FileNotFoundError:
        return None
    found = fingerprint_image(content)
    return {"name": image["name"], "hash": content_hash(content), "fingerprint": found and found.data}
