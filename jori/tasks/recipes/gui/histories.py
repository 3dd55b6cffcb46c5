"""Gives a history to the steps that are rows of their own, from the other rows of their episode in whatever shards."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.schemas.gui import GuiSettings
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import first_keys, group_of, load_signals, values_at, with_columns
from jori.tasks.recipes.gui.planning import EPISODE_COLUMNS, Step

_JOINED = pa.schema({"key": pa.uint64(), **{name: EPISODE_COLUMNS[name] for name in ("step", "previous_steps")}})
_NOT_RECORDED: Step = {"instruction": None, "action": None}


def join_histories(run: Run[GuiSettings], groups: Sequence[RowGroup]) -> list[Inbox]:
    """For each group, what `with_histories` takes."""
    sent = run.runner.map("episodes", partial(_send, run.output, run.scratch, len(groups)), groups)
    keys = first_keys([group.shards for group in groups])
    return route(
        run.runner.map("histories", partial(_join, run.scratch, keys, run.settings.planning.max_history), route(sent))
    )


def with_histories(rows: pa.Table, histories: Inbox) -> pa.Table:
    joined, keys = gather(histories), rows["key"].to_numpy()
    joined = joined.filter(np.isin(joined["key"].to_numpy(), keys))  # a trial has only some of the rows
    if not len(joined):
        return rows
    return with_columns(
        rows, **{name: pc.coalesce(rows[name], values_at(keys, joined, name)) for name in _JOINED.names[1:]}
    )


def _send(output: str, scratch: str, partitions: int, group: RowGroup) -> Outbox:
    """Also the rows that `limit` or a later stage takes out, since those steps were taken all the same."""
    steps = load_signals(output, group.shards).select(["key", "dataset", "episode", "source_step", "masked_step"])
    steps = steps.filter(steps["source_step"].is_valid())
    hashes = [xxhash.xxh32_intdigest(episode.encode()) for episode in steps["episode"].to_pylist()]
    return scatter(scratch, steps, np.array(hashes, np.int64) % partitions, partitions)


def _join(scratch: str, group_keys: np.ndarray, max_history: int, inbox: Inbox) -> Outbox:
    steps = gather(inbox).sort_by([(name, "ascending") for name in ("dataset", "episode", "source_step", "key")])
    episodes = itertools.groupby(steps.to_pylist(), itemgetter("dataset", "episode"))
    joined = pa.Table.from_pylist([row for _, rows in episodes for row in _histories(list(rows), max_history)], _JOINED)
    return scatter(scratch, joined, group_of(joined["key"].to_numpy(), group_keys), len(group_keys))


def _histories(rows: Sequence[dict[str, Any]], max_history: int) -> Iterator[dict[str, Any]]:
    """An episode counts from 0 if it has a step 0, and otherwise from 1. Steps that share a number are ambiguous."""
    by_number: dict[int, Step] = {}
    for row in rows:
        if by_number.setdefault(row["source_step"], row["masked_step"]) != row["masked_step"]:
            by_number[row["source_step"]] = _NOT_RECORDED
    first = min(rows[0]["source_step"], 1)
    for row in rows:
        number = row["source_step"]
        previous = [by_number.get(past, _NOT_RECORDED) for past in range(max(number - max_history, first), number)]
        yield {"key": row["key"], "step": number - first + 1, "previous_steps": previous}
