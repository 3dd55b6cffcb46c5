import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.load import clean_image, load_image, thumbnail

# pytest puts its own warning filters in place of jori's.
pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

RED, BLUE, GREY, BLACK, WHITE = (200, 30, 30), (30, 30, 200), (128, 128, 128), (0, 0, 0), (255, 255, 255)


def halves(mode, left, right, size=(64, 32)):
    image = Image.new(mode, size, left)
    image.paste(Image.new(mode, size, right), (size[0] // 2, 0))
    return image


def encode(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def palette(*colours):
    image = halves("P", 0, 1)
    image.putpalette([channel for colour in colours for channel in colour])
    return image


def animation(format):
    later = [Image.new("RGB", (64, 32), colour) for colour in ("green", "yellow")]
    return encode(halves("RGB", RED, BLUE), format, save_all=True, append_images=later)


def raw_png(depth, colour_type, row, transparent, size=(64, 32)):
    """A PNG of a kind that Pillow cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0),
        b"tRNS" + transparent,
        b"IDAT" + zlib.compress((b"\0" + row) * 32),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def grey_press_profile():
    """An ICC profile for a press that prints cyan as black, and has no other ink."""
    identity, ramp = struct.pack(">9i", *(65_536 * (n % 4 == 0) for n in range(9))), bytes(range(256))
    lab_corners = bytes((255, 128, 128)) * 8 + bytes((0, 128, 128)) * 8
    table = b"mft1" + bytes(4) + bytes((4, 3, 2, 0)) + identity + ramp * 4 + lab_corners + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


COLOURED = halves("RGB", RED, BLUE)
CYAN_INK = halves("CMYK", (118, 0, 0, 0), (255, 0, 0, 0))

# Each file, and the colours of its left and right halves.
PLAIN = {
    "jpg-rgb": (encode(COLOURED, "JPEG"), RED, BLUE),
    "jpg-grey": (encode(halves("L", 0, 128), "JPEG"), BLACK, GREY),
    "jpg-upright-exif": (encode(COLOURED, "JPEG", exif=exif(1)), RED, BLUE),
    "jpg-damaged-exif": (encode(COLOURED, "JPEG", exif=b"Exif\0\0junk"), RED, BLUE),
    "png-palette": (encode(palette(RED, BLUE), "PNG"), RED, BLUE),
    "png-1-bit": (encode(halves("1", 0, 1), "PNG"), BLACK, WHITE),
    "png-opaque-alpha": (encode(COLOURED.convert("RGBA"), "PNG"), RED, BLUE),
    "webp-rgb": (encode(COLOURED, "WEBP"), RED, BLUE),
}
TRICKY = {
    "jpg-cmyk": (encode(COLOURED.convert("CMYK"), "JPEG"), RED, BLUE),
    "jpg-cmyk-profile": (encode(CYAN_INK, "JPEG", icc_profile=grey_press_profile()), GREY, BLACK),
    "jpg-cmyk-damaged-profile": (encode(COLOURED.convert("CMYK"), "JPEG", icc_profile=b"junk"), RED, BLUE),
    "jpg-upside-down": (encode(COLOURED, "JPEG", exif=exif(3)), BLUE, RED),
    "jpg-mpo": (animation("MPO"), RED, BLUE),
    "png-grey-alpha": (encode(halves("LA", (128, 255), (0, 0)), "PNG"), GREY, WHITE),
    "png-lettering-rgba": (encode(halves("RGBA", (0, 0, 0, 255), (0, 0, 0, 0)), "PNG"), BLACK, WHITE),
    "png-lettering-palette": (encode(palette(BLACK, BLACK), "PNG", transparency=1), BLACK, WHITE),
    "png-palette-alphas": (encode(palette(BLACK, BLACK), "PNG", transparency=b"\x7f\0"), GREY, WHITE),
    "png-transparent-colour": (encode(COLOURED, "PNG", transparency=BLUE), RED, WHITE),
    "png-16-bit": (encode(halves("I;16", 200, 0x8000), "PNG"), BLACK, GREY),
    "png-16-bit-transparent": (encode(halves("I;16", 200, 0x8000), "PNG", transparency=200), WHITE, GREY),
    "png-48-bit-transparent": (raw_png(16, 2, bytes(192) + b"\x80\0" * 96, b"\x80\0" * 3), BLACK, WHITE),
    "png-4-bit-transparent": (raw_png(4, 0, bytes(16) + b"\x55" * 16, b"\0\5"), BLACK, WHITE),
    "png-animated": (animation("PNG"), RED, BLUE),
    "webp-alpha": (encode(halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP"), RED, WHITE),
    "webp-animated": (animation("WEBP"), RED, BLUE),
    "gif-animated": (animation("GIF"), RED, BLUE),
    "gif-transparent": (encode(palette(RED, BLUE), "GIF", transparency=1), RED, WHITE),
    "bmp-rgb": (encode(COLOURED, "BMP"), RED, BLUE),
    "avif-rgb": (encode(COLOURED, "AVIF"), RED, BLUE),
    "tiff-16-bit-big-endian": (encode(Image.frombytes("I;16B", (64, 32), b"\x80\0" * 2048), "TIFF"), GREY, GREY),
    "tiff-32-bit": (encode(halves("I", -5, 0x8000), "TIFF"), BLACK, GREY),
    "tiff-float": (encode(halves("F", float("nan"), 0.5), "TIFF"), BLACK, GREY),
    "tiff-lab": (encode(halves("RGB", RED, GREY).convert("LAB"), "TIFF"), RED, GREY),
}
SAMPLES = PLAIN | TRICKY


def assert_halves(image, left, right):
    assert image.mode == "RGB"
    colours = [image.getpixel((image.width * eighths // 8, image.height // 2)) for eighths in (1, 7)]
    np.testing.assert_allclose(colours, [left, right], atol=8)


@pytest.mark.parametrize("name", SAMPLES)
def test_files_are_kept_and_load_with_the_right_colours(name):
    data, left, right = SAMPLES[name]
    assert check_image(data).problem is None
    assert_halves(load_image(data), left, right)


@pytest.mark.parametrize("name", SAMPLES)
def test_thumbnails_are_small_jpegs_with_the_right_colours(name):
    data, left, right = SAMPLES[name]
    small = Image.open(io.BytesIO(thumbnail(data, 48)))
    assert (small.format, small.size) == ("JPEG", (48, 24))
    assert_halves(small, left, right)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_files_are_left_as_they_are_but_for_their_metadata(name):
    data = PLAIN["jpg-rgb" if name.endswith("exif") else name][0]
    assert clean_image(PLAIN[name][0]) == (data, name.split("-")[0])


@pytest.mark.parametrize("name", TRICKY)
def test_other_files_are_rewritten_for_naive_readers(name):
    data, left, right = TRICKY[name]
    cleaned, extension = clean_image(data)
    image = Image.open(io.BytesIO(cleaned))
    assert (extension, image.format) == (("jpg", "JPEG") if name.startswith("jpg") else ("png", "PNG"))
    assert getattr(image, "n_frames", 1) == 1
    assert_halves(image, left, right)
    assert clean_image(cleaned) == (cleaned, extension)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_once(format, orientation):
    noise = Image.frombytes("RGB", (30, 20), random.Random(0).randbytes(1800))
    data = encode(noise, format, exif=exif(orientation))
    image = load_image(data)
    assert image.size == check_image(data)[:2] == ((20, 30) if orientation >= 5 else (30, 20))
    assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
    assert ImageOps.exif_transpose(image).tobytes() == image.tobytes()


def test_a_sideways_jpeg_is_upright_everywhere():
    data = encode(halves("RGB", RED, BLUE, size=(300, 200)), "JPEG", exif=exif(6))
    cleaned, small = Image.open(io.BytesIO(clean_image(data)[0])), Image.open(io.BytesIO(thumbnail(data, 60)))
    assert (load_image(data).size, cleaned.size, small.size) == ((200, 300), (200, 300), (40, 60))
    for image in (load_image(data), cleaned, small):
        assert_halves(image.transpose(Image.Transpose.ROTATE_90), RED, BLUE)


@pytest.mark.parametrize(("size", "expected"), [((64, 32), (64, 32)), ((4000, 2), (100, 1))])
def test_thumbnails_neither_grow_nor_vanish(size, expected):
    assert Image.open(io.BytesIO(thumbnail(encode(Image.new("RGB", size), "JPEG"), 100))).size == expected


@pytest.mark.parametrize("function", [load_image, clean_image, lambda data: thumbnail(data, 16)])
def test_bad_files_raise(function):
    with pytest.raises(OSError, match="truncated"):
        function(PLAIN["jpg-rgb"][0][:-20])
    with pytest.raises(ValueError, match="not a JPEG"):
        function(encode(COLOURED, "EPS"))
    with pytest.raises(Image.DecompressionBombError):
        function(raw_png(8, 0, b"", b"\0\0", size=(30_000, 30_000)))


def test_real_files_load_at_their_checked_size(shared):
    files = [path.read_bytes() for path in sorted((shared / "data/interleaved/images").rglob("*")) if path.is_file()]
    images = [data for data in files if not check_image(data).problem]
    for data in random.Random(0).sample(images, 60):
        image = load_image(data)
        assert image.size == check_image(data)[:2]
        naive = Image.open(io.BytesIO(clean_image(data)[0])).convert("RGB")
        assert np.abs(np.asarray(naive, dtype=np.int16) - np.asarray(image)).mean() < 1
