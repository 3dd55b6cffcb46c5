"""Versions, the cache, and what a slip may not cost."""

import gzip
import json
import os
import shutil

import pytest

from jori.flows.checks import prepare
from jori.flows.curation import make_version
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.infra.storage import s3
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.engine.run import working
from jori.tasks.recipes.interleaved.recipe import Interleaved
from tests.helpers import TEXT_ONLY, article, column_by_file, curate, document, read_result, write_jsonl


def shard_rows(shard):
    return [document(f"{shard}-{n}", article(f"{shard}{n}", 2 + n) + " 전화 010-4821-7730") for n in range(4)]


@pytest.fixture
def source(tmp_path):
    for shard in "bcd":
        write_jsonl(tmp_path / f"in/{shard}.jsonl", shard_rows(shard))
    return tmp_path / "in"


def run(source, *assignments, output="out", **options):
    return curate(source, source.parent / output, TEXT_ONLY, *assignments, **options)


def inodes(source, result, table="kept"):
    return [(source.parent / "out" / name).stat().st_ino for name in result.manifest.tables[table].files]


def test_the_same_command_measures_nothing_and_makes_no_version(source):
    first = run(source)
    written = (source.parent / "out/manifest.json").read_bytes()
    again = run(source, "workers=7", "images.download_timeout=3")
    assert (first.manifest.work.measured, again.manifest.work.measured) == (12, 0)
    assert [path.name for path in (source.parent / "out/versions").iterdir()] == [first.manifest.version]
    assert (source.parent / "out/manifest.json").read_bytes() == written
    assert not list((source.parent / "out/cache/scratch").iterdir())


@pytest.mark.parametrize("setting", ["sentences.min_sentences=14", "pii.tokens.phone=<전화>", "quality.min_words=1000"])
def test_another_threshold_or_token_measures_nothing(source, setting):
    first, changed = run(source), run(source, setting)
    assert changed.manifest.work.measured == 0 and changed.kept != first.kept
    assert changed[1:] == run(source, setting, output="fresh")[1:]
    assert read_result(source.parent / "out", first.manifest) == first
    assert run(source).manifest.version == read_result(source.parent / "out").manifest.version == first.manifest.version


def test_a_setting_that_changes_a_signal_measures_again(source):
    run(source)
    changed = run(source, "lines.short_line_chars=500")
    assert changed.manifest.work.measured == 12 and not changed.kept


def test_shards_never_share_a_cache_entry_however_alike_their_files_look(source):
    for name in ("x/a", "y/a"):
        path = write_jsonl(source / f"{name}.jsonl", [document(name, article(0))])
        os.utime(path, (0, 0))
    assert {"x/a", "y/a"} <= {row["id"] for row in run(source).signals}


def test_a_mistyped_column_is_refused_also_on_files_that_were_read_before(source):
    run(source)
    with pytest.raises(UserError, match=r"has no field kye, which columns.id names"):
        run(source, "columns.id=kye")


def test_a_new_revision_measures_again(source, monkeypatch):
    first = run(source)
    monkeypatch.setitem(Interleaved.revisions, "signals", 0)
    second = run(source)
    assert second.manifest.work.measured == 12 and second.manifest.version != first.manifest.version


def test_added_changed_and_deleted_shards_give_the_rows_of_a_fresh_run(source):
    first = run(source)
    write_jsonl(source / "a.jsonl", [*shard_rows("a"), shard_rows("x")[0] | {"id": "again"}])
    write_jsonl(source / "b.jsonl", shard_rows("x"))
    (source / "c.jsonl").unlink()
    changed = run(source)
    assert changed[1:] == run(source, output="fresh")[1:]
    assert changed.manifest.work.measured == 9 and [row["stage"] for row in changed.rejected] == ["dedup"]
    assert inodes(source, changed)[2] == inodes(source, first)[2]


def test_no_version_depends_on_the_cache_and_a_damaged_one_is_mended(source):
    first = run(source)
    shutil.rmtree(source.parent / "out/cache")
    assert read_result(source.parent / "out") == first
    (source.parent / "out" / first.manifest.tables["kept"].files[0]).unlink()
    assert run(source)[1:] == first[1:]


class Stopping(InProcess):
    """Dies after the first task of one step."""

    def __init__(self, label):
        super().__init__()
        self.label = label

    def map(self, label, function, *arguments):
        if label == self.label:
            function(*(argument[0] for argument in arguments))
            raise KeyboardInterrupt
        return super().map(label, function, *arguments)


@pytest.mark.parametrize(("label", "left_to_measure"), [("measure", 4), ("dedup: verify", 0), ("write", 0)])
def test_a_stopped_run_resumes_while_readers_see_the_last_whole_version(source, label, left_to_measure):
    first = run(source, "shard_mb=0.05")
    for shard in "ef":
        write_jsonl(source / f"{shard}.jsonl", shard_rows(shard))
    with pytest.raises(KeyboardInterrupt):
        run(source, "shard_mb=0.05", runner=Stopping(label))
    assert read_result(source.parent / "out") == first
    resumed = run(source, "shard_mb=0.05")
    assert resumed.manifest.work.measured == left_to_measure and resumed[1:] == run(source, output="fresh")[1:]


