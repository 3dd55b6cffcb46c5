import itertools

import numpy as np
import pyarrow as pa
import pypdfium2
import pytest
from PIL import ExifTags, Image, ImageDraw

from jori.tasks.data.dedup import simhash
from jori.tasks.data.images import near_copies
from jori.tasks.data.images.load import load_image, load_luma
from jori.tasks.data.images.near_copies import (
    LAYOUT,
    MIN_CONTRAST,
    fingerprint_image,
    is_near_copy,
    load_for_comparison,
)
from tests.pictures import chart, encoded, page, scaled, scene, undecodable_jpeg

PICTURES = {"scene": scene(0), "page": page(0), "one line": page(0, lines=1), "chart": chart([50, 100, 80])}
CHANGES = {
    "JPEG 50": lambda image: encoded(image, "JPEG", quality=50),
    "half, WebP 50": lambda image: encoded(scaled(image, 0.5), "WEBP", quality=50),
    "third, progressive": lambda image: encoded(scaled(image, 0.33), "JPEG", progressive=True),
    "square": lambda image: encoded(image.resize((224, 224))),
    "CMYK": lambda image: encoded(image.convert("CMYK"), "JPEG"),
    "alpha": lambda image: encoded(image.convert("RGBA")),
}


def fingerprints(*contents):
    return simhash.unpack(pa.chunked_array([[fingerprint_image(content).data for content in contents]]))


def are_candidates(first, second):
    both, rows = fingerprints(first, second), np.arange(2)
    keys = simhash.band_keys(both)
    return (keys[0] == keys[1]).any() and simhash.distances(both, rows[:1], both, rows[1:])[0] <= 1


@pytest.mark.parametrize(("picture", "change"), list(itertools.product(PICTURES, CHANGES)))
def test_a_resized_or_encoded_picture_is_a_copy(picture, change):
    image, copy = PICTURES[picture], CHANGES[change](PICTURES[picture])
    assert are_candidates(encoded(image), copy)
    assert is_near_copy(image, load_image(copy)) and is_near_copy(load_image(copy), image)


def faint(image):
    return image.point(lambda value: 200 + value * 55 // 255)


def clicked(image):
    image = image.copy()
    ImageDraw.Draw(image).rectangle((400, 500, 460, 520), (235, 235, 235))
    return image


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (page(0, "150.9"), page(0, "150.8")),
        (scaled(page(0, "150.9"), 0.5), scaled(page(0, "150.8"), 0.5)),
        (page(0), load_image(encoded(page(0, "150.8"), "JPEG", quality=75))),
        (faint(page(0)), faint(page(1))),
        (page(0), clicked(page(0))),
        (chart([50, 100, 80]), chart([50, 101, 80])),
        (chart([50, 100, 80]), scaled(chart([50, 104, 80]), 0.5)),
        (chart([50, 100], (200, 70, 70)), chart([50, 100], (70, 127, 120))),
        (scene(0), scene(0).convert("L").convert("RGB")),
        (page(0), page(0).resize((12, 16))),
    ],
    ids="digit small-digit jpeg-digit faint click bar resized-bar colour grey icon".split(),
)
def test_another_detail_makes_another_picture(first, second):
    assert not is_near_copy(first, second) and not is_near_copy(second, first)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_fingerprint_is_of_the_upright_picture(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encoded(scene(0, (413, 389)), format, exif=exif)
    upright = load_image(content)
    both = fingerprints(content, encoded(upright, compress_level=0))
    assert (both[0]["width"], both[0]["height"]) == upright.size
    assert simhash.distances(both, np.array([0]), both, np.array([1]))[0] < 0.2


def test_a_jpeg_is_decoded_at_an_eighth():
    luma, box, size = load_luma(encoded(Image.new("RGB", (1027, 768)), "JPEG"), 96)
    assert (luma.mode, luma.size, box, size) == ("L", (129, 96), (0, 0, 128.375, 96), (1027, 768))


def test_contrast_tells_blank_images_from_sparse_ones():
    grain = np.random.default_rng(0).normal(128, 2, (120, 160, 3)).astype(np.uint8)
    hidden = scene(0).convert("RGBA")
    hidden.putalpha(0)
    blank = [encoded(Image.fromarray(grain), "JPEG"), encoded(hidden), encoded(Image.new("1", (1, 1)))]
    assert all(fingerprint_image(content).contrast < MIN_CONTRAST for content in blank)
    equally_bright = Image.new("RGB", (64, 64), (200, 70, 70))
    equally_bright.paste((70, 127, 120), (0, 0, 32, 64))
    sparse = [encoded(page(0, lines=1, size=(1240, 1754)), "JPEG"), encoded(equally_bright)]
    assert all(fingerprint_image(content).contrast > 4 * MIN_CONTRAST for content in sparse)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_any_mode_and_shape_has_a_fingerprint(mode):
    for size in [(1, 1), (1, 300), (900, 2), (97, 200)]:
        content = encoded(scene(0, size).convert("L").convert(mode))
        assert len(fingerprint_image(content).data) == LAYOUT.itemsize
        assert is_near_copy(load_image(content), load_image(content))


def test_what_cannot_be_decoded_has_no_fingerprint():
    for content in (b"", b"<svg/>", undecodable_jpeg(), encoded(scene(0))[:2000], encoded(scene(0), "JPEG")[:2000]):
        assert fingerprint_image(content) is None


def test_a_huge_image_is_compared_at_a_bounded_size(monkeypatch):
    monkeypatch.setattr(near_copies, "_COMPARED_PIXELS", 160 * 120)
    image = load_for_comparison(encoded(scene(0)))
    assert image.size == (160, 120) and is_near_copy(image, scaled(scene(0), 0.3))


def test_real_pages_of_one_template_and_screens_of_one_task_are_not_copies(shared):
    names = "ko_table_construction_tests", "ko_table_fiscal_stats", "ko_press_fdi_2024q1", "ko_press_fdi_2024q2"
    documents = [pypdfium2.PdfDocument(shared / f"data/pdf/{name}.pdf") for name in names]
    contents = [encoded(page.render().to_pil(), "JPEG") for document in documents for page in document]
    contents += [path.read_bytes() for path in (shared / "data/gui/images").iterdir()]
    found, (first, second) = fingerprints(*contents), np.triu_indices(len(contents), 1)
    close = np.flatnonzero(simhash.distances(found, first, found, second) <= 1)
    assert len(contents) == 92 and len(close) > 5
    assert not any(is_near_copy(load_image(contents[first[n]]), load_image(contents[second[n]])) for n in close)
