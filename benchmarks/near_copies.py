"""Near-copy images beside imagehash and PDQ: python -m benchmarks.near_copies FOLDER...

Each folder holds one kind of image, or PDFs, whose pages are rendered. Every picture gets `--copies` changed copies.
The peers need `pip install imagehash pdqhash`. They get upright pixels on white, and an exhaustive search.
"""

import argparse
import io
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pypdfium2
import xxhash
from PIL import ExifTags, Image

from jori.infra.exchange import gather, stash
from jori.infra.runner import InProcess
from jori.tasks.data.images.load import load_image
from jori.tasks.data.images.near_copies import MIN_CONTRAST, fingerprint_image
from jori.tasks.engine.near_copies import IMAGES, find_near_copies

_PAGE_DPI, _MOST_PAGES = 100, 60
# The distances, in bits, at which each peer takes two hashes for one picture. 31 is PDQ's own recommendation.
PEERS = {"pHash = 0": ("phash", 0), "pHash ≤ 4": ("phash", 4), "PDQ ≤ 31": ("pdq", 31)}


def encoded(image: Image.Image, format: str, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, format, compress_level=1, method=2, **options)
    return file.getvalue()


def scaled(image: Image.Image, factor: float, filter: Image.Resampling) -> Image.Image:
    return image.resize((max(1, round(image.width * factor)), max(1, round(image.height * factor))), filter)


def sampled(image: Image.Image, factor: float) -> Image.Image:
    """Bilinear without antialiasing, as OpenCV resizes by default."""
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)


def turned_by_exif(image: Image.Image) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), "JPEG", quality=85, exif=exif)


def with_alpha(image: Image.Image) -> bytes:
    """White becomes transparent black."""
    rgba = np.array(image.convert("RGBA"))
    rgba[(rgba == 255).all(axis=2)] = 0
    return encoded(scaled(Image.fromarray(rgba), 0.8, Image.Resampling.BICUBIC), "PNG")


CHANGES: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG 90": lambda image: encoded(image, "JPEG", quality=90),
    "JPEG 50": lambda image: encoded(image, "JPEG", quality=50),
    "WebP 50": lambda image: encoded(image, "WEBP", quality=50),
    "3/4 size, WebP 80": lambda image: encoded(scaled(image, 0.75, Image.Resampling.BICUBIC), "WEBP", quality=80),
    "1/2 size, PNG": lambda image: encoded(scaled(image, 0.5, Image.Resampling.BILINEAR), "PNG"),
    "1/2 size, JPEG 50": lambda image: encoded(scaled(image, 0.5, Image.Resampling.LANCZOS), "JPEG", quality=50),
    "1/3 size, JPEG 75": lambda image: encoded(scaled(image, 1 / 3, Image.Resampling.BICUBIC), "JPEG", quality=75),
    "5/4 size, JPEG 75": lambda image: encoded(scaled(image, 1.25, Image.Resampling.BICUBIC), "JPEG", quality=75),
    "336 x 336, JPEG 75": lambda image: encoded(image.resize((336, 336)), "JPEG", quality=75),
    "3/5 size, aliased, JPEG 85": lambda image: encoded(sampled(image, 0.6), "JPEG", quality=85),
    "1/4 size, WebP 75": lambda image: encoded(scaled(image, 0.25, Image.Resampling.LANCZOS), "WEBP", quality=75),
    "turned by EXIF": turned_by_exif,
    "4/5 size, alpha": with_alpha,
}


class Picture(NamedTuple):
    path: Path
    kind: str
    source: int  # the number of the picture that it was made from, or its own
    change: str | None
    fingerprint: bytes
    hashes: dict[str, np.ndarray]  # the peers' bits


