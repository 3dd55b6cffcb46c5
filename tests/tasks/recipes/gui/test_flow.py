"""The gui flow against scripted verifiers."""

import asyncio
import json
import random
import re
from collections import Counter

import pytest
from PIL import Image

from jori.cli import exit_status
from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.runner import InProcess
from jori.infra.settings import load_settings
from jori.schemas.gui import GuiSettings
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.gui import cross_check, recipe, screens
from tests.gui_runs import MODELS, as_told, run_gui, said, sample, screenshot, told, verifiers, write_samples
from tests.helpers import forecast, write_jsonl
from tests.model_server import ModelServer, error, reply
from tests.pdf_runs import run_flow

ALL, STAGE_ONE = "cross_check.classify_all=true", "cross_check.enabled=false"
FAR, ELSEWHERE = (0.1, 0.1), (0.9, 0.9)


@pytest.fixture
def server():
    with ModelServer(as_told, MODELS) as started:
        yield started


def types(result):
    return {row["id"]: row["type"] or row["reason"] for row in result.signals}


def random_samples(count, seed=0, first_right=0.9, images=3):
    rng = random.Random(seed)

    def guess(label, right):
        near = round(label[0] + rng.uniform(-0.03, 0.03), 3), label[1]
        return near if rng.random() < right else rng.choice([FAR, FAR, ELSEWHERE, None])

    labels = [(round(rng.uniform(0.3, 0.7), 3), 0.5) for _ in range(count)]
    return [
        sample(f"s{n}", label, guess(label, first_right), guess(label, 0.8), f"{n % images}.png")
        for n, label in enumerate(labels)
    ]


@pytest.mark.parametrize("size", [None, (1920, 1080), (1080, 2400), (3840, 2160)])
@pytest.mark.parametrize("names", [("UI-Venus-Ground-7B", "GTA1-7B"), ("Qwen3-VL-8B", "UI-Venus-Ground-7B")])
def test_real_samples_get_their_expected_type_at_any_screen_size(shared, tmp_path, size, names):
    rows = json.loads((shared / "data/gui/aguvis_layout.json").read_text())
    source = shared / "data/gui"
    if size:
        source = tmp_path / "in"
        (source / "images").mkdir(parents=True)
        (source / "rows.json").write_text(json.dumps(rows))
        for row in rows:
            Image.open(shared / "data/gui" / row["image"]).resize(size, 0).save(source / row["image"], "JPEG")
    plan = {}
    for row in rows:
        asked, action = (turn["value"] for turn in row["conversations"])
        if click := re.fullmatch(r"pyautogui.click\(x=([\d.]+), y=([\d.]+)\)", action):
            x, y = map(float, click.groups())
            near, far, other = (x + 0.045 * (1 if x < 0.5 else -1), y), ((x + 0.5) % 1, y), (x, (y + 0.5) % 1)
            kinds = [("A", near, (x, y)), ("B", far, far), ("C", far, near), ("D", far, other), ("C", near, None)]
            plan[asked.removeprefix("<image>\n")] = kinds[len(plan) % 5]

    def script(call):
        (points,) = [points for instruction, (_, *points) in plan.items() if instruction in call.text]
        return said(call, points[names.index(call.model)])

    with ModelServer(script, MODELS) as server:
        result = run_flow("gui", source, tmp_path / "out", *verifiers(server, names=names), ALL)
    assert {row["instruction"]: row["type"] for row in result.signals if row["type"]} == {
        instruction: kind for instruction, (kind, *_) in plan.items()
    }
    assert len(plan) == 11 and sum(bool(row["unchecked"]) for row in result.kept) == 5 and len(server.calls) == 22
    assert not any("pyautogui" in call.text for call in server.calls)


