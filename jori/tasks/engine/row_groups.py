"""Measured shards in groups that each become one file of a version, with final ids and `limit` applied."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra import cache
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner, batches
from jori.schemas.lineage import Shard
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import (
    Measured,
    first_keys,
    group_of,
    load_signals,
    partition_count,
    values_at,
    with_columns,
)


def make_ids_unique(
    runner: Runner, output: str, scratch: str, groups: list[list[Shard]], partitions: int
) -> list[Inbox]:
    """For each group of shards, the `key` and new `id` of its rows that need one."""
    sent = runner.map("ids", partial(_send_ids, output, scratch, partitions), groups)
    return route(runner.map("ids", partial(_rename, scratch, first_keys(groups)), route(sent)))


def _send_ids(output: str, scratch: str, partitions: int, shards: Sequence[Shard]) -> Outbox:
    table = load_signals(output, shards).select(["key", "id", "content_hash"])
    # An id meets those that a suffix could turn it into, as when a run's own output is read again.
    stems = pc.replace_substring_regex(table["id"], "(~[0-9a-f]{8})+$", "").cast(pa.binary()).to_pylist()
    receivers = np.fromiter(map(xxhash.xxh32_intdigest, stems), np.int64, len(stems)) % partitions
    return scatter(scratch, table, receivers, partitions)


def _rename(scratch: str, first: np.ndarray, inbox: Inbox) -> Outbox:
    renamed = new_ids(gather(inbox))
    return scatter(scratch, renamed, group_of(renamed["key"].to_numpy(), first), len(first))


def new_ids(rows: pa.Table) -> pa.Table:
    rows = rows.sort_by([("id", "ascending"), ("content_hash", "ascending"), ("key", "ascending")])
    repeats = rows[1:].filter(pc.equal(rows["id"][1:], rows["id"][: max(len(rows) - 1, 0)]))
    taken = set(rows["id"].filter(pc.match_substring(rows["id"], "~")).to_pylist())
    tried: Counter[tuple[str, int]] = Counter()
    ids = []
    for old, content in zip(repeats["id"].to_pylist(), repeats["content_hash"].to_pylist(), strict=True):
        for attempt in itertools.count(tried[old, content]):
            new = f"{old}~{xxhash.xxh32_hexdigest(f'{content}/{attempt}'.encode())}"
            if new not in taken:
                break
        tried[old, content] = attempt + 1
        taken.add(new)
        ids.append(new)
    return pa.table({"key": repeats["key"], "id": pa.array(ids, pa.string())})


_SHARD_ROWS, _PACKED_SHARD_ROWS = 100, 5  # what opening a shard costs, in rows


class RowGroup(NamedTuple):
    shards: list[Shard]
    renamed: Inbox
    seed: int
    highest_draw: int = 2**64 - 1
    overlaps: Inbox | None = None  # with the benchmarks to exclude
    copies: Inbox | None = None  # the rows that repeat another

    @property
    def name(self) -> str:
        return fingerprint(cache.key_of(self.shards[0].signals))


def group_rows(run: Run, measured: Measured, most_rows: int) -> list[RowGroup]:
    """The groups do not depend on the workers. `run.settings` has a `seed` and a `limit`."""
    settings = run.settings
    return grouped(run.runner, run.output, run.scratch, measured.shards, most_rows, settings.seed, settings.limit)


def grouped(
    runner: Runner, output: str, scratch: str, shards: Sequence[Shard], most_rows: int, seed: int, limit: int | None
) -> list[RowGroup]:
    """For `jori tune`, which has no run."""
    together = list(batches(shards, _weight, most_rows))
    renamed = make_ids_unique(runner, output, scratch, together, partition_count(shards, runner.workers))
    groups = [RowGroup(*pair, seed) for pair in zip(together, renamed, strict=True)]
    if limit:
        lowest = np.sort(np.concatenate(runner.map("sample", partial(_lowest, output, limit), groups)))
        groups = [group._replace(highest_draw=int(lowest[:limit][-1])) for group in groups]
    return groups


def _weight(shard: Shard) -> int:
    return shard.rows + (_PACKED_SHARD_ROWS if shard.joins_next else _SHARD_ROWS)


def _lowest(output: str, count: int, group: RowGroup) -> np.ndarray:
    return np.sort(load_rows(output, group)["draw"].to_numpy())[:count]


def draws(ids: pa.ChunkedArray, seed: int) -> np.ndarray:
    """Numbers that look random, yet depend on nothing but the id and the seed."""
    encoded = ids.cast(pa.binary()).to_pylist()
    return np.fromiter((xxhash.xxh3_64_intdigest(id, seed) for id in encoded), np.uint64, len(encoded))


def redraw(draw: int, purpose: int) -> int:
    """For a choice that must not go together with those made by the draw itself."""
    return xxhash.xxh3_64_intdigest(draw.to_bytes(8), purpose)


def load_rows(output: str, group: RowGroup) -> pa.Table:
    """With their rising `key`, their unique `id`, their `draw`, and two details of why a row goes.

    Those are `benchmark_overlap` and `near_copy`, and are null unless the recipe has searched for them.
    """
    table = load_signals(output, group.shards)
    ids = pc.coalesce(values_at(table["key"].to_numpy(), gather(group.renamed), "id"), table["id"])
    drawn, keys = draws(ids, group.seed), table["key"].to_numpy()
    copy = values_at(keys, gather(group.copies), "detail") if group.copies else pa.nulls(len(keys), pa.string())
    table = with_columns(
        table, id=ids, draw=drawn, benchmark_overlap=overlap_details(keys, group.overlaps), near_copy=copy
    )
    return table.filter(drawn <= np.uint64(group.highest_draw))


def overlap_details(keys: np.ndarray, overlaps: Inbox | None) -> pa.ChunkedArray:
    """For each of the rising `keys`, the `detail` of its first image among `overlaps`, or null."""
    if overlaps is None:
        return pa.chunked_array([pa.nulls(len(keys), pa.string())])
    found = gather(overlaps).sort_by([("key", "ascending"), ("number", "ascending")])
    return values_at(keys, found.take(np.unique(found["key"].to_numpy(), return_index=True)[1]), "detail")
