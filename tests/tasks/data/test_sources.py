import pytest

from jori.infra.errors import UserError
from jori.tasks.data.readers.sources import find_source


def find(folder, names, source="", size=0):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.truncate(size)
    return find_source(str(folder / source), str(folder / "out"))


@pytest.mark.parametrize(
    ("read", "silent", "reported"),
    [
        ("a.jsonl b/c.parquet d.json.gz", "README.md dataset_info.json a.jpg .e.jsonl out/f.jsonl", ""),
        ("a.jsonl", "", "b.json c.md d.csv"),
        ("data.json", "README.md LICENSE.md dataset_info.json", ""),
        ("1.json 2.json", "", "notes.md"),
        ("README.md a.md", "package.json search.json node_modules/x/y.md node_modules/z.jsonl", ""),
        ("a.html b.md", "", "authors.json c.rst"),
        ("a/README.md b/README.md", "package.json", ""),
        ("0.tar", "0.parquet 0_stats.json README.md", ""),
    ],
)
def test_which_files_of_a_folder_are_read(tmp_path, read, silent, reported):
    source = find(tmp_path, f"{read} {silent} {reported}".split())
    assert list(source.stamps) == read.split()
    assert bool(source.warnings) == bool(reported)
    assert all(name in " ".join(source.warnings) for name in reported.split())


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("*.jsonl", "a.jsonl"), ("**/*.jsonl", "a.jsonl b/c.jsonl"), ("*/*.md", "b/d.md"), ("[x]", "e.json")],
)
def test_globs(tmp_path, pattern, found):
    assert list(find(tmp_path, ["a.jsonl", "b/c.jsonl", "b/d.md", "[x]/e.json"], pattern).stamps) == found.split()


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent", "does not exist"), ("a.csv", "not a kind of file"), ("", r"has 1 file \(a.csv\)")],
)
def test_nothing_to_read(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        find(tmp_path, ["a.csv"], source)


def test_a_new_post_changes_one_bundle(tmp_path):
    names = [f"{number:04}.md" for number in range(1000)]
    before = find(tmp_path, names).parts
    assert [name for part in before for name in part.names] == names
    assert 4 <= len(before) <= 16
    assert len(set(before) - set(find(tmp_path, ["0100a.md"]).parts)) == 1


def test_bundles_are_capped_in_size(tmp_path):
    parts = find(tmp_path, [f"{number}.md" for number in range(7)], size=10 << 20).parts
    assert [len(part.names) for part in parts] == [3, 3, 1]
