import errno
import io
import os
import pickle
import select
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image, ImageDraw

from jori.infra import storage
from jori.infra.errors import RunError
from jori.schemas.pdf import DocumentSettings, RenderSettings
from jori.tasks.data.pdf import render
from jori.tasks.data.pdf.pixels import is_blank
from jori.tasks.data.pdf.render import render_pages, turned, warm_up
from jori.tasks.data.pdf.renderer import Renderer, Request
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.pdf.sources import find_documents
from tests import pdfs
from tests.pdfs import Text, encoded, make_pdf, page_image, stored

UNCOMMON_LETTERS = "\ua6a0\ua6a1"  # Bamum, for which PDFium looks for no font


def pages_of(document, first=1, count=4, **settings):
    return render_pages(document, first, count, RenderSettings(**settings), False).pages


def only_page(folder, content, name="a.pdf", **settings):
    (page,) = pages_of(stored(folder, content, name), **settings)
    return page


def ink_box(jpeg):
    """Left, top, right and bottom, as shares of the page."""
    image = Image.open(io.BytesIO(jpeg)).convert("L")
    return np.array(image.point(lambda level: 255 * (level < 128)).getbbox()) / (image.size * 2)


def child():
    return psutil.Process(render._RENDERER.start().process.pid)


def test_pages_come_in_batches_with_their_text(folder):
    document = stored(folder, make_pdf(["첫째 쪽\nsecond line", "", "\u1100\u1161 three", "four", "five"]))
    assert render_pages(document, 1, 0, RenderSettings(), False) == (5, [])
    pages = pages_of(document) + pages_of(document, first=5) + pages_of(document, first=9)
    assert [page.text for page in pages] == ["첫째 쪽\nsecond line", "", "가 three", "four", "five"]
    assert [page.number for page in pages if page.blank] == [2]
    assert {(page.width, page.height, page.markdown, page.problem) for page in pages} == {(1131, 1600, None, None)}
    assert Image.open(io.BytesIO(pages[0].jpeg)).size == (1131, 1600)
    assert len({page.jpeg for page in pages}) == 5
    assert pages_of(document, first=3, count=1) == [pages[2]]


def test_colours_keep_their_order(tmp_path):
    page = only_page(tmp_path, make_pdf([""], drawing="1 0 0 rg 0 0 595 842 re f"))
    assert page.blank
    assert Image.open(io.BytesIO(page.jpeg)).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)


def test_a_lone_surrogate_is_dropped(tmp_path):
    assert only_page(tmp_path, make_pdf([[Text("a\ud800b")]])).text == "ab"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pdfs.encrypted_pdf(["secret"], "password"), "encrypted"),
        (make_pdf([]), "no_pages"),
        (b"", "empty_file"),
        (b"<!DOCTYPE html><title>Not found</title>", "not_a_pdf"),
        (make_pdf(["cut short"])[:200], "broken_pdf"),
        (make_pdf(["a"] * 4), "too_many_pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_document_has_a_reason(folder, content, reason):
    with pytest.raises(BadRow) as caught:
        pages_of(stored(folder, content), count=0, max_pages=3)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.reason, copy.detail) == (reason, caught.value.detail)
    assert only_page(folder, make_pdf(["next"]), "b.pdf").text == "next"


def test_a_huge_file_is_not_opened(tmp_path):
    document = stored(tmp_path, b"")
    with pytest.raises(BadRow, match="too_large"):
        pages_of(document._replace(files=(document.files[0]._replace(size=3 << 30),)))


def test_an_owners_password_does_not_matter(tmp_path):
    assert only_page(tmp_path, pdfs.encrypted_pdf(["open"], "")) == only_page(tmp_path, make_pdf(["open"]), "b.pdf")


def test_a_broken_page_costs_only_itself(tmp_path):
    writer = pdfs.Writer()
    writer.page("50 50 99 99 re f")
    writer.pages.append("999 0 R")
    writer.page("50 50 99 99 re f")
    assert [page.problem for page in pages_of(stored(tmp_path, writer.finish()))] == [None, "broken_page", None]


def test_a_scan_that_cannot_be_decoded_is_not_blank(tmp_path):
    scan = page_image("text", "JPEG")
    assert only_page(tmp_path, make_pdf([""], picture=scan).replace(scan, bytes(len(scan)))).problem == "broken_page"


@pytest.mark.parametrize(
    ("size", "entries", "pixels"),
    [
        ((14_400, 14_400), "", (1600, 1600)),
        ((14_400, 3), "", (1600, 28)),
        ((1, 5000), "", (28, 1600)),
        ((400, 800), "/Rotate 90", (1600, 800)),
        ((400, 800), "/CropBox[0 700 400 800]", (1600, 400)),
    ],
)
def test_the_size_of_the_image(tmp_path, size, entries, pixels):
    page = only_page(tmp_path, make_pdf(["x"], size, entries=entries))
    assert (page.width, page.height) == Image.open(io.BytesIO(page.jpeg)).size == pixels


