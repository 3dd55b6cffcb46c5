import base64
import http.server
import threading
import unicodedata
from pathlib import Path

import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.recipe import ImageSettings
from jori.tasks.data.images import find
from jori.tasks.data.images.remote import find_urls
from tests.helpers import TEXT_ONLY, article, curate, document, photo, write_jsonl


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/good.jpg").write_bytes(photo())
    return tmp_path / "in"


@pytest.fixture
def opened(monkeypatch):
    """The contents of the images that get looked at."""
    contents, check = [], find.check_image
    monkeypatch.setattr(find, "check_image", lambda content: contents.append(content) or check(content))
    return contents


def run(source, rows, *assignments):
    if rows:
        write_jsonl(source / "a.jsonl", rows)
    return curate(source, source.parent / "out", *assignments)


def problems(result, row=0):
    return [image["problem"] for image in result.signals[row]["images"]]


def test_unusable_images_are_dropped_with_a_reason_and_the_texts_around_them_merge(source):
    files = {
        "cut.jpg": photo(200, 200)[:9000],
        "icon.png": photo(27, 40, "PNG"),
        "banner.png": photo(300, 100, "PNG"),
        "drawing.svg": b"<svg/>",
        "error.jpg": b"<html>Not found</html>",
        "edge.png": photo(28, 83, "PNG"),
    }
    for name, content in files.items():
        (source / name).write_bytes(content)
    images = [None, "cut.jpg", None, "icon.png", "banner.png", "drawing.svg", "error.jpg", "gone.jpg", None, "edge.png"]
    texts = [article(0), None, article(1), *[None] * 5, " \n", None]
    result = run(source, [{"id": "post", "texts": texts, "images": images}, document("bare", article(2), ["icon.png"])])
    assert problems(result) == [
        "broken",
        "too_small",
        "extreme_aspect",
        "not_an_image",
        "not_an_image",
        "missing",
        None,
    ]
    (kept,) = result.kept
    assert (kept["texts"], kept["images"]) == (
        [f"{article(0)}\n\n{article(1)}", None],
        [None, str(source / "edge.png")],
    )
    assert kept["image_info"] == [None, {"width": 28, "height": 83, "alt": None, "metadata": None}]
    assert result.reasons == {"bare": ("images", "too_few_images")}


def test_a_path_that_leaves_the_root_is_not_opened(source, opened):
    secret = source.parent / "in-private/secret.jpg"
    secret.parent.mkdir()
    secret.write_bytes(photo(seed=1))
    (source / "link.jpg").symlink_to(secret)
    (source / ".door").symlink_to(secret.parent)
    ways = ["../in-private/secret.jpg", str(secret), f"{source}/../in-private/secret.jpg", f"file://{secret}"]
    ways += ["link.jpg", ".door/secret.jpg", "%2e%2e/in-private/secret.jpg", "..\\in-private\\secret.jpg"]
    result = run(source, [document("post", article(0), [*ways, str(source / "good.jpg")])])
    assert problems(result) == ["outside_root"] * len(ways) + [None]
    assert opened == [photo()]


def test_references_as_exports_write_them_find_their_files(source):
    (source / "사진").mkdir()
    (source / "사진/a b.jpg").write_bytes(photo())
    (source / unicodedata.normalize("NFD", "김치.jpg")).write_bytes(photo())
    references = ["./good.jpg", "사진\\a b.jpg", "%EC%82%AC%EC%A7%84/a%20b.jpg", "김치.jpg", "a\0b", "x" * 300, "사진"]
    assert problems(run(source, [document("post", article(0), references)])) == [None] * 4 + ["missing"] * 3


def test_a_file_over_the_limit_is_dropped_unread(source, opened):
    with (source / "huge.jpg").open("wb") as file:
        file.truncate(65 << 20)
    assert problems(run(source, [document("post", article(0), ["huge.jpg"])])) == ["over_64_mib"]
    assert not opened


def test_a_document_that_fails_on_text_never_has_its_images_opened(source, opened):
    result = run(source, [document("english", "Just a few words in English.", ["good.jpg"])])
    assert not opened and result.signals[0]["images"] is None


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (["pictures/a.jpg"], r"No image was found.*images.root.*pictures/a.jpg"),
        (["http://127.0.0.1:9/a.jpg"], "No image was found.*images.download=true"),
        ([], "names an image.*images.min_images=0"),
    ],
)
def test_a_run_that_can_find_no_image_stops_and_says_why(source, images, cause):
    with pytest.raises(UserError, match=cause):
        run(source, [document("post", article(0), images)])
    assert not (source.parent / "out/manifest.json").exists()
    assert run(source, None, TEXT_ONLY).kept_ids == ["post"]


def test_images_can_live_under_another_root(source, folder):
    storage.write(f"{folder}/x/a.png", photo(format="PNG"))
    result = run(source, [document("post", article(0), ["x/a.png", "good.jpg"])], f"images.root={folder}")
    assert result.kept[0]["images"] == [None, f"{folder}/x/a.png"]


def test_a_rerun_opens_only_the_images_that_came_or_changed(source, opened):
    rows = [document("a", article(0), ["good.jpg"]), document("b", article(1), ["late.jpg"])]
    first = run(source, rows)
    assert first.kept_ids == ["a"] and "1 image references are not under" in first.manifest.warnings[0]
    again = run(source, None)
    assert (again.manifest.version, again.manifest.work.measured, len(opened)) == (first.manifest.version, 0, 1)

    (source / "late.jpg").write_bytes(photo(seed=1))
    came = run(source, None)
    assert (came.kept_ids, came.manifest.work.measured, len(opened)) == (["a", "b"], 1, 2)
    (source / "good.jpg").write_bytes(photo()[:500])
    assert run(source, None).kept_ids == ["b"]