def read_folder(folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        if path.suffix != ".pdf":
            yield path.name, path.read_bytes()
            continue
        with suppress(pypdfium2.PdfiumError):
            for number, page in enumerate(itertools.islice(pypdfium2.PdfDocument(path), _MOST_PAGES), 1):
                yield f"{path.stem}-{number}.png", encoded(page.render(_PAGE_DPI / 72).to_pil(), "PNG")


def peer_hashes(content: bytes) -> dict[str, np.ndarray]:
    import imagehash
    import pdqhash

    image = load_image(content)
    return {"phash": imagehash.phash(image).hash.ravel(), "pdq": pdqhash.compute(np.asarray(image))[0].astype(bool)}


def make_pictures(folders: list[Path], copies: int, work: Path) -> list[Picture]:
    """Leaves out blank images, and those with the very pixels of an earlier one."""
    pictures: list[Picture] = []
    seen, changes = set(), itertools.cycle(CHANGES)
    for folder in folders:
        for name, content in read_folder(folder):
            fingerprint = fingerprint_image(content)
            if not fingerprint or fingerprint.contrast < MIN_CONTRAST:
                continue
            image, source = load_image(content), len(pictures)
            if (pixels := xxhash.xxh3_64_intdigest(image.tobytes())) in seen:
                continue
            seen.add(pixels)
            for change in (None, *itertools.islice(changes, copies)):
                changed, path = CHANGES[change](image) if change else content, work / f"{len(pictures)}-{name}"
                path.write_bytes(changed)
                data = fingerprint_image(changed).data
                pictures.append(Picture(path, folder.name, source, change, data, peer_hashes(changed)))
    return pictures


def search(pictures: list[Picture], numbers: list[int]) -> dict[int, int]:
    """The original of each copy among these pictures."""
    rows = [(str(number), str(pictures[number].path), pictures[number].fingerprint) for number in numbers]
    with tempfile.TemporaryDirectory() as scratch:
        table = pa.table(list(map(list, zip(*rows, strict=True))), schema=IMAGES)
        (found,) = find_near_copies(InProcess(), scratch, [stash(scratch, table)])
        return {int(row["hash"]): int(row["original"]) for row in gather(found).to_pylist()}


def compare(pictures: list[Picture]) -> None:
    """A copy is found if it ends in one group with its source. A source is mistaken if it does so with an earlier."""
    everything = range(len(pictures))
    sources = [number for number in everything if not pictures[number].change]
    copies = [number for number in everything if pictures[number].change]
    originals, firsts = search(pictures, list(everything)), {}
    group = [originals.get(number, number) for number in everything]
    found = {"jori": {number for number in copies if group[number] == group[pictures[number].source]}}
    mistaken = {"jori": {number for number in sources if firsts.setdefault(group[number], number) != number}}
    for peer, (name, most) in PEERS.items():
        bits = np.array([picture.hashes[name] for picture in pictures])
        found[peer] = {number for number in copies if (bits[number] != bits[pictures[number].source]).sum() <= most}
        mistaken[peer] = {
            number
            for place, number in enumerate(sources)
            if ((bits[sources[:place]] != bits[number]).sum(axis=1) <= most).any()
        }

    def print_table(title: str, numbers: list[int], field: str, hits: dict[str, set[int]], as_share: bool) -> None:
        def count(some: list[int] | set[int]) -> Counter[str]:
            return Counter(getattr(pictures[number], field) for number in some) + Counter(all=len(some))

        print(f"\n| {title} | images | {' | '.join(hits)} |\n|---|---|{'---|' * len(hits)}")
        for label, total in count(numbers).items():
            counts = [count(hit)[label] for hit in hits.values()]
            cells = [f"{part / total:.1%}" if as_share else str(part) for part in counts]
            print(f"| {label} | {total:,} | {' | '.join(cells)} |")

    print_table("copies found", copies, "kind", found, True)
    print_table("copies found", copies, "change", found, True)
    print_table("taken for a copy", sources, "kind", mistaken, False)
    print("\nTo look at, since a folder may hold real copies:")
    for number in sorted(mistaken["jori"]):
        print(f"- {pictures[number].path.name} and {pictures[firsts[group[number]]].path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        compare(make_pictures(arguments.folders, arguments.copies, Path(work)))
