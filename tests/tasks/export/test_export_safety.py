"""Exports that fail, are stopped, or meet `jori gc` or each other."""

import errno
import itertools
import json
import os
import shutil
import time
from contextlib import nullcontext

import pytest

from jori.infra import locks, storage
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.infra.storage import local
from jori.schemas.conversations import CONVERSATIONS
from jori.schemas.tables import DOCUMENTS
from jori.tasks.engine import garbage
from jori.tasks.export.write import export_table
from tests.helpers import EXAMPLE, TEXT_ONLY, curate, photo
from tests.tasks.export.test_export import blocks, contents, conversation, export, read_jsonl, version


class Meanwhile(InProcess):
    """Does something else just before the shards are written."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def map(self, label, function, *arguments):
        if label == "export":
            self.action()
        return super().map(label, function, *arguments)


def export_under_lease(output, to, runner):
    return export_table(lambda size: nullcontext(runner), str(output), "jsonl", str(to))


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".")}


@pytest.fixture
def outputs(tmp_path):
    """Two outputs that share one image."""
    images = {"c.jpg": photo(40, 30, seed=1)}
    first = version(tmp_path / "first", DOCUMENTS, [blocks("first", "text", "a.jpg", "b.png")])
    return first, version(tmp_path / "second", DOCUMENTS, [blocks("second", "text", "a.jpg", "c.jpg")], images=images)


def test_gc_spares_the_version_that_is_being_exported(tmp_path):
    output, long_ago = tmp_path / "out", time.time() - 2 * garbage.SPARED_SECONDS

    def curate_long_ago(*assignments):
        manifest = curate(EXAMPLE, output, *assignments).manifest
        for file in output.rglob("*"):
            if "scratch" not in file.parts:
                os.utime(file, (long_ago, long_ago))
        return manifest

    def replace_and_collect():
        curate_long_ago(TEXT_ONLY)
        assert not garbage.find_garbage(str(output), delete=True).garbage

    old = curate_long_ago()
    assert export_under_lease(output, tmp_path / "to", Meanwhile(replace_and_collect)).rows == old.tables["kept"].rows
    garbage.find_garbage(str(output), delete=True)
    assert not list(output.glob(f"versions/{old.version}/kept/*"))


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_read_only_output_is_exported(outputs, tmp_path, monkeypatch, code):
    write = local.write

    def refuse_the_output(path, *arguments):
        if path.startswith(str(outputs[0])):
            raise OSError(code, os.strerror(code), path)
        write(path, *arguments)

    monkeypatch.setattr(local, "write", refuse_the_output)
    assert export_under_lease(outputs[0], tmp_path / "to", InProcess()).rows == 1


def test_an_export_that_fails_late_leaves_the_earlier_one_as_it_was(outputs, tmp_path):
    to = tmp_path / "to"
    export(outputs[0], "jsonl", to)
    before = contents(to)
    with pytest.raises(UserError, match="is gone"):
        export(outputs[1], "jsonl", to, runner=Meanwhile((outputs[1] / "c.jpg").unlink))
    unanswered = version(tmp_path / "third", CONVERSATIONS, [conversation("1", "<image>", images=["a.jpg"])])
    with pytest.raises(UserError, match="No row"):
        export(unanswered, "llama-factory", to)
    assert contents(to) == before


def test_wherever_an_export_is_stopped_a_whole_one_remains(outputs, tmp_path, monkeypatch):
    """Ctrl-C comes before each change to the folder in turn. A copy made just then is what a kill would leave."""
    to, killed = tmp_path / "to", tmp_path / "killed"
    export(outputs[1], "jsonl", tmp_path / "fresh")
    export(outputs[0], "llama-factory", to)
    earlier, later = visible(to), visible(tmp_path / "fresh")

    def holds_one_export(folder):
        found = visible(folder)
        whole = earlier if found.get("README.md") == earlier["README.md"] else later
        return whole.items() <= found.items() and all(name.startswith("images/") for name in found.keys() - whole)

    def stopping(function):
        def change(*arguments):
            if next(changes) == stop_at:
                shutil.copytree(to, killed)
                raise KeyboardInterrupt
            return function(*arguments)

        return change

    def fail():
        raise RunError("A worker died.")

    for stop_at in itertools.count():  # noqa: B007
        changes = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("write", "link", "delete", "delete_folder"):
                patch.setattr(local, name, stopping(getattr(local, name)))
            try:
                export(outputs[1], "jsonl", to)
                break
            except KeyboardInterrupt:
                assert holds_one_export(to)
        # Only within the swap is there no card, and then even an export that fails puts the staged one in place.
        assert holds_one_export(killed) or not (killed / "README.md").exists()
        with pytest.raises(RunError):
            export(outputs[0], "huggingface", killed, runner=Meanwhile(fail))
        assert holds_one_export(killed)
        export(outputs[1], "jsonl", killed)
        assert contents(killed) == contents(tmp_path / "fresh")
        shutil.rmtree(killed)
        export(outputs[0], "llama-factory", to)
    assert stop_at > 10 and visible(to) == later


def test_half_written_files_of_a_killed_export_are_cleared(outputs, tmp_path):
    export(outputs[0], "jsonl", tmp_path / "to")
    before = contents(tmp_path / "to")
    for folder in ("", "data/", "images/ab/"):
        storage.write(f"{tmp_path}/to/{folder}_{'0' * 32}.partial", b"half")
    export(outputs[0], "jsonl", tmp_path / "to")
    assert contents(tmp_path / "to") == before


def test_a_record_cannot_name_a_file_outside_the_folder(outputs, tmp_path):
    storage.write(f"{tmp_path}/to/.jori-export", json.dumps({"files": ["../mine.txt"]}).encode())
    (tmp_path / "mine.txt").write_text("mine")
    export(outputs[0], "jsonl", tmp_path / "to")
    assert (tmp_path / "mine.txt").exists()


def test_a_second_export_into_a_busy_folder_is_refused(outputs, folder, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)

    def second_export():
        with pytest.raises(UserError, match="Another export is writing"):
            export(outputs[1], "jsonl", folder)

    export(outputs[0], "jsonl", folder, runner=Meanwhile(second_export))
    (shard,) = storage.list_files(f"{folder}/data")
    assert json.loads(storage.read(shard.path))["id"] == "first"
    assert not storage.list_files(f"{folder}/.jori-export-lock")


def test_on_s3_the_lock_of_a_killed_export_expires(outputs, bucket, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0.1)
    storage.write(f"{bucket}/to/.jori-export-lock/killed", b"")
    assert export(outputs[0], "huggingface", f"{bucket}/to").rows == 1
    assert not storage.list_files(f"{bucket}/to/.jori-export-lock")


def test_on_s3_an_export_that_lost_its_lock_changes_nothing(outputs, bucket, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 3600)
    take_over = Meanwhile(lambda: storage.delete_folder(f"{bucket}/to/.jori-export-lock"))
    with pytest.raises(RunError, match="took over"):
        export(outputs[0], "huggingface", f"{bucket}/to", runner=take_over)
    assert not storage.list_files(f"{bucket}/to")


def test_an_export_by_an_earlier_jori_that_was_stopped_is_replaced(outputs, tmp_path):
    leftovers = {".jori-export": b'{"files":[]}', ".jori-unfinished/000000-000": b"", f"images/ab/{'0' * 30}.jpg": b""}
    for name, content in leftovers.items():
        storage.write(f"{tmp_path}/to/{name}", content)
    export(outputs[0], "jsonl", tmp_path / "to")
    (row,) = read_jsonl(tmp_path / "to")
    assert {name for name in contents(tmp_path / "to") if "/" in name} == {
        "data/train-00000-of-00001.jsonl",
        *row["images"][1:],
    }
