"""PDFs that come from lists of addresses and from WARCs, and files that are copies of each other."""

import gzip
import os
import random
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.pdf import render
from jori.tasks.data.pdf.url_lists import Listed, read_list
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.recipes.pdf.records import fetched_name
from jori.tasks.recipes.pdf.sources import unique_names
from tests import warcs
from tests.helpers import read_table
from tests.model_server import ModelServer
from tests.pdf_runs import run_pdf, script, write_pdfs
from tests.pdfs import make_pdf

PRIVATE = "download.allow_private_hosts=true"


@pytest.fixture
def site(tmp_path):
    """Serves a.pdf and b.pdf from `folder`, and notes each path that is `asked` for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

        def log_error(self, *_):
            pass

    folder = write_pdfs(tmp_path / "site", a=2, b=1)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    server.folder, server.asked, server.url = folder, [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run(tmp_path):
    (tmp_path / "in").mkdir()
    with ModelServer(script()) as server:
        yield lambda *assignments, **flow: run_pdf(tmp_path / "in", tmp_path / "out", server, *assignments, **flow)


@pytest.fixture
def drawn(monkeypatch):
    """The files whose first pages have been drawn."""
    names, render_pages = [], render.render_pages

    def noting(part, first, *arguments):
        names.extend(part.names[:1] if first == 1 else ())
        return render_pages(part, first, *arguments)

    monkeypatch.setattr(render, "render_pages", noting)
    return names


def documents(tmp_path):
    return {row["id"]: row["page_count"] for row in read_table(tmp_path / "out", "documents")}


def test_a_list_is_downloaded_once_and_only_failures_are_tried_again(tmp_path, site, run):
    a, b, late = (f"{site.url}/{name}.pdf" for name in ("a", "b", "late"))
    (tmp_path / "in/urls.txt").write_text(f"{a}\n{late}\nnot an address\n{site.url}/\n")
    first = run(PRIVATE)
    assert documents(tmp_path) == {a: 2} and first.kept[0]["source_file"] == "urls.txt"
    reasons = {late: "download_not_found", "urls.txt:3": "no_url", f"{site.url}/": "not_a_pdf"}
    assert first.reasons == {id: ("read", reason) for id, reason in reasons.items()}
    site.asked.clear()
    assert run(PRIVATE).manifest.version == first.manifest.version and site.asked == ["/late.pdf"]

    write_pdfs(site.folder, late=3)
    assert len(run(PRIVATE).kept) == 2
    site.asked.clear()
    (tmp_path / "in/urls.txt").write_text(f"{b}\n{a}\n{late}\n")
    assert run(PRIVATE, "limit=1").manifest.estimate.records == 3
    run(PRIVATE)
    assert documents(tmp_path) == {a: 2, b: 1, late: 3} and site.asked == ["/b.pdf"]
    assert not list((tmp_path / "out").rglob("*.pdf"))


@pytest.mark.parametrize(
    ("settings", "reason"), [((), "download_not_public"), ((PRIVATE, "download.max_mb=0.0001"), "download_too_large")]
)
def test_the_downloaders_guards_hold(tmp_path, site, run, settings, reason):
    (tmp_path / "in/urls.txt").write_text(f"{site.url}/a.pdf")
    result = run(*settings)
    assert set(result.reasons.values()) == {("read", reason)} and reason in result.manifest.warnings[0]


def test_an_id_holds_no_personal_data_and_no_key(tmp_path, site, run):
    url = f"{site.url.replace('//', '//kim:hunter2@')}/a.pdf?to=kim@example.com&X-Amz-Signature=abc123"
    (tmp_path / "in/urls.txt").write_text(url)
    assert run(PRIVATE, flow="benchmark").manifest.tables["items"].rows
    assert list(documents(tmp_path)) == [f"{site.url}/a.pdf?to=[EMAIL]&X-Amz-Signature=[SECRET]"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not any(secret in stored for secret in (b"hunter2", b"kim@example", b"abc123"))


def test_a_pdf_that_a_killed_run_had_fetched_goes_with_its_personal_number(tmp_path, site, run):
    (tmp_path / "in/urls.txt").write_text(url := f"{site.url}/a.pdf")
    storage.write(left := f"{tmp_path}/out/cache/scratch/{'0' * 32}/{fetched_name(url)}", b"%PDF")
    with ModelServer(script(markdown=lambda call: "주민등록번호 900101-1234567")) as server:
        assert run_pdf(tmp_path / "in", tmp_path / "out", server, PRIVATE).reasons == {url: ("pii", "resident")}
    assert not storage.stat(left)


def test_finepdfs_rows_come_from_the_crawl_where_it_has_them_whole(tmp_path, site, run):
    write_pdfs(site.folder, c=1, d=1)
    in_crawl = warcs.response(f"{site.url}/gone.pdf", make_pdf(["크롤"] * 3), "application/pdf")
    opening = warcs.request("http://example.com/")
    warcs.write_warc(tmp_path / "cc/crawl-data", [opening, in_crawl])
    usual = {"text": "글", "file_path": "s3://commoncrawl/crawl-data/records.warc.gz", "is_truncated": False}
    changes = {
        "gone": {},
        "a": {"is_truncated": True},
        "b": {"file_path": "s3://commoncrawl/cc-index/table/cc-main/warc/crawl=CC-MAIN-2021-31/part-0.gz.parquet"},
        "c": {},  # whose offset leads to another PDF
        "d": {"offset": 10**9},
    }
    usual["offset"] = len(warcs.gzipped(opening))
    rows = [usual | {"url": f"{site.url}/{name}.pdf"} | change for name, change in changes.items()]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/000_00000.parquet")
    (tmp_path / "in/README.txt").write_text("A data set")
    run(PRIVATE, f"download.crawl={tmp_path}/cc")
    assert list(documents(tmp_path).values()) == [2, 1, 1, 1, 3]
    assert sorted(site.asked) == [f"/{name}.pdf" for name in "abcd"]


@pytest.mark.parametrize("layout", ["records.warc.gz", "whole.warc.gz", "inflated.warc.gz"])
def test_the_pdfs_in_a_warc_are_read(tmp_path, run, drawn, layout):
    one, two = make_pdf(["하나"]), make_pdf(["둘", "셋"])
    records = [
        warcs.response("http://example.com/", b"<html><a href=a.pdf>%PDF-1.4</a>"),
        warcs.response("http://example.com/a.pdf", gzip.compress(one), "application/pdf", Content_Encoding="gzip"),
        warcs.response("http://example.com/get?id=7", two, "application/x-download"),
        warcs.response("http://example.com/get?id=7", two, "text/html"),
        warcs.response("http://example.com/cut.pdf", two[:99], "application/pdf", warc={"WARC_Truncated": "length"}),
        warcs.response("http://example.com/404.pdf", b"gone", "application/pdf", status=404),
    ]
    warcs.write_warc(tmp_path / "in", records, layout)
    result = run()
    assert sorted(documents(tmp_path).values()) == [1, 2] and len(drawn) == 2
    assert sorted(result.reasons.values()) == [("dedup", "duplicate"), ("read", "truncated")]
    for path in (tmp_path / "out").rglob("*"):
        os.utime(path, (1, 1))
    assert not find_garbage(str(tmp_path / "out")).garbage and run().manifest.work.measured == 0


def test_a_truncated_pdf_is_downloaded_on_request_and_damage_is_counted(tmp_path, site, run):
    cut = warcs.response(f"{site.url}/a.pdf", b"%PDF-1.4".ljust(1 << 20), "application/pdf")
    path = warcs.write_warc(tmp_path / "in", [cut, warcs.request("http://example.com/")])
    path.write_bytes(path.read_bytes()[:-20])
    assert sorted(reason for _, reason in run(PRIVATE).reasons.values()) == ["damaged_record", "truncated"]
    assert not site.asked and len(run(PRIVATE, "download.truncated=true").kept) == 1


def test_a_warc_without_pdfs_is_refused(tmp_path, run):
    warcs.write_warc(tmp_path / "in", [warcs.response("http://example.com/", b"<html>")])
    with pytest.raises(UserError, match="holds no PDF"):
        run()


def test_a_copied_file_is_drawn_once(tmp_path, run, drawn):
    source = write_pdfs(tmp_path / "in", a=5, b=5)
    shutil.copy(source / "a.pdf", source / "copy.pdf")
    (source / "labels.txt").write_text("not a list")
    assert len({path.stat().st_size for path in source.glob("*.pdf")}) == 1
    assert len(run("dedup.threshold=null").kept) == 6 and sorted(drawn) == ["a.pdf", "b.pdf"]
    shutil.copy(source / "b.pdf", source / "later.pdf")
    pairs = [{row["id"], row["duplicate_of"]} for row in run().rejected]
    assert sorted(map(sorted, pairs)) == [["a.pdf", "copy.pdf"], ["b.pdf", "later.pdf"]] and len(drawn) == 2


A, B = "https://example.com/a,b;c.pdf", "http://example.com/한글.pdf"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"\ufeff# reports\r\n{A} \r\n\r\n{B}"),
        ("a.txt", f'URL\r"{A}"\r<{B}>\r'),
        ("a.csv", f'title,PDF URL\nx,"{A}"\ny,{B}\n'),
        ("a.tsv", f"{A}\tx\n{B}\ty\n"),
        ("a.jsonl", f'{{"url": "{A}"}}\n{{"URL": "{B}", "file_path": "../x.warc.gz", "offset": 0}}'),
    ],
)
def test_lists_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    assert [row for _, row in read_list(storage.stat(str(tmp_path / name)))] == [Listed(A), Listed(B)]


@pytest.mark.parametrize(("content", "message"), [(b"my notes", "lists no PDFs"), (A.encode("utf-16"), "UTF-16")])
def test_a_file_that_is_no_list_is_named(tmp_path, run, content, message):
    (tmp_path / "in/urls.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        run()


def test_names_become_unique_and_first_ones_stay():
    rng = random.Random(0)
    for _ in range(300):
        names = rng.choices(["a", "b", "a (2)", "a (3)", "a (2) (2)"], k=rng.randint(1, 12))
        unique = unique_names(names)
        assert len(set(unique)) == len(names) and all(unique[names.index(name)] == name for name in names)
