"""Finds images, their sizes and their pixels. A bad image costs its sample; a failing store stops the run."""

import base64
import errno
import functools
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jori.infra import storage
from jori.infra.errors import RunError, describe
from jori.infra.storage.base import StoreDown
from jori.tasks.data.image_hashes import changed_message, content_hash, recorded_hash
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.images.formats import SIDEWAYS, image_orientation, open_image, sniff_format
from jori.tasks.data.images.load import load_image
from jori.tasks.training.data.datasets import Dataset
from jori.tasks.training.packs import UnreadableImage

_HEADER_BYTES = 1 << 16
_EMBEDDED = "data:;base64,"
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_WAITS = (1, 5, 20)  # seconds before each further try
PERCEPTUAL_BITS = 44
_DCT = np.cos(np.pi / 32 * np.outer(np.arange(9), np.arange(32) + 0.5))
_LOW_FREQUENCIES = np.add.outer(range(9), range(9)).flatten().argsort(stable=True)[1 : PERCEPTUAL_BITS + 1]


class ImageInfo(NamedTuple):
    path: str
    width: int
    height: int
    hash: str | None = None


def _read(path: str) -> bytes:
    if path.startswith(_EMBEDDED):
        return base64.b64decode(path.removeprefix(_EMBEDDED))
    waits = iter(_WAITS)
    while True:
        try:
            return storage.read(path)
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                raise UnreadableImage(f"{path} is missing.") from None
            if isinstance(error, StoreDown) or (wait := next(waits, None)) is None:
                raise RunError(f"An image cannot be fetched. {describe(error)}") from None
            time.sleep(wait)


def read_image(path: str, hash: str | None = None) -> Image.Image:
    content = _read(path)
    if hash and content_hash(content) != hash:
        raise RunError(changed_message(path))
    try:
        return load_image(content)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise UnreadableImage(f"{path[:200]} is broken.") from None


def perceptual_hash(image: Image.Image) -> int:
    """pHash: which low frequencies are above their median. Resizing or re-encoding changes only a few bits."""
    grey = np.asarray(image.resize((32, 32), Image.Resampling.BOX, reducing_gap=4), np.float64).mean(2)
    frequencies = (_DCT @ grey @ _DCT.T).flatten()[_LOW_FREQUENCIES]
    # The margin keeps rounding noise from deciding the bits of a flat or symmetric image.
    margin = 16 + 0.02 * np.abs(frequencies).mean()
    return int((frequencies > np.median(frequencies) + margin) @ (1 << np.arange(PERCEPTUAL_BITS)))


def perceptual_hashes(paths: Iterable[str]) -> list[int]:
    """The hashes of the images that can be read."""
    hashes = []
    for path in paths:
        with suppress(UnreadableImage):
            hashes.append(perceptual_hash(read_image(path)))
    return hashes


def _sized(path: str, content: bytes) -> ImageInfo | None:
    facts = check_image(content)
    return None if facts.problem else ImageInfo(path, facts.width, facts.height, content_hash(content))


@functools.lru_cache(1 << 16)
def _inspect_file(root: str, reference: str, is_users: bool) -> ImageInfo | None:
    file = locate_files(root, [reference])[reference] if is_users else None
    if isinstance(file, str):
        return None
    with suppress(UnreadableImage):
        path = file.path if file else storage.resolve(root, reference)
        return _sized(path, _read(path))
    return None


@functools.lru_cache(1 << 16)
def _inspect_header(path: str) -> ImageInfo | None:
    # Whatever goes wrong with the header, reading the whole file tells what it was.
    with suppress(Exception):
        if len(header := storage.read(path, 0, _HEADER_BYTES)) < _HEADER_BYTES:
            return _sized(path, header)
        if (kind := sniff_format(header)) in ("jpg", "png"):
            image = open_image(header)
            turned = (kind == "jpg" or "exif" in image.info) and image_orientation(image) in SIDEWAYS
            return ImageInfo(path, *(image.size[::-1] if turned else image.size))
    with suppress(UnreadableImage):
        return _sized(path, _read(path))
    return None


def _inspect(dataset: Dataset, reference: str) -> ImageInfo | None:
    """A user's image is read whole, since its hash decides whether its row is held out. A version has the hashes."""
    if not dataset.is_table:
        return _inspect_file(dataset.image_root, reference, True)
    return _inspect_header(storage.resolve(dataset.image_root, reference))


def image_info(dataset: Dataset, table_file: str, image: str | bytes, size: dict[str, Any] | None = None) -> ImageInfo:
    """`size` is what the table says of it, if anything."""
    if isinstance(image, bytes):
        found = _sized(_EMBEDDED + base64.b64encode(image).decode(), image)
    elif size and size["width"] and size["height"]:
        found = ImageInfo(storage.resolve(dataset.image_root, image), size["width"], size["height"])
    else:
        found = _inspect(dataset, image)
    if found is None:
        name = image[:200] if isinstance(image, str) else "An embedded image"
        raise UnreadableImage(f"{name} is missing or broken.")
    return (
        found._replace(hash=recorded_hash(table_file, image)) if dataset.is_table and isinstance(image, str) else found
    )


def image_hash(dataset: Dataset, table_file: str, image: str | bytes) -> str:
    """For an image that cannot be read, its reference stands in."""
    if isinstance(image, bytes):
        return content_hash(image)
    if dataset.is_table and (recorded := recorded_hash(table_file, image)):
        return recorded
    found = _inspect_file(dataset.image_root, image, not dataset.is_table)
    return found.hash or image if found else image


def prefetch_images(dataset: Dataset, images: Iterable[str | bytes]) -> None:
    """Fetches from a remote store all at once, so that `measure` and `image_hash` do not wait for each in turn."""
    references = dict.fromkeys(image for image in images if isinstance(image, str))
    if remote := [name for name in references if storage.is_remote(storage.resolve(dataset.image_root, name))]:
        storage.overlapped("s3://", functools.partial(_inspect, dataset), remote)


def clear_image_cache() -> None:
    """A process that plans another run must see the files as they are now."""
    _inspect_file.cache_clear()
    _inspect_header.cache_clear()
