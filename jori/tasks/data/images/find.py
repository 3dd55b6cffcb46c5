"""From image references to facts about the images, never leaving the root."""

import errno
import functools
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from stat import S_ISLNK, S_ISREG
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from jori.infra import storage
from jori.infra.storage.local import describe
from jori.tasks.data.images.check import MAX_BYTES, check_image, is_cut_and_padded
from jori.tasks.data.images.near_copies import fingerprint_image

ANYWHERE = "/"  # the root under which any absolute location lies, local or remote
_LONGEST_PATH_BYTES = 1024
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class ImageInfo(NamedTuple):
    """What was seen of an image. Without a `stamp` it was not found, and is looked for again in the next run."""

    location: str | None = None
    hash: str | None = None
    width: int | None = None
    height: int | None = None
    problem: str | None = None
    stamp: str | None = None
    fingerprint: bytes | None = None  # these two only on request, since they take a decode
    contrast: float | None = None

    def basic_fields(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-2], self, strict=False))


def inspect_image(content: bytes, location: str | None = None, stamp: str | None = None) -> ImageInfo:
    """An image that has no location of its own gets one under OUTPUT, by its content."""
    if len(content) > MAX_BYTES:
        return _too_large(stamp)
    width, height, extension, problem = check_image(content)
    digest = xxhash.xxh3_128_hexdigest(content)
    location = location or (None if problem else stored_location(digest, extension))
    return ImageInfo(location, digest, width, height, problem, stamp or digest)


def with_fingerprint(info: ImageInfo, content: bytes) -> ImageInfo:
    """A decode may show damage that the check of the file's structure did not."""
    if info.problem:
        return info
    if not is_cut_and_padded(content) and (found := fingerprint_image(content)):
        return info._replace(fingerprint=found.data, contrast=found.contrast)
    return info._replace(problem="broken")


def stored_location(digest: str, extension: str) -> str:
    return f"images/{digest[:2]}/{digest}.{extension}"


def _too_large(stamp: str | None) -> ImageInfo:
    return ImageInfo(problem=f"over_{MAX_BYTES >> 20}_mib", stamp=stamp or "")


def store_image(output: str, location: str, content: bytes) -> None:
    stored = storage.stat(f"{output}/{location}")
    if stored is None or stored.size != len(content):
        storage.write(f"{output}/{location}", content)


def locate_files(root: str, references: Collection[str]) -> dict[str, storage.File | str]:
    """Each file, or the problem with finding it."""
    stat = storage.stat if storage.is_remote(root) or root == ANYWHERE else _confined_stat(root)

    def locate(reference: str) -> storage.File | str:
        for spelling in _spellings(reference):
            path = _under(root, spelling)
            try:
                file = stat(path) if path else None
            except _LeavesRoot:
                path = None
            if not path:
                return "outside_root"
            if file:
                return file
        return "missing"

    return dict(zip(references, storage.overlapped(_store_of(root, references), locate, references), strict=True))


def locate_rows(table: pa.Table) -> pa.Table:
    """Adds the `path`, `file` (with its stamp) and `image_problem` of each row's one image, under its `image_root`."""
    roots, images = table["image_root"].to_pylist(), table["images"].to_pylist()
    named = [(root, paths[0]) if paths else None for root, paths in zip(roots, images, strict=True)]
    by_root = defaultdict(set)
    for root, reference in filter(None, named):
        by_root[root].add(reference)
    found: dict[tuple[str, str] | None, tuple[str | None, ...]] = {None: (None, None, None)}
    for root, references in by_root.items():
        for reference, file in locate_files(root, references).items():
            if isinstance(file, str):
                found[root, reference] = None, f"{root}/{reference} {file}", file
            else:
                problem = _too_large(None).problem if file.size > MAX_BYTES else None
                found[root, reference] = file.path, f"{file.path} {file.stamp}", problem
    for place, name in enumerate(("path", "file", "image_problem")):
        table = table.append_column(name, pa.array([found[key][place] for key in named], pa.string()))
    return table


def find_files(
    root: str, references: Collection[str], known: Mapping[str, ImageInfo], fingerprints: bool = False
) -> dict[str, ImageInfo]:
    """A file that has not changed since it was `known` is not opened again."""

    def inspect(reference: str) -> ImageInfo:
        if isinstance(file := located[reference], str):
            return ImageInfo(problem=file)
        before = known.get(reference)
        is_same_path = before and storage.unpinned(before.location or "") == storage.unpinned(file.path)
        if before and is_same_path and before.stamp == file.stamp:
            return before._replace(location=file.path)
        if file.size > MAX_BYTES:
            return _too_large(file.stamp)
        content = storage.read(file.path)
        info = inspect_image(content, file.path, file.stamp)
        return with_fingerprint(info, content) if fingerprints else info

    located = locate_files(root, references)
    return dict(zip(references, storage.overlapped(_store_of(root, references), inspect, references), strict=True))


def _store_of(root: str, references: Collection[str]) -> str:
    return max(references, default=root) if root == ANYWHERE else root


def _spellings(reference: str) -> Collection[str]:
    """Exports and archives escape names, or store Hangul decomposed, where the reference does not."""
    if "\0" in reference or "%00" in reference or len(reference.encode()) > _LONGEST_PATH_BYTES:
        return ()
    plain = unquote(reference).replace("\\", "/")
    if plain == reference and plain.isascii():
        return (reference,)
    return dict.fromkeys([reference, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)])


def _under(root: str, reference: str) -> str | None:
    if root == ANYWHERE:
        return storage.resolve("", reference)
    if prefix := next(filter(reference.startswith, (f"{root}/", f"{storage.unpinned(root)}/")), None):
        reference = reference.removeprefix(prefix)
    relative = posixpath.normpath(reference)
    if relative.startswith(("/", "../")) or relative == ".." or "://" in reference:
        return None
    return f"{root}/{relative}"


class _LeavesRoot(Exception):
    pass


def _confined_stat(root: str) -> Callable[[str], storage.File | None]:
    real_root = os.path.realpath(root).rstrip("/") + "/"

    @functools.cache
    def stays_inside(path: str) -> bool:
        if len(path) <= len(root):
            return True
        if not os.path.islink(path) and stays_inside(path.rpartition("/")[0]):  # noqa: PTH114
            return True
        return f"{os.path.realpath(path)}/".startswith(real_root)

    def stat(path: str) -> storage.File | None:
        if not stays_inside(path.rpartition("/")[0]):
            raise _LeavesRoot
        try:
            status = os.lstat(path)
            if S_ISLNK(status.st_mode):
                if not stays_inside(path):
                    raise _LeavesRoot
                status = Path(path).stat()
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return None
            raise
        return describe(path, status) if S_ISREG(status.st_mode) else None

    return stat


_TRIED_IMAGES = 16


def best_root(roots: Sequence[str], references: Sequence[str]) -> str | None:
    """The first that has the most of these images, if any has one."""
    distinct = list(dict.fromkeys(references))
    tried = distinct[:: max(len(distinct) // _TRIED_IMAGES, 1)]
    best, most = None, 0
    for root in dict.fromkeys(roots):
        found = sum(not isinstance(file, str) for file in locate_files(root, tried).values())
        if found > most:
            best, most = root, found
        if found == len(tried):
            break
    return best