def test_each_case_of_the_cross_check(tmp_path, server):
    box = {"box": [0.2, 0.4, 0.9, 0.6]}
    rows = [
        sample("A"),
        sample("C", first=FAR),
        sample("C~silent", first=None),
        sample("B", first=FAR, second=(0.12, 0.1)),
        sample("D", first=FAR, second=ELSEWHERE),
        sample("unverified", first=None, second=None),
        sample("unverified~far", first=FAR, second=None),
        sample("A~in-box", first=(0.21, 0.5), second=(0.89, 0.41), **box),
        sample("D~beside-box", first=(0.18, 0.5), second=(0.5, 0.7), **box),
        sample("D~outside", (0.99, 0.5), first=(1.02, 0.5), second=(1.02, 0.5)),
        sample("off_screen", (1.2, 0.5)),
        sample("off_screen~box", box=[0.9, 0.9, 1.3, 1.0]),
        sample("missing", image="missing.png"),
        sample("low_std", image="flat.png"),
        sample("low_entropy", image="speck.png"),
        sample("not_an_image", image="page.png"),
    ]
    (tmp_path / "in").mkdir()
    Image.new("RGB", (320, 200), "grey").save(tmp_path / "in/flat.png")
    speck = Image.new("L", (1000, 1000))
    speck.paste(255, (0, 0, 20, 20))
    speck.save(tmp_path / "in/speck.png")
    (tmp_path / "in/page.png").write_text("<html>404</html>")
    result = run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", server, ALL)
    assert types(result) == {row["id"]: row["id"].partition("~")[0] for row in rows}
    assert result.kept_ids == ["A", "A~in-box", "C", "C~silent"] and len(server.calls) == 20
    assert [(stage.name, stage.rejected) for stage in result.manifest.stages] == [
        ("read", 0),
        ("screenshot", 4),
        ("label", 2),
        ("cross_check", 6),
        ("balance", 0),
    ]
    assert "B" in run_gui(tmp_path / "in", tmp_path / "out", server, ALL, "cross_check.keep_b=true").kept_ids
    assert exit_status(["show", str(tmp_path / "out"), "D"]) == 0


