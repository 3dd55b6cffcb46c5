import random
import unicodedata

import pytest
from PIL import Image

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.pdf import DocumentSettings, RenderSettings
from jori.tasks.recipes.pdf.sources import find_documents, split_folder
from tests.pdfs import encoded

BY_NAME = r"(?P<document>[^/]+)_(?P<page>\d+)\."


def nfd(text):
    return unicodedata.normalize("NFD", text)


def find(folder, names, pattern=None, below=""):
    for name in names:
        storage.write(f"{folder}/{name}", b"x")
    settings = DocumentSettings(render=RenderSettings(pattern=pattern))
    return find_documents(f"{folder}{below}", f"{folder}/out", settings)


def documents(source):
    return {part.name: list(part.names) for part in source.parts}


def test_pdfs_and_folders_of_pages_as_people_have_them(folder):
    pages = [nfd("스캔/쪽 1.JPG"), nfd("스캔/쪽 2.jpeg"), nfd("스캔/") + "쪽 10.png"]
    clutter = [nfd("스캔/Thumbs.db"), nfd("스캔/._쪽 1.JPG"), "__MACOSX/b/c.pdf", ".DS_Store", "README.md"]
    outputs = ["out/export/1.jpg", f"earlier/images/ab/ab{'0' * 30}.jpg"]
    source = find(folder, ["b/A.PDF", nfd("보고서.pdf"), *pages, *clutter, *outputs])
    assert [(part.name, part.kind) for part in source.parts] == [
        ("b/A.PDF", "pdf"),
        ("보고서.pdf", "pdf"),
        ("스캔", "pages"),
    ]
    assert [file.path for file in source.parts[2].files] == [f"{folder}/{name}" for name in pages]
    assert source.stamps.keys() == {"b/A.PDF", nfd("보고서.pdf"), *pages}
    assert not source.warnings


@pytest.mark.parametrize(
    ("below", "expected"),
    [
        ("/book", {"book": ["1.png", "2.png"]}),
        ("/book/2.*", {"book": ["2.png"]}),
        ("/book/2.png", {"2.png": ["2.png"]}),
        ("/a.pdf", {"a.pdf": ["a.pdf"]}),
        ("/**/*.pdf", {"a.pdf": ["a.pdf"]}),
    ],
)
def test_a_source_is_a_folder_a_glob_or_a_file(tmp_path, below, expected):
    assert documents(find(tmp_path, ["book/1.png", "book/2.png", "a.pdf"], below=below)) == expected


@pytest.mark.parametrize(
    "in_order",
    [
        "1|2|10",
        "IMG_0098|img_0099|IMG_0100",
        "scan|scan (2)|scan (10)",
        "Page 1 of 10|Page 2 of 10|Page 10 of 10",
        "cover|1|2|back",
        "01_intro|02_table_1|03_table_2|10_end",
        "Screenshot 2024-01-02 at 9.59.30|Screenshot 2024-01-02 at 10.00.07",
        "KakaoTalk_20240102_101112123|KakaoTalk_20240102_101112123_01|KakaoTalk_20240102_101112123_02",
        "a|b|c",
    ],
)
def test_one_document_in_page_order(in_order):
    stems = in_order.split("|")
    assert split_folder(stems[::-1]) == {"": stems}


def test_any_mix_of_numbered_series_comes_apart():
    chance = random.Random(4)
    for _ in range(300):
        titles = chance.sample(
            ["a", "b", "report 2023", "report 2024", "보고서", "7", "map", "v1.2"], chance.randint(2, 5)
        )
        form = chance.choice(["{}_{}", "{}-{:03}", "{} ({})", "{}_page_{:04}", "{} p{}"])
        start = chance.randint(0, 1)
        expected = {title: [form.format(title, start + n) for n in range(chance.randint(1, 12))] for title in titles}
        stems = [stem for pages in expected.values() for stem in pages]
        chance.shuffle(stems)
        assert split_folder(stems) == expected


def test_a_flat_folder_of_several_documents_is_split(tmp_path):
    source = find(tmp_path, ["x/a_1.png", "x/a_2.png", "x/b_1.png"])
    assert documents(source) == {"x/a": ["x/a_1.png", "x/a_2.png"], "x/b": ["x/b_1.png"]}
    assert "several documents" in source.warnings[0]