def test_turning_is_clockwise_as_in_a_pdf(tmp_path):
    upright = only_page(tmp_path, make_pdf(["top left"]))
    for degrees in (0, 90, 180, 270):
        rotated = only_page(tmp_path, make_pdf(["top left"], entries=f"/Rotate {degrees}"), f"{degrees}.pdf")
        assert ink_box(turned(upright.jpeg, degrees)) == pytest.approx(ink_box(rotated.jpeg), abs=0.005)


@pytest.mark.parametrize("appearance", ["drawn", "empty", "none"])
@pytest.mark.parametrize("value", ["서울", "Seoul"])
def test_a_fields_value_is_visible(tmp_path, value, appearance):
    page = only_page(tmp_path, pdfs.form_pdf(value, appearance))
    assert page.text == value
    if page.problem == "missing_font" and value == "서울" and appearance != "drawn":
        pytest.skip("no Korean font is installed")
    left, top, right, bottom = ink_box(page.jpeg) * (pdfs.A4 * 2)
    assert 49 < left < right - 25 < 250 and 111 < top < bottom < 143 and not page.blank


def test_hangul_in_a_font_that_the_file_lacks_is_drawn_or_reported(tmp_path):
    page = only_page(tmp_path, pdfs.unembedded_pdf("서울"))
    assert page.text == "서울" and not page.blank
    assert page.problem == "missing_font" or ink_box(page.jpeg)[2] > 70 / 595


@pytest.mark.parametrize("make", [pdfs.unembedded_pdf, lambda text: pdfs.form_pdf(text, "none")])
def test_letters_that_no_font_has_are_a_problem(tmp_path, make):
    assert only_page(tmp_path, make(f"abc {UNCOMMON_LETTERS}")).problem == "missing_font"


def scanned(image, chance):
    """On tinted paper, with uneven light, grain, dust and a dark edge."""
    light = np.linspace(chance.uniform(0.8, 0.95), 0.97, image.width)[:, None] * chance.uniform(0.85, 1, 3)
    levels = np.asarray(image) * light + chance.normal(0, chance.uniform(0, 10), (image.height, image.width, 1))
    scan = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(scan)
    for x, y in chance.uniform(0, image.size, (20, 2)):
        pen.rectangle((x, y, x + 1, y + 1), fill="black")
    pen.rectangle((0, 0, chance.uniform(0, 20), image.height), fill="black")
    return Image.open(io.BytesIO(encoded(scan)))


@pytest.mark.parametrize("seed", range(8))
def test_a_scan_is_blank_unless_it_has_a_word(seed):
    chance = np.random.default_rng(seed)
    paper = Image.new("RGB", (1131, 1600), "white")
    assert is_blank(scanned(paper, chance))
    ImageDraw.Draw(paper).text(tuple(chance.uniform(60, 1000, 2)), "End", fill=(90, 90, 90), font_size=20)
    assert not is_blank(scanned(paper, chance))


@pytest.mark.parametrize("longest_side", [256, 1600, 4096])
def test_one_short_line_is_not_blank_at_any_size(tmp_path, longest_side):
    pages = pages_of(stored(tmp_path, make_pdf(["끝.", ""])), longest_side=longest_side)
    assert [page.blank for page in pages] == [False, True]


def test_page_images_are_upright_and_only_ever_shrunk(folder):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = [
        page_image("large", "JPEG", 2000),
        encoded(Image.new("RGB", (300, 200), "white"), exif=sideways),
        encoded(Image.new("RGBA", (500, 10)), "PNG"),
        page_image("cut short")[:-900],
        b"<html>",
    ]
    for number, content in enumerate(files):
        storage.write(f"{folder}/{number}.png", content)
    (document,) = find_documents(folder, f"{folder}/out", DocumentSettings()).parts
    count, pages = render_pages(document, 1, 9, RenderSettings(longest_side=1000), True)
    assert count == 5 and {(page.text, page.markdown) for page in pages} == {("", None)}
    assert [(page.width, page.height, page.blank, page.problem) for page in pages] == [
        (707, 1000, False, None),
        (200, 300, True, None),
        (500, 28, True, None),
        (0, 0, False, "broken_page"),
        (0, 0, False, "not_an_image"),
    ]
    assert Image.open(io.BytesIO(pages[2].jpeg)).convert("L").getextrema() == (255, 255)


