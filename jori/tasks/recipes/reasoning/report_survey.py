"""What the reasoning flow's report counts: the paper's three measures, and the kinds of problems, traces and pairs."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from jori.infra.runner import Runner
from jori.schemas.manifest import Table
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.report.summary import SignalsBatch, SummarySpec, counted, file_groups
from jori.tasks.recipes.reasoning.rules import STAGES

_IMAGES, _OF_A_REASON = 4, 3
_SPREADS, _BEHAVIOURS = ("grounded_spread", "caption_spread"), ("short_behaviours", "long_behaviours")


def _look(batch: SignalsBatch) -> None:
    table, tallies = batch.table, batch.summary.tallies
    traces = batch.where("unit", "traces") & batch.where("stage", None)
    tallies["traces"] = counted(table.select(["kind", "level"]).filter(traces))
    # Problems that went as too easy count as well, or the threshold would hide them from the measure.
    tallies["solve_rates"] = counted(table.select(["level", "solve_rate"]).drop_null())
    for name in _SPREADS:
        for one in table[name].drop_null().to_pylist():
            tallies[name].update(one | {"images": 1, "repeats": round(one["repeats"] * one["questions"])})
    for name in _BEHAVIOURS:
        for one in table[name].drop_null().to_pylist():
            tallies[name].update(one | {"traces": 1, "all": sum(one.values())})
    for stage in STAGES:
        batch.choose_by_reason(stage, _OF_A_REASON, stage)
    _choose_images(batch, traces)


SURVEY = SummarySpec(_look, ("unit", "images", "level", "kind", *_SPREADS, *_BEHAVIOURS), spread_over="image_id")


def _choose_images(batch: SignalsBatch, traces: np.ndarray) -> None:
    """Those with most to show come first."""
    ids, images = batch.table["image_id"], batch.where("unit", "images") & batch.where("stage", None)
    composed, traced = (
        images & pc.is_in(ids, pc.unique(ids.filter(among))).to_numpy()
        for among in (traces & batch.where("level", "composed"), traces)
    )
    batch.choose(("images", ""), _IMAGES, composed, traced & ~composed, images & ~traced, scores=batch.random_order)


def count_by(runner: Runner, output: str, table: Table, *columns: str) -> Counter[tuple[Any, ...]]:
    return sum(runner.map("report counts", partial(_count, list(columns)), file_groups(output, table)), Counter())


def _count(columns: list[str], files: list[tuple[int, str]]) -> Counter[tuple[Any, ...]]:
    return sum((counted(read_columns(path, columns)) for _, path in files), Counter())


def by_times_solved(solve_rates: Counter[tuple[str, float]], rollouts: int) -> dict[str, list[int]]:
    """For each level, how many problems were solved never, once, and so on."""
    problems = {level: [0] * (rollouts + 1) for level in ("single", "composed")}
    for (level, rate), count in solve_rates.items():
        problems[level][round(rate * rollouts)] += count
    return problems