@pytest.mark.parametrize("stems", ["a_1 a_2 b_7", "1_a 2_a 1_b 2_b", "a_1 a_2 b_1 logo", "1 2 2_thumb"])
def test_unclear_names_ask_for_a_pattern(tmp_path, stems):
    with pytest.raises(UserError, match=r"render\.pattern"):
        find(tmp_path, [f"{stem}.png" for stem in stems.split()])
    (whole,) = find(tmp_path, [], "(?P<page>[^/]+)$").parts
    assert len(whole.files) == len(stems.split())


def test_a_pattern_groups_within_each_folder(tmp_path):
    source = find(tmp_path, ["x/a_10.png", "x/a_9.png", "y/a_3.png", "x/logo.png", nfd("글_5.png")], BY_NAME)
    assert documents(source) == {"x/a": ["x/a_9.png", "x/a_10.png"], "y/a": ["y/a_3.png"], "글": [nfd("글_5.png")]}
    assert source.warnings == ("Left out 1 file (x/logo.png): no match for render.pattern.",)


def test_a_pattern_may_take_the_document_from_a_folder(tmp_path):
    names = ["x/book/ch2/1.png", "x/book/ch2/2.png", "x/book/ch10/1.png"]
    assert documents(find(tmp_path, names, r"(?P<document>[^/]+)/(?P<page>ch\d+/\d+)")) == {"x/book": names}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(?P<page>", "not an RE2 expression"),
        (r"(\d+)", "named groups"),
        (r"(?P<doc>.)_(?P<page>\d)", "named groups"),
        (r"p(?P<page>\d+)\.jpg", "matches none"),
        (r"(?P<page>\d+)", "the same page"),
    ],
)
def test_a_bad_pattern_is_the_users_error(tmp_path, pattern, message):
    with pytest.raises(UserError, match=f"render.pattern.*{message}"):
        find(tmp_path, ["a_1.png", "b_1.png"], pattern)


@pytest.mark.parametrize(
    ("other", "pattern"),
    [
        ("logo.png", None),
        ("assets/logo.png", None),
        ("a_1.png", None),
        ("a_1.png", BY_NAME),
        ("a/1.png", None),
        ("a_pages/1.png", None),
        ("b.hwp", None),
    ],
)
def test_what_lies_beside_a_pdf_is_left_out_by_name(tmp_path, other, pattern):
    source = find(tmp_path, ["a.pdf", other], pattern)
    assert documents(source) == {"a.pdf": ["a.pdf"]}
    assert len(source.warnings) == 1 and f"Left out 1 file ({other})" in source.warnings[0]


def test_a_page_in_two_formats_is_read_once(tmp_path):
    source = find(tmp_path, ["x/1.jpg", "x/1.png", "x/2.png"])
    assert documents(source) == {"x": ["x/1.jpg", "x/2.png"]}
    assert "x/1.png" in source.warnings[0]


def test_names_are_unique(tmp_path):
    source = find(tmp_path / "scans", ["1.png", "scans/1.png", "x/글.pdf", nfd("x/글.pdf")])
    assert list(documents(source)) == ["scans", "scans (2)", "x/글.pdf", "x/글.pdf (2)"]


@pytest.mark.parametrize("big", [False, True])
def test_a_tiff_of_several_pages_is_a_document_of_its_own(folder, big):
    page = Image.new("L", (40, 40))
    for name, more in {"x/1.tif": [], "x/2.tif": [], "x/fax 3.TIFF": [page]}.items():
        storage.write(f"{folder}/{name}", encoded(page, "TIFF", save_all=True, append_images=more, big_tiff=big))
    assert documents(find(folder, [])) == {"x": ["x/1.tif", "x/2.tif"], "x/fax 3.TIFF": ["x/fax 3.TIFF"]}


def test_a_source_without_documents_says_what_it_has(tmp_path):
    with pytest.raises(UserError, match=r"has 1 file \(a.docx\), but none that jori reads: .pdf"):
        find(tmp_path, ["a.docx"])