def test_kept_rows_are_conversations_for_all_three_tasks(tmp_path):
    rows = [
        {"id": "point", "image": "s.png", "instruction": "the <point>1, 2</point> <image> tab", "point": [80, 50]},
        {"id": "box", "image": "s.png", "instruction": "저장 버튼", "box": [32, 20, 321, 100]},
        {"id": "what", "image": "s.png", "instruction": "A save button", "point": [160, 50], "task": "referring"},
        {"id": "act", "image": "s.png", "instruction": "Save it", "action": "click(x=160, y=150)", "task": "action"},
    ]
    result = run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", None, STAGE_ONE, "dataset.space=pixels")
    turns = {row["id"]: [message["content"] for message in row["messages"]] for row in result.kept}
    assert {id: answer for id, (_, answer) in turns.items()} == {
        "point": "<point>0.25, 0.25</point>",
        "box": "<box>0.1, 0.1, 1, 0.5</box>",
        "what": "A save button",
        "act": "click(<point>0.5, 0.75</point>)",
    }
    assert all(asked.startswith("<image>\n") and asked.count("<image>") == 1 for asked, _ in turns.values())
    assert "<point>0.5, 0.25</point>" in turns["what"][0] and "<point>" not in turns["point"][0]
    assert "상자" in turns["box"][0]
    assert {(row["images"][0], row["width"], row["height"]) for row in result.kept} == {
        (f"{tmp_path}/in/s.png", 320, 200)
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_kept_set_is_the_same_without_asking_everything(tmp_path, seed):
    source = write_samples(tmp_path / "in", random_samples(1000, seed))
    results = []
    with ModelServer(as_told, MODELS, keep_bodies=False) as server:
        for name, flags in (("some", ()), ("all", (ALL,))):
            results.append(run_gui(source, tmp_path / name, server, f"seed={seed}", *flags))
    some, every = results
    assert some.kept_ids == every.kept_ids and some.reasons == every.reasons
    assert every.manifest.work.model_calls == 2000 >= 1.7 * some.manifest.work.model_calls
    assert all(types(every)[id] in kind for id, kind in types(some).items())
    assert 25 < sum(row["audited"] for row in some.signals) < 75 and "A/C" not in types(every).values()


def test_another_distance_sends_only_new_requests_and_gives_a_fresh_runs_rows(tmp_path, server):
    source = write_samples(tmp_path / "in", random_samples(150))
    first = run_gui(source, tmp_path / "out", server)
    before = len(server.calls)
    tight = run_gui(source, tmp_path / "out", server, "cross_check.distance=0.01")
    assert before < len(server.calls) == len({call.digest for call in server.calls})
    assert tight.manifest.work.measured == 0 and len(tight.kept) < len(first.kept)
    assert tight[1:] == run_gui(source, tmp_path / "fresh", server, "cross_check.distance=0.01")[1:]
    loose = run_gui(source, tmp_path / "out", server, "cross_check.distance=0.06")
    assert loose[1:] == run_gui(source, tmp_path / "fresh2", server, "cross_check.distance=0.06")[1:]
    server.stop()
    assert run_gui(source, tmp_path / "out", server).manifest.version == first.manifest.version


@pytest.fixture
def decoded(monkeypatch):
    contents = []

    def examine(content, *arguments, real=screens.examine):
        contents.append(content)
        return real(content, *arguments)

    monkeypatch.setattr(screens, "examine", examine)
    monkeypatch.setattr(cross_check, "examine", examine)
    return contents


@pytest.mark.parametrize("flags", [(), (STAGE_ONE,)])
def test_a_screenshot_is_decoded_once_whatever_shards_its_questions_are_in(tmp_path, server, decoded, flags):
    rows = random_samples(300, images=25)
    write_samples(tmp_path / "in", rows[:220], "a.jsonl")
    source = write_samples(tmp_path / "in", rows[220:], "b.jsonl")
    first = run_gui(source, tmp_path / "out", server, "shard_mb=0.005", *flags)
    assert len(decoded) == len(set(decoded)) == 25
    assert sum(row["opens_image"] for row in first.signals if row["dataset"] == "a") == 25

    # Nor again, with other workers; a changed one is.
    screenshot(source / "3.png", seed="new")
    second = run_gui(source, tmp_path / "out", server, "shard_mb=0.005", *flags, runner=InProcess(1))
    assert len(decoded) == 26 and second.manifest.work.measured == 12 and second.kept == first.kept


def test_another_revision_measures_the_screenshots_again(tmp_path, decoded, monkeypatch):
    source = write_samples(tmp_path / "in", random_samples(6))
    run_gui(source, tmp_path / "out", None, STAGE_ONE)
    for step, decodings in (("tables", 3), ("screenshots", 6)):
        monkeypatch.setitem(recipe.Gui.revisions, step, recipe.Gui.revisions[step] + 1)
        run_gui(source, tmp_path / "out", None, STAGE_ONE)
        assert len(decoded) == decodings


def test_a_wrong_profile_stops_the_run_after_200_samples(tmp_path, server):
    source = write_samples(tmp_path / "in", random_samples(600))
    server.script = lambda call: as_told(call) if call.model != "GTA1-7B" else "(3,3)"
    with pytest.raises(UserError, match=r"second verifier is near the label on only 0 of 200 .* dataset data\b"):
        run_gui(source, tmp_path / "out", server)
    assert Counter(call.model for call in server.calls)["GTA1-7B"] == 200 and len(server.calls) <= 400
    write_samples(source, random_samples(150))
    assert run_gui(source, tmp_path / "out", server).kept


def test_one_wrong_dataset_among_good_ones_is_named(tmp_path, server):
    write_samples(tmp_path / "in", random_samples(400), "good.jsonl")
    source = write_samples(
        tmp_path / "in", [sample(f"x{n}", FAR, (0.5, 0.5), (0.5, 0.5)) for n in range(210)], "odd.jsonl"
    )
    with pytest.raises(UserError, match="of the dataset odd"):
        run_gui(source, tmp_path / "out", server)


def test_an_outage_rejects_nothing(tmp_path, server):
    source = write_samples(tmp_path / "in", [sample(f"s{n}") for n in range(50)])
    server.script = lambda call: as_told(call) if sum(bool(one.answered) for one in server.calls) < 10 else error(503)
    with pytest.raises(RunError, match="has not answered"):
        run_gui(source, tmp_path / "out", server, "models.patience=0.3", "models.concurrency=1")
    server.script = as_told
    assert len(run_gui(source, tmp_path / "out", server).kept) == 50


def test_predictions_from_files_decide_as_live_verifiers_do(tmp_path, server):
    rows = random_samples(400)
    source = write_samples(tmp_path / "in", rows)
    write_jsonl(
        source / "venus.jsonl", [{"id": row["id"], "point": told(row["instruction"], 0)} for row in reversed(rows)]
    )
    replies = [
        {"id": row["id"], "reply": json.dumps([{"point_2d": [round(1000 * one) for one in point]}])}
        for row in rows
        if (point := told(row["instruction"], 1))
    ]
    write_jsonl(tmp_path / "qwen/0.jsonl", replies[:100])
    write_jsonl(tmp_path / "qwen/1.jsonl", replies[99:])
    first = f"models.first.predictions={source}/venus.jsonl"
    second = f"models.second.predictions={tmp_path}/qwen", "models.second.profile=qwen3-vl"
    from_files = run_gui(source, tmp_path / "out", None, first, *second, "shard_mb=0.01")
    assert f"{400 - len(replies)} samples have no prediction" in from_files.manifest.warnings[0]
    assert types(from_files) == types(run_gui(source / "data.jsonl", tmp_path / "live", server, ALL))

    server.calls.clear()
    mixed = run_gui(source, tmp_path / "mixed", None, first, *verifiers(server)[2:])
    assert mixed.kept_ids == from_files.kept_ids and 0 < len(server.calls) < 100


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([{"id": "a", "point": [160, 100]}], "must run from 0 to 1"),
        ([{"id": "z", "point": [0.5, 0.5]}], "No id in"),
        ([{"id": "a", "point": [0.5, 0.5]}, {"id": "a", "point": [0.1, 0.5]}], "two different rows"),
        ([{"id": "a", "reply": "(1,2)"}], "models.first.profile"),
        ([{"id": "a", "x": 0.5, "y": 0.5}], "has the fields id, x, y"),
    ],
)
def test_unclear_predictions_are_refused(tmp_path, predictions, message):
    path = write_jsonl(tmp_path / "predictions.jsonl", predictions)
    flags = [f"models.{name}.predictions={path}" for name in ("first", "second")]
    with pytest.raises(UserError, match=message):
        run_gui(write_samples(tmp_path / "in", [sample("a")]), tmp_path / "out", None, *flags)