def test_each_page_of_a_fax_is_drawn_in_proportion(folder):
    first, *others = (Image.new("1", (400, 100 * n), 1) for n in (1, 2, 3))
    ImageDraw.Draw(others[0]).text((50, 50), "second page")
    fax = encoded(first, "TIFF", save_all=True, append_images=others, compression="group4", dpi=(204, 98))
    count, pages = render_pages(stored(folder, fax, "fax.tif"), 2, 4, RenderSettings(), False)
    assert count == 3
    assert [(page.number, page.height, page.blank) for page in pages] == [(2, 400, False), (3, 600, True)]


def test_one_of_twenty_documents_kills_the_renderer(tmp_path):
    contents = [pdfs.crashing_pdf() if n == 7 else make_pdf([f"document {n}"]) for n in range(20)]

    def outcome(n):
        try:
            return only_page(tmp_path, contents[n], f"{n}.pdf").text
        except BadRow as error:
            return error.reason

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(outcome, range(20))) == [
            "renderer_crashed" if n == 7 else f"document {n}" for n in range(20)
        ]


def test_a_hang_costs_one_document_and_leaves_no_process(tmp_path):
    before = child()
    with pytest.raises(BadRow, match="render_timeout"):
        only_page(tmp_path, pdfs.hanging_pdf(), timeout=0.5)
    assert not before.is_running()
    assert only_page(tmp_path, make_pdf(["next"]), "b.pdf").text == "next"


def test_a_renderer_that_fails_once_costs_nothing(tmp_path):
    child().suspend()
    assert only_page(tmp_path, make_pdf(["fine"]), timeout=3).text == "fine"


def test_a_renderer_that_cannot_start_is_not_the_documents_fault(tmp_path, monkeypatch):
    (tmp_path / "pypdfium2.py").write_text("raise ImportError('libpdfium.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(render, "_RENDERER", Renderer())
    with pytest.raises(RunError, match=r"could not start.*libpdfium\.so is missing"):
        warm_up()


def test_a_file_that_cannot_be_read_is_not_the_documents_fault(tmp_path):
    with (tmp_path / "a.pdf").open("wb") as unreadable, pytest.raises(OSError, match="Bad file descriptor"):
        render._RENDERER.render(unreadable, Request(1, 1, 256, 9, False), 60)


@pytest.mark.parametrize("name", ["a.pdf", "a.png"])
def test_a_file_that_changed_fails_the_run(folder, name):
    document = stored(folder, make_pdf(["before"]), name)
    storage.write(f"{folder}/{name}", b"something else")
    with pytest.raises(RunError, match="changed during the run"):
        pages_of(document)


def test_a_document_in_s3_is_fetched_once_and_few_are_kept(bucket):
    documents = [stored(bucket, make_pdf([f"{n} one", f"{n} two"]), f"{n}.pdf") for n in range(12)]
    for document in documents:
        pages_of(document, count=1, longest_side=256)
    storage.delete_folder(bucket)
    assert pages_of(documents[-1], first=2)[0].text == "11 two"
    with pytest.raises(FileNotFoundError):
        pages_of(documents[0], first=2)


def test_a_full_disk_fails_the_run_and_leaves_no_half_copy(bucket, monkeypatch):
    document = stored(bucket, make_pdf(["whole"]))
    with monkeypatch.context() as patch, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        patch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("wb"))  # noqa: SIM115
        pages_of(document)
    assert pages_of(document)[0].text == "whole"


def test_kill_9_during_a_hang_leaves_nothing_behind(bucket, tmp_path):
    """From a folder whose modules have the names of those that the child needs."""
    for name in ("pypdfium2", "random", "PIL"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    (temporary := tmp_path / "tmp").mkdir()
    script = """if True:
        import pickle, sys, threading
        from jori.tasks.data.pdf.render import RenderSettings, render_pages
        document = pickle.load(sys.stdin.buffer)
        render_pages(document, 1, 0, RenderSettings(), False)
        threading.Timer(0.5, print, kwargs={"flush": True}).start()
        render_pages(document, 1, 1, RenderSettings(), False)
    """
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(temporary)}}
    with subprocess.Popen(
        [sys.executable, "-Pc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    ) as parent:
        parent.stdin.write(pickle.dumps(stored(bucket, pdfs.hanging_pdf())))
        parent.stdin.close()
        assert parent.stdout.readline()
        (renderer,) = psutil.Process(parent.pid).children()
        ended = os.pidfd_open(renderer.pid)
        parent.kill()
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)
    assert not list(temporary.iterdir())


def test_every_real_page_is_drawn(shared):
    documents = find_documents(str(shared / "data/pdf"), "/out", DocumentSettings()).parts
    pages = [page for document in documents for page in pages_of(document, count=99)]
    assert (len(documents), len(pages)) == (17, 176)
    assert {(page.problem, page.blank, max(page.width, page.height)) for page in pages} == {(None, False, 1600)}
