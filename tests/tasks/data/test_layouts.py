import base64
import copy
import json

import pytest

from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.schemas.interleaved import ColumnSettings
from jori.tasks.data.documents import Document, Picture, read_document, read_id
from jori.tasks.data.fields import check_mapping
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.export.write import prepare_export, write_export
from tests.helpers import article, curate, photo, write_jsonl

URL = "https://example.com/a.jpg"
ENCODED = base64.b64encode(b"pixels").decode()


def read(fields, **columns):
    before = copy.deepcopy(fields)
    document = read_document(fields, ColumnSettings(**columns))
    assert fields == before
    return document


def test_obelics():
    fields = {
        "texts": ["a", None, "b"],
        "images": [None, URL, None],
        "metadata": json.dumps([None, {"src": "a.jpg", "alt_text": "cat"}, None]),
        "general_metadata": json.dumps({"url": "https://example.com", "warc_filename": "w"}),
    }
    blocks, url, metadata = read(fields)
    assert blocks == ["a", Picture(URL, "cat", {"src": "a.jpg"}), "b"]
    assert (url, list(metadata), metadata["general_metadata"]["warc_filename"]) == (
        "https://example.com",
        ["general_metadata"],
        "w",
    )


def test_mint_has_metadata_only_for_its_images():
    fields = {"texts": [None, "a", None], "images": ["x", None, "y"], "image_metadata": [{"page": 0}, {"page": 1}]}
    assert read(fields) == Document([Picture("x", None, {"page": 0}), "a", Picture("y", None, {"page": 1})], None, {})


def test_mmc4_images_stand_before_their_sentences():
    info = [{"image_name": name, "raw_url": URL, "matched_text_index": at} for name, at in (("late", 2), ("early", 0))]
    blocks = read({"text_list": ["a.", "b.", "c."], "image_info": info, "similarity_matrix": [[1]]}).blocks
    shown = [block if isinstance(block, str) else (block.source, block.url) for block in blocks]
    assert shown == [("early", URL), "a. b.", ("late", URL), "c."]


def test_datatrove_media():
    media = [
        {"type": 0, "alt": "cat", "media_bytes": ENCODED},
        {"type": 0, "path": "a.jpg", "url": URL},
        {"type": 0, "path": "pack.bin.zst", "offset": 0, "length": 9, "url": URL},
        {"type": 1, "url": "film"},
    ]
    document = read({"text": "a", "id": "x", "metadata": {"url": "https://example.com", "dump": 7}, "media": media})
    assert [(picture.source, picture.alt, picture.url) for picture in document.pictures] == [
        (b"pixels", "cat", None),
        ("a.jpg", None, URL),
        (URL, None, URL),
    ]
    assert (document.url, document.metadata) == ("https://example.com", {"media": media[3:], "dump": 7})


@pytest.mark.parametrize(
    "image", [b"pixels", f"data:image/png;base64,{ENCODED}", {"bytes": b"pixels", "path": "a"}, {"bytes": ENCODED}]
)
def test_embedded_images(image):
    assert read({"texts": [None], "images": [image]}).pictures[0].source == b"pixels"


def test_column_mapping_reaches_into_objects():
    fields = {"doc": {"key": 5, "parts": ["a", None], "lang": "ko"}, "pics": [None, "x"], "labels": [None, "cat"]}
    document = read(fields | {"link": "u"}, id="doc.key", texts="doc.parts", images="pics", alts="labels", url="link")
    assert document == Document(["a", Picture("x", "cat")], "u", {"doc": {"lang": "ko"}})
    assert read_id(fields, ColumnSettings(id="doc.key")) == "5"


def test_a_null_column_is_no_column():
    fields = {"text": "a", "metadata": {"lang": "ko"}}
    assert read(fields | {"texts": None, "images": None, "lang": None}) == read(fields)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"texts": ["a"], "images": [None, "x"]}, "unequal_lists"),
        ({"texts": "a"}, "wrong_type"),
        ({"texts": [1]}, "wrong_type"),
        ({"texts": [None], "images": [1]}, "wrong_type"),
        ({"text_list": ["a"], "image_info": [{"matched_text_index": 1}]}, "wrong_type"),
        ({"text": None}, "no_text"),
        ({"body": "a"}, "unknown_layout"),
        ({"caption": "a"}, "unknown_layout"),
        ({"caption": None, "jpg": b"pixels"}, "no_text"),
    ],
)
def test_bad_rows(fields, reason):
    with pytest.raises(BadRow) as caught:
        read(fields)
    assert caught.value.reason == reason


