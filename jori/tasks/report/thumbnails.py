"""Pictures as data URIs, within a budget of decoding and of page size."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from PIL import Image

from jori.infra import storage
from jori.infra.runner import Runner, batches, by_turns
from jori.tasks.images.formats import MAX_BYTES
from jori.tasks.images.load import load_image, thumbnail
from jori.tasks.report.images import Picture

_SMALL_SIDE, _READABLE_SIDE, _READABLE_BYTES = 160, 1100, 80_000
_JPEG_DISCOUNT = 5  # JPEG decodes straight to a smaller size


class Size(NamedTuple):
    encode: Callable[[bytes], bytes]
    format: str
    showings: int  # the page holds a picture's bytes each time that it shows it
    pixels: int  # to decode
    pictures_a_task: int


def _readable(data: bytes) -> bytes:
    image, side = load_image(data), _READABLE_SIDE
    while True:
        image.thumbnail((side, side), Image.Resampling.HAMMING)
        image.save(file := io.BytesIO(), "WEBP", quality=25, method=0)
        if file.tell() <= _READABLE_BYTES:
            return file.getvalue()
        side = int(max(image.size) * 0.95 * (_READABLE_BYTES / file.tell()) ** 0.5)


SMALL = Size(partial(thumbnail, side=_SMALL_SIDE), "jpeg", 200, 20_000_000, 32)
READABLE = Size(_readable, "webp", 48, 200_000_000, 8)  # for pages and screenshots


def make_thumbnails(
    runner: Runner, output: str, groups: Iterable[Sequence[Picture]], size: Size = SMALL
) -> dict[str, str | None]:
    """By location. None for an image that has gone or cannot be decoded; nothing for one beyond the budget."""
    tasks = list(batches(_affordable(groups, size), lambda _: 1, size.pictures_a_task))
    parts = runner.map("report pictures", partial(_data_uris, output, size), tasks)
    return {location: uri for part in parts for location, uri in part.items()}


def _affordable(groups: Iterable[Sequence[Picture]], size: Size) -> list[str]:
    """Every group gets its first picture before any gets a second."""
    showings: Counter[str] = Counter()
    costs = {}
    for picture in by_turns(groups):
        if picture.location and picture.width and picture.height:
            showings[picture.location] += 1
            is_jpeg = picture.location.lower().endswith((".jpg", ".jpeg"))
            costs[picture.location] = picture.width * picture.height / (_JPEG_DISCOUNT if is_jpeg else 1)
    chosen, pixels, room = [], float(size.pixels), size.showings
    for location, cost in costs.items():
        # No single image may take more than half of what is left.
        if cost <= pixels / 2 and showings[location] <= room:
            chosen.append(location)
            pixels -= cost
            room -= showings[location]
    return chosen


def _data_uris(output: str, size: Size, locations: list[str]) -> dict[str, str | None]:
    paths = [storage.resolve(output, location) for location in locations]
    return dict(zip(locations, storage.overlapped(paths[0], partial(_data_uri, size), paths), strict=True))


def _data_uri(size: Size, path: str) -> str | None:
    try:
        file = storage.stat(path)
        if file is None or file.size > MAX_BYTES:
            return None
        return f"data:image/{size.format};base64," + base64.b64encode(size.encode(storage.read(path))).decode()
    except Exception:  # Pillow raises a dozen unrelated types on bad data, and no picture is worth a run.
        return None
