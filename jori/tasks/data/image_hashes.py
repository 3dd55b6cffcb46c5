"""The content that a version's images had when it was made. Source images are not copied, so they can change."""

import functools
import re
import shlex

import numpy as np
import pyarrow.compute as pc
import xxhash

from jori.infra import storage
from jori.tasks.data.readers.parquet import open_parquet

_NAMED_BY_HASH = re.compile(r"images/[0-9a-f]{2}/([0-9a-f]{32})\.\w+")


def content_hash(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_beside(table_file: str, table: str) -> str:
    """A version's files of one name hold the same records, whatever their table."""
    version, _, name = table_file.rsplit("/", 2)
    return f"{version}/{table}/{name}"


def recorded_hash(table_file: str, location: str) -> str | None:
    """Of an image that a row of this file names."""
    if named := _NAMED_BY_HASH.fullmatch(location):
        return named[1]
    keys, hashes = _recorded(table_file)
    index = np.searchsorted(keys, key := np.uint64(xxhash.xxh3_64_intdigest(location.encode())))
    return hashes[index].decode() if index < len(keys) and keys[index] == key else None


def changed_message(path: str) -> str:
    if _NAMED_BY_HASH.search(path):
        advice = "Delete it and run their flow again, which stores it anew"
    else:
        # A rerun opens a file only if its size, its modification time or its ETag is new.
        touch = "" if storage.is_remote(path) else f" after `touch {shlex.quote(path)}`"
        advice = f"Run their flow again{touch} to check the new image, or restore the old one"
    return f"The image {path} has changed since its rows were curated. {advice}."


@functools.lru_cache(64)
def _recorded(table_file: str) -> tuple[np.ndarray, np.ndarray]:
    """Sorted keys of the locations, and their hashes. Arrays take a tenth of the memory of a dict."""
    file = storage.stat(file_beside(table_file, "signals")) if table_file.count("/") >= 2 else None
    if file is None:
        return np.empty(0, np.uint64), np.empty(0, "S32")
    with open_parquet(file) as parquet:
        if "images" not in parquet.schema_arrow.names:
            return np.empty(0, np.uint64), np.empty(0, "S32")
        images = pc.list_flatten(parquet.read(["images"], use_threads=False)["images"]).combine_chunks()
    images = images.filter(pc.and_(images.field("location").is_valid(), images.field("hash").is_valid()))
    locations = images.field("location").cast("binary").to_pylist()
    keys = np.fromiter(map(xxhash.xxh3_64_intdigest, locations), np.uint64, len(locations))
    order = np.argsort(keys)
    return keys[order], np.array(images.field("hash").to_pylist(), "S32")[order]
