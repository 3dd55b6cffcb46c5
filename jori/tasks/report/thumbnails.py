"""Pictures as data URIs, within a budget of decoding and of page size."""

import base64
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from jori.infra import storage
from jori.infra.runner import Runner, batches
from jori.tasks.images.formats import MAX_BYTES
from jori.tasks.images.load import thumbnail
from jori.tasks.report.images import Picture

_SIDE = 160
_MOST_SHOWINGS = 200  # the page holds a picture's bytes each time that it shows it
_PIXEL_BUDGET = 20_000_000
_JPEG_DISCOUNT = 5  # JPEG decodes straight to a smaller size
_PICTURES_A_TASK = 32


def make_thumbnails(runner: Runner, output: str, groups: Iterable[Sequence[Picture]]) -> dict[str, str | None]:
    """By location. None for an image that has gone or cannot be decoded; nothing for one beyond the budget."""
    tasks = list(batches(_affordable(groups), lambda _: 1, _PICTURES_A_TASK))
    parts = runner.map("report pictures", partial(_data_uris, output), tasks)
    return {location: uri for part in parts for location, uri in part.items()}


def _affordable(groups: Iterable[Sequence[Picture]]) -> list[str]:
    """Every group gets its first picture before any gets a second."""
    showings: Counter[str] = Counter()
    costs = {}
    for picture in itertools.chain.from_iterable(itertools.zip_longest(*groups)):
        if picture and picture.location and picture.width and picture.height:
            showings[picture.location] += 1
            is_jpeg = picture.location.lower().endswith((".jpg", ".jpeg"))
            costs[picture.location] = picture.width * picture.height / (_JPEG_DISCOUNT if is_jpeg else 1)
    chosen, pixels, room = [], float(_PIXEL_BUDGET), _MOST_SHOWINGS
    for location, cost in costs.items():
        # No single image may take more than half of what is left.
        if cost <= pixels / 2 and showings[location] <= room:
            chosen.append(location)
            pixels -= cost
            room -= showings[location]
    return chosen


def _data_uris(output: str, locations: list[str]) -> dict[str, str | None]:
    paths = [storage.resolve(output, location) for location in locations]
    return dict(zip(locations, storage.overlapped(paths[0], _data_uri, paths), strict=True))


def _data_uri(path: str) -> str | None:
    try:
        file = storage.stat(path)
        if file is None or file.size > MAX_BYTES:
            return None
        return "data:image/jpeg;base64," + base64.b64encode(thumbnail(storage.read(path), _SIDE)).decode()
    except Exception:  # Pillow raises a dozen unrelated types on bad data, and no picture is worth a run.
        return None
