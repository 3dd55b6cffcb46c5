"""Shares the reading of source files among tasks."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from jori.infra.runner import shares
from jori.tasks.readers.formats import read_chunks
from jori.tasks.readers.records import Chunk, Part
from jori.tasks.readers.streams import compression

# Each lane of a compressed file inflates all of it, and beyond this many that is all they would do.
_MOST_LANES = 32
FILE_BYTES = 64 << 10  # what opening a file costs, in bytes of reading
ENDLESS = range(1 << 40)


class Lane(NamedTuple):
    """The chunks of one part that one task reads."""

    key: str
    part: Part
    numbers: Sequence[int]
    size: float

    def chunks(self, chunk_bytes: int, skip: Container[int] = ()) -> Iterator[Chunk]:
        return read_chunks(self.part, (number for number in self.numbers if number not in skip), chunk_bytes)


def all_chunks(part: Part, chunk_bytes: int) -> range:
    """Only a plain file tells by its size how many it has."""
    return range(max(-(-part.size // chunk_bytes), 1)) if _can_jump(part) else ENDLESS


def text_bytes(part: Part) -> int:
    """Packed bytes stand for about four of text."""
    return part.size if _can_jump(part) else 4 * part.size


def _can_jump(part: Part) -> bool:
    return part.kind == "jsonl" and not compression(part.names[0])


def plan_lanes(wanted: Mapping[str, tuple[Part, Sequence[int]]], chunk_bytes: int, workers: int) -> list[list[Lane]]:
    """The lanes of each task, largest first.

    A plain file gets a lane a chunk. Any other must be read from its start, so it gets as many lanes as its share of
    the workers, and they take its chunks in turn.
    """
    total = max(sum(part.size for part, _ in wanted.values()), 1)
    lanes = []
    for key, (part, numbers) in wanted.items():
        if _can_jump(part):
            lanes += [Lane(key, part, [n], min(part.size - n * chunk_bytes, chunk_bytes)) for n in numbers]
        else:
            count = max(1, min(round(workers * part.size / total), _MOST_LANES, len(numbers)))
            lanes += [Lane(key, part, numbers[first::count], text_bytes(part) / count) for first in range(count)]
    lanes.sort(key=lambda lane: -max(lane.size, FILE_BYTES))  # small files keep their order, and so their neighbours
    return shares(lanes, lambda lane: lane.size + FILE_BYTES * len(lane.part.files), chunk_bytes, workers)
