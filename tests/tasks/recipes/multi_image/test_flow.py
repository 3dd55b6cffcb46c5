"""The multi-image flow as a whole: its tables, reruns, verifier and commands."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.cli import exit_status
from jori.cli.results import print_funnel
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.tasks.engine import garbage
from jori.tasks.recipes.multi_image import replacements
from tests.helpers import photo, write_jsonl
from tests.model_server import ModelServer, error
from tests.multi_image_runs import chat, mixed_rows, only, quiz, run_twins, script, twins_of, verifier, write_source


def test_every_record_ends_once_and_pairs_name_each_other(tmp_path):
    question = "<image><image>What is the dog in image 2 doing?"
    bad = [chat(id, question, "So.") for id in ("gone", "cut")] + [quiz("key", ["a cat", "a dog"], "E")]
    odd = [chat("text", "Hello?", "Hi.", images=0), chat("r1", question, "Again."), chat("r2#twin", question, "So.")]
    source = write_source(tmp_path / "in", [*mixed_rows(20), *bad, *odd])
    (source / "gone-2.jpg").unlink()
    (source / "cut-1.jpg").write_bytes(photo()[:900])
    with (source / "rows.jsonl").open("a") as file:
        file.write('{"id": "b", "con\n')

    result = run_twins(source, tmp_path / "out", "share=1")
    assert result.reasons == {
        "gone": ("images", "missing_image"),
        "cut": ("images", "broken_image"),
        "key": ("read", "answer_not_in_options"),
        "rows.jsonl:27": ("read", "invalid_json"),
    }
    funnel = [(stage.name, stage.unit, stage.entered, stage.rejected) for stage in result.manifest.stages]
    assert funnel == [("read", "rows", 27, 2), ("images", "rows", 25, 2), ("twin", "twins", 22, 0)]
    kept = {row["id"]: row for row in result.kept}
    assert len(kept) == len(result.kept) == 23 + 22 == len(result.signals) - 4
    for id, row in kept.items():
        assert sum(message["content"].count("<image>") for message in row["messages"]) == len(row["images"])
        if id != "text":
            other = kept[row["counterpart"]]
            assert other["counterpart"] == id and other["answerable"] != row["answerable"] == (not row["method"])


def test_a_source_without_images_or_in_no_layout_stops_the_run(tmp_path):
    rows = mixed_rows(3)
    write_source(tmp_path / "pictures", rows)
    source = write_jsonl(tmp_path / "in/rows.jsonl", rows)
    with pytest.raises(UserError, match=r"No image was found.*images\.root"):
        run_twins(source, tmp_path / "out")
    assert len(run_twins(source, tmp_path / "out", f"images.root={tmp_path}/pictures", "share=0").kept) == 3
    with pytest.raises(UserError, match=r"images\.root.*image marks \(1\)"):
        run_twins(write_jsonl(source, [{"question": "<image 1>?", "answer": "So."}]), tmp_path / "out")
    with pytest.raises(UserError, match="Its fields are: title"):
        run_twins(write_jsonl(source, [{"title": "Hello"}]), tmp_path / "out")


@pytest.mark.parametrize("pool_size", [30, 50_000])
def test_rows_do_not_depend_on_workers_or_shards_but_on_the_seed(tmp_path, monkeypatch, pool_size):
    monkeypatch.setattr(replacements, "POOL_SIZE", pool_size)
    source = write_source(tmp_path / "in", mixed_rows(400))
    first = run_twins(source, tmp_path / "a", "share=0.3")
    assert run_twins(source, tmp_path / "b", "share=0.3", "shard_mb=0.001", runner=InProcess(5))[1:] == first[1:]
    assert 95 < len(twins_of(first)) < 145
    assert twins_of(run_twins(source, tmp_path / "a", "share=0.3", "seed=1")).keys() != twins_of(first).keys()


def test_a_new_shard_is_all_that_is_measured_and_changes_few_twins(tmp_path):
    source, settings = write_source(tmp_path / "in", mixed_rows(200)), ("share=1", *only("replace_image"))
    before = twins_of(run_twins(source, tmp_path / "out", *settings))
    result = run_twins(write_source(source, mixed_rows(20, 200), "more.jsonl"), tmp_path / "out", *settings)
    changed = sum(twin != before[id] for id, twin in twins_of(result).items() if id in before)
    assert result.manifest.work.measured == 20 and len(before) == 200 and 0 < changed < 50


def write_hub_parquet(path, count):
    rows = mixed_rows(2 * count)[::2]
    for row in rows:
        row["image_list"] = [{"bytes": photo(32, 24, seed=name), "path": name} for name in row["image_list"]]
    path.parent.mkdir()
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_embedded_images_are_stored_and_restored(tmp_path, folder):
    source = write_hub_parquet(tmp_path / "in/train.parquet", 12)
    trial = run_twins(source, folder, "limit=3", "shard_mb=0.005")
    assert trial.manifest.stages[0].entered == 3 and len(storage.list_files(f"{folder}/images")) == 6
    result = run_twins(source, folder, "share=1", "shard_mb=0.005")
    image = f"{folder}/{result.kept[0]['images'][0]}"
    storage.delete([image])
    again = run_twins(source, folder, "share=1", "shard_mb=0.005").manifest
    assert (again.version, again.work.measured) == (result.manifest.version, 0)
    assert storage.read(image) == photo(32, 24, seed="r0-1.jpg") and len(storage.list_files(f"{folder}/images")) == 24


def test_gc_spares_the_images_and_cache_of_the_current_version(tmp_path, monkeypatch):
    source, output = write_hub_parquet(tmp_path / "in/train.parquet", 12), tmp_path / "out"
    run_twins(source, output)
    shutil.rmtree(source.parent)
    result = run_twins(write_hub_parquet(source, 8), output, "share=1")
    monkeypatch.setattr(garbage, "SPARED_SECONDS", -60)
    assert exit_status(["gc", str(output), "--delete"]) == 0
    left = {str(path.relative_to(output)) for path in output.glob("images/*/*")}
    assert left == {image for row in result.kept for image in row["images"]} and len(left) == 16
    assert run_twins(source, output, "share=0.5").manifest.work.measured == 0


def test_the_verifier_rejects_what_it_can_answer_and_is_asked_once(tmp_path):
    source = write_source(tmp_path / "in", mixed_rows(40))
    (source / "r0-1.jpg").write_bytes(photo(800, 400))
    with ModelServer(script(lambda call: "otter in" in call.text)) as server:
        settings = "share=1", "verify.longest_side=200", *verifier(server)
        result = run_twins(source, tmp_path / "out", *settings)
        failed = {f"r{number}#twin" for number, row in enumerate(mixed_rows(40)) if "otter in" in str(row)}
        assert failed and result.reasons == dict.fromkeys(failed, ("verify", "still_answerable"))
        assert {f"{row['id']}#twin" for row in result.kept if not row["counterpart"]} == failed
        assert {twin["verifier"] for twin in twins_of(result).values()} == {"large"}
        assert max(image.size for call in server.calls for image in call.images) == (200, 100)
        assert not any("Sleeping" in call.text for call in server.calls)
        assert result.manifest.work.model_calls == result.manifest.usage[0].calls == len(server.calls) == 40
    assert "I tried it." in (tmp_path / "out" / result.manifest.report).read_text()
    again = run_twins(source, tmp_path / "out", *settings, "shard_mb=0.001")
    assert again.manifest.work.model_calls == 0 and again[1:] == result[1:]


def test_the_default_model_is_no_verifier(tmp_path):
    with ModelServer(script()) as server:
        default = f"models.default.url={server.url}", "models.default.name=small"
        result = run_twins(write_source(tmp_path / "in", mixed_rows(4)), tmp_path / "out", "share=1", *default)
    assert not server.calls and [twin["verifier"] for twin in twins_of(result).values()] == [None] * 4


@pytest.mark.parametrize(("needed", "changed"), [([2], {2}), ([], set()), ([7], set())])
def test_the_verifier_says_which_image_a_question_needs(tmp_path, needed, changed):
    rows = [
        chat(f"q{number}", "<image><image>두 음식의 차이점을 설명해 줘.", "하나는 국입니다.") for number in range(12)
    ]
    with ModelServer(script(needed=needed)) as server:
        result = run_twins(write_source(tmp_path / "in", rows), tmp_path / "out", "share=1", *verifier(server))
    twins = twins_of(result).values()
    assert {twin["changed_image"] for twin in twins} == changed and len(server.of("Needs")) == 12
    assert len(server.of("Verification")) == len(twins) == 12 * len(changed)
    assert {twin["method"] for twin in twins} == ({"replace_image", "remove_image"} if changed else set())


def test_no_verdict_is_no_pass(tmp_path):
    with ModelServer(lambda call: "It cannot be answered.") as server:
        result = run_twins(write_source(tmp_path / "in", mixed_rows(4)), tmp_path / "out", "share=1", *verifier(server))
    assert set(result.reasons.values()) == {("verify", "off_schema")} and len(result.kept) == len(result.rejected) == 4


def test_an_outage_rejects_nothing_and_the_rerun_does_the_rest(tmp_path):
    source, answered = write_source(tmp_path / "in", mixed_rows(30)), []

    def failing(call):
        return error(503) if len(answered) == 10 else answered.append(call) or script()(call)

    with ModelServer(failing) as server:
        settings = "share=1", "models.patience=0.5", *verifier(server)
        with pytest.raises(RunError, match=server.url):
            run_twins(source, tmp_path / "out", *settings)
        assert not (tmp_path / "out/manifest.json").exists()
        server.script = script()
        result = run_twins(source, tmp_path / "out", *settings)
    assert not result.rejected and result.manifest.work.model_calls == 20


def test_slots_are_filled_from_many_small_files(tmp_path):
    for number in range(20):
        source = write_source(tmp_path / "in", mixed_rows(3, 3 * number), f"{number}.jsonl")
    with ModelServer(script(), seconds=0.5) as server:
        run_twins(source, tmp_path / "out", "share=1", "models.concurrency=24", *verifier(server))
    assert server.most_in_flight == 24


def test_a_trial_opens_only_its_own_images_and_estimates_the_rest(tmp_path):
    source = write_source(tmp_path / "in", mixed_rows(60))
    with ModelServer(script()) as server:
        settings = "share=1", *only("remove_image"), *verifier(server)
        trial = run_twins(source, tmp_path / "out", *settings, "limit=10").manifest
        assert (trial.estimate.records, trial.estimate.usage[0].calls, len(server.calls)) == (60, 60, 10)
        whole = run_twins(source, tmp_path / "out", *settings).manifest
    assert (whole.work.measured, whole.work.model_calls) == (50, 50)


def test_show_tune_report_and_every_export_work(tmp_path, capsys):
    source, output = write_source(tmp_path / "in", mixed_rows(60)), tmp_path / "out"
    result = run_twins(source, output, "share=0.6")
    id, twin = next(iter(twins_of(result).items()))
    assert exit_status(["show", str(output), twin["id"]]) == 0
    shown = capsys.readouterr().out
    assert f"counterpart: {id}" in shown and twin["messages"][1]["content"] in shown
    report = (output / result.manifest.report).read_text()
    assert report.count("data:image/webp") > 30 and "&lt;image&gt;" in report and 'id="twins-delete_option"' in report

    for share, exact in ((0.2, True), (1, False)):
        assert exit_status(["tune", str(output), "--set", f"share={share}", "--json"]) == 0
        forecast, real = json.loads(capsys.readouterr().out), run_twins(source, tmp_path / "real", f"share={share}")
        assert (forecast["kept"], forecast["exact"]) == (len(twins_of(real)), exact)
    assert exit_status(["tune", str(output), "--set", "seed=1"]) == 2 and "seed" in capsys.readouterr().err

    for format in ("jsonl", "webdataset", "huggingface", "llama-factory", "ms-swift"):
        assert exit_status(["export", str(output), "--format", format, "--to", str(tmp_path / format)]) == 0
        assert f"Exported {len(result.kept)} rows" in capsys.readouterr().out


def test_the_summary_counts_the_originals_too(tmp_path, capsys):
    result = run_twins(write_source(tmp_path / "in", mixed_rows(20)), tmp_path / "out")
    print_funnel(str(tmp_path / "out"), result.manifest)
    assert f" twins ({len(result.kept)} rows in all) in version" in capsys.readouterr().out


def test_the_report_shows_a_long_questions_options_and_every_image(tmp_path):
    question = "Which animal is in the tenth image? " + "Look closely. " * 500
    source = write_source(tmp_path / "in", [quiz("long", ["a cat", "a dog", "a yak", "an emu"], "A", question, 11)])
    result = run_twins(source, tmp_path / "out", "share=1")
    pair = (tmp_path / "out" / result.manifest.report).read_text().partition('id="twins"')[2]
    assert pair.count("tenth image") == pair.count("more characters]") == 2
    assert sum(pair.count(option) for option in ("a cat", "a dog", "a yak", "an emu")) >= 7
    assert pair.count("<img") == sum(len(row["images"]) for row in result.kept) > 20
