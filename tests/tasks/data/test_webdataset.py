import io
import json
import tarfile

import pytest
from PIL import Image

from jori.infra.errors import UserError
from jori.tasks.data.readers.sources import find_source
from tests.helpers import TEXT_ONLY, article, curate, document, photo


def write_tar(path, members, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            content = json.dumps(content) if isinstance(content, dict) else content
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def stored(tmp_path, row):
    return [(tmp_path / "out" / location).read_bytes() for location in row["images"] if location]


def test_entries_name_members(tmp_path):
    entries = ["0.jpg", "k.1.JPG", "d/k.2.jpg", "3", "absent.jpg"]
    images = [(f"./d/k.{number}.jpg", photo(seed=number)) for number in range(4)]
    members = [*images, ("./d/._k.json", b"\0"), ("./d/k.json", document(None, article(1), entries))]
    (row,) = curate(write_tar(tmp_path / "in/a.TGZ", members, "w:gz"), tmp_path / "out").kept
    assert row["id"] == "d/k"
    assert stored(tmp_path, row) == [content for _, content in images]


def test_mapped_columns(tmp_path):
    members = [("k.json", {"id": 7, "parts": [article(1), None], "pics": [None, "jpg"]}), ("k.jpg", photo())]
    source = write_tar(tmp_path / "in/a.tar", members)
    (row,) = curate(source, tmp_path / "out", "columns.texts=parts", "columns.images=pics").kept
    assert (row["id"], stored(tmp_path, row)) == ("7", [photo()])


def test_img2dataset_folder(tmp_path):
    members = [("0.jpg", photo()), ("0.json", {"status": "success"}), ("0.txt", article(1))]
    write_tar(tmp_path / "in/00000.tar", [*members, ("1.txt", article(2)), ("1.jpg", photo(seed=1))])
    (tmp_path / "in/00000.parquet").write_bytes(b"an index")
    (tmp_path / "in/00000_stats.json").write_text("{}")
    result = curate(tmp_path / "in", tmp_path / "out")
    assert [(row["id"], row["texts"]) for row in result.kept] == [("0", [None, article(1)]), ("1", [None, article(2)])]
    assert json.loads(result.kept[0]["metadata"]) == {"status": "success"}


def test_tiff_frames_follow_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("jori.tasks.data.readers.webdataset.MAX_PIXELS", 50_000)
    monkeypatch.setattr("jori.tasks.data.images.check.MAX_PIXELS", 50_000)
    monkeypatch.setattr("jori.tasks.data.images.formats.MAX_PIXELS", 50_000)
    frames = [
        Image.new("RGB", (300, 300)),
        Image.new("RGB", (60, 50), "red"),
        Image.new("CMYK", (40, 70), (255, 255, 0, 0)),
    ]
    frames[0].save(tiff := io.BytesIO(), "TIFF", save_all=True, append_images=frames[1:])
    fields = document(None, article(1), [f"page_0_image_{number}" for number in range(4)])
    result = curate(
        write_tar(tmp_path / "in/a.tar", [("k.json", fields), ("k.tiff", tiff.getvalue())]), tmp_path / "out"
    )
    images = [Image.open(io.BytesIO(content)) for content in stored(tmp_path, result.kept[0])]
    assert [(image.format, image.size, image.getpixel((0, 0))) for image in images] == [
        ("PNG", (60, 50), (255, 0, 0)),
        ("PNG", (40, 70), (0, 0, 255)),
    ]
    assert [image["problem"] for image in result.signals[0]["images"]] == ["too_many_pixels", None, None, "broken"]


def test_bad_samples_cost_only_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr("jori.tasks.data.readers.webdataset.MAX_RECORD_BYTES", 10_000)
    members = [
        ("a.txt", article(1)),
        *[("b.txt", "twice")] * 2,
        ("c.jpg", bytes(10_001)),
        ("d.json", "{"),
        ("e.jpg", b"alone"),
        ("f.txt", article(2).encode("cp949")),
        ("g.txt", article(3)),
        ("h.txt", article(4)),
    ]
    path = write_tar(tmp_path / "in/a.tar", members)
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-10])
    result = curate(path, tmp_path / "out", TEXT_ONLY)
    assert result.kept_ids == ["a", "g"]
    assert {row["source_row"]: row["reason"] for row in result.rejected} == {
        2: "repeated_field",
        3: "too_large",
        4: "invalid_json",
        5: "no_text_member",
        6: "not_utf8",
        8: "file_cut_short",
    }
    assert "a.tar is cut short" in result.manifest.warnings[0]


def test_joined_archives_are_read_to_the_end(tmp_path):
    path = tmp_path / "in/a.tar"
    path.write_bytes(b"".join(write_tar(path, [(f"{seed}.txt", article(seed))]).read_bytes() for seed in range(2)))
    assert curate(path, tmp_path / "out", TEXT_ONLY).kept_ids == ["0", "1"]


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    path = write_tar(tmp_path / "in/a.tar", [(f"key{seed}.txt", article(seed)) for seed in range(3)])
    path.write_bytes(path.read_bytes().replace(b"key1", b"kez1"))
    with pytest.raises(UserError, match=r"a\.tar is damaged"):
        curate(path, tmp_path / "out", TEXT_ONLY)


def test_an_archive_of_images_beside_a_shard_is_not_data(tmp_path):
    write_tar(tmp_path / "images.tar", [("a.jpg", photo())])
    write_tar(tmp_path / "shard.tar", [("a.txt", "text")])
    (tmp_path / "a.jsonl").touch()
    source = find_source(str(tmp_path), "/elsewhere")
    assert list(source.stamps) == ["a.jsonl", "shard.tar"]
    assert "left out 1 file (images.tar)" in source.warnings[0]


def test_mmc4_names_members(tmp_path):
    info = [{"image_name": name, "matched_text_index": at} for at, name in enumerate(["k.1.jpg", "a.jpg"])]
    fields = {"text_list": [article(1), article(2)], "image_info": info}
    members = [("k.a.jpg", photo()), ("k.1.jpg", photo(seed=1)), ("k.json", fields)]
    (row,) = curate(write_tar(tmp_path / "in/a.tar", members), tmp_path / "out").kept
    assert (row["texts"], row["metadata"]) == ([None, article(1), None, article(2)], None)
    assert stored(tmp_path, row) == [photo(seed=1), photo()]
    assert json.loads(row["image_info"][0]["metadata"]) == info[0]


def test_other_members_are_carried(tmp_path):
    members = [("k.jpg", photo()), ("k.txt", article(1)), ("k.json", {"text": "원문"}), ("k.cls", "7\n")]
    members += [("k.caption.txt", "설명"), ("k.meta.json", {"license": "cc"}), ("k.npy", b"\x93NUMPY")]
    members += [("l.json", document(None, article(2), ["0"])), ("l.0.jpg", photo(seed=1)), ("l.mask.png", b"ab")]
    first, second = curate(write_tar(tmp_path / "in/a.tar", members), tmp_path / "out").kept
    assert first["texts"] == [None, article(1)]
    assert json.loads(first["metadata"]) == {
        "json_text": "원문",
        "cls": "7",
        "caption.txt": "설명",
        "meta.json": {"license": "cc"},
        "npy": "[6 bytes]",
    }
    assert json.loads(second["metadata"]) == {"mask.png": "[2 bytes]"}
