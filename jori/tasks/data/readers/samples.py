"""From --source to the files of a flow that takes any samples: captions, conversations, documents or bare images."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.storage import File
from jori.schemas.manifest import Manifest
from jori.tasks.data.images.find import ANYWHERE
from jori.tasks.data.readers import coco_captions, delimited
from jori.tasks.data.readers.formats import KNOWN_FILES, PACKED, format_of, is_image_file
from jori.tasks.data.readers.records import ImageFolder, Part
from jori.tasks.data.readers.sidecars import sidecars_of
from jori.tasks.data.readers.sources import (
    OTHER_DATA,
    Listing,
    Source,
    bundles,
    choose,
    is_housekeeping,
    list_source,
    reader_of,
    table_kind,
)

_KNOWN_FILES = f"images, .csv, .tsv, .json, {KNOWN_FILES}"
_TABLE = re.compile(rf"\.(csv|tsv)({PACKED})?$", re.IGNORECASE)
_TEXT = re.compile(r"\.(txt|caption|token)$", re.IGNORECASE)
# The layout of Hugging Face's `imagefolder`.
_METADATA, _FILE_NAMES = re.compile(r"(^|/)metadata\.(jsonl|csv|parquet)$"), r"(.*_)?file_names?"
_NUMBERED_TABLE = re.compile(r"(^|/)\d+\.parquet$")
_TRAIN_SPLIT, _TEST_SPLIT = (
    re.compile(f"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("train(ing)?", "test(ing)?|val(id(ation)?)?|dev|eval")
)
_MOST_TEXT_TABLES = 32  # any more are captions whose images have gone
_TRIED_IMAGES = 16


def find_samples(source: str, output: str) -> Source:
    """An OUTPUT's `kept`, any files that hold records, or else the images, with the captions that lie beside them."""
    if manifest := versions.manifest_if_output(storage.absolute(source)):
        return _kept_of(storage.absolute(source), manifest, output)
    listing = list_source(source, output, _is_readable, OTHER_DATA, _KNOWN_FILES)
    named = {listing.name(file): file for file in listing.files}
    images = {name: file for name, file in named.items() if is_image_file(name)}
    sidecars = _sidecars(images, named)
    beside = {name for names in sidecars.values() for name in names}
    repeats = _img2dataset_tables(named, beside)
    others = [file for name, file in named.items() if name not in images and name not in beside and name not in repeats]

    tables, left_out = _tables(listing, others, images)
    shards = [part for part in tables if format_of(part.names[0]) and not _is_weak(part)]
    is_captioned = 2 * len(sidecars) >= len(images) > 0
    is_glob = listing.given != listing.root  # which names the files that are meant
    if images and (not tables or (is_captioned and not shards and not any(map(_is_metadata, tables)))):
        held_out = set() if is_glob else _test_splits(images)
        images = {name: file for name, file in images.items() if name not in held_out}
        parts, read = _image_parts(images, sidecars, named), list(images.values())
        left_out += _files(tables)
    else:
        held_out = set() if is_glob else _test_splits([part.names[0] for part in tables])
        parts = [part for part in tables if part.names[0] not in held_out]
        read = _files(parts)
        left_out += [named[name] for name in beside]
    left_out += map(named.__getitem__, held_out)
    if not parts:
        raise listing._replace(unknown=sorted([*listing.unknown, *left_out])).nothing_to_read()
    warning = (
        f"Read {listing.some(read)} as the data, and left out {listing.some(sorted(left_out))}. "
        "To read those instead, name them with a glob."
    )
    return listing.source(parts, [warning] if left_out else [])


def _kept_of(source: str, manifest: Manifest, output: str) -> Source:
    if source == output:
        raise UserError(f"The source and the output are both {output}. Name another folder as the output.")
    if "kept" not in manifest.tables or not manifest.tables["kept"].rows:
        raise UserError(f"{source} holds a run of {manifest.flow} with no kept rows.")
    names = manifest.tables["kept"].files
    files = storage.overlapped(source, storage.stat, [f"{source}/{name}" for name in names])
    if not all(files):
        raise UserError(f"Files of the table `kept` have gone from {source}. Run its flow again.")
    parts = [
        Part("parquet", (name.split("/", 2)[2],), (file,)) for name, file in zip(names, files, strict=True) if file
    ]
    return Source(source, ANYWHERE, parts)


