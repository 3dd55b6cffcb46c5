"""Which variant is said to win, and which variants make a sweep."""

import numpy as np
import pytest

from jori.schemas.manifest import Comparison
from jori.tasks.ablation import verdicts
from jori.tasks.ablation.sweeps import find_sweeps
from jori.tasks.evaluation import compare
from jori.tasks.evaluation.compare import estimate
from tests.tasks.evaluation.test_metrics import replies


def runs_of(metric, means):
    return [replies([{metric: (mean, 1)}] * 200) for mean in means]


def verdict_on(metric, same_as=None, **means):
    scored = {name: runs_of(metric, values) for name, values in means.items()}
    gains = dict.fromkeys(("gain", "gain_low", "gain_high"))
    totals = [
        Comparison(variant=name, tokens=0, seeds=len(runs), **estimate(runs, [], 0)[0], **gains)
        for name, runs in scored.items()
    ]
    (verdict,) = verdicts.give_verdicts(totals, scored, same_as or {})
    return verdict


@pytest.mark.parametrize(("metric", "best"), [("accuracy", "high"), ("loss", "low")])
def test_the_best_variant_wins_if_it_is_clear_of_all_others(metric, best):
    verdict = verdict_on(metric, start=[0.1], low=[0.3, 0.31, 0.32], high=[0.6, 0.61, 0.62])
    assert (verdict.best, verdict.wins) == (best, True) and verdict.text.startswith(f"{best} wins.")


def test_it_cannot_tell_within_the_spread_of_seeds_or_from_one_seed():
    verdict = verdict_on("accuracy", a=[0.3, 0.31, 0.32], b=[0.5, 0.6, 0.7], c=[0.6, 0.65, 0.7])
    assert (verdict.best, verdict.wins, verdict.rivals) == ("c", False, ["b"]) and "Cannot tell" in verdict.text
    verdict = verdict_on("accuracy", a=[0.1], b=[0.9])
    assert not verdict.wins and "one seed" in verdict.text
    verdict = verdict_on("accuracy", {"b": "a"}, a=[0.1, 0.2], b=[0.1, 0.2])
    assert not verdict.wins and "same rows" in verdict.text


def test_three_seeds_of_equal_variants_differ_clearly_in_about_one_case_in_twenty():
    rng, clear = np.random.default_rng(0), 0
    for case in range(300):
        runs = [replies([{"loss": (mean, 1)}] * 2) for mean in rng.normal(3, 0.1, 6)]
        (row,) = estimate(runs[:3], runs[3:], case)
        clear += row["difference_low"] > 0 or row["difference_high"] < 0
    assert 6 <= clear <= 26


def test_a_sweep_is_the_variants_that_differ_in_one_number():
    base = {"a.min": 3, "average": "token", "enabled": True}
    changes = {"base": {}, "high": {"a.min": 10}, "off": {"a.min": None}, "again": {}, "flag": {"enabled": False}}
    changes |= {"other": {"average": "sample"}, "other high": {"average": "sample", "a.min": 10}}
    first, second = find_sweeps({name: base | change for name, change in changes.items()})
    assert (first.setting, list(first.variants.items())) == ("a.min", [(None, "off"), (3, "base"), (10, "high")])
    assert (second.beside, second.variants) == ('average="sample"', {3: "other", 10: "other high"})


def test_all_variants_are_scored_on_the_rows_that_none_has_learned(monkeypatch):
    whole = replies([{"loss": (value, 1)} for value in (1, 2, 9)])
    monkeypatch.setattr(compare, "_replies", {"clean": whole, "leaking": whole.slice(0, 2)}.get)
    assert [estimate([table], [], 0)[0]["value"] for table in compare.comparable_replies(["clean", "leaking"])] == [
        1.5
    ] * 2
