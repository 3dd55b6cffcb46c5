"""Divides a table into shards of about equal weight, images included, whatever files it is stored in."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import Runner, batches, shares
from jori.tasks.export.folder import is_within
from jori.tasks.export.samples import image_gone, image_paths
from jori.tasks.export.table import Kind, Table, read_rows

_PIECES_A_SHARD = 8
_REMEMBERED_SIZES = 1 << 16


class Piece(NamedTuple):
    """Consecutive rows of one file, few enough to hold in memory with their images."""

    file: storage.File
    start: int
    end: int
    weight: float
    rows_with_images: int


def plan_shards(runner: Runner, output: str, table: Table, to: str, shard_bytes: int) -> list[list[Piece]]:
    """Also finds any image that has gone, while the previous export is still untouched."""
    weigh = functools.partial(_weigh_files, output, table.kind, to, shard_bytes / _PIECES_A_SHARD)
    tasks = shares(table.files, lambda file: file.size, shard_bytes / _PIECES_A_SHARD, runner.workers)
    pieces = (piece for found in runner.map("weigh", weigh, tasks) for piece in found)
    return list(batches(pieces, lambda piece: piece.weight, shard_bytes))


def _weigh_files(output: str, kind: Kind, to: str, piece_bytes: float, files: list[storage.File]) -> list[Piece]:
    pieces = []
    for file in files:
        start = 0
        for rows in batches(_weigh_rows(output, kind, to, file), lambda row: row[0], piece_bytes):
            weights, has_images = zip(*rows, strict=True)
            pieces.append(Piece(file, start, start + len(rows), sum(weights), sum(has_images)))
            start += len(rows)
    return pieces


def _weigh_rows(output: str, kind: Kind, to: str, file: storage.File) -> Iterator[tuple[float, bool]]:
    would_be_replaced = functools.cache(lambda folder: is_within(folder, to))

    @functools.lru_cache(_REMEMBERED_SIZES)
    def image_size(path: str) -> int:
        if would_be_replaced(path.rpartition("/")[0]):
            raise UserError(f"The table reads its image {path} from {to}. Export to another folder.")
        if image := storage.stat(path):
            return image.size
        raise image_gone(path)

    for rows in read_rows(file):
        paths = [image_paths(output, kind, row) for row, _ in rows]
        unique = sorted({path for own in paths for path in own})
        sizes = dict(zip(unique, storage.overlapped(max(unique, default=""), image_size, unique), strict=True))
        for (_, size), own in zip(rows, paths, strict=True):
            yield size + sum(sizes[path] for path in own), bool(own)
