"""gs:// and az:// keep the contract of the other stores, also through faults."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import jori
from jori.flows import launch
from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.storage import base, gcs_azure
from tests.cloud_stores import azurite, google_stand_in, use_azure, use_google
from tests.helpers import article, document, photo, write_jsonl
from tests.infra import test_storage
from tests.plugin_runs import rows, run_here
from tests.store_proxy import store_proxy


@pytest.fixture(scope="module", params=["gs", pytest.param("az", marks=pytest.mark.integration)])
def server(request, tmp_path_factory):
    if request.param == "az" and not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed")
    started = azurite(tmp_path_factory.mktemp("azurite")) if request.param == "az" else google_stand_in()
    with started as endpoint:
        yield use_azure if request.param == "az" else use_google, endpoint


@pytest.fixture
def folder(server, monkeypatch):
    use, endpoint = server
    return f"{use(monkeypatch, endpoint)}/store"


@pytest.fixture
def faulty(server, monkeypatch):
    """A proxy, and a folder behind it."""
    use, endpoint = server
    with store_proxy(endpoint) as proxy:
        yield proxy, f"{use(monkeypatch, proxy.endpoint)}/store"


@pytest.mark.parametrize(
    "check",
    [
        test_storage.test_files_come_back_whole_and_by_range,
        test_storage.test_what_is_absent_is_told_alike_by_both_stores,
        test_storage.test_listing_is_sorted_and_skips_hidden_files_and_neighbours,
        test_storage.test_a_file_that_changes_after_listing_is_not_read,
        test_storage.test_swap_writes_only_over_what_was_expected,
        test_storage.test_a_link_outlives_its_source,
    ],
)
def test_the_contract(folder, check):
    check(folder)


def test_odd_names_come_back_as_they_were_written(folder):
    names = ["100%.jpg", "a%20b.jpg", "a b#1?.jpg", "x&y[1]~*+.jpg", "한글.jpg"]
    for name in names:
        storage.write(f"{folder}/{name}", name.encode())
    listed = storage.list_files(folder)
    assert [storage.open_file(file).read().decode() for file in listed] == sorted(names)
    assert [file.stamp for file in listed] == [storage.stat(file.path).stamp for file in listed]
    assert storage.stat(f"{folder}/a//b") is None
    storage.delete([f"{folder}/absent", *(file.path for file in listed)])
    assert not storage.list_files(folder)


def test_an_empty_object_that_stands_for_a_folder_is_no_file(folder):
    for name in ("a", "a/b", "empty"):
        storage.write(f"{folder}/{name}", b"")
    assert storage.stat(f"{folder}/a") is None
    assert storage.list_files(folder) == [storage.stat(f"{folder}/{name}") for name in ("a/b", "empty")]


def test_a_large_file_goes_up_in_parts(folder, monkeypatch):
    if folder.startswith("gs://"):
        pytest.skip("the stand-in takes no parts")
    monkeypatch.setattr(gcs_azure, "_BYTES_PER_REQUEST", 1000)
    storage.write(f"{folder}/a", memoryview(content := os.urandom(3500)))
    assert storage.read(f"{folder}/a") == content


@pytest.mark.parametrize("before", [None, b"start"])
def test_one_of_many_racing_swaps_wins(folder, before):
    if before:
        storage.write(f"{folder}/a", before)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda racer: storage.swap(f"{folder}/a", b"%d" % racer, before), range(8)))
    assert sum(won) == 1
    assert storage.read(f"{folder}/a") == b"%d" % won.index(True)


def test_faults_are_waited_out_or_named(faulty, monkeypatch):
    proxy, folder = faulty
    monkeypatch.setattr(base, "_MAX_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(base, "_MIN_BACKOFF_SECONDS", 0.001)
    storage.check_writable(folder)
    proxy.loses_answer = lambda request: request.command == "PUT" and not proxy.faults
    assert storage.swap(f"{folder}/0", b"0", None)
    assert proxy.faults["lost"] == 1

    proxy.busy_share = 0.5
    for number in range(1, 10):
        storage.write(f"{folder}/{number}", b"%d" % number)
    assert b"".join(storage.read(file.path) for file in storage.list_files(folder)) == b"0123456789"

    proxy.mend()
    proxy.read_only = True
    with pytest.raises(UserError, match="Cannot write the output"):
        storage.check_writable(folder)
    proxy.down = True
    monkeypatch.setattr(base, "OUTAGE_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(base.StoreDown, match="The same command resumes"):
        storage.read(f"{folder}/0")


def test_a_run_and_an_export_within_the_store(folder, tmp_path):
    posts = write_jsonl(tmp_path / "a.jsonl", [document(str(n), article(n), ["a.jpg"]) for n in range(2)])
    storage.write(f"{folder}/in/a.jsonl", posts.read_bytes())
    storage.write(f"{folder}/in/a.jpg", photo())
    out = run_here("interleaved", f"{folder}/in", f"{folder}/out")
    assert [row["images"][1] for row in rows(out)] == [f"{folder}/in/a.jpg"] * 2
    assert jori.open(out.path).dataset().to_table().to_pylist() == rows(out)
    for format in ("jsonl", "huggingface"):
        assert launch.export(out.path, format, f"{folder}/export").rows == 2
    assert len(storage.list_files(f"{folder}/export")) == 2


def test_wrong_settings_are_named(faulty, monkeypatch):
    proxy, folder = faulty
    monkeypatch.setattr(base, "_FIRST_CONTACT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(base, "_stores_exist", False)
    proxy.down = True
    with pytest.raises(UserError, match=r"does not answer .* Check (GOOGLE|AZURE)_"):
        storage.check_writable(folder)
    proxy.mend()
    if folder.startswith("az://"):
        with pytest.raises(UserError, match="container does not exist"):
            storage.check_writable("az://misspelt/out")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
        gcs_azure._connect.cache_clear()
        with pytest.raises(UserError, match="Check AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"):
            storage.check_writable(folder)
