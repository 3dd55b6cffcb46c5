import gzip
import itertools
import json
import random
import zlib

import brotli
import pytest

from jori.infra.errors import UserError
from jori.infra.zstandard import zstd
from jori.tasks.data.readers import posts, warc_framing
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Unparsed
from jori.tasks.data.readers.sources import find_source
from jori.tasks.data.readers.warc import url_key
from tests.helpers import article
from tests.warcs import LAYOUTS, SITE, gzipped, page, record, request, response, write_warc


@pytest.fixture
def unextracted(monkeypatch):
    """For the tests of framing, which read each page many times."""
    monkeypatch.setattr(posts, "page_fields", lambda url, content, _: {"id": url, "body": content, "metadata": {}})


def read(path, chunk_bytes=1 << 20, language=None):
    """Each row's offset and fields. Every chunk is read by itself, as its own task would."""
    part = find_source(str(path), "/nowhere").parts[0]._replace(language=language)
    rows = []
    for number in itertools.count():
        for chunk in read_chunks(part, [number], chunk_bytes):
            rows += [(number * chunk.span + one.row, _plain(one.fields)) for one in chunk.records]
            if chunk.last:
                return rows


def _plain(fields):
    return fields.reason if isinstance(fields, BadRow) else fields


def ids(rows):
    return [fields if isinstance(fields, str) else fields["id"] for _, fields in rows]


URLS = [f"{SITE}/{number}" for number in range(12)]
RECORDS = [one for n, url in enumerate(URLS) for one in (request(url), response(url, page(article(n, 2))))]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows_in_any_shards(tmp_path, unextracted, name):
    path = write_warc(tmp_path, RECORDS, name)
    rows = read(path)
    assert [(row["id"], row["body"]) for _, row in rows] == [(url, page(article(n, 2))) for n, url in enumerate(URLS)]
    assert read(path, 700) == read(path, 5003) == rows


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz"])
def test_an_archive_inside_a_record_is_not_read(tmp_path, unextracted, name):
    inner = LAYOUTS[name](RECORDS[4:])
    download = response(f"{SITE}/crawl", inner, "application/warc")
    stored = gzip.compress(download, 0) if name.endswith(".gz") else download  # as is what does not compress
    (path := tmp_path / name).write_bytes(LAYOUTS[name](RECORDS[:2]) + stored + LAYOUTS[name](RECORDS[2:4]))
    assert ids(read(path)) == ids(read(path, 1000)) == URLS[:2]


def test_a_shard_inflates_little_but_its_own_records(tmp_path, unextracted, monkeypatch):
    rng, inflated = random.Random(0), []
    path = write_warc(tmp_path, [response(f"{SITE}/{n}", rng.randbytes(50_000)) for n in range(100)])
    inflate = warc_framing._Members.inflate
    monkeypatch.setattr(warc_framing._Members, "inflate", lambda self, at: inflated.append(at) or inflate(self, at))
    assert len(read(path, 4 << 20)) == 100
    assert len(inflated) < 140


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz", "records.warc.zst"])
def test_damage_costs_only_the_records_that_it_touches(tmp_path, unextracted, name):
    frames = [LAYOUTS[name]([one]) for one in RECORDS]
    ends, whole, rng = list(itertools.accumulate(map(len, frames))), b"".join(frames), random.Random(1)
    noticed = 0
    for _ in range(25):
        start = rng.choice([0, rng.randrange(len(whole) - 4000), rng.randrange(len(whole) - 4000)])
        end = start + rng.randint(20, 1500)
        (tmp_path / name).write_bytes(whole[:start] + rng.randbytes(rng.randint(1, 10)) + whole[end:])
        rows = read(tmp_path / name)
        intact = [url for n, url in enumerate(URLS) if ends[2 * n + 1] <= start or ends[2 * n] >= end]
        assert set(ids(rows)) >= {*intact}
        noticed += "damaged_record" in ids(rows)
        assert len(set(ids(rows))) == len(rows)
        assert read(tmp_path / name, 3000) == rows
    assert noticed >= (22 if name == "plain.warc" else 25)  # without a checksum, two headers can be spliced unseen


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz", "whole.warc.gz", "dictionary.warc.zst"])
def test_a_cut_file_gives_its_whole_records(tmp_path, unextracted, name):
    (tmp_path / name).write_bytes(LAYOUTS[name](RECORDS)[:-100])
    assert ids(read(tmp_path / name)) == ids(read(tmp_path / name, 2000)) == [*URLS[:-1], "file_cut_short"]


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz", "whole.warc.gz"])
def test_a_long_record_is_passed_over(tmp_path, unextracted, monkeypatch, name):
    monkeypatch.setattr(warc_framing, "MAX_RECORD_BYTES", 5000)
    long = [response(f"{SITE}/film", b"a" * 9000, "video/mp4"), response(f"{SITE}/long", b"a" * 9000)]
    path = write_warc(tmp_path, [*RECORDS[:2], *long, *RECORDS[2:4]], name)
    assert ids(read(path)) == ids(read(path, 1000)) == [URLS[0], "too_large", URLS[1]]


def _chunked(body):
    return b"".join(b"%x;a=b\r\n%s\r\n" % (len(part), part) for part in (body[:99], body[99:], b""))