@pytest.mark.parametrize("other", ["texts", "text_list"])
def test_a_mapped_text_wins(other):
    assert read({"content": "a", other: ["b"]}, text="content") == Document(["a"], None, {other: ["b"]})


def test_mapped_alts_and_url_beside_a_plain_text():
    fields = {"text": "a", "image": "x", "label": "cat", "metadata": {"link": "u"}}
    assert read(fields, alts="label", url="metadata.link")[:2] == ([Picture("x", "cat"), "a"], "u")


@pytest.mark.parametrize("setting", ColumnSettings.model_fields)
def test_a_mapped_field_must_be_in_some_opening_row(setting):
    rows = [BadRow("invalid_json", ""), {"text": "a"}, {"text": "a", "meta": '{"key": null}'}, {"text": "b"}]
    records = [Record("a.jsonl", row, fields) for row, fields in enumerate(rows)]
    assert list(check_mapping(iter(records), ColumnSettings(**{setting: "meta.key"}))) == records
    with pytest.raises(UserError, match=rf"a.jsonl has no field kye, which columns.{setting} .* are: text, meta\."):
        check_mapping(iter(records), ColumnSettings(**{setting: "kye"}))


@pytest.mark.parametrize(("value", "id"), [({"$oid": "65a1"}, "65a1"), ({"site": 1, "post": 2}, None), ([1], None)])
def test_an_object_is_the_id_or_is_carried(value, id):
    fields = {"id": value, "text": "a"}
    assert (read_id(fields, ColumnSettings()), read(fields).metadata) == (id, {} if id else {"id": value})


@pytest.mark.parametrize("text", [{"text": "a"}, {"caption": "a"}, {"txt": b"a"}])
@pytest.mark.parametrize("image", [{"jpg": b"pixels"}, {"image_bytes": b"pixels"}, {"webp": {"bytes": b"pixels"}}])
def test_a_column_of_image_files(text, image):
    fields = text | image | {"png": None, "url": URL, "key": "0"}
    assert read(fields) == Document([Picture(b"pixels"), "a"], URL, {"key": "0"})


def test_mmc4_with_its_images_inside():
    info = {"image_name": "a.jpg", "matched_text_index": 0}
    fields = {"text_list": ["a"], "image_info": [info | {"image_base64": ENCODED}]}
    assert read(fields).blocks == [Picture(b"pixels", None, info), "a"]


@pytest.mark.parametrize("format", [None, "jsonl", "webdataset", "huggingface"])
def test_what_jori_wrote_reads_back_the_same(tmp_path, format):
    images = [None, {"path": "a.jpg", "alt": "고양이", "page": 1, "width": 5}, "b.jpg"]
    carried = [{"license": "cc"}, {"metadata": {"url": "inner"}}, {"a": 1, "metadata": {"a": 2}}, {}]
    rows = [
        {"id": id, "texts": [article(id), None, None], "images": images, "url": URL, **fields}
        for id, fields in enumerate(carried)
    ]
    source = write_jsonl(tmp_path / "in/a.jsonl", rows)
    for seed, name in enumerate(["a.jpg", "b.jpg"]):
        (source.parent / name).write_bytes(photo(seed=seed))
    first = curate(source, tmp_path / "out")
    if format:
        write_export(InProcess(), prepare_export(str(tmp_path / "out"), format, str(again := tmp_path / "export")))
    else:
        again = (tmp_path / "out" / first.manifest.tables["kept"].files[0]).parent
    second = curate(again, tmp_path / "second", *([] if format else [f"images.root={source.parent}"]))
    assert len(first.kept) == len(rows)
    assert [row | {"images": None} for row in second.kept] == [row | {"images": None} for row in first.kept]
