"""Ablations that vary the curation. Each run is made in this process, on a tiny model."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from jori.flows.ablation import curate
from jori.flows.catalog import declared_tables, settings_class
from jori.flows.checks import check, prepare
from jori.flows.unnamed_settings import SettingsDropped, resolve_settings
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.settings import load_settings
from jori.schemas.ablation import AblationSettings
from jori.schemas.train import TrainSettings
from jori.tasks.ablation.curation import plan_curation, with_curated_data
from jori.tasks.ablation.plan import list_variants
from jori.tasks.engine import garbage
from jori.tasks.training.data.plan import plan_data
from tests import multi_image_runs, plugin_runs
from tests.flows.test_ablation import names, settings_of
from tests.helpers import write_jsonl
from tests.model_server import ModelServer
from tests.pictures import scene
from tests.subflows import run_here
from tests.tasks.training.data_inputs import chat, model_folder, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

CLEAN = {"curate": {"clean": {}}}
STEP = "curate.clean.settings"


def counting_plugin(folder):
    """Its signal is a row's number, and it logs each row that it measures."""
    source = f"""
    @jori.signal(max=19)
    def number(sample):
        with open({str(folder / "measured.txt")!r}, "a") as log:
            print(sample.id, file=log)
        return int(sample.id)
    """
    return str(plugin_runs.write_plugin(folder / "numbers_plugin.py", source))


def times_measured(folder):
    return Counter((folder / "measured.txt").read_text().split())


def curated_by(monkeypatch, source, output, given):
    """An ablation up to its first training."""
    settings = resolve_settings("ablation", str(source), str(output), settings=given)
    run = prepare("ablation", str(source), str(output), settings)
    variants = list_variants(str(source), settings, settings_class)
    plan = plan_curation(str(source), run.output, settings, variants, settings_class, declared_tables)

    def subflow(name, flow, source, output, settings):
        return name, output, run_here(monkeypatch, [], flow, source, output, settings)

    monkeypatch.setattr("jori.flows.ablation.subflow", subflow)
    return with_curated_data(run, variants, plan, list(curate(run, plan)))


def rows_trained_on(curated):
    return {variant.name: plan_data(None, "/out", variant.settings).datasets[0].rows for variant in curated.variants}


def test_a_step_is_varied_with_dots_nested_or_by_a_flag():
    expected = ["clean.dedup.threshold=0.8", "clean.dedup.threshold=null"]
    assert names(**CLEAN, grid={f"{STEP}.dedup.threshold": [None, 0.8]}) == expected
    nested = {"curate": {"clean": {"settings": {"dedup": {"threshold": [0.8, None]}}}}}
    assert names(**CLEAN, grid=nested) == expected
    flags = ["curate.clean={}", f"grid.{STEP}.signals.aesthetics.min={{low: 1, high: 5}}", "grid.steps=[1000]"]
    listed = list_variants("data", load_settings(AblationSettings, None, flags), settings_class)
    assert [variant.name for variant in listed] == ["base", "low, steps=1000", "high, steps=1000"]
    assert listed[2].steps["clean"].settings == {"signals": {"aesthetics": {"min": 5}}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"variants": {"a": {"curate.web.settings.limit": 1}}}, "variant a: `curate` has no step web"),
        ({"variants": {"a": {"curate.clean.output": "x"}}}, "curate.clean.output cannot be varied"),
        ({"grid": {f"{STEP}.dedup.treshold": [0.5]}}, "Did you mean dedup.threshold"),
        ({"grid": {f"{STEP}.signals.absent.min": [1]}}, "In the step clean, clean.signals.absent.min=1: .*absent"),
        ({"grid": {f"{STEP}.dedup.threshold": [0.5]}, "evaluate.benchmarks": [{"source": "clean"}]}, "cannot vary"),
        ({"grid": {"steps": [1]}, "curate": {"runs": {"flow": "clean"}}}, "named `runs`"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, given, message):
    source = str(write_jsonl(tmp_path / "set.jsonl", [chat("1", "Q", "A")]))
    test = write_output(tmp_path / "test", "multi-image", [chat("a", "Q", "A")])
    base = {"train.model": model_folder("qwen3_vl"), "evaluate.benchmarks": [{"source": test, "layout": "loss"}]}
    with pytest.raises(UserError, match=message):
        check("ablation", source, str(tmp_path / "out"), settings_of(**CLEAN | base | given))
    assert not list(tmp_path.glob("out/*/versions"))


