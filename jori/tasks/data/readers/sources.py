"""From --source to the files that a run reads."""

import codecs
import fnmatch
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.cache import ENTRY_NAME
from jori.infra.errors import UserError
from jori.infra.storage import File
from jori.infra.versions import ID_LENGTH
from jori.tasks.data.readers.formats import KNOWN_FILES, WARC, format_of
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.streams import open_stream

# What tools and repositories leave beside data. These never decide what a folder is, and go unread without a word.
_HOUSEKEEPING = re.compile(
    r"/((readme|licen[cs]e|changelog|contributing|code_of_conduct|notice|datasheet)([._-][\w-]+)?\.(md|markdown|html|txt)"
    r"|(package(-lock)?|[tj]sconfig|composer|vercel|search([_-]index)?|manifest|dataset_(infos?|dict)|state|sizes"
    r"|([^/]*_)?stats)\.json|(robots|requirements)\.txt)$",
    re.IGNORECASE,
)


# Browsertrix and ArchiveBox write these beside their archives.
_CRAWL_INDEX = re.compile(r"/(pages|extraPages|index)\.jsonl$")


def is_housekeeping(path: str) -> bool:
    return bool(_HOUSEKEEPING.search(path))


def choose(files: Sequence[File]) -> tuple[list[File], list[File]]:
    """The files to read, and those left out that might have been meant as data."""
    groups: dict[str | None, list[File]] = {kind: [] for kind in ("jsonl", "parquet", "webdataset", "posts", "json")}
    groups[WARC] = []
    for file in files:
        groups["json" if file.path.lower().endswith(".json") else format_of(file.path)].append(file)
    archives = groups["webdataset"]
    # img2dataset writes a table of each tar's captions and URLs beside it.
    stems = {file.path.rpartition(".")[0] for file in archives}
    tables = groups["jsonl"] + [file for file in groups["parquet"] if file.path.rpartition(".")[0] not in stems]
    if groups[WARC]:
        tables = groups[WARC] + [file for file in tables if not _CRAWL_INDEX.search(file.path)]
    posts, plain = ([file for file in groups[kind] if not is_housekeeping(file.path)] for kind in ("posts", "json"))

    shards = tables + archives
    if archives and (tables or posts or plain):
        from jori.tasks.data.readers.webdataset import holds_samples

        shards = tables + list(filter(holds_samples, archives))
    chosen = shards or (plain if len(plain) > len(posts) else groups["posts"]) or groups["json"]
    return sorted(chosen), sorted({*archives, *posts, *plain} - set(chosen))


_WILDCARD = re.compile(r"[*?\[]")
_JORI_TABLE = re.compile(rf"(^|/)versions/[0-9a-f]{{{ID_LENGTH}}}/|(^|/)cache/\w+/{ENTRY_NAME}$")
_NOT_THE_USERS = re.compile(r"(^|/)(__MACOSX|node_modules)/")
OTHER_DATA = re.compile(
    r"\.(csv|tsv|txt|xlsx?|xml|arrow|avro|orc|tfrecord|warc|wet|zip|7z|lz4|gz|zst|pdf|docx?|hwpx?|rst|adoc|ipynb|mhtml?)$",
    re.IGNORECASE,
)
_BUNDLE_FILES, _MAX_BUNDLE_FILES, _MAX_BUNDLE_BYTES = 128, 1024, 32 << 20


class Source(NamedTuple):
    given: str
    root: str  # the folder that names, and image paths, are relative to
    parts: list[Part]
    warnings: tuple[str, ...] = ()

    @property
    def stamps(self) -> dict[str, str]:
        return {name: file.stamp for part in self.parts for name, file in zip(part.names, part.files, strict=True)}


class Listing(NamedTuple):
    """What a file, a folder or a glob names."""

    given: str
    root: str
    files: list[storage.File]
    unknown: list[storage.File]  # they look like data, but of a kind that the flow does not read
    known_files: str  # the kinds that it does read, in words

    def name(self, file: storage.File) -> str:
        if re.search("[\ud800-\udfff]", file.path):
            spelling = file.path.encode(errors="surrogateescape")
            raise UserError(f"The file name {spelling!r} is not UTF-8. Rename the file.")
        return file.path[len(self.root) + 1 :]

    def some(self, files: Sequence[storage.File]) -> str:
        names = ", ".join(file.path[len(self.root) + 1 :].encode(errors="replace").decode() for file in files[:3])
        return f"{len(files):,} file{'s' * (len(files) > 1)} ({names}{', …' * (len(files) > 3)})"

    def nothing_to_read(self) -> UserError:
        has = f"has {self.some(self.unknown)}, but none" if self.unknown else "does not exist, or has no files"
        return UserError(f"The source {self.given} {has} that jori reads: {self.known_files}.")

    def source(self, parts: list[Part], warnings: Sequence[str]) -> Source:
        left_out = [f"Left out {self.some(self.unknown)}: jori reads {self.known_files}."] if self.unknown else []
        return Source(self.given, self.root, parts, (*warnings, *left_out))


