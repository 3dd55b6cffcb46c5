"""From --source to COCO's splits, files of rows or bundles of images, each with how it is to be read."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import orjson

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.images.find import best_root
from jori.tasks.data.readers.coco import first_images, is_coco
from jori.tasks.data.readers.formats import format_of, is_image_file
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Listing, Source, bundles, is_housekeeping, list_source, table_parts
from jori.tasks.data.readers.streams import open_stream
from jori.tasks.recipes.reasoning.opening import counts_in_pixels, open_rows

_KNOWN_FILES = "images (.jpg, .png, .tif, .webp, .bmp, .gif, .avif), COCO's .json, and .jsonl, .json or .parquet rows"
_OTHER_DATA = re.compile(r"\.(csv|tsv|txt|xml|xlsx?|arrow|tfrecord|hei[cf]|jp2|jxl|zip|7z|tar|tgz)$", re.IGNORECASE)
_JSON = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)
# `other` is for files that describe the images of instances and captions files again.
_COCO_NAME = re.compile(
    r"((instances|captions)_|(?P<other>person_keypoints|stuff|panoptic|image_info|lvis)_)?(?P<split>.*)"
)
_ANNOTATION_FOLDER = re.compile(r"(?<=[^/])/(annotations?|labels|data)$", re.IGNORECASE)
_FIRST_IMAGES = 100


class Reading(NamedTuple):
    """How a part is read. The part carries it in its `name`."""

    image_root: str
    in_pixels: bool | None  # None leaves it to each row


def reading_of(part: Part) -> Reading:
    return Reading(*orjson.loads(part.name))


def _read_as(part: Part, reading: Reading) -> Part:
    return part._replace(name=orjson.dumps(list(reading)).decode())


class _Opened(NamedTuple):
    part: Part
    lost: str | None = None  # a sentence, if none of its first images was found
    other_fields: list[str] | None = None  # if its rows name no image


def find_photo_files(source: str, output: str, settings: ReasoningSettings) -> Source:
    """Images are the data only where no annotations name them."""
    listing = list_source(source, output, _is_readable, _OTHER_DATA, _KNOWN_FILES)
    images = [file for file in listing.files if not format_of(file.path)]
    warnings: list[str] = []
    parts = _annotations(listing, images, settings.images.root and storage.absolute(settings.images.root), warnings)
    if not parts:
        if not images:
            raise listing.nothing_to_read()
        named = {listing.name(file): file for file in images}
        # The images are not opened, so their size does not count.
        parts = [_read_as(part, Reading(listing.root, None)) for part in bundles("image_files", named, sized=False)]
    return listing.source(parts, warnings)


def _is_readable(path: str) -> bool:
    return is_image_file(path) or format_of(path) in ("jsonl", "parquet")


def _annotations(listing: Listing, images: list[storage.File], root: str | None, warnings: list[str]) -> list[Part]:
    def leave_out(files: Sequence[storage.File], why: str) -> None:
        if files:
            warnings.append(f"Left out {listing.some(files)}: {why}")

    tables = [
        file
        for file in listing.files
        if format_of(file.path) and (file.path == listing.given or not is_housekeeping(file.path))
    ]
    # Downloaders and photo libraries write a .json beside each image: far too many to open.
    stems = {stem for file in images for stem in (file.path, file.path.rpartition(".")[0])} if tables else set()
    kinds = storage.overlapped(listing.root, partial(_kind, stems), tables)
    coco, rows, strays = (
        [file for file, own in zip(tables, kinds, strict=True) if own == kind] for kind in ("coco", "rows", "stray")
    )
    splits, repeats = _coco_splits(listing, coco)
    leave_out(repeats, "other annotation files describe the same images.")
    parts = splits + table_parts(listing._replace(files=rows))
    opened = storage.overlapped(listing.root, partial(_open, listing.root, root), parts)

    others = [one for one in opened if one.other_fields is not None]
    data = [one for one in opened if one.other_fields is None]
    if not data and not images:
        if odd := next((one for one in others if one.other_fields), None):
            raise UserError(
                f"{odd.part.names[0]} names no images. Its fields are: {', '.join((odd.other_fields or [])[:30])}. "
                "jori's own are image, and optionally id, caption and objects."
            )
        return [one.part for one in others]  # measuring says why they hold no records
    # A file that is empty or garbled may be one more shard, whose rows are then rejected.
    shards = [one for one in others if data and not one.other_fields]
    strays += [one.part.files[0] for one in others if one not in shards]
    leave_out(strays, "these are not COCO annotations, or rows with an `image`.")

    if data and all(one.lost for one in data):
        raise UserError(f"{data[0].lost} Set images.root to the folder that its paths start from.")
    # People download the annotations of all splits, and the images of one.
    absent = [one.part for one in data if one.lost and one.part.kind == "coco"]
    leave_out([file for part in absent for file in part.files], "their images were not found; see images.root.")
    return sorted((one.part for one in data + shards if one.part not in absent), key=lambda part: part.names)


def _kind(image_stems: set[str], file: storage.File) -> str:
    if not _JSON.search(file.path):
        return "rows"
    if _JSON.sub("", file.path) in image_stems:
        return "stray"
    if is_coco(file):
        return "coco"
    with open_stream(file) as stream:
        is_one_object = stream.readline(16).removeprefix(codecs.BOM_UTF8).strip() == b"{"
    return "stray" if is_one_object and image_stems else "rows"


def _coco_name(path: str) -> re.Match[str]:
    return _COCO_NAME.match(_JSON.sub("", path.rpartition("/")[2]))  # type: ignore[return-value]


def _coco_splits(listing: Listing, files: list[storage.File]) -> tuple[list[Part], list[storage.File]]:
    """A part for each split, and the files that would repeat its images."""
    main = [file for file in files if not _coco_name(file.path)["other"]]
    splits: dict[tuple[str, str], list[storage.File]] = defaultdict(list)
    for file in sorted(main or files, reverse=True):  # rows are numbered as in instances, not captions
        split = splits[file.path.rpartition("/")[0], _coco_name(file.path)["split"]]
        if main or not split:
            split.append(file)
    parts = [Part("coco", tuple(map(listing.name, split)), tuple(split)) for split in splits.values()]
    return parts, sorted(set(files).difference(*splits.values()))


def _open(source_root: str, given_root: str | None, part: Part) -> _Opened:
    opening = None if part.kind == "coco" else open_rows(part)
    images = opening.images if opening else first_images(part, _FIRST_IMAGES)
    paths = [image for image in images if isinstance(image, str)]
    folders = [given_root] if given_root else list(_folders_around(source_root, part.files[0].path))
    split = _coco_name(part.files[0].path)["split"]
    places = ("", f"/{split}", f"/images/{split}", f"/{split}/images", "/images", "/data")
    found = best_root([folder + place for folder in folders for place in places], paths)
    root = found or folders[0]
    part = _read_as(part, Reading(root, counts_in_pixels(part.names[0], opening, root) if opening else True))
    if opening and not opening.is_about_images:
        return _Opened(part, other_fields=opening.fields)
    if found or not paths or len(paths) < len(images):
        return _Opened(part)
    lost = f"None of the first images of {part.names[0]}, such as {paths[0]}, is under {root} or in the usual folders."
    return _Opened(part, lost)


def _folders_around(source_root: str, path: str) -> Iterator[str]:
    """From the file's folder up to the source's, and one further from a folder such as `annotations`."""
    top = _ANNOTATION_FOLDER.sub("", source_root)
    while len(path := path.rpartition("/")[0]) > len(top):
        yield path
    yield top
