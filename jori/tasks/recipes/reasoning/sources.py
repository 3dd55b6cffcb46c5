"""Finds COCO's splits, files of rows or bundles of images in the source, and reads them into PHOTOS."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.lenient_json import without_surrogates
from jori.infra.runner import batches
from jori.schemas.reasoning import ReasoningSettings
from jori.schemas.tables import LAST_IN_ANY_TIE
from jori.tasks.data.fields import as_id
from jori.tasks.data.images.find import best_root, inspect_image, store_image
from jori.tasks.data.readers.coco import first_images, is_coco
from jori.tasks.data.readers.formats import format_of, is_image_file
from jori.tasks.data.readers.records import BadRow, Part, Record
from jori.tasks.data.readers.sources import Listing, Source, bundles, is_housekeeping, list_source, table_parts
from jori.tasks.data.readers.streams import open_stream
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Reader
from jori.tasks.recipes.reasoning.layouts import counts_in_pixels, read_annotation, read_first_rows
from jori.tasks.recipes.reasoning.tables import PHOTOS

_KNOWN_FILES = "images (.jpg, .png, .tif, .webp, .bmp, .gif, .avif), COCO's .json, and .jsonl, .json or .parquet rows"
_OTHER_DATA = re.compile(r"\.(csv|tsv|txt|xml|xlsx?|arrow|tfrecord|hei[cf]|jp2|jxl|zip|7z|tar|tgz)$", re.IGNORECASE)
_JSON = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)
# `other` is for files that describe the images of instances and captions files again.
_COCO_NAME = re.compile(
    r"((instances|captions)_|(?P<other>person_keypoints|stuff|panoptic|image_info|lvis)_)?(?P<split>.*)"
)
_ANNOTATION_FOLDER = re.compile(r"(?<=[^/])/(annotations?|labels|data)$", re.IGNORECASE)
_FIRST_IMAGES, _ROWS_PER_BATCH = 100, 4096


class _ReadOptions(NamedTuple):
    """How a part is read. The part carries it in its `name`."""

    image_root: str
    in_pixels: bool | None  # None leaves it to each row


def _options_of(part: Part) -> _ReadOptions:
    return _ReadOptions(*orjson.loads(part.name))


def _with_options(part: Part, options: _ReadOptions) -> Part:
    return part._replace(name=orjson.dumps(list(options)).decode())


class _OpenedPart(NamedTuple):
    part: Part
    not_found: str | None = None  # a sentence, if none of its first images was found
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
        parts = [
            _with_options(part, _ReadOptions(listing.root, None)) for part in bundles("image_files", named, sized=False)
        ]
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
        [file for file, kind in zip(tables, kinds, strict=True) if kind == wanted]
        for wanted in ("coco", "rows", "stray")
    )
    splits, repeats = _coco_splits(listing, coco)
    leave_out(repeats, "other annotation files describe the same images.")
    parts = splits + table_parts(listing._replace(files=rows))
    opened = storage.overlapped(listing.root, partial(_open, listing.root, root), parts)

    others = [entry for entry in opened if entry.other_fields is not None]
    data = [entry for entry in opened if entry.other_fields is None]
    if not data and not images:
        if odd := next((entry for entry in others if entry.other_fields), None):
            raise UserError(
                f"{odd.part.names[0]} names no images. Its fields are: {', '.join((odd.other_fields or [])[:30])}. "
                "jori's own are image, and optionally id, caption and objects."
            )
        return [entry.part for entry in others]  # measuring says why they hold no records
    # A file that is empty or garbled may be entry more shard, whose rows are then rejected.
    shards = [entry for entry in others if data and not entry.other_fields]
    strays += [entry.part.files[0] for entry in others if entry not in shards]
    leave_out(strays, "these are not COCO annotations, or rows with an `image`.")

    if data and all(entry.not_found for entry in data):
        raise UserError(f"{data[0].not_found} Set images.root to the folder that its paths start from.")
    # People download the annotations of all splits, and the images of entry.
    absent = [entry.part for entry in data if entry.not_found and entry.part.kind == "coco"]
    leave_out([file for part in absent for file in part.files], "their images were not found; see images.root.")
    return sorted((entry.part for entry in data + shards if entry.part not in absent), key=lambda part: part.names)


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


def _open(source_root: str, given_root: str | None, part: Part) -> _OpenedPart:
    first_rows = None if part.kind == "coco" else read_first_rows(part)
    images = first_rows.images if first_rows else first_images(part, _FIRST_IMAGES)
    paths = [image for image in images if isinstance(image, str)]
    folders = [given_root] if given_root else list(_folders_around(source_root, part.files[0].path))
    split = _coco_name(part.files[0].path)["split"]
    subfolders = ("", f"/{split}", f"/images/{split}", f"/{split}/images", "/images", "/data")
    found = best_root([folder + subfolder for folder in folders for subfolder in subfolders], paths)
    root = found or folders[0]
    part = _with_options(
        part, _ReadOptions(root, counts_in_pixels(part.names[0], first_rows, root) if first_rows else True)
    )
    if first_rows and not first_rows.is_about_images:
        return _OpenedPart(part, other_fields=first_rows.fields)
    if found or not paths or len(paths) < len(images):
        return _OpenedPart(part)
    not_found = (
        f"None of the first images of {part.names[0]}, such as {paths[0]}, is under {root} or in the usual folders."
    )
    return _OpenedPart(part, not_found)


def _folders_around(source_root: str, path: str) -> Iterator[str]:
    """From the file's folder up to the source's, and one further from a folder such as `annotations`."""
    top = _ANNOTATION_FOLDER.sub("", source_root)
    while len(path := path.rpartition("/")[0]) > len(top):
        yield path
    yield top


def photo_reader(run: Run[ReasoningSettings]) -> Reader:
    parts = run.source.parts
    # Each task is sent these, and there may be thousands of bundles, all read alike.
    options_by_file = {part.names[0]: _options_of(part) for part in parts if part.kind != "image_files"}
    measure = partial(_measure, options_by_file, _options_of(parts[0]), run.output)
    settings = {part.names[0]: (part.name, run.output) for part in parts}
    return Reader(measure, _already_checked, settings, by_part=True)


def _already_checked(records: Iterator[Record]) -> None:
    """The first rows of every file were checked when it was found."""


def _measure(
    options_by_file: dict[str, _ReadOptions], bundle_options: _ReadOptions, output: str, records: Iterator[Record]
) -> pa.Table:
    rows = (_row(options_by_file.get(record.file, bundle_options), output, record) for record in records)
    tables = [pa.RecordBatch.from_pylist(batch, PHOTOS) for batch in batches(rows, lambda _: 1, _ROWS_PER_BATCH)]
    return pa.Table.from_batches(tables, PHOTOS).combine_chunks()


def _row(options: _ReadOptions, output: str, record: Record) -> dict[str, Any]:
    fields = record.fields
    id = fields.id if isinstance(fields, BadRow) else as_id(fields.get("id", fields.get("example_id")))
    origin = {"id": id and without_surrogates(id), "source_file": record.file, "source_row": record.row}
    try:
        return origin | _photo(options, output, fields)
    except BadRow as bad:
        unread = {"content_hash": LAST_IN_ANY_TIE, "image_root": options.image_root, "images": [], "in_pixels": False}
        return origin | unread | {"problem": bad.reason, "detail": bad.detail}


def _photo(options: _ReadOptions, output: str, fields: dict[str, Any] | BadRow) -> dict[str, Any]:
    if isinstance(annotation := read_annotation(fields), BadRow):
        raise annotation
    if annotation.objects and options.in_pixels not in (None, annotation.in_pixels):
        raise BadRow("invalid_box", "Its boxes are not on the scale of the file's: pixels, or 0 to 1.")
    root, image = options.image_root, annotation.image
    if isinstance(image, bytes):
        info = inspect_image(image)
        if not info.location:
            raise BadRow(str(info.problem), "The image that the row holds cannot be used.")
        store_image(output, info.location, image)
        root, image = output, info.location
    photo = {
        "images": [image],
        "caption": annotation.caption,
        "objects": annotation.objects,
        "in_pixels": annotation.in_pixels,
    }
    return photo | {"image_root": root, "content_hash": xxhash.xxh3_64_intdigest(orjson.dumps(photo))}