def test_a_compressed_file_resumes_from_its_finished_chunks_with_other_workers(tmp_path):
    rows = [document(n, article(n)) for n in range(60)]
    source = tmp_path / "in/a.jsonl.gz"
    source.parent.mkdir()
    source.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    stopping = Stopping("measure")
    stopping.workers = 3
    with pytest.raises(KeyboardInterrupt):
        run(source.parent, "shard_mb=0.01", runner=stopping)
    resumed = run(source.parent, "shard_mb=0.01", runner=InProcess(2))
    assert 30 < resumed.manifest.work.measured < 50
    assert [(row["id"], row["source_row"]) for row in resumed.signals] == [(str(n), n + 1) for n in range(60)]


def test_of_two_racing_runs_the_second_fails_cleanly(source, folder):
    settings = InterleavedSettings(images={"min_images": 0})
    slow = prepare("interleaved", str(source), folder, settings)
    winner = curate(source, folder, TEXT_ONLY, "sentences.min_sentences=14")
    with pytest.raises(RunError, match="Another run committed"), working(slow, InProcess()):
        make_version(slow)
    assert read_result(folder) == winner


def test_a_source_that_lost_most_of_its_files_needs_allow_shrink(source):
    first = run(source)
    with pytest.raises(UserError, match=r"lacks 2 of the 3 files.*allow_shrink=true"):
        curate(source / "b.jsonl", source.parent / "out", TEXT_ONLY)
    assert read_result(source.parent / "out") == first
    assert len(curate(source / "b.jsonl", source.parent / "out", TEXT_ONLY, "allow_shrink=true").kept) == 4


@pytest.mark.parametrize(
    ("content", "cause"), [("", "files are empty"), ("Access denied\n", "no row is a JSON object")]
)
def test_a_source_without_any_record_never_replaces_a_version(source, content, cause):
    first = run(source)
    for path in source.iterdir():
        path.write_text(content)
    with pytest.raises(UserError, match=cause):
        run(source)
    assert read_result(source.parent / "out") == first


def test_a_file_that_was_whole_and_is_now_cut_stops_the_run(source):
    packed = gzip.compress("".join(json.dumps(document(n, article(n))) + "\n" for n in range(50)).encode())
    (source / "e.jsonl.gz").write_bytes(packed)
    first = run(source)
    (source / "e.jsonl.gz").write_bytes(packed[: len(packed) // 2])
    with pytest.raises(UserError, match=r"e.jsonl.gz is cut short, but was whole"):
        run(source)
    assert read_result(source.parent / "out") == first
    accepted = run(source, "allow_shrink=true")
    assert "e.jsonl.gz is cut short" in accepted.manifest.warnings[0] and 20 < len(accepted.kept) < 50


@pytest.mark.parametrize(
    ("manifest", "message"), [('{"name": "my app"}', "not a jori manifest"), ('{"format": 99}', "newer jori")]
)
def test_a_manifest_that_is_not_ours_is_left_alone(source, manifest, message):
    storage.write(f"{source.parent}/out/manifest.json", manifest.encode())
    with pytest.raises(UserError, match=message):
        run(source)
    assert [path.name for path in (source.parent / "out").iterdir()] == ["manifest.json"]


def test_an_output_inside_the_source_is_not_read_back(source):
    first = curate(source, source / "out", TEXT_ONLY)
    assert curate(source, source / "out", TEXT_ONLY).manifest.version == first.manifest.version
    other = curate(source, source / "other", TEXT_ONLY)
    assert other[1:] == first[1:] and not other.manifest.warnings


@pytest.mark.parametrize("pattern", ["[2024] 블로그/*.jsonl", "[2024] 블로그/[bcd].jsonl", "*4] 블로그/*.jsonl"])
def test_a_glob_may_start_in_a_folder_with_brackets_in_its_name(source, pattern):
    source.rename(source.parent / "[2024] 블로그")
    assert len(curate(source.parent / pattern, source.parent / "out", TEXT_ONLY).kept) == 12


def test_one_shard_added_to_a_thousand_on_s3_downloads_only_what_it_touches(real_bucket):
    def upload(shard, *rows):
        storage.write(f"{real_bucket}/in/{shard:04}.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())

    storage.overlapped(
        real_bucket, lambda shard: upload(shard, document(f"old{shard}", article(shard))), range(1, 1002)
    )
    first = curate(f"{real_bucket}/in", f"{real_bucket}/out", TEXT_ONLY)
    assert first.manifest.work.measured == len(first.kept) == 1001

    upload(0, document("new", article("new")), document("displacing", article(500)))
    fetched = []
    s3._new_client().meta.events.register(
        "provide-client-params.s3.GetObject", lambda params, **_: fetched.append(params["Key"])
    )
    second = curate(f"{real_bucket}/in", f"{real_bucket}/out", TEXT_ONLY)
    bundles = [set(names) for names in column_by_file(f"{real_bucket}/out", second.manifest, "source_file")]
    touched = [names for names in bundles if names & {"0000.jsonl", "0500.jsonl"}]
    assert {key[3:] for key in fetched if key.startswith("in/")} == set.union(*touched) and len(bundles) > 10
    assert len([key for key in fetched if key.startswith("out/cache/signals")]) < 50
    assert second.manifest.work.measured == 2 and len(second.kept) == 1002
    assert [(row["id"], row["duplicate_of"]) for row in second.rejected] == [("old500", "displacing")]
