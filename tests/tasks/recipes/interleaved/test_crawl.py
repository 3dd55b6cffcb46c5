import functools
import http.server
import shutil
import subprocess
import threading

import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.data.readers import html
from tests.helpers import TEXT_ONLY, article, curate, forecast, photo
from tests.plugin_runs import Pickling, rows, run_here, write_plugin
from tests.warcs import LAYOUTS, SITE, page, record, response, write_warc

ENGLISH = "The harbour was quiet that morning, and the boats lay still. " * 20


def _images(result, output):
    return {row["id"]: [(output / image).read_bytes() for image in row["images"] if image] for row in result.kept}


@pytest.mark.parametrize("name", ["plain.warc", "records.warc.gz", "whole.warc.zst", "joined.warc.gz"])
def test_images_are_taken_from_any_archive_of_the_source(tmp_path, name):
    photos = [photo(60, 40, "PNG", seed) for seed in range(4)]
    named = ("사진 1.png", "/moved.png", "//cdn.example.org/b.png", "/same.png", "/loop.png", "/absent.png")
    records = [
        response(f"{SITE}/p/%EC%82%AC%EC%A7%84%201.png", photos[0], "image/png"),
        response(f"{SITE}/p/1", page(article(1), *named)),
        response(f"{SITE}/p/2", page(ENGLISH + "한글", "/unused.png")),
        response(f"{SITE}/moved.png", b"", status=302, Location="/here"),
        response(f"{SITE}/loop.png", b"", status=302, Location="/loop.png?1"),
        response(f"{SITE}/loop.png?1", b"", status=302, Location="/loop.png"),
        response(f"{SITE}/here", photos[1], "application/octet-stream"),
        response(f"{SITE}/unused.png", photos[3], "image/png"),
        record("revisit", f"{SITE}/same.png", b"", WARC_Refers_To_Target_URI=f"{SITE}/here"),
    ]
    write_warc(tmp_path / "in", records, name)
    write_warc(tmp_path / "in/more", [response("https://cdn.example.org/b.png", photos[2], "image/png")])
    output, settings = tmp_path / "out", ("shard_mb=0.01",)
    result = curate(tmp_path / "in", output, *settings, runner=Pickling(2))
    assert _images(result, output) == {f"{SITE}/p/1": [*photos[:3], photos[1]]}
    assert len(list(output.glob("images/*/*"))) == 3

    shutil.rmtree(output / "images")
    assert _images(curate(tmp_path / "in", output, *settings), output) == _images(result, output)


def test_archives_and_lists_in_a_bucket(bucket):
    records = [response(f"{SITE}/{number}", page(article(number), "a.png")) for number in range(2)]
    records.append(response(f"{SITE}/a.png", picture := photo(60, 40, "PNG"), "image/png"))
    storage.write(f"{bucket}/in/a.warc.gz", LAYOUTS["records.warc.gz"](records))
    storage.write(f"{bucket}/lists/spam/urls", f"{SITE}/1\n".encode())
    result = curate(f"{bucket}/in", f"{bucket}/out", f"blocklist.urls={bucket}/lists")
    assert result.reasons == {f"{SITE}/1": ("blocklist", "blocked_url")}
    assert storage.read(f"{bucket}/out/{result.kept[0]['images'][1]}") == picture