def test_thresholds_stages_and_plugins_measure_no_row_twice_and_ask_nothing_twice(tmp_path, monkeypatch):
    """Rows 24 to 29 copy the first six, so they reach the signals only where dedup is off."""
    rows = [chat(str(n), f"What is {n % 24}?", f"It is {n % 24}.") for n in range(30)]
    source, output = write_jsonl(tmp_path / "set.jsonl", rows), tmp_path / "out"
    ratings = dict.fromkeys(("correctness", "relevance", "image_dependence", "writing"), 4)
    with ModelServer(lambda call: ratings) as server:
        step = {"plugins": [counting_plugin(tmp_path)], "scores.judge": True}
        given = {"curate": {"clean": {"settings": step}}, "models": {"judge": {"url": server.url, "name": "small"}}}
        given["variants"] = {
            "strict": {f"{STEP}.signals.number.max": 4},
            "loose": {f"{STEP}.signals.number.max": 25, f"{STEP}.dedup.threshold": None},
            "no plugin": {f"{STEP}.plugins": []},
            "no effect": {f"{STEP}.signals.correctness.min": 2},
        }
        curated = curated_by(monkeypatch, source, output, given)
        assert len(server.of("Ratings")) == 24  # a copy makes the same request as its original
    assert times_measured(tmp_path) == {str(n): 1 for n in range(30)}
    assert [manifest.work.measured for *_, manifest in curated.runs] == [30, 0, 0, 0, 0]
    assert rows_trained_on(curated) == {"base": 20, "strict": 5, "loose": 26, "no plugin": 24, "no effect": 20}
    assert curated.same_as == {"no effect": "base"}
    assert versions.current(str(output / "clean")).version == curated.steps["base"]["clean"].version


def test_an_earlier_output_lends_its_signals_and_keeps_its_current_version(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "set.jsonl", [chat(str(n), f"What is {n}?", f"It is {n}.") for n in range(24)])
    before = plugin_runs.run_here("clean", source, tmp_path / "mine", f"plugins={counting_plugin(tmp_path)}")
    given = {"curate": {"clean": {"output": str(tmp_path / "mine")}}, "grid": {f"{STEP}.signals.number.max": [4]}}
    with pytest.raises(SettingsDropped, match=f"{STEP}.plugins"):
        curated_by(monkeypatch, source, tmp_path / "out", given)
    given |= {"unnamed_settings": "keep", f"{STEP}.signals.number.max": 9}
    curated = curated_by(monkeypatch, source, tmp_path / "out", given)
    assert list(rows_trained_on(curated).values()) == [10, 5]
    assert times_measured(tmp_path) == {str(n): 1 for n in range(24)}
    assert versions.current(str(tmp_path / "mine")).version == before.manifest.version
    with pytest.raises(UserError, match="has no version 0000"):
        plan_data(None, "/out", TrainSettings(mixture=[{"source": str(tmp_path / "mine"), "version": "0" * 16}]))


def numbered_rows(folder):
    return write_jsonl(folder / "set.jsonl", [chat(str(n), f"What is {n}?", f"It is {n}.") for n in range(24)])


def test_a_step_named_by_a_relative_path_is_read_in_each_variants_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"curate": {"clean": {"output": "mine", "settings": {"plugins": [counting_plugin(tmp_path)]}}}}
    given |= {"train.mixture": [{"source": "mine"}], "grid": {f"{STEP}.signals.number.max": [4]}}
    curated = curated_by(monkeypatch, numbered_rows(tmp_path), tmp_path / "out", given)
    assert list(rows_trained_on(curated).values()) == [20, 5] and not curated.same_as


def test_a_step_that_another_reads_cannot_vary(tmp_path, monkeypatch):
    first = str(tmp_path / "first")
    given = {"curate": {"clean": {"output": first}, "second": {"flow": "clean", "source": first}}}
    with pytest.raises(UserError, match="since the step second reads its output"):
        curated_by(
            monkeypatch, numbered_rows(tmp_path), tmp_path / "out", given | {"grid": {f"{STEP}.dedup.threshold": [0.5]}}
        )