def _test_splits(names: Collection[str]) -> set[str]:
    """Beside a train split. All that a run keeps ends in one table, which would then leak them into training."""
    training = set(filter(_TRAIN_SPLIT.search, map(_place_of, names)))
    return (
        {name for name in names if _TEST_SPLIT.search(place := _place_of(name)) and place not in training}
        if training
        else set()
    )


def _place_of(name: str) -> str:
    """An image's own name may well be train.jpg or test.jpg."""
    return name.rpartition("/")[0] if is_image_file(name) else name


def _is_readable(name: str) -> bool:
    return bool(format_of(name) or is_image_file(name) or _TABLE.search(name) or _TEXT.search(name))


def _files(parts: Sequence[Part]) -> list[File]:
    return [file for part in parts for file in part.files]


def _is_metadata(part: Part) -> bool:
    return bool(_METADATA.search(part.names[0]))


def _is_weak(part: Part) -> bool:
    """A page, or a .json that is no list and so may be a tool's settings. It is the data only if nothing else is."""
    return part.kind == "posts" or (part.kind == "jsonl" and part.names[0].lower().endswith(".json"))


def _sidecars(images: dict[str, File], named: dict[str, File]) -> dict[str, list[str]]:
    """By image. A .json that is alone beside one of many images is more likely a table, and the image its preview."""
    if len(images) == len(named):
        return {}
    found = {image: endings for image in images if (endings := sidecars_of(image, named))}
    is_usual = 2 * len(found) >= len(images) and len(found) > 1
    return {image: [*endings.values()] for image, endings in found.items() if is_usual or endings.keys() != {"json"}}


def _img2dataset_tables(names: Iterable[str], sidecars: Iterable[str]) -> set[str]:
    """It writes a table of captions and URLs beside each numbered folder, also one whose downloads all failed."""
    folders = {posixpath.dirname(name) for name in sidecars}
    tables = {name for name in names if _NUMBERED_TABLE.search(name)} if folders else set()
    outputs = {posixpath.dirname(name) for name in tables if name.removesuffix(".parquet") in folders}
    return {name for name in tables if posixpath.dirname(name) in outputs}


def _image_parts(images: dict[str, File], sidecars: dict[str, list[str]], named: dict[str, File]) -> list[Part]:
    parts = bundles("image_files", images, sized=False)
    if not sidecars:
        return parts
    names = [(*part.names, *(name for image in part.names for name in sidecars.get(image, ()))) for part in parts]
    return [Part("sidecars", some, tuple(map(named.__getitem__, some))) for some in names]


def _tables(listing: Listing, files: Sequence[File], images: dict[str, File]) -> tuple[list[Part], list[File]]:
    """The parts that hold records, and the files left out that might have been meant as data."""
    chosen, left_out = choose([file for file in files if format_of(file.path)])
    texts = [file for file in files if not format_of(file.path) and not is_housekeeping(file.path)]
    if (images or texts) and all(is_housekeeping(file.path) for file in chosen):
        chosen = []
    if chosen and format_of(chosen[0].path) == "posts":
        parts = bundles("posts", {listing.name(file): file for file in chosen})
    else:
        kinds = storage.overlapped(listing.root, _kind, chosen)
        parts = [Part(kind, (listing.name(file),), (file,)) for kind, file in zip(kinds, chosen, strict=True)]
    has_coco = any(part.kind in ("coco", "coco_captions") for part in parts)
    parts = [part for part in parts if part.kind != "coco"]
    if has_coco and not parts and not texts and not images:
        raise UserError(f"The source {listing.given} has COCO annotations, but none with captions.")

    # A CSV beside other data is usually about that data.
    if all(map(_is_weak, parts)):
        parts = _delimited(listing, texts, needs_images=bool(images or parts)) or parts
    else:
        parts += _delimited(listing, [file for file in texts if _METADATA.search(file.path)], needs_images=True)

    parts = [part._replace(images=_image_folder(listing, part, images)) for part in parts]
    if has_coco and any(part.images for part in parts):  # people download all annotations, and the images of one split
        parts = [part for part in parts if part.images or part.kind != "coco_captions"]
    read = set(_files(parts))
    return sorted(parts, key=lambda part: part.names), [
        file for file in (*left_out, *chosen, *texts) if file not in read
    ]


