"""Examining a screenshot, with Pillow as the oracle."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
import xxhash
from PIL import Image, ImageDraw, ImageFile

from jori.tasks.data.images.load import load_image
from jori.tasks.recipes.gui import png
from jori.tasks.recipes.gui.screenshot import examine
from tests.helpers import photo

PROFILES = ("ui-venus", "gta1", "qwen3-vl")


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def screen(size=(280, 168)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).rectangle((0, 0, size[0] // 3, size[1] // 4), fill="navy")
    for top in range(size[1] // 3, size[1], 14):
        ImageDraw.Draw(image).text((5, top), "Settings, 12 unread messages. " * 20, fill="red")
    return image


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def made_png(width, height, channels, packed, piece=8192):
    header = struct.pack(">IIBBBBB", width, height, 8, {3: 2, 4: 6}[channels], 0, 0, 0)
    pieces = [chunk(b"IDAT", packed[start : start + piece]) for start in range(0, len(packed), piece)]
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + b"".join(pieces) + chunk(b"IEND", b"")


def random_rows(rng, width, height, channels):
    """Any bytes are valid after a filter's number. Small ones make the ties that Paeth has to break."""
    rows = rng.integers(0, rng.choice([2, 4, 256]), (height, width * channels + 1), np.uint8)
    rows[:, 0] = rng.integers(0, 5, height)
    return rows.tobytes()


def facts(content):
    image = load_image(content)
    greys = np.asarray(image.convert("L"))
    shares = np.unique(greys, return_counts=True)[1] / greys.size
    spread = (pytest.approx(value) for value in (greys.std(), -(shares * np.log2(shares)).sum()))
    return xxhash.xxh3_128_hexdigest(content), *image.size, *spread, None


def difference(frame, image):
    """From Pillow's bicubic resize, in grey levels a pixel."""
    seen = Image.open(io.BytesIO(frame)).convert("RGB")
    return np.abs(np.asarray(seen, int) - np.asarray(image.resize(seen.size, Image.Resampling.BICUBIC))).mean()


@pytest.mark.parametrize("seed", range(60))
def test_the_own_decoder_gives_pillows_pixels(seed):
    rng = np.random.default_rng(seed)
    (width, height), channels = rng.integers(1, rng.choice([5, 150, 500]), 2).tolist(), 3 + seed % 2
    packed = zlib.compress(random_rows(rng, width, height, channels), seed % 3)
    content = made_png(width, height, channels, packed, int(rng.integers(20, 9000)))
    bands = [band.tobytes() for band in png.rgb_bands(content, png.packed_rows(content))]
    assert b"".join(bands) == load_image(content).tobytes()
    assert examine(content)[0] == facts(content)


def test_a_damaged_png_is_broken_only_if_pillow_says_so():
    rng, problems = random.Random(0), set()
    rows = random_rows(np.random.default_rng(0), 40, 30, 3)
    packed = zlib.compress(rows)
    whole = made_png(40, 30, 3, packed, 300)
    streams = [packed[:-4], packed[:-4] + bytes(4), packed + b"more", packed[:200]]
    streams += map(zlib.compress, [rows[:-1], rows[:-121], rows + rows, b"\x05" + rows[1:]])
    files = [made_png(40, 30, 3, stream) for stream in streams] + [whole[:end] for end in range(8, len(whole), 37)]
    for at in rng.choices(range(8, len(whole)), k=400):
        files.append(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
    for content in files:
        seen = examine(content)[0]
        problems.add(seen.problem)
        if seen.problem:
            with pytest.raises((OSError, SyntaxError, ValueError, Image.DecompressionBombError)):
                load_image(content)
        else:
            assert seen == facts(content)
    assert {None, "broken"} <= problems


def unusual_files():
    image, exif = screen(), Image.Exif()
    exif[0x0112] = 6
    clear = image.copy()
    clear.putalpha(Image.linear_gradient("L").resize(image.size))
    plain, turn = encoded(image), chunk(b"eXIf", exif.tobytes()[6:])
    return {
        "sideways JPEG": encoded(image, "JPEG", exif=exif),
        "sideways PNG": encoded(image, exif=exif),
        "turned after its pixels": plain[:-12] + turn + plain[-12:],
        "half transparent": encoded(clear),
        "a transparent colour": encoded(image, transparency=(0, 0, 128)),
        "a transparent palette entry": encoded(image.quantize(), transparency=1),
        "CMYK": encoded(image.convert("CMYK"), "JPEG"),
        "16 bits": encoded(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)),
        "animated": encoded(image, save_all=True, append_images=[image.rotate(180)]),
        "BMP": encoded(image, "BMP"),
    }


