"""The commands that start no engine."""

import base64
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from jori.cli import exit_status
from jori.infra.storage import s3
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, photo, read_result, write_jsonl


@pytest.fixture
def jori(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert exit_status([str(argument) for argument in arguments]) == status
        stdout, stderr = capsys.readouterr()
        if status:
            assert not stdout and len(stderr.splitlines()) == 1
        return stderr if status else stdout

    return call


@pytest.fixture
def output(tmp_path):
    curate(EXAMPLE, tmp_path / "out")
    return tmp_path / "out"


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def flags(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"pydantic", "pyarrow"}),
        (["run", "interleaved", "--source=a", "--output=b", "--set=wrong=1"], {"pyarrow"}),
        (["run", "interleaved", "--source=absent", "--output=b"], set()),
        (["tune", "out", "--set=language.min_score=0.5"], set()),
    ],
)
def test_quick_answers_import_nothing_heavy(output, arguments, unwanted):
    script = f"import sys, jori.cli; jori.cli.exit_status({arguments}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=output.parent).stdout
    assert "typer" in loaded.split() and not set(loaded.split()) & {"ray", "prefect", "numba", "boto3", *unwanted}


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, [], "does not exist"),
        ({"a.jsonl.gz": b"plain text"}, [], "a.jsonl.gz is damaged"),
        ({"a.parquet": b"PAR1"}, [], "a.parquet is damaged"),
        ({"a.jsonl": '{"text": "한국어로 쓴 글입니다"}\n'.encode("utf-16")}, [], "UTF-16"),
        ({"a.jsonl": b'{"title": "a", "body": "b"}\n'}, [], "title, body"),
        ({}, flags("dedup.treshold=0.9"), "Did you mean dedup.threshold?"),
        ({}, flags("pii.tokens.phone=\udcff"), "is not UTF-8"),
        ({}, flags("images.min_side=99999999999999999999"), "images.min_side cannot be"),
        ({}, ["--output", "s3://"], "names no bucket"),
        ({}, ["--config", "absent.yaml"], "Cannot read absent.yaml"),
    ],
)
def test_wrong_input_gets_one_message_and_leaves_the_output_alone(jori, output, files, arguments, message):
    source = shutil.copytree(EXAMPLE, output.parent / "in") if files else output.parent / "absent"
    for name, content in files.items():
        (source / name).write_bytes(content)
    before = snapshot(output)
    assert message in jori("run", "interleaved", "--source", source, "--output", output, *arguments, status=2)
    assert snapshot(output) == before


def test_a_missing_bucket_is_named(jori, bucket, tmp_path):
    assert f"{bucket}-not" in jori("run", "interleaved", "--source", f"{bucket}-not/a", "--output", tmp_path, status=2)