def test_a_looser_threshold_opens_only_what_it_lets_through_and_only_once(source, opened):
    rows = [document(f"p{n}", article(n, n), [f"{n}.jpg"]) for n in (2, 4, 8)]
    for n in (2, 4, 8):
        (source / f"{n}.jpg").write_bytes(photo(seed=n))
    assert run(source, rows, "sentences.min_sentences=20").kept_ids == ["p8"]
    looser = run(source, None, "sentences.min_sentences=10")
    assert (looser.kept_ids, looser.manifest.work.measured) == (["p4", "p8"], 1)
    for setting in ("sentences.min_sentences=21", "sentences.min_sentences=11", "images.min_side=151"):
        assert run(source, None, "sentences.min_sentences=10", setting).manifest.work.measured == 0
    assert opened == [photo(seed=8), photo(seed=4)]


def test_logos_go_but_the_photo_of_a_much_copied_post_stays(source):
    for n in range(4):
        (source / f"logo{n}.png").write_bytes(photo(60, 60, "PNG"))
    rows = [document(f"post{n}", article(n), [f"logo{n}.png"]) for n in range(4)]
    rows += [document(f"copy{n}", article(9), ["good.jpg"]) for n in range(6)]
    assert len(run(source, rows, "images.max_repeats=4").kept) == 5
    result = run(source, None, "images.max_repeats=3")
    assert result.kept_ids == ["copy0"] and problems(result) == ["repeated"]


def test_embedded_images_of_kept_documents_are_stored_by_content(source):
    def uri(seed):
        return "data:image/jpeg;base64," + base64.b64encode(photo(seed=seed)).decode()

    result = run(source, [document("a", article(0), [uri(1), uri(1)]), document("b", "Too short.", [uri(2)])])
    _, first, second = result.kept[0]["images"]
    assert first == second and not Path(first).is_absolute()
    assert [path.read_bytes() for path in (source.parent / "out/images").rglob("*.*")] == [photo(seed=1)]

    (source.parent / "out" / first).unlink()
    assert run(source, None).manifest.version == result.manifest.version
    assert (source.parent / "out" / first).read_bytes() == photo(seed=1)


@pytest.fixture
def site():
    files, requests = {"/a.jpg": photo(seed=1)}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", files, requests
        server.shutdown()


DOWNLOAD = ("images.download=true", "images.allow_private_hosts=true")


def test_a_download_is_made_once_and_a_failed_one_is_tried_in_the_next_run(source, site):
    address, files, requests = site
    rows = [document(name, article(name), [f"{address}/{name}.jpg"]) for name in "ab"]
    first = run(source, rows, *DOWNLOAD)
    assert first.kept_ids == ["a"] and problems(first, 1) == ["download_not_found"]
    assert (source.parent / "out" / first.kept[0]["images"][1]).read_bytes() == files["/a.jpg"]

    files["/b.jpg"] = photo(seed=2)
    assert run(source, rows[::-1], *DOWNLOAD).kept_ids == ["a", "b"]
    assert sorted(requests) == ["/a.jpg", "/b.jpg", "/b.jpg"]


def test_a_download_loses_its_metadata_also_if_an_earlier_jori_stored_it(source, site):
    address, files, requests = site
    plain, output = photo(seed=5), source.parent / "out"
    files["/old.jpg"] = files["/new.jpg"] = plain + b"GPS 37.5N"
    find_urls(str(output), [f"{address}/old.jpg"], ImageSettings(download=True, allow_private_hosts=True), {})
    (kept,) = run(source, [document("a", article(0), [f"{address}/old.jpg", f"{address}/new.jpg"])], *DOWNLOAD).kept
    assert [(output / name).read_bytes() for name in kept["images"][1:]] == [plain, plain]
    assert requests == ["/old.jpg", "/new.jpg"]


def test_an_error_page_is_asked_for_again_but_an_svg_is_not(source, site):
    address, files, requests = site
    files |= {"/b.jpg": b"<html><svg/>Back soon</html>", "/c.jpg": b"", "/d.svg": b"<svg/>"}
    rows = [document("post", article(0), [address + name for name in files])]
    assert problems(run(source, rows, *DOWNLOAD)) == [None, *["not_an_image"] * 3]
    files |= {"/b.jpg": photo(seed=2), "/c.jpg": photo(seed=3)}
    assert problems(run(source, None, *DOWNLOAD)) == [None, None, None, "not_an_image"]
    assert sorted(requests[4:]) == ["/b.jpg", "/c.jpg"]


def test_a_lower_size_limit_also_holds_for_what_was_downloaded(source, site):
    address, _, requests = site
    run(source, [document("post", article(0), [f"{address}/a.jpg", "good.jpg"])], *DOWNLOAD)
    assert problems(run(source, None, *DOWNLOAD, "images.download_max_mb=0.001")) == ["download_too_large", None]
    assert problems(run(source, None, *DOWNLOAD)) == [None, None] and len(requests) == 1


def test_private_addresses_need_their_own_setting(source, site):
    address, _, requests = site
    with pytest.raises(UserError, match=r"images.allow_private_hosts=true"):
        run(source, [document("a", article(0), [f"{address}/a.jpg"])], "images.download=true")
    assert not requests


def test_mmc4_images_are_downloaded_only_where_their_file_is_absent(source, site):
    address, _, requests = site
    info = [
        {"image_name": name, "raw_url": f"{address}/{name}", "matched_text_index": 0} for name in ("good.jpg", "a.jpg")
    ]
    result = run(source, [{"text_list": [article(0)], "image_info": info}], *DOWNLOAD)
    assert problems(result) == [None, None] and requests == ["/a.jpg"]
