"""What the pages of `jori view` hold, as far as that needs no screen."""

import base64
import json
import random
import shutil

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from selectolax.lexbor import LexborHTMLParser

import jori
from jori.infra import storage, versions
from jori.schemas.interleaved import InterleavedSettings
from jori.schemas.manifest import Part
from jori.tasks.data.images.load import load_image
from jori.tasks.recipes.interleaved.marks import find_marks
from jori.view import search, tables
from jori.view.content import Text
from tests import gui_runs, pdf_runs, reasoning_runs
from tests.helpers import TEXT_ONLY, article, curate, document, write_jsonl
from tests.model_server import ModelServer
from tests.pictures import encoded, scene
from tests.plugin_runs import rows, run_here
from tests.tasks.data.test_image_metadata import SECRET, private_exif
from tests.viewing import command, crawl

PHONE, EMAIL, RESIDENT = "010-4821-7730", "someone@example.org", "900101-1234567"


def texts(answer, selector):
    return [" ".join(node.text().split()) for node in LexborHTMLParser(answer.raise_for_status().text).css(selector)]


def finished(client, **query):
    while "data-unfinished" in (page := client.get("/records", params=query)).text:
        pass
    return page


def listed(client, **query):
    """The ids on all pages."""
    first = finished(client, **query)
    pages = int("".join(texts(first, ".pager label")).rpartition(" ")[2] or 1)
    answers = [first, *(client.get("/records", params=query | {"page": page}) for page in range(2, pages + 1))]
    return [id for answer in answers for id in texts(answer, ".cards .id")]


def record(client, id, **query):
    return client.get("/record", params={"id": id, **query})


def test_the_command_serves_until_ctrl_c_and_only_with_its_token(outputs):
    kept = len(rows(jori.open(outputs / "posts")))
    with command("view", outputs / "posts") as server, httpx.Client(base_url=server.root, timeout=120) as client:
        for path in ("/", "/records", "/static/view.js", "/review/api/setup", "/?token=wrong", "/?token=한글"):
            assert client.get(path).status_code == 403
        page = client.get(server.address, follow_redirects=True)
        assert f"{kept} rows kept" in page.text and "token" not in str(page.url)
        assert "default-src 'none'; script-src 'self'; style-src 'self'" in page.headers["Content-Security-Policy"]
        assert server.stop()[0] == 0


@pytest.mark.parametrize(
    "name", ["interleaved", "clean", "pdf", "benchmark", "gui", "multi-image", "reasoning", "plugin"]
)
def test_every_link_of_every_flow_leads_to_its_page(outputs, browse, name):
    answers = crawl(browse(outputs / name), per_kind=1)
    assert [address for address, answer in answers.items() if answer.status_code != 200] == []
    assert [address for address, answer in answers.items() if b"Only the start of this" in answer.content] == []
    for kind in ("/record?", "/images/", "/thresholds", "/versions", "/reports/"):
        assert any(address.startswith(kind) for address in answers), kind


def test_filters_and_pages_give_the_rows_of_the_table(outputs, browse):
    client, signals = browse(outputs / "posts"), rows(jori.open(outputs / "posts"), "signals")
    for query, holds in [
        ({}, lambda row: True),
        ({"verdict": "kept"}, lambda row: not row["stage"]),
        (
            {"stage": "quality", "source_file": "b.jsonl"},
            lambda row: (row["stage"], row["source_file"]) == ("quality", "b.jsonl"),
        ),
        ({"reason": "duplicate"}, lambda row: row["reason"] == "duplicate"),
        ({"range": ["words:300:", "sentences::28"]}, lambda row: row["words"] >= 300 and row["sentences"] <= 28),
        ({"q": "POST-1"}, lambda row: row["id"].startswith("post-1")),
    ]:
        assert listed(client, **query) == [row["id"] for row in signals if holds(row)] != [], query
    assert listed(client, sort="-words") == [row["id"] for row in sorted(signals, key=lambda row: -row["words"])]
    assert listed(client, q="아주 짧은") == ["short"] and listed(client, q="(.*") == listed(client, reason="none") == []