def list_source(
    source: str, output: str, readable: Callable[[str], object], other_data: re.Pattern[str], known_files: str
) -> Listing:
    """The `readable` files, of which there is at least one. Whatever is in `output` is left out."""
    source = storage.absolute(source)

    def wanted(name: str) -> bool:
        return bool(readable(name) or other_data.search(name))

    if file := storage.stat(source):
        if not readable(source):
            raise UserError(f"{source} is not a kind of file that jori reads: {known_files}.")
        root, files = source.rpartition("/")[0], [file]
    else:
        root, files = source, _list(source, ["**"], output, wanted)
        # A bracket may be part of a folder's name, so the longest root that gives files is the one meant.
        first_star = len(re.split(r"[*?]", source)[0]) + 1
        roots = {source[: mark.start()].rpartition("/")[0] for mark in _WILDCARD.finditer(source, 0, first_star)}
        for shorter in sorted(roots, key=len, reverse=True):
            if not files:
                root, files = shorter, _list(shorter, source[len(shorter) + 1 :].split("/"), output, wanted)
    unknown = [file for file in files if not readable(file.path) and not is_housekeeping(file.path)]
    listing = Listing(source, root, [file for file in files if readable(file.path)], unknown, known_files)
    if not listing.files:
        raise listing.nothing_to_read()
    if root == output:
        raise UserError(f"The output cannot be the source's own folder, {root}. Name another, which may be inside it.")
    return listing


def find_source(source: str, output: str) -> Source:
    listing = list_source(source, output, format_of, OTHER_DATA, KNOWN_FILES)
    chosen, passed_over = choose(listing.files)
    if not chosen:
        raise listing.nothing_to_read()
    warnings = []
    if passed_over:
        warnings.append(
            f"Read {listing.some(chosen)} as the data, and left out {listing.some(passed_over)}. "
            "To read those instead, name them with a glob."
        )
    named = {listing.name(file): file for file in chosen}
    if format_of(chosen[0].path) == "posts":
        parts = bundles("posts", named)
    else:
        kinds = storage.overlapped(listing.root, reader_of, chosen)
        parts = [Part(kind, (name,), (file,)) for kind, (name, file) in zip(kinds, named.items(), strict=True)]
    return listing.source(parts, warnings)


def reader_of(file: File) -> str:
    """Only its first bytes tell how a WARC is compressed."""
    if (kind := str(format_of(file.path))) != WARC:
        return kind
    from jori.tasks.data.readers.warc import kind_of

    return kind_of(file)


def bundles(kind: str, named: dict[str, storage.File], sized: bool = True) -> list[Part]:
    most_bytes = _MAX_BUNDLE_BYTES if sized else math.inf
    return [Part(kind, names, tuple(map(named.__getitem__, names))) for names in _bundled_names(named, most_bytes)]


def _bundled_names(named: dict[str, storage.File], most_bytes: float) -> Iterator[tuple[str, ...]]:
    """A name's hash says whether a bundle ends with it, so a new file leaves the other bundles cached."""
    names: list[str] = []
    size = 0
    for name, file in named.items():
        if names and (size + file.size > most_bytes or len(names) == _MAX_BUNDLE_FILES):
            yield tuple(names)
            names, size = [], 0
        names.append(name)
        size += file.size
        if xxhash.xxh32_intdigest(name.encode()) % _BUNDLE_FILES == 0:
            yield tuple(names)
            names, size = [], 0
    if names:
        yield tuple(names)


def _list(root: str, pattern: list[str], output: str, is_data: Callable[[str], bool]) -> list[storage.File]:
    def wanted(name: str) -> bool:
        if not is_data(name) or _JORI_TABLE.search(name) or _NOT_THE_USERS.search(name):
            return False
        inside_output = f"{root}/{name}".startswith(f"{output}/") and not f"{root}/".startswith(f"{output}/")
        return not inside_output and _matches(name.split("/"), pattern)

    return storage.list_files(root, wanted, None if "**" in pattern else len(pattern))


def _matches(names: list[str], pattern: list[str]) -> bool:
    """As in a shell: * stays within one name, and ** crosses folders."""
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


_TABLE_FILES = ".jsonl and .json (also with .gz, .zst, .bz2 or .xz) and .parquet"
_NOT_TABLES = re.compile(r"\.(csv|tsv|xlsx?|arrow|avro|orc|tfrecord)$", re.IGNORECASE)
_SNIFFED_BYTES = 4096


def list_tables(source: str, output: str) -> Listing:
    return list_source(source, output, lambda name: format_of(name) in ("jsonl", "parquet"), _NOT_TABLES, _TABLE_FILES)


def find_tables(source: str, output: str) -> Source:
    listing = list_tables(source, output)
    if not (parts := table_parts(listing)):
        raise listing.nothing_to_read()
    return listing.source(parts, [])


def table_parts(listing: Listing) -> list[Part]:
    """A part for each file. A housekeeping file is one only if it is itself the source."""
    files = [file for file in listing.files if file.path == listing.given or not is_housekeeping(file.path)]
    kinds = storage.overlapped(listing.root, table_kind, files)
    return [Part(kind, (listing.name(file),), (file,)) for kind, file in zip(kinds, files, strict=True) if kind]


def table_kind(file: storage.File) -> str | None:
    if (kind := format_of(file.path)) != "jsonl":
        return kind if kind == "parquet" else None
    with open_stream(file) as stream:
        opening = stream.read(_SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    return "json_array" if opening.startswith(b"[") else "jsonl"
