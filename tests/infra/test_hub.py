"""hf:// as a source and as an export's target, with the real client against a stand-in Hub."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.flows import launch
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.storage import base
from jori.tasks.export import hub as hub_export
from tests.helpers import article, document, photo
from tests.hub_server import TOKEN, new_process, stand_in_hub
from tests.model_server import ModelServer
from tests.plugin_runs import rows, run_here
from tests.tasks.evaluation.test_flow import evaluate, served

DATASET, TARGET = "hf://datasets/team/posts", "hf://datasets/team/curated"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "home") as server:
        yield server


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def posts(*numbers):
    files = {f"data/{n}.jsonl": lines(document(str(n), article(n), [f"images/{n}.jpg"])) for n in numbers}
    return files | {f"images/{n}.jpg": photo(seed=n) for n in numbers}


def test_a_branch_is_pinned_once_and_files_are_read_by_range(hub):
    first = hub.add("team/posts", {"한 글/a b#1.parquet": b"0123456789", "한 글/.hidden": b"", "한 글.txt": b"old"})
    assert storage.absolute(f"{DATASET}/한 글/") == f"{DATASET}@{first}/한 글"
    hub.repositories["team/posts"].commit({"한 글.txt": b"new"})
    assert storage.read(storage.absolute(f"{DATASET}@main/한 글.txt")) == b"old"

    (file,) = storage.list_files(storage.absolute(f"{DATASET}/한 글"))
    assert file == storage.stat(f"{DATASET}@{first}/한 글/a b#1.parquet")
    with storage.open_file(file) as stream:
        stream.seek(-2, io.SEEK_END)
        assert (stream.read(5), stream.read(5)) == (b"89", b"")
    hub.bytes_sent = 0
    assert (storage.read(file.path, 3, 4), hub.bytes_sent) == (b"3456", 4)
    assert [storage.stat(f"{DATASET}@{first}{name}") for name in ("", "/한 글", "/no/such")] == [None] * 3
    with pytest.raises(FileNotFoundError):
        storage.read(f"{DATASET}@{first}/absent")


@pytest.mark.parametrize(
    ("given", "branch"),
    [("v1", "v1"), ("a%2Fb", "a/b"), ("~parquet", "refs/convert/parquet"), ("refs/pr/3", "refs/pr/3")],
)
def test_revisions(hub, given, branch):
    hub.add("team/posts", {})
    commit = hub.repositories["team/posts"].commit({"data/a": b""}, branch)
    assert storage.absolute(f"{DATASET}@{given}/data") == f"{DATASET}@{commit}/data"


def test_small_reads_share_requests(hub, monkeypatch):
    monkeypatch.setattr("jori.infra.storage.hub._BLOCK_BYTES", 100)
    content = bytes(range(250))
    stream = storage.open_file(storage.stat(f"{DATASET}@{hub.add('team/posts', {'a': content})}/a"))
    assert b"".join(iter(lambda: stream.read(7), b"")) == content
    assert hub.calls["resolve"] == 3
    stream.seek(30)
    assert stream.read(150) == content[30:180]


def test_many_stats_cost_few_requests_and_other_workers_none(hub):
    names = [f"images/{n % 300}/{n}.jpg" for n in range(3000)]
    root = f"{DATASET}@{hub.add('team/posts', dict.fromkeys(names, b'x'))}"
    assert all(storage.stat(f"{root}/{name}") for name in names)
    assert (asked := hub.calls.total()) <= 12
    new_process()
    assert all(storage.stat(f"{root}/{name}") for name in reversed(names))
    assert hub.calls.total() == asked


def test_rate_limits_and_outages_are_waited_out(hub, monkeypatch):
    path, waits = f"{DATASET}@{hub.add('team/posts', {'a.parquet': b'rows'})}/a.parquet", []
    assert storage.stat(path)
    monkeypatch.setattr(base.time, "sleep", waits.append)
    hub.faults = {"resolve": [(429, {"RateLimit": '"resolvers";r=0;t=200'}), (503, {}), (0, {})], "cdn": [(500, {})]}
    assert storage.read(path) == b"rows"
    assert max(waits) == 200

    monkeypatch.setattr(base, "OUTAGE_TIMEOUT_SECONDS", 0)
    hub.faults = {"cdn": [(502, {})]}
    with pytest.raises(base.StoreDown, match="502") as raised:
        storage.read(path)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://datasets/team/absent", "does not exist, or is private. Set HF_TOKEN"),
        ("hf://datasets/team/private", "does not exist, or is private. Set HF_TOKEN"),
        ("hf://datasets/team/gated", "is gated. Accept its terms"),
        ("hf://datasets/team/gated@v9", "has no branch, tag or commit v9"),
        ("hf://datasets/team/gated/typo", "does not exist, or has no files"),
        ("hf://team/gated", "is not of the form hf://datasets/OWNER/NAME"),
    ],
)
def test_what_cannot_be_read_is_named(hub, monkeypatch, tmp_path, source, message):
    monkeypatch.delenv("HF_TOKEN")
    hub.add("team/private", posts(1), private=True)
    hub.add("team/gated", posts(1), gated=True)
    with pytest.raises(UserError, match=message):
        run_here("interleaved", source, tmp_path / "out")


def test_the_hub_is_no_output(hub, tmp_path):
    with pytest.raises(UserError, match="cannot be an output"):
        run_here("interleaved", tmp_path, TARGET)
    assert not hub.calls


def test_a_run_records_its_commit_and_the_next_measures_only_what_is_new(hub, tmp_path):
    first, source = hub.add("team/posts", posts(1, 2), private=True), f"{DATASET}/data/*.jsonl"
    out = run_here("interleaved", source, tmp_path / "out", f"images.root={DATASET}")
    assert (out.manifest.source, out.manifest.commits) == (f"{DATASET}@{first}/data/*.jsonl", {DATASET: first})
    assert [row["images"][1] for row in rows(out)] == [f"{DATASET}@{first}/images/{n}.jpg" for n in (1, 2)]
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in content for content in stored)

    second = hub.repositories["team/posts"].commit(posts(3))
    new_process()
    out = run_here("interleaved", source, tmp_path / "out", f"images.root={DATASET}")
    assert out.manifest.work.measured == 1
    assert [row["images"][1] for row in rows(out)] == [f"{DATASET}@{second}/images/{n}.jpg" for n in (1, 2, 3)]


def test_images_in_a_folder_of_their_own_are_not_read_again_after_a_commit(hub, tmp_path):
    hub.add("team/posts", {"captions.txt": b"image,caption\na.jpg,A field of noise.\n", "Images/a.jpg": photo()})
    run_here("clean", DATASET, tmp_path / "out")
    commit = hub.repositories["team/posts"].commit({"README.md": b"New."})
    new_process()
    out = run_here("clean", DATASET, tmp_path / "out")
    assert (out.manifest.work.measured, rows(out)[0]["images"]) == (0, [f"{DATASET}@{commit}/Images/a.jpg"])


def test_a_benchmark_is_read_from_the_hub(hub, tmp_path):
    question = {"id": "q", "question": "Which?", "options": ["cat", "dog"], "answer": "A", "image": "a.jpg"}
    commit = hub.add("team/posts", {"test.jsonl": lines(question), "a.jpg": photo()})
    with ModelServer(lambda call: "A") as server:
        manifest = evaluate(DATASET, tmp_path / "out", *served(server))
    assert manifest.source == f"{DATASET}@{commit}"
    assert manifest.evaluation.scores[0].value == 1


def test_training_reads_the_hub_and_is_not_repeated_for_a_new_readme(hub, tmp_path):
    from tests.train_runs import conversations, losses, tied_model, train_here

    folder, model = conversations(tmp_path / "data", 12).parent, tied_model(tmp_path / "model")
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    commit = hub.add("team/posts", files)
    for source, output in ((DATASET, "hub"), (folder, "disk")):
        assert not train_here(source, tmp_path / output, model, "steps=1", "held_out.share=0")
    assert losses(tmp_path / "hub") == losses(tmp_path / "disk")

    hub.repositories["team/posts"].commit({"README.md": b"New."})
    new_process()
    assert not train_here(DATASET, tmp_path / "hub", model, "steps=1", "held_out.share=0")
    manifest = json.loads((tmp_path / "hub/manifest.json").read_text())
    assert manifest["training"]["datasets"][0]["source"] == f"{DATASET}@{commit}"


@pytest.fixture
def curated(hub, tmp_path):
    hub.add("team/posts", posts(1, 2))
    return run_here("interleaved", DATASET, tmp_path / "out").path


def test_an_export_is_one_private_commit_that_replaces_the_earlier_one(hub, folder, tmp_path):
    hub.add("team/posts", posts(1, 2))
    output = run_here("interleaved", DATASET, folder).path
    launch.export(output, "jsonl", TARGET)
    repository = hub.repositories["team/curated"]
    assert (repository.private, len(repository.commits)) == (True, 2)
    launch.export(output, "jsonl", str(to := tmp_path / "export"))
    on_disk = {str(file.relative_to(to)): file.read_bytes() for file in to.rglob("*") if file.is_file()}
    assert repository.files == on_disk | {".gitattributes": b""}
    assert b"team/posts" not in b"".join(repository.files.values())

    exported = launch.export(output, "huggingface", TARGET, public=True)
    assert "stays private" in exported.warnings[0]
    (shard,) = [name for name in repository.files if "/" in name]
    assert len(pq.read_table(pa.BufferReader(repository.files[shard]))) == 2
    launch.export(output, "huggingface", TARGET)  # which changes nothing
    assert (repository.private, len(repository.commits)) == (True, 3)
    assert not storage.list_files(f"{output}/cache/scratch")


def test_an_export_is_public_only_if_asked(hub, curated):
    launch.export(curated, "huggingface", f"{TARGET}/v1", public=True)
    assert not hub.repositories["team/curated"].private
    assert "v1/README.md" in hub.repositories["team/curated"].files
    with pytest.raises(UserError, match="Add --public"):
        launch.export(curated, "huggingface", f"{TARGET}/v2")


def test_an_export_spares_what_others_wrote(hub, curated):
    hub.add("team/curated", {"notes.txt": b"Mine."}, private=True)
    with pytest.raises(UserError, match="holds files that no jori export wrote"):
        launch.export(curated, "huggingface", TARGET)
    repository = hub.repositories["team/curated"]
    hub.before["commit"] = lambda: repository.commit({"v1/theirs": b""})
    with pytest.raises(RunError, match="got another commit"):
        launch.export(curated, "huggingface", f"{TARGET}/v1")
    assert repository.files.keys() == {".gitattributes", "notes.txt", "v1/theirs"}


def test_an_export_that_cannot_be_made_leaves_no_repository(hub, curated, monkeypatch):
    monkeypatch.setattr(hub_export, "MAX_FILES", 1)
    with pytest.raises(UserError, match="huggingface and webdataset"):
        launch.export(curated, "jsonl", TARGET)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="needs a token"):
        launch.export(curated, "huggingface", TARGET)
    assert "team/curated" not in hub.repositories
    assert not list(Path(curated).glob("cache/scratch/*"))
