"""Writes one planned shard, under a name that no loader looks for yet."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.tasks.data.coordinates.conventions import Convention
from jori.tasks.data.image_hashes import changed_message, content_hash, recorded_hash
from jori.tasks.export.folder import Staging, image_name
from jori.tasks.export.formats import Layout
from jori.tasks.export.places import placed
from jori.tasks.export.plan import Piece
from jori.tasks.export.samples import Sample, clean, image_paths, make_sample, read_images
from jori.tasks.export.table import Kind, Row, read_rows
from jori.tasks.export.trainers import Unfit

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
    pieces: list[Piece],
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
    piece: Piece,
    written: Written,
) -> Iterator[Sample]:
    piece_rows = list(read_rows(piece.file, piece.start, piece.end))
    piece_paths = [[image_paths(output, kind, row) for row, _ in rows] for rows in piece_rows]
    contents = read_images(path for paths in piece_paths for own in paths for path in own)
    _check_unchanged(output, piece, contents)
    for rows, paths in zip(piece_rows, piece_paths, strict=True):
        clean_once = functools.cache(clean)  # neighbouring rows often ask about one image
        for (row, size), own in zip(rows, paths, strict=True):
            try:
                row, frame = placed(scrub(row), convention)
                cleaned = [clean_once(contents[path], frame) for path in own]
                sample, undecodable = make_sample(kind, row, size, own, cleaned)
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


def _check_unchanged(output: str, piece: Piece, contents: dict[str, bytes]) -> None:
    """Other pixels must not go out under this version's name."""
    for path, content in contents.items():
        recorded = recorded_hash(piece.file.path, path) or recorded_hash(
            piece.file.path, path.removeprefix(f"{output}/")
        )
        if recorded and recorded != content_hash(content):
            raise UserError(changed_message(path))
