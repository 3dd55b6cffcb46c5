import base64
import copy
import json

import pytest

from jori.schemas.interleaved import ColumnSettings
from jori.tasks.interleaved.documents import Document, Picture
from jori.tasks.interleaved.layouts import read_document, read_id
from jori.tasks.readers.records import BadRow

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
    ],
)
def test_bad_rows(fields, reason):
    with pytest.raises(BadRow) as caught:
        read(fields)
    assert caught.value.reason == reason
