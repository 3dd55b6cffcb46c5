"""A source of many tiny files, which share their cache files and their table files."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.flows.checks import prepare
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.gui import GuiSettings
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.engine import garbage
from jori.tasks.engine.shards import load_signals, measure_source
from jori.tasks.recipes.gui.reading import sample_reader
from tests.gui_runs import sample, write_samples
from tests.helpers import article, column_by_file, curate, document, forecast, photo, write_jsonl

FILES = 200


def post(number):
    return document(f"p{number % 190}", article(number % 180, 1 if number % 7 == 0 else 5), [f"{number % 5}.jpg"])


@pytest.fixture
def source(tmp_path):
    for number in range(FILES):
        write_jsonl(tmp_path / f"in/{number:03}.jsonl", [post(number)])
    for number in range(4):  # the fifth is missing
        (tmp_path / f"in/{number}.jpg").write_bytes(photo(seed=number))
    return tmp_path / "in"


def inodes(output, result):
    return {(output / name).stat().st_ino for name in result.manifest.tables["signals"].files}


def test_the_rows_are_those_of_files_taken_one_by_one(source, tmp_path, monkeypatch):
    (source / "010.jsonl").write_text("")
    (source / "020.jsonl").write_text("not JSON\n\n" + json.dumps(post(1020)))
    write_jsonl(source / "030.jsonl", [post(number) for number in range(2000, 2040)])  # of several chunks
    write_jsonl(source / "040.jsonl", [{"text": "짧다"}] * 1001)
    pq.write_table(pa.Table.from_pylist([post(1050), post(1051)]), source / "050.parquet")
    (source / "060.jsonl.gz").write_bytes(gzip.compress(json.dumps(post(1060)).encode()))
    together = curate(source, tmp_path / "a", "shard_mb=0.05", runner=InProcess(3))
    monkeypatch.setattr("jori.tasks.engine.reading._FEW_FILES", 1000)
    apart = curate(source, tmp_path / "b", "shard_mb=0.05")
    assert together[1:] == apart[1:] and together.manifest.warnings == apart.manifest.warnings
    assert {"read", "images", "dedup"} < {row["stage"] for row in together.rejected} and together.kept
    assert len(inodes(tmp_path / "a", together)) < 15 < FILES < len(inodes(tmp_path / "b", apart))


def test_a_new_file_is_measured_alone_and_rewrites_one_bundle(source, tmp_path):
    output = tmp_path / "out"
    first = curate(source, output)
    assert len(list(output.glob("cache/*/*.arrow"))) < 15
    write_jsonl(source / "000-new.jsonl", [document("new", article("new"), ["0.jpg"])])
    second = curate(source, output, runner=InProcess(3))
    assert second.manifest.work.measured == 1 and second[1:] == curate(source, tmp_path / "fresh")[1:]
    assert len(inodes(output, second) - inodes(output, first)) == 1 < len(inodes(output, second))
    assert "new" in column_by_file(output, second.manifest, "id")[0]


def test_an_image_that_turns_up_is_measured_for_its_own_rows_alone(source, tmp_path):
    first = curate(source, tmp_path / "out")
    (source / "4.jpg").write_bytes(photo(seed=4))
    second = curate(source, tmp_path / "out")
    assert second.manifest.work.measured == sum(row["stage"] == "images" for row in first.rejected) > 0
    assert second[1:] == curate(source, tmp_path / "fresh")[1:]


def test_gc_and_tune_find_entries_that_were_packed_anew(source, tmp_path, monkeypatch):
    output = tmp_path / "out"
    first = curate(source, output)
    shutil.rmtree(output / "cache")
    assert curate(source, output, runner=InProcess(3)).manifest.version == first.manifest.version
    monkeypatch.setattr(garbage, "SPARED_SECONDS", -10)
    assert not garbage.find_garbage(str(output)).garbage
    assert forecast(str(output), first.manifest, InterleavedSettings()).stages == first.manifest.stages

    curate(source, output, "lines.short_line_chars=9")
    garbage.find_garbage(str(output), delete=True)
    assert curate(source, output, "lines.short_line_chars=9").manifest.work.measured == 0
    assert curate(source, output).manifest.work.measured == FILES


def test_a_wrong_file_among_them_is_named(source, tmp_path):
    write_jsonl(source / "150.jsonl", [{"price": 3}])
    with pytest.raises(UserError, match=r"150\.jsonl is in no layout"):
        curate(source, tmp_path / "out")


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_damaged_pack_is_named(source, tmp_path, length):
    curate(source, tmp_path / "out")
    pack = next((tmp_path / "out").glob("cache/signals/*_pack.arrow"))
    storage.write(str(pack), pack.read_bytes()[:length])
    with pytest.raises(RunError, match=f"{pack.name} is damaged"):
        curate(source, tmp_path / "out")


def test_files_that_are_parsed_together_keep_their_own_datasets(tmp_path):
    for number in range(120):
        dataset = "ab"[number % 2]
        write_samples(tmp_path / "in" / dataset, [sample(f"{dataset}{number}")], f"{number}.jsonl")
    datasets = "datasets=[{name: a, files: 'a/*.jsonl'}, {name: b, files: 'b/*.jsonl'}]"
    run = prepare("gui", str(tmp_path / "in"), str(tmp_path / "out"), load_settings(GuiSettings, None, [datasets]))
    rows = load_signals(run.output, measure_source(run, sample_reader(run)).shards).to_pylist()
    assert len(rows) == 120 and all(row["dataset"] == row["id"][0] == row["image_root"][-1] for row in rows)