def test_verifiers_and_their_profiles_are_never_guessed(tmp_path, server):
    source = write_samples(tmp_path / "in", [sample("a")])
    with pytest.raises(UserError, match=r"cross_check\.enabled=false"):
        run_gui(source, tmp_path / "out", None)
    with pytest.raises(UserError, match="No model is set for the second"):
        run_gui(source, tmp_path / "out", None, f"models.default.url={server.url}", "models.default.name=GTA1-7B")
    with pytest.raises(UserError, match=r"models\.first\.profile"):
        run_gui(source, tmp_path / "out", server, "models.first.name=UI-Venus-1.5-8B")


def by_domain(counts):
    return [sample(f"{domain}{n}", domain=domain) for domain, count in counts.items() for n in range(count)]


def test_balancing_thins_the_larger_domains(tmp_path):
    source = write_samples(tmp_path / "in", by_domain({"web": 100, "mobile": 20, "desktop": 50, None: 7}))
    result = run_gui(
        source, tmp_path / "out", None, STAGE_ONE, "balance.enabled=true", "balance.web=2", "shard_mb=0.002"
    )
    assert Counter(row["domain"] for row in result.kept) == {"web": 40, "mobile": 20, "desktop": 20, None: 7}
    assert set(result.reasons.values()) == {("balance", "surplus")}
    assert sum(row["opens_image"] for row in result.signals if not row["stage"]) == 4


def test_a_share_is_translated_after_the_check(tmp_path, server):
    rows = [*(sample(f"s{n}") for n in range(100)), sample("gone", first=FAR, second=FAR), sample("한글")]
    writer = f"models.writer.url={server.url}", "models.writer.name=writer", "translate.share=0.5"
    result = run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", server, *writer)
    translated = [row for row in result.kept if row["writer"]]
    assert 35 < len(translated) == len(server.of("Translation")) < 65
    assert all(row["language"] == "ko" and "번역: Open" in row["messages"][0]["content"] for row in translated)
    assert not any("번역" in call.text for call in server.calls)


def test_a_writer_that_cannot_translate_at_all_stops_the_run(tmp_path, server):
    source = write_samples(tmp_path / "in", [sample(f"s{n}") for n in range(30)])
    writer = STAGE_ONE, f"models.writer.url={server.url}", "models.writer.name=writer", "translate.share=1"
    server.script = lambda call: "No."
    with pytest.raises(RunError, match="writer has given no usable reply"):
        run_gui(source, tmp_path / "out", None, *writer)
    kept = run_gui(source, tmp_path / "out", None, *writer, "models.give_up_after=null").kept
    assert len(kept) == 30 and {row["language"] for row in kept} == {"en"}


