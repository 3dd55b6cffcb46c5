"""The routes behind the review page."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple
from urllib.parse import urlsplit

from jori.cli import exit_status
from jori.infra import storage
from jori.tasks.data.images.load import load_image
from jori.tasks.recipes.benchmark.reviews import Review, read_reviews, save_review
from tests.helpers import photo
from tests.viewing import command

FAR = "c" * 32
KIM, LEE = Review("kim", True, ""), Review("lee", True, "")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def ask(server, path, sent=None, headers=()):
    connection = http.client.HTTPConnection(urlsplit(server.address).netloc, timeout=60)
    headers = {"Host": urlsplit(server.address).netloc} | dict(headers)
    headers["Cookie"] = f"jori-token-{headers['Host'].rpartition(':')[2]}={server.token}"
    connection.request("GET" if sent is None else "PUT", f"/review{path}", sent and json.dumps(sent), headers)
    with connection.getresponse() as reply:
        return Reply(reply.status, reply.headers, reply.read())


def judge(server, key, reviewer, accepted=True, note="", headers=()):
    return ask(server, f"/api/reviews/{key}", {"reviewer": reviewer, "accepted": accepted, "note": note}, headers)


def pages_of(server, key):
    return "/pages/" + json.loads(ask(server, f"/api/items/{key}").body)["page_set"]


def test_a_review_from_start_to_ctrl_c(folder, write_benchmark, request):
    keys = write_benchmark(folder, [{}, {}, {"document": "b"}, {}, {}, {}], pages=[1, 3, 5])
    save_review(folder, FAR, Review("kim", False, "of an item that has since gone"))
    request.addfinalizer((running := ExitStack()).close)
    server = running.enter_context(command("review", folder))
    assert load_image(ask(server, f"{pages_of(server, keys[0])}/3").body).size == (103, 150)
    assert load_image(ask(server, f"{pages_of(server, keys[2])}/5").body).size == (105, 200)
    for key, accepted in zip(keys, [True, False, False, True], strict=False):
        assert judge(server, key, "Kim", accepted, "kim's note").status == 200
    judge(server, keys[0], "lee", note="mine")

    entries = [{"key": key, "accepted": None, "note": ""} for key in keys[3:]]
    entries.insert(0, {"key": keys[0], "accepted": True, "note": "mine"})
    queue = json.loads(ask(server, "/api/queue?reviewer=LEE").body)
    assert queue == {"reviewer": "lee", "entries": entries, "skipped": 2}
    status, printed = server.stop()
    assert status == 0 and "1 accepted, 2 rejected, 3 pending" in printed and "`kept`" in printed


def test_two_servers_lose_nothing(tmp_path, write_benchmark, start_review):
    keys = write_benchmark(tmp_path, [{}] * 20, pages=[3])
    servers = [start_review(tmp_path), start_review(tmp_path)]
    verdicts = [(servers[n % 2], key, name) for n, key in enumerate(keys) for name in ("kim", "lee")]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda verdict: judge(*verdict).status, verdicts)) == {200}
    assert read_reviews(str(tmp_path)) == {key: [KIM, LEE] for key in keys}


def test_other_sites_are_refused_and_a_tunnel_is_not(tmp_path, write_benchmark, start_review):
    [key] = write_benchmark(tmp_path, [{}])
    server = start_review(tmp_path)
    paths = ["/api/setup", "/api/queue?reviewer=kim", f"/api/items/{key}", f"{pages_of(server, key)}/1"]
    for headers in [
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9001"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ]:
        assert {ask(server, path, headers=headers).status for path in paths} == {403}, headers
        assert judge(server, key, "kim", headers=headers).status == 403, headers
    assert read_reviews(str(tmp_path)) == {}

    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"}
    assert {ask(server, path, headers=tunnel).status for path in paths} == {200}
    assert judge(server, key, "kim", headers=tunnel).status == 200
    linked = ask(server, "/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert linked.status == 200 and "frame-ancestors 'none'" in linked.headers["Content-Security-Policy"]


def test_only_the_items_own_images_are_served(tmp_path, write_benchmark, start_review):
    output, scan = tmp_path / "output", tmp_path / "scan.tiff"
    scan.write_bytes(photo(64, 48, "TIFF"))
    images = [str(scan), "manifest.json", "images/gone.png"]
    [key] = write_benchmark(output, [{"images": images, "image_pages": [1, 2, 3]}])
    server = start_review(output)
    pages = pages_of(server, key)
    converted = ask(server, f"{pages}/1")
    assert converted.headers["Content-Type"] == "image/png" and load_image(converted.body).size == (64, 48)
    assert ask(server, f"{pages}/2").body.decode() == f"{output}/manifest.json is not a readable image."
    assert f"{output}/images/gone.png" in ask(server, f"{pages}/3").body.decode()
    for path in [f"{pages}/4", f"{pages}/../../manifest.json", "/pages/x/1", "/images/a-1.png", "/reviews.py"]:
        assert ask(server, path).status == 404, path


def test_bad_verdicts_are_refused(tmp_path, write_benchmark, start_review):
    [key] = write_benchmark(tmp_path, [{}])
    server = start_review(tmp_path)
    assert judge(server, FAR, "kim").status == 404
    assert judge(server, key, " ").status == 400
    assert judge(server, key, "kim", "yes").status == 400
    assert judge(server, key, "kim", note="n" * 2001).status == 400
    assert ask(server, f"/api/reviews/{key}", {"reviewer": "kim"}).status == 400
    assert read_reviews(str(tmp_path)) == {}


def test_what_cannot_be_served_is_said_at_once(tmp_path, write_benchmark, capsys):
    write_benchmark(tmp_path / "pdf", [{}], flow="pdf")
    write_benchmark(tmp_path / "empty", [])
    for name in ("good", "cut", "damaged"):
        write_benchmark(tmp_path / name, [{}])
    (tmp_path / "cut/versions/v/items/0.parquet").unlink()
    storage.write(f"{tmp_path}/damaged/reviews/{'0' * 16}/00.json", b"")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for name, options, message in [
            ("absent", [], "no finished jori run"),
            ("pdf", [], "of the pdf flow"),
            ("empty", [], "no items"),
            ("cut", [], "0.parquet is missing"),
            ("damaged", [], "00.json is damaged"),
            ("good", ["--reviewer", " "], "name must be"),
            ("good", [], f"Port {port} is taken"),
        ]:
            assert exit_status(["review", str(tmp_path / name), "--port", port, *options]) == 2
            assert message in capsys.readouterr().err