@pytest.mark.parametrize("name", unusual_files())
def test_an_unusual_file_is_seen_and_sent_as_jori_loads_it(name):
    content = unusual_files()[name]
    seen, frames = examine(content, ["gta1"])
    assert seen == facts(content)
    frame = frames[seen.width, seen.height]
    assert frame != content and difference(frame, load_image(content)) < 4


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGB"), ("PNG", "P"), ("JPEG", "RGB"), ("WEBP", "RGB")])
def test_a_plain_file_of_the_right_size_is_sent_as_it_is(format, mode):
    content = encoded(screen().convert(mode), format)
    frames = examine(content, PROFILES)[1]
    assert [size for size, frame in frames.items() if frame == content] == [(280, 168)] and len(frames) == 3


@pytest.mark.parametrize(
    ("size", "sizes"),
    [
        ((1920, 1080), {(1932, 1092), (1920, 1088)}),
        ((3840, 2160), {(2912, 1624), (3836, 2156), (3840, 2176)}),
    ],
)
def test_there_is_a_faithful_frame_for_each_distinct_size(size, sizes):
    image = screen(size)
    content = encoded(image, compress_level=1)
    frames = examine(content, PROFILES)[1]
    assert set(frames) == sizes and frames == examine(content, PROFILES)[1]
    for frame_size, frame in frames.items():
        assert Image.open(io.BytesIO(frame)).size == frame_size and difference(frame, image) < 4


@pytest.mark.parametrize(("format", "by_pillow"), [("PNG", 0), ("JPEG", 1)])
def test_a_screenshot_is_decoded_once(monkeypatch, format, by_pillow):
    content, decodings, load = encoded(screen(), format), [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decodings.extend(image.tile) or load(image))
    assert len(examine(content, PROFILES)[1]) == 3 and len(decodings) == by_pillow


def test_a_screen_under_either_threshold_gets_no_frames():
    content = encoded(screen())
    seen = examine(content)[0]
    assert examine(content, ["gta1"], (seen.std, seen.entropy))[1]
    for least in ((seen.std + 0.01, 0), (0, seen.entropy + 0.01)):
        assert examine(content, ["gta1"], least) == (seen, {})
    assert examine(encoded(Image.new("RGB", (50, 50), "teal")))[0][3:] == (0, 0, None)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "not_an_image"),
        (lambda: b"<html>Not found</html>", "not_an_image"),
        (lambda: photo()[:900], "broken"),
        (lambda: made_png(10_000, 10_000, 3, b"x"), "too_many_pixels"),
        (lambda: photo(2, 401, "PNG"), "extreme_aspect"),
        (lambda: photo() + bytes(64 << 20), "over_64_mib"),
    ],
)
def test_a_bad_image_gives_its_problem(make, problem):
    seen, frames = examine(make(), PROFILES)
    assert (seen.problem, seen.std, frames) == (problem, None, {})


@pytest.mark.parametrize("size", [(1, 1), (1, 200), (400, 2)])
def test_the_smallest_and_thinnest_screens_still_get_frames(size):
    frames = examine(photo(*size, "PNG"), PROFILES)[1]
    assert [Image.open(io.BytesIO(frame)).size for frame in frames.values()] == list(frames) != []


def test_real_screenshots_measure_as_with_pillow(shared):
    contents = [path.read_bytes() for path in (shared / "data/gui/images").iterdir()]
    assert contents and [examine(content)[0] for content in contents] == list(map(facts, contents))
