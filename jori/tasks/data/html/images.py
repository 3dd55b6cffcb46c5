"""The address of an image's full picture, wherever lazy loading has put it."""

import re
from itertools import islice
from typing import NamedTuple

from selectolax.lexbor import LexborNode

# Where a page loads images lazily, src holds a placeholder.
_LAZY = (
    *("data-orig-file", "data-lazy-src", "data-src", "data-original", "data-original-src", "data-actualsrc"),
    *("data-lazy", "data-lazyload", "data-lazy-load", "data-echo", "data-hi-res-src", "data-full-src", "data-img-src"),
    *("data-cfsrc", "data-pagespeed-lazy-src", "data-ezsrc", "lazy-src", "original", "zoomfile", "file"),
)
_SETS = ("data-lazy-srcset", "data-srcset", "srcset")
_CANDIDATE = re.compile(r"([^\s,](?:\S*[^\s,])?)(?:,+(?!\S)|\s+(?:(\d{1,6}(?:\.\d+)?)([wx]))?[^,]*|$)")
_PLACEHOLDER = re.compile(
    r"(?:img_|lazy[_-])?(?:blank|spacer|pixel|transparent|placeholder|loading|lazy|lazyload|1x1|clear|grey)\.(?:gif|png|svg)",
    re.IGNORECASE,
)
_PLACEHOLDER_CHARS = 400
_PIXEL_STYLE = re.compile(r"(?<![\w-])(?:width|height): ?[012](?:px|;|$)")
_PICTURE_FILE = re.compile(r"[^\s{\"?]{1,2000}\.(?:jpe?g|png|gif|webp|avif)(?:\?\S*)?", re.IGNORECASE)
_PIXELS = {"0", "1", "2", "0px", "1px"}


class Image(NamedTuple):
    source: str
    alt: str | None


def image_of(node: LexborNode, attributes: dict[str, str | None]) -> Image | None:
    """None for a tracking pixel, and for an image without an address."""
    values = {name: value.strip() for name, value in attributes.items() if value}
    lazy = next((values[name] for name in _LAZY if name in values and _is_address(values[name])), "")
    source = lazy or values.get("src", "")
    is_pixel = values.get("width") in _PIXELS and values.get("height", "1") in _PIXELS
    is_pixel = is_pixel or ("style" in values and len(_PIXEL_STYLE.findall(values["style"])) > 1)
    has_picture = bool(lazy) or (_is_address(source) and not is_pixel and not _is_placeholder(source))
    sets = [values[name] for name in _SETS if name in values]
    if (parent := node.parent) and parent.tag == "picture" and not (sets and has_picture):
        others = (child.attributes for child in islice(parent.iter(), 32) if child.is_element_node)
        sets += [text for other in others for name in _SETS if (text := other.get(name))]
    # A browser saves the one picture that it showed, beside the page.
    if sets and "data-orig-file" not in values and "_files/" not in source:
        width = values.get("width", "")
        shown = int(width) if width.isdecimal() and len(width) < 7 else 0
        size, address = max((found for text in sets for found in _candidates(text, shown)), default=(0, ""))
        if address and (not has_picture or size > max(shown, 1) or size == shown > 1):
            return Image(address, values.get("alt") or None)
    if not has_picture and not is_pixel:  # each script for lazy loading has an attribute of its own
        names = (name for name in values if name.startswith("data-") and _PICTURE_FILE.fullmatch(values[name]))
        source = next((values[name] for name in names if not _is_placeholder(values[name])), source)
    return Image(source, values.get("alt") or None) if source and (lazy or not is_pixel) else None


def is_decoration(image: Image, attributes: dict[str, str | None], is_small: bool) -> bool:
    """An icon, a spacer, or a placeholder that nothing replaces."""
    if image.source.startswith("data:"):
        return len(image.source) < _PLACEHOLDER_CHARS or image.source.startswith("data:image/svg")
    # The width and height of a lazy image may be those of its placeholder.
    return (is_small and attributes.keys().isdisjoint(_LAZY)) or _is_placeholder(image.source)


def _is_placeholder(source: str) -> bool:
    name = source.partition("?")[0].rpartition("/")[2]
    return bool(_PLACEHOLDER.match(name) or ("?" in source and _PLACEHOLDER.match(source.rpartition("/")[2])))


def _is_address(value: str) -> bool:
    return len(value) > 0 and not value.startswith(("data:", "{")) and value not in ("true", "false", "1", "0")


def _candidates(srcset: str, shown: int) -> list[tuple[float, str]]:
    """Addresses with their width, or with their density where the width is unknown."""
    return [
        (float(number) * (max(shown, 1) if unit == "x" else 1) if number else 0, address)
        for address, number, unit in _CANDIDATE.findall(srcset[:16384])
        if not address.startswith("data:")
    ]