BODY = page(article(0))


@pytest.mark.parametrize(
    ("body", "content", "transfer"),
    [
        (_chunked(BODY), "UTF-8", "Chunked"),
        (_chunked(gzipped(BODY)), "x-gzip", "chunked"),
        (brotli.compress(gzipped(BODY)), "gzip, br", ""),
        (zstd.compress(BODY), "zstd", ""),
        (zlib.compress(BODY), "deflate", ""),
        (zlib.compress(BODY)[2:-4], "deflate", ""),
        *((BODY, undone, "chunked") for undone in ("gzip", "br", "deflate")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_http_encodings_are_undone(tmp_path, unextracted, body, content, transfer):
    path = write_warc(tmp_path, [response(SITE, body, Content_Encoding=content, Transfer_Encoding=transfer)])
    assert read(path)[0][1]["body"] == BODY


def test_only_pages_are_rows(tmp_path, unextracted):
    records = [
        record("warcinfo", "", b"software: x\r\n", "application/warc-fields"),
        record("response", "dns:example.org", b"20240101\n", "text/dns"),
        record("resource", "metadata://gnu.org/software/wget/warc/wget.log", b"<html>", "text/html"),
        record("revisit", f"{SITE}/again", b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n"),
        response(f"{SITE}/moved", BODY, status=301, Location="/a"),
        response(f"{SITE}/a.css", b"a {}", "text/css"),
        response(f"<{SITE}/wget>", BODY),
        record("resource", f"{SITE}/resource", BODY, "text/html"),
        response(f"{SITE}/untyped", BODY, ""),
        response(f"{SITE}/gone", BODY, status=404),
        response(f"{SITE}/bomb", brotli.compress(b" " * (40 << 20), quality=1), Content_Encoding="br"),
        response(f"{SITE}/bad", b"\x1f\x8b" + b"\xff" * 99, Content_Encoding="gzip"),
    ]
    pages = [f"{SITE}/{name}" for name in ("wget", "resource", "untyped")]
    assert ids(read(write_warc(tmp_path, records))) == [*pages, "http_error", "too_large", "damaged_record"]


def test_a_page_takes_its_url_and_charset_from_the_record(tmp_path):
    body = page(article(0), "../a.jpg", encoding="cp949")
    ((_, fields),) = read(write_warc(tmp_path, [response(f"{SITE}/x/y/z", body, "text/html; charset=EUC-KR")]))
    assert (fields["url"], fields["texts"][0]) == (f"{SITE}/x/y/z", article(0))
    assert fields["images"][1]["path"] == f"{SITE}/x/a.jpg"
    assert fields["metadata"] == {"warc_record_id": "urn:uuid:0", "warc_date": "2024-05-18T01:58:10Z"}


def test_only_a_page_without_the_script_is_left_unparsed(tmp_path, unextracted):
    korean = "<p>가을 하늘</p>"
    written = [korean.encode(name, "xmlcharrefreplace") for name in ("utf-8", "cp949", "utf-16", "iso2022_kr", "ascii")]
    bodies = [*written, b"<p>&#xAC00;</p>", "<p>Café &#8217; 日本語</p>".encode()]
    rows = read(write_warc(tmp_path, [response(SITE, body) for body in bodies]), language="ko")
    assert [isinstance(fields, Unparsed) for _, fields in rows] == [False] * 6 + [True]


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz", "joined.warc.gz"])
def test_common_crawls_languages_spare_the_parsing(tmp_path, unextracted, name):
    def identified(reliable, *codes):
        verdict = json.dumps({"reliable": reliable, "languages": [{"code": code} for code in codes]})
        block = f"fetchTimeMs: 258\r\nlanguages-cld2: {verdict}\r\n".encode()
        return [response(SITE, BODY), record("metadata", SITE, block, "application/warc-fields")]

    records = [*identified(True, "es"), *identified(False, "es"), *identified(True, "es", "en"), response(SITE, BODY)]
    records += [response(SITE, BODY, warc={"WARC-Identified-Content-Language": named}) for named in ("spa", "spa,eng")]
    rows = read(write_warc(tmp_path, records, name), 1000, "en")
    assert [isinstance(fields, Unparsed) for _, fields in rows] == [True, False, False, False, True, False]


def test_spellings_of_one_address_have_one_key():
    assert url_key("https://한글.KR:443/가 b.png?x=1#top") == url_key("http://xn--bj0bj06e.kr/%EA%B0%80%20b.png?x=1")
    assert len({url_key(f"{SITE}{path}") for path in ("/a.png", "/A.png", "/a.png?1", ":8080/a.png")}) == 4


def test_a_crawlers_own_lists_are_not_data(tmp_path):
    write_warc(tmp_path / "archive", RECORDS)
    for name in ("pages.jsonl", "index.json", "singlefile.html"):
        (tmp_path / name).write_text("{}")
    assert [part.kind for part in find_source(str(tmp_path), "/nowhere").parts] == ["warc"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (gzipped(BODY), "is not a WARC")],
    ids=["pointer", "page"],
)
def test_another_kind_of_file_is_refused(tmp_path, content, message):
    (tmp_path / "a.warc.gz").write_bytes(content)
    with pytest.raises(UserError, match=message):
        find_source(str(tmp_path), "/nowhere")