@pytest.mark.parametrize("flags", [(), (STAGE_ONE, "translate.share=1")])
def test_the_servers_are_filled_from_several_groups_at_once(tmp_path, server, monkeypatch, flags):
    """No partition or group has 32 samples, and the server answers only once it holds as many requests."""

    async def when_full(call):
        async with asyncio.timeout(20):
            while server.most_in_flight < 32:
                await asyncio.sleep(0.01)
        return as_told(call)

    monkeypatch.setattr(recipe, "_ROWS_PER_GROUP", 1)
    server.script, writer = when_full, (f"models.writer.url={server.url}", "models.writer.name=writer")
    source = write_samples(tmp_path / "in", [sample(f"s{n}", image=f"{n}.png") for n in range(48)])
    result = run_gui(source, tmp_path / "out", server, "models.concurrency=32", "shard_mb=0.001", *writer, *flags)
    assert len(result.kept) == 48 and len(result.manifest.tables["kept"].files) > 2 and server.most_in_flight == 32


def test_a_trial_estimates_the_whole(tmp_path, server):
    source = write_samples(tmp_path / "in", [sample(f"s{n}") for n in range(100)])
    trial = run_gui(source, tmp_path / "out", server, ALL, "limit=10", "shard_mb=0.002")
    assert len(trial.kept) == 10 and len(server.calls) == 20
    assert trial.manifest.estimate.usage == run_gui(source, tmp_path / "out", server, ALL).manifest.usage
    assert len(server.calls) == 200


@pytest.mark.parametrize(
    "changes",
    [["cross_check.distance=0.01"], ["cross_check.keep_b=true", "balance.enabled=true"], ["screenshot.min_std=100"]],
)
def test_tune_agrees_with_a_run(tmp_path, server, changes):
    rows = [row | {"domain": ("web", "web", "mobile")[n % 3]} for n, row in enumerate(random_samples(120))]
    source = write_samples(tmp_path / "in", [*rows, sample("m", image="missing.png"), sample("o", (2, 2))])
    manifest = run_gui(source, tmp_path / "out", server, ALL).manifest
    foreseen = forecast(str(tmp_path / "out"), manifest, load_settings(GuiSettings, None, changes, manifest.settings))
    assert (
        foreseen.stages == run_gui(source, tmp_path / "out", server, ALL, *changes).manifest.stages != manifest.stages
    )
    assert not foreseen.unknown


def test_tune_names_the_very_samples_that_balancing_would_reject(tmp_path, monkeypatch):
    source = write_samples(tmp_path / "in", by_domain({"web": 60, "mobile": 20, "desktop": 30, None: 7}))
    manifest = run_gui(source, tmp_path / "out", None, STAGE_ONE, "seed=3").manifest
    changes, verdicts = ["balance.enabled=true", "balance.web=2", "balance.desktop=0"], []
    monkeypatch.setattr(Forecast, "add", lambda _, table: verdicts.extend(table.to_pylist()))
    forecast(tmp_path / "out", manifest, load_settings(GuiSettings, None, changes, manifest.settings))
    result = run_gui(source, tmp_path / "out", None, STAGE_ONE, "seed=3", *changes)
    assert verdicts == [{name: row[name] for name in ("id", "stage", "reason")} for row in result.signals]
    assert len(result.rejected) == 50


def test_tune_says_when_it_would_need_the_second_verifier(tmp_path, server):
    manifest = run_gui(write_samples(tmp_path / "in", random_samples(50)), tmp_path / "out", server).manifest
    settings = load_settings(GuiSettings, None, ["cross_check.distance=0.01"], manifest.settings)
    assert "would need a point" in forecast(str(tmp_path / "out"), manifest, settings).unknown[0]


def test_s3_gives_the_same_decisions(tmp_path, bucket, server):
    source = write_samples(tmp_path / "in", random_samples(40))
    for path in source.iterdir():
        storage.write(f"{bucket}/in/{path.name}", path.read_bytes())
    remote = run_gui(f"{bucket}/in", f"{bucket}/out", server)
    assert types(remote) == types(run_gui(source, tmp_path / "out", server))
    assert remote.kept[0]["images"][0].startswith(f"{bucket}/in/")


