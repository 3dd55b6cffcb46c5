"""The one way that bytes become pixels: the first frame, upright, in RGB, on white.

Bad data raises here. `check_image` is what sorts it out beforehand.
"""

import io
import math
from contextlib import suppress

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image, ImageCms

from jori.tasks.data.images.formats import SIDEWAYS, image_orientation, open_image, sniff_format
from jori.tasks.data.images.metadata import strip_metadata

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH_OFFSET = 24
Box = tuple[float, float, float, float]


def load_image(data: bytes, shorter_side: int | None = None) -> Image.Image:
    """Upright RGB pixels, with no metadata left that could turn or tint them again.

    With `shorter_side`, a JPEG may come at a half, a quarter or an eighth of its size, but no smaller than that.
    """
    size = open_image(data).size if shorter_side else (1, 1)
    return _upright_rgb(_decode(data, shorter_side and shorter_side * max(size) // min(size)))


def load_luma(data: bytes, side: int) -> tuple[Image.Image, Box, tuple[int, int]]:
    """Upright luma, reduced by up to 8 while both sides keep `side` pixels. A JPEG is decoded at that scale.

    Also gives the box that the picture fills, since the pixels of two edges may be partial, and its full size.
    """
    image = open_image(data)
    width, height = image.size
    factor = next(factor for factor in (8, 4, 2, 1) if min(width, height) >= factor * side or factor == 1)
    if image.format == "JPEG" and image.mode != "CMYK":
        image.draft("L", (width // factor, height // factor))
        factor = round(width / image.width)
        image.load()
        luma: Image.Image = image
    else:
        _load(image, data)
        is_opaque = image.mode in ("L", "RGB") and not image.has_transparency_data
        luma = (image if is_opaque else _to_rgb(image)).convert("L").reduce(factor)
    orientation = image_orientation(image)
    if orientation != 1:
        luma = luma.transpose(_TO_UPRIGHT[orientation])
    if orientation in SIDEWAYS:
        width, height = height, width
    left = luma.width - width / factor if orientation in (2, 3, 6, 7) else 0
    top = luma.height - height / factor if orientation in (3, 4, 7, 8) else 0
    return luma, (left, top, left + width / factor, top + height / factor), (width, height)


def thumbnail(data: bytes, side: int) -> bytes:
    """A JPEG that fits in a square of `side` pixels. A smaller image keeps its size."""
    image = _upright_rgb(_decode(data, draft_side=side))
    image.thumbnail((side, side))
    return _encode(image, "JPEG", quality=80)


def clean_image(data: bytes) -> tuple[bytes, str]:
    """Bytes, and their extension, that a bare `Image.open(...).convert("RGB")` reads as `load_image` does.

    They carry no metadata. The pixels are encoded again only if such a reader would get them wrong.
    """
    extension = sniff_format(data)
    image = _decode(data)
    if extension in ("jpg", "png", "webp") and _is_plain(image):
        with suppress(ValueError):
            return strip_metadata(data), extension
    # A JPEG has lost detail already, and would grow severalfold as a PNG.
    if extension == "jpg":
        return _encode(_upright_rgb(image), "JPEG", quality=95, subsampling=0), "jpg"
    return _encode(_upright_rgb(image), "PNG", compress_level=3), "png"


def _decode(data: bytes, draft_side: int | None = None) -> Image.Image:
    image = open_image(data)
    if draft_side is not None:
        scale = draft_side / max(image.size)
        image.draft(None, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    _load(image, data)
    return image


def _load(image: Image.Image, data: bytes) -> None:
    image.load()
    if image.format == "PNG" and "transparency" in image.info:
        _rescale_transparent_colour(image, depth=data[_PNG_DEPTH_OFFSET])


def _rescale_transparent_colour(image: Image.Image, depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the depth of the file."""
    colour = image.info["transparency"]
    if image.mode == "L" and colour < 2**depth:
        image.info["transparency"] = colour * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(channel >> 8 for channel in colour)


def _is_plain(image: Image.Image) -> bool:
    return (
        image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        and not getattr(image, "is_animated", False)
        and image_orientation(image) == 1
        and (not image.has_transparency_data or image.convert("RGBA").getchannel("A").getextrema() == (255, 255))
    )


def _upright_rgb(image: Image.Image) -> Image.Image:
    turn = _TO_UPRIGHT.get(image_orientation(image))
    rgb = _to_rgb(image)
    if turn is not None:
        rgb = rgb.transpose(turn)
    rgb.info = {}
    return rgb


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # A damaged profile leaves the plain formula below.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"):
                return converted
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(rgba, mask=rgba)
    return paper


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey down. Pillow would clip it at 255, and so turn nearly all of it white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
    else:
        # 32-bit values come with no range, so take the first usual one that holds them.
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0).clip(min=0)
        brightest = float(values.max())
        white = next((limit for limit in (1, 255, 65_535) if brightest <= limit), brightest)
        grey = (values * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _encode(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


_MAX_ASPECT = 200


def is_too_thin(width: int, height: int) -> bool:
    return not 0 < max(width, height) <= _MAX_ASPECT * min(width, height)


def smart_resize(width: int, height: int, factor: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Width first, unlike Qwen's own. The float operations keep their order, since another could move a side a step."""
    if is_too_thin(width, height):
        raise ValueError(f"{width}×{height} has an aspect ratio above {_MAX_ASPECT}")
    sides = (width, height)
    across, down = (max(1, round(side / factor)) for side in sides)
    area = across * down * factor**2
    if area > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        across, down = (max(1, math.floor(side / shrink / factor)) for side in sides)
    elif area < min_pixels:
        grow = math.sqrt(min_pixels / (width * height))
        across, down = (math.ceil(side * grow / factor) for side in sides)
    return across * factor, down * factor


def resized_jpeg(rgb: Image.Image, size: tuple[int, int]) -> bytes:
    """Bicubic, like Qwen's processors, at several times Pillow's speed. Colour is not subsampled, for small text."""
    resized, file = Image.new("RGB", size, None), io.BytesIO()
    Resizer().resize_pil(rgb, resized, ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom)))
    resized.save(file, "JPEG", quality=90, subsampling=0)
    return file.getvalue()