def _kind(file: File) -> str:
    kind = table_kind(file) or reader_of(file)
    if kind == "jsonl" and re.search(rf"\.json({PACKED})?$", file.path, re.IGNORECASE):
        return {None: kind, True: "coco_captions", False: "coco"}[coco_captions.has_captions(file)]
    return kind


def _delimited(listing: Listing, files: Sequence[File], needs_images: bool) -> list[Part]:
    """A .txt is a table only if it has a column of images and another."""
    tables = [file for file in files if _TABLE.search(file.path) or file.path == listing.given]
    texts = [file for file in files if _TEXT.search(file.path)]

    def names_images(file: File) -> bool:
        try:
            dialect = delimited.sniff(file)
        except UserError:
            return bool(_TABLE.search(file.path))  # reading it says what is wrong
        return dialect.image_column is not None and len(dialect.names) > 1

    def with_images(some: list[File]) -> list[File]:
        return list(itertools.compress(some, storage.overlapped(listing.root, names_images, some)))

    if needs_images:
        metadata = [file for file in tables if _METADATA.search(file.path) and _has_file_names(file)]
        tables = metadata or with_images(tables)
    if not tables and len(texts) <= _MOST_TEXT_TABLES:
        tables = with_images(texts)
    return [Part("delimited", (listing.name(file),), (file,)) for file in tables]


def _has_file_names(file: File) -> bool:
    return any(re.fullmatch(_FILE_NAMES, name) for name in delimited.sniff(file).names)


def _image_folder(listing: Listing, part: Part, images: dict[str, File]) -> ImageFolder | None:
    """COCO and Flickr name an image without its folder, which is then the one that has the first images."""
    folder = part.names[0].rpartition("/")[0]
    if _is_metadata(part) and (part.kind != "delimited" or _has_file_names(part.files[0])):
        return ImageFolder(folder, _FILE_NAMES) if folder else None
    if not images or part.kind not in ("coco_captions", "delimited"):
        return None
    field, references = _first_images(part)
    if part.kind == "delimited" and any(reference in images for reference in references):
        return None
    endings = tuple(f"/{reference}" for reference in references)
    matches = (f"{listing.root}/{name}" for name in images if f"/{name}".endswith(endings))
    found = Counter(path.removesuffix(ending) for path in matches for ending in endings if path.endswith(ending))
    # Splits may number their images alike, so of equal folders the one nearest to the table wins.
    near = f"{listing.root}/{folder}/" if folder else "\0"
    split = set(re.findall("train|val|test", part.names[0]))
    best = max(
        found, key=lambda path: (f"{path}/".startswith(near), _has_any(path, listing, split), found[path]), default=""
    )
    # The path is absolute, so that it holds with any images.root above the images.
    return ImageFolder(storage.unpinned(best), re.escape(field)) if best else None


def _has_any(path: str, listing: Listing, words: set[str]) -> bool:
    return any(word in path[len(listing.root) :] for word in words)


def _first_images(part: Part) -> tuple[str, list[str]]:
    if part.kind == "coco_captions":
        return coco_captions.first_images(part.files[0], _TRIED_IMAGES)
    if (column := (dialect := delimited.sniff(part.files[0])).image_column) is None:
        return "", []
    field = dialect.names[column]
    rows = (record.fields for chunk in delimited.read_chunks(part, [0], 1 << 14) for record in chunk.records)
    cells = dict.fromkeys(str(row[field]).strip().removeprefix("./") for row in rows if isinstance(row, dict))
    return field, list(cells)[:_TRIED_IMAGES]
