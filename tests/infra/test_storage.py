import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jori.infra import storage
from jori.infra.errors import RunError, UserError


def names(folder, files):
    return [file.path.removeprefix(f"{folder}/") for file in files]


def test_files_come_back_whole_and_by_range(folder):
    storage.write(f"{folder}/한 글/a.bin", b"0123456789")
    assert storage.read(f"{folder}/한 글/a.bin") == b"0123456789"
    assert storage.read(f"{folder}/한 글/a.bin", 3, 4) == b"3456"
    with storage.open_file(storage.stat(f"{folder}/한 글/a.bin")) as stream:
        stream.seek(-2, os.SEEK_END)
        assert (stream.read(5), stream.read(5)) == (b"89", b"")


def test_what_is_absent_is_told_alike_by_both_stores(folder):
    storage.write(f"{folder}/a/b", b"")
    assert storage.stat(f"{folder}/a") is None
    assert storage.stat(f"{folder}/c") is None
    assert storage.list_files(f"{folder}/c") == []
    with pytest.raises(FileNotFoundError):
        storage.read(f"{folder}/c")


def test_listing_is_sorted_and_skips_hidden_files_and_neighbours(folder):
    for name in ("in/b", "in/a/c", "in/.hidden", "in/.git/d", "input/e"):
        storage.write(f"{folder}/{name}", b"x")
    assert names(folder, storage.list_files(f"{folder}/in")) == ["in/a/c", "in/b"]
    assert names(folder, storage.list_files(f"{folder}/in", depth=1)) == ["in/b"]
    assert names(folder, storage.list_files(f"{folder}/in", lambda name: name == "a/c")) == ["in/a/c"]


def test_a_file_that_changes_after_listing_is_not_read(folder):
    storage.write(f"{folder}/a", b"before")
    listed = storage.stat(f"{folder}/a")
    storage.write(f"{folder}/a", b"and after")
    with pytest.raises(RunError, match="changed during the run"), storage.open_file(listed) as stream:
        stream.read(3)


def test_swap_writes_only_over_what_was_expected(folder):
    path = f"{folder}/manifest.json"
    assert storage.swap(path, b"one", None)
    assert not storage.swap(path, b"two", None)
    assert not storage.swap(path, b"two", b"other")
    assert storage.swap(path, b"two", b"one")
    assert storage.read(path) == b"two"


@pytest.mark.parametrize("store", ["tmp_path", "real_bucket"])
@pytest.mark.parametrize("before", [None, b"start"])
def test_one_of_many_racing_swaps_wins(store, before, request):
    path = f"{request.getfixturevalue(store)}/manifest.json"
    if before:
        storage.write(path, before)
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda racer: storage.swap(path, b"%d" % racer, before), range(8)))
    assert sum(won) == 1
    assert storage.read(path) == b"%d" % won.index(True)


def test_a_link_outlives_its_source(folder):
    storage.write(f"{folder}/old/a", b"rows")
    storage.link(f"{folder}/old/a", f"{folder}/new/a")
    storage.delete_folder(f"{folder}/old")
    assert names(folder, storage.list_files(folder)) == ["new/a"]
    assert storage.read(f"{folder}/new/a") == b"rows"


def test_linked_folders_are_followed_but_not_round_a_loop(tmp_path):
    storage.write(f"{tmp_path}/elsewhere/a", b"x")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert names(tmp_path, storage.list_files(f"{tmp_path}/in")) == ["in/more/a"]


def test_other_schemes_are_refused():
    with pytest.raises(UserError, match="neither a local path nor an address"):
        storage.absolute("ftp://host/data")
