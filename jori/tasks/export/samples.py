"""Joins a row with its images, cleaned for loaders that know nothing of orientation or transparency."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.documents import joined
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.load import clean_image, load_image, resized_jpeg
from jori.tasks.export.table import Kind, Row


class Image(NamedTuple):
    content: bytes
    extension: str


class Sample(NamedTuple):
    row: Row  # the locations in its `images` are for the format to replace
    images: list[Image]
    weight: float


def image_paths(output: str, kind: Kind, row: Row) -> list[str]:
    locations = [] if kind == "rows" else filter(None, row["images"] or ())
    return [storage.resolve(output, location) for location in locations]


def image_gone(path: str) -> UserError:
    return UserError(f"The image {path} is gone. Restore it, or run the flow again to make a version without it.")


def read_images(paths: Iterable[str]) -> dict[str, bytes]:
    def read(path: str) -> bytes:
        try:
            return storage.read(path)
        except FileNotFoundError:
            raise image_gone(path) from None

    unique = sorted(set(paths))
    return dict(zip(unique, storage.overlapped(max(unique, default=""), read, unique), strict=True))


def make_sample(
    kind: Kind, row: Row, size: float, paths: list[str], cleaned: list[Image | None]
) -> tuple[Sample | None, list[str]]:
    """The sample, unless nothing usable is left of it, and the paths of its undecodable images."""
    undecodable = [path for path, image in zip(paths, cleaned, strict=True) if image is None]
    if undecodable:
        if kind == "conversations":  # its answer may depend on the image
            return None, undecodable
        row = _without_images(row, [image is None for image in cleaned])
        if not row["texts"]:
            return None, undecodable
    images = [image for image in cleaned if image]
    return Sample(row, images, size + sum(len(image.content) for image in images)), undecodable


def clean(content: bytes, size: tuple[int, int] | None) -> Image | None:
    try:
        if size and check_image(content)[:2] != size:
            return Image(resized_jpeg(load_image(content), size), "jpg")
        return Image(*clean_image(content))
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        return None


def _without_images(document: Row, lost: list[bool]) -> Row:
    """Takes the lost images' places out of the parallel lists, and merges the texts that they stood between."""
    columns = ("texts", "images", "image_info")
    is_lost = iter(lost)
    places = itertools.zip_longest(*(document[name] or () for name in columns))
    left = [place for place in places if not (place[1] and next(is_lost))]
    merged: list[tuple[object, ...]] = []
    for is_text, run in itertools.groupby(left, key=lambda place: not place[1]):
        run_places = list(run)
        merged += [(joined(place[0] or "" for place in run_places), None, None)] if is_text else run_places
    return document | {name: [place[index] for place in merged] for index, name in enumerate(columns)}


def with_images(sample: Sample, values: Iterable[object]) -> Row:
    """The row with one of `values` for each image, and its nulls where they were."""
    if not sample.images:
        return sample.row
    remaining = iter(values)
    return sample.row | {"images": [next(remaining) if location else None for location in sample.row["images"]]}
