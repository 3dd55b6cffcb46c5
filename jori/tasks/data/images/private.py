"""Images as the interleaved flow stores them: with no metadata, and under a name that says nothing of anyone.

The flows that ask models store images as they came, since their replies go by an image's bytes.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

import xxhash

from jori.infra import storage
from jori.tasks.data.images.find import (
    ImageInfo,
    find_files,
    inspect_image,
    locate_files,
    store_image,
    stored_location,
    with_fingerprint,
)
from jori.tasks.data.images.formats import MAX_BYTES, image_orientation, open_image, sniff_format
from jori.tasks.data.images.load import clean_image
from jori.tasks.data.images.metadata import strip_metadata
from jori.tasks.data.pii.references import holds_personal_data

_MAY_STATE_ORIENTATION = (b"Exif", b"EXIF", b"eXIf", b"exif", b"adobe")


def stripped(content: bytes) -> bytes:
    """A JPEG, PNG or WebP keeps its encoded pixels and its orientation. Another format with metadata becomes a PNG."""
    try:
        if sniff_format(content) in ("jpg", "png", "webp"):
            with suppress(ValueError):
                return _with_orientation_only(content)
        elif not _has_metadata(content):
            return content
        return clean_image(content)[0]
    except MemoryError:
        raise
    except Exception:  # Damage that the check of its structure cannot see. No export takes such an image.
        return content


def _with_orientation_only(content: bytes) -> bytes:
    bare = strip_metadata(content)
    # Pillow decodes a PNG to look for its orientation.
    if len(bare) == len(content) or not any(mark in content for mark in _MAY_STATE_ORIENTATION):
        return bare
    orientation = image_orientation(open_image(content))
    return bare if orientation == 1 else strip_metadata(content, orientation)


def _has_metadata(content: bytes) -> bool:
    image = open_image(content)
    return image.format == "TIFF" or b"XMP DataXMP" in content or bool(image.info.keys() & {"exif", "xmp", "comment"})


def inspect_stripped(content: bytes, stamp: str | None = None) -> tuple[ImageInfo, bytes]:
    """The verdict is on the file as it came. The hash and the location are those of the bytes that are returned."""
    info = inspect_image(content, stamp=stamp)
    if info.problem or (bare := stripped(content)) == content:
        return info, content
    digest = xxhash.xxh3_128_hexdigest(bare)
    return info._replace(location=stored_location(digest, sniff_format(bare)), hash=digest), bare


def store_stripped(output: str, content: bytes, stamp: str | None) -> ImageInfo:
    info, bare = inspect_stripped(content, stamp)
    if info.location:
        store_image(output, info.location, bare)
    return info


def find_files_privately(
    output: str, root: str, references: Collection[str], known: Mapping[str, ImageInfo], fingerprints: bool = False
) -> dict[str, ImageInfo]:
    """Like `find_files`, but an image whose path holds personal data is copied into OUTPUT, and named by its hash."""
    personal = dict.fromkeys(name for name in references if holds_personal_data(name.removeprefix(f"{root}/")))
    infos = find_files(root, [name for name in references if name not in personal], known, fingerprints)

    def copy(reference: str) -> ImageInfo:
        if isinstance(file := located[reference], str):
            return ImageInfo(problem=file)
        before = known.get(reference)
        if before and before.stamp == file.stamp and (before.problem or storage.stat(f"{output}/{before.location}")):
            return before
        content = storage.read(file.path, 0, min(file.size, MAX_BYTES + 1) or -1)
        info = store_stripped(output, content, file.stamp)
        return with_fingerprint(info, content) if fingerprints else info

    located = locate_files(root, personal)
    return infos | dict(zip(personal, storage.overlapped(root, copy, personal), strict=True))
