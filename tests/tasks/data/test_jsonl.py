import codecs
import gzip
import json
import unicodedata

import pyarrow.parquet as pq
import pytest

from jori.infra.errors import UserError
from jori.schemas.tables import DOCUMENTS
from tests.helpers import TEXT_ONLY, article, curate, document, write_jsonl


def line(seed, **fields):
    return json.dumps(document(f"d{seed}", article(seed)) | fields, ensure_ascii=False).encode()


def run(tmp_path, files, *assignments, name="in"):
    (tmp_path / name).mkdir()
    for file, content in files.items():
        (tmp_path / name / file).write_bytes(content)
    return curate(tmp_path / name, tmp_path / f"{name}-out", TEXT_ONLY, *assignments)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", codecs.BOM_UTF8 + line(1) + b"\n" + line(2) + b"\n"),
        ("a.jsonl", line(1) + b"\r\n" + line(2) + b"\r\n"),
        ("a.jsonl", b"\n \n" + line(1) + b"\n\r\n" + line(2)),
        ("A.JSONL.GZ", gzip.compress(line(1) + b"\n" + line(2))),
    ],
    ids=["bom", "crlf", "blank lines", "upper case"],
)
def test_saved_differently_reads_as_a_clean_file(tmp_path, name, content):
    result = run(tmp_path, {name: content})
    assert [(row["id"], row["texts"]) for row in result.kept] == [("d1", [article(1)]), ("d2", [article(2)])]
    assert not result.rejected


def test_empty_and_wholly_rejected_shards(tmp_path):
    result = run(tmp_path, {"a.jsonl": b"", "b.jsonl": line(1), "c.jsonl": line(2, texts=["no"]), "d.jsonl.gz": b""})
    assert result.kept_ids == ["d1"]
    assert list(result.reasons) == ["d2"]


def test_bad_lines_are_rejected_with_their_place(tmp_path):
    result = run(tmp_path, {"a.jsonl": b"\n".join([line(1), b"", b'{"id": "b", "te', b"[]", line(2)])})
    assert result.kept_ids == ["d1", "d2"]
    assert [(row["source_file"], row["source_row"], row["stage"], row["reason"]) for row in result.rejected] == [
        ("a.jsonl", 3, "read", "invalid_json"),
        ("a.jsonl", 4, "read", "not_an_object"),
    ]


def test_a_cut_file_is_reported_by_name(tmp_path):
    result = run(tmp_path, {"a.jsonl.gz": gzip.compress(b"\n".join(map(line, range(10))))[:-100]})
    assert len(result.kept) == 9
    assert result.reasons == {"a.jsonl.gz:10": ("read", "file_cut_short")}
    assert "a.jsonl.gz is cut short" in result.manifest.warnings[0]


def test_an_unpaired_surrogate_becomes_a_replacement_mark(tmp_path):
    content = json.dumps(document("a", "\ud83d " + article(1), score=float("nan"))).encode()
    assert run(tmp_path, {"a.jsonl": content}).kept[0]["texts"] == ["\ufffd " + article(1)]


def test_ids_become_strings(tmp_path):
    content = b"\n".join(line(seed, id=id) for seed, id in enumerate([0, 7, "x", None]))
    assert run(tmp_path, {"a.jsonl": content}).kept_ids == ["0", "7", "a.jsonl:4", "x"]


def test_shards_that_differ_in_their_fields_give_one_schema(tmp_path):
    metas = [{"url": None}, {"url": "https://example.com/a"}, {"url": 5, "new": True}]
    result = run(tmp_path, {f"{seed}.jsonl": line(seed, meta=meta) for seed, meta in enumerate(metas)})
    assert [row["url"] for row in result.kept] == [None, "https://example.com/a", None]
    assert json.loads(result.kept[2]["metadata"]) == {"meta": metas[2]}
    assert all(pq.read_schema(tmp_path / "in-out" / name) == DOCUMENTS for name in result.manifest.tables["kept"].files)


def test_decomposed_hangul_duplicates_composed(tmp_path):
    rows = [document(form, unicodedata.normalize(form, article(1))) for form in ("NFD", "NFC")]
    result = curate(write_jsonl(tmp_path / "in/a.jsonl", rows), tmp_path / "out", TEXT_ONLY)
    assert [row["texts"] for row in result.kept] == [[article(1)]]
    assert [row["stage"] for row in result.rejected] == ["dedup"]


def test_crlf_in_a_text_scores_as_lf(tmp_path):
    rows = [document(repr(gap), gap.join([article(1, 1)] * 5)) for gap in ("\n\n", "\r\n\r\n")]
    first, second = curate(write_jsonl(tmp_path / "in/a.jsonl", rows), tmp_path / "out", TEXT_ONLY).signals
    assert first["stage"] == "repetition"
    assert {name for name in first if first[name] != second[name]} <= {"id", "source_row", "key"}


@pytest.mark.parametrize("rows", [1, 3, 200])
@pytest.mark.parametrize(
    ("encoding", "name"), [("utf-16", "UTF-16"), ("utf-16-le", "UTF-16"), ("utf-16-be", "UTF-16"), ("cp949", "CP949")]
)
def test_another_encoding_is_named(tmp_path, encoding, name, rows):
    text = "".join(line(seed).decode() + "\r\n" for seed in range(rows))
    with pytest.raises(UserError, match=rf"a\.jsonl is not UTF-8: it looks like {name}"):
        run(tmp_path, {"a.jsonl": text.encode(encoding)})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"[\n" + line(1) + b"\n]", "one JSON array"),
        ("a.json", json.dumps({"id": 1, "text": "가"}, indent=2).encode(), "spreads one JSON value"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        ("a.jsonl.gz", line(1), r"is not a \.gz file"),
        ("a.jsonl.gz", gzip.compress(line(1))[:50], "cut short before"),
        ("a.jsonl", b'{"title": "a", "body": "b"}', r"fields are: title, body\..*columns\.text=FIELD"),
    ],
    ids=["array", "indented", "lfs", "not gzip", "cut", "layout"],
)
def test_a_file_that_is_wrong_as_a_whole_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, {name: content})


def test_limits_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("jori.tasks.data.readers.jsonl.MAX_RECORD_BYTES", 6 << 20)
    many = {"texts": [None] * 10_001, "images": ["a.jpg"] * 10_001}
    lines = [line(1), line(2, pad="a" * (6 << 20)), line(3, texts=["a" * 5_000_001], images=None), line(4, **many)]
    result = run(tmp_path, {"a.jsonl": b"\n".join(lines)})
    assert [row["detail"].partition("limit of ")[2] for row in result.rejected] == [
        "64 MiB.",
        "5,000,000 characters.",
        "10,000 images.",
    ]


@pytest.mark.parametrize("extra", [{}, {"score": float("nan")}], ids=["strict", "lenient"])
def test_long_integers_keep_their_digits(tmp_path, extra):
    long, below = 123456789012345678901234, -(2**63) - 1
    (row,) = run(tmp_path, {"a.jsonl": line(1, id=long, a=[{"b": below}], c=2**64 - 1, d=1e30, **extra)}).kept
    assert (row["id"], json.loads(row["metadata"])) == (
        str(long),
        {"a": [{"b": str(below)}], "c": 2**64 - 1, "d": 1e30},
    )