@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget")
def test_a_crawl_by_wget(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "가을 사진.png").write_bytes(picture := photo(60, 40, "PNG"))
    (site / "index.html").write_bytes(page(article(1), "가을 사진.png") + b"<a href='gone.html'></a>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        subprocess.run(["wget", "-qr", "--no-proxy", "-e", "robots=off", "--warc-file=crawl", url], cwd=tmp_path)
        server.shutdown()
    result = curate(tmp_path / "crawl.warc.gz", tmp_path / "out")
    assert _images(result, tmp_path / "out") == {url: [picture]}
    assert result.reasons == {f"{url}gone.html": ("read", "http_error")}


@pytest.fixture
def parsed(monkeypatch):
    monkeypatch.setattr("jori.tasks.engine.report.causes._BUDGET_BYTES", 0)  # the report rereads a few examples
    pages, read_html = [], html.read_html
    monkeypatch.setattr(
        html, "read_html", lambda content, *rest, **more: pages.append(content) or read_html(content, *rest, **more)
    )
    return pages


def test_other_languages_are_rejected_unparsed(tmp_path, parsed):
    source = write_warc(tmp_path, [response(f"{SITE}/ko", page(article(1))), response(f"{SITE}/en", page(ENGLISH))])
    result = curate(source, tmp_path / "out", TEXT_ONLY)
    assert (result.reasons, len(parsed)) == ({f"{SITE}/en": ("language", "other_language")}, 1)
    assert curate(source, tmp_path / "full", TEXT_ONLY, "language.prefilter=false").reasons == result.reasons

    off = TEXT_ONLY, "language.min_score=null"
    tuned = forecast(tmp_path / "out", result.manifest, load_settings(InterleavedSettings, None, off))
    assert tuned.unknown[0].startswith("A run would now parse 1 page left unparsed")
    assert curate(source, tmp_path / "out", *off).reasons[f"{SITE}/en"][0] == "repetition"


def test_a_cut_archive_warns_and_an_archive_without_pages_is_refused(tmp_path):
    records = [response(f"{SITE}/{number}", page(article(number))) for number in range(3)]
    (tmp_path / "a.warc.gz").write_bytes(LAYOUTS["records.warc.gz"](records)[:-50])
    result = curate(tmp_path / "a.warc.gz", tmp_path / "out", TEXT_ONLY)
    assert (len(result.kept), [row["reason"] for row in result.rejected]) == (2, ["file_cut_short"])
    assert "a.warc.gz is cut short" in result.manifest.warnings[0]
    with pytest.raises(UserError, match="no HTML page"):
        curate(write_warc(tmp_path, [response(SITE, b"a {}", "text/css")]), tmp_path / "none")


def test_a_plugins_recipe_reads_archives(tmp_path):
    records = [response(f"{SITE}/1", page(article(1), "a.jpg")), response(f"{SITE}/a.jpg", photo(), "image/jpeg")]
    recipe = """
    class Widths(jori.Recipe):
        name = "widths"

        def process(self, sample):
            turns = {"user": "<image>Where?", "assistant": f"{sample.url} {sample.images[0].width}"}
            return jori.Result(messages=[{"role": role, "content": text} for role, text in turns.items()])
    """
    plugins = f"plugins={write_plugin(tmp_path / 'widths.py', recipe)}"
    (row,) = rows(run_here("widths", write_warc(tmp_path / "in", records), tmp_path / "out", plugins))
    assert row["messages"][-1]["content"].endswith(f"{SITE}/1 200")


@pytest.mark.parametrize("crawled", [True, False])
def test_a_page_is_parsed_once_and_never_stored_unmasked(tmp_path, parsed, monkeypatch, crawled):
    pages = [page(f"{article(number, 2 + number)}\n\n연락은 010-2345-6789 번으로 주세요.") for number in range(4)]
    (source := tmp_path / "in").mkdir()
    if crawled:
        write_warc(source, [response(f"{SITE}/{number}", content) for number, content in enumerate(pages)])
    for number, content in enumerate(() if crawled else pages):
        (source / f"{number}.html").write_bytes(content)
    written, write = {}, storage.write
    monkeypatch.setattr(
        storage,
        "write",
        lambda path, content, **more: written.update({path: bytes(content)}) or write(path, content, **more),
    )

    result = curate(source, tmp_path / "out", TEXT_ONLY, runner=InProcess(2))
    assert sorted(parsed) == sorted(pages)
    assert [row["texts"][0].endswith("[PHONE] 번으로 주세요.") for row in result.kept] == [True] * 4
    assert any("/parsed/" in path for path in written)
    assert not any(b"2345-6789" in content for content in written.values())
    assert not any("연락은".encode() in content for path, content in written.items() if "/cache/" in path)

    result = curate(source, tmp_path / "out", TEXT_ONLY, "pii.tokens.phone=<전화>", "quality.min_words=150")
    assert len(parsed) == 2 * len(pages)
    assert [row["texts"][0].endswith("<전화> 번으로 주세요.") for row in result.kept] == [True] * 3
