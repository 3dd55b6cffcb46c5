import base64
import http.server
import threading
from functools import partial

import pyarrow as pa
import pytest

from jori.flows.checks import prepare
from jori.flows.unnamed_settings import resolve_settings
from jori.infra import storage
from jori.schemas.tables import PARSED, extended
from jori.tasks.data.images import find
from jori.tasks.data.images.near_copies import fingerprint_image
from jori.tasks.engine import images
from jori.tasks.engine.images import FINGERPRINTED_SOURCE, IMAGE_FACTS, image_source, load_image_facts
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.row_images import check_row_images, store_embedded
from jori.tasks.engine.run import working
from jori.tasks.engine.shards import Reader, measure_source
from tests.helpers import photo, write_jsonl
from tests.pictures import undecodable_jpeg
from tests.plugin_runs import Pickling


def sources(record):
    return [base64.b64decode(name[1:]) if name[0] == "=" else name for name in record.fields["images"]]


def embedded(content):
    return "=" + base64.b64encode(content).decode()


def parse(private, records):
    rows = [
        {"source_file": record.file, "source_row": record.row, "content_hash": record.row}
        | {"images": [image_source(source, None, private, fingerprints=True) for source in sources(record)]}
        for record in records
    ]
    return pa.Table.from_pylist(rows, extended(PARSED, images=pa.list_(FINGERPRINTED_SOURCE)))


def facts(source, output, *assignments, runner=None, text_settings=None, private=False, **options):
    """Runs the image steps as a recipe does."""
    settings = resolve_settings("multi-image", str(source), str(output), None, assignments)
    with working(prepare("multi-image", str(source), str(output), settings), runner or Pickling(2)) as run:
        measured = measure_source(run, Reader(partial(parse, private), lambda _: None, [text_settings, private]))
        checked, groups = check_row_images(run, measured, group_rows(run, measured, 1000), private=private, **options)
        store_embedded(run, measured, groups, sources, private)
        return load_image_facts(run.output, checked.shards)


@pytest.fixture
def decoded(monkeypatch):
    contents = []
    monkeypatch.setattr(
        find, "fingerprint_image", lambda content: contents.append(content) or fingerprint_image(content)
    )
    return contents


def test_files_and_embedded_images_get_fingerprints_once(folder, tmp_path, decoded):
    storage.write(f"{folder}/in/a.jpg", photo())
    storage.write(f"{folder}/in/bad.jpg", undecodable_jpeg())
    names = ["a.jpg", "a.jpg", embedded(photo(seed=1)), "bad.jpg", embedded(undecodable_jpeg()), "gone.jpg"]
    storage.write(f"{folder}/in/rows.jsonl", "\n".join(f'{{"images": ["{name}"]}}' for name in names).encode())
    run = partial(facts, f"{folder}/in/rows.jsonl", tmp_path / "out")
    table = run(fingerprints=True)
    assert table["problem"].to_pylist() == [None, None, None, "broken", "broken", "missing"]
    found = list(zip(table["fingerprint"].to_pylist(), table["contrast"].to_pylist(), strict=True))
    assert found == [*map(fingerprint_image, [photo(), photo(), photo(seed=1)]), *[(None, None)] * 3]
    assert len(list((tmp_path / "out/images").rglob("*.jpg"))) == 1
    assert run(fingerprints=True) == table and len(decoded) == 4
    assert run().column_names == [*IMAGE_FACTS.names, "key"]


def test_one_small_file_is_checked_by_all_workers(tmp_path, monkeypatch, decoded):
    class Counting(Pickling):
        def map(self, label, function, *arguments):
            calls[label] = len(arguments[0])
            return super().map(label, function, *arguments)

    monkeypatch.setattr(images, "_FEWEST_SLOW_FILES", 10)
    names, calls = [*(f"{n}.jpg" for n in range(19)), "https://example.com/a.jpg", embedded(photo())], {}
    for n, name in enumerate(names[:18]):
        (tmp_path / name).write_bytes(photo(32, 32, seed=n))
    source = write_jsonl(tmp_path / "rows.jsonl", [{"images": [name]} for name in 2 * names])
    table = facts(source, tmp_path / "out", runner=Counting(4), fingerprints=True)
    assert calls["image files"] == 4 and len(decoded) == 18 + 2
    assert facts(source, tmp_path / "out", runner=Counting(4), fingerprints=True) == table and len(decoded) == 20
    assert facts(source, tmp_path / "alone", runner=Pickling(1), fingerprints=True) == table


def test_a_recipe_may_keep_its_images_when_its_signals_change(tmp_path, decoded):
    (tmp_path / "a.jpg").write_bytes(photo())
    source = write_jsonl(tmp_path / "rows.jsonl", [{"images": ["a.jpg"]}])
    for text_settings in "ab":
        facts(source, tmp_path / "out", text_settings=text_settings, fingerprints=True, key_of=lambda shard: "same")
    assert len(decoded) == 1


def test_private_images_are_stored_without_metadata(tmp_path):
    (tmp_path / "kim@example.com.jpg").write_bytes(photo(seed=1) + b"GPS 37.5N")
    rows = [{"images": [embedded(photo() + b"GPS 37.5N"), "kim@example.com.jpg"]}]
    table = facts(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", private=True, fingerprints=True)
    stored = [(tmp_path / "out" / location).read_bytes() for location in table["location"].to_pylist()]
    assert stored == [photo(), photo(seed=1)]
    assert table["fingerprint"].to_pylist() == [fingerprint_image(content).data for content in stored]


def test_downloads_get_fingerprints_also_if_an_earlier_run_fetched_them(tmp_path):
    (tmp_path / "a.jpg").write_bytes(photo())
    (tmp_path / "bad.jpg").write_bytes(undecodable_jpeg())
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("a.jpg", "bad.jpg")]
        source = write_jsonl(tmp_path / "rows.jsonl", [{"images": urls}])
        download = "images.download=true", "images.allow_private_hosts=true"
        fresh = facts(source, tmp_path / "fresh", *download, fingerprints=True)
        facts(source, tmp_path / "out", *download)
        server.shutdown()
    assert facts(source, tmp_path / "out", *download, fingerprints=True) == fresh
    assert fresh["fingerprint"].to_pylist() == [fingerprint_image(photo()).data, None]
    assert fresh["problem"].to_pylist() == [None, "broken"]
