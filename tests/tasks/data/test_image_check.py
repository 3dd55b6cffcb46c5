import io
import random
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageOps, PngImagePlugin

from jori.tasks.data.images import check
from jori.tasks.data.images.check import MAX_PIXELS, ImageFacts, check_image

# pytest puts its own warning filters in place of jori's.
pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

SIDEWAYS_XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def picture(mode="RGB", size=(61, 43), seed=0):
    noise = Image.frombytes("RGBA", (12, 9), random.Random(seed).randbytes(12 * 9 * 4)).resize(size)
    return noise if mode == "RGBA" else noise.convert("RGB").convert(mode)


def encode(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def animation(format, **options):
    return encode(picture(), format, save_all=True, append_images=[picture(seed=1), picture(seed=2)], **options)


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "camera"
    tags[0x0112] = orientation
    return tags.tobytes()


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(width, height, rows, interlace=0):
    packed = zlib.compress(rows)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlace))
    pixels = b"".join(png_chunk(b"IDAT", packed[start : start + 500]) for start in range(0, len(packed), 500))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + png_chunk(b"IEND", b"")


def interlaced_png():
    grey, width = picture("L").tobytes(), 61
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = [b"\0" + grey[y * width + x : (y + 1) * width : dx] for x, top, dx, dy in passes for y in range(top, 43, dy)]
    return raw_png(width, 43, b"".join(rows), interlace=1)


def png_with_text(key, text, **options):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if key.startswith("XML") else info.add_text)(key, text, **options)
    return encode(picture(), "PNG", pnginfo=info)


def before_png_end(chunk):
    data = encode(picture(), "PNG")
    return data[:-12] + chunk + data[-12:]


