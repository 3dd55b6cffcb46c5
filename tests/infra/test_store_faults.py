"""A store that is wrong, away or full, and gc beside a run."""

import asyncio
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jori.cli import exit_status
from jori.infra import storage, versions
from jori.infra.models import replies
from jori.infra.runner import retrying
from jori.infra.storage import base, s3
from jori.tasks.engine import garbage
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, read_result, write_jsonl
from tests.processes import start, wait_until
from tests.ray_nodes import can_mount, mounting
from tests.seaweed import free_ports
from tests.store_proxy import store_proxy

pytestmark = pytest.mark.integration

STRICTER = "quality.min_words=100000"


def point_at(monkeypatch, **settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3._new_client.cache_clear()


@pytest.fixture
def proxy(real_bucket, seaweed_endpoint, monkeypatch):
    with store_proxy(seaweed_endpoint) as proxy:
        point_at(monkeypatch, ENDPOINT_URL=proxy.endpoint)
        yield proxy


@pytest.mark.parametrize("side", ["source", "output"])
@pytest.mark.parametrize("wrong", ["bucket", "secret", "no keys", "endpoint"])
def test_a_wrong_store_is_named_at_once(real_bucket, monkeypatch, capsys, tmp_path, side, wrong):
    (port,) = free_ports(1)
    base.answered.discard(dead := f"http://127.0.0.1:{port}")
    no_keys = dict.fromkeys(("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"), "") | {"SHARED_CREDENTIALS_FILE": os.devnull}
    settings, said = {
        "bucket": ({}, "bucket does not exist"),
        "secret": ({"SECRET_ACCESS_KEY": "not-the-secret"}, "Check AWS_ACCESS_KEY_ID"),
        "no keys": (no_keys, "no AWS credentials"),
        "endpoint": ({"ENDPOINT_URL": dead}, f"{dead} does not answer"),
    }[wrong]
    point_at(monkeypatch, **settings)
    place = f"{real_bucket}{'-misspelt' * (wrong == 'bucket')}/data"
    source, output = (place, tmp_path) if side == "source" else (EXAMPLE, place)
    started = time.monotonic()
    assert exit_status(["run", "interleaved", "--source", str(source), "--output", str(output)]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert place in message and said in message and "not-the-secret" not in message
    assert time.monotonic() - started < base.OUTAGE_TIMEOUT_SECONDS / 2


def test_a_read_only_output_is_refused(proxy, real_bucket, capsys):
    proxy.read_only = True
    assert exit_status(["run", "interleaved", "--source", str(EXAMPLE), "--output", f"{real_bucket}/out"]) == 2
    assert f"Cannot write the output to {real_bucket}/out: Access Denied" in capsys.readouterr().err


@pytest.mark.parametrize("before", [None, b"start"])
def test_a_swap_whose_answer_was_lost_knows_whether_it_won(proxy, real_bucket, before):
    path = f"{real_bucket}/manifest.json"
    storage.write(path if before else f"{path}.other", before or b"")
    proxy.loses_answer = lambda request: request.command == "PUT" and not proxy.faults
    assert storage.swap(path, b"mine", before) and proxy.faults == {"lost": 1}
    proxy.faults.clear()
    assert not storage.swap(path, b"too late", None) and proxy.faults == {"lost": 1}
    assert storage.read(path) == b"mine"


def test_an_outage_that_lasts_is_waited_for_once_and_named(proxy, real_bucket, monkeypatch):
    storage.write(f"{real_bucket}/a", b"a")
    monkeypatch.setattr(base, "OUTAGE_TIMEOUT_SECONDS", 0.3)
    proxy.down, calls = True, []
    with pytest.raises(base.StoreDown, match=f"{proxy.endpoint} has been failing"):
        retrying(lambda: calls.append(1) or storage.read(f"{real_bucket}/a"))
    assert calls == [1] and proxy.faults["down"] > 1


def test_replies_that_arrive_during_an_outage_are_kept(proxy, real_bucket):
    async def ask(text):
        async def send():
            proxy.down = True
            threading.Thread(target=lambda: (wait_until(lambda: proxy.faults["down"] > 4), proxy.mend())).start()
            return replies.Reply(text, "stop", 1, 1)

        logs = replies.ReplyLogs(real_bucket)
        async with logs.flushing():
            return (await logs.once("0" * 32, "key", send)).text

    assert [asyncio.run(ask(text)) for text in ("paid for", "paid again")] == ["paid for"] * 2


@pytest.fixture
def small_disk(tmp_path):
    if not can_mount():
        pytest.skip("cannot mount a file system")
    (disk := tmp_path / "disk").mkdir()
    # The mount is that process's own, and so goes with it.
    command = [*mounting('mount -t tmpfs -o size=32m none "$1"; echo', disk), "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root{disk}")


def test_a_full_disk_gets_one_message_and_costs_nothing(small_disk, tmp_path):
    source, output, settings = tmp_path / "in", small_disk / "out", [TEXT_ONLY, "shard_mb=0.1"]
    write_jsonl(source / "a.jsonl", [document(n, article(n)) for n in range(20)])
    old = curate(source, output, *settings)
    write_jsonl(source / "b.jsonl", [document(n, article(n)) for n in range(20, 400)])
    free = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(free.f_bavail * free.f_bsize - 150_000))

    process, _ = start(source, output, "--set", settings[0], "--set", settings[1], "--set", "workers=1")
    _, message = process.communicate(timeout=400)[1].splitlines()
    assert process.returncode == 1 and message.startswith(f"jori: {output}/")
    assert message.endswith("No space left on device")
    assert read_result(output) == old

    (small_disk / "filler").unlink()
    again = curate(source, output, *settings)
    assert again[1:] == curate(source, tmp_path / "fresh", *settings)[1:] and again.manifest.work.measured < 380


@pytest.fixture
def old_version(folder, monkeypatch):
    """An OUTPUT whose first version is garbage, until a run goes back to it."""
    first = curate(EXAMPLE, folder)
    curate(EXAMPLE, folder, STRICTER)
    monkeypatch.setattr(garbage, "SPARED_SECONDS", -60)
    assert f"version {first.manifest.version}" in [item.what for item in garbage.find_garbage(folder).garbage]
    return first


def test_gc_that_has_listed_its_garbage_leaves_it_to_a_run_that_went_back_to_it(
    folder, old_version, monkeypatch, capsys
):
    def list_then_run(*arguments, listing=garbage._own_garbage):
        sweep = listing(*arguments)
        assert curate(EXAMPLE, folder).manifest.version == old_version.manifest.version
        return sweep

    monkeypatch.setattr(garbage, "_own_garbage", list_then_run)
    assert exit_status(["gc", folder, "--delete"]) == 0
    assert "a run has started" in capsys.readouterr().out
    assert read_result(folder)[1:] == old_version[1:]


def test_a_run_waits_for_a_deletion_that_is_under_way(folder, old_version, monkeypatch):
    runs = []

    def delete_late(paths, delete=storage.delete):
        if "/versions/" in paths[0]:
            runs.append(pool.submit(curate, EXAMPLE, folder))
            wait_until(lambda: not storage.list_files(f"{folder}/cache", lambda name: name.endswith(".claim")))
            time.sleep(1)  # for a run that would not wait
            assert not runs[0].done()
        delete(paths)

    monkeypatch.setattr(storage, "delete", delete_late)
    with ThreadPoolExecutor(1) as pool:
        assert exit_status(["gc", folder, "--delete"]) == 0
    assert runs[0].result()[1:] == old_version[1:] and versions.finished(folder, old_version.manifest.version)


def test_a_deletion_that_the_store_is_too_busy_for_is_tried_again(bucket, monkeypatch):
    storage.write(path := f"{bucket}/old", b"")
    client, failures = s3._new_client(), ["SlowDown", "AccessDenied"]
    delete = client.delete_objects

    def failing(**request):
        return {"Errors": [{"Key": "old", "Code": failures.pop(), "Message": "No"}]} if failures else delete(**request)

    monkeypatch.setattr(client, "delete_objects", failing)
    with pytest.raises(PermissionError):
        storage.delete([path])
    storage.delete([path])
    assert not failures and not storage.stat(path)
