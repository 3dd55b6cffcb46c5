"""Why images were dropped: how many for each problem, and some to look at."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from jori.infra import storage
from jori.infra.runner import Runner, batches, by_turns
from jori.tasks.data.images.formats import MAX_BYTES
from jori.tasks.data.images.load import load_image, open_image
from jori.tasks.engine.report.summary import Candidate, Picture

SHOWN = 6
# The setting behind a problem.
SETTINGS = {"too_small": "images.min_side", "extreme_aspect": "images.max_aspect", "repeated": "images.max_repeats"}


def summarise_images(
    lists: pa.ListArray, places: np.ndarray
) -> tuple[Counter[str | None], dict[tuple[str, str], list[Candidate]]]:
    """Counts by problem (None: usable), and shortlists: `dropped` for each problem, `spared` for those with a limit."""
    images, rows = lists.flatten(), lists.value_parent_indices().to_numpy()
    problems = images.field("problem")
    counts = Counter({entry["values"]: entry["counts"] for entry in pc.value_counts(problems).to_pylist()})
    width, height = (images.field(side).to_numpy(zero_copy_only=False) for side in ("width", "height"))
    short = np.minimum(width, height)
    # How far an image is on the safe side of each limit.
    margins = {"too_small": short, "extreme_aspect": -np.maximum(width, height) / np.maximum(short, 1)}
    identities = pc.coalesce(images.field("hash"), images.field("reference"), "")

    def shortlist(among: pa.BooleanArray, scores: np.ndarray) -> list[Candidate]:
        order = pc.indices_nonzero(among).to_numpy()
        order = order[np.argsort(scores[order], kind="stable")]
        ranked = identities.take(order)
        # A logo on every page is shown once.
        firsts = order[pc.index_in(pc.unique(ranked)[:SHOWN], ranked).to_numpy()].tolist()
        return [
            Candidate(
                (float(scores[index]), int(places[rows[index]]), index),
                identities[index].as_py(),
                Picture.of(images[index].as_py()),
            )
            for index in firsts
        ]

    shortlists = {("spared", problem): shortlist(problems.is_null(), margin) for problem, margin in margins.items()}
    for problem in filter(None, counts):
        shortlists["dropped", problem] = shortlist(
            pc.equal(problems, problem), -margins.get(problem, np.zeros(len(images)))
        )
    return counts, shortlists


_JPEG_DISCOUNT = 5  # JPEG decodes straight to a smaller size


class Size(NamedTuple):
    encode: Callable[[bytes], bytes]
    showings: int  # the page holds a picture's bytes each time that it shows it
    pixels: int  # to decode
    pictures_per_task: int


def _webp(data: bytes, side: int, most_bytes: int, quality: int) -> bytes:
    size = open_image(data).size
    image = load_image(data, max(1, side * min(size) // max(size)))
    while True:
        image.thumbnail((side, side), Image.Resampling.HAMMING)
        image.save(file := io.BytesIO(), "WEBP", quality=quality, method=0)
        if file.tell() <= most_bytes:
            return file.getvalue()
        side = int(max(image.size) * 0.95 * (most_bytes / file.tell()) ** 0.5)


SMALL = Size(partial(_webp, side=512, most_bytes=32_000, quality=40), 200, 60_000_000, 32)
# For pages and screenshots.
READABLE = Size(partial(_webp, side=1100, most_bytes=80_000, quality=25), 48, 200_000_000, 8)


def make_thumbnails(
    runner: Runner, output: str, groups: Iterable[Sequence[Picture]], size: Size = SMALL
) -> dict[str, str | None]:
    """By location. None for an image that has gone or cannot be decoded; nothing for one beyond the budget."""
    tasks = list(batches(_affordable(groups, size), lambda _: 1, size.pictures_per_task))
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
        return "data:image/webp;base64," + base64.b64encode(size.encode(storage.read(path))).decode()
    except Exception:  # Pillow raises a dozen unrelated types on bad data, and no picture is worth a run.
        return None