USUAL = {
    **{f"jpg-{mode}": encode(picture(mode), "JPEG") for mode in ("RGB", "L", "CMYK")},
    "jpg-progressive": encode(picture(), "JPEG", progressive=True),
    "jpg-restarts": encode(picture(), "JPEG", restart_marker_blocks=2, comment=b"\xff\xd9"),
    "jpg-thumbnail": encode(picture(), "JPEG", exif=exif(6) + encode(picture(size=(16, 8)), "JPEG")),
    "jpg-little-endian": encode(picture(), "JPEG", exif=exif(8, "<")),
    "jpg-padded": encode(picture(), "JPEG") + bytes(100),
    "jpg-stray-byte": encode(picture(), "JPEG") + b"\xb4",
    "jpg-mpo": animation("MPO"),
    **{f"png-{mode}": encode(picture(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "png-16-bit": encode(picture("L").convert("I;16"), "PNG"),
    "png-interlaced": interlaced_png(),
    "png-animated": animation("PNG"),
    "png-exif": encode(picture(), "PNG", exif=exif(5)),
    "png-late-exif": before_png_end(png_chunk(b"eXIf", exif(6)[6:])),
    "png-upright-xmp": png_with_text("XML:com.adobe.xmp", "<tiff:Orientation>1</tiff:Orientation>"),
    "webp-lossy": encode(picture(), "WEBP"),
    "webp-lossless": encode(picture(), "WEBP", lossless=True),
    "webp-alpha": encode(picture("RGBA"), "WEBP"),
    "webp-exif": encode(picture(), "WEBP", exif=exif(7)),
    "webp-animated": animation("WEBP"),
    "gif-still": encode(picture("P"), "GIF", comment=b"\0;"),
    "gif-transparent": encode(picture("P"), "GIF", transparency=0, interlace=False),
    "gif-animated": animation("GIF", loop=0),
}
UNUSUAL = {
    "jpg-xmp": encode(picture(), "JPEG", xmp=SIDEWAYS_XMP),
    "png-xmp": png_with_text("XML:com.adobe.xmp", SIDEWAYS_XMP.decode()),
    "png-packed-xmp": png_with_text("XML:com.adobe.xmp", SIDEWAYS_XMP.decode(), zip=True),
    "png-exif-as-text": png_with_text("Raw profile type exif", "\nexif\n0\n" + exif(6).hex(), zip=True),
    "webp-xmp": encode(picture(), "WEBP", xmp=SIDEWAYS_XMP),
    "bmp-plain": encode(picture(), "BMP"),
    "tiff-plain": encode(picture(), "TIFF"),
    "tiff-sideways": encode(picture(), "TIFF", compression="tiff_lzw", exif=exif(6)),
    "avif-plain": encode(picture(), "AVIF"),
    "avif-sideways": encode(picture(), "AVIF", exif=exif(6)),
}
SAMPLES = USUAL | UNUSUAL


def size_by_pillow(data):
    try:
        with Image.open(io.BytesIO(data)) as image:
            return ImageOps.exif_transpose(image).size
    except Exception:
        return None


def size_by_check(data):
    facts = check_image(data)
    return None if facts.problem else (facts.width, facts.height)


def cut_points(data, rng, count):
    """Random places, both ends, and just after everything that looks like the end of a file."""
    ends = [at + 2 for at in range(len(data)) if data[at : at + 2] in (b"\xff\xd9", b"\0;")]
    return sorted({*rng.sample(range(len(data)), count), *range(40), *range(len(data) - 24, len(data)), *ends})


@pytest.fixture
def decoded(monkeypatch):
    """The files that were handed to Pillow."""
    files, open_image = [], check.open_image
    monkeypatch.setattr(check, "open_image", lambda data: files.append(data) or open_image(data))
    return files


@pytest.mark.parametrize("name", SAMPLES)
def test_whole_files_get_their_format_and_upright_size(name, decoded):
    assert check_image(SAMPLES[name]) == (*size_by_pillow(SAMPLES[name]), name.split("-")[0], None)
    assert bool(decoded) == (name in UNUSUAL)


@pytest.mark.parametrize("name", SAMPLES)
def test_cut_files_get_pillows_verdict(name):
    data = SAMPLES[name]
    for cut in cut_points(data, random.Random(name), 60):
        assert size_by_check(data[:cut]) == size_by_pillow(data[:cut]), cut


@pytest.mark.parametrize("name", SAMPLES)
def test_files_with_a_foreign_tail_get_pillows_verdict(name):
    data, rng = SAMPLES[name], random.Random(name)
    # A WebP whose last few bytes were zeroed looks like one that ends on a flat area.
    last_cut = len(data) - (128 if name.startswith("webp") else 0)
    for cut in [len(data), last_cut, *rng.sample(range(last_cut), 20)]:
        for tail in (bytes(len(data) - cut), bytes(3), b"<!-- served in 3 ms -->\n", rng.randbytes(50)):
            assert size_by_check(data[:cut] + tail) == size_by_pillow(data[:cut] + tail), (cut, tail[:8])


def test_real_files_get_pillows_verdict_and_are_not_decoded(shared, decoded):
    folders = ("coco", "gui", "interleaved/images", "multi_image")
    paths = sorted(path for folder in folders for path in (shared / "data" / folder).rglob("*") if path.is_file())
    files = {path: path.read_bytes() for path in paths}
    sizes = {path: size_by_check(data) for path, data in files.items()}
    assert sum(size is not None for size in sizes.values()) > 300
    assert len(decoded) == 0

    rng = random.Random(0)
    for path, data in files.items():
        assert sizes[path] == size_by_pillow(data), path
        cut = rng.randrange(len(data))
        assert size_by_check(data[:cut]) == size_by_pillow(data[:cut]), (path, cut)


def test_half_a_jpeg_is_broken():
    data = encode(picture(size=(200, 200)), "JPEG")
    assert check_image(data[: len(data) // 2]).problem == "broken"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_size_follows_orientation(format, orientation):
    data = encode(picture(size=(30, 20)), format, exif=exif(orientation))
    assert size_by_check(data) == ((20, 30) if orientation >= 5 else (30, 20))


@pytest.mark.parametrize("block", [b"Exif\0\0junk", b"Exif\0\0MM\0*\0\0\xff\xff", exif(6)[:20], exif(99)])
def test_unreadable_exif_means_upright(block):
    assert size_by_check(encode(picture(), "JPEG", exif=block)) == (61, 43)


def test_damage_inside_a_png_is_found():
    data = bytearray(USUAL["png-RGB"])
    data[200:400] = bytes([0xFF]) * 200
    assert check_image(bytes(data)).problem == "broken"


def test_a_png_without_pixels_is_broken():
    assert check_image(USUAL["png-L"][:33] + png_chunk(b"IEND", b"")).problem == "broken"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'<svg xmlns="http://www.w3.org/2000/svg" width="99" height="99"/>',
        b"<!DOCTYPE html><title>404</title>",
        b"BMW dealers near you, and their opening hours",
        b"RIFF\x24\0\0\0WAVEfmt ",
        b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        *(encode(picture(), format) for format in ("EPS", "PPM", "ICO", "PCX")),
    ],
    ids=lambda data: repr(data[:8]),
)
def test_other_files_are_not_images(data, decoded):
    assert check_image(data) == ImageFacts(0, 0, "", "not_an_image")
    assert not decoded


def overwritten(name, position, replacement):
    return SAMPLES[name][:position] + replacement + SAMPLES[name][position + len(replacement) :]


BOMBS = {
    "png": raw_png(30_000, 30_000, bytes(100)),
    "jpg": overwritten("jpg-RGB", USUAL["jpg-RGB"].index(b"\xff\xc0") + 5, struct.pack(">HH", 30_000, 30_000)),
    "gif": overwritten("gif-still", 6, struct.pack("<HH", 30_000, 30_000)),
    "webp": overwritten("webp-lossy", 26, struct.pack("<HH", 16_000, 16_000)),
    "bmp": overwritten("bmp-plain", 18, struct.pack("<II", 9_000, 9_000)),
}


@pytest.mark.parametrize("extension", BOMBS)
def test_too_many_pixels_is_told_from_the_header(extension):
    for data in (BOMBS[extension], BOMBS[extension][:-13]):
        assert check_image(data)[2:] == (extension, "too_many_pixels")


def test_the_pixel_limit_is_inclusive():
    assert check_image(raw_png(10_000, MAX_PIXELS // 10_000, bytes(100))).problem != "too_many_pixels"
    assert check_image(raw_png(10_001, MAX_PIXELS // 10_000, bytes(100))).problem == "too_many_pixels"


def test_scrambled_files_never_raise_and_threads_agree():
    rng, files = random.Random(0), []
    for data in list(SAMPLES.values()) * 20:
        scrambled = bytearray(data)
        for _ in range(3):
            scrambled[rng.randrange(min(len(data), rng.choice((40, 200, 5000))))] = rng.choice((0, 1, 128, 255))
        files.append(bytes(scrambled))
    alone = [check_image(data) for data in files]
    assert {facts.problem for facts in alone} == {None, "broken", "not_an_image", "too_many_pixels"}
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(check_image, files)) == alone


def test_pillows_warnings_stay_silent():
    data = encode(picture(), "JPEG", exif=exif(6)[:20])
    with pytest.warns(UserWarning):
        Image.open(io.BytesIO(data)).getexif()
    script = "import sys, jori.tasks.data.images.check as c; print(c.check_image(sys.stdin.buffer.read()).problem)"
    result = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True)
    assert (result.stdout.strip(), result.stderr) == (b"None", b"")