def test_an_endpoint_without_a_scheme_is_named(jori, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9")
    s3._new_client.cache_clear()
    assert "starts with http://" in jori("show", bucket, status=2)


def test_a_damaged_cache_entry_is_named(jori, output):
    (entry,) = output.glob("cache/signals/*")
    entry.write_bytes(entry.read_bytes()[:1000])
    assert f"{entry} is damaged" in jori("tune", output, status=1)


def test_settings_are_printed_with_overrides(jori):
    assert '  code: "en"  # ' in jori("settings", "interleaved", *flags("preset=english"))
    assert "The flows are: clean, interleaved" in jori("settings", "interleave", status=2)


@pytest.mark.parametrize("command", [["show"], ["tune"], ["gc"], ["export", "--format=jsonl", "--to=x"]])
def test_a_folder_without_a_run_is_named(jori, tmp_path, command):
    assert "holds no finished jori run" in jori(*command, tmp_path, status=2)


def test_show_explains_a_record(jori, folder, tmp_path):
    rows = [document("a", article(0)), document("b", article(0)), document("[red]c", "\x1b[2J" + article(1, 1)), []]
    curate(write_jsonl(tmp_path / "in/posts.jsonl", rows), folder, TEXT_ONLY, "quality.min_words=100")
    assert "Kept 1 of 4 documents" in jori("show", folder)
    assert "\nkept\n" in jori("show", folder, "a") and article(0) in jori("show", folder, "a")
    assert "rejected at dedup as duplicate: 1.00 similar to a, which stays" in jori("show", folder, "b")
    assert "rejected at read as not_an_object" in jori("show", folder, "posts.jsonl:4")
    shown = jori("show", folder, "[red]c")
    assert (
        shown.startswith("[red]c\nfrom posts.jsonl, row 3\nrejected at quality as too_few_words")
        and "\x1b" not in shown
    )
    assert [line.split()[:2] for line in shown.splitlines() if "breaks it" in line] == [["quality.min_words", "100"]]
    assert json.loads(jori("show", folder, "b", "--json"))["signals"]["duplicate_of"] == "a"
    assert "no record with the id 'z'" in jori("show", folder, "z", status=2)


@pytest.mark.parametrize(
    "assignments",
    [
        [],
        ["quality.min_words=260"],
        ["dedup.threshold=1"],
        ["images.min_side=8", "images.max_aspect=null"],
        ["images.max_repeats=1"],
        ["language.min_score=0", "repetition.max_duplicate_5grams=null", TEXT_ONLY],
    ],
)
def test_tune_foretells_a_run_exactly_and_writes_nothing(jori, output, assignments):
    before = snapshot(output)
    answer = json.loads(jori("tune", output, "--json", *flags(*assignments)))
    assert snapshot(output) == before
    real = curate(EXAMPLE, output, *assignments)
    assert answer["exact"] and (answer["kept"], answer["kept_now"]) == (len(real.kept), 8)
    assert answer["stages"] == real.manifest.model_dump()["stages"]


def test_tune_starts_from_the_settings_of_the_version(jori, tmp_path):
    curate(EXAMPLE, tmp_path, TEXT_ONLY)
    assert "Would keep 10 of 17 documents (+1 on the current 9)" in jori("tune", tmp_path, *flags("dedup.threshold=1"))


def test_tune_says_what_it_cannot_know(jori, output):
    answer = jori("tune", output, *flags("sentences.min_sentences=1"))
    assert "up to about 9 of 17" in answer and "1 document would now pass on text, with images that have" in answer
    assert "cannot tell what another stop_words" in jori("tune", output, *flags("quality.stop_words=[이]"), status=2)
    assert "cannot tell what another preset" in jori("tune", output, *flags("preset=english"), status=2)
    shutil.rmtree(output / "cache")
    assert "no stored signals" in jori("tune", output, status=2)


def test_tune_works_again_once_a_rerun_has_refilled_the_cache(jori, output):
    curate(EXAMPLE, output, "quality.min_words=200")
    shutil.rmtree(output / "cache")
    kept = len(curate(EXAMPLE, output, "quality.min_words=200").kept)
    age(output)
    jori("gc", output, "--delete")
    assert json.loads(jori("tune", output, "--json"))["kept"] == kept


def test_export_writes_a_folder(jori, output):
    assert "Exported 8 rows" in jori("export", output, "--format", "jsonl", "--to", output.parent / "export")
    assert (output.parent / "export/README.md").is_file()


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)


@pytest.fixture
def history(tmp_path):
    """Three versions, each with an embedded image of its own."""
    results = []
    for seed in range(3):
        image = "data:image/jpeg;base64," + base64.b64encode(photo(seed=seed)).decode()
        source = write_jsonl(tmp_path / "in/a.jsonl", [document(seed, article(seed), [image])])
        results.append(curate(source, tmp_path / "out"))
    return tmp_path / "out", results


def test_gc_removes_only_what_no_staying_version_needs(jori, history):
    output, (old, pinned, current) = history
    others = [
        f"pins/{pinned.manifest.version}",
        "cache/replies/a.log",
        "reviews/a",
        "images/mine.png",
        "versions/notes",
    ]
    others += [f"images/10/{'10' * 16}.jpg", "cache/images/mine.txt", "cache/scratch/mine.txt"]
    for name in [*others, f"cache/scratch/{'a' * 32}/alive", f"versions/{current.manifest.version}/kept/_a.partial"]:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).touch()
    age(output)
    before = snapshot(output)
    assert f"Can remove version {old.manifest.version}" in jori("gc", output) and snapshot(output) == before

    jori("gc", output, "--delete")
    assert not (output / "versions" / old.manifest.version).exists() and not list(output.rglob("*.partial"))
    assert [(output / result.kept[0]["images"][1]).exists() for result in (old, pinned, current)] == [False, True, True]
    assert all((output / name).exists() for name in others) and not list(output.glob("cache/scratch/a*"))
    assert len(list(output.glob("cache/*/*.arrow"))) == 4
    assert [read_result(output, result.manifest) for result in (pinned, current)] == [pinned, current]
    assert curate(output.parent / "in", output).manifest.work.measured == 0
    assert "Nothing to remove" in jori("gc", output)


@pytest.mark.parametrize("reason", ["under a day old", "a run is under way"])
def test_gc_spares_what_is_young_or_may_be_in_use(jori, history, reason):
    output, _ = history
    if reason == "a run is under way":
        age(output)
        write_jsonl(output / "cache/scratch" / ("a" * 32) / "alive", [])
    before = snapshot(output)
    assert reason in jori("gc", output, "--delete") and snapshot(output) == before
