"""Scores with 95% intervals, from `replies` tables: of one run, of several seeds, and against another set of runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jori.infra import storage, versions
from jori.infra.errors import UserError

_DRAWS, _CELLS_AT_ONCE = 2000, 4_000_000
_Z_SQUARED = 1.96**2
_RANGES = {"gap": (-1.0, 1.0), "loss": (0.0, np.inf), "relative": (0.0, 10.0)}
FAULTS = ("unparsed", "judge_failed")  # these are listed last
_COLUMNS = ["benchmark", "id", "subject", "groups", "scores"]


def compare(runs: Sequence[str], against: Sequence[str]) -> list[dict[str, Any]]:
    """Each is a list of evaluate OUTPUTs on the same benchmarks, one a training seed. `against` may be empty."""
    return estimate(list(map(_replies, runs)), list(map(_replies, against)), 0)


def comparable_replies(outputs: Sequence[str]) -> list[pa.Table]:
    """For `estimate`: the replies of these evaluate OUTPUTs, with each loss on the rows that all of them measured."""
    tables = list(map(_replies, outputs))
    by_benchmark = [
        _on_common_rows([table.filter(pc.field("benchmark") == benchmark) for table in tables])
        for benchmark in pc.unique(tables[0]["benchmark"]).to_pylist()
    ]
    return [pa.concat_tables(parts) for parts in zip(*by_benchmark, strict=True)]


def _replies(output: str) -> pa.Table:
    manifest = versions.current(output := storage.absolute(output))
    if manifest.flow != "evaluate":
        raise UserError(f"{output} is the output of `{manifest.flow}`, not of `evaluate`.")
    files = (pa.BufferReader(storage.read(f"{output}/{name}")) for name in manifest.tables["replies"].files)
    return pa.concat_tables(pq.read_table(file, columns=_COLUMNS) for file in files)


def estimate(runs: Sequence[pa.Table], against: Sequence[pa.Table], seed: int) -> list[dict[str, Any]]:
    rows = []
    for benchmark in pc.unique(runs[0]["benchmark"]).to_pylist():
        whole = (table.select(_COLUMNS) for table in (*runs, *against))
        tables = [table.filter(pc.field("benchmark") == benchmark).sort_by("id") for table in whole]
        tables = _on_common_rows(tables)
        if not all(table["id"].equals(tables[0]["id"]) for table in tables):
            raise UserError(f"The evaluations did not score the same items of {benchmark}, so they cannot be paired.")
        metrics, terms = _terms(tables)
        if not np.isfinite(terms).all():
            raise UserError(f"An evaluation has NaN or infinite results for {benchmark}, so its model is broken.")
        subjects = tables[0]["subject"].combine_chunks().dictionary_encode().indices.to_numpy()
        for group, places in _groups(tables[0]):
            found = _estimate_group(metrics, terms[places], subjects[places], len(runs), np.random.default_rng(seed))
            rows += [{"benchmark": benchmark, "group": group, **row} for row in found]
    return rows


def _on_common_rows(tables: list[pa.Table]) -> list[pa.Table]:
    """A loss leaves out what a model was trained on, so runs may differ in a few rows. Other items stay as they are."""
    if not all(
        len(table) and table["scores"][0].as_py()[:1] and table["scores"][0][0]["metric"].as_py() == "loss"
        for table in tables
    ):
        return tables
    common = set.intersection(*(set(table["id"].to_pylist()) for table in tables))
    return [table.filter(pc.field("id").isin(list(common))) for table in tables] if common else tables


def _terms(tables: Sequence[pa.Table]) -> tuple[list[str], np.ndarray]:
    """Items × runs × metrics × (sum, weight)."""
    lists = [table["scores"].combine_chunks() for table in tables]
    named = dict.fromkeys(name for scores in lists for name in pc.unique(scores.flatten().field("metric")).to_pylist())
    metrics = sorted(named, key=lambda name: (name in FAULTS, name == "unanswerable"))
    terms = np.zeros((len(tables[0]), len(tables), len(metrics), 2))
    for run, scores in enumerate(lists):
        flat, items = scores.flatten(), pc.list_parent_indices(scores).to_numpy()
        columns = pc.index_in(flat.field("metric"), pa.array(metrics)).to_numpy()
        terms[items, run, columns] = np.stack([flat.field(name).to_numpy() for name in ("sum", "weight")], 1)
    return metrics, terms


def _groups(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    yield "all", np.arange(len(table))
    lists = table["groups"].combine_chunks()
    members = pa.table({"group": lists.flatten(), "item": pc.list_parent_indices(lists)})
    grouped = members.group_by("group", use_threads=False).aggregate([("item", "list")]).sort_by("group")
    for group, items in zip(grouped["group"].to_pylist(), grouped["item_list"], strict=True):
        yield group, items.values.to_numpy()


def _resampled(totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The sums of bootstrap samples of its rows. Equal rows are drawn as one, and right or wrong makes few kinds."""
    kinds, counts = np.unique(totals.reshape(len(totals), -1), axis=0, return_counts=True)
    blocks = np.array_split(np.arange(_DRAWS), -(-_DRAWS * len(kinds) // _CELLS_AT_ONCE))
    sums = [rng.multinomial(len(totals), counts / len(totals), len(block)) @ kinds for block in blocks]
    return np.concatenate(sums).reshape(_DRAWS, *totals.shape[1:])


def _seed_errors(rng: np.random.Generator, *sides: np.ndarray) -> np.ndarray:
    """Draws of the error that seeds add to a mean, or to a difference of two. Each side holds a score per seed.

    They follow Student's t. Resampling three seeds would give intervals that are about half as wide as they must be.
    """
    several = [scores for scores in sides if len(scores) > 1]
    if not several:
        return np.zeros(_DRAWS)
    variance = sum(scores.var(ddof=1) / len(scores) for scores in several)
    return np.sqrt(variance) * rng.standard_t(sum(len(scores) - 1 for scores in several), _DRAWS)


def _estimate_group(
    metrics: list[str], terms: np.ndarray, subjects: np.ndarray, runs: int, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    _, subjects = np.unique(subjects, return_inverse=True)
    totals = np.zeros((subjects.max() + 1, *terms.shape[1:]))
    np.add.at(totals, subjects, terms)
    sums = np.concatenate([totals.sum(0)[None], _resampled(totals, rng)])  # the first is the data itself
    with np.errstate(invalid="ignore", divide="ignore"):  # a sample may lack every item of a metric
        ratios = dict(
            zip(metrics, np.moveaxis(np.where(sums[..., 1], sums[..., 0] / sums[..., 1], np.nan), 2, 0), strict=True)
        )
    items, counts = (dict(zip(metrics, array[..., 1].any(1).sum(0).tolist(), strict=True)) for array in (terms, totals))
    if {"answerable", "unanswerable"} <= ratios.keys():
        ratios["gap"] = ratios["answerable"] - ratios["unanswerable"]
        items["gap"] = items["answerable"] + items["unanswerable"]
        counts["gap"] = min(counts["answerable"], counts["unanswerable"])
    for metric in sorted(ratios, key=lambda name: name in FAULTS):
        values, (least, most) = ratios[metric], _RANGES.get(metric, (0.0, 1.0))
        ours, other = values[:, :runs], values[:, runs:]
        if metric == "f1" and np.isnan(values[0]).any():  # nothing to find and nothing claimed, as in its scorer
            ours, other = np.nan_to_num(ours), np.nan_to_num(other)
        if np.isnan(ours[0]).any():  # the group has no item of this metric
            continue
        value, drawn = float(ours[0].mean()), ours[1:].mean(1)
        low, high = _interval(metric, value, drawn + _seed_errors(rng, ours[0]), counts[metric], least, most)
        row = {"metric": metric, "value": value, "low": low, "high": high, "items": items[metric]}
        row["spread"] = float(ours[0].std(ddof=1)) if runs > 1 else None
        paired: tuple[float | None, ...] = None, None, None
        if other.size and not np.isnan(other[0]).any():
            difference = value - float(other[0].mean())
            drawn = drawn - other[1:].mean(1) + _seed_errors(rng, ours[0], other[0])
            paired = difference, *_interval(metric, difference, drawn, counts[metric], least - most, most - least)
        yield row | dict(zip(("difference", "difference_low", "difference_high"), paired, strict=True))


def _interval(
    metric: str, value: float, drawn: np.ndarray, subjects: int, least: float, most: float
) -> tuple[float | None, float | None]:
    """A bootstrap never draws an outcome that it has not seen. So it reaches at least as far as Wilson's interval
    does from n out of n. A loss has no such bound, and of a single subject no interval."""
    if metric == "loss" and subjects < 2:
        return None, None
    low, high = np.nanquantile(drawn, [0.025, 0.975])
    reach = 0 if metric == "loss" else _Z_SQUARED / (subjects + _Z_SQUARED)
    return float(max(min(value - reach, low), least)), float(min(max(value + reach, high), most))
