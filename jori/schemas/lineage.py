"""lineage.json: what a version was made from, for reruns, `jori tune` and `jori gc`."""

from dataclasses import dataclass

from pydantic import BaseModel


@dataclass(frozen=True)
class Shard:
    """A measured stretch of a source file."""

    number: int  # its place in the run; a row's key is this << 32 | its place in the shard
    part: str  # the cache key of its source file
    chunk: int  # its place in that file
    piece: int  # its place in that chunk, which has several only if its rows are very short
    rows_before: int  # the file's, before that chunk
    rows: int
    images: int
    signals: str  # its cache entry
    cut_short: bool
    looks: str | None = None  # the cache entry of what is known about its images
    joins_next: bool = False  # whether the next shard is in the same bundle of tiny files


class Lineage(BaseModel):
    code: str = ""  # the hash of jori's source, which release 0.1.0 recorded in place of `revisions`
    revisions: dict[str, int] = {}  # of the recipe's steps
    base: str | None = None  # the version that plugin signals filtered to make this one
    inputs: dict[str, str]  # each source file's name and stamp
    cut_short: list[str] = []
    shards: list[Shard] = []
    entries: list[str] = []  # of the step cache, besides those of the shards
    files: dict[str, str]  # each table file by the digest of its rows
