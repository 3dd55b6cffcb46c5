"""What earlier runs found out about a range of screenshots: their statistics, and the verifiers' points."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import cache, storage
from jori.infra.hashing import fingerprint
from jori.tasks.recipes.gui.screenshot import Seen
from jori.tasks.recipes.gui.tables import PLACE

STEP = "screenshots"
BUCKETS = 1 << 16
_SEEN = pa.struct(
    {
        "hash": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "std": pa.float64(),
        "entropy": pa.float64(),
        "problem": pa.string(),
    }
)
_POINTED = pa.struct(
    {
        "point": PLACE,
        "calls": pa.int32(),
        "input_tokens": pa.int64(),
        "output_tokens": pa.int64(),
        "problem": pa.string(),
    }
)
_TABLE = pa.schema({"bucket": pa.int32(), "file": pa.string(), "seen": _SEEN, "points": pa.map_(pa.uint64(), _POINTED)})


class Pointed(NamedTuple):
    point: list[float]
    calls: int
    input_tokens: int
    output_tokens: int
    problem: str | None  # why the server gave no reply


class Known(NamedTuple):
    bucket: int
    seen: Seen
    points: dict[int, Pointed]  # by a hash of the verifier and the instruction


REVISION = 1
_KEY = fingerprint(STEP, REVISION)


class Range(NamedTuple):
    """Of buckets, into which screenshots fall by their path. Runs of other sizes cut other ranges."""

    start: int
    end: int
    entries: list[str]  # that overlap it

    @property
    def key(self) -> str:
        return f"{_KEY}-{self.start}-{self.end}"


def ranges(output: str, count: int) -> list[Range]:
    """`count` is a power of two."""
    size = BUCKETS // count
    cut = [Range(start, start + size, []) for start in range(0, BUCKETS, size)]
    for key, entry in cache.finished(output, STEP).items():
        code, start, end = key.split("-")
        for own in cut[int(start) // size : -(-int(end) // size)] if code == _KEY else ():
            own.entries.append(entry.name)
    return cut


def recall(output: str, own: Range) -> dict[str, Known]:
    """By a file's path and stamp."""
    known: dict[str, Known] = {}
    within = (pc.field("bucket") >= own.start) & (pc.field("bucket") < own.end)
    for table in storage.overlapped(output, lambda name: cache.get(output, name), own.entries):
        for row in table.filter(within).to_pylist():
            screenshot = known.setdefault(row["file"], Known(row["bucket"], Seen(**row["seen"]), {}))
            screenshot.points.update((question, Pointed(**pointed)) for question, pointed in row["points"])
    return known


def remember(output: str, own: Range, known: Mapping[str, Known]) -> Range:
    rows = [
        {
            "bucket": one.bucket,
            "file": file,
            "seen": tuple(one.seen),
            "points": [(k, tuple(v)) for k, v in one.points.items()],
        }
        for file, one in known.items()
    ]
    return own._replace(entries=[cache.put(output, STEP, own.key, "0", pa.Table.from_pylist(rows, _TABLE)).name])