def test_a_scored_step_is_left_out_of_the_default_mixture(tmp_path, monkeypatch):
    quiz = [multi_image_runs.quiz(str(n), ["cat", "dog", f"bird {n}"], "A") for n in range(3)]
    multi_image_runs.write_source(tmp_path / "quiz", quiz)
    given = {"curate": {"clean": {}, "test": {"flow": "multi-image", "source": str(tmp_path / "quiz")}}}
    given |= {"evaluate.benchmarks": [{"source": "test"}], "grid": {f"{STEP}.dedup.threshold": [0.5]}}
    curated = curated_by(monkeypatch, numbered_rows(tmp_path), tmp_path / "out", given)
    for variant in curated.variants:
        assert [Path(entry.source).name for entry in variant.settings.mixture] == ["clean"]
    assert curated.steps["base"]["clean"].settings["exclude"]["benchmarks"]


def test_benchmarks_are_excluded_unless_a_variant_says_otherwise(tmp_path, monkeypatch):
    for number in range(3):
        scene(number).save(tmp_path / f"{number}.jpg")
    rows = [{"id": str(n), "image": f"{n}.jpg", "caption": f"Picture {n}."} for n in range(3)]
    source = write_jsonl(tmp_path / "set.jsonl", rows)
    item = {"image": "0.jpg", "question": "Which?", "options": ["a", "b"], "answer": "A"}
    given = {"evaluate.benchmarks": [{"source": str(write_jsonl(tmp_path / "test.jsonl", [item]))}]}
    given["variants"] = {"leak": {f"{STEP}.exclude.benchmarks": []}, "other": {f"{STEP}.dedup.threshold": None}}
    curated = curated_by(monkeypatch, source, tmp_path / "out", CLEAN | given)
    assert rows_trained_on(curated) == {"base": 2, "leak": 3, "other": 2}


def test_a_sweep_finds_the_threshold_that_drops_the_wrong_answers(tmp_path, monkeypatch):
    rows = [chat(str(n), f"{n}?", "It is red." if n < 20 else "A page answer") for n in range(80)]
    source, output, trained = write_jsonl(tmp_path / "set.jsonl", rows), str(tmp_path / "out"), []
    test = write_output(tmp_path / "test", "multi-image", [chat(str(n), f"{n}?", "It is red.") for n in range(80, 99)])
    given = {"train": {"model": model_folder("qwen3_vl"), "steps": 6, "max_length": 128, "packs_a_step": 1}}
    given |= {"train.optimiser.learning_rate": 0.01, "train.held_out.share": 0, "seeds": [1, 2, 3]}
    given |= {"evaluate.benchmarks": [{"source": test, "layout": "loss"}]}
    given |= {"curate": {"clean": {"settings": {"plugins": [counting_plugin(tmp_path)]}}}}
    given["grid"] = {f"{STEP}.signals.number.max": [None, 100]}

    manifest = run_here(monkeypatch, trained, "ablation", source, output, settings_of(**given))
    off, loose = (f"clean.signals.number.max={value}" for value in ("null", 100))
    assert manifest.ablation.kept == {"base": {"clean": 20}, off: {"clean": 80}, loose: {"clean": 80}}
    assert len(trained) == 6 and manifest.ablation.same_as == {loose: off}
    assert (manifest.work.signals, set(times_measured(tmp_path).values())) == ({"number": 80}, {1})
    (verdict,) = manifest.ablation.verdicts
    assert (verdict.best, verdict.wins) == ("base", True)
    page = Path(output, manifest.report).read_text()
    assert verdict.text in page and page.count("<figure") == 1
    assert page.index(">19</text>") < page.index(">100</text>") < page.index(">null</text>")

    monkeypatch.setattr(garbage, "SPARED_SECONDS", -60)
    garbage.find_garbage(output, delete=True)
    again = run_here(monkeypatch, trained, "ablation", source, output, settings_of(**given))
    assert (again.version, len(trained), again.work.measured) == (manifest.version, 6, 0)
    assert set(times_measured(tmp_path).values()) == {1}
    torch.distributed.destroy_process_group()