def test_a_long_search_goes_on_where_it_stopped(outputs, browse, monkeypatch):
    monkeypatch.setattr(search, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(search, "_SECONDS_PER_REQUEST", 0)
    client = browse(outputs / "posts")
    headings = [texts(client.get("/records?q=post-"), "h1") for _ in range(2)]
    assert headings == [["30 rows so far"], ["56 rows so far"]]
    monkeypatch.undo()
    assert len(listed(client, q="post-")) == 56


def test_wrong_addresses_get_a_sentence_and_no_other_file(outputs, browse, monkeypatch):
    client = browse(outputs / "posts")
    for address, status in {
        "/record?id=none": 404,
        "/record?row=99999": 404,
        "/records?page=x": 400,
        "/records?range=words:x:": 400,
        "/records?sort=id": 400,
        "/records?sort=-": 400,
        "/records?table=../manifest": 404,
        "/thresholds?quality.min_words=nan": 400,
        "/?version=../../clean": 404,
        "/parts/0/": 404,
        "/images/%2Fetc%2Fpasswd": 404,
        f"/images/{'0' * 32}": 404,
        "/reports/manifest.json": 404,
        f"/reports/%2E%2E/clean/{versions.current(str(outputs / 'clean')).report}": 404,
        "/static/%2E%2E/app.py": 404,
    }.items():
        assert client.get(address).status_code == status, address
    assert "cannot be -1" in client.get("/thresholds/estimate?quality.min_words=-1").text
    assert "Kept now" in client.get("/thresholds/estimate?plugins=mine.py").text
    monkeypatch.setattr(tables, "MAX_ROWS", 10)
    assert "opens at most 10" in browse(outputs / "posts").get("/records").text


@pytest.mark.parametrize("words", [50, 330])
def test_a_threshold_agrees_with_tune_and_with_a_run(outputs, browse, tmp_path, words):
    client, opened = browse(outputs / "posts"), jori.open(outputs / "posts")
    query, tuning = {"quality.min_words": words}, opened.tune({"quality.min_words": words})
    run = curate(outputs / "in", tmp_path, TEXT_ONLY, f"quality.min_words={words}", "dedup.threshold=0.8")
    before, after = {row["id"] for row in rows(opened)}, set(run.kept_ids)
    estimate = client.get("/thresholds/estimate", params=query)
    assert texts(estimate, ".figure")[0].startswith(f"about {len(after)} ") and before != after
    assert texts(estimate, "#command") == [tuning.command]
    assert texts(client.get("/thresholds/exact", params=query), "#exact")[0].startswith(f"{len(after)} ")
    assert set(listed(client, crossing="gained", **query)) == after - before
    assert set(listed(client, crossing="lost", **query)) == before - after


def test_the_exact_count_follows_where_rules_alone_cannot_tell(outputs, browse):
    for name, setting, value in [
        ("pdf", "edu.min_score", 4),
        ("gui", "screenshot.min_std", 70),
        ("multi-image", "share", 0.2),
    ]:
        client, tuning = browse(outputs / name), jori.open(outputs / name).tune({setting: value})
        assert tuning.kept != tuning.kept_now
        assert "exact count follows" in client.get("/thresholds/estimate", params={setting: value}).text
        assert texts(client.get("/thresholds/exact", params={setting: value}), "#exact")[0].startswith(
            f"{tuning.kept} "
        )


def test_a_looser_distance_brings_back_the_samples_whose_verifiers_agreed(tmp_path, browse):
    samples = [gui_runs.sample(f"s{n}", first=(x, 0.5), second=(x, 0.5)) for n, x in enumerate((0.5, 0.6, 0.9))]
    source = gui_runs.write_samples(tmp_path / "in", samples, size=(96, 64))
    models, query = ("GTA1-7B", "Qwen3-VL-8B"), {"cross_check.distance": 0.2}
    with ModelServer(
        lambda call: gui_runs.said(call, gui_runs.told(call.text, call.model != models[0])), models=models
    ) as server:
        opened = run_here("gui", source, tmp_path / "out", *gui_runs.verifiers(server, names=models))
    assert [row["reason"] for row in rows(opened, "rejected")] == ["type_b"] * 2 and opened.tune(query).kept == 2
    estimate = browse(tmp_path / "out").get("/thresholds/estimate", params=query)
    assert texts(estimate, ".figure") == ["about 2 +1 from 1"] and texts(estimate, "#gained .id") == ["s1"]


def test_rejected_rows_of_other_recipes_are_whole(outputs, browse):
    def first(name, **columns):
        signals = rows(jori.open(outputs / name), "signals")
        id = next(row["id"] for row in signals if row["stage"] and columns.items() <= row.items())
        return record(browse(outputs / name), id)

    assert "sorry" in texts(first("clean", reason="refusal"), ".answer mark")[0].lower()
    assert "read again" in texts(first("plugin", reason="too_short"), ".about")[0]
    assert "A picture." in texts(first("plugin", reason="too_short"), "#fields")[0]


def test_a_rejected_chunk_has_the_markdown_of_all_its_pages(tmp_path, browse):
    with ModelServer(pdf_runs.script(), models=("small", "large")) as server:
        pdf_runs.run_pdf(pdf_runs.write_pdfs(tmp_path / "in", a=2), tmp_path / "out", server, "edu.min_score=4")
    markdown = " ".join(row["markdown"] for row in rows(jori.open(tmp_path / "out"), "pages"))
    page = record(browse(tmp_path / "out"), "a.pdf#pages=1-2")
    assert texts(page, "article .text") == [" ".join(markdown.split())] and texts(page, "#verdict .bad")


def test_a_rejected_problem_and_trace_come_from_their_own_images_cache(tmp_path, browse):
    source = reasoning_runs.write_photos(tmp_path / "in", 4)
    (source.parent / "photos/0.jpg").unlink()
    (source.parent / "photos/1.jpg").write_bytes(b"no image")
    thinking = "I look closer at the desk. " + " ".join(f"Side {n} is plain." for n in range(40))
    script = reasoning_runs.script(
        expansion=lambda call: reasoning_runs.continuation(reasoning_runs.letters(call)[1], thinking)
    )
    with ModelServer(script, models=reasoning_runs.MODELS) as server:
        reasoning_runs.run_reasoning(source, tmp_path / "out", server)
    client, rejected = browse(tmp_path / "out"), rows(jori.open(tmp_path / "out"), "rejected")
    traces = [row["id"] for row in rejected if row["id"].endswith("/t1")]
    assert {id.partition("#")[0] for id in traces} == {"p2", "p3"}
    for id in (traces[0], traces[-1]):
        question, reply = texts(record(client, id), ".turn .text")
        assert (
            "Side 39 is plain." in reply and question.partition("(A)")[0] in texts(record(client, id[:-3]), ".turn")[0]
        )


def test_a_row_is_reread_from_its_chunk_in_either_store_unless_its_file_changed(folder, browse):
    posts = [
        document(number, f"{number}번 글. " + "같은 말을 또 합니다.\n" * 40 + f"끝 {number}") for number in range(40)
    ]
    lines = [json.dumps(post) for post in [*posts, document("good", article(0))]]
    storage.write(f"{folder}/in/a.jsonl", "\n\n".join(lines).encode())
    assert len(curate(f"{folder}/in", f"{folder}/out", TEXT_ONLY, "shard_mb=0.03").manifest.tables["signals"].files) > 2
    client = browse(f"{folder}/out")
    for number in (0, 17, 39):
        assert texts(record(client, number), "article .text")[0].endswith(f"끝 {number}")
    assert listed(client, q="39번") == ["39"] and listed(client, verdict="kept") == ["good"]
    at_the_end = finished(client, q="합니다. 끝 3")
    assert texts(at_the_end, ".cards .id") == ["3", *map(str, range(30, 40))]
    assert texts(at_the_end, ".snippet mark") == ["합니다. 끝 3"] * 11
    storage.write(f"{folder}/in/a.jsonl", "\n".join(lines[::-1]).encode())
    assert "could not be read again: 40." in finished(client, q="끝 1").text
    changed = record(client, 17)
    assert "has changed or gone" in changed.text and texts(changed, "article .text")[0].startswith("17번 글")


def test_a_document_rejected_on_its_text_shows_its_images_but_none_outside_the_root(tmp_path, browse):
    for name in ("in/own.jpg", "other.jpg"):
        storage.write(f"{tmp_path}/{name}", encoded(scene(0, (300, 200)), "JPEG", exif=private_exif()))
    (tmp_path / "in/link.jpg").symlink_to(tmp_path / "other.jpg")
    inline = "data:image/png;base64," + base64.b64encode(encoded(scene(1, (200, 300)), "PNG")).decode()
    images = ["../other.jpg", "own.jpg", "link.jpg", f"{tmp_path}/other.jpg", "http://127.0.0.1:9/a.jpg", inline]
    write_jsonl(tmp_path / "in/a.jsonl", [document("short", "짧은 글", images), document("good", article(0))])
    curate(tmp_path / "in", tmp_path / "out", TEXT_ONLY)
    client = browse(tmp_path / "out")
    figures = LexborHTMLParser(record(client, "short").text).css("figure")
    links = [figure.css_first("a") for figure in figures]
    pictures = [link and client.get(link.attributes["href"]).content for link in links]
    assert [each and load_image(each).size for each in pictures] == [None, (300, 200), None, None, None, (200, 300)]
    assert SECRET not in pictures[1]


def test_posts_and_blocked_words(tmp_path, browse):
    (tmp_path / "in").mkdir()
    for name, extra in {"a": "", "b": "온라인 카지노에서 놀았다.", "c": ""}.items():
        (tmp_path / f"in/{name}.md").write_text(f"{article(name)}\n\n{extra}")
    (tmp_path / "words.txt").write_text("카지노")
    settings = TEXT_ONLY, f"blocklist.words={tmp_path}/words.txt", "blocklist.max_blocked_words=0"
    [rejected] = curate(tmp_path / "in", tmp_path / "out", *settings).rejected
    assert texts(record(browse(tmp_path / "out"), rejected["id"]), ".text mark") == ["카지노에서"]


@pytest.mark.parametrize(
    ("signal", "text", "marked"),
    [
        ("duplicate_lines", "가\n나\n가\n다", ["가"]),
        ("duplicate_paragraphs", "가\n나\n\n가\n\n가\n나", ["가\n나"]),
        ("bullet_lines", "- 하나\n둘\n  • 셋", ["- 하나", "  • 셋"]),
        ("stopped_lines", "끝났다.\n메뉴", ["메뉴"]),
        ("ellipses", "글쎄... 음…", ["...", "…"]),
        ("alphabetic_share", "값 12 % 끝", ["12", "%"]),
        ("top_2gram", "a b c a b d", ["a", "b", "a", "b"]),
        ("duplicate_5grams", "a b c d e x a b c d e y", list("abcde")),
        ("words", "아무 말", []),
        ("short_lines", "", []),
    ],
)
def test_marks(signal, text, marked):
    assert [text[start:end] for start, end in find_marks(signal, text, text, InterleavedSettings(), None)] == marked


def test_marked_pieces_are_the_whole_text():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab \n", k=20))
        spans = [(start, start + rng.randint(1, 5)) for start in rng.choices(range(15), k=rng.randrange(5))]
        is_marked = [flag for piece, flag in Text(text, spans).pieces for _ in piece]
        assert "".join(piece for piece, _ in Text(text, spans).pieces) == text
        assert all(all(is_marked[start:end]) for start, end in spans)


def test_the_parts_of_a_pipeline_are_outputs_of_their_own(outputs, browse, tmp_path):
    part = versions.current(str(shutil.copytree(outputs / "gui", tmp_path / "screens")))
    parts = [Part(name="screens", flow="gui", output="screens", version=part.version)]
    whole = part.model_copy(update={"flow": "pipeline", "stages": [], "tables": {}, "parts": parts, "rules": None})
    versions.commit(str(tmp_path), whole, None)
    storage.write(f"{tmp_path}/{whole.report}", b"the pipeline's report")
    answers = crawl(browse(tmp_path), per_kind=1)
    assert {answer.status_code for answer in answers.values()} == {200}
    assert f"/parts/0/reports/{part.report}" in answers and any("/parts/0/record?" in address for address in answers)


def as_released(output):
    """Release 0.1.0 stored no rules, and left ids, URLs and file names unmasked."""
    manifest = versions.current(str(output))
    for file in (output / name for table in manifest.tables.values() for name in table.files):
        table = pq.read_table(file)
        text = json.dumps(table.to_pylist()).replace("[EMAIL]", EMAIL).replace("[PHONE].j", f"{PHONE}.j")
        pq.write_table(pa.Table.from_pylist(json.loads(text), table.schema), file)
    (output / manifest.report).write_text(EMAIL)
    for file in output.rglob("manifest.json"):
        file.write_text(manifest.model_copy(update={"rules": None}).model_dump_json())


@pytest.mark.parametrize("flow", ["interleaved", "released", "clean"])
def test_no_personal_data_reaches_the_browser(tmp_path, browse, flow):
    private = f"연락처는 {PHONE}, 메일은 {EMAIL}, 주민번호는 {RESIDENT}입니다."
    fields = {"url": f"https://example.com/?phone={PHONE}", "author": {"mail": EMAIL, "phone": 1048217730}}
    named = {EMAIL: f"{private} {article(0)}", f"copy/{EMAIL}": f"{private} {article(0)}", "second": article(1)}
    named["rejected"] = private + "\n같은 말을 또 합니다." * 60 + f"\n맨 끝에 {RESIDENT}"
    images = [f"{PHONE}.jpg", "plain.jpg"]
    if flow == "clean":
        posts = [{"id": id, "image": images[id == "second"], "caption": text} | fields for id, text in named.items()]
    else:
        posts = [document(id, text, [*images, f"lost/{RESIDENT}.jpg"], **fields) for id, text in named.items()]
    source = write_jsonl(tmp_path / f"in/{EMAIL}.jsonl", posts)
    source.write_text(source.read_text() + json.dumps(posts[0])[:-9] + "\n")
    for name in images:
        (tmp_path / "in" / name).write_bytes(encoded(scene(len(name), (300, 200)), "JPEG", exif=private_exif()))
    signals = rows(run_here(flow.replace("released", "interleaved"), source.parent, tmp_path / "out"), "signals")
    if flow == "released":
        as_released(tmp_path / "out")

    client = browse(tmp_path / "out")
    answers = crawl(client, per_kind=4) | {row: client.get(f"/record?row={row}") for row in range(len(signals))}
    assert "맨 끝에 [RESIDENT_NUMBER]" in answers[3].text and "Its original" in answers[0].text + answers[1].text
    assert listed(client, q="맨 끝에 [RESIDENT") == ["rejected"] and listed(client, q=f"맨 끝에 {RESIDENT}") == []
    pictures = [answer for address, answer in answers.items() if str(address).startswith("/images/")]
    assert (300, 200) in [load_image(picture.content).size for picture in pictures]
    for address, answer in answers.items():
        everything = answer.content + str(answer.headers).encode()
        secrets = [b"4821-7", b"48217730", b"someone", b"1234567", SECRET]
        assert [secret for secret in secrets if secret in everything] == [], address
