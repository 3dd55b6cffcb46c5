"""Variants, equal tokens and the comparison. Each run is made in this process, on a tiny model."""

from pathlib import Path

import pytest
import torch

from jori.flows.catalog import settings_class
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.settings import load_settings, overridden
from jori.schemas.ablation import AblationSettings
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.ablation import plan
from jori.tasks.ablation.plan import with_equal_length
from jori.tasks.engine.garbage import find_garbage
from jori.tasks.recipes.interleaved.decide import all_rules
from tests.helpers import read_table, write_jsonl
from tests.subflows import run_here
from tests.tasks.training.data_inputs import chat, model_folder, write_output
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples/ablations"


def settings_of(**given):
    return overridden(AblationSettings, {}, [given])


def list_variants(source, settings):
    return plan.list_variants(source, settings, settings_class)


def names(source="data", **given):
    return [variant.name for variant in list_variants(source, settings_of(**given))]


def test_a_grid_multiplies_the_variants_and_the_base_run_comes_first():
    grid = {"optimiser": {"learning_rate": [1e-5, 1e-4]}, "max_length": {"short": 4096, "long": 8192}}
    assert names(grid=grid) == [
        f"optimiser.learning_rate={rate}, {length}" for rate in ("1e-05", "0.0001") for length in ("short", "long")
    ]
    assert names(variants={"a": {"lora.rank": 4}}, grid={"average": ["token", "sample"]}) == [
        "base",
        "a, average=token",
        "a, average=sample",
    ]
    base, changed = list_variants("data", settings_of(train={"lora": {"alpha": 3}}, variants={"a": {"lora.rank": 4}}))
    assert (base.settings.lora.rank, changed.settings.lora.rank, changed.settings.lora.alpha) == (None, 4, 3)


def test_names_that_read_alike_get_folders_of_their_own():
    given = ["5:5", "5-5", "../..", "한국어", "A", "a"]
    variants = list_variants("data", settings_of(variants={name: {"steps": n} for n, name in enumerate(given, 1)}))
    folders = {Path(variant.output("/out", 0, "train")) for variant in variants}
    assert len(folders) == 7 and all(folder.resolve().parents[2] == Path("/out/runs") for folder in folders)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "two runs to compare"),
        ({"variants": {"a": {"max_lenght": 8}}}, "variant a: Unknown setting max_lenght. Did you mean max_length"),
        ({"variants": {"start": {"steps": 1}}}, "before training"),
        ({"variants": {"base": {"steps": 1}}}, "one name"),
        ({"grid": {"steps": 3}}, "grid.steps must list"),
        ({"grid": {"steps": list(range(1, 300))}}, "256 variants"),
        ({"grid": {"seed": [1, 2]}, "seeds": [3, 4]}, "`seeds` would replace"),
        ({"variants": {"a": {"held_out.share": 0}}}, "hold out the same rows"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(UserError, match=message):
        names(**given)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_the_examples_are_ablations(file):
    settings = load_settings(AblationSettings, file)
    assert len(list_variants(None, settings)) == (3 if settings.curate else 4 if settings.grid else 2)
    assert settings.evaluate.benchmarks


def test_the_example_without_filters_leaves_only_the_rule_on_images():
    rules = all_rules(load_settings(InterleavedSettings, EXAMPLES / "settings/no-filters.yaml"))
    assert {rule.stage for rule in rules if rule.threshold is not None} == {"images"}


def test_variants_see_equal_tokens_are_compared_and_are_not_redone(tmp_path, monkeypatch):
    right = write_output(tmp_path / "right", "multi-image", [chat(str(n), f"{n}?", "It is red.") for n in range(80)])
    wrong = write_jsonl(tmp_path / "wrong.jsonl", [chat(str(n), f"{n}?", "A page answer") for n in range(80)])
    given = {"train": {"model": model_folder("qwen3_vl"), "steps": 8, "max_length": 64, "packs_a_step": 1}}
    given |= {"train.optimiser.learning_rate": 0.01, "train.held_out.share": 0.25, "train.images.max_pixels": 4096}
    given |= {"evaluate.benchmarks": [{"source": right, "layout": "loss"}], "seeds": [1, 2]}
    given["variants"] = {"<b>wrong</b>": {"mixture": [{"source": str(wrong)}], "max_length": 128}}
    output, trained = str(tmp_path / "out"), []

    def run_it():
        return run_here(monkeypatch, trained, "ablation", right, output, settings_of(**given))

    manifest = run_it()
    start, base, other = read_table(output, "scores")
    assert (start["variant"], base["variant"], base["seeds"], base["difference"]) == ("start", "base", 2, None)
    assert other["tokens"] == pytest.approx(base["tokens"], rel=0.15) and base["spread"] > 0
    assert other["difference"] == pytest.approx(other["value"] - base["value"]) and other["difference_low"] > 0
    assert base["gain"] == pytest.approx(base["value"] - start["value"]) and base["gain_high"] < 0
    page = Path(output, manifest.report).read_text()
    assert page.count("<circle") == 3 and "<b>wrong" not in page and len(trained) == 4
    assert any("In runs/base/seed-1/train" in sentence for sentence in find_garbage(output).spared)

    assert run_it().version == manifest.version and len(trained) == 4
    given["variants"]["slow"] = {"optimiser.learning_rate": 0.001}
    assert run_it().version == versions.current(output).version != manifest.version
    assert trained[4:] == ["slow, seed 1", "slow, seed 2"]

    given["variants"] = {"late": {"steps": 3}, "broken": {"mixture": [{"source": str(tmp_path / "absent")}]}}
    with pytest.raises(UserError, match=r"In the variant broken: .*absent"):
        run_it()
    assert len(trained) == 6
    torch.distributed.destroy_process_group()


def test_a_loss_on_training_data_is_refused_if_nothing_is_held_out(tmp_path):
    data = write_output(tmp_path / "data", "gui", [chat("a", "Q", "A")])
    given = {"variants": {"a": {"average": "token"}}, "evaluate": {"benchmarks": [{"source": data}]}}
    assert names(data, **given) == ["base", "a"]
    with pytest.raises(UserError, match=r"held_out\.share=0 no row of .*data is held out"):
        names(data, train={"held_out": {"share": 0}}, **given)


def test_variants_get_one_pack_length_unless_they_set_their_own(tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", [chat("a", "Q", "A")])
    long = write_jsonl(tmp_path / "long.jsonl", [chat("a", "x" * 5000, "A")])
    variants = {"long": {"mixture": [{"source": str(long)}]}, "set": {"max_length": 64}}
    listed = list_variants(str(short), settings_of(train={"model": model_folder("idefics3")}, variants=variants))
    assert [variant.settings.max_length for variant in with_equal_length("/nowhere", listed)] == [6144, 6144, 64]
