"""Divides a table into shards of about equal size, images included, and writes each under a staging name."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import Runner, batches, shares
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.data.image_hashes import changed_message, content_hash, recorded_hash
from jori.tasks.export.folder import Staging, image_name, is_within
from jori.tasks.export.formats import Layout, placed
from jori.tasks.export.samples import Sample, clean, image_gone, image_paths, make_sample, read_images
from jori.tasks.export.table import Kind, Row, Table, read_rows
from jori.tasks.export.trainers import Unfit

_RANGES_PER_SHARD = 8
_REMEMBERED_SIZES = 1 << 16


class RowRange(NamedTuple):
    """Consecutive rows of one file, few enough to hold in memory with their images."""

    file: storage.File
    start: int
    end: int
    weight: float
    rows_with_images: int


def plan_shards(runner: Runner, output: str, table: Table, to: str, shard_bytes: int) -> list[list[RowRange]]:
    """Also finds any image that has gone, while the previous export is still untouched."""
    weigh = functools.partial(_weigh_files, output, table.kind, to, shard_bytes / _RANGES_PER_SHARD)
    tasks = shares(table.files, lambda file: file.size, shard_bytes / _RANGES_PER_SHARD, runner.workers)
    pieces = (piece for found in runner.map("weigh", weigh, tasks) for piece in found)
    return list(batches(pieces, lambda piece: piece.weight, shard_bytes))


def _weigh_files(output: str, kind: Kind, to: str, piece_bytes: float, files: list[storage.File]) -> list[RowRange]:
    pieces = []
    for file in files:
        start = 0
        for rows in batches(_weigh_rows(output, kind, to, file), lambda row: row[0], piece_bytes):
            weights, has_images = zip(*rows, strict=True)
            pieces.append(RowRange(file, start, start + len(rows), sum(weights), sum(has_images)))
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
        unique = sorted({path for row_paths in paths for path in row_paths})
        sizes = dict(zip(unique, storage.overlapped(max(unique, default=""), image_size, unique), strict=True))
        for (_, size), row_paths in zip(rows, paths, strict=True):
            yield size + sum(sizes[path] for path in row_paths), bool(row_paths)


# Cleaning can make an image many times larger than planned. Past this factor, a shard goes on in another file.
_OVERRUN = 1.25


@dataclass
class Written:
    staged: dict[str, str] = field(default_factory=dict)  # each file's digest
    rows: int = 0
    images: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # by what they were
    examples: dict[str, str] = field(default_factory=dict)

    def leave_out(self, what: str, example: str) -> None:
        self.left_out[what] += 1
        self.examples.setdefault(what, example)


def write_shard(
    output: str,
    kind: Kind,
    scrub: Callable[[Row], Row],
    layout: Layout,
    convention: Convention | None,
    staging: Staging,
    shard_bytes: int,
    number: int,
    pieces: list[RowRange],
) -> Written:
    written = Written()
    samples = (
        sample for piece in pieces for sample in _samples(output, kind, scrub, layout, convention, piece, written)
    )
    for part, batch in enumerate(batches(samples, lambda sample: sample.weight, _OVERRUN * shard_bytes)):
        label = f"{number:06}-{part:03}"
        images = [image for sample in batch for image in sample.images]
        if layout.container.images_beside:
            files = {f"{staging.image_root}/{image_name(*image)}": image.content for image in images}
            # A flush to disk for each small file would take longer than the rest of the export.
            storage.overlapped(staging.to, lambda file: storage.write(*file, durable=False), files.items())
        content = layout.container.encode(batch, layout.schema, label)
        storage.write(f"{staging.folder}/{label}", content)
        written.staged[label] = xxhash.xxh3_128_hexdigest(content)
        written.rows += len(batch)
        written.images += len(images)
    return written


def _samples(
    output: str,
    kind: Kind,
    scrub: Callable[[Row], Row],
    layout: Layout,
    convention: Convention | None,
    piece: RowRange,
    written: Written,
) -> Iterator[Sample]:
    piece_rows = list(read_rows(piece.file, piece.start, piece.end))
    piece_paths = [[image_paths(output, kind, row) for row, _ in rows] for rows in piece_rows]
    contents = read_images(path for paths in piece_paths for row_paths in paths for path in row_paths)
    _check_unchanged(output, piece, contents)
    for rows, paths in zip(piece_rows, piece_paths, strict=True):
        clean_once = functools.cache(clean)  # neighbouring rows often ask about one image
        for (row, size), row_paths in zip(rows, paths, strict=True):
            try:
                row, frame = placed(scrub(row), convention)
                cleaned = [clean_once(contents[path], frame) for path in row_paths]
                sample, undecodable = make_sample(kind, row, size, row_paths, cleaned)
                for path in undecodable:
                    written.leave_out("images that cannot be decoded", path)
                if sample is None:
                    raise Unfit("that need an image that cannot be decoded")
                if layout.reshape is None:
                    yield sample
                    continue
                for shaped in layout.reshape(sample.row):
                    yield sample._replace(row=shaped, images=sample.images[: len(shaped["images"])])
            except Unfit as reason:
                written.leave_out(f"rows {reason}", f"id {row['id']!r}")


def _check_unchanged(output: str, piece: RowRange, contents: dict[str, bytes]) -> None:
    """Other pixels must not go out under this version's name."""
    for path, content in contents.items():
        recorded = recorded_hash(piece.file.path, path) or recorded_hash(
            piece.file.path, path.removeprefix(f"{output}/")
        )
        if recorded and recorded != content_hash(content):
            raise UserError(changed_message(path))
