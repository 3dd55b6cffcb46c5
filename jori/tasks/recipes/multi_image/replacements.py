"""Unrelated images for twins, by consistent hashing.

Some rows each offer one image to a pool, where it stands on a ring by its content. A twin takes the first that suits
after its own place on that ring. So a new shard changes only the twins that one of its images comes just after.
"""

import functools
import io
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import Image as Pillow

from jori.infra import cache, storage
from jori.schemas.multi_image import MultiImageSettings
from jori.schemas.tables import IMAGE
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.row_images import Image
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Reject, read_jpeg
from jori.tasks.recipes.multi_image.rows import Row, fractions, load_table

POOL_SIZE = 50_000
_POOL = pa.schema({"ring": pa.uint64(), "image": IMAGE, "beside": pa.list_(pa.string())})
_OFFERING = 0x5BD1E995
_MOST_TRIED, _MOST_DECODED = 64, 8
_SIDE = 16
_MIN_CORRELATION, _FLAT = 0.85, 2


def gather_pool(run: Run[MultiImageSettings], groups: Sequence[RowGroup]) -> "Pool":
    rows = run.settings.limit or sum(shard.rows for group in groups for shard in group.shards)
    offering = groups if run.settings.methods.replace_image else []
    offers = run.runner.map("replacements", partial(_offers, run.output, POOL_SIZE / rows), offering)
    pool = pa.concat_tables([_POOL.empty_table(), *offers])
    # An image that many rows offer stands there once, with the neighbours that it has in the first of them.
    pool = pool.append_column("key", pc.binary_join(pool["beside"], ""))
    location = pc.struct_field(pool["image"], "location")
    pool = pool.append_column("location", location).sort_by(
        [(name, "ascending") for name in ("ring", "key", "location")]
    )
    pool = pool.select(_POOL.names).take(np.unique(pool["ring"].to_numpy(), return_index=True)[1])
    return Pool(run.output, run.scratch, cache.put(run.scratch, "pool", "images", "", pool).name)


def _offers(output: str, share: float, group: RowGroup) -> pa.Table:
    table = load_table(output, group)
    table = table.filter(table["benchmark_overlap"].is_null())
    table = table.filter(fractions(table["draw"].to_numpy(), _OFFERING) < share)
    offers = []
    for draw, images in zip(table["draw"].to_pylist(), table["images"].to_pylist(), strict=True):
        if images and not any(image["problem"] for image in images):
            image = images[draw % len(images)]
            ring = xxhash.xxh3_64_intdigest(image["hash"].encode(), group.seed)
            offers.append({"ring": ring, "image": image, "beside": [other["hash"] for other in images]})
    return pa.Table.from_pylist(offers, _POOL)


@functools.lru_cache(1)
def _load(scratch: str, entry: str) -> pa.Table:
    """Once per worker."""
    return cache.get(scratch, entry)


class Pool(NamedTuple):
    output: str
    scratch: str
    entry: str

    def unrelated_to(self, row: Row, rng: Random) -> Image | None:
        """From a row that shares no image with this one, and no resized or re-encoded copy of any of its own."""
        table, hashes = _load(self.scratch, self.entry), set(row.hashes)
        first = int(np.searchsorted(table["ring"].to_numpy(), np.uint64(rng.getrandbits(64))))
        places = ((first + step) % len(table) for step in range(min(len(table), _MOST_TRIED)))
        others = (table["image"][at].as_py() for at in places if hashes.isdisjoint(table["beside"][at].as_py()))
        originals = [thumbnail for image in row.images if (thumbnail := self._thumbnail(image)) is not None]
        for image, _ in zip(others, range(_MOST_DECODED), strict=False):
            if (thumbnail := self._thumbnail(image)) is not None and not any(
                are_alike(thumbnail, old) for old in originals
            ):
                return image
        return None

    def _thumbnail(self, image: Image) -> np.ndarray | None:
        try:
            pixels = Pillow.open(io.BytesIO(read_jpeg(storage.resolve(self.output, image["location"]), 4 * _SIDE)))
        except Reject:
            return None
        return np.asarray(pixels.resize((_SIDE, _SIDE), Pillow.Resampling.BOX), np.float32)


def are_alike(thumbnail: np.ndarray, other: np.ndarray) -> bool:
    """Correlation finds a copy that is brighter or greyer too. Plain colours have none, and go by their values."""
    first, second = (grey - grey.mean() for grey in (thumbnail.mean(axis=2), other.mean(axis=2)))
    if min(first.std(), second.std()) < _FLAT:
        return bool(np.abs(thumbnail - other).mean() < _FLAT)
    return bool((first * second).mean() / (first.std() * second.std()) > _MIN_CORRELATION)
