"""Metadata leaves an image, and its pixels stay as they were encoded."""

import io
import random
import re
import struct
import zlib

import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from jori.schemas.conversations import CONVERSATIONS
from jori.tasks.data.images.load import clean_image, load_image, thumbnail
from jori.tasks.export.formats import FORMATS
from tests.helpers import photo
from tests.tasks.export.test_export import contents, conversation, export, version

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

SECRET = b"Gildong, 010-2345-6789"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">' + SECRET + b"</x:xmpmeta>"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def private_exif(orientation=1):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Artist: SECRET.decode(), ExifTags.Base.Orientation: orientation})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (37.0, 33.0, 59.0)})
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base.MakerNote: SECRET, ExifTags.Base.UserComment: SECRET})
    return exif


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(rng, mode="RGB"):
    size = rng.randint(1, 40), rng.randint(1, 40)
    return Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).convert(mode)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def jpeg_pair(rng):
    """A file without metadata, and the same pixels with plenty. So do the next two."""
    image = noise(rng, rng.choice(["RGB", "L"]))
    options = {"progressive": rng.random() < 0.5, "restart_marker_blocks": rng.choice([0, 1])}
    options |= {"icc_profile": rng.choice([None, PROFILE]), "keep_rgb": rng.random() < 0.3}
    plain = encoded(image, "JPEG", **options)
    if rng.random() < 0.3:
        frames = {"save_all": True, "append_images": [noise(rng)]}
        return plain, encoded(image, "MPO", exif=private_exif(), comment=SECRET, **frames, **options)
    if rng.random() < 0.3:
        return plain, encoded(image, "JPEG", exif=private_exif(), xmp=XMP, comment=SECRET, **options)
    extras = [
        segment(0xE1, private_exif().tobytes() + photo(8, 8)),  # with a thumbnail, which has an end marker
        segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP),
        segment(0xED, b"Photoshop 3.0\x008BIM\4\4\0\0" + struct.pack(">I", len(SECRET)) + SECRET),
        segment(0xE0, b"JFXX\0\x10" + photo(8, 8)),
        segment(rng.randint(0xE2, 0xEF), SECRET),
        b"\xff\xff" + segment(0xFE, SECRET + b"\xff\xd9\xff\xda"),
    ]
    # Before any table, frame or scan, also between the scans of a progressive file, and before the end.
    first = plain.index(PROFILE) + len(PROFILE) if PROFILE in plain else 2
    places = [2, *(match.start() for match in re.compile(rb"\xff[\xc0\xc2\xc4\xd9\xda\xdb]").finditer(plain, first))]
    marked = plain
    for place in sorted(rng.choices(places, k=6), reverse=True):
        extra = rng.choice(extras)
        marked = marked[:place] + extra + marked[place:]
    return plain, marked


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_pair(rng):
    image, info = noise(rng, rng.choice(["RGB", "RGBA", "L", "P", "1"])), PngImagePlugin.PngInfo()
    info.add_text("Author", SECRET.decode(), zip=rng.random() < 0.5)
    info.add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=rng.random() < 0.5)
    profile = rng.choice([None, PROFILE])
    marked = encoded(image, "PNG", pnginfo=info, exif=private_exif(), icc_profile=profile)
    late = [png_chunk(b"tEXt", b"Comment\0" + SECRET), png_chunk(b"prVt", SECRET), png_chunk(b"tIME", bytes(7))]
    return encoded(image, "PNG", icc_profile=profile), marked[:-12] + b"".join(rng.sample(late, 2)) + marked[-12:]


def webp_pair(rng):
    image, options = noise(rng), {"lossless": rng.random() < 0.5, "icc_profile": PROFILE}
    marked = encoded(image, "WEBP", exif=private_exif(), xmp=XMP, **options)
    unknown = b"NOTE" + struct.pack("<I", len(SECRET) + 1) + SECRET + b"!\0"
    place = rng.choice([30, len(marked)])
    body = marked[8:place] + unknown + marked[place:]
    return encoded(image, "WEBP", **options), b"RIFF" + struct.pack("<I", len(body)) + body


@pytest.mark.parametrize("make_pair", [jpeg_pair, png_pair, webp_pair])
def test_a_file_becomes_the_one_that_was_saved_without_metadata(make_pair):
    for seed in range(100):
        rng = random.Random(seed)
        plain, marked = make_pair(rng)
        marked += rng.choice([b"", b"\0\0\0\x18ftypmp42" + SECRET + rng.randbytes(500), photo(8, 8)])
        assert load_image(marked).tobytes() == load_image(plain).tobytes(), seed
        assert clean_image(marked)[0] == clean_image(plain)[0] == plain, seed


def test_the_thumbnail_in_a_jfif_header_goes():
    plain = photo(16, 16)
    assert clean_image(plain[:2] + segment(0xE0, plain[6:18] + b"\1\1abc") + plain[20:])[0] == plain


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_what_is_encoded_again_has_no_metadata_either(format, orientation):
    marked = encoded(noise(random.Random(0)), format, exif=private_exif(orientation), comment=SECRET, xmp=XMP)
    assert SECRET in marked
    for content in (clean_image(marked)[0], thumbnail(marked, 16)):
        assert SECRET not in content and not Image.open(io.BytesIO(content)).getexif()


@pytest.mark.parametrize("format", [*FORMATS, "trl", "verl"])
def test_no_format_exports_metadata(tmp_path, format):
    plain, marked = jpeg_pair(random.Random(1))
    rows = [conversation("1", "<image>", "yes", images=["home.jpg"])]
    export(version(tmp_path / "out", CONVERSATIONS, rows, images={"home.jpg": marked}), format, tmp_path / "to")
    embedded = [
        row["images"][0]["bytes"]
        for file in (tmp_path / "to").rglob("*.parquet")
        for row in pq.read_table(file).to_pylist()
    ]
    everything = b"".join([*contents(tmp_path / "to").values(), *embedded])
    assert plain in everything and SECRET not in everything
