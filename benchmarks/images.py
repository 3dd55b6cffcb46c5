"""The image stage beside a full Pillow decode, on one core: python -m benchmarks.images

Both sides start from a path. jori's side also confines it to the root, and hashes the file.
"""

import io
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from benchmarks.measuring import SHARED
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.find import find_files

DATA = SHARED / "data"
SETS = {
    "COCO photos": "coco/**/*.jpg",
    "GUI screenshots": "gui/**/*.png",
    "Mantis photos": "multi_image/**/*.*g",
    "blog JPEG": "interleaved/**/*.jpg",
    "blog PNG": "interleaved/**/*.[pP][nN][gG]",
    "blog WebP": "interleaved/**/*.webp",
}


def decodes(file: Path | io.BytesIO) -> bool:
    try:
        with Image.open(file) as image:
            image.load()
    except Exception:
        return False
    return True


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(name: str, paths: list[Path]) -> None:
    references = [str(path.relative_to(DATA)) for path in paths]
    ours = best_seconds(lambda: find_files(str(DATA), references, {})) * 1e3 / len(paths)
    theirs = best_seconds(lambda: [decodes(path) for path in paths]) * 1e3 / len(paths)
    files = [
        content[: round(len(content) * share)]
        for content in map(Path.read_bytes, paths)
        for share in (1, 0.9, 0.5, 0.1)
    ]
    same = sum((check_image(content).problem is None) == decodes(io.BytesIO(content)) for content in files)
    print(f"| {name} | {len(paths)} | {theirs:.2f} | {ours:.3f} | {theirs / ours:.0f}x | {same} of {len(files)} |")


if __name__ == "__main__":
    print("| images | files | Pillow, ms each | jori, ms each | lead | same verdict, whole and cut |")
    print("|---|---|---|---|---|---|")
    for name, pattern in SETS.items():
        compare(name, sorted(DATA.glob(pattern)))
