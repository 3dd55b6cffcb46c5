"""The search for near copies at growing sizes, in one process: python -m benchmarks.near_copies_scaling [COUNT...]

Fingerprints are made up, so that no file is needed per image. All paths name one small file, and so every comparison
succeeds: the time per comparison is that of a 64 x 48 image, and `copies` counts the thumbnails that agree.
Among different pictures and pages, one image in a hundred is a copy.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.exchange import gather, stash
from jori.infra.runner import InProcess
from jori.tasks.data.images.near_copies import GRID, LAYOUT
from jori.tasks.engine.near_copies import IMAGES, find_near_copies
from tests.pictures import encoded, scene

_ROWS_PER_INPUT = 25_000
_COPY_NOISE = 0.35  # in grey levels: the median of real copies
_TEMPLATE = np.random.default_rng(0).uniform(40, 215, GRID * GRID)
# How far each image's thumbnail is from the template, and the hash of row n.
SHAPES: dict[str, tuple[float, Callable[[int], int]]] = {
    "different pictures": (500, lambda n: n),
    "pages of one template": (4, lambda n: n),
    "one file": (0, lambda n: 0),
    "near copies of one picture": (_COPY_NOISE, lambda n: n),
}


def made_up(shape: str, rows: range, path: str) -> pa.Table:
    spread, hash_of = SHAPES[shape]
    fingerprints = np.zeros(len(rows), LAYOUT)
    fingerprints["width"], fingerprints["height"], fingerprints["high"] = 1024, 768, 255
    noise = np.random.default_rng(rows.start).standard_normal((len(rows), GRID * GRID))
    cells = _TEMPLATE + spread * noise
    if spread > _COPY_NOISE:
        cells[1::100] = cells[:-1:100] + _COPY_NOISE * noise[1::100]
    fingerprints["cells"] = cells.clip(0, 255).round()
    columns = [f"{hash_of(n):032x}" for n in rows], [path] * len(rows), [row.tobytes() for row in fingerprints]
    return pa.table(list(columns), schema=IMAGES)


def measure(shape: str, count: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        Path(path := f"{scratch}/image.jpg").write_bytes(encoded(scene(0, (64, 48)), "JPEG"))
        starts = range(0, count, _ROWS_PER_INPUT)
        inputs = [stash(scratch, made_up(shape, range(count)[n : n + _ROWS_PER_INPUT], path)) for n in starts]
        start = time.process_time()
        found = find_near_copies(InProcess(), scratch, inputs)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        originals = pa.concat_tables(map(gather, found))["original"]
        counts = f"{len(originals):,} | {pc.count_distinct(originals).as_py():,}"
    return f"| {shape} | {count:,} | {seconds:.1f} | {peak:,.0f} | {counts} |"


if __name__ == "__main__":
    print("| input | images | CPU seconds | peak MB | copies | originals |\n|---|---|---|---|---|---|")
    for shape in SHAPES:
        for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
            with ProcessPoolExecutor(1) as fresh:  # for a peak of its own
                print(fresh.submit(measure, shape, count).result(), flush=True)
