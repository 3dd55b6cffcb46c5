"""Finds images, their sizes and their pixels. A bad image costs its sample; a failing store stops the run."""

import base64
import errno
import functools
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from jori.infra import storage
from jori.infra.errors import RunError, describe
from jori.infra.storage.outages import StoreDown
from jori.tasks.images.check import check_image
from jori.tasks.images.find import locate_files
from jori.tasks.images.formats import open_image, sniff_format
from jori.tasks.images.load import load_image
from jori.tasks.images.orientation import SIDEWAYS, image_orientation
from jori.tasks.training.data.files import Dataset
from jori.tasks.training.packs import UnreadableImage

_HEADER_BYTES = 1 << 16
_EMBEDDED = "data:;base64,"
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_WAITS = (1, 5, 20)  # seconds before each further try


class Sized(NamedTuple):
    path: str
    width: int
    height: int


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


def read_image(path: str) -> Image.Image:
    content = _read(path)
    try:
        return load_image(content)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise UnreadableImage(f"{path[:200]} is broken.") from None


def _sized(path: str, content: bytes) -> Sized | None:
    facts = check_image(content)
    return None if facts.problem else Sized(path, facts.width, facts.height)


@functools.lru_cache(1 << 16)
def _look(root: str, reference: str, is_users: bool) -> Sized | None:
    if not is_users:
        path = storage.resolve(root, reference)
    elif isinstance(file := locate_files(root, [reference])[reference], str):
        return None
    else:
        path = file.path
    # Whatever goes wrong with the header, reading the whole file tells what it was.
    with suppress(Exception):
        if len(header := storage.read(path, 0, _HEADER_BYTES)) < _HEADER_BYTES:
            return _sized(path, header)
        if (kind := sniff_format(header)) in ("jpg", "png"):
            image = open_image(header)
            turned = (kind == "jpg" or "exif" in image.info) and image_orientation(image) in SIDEWAYS
            return Sized(path, *(image.size[::-1] if turned else image.size))
    with suppress(UnreadableImage):
        return _sized(path, _read(path))
    return None


def measure(dataset: Dataset, image: str | bytes) -> Sized:
    if isinstance(image, bytes):
        found = _sized(_EMBEDDED + base64.b64encode(image).decode(), image)
    else:
        found = _look(dataset.image_root, image, dataset.flow is None)
    if found is None:
        name = image[:200] if isinstance(image, str) else "An embedded image"
        raise UnreadableImage(f"{name} is missing or broken.")
    return found


def look_ahead(dataset: Dataset, images: Sequence[str | bytes]) -> None:
    """Fetches remote headers all at once, so that `measure` does not wait for each in turn."""
    root = dataset.image_root
    remote = [one for one in images if isinstance(one, str) and storage.is_remote(storage.resolve(root, one))]
    if remote:
        storage.overlapped("s3://", lambda one: _look(root, one, dataset.flow is None), dict.fromkeys(remote))