def test_the_place_that_is_checked_is_the_one_that_is_trained_on(tmp_path, server):
    rows = [
        sample("odd", action="click(x=0.9, y=0.9)"),
        sample("inside", box=[0.4, 0.4, 0.6, 0.6], action="click(x=0.41, y=0.5)"),
    ]
    result = run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", server)
    assert result.kept_ids == ["inside"] and [row["target"] for row in result.signals] == [
        [0.9, 0.9],
        [0.4, 0.4, 0.6, 0.6],
    ]


def test_neither_a_goal_nor_a_label_reaches_a_verifier(tmp_path, server):
    def row(*prompts):
        turns = [(("human", prompt), ("gpt", "pyautogui.click(x=0.34, y=0.63)")) for prompt in prompts]
        return {
            "image": "s.png",
            "conversations": [{"from": who, "value": said} for turn in turns for who, said in turn],
        }

    rows = [
        row("<image>Book a flight Previous Actions: None"),
        row("<image>Book a flight", "Previous actions: 1. click"),
    ]
    rows += [row("<image>Tap Save at x=0.34 y=0.63"), row("<image>Tap Save at x=0.34 and y=0.63")]
    server.script = lambda call: said(call, (0.34, 0.63))
    assert len(run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", server).kept) == 5
    assert server.calls and all("Tap Save" in call.text and "0.34" not in call.text for call in server.calls)


def test_a_cell_number_in_a_prompt_is_no_place(tmp_path):
    turns = [("human", "<image>Locate the cell (3, 4)"), ("gpt", "<ref>that cell</ref><box>[[500,600,550,650]]</box>")]
    rows = [{"image": "s.png", "conversations": [{"from": who, "value": text} for who, text in turns]}]
    (kept,) = run_gui(write_samples(tmp_path / "in", rows), tmp_path / "out", None, STAGE_ONE).kept
    assert (kept["task"], kept["target"]) == ("grounding", [0.5, 0.6, 0.55, 0.65])


def test_a_refusal_is_named_and_a_point_before_a_cut_is_used(tmp_path, server):
    def script(call):
        if "Open" not in call.text:
            return "ok"
        return error(400, "maximum context length") if "big" in call.text else reply(as_told(call) + " since", "length")

    server.script = script
    result = run_gui(write_samples(tmp_path / "in", [sample("big"), sample("cut")]), tmp_path / "out", server, ALL)
    assert types(result) == {"big": "too_long", "cut": "A"} and "context length" in result.manifest.warnings[0]
    assert sum("cut" in call.text for call in server.calls) == 2


def test_small_datasets_are_probed_together(tmp_path, server):
    for name in "abc":
        source = write_samples(tmp_path / "in", [sample(f"{name}{n}", first=FAR) for n in range(80)], f"{name}.jsonl")
    with pytest.raises(UserError, match="dataset a and 2 more"):
        run_gui(source, tmp_path / "out", server)


def test_plainly_wrong_input_is_not_passed_in_silence(tmp_path):
    source = write_samples(tmp_path / "in", [sample(f"s{n}") for n in range(9)])
    with pytest.raises(UserError, match=r"dataset\.space counts in pixels"):
        run_gui(source, tmp_path / "out", None, STAGE_ONE, "dataset.space=pixels")
    write_samples(source, [sample(f"s{n}", (1.5, 0.5)) for n in range(9)])
    assert "Check dataset.space" in run_gui(source, tmp_path / "out", None, STAGE_ONE).manifest.warnings[0]
    write_samples(source, [sample("s", ("a", "b"))])
    with pytest.raises(UserError, match="No row of"):
        run_gui(source, tmp_path / "out", None, STAGE_ONE)


def test_a_prediction_for_an_id_that_repeats_is_refused(tmp_path):
    write_samples(tmp_path / "in", [sample("1")], "a.jsonl")
    source = write_samples(tmp_path / "in", [sample("1", FAR)], "b.jsonl")
    path = write_jsonl(tmp_path / "p.jsonl", [{"id": 1, "point": FAR}])
    with pytest.raises(UserError, match="Several samples have the id '1'"):
        run_gui(source, tmp_path / "out", None, *(f"models.{name}.predictions={path}" for name in ("first", "second")))
